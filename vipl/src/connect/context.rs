//! What every attempt of a device may use: the time, timers, descriptors, the key, and what this
//! host can do. It holds no attempt, so none can reach another through it.

use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Instant;

use rustc_hash::{FxHashMap, FxHashSet};

use super::descriptors::{Descriptors, NotOpened, Permit, Purpose};
use super::device::DeviceConfig;
use super::id::Id;
use super::key::Key;
use super::key_loader::KeyLoader;
use super::message::Extension;
use super::timers::Timers;
use super::tuning::{CACHE_LIFE, PROVOKED_WARNINGS};
use crate::os::interfaces::{self, Interface};
use crate::os::poller::{Poller, Token};
use crate::os::socket::{Protocol, is_out_of_descriptors};
use crate::transport::shm::{Rings, Side};
use crate::transport::tcp::multipath;
use crate::transport::verbs::Verbs;
use crate::via::attributes::{Transport, Transports};
use crate::via::error::{Error, ErrorKind, Result, warn_once};

pub(super) struct Context {
    pub(super) config: DeviceConfig,
    pub(super) poller: Arc<Poller>,
    /// The manager reads the clock, once for each step.
    pub(super) now: Instant,
    pub(super) timers: Timers,
    pub(super) descriptors: Descriptors,
    pub(super) verbs: Verbs,
    /// The names that this device has bound, and the binding or attempt that has each.
    pub(super) bound: FxHashMap<String, Id>,
    /// What we tell peers of ourselves.
    pub(super) extension: Extension,
    /// Of the sockets to other hosts.
    pub(super) protocol: Protocol,
    pub(super) key: KeyLoader,
    /// Whether other hosts can reach the names in `bound`.
    pub(super) port_is_open: bool,
    addresses: Cached<Vec<Interface>>,
    verbs_check: Cached<Result<(), String>>,
    rails_check: Cached<()>,
    shm_error: Cached<Option<i32>>,
    provoked: [FxHashSet<String>; 2],
}

/// A warning that anyone who reaches the port can cause. Each kind has its own allowance.
#[derive(Clone, Copy)]
pub(super) enum Provoked {
    Version,
    Key,
}

#[derive(Default)]
struct Cached<T>(Option<(T, Instant)>);

impl<T> Cached<T> {
    /// `refresh` is given the value that has expired.
    fn get(&mut self, now: Instant, refresh: impl FnOnce(Option<T>) -> T) -> &T {
        let entry = match self.0.take() {
            Some((value, at)) if now < at + CACHE_LIFE => (value, at),
            old => (refresh(old.map(|(value, _)| value)), now),
        };
        &self.0.insert(entry).0
    }
}

impl Context {
    pub(super) fn new(config: DeviceConfig, poller: Arc<Poller>, verbs_tokens: [Token; 3]) -> Self {
        let now = Instant::now();
        let verbs = Verbs::new(&poller, verbs_tokens, config.rdma_port.clone(), &config.settings);
        let settings = &config.settings;
        let is_multipath = settings.rails.is_some()
            && settings.transports.has(Transport::Tcp)
            && multipath::check_kernel().is_ok();
        Self {
            protocol: if is_multipath { Protocol::Multipath } else { Protocol::Tcp },
            rails_check: Cached(None),
            extension: Extension::ours(verbs.has_rails()),
            verbs,
            descriptors: Descriptors::new(poller.clone(), now),
            key: KeyLoader::new(config.settings.clone(), poller.clone()),
            config,
            poller,
            now,
            timers: Timers::default(),
            bound: FxHashMap::default(),
            port_is_open: false,
            addresses: Cached(None),
            verbs_check: Cached(None),
            shm_error: Cached(None),
            provoked: Default::default(),
        }
    }

    /// See [`Descriptors::open`].
    pub(super) fn open<T>(
        &mut self,
        purpose: Purpose,
        asker: Id,
        open: impl FnOnce() -> io::Result<T>,
    ) -> Result<(T, Permit), NotOpened> {
        self.descriptors.open(purpose, asker, self.now, open)
    }

