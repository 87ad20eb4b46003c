//! The pipe's QP: sends between buffers of the library's own.
//!
//! A sender has a credit for each receive buffer that the peer has posted. Credits come back in the
//! header of other messages, or of empty ones, which need no credit.

use std::collections::VecDeque;
use std::io;
use std::sync::Arc;

use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::buffers::{Block, Lease, SMALL, SendBuffers, Window};
use super::sys::{Capacity, Completion, Path, Request, Rights, Segment, Status, Verb};
use super::worker::{Member, RoutedQueuePair};
use crate::os::span::Span;
use crate::transport::pipe::Failure;

/// The id of a send is its message's number, counted from 1, or `EMPTY`. That of a receive is
/// `RECEIVE` and its buffer's index.
const RECEIVE: u64 = 1 << 62;
const EMPTY: u64 = 1 << 61;

/// How many empty messages may be on their way.
const MAX_EMPTIES: usize = 4;

/// The most requests that the QP has outstanding.
pub(super) const CAPACITY: Capacity = Capacity {
    sends: Window::FULL.credits + MAX_EMPTIES,
    receives: Window::FULL.buffers(),
    segments: 1,
};

/// Of messages that follow each other at once, one in this many asks for a completion.
const SIGNAL_EVERY: u64 = 4;

pub(super) const HEADER: usize = size_of::<Header>();

/// The start of every message.
#[derive(Clone, Copy, Default, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Header {
    credits: u8,
    /// 1 if the sender has closed its end of the pair of QPs that has the count `closed_pair`.
    has_closed: u8,
    closed_pair: u8,
    unused: u8,
}

/// A buffer for the next message.
enum Buffer {
    /// The connection's own.
    Small,
    Large(Lease),
}

pub(super) struct Messages {
    /// First, so that the device is done before the buffers go.
    pub(super) queue_pair: RoutedQueuePair,
    pub(super) failure: Option<Failure>,

    shared: Arc<SendBuffers>,
    small: Lease,
    /// The last message that used the small buffer.
    small_used_by: u64,
    /// The buffer of the message that is being written, if any, and what is left of it. Without a
    /// lease it is the small one.
    open: Option<Segment>,
    free: Span,
    lease: Option<Lease>,
    /// The large buffers that are on their way, with their messages' numbers.
    in_flight: VecDeque<(u64, Lease)>,
    /// Messages posted, messages known to have arrived, and how far `posted` may go.
    posted: u64,
    completed: u64,
    credit_limit: u64,
    /// The most messages with data, and without, that the send queue takes.
    max_messages: u64,
    max_empties: u64,
    empties_posted: u64,
    empties_completed: u64,
    /// The longest message that the peer takes.
    message_size: usize,

    window: Window,
    receive_buffers: Block,
    /// Each message's buffer, and what is left of its data.
    arrived: VecDeque<(u8, Span)>,
    /// Buffers whose data has been read, and which are posted again together.
    spent: Vec<u8>,
    /// What the peer is to be told next.
    owed: Header,
}

impl Messages {
    pub(super) fn new(member: &Member) -> io::Result<Self> {
        let shared = member.worker.buffers.clone();
        let small = shared.join()?;
        let queue_pair = member.queue_pair(&shared.pd, CAPACITY)?;
        let Capacity { sends, receives, .. } = queue_pair.granted;
        let allocate = |window: Window| {
            let window = window.within(receives);
            let block =
                Block::new(&shared.pd, &shared.budget, window.buffers(), window.message_size);
            block.map(|block| (window, block))
        };
        // The program may have pinned what the budget takes to be free.
        let (window, receive_buffers) =
            allocate(Window::affordable(&shared.budget)).or_else(|_| allocate(Window::LEAST))?;
        let max_empties = (sends / 4).clamp(1, MAX_EMPTIES);
        Ok(Self {
            queue_pair,
            failure: None,
            shared,
            small,
            small_used_by: 0,
            open: None,
            free: Span::EMPTY,
            lease: None,
            in_flight: VecDeque::new(),
            posted: 0,
            completed: 0,
            credit_limit: 0,
            max_messages: sends.saturating_sub(max_empties) as u64,
            max_empties: max_empties as u64,
            empties_posted: 0,
            empties_completed: 0,
            message_size: 0,
            window,
            receive_buffers,
            arrived: VecDeque::with_capacity(window.buffers()),
            spent: Vec::with_capacity(window.buffers()),
            owed: Header::default(),
        })
    }

    /// What this end offers to receive.
    pub(super) fn window(&self) -> Window {
        self.window
    }

