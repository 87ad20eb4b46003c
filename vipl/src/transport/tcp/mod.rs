//! TCP: each record goes behind its length, and bulk bytes go as they are. Records are staged and
//! read ahead, so that one system call moves many. Bulk bytes go straight to and from their buffers,
//! unless the connection is encrypted.

pub(crate) mod encryption;
pub(crate) mod multipath;
pub(super) mod setup;
mod watch;

use std::io;
use std::sync::Arc;
use std::time::{Duration, Instant};

use self::encryption::{Encryption, LONGEST_PLAINTEXT};
use self::multipath::Multipath;
use self::watch::{CHECK_EVERY, DeliveryWatch, Sample};
use super::NetworkPipe;
use super::cipher::Ciphers;
use super::pipe::{
    Batched, CallerWakeup, Failure, Interest, Pipe, RailReport, RecordFlags, Sleeper, WaitSource,
};
use crate::os::heap;
use crate::os::park::Deadline;
use crate::os::pipe_socket::PipeSocket;
use crate::os::poller::{Interest as EpollFlags, QUIET, Watched};
use crate::os::socket::{Socket, TcpInfo, would_block};
use crate::os::span::{Cursor, Span};

const PREFIX: usize = 4;
const RECORD_LIMIT: usize = (8 << 10) + 64;
const STAGING: usize = 24 << 10;
const READ_AHEAD: usize = 24 << 10;

pub(crate) struct TcpPipe {
    socket: PipeSocket,
    /// With it, every count of bytes here is of plaintext.
    encryption: Option<Encryption>,
    /// What the poller waits for, and what a sleeping caller does in its place.
    interest: EpollFlags,
    lent: EpollFlags,
    staged: Vec<u8>,
    /// How many bytes the kernel has taken, and how many of those it is known to have sent.
    accepted: u64,
    departed: u64,
    writable_when_sent: bool,
    write_failed: bool,
    /// Read ahead, and unused from `taken` on.
    input: Vec<u8>,
    taken: usize,
    peeked: usize,
    /// The last read emptied the socket, so the next one can wait for the next poll.
    emptied: bool,
    failure: Option<Failure>,
    spans: Vec<Span>,
    /// `accepted` when everything was last seen acknowledged.
    acknowledged: u64,
    /// While some of it is not, and when to check next.
    watch: Option<(DeliveryWatch, Instant)>,
    /// Set on an MPTCP socket.
    multipath: Option<Multipath>,
}

impl TcpPipe {
    pub(crate) fn new(socket: Watched<Arc<Socket>>, ciphers: Option<Ciphers>) -> Self {
        socket.watch(QUIET);
        // Now, so that no message of the peer's can find memory short.
        let allocate = || {
            let encryption = ciphers.map(Encryption::new).transpose()?;
            io::Result::Ok((
                heap::with_capacity(STAGING)?,
                heap::with_capacity(READ_AHEAD)?,
                encryption,
            ))
        };
        // A pipe that has failed neither sends nor receives, so it needs no cipher.
        let ((staged, input, encryption), failure) = match allocate() {
            Ok(buffers) => (buffers, None),
            Err(_) => ((Vec::new(), Vec::new(), None), Some(Failure::OutOfMemory)),
        };
        Self {
            multipath: Multipath::of(&socket),
            socket: PipeSocket::new(socket, QUIET),
            encryption,
            interest: QUIET,
            lent: EpollFlags::empty(),
            staged,
            accepted: 0,
            departed: 0,
            writable_when_sent: false,
            write_failed: failure.is_some(),
            input,
            taken: 0,
            peeked: 0,
            emptied: false,
            failure,
            spans: Vec::new(),
            acknowledged: 0,
            watch: None,
        }
    }

