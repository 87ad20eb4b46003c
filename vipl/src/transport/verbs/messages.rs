//! The pipe's queue pair: sends between buffers of the library's own.
//!
//! A sender has a credit for each message that the peer has room for. Credits come back in the
//! immediate data of other messages, or of empty ones, which need none. Where a shared receive
//! queue is short of buffers all the same, the device tries again by itself.

use std::collections::VecDeque;
use std::io;
use std::sync::Arc;

use super::buffers::{Block, Lease, SHARED_RECEIVE, SMALL, SharedBuffers, Window};
use super::sys::{Capacity, Completion, Path, Request, Rights, Segment, Verb};
use super::worker::{Member, RoutedQueuePair};
use crate::os::span::Span;
use crate::transport::pipe::Failure;

/// The id of a send is its message's number, counted from 1, or `EMPTY`.
const OWN_RECEIVE: u64 = 1 << 62;
const EMPTY: u64 = 1 << 61;

const MAX_EMPTIES: usize = 4;

/// In immediate data, above the credits: the target that the next byte counts has been closed.
const TARGET_CLOSED: u32 = 1 << 31;

/// The buffer of the message that is being written.
enum Open {
    None,
    /// The connection's own.
    Small,
    Large(Lease),
}

pub(super) struct Messages {
    /// First, so that the device is done before the buffers go.
    pub(super) queue_pair: RoutedQueuePair,
    /// `None` where the receive queue is shared, and until there is a peer.
    own_receives: Option<Block>,
    small: Lease,
    open: Open,
    /// The large buffers that are on their way, with their messages' numbers.
    in_flight: VecDeque<(u64, Lease)>,
    buffers: Joined,
    /// The last message that used the small buffer.
    small_used_by: u64,
    filled: usize,
    /// Messages posted, messages known to have arrived, and how far `posted` may go.
    posted: u64,
    completed: u64,
    credit_limit: u64,
    /// The most messages with data, and without, that the send queue takes.
    depths: (u64, usize),
    /// Messages without data that are on their way, and that have arrived.
    empties: usize,
    empties_completed: u64,
    message_size: usize,
    /// Each message's receive, and what is left of it.
    arrived: VecDeque<(u64, Span)>,
    /// The next immediate data, and how many credits are worth a message of their own.
    owed: u32,
    credit_batch: u32,
    pub(super) failure: Option<Failure>,
}

/// Counts a connection among those that share the buffers.
struct Joined(Arc<SharedBuffers>);

impl Drop for Joined {
    fn drop(&mut self) {
        self.0.leave();
    }
}

impl Messages {
    pub(super) fn new(member: &Member) -> io::Result<Self> {
        let shared = &member.worker.buffers;
        let (small, buffers) = (shared.join()?, Joined(shared.clone()));
        let srq = shared.receives.as_ref().map(|receives| &receives.srq);
        let receives = if srq.is_some() { 0 } else { Window::FULL.buffers() };
        let wanted = Capacity { sends: Window::FULL.credits + MAX_EMPTIES, receives, segments: 1 };
        let queue_pair = member.queue_pair(&shared.pd, srq, wanted)?;
        let empties = (queue_pair.granted.sends / 4).clamp(1, MAX_EMPTIES);
        Ok(Self {
            depths: (queue_pair.granted.sends.saturating_sub(empties) as u64, empties),
            queue_pair,
            own_receives: None,
            small,
            open: Open::None,
            in_flight: VecDeque::new(),
            buffers,
            small_used_by: 0,
            filled: 0,
            posted: 0,
            completed: 0,
            credit_limit: 0,
            empties: 0,
            empties_completed: 0,
            message_size: 0,
            arrived: VecDeque::new(),
            owed: 0,
            credit_batch: 0,
            failure: None,
        })
    }

    /// What this end offers to receive.
    pub(super) fn window(&self) -> Window {
        match self.buffers.0.receives {
            Some(_) => Window::FULL,
            None => Window::affordable(&self.buffers.0.budget, self.queue_pair.granted.receives),
        }
    }

