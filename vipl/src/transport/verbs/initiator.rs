//! Direct transfers from this side: RDMA, and large sends, between the two programs' memory.
//!
//! They have a QP of their own, as a fault breaks one. The target revokes a key by deregistering,
//! with no word to us, and our next transfer then fails. The link repeats that one through the pipe,
//! where the target gives its own verdict, and the next gets a new QP.

use std::collections::VecDeque;
use std::io;
use std::sync::Arc;

use rustc_hash::FxHashMap;

use super::address::PairName;
use super::cache::Cache;
use super::send_queue::{Destination, SendQueue};
use super::sys::{Completion, Path, QueuePair, Rights, Status, Verb};
use super::target::{self, ANNOUNCES};
use super::worker::{Member, Serial};
use crate::os::span::Span;
use crate::transport::direct::{ARRIVAL_BITS, Direct, Opcode, Outcome, RemoteKey, Transfer};
use crate::via::attributes::Access;
use crate::via::region::MemHandle;

const MAX_KEYS: usize = 4096;

/// After this many transfers have taken the pipe, what was refused is tried again.
const RETRY_AFTER: u32 = 4096;

/// Our end of a pair of QPs.
#[derive(Default)]
enum Pair {
    #[default]
    Unused,
    /// The device had no room for the QP.
    Refused,
    /// The peer has not named its own yet.
    Asking(PairName, SendQueue),
    Connected(PairName, SendQueue),
}

/// What the peer has posted, on its end of the pair, of the receive for one message.
#[derive(Clone, Copy)]
pub(super) struct PostedReceive {
    pub(super) message: u64,
    /// The part of the message that it takes. With one rail, that begins at 0.
    pub(super) offset: usize,
    pub(super) len: usize,
}

/// What the peer's keys say of an RDMA transfer.
#[derive(Clone, Copy)]
pub(super) enum Permission {
    Unasked,
    /// It goes through the pipe, where the target judges it.
    Denied,
    Granted {
        destination: Destination,
        is_in_order: bool,
    },
}

#[derive(Default)]
pub(super) struct Initiator {
    pair: Pair,
    pairs_made: u8,
    /// The peer's keys and denials, and its posted receives. All of these go with the pair.
    keys: FxHashMap<MemHandle, RemoteKey>,
    asked_for: Option<MemHandle>,
    receives: VecDeque<PostedReceive>,
    newest_receive: u64,
    /// What the link has not heard yet: first so many successes, and then a failure.
    landed: usize,
    failure: Option<Outcome>,
    refusals: u32,
}

/// Getting the peer's permission.
impl Initiator {
    #[inline]
    fn queue(&self) -> Option<&SendQueue> {
        if let Pair::Connected(_, queue) = &self.pair { Some(queue) } else { None }
    }

    fn name(&self) -> Option<PairName> {
        match self.pair {
            Pair::Asking(name, _) | Pair::Connected(name, _) => Some(name),
            Pair::Unused | Pair::Refused => None,
        }
    }

    pub(super) fn is_connected(&self) -> bool {
        self.queue().is_some()
    }

    pub(super) fn queue_pair(&self) -> Option<Arc<QueuePair>> {
        self.queue().map(|queue| queue.queue_pair.queue_pair.clone())
    }

    #[inline]
    pub(super) fn serial(&self) -> Option<Serial> {
        self.queue().map(|queue| queue.queue_pair.serial)
    }

    #[inline(always)]
    pub(super) fn permission(&mut self, transfer: &Transfer<'_>) -> Permission {
        let Some(key) = self.keys.get(&transfer.region) else { return Permission::Unasked };
        let granted = Span::new(key.address.get() as usize, key.len.get() as usize);
        let remote = transfer.remote;
        let needed = if transfer.opcode == Opcode::Read { Access::READ } else { Access::WRITE };
        if !Access::from_bits_truncate(key.access).allows(needed)
            || !granted.contains(remote)
            || remote.address.checked_add(remote.len).is_none()
        {
            self.count_refusal();
            return Permission::Denied;
        }
        let offset = remote.address.wrapping_sub(granted.address) as u64;
        let destination =
            Destination { address: key.base.get().wrapping_add(offset), key: key.remote_key.get() };
        Permission::Granted { destination, is_in_order: key.is_in_order != 0 }
    }