    /// `None` once there is no need to watch.
    fn sample(&mut self) -> Option<Sample> {
        if let Some(multipath) = &mut self.multipath {
            return Some(multipath.sample(&self.socket));
        }
        let pending @ 1.. = self.socket.unacknowledged() else {
            self.acknowledged = self.accepted;
            return None;
        };
        let TcpInfo { segments_in, bytes_acknowledged, retransmits, .. } =
            self.socket.tcp_info()?;
        Some(Sample {
            segments_in,
            bytes_acknowledged,
            retransmits,
            pending,
            next_try: Duration::ZERO,
        })
    }

    /// Sends what is staged and then `bulk`, and says how much of `bulk` the kernel took.
    ///
    /// # Safety
    /// `bulk` is readable.
    unsafe fn send(&mut self, bulk: &[Span]) -> usize {
        if self.write_failed {
            return 0;
        }
        self.set_writable_when_sent(false);
        self.spans.clear();
        self.spans.push(Span::of(&self.staged));
        self.spans.extend(bulk.iter().take(libc::UIO_MAXIOV as usize - 1));
        let sent = match &mut self.encryption {
            // SAFETY: what is staged is ours, and the caller vouches for `bulk`.
            Some(encryption) => unsafe {
                encryption.sealer.send(&self.spans, |sealed| self.socket.send(sealed))
            },
            None if bulk.is_empty() => self.socket.send(&self.staged),
            None => self.socket.send_spans(&self.spans),
        };
        self.count_sent(sent)
    }

    /// Takes in the result of a send, and says how many bytes went beyond what was staged.
    fn count_sent(&mut self, sent: io::Result<usize>) -> usize {
        let count = sent.unwrap_or_else(|error| {
            self.write_failed = !would_block(&error);
            // If the peer has gone, its last messages are still to be read, so that is no failure yet.
            self.failure = self.failure.or(Failure::of_this_side(&error));
            0
        });
        self.accepted += count as u64;
        let from_staged = count.min(self.staged.len());
        self.staged.drain(..from_staged);
        count - from_staged
    }

    fn set_interest(&mut self, interest: EpollFlags) {
        if std::mem::replace(&mut self.interest, interest) != interest {
            self.socket.watch(interest);
        }
    }

    fn set_writable_when_sent(&mut self, on: bool) {
        if self.writable_when_sent != on {
            self.writable_when_sent = on;
            self.socket.writable_when_sent(on);
        }
    }

    /// Reads into `bulk` and then ahead, and says how much went into `bulk`.
    ///
    /// # Safety
    /// `bulk` is writable.
    unsafe fn receive(&mut self, bulk: &[Span]) -> usize {
        if self.failure.is_some() || std::mem::take(&mut self.emptied) {
            return 0;
        }
        self.input.drain(..std::mem::take(&mut self.taken));
        self.input.reserve_exact(READ_AHEAD - self.input.len());
        let kept = self.input.len();
        let ahead = Span::new(self.input.as_mut_ptr().expose_provenance(), READ_AHEAD).skip(kept);
        self.spans.clear();
        self.spans.extend(bulk);
        self.spans.push(ahead);
        // SAFETY: `ahead` is the vector's spare room, and the caller vouches for `bulk`.
        let received = unsafe {
            match &mut self.encryption {
                Some(encryption) => encryption
                    .opener
                    .receive(&self.spans, |room| self.socket.receive_spans(&[room])),
                None => self.socket.receive_spans(&self.spans),
            }
        };
        match &received {
            Ok(0) => self.failure = Some(Failure::HungUp),
            Err(error) if !would_block(error) => self.failure = Some(self.cause_of(error)),
            _ => {}
        }
        let count = received.unwrap_or(0);
        let into_bulk = count.min(bulk.iter().map(|span| span.len).sum());
        // SAFETY: the kernel has filled that much of the spare room.
        unsafe { self.input.set_len(kept + count - into_bulk) };
        self.emptied = bulk.is_empty() && (1..ahead.len).contains(&count);
        into_bulk
    }

