//! Sets up libfabric. Each end tells the other its endpoint. The acceptor then sends a message of the
//! greatest length, the requester sends it back, and the acceptor compares the bytes.

use std::collections::HashMap;
use std::io;
use std::net::IpAddr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::channel::Channel;
use super::library;
use super::pipe::OfiPipe;
use super::selection::{self, Choice};
use super::worker::{PAYLOAD, Worker};
use crate::os::fork::Fd;
use crate::os::poller::{Poller, Token};
use crate::os::span::Span;
use crate::os::sync::Lock;
use crate::transport::AnyPipe;
use crate::transport::setup::{
    Attempt, Connected, DeviceParts, LONGEST_OFFER, Medium, Negotiation, Next, Role, Setup,
    TransportKind,
};
use crate::via::attributes::Transport;
use crate::via::error::warn_once;

pub(crate) const KIND: TransportKind = TransportKind {
    transport: Transport::Ofi,
    title: "libfabric",
    medium: Medium::Fabric,
    preload: Some(|| _ = library::load()),
    survey: |_| selection::survey(),
    survey_rails: None,
    advice_while_off: Some(selection::advice_while_off),
    open,
};

/// Long enough for a provider to connect, and short enough for a connect timeout.
const PROBE_TIMEOUT: Duration = Duration::from_secs(3);

/// For so long after its probe has failed, a host goes straight to the next transport.
const REMEMBER_FAILURE: Duration = Duration::from_secs(60);

/// By the peer's host: when its probe failed.
type Failures = Arc<Lock<HashMap<IpAddr, Instant>>>;

fn open(device: &DeviceParts<'_>) -> Box<dyn Setup> {
    Box::new(OfiSetup {
        ip: device.ip,
        rdma_device: device.rdma_port.clone().map(|(name, _)| name),
        poller: device.poller.clone(),
        new_token: device.new_token,
        choice: None,
        workers: Vec::new(),
        failures: Failures::default(),
    })
}

struct OfiSetup {
    ip: IpAddr,
    rdma_device: Option<String>,
    poller: Arc<Poller>,
    new_token: fn() -> Token,
    choice: Option<Choice>,
    /// With their tokens. All but the last have failed, and stay until their connections have heard so.
    workers: Vec<(Arc<Worker>, [Token; 2])>,
    failures: Failures,
}

impl OfiSetup {
    fn choice(&mut self) -> Result<&Choice, String> {
        let choice = match self.choice.take() {
            Some(choice) => choice,
            None => selection::choose(self.ip, self.rdma_device.as_deref())?,
        };
        Ok(self.choice.insert(choice))
    }

    fn worker(&mut self) -> Result<Arc<Worker>, String> {
        self.workers.retain(|(worker, _)| !worker.has_failed() || Arc::strong_count(worker) > 1);
        if let Some((worker, _)) = self.workers.last().filter(|(worker, _)| !worker.has_failed()) {
            return Ok(worker.clone());
        }
        let (poller, tokens) = (self.poller.clone(), [(self.new_token)(), (self.new_token)()]);
        let worker = Worker::open(self.choice()?, &poller, tokens)?;
        self.workers.push((worker.clone(), tokens));
        Ok(worker)
    }

    fn negotiation(&mut self, attempt: Attempt, phase: Phase) -> io::Result<Box<dyn Negotiation>> {
        let worker = self.worker().map_err(io::Error::other)?;
        Ok(Box::new(OfiNegotiation {
            attempt,
            protocol: self.choice().map_err(io::Error::other)?.protocol(),
            address: worker.address.clone(),
            channel: Channel::new(worker, attempt.token)?,
            phase,
            failures: self.failures.clone(),
        }))
    }
}

impl Setup for OfiSetup {
    fn check(&mut self, _: Role) -> Result<(), String> {
        self.choice().map(drop).inspect_err(|why| warn_once!("libfabric cannot be used, as {why}"))
    }

    fn offer(&mut self, attempt: Attempt) -> io::Result<Box<dyn Negotiation>> {
        let mut failures = self.failures.lock();
        failures.retain(|_, failed_at| failed_at.elapsed() < REMEMBER_FAILURE);
        if attempt.has_fallback && failures.contains_key(&attempt.remote) {
            return Err(io::Error::other("the last probe of that host has failed"));
        }
        drop(failures);
        self.negotiation(attempt, Phase::Offering)
    }

    fn answer(&mut self, attempt: Attempt, _: Option<Fd>) -> io::Result<Box<dyn Negotiation>> {
        self.negotiation(attempt, Phase::Answering)
    }

    fn on_event(&mut self, token: Token, due: &mut Vec<Token>) {
        if let Some((worker, _)) = self.workers.iter().find(|(_, tokens)| tokens.contains(&token)) {
            worker.on_event(token, due);
        }
    }
}

#[derive(Clone, Copy)]
enum Phase {
    /// The acceptor starts here, and the requester in the next.
    Offering,
    Answering,
    /// The acceptor has yet to send its test message, and then waits for it. The probe began then.
    Sending(Instant),
    Sent(Instant),
    /// The requester has yet to send it back.
    Echoing,
    Ready,
}

