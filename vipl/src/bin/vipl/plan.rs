//! One round of a measurement, as the initiator describes it to the responder, and the data in it.

use serde::{Deserialize, Serialize};
use vipl::limits::MAX_TRANSFER_SIZE;

#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize, clap::ValueEnum)]
pub enum Operation {
    /// Send and receive
    Send,
    /// RDMA write, to a peer that watches its memory
    Write,
    /// RDMA read
    Read,
}

#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Plan {
    pub operation: Operation,
    /// Many transfers in flight, and not one there and one back.
    pub stream: bool,
    pub blocking: bool,
    pub check: bool,
    pub size: usize,
    /// The number of the first transfer, which is never 0, and how many there are.
    pub first: u64,
    pub count: u64,
}

impl Plan {
    pub fn is_valid(&self) -> bool {
        let least = if self.operation == Operation::Write { 8 } else { 0 };
        (least..=MAX_TRANSFER_SIZE).contains(&self.size)
            && self.first != 0
            && self.first.checked_add(self.count).is_some()
    }

    pub fn numbers(&self) -> std::ops::Range<u64> {
        self.first..self.first + self.count
    }

    /// How many transfers are in flight at once. Large ones are fewer, to stay in the cache.
    pub fn window(&self) -> u64 {
        if self.stream { ((512 << 10) / self.size.max(1)).clamp(2, 64) as u64 } else { 1 }
    }

    /// A region holds one transfer at its end, so that the transfer's last word is a whole one.
    pub fn region_len(&self) -> usize {
        self.size.next_multiple_of(8).max(8)
    }

    pub fn offset(&self) -> usize {
        self.region_len() - self.size
    }

    /// Makes the bytes of transfer `number`. A write ends in its number, which the target watches for.
    #[inline]
    pub fn fill(&self, bytes: &mut [u8], number: u64) {
        if self.check {
            let (words, rest) = bytes.as_chunks_mut();
            for (word, index) in words.iter_mut().zip(0..) {
                *word = pattern(number, index);
            }
            rest.fill(number as u8);
        }
        if let (Operation::Write, Some(last)) = (self.operation, bytes.last_chunk_mut()) {
            *last = number.to_le_bytes();
        }
    }

    #[inline]
    pub fn verify(&self, bytes: &[u8], number: u64) -> Result<(), String> {
        if bytes.len() != self.size || (self.check && !self.is_intact(bytes, number)) {
            return Err(format!("the data of transfer {number}, of {} bytes, is wrong", self.size));
        }
        Ok(())
    }

    fn is_intact(&self, bytes: &[u8], number: u64) -> bool {
        // A write ends in its number, which has been checked by the wait for it.
        let is_write = self.operation == Operation::Write;
        let (words, rest) = bytes[..self.size - if is_write { 8 } else { 0 }].as_chunks();
        let mut is_intact = is_write || rest.iter().all(|&byte| byte == number as u8);
        // With no early exit, the compiler can vectorise the loop.
        for (word, index) in words.iter().zip(0..) {
            is_intact &= *word == pattern(number, index);
        }
        is_intact
    }
}

#[inline]
fn pattern(number: u64, index: u64) -> [u8; 8] {
    (number << 32).wrapping_add(number).wrapping_add(index).to_le_bytes()
}