    pub(super) fn connect(
        &mut self,
        path: &Path,
        peer: u32,
        [own, theirs]: [Window; 2],
    ) -> io::Result<()> {
        // Rails ping each other with a write of no bytes. No key of this domain allows more.
        self.queue_pair.connect(path, peer, Rights::REMOTE_WRITE)?;
        (self.credit_limit, self.message_size) = (theirs.credits as u64, theirs.message_size);
        self.credit_batch = own.credits.div_ceil(2) as u32;
        let shared = &self.buffers.0;
        if shared.receives.is_none() {
            let count = own.buffers().min(self.queue_pair.granted.receives);
            self.own_receives =
                Some(Block::new(&shared.pd, &shared.budget, count, own.message_size)?);
            (0..count as u64).try_for_each(|index| self.post_receive(OWN_RECEIVE | index))?;
        }
        Ok(())
    }

    #[inline]
    fn note(&mut self, result: io::Result<()>) {
        if result.is_err() {
            self.failure.get_or_insert(Failure::Device);
        }
    }

    /// Gives the count of a target of the peer's, if this says that it has been closed.
    #[inline]
    pub(super) fn on_completion(&mut self, completion: &Completion) -> Option<u8> {
        if !completion.succeeded {
            self.failure.get_or_insert(Failure::Silent);
        }
        match completion.id {
            OWN_RECEIVE.. => return self.on_receive(completion),
            _ if !completion.succeeded => {}
            EMPTY => {
                (self.empties, self.empties_completed) =
                    (self.empties - 1, self.empties_completed + 1)
            }
            number => {
                self.completed = number;
                if self.in_flight.front().is_some_and(|&(first, _)| first == number) {
                    self.in_flight.pop_front();
                }
            }
        }
        None
    }
}

/// Sending.
impl Messages {
    /// Room at the end of the open message: at least `least` bytes, and `wanted` if that can be had.
    #[inline]
    pub(super) fn room(&mut self, least: usize, wanted: usize) -> Option<Span> {
        if matches!(self.open, Open::Small) && self.filled + wanted > SMALL {
            self.move_to_large_buffer();
        }
        if self.open_buffer().is_some_and(|buffer| buffer.span().len - self.filled < least) {
            self.flush();
        }
        if matches!(self.open, Open::None) {
            self.open = self.choose_buffer(wanted)?;
        }
        self.open_buffer().map(|buffer| buffer.span().skip(self.filled))
    }

    #[inline]
    fn choose_buffer(&self, wanted: usize) -> Option<Open> {
        if self.posted >= self.credit_limit.min(self.completed + self.depths.0)
            || self.failure.is_some()
        {
            return None;
        }
        let small = (self.completed >= self.small_used_by).then_some(Open::Small);
        let large = || self.buffers.0.large.take().map(Open::Large);
        if wanted <= SMALL { small.or_else(large) } else { large().or(small) }
    }

    fn move_to_large_buffer(&mut self) {
        if let Some(lease) =
            (self.message_size > SMALL).then(|| self.buffers.0.large.take()).flatten()
        {
            // SAFETY: both buffers are ours, and neither is posted.
            unsafe { lease.buffer.span().copy_from(self.small.buffer.span().take(self.filled)) };
            self.open = Open::Large(lease);
        }
    }

    #[inline]
    fn open_buffer(&self) -> Option<Segment> {
        match &self.open {
            Open::None => None,
            Open::Small => Some(self.small.buffer),
            Open::Large(lease) => Some(lease.buffer.take(self.message_size)),
        }
    }

    /// That much of the last room has been filled.
    #[inline]
    pub(super) fn fill(&mut self, len: usize) {
        self.filled += len;
    }

    #[inline]
    pub(super) fn flush(&mut self) {
        if self.filled != 0 {
            self.post_open_message();
        }
    }

    fn post_open_message(&mut self) {
        let Some(buffer) = self.open_buffer() else { return };
        self.posted += 1;
        match std::mem::replace(&mut self.open, Open::None) {
            Open::Large(lease) => self.in_flight.push_back((self.posted, lease)),
            _ => self.small_used_by = self.posted,
        }
        let verb = Verb::Send { immediate: std::mem::take(&mut self.owed) };
        let data = buffer.take(std::mem::take(&mut self.filled));
        self.post(self.posted, verb, &[data]);
    }

