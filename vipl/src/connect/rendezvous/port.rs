//! The TCP port that a user's processes share by `SO_REUSEPORT`.
//!
//! The kernel deals connections among the sockets at one address, those of stopped processes too.
//! Three things keep these from starving the rest:
//!
//! - A socket at one address wins over all that listen on every address. So a process that listens
//!   on every address also joins each single address at which another process listens.
//! - Clients probe for a process that runs. One that is merely busy has the kernel drop probes, which
//!   tells its clients to wait.
//! - When a client has met stopped processes, the one that greeted it steers most connections to
//!   itself for a while.

use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::time::Instant;

use super::acceptor::{Accepted, Acceptor};
use super::name::prefix;
use crate::connect::context::Context;
use crate::connect::descriptors::Purpose;
use crate::connect::id::Id;
use crate::connect::tuning::{BUSY_BACKLOG, STEERING_LIFE, STEERING_PAUSE};
use crate::os;
use crate::os::socket::{Protocol, Socket};
use crate::os::{netlink, procfs};
use crate::transport::tcp::multipath;
use crate::via::error::{Error, Result, warn_once};

pub(crate) struct Port {
    id: Id,
    /// The first is the process's own address, and the others have been joined.
    listeners: Vec<(SocketAddr, Acceptor)>,
    /// A process that starts to listen at a single address connects here.
    notices: Option<Acceptor>,
    steering: Option<Steering>,
    drops_probes: bool,
    /// Its last accept found no descriptor. It is then no better than stopped, and must not seem busy.
    pub(super) is_exhausted: bool,
}

/// A further socket. Being the newest, its place among those at its address is known.
struct Steering {
    acceptor: Acceptor,
    since: Instant,
    until: Instant,
}

fn notice_prefix(port: u16) -> String {
    format!("{}port/", prefix(port))
}

impl Port {
    pub(crate) fn open(cx: &mut Context, id: Id) -> Result<Self> {
        let (own, is_named) = (cx.config.host, cx.config.is_named);
        let everywhere = |ip: IpAddr| listen(cx, SocketAddr::new(ip, own.port()), id);
        let opened = match is_named {
            true => listen(cx, own, id),
            false => everywhere(Ipv6Addr::UNSPECIFIED.into())
                .or_else(|_| everywhere(Ipv4Addr::UNSPECIFIED.into())),
        };
        let first = opened.map_err(|error| match error.kind() {
            io::ErrorKind::AddrInUse => Error::resource(format!(
                "port {} is held by another user or program; set VIPL_PORT to a free port, the same on every host",
                own.port()
            )),
            _ => Error::system(&format!("listen on port {}", own.port()), &error),
        })?;
        tracing::debug!(address = %first.0, "the port is open");
        if let Some(doubt) = &cx.config.doubt {
            warn_once!("{doubt}");
        }
        let mut port = Self {
            id,
            listeners: vec![first],
            notices: None,
            steering: None,
            drops_probes: false,
            is_exhausted: false,
        };
        // A further subflow needs a listener at the address that it comes to.
        if let (true, Protocol::Multipath, Some(rails)) =
            (is_named, cx.protocol, cx.config.settings.rails.clone())
        {
            let others = multipath::addresses(&rails, cx.addresses())
                .into_iter()
                .filter(|it| it.ip != own.ip());
            port.listeners
                .extend(others.filter_map(|it| listen(cx, it.with_port(own.port()), id).ok()));
        }
        // Each side opens its socket before it looks for the other's, so one of them sees both.
        if !is_named {
            port.notices = listen_for_notices(cx, id).ok();
            port.join_single_addresses(cx);
        } else if netlink::tcp_listeners(own.port()).iter().any(IpAddr::is_unspecified) {
            for name in procfs::abstract_names(&notice_prefix(own.port())) {
                let _ = Socket::connect_local(&name);
            }
        }
        Ok(port)
    }

    pub(crate) fn id(&self) -> Id {
        self.id
    }

    fn join_single_addresses(&mut self, cx: &mut Context) {
        let port = cx.config.host.port();
        for ip in netlink::tcp_listeners(port) {
            if !ip.is_unspecified() && self.listeners.iter().all(|(known, _)| known.ip() != ip) {
                let interface = cx.addresses().iter().find(|entry| entry.ip == ip);
                let address = interface.map_or(SocketAddr::new(ip, port), |it| it.with_port(port));
                tracing::debug!(%address, "joining a process that listens at one address");
                self.listeners.extend(listen(cx, address, self.id));
            }
        }
    }

