//! A socket while it carries the handshake.

use std::io;
use std::os::fd::AsFd;
use std::sync::Arc;

use zerocopy::{FromZeros, IntoBytes};

use super::message::{PREFIX, Packet};
use crate::os::fork::Fd;
use crate::os::poller::{Poller, READABLE, Token, Watched};
use crate::os::socket::{Socket, would_block};
use crate::transport::AnyPipe;
use crate::transport::shm::{Rings, ShmPipe, Side};
use crate::transport::tcp::TcpPipe;
use crate::transport::verbs::Candidate;
use crate::via::attributes::Transport;

pub(super) struct Line {
    pub(super) socket: Watched<Arc<Socket>>,
    pub(super) is_local: bool,
    packet: Box<Packet>,
    filled: usize,
    /// The descriptor that came with the last packet.
    pub(super) enclosed: Option<Fd>,
}

/// What a connection will run on.
pub(super) enum Carrier {
    Shm(Rings, Side),
    Tcp,
    Verbs(Box<Candidate>),
}

impl Line {
    pub(super) fn new(
        socket: Socket,
        is_local: bool,
        poller: &Arc<Poller>,
        token: Token,
    ) -> io::Result<Self> {
        let socket = Watched::new(Arc::new(socket), poller, token)?;
        Ok(Self {
            socket,
            is_local,
            packet: Box::new(Packet::new_zeroed()),
            filled: 0,
            enclosed: None,
        })
    }

    /// The next packet, if it is whole or plainly foreign. Nothing beyond it is read, as the
    /// connection's data may follow. A hang-up is an error.
    pub(super) fn read(&mut self) -> io::Result<Option<Packet>> {
        let rest = &mut self.packet.as_mut_bytes()[self.filled..];
        let read = if self.is_local {
            self.socket.receive_with(rest).map(|(count, enclosed)| {
                self.enclosed = enclosed;
                count
            })
        } else {
            self.socket.receive(rest)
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

    /// A handshake is far shorter than any socket buffer, so a packet goes whole or not at all.
    pub(super) fn write(&self, packet: &Packet) -> io::Result<()> {
        whole(self.socket.send(packet.as_bytes())?)
    }

    pub(super) fn write_with(&self, packet: &Packet, enclosed: &impl AsFd) -> io::Result<()> {
        whole(self.socket.send_with(packet.as_bytes(), enclosed)?)
    }

    /// From here on, the socket's events are the VI's.
    pub(super) fn into_pipe(mut self, carrier: Carrier, vi: Token) -> AnyPipe {
        self.socket.rename(vi, READABLE);
        match carrier {
            Carrier::Shm(rings, side) => {
                AnyPipe::Shm(Box::new(ShmPipe::new(rings, self.socket, side)))
            }
            Carrier::Tcp => AnyPipe::Tcp(Box::new(TcpPipe::new(self.socket))),
            Carrier::Verbs(candidate) => AnyPipe::Verbs(candidate.into_pipe(self.socket)),
        }
    }
}

fn whole(count: usize) -> io::Result<()> {
    if count == size_of::<Packet>() { Ok(()) } else { Err(io::ErrorKind::WriteZero.into()) }
}

impl Carrier {
    pub(super) fn transport(&self) -> Transport {
        match self {
            Self::Shm(..) => Transport::Shm,
            Self::Tcp => Transport::Tcp,
            Self::Verbs(_) => Transport::Verbs,
        }
    }
}
