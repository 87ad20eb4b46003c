//! The descriptors that one queue holds. Each must come back once, in order and intact.

use std::sync::Mutex;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};

use vipl_ffi::*;

use crate::memory::{Parcel, TEXT};
use crate::rounds::Tally;

pub static DELIVERED: Tally = Tally::new("messages");
pub static READ: Tally = Tally::new("RDMA reads");
pub static FAILED: Tally = Tally::new("failed or flushed");

#[derive(Default)]
pub struct Ledger {
    book: Mutex<Book>,
    /// The highest number that has come back.
    highest: AtomicU64,
}

#[derive(Default)]
struct Book {
    posted: Vec<(u64, Parcel)>,
    count: u64,
    is_written_off: bool,
}

/// What had come back before a dequeue began. It can only find something later.
#[derive(Clone, Copy, Default)]
pub struct Floor(u64);

impl Ledger {
    /// The lock is held while `post` runs, so that the numbers are in the queue's order.
    pub fn enter(&self, parcel: Parcel, post: impl FnOnce(&Parcel) -> bool) {
        let mut book = self.book.lock().unwrap();
        if post(&parcel) {
            assert!(!book.is_written_off, "a post succeeded after its NIC was closed");
            book.count += 1;
            let number = book.count;
            book.posted.push((number, parcel));
        }
    }

    pub fn floor(&self) -> Floor {
        Floor(self.highest.load(SeqCst))
    }

    /// Takes a descriptor off the books. It is freed when the result is dropped.
    pub fn take(&self, floor: Floor, descriptor: usize) -> Option<Parcel> {
        let mut book = self.book.lock().unwrap();
        let Some(index) = book.posted.iter().position(|(_, it)| it.0.address == descriptor) else {
            assert!(book.is_written_off, "a descriptor came back twice, or on the wrong queue");
            return None;
        };
        let (number, parcel) = book.posted.remove(index);
        assert!(number > floor.0, "descriptor {number} came back after {}", floor.0);
        self.highest.fetch_max(number, SeqCst);
        Some(parcel)
    }

    /// Takes a descriptor that has finished, and checks it.
    pub fn settle(&self, floor: Floor, descriptor: usize) {
        let Some(parcel) = self.take(floor, descriptor) else { return };
        let head = parcel.head();
        assert!(parcel.is_done(), "a descriptor came back unfinished");
        if FAILED.add(head.Status & VIP_STATUS_ERROR_MASK != 0) {
            return;
        }
        let operation = head.Status & VIP_STATUS_OP_MASK;
        DELIVERED.add(operation == VIP_STATUS_OP_RECEIVE);
        READ.add(operation == VIP_STATUS_OP_RDMA_READ);
        let text = &TEXT[head.ImmediateData as usize..][..head.Length as usize];
        assert!(
            parcel.holds(text),
            "{} bytes of status {:#x} are damaged",
            text.len(),
            head.Status
        );
    }

    /// The NIC has been closed, so nothing comes back, and the memory is ours to free at once.
    pub fn write_off(&self) {
        let mut book = self.book.lock().unwrap();
        book.is_written_off = true;
        book.posted.clear();
    }

    pub fn outstanding(&self) -> usize {
        self.book.lock().unwrap().posted.len()
    }
}
