//! The initiator's half of direct access: it copies to or from what the peer has granted, through
//! a mapping of the region's file if there is one, and else through the kernel.

use std::sync::atomic::Ordering::Acquire;

use super::channel::Channel;
use super::grant_table::{GRANT_SLOTS, GrantTable, Mark, slot_of};
use super::grants::FILE_NOTICE;
use super::kernel_copy::KernelCopy;
use crate::os::fork::Fd;
use crate::os::mapping::{Mapping, prefetch_for_write};
use crate::os::span::Span;
use crate::transport::direct::{Opcode, Transfer};
use crate::via::atomic::{Atomic, Operands, WORD};
use crate::via::attributes::Access;
use crate::via::region::MemHandle;

pub(super) struct RemoteAccess {
    table: GrantTable,
    /// By slot, so that a peer cannot make us keep more mappings than it has grants.
    files: Vec<Option<(MemHandle, Mapping)>>,
    copies: u32,
    kernel: KernelCopy,
}

impl RemoteAccess {
    pub(super) fn new(channel: &Channel) -> Self {
        let table = channel.grants_of(channel.side.peer());
        Self { table, files: Vec::new(), copies: 0, kernel: KernelCopy::default() }
    }

    pub(super) fn on_notice(&mut self, notice: [u8; FILE_NOTICE], file: Option<Fd>) {
        let [a, b, c, d, len @ ..] = notice;
        let region = MemHandle::from_le_bytes([a, b, c, d]);
        let len = u64::from_le_bytes(len) as usize;
        let mapping = file.and_then(|file| Mapping::not_inherited(&file, len).ok());
        self.files.resize_with(GRANT_SLOTS, || None);
        self.files[slot_of(region)] = mapping.map(|mapping| (region, mapping));
    }

    /// Our mapping of one of the peer's regions.
    #[inline(always)]
    pub(super) fn file(&self, region: MemHandle) -> Option<Span> {
        match self.files.get(slot_of(region)) {
            Some(Some((mapped, file))) if *mapped == region => Some(file.span()),
            _ => None,
        }
    }

    /// Says whether the transfer was made. If not, it goes through the pipe, where the peer checks it.
    ///
    /// # Safety
    /// The local spans are valid.
    #[inline(always)]
    pub(super) unsafe fn transfer(&mut self, channel: &Channel, transfer: &Transfer<'_>) -> bool {
        let (file, remote) = (self.file(transfer.region), transfer.remote);
        if let (Some(file), Opcode::Write) = (file, transfer.opcode) {
            // The target's cache line is fetched while the checks are made.
            let offset = remote.address.wrapping_sub(self.table.start_hint(transfer.region));
            prefetch_for_write(file.address.wrapping_add(offset));
        }
        if channel.memory.word(channel.side.peer().landed()).load(Acquire) != transfer.requests {
            return false;
        }
        self.copies = self.copies.wrapping_add(1);
        let needed = match transfer.opcode {
            Opcode::Read => Access::READ,
            // The kernel has no atomic copy.
            Opcode::Atomic(_) if file.is_none() => return false,
            Opcode::Atomic(_) => Access::READ_WRITE,
            _ => Access::WRITE,
        };
        let granted = self.table.begin_copy(Mark::new(self.copies, transfer.region), needed.bits());
        let is_done = match (granted.filter(|region| region.contains(remote)), file) {
            (Some(region), Some(file)) if file.len == region.len => {
                let mapped =
                    Span::new(file.address + (remote.address - region.address), remote.len);
                // SAFETY: the span is within our mapping, and the caller vouches for the rest.
                unsafe {
                    match transfer.opcode {
                        Opcode::Atomic(atomic) => apply(atomic, transfer.local, mapped),
                        _ => {
                            copy(transfer, mapped);
                            true
                        }
                    }
                }
            }
            // SAFETY: as the caller promises.
            (Some(_), None) => unsafe { self.kernel.transfer(channel, transfer) },
            _ => false,
        };
        self.table.end_copy();
        is_done
    }
}

/// # Safety
/// `remote` and the local spans are valid, and equally long.
#[inline(always)]
unsafe fn copy(transfer: &Transfer<'_>, remote: Span) {
    if let (Opcode::Write, &[word]) = (transfer.opcode, transfer.local)
        && word.len == 8
        && remote.address.is_multiple_of(8)
    {
        // SAFETY: as the caller promises.
        unsafe { Span::new(remote.address, 8).publish(word.pointer().cast::<[u8; 8]>().read()) }
    } else {
        // SAFETY: as the caller promises.
        unsafe { copy_spans(transfer, remote) }
    }
}

/// # Safety
/// As for `copy`.
#[inline(never)]
unsafe fn copy_spans(transfer: &Transfer<'_>, mut remote: Span) {
    // SAFETY: as the caller promises.
    unsafe {
        if transfer.opcode == Opcode::Read {
            for span in transfer.local {
                remote = remote.skip(span.copy_from(remote));
            }
            return;
        }
        let ((mut body, last), mut word, mut gathered) = (remote.split_last_word(), [0; 8], 0);
        for &span in transfer.local {
            let count = body.copy_from(span);
            body = body.skip(count);
            gathered += Span::of_mut(&mut word[gathered..]).copy_from(span.skip(count));
        }
        last.publish(word);
    }
}

/// Does an atomic, unless its word is misaligned, which is left for the target to refuse.
///
/// # Safety
/// `word` is writable, and `local` is the operands of a descriptor.
#[inline(never)]
unsafe fn apply(atomic: Atomic, local: &[Span], word: Span) -> bool {
    let &[operands] = local else { return false };
    if !word.address.is_multiple_of(WORD) {
        return false;
    }
    let operands = operands.pointer().cast::<Operands>();
    // SAFETY: as the caller promises. A descriptor is aligned.
    unsafe { (*operands).value = atomic.apply(word.address, operands.read_volatile()) };
    true
}