    /// A client at `ip` has met stopped processes.
    pub(crate) fn steer(&mut self, cx: &mut Context, ip: IpAddr) {
        if self.steering.as_ref().is_some_and(|it| cx.now < it.since + STEERING_PAUSE) {
            return;
        }
        let joined = self.listeners.iter().find(|(address, _)| address.ip() == ip);
        let address = joined.unwrap_or(&self.listeners[0]).0;
        let last_place = || {
            let sharing =
                netlink::tcp_listeners(address.port()).into_iter().filter(|&it| it == address.ip());
            sharing.count().checked_sub(1)
        };
        let until = cx.now + STEERING_LIFE;
        cx.timers.set(self.id, until);
        // Places change as others come and go, so each time takes a new socket.
        self.steering = None;
        if let Ok((_, acceptor)) = listen(cx, address, self.id)
            && let Some(place) = last_place()
            && acceptor.socket().steer_port(place as u32).is_ok()
        {
            tracing::info!("processes that share port {} seem to be stopped", address.port());
            self.steering = Some(Steering { acceptor, since: cx.now, until });
        }
    }

    /// Does all but accept.
    pub(crate) fn maintain(&mut self, cx: &mut Context) {
        if let Some(steering) = self.steering.take_if(|steering| cx.now >= steering.until) {
            steering.acceptor.socket().stop_steering();
        }
        cx.timers.set(self.id, self.steering.as_ref().map(|steering| steering.until));
        let mut notices = Vec::new();
        let _ = self.notices.as_mut().map(|it| it.accept_local(cx, &mut notices));
        if !std::mem::take(&mut notices).is_empty() {
            self.join_single_addresses(cx);
        }
    }

    /// Drops probes from when many connections wait until none does.
    pub(crate) fn check_backlog(&mut self) {
        let backlogs = self.acceptors().filter_map(|it| it.socket().tcp_info());
        let waiting: u32 = backlogs.map(|info| info.backlog).sum();
        let is_busy =
            !self.is_exhausted && waiting >= if self.drops_probes { 1 } else { BUSY_BACKLOG };
        if std::mem::replace(&mut self.drops_probes, is_busy) != is_busy {
            tracing::debug!(waiting, is_busy, "the port's queue");
            self.acceptors().for_each(|acceptor| acceptor.socket().drop_probes(is_busy));
        }
    }

    fn acceptors(&mut self) -> impl Iterator<Item = &mut Acceptor> {
        let steering = self.steering.as_mut().map(|steering| &mut steering.acceptor);
        self.listeners.iter_mut().map(|(_, acceptor)| acceptor).chain(steering)
    }

    pub(crate) fn has_connection(&mut self) -> bool {
        self.acceptors().any(Acceptor::has_connection)
    }

    pub(crate) fn pause(&mut self) {
        self.acceptors().for_each(Acceptor::pause);
    }

    pub(crate) fn accept(&mut self, cx: &mut Context) -> Accepted {
        let mut tries = self.acceptors().map(|it| it.accept(cx, Purpose::PortAccept));
        let accepted = tries.find(|it| !matches!(it, Accepted::Nothing));
        drop(tries);
        if let Some(Accepted::Later | Accepted::Exhausted(_)) = accepted {
            self.pause();
        }
        accepted.unwrap_or(Accepted::Nothing)
    }
}

/// Whoever last steered the address may have been stopped since, so that ends here.
fn listen(cx: &Context, address: SocketAddr, id: Id) -> io::Result<(SocketAddr, Acceptor)> {
    let socket = Socket::listen_tcp(address, cx.protocol)?;
    socket.stop_steering();
    Ok((address, Acceptor::new(cx, socket, id)?))
}

fn listen_for_notices(cx: &Context, id: Id) -> io::Result<Acceptor> {
    let unique = u64::from_ne_bytes(os::random()?);
    let name = format!("{}{unique:x}", notice_prefix(cx.config.host.port()));
    Acceptor::new(cx, Socket::listen_local(&name)?, id)
}
