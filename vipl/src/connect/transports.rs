//! The transports that a device allows, and which of them are worth trying now.

use std::io;
use std::sync::Arc;
use std::time::Instant;

use super::id::new_id;
use super::names::device::DeviceConfig;
use super::tuning::CACHE_LIFE;
use crate::os::interfaces::rdma_devices;
use crate::os::poller::{Poller, Token};
use crate::os::socket::is_out_of_fds;
use crate::transport::setup::{DeviceParts, Medium, Role, Setup, TransportKind};
use crate::via::attributes::{Transport, Transports};
use crate::via::error::{Error, ErrorKind, Result, warn_once};

pub(super) struct DeviceTransports {
    allowed: Transports,
    /// The allowed transports that this build has.
    open: Vec<OpenTransport>,
    /// An allowed transport that this build lacks, and how to mend that.
    left_out: Option<(Transport, String)>,
    has_looked_for_unused_hardware: bool,
}

struct OpenTransport {
    kind: &'static TransportKind,
    setup: Box<dyn Setup>,
    /// For each role, the last check and until when it holds.
    checks: [Option<(Result<(), String>, Instant)>; 2],
}

impl OpenTransport {
    fn check(&mut self, role: Role, now: Instant) -> Result<(), String> {
        if let Some((result, until)) = &self.checks[role as usize]
            && now < *until
        {
            return result.clone();
        }
        let result = self.setup.check(role);
        if let Err(why) = &result {
            tracing::info!("{} is not offered, as {why}", self.kind.title);
        }
        self.checks[role as usize] = Some((result.clone(), now + CACHE_LIFE));
        result
    }
}

impl DeviceTransports {
    pub(super) fn new(config: &DeviceConfig, poller: &Arc<Poller>) -> Self {
        let settings = &config.settings;
        let rdma_port = config.rdma_port.clone();
        let parts =
            DeviceParts { settings, ip: config.host.ip(), rdma_port, poller, new_token: new_id };
        let mut open = Vec::new();
        let mut left_out = None;
        for transport in Transport::ALL.into_iter().filter(|&it| settings.transports.has(it)) {
            match TransportKind::of(transport) {
                Ok(kind) => {
                    let setup = (kind.open)(&parts);
                    open.push(OpenTransport { kind, setup, checks: [None, None] });
                }
                Err(why) => left_out = Some((transport, why)),
            }
        }
        Self { allowed: settings.transports, open, left_out, has_looked_for_unused_hardware: false }
    }

    pub(super) fn allows(&self, medium: Medium) -> bool {
        self.open.iter().any(|open| open.kind.medium == medium)
    }

    /// `None` unless the transport is allowed and built.
    pub(super) fn setup(&mut self, transport: Transport) -> Option<&mut dyn Setup> {
        let open = self.open.iter_mut().find(|open| open.kind.transport == transport)?;
        Some(&mut *open.setup)
    }

    /// The transports that can serve a handshake over TCP, or why there are none.
    pub(super) fn network(&mut self, role: Role, now: Instant) -> Result<Transports> {
        let mut usable = Transports::empty();
        let mut obstacle = None;
        for open in self.open.iter_mut().filter(|open| open.kind.medium != Medium::Host) {
            match open.check(role, now) {
                Ok(()) => usable.insert(open.kind.transport.into()),
                Err(why) => obstacle = Some((open.kind.transport, why)),
            }
        }
        self.warn_of_unused_hardware();
        if !usable.is_empty() {
            return Ok(usable);
        }
        let why = match obstacle.as_ref().or(self.left_out.as_ref()) {
            Some((transport, why)) => format!("VIPL_TRANSPORTS demands {transport}, but {why}"),
            None => "VIPL_TRANSPORTS allows only shared memory, which the peer cannot use; add tcp"
                .into(),
        };
        Err(Error::new(ErrorKind::NotReachable, why).logged())
    }

    fn warn_of_unused_hardware(&mut self) {
        if let Some((_, why)) = &self.left_out
            && !std::mem::replace(&mut self.has_looked_for_unused_hardware, true)
            && let Some(device) = rdma_devices().first()
        {
            warn_once!("the RDMA device {device} is not used: {why}");
        }
    }

    /// The transports that can serve a handshake over a Unix socket. If the network could stand in,
    /// each is checked first, since a failure in the middle of a handshake fails the program's accept.
    pub(super) fn local(&mut self, role: Role, now: Instant) -> Transports {
        let mut usable = Transports::empty();
        for open in self.open.iter_mut().filter(|open| open.kind.medium == Medium::Host) {
            if self.allowed.has_network()
                && let Err(why) = open.check(role, now)
            {
                warn_once!("the network is used in place of {}, as {why}", open.kind.title);
            } else {
                usable.insert(open.kind.transport.into());
            }
        }
        usable
    }

    /// Whether the network should stand in for a local transport that failed like this. If so, warns.
    pub(super) fn gives_way_to_network(&self, kind: &TransportKind, error: &io::Error) -> bool {
        let gives_way = self.allowed.has_network() && !is_out_of_fds(error);
        if gives_way {
            warn_once!(
                "the network is used in place of {}, which cannot be set up: {error}; see `vipl info`",
                kind.title
            );
        }
        gives_way
    }

    /// If the token is a transport's, adds the tokens of the VIs and attempts that have work.
    pub(super) fn on_event(&mut self, token: Token, due: &mut Vec<Token>) {
        for open in &mut self.open {
            open.setup.on_event(token, due);
        }
    }
}
