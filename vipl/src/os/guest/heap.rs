//! Running out of memory without ending the process.
//!
//! Rust aborts when an allocation fails, and most of the library's are too small and too many to be
//! checked one by one. So libvipl's allocator keeps a reserve for those, and two rules keep it from
//! running dry. Whatever makes an object, a thread or an fd first asks `check`. Whatever
//! grows with the traffic allocates through `fallibly`. Neither gets anything from the reserve.

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::{Cell, UnsafeCell};
use std::collections::VecDeque;
use std::io;
use std::mem::MaybeUninit;
use std::ptr::{self, NonNull};
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use linked_list_allocator::Heap;
use slab::Slab;

/// Enough to finish what is under way, report the failure and close. Its pages stay untouched.
const RESERVE_LEN: usize = 2 << 20;

/// More than any one object takes.
const HEADROOM: usize = 16 << 10;

thread_local! {
    static MAY_FAIL: Cell<bool> = const { Cell::new(false) };
}

/// Runs a `try_reserve`, or another allocation that can report its failure.
#[inline(never)]
pub(crate) fn fallibly<T, E>(allocate: impl FnOnce() -> Result<T, E>) -> io::Result<T> {
    let outer = MAY_FAIL.replace(true);
    let result = allocate();
    MAY_FAIL.set(outer);
    result.map_err(|_| io::Error::from_raw_os_error(libc::ENOMEM))
}

/// An empty vector with room for `len` items.
pub(crate) fn with_capacity<T>(len: usize) -> io::Result<Vec<T>> {
    let mut items = Vec::new();
    fallibly(|| items.try_reserve_exact(len))?;
    Ok(items)
}

pub(crate) fn zeroed(len: usize) -> io::Result<Vec<u8>> {
    let mut bytes = with_capacity(len)?;
    bytes.resize(len, 0);
    Ok(bytes)
}

/// Makes room for another item.
#[inline]
pub(crate) fn reserve<T>(items: &mut VecDeque<T>) -> io::Result<()> {
    if items.len() < items.capacity() { Ok(()) } else { fallibly(|| items.try_reserve(1)) }
}

/// Like `check`, if that many bytes more are needed at once.
pub(crate) fn check_for(bytes: usize) -> io::Result<()> {
    std::hint::black_box(with_capacity::<u8>(HEADROOM + bytes)?);
    Ok(())
}

/// Whether there is memory for another object.
pub(crate) fn check() -> io::Result<()> {
    check_for(0)
}

/// Makes room for another entry. A slab has no `try_reserve`, so its new size is checked first.
pub(crate) fn reserve_entry<T>(slab: &mut Slab<T>) -> io::Result<()> {
    if slab.len() == slab.capacity() {
        check_for(2 * slab.len() * size_of::<(T, usize)>())?;
        slab.reserve(1);
    }
    Ok(())
}

struct Reserve {
    /// The id of the process whose thread holds the lock, or 0.
    holder: AtomicU32,
    heap: UnsafeCell<Heap>,
}

// SAFETY: only `with` reaches the heap, under the lock.
unsafe impl Sync for Reserve {}

static RESERVE: Reserve =
    Reserve { holder: AtomicU32::new(0), heap: UnsafeCell::new(Heap::empty()) };
static mut BYTES: MaybeUninit<[u8; RESERVE_LEN]> = MaybeUninit::uninit();

impl Reserve {
    fn holds(block: *mut u8) -> bool {
        block.addr().wrapping_sub((&raw const BYTES).addr()) < RESERVE_LEN
    }

    /// `None` in a child that was forked while the heap was being changed.
    #[cold]
    fn with<T>(&self, work: impl FnOnce(&mut Heap) -> T) -> Option<T> {
        let process = std::process::id();
        while let Err(holder) = self.holder.compare_exchange(0, process, Acquire, Relaxed) {
            if holder != process {
                return None;
            }
            super::caller::sleep(std::time::Duration::from_micros(50));
        }
        // SAFETY: the lock is held.
        let heap = unsafe { &mut *self.heap.get() };
        if heap.size() == 0 {
            // SAFETY: this happens once, and nothing else uses the bytes.
            unsafe { heap.init((&raw mut BYTES).cast(), RESERVE_LEN) };
        }
        let result = work(heap);
        self.holder.store(0, Release);
        Some(result)
    }

    #[cold]
    fn allocate(&self, layout: Layout) -> *mut u8 {
        if !MAY_FAIL.get()
            && let Some(Ok(block)) = self.with(|heap| heap.allocate_first_fit(layout))
        {
            return block.as_ptr();
        }
        ptr::null_mut()
    }
}

/// The system's allocator, and the reserve when that fails.
pub struct Allocator;

// SAFETY: each block goes back to the allocator that it came from, which its address tells.
unsafe impl GlobalAlloc for Allocator {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        // SAFETY: as the caller promises.
        let block = unsafe { System.alloc(layout) };
        if block.is_null() { RESERVE.allocate(layout) } else { block }
    }

    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        // SAFETY: as the caller promises.
        unsafe {
            if Reserve::holds(block) {
                RESERVE.with(|heap| heap.deallocate(NonNull::new_unchecked(block), layout));
            } else {
                System.dealloc(block, layout);
            }
        }
    }

    unsafe fn realloc(&self, block: *mut u8, layout: Layout, size: usize) -> *mut u8 {
        // SAFETY: as the caller promises. A `realloc` that fails leaves the block as it was.
        unsafe {
            if !Reserve::holds(block)
                && let Some(grown) = NonNull::new(System.realloc(block, layout, size))
            {
                return grown.as_ptr();
            }
            let moved = self.alloc(Layout::from_size_align_unchecked(size, layout.align()));
            if !moved.is_null() {
                moved.copy_from_nonoverlapping(block, layout.size().min(size));
                self.dealloc(block, layout);
            }
            moved
        }
    }
}
