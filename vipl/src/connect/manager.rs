//! Runs every connection attempt of one device. It belongs to the progress thread, so nothing here
//! is locked and nothing blocks. Each part is advanced when its socket or its timer fires, and works
//! out for itself what has changed.

use std::cmp::Reverse;
use std::collections::{BinaryHeap, VecDeque};
use std::sync::Arc;
use std::time::Instant;

use rustc_hash::FxHashMap;

use super::call::Call;
use super::claim::Claim;
use super::device::DeviceConfig;
use super::dial::Dial;
use super::key::Key;
use super::message::Refusal;
use super::port::{Port, Usher};
use super::request::{Command, Id, Outcome, new_id};
use crate::os::park::Deadline;
use crate::os::poller::{Poller, Token};
use crate::transport::verbs::Verbs;
use crate::via::attributes::{Transport, Transports};
use crate::via::error::{Error, ErrorKind, Result};

/// How many connections may be open that have not proved who they are. The oldest makes way.
const MAX_STRANGERS: usize = 128;

pub(crate) struct ConnectionManager {
    pub(super) config: DeviceConfig,
    pub(super) poller: Arc<Poller>,
    pub(super) verbs: Verbs,
    verbs_token: Token,
    pub(super) key: Option<Key>,
    pub(super) port: Option<Port>,
    pub(super) ushers: FxHashMap<Id, Usher>,
    pub(super) claims: FxHashMap<Id, Claim>,
    pub(super) claims_by_name: FxHashMap<String, Id>,
    pub(super) calls: FxHashMap<Id, Call>,
    pub(super) dials: FxHashMap<Id, Dial>,
    strangers: VecDeque<Id>,
    pub(super) version_warnings_left: u8,
    /// Stale entries are harmless, as advancing is.
    timers: BinaryHeap<Reverse<(Instant, Id)>>,
    due: FxHashMap<Id, Instant>,
    pub(crate) outcomes: Vec<Outcome>,
    /// VIs whose RDMA device has reported something.
    pub(crate) troubled: Vec<Token>,
}

impl ConnectionManager {
    pub(crate) fn new(config: DeviceConfig, poller: Arc<Poller>) -> Self {
        let verbs_token = new_id();
        Self {
            verbs: Verbs::new(
                &poller,
                verbs_token,
                config.rdma_port.clone(),
                config.settings.zero_copy,
            ),
            verbs_token,
            config,
            poller,
            key: None,
            port: None,
            ushers: FxHashMap::default(),
            claims: FxHashMap::default(),
            claims_by_name: FxHashMap::default(),
            calls: FxHashMap::default(),
            dials: FxHashMap::default(),
            strangers: VecDeque::new(),
            version_warnings_left: 4,
            timers: BinaryHeap::new(),
            due: FxHashMap::default(),
            outcomes: Vec::new(),
            troubled: Vec::new(),
        }
    }

    pub(crate) fn obey(&mut self, command: Command) {
        match command {
            Command::Listen(backlog) => self.listen(backlog),
            Command::Unlisten(backlog) => self.unlisten(&backlog),
            Command::Connect(id, order) => self.start_dial(id, order),
            Command::Accept { call, vi, attributes } => self.accept(call, call, vi, attributes),
            Command::Reject(call) => self.refuse(call, Refusal::Rejected),
            Command::Cancel(id) => {
                self.calls.remove(&id);
                self.end_dial(id);
            }
            Command::Withdraw(id) => self.withdraw_dial(id),
        }
    }

    pub(crate) fn advance(&mut self, id: Id) {
        if self.dials.contains_key(&id) {
            self.advance_dial(id);
        } else if self.calls.contains_key(&id) {
            self.advance_call(id);
        } else if self.claims.contains_key(&id) {
            self.advance_claim(id);
        } else if self.ushers.contains_key(&id) {
            self.advance_usher(id);
        } else if self.port.as_ref().is_some_and(|port| port.id == id) {
            self.advance_port();
        } else if id == self.verbs_token {
            self.troubled.extend(self.verbs.on_event());
        }
    }

