//! Cuts direct transfers into requests that the device takes, and keeps its send queue full.
//!
//! Each entry of the queue has a registered slot. Short pieces go through it, and so does memory
//! that cannot be pinned, a slot at a time while the device works on the slots before.

use std::collections::VecDeque;
use std::io;
use std::sync::Arc;

use super::buffers::{Block, LARGE};
use super::cache::{Cache, Registration};
use super::sys::{Capacity, Chain, MAX_SEGMENTS, Request, Rights, Segment, Verb};
use super::worker::{Member, RoutedQueuePair};
use crate::os::span::Span;
use crate::transport::direct::{Direct, Opcode, Transfer};
use crate::via::region::MemHandle;

const DEPTH: usize = 32;

/// The most requests that the QP has outstanding.
pub(super) const CAPACITY: Capacity =
    Capacity { sends: DEPTH, receives: 1, segments: MAX_SEGMENTS };

/// Up to this size, a copy into a slot is quicker than finding a registration.
const SHORT: usize = 256;

/// Contiguous bytes of a transfer.
#[derive(Clone)]
struct Piece {
    span: Span,
    region: MemHandle,
    /// `None` if it goes through a slot.
    registration: Option<Arc<Registration>>,
    verb: Verb,
    ends_transfer: bool,
}

impl Piece {
    fn new(span: Span, region: MemHandle, verb: Verb) -> Self {
        Self { span, region, registration: None, verb, ends_transfer: false }
    }

    /// Takes its first `len` bytes away, as a piece of their own.
    #[inline(always)]
    fn split_off_first(&mut self, len: usize) -> Self {
        let first = Self { span: self.span.take(len), ends_transfer: false, ..self.clone() };
        (self.span, self.verb) = (self.span.skip(len), self.verb.skip(len));
        first
    }
}

/// Whether the slots can be made long enough to stage bulk data.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Growth {
    Untried,
    Refused,
    Done,
}

/// Where an RDMA transfer goes, as the peer's device knows it.
#[derive(Clone, Copy)]
pub(super) struct Destination {
    pub(super) address: u64,
    pub(super) key: u32,
}

pub(super) struct SendQueue {
    /// First, so that the device is done before the memory goes.
    pub(super) queue_pair: RoutedQueuePair,
    slots: Block,
    growth: Growth,
    /// The requests that the next flush posts.
    chain: Chain,
    /// What is in the chain or has been posted, oldest first, each with its request's id.
    issued: VecDeque<(u64, Piece)>,
    /// The rest of the newest transfer.
    waiting: VecDeque<Piece>,
    /// The last word of the newest write, if it had to be gathered from several buffers.
    last_word: Box<[u8; 8]>,
    /// The ids of the next request, and of the oldest that has not completed.
    next_id: u64,
    oldest_id: u64,
    reads: usize,
    longest_message: usize,
}

impl SendQueue {
    pub(super) fn new(
        cache: &mut Cache,
        member: &Member,
        longest_message: usize,
    ) -> io::Result<Self> {
        let pd = cache.pd()?;
        Ok(Self {
            slots: Block::new(&pd, &cache.domains.budget, DEPTH, SHORT)?,
            queue_pair: member.queue_pair(&pd, CAPACITY)?,
            growth: Growth::Untried,
            chain: Chain::new(),
            issued: VecDeque::new(),
            waiting: VecDeque::new(),
            last_word: Box::default(),
            next_id: 0,
            oldest_id: 0,
            reads: 0,
            longest_message,
        })
    }

    #[inline]
    fn has_room_for(&self, requests: u64) -> bool {
        self.next_id - self.oldest_id + requests <= self.queue_pair.granted.sends as u64
    }

    /// Whether another transfer must wait for a completion.
    #[inline]
    pub(super) fn is_full(&self) -> bool {
        !self.waiting.is_empty() || !self.has_room_for(1)
    }

    pub(super) fn is_touching(&self, region: Option<MemHandle>) -> bool {
        let mut pieces = self.issued.iter().map(|(_, piece)| piece).chain(&self.waiting);
        pieces.any(|piece| region.is_none_or(|region| region == piece.region))
    }

    pub(super) fn retry_staging(&mut self) {
        if self.growth == Growth::Refused {
            self.growth = Growth::Untried;
        }
    }

