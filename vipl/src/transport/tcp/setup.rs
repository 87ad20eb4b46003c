//! Sets up TCP. There is nothing to agree on, as the handshake's own socket carries the data.

use std::io;
use std::time::{Duration, Instant};

use super::{TcpPipe, multipath};
use crate::os::fork::Fd;
use crate::settings::Settings;
use crate::settings::rails::RailChoice;
use crate::transport::AnyPipe;
use crate::transport::setup::{
    Attempt, Connected, Medium, Negotiation, Next, Role, Setup, Survey, TransportKind,
};
use crate::via::attributes::Transport;
use crate::via::error::warn_once;

pub(crate) const KIND: TransportKind = TransportKind {
    transport: Transport::Tcp,
    title: "TCP",
    medium: Medium::Socket,
    preload: None,
    survey: |settings| Ok(format!("port {}", settings.port)),
    survey_rails: Some(survey_rails),
    advice_while_off: None,
    open: |device| Box::new(TcpSetup { rails: device.settings.rails.clone(), checked_at: None }),
};

/// Reading the settings of Multipath TCP for each connection of a storm would be slow.
const CHECK_RAILS_EVERY: Duration = Duration::from_secs(1);

fn survey_rails(settings: &Settings) -> Survey {
    multipath::survey(settings.rails.as_ref().ok_or("VIPL_RAILS is not set")?)
}

struct TcpSetup {
    rails: Option<RailChoice>,
    checked_at: Option<Instant>,
}

impl TcpSetup {
    /// Warns if a new connection may have one path, though the user has asked for several.
    fn check_rails(&mut self) {
        let Some(rails) = &self.rails else { return };
        if self.checked_at.is_none_or(|at| at.elapsed() >= CHECK_RAILS_EVERY) {
            self.checked_at = Some(Instant::now());
            if let Err(why) = multipath::survey(rails) {
                warn_once!(target: "vipl::rails", "TCP may use only one path, as {why}");
            }
        }
    }
}

impl Setup for TcpSetup {
    fn check(&mut self, _: Role) -> Result<(), String> {
        Ok(())
    }

    fn offer(&mut self, _: Attempt) -> io::Result<Box<dyn Negotiation>> {
        self.check_rails();
        Ok(Box::new(TcpNegotiation))
    }

    fn answer(&mut self, _: Attempt, _: Option<Fd>) -> io::Result<Box<dyn Negotiation>> {
        self.check_rails();
        Ok(Box::new(TcpNegotiation))
    }
}

struct TcpNegotiation;

impl Negotiation for TcpNegotiation {
    fn step(&mut self, _: Option<&[u8]>, _: Instant) -> Next {
        Next::Ready(None)
    }

    fn into_pipe(self: Box<Self>, connected: Connected) -> AnyPipe {
        AnyPipe::Network(Box::new(TcpPipe::new(connected.socket, connected.ciphers)))
    }
}
