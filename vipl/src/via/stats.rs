//! What a program can count of its connections.

use serde::{Deserialize, Serialize};

use super::close_reason::CloseReason;

/// What a VI has done since it was made, or what all the VIs of a NIC have done, dropped ones too.
///
/// Operations count once they have succeeded. The counts only rise, so the difference between two
/// readings gives a rate. Those from `sends_in_flight` on describe the present moment.
///
/// ```
/// fn print_metrics(nic: &vipl::Nic) {
///     let stats = nic.stats();
///     println!("served_bytes {}", stats.served.bytes_read + stats.served.bytes_written);
///     println!("registered_bytes {}", stats.registered_bytes);
///     for (reason, count) in stats.ended {
///         println!("ended{{reason=\"{reason:?}\"}} {count}");
///     }
/// }
/// ```
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Stats {
    /// Messages that were sent.
    pub sent: u64,
    /// The bytes of those messages.
    pub bytes_sent: u64,
    /// Receives that a message or a write's immediate data has completed.
    pub received: u64,
    /// The bytes of those messages.
    pub bytes_received: u64,
    /// This side's RDMA on the peer's memory.
    pub issued: RdmaStats,
    /// The peer's RDMA on this side's memory. On one host, the peer counts the copies that it makes
    /// itself, a moment after each.
    pub served: RdmaStats,
    /// Whether `served` may be too low. An RDMA device serves most reads and writes without telling
    /// this side, so only the peer's `issued` has them all.
    pub served_is_partial: bool,
    /// Descriptors that failed other than by a flush, and errors that no descriptor could report.
    pub errors: u64,
    /// How many connections have ended for each reason.
    pub ended: Vec<(CloseReason, u64)>,
    /// How often the NIC has registered memory. A VI gives the count of its NIC.
    pub registrations: u64,
    /// Sends and RDMA operations that are posted, and have not finished.
    pub sends_in_flight: u64,
    /// Receives that wait for a message. For a NIC, those in shared receive queues count too.
    pub receives_posted: u64,
    /// How many of the VIs are connected.
    pub connected: u64,
    /// How many ranges of memory the NIC has registered now. A VI gives the count of its NIC.
    pub regions: u64,
    /// The bytes of those ranges.
    pub registered_bytes: u64,
}

/// The RDMA in one direction of [`Stats`].
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct RdmaStats {
    /// RDMA writes.
    pub writes: u64,
    /// The bytes of those writes.
    pub bytes_written: u64,
    /// RDMA reads.
    pub reads: u64,
    /// The bytes of those reads.
    pub bytes_read: u64,
    /// Atomic operations.
    pub atomics: u64,
}

impl RdmaStats {
    pub(crate) fn operations(&self) -> u64 {
        self.writes + self.reads + self.atomics
    }

    /// The sums wrap, as a peer on this host can put any number into its counts.
    pub(crate) fn add(&mut self, other: Self) {
        self.writes = self.writes.wrapping_add(other.writes);
        self.bytes_written = self.bytes_written.wrapping_add(other.bytes_written);
        self.reads = self.reads.wrapping_add(other.reads);
        self.bytes_read = self.bytes_read.wrapping_add(other.bytes_read);
        self.atomics = self.atomics.wrapping_add(other.atomics);
    }
}

impl Stats {
    pub(crate) fn add(&mut self, other: &Self) {
        self.sent += other.sent;
        self.bytes_sent += other.bytes_sent;
        self.received += other.received;
        self.bytes_received += other.bytes_received;
        self.issued.add(other.issued);
        self.served.add(other.served);
        self.served_is_partial |= other.served_is_partial;
        self.errors += other.errors;
        for &(reason, count) in &other.ended {
            count_ends(&mut self.ended, reason, count);
        }
        self.sends_in_flight += other.sends_in_flight;
        self.receives_posted += other.receives_posted;
        self.connected += other.connected;
        self.registrations += other.registrations;
        self.regions += other.regions;
        self.registered_bytes += other.registered_bytes;
    }
}

pub(crate) fn count_ends(ended: &mut Vec<(CloseReason, u64)>, reason: CloseReason, count: u64) {
    match ended.iter_mut().find(|(known, _)| *known == reason) {
        Some((_, sum)) => *sum += count,
        None => ended.push((reason, count)),
    }
}
