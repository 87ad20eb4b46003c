//! Direct access: RDMA from the program's memory to the peer program's memory.
//!
//! The initiator asks once for a region's key. The target revokes it by deregistering, with no word
//! to the initiator, whose next transfer then fails and breaks its lane. It makes a new lane for the
//! next, and repeats that transfer through the pipe, where the target gives its own verdict.

use std::collections::VecDeque;
use std::sync::Arc;

use rustc_hash::FxHashMap;

use super::registry::{Registry, Use};
use super::sys::{Domain, Path, QueuePair, Registration, Verb, Work};
use crate::os::span::{Cursor, Span};
use crate::transport::direct::{Direct, Grant, Opcode, RemoteKey, Transfer};
use crate::via::attributes::Access;
use crate::via::region::MemHandle;

/// A transfer with more buffers goes through the pipe.
const MAX_PIECES: usize = 8;
const MAX_FLIGHTS: usize = 16;
pub(super) const LANE_DEPTH: usize = MAX_FLIGHTS * (MAX_PIECES + 1);

/// From this size on, waiting for earlier requests to land is quicker than following them.
const WORTH_WAITING: usize = 32 << 10;

const MAX_KEYS: usize = 4096;

/// A queue pair for one direction of direct access.
struct Lane {
    queue_pair: QueuePair,
    /// The initiator's queue pair number, below a count that tells a reused number apart.
    name: u32,
    is_connected: bool,
}

struct Flight {
    regions: Vec<MemHandle>,
    _pins: Vec<Registration>,
}

pub(super) struct Transfers {
    ours: Option<Lane>,
    theirs: Option<Lane>,
    lanes_made: u32,
    flights: VecDeque<Flight>,
    outcomes: VecDeque<bool>,
    /// The peer's keys. That of its next receive is under 0, which is no region's handle.
    keys: FxHashMap<MemHandle, RemoteKey>,
    asked_for: MemHandle,
    /// The buffer of our next receive, if it is pinned for one message.
    receive: Option<(MemHandle, Registration)>,
    registry: Registry,
    domain: Arc<Domain>,
    path: Path,
}

impl Transfers {
    pub(super) fn new(domain: Arc<Domain>, path: Path, zero_copy: bool) -> Self {
        let (flights, outcomes, keys) = Default::default();
        let registry = Registry::new(domain.clone(), zero_copy);
        Self {
            ours: None,
            theirs: None,
            lanes_made: 0,
            flights,
            outcomes,
            keys,
            asked_for: 0,
            receive: None,
            registry,
            domain,
            path,
        }
    }

    pub(super) fn set_path(&mut self, path: Path) {
        self.path = path;
    }

    /// # Safety
    /// As for `Pipe::direct`.
    pub(super) unsafe fn start(&mut self, transfer: &Transfer<'_>) -> Direct {
        let is_send = transfer.opcode == Opcode::Send;
        let name = if is_send { 0 } else { transfer.region };
        // A failure that the link has not heard of yet must not be passed.
        if self.flights.len() == MAX_FLIGHTS || self.outcomes.contains(&false) {
            return Direct::Busy;
        }
        if transfer.local.len() > MAX_PIECES || (name == 0 && !is_send) {
            return Direct::No;
        }
        let key = match self.keys.get(&name) {
            Some(&key) if transfer.asked || !is_send => key,
            _ if transfer.asked => return Direct::No,
            _ => return self.ask(name),
        };
        let granted = Span::new(key.address.get() as usize, key.len.get() as usize);
        let remote =
            if is_send { Span::new(granted.address, transfer.remote.len) } else { transfer.remote };
        let needed = if transfer.opcode == Opcode::Read { Access::READ } else { Access::WRITE };
        if !Access::from_bits(key.access.get() as u8).allows(needed)
            || !granted.contains(remote)
            || remote.address.checked_add(remote.len).is_none()
        {
            return Direct::No;
        }
        if !transfer.acknowledged {
            return if transfer.asked || remote.len < WORTH_WAITING {
                Direct::NotYet
            } else {
                self.ask(name)
            };
        }
        // SAFETY: as the caller promises.
        unsafe { self.post(transfer, remote, key.remote_key.get()) }.unwrap_or(Direct::No)
    }

    fn ask(&mut self, name: MemHandle) -> Direct {
        if self.ours.is_none() {
            self.lanes_made = self.lanes_made.wrapping_add(1);
            let made = self.domain.queue_pair(self.path.port, [LANE_DEPTH, 1], false).ok();
            self.ours = made.map(|queue_pair| Lane {
                name: self.lanes_made << 24 | queue_pair.number,
                queue_pair,
                is_connected: false,
            });
        }
        self.asked_for = name;
        self.ours.as_ref().map_or(Direct::No, |lane| Direct::Ask(lane.name))
    }

    pub(super) fn learn(&mut self, key: RemoteKey) {
        let Some(lane) = &mut self.ours else { return };
        if key.queue_pair != 0
            && !std::mem::replace(&mut lane.is_connected, true)
            && lane.queue_pair.connect(&self.path, key.queue_pair.get()).is_err()
        {
            return self.ours = None;
        }
        if self.keys.len() == MAX_KEYS {
            self.keys.clear();
        }
        self.keys.insert(self.asked_for, key);
    }

