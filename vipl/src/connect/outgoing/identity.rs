//! What an attempt says of itself in its request and its preamble.

use std::time::Duration;

use super::search::Search;
use crate::connect::context::ConnectContext;
use crate::connect::handshake::ClientHandshake;
use crate::connect::handshake::message::{Attributes, Origin, Preamble, Request, SocketName};
use crate::connect::names::address::to_ipv6;
use crate::connect::request::Mode;
use crate::os;
use crate::os::socket::Socket;
use crate::transport::setup::Role;
use crate::via::attributes::Transports;
use crate::via::error::{Error, Result};

pub(super) struct Identity {
    /// Decides between two peer requests that cross, and shows one that has reached itself.
    pub(super) tiebreaker: u64,
    pub(super) resume_token: [u8; 16],
}

fn random<const N: usize>() -> Result<[u8; N]> {
    os::random().map_err(|error| Error::system("get random bytes", &error))
}

/// Rounded up, so that a refusal never comes just before the hold is over.
fn milliseconds(hold: Duration) -> u32 {
    hold.as_micros().div_ceil(1000) as u32
}

impl Identity {
    pub(super) fn new() -> Result<Self> {
        Ok(Self { tiebreaker: u64::from_le_bytes(random()?), resume_token: random()? })
    }

    fn request(&self, cx: &ConnectContext, search: &Search, transports: Transports) -> Request {
        Request {
            attributes: Attributes::new(&search.params.attributes),
            transports: transports.bits(),
            hold_ms: milliseconds(search.hold(cx.now)).into(),
            tiebreaker: self.tiebreaker.into(),
            resume_token: self.resume_token,
            pid: std::process::id().into(),
            from: Origin::new(cx.config.host, search.params.local.as_bytes()),
            encrypt: cx.config.settings.encrypt as u8,
            same_host_socket: SocketName::default(),
        }
    }

    pub(super) fn local_handshake(&self, cx: &ConnectContext, search: &Search) -> ClientHandshake {
        ClientHandshake::local(self.request(cx, search, cx.config.settings.transports))
    }

    pub(super) fn remote_handshake(
        &self,
        cx: &mut ConnectContext,
        socket: &Socket,
        search: &Search,
    ) -> Result<ClientHandshake> {
        let names_host = matches!(search.params.mode, Mode::Peer);
        let subjects = search.subjects_at_port(cx);
        // The port must not hold a fallback, so that shared memory wins if our own user's waiter comes.
        let hold = if search.prefers_local() { Duration::ZERO } else { search.hold(cx.now) };
        let mut preamble = Preamble {
            subjects: Default::default(),
            hold_ms: milliseconds(hold).into(),
            names_host: names_host.into(),
            hosts: Default::default(),
        };
        preamble.subjects[..subjects.len()].copy_from_slice(subjects);
        if names_host {
            let own = cx.config.host.ip();
            let mut others: Vec<_> = cx.addresses().iter().filter(|it| it.ip != own).collect();
            others.sort_by_key(|it| it.is_container_bridge() || it.is_link_local());
            let ips = [own].into_iter().chain(others.iter().map(|it| it.ip));
            for (place, ip) in preamble.hosts.iter_mut().zip(ips.filter(|ip| !ip.is_loopback())) {
                *place = to_ipv6(ip).octets();
            }
        }
        let transports = cx.transports.network(Role::Requester, cx.now)?;
        let mut request = self.request(cx, search, transports);
        if socket.peer_address().is_some_and(|peer| cx.is_this_host(peer))
            && let Some(own) = socket.local_address()
        {
            request.same_host_socket = cx.socket_name(own).unwrap_or_default();
        }
        let key = cx.key.loaded().expect("the port is dialled only once the key is loaded");
        ClientHandshake::remote(request, key, &preamble)
            .map_err(|error| Error::system("get random bytes", &error))
    }
}