    /// Advances what is due, and says when to be called next.
    pub(crate) fn run_timers(&mut self, now: Instant) -> Deadline {
        while let Some(&Reverse((at, id))) = self.timers.peek() {
            let current = self.due.get(&id) == Some(&at);
            if current && at > now && self.exists(id) {
                return Some(at);
            }
            self.timers.pop();
            if current {
                self.due.remove(&id);
                self.advance(id);
            }
        }
        None
    }

    fn exists(&self, id: Id) -> bool {
        self.dials.contains_key(&id)
            || self.calls.contains_key(&id)
            || self.claims.contains_key(&id)
            || self.ushers.contains_key(&id)
            || self.port.as_ref().is_some_and(|port| port.id == id)
    }

    /// Has `id` advanced at `at`, or before.
    pub(super) fn wake_at(&mut self, id: Id, at: Instant) {
        if self.due.get(&id).is_none_or(|&due| at < due) {
            self.due.insert(id, at);
            self.timers.push(Reverse((at, id)));
        }
    }

    pub(super) fn key(&mut self) -> Result<Key> {
        let key = self.key.take().map_or_else(|| Key::load(&self.config.settings), Ok)?;
        Ok(self.key.insert(key).clone())
    }

    /// The transports that are allowed and can work over a network, or why there are none.
    pub(super) fn network_transports(&mut self) -> Result<Transports> {
        let allowed = self.config.settings.transports;
        let tcp = allowed.shared_with(Transports(Transport::Tcp as u8));
        let unreachable = |why: String| Error::new(ErrorKind::NotReachable, why).logged();
        if !allowed.has_network() {
            return Err(unreachable(
                "VIPL_TRANSPORTS allows only shared memory, which the peer cannot use; add tcp"
                    .into(),
            ));
        }
        match allowed.has(Transport::Verbs).then(|| self.verbs.check()) {
            Some(Ok(())) => Ok(Transports(tcp.0 | Transport::Verbs as u8)),
            Some(Err(why)) if tcp.0 == 0 => {
                Err(unreachable(format!("VIPL_TRANSPORTS demands verbs, but {why}")))
            }
            Some(Err(why)) => {
                tracing::info!("verbs is not offered, as {why}");
                Ok(tcp)
            }
            None => Ok(tcp),
        }
    }

    pub(super) fn add_stranger(&mut self, id: Id) {
        self.forget_known();
        if self.strangers.len() >= MAX_STRANGERS {
            self.evict_stranger();
        }
        self.strangers.push_back(id);
    }

    /// Says whether there was one.
    pub(super) fn evict_stranger(&mut self) -> bool {
        self.forget_known();
        let Some(id) = self.strangers.pop_front() else { return false };
        self.ushers.remove(&id);
        self.calls.remove(&id);
        true
    }

    fn forget_known(&mut self) {
        let Self { strangers, ushers, calls, due, .. } = self;
        strangers
            .retain(|id| ushers.contains_key(id) || calls.get(id).is_some_and(Call::is_stranger));
        // A flood must not leave its timers behind.
        if self.timers.len()
            > 4 * MAX_STRANGERS + 2 * (calls.len() + self.dials.len() + self.claims.len())
        {
            let old = std::mem::take(due);
            self.timers.clear();
            for (id, at) in old {
                if self.exists(id) {
                    self.wake_at(id, at);
                }
            }
        }
    }

    /// Whom an attempt is calling, and what it is held up by.
    pub(crate) fn describe_attempt(&self, id: Id) -> Option<(String, &'static str)> {
        self.dials.get(&id).map(Dial::describe)
    }

    /// The discriminators that are being waited on, escaped.
    pub(crate) fn waited_on(&self) -> Vec<String> {
        self.claims.values().filter_map(Claim::waited_on).collect()
    }
}
