//! Direct copies to and from memory that is not in a file which we could map.

use std::io;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use super::channel::Channel;
use crate::heuristic::Heuristic;
use crate::os::cross_memory::{AddressSpace, KEEPS_ORDER};
use crate::os::random;
use crate::os::span::{Cursor, Span};
use crate::transport::direct::{Opcode, Transfer};

/// Above this the ring is quicker than the kernel's copy, even if the peer must first be woken.
const LIMIT: usize = 64 << 10;

/// Copies this close together are a stream, which the ring carries far faster.
const STREAM_GAP: Duration = Duration::from_nanos(700);
const STREAM_LENGTH: u32 = 8;

#[derive(Default)]
enum PeerMemory {
    #[default]
    Untried,
    Open(AddressSpace),
    Refused,
}

#[derive(Default)]
pub(super) struct KernelCopy {
    peer: PeerMemory,
    last: Option<Instant>,
    streak: u32,
    local: Cursor,
}

impl KernelCopy {
    /// Says whether the transfer was made.
    ///
    /// # Safety
    /// The local spans are valid.
    #[inline(never)]
    pub(super) unsafe fn transfer(&mut self, channel: &Channel, transfer: &Transfer<'_>) -> bool {
        if !KEEPS_ORDER || transfer.announced || transfer.remote.len > LIMIT {
            return false;
        }
        // The kernel may store a shorter last word byte by byte, and the target could see half of it.
        let last_word = transfer.remote.split_last_word().1;
        if transfer.opcode != Opcode::Read && !matches!(last_word.len, 1 | 8) {
            return false;
        }
        let in_stream = self.last.is_some_and(|last| last.elapsed() < STREAM_GAP);
        self.streak = if in_stream { self.streak + 1 } else { 0 };
        if let PeerMemory::Untried = self.peer {
            self.peer = open(channel).map_or_else(|error| refused(&error), PeerMemory::Open);
        }
        let PeerMemory::Open(space) = &mut self.peer else { return false };
        if self.streak >= STREAM_LENGTH && Heuristic::WriteStreams.is_on() {
            return false;
        }
        // SAFETY: as the caller promises.
        let copied = unsafe {
            match transfer.opcode {
                Opcode::Read => space.read(transfer.remote, transfer.local),
                _ => write(space, transfer, &mut self.local),
            }
        };
        self.last = Some(Instant::now());
        match copied {
            // A write that stopped short has not stored its last word, so the ring may repeat it.
            Ok(is_whole) => return is_whole,
            Err(error) if error.raw_os_error() == Some(libc::EFAULT) => {}
            Err(error) => self.peer = refused(&error),
        }
        false
    }
}

fn refused(error: &io::Error) -> PeerMemory {
    tracing::info!("RDMA on this host goes through the ring, as a direct copy is refused: {error}");
    PeerMemory::Refused
}

/// The last word goes in a span of its own, so that it lands last.
///
/// # Safety
/// The local spans are readable.
unsafe fn write(
    space: &mut AddressSpace,
    transfer: &Transfer<'_>,
    list: &mut Cursor,
) -> io::Result<bool> {
    let (body, last) = transfer.remote.split_last_word();
    let (mut word, mut left, mut gathered) = ([0; 8], body.len, 0);
    let word = Span::of_mut(&mut word).take(last.len);
    list.clear();
    for &span in transfer.local {
        let part = span.take(left);
        list.push(part);
        left -= part.len;
        // SAFETY: as the caller promises.
        gathered += unsafe { word.skip(gathered).copy_from(span.skip(part.len)) };
    }
    list.push(word);
    space.write(transfer.remote, list.rest())
}

/// Finds the peer's address space, and tests a copy each way on the file that we share. Some
/// sandboxes report a copy that they have not made.
fn open(channel: &Channel) -> io::Result<AddressSpace> {
    let pid = channel.socket.credentials()?.pid;
    if pid <= 0 {
        return Err(io::Error::other("the peer is in another PID namespace"));
    }
    let landmark = channel.memory.word(channel.side.peer().landmark()).load(Relaxed);
    if landmark == 0 {
        return Err(io::Error::other("the peer could not map the page that identifies it"));
    }
    let mut space = AddressSpace::new(pid, landmark as usize);
    let ours = channel.memory.word(channel.side.copy_test());
    let theirs = Span::new(channel.peer_mapping().wrapping_add(channel.side.copy_test()), 8);
    let (nonce, mut found) = (u64::from_ne_bytes(random()?), [0; 8]);
    ours.store(nonce, Relaxed);
    // SAFETY: the buffer is ours.
    unsafe { space.read(theirs, &[Span::of_mut(&mut found)]) }?;
    // The read comes first, so that nothing is written to an address that the peer got wrong.
    let works = u64::from_ne_bytes(found) == nonce
        && space.write(theirs, &[Span::of(&(!nonce).to_ne_bytes())])?
        && ours.load(Relaxed) == !nonce;
    if works { Ok(space) } else { Err(io::Error::other("a test copy had no effect")) }
}
