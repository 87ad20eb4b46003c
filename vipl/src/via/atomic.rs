//! Remote atomics. Whichever processor does one, it does it here, so all are atomic with each other.

use std::sync::atomic::{AtomicU64, Ordering::SeqCst};

use zerocopy::{FromBytes, Immutable, IntoBytes};

/// The length of the word.
pub(crate) const WORD: usize = 8;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Atomic {
    FetchAdd,
    CompareSwap,
}

/// What a descriptor has in place of its second segment, and a frame as its payload.
#[derive(Clone, Copy, Debug, Default, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub(crate) struct Operands {
    /// What a swap expects. The word's old value replaces it in the descriptor.
    pub(crate) value: u64,
    /// What to add, or to store.
    pub(crate) operand: u64,
}

impl Atomic {
    /// Gives the word's old value.
    ///
    /// # Safety
    /// The word at `address` is aligned and writable.
    #[inline]
    pub(crate) unsafe fn apply(self, address: usize, operands: Operands) -> u64 {
        // SAFETY: as the caller promises.
        let word = unsafe { AtomicU64::from_ptr(std::ptr::with_exposed_provenance_mut(address)) };
        match self {
            Self::FetchAdd => word.fetch_add(operands.operand, SeqCst),
            Self::CompareSwap => word
                .compare_exchange(operands.value, operands.operand, SeqCst, SeqCst)
                .unwrap_or_else(|found| found),
        }
    }
}