    #[inline]
    fn post(&mut self, id: u64, verb: Verb, local: &[Segment]) {
        if self.failure.is_none() {
            let request = Request { id, verb, local, is_signalled: true, is_fenced: false };
            // SAFETY: the buffer is ours, and is not written again until its message has completed.
            self.note(unsafe { self.queue_pair.post::<1>([request]) });
        }
    }

    /// Tells the peer what it is owed, if that should not wait for a message with data.
    #[inline]
    pub(super) fn report(&mut self) {
        if self.owed >= self.credit_batch && self.empties < self.depths.1 {
            self.empties += 1;
            let immediate = std::mem::take(&mut self.owed);
            self.post(EMPTY, Verb::Send { immediate }, &[]);
        }
    }

    pub(super) fn announce_closed_target(&mut self, count: u8) {
        self.owed = self.owed & 0xffff | TARGET_CLOSED | u32::from(count) << 16;
        self.report();
    }

    /// The peer's device answers this by itself. It is over once `is_idle`.
    pub(super) fn write_nothing(&mut self) {
        self.empties += 1;
        self.post(EMPTY, Verb::Write { address: 0, key: 0 }, &[]);
    }

    pub(super) fn is_idle(&self) -> bool {
        self.empties == 0 && self.completed == self.written()
    }

    /// How many messages have arrived, with data or without.
    pub(super) fn acknowledgements(&self) -> u64 {
        self.completed + self.empties_completed
    }

    pub(super) fn has_large_buffer(&self) -> bool {
        !self.buffers.0.large.is_exhausted()
    }

    #[inline]
    pub(super) fn written(&self) -> u64 {
        self.posted + u64::from(self.filled != 0)
    }

    #[inline]
    pub(super) fn completed(&self) -> u64 {
        self.completed
    }
}

/// Receiving.
impl Messages {
    #[inline]
    fn receive_buffer(&self, id: u64) -> Segment {
        match (&self.buffers.0.receives, &self.own_receives) {
            (Some(shared), _) => shared.buffer((id - SHARED_RECEIVE) as usize),
            (_, own) => own.as_ref().expect("it is connected").buffer((id - OWN_RECEIVE) as usize),
        }
    }

    #[inline]
    fn post_receive(&self, id: u64) -> io::Result<()> {
        match &self.buffers.0.receives {
            Some(shared) => shared.post((id - SHARED_RECEIVE) as usize),
            // SAFETY: the buffer is ours, and is not read until its receive has ended.
            None => unsafe { self.queue_pair.post_receive(id, self.receive_buffer(id)) },
        }
    }

    #[inline]
    fn on_receive(
        &mut self,
        &Completion { id, succeeded, len, immediate, .. }: &Completion,
    ) -> Option<u8> {
        if succeeded && len != 0 {
            self.arrived.push_back((id, self.receive_buffer(id).span().take(len as usize)));
        } else if succeeded || id >= SHARED_RECEIVE {
            self.note(self.post_receive(id));
        }
        let immediate = if succeeded { immediate } else { 0 };
        self.credit_limit += u64::from(immediate & 0xffff);
        (immediate & TARGET_CLOSED != 0).then_some((immediate >> 16) as u8)
    }

    /// What is left of the oldest message.
    #[inline]
    pub(super) fn input(&self) -> Option<Span> {
        self.arrived.front().map(|&(_, rest)| rest)
    }

    /// That much of the input has been read.
    #[inline]
    pub(super) fn advance(&mut self, count: usize) {
        let Some((id, rest)) = self.arrived.front_mut() else { return };
        *rest = rest.skip(count);
        if let (id, 0) = (*id, rest.len) {
            self.arrived.pop_front();
            self.note(self.post_receive(id));
            self.owed += 1;
            self.report();
        }
    }
}

impl Drop for Messages {
    fn drop(&mut self) {
        for &(id, _) in self.arrived.iter().filter(|(id, _)| *id >= SHARED_RECEIVE) {
            let _ = self.post_receive(id);
        }
    }
}
