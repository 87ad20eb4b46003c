//! The initiator's half of direct access: it copies to or from what the peer has granted, through
//! a mapping of the region's file if there is one, and else through the kernel.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::time::{Duration, Instant};

use super::channel::Channel;
use super::grants::{FILE_NOTICE, slot_of};
use super::layout::GRANT_SLOTS;
use crate::os::cross_memory;
use crate::os::fork::Fd;
use crate::os::mapping::{Mapping, prefetch_for_write};
use crate::os::span::{Cursor, Span};
use crate::transport::direct::{Opcode, Transfer};
use crate::via::attributes::Access;
use crate::via::region::MemHandle;

/// Above this the ring is quicker than the kernel's copy, even if the peer must first be woken.
const KERNEL_COPY_LIMIT: usize = 64 << 10;

/// Kernel copies this close together are a stream, which the ring carries far faster.
const STREAM_GAP: Duration = Duration::from_nanos(700);
const STREAM_LENGTH: u32 = 8;

/// Too short for a process to end, be reaped, and have its id come round to another.
const STILL_ALIVE: Duration = Duration::from_micros(20);

pub(super) struct RemoteAccess {
    /// `None` if the kernel will not copy for us.
    pid: Option<i32>,
    /// By slot, so that a peer cannot make us keep more mappings than it has grants.
    files: Vec<Option<(MemHandle, Mapping)>>,
    marks: u32,
    last_kernel_copy: Option<Instant>,
    streak: u32,
    seen_alive: Option<Instant>,
    local: Cursor,
}

impl RemoteAccess {
    pub(super) fn new(channel: &Channel) -> Self {
        let pid = channel.socket.credentials().ok().map(|peer| peer.pid);
        Self {
            pid: pid.filter(|&pid| pid > 0 && cross_memory::KEEPS_ORDER),
            files: Vec::new(),
            marks: 0,
            last_kernel_copy: None,
            streak: 0,
            seen_alive: None,
            local: Cursor::default(),
        }
    }

    pub(super) fn on_notice(&mut self, notice: [u8; FILE_NOTICE], file: Option<Fd>) {
        let [a, b, c, d, len @ ..] = notice;
        let region = MemHandle::from_le_bytes([a, b, c, d]);
        let len = u64::from_le_bytes(len) as usize;
        let mapping = file.and_then(|file| Mapping::not_inherited(&file, len).ok());
        self.files.resize_with(GRANT_SLOTS, || None);
        self.files[slot_of(region)] = mapping.map(|mapping| (region, mapping));
    }

    /// Says whether the transfer was made. If not, the pipe gets the peer's own verdict on it.
    ///
    /// # Safety
    /// The local spans are valid.
    #[inline(always)]
    pub(super) unsafe fn transfer(&mut self, channel: &Channel, transfer: &Transfer<'_>) -> bool {
        let Channel { memory, side, .. } = channel;
        let file = match self.files.get(slot_of(transfer.region)) {
            Some(Some((region, file))) if *region == transfer.region => Some(file.span()),
            _ => None,
        };
        if let (Some(file), Opcode::Write) = (file, transfer.opcode) {
            // The line comes while the checks are made, so this address is still unchecked.
            let start = memory.word(side.peer().grant(slot_of(transfer.region)) + 8).load(Relaxed);
            let offset = transfer.remote.address.wrapping_sub(start as usize);
            prefetch_for_write(file.address.wrapping_add(offset));
        }
        if memory.word(side.peer().landed()).load(Acquire) != transfer.requests {
            return false;
        }
        self.marks = self.marks.wrapping_add(1);
        let mark = memory.word(side.mark());
        mark.store(u64::from(self.marks) << 32 | u64::from(transfer.region), SeqCst);
        let done = match (granted(channel, transfer), file) {
            (None, _) => false,
            (Some(region), Some(file)) if file.len == region.len => {
                let offset = transfer.remote.address - region.address;
                // SAFETY: the span is within our mapping, and the caller vouches for the rest.
                unsafe { self.copy(transfer, file.skip(offset).take(transfer.remote.len)) };
                true
            }
            // SAFETY: as the caller promises.
            _ => unsafe { self.copy_by_kernel(channel, transfer) },
        };
        mark.store(0, Release);
        done
    }

