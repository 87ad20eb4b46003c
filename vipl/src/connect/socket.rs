//! A socket while it carries the handshake, and the pipe that it becomes.

use std::io;
use std::os::fd::AsFd;
use std::sync::Arc;

use zerocopy::{FromZeros, IntoBytes};

use super::descriptors::Permit;
use super::message::{PREFIX, Packet};
use crate::os::fork::Fd;
use crate::os::poller::{Poller, READABLE, Token, Watched};
use crate::os::socket::{Socket, would_block};
use crate::transport::AnyPipe;
use crate::transport::shm::{Rings, ShmPipe, Side};
use crate::transport::tcp::TcpPipe;
use crate::transport::verbs::{Candidate, Verbs};
use crate::via::attributes::Transport;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Family {
    /// The kernel vouches for the other end, and descriptors can be passed.
    Unix,
    Tcp,
}

pub(super) struct HandshakeSocket {
    socket: Watched<Arc<Socket>>,
    family: Family,
    permit: Option<Permit>,
    packet: Box<Packet>,
    filled: usize,
    /// The descriptor that came with the last packet.
    enclosed: Option<Fd>,
}

/// What a connection will run on.
pub(super) enum PendingPipe {
    Shm(Rings, Side),
    Tcp,
    Verbs(Box<Candidate>),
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

    pub(super) fn family(&self) -> Family {
        self.family
    }

    /// From here on, its events advance `token`.
    pub(super) fn pass_to(&mut self, token: Token) {
        self.socket.rename(token, READABLE);
    }

    /// What remains is up to a program, and needs no descriptor that the connection will not keep.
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

    /// The descriptor of the last packet. The kernel drops one for which the process has no room.
    pub(super) fn take_enclosed(&mut self) -> io::Result<Fd> {
        self.enclosed.take().ok_or_else(|| io::Error::from_raw_os_error(libc::EMFILE))
    }

    /// Puts the TCP connection that came with the last packet in the place of this socket.
    pub(super) fn replace_with_enclosed(
        &mut self,
        poller: &Arc<Poller>,
        token: Token,
    ) -> io::Result<()> {
        let socket = Socket::from(self.take_enclosed()?);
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

    /// From here on, the socket's events are the VI's.
    pub(super) fn into_pipe(
        mut self,
        pipe: PendingPipe,
        vi: Token,
        verbs: &Verbs,
        has_rails: bool,
    ) -> AnyPipe {
        self.pass_to(vi);
        match pipe {
            PendingPipe::Shm(rings, side) => {
                AnyPipe::Shm(Box::new(ShmPipe::new(rings, self.socket, side)))
            }
            PendingPipe::Tcp => AnyPipe::Tcp(Box::new(TcpPipe::new(self.socket))),
            PendingPipe::Verbs(candidate) => {
                AnyPipe::Verbs(verbs.pipe(*candidate, self.socket, vi, has_rails))
            }
        }
    }
}

fn whole(count: usize) -> io::Result<()> {
    if count == size_of::<Packet>() { Ok(()) } else { Err(io::ErrorKind::WriteZero.into()) }
}

impl PendingPipe {
    pub(super) fn transport(&self) -> Transport {
        match self {
            Self::Shm(..) => Transport::Shm,
            Self::Tcp => Transport::Tcp,
            Self::Verbs(_) => Transport::Verbs,
        }
    }
}