    fn cause_of(&self, error: &io::Error) -> Failure {
        if error.kind() == io::ErrorKind::InvalidData {
            return Failure::Tampered;
        }
        if error.kind() != io::ErrorKind::ConnectionReset {
            return Failure::of_this_side(error).unwrap_or(Failure::Silent);
        }
        match &self.watch {
            Some((watch, _)) => watch.on_reset(Instant::now()),
            None => Failure::HungUp,
        }
    }

    fn buffered_record(&mut self) -> Option<Span> {
        let (prefix, rest) = self.input[self.taken..].split_first_chunk::<PREFIX>()?;
        let len = u32::from_le_bytes(*prefix) as usize;
        if len > RECORD_LIMIT {
            self.failure = Some(Failure::Malformed);
            return None;
        }
        self.peeked = PREFIX + len;
        rest.get(..len).map(Span::of)
    }
}

impl Pipe for TcpPipe {
    fn record_limit(&self) -> usize {
        RECORD_LIMIT
    }

    fn is_cheap_to_poll(&self) -> bool {
        false
    }

    fn reserve(&mut self, len: usize) -> Option<Span> {
        if self.staged.len() + PREFIX + len > STAGING {
            self.flush();
        }
        if self.write_failed || self.staged.len() + PREFIX + len > STAGING {
            return None;
        }
        self.staged.reserve_exact(STAGING - self.staged.len());
        let all = Span::new(self.staged.as_mut_ptr().expose_provenance(), STAGING);
        Some(all.skip(self.staged.len() + PREFIX).take(len))
    }

    fn commit(&mut self, len: usize, _: RecordFlags) {
        self.staged.extend((len as u32).to_le_bytes());
        // SAFETY: `reserve` made the room, and the record has been written there.
        unsafe { self.staged.set_len(self.staged.len() + len) };
    }

    unsafe fn write_bulk(&mut self, from: &mut Cursor) {
        // SAFETY: as the caller promises.
        from.advance(unsafe { self.send(from.rest()) });
    }

    fn flush(&mut self) {
        if !self.staged.is_empty() {
            // SAFETY: there is no bulk.
            unsafe { self.send(&[]) };
        }
    }

    fn peek(&mut self) -> Option<Span> {
        if let Some(record) = self.buffered_record() {
            return Some(record);
        }
        // SAFETY: there is no bulk.
        unsafe { self.receive(&[]) };
        self.buffered_record()
    }

    fn consume(&mut self, _: bool) {
        self.taken += self.peeked;
    }

    unsafe fn read_bulk(&mut self, into: &mut Cursor) {
        // SAFETY: the source is our own buffer, and the caller vouches for `into`.
        unsafe {
            self.taken += into.scatter(Span::of(&self.input[self.taken..]));
            if into.remaining() != 0 {
                into.advance(self.receive(into.rest()));
            }
        }
    }

    fn failure(&self) -> Option<Failure> {
        self.failure
    }

    fn arm(&mut self, wants: Interest) -> bool {
        let mut departure = wants.contains(Interest::DEPARTURE);
        if let Some(multipath) = &mut self.multipath {
            multipath.awaits_departure = std::mem::take(&mut departure);
        }
        let needs_room = wants.contains(Interest::ROOM) || !self.staged.is_empty();
        self.set_writable_when_sent(departure && !needs_room);
        let mut interest = EpollFlags::IN | EpollFlags::ONESHOT;
        interest.set(EpollFlags::OUT, (needs_room || departure) && !self.write_failed);
        self.set_interest(interest - self.lent);
        self.emptied = false;
        self.has_read_ahead()
    }

    fn on_event(&mut self) {
        self.interest = QUIET;
        self.emptied = false;
    }

