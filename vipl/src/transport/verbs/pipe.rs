//! The pipe: messages between two rings of registered buffers.
//!
//! A message holds whole records, each behind its length, and bulk bytes as they are. A sender has
//! a credit for each buffer that the peer has posted. Credits come back as the immediate data of
//! other messages, or of empty ones, for which two more buffers are posted.

use std::collections::VecDeque;
use std::io;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use super::direct::{LANE_DEPTH, Transfers};
use super::sys::{
    Completion, Domain, POLL_BATCH, Path, QueuePair, Registration, Rights, Verb, Work,
};
use super::{Device, explain};
use crate::os::mapping::{Mapping, memory_file};
use crate::os::park::Deadline;
use crate::os::poller::{Poller, QUIET, Token, Watched};
use crate::os::socket::{Socket, would_block};
use crate::os::span::{Cursor, Span};
use crate::transport::direct::{
    Direct, DirectAccess, Grant, KeyExchange, RdmaPipe, RemoteKey, Transfer, VerbsAddress,
};
use crate::transport::pipe::{Batched, Failure, Interest, Pipe, RecordFlags};
use crate::via::region::MemHandle;

const BUFFER: usize = 8 << 10;
const CREDITS: u64 = 16;
const RECEIVES: u64 = CREDITS + 2;
const SEND_DEPTH: usize = 2 * CREDITS as usize;
const PREFIX: usize = 4;

/// In the id of a work request: it is a receive, or it carries no data.
const RECEIVE: u64 = 1 << 63;
const EMPTY: u64 = 1 << 62;

/// The longest that a revocation waits for the device, which gives up by itself before then.
const LANDING: Duration = Duration::from_secs(5);

/// Time for three tries, and well within what programs allow for a connection.
const PROBING: Duration = Duration::from_millis(1500);

/// A connection's queue pair and buffers, before the two ends have agreed to use them.
pub(crate) struct Candidate {
    // The queue pairs come first, so that the device is done before the memory goes.
    queue_pair: QueuePair,
    direct: Transfers,
    registration: Registration,
    buffers: Mapping,
    domain: Watched<Arc<Domain>>,
    member: Member,
    path: Path,
    probing_since: Option<Instant>,
}

/// Keeps a VI on its device's list.
struct Member(Arc<Device>, Token);

impl Drop for Member {
    fn drop(&mut self) {
        self.0.vis.lock().remove(&self.1);
    }
}

impl Candidate {
    pub(super) fn new(
        device: Arc<Device>,
        mut path: Path,
        poller: &Arc<Poller>,
        vi: Token,
        zero_copy: bool,
    ) -> io::Result<Self> {
        let domain = Domain::new(&device.context, SEND_DEPTH + RECEIVES as usize + 2 * LANE_DEPTH)?;
        let len = (CREDITS + RECEIVES) as usize * BUFFER;
        let buffers = Mapping::not_inherited(&memory_file(c"vipl-verbs", len)?, len)?;
        // SAFETY: the buffers are ours, and outlive the registration.
        let registration = unsafe {
            domain.register(buffers.span(), Rights { local_write: true, ..Rights::default() })
        }?;
        let queue_pair = domain.queue_pair(path.port, [SEND_DEPTH, RECEIVES as usize], false)?;
        path.own.queue_pair = queue_pair.number.into();
        let (direct, domain) =
            (Transfers::new(domain.clone(), path, zero_copy), Watched::new(domain, poller, vi)?);
        device.vis.lock().insert(vi);
        let candidate = Self {
            queue_pair,
            direct,
            registration,
            buffers,
            domain,
            member: Member(device, vi),
            path,
            probing_since: None,
        };
        (0..RECEIVES).try_for_each(|index| candidate.post_receive(index))?;
        Ok(candidate)
    }

    /// The first buffers receive, and the rest send.
    #[inline]
    fn buffer(&self, index: u64) -> Span {
        self.buffers.span().skip(index as usize * BUFFER).take(BUFFER)
    }

