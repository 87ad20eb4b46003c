//! Cuts direct transfers into requests that the device takes, and keeps its send queue full.
//!
//! Each place in the queue has a registered slot. Short pieces go through it, and so does memory
//! that cannot be pinned, a slot at a time while the device works on the slots before.

use std::collections::VecDeque;
use std::io;
use std::sync::Arc;

use super::buffers::{Block, LARGE};
use super::cache::{Cache, Registration};
use super::sys::{Capacity, Request, Rights, Segment, Verb};
use super::worker::{Member, RoutedQueuePair};
use crate::os::span::Span;
use crate::transport::direct::{Direct, Opcode, Transfer};
use crate::via::region::MemHandle;

const DEPTH: usize = 32;

/// A large send with more buffers goes through the pipe.
const MAX_SEGMENTS: usize = 4;

/// Up to this size, a copy is quicker than finding out whether a registration still holds.
const SHORT: usize = 256;

/// How many requests are posted with one call.
const CHAIN: usize = 8;

/// How the device gets at local bytes.
#[derive(Clone)]
enum Local {
    Registered(Arc<Registration>),
    Staged,
    /// The last word of a write. It is a request of its own, which the device keeps in order.
    LastWord([u8; 8]),
}

/// Contiguous bytes of a transfer.
#[derive(Clone)]
struct Piece {
    local: Local,
    span: Span,
    region: MemHandle,
    opcode: Opcode,
    remote: (usize, u32),
    ends_transfer: bool,
}

/// Whether the slots can be made long enough to stage bulk data.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Growth {
    Untried,
    Refused,
    Done,
}

pub(super) struct SendQueue {
    /// First, so that the device is done before the memory goes.
    pub(super) queue_pair: RoutedQueuePair,
    slots: Block,
    growth: Growth,
    /// What has been posted, oldest first, each with its request's id.
    posted: VecDeque<(u64, Piece)>,
    /// The rest of the newest transfer.
    waiting: VecDeque<Piece>,
    next_id: u64,
    reads: usize,
}

impl SendQueue {
    pub(super) fn new(cache: &mut Cache, member: &Member) -> io::Result<Self> {
        let (pd, wanted) =
            (cache.pd()?, Capacity { sends: DEPTH, receives: 1, segments: MAX_SEGMENTS });
        Ok(Self {
            slots: Block::new(&pd, &cache.domains.budget, DEPTH, SHORT)?,
            queue_pair: member.queue_pair(&pd, None, wanted)?,
            growth: Growth::Untried,
            posted: VecDeque::new(),
            waiting: VecDeque::new(),
            next_id: 0,
            reads: 0,
        })
    }

    /// Whether another transfer must wait for a completion.
    pub(super) fn is_full(&self) -> bool {
        !self.waiting.is_empty() || self.posted.len() >= self.queue_pair.granted.sends
    }

    pub(super) fn is_touching(&self, region: Option<MemHandle>) -> bool {
        let mut pieces = self.posted.iter().map(|(_, piece)| piece).chain(&self.waiting);
        pieces.any(|piece| region.is_none_or(|region| region == piece.region))
    }

    pub(super) fn retry_staging(&mut self) {
        if self.growth == Growth::Refused {
            self.growth = Growth::Untried;
        }
    }

    /// An error means that the transfer has been started, and the queue pair is beyond use.
    ///
    /// # Safety
    /// As for `DirectAccess::start`.
    pub(super) unsafe fn start(
        &mut self,
        transfer: &Transfer<'_>,
        key: u32,
        cache: &mut Cache,
        longest: usize,
    ) -> io::Result<Direct> {
        // SAFETY: as the caller promises.
        unsafe { self.cut(transfer, key, cache, longest) };
        let fits_slot = if transfer.opcode == Opcode::Send { 0 } else { SHORT };
        let is_staged =
            |piece: &Piece| matches!(piece.local, Local::Staged) && piece.span.len > fits_slot;
        let step = match self.waiting.iter().any(is_staged) {
            true if transfer.opcode == Opcode::Send => Direct::No,
            true => self.grow_slots(cache),
            false => Direct::Started,
        };
        match (&step, transfer.opcode) {
            (Direct::Started, Opcode::Send) => self.post_send()?,
            (Direct::Started, _) => self.post_rdma()?,
            _ => self.waiting.clear(),
        }
        Ok(step)
    }

    /// Lists the pieces of a transfer, none of them longer than `longest`.
    ///
    /// # Safety
    /// The local spans are readable.
    unsafe fn cut(&mut self, transfer: &Transfer<'_>, key: u32, cache: &mut Cache, longest: usize) {
        let opcode = transfer.opcode;
        let (body, last) = match opcode {
            Opcode::Write => transfer.remote.split_last_word(),
            _ => (transfer.remote, Span::EMPTY),
        };
        let needed = if opcode == Opcode::Read { Rights::LOCAL_WRITE } else { Rights::empty() };
        let (mut done, mut word, mut gathered) = (0, [0; 8], 0);
        for (&whole, &region) in transfer.local.iter().zip(transfer.local_regions) {
            let mut rest = whole.take(body.len - done);
            // SAFETY: as the caller promises.
            gathered +=
                unsafe { Span::of_mut(&mut word[gathered..]).copy_from(whole.skip(rest.len)) };
            let is_worth_pinning = rest.len > SHORT || opcode == Opcode::Send;
            let registration = is_worth_pinning.then(|| cache.get(region, needed)).flatten();
            let local = registration.map_or(Local::Staged, Local::Registered);
            while rest.len != 0 {
                let (span, remote) = (rest.take(longest), (body.address + done, key));
                self.waiting.push_back(Piece {
                    local: local.clone(),
                    span,
                    region,
                    opcode,
                    remote,
                    ends_transfer: false,
                });
                (rest, done) = (rest.skip(span.len), done + span.len);
            }
        }
        if last.len != 0 {
            let (local, span, remote) =
                (Local::LastWord(word), Span::new(0, last.len), (last.address, key));
            self.waiting.push_back(Piece {
                local,
                span,
                region: 0,
                opcode,
                remote,
                ends_transfer: false,
            });
        }
        self.waiting.back_mut().expect("a direct transfer is not empty").ends_transfer = true;
    }