    /// # Safety
    /// As for `Pipe::direct`.
    unsafe fn post(&mut self, transfer: &Transfer<'_>, remote: Span, key: u32) -> Option<Direct> {
        let lane = self.ours.as_ref().filter(|lane| lane.is_connected)?;
        let is_read = transfer.opcode == Opcode::Read;
        // The last word of a write goes as a request of its own, which the device keeps in order.
        let (body, last) = if transfer.opcode == Opcode::Write {
            remote.split_last_word()
        } else {
            (remote, Span::EMPTY)
        };
        let (mut chain, mut pins, mut done) =
            (Vec::with_capacity(transfer.local.len() + 1), Vec::new(), 0);
        let mut rest = Cursor::default();
        for (&span, &region) in transfer.local.iter().zip(transfer.local_regions) {
            let (local, address) = (span.take(body.len - done), body.address + done);
            rest.push(span.skip(local.len));
            done += local.len;
            if local.len == 0 {
                continue;
            }
            let (usage, verb) = if is_read {
                (Use::Sink, Verb::Read { address, key })
            } else {
                (Use::Source, Verb::Write { address, key })
            };
            let local_key = match is_read || local.len > lane.queue_pair.inline_limit {
                false => None,
                true => {
                    Some(self.registry.lasting(region, usage).map(|kept| kept.local_key).or_else(
                        || {
                            pins.push(self.registry.pin(local, usage)?);
                            pins.last().map(|pin| pin.local_key)
                        },
                    )?)
                }
            };
            chain.push(Work { verb, local, local_key, id: 0, is_signalled: false });
        }
        let mut word = [0; 8];
        if last.len != 0 {
            // SAFETY: as the caller promises.
            unsafe { rest.gather(Span::of_mut(&mut word)) };
            let verb = Verb::Write { address: last.address, key };
            chain.push(Work {
                verb,
                local: Span::of(&word[..last.len]),
                local_key: None,
                id: 0,
                is_signalled: false,
            });
        }
        chain.last_mut()?.is_signalled = true;
        // SAFETY: `word` is inline, and the flight keeps the rest pinned.
        let posted = unsafe { lane.queue_pair.post::<{ MAX_PIECES + 1 }>(&chain) };
        self.flights.push_back(Flight { regions: transfer.local_regions.to_vec(), _pins: pins });
        if posted.is_err() {
            self.break_lane();
        }
        Some(Direct::Started)
    }

    pub(super) fn on_completion(&mut self, queue_pair: u32, succeeded: bool) {
        if self.ours.as_ref().is_none_or(|lane| lane.queue_pair.number != queue_pair) {
            return;
        }
        if !succeeded {
            self.break_lane();
        } else if self.flights.pop_front().is_some() {
            self.outcomes.push_back(true);
        }
    }

    fn break_lane(&mut self) {
        self.ours = None;
        self.keys.clear();
        if !std::mem::take(&mut self.flights).is_empty() {
            self.outcomes.push_back(false);
        }
    }

    pub(super) fn outcome(&mut self) -> Option<bool> {
        self.outcomes.pop_front()
    }

    /// `None` denies it, and the peer uses the pipe.
    pub(super) fn answer(&mut self, name: u32, grant: Grant) -> Option<RemoteKey> {
        let usage = Use::Target(grant.access);
        // A lasting key for a receive would open its whole region, whatever the enable bits say.
        let remote_key = if grant.for_receive {
            let pinned = self.registry.pin(grant.span, usage)?;
            self.receive.insert((grant.region, pinned)).1.remote_key
        } else {
            self.registry.lasting(grant.region, usage)?.remote_key
        };
        if self.theirs.as_ref().is_none_or(|lane| lane.name != name) {
            self.theirs = None;
            let queue_pair = self.domain.queue_pair(self.path.port, [1, 1], true).ok()?;
            queue_pair.connect(&self.path, name % (1 << 24)).ok()?;
            self.theirs = Some(Lane { queue_pair, name, is_connected: true });
        }
        Some(RemoteKey {
            address: (grant.span.address as u64).into(),
            len: (grant.span.len as u64).into(),
            access: u32::from(grant.access.bits()).into(),
            remote_key: remote_key.into(),
            queue_pair: self.theirs.as_ref()?.queue_pair.number.into(),
        })
    }

    /// Whether a transfer of ours is still using one region, or any.
    pub(super) fn is_touching(&self, region: Option<MemHandle>) -> bool {
        self.flights
            .iter()
            .any(|flight| region.is_none_or(|region| flight.regions.contains(&region)))
    }

    pub(super) fn relies_on(&self, region: MemHandle) -> bool {
        self.registry.has(region)
    }

    pub(super) fn revoke(&mut self, region: Option<MemHandle>) {
        if self.is_touching(region) {
            self.break_lane();
        }
        self.receive.take_if(|(pinned, _)| region.is_none_or(|region| region == *pinned));
        self.registry.forget(region);
    }

    pub(super) fn revoke_receive(&mut self) {
        self.receive = None;
    }
}