    fn post_receive(&self, index: u64) -> io::Result<()> {
        // SAFETY: the buffer is ours, and is not read until its receive has ended.
        unsafe {
            self.queue_pair.post_receive(
                RECEIVE | index,
                self.buffer(index),
                self.registration.local_key,
            )
        }
    }

    pub(crate) fn address(&self) -> VerbsAddress {
        self.path.own
    }

    pub(crate) fn connect(&mut self, peer: &VerbsAddress) -> Result<(), String> {
        if peer.is_ethernet != self.path.own.is_ethernet {
            return Err("one end has InfiniBand and the other RoCE".into());
        }
        self.path.peer = *peer;
        self.direct.set_path(self.path);
        self.queue_pair
            .connect(&self.path, peer.queue_pair.get())
            .map_err(|error| explain("the queue pair cannot reach its peer", &error))
    }

    /// Writes no bytes to the peer. Its acknowledgement shows that the path works both ways.
    pub(crate) fn probe(&mut self) -> Option<Result<(), String>> {
        let mut completions = [Completion::default(); POLL_BATCH];
        let work = Work {
            verb: Verb::Write { address: 0, key: 0 },
            local: Span::EMPTY,
            local_key: Some(0),
            id: EMPTY,
            is_signalled: true,
        };
        // SAFETY: the request names no memory.
        let post = || unsafe { self.queue_pair.post::<1>(&[work]) };
        let posted = if self.probing_since.is_none() { post() } else { Ok(()) };
        let has_time = self.probing_since.get_or_insert_with(Instant::now).elapsed() < PROBING;
        match posted.and_then(|()| self.domain.poll(&mut completions)) {
            Ok(0) if has_time => None,
            Ok(1..) if completions[0].succeeded => Some(Ok(())),
            _ => Some(Err("the queue pair cannot reach its peer; check that both ports are on one fabric, and that UDP port 4791 is open for RoCE".into())),
        }
    }

    pub(crate) fn into_pipe(self, socket: Watched<Arc<Socket>>) -> Box<dyn RdmaPipe> {
        Box::new(VerbsPipe {
            end: self,
            socket,
            posted: 0,
            completed: 0,
            credit_limit: CREDITS,
            filled: 0,
            empties: 0,
            arrived: VecDeque::with_capacity(RECEIVES as usize),
            peeked: 0,
            owed: 0,
            awaits_event: false,
            trouble: None,
            is_exhausted: false,
        })
    }
}

struct VerbsPipe {
    end: Candidate,
    socket: Watched<Arc<Socket>>,
    /// Messages posted, messages known to have arrived, and how far `posted` may go.
    posted: u64,
    completed: u64,
    credit_limit: u64,
    /// How much of the next message has been written.
    filled: usize,
    /// Empty messages that have not completed.
    empties: usize,
    /// Each message's buffer, and what is left of it.
    arrived: VecDeque<(u64, Span)>,
    peeked: usize,
    owed: u32,
    awaits_event: bool,
    trouble: Option<Failure>,
    /// There was trouble, and all input from before it has been read.
    is_exhausted: bool,
}

impl VerbsPipe {
    fn note(&mut self, result: io::Result<()>) {
        if result.is_err() {
            self.trouble.get_or_insert(Failure::Device);
        }
    }

    fn collect(&mut self) {
        let mut completions = [Completion::default(); POLL_BATCH];
        let polled = self.end.domain.poll(&mut completions);
        for &Completion { id, queue_pair, succeeded, len, immediate } in
            &completions[..*polled.as_ref().unwrap_or(&0)]
        {
            match id {
                _ if queue_pair != self.end.queue_pair.number => {
                    self.end.direct.on_completion(queue_pair, succeeded)
                }
                _ if !succeeded => drop(self.trouble.get_or_insert(Failure::Silent)),
                RECEIVE.. => {
                    self.credit_limit += u64::from(immediate);
                    match len {
                        0 => self.note(self.end.post_receive(id - RECEIVE)),
                        _ => self.arrived.push_back((
                            id - RECEIVE,
                            self.end.buffer(id - RECEIVE).take(len as usize),
                        )),
                    }
                }
                EMPTY => self.empties -= 1,
                _ => self.completed = id,
            }
        }
        match polled {
            Ok(POLL_BATCH) => self.collect(),
            polled => self.note(polled.map(drop)),
        }
    }