    fn grow_slots(&mut self, cache: &mut Cache) -> Direct {
        if self.growth == Growth::Untried {
            if !self.posted.is_empty() {
                return Direct::Busy;
            }
            let budget = cache.domains.budget.clone();
            let pd = cache.pd().ok().filter(|_| budget.can_spare(DEPTH * LARGE));
            let slots = pd.and_then(|pd| Block::new(&pd, &budget, DEPTH, LARGE).ok());
            self.growth =
                slots.map(|slots| self.slots = slots).map_or(Growth::Refused, |()| Growth::Done);
        }
        if self.growth == Growth::Done { Direct::Started } else { Direct::No }
    }

    fn slot(&self, id: u64) -> Segment {
        self.slots.buffer(id as usize % DEPTH)
    }

    /// All the pieces are one request, as they are one message.
    fn post_send(&mut self) -> io::Result<()> {
        let (id, mut segments) = (self.next_id, Vec::with_capacity(MAX_SEGMENTS));
        self.next_id += 1;
        for piece in self.waiting.drain(..) {
            let Local::Registered(registration) = &piece.local else {
                unreachable!("checked by `start`")
            };
            segments.push(Segment::new(piece.span, registration.mr.local_key));
            self.posted.push_back((id, piece));
        }
        let (verb, is_fenced) = (Verb::Send { immediate: 0 }, self.reads != 0);
        // SAFETY: `posted` keeps the memory registered, and says that it is being touched.
        unsafe {
            self.queue_pair.post::<1>([Request {
                id,
                verb,
                local: &segments,
                is_signalled: true,
                is_fenced,
            }])
        }
    }

    fn post_rdma(&mut self) -> io::Result<()> {
        loop {
            let mut chain = [(Segment::NONE, Verb::Send { immediate: 0 }, false, false); CHAIN];
            let (first, room) =
                (self.next_id, self.queue_pair.granted.sends.saturating_sub(self.posted.len()));
            let mut count = 0;
            while count < room.min(CHAIN)
                && let Some((segment, piece)) = self.next_request()
            {
                let ((address, key), is_read) = (piece.remote, piece.opcode == Opcode::Read);
                let verb = if is_read {
                    Verb::Read { address, key }
                } else {
                    Verb::Write { address, key }
                };
                // A write that landed behind an unanswered read could be repeated with it.
                chain[count] = (segment, verb, piece.ends_transfer, !is_read && self.reads != 0);
                self.reads += usize::from(is_read);
                self.posted.push_back((self.next_id, piece));
                (self.next_id, count) = (self.next_id + 1, count + 1);
            }
            if count == 0 {
                return Ok(());
            }
            let requests = (first..).zip(&chain[..count]).map(
                |(id, (segment, verb, ends_transfer, is_fenced))| Request {
                    id,
                    verb: *verb,
                    local: std::slice::from_ref(segment),
                    is_signalled: *ends_transfer || id + 1 == self.next_id,
                    is_fenced: *is_fenced,
                },
            );
            // SAFETY: `posted` keeps the memory registered, and says that it is being touched.
            unsafe { self.queue_pair.post::<CHAIN>(requests) }?;
        }
    }

    /// Takes as much of the next piece as one request carries.
    fn next_request(&mut self) -> Option<(Segment, Piece)> {
        let (mut piece, slot) = (self.waiting.pop_front()?, self.slot(self.next_id));
        if matches!(piece.local, Local::Staged) && piece.span.len > self.slots.size {
            let (size, (address, key)) = (self.slots.size, piece.remote);
            self.waiting.push_front(Piece {
                span: piece.span.skip(size),
                remote: (address + size, key),
                ..piece.clone()
            });
            (piece.span, piece.ends_transfer) = (piece.span.take(size), false);
        }
        let source = match &piece.local {
            Local::Registered(registration) => {
                return Some((Segment::new(piece.span, registration.mr.local_key), piece));
            }
            Local::Staged if piece.opcode == Opcode::Read => Span::EMPTY,
            Local::Staged => piece.span,
            Local::LastWord(word) => Span::of(word),
        };
        // SAFETY: the slot is free, and the source is valid until its region is revoked.
        unsafe { slot.span().copy_from(source) };
        Some((slot.take(piece.span.len), piece))
    }

    /// The requests up to `id` have succeeded. Adds an outcome for each transfer that has ended.
    pub(super) fn on_completion(
        &mut self,
        id: u64,
        outcomes: &mut VecDeque<bool>,
    ) -> io::Result<()> {
        while self.posted.front().is_some_and(|&(first, _)| first <= id) {
            let (id, piece) = self.posted.pop_front().expect("just seen");
            if piece.opcode == Opcode::Read {
                self.reads -= 1;
                if let Local::Staged = piece.local {
                    // SAFETY: the device is done with the slot, and the region has not been revoked.
                    unsafe { piece.span.copy_from(self.slot(id).span()) };
                }
            }
            outcomes.extend(piece.ends_transfer.then_some(true));
        }
        if self.waiting.is_empty() { Ok(()) } else { self.post_rdma() }
    }
}
