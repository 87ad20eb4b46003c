//! What every attempt of a device may use: the time, timers, fds, the key, and what this
//! host can do. It holds no attempt, so none can reach another through it.

use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Instant;

use rustc_hash::{FxHashMap, FxHashSet};

use super::fd_budget::{FdBudget, Permit, Purpose};
use super::handshake::message::SocketName;
use super::id::Id;
use super::key::Key;
use super::key_loader::KeyLoader;
use super::names::device::DeviceConfig;
use super::timers::Timers;
use super::transports::DeviceTransports;
use super::tuning::{CACHE_LIFE, PROVOKED_WARNINGS};
use crate::os::interfaces::{self, Interface, NetworkStack};
use crate::os::mptcp;
use crate::os::poller::Poller;
use crate::os::socket::Protocol;
use crate::transport::setup::Medium;
use crate::via::error::warn_once;

pub(super) struct ConnectContext {
    pub(super) config: DeviceConfig,
    pub(super) poller: Arc<Poller>,
    /// The manager reads the clock, once for each step.
    pub(super) now: Instant,
    pub(super) timers: Timers,
    pub(super) fds: FdBudget,
    pub(super) transports: DeviceTransports,
    /// The names that this device has bound, and the binding or attempt that has each.
    pub(super) bound: FxHashMap<String, Id>,
    /// Whether sockets to other hosts use plain or multipath TCP.
    pub(super) protocol: Protocol,
    pub(super) key: KeyLoader,
    /// Whether other hosts can reach the names in `bound`.
    pub(super) port_is_open: bool,
    /// The addresses of this host, and when they were listed.
    addresses: Option<(Vec<Interface>, Instant)>,
    /// This process's boot id and network namespace, read at their first need.
    network_stack: Option<NetworkStack>,
    /// The warnings that have been given, for each kind of `Provoked`.
    provoked: [FxHashSet<String>; 2],
}

/// A warning that anyone who reaches the port can cause. Each kind has its own limit, so that a
/// flood of one does not hide the other.
#[derive(Clone, Copy)]
pub(super) enum Provoked {
    Version,
    Key,
}

impl ConnectContext {
    pub(super) fn new(config: DeviceConfig, poller: Arc<Poller>) -> Self {
        let now = Instant::now();
        let transports = DeviceTransports::new(&config, &poller);
        // A handshake's socket may go on to carry the data, and only a new one can be made multipath.
        let is_multipath = config.settings.rails.is_some()
            && transports.allows(Medium::Socket)
            && mptcp::check_kernel().is_ok();
        Self {
            protocol: if is_multipath { Protocol::Multipath } else { Protocol::Tcp },
            transports,
            fds: FdBudget::new(poller.clone(), now),
            key: KeyLoader::new(config.settings.clone(), poller.clone()),
            config,
            poller,
            now,
            timers: Timers::default(),
            bound: FxHashMap::default(),
            port_is_open: false,
            addresses: None,
            network_stack: None,
            provoked: Default::default(),
        }
    }

    /// See [`FdBudget::open`].
    pub(super) fn open<T>(
        &mut self,
        purpose: Purpose,
        asker: Id,
        open: impl FnOnce() -> io::Result<T>,
    ) -> io::Result<Option<(T, Permit)>> {
        self.fds.open(purpose, asker, self.now, open)
    }

    /// Has `id` advanced in this turn of the progress thread or the next.
    pub(super) fn wake(&mut self, id: Id) {
        self.timers.set(id, self.now);
    }

    /// Takes back all that would advance `id`.
    pub(super) fn forget(&mut self, id: Id) {
        self.timers.cancel(id);
        self.fds.forget(id);
        self.key.forget(id);
    }

    /// How to mend keys that differ.
    pub(super) fn key_cure(&self) -> String {
        self.key.loaded().map(Key::cure).unwrap_or_default()
    }

    /// This host's addresses. Without an fd to ask with, the last answer stands.
    pub(super) fn addresses(&mut self) -> &[Interface] {
        let listed = match self.addresses.take() {
            Some((addresses, at)) if self.now < at + CACHE_LIFE => (addresses, at),
            Some((old, _)) => (interfaces::list().unwrap_or(old), self.now),
            None => (interfaces::list().unwrap_or_default(), self.now),
        };
        &self.addresses.insert(listed).0
    }

    pub(super) fn is_this_host(&mut self, host: SocketAddr) -> bool {
        host.ip().is_loopback()
            || host == self.config.host
            || self.addresses().iter().any(|entry| entry.holds(host))
    }

    /// Names this host's socket at that address. Without a name, its connection counts as one that
    /// leaves the host.
    pub(super) fn socket_name(&mut self, address: SocketAddr) -> Option<SocketName> {
        if self.network_stack.is_none() {
            self.network_stack = NetworkStack::own();
        }
        Some(SocketName::new(address, self.network_stack?))
    }

    pub(super) fn warn_provoked(&mut self, kind: Provoked, text: String) {
        let given = &mut self.provoked[kind as usize];
        if given.len() < PROVOKED_WARNINGS {
            warn_once!("{text}");
            given.insert(text);
        } else {
            tracing::debug!("{text}");
        }
    }
}