    /// Whether message `number`, counted from 0, has a credit and a free buffer.
    fn may_fill(&mut self, number: u64) -> bool {
        let is_free = |pipe: &Self| number < pipe.credit_limit.min(pipe.completed + CREDITS);
        if !is_free(self) {
            self.collect();
        }
        is_free(self) && self.trouble.is_none()
    }

    /// At least `len` bytes at the end of the open message, after posting it if it is too full.
    fn room(&mut self, len: usize) -> Option<Span> {
        if BUFFER - self.filled < len {
            // The last of a run is always signalled, and so stands for those before it.
            let is_last = !self.may_fill(self.posted + 1);
            self.post(is_last || self.posted.is_multiple_of(CREDITS / 2));
        }
        (self.filled != 0 || self.may_fill(self.posted))
            .then(|| self.open_buffer().skip(self.filled))
    }

    fn open_buffer(&self) -> Span {
        self.end.buffer(RECEIVES + self.posted % CREDITS)
    }

    fn post(&mut self, is_signalled: bool) {
        let local = self.open_buffer().take(std::mem::take(&mut self.filled));
        self.posted += 1;
        self.send(local, self.posted, is_signalled);
    }

    fn send(&mut self, local: Span, id: u64, is_signalled: bool) {
        let local_key = (local.len > self.end.queue_pair.inline_limit)
            .then_some(self.end.registration.local_key);
        let work = Work {
            verb: Verb::Send { immediate: std::mem::take(&mut self.owed) },
            local,
            local_key,
            id,
            is_signalled,
        };
        if self.trouble.is_none() {
            // SAFETY: the buffer is ours, and is not written again until its message has completed.
            self.note(unsafe { self.end.queue_pair.post::<1>(&[work]) });
        }
    }

    /// What is left of the oldest message.
    fn input(&mut self) -> Option<Span> {
        if self.arrived.is_empty() {
            if self.end.member.0.has_failed.load(Relaxed) {
                self.trouble = Some(Failure::Device);
            }
            self.collect();
            self.return_credits();
            self.is_exhausted = self.trouble.is_some() && self.arrived.is_empty();
        }
        self.arrived.front().map(|&(_, rest)| rest)
    }

    fn advance(&mut self, count: usize) {
        let Some((index, rest)) = self.arrived.front_mut() else { return };
        *rest = rest.skip(count);
        if let (index, 0) = (*index, rest.len) {
            self.arrived.pop_front();
            self.note(self.end.post_receive(index));
            self.owed += 1;
            self.return_credits();
        }
    }

    fn return_credits(&mut self) {
        if u64::from(self.owed) >= CREDITS / 2 && self.empties < SEND_DEPTH - CREDITS as usize {
            self.empties += 1;
            self.send(Span::EMPTY, EMPTY, true);
        }
    }
}

impl Pipe for VerbsPipe {
    fn record_limit(&self) -> usize {
        BUFFER - PREFIX
    }

    fn reserve(&mut self, len: usize) -> Option<Span> {
        Some(self.room(PREFIX + len)?.skip(PREFIX).take(len))
    }

    fn commit(&mut self, len: usize, _: RecordFlags) {
        // SAFETY: `reserve` found the room.
        unsafe {
            self.open_buffer().skip(self.filled).copy_from(Span::of(&(len as u32).to_le_bytes()))
        };
        self.filled += PREFIX + len;
    }

    unsafe fn write_bulk(&mut self, from: &mut Cursor) {
        for _ in 0..2 * CREDITS {
            let Some(room) = (from.remaining() != 0).then(|| self.room(1)).flatten() else {
                return;
            };
            // SAFETY: the room is ours, and the caller vouches for `from`.
            self.filled += unsafe { from.gather(room) };
        }
    }

    fn flush(&mut self) {
        if self.filled != 0 {
            self.post(true);
        }
    }