    /// # Safety
    /// `remote` and the local spans are valid, and equally long.
    #[inline(always)]
    unsafe fn copy(&mut self, transfer: &Transfer<'_>, remote: Span) {
        if let (Opcode::Write, &[word]) = (transfer.opcode, transfer.local)
            && word.len == 8
            && remote.address.is_multiple_of(8)
        {
            // SAFETY: as the caller promises.
            unsafe { Span::new(remote.address, 8).publish(word.pointer().cast::<[u8; 8]>().read()) }
        } else {
            // SAFETY: as the caller promises.
            unsafe { self.copy_spans(transfer, remote) }
        }
    }

    /// # Safety
    /// As for `copy`.
    #[inline(never)]
    unsafe fn copy_spans(&mut self, transfer: &Transfer<'_>, remote: Span) {
        self.local.clear();
        transfer.local.iter().for_each(|&span| self.local.push(span));
        // SAFETY: as the caller promises.
        unsafe {
            if transfer.opcode == Opcode::Read {
                self.local.scatter(remote);
            } else {
                let (body, last) = remote.split_last_word();
                let mut word = [0; 8];
                self.local.gather(body);
                self.local.gather(Span::of_mut(&mut word));
                last.publish(word);
            }
        }
    }

    /// # Safety
    /// The local spans are valid.
    #[inline(never)]
    unsafe fn copy_by_kernel(&mut self, channel: &Channel, transfer: &Transfer<'_>) -> bool {
        let Some(pid) = self.pid else { return false };
        if transfer.announced || transfer.remote.len > KERNEL_COPY_LIMIT {
            return false;
        }
        let now = Instant::now();
        let in_stream = self.last_kernel_copy.is_some_and(|last| now - last < STREAM_GAP);
        self.streak = if in_stream { self.streak + 1 } else { 0 };
        if self.streak >= STREAM_LENGTH {
            return false;
        }
        if !self.is_alive(channel, now, STILL_ALIVE) {
            return false;
        }
        let read = transfer.opcode == Opcode::Read;
        let parts = <[Span; 2]>::from(transfer.remote.split_last_word());
        let remote =
            if read || parts[0].len == 0 { std::slice::from_ref(&transfer.remote) } else { &parts };
        // SAFETY: as the caller promises.
        let copied = unsafe { cross_memory::copy(pid, transfer.local, remote, read) };
        // Looking again now, while the peer is busy, spares the next transfer the wait.
        self.is_alive(channel, now, STILL_ALIVE / 2);
        self.last_kernel_copy = Some(Instant::now());
        if let Err(error) = &copied
            && error.raw_os_error() != Some(libc::EFAULT)
        {
            tracing::info!(
                "RDMA on this host goes through the ring, as the kernel refuses a direct copy: {error}"
            );
            self.pid = None;
        }
        copied.is_ok_and(|count| count == transfer.remote.len)
    }

    /// While the socket is open, the pid is still the peer's, and still runs the same program.
    fn is_alive(&mut self, channel: &Channel, now: Instant, within: Duration) -> bool {
        if self.seen_alive.is_none_or(|seen| now - seen > within) {
            self.seen_alive = (!channel.socket.has_hung_up()).then_some(now);
        }
        self.seen_alive.is_some()
    }
}

/// The whole region, if the peer's grant allows the transfer. Our mark must be set.
#[inline(always)]
fn granted(channel: &Channel, transfer: &Transfer<'_>) -> Option<Span> {
    let at = channel.side.peer().grant(slot_of(transfer.region));
    let word = |index: usize| channel.memory.word(at + 8 * index).load(SeqCst);
    let name = word(0);
    let region = Span::new(word(1) as usize, word(2) as usize);
    let needed = if transfer.opcode == Opcode::Read { Access::READ } else { Access::WRITE };
    let allowed = name as MemHandle == transfer.region
        && Access::from_bits((name >> 32) as u8).allows(needed);
    // The slot may have been reused between the loads.
    let sound = word(0) == name && region.address.checked_add(region.len).is_some();
    (allowed && sound && region.contains(transfer.remote)).then_some(region)
}