    /// Has `id` advanced in this turn of the progress thread or the next.
    pub(super) fn wake(&mut self, id: Id) {
        self.timers.set(id, self.now);
    }

    /// `id` is gone.
    pub(super) fn forget(&mut self, id: Id) {
        self.timers.cancel(id);
        self.descriptors.forget(id);
        self.key.forget(id);
    }

    /// How to mend keys that differ.
    pub(super) fn key_cure(&self) -> String {
        self.key.loaded().map(Key::cure).unwrap_or_default()
    }

    /// This host's addresses. Without a descriptor to ask with, the last answer stands.
    pub(super) fn addresses(&mut self) -> &[Interface] {
        self.addresses.get(self.now, |old| interfaces::list().ok().or(old).unwrap_or_default())
    }

    pub(super) fn is_this_host(&mut self, host: SocketAddr) -> bool {
        host.ip().is_loopback()
            || host == self.config.host
            || self.addresses().iter().any(|entry| entry.holds(host))
    }

    /// The transports that are allowed and can work over a network, or why there are none.
    pub(super) fn network_transports(&mut self) -> Result<Transports> {
        let allowed = self.config.settings.transports;
        let tcp = allowed.shared_with(Transports(Transport::Tcp as u8));
        let unreachable = |why: String| Error::new(ErrorKind::NotReachable, why).logged();
        if !allowed.has_network() {
            let why =
                "VIPL_TRANSPORTS allows only shared memory, which the peer cannot use; add tcp";
            return Err(unreachable(why.into()));
        }
        if !allowed.has(Transport::Verbs) {
            return Ok(tcp);
        }
        let check = |_| {
            self.verbs.check().inspect_err(|why| tracing::info!("verbs is not offered, as {why}"))
        };
        match self.verbs_check.get(self.now, check) {
            Ok(()) => Ok(Transports(tcp.0 | Transport::Verbs as u8)),
            Err(why) if tcp.0 == 0 => {
                Err(unreachable(format!("VIPL_TRANSPORTS demands verbs, but {why}")))
            }
            Err(_) => Ok(tcp),
        }
    }

    /// Whether to use shared memory as this side. Where the network can stand in, it is tried
    /// first, since a failure in the middle of a handshake fails the program's accept.
    pub(super) fn can_use_shm(&mut self, side: Side) -> bool {
        let allowed = self.config.settings.transports;
        if !allowed.has(Transport::Shm) || !allowed.has_network() {
            return allowed.has(Transport::Shm);
        }
        let try_once = |_| Rings::create().err().and_then(|error| error.raw_os_error());
        let Some(code) = *self.shm_error.get(self.now, try_once) else { return true };
        let error = io::Error::from_raw_os_error(code);
        // The requester makes no file, and only has to map one.
        let is_harmless =
            matches!(side, Side::Requester) && !matches!(code, libc::EAGAIN | libc::ENOMEM);
        is_harmless || !self.gives_way_to_network(&error)
    }

    /// Whether the network should stand in for shared memory that failed like this. If so, warns.
    pub(super) fn gives_way_to_network(&self, error: &io::Error) -> bool {
        let gives_way =
            self.config.settings.transports.has_network() && !is_out_of_descriptors(error);
        if gives_way {
            warn_once!(
                "the network is used in place of shared memory, which cannot be made: {error}; allow memfd_create, and check ulimit -f and -l"
            );
        }
        gives_way
    }

    /// Warns if a new connection over TCP has one path, though the user has asked for several.
    pub(super) fn check_rails(&mut self, transport: Transport) {
        if let (Transport::Tcp, Some(rails)) = (transport, &self.config.settings.rails) {
            self.rails_check.get(self.now, |_| {
                if let Err(why) = multipath::survey(rails) {
                    warn_once!(target: "vipl::rails", "TCP may use only one path, as {why}");
                }
            });
        }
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