    /// A refusal may not last: the peer may grant a key later, and locked memory may become free.
    fn count_refusal(&mut self) {
        self.refusals = (self.refusals + 1) % RETRY_AFTER;
        if self.refusals == 0 {
            self.keys.retain(|_, key| key.access != 0);
            match &mut self.pair {
                Pair::Refused => self.pair = Pair::Unused,
                Pair::Connected(_, queue) => queue.retry_staging(),
                Pair::Unused | Pair::Asking(..) => {}
            }
        }
    }

    /// The question that asks for a region's key, or else only for a pair. `None` if there is no QP.
    pub(super) fn question(
        &mut self,
        region: Option<MemHandle>,
        cache: &mut Cache,
        member: &Member,
        path: &Path,
    ) -> Option<PairName> {
        if let Pair::Unused = self.pair {
            self.pairs_made = self.pairs_made.wrapping_add(1);
            self.pair = match SendQueue::new(cache, member, path.longest_message) {
                Ok(queue) => {
                    Pair::Asking(PairName::new(self.pairs_made, queue.queue_pair.number), queue)
                }
                Err(_) => Pair::Refused,
            };
        }
        if let Pair::Refused = self.pair {
            self.count_refusal();
        }
        self.asked_for = region;
        self.name()
    }

    pub(super) fn learn(&mut self, key: RemoteKey, path: &Path) {
        // The answer may concern a pair that has gone meanwhile.
        if self.name().is_none() {
            return;
        }
        self.pair = match std::mem::take(&mut self.pair) {
            Pair::Asking(name, queue) if key.queue_pair != 0 => {
                let peer = key.queue_pair.get();
                match queue.queue_pair.connect(&name.path(path), peer, Rights::empty()) {
                    Ok(()) => Pair::Connected(name, queue),
                    Err(_) => Pair::Refused,
                }
            }
            Pair::Asking(..) => Pair::Refused,
            pair => pair,
        };
        if !self.is_connected() {
            return self.forget_peer();
        }
        if self.keys.len() == MAX_KEYS {
            self.keys.clear();
        }
        if let Some(region) = self.asked_for.take() {
            self.keys.insert(region, key);
        }
    }

    /// The peer has posted a receive on its end of that pair. It may say so more than once.
    pub(super) fn learn_receive(&mut self, pair: PairName, receive: PostedReceive) {
        if self.name() == Some(pair)
            && receive.message > self.newest_receive
            && self.receives.len() < target::CAPACITY.receives
        {
            self.newest_receive = receive.message;
            self.receives.push_back(receive);
        }
    }

    pub(super) fn receive_for(&self, message: u64) -> Option<PostedReceive> {
        self.receives.iter().find(|receive| receive.message == message).copied()
    }

    /// Uses up the receives for earlier messages, as far as the send queue has room.
    pub(super) fn skip_receives_before(&mut self, message: u64) {
        while let Pair::Connected(_, queue) = &mut self.pair
            && !queue.is_full()
            && self.receives.front().is_some_and(|receive| receive.message < message)
        {
            self.receives.pop_front();
            let skipped = queue.skip_receive();
            self.note(skipped);
        }
    }

    fn forget_peer(&mut self) {
        self.keys.clear();
        self.receives.clear();
        self.newest_receive = 0;
    }
}

/// Moving data.
impl Initiator {
    /// Whether another transfer must wait. None may pass a failure that the link has not heard of.
    #[inline]
    pub(super) fn is_busy(&self) -> bool {
        self.failure.is_some() || self.queue().is_some_and(SendQueue::is_full)
    }