    fn handle_timeout(&mut self, now: Instant) -> Deadline {
        let is_within_record =
            self.encryption.as_ref().is_some_and(|it| it.sealer.is_within_record());
        if self.acknowledged == self.accepted && !is_within_record && self.multipath.is_none() {
            return None;
        }
        let (mut watch, mut next_check) =
            self.watch.take().unwrap_or_else(|| (DeliveryWatch::new(now), now + CHECK_EVERY));
        if now >= next_check {
            if let Some(failure) = watch.check(now, self.sample()?) {
                // An orderly end would wait behind the data that does not get through.
                self.socket.reset_on_close();
                self.failure.get_or_insert(failure);
                return None;
            }
            next_check = now + CHECK_EVERY;
        }
        self.watch = Some((watch, next_check));
        let is_due = self.multipath.as_ref().is_some_and(|it| it.awaits_departure);
        Some(if is_due { now } else { next_check })
    }

    fn linger(&mut self) -> usize {
        // Staged bytes may share a sealed record with bulk bytes that the link has given up.
        if let Some(encryption) = &mut self.encryption
            && !self.staged.is_empty()
            && !self.write_failed
        {
            let sent = encryption.sealer.send_sealed(|sealed| self.socket.send(sealed));
            self.count_sent(sent);
        }
        for _ in 0..64 {
            (self.taken, self.emptied) = (self.input.len(), false);
            // SAFETY: there is no bulk.
            unsafe { self.receive(&[]) };
            if self.input.is_empty() {
                break;
            }
        }
        self.staged.len()
            + match self.multipath {
                None => self.socket.unacknowledged(),
                Some(_) => multipath::unacknowledged(&self.socket),
            }
    }
}

impl Batched for TcpPipe {
    fn has_read_ahead(&mut self) -> bool {
        let has_more = |it: &Encryption| it.opener.has_input() || it.opener.may_have_left_input();
        self.taken != self.input.len() || self.encryption.as_ref().is_some_and(has_more)
    }

    fn keeps_time(&self) -> bool {
        self.multipath.is_some()
    }

    fn is_slow_to_depart(&self) -> bool {
        self.multipath.as_ref().is_some_and(|it| it.has_subflows)
    }

    fn written(&self) -> u64 {
        self.accepted + self.staged.len() as u64
    }

    /// What the kernel holds unsent is lost if the process is killed and any input then comes. What
    /// it has sent and the network drops is covered by the wait in `os::exit`.
    fn departed(&mut self) -> u64 {
        if self.departed != self.accepted {
            let mut unsent = match &self.multipath {
                None => self.socket.unsent(),
                Some(multipath) => multipath.undeparted(&self.socket),
            };
            if unsent != 0 && self.encryption.is_some() {
                // The peer can use none of a sealed record until it has the whole of it.
                unsent += LONGEST_PLAINTEXT;
            }
            self.departed = self.departed.max(self.accepted.saturating_sub(unsent as u64));
        }
        self.departed
    }
}

/// It stays armed until its next event, as disarming would cost a system call.
impl NetworkPipe for TcpPipe {
    fn rails(&self) -> Vec<RailReport> {
        if self.multipath.is_some() { multipath::reports(&self.socket) } else { Vec::new() }
    }

    fn socket(&mut self) -> Option<&mut PipeSocket> {
        Some(&mut self.socket)
    }

    fn caller_wakeup(&mut self) -> Option<&mut dyn CallerWakeup> {
        Some(self)
    }
}

impl CallerWakeup for TcpPipe {
    fn lend(&mut self, sleeper: Sleeper<'_>) -> Option<WaitSource> {
        if !self.lent.is_empty()
            || !self.interest.contains(EpollFlags::IN)
            || !sleeper.parker.can_poll()
        {
            return None;
        }
        self.lent = self.interest - QUIET;
        self.set_interest(QUIET);
        // epoll's events have the values of poll's.
        Some(WaitSource::Socket(Arc::clone(&self.socket), self.lent.bits() as i16))
    }

    fn take_back(&mut self, source: &WaitSource) {
        if matches!(source, WaitSource::Socket(socket, _) if Arc::ptr_eq(socket, &self.socket)) {
            (self.lent, self.emptied) = (EpollFlags::empty(), false);
        }
    }
}

impl Drop for TcpPipe {
    fn drop(&mut self) {
        self.socket.end_output();
    }
}