    fn peek(&mut self) -> Option<Span> {
        let (rest, mut prefix) = (self.input()?, [0; PREFIX]);
        // SAFETY: the device is done with the buffer.
        unsafe { Span::of_mut(&mut prefix).copy_from(rest) };
        self.peeked = PREFIX + u32::from_le_bytes(prefix) as usize;
        if self.peeked > rest.len {
            (self.trouble, self.is_exhausted) = (Some(Failure::Malformed), true);
            return None;
        }
        Some(rest.take(self.peeked).skip(PREFIX))
    }

    fn consume(&mut self, _: bool) {
        self.advance(self.peeked);
    }

    unsafe fn read_bulk(&mut self, into: &mut Cursor) {
        for _ in 0..2 * CREDITS {
            let Some(rest) = (into.remaining() != 0).then(|| self.input()).flatten() else {
                return;
            };
            // SAFETY: the device is done with the buffer, and the caller vouches for `into`.
            self.advance(unsafe { into.scatter(rest) });
        }
    }

    fn failure(&self) -> Option<Failure> {
        self.trouble.filter(|_| self.is_exhausted)
    }

    fn arm(&mut self, _: Interest) -> bool {
        if !std::mem::replace(&mut self.awaits_event, true) {
            self.end.domain.request_event();
        }
        true
    }

    fn on_event(&mut self) {
        match self.end.domain.take_event() {
            Ok(true) => return self.awaits_event = false,
            Ok(false) => {}
            Err(_) => {
                self.trouble = Some(Failure::Device);
                self.end.domain.watch(QUIET);
            }
        }
        let failure = match self.socket.receive(&mut [0]) {
            Err(error) if would_block(&error) => return,
            Ok(1..) => Failure::Malformed,
            Err(error) if error.kind() != io::ErrorKind::ConnectionReset => Failure::Silent,
            Ok(0) | Err(_) => Failure::HungUp,
        };
        self.trouble.get_or_insert(failure);
        self.socket.watch(QUIET);
    }

    fn linger(&mut self) -> usize {
        if self.socket.has_hung_up() {
            self.trouble.get_or_insert(Failure::HungUp);
        }
        for _ in 0..RECEIVES {
            let Some(rest) = self.input() else { break };
            self.advance(rest.len);
        }
        (self.written() - self.completed) as usize
    }

    fn handle_timeout(&mut self, _: Instant) -> Deadline {
        None
    }
}

impl RdmaPipe for VerbsPipe {}

impl Batched for VerbsPipe {
    fn written(&self) -> u64 {
        self.posted + u64::from(self.filled != 0)
    }

    fn departed(&mut self) -> u64 {
        self.collect();
        self.completed
    }
}

impl DirectAccess for VerbsPipe {
    unsafe fn start(&mut self, transfer: &Transfer<'_>) -> Direct {
        // SAFETY: as the caller promises.
        unsafe { self.end.direct.start(transfer) }
    }

    fn relies_on(&self, region: MemHandle) -> bool {
        self.end.direct.relies_on(region)
    }

    fn revoke(&mut self, region: Option<MemHandle>) {
        let give_up = Instant::now() + LANDING;
        while self.end.direct.is_touching(region)
            && self.trouble.is_none()
            && !self.socket.has_hung_up()
            && Instant::now() < give_up
        {
            self.collect();
            std::thread::yield_now();
        }
        self.end.direct.revoke(region);
    }
}

impl KeyExchange for VerbsPipe {
    fn outcome(&mut self) -> Option<bool> {
        self.end.direct.outcome().or_else(|| {
            self.collect();
            self.end.direct.outcome()
        })
    }

    fn answer(&mut self, question: u32, grant: Option<Grant>) -> RemoteKey {
        grant.and_then(|grant| self.end.direct.answer(question, grant)).unwrap_or_default()
    }

    fn learn(&mut self, key: RemoteKey) {
        self.end.direct.learn(key);
    }

    fn revoke_receive(&mut self) {
        self.end.direct.revoke_receive();
    }
}

impl Drop for VerbsPipe {
    fn drop(&mut self) {
        self.socket.end_output();
    }
}
