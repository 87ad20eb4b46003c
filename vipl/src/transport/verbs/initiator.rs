//! Direct transfers from this side: RDMA, and large sends, between the two programs' memory.
//!
//! They have a queue pair of their own, as a fault breaks one. The target revokes a key by
//! deregistering, with no word to us, and our next transfer then fails. The link repeats that one
//! through the pipe, where the target gives its own verdict, and the next gets a new queue pair.

use std::collections::VecDeque;
use std::io;
use std::sync::Arc;

use rustc_hash::FxHashMap;

use super::address::PairName;
use super::cache::Cache;
use super::send_queue::SendQueue;
use super::sys::{Completion, Path, QueuePair, Rights};
use super::worker::{Member, Serial};
use crate::os::span::Span;
use crate::transport::direct::{Direct, Opcode, RemoteKey, Transfer};
use crate::via::attributes::Access;
use crate::via::region::MemHandle;

/// From this size on, waiting for earlier requests to land is quicker than following them.
const WORTH_WAITING: usize = 32 << 10;

const MAX_KEYS: usize = 4096;

/// After this many transfers have taken the pipe, what was refused is tried again.
const RETRY_AFTER: u32 = 4096;

/// The key of the peer's next receive is under this, which is no region's handle.
const NEXT_RECEIVE: MemHandle = 0;

#[derive(Default)]
enum State {
    #[default]
    Unused,
    /// The device had no room for the queue pair.
    Refused,
    /// The peer has not named its own yet.
    Asking(PairName, SendQueue),
    Connected(PairName, SendQueue),
}

#[derive(Default)]
pub(super) struct Initiator {
    state: State,
    pairs_made: u8,
    /// The peer's keys and denials. They go with the queue pair.
    keys: FxHashMap<MemHandle, RemoteKey>,
    asked_for: MemHandle,
    outcomes: VecDeque<bool>,
    refusals: u32,
}

impl Initiator {
    fn queue(&self) -> Option<&SendQueue> {
        if let State::Connected(_, queue) = &self.state { Some(queue) } else { None }
    }

    pub(super) fn queue_pair(&self) -> Option<Arc<QueuePair>> {
        self.queue().map(|queue| queue.queue_pair.queue_pair.clone())
    }

    pub(super) fn serial(&self) -> Option<Serial> {
        self.queue().map(|queue| queue.queue_pair.serial)
    }

    /// # Safety
    /// As for `DirectAccess::start`.
    pub(super) unsafe fn start(
        &mut self,
        transfer: &Transfer<'_>,
        cache: &mut Cache,
        member: &Member,
        path: &Path,
    ) -> Direct {
        // A failure that the link has not heard of yet must not be passed.
        if self.queue().is_some_and(SendQueue::is_full) || self.outcomes.back() == Some(&false) {
            return Direct::Busy;
        }
        let is_possible = match transfer.opcode {
            Opcode::Send => transfer.remote.len <= path.longest_message,
            Opcode::Read => transfer.region != NEXT_RECEIVE && path.reads != 0,
            Opcode::Write => transfer.region != NEXT_RECEIVE,
            Opcode::Atomic(..) => false,
        };
        if !is_possible {
            return Direct::No;
        }
        let key = match transfer.opcode {
            Opcode::Send => self.keys.remove(&NEXT_RECEIVE).filter(|_| transfer.asked),
            _ => self.keys.get(&transfer.region).copied(),
        };
        let key = match key {
            Some(key) if allows(&key, transfer) => key,
            None if !transfer.asked => return self.ask(transfer, cache, member),
            _ => return self.refuse(),
        };
        if !transfer.acknowledged {
            let is_worth_waiting = !transfer.asked && transfer.remote.len >= WORTH_WAITING;
            return if is_worth_waiting {
                self.ask(transfer, cache, member)
            } else {
                Direct::NotYet
            };
        }
        let State::Connected(_, queue) = &mut self.state else { return Direct::No };
        // SAFETY: as the caller promises.
        match unsafe { queue.start(transfer, key.remote_key.get(), cache, path.longest_message) } {
            Ok(Direct::No) => self.refuse(),
            Ok(started) => started,
            Err(_) => {
                self.reset();
                Direct::Started
            }
        }
    }

    /// Whether the peer's key allows a transfer, or `None` if the peer has not been asked.
    pub(super) fn is_allowed(&mut self, transfer: &Transfer<'_>) -> Option<bool> {
        let region = if transfer.opcode == Opcode::Send { NEXT_RECEIVE } else { transfer.region };
        let is_allowed = allows(self.keys.get(&region)?, transfer);
        if !is_allowed {
            self.refuse();
        }
        Some(is_allowed)
    }

