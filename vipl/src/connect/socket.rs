//! A socket while it carries the handshake, and the pipe that it becomes.

use std::io;
use std::net::{IpAddr, Ipv4Addr};
use std::os::fd::AsFd;
use std::sync::Arc;

use zerocopy::{FromZeros, IntoBytes};

use super::fd_budget::Permit;
use super::handshake::Terms;
use super::handshake::message::{PREFIX, Packet};
use crate::os::fork::Fd;
use crate::os::poller::{Poller, READABLE, Token, Watched};
use crate::os::socket::{Socket, would_block};
use crate::transport::AnyPipe;
use crate::transport::cipher::Ciphers;
use crate::transport::setup::{Attempt, Connected, Negotiation};
use crate::via::handle::Handle;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Family {
    /// The kernel vouches for the other end, and fds can be passed.
    Unix,
    Tcp,
}

pub(super) struct HandshakeSocket {
    socket: Watched<Arc<Socket>>,
    pub(super) family: Family,
    permit: Option<Permit>,
    packet: Box<Packet>,
    filled: usize,
    /// The fd that came with the last packet.
    pub(super) enclosed: Option<Fd>,
}

impl HandshakeSocket {
    pub(super) fn new(
        socket: Socket,
        family: Family,
        permit: impl Into<Option<Permit>>,
        poller: &Arc<Poller>,
        token: Token,
    ) -> io::Result<Self> {
        Ok(Self {
            socket: Watched::new(Arc::new(socket), poller, token)?,
            family,
            permit: permit.into(),
            packet: Box::new(Packet::new_zeroed()),
            filled: 0,
            enclosed: None,
        })
    }

    pub(super) fn raw(&self) -> &Socket {
        &self.socket
    }

    /// From here on, its events advance `token`.
    pub(super) fn pass_to(&mut self, token: Token) {
        self.socket.rename(token, READABLE);
    }

    /// Stops counting as a handshake under way. What is left waits for a program, and opens no fd
    /// that the connection will not keep.
    pub(super) fn release_permit(&mut self) {
        self.permit = None;
    }

    /// The next packet, if it is whole or plainly foreign. Nothing beyond it is read, as the
    /// connection's data may follow. A hang-up is an error.
    pub(super) fn read(&mut self) -> io::Result<Option<Packet>> {
        let rest = &mut self.packet.as_mut_bytes()[self.filled..];
        let read = match self.family {
            Family::Unix => self.socket.receive_with(rest).map(|(count, enclosed)| {
                self.enclosed = enclosed;
                count
            }),
            Family::Tcp => self.socket.receive(rest),
        };
        match read {
            Ok(0) => return Err(io::ErrorKind::UnexpectedEof.into()),
            Ok(count) => self.filled += count,
            Err(error) if would_block(&error) => return Ok(None),
            Err(error) => return Err(error),
        }
        if self.filled < size_of::<Packet>()
            && (self.filled < PREFIX || self.packet.check().is_ok())
        {
            return Ok(None);
        }
        self.filled = 0;
        Ok(Some(*self.packet))
    }

    /// Puts the TCP connection that came with the last packet in the place of this socket.
    pub(super) fn replace_with_enclosed(
        &mut self,
        poller: &Arc<Poller>,
        token: Token,
    ) -> io::Result<()> {
        // The kernel drops a passed fd for which the process has no room.
        let socket = self.enclosed.take().ok_or(io::Error::from_raw_os_error(libc::EMFILE))?;
        let socket = Socket::from(socket);
        *self = Self::new(socket, Family::Tcp, self.permit.take(), poller, token)?;
        Ok(())
    }

    /// A handshake is far shorter than any socket buffer, so a packet goes whole or not at all.
    pub(super) fn write(&self, packet: &Packet) -> io::Result<()> {
        whole(self.socket.send(packet.as_bytes())?)
    }

    pub(super) fn write_with(&self, packet: &Packet, enclosed: &impl AsFd) -> io::Result<()> {
        whole(self.socket.send_with(packet.as_bytes(), enclosed)?)
    }

    /// Describes the connection that is being set up to a transport. A Unix socket has no IP address.
    pub(super) fn attempt(&self, token: Token, has_fallback: bool) -> Attempt {
        let none = IpAddr::from(Ipv4Addr::UNSPECIFIED);
        Attempt {
            local: self.socket.local_ip().unwrap_or(none),
            remote: self.socket.peer_address().map_or(none, |peer| peer.ip()),
            token,
            has_fallback,
        }
    }

    /// From here on, the socket's events are the VI's.
    pub(super) fn into_pipe(
        mut self,
        vi: Handle,
        terms: Terms,
        negotiation: Box<dyn Negotiation>,
        ciphers: Option<Ciphers>,
    ) -> AnyPipe {
        self.pass_to(vi.0);
        let ciphers = if terms.encrypts { ciphers } else { None };
        negotiation.into_pipe(Connected { socket: self.socket, vi: vi.0, ciphers })
    }
}

fn whole(count: usize) -> io::Result<()> {
    if count == size_of::<Packet>() { Ok(()) } else { Err(io::ErrorKind::WriteZero.into()) }
}
