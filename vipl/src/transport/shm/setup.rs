//! Sets up shared memory: the acceptor makes the rings, and passes their file with its accept.

use std::io;
use std::time::Instant;

use super::{Rings, ShmPipe, Side};
use crate::os::fork::Fd;
use crate::os::socket::is_out_of_fds;
use crate::settings::Settings;
use crate::transport::AnyPipe;
use crate::transport::setup::{
    Attempt, Connected, Medium, Negotiation, Next, Role, Setup, Survey, TransportKind,
};
use crate::via::attributes::Transport;

pub(crate) const KIND: TransportKind = TransportKind {
    transport: Transport::Shm,
    title: "shared memory",
    medium: Medium::Host,
    preload: None,
    survey,
    survey_rails: None,
    advice_while_off: None,
    open: |_| Box::new(ShmSetup),
};

fn survey(_: &Settings) -> Survey {
    match Rings::create() {
        Ok(_) => Ok("between this user's processes on this host".into()),
        Err(error) => Err(obstacle(&error)),
    }
}

fn obstacle(error: &io::Error) -> String {
    format!(
        "its file cannot be made: {error}; allow memfd_create in the container's seccomp profile, and check ulimit -f and -l"
    )
}

struct ShmSetup;

impl Setup for ShmSetup {
    fn check(&mut self, role: Role) -> Result<(), String> {
        let Err(error) = Rings::create() else { return Ok(()) };
        // The requester makes no file, and only has to map one.
        let cannot_map = matches!(error.raw_os_error(), Some(libc::EAGAIN | libc::ENOMEM));
        // A lack of fds may pass, and would stop every other transport too.
        if is_out_of_fds(&error) || (role == Role::Requester && !cannot_map) {
            return Ok(());
        }
        Err(obstacle(&error))
    }

    fn offer(&mut self, _: Attempt) -> io::Result<Box<dyn Negotiation>> {
        let (rings, file) = Rings::create()?;
        Ok(Box::new(ShmNegotiation { rings, side: Side::Acceptor, unsent_file: Some(file) }))
    }

    fn answer(&mut self, _: Attempt, enclosed: Option<Fd>) -> io::Result<Box<dyn Negotiation>> {
        // The kernel drops a passed fd for which the process has no room.
        let file = enclosed.ok_or_else(|| io::Error::from_raw_os_error(libc::EMFILE))?;
        let rings = Rings::open(&file)?;
        Ok(Box::new(ShmNegotiation { rings, side: Side::Requester, unsent_file: None }))
    }
}

struct ShmNegotiation {
    rings: Rings,
    side: Side,
    unsent_file: Option<Fd>,
}

impl Negotiation for ShmNegotiation {
    fn step(&mut self, _: Option<&[u8]>, _: Instant) -> Next {
        Next::Ready(self.unsent_file.take())
    }

    fn into_pipe(self: Box<Self>, connected: Connected) -> AnyPipe {
        AnyPipe::Shm(Box::new(ShmPipe::new(self.rings, connected.socket, self.side)))
    }
}