    /// What stood in the way may not last: a key may be had later, and memory be unpinned.
    fn refuse(&mut self) -> Direct {
        self.refusals += 1;
        if self.refusals.is_multiple_of(RETRY_AFTER) {
            self.refusals = 0;
            self.keys.retain(|_, key| key.access != 0);
            match &mut self.state {
                State::Refused => self.state = State::Unused,
                State::Connected(_, queue) => queue.retry_staging(),
                State::Unused | State::Asking(..) => {}
            }
        }
        Direct::No
    }

    fn ask(&mut self, transfer: &Transfer<'_>, cache: &mut Cache, member: &Member) -> Direct {
        let is_send = transfer.opcode == Opcode::Send;
        // The peer posts its buffer when asked, and can take it back only with its queue pair.
        if is_send
            && !transfer
                .local_regions
                .iter()
                .all(|&region| cache.get(region, Rights::empty()).is_some())
        {
            return Direct::No;
        }
        if let State::Unused = self.state {
            self.pairs_made = self.pairs_made.wrapping_add(1);
            self.state = SendQueue::new(cache, member).map_or(State::Refused, |queue| {
                State::Asking(PairName::new(self.pairs_made, queue.queue_pair.number), queue)
            });
        }
        let (State::Asking(name, queue) | State::Connected(name, queue)) = &self.state else {
            return self.refuse();
        };
        if is_send && transfer.local.len() > queue.queue_pair.granted.segments {
            return Direct::No;
        }
        self.asked_for = if is_send { NEXT_RECEIVE } else { transfer.region };
        Direct::Ask(name.0)
    }

    pub(super) fn learn(&mut self, key: RemoteKey, path: &Path) {
        self.state = match std::mem::take(&mut self.state) {
            State::Asking(name, queue) if key.queue_pair != 0 => {
                let connected = queue.queue_pair.connect(
                    &name.path(path),
                    key.queue_pair.get(),
                    Rights::empty(),
                );
                connected.map_or(State::Refused, |()| State::Connected(name, queue))
            }
            state => state,
        };
        if self.keys.len() == MAX_KEYS {
            self.keys.clear();
        }
        // An answer may concern a queue pair that has gone meanwhile.
        if let State::Asking(..) | State::Connected(..) = self.state {
            self.keys.insert(self.asked_for, key);
        }
    }

    pub(super) fn on_completion(&mut self, completion: &Completion) {
        let State::Connected(_, queue) = &mut self.state else { return };
        let carried_on = match completion.succeeded {
            true => queue.on_completion(completion.id, &mut self.outcomes),
            false => Err(io::ErrorKind::Other.into()),
        };
        if carried_on.is_err() {
            self.reset();
        }
    }

    /// The peer has closed its end of a queue pair of ours, and would never answer there.
    pub(super) fn on_target_closed(&mut self, count: u8) {
        if let State::Asking(name, _) | State::Connected(name, _) = &self.state
            && name.count() == count
        {
            self.reset();
        }
    }

    /// Destroys the queue pair, and so fails whatever is under way.
    pub(super) fn reset(&mut self) {
        if self.is_touching(None) {
            self.outcomes.push_back(false);
        }
        self.state = State::Unused;
        self.keys.clear();
    }

    pub(super) fn outcome(&mut self) -> Option<bool> {
        self.outcomes.pop_front()
    }

    /// Whether a transfer is still using one region, or any.
    pub(super) fn is_touching(&self, region: Option<MemHandle>) -> bool {
        self.queue().is_some_and(|queue| queue.is_touching(region))
    }
}

/// Whatever a key does not allow goes through the pipe, where the target judges it.
fn allows(key: &RemoteKey, transfer: &Transfer<'_>) -> bool {
    let granted = Span::new(key.address.get() as usize, key.len.get() as usize);
    let (remote, access) = (transfer.remote, Access::from_bits_truncate(key.access.get() as u8));
    let is_within = granted.contains(remote) && remote.address.checked_add(remote.len).is_some();
    match transfer.opcode {
        Opcode::Send => access.allows(Access::WRITE) && remote.len <= granted.len,
        Opcode::Write => access.allows(Access::WRITE) && is_within,
        Opcode::Read => access.allows(Access::READ) && is_within,
        Opcode::Atomic(..) => false,
    }
}