    fn slot(&self, id: u64) -> Segment {
        self.slots.buffer(id as usize % DEPTH)
    }

    /// Posts the requests that have been issued. An error, here and in the other methods, means
    /// that the QP is beyond use.
    #[inline]
    pub(super) fn flush(&mut self) -> io::Result<()> {
        // SAFETY: `issued` keeps the memory registered, and says that it is being touched.
        unsafe { self.chain.post(&self.queue_pair) }
    }

    #[inline(always)]
    fn add_request(
        &mut self,
        verb: Verb,
        local: &[Segment],
        may_be_inline: bool,
    ) -> io::Result<()> {
        if self.chain.is_full() {
            self.flush()?;
        }
        let is_read = matches!(verb, Verb::Read { .. });
        // The device may repeat a read, which must not then see a later write or fail after it.
        let is_fenced = !is_read && self.reads != 0;
        let request = Request { id: self.next_id, verb, local, may_be_inline, is_fenced };
        self.chain.push(&self.queue_pair, &request);
        self.next_id += 1;
        self.reads += usize::from(is_read);
        Ok(())
    }

    /// The requests before `end` have succeeded. Says how many transfers have ended with them.
    pub(super) fn retire(&mut self, end: u64) -> usize {
        let mut transfers = 0;
        self.oldest_id = self.oldest_id.max(end);
        while let Some((id, piece)) = self.issued.front()
            && *id < end
        {
            if let Verb::Read { .. } = piece.verb {
                self.reads -= 1;
                if piece.registration.is_none() {
                    // SAFETY: the device is done with the slot, and the region has not been revoked.
                    unsafe { piece.span.copy_from(self.slot(*id).span()) };
                }
            }
            transfers += usize::from(piece.ends_transfer);
            self.issued.pop_front();
        }
        transfers
    }

    /// Fills the entries that have become free, and posts them.
    pub(super) fn refill(&mut self) -> io::Result<()> {
        while self.has_room_for(1)
            && let Some(mut piece) = self.waiting.pop_front()
        {
            let most = match piece.registration {
                Some(_) => self.longest_message,
                None => self.slots.size,
            };
            if piece.span.len > most {
                let first = piece.split_off_first(most);
                self.waiting.push_front(piece);
                piece = first;
            }
            self.issue(piece)?;
        }
        self.flush()
    }

    /// Makes one request of a piece that fits one.
    #[inline(always)]
    fn issue(&mut self, piece: Piece) -> io::Result<()> {
        let (id, verb) = (self.next_id, piece.verb);
        let (segment, may_be_inline) = match &piece.registration {
            Some(registration) => (registration.segment(piece.span), false),
            None => (self.slot(id).take(piece.span.len), matches!(verb, Verb::Write { .. })),
        };
        if may_be_inline {
            // SAFETY: the slot is free, and the source is valid until its region is revoked.
            unsafe { segment.span().copy_from(piece.span) };
        }
        self.issued.push_back((id, piece));
        self.add_request(verb, &[segment], may_be_inline)
    }
}

/// RDMA.
impl SendQueue {
    /// Starts a read, or a write. If that `is_whole`, its last word is a request of its own, since a
    /// packet could end in the middle of it. Otherwise the last word is left out.
    ///
    /// # Safety
    /// As for `DirectAccess::start`.
    #[inline(always)]
    pub(super) unsafe fn start_rdma(
        &mut self,
        transfer: &Transfer<'_>,
        Destination { address, key }: Destination,
        is_whole: bool,
        cache: &mut Cache,
    ) -> io::Result<Direct> {
        let (verb, (body, last)) = match transfer.opcode {
            Opcode::Read => (Verb::Read { address, key }, (transfer.remote, Span::EMPTY)),
            _ if is_whole => (Verb::Write { address, key }, transfer.remote.split_last_word()),
            _ => (Verb::Write { address, key }, (transfer.remote, Span::EMPTY)),
        };
        let has_two_parts = body.len != 0 && last.len != 0;
        if let (&[span], &[region]) = (transfer.local, transfer.local_regions)
            && span.len == transfer.remote.len
            && span.len <= SHORT
            && (!has_two_parts || self.has_room_for(2))
        {
            let mut piece = Piece { span, region, registration: None, verb, ends_transfer: true };
            if has_two_parts {
                self.issue(piece.split_off_first(body.len))?;
            }
            self.issue(piece)?;
            return Ok(Direct::Started);
        }
        // SAFETY: as the caller promises.
        unsafe { self.start_long(transfer, verb, body.len, cache) }
    }