    pub(super) fn connect(&mut self, path: &Path, peer: u32, theirs: Window) -> io::Result<()> {
        // Rails ping each other with a write of no bytes. No key of this domain allows more.
        self.queue_pair.connect(path, peer, Rights::REMOTE_WRITE)?;
        (self.credit_limit, self.message_size) = (theirs.credits as u64, theirs.message_size);
        let all: Vec<_> = (0..self.window.buffers() as u8).collect();
        self.post_receives(&all)
    }

    #[inline]
    fn note(&mut self, result: io::Result<()>) {
        if result.is_err() {
            self.failure.get_or_insert(Failure::Device);
        }
    }

    /// Gives the count of a pair of QPs, if the completion says that the peer has closed its end.
    #[inline]
    pub(super) fn on_completion(&mut self, completion: &Completion) -> Option<u8> {
        match completion.id {
            _ if completion.status != Status::Success => {
                self.failure.get_or_insert(Failure::Silent);
            }
            RECEIVE.. => return self.on_receive(completion.id as u8, completion.len as usize),
            EMPTY => self.empties_completed += 1,
            number => {
                self.completed = number;
                while self.in_flight.front().is_some_and(|&(first, _)| first <= number) {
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
    /// The caller must fill some of it.
    #[inline(always)]
    pub(super) fn room(&mut self, least: usize, wanted: usize) -> Option<Span> {
        if self.open.is_none()
            && HEADER + wanted <= SMALL
            && self.is_small_free()
            && self.may_post(self.posted)
        {
            return Some(self.open_message(self.small.buffer.take(SMALL), 0));
        }
        if self.free.len >= wanted.max(1) { Some(self.free) } else { self.find_room(least, wanted) }
    }

    #[inline(never)]
    fn find_room(&mut self, least: usize, wanted: usize) -> Option<Span> {
        if self.open.is_some() {
            return self.extend(least, wanted);
        }
        let buffer = self.choose_buffer(self.posted, wanted, true)?;
        Some(self.open_in(buffer, 0))
    }

    #[inline(always)]
    fn is_small_free(&self) -> bool {
        self.completed >= self.small_used_by
    }

    /// Whether a message can follow `earlier` ones.
    #[inline(always)]
    fn may_post(&self, earlier: u64) -> bool {
        earlier < self.credit_limit.min(self.completed + self.max_messages)
            && self.failure.is_none()
    }

    /// The open message has less room than is wanted.
    fn extend(&mut self, least: usize, wanted: usize) -> Option<Span> {
        let is_small = self.lease.is_none();
        if is_small
            && self.message_size > SMALL
            && let Some(lease) = self.shared.large.take()
        {
            let filled = self.small.buffer.span().take(SMALL - self.free.len);
            // SAFETY: both buffers are ours, and neither is posted.
            unsafe { lease.buffer.span().copy_from(filled) };
            self.open_in(Buffer::Large(lease), filled.len - HEADER);
        }
        if self.free.len >= least {
            return Some(self.free);
        }
        // The next message's completion will show that this one has arrived too.
        let next = self.choose_buffer(self.posted + 1, wanted, !is_small);
        self.post_open_message(next.is_none() || self.posted.is_multiple_of(SIGNAL_EVERY));
        Some(self.open_in(next?, 0))
    }

    /// A buffer for the message that has `earlier` ones before it.
    #[inline]
    fn choose_buffer(&self, earlier: u64, wanted: usize, may_be_small: bool) -> Option<Buffer> {
        if !self.may_post(earlier) {
            return None;
        }
        let is_small_free = may_be_small && self.is_small_free();
        if is_small_free && (HEADER + wanted <= SMALL || self.message_size == SMALL) {
            return Some(Buffer::Small);
        }
        match self.shared.large.take() {
            Some(lease) => Some(Buffer::Large(lease)),
            None if is_small_free => Some(Buffer::Small),
            None => None,
        }
    }

    fn open_in(&mut self, buffer: Buffer, filled: usize) -> Span {
        let whole = match buffer {
            Buffer::Small => self.small.buffer.take(SMALL),
            Buffer::Large(lease) => self.lease.insert(lease).buffer.take(self.message_size),
        };
        self.open_message(whole, filled)
    }

    /// Gives the room behind the `filled` bytes of data that the buffer already has.
    #[inline(always)]
    fn open_message(&mut self, whole: Segment, filled: usize) -> Span {
        self.open = Some(whole);
        self.free = whole.span().skip(HEADER + filled);
        self.free
    }

    /// That much of the last room has been filled.
    #[inline]
    pub(super) fn fill(&mut self, len: usize) {
        self.free = self.free.skip(len);
    }

    #[inline]
    pub(super) fn flush(&mut self) {
        if self.open.is_some() {
            self.post_open_message(true);
        }
    }

    #[inline(always)]
    fn post_open_message(&mut self, is_signalled: bool) {
        let Some(whole) = self.open.take() else { return };
        let len = whole.span().len - std::mem::replace(&mut self.free, Span::EMPTY).len;
        self.posted += 1;
        match self.lease.take() {
            Some(lease) => self.in_flight.push_back((self.posted, lease)),
            None => self.small_used_by = self.posted,
        }
        self.post_message(self.posted, whole.take(len), is_signalled);
    }

    /// Puts the header at the start of a message, and posts it.
    #[inline(always)]
    fn post_message(&mut self, id: u64, message: Segment, is_signalled: bool) {
        let header = std::mem::take(&mut self.owed);
        // SAFETY: the buffer is ours, and is not posted.
        unsafe { message.span().pointer().cast::<Header>().write(header) };
        self.post(id, Verb::Send, &[message], is_signalled);
    }

    #[inline(always)]
    fn post(&mut self, id: u64, verb: Verb, local: &[Segment], is_signalled: bool) {
        if self.failure.is_none() {
            let request = Request { id, verb, local, may_be_inline: true, is_fenced: false };
            // SAFETY: the buffer is ours, and is not written again until its message has completed.
            self.note(unsafe { self.queue_pair.post(&request, is_signalled) });
        }
    }

    /// Tells the peer what it is owed, if that should not wait for a message with data.
    #[inline]
    pub(super) fn report(&mut self) {
        let is_due =
            2 * usize::from(self.owed.credits) >= self.window.credits || self.owed.has_closed != 0;
        if is_due {
            self.post_empty();
        }
    }

    #[inline(never)]
    fn post_empty(&mut self) {
        if self.empties_posted - self.empties_completed < self.max_empties {
            let place = SMALL + HEADER * (self.empties_posted as usize % MAX_EMPTIES);
            self.empties_posted += 1;
            self.post_message(EMPTY, self.small.buffer.skip(place).take(HEADER), true);
        }
    }

    pub(super) fn announce_closed_target(&mut self, count: u8) {
        (self.owed.has_closed, self.owed.closed_pair) = (1, count);
        self.report();
    }

    /// The peer's device answers this by itself. It is over once `is_idle`.
    pub(super) fn write_nothing(&mut self) {
        self.empties_posted += 1;
        self.post(EMPTY, Verb::Write { address: 0, key: 0 }, &[], true);
    }

    pub(super) fn is_idle(&self) -> bool {
        self.empties_posted == self.empties_completed && self.completed == self.written()
    }

    /// How many messages have arrived, with data or without.
    pub(super) fn acknowledgements(&self) -> u64 {
        self.completed + self.empties_completed
    }

    pub(super) fn has_large_buffer(&self) -> bool {
        !self.shared.large.is_exhausted()
    }

    #[inline]
    pub(super) fn written(&self) -> u64 {
        self.posted + u64::from(self.open.is_some())
    }

    #[inline]
    pub(super) fn completed(&self) -> u64 {
        self.completed
    }
}

/// Receiving.
impl Messages {
    fn post_receives(&self, indices: &[u8]) -> io::Result<()> {
        let receive =
            |&index: &u8| (RECEIVE | u64::from(index), self.receive_buffers.buffer(index.into()));
        // SAFETY: the buffers are ours, and none is read until its receive has ended.
        unsafe { self.queue_pair.post_receives(indices.iter().map(receive)) }
    }

    #[inline]
    fn on_receive(&mut self, index: u8, len: usize) -> Option<u8> {
        if len < HEADER {
            self.failure.get_or_insert(Failure::Malformed);
            return None;
        }
        let message = self.receive_buffers.buffer(index.into()).span().take(len);
        // SAFETY: the device is done with the buffer, and any bytes are a header.
        let header = unsafe { message.pointer().cast::<Header>().read() };
        self.credit_limit += u64::from(header.credits);
        if len == HEADER {
            self.note(self.post_receives(&[index]));
        } else {
            self.arrived.push_back((index, message.skip(HEADER)));
        }
        if header.has_closed != 0 { Some(header.closed_pair) } else { None }
    }

    /// What is left of the oldest message.
    #[inline]
    pub(super) fn input(&self) -> Option<Span> {
        self.arrived.front().map(|&(_, rest)| rest)
    }

    /// That much of the input has been read.
    #[inline]
    pub(super) fn advance(&mut self, count: usize) {
        let Some((index, rest)) = self.arrived.front_mut() else { return };
        *rest = rest.skip(count);
        if rest.len == 0 {
            self.spent.push(*index);
            self.arrived.pop_front();
            if 4 * self.spent.len() >= self.window.credits {
                self.return_credits();
            }
        }
    }

    fn return_credits(&mut self) {
        self.note(self.post_receives(&self.spent));
        // A peer that ignores its credits must not make this overflow.
        self.owed.credits = self.owed.credits.saturating_add(self.spent.len() as u8);
        self.spent.clear();
        self.report();
    }
}
