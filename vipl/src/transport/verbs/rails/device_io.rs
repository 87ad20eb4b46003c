//! The devices, as the state machine sees them.

use std::sync::{Arc, Weak};
use std::time::Instant;

use crate::os::socket::Socket;
use crate::os::sync::Lock;
use crate::transport::cipher::Cipher;
use crate::transport::pipe::Failure;
use crate::transport::rail_log::{log_failover, log_up};
use crate::transport::setup::Attempt;
use crate::transport::verbs::address::VerbsAddress;
use crate::transport::verbs::candidate::Candidate;
use crate::transport::verbs::devices::Devices;
use crate::transport::verbs::ports::Source;
use crate::transport::verbs::probe::Probed;
use crate::transport::verbs::rail::Rail;
use crate::transport::verbs::rails;
use crate::transport::verbs::worker::IfBusy;

pub(super) struct DeviceIo {
    /// They go with their progress thread, which alone opens rails.
    pub(super) devices: Weak<Lock<Devices>>,
    pub(super) attempt: Attempt,
    pub(super) socket: Arc<Socket>,
    /// Seals what goes on the socket, if TCP between these two ends is encrypted.
    pub(super) cipher: Option<Cipher>,
}

impl DeviceIo {
    fn describe(&self, source: &Source) -> String {
        format!("on {} to {}", source.label(), self.attempt.remote)
    }
}

impl rails::RailIo for DeviceIo {
    type Candidate = Candidate;
    type Rail = Rail;

    fn now(&self) -> Instant {
        Instant::now()
    }

    fn sources(&mut self) -> Arc<[Source]> {
        let Some(devices) = self.devices.upgrade() else { return Arc::default() };
        devices.lock().selection.rail_sources(Instant::now())
    }

    fn open(&mut self, source: &Source, offer: Option<&VerbsAddress>) -> Result<Candidate, String> {
        let devices = self.devices.upgrade().ok_or("its port has gone")?;
        devices.lock().first_candidate(std::slice::from_ref(source), self.attempt, offer)
    }

    /// The few that are sent while no rail works are far less than the socket's buffer.
    fn send_on_socket(&mut self, status: &[u8]) {
        let mut message = status.to_vec();
        if let Some(cipher) = &mut self.cipher {
            let tag = cipher.seal(&mut message);
            message.extend(tag);
        }
        let _ = self.socket.send(&[&(message.len() as u16).to_le_bytes(), &message[..]].concat());
    }

    fn on_up(&mut self, source: &Source) {
        log_up(&self.describe(source));
    }

    fn on_failover(&mut self, source: &Source, why: &str) {
        log_failover(&self.describe(source), why);
    }
}

impl rails::Candidate for Candidate {
    type Rail = Rail;

    fn address(&self) -> Option<VerbsAddress> {
        Candidate::address(self)
    }

    fn connect(&mut self, answer: &VerbsAddress) {
        Candidate::connect(self, answer);
    }

    fn probe(&mut self, now: Instant) -> Probed {
        Candidate::probe(self, now)
    }

    fn into_rail(self) -> Rail {
        let vi = self.attempt.token;
        let rail = Candidate::into_rail(self, vi);
        rail.member.arm();
        rail
    }
}

impl rails::Rail for Rail {
    fn poll(&mut self, is_thorough: bool) {
        self.collect(if is_thorough { IfBusy::Wait } else { IfBusy::Skip });
    }

    fn failure(&self) -> Option<Failure> {
        self.messages.failure
    }

    fn take_port_down(&mut self) -> bool {
        Rail::take_port_down(self)
    }

    fn stop(&mut self) {
        self.messages.queue_pair.stop();
    }

    fn input(&self) -> Option<&[u8]> {
        // SAFETY: the buffer is ours, and the device gets it back only from `consume`.
        self.messages.input().map(|it| unsafe { std::slice::from_raw_parts(it.pointer(), it.len) })
    }

    fn consume(&mut self) {
        self.messages.advance(self.messages.input().map_or(0, |message| message.len));
    }

    fn room(&mut self, least: usize, wanted: usize) -> Option<&mut [u8]> {
        let room = self.messages.room(least, wanted)?;
        // SAFETY: the buffer is ours, and the device gets it only from `post`.
        Some(unsafe { std::slice::from_raw_parts_mut(room.pointer(), room.len) })
    }

    fn post(&mut self, len: usize) -> u64 {
        self.messages.fill(len);
        self.messages.flush();
        self.messages.written()
    }

    fn delivered(&self) -> u64 {
        self.messages.completed()
    }

    fn ping(&mut self) {
        self.messages.write_nothing();
    }

    fn acknowledgements(&self) -> u64 {
        self.messages.acknowledgements()
    }

    fn awaits_acknowledgement(&self) -> bool {
        !self.messages.is_idle()
    }
}
