//! The TCP port that a user's processes share by `SO_REUSEPORT`.
//!
//! The kernel deals connections among the sockets at one address, those of stopped processes too,
//! and a client that is not greeted dials again. But a socket at a single address wins over all that
//! listen on every address, so a stopped process there would get everything. A process that listens
//! on every address therefore also joins each single address at which another process listens.

use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};

use super::acceptor::{Accepted, Acceptor};
use super::name::prefix;
use crate::connect::context::ConnectContext;
use crate::connect::fd_budget::Purpose;
use crate::connect::id::Id;
use crate::os;
use crate::os::socket::{Protocol, Socket};
use crate::os::{netlink, procfs};
use crate::via::error::{Error, Result, warn_once};

pub(crate) struct Port {
    id: Id,
    /// The first is the process's own address, and the others have been joined.
    listeners: Vec<(SocketAddr, Acceptor)>,
    /// A process that starts to listen at a single address connects here.
    notices: Option<Acceptor>,
}

fn notice_prefix(port: u16) -> String {
    format!("{}port/", prefix(port))
}

impl Port {
    pub(crate) fn open(cx: &mut ConnectContext, id: Id) -> Result<Self> {
        let (own, is_named) = (cx.config.host, cx.config.is_named);
        // A further subflow needs a listener at the address that it comes to. Those open first, as the
        // client's kernel dials them as soon as it is connected, and never tries again.
        let mut listeners = Vec::new();
        if is_named
            && cx.protocol == Protocol::Multipath
            && let Some(rails) = cx.config.settings.rails.clone()
        {
            let others = rails.addresses(cx.addresses()).into_iter().filter(|it| it.ip != own.ip());
            listeners.extend(others.filter_map(|it| listen(cx, it.with_port(own.port()), id).ok()));
        }
        let everywhere = |ip: IpAddr| listen(cx, SocketAddr::new(ip, own.port()), id);
        let opened = if is_named {
            listen(cx, own, id)
        } else {
            everywhere(Ipv6Addr::UNSPECIFIED.into())
                .or_else(|_| everywhere(Ipv4Addr::UNSPECIFIED.into()))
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
        listeners.insert(0, first);
        let mut port = Self { id, listeners, notices: None };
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

    fn join_single_addresses(&mut self, cx: &mut ConnectContext) {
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

    /// Joins the addresses of processes that have started to listen since.
    pub(crate) fn read_notices(&mut self, cx: &mut ConnectContext) {
        let Some(notices) = &mut self.notices else { return };
        let mut callers = Vec::new();
        // Without an fd for it, the notice stays in the queue for a later try.
        let _ = notices.accept_local(cx, &mut callers);
        if !callers.is_empty() {
            drop(callers);
            self.join_single_addresses(cx);
        }
    }

    pub(crate) fn has_connection(&mut self) -> bool {
        self.listeners.iter_mut().any(|(_, acceptor)| acceptor.has_connection())
    }

    pub(crate) fn pause(&mut self) {
        for (_, acceptor) in &mut self.listeners {
            acceptor.pause();
        }
    }

    pub(crate) fn accept(&mut self, cx: &mut ConnectContext) -> Accepted {
        for (_, acceptor) in &mut self.listeners {
            match acceptor.accept(cx, Purpose::PortAccept) {
                Accepted::Nothing => {}
                accepted @ Accepted::Connection(..) => return accepted,
                no_room => {
                    self.pause();
                    return no_room;
                }
            }
        }
        Accepted::Nothing
    }
}

fn listen(cx: &ConnectContext, address: SocketAddr, id: Id) -> io::Result<(SocketAddr, Acceptor)> {
    let socket = Socket::listen_tcp(address, cx.protocol)?;
    // By default the kernel picks a listener by the client's port. Beside 60 stopped processes only a
    // few hundred of a host's ports would lead to us, and each connection keeps one. The spare places
    // are for processes that start to listen at the same moment as we do.
    let listeners = netlink::tcp_listeners(address.port()).len() as u32;
    if listeners > 1 {
        let _ = socket.deal_at_random(listeners + 4);
    }
    Ok((address, Acceptor::new(cx, socket, id)?))
}

fn listen_for_notices(cx: &ConnectContext, id: Id) -> io::Result<Acceptor> {
    let unique = u64::from_ne_bytes(os::random()?);
    let name = format!("{}{unique:x}", notice_prefix(cx.config.host.port()));
    Acceptor::new(cx, Socket::listen_local(&name)?, id)
}