    /// See `SendQueue::start_rdma`. The initiator is not busy.
    ///
    /// # Safety
    /// As for `DirectAccess::start`.
    #[inline(always)]
    pub(super) unsafe fn start_rdma(
        &mut self,
        transfer: &Transfer<'_>,
        destination: Destination,
        is_whole: bool,
        cache: &mut Cache,
    ) -> Direct {
        let Pair::Connected(_, queue) = &mut self.pair else { return Direct::No };
        // SAFETY: as the caller promises.
        match unsafe { queue.start_rdma(transfer, destination, is_whole, cache) } {
            Ok(Direct::No) => {
                self.count_refusal();
                Direct::No
            }
            Ok(started) => started,
            Err(_) => {
                self.reset(Outcome::Unknown);
                Direct::Started
            }
        }
    }

    /// Sends into the oldest posted receive, which the payload fits. The initiator is not busy. With
    /// `announces`, the arrival tells the peer that request's number.
    ///
    /// # Safety
    /// As for `DirectAccess::start`.
    pub(super) unsafe fn start_send(
        &mut self,
        transfer: &Transfer<'_>,
        announces: Option<u64>,
        cache: &mut Cache,
    ) -> Direct {
        let Pair::Connected(_, queue) = &mut self.pair else { return Direct::No };
        if transfer.local.len() > queue.queue_pair.granted.segments {
            return Direct::No;
        }
        let verb = match announces {
            Some(request) => Verb::SendWithImmediate(ANNOUNCES | (request as u32 & ARRIVAL_BITS)),
            None => Verb::Send,
        };
        self.receives.pop_front();
        // SAFETY: as the caller promises.
        let started = unsafe { queue.start_send(transfer, verb, cache) };
        self.note(started);
        if announces.is_some() { Direct::Announced } else { Direct::Started }
    }

    #[inline]
    pub(super) fn flush(&mut self) {
        if let Pair::Connected(_, queue) = &mut self.pair {
            let posted = queue.flush();
            self.note(posted);
        }
    }

    #[inline]
    fn note(&mut self, result: io::Result<()>) {
        if result.is_err() {
            self.reset(Outcome::Unknown);
        }
    }

    pub(super) fn on_completion(&mut self, completion: &Completion) {
        let Pair::Connected(_, queue) = &mut self.pair else { return };
        // Every request that fails has a completion, so those before this one have succeeded.
        let has_succeeded = completion.status == Status::Success;
        self.landed += queue.retire(completion.id + u64::from(has_succeeded));
        match completion.status {
            Status::Success => {
                let posted = queue.refill();
                self.note(posted);
            }
            // The target carries out nothing after a request that it has refused.
            Status::AccessDenied => self.reset(Outcome::Refused),
            Status::TimedOut | Status::Failed => self.reset(Outcome::Unknown),
        }
    }

    /// The peer has closed its end of a pair, and would never answer there.
    pub(super) fn on_target_closed(&mut self, count: u8) {
        if self.name().is_some_and(|name| name.count() == count) {
            self.reset(Outcome::Unknown);
        }
    }

    /// Destroys the QP. Whatever is under way gets that outcome.
    #[cold]
    pub(super) fn reset(&mut self, outcome: Outcome) {
        if self.is_touching(None) {
            self.failure = Some(outcome);
        }
        self.pair = Pair::Unused;
        self.forget_peer();
    }

    #[inline]
    pub(super) fn outcome(&mut self) -> Option<Outcome> {
        match std::mem::take(&mut self.landed) {
            0 => self.failure.take(),
            count => Some(Outcome::Landed(count)),
        }
    }

    /// Whether a transfer is still using one region, or any.
    pub(super) fn is_touching(&self, region: Option<MemHandle>) -> bool {
        self.queue().is_some_and(|queue| queue.is_touching(region))
    }
}