struct OfiNegotiation {
    attempt: Attempt,
    protocol: String,
    address: Vec<u8>,
    channel: Channel,
    phase: Phase,
    failures: Failures,
}

/// The seed keeps what an earlier probe has left in a buffer from passing for this one.
fn test_message(seed: u64) -> Vec<u8> {
    let byte =
        |index: u64| (seed.wrapping_add(index).wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 56) as u8;
    (0..PAYLOAD as u64).map(byte).collect()
}

impl OfiNegotiation {
    /// An offer or an answer: our name for the connection, the protocol, a zero byte and the address.
    fn introduction(&self) -> Result<Next, String> {
        let name = self.channel.name.to_le_bytes();
        let bytes = [&name, self.protocol.as_bytes(), &[0], &self.address].concat();
        if bytes.len() > LONGEST_OFFER {
            return Err(format!("the addresses of {} are too long", self.protocol));
        }
        Ok(Next::Send(bytes))
    }

    fn on_introduction(&mut self, bytes: &[u8]) -> Result<(), String> {
        let (&name, rest) =
            bytes.split_first_chunk().ok_or("the peer cannot use it; see its log")?;
        let mut parts = rest.splitn(2, |&byte| byte == 0);
        let (protocol, address) =
            (parts.next().unwrap_or_default(), parts.next().unwrap_or_default());
        if protocol != self.protocol.as_bytes() {
            return Err(format!(
                "the peer has the provider \"{}\" and this host has \"{}\"; set FI_PROVIDER alike on both",
                protocol.escape_ascii(),
                self.protocol
            ));
        }
        self.channel.connect(address, u64::from_le_bytes(name))
    }

    /// Sends a whole message, unless it has to wait for a buffer.
    fn send(&mut self, bytes: Span) -> bool {
        let Some(room) = self.channel.room(bytes.len) else { return false };
        // SAFETY: the room is ours, and the bytes are the test message or our own input.
        self.channel.fill(unsafe { room.copy_from(bytes) });
        self.channel.flush();
        true
    }

    fn input(&mut self) -> Result<Option<Span>, String> {
        self.channel
            .input(false)
            .or(Err("libfabric cannot reach the peer; FI_LOG_LEVEL=warn says more".into()))
    }

    /// An overdue probe fails only if another transport can follow. Otherwise, waiting loses nothing.
    fn wait(&self, began: Instant, now: Instant) -> Result<Next, String> {
        if !self.attempt.has_fallback {
            Ok(Next::Wait(None))
        } else if now < began + PROBE_TIMEOUT {
            Ok(Next::Wait(Some(began + PROBE_TIMEOUT)))
        } else {
            Err("a test message did not come back; check that both hosts are on one fabric, and on EFA, that the security group allows all traffic within itself".into())
        }
    }

    fn probe(&mut self, now: Instant) -> Result<Next, String> {
        self.channel.arm();
        if let Phase::Sending(began) = self.phase
            && self.send(Span::of(&test_message(self.channel.name)))
        {
            self.phase = Phase::Sent(began);
        }
        match (self.phase, self.input()?) {
            (Phase::Sent(_), Some(echo)) => {
                let mut bytes = vec![0; echo.len];
                // SAFETY: the provider is done with the buffer.
                self.channel.advance(unsafe { Span::of_mut(&mut bytes).copy_from(echo) });
                if bytes != test_message(self.channel.name) {
                    return Err("the bytes of a test message were changed on their way; check the NIC's driver and firmware".into());
                }
            }
            (Phase::Sending(began) | Phase::Sent(began), _) => return self.wait(began, now),
            (Phase::Echoing, Some(message)) if self.send(message) => {
                self.channel.advance(message.len)
            }
            _ => return Ok(Next::Wait(None)),
        }
        self.phase = Phase::Ready;
        Ok(Next::Ready(None))
    }

    fn try_step(&mut self, heard: Option<&[u8]>, now: Instant) -> Result<Next, String> {
        match (self.phase, heard) {
            (Phase::Offering, None) => return self.introduction(),
            (Phase::Answering, None) => return Ok(Next::Wait(None)),
            (Phase::Offering, Some(answer)) => {
                self.on_introduction(answer)?;
                self.phase = Phase::Sending(now);
            }
            (Phase::Answering, Some(offer)) => {
                self.on_introduction(offer)?;
                self.phase = Phase::Echoing;
                return self.introduction();
            }
            (_, Some(_)) => return Err("the peer has made a second offer".into()),
            (Phase::Ready, None) => {
                // The provider may still need calls to deliver the echo.
                self.channel.arm();
                return Ok(Next::Ready(None));
            }
            _ => {}
        }
        self.probe(now).inspect_err(|_| _ = self.failures.lock().insert(self.attempt.remote, now))
    }
}

impl Negotiation for OfiNegotiation {
    fn step(&mut self, heard: Option<&[u8]>, now: Instant) -> Next {
        self.try_step(heard, now).unwrap_or_else(Next::Failed)
    }

    fn into_pipe(mut self: Box<Self>, connected: Connected) -> AnyPipe {
        self.channel.rename(connected.vi);
        AnyPipe::Network(Box::new(OfiPipe::new(self.channel, connected.socket)))
    }
}