    /// # Safety
    /// As for `DirectAccess::start`.
    #[inline(never)]
    unsafe fn start_long(
        &mut self,
        transfer: &Transfer<'_>,
        verb: Verb,
        body: usize,
        cache: &mut Cache,
    ) -> io::Result<Direct> {
        // SAFETY: as the caller promises.
        unsafe { self.cut(transfer, verb, body, cache) };
        let is_bulk_staged = |piece: &Piece| piece.registration.is_none() && piece.span.len > SHORT;
        if self.waiting.iter().any(is_bulk_staged)
            && let Err(instead) = self.grow_slots(cache)
        {
            self.waiting.clear();
            return Ok(instead);
        }
        self.refill()?;
        Ok(Direct::Started)
    }

    /// Lists a transfer's first `body` bytes as pieces, and then the rest as one.
    ///
    /// # Safety
    /// The local spans are readable.
    unsafe fn cut(&mut self, transfer: &Transfer<'_>, verb: Verb, body: usize, cache: &mut Cache) {
        let is_read = transfer.opcode == Opcode::Read;
        let needed = if is_read { Rights::LOCAL_WRITE } else { Rights::empty() };
        let last_word = Span::of_mut(&mut self.last_word[..transfer.remote.len - body]);
        let (mut done, mut gathered) = (0, 0);
        for (&whole, &region) in transfer.local.iter().zip(transfer.local_regions) {
            let span = whole.take(body - done);
            // SAFETY: as the caller promises.
            gathered += unsafe { last_word.skip(gathered).copy_from(whole.skip(span.len)) };
            if span.len != 0 {
                let registration = if span.len > SHORT { cache.get(region, needed) } else { None };
                let piece = Piece::new(span, region, verb.skip(done));
                self.waiting.push_back(Piece { registration, ..piece });
                done += span.len;
            }
        }
        if last_word.len != 0 {
            // The copy is ours, and so is in no region.
            self.waiting.push_back(Piece::new(last_word, 0, verb.skip(body)));
        }
        self.waiting.back_mut().expect("a direct transfer is not empty").ends_transfer = true;
    }

    /// The error says what to do in place of the transfer.
    fn grow_slots(&mut self, cache: &mut Cache) -> Result<(), Direct> {
        if self.growth == Growth::Untried {
            if !self.issued.is_empty() {
                return Err(Direct::Busy);
            }
            self.growth = Growth::Refused;
            let budget = cache.domains.budget.clone();
            if budget.can_spare(DEPTH * LARGE)
                && let Ok(slots) = cache.pd().and_then(|pd| Block::new(&pd, &budget, DEPTH, LARGE))
            {
                (self.slots, self.growth) = (slots, Growth::Done);
            }
        }
        if self.growth == Growth::Done { Ok(()) } else { Err(Direct::No) }
    }
}

/// Sends, each of which takes the next receive that the peer has posted.
impl SendQueue {
    /// The buffers are pinned, and no more than the QP takes in one request.
    ///
    /// # Safety
    /// As for `DirectAccess::start`.
    pub(super) unsafe fn start_send(
        &mut self,
        transfer: &Transfer<'_>,
        verb: Verb,
        cache: &mut Cache,
    ) -> io::Result<()> {
        let (mut segments, count) = ([Segment::NONE; MAX_SEGMENTS], transfer.local.len());
        for (index, (&span, &region)) in
            transfer.local.iter().zip(transfer.local_regions).enumerate()
        {
            let registration = cache.get(region, Rights::empty()).expect("the buffers are pinned");
            segments[index] = registration.segment(span);
            let (registration, ends_transfer) = (Some(registration), index + 1 == count);
            self.issued.push_back((
                self.next_id,
                Piece { span, region, registration, verb, ends_transfer },
            ));
        }
        self.add_request(verb, &segments[..count], false)?;
        self.flush()
    }

    /// Uses up a receive without touching it, since its message has gone through the pipe.
    pub(super) fn skip_receive(&mut self) -> io::Result<()> {
        self.add_request(Verb::Send, &[], false)
    }
}
