//! The devices, as the state machine sees them.

use std::sync::{Arc, Weak};
use std::time::Instant;

use crate::os::socket::Socket;
use crate::os::sync::Lock;
use crate::transport::direct::{Probed, VerbsAddress, VerbsAttempt};
use crate::transport::pipe::Failure;
use crate::transport::verbs::candidate::Candidate;
use crate::transport::verbs::devices::Devices;
use crate::transport::verbs::ports::{LinkLayer, Source};
use crate::transport::verbs::rail::Rail;
use crate::transport::verbs::rails::{self, Port};
use crate::transport::verbs::sys::explain;
use crate::transport::verbs::worker::IfBusy;
use crate::via::rails::{log_failover, log_up};

pub(super) fn port_of(Source { port, gid, prefix, .. }: &Source) -> Port {
    Port {
        name: format!("{}:{}", port.name.0, port.name.1),
        gid: gid.octets(),
        prefix: *prefix,
        is_ethernet: port.link == LinkLayer::Ethernet,
        gigabits: port.gigabits,
    }
}

pub(super) struct Driver {
    /// They go with their progress thread, which alone opens rails.
    pub(super) devices: Weak<Lock<Devices>>,
    pub(super) attempt: VerbsAttempt,
    pub(super) socket: Arc<Socket>,
}

impl Driver {
    fn describe(&self, port: &Port) -> String {
        format!("on {} to {}", port.name, self.attempt.remote)
    }

    fn sources(&self) -> Arc<[Source]> {
        let devices = self.devices.upgrade();
        devices.map_or_else(Arc::default, |it| it.lock().selection.rail_sources(Instant::now()))
    }
}

impl rails::Driver for Driver {
    type Candidate = NewRail;
    type Rail = Rail;

    fn now(&self) -> Instant {
        Instant::now()
    }

    fn ports(&mut self) -> Vec<Port> {
        self.sources().iter().map(port_of).collect()
    }

    fn open(&mut self, port: &Port, offer: Option<&VerbsAddress>) -> Result<NewRail, String> {
        let sources = self.sources();
        let source = sources.iter().find(|source| port_of(source).name == port.name);
        let (source, devices) = source.zip(self.devices.upgrade()).ok_or("its port has gone")?;
        let mut candidate =
            devices.lock().first_candidate(std::slice::from_ref(source), self.attempt, offer)?;
        devices.lock().defer_destroy(&mut candidate);
        let offered = offer.is_none().then(|| candidate.address());
        let stage = Arc::new(Lock::new(Stage::Ready(Box::new(candidate))));
        let rail = NewRail { stage, offered, devices: self.devices.clone() };
        if let Some(&offer) = offer {
            rail.in_background(move |candidate| candidate.on_proposal(&offer, 0));
        }
        Ok(rail)
    }

    /// The few that are sent while no rail works are far less than the socket's buffer.
    fn send_on_socket(&self, status: &[u8]) {
        let _ = self.socket.send(&[&(status.len() as u16).to_le_bytes(), status].concat());
    }

    fn on_up(&mut self, port: &Port) {
        log_up(&self.describe(port));
    }

    fn on_failover(&mut self, port: &Port, why: &str) {
        log_failover(&self.describe(port), why);
    }
}

enum Stage {
    Ready(Box<Candidate>),
    /// The device's connector has it.
    Connecting,
    /// Only a candidate that is kept can have its VI served.
    Failed(String, Option<Box<Candidate>>),
}

pub(super) struct NewRail {
    stage: Arc<Lock<Stage>>,
    /// The acceptor's address, which holds while it connects.
    offered: Option<VerbsAddress>,
    devices: Weak<Lock<Devices>>,
}

impl NewRail {
    fn in_background(
        &self,
        connect: impl FnOnce(&mut Candidate) -> Result<(), String> + Send + 'static,
    ) {
        let taken = std::mem::replace(&mut *self.stage.lock(), Stage::Connecting);
        let (Stage::Ready(mut candidate), Some(devices)) = (taken, self.devices.upgrade()) else {
            return;
        };
        let (device, stage) = (candidate.source.port.name.0.clone(), Arc::downgrade(&self.stage));
        let job = move || {
            let Some(shared) = stage.upgrade() else { return };
            let (connected, inbox) = (connect(&mut candidate), candidate.member().inbox.clone());
            *shared.lock() = match connected {
                Ok(()) => Stage::Ready(candidate),
                Err(why) => Stage::Failed(why, Some(candidate)),
            };
            inbox.alert();
        };
        if let Err(error) = devices.lock().device(&device).and_then(|it| it.connector.run(job)) {
            *self.stage.lock() = Stage::Failed(explain("it cannot be connected", &error), None);
        }
    }
}

impl rails::Candidate for NewRail {
    type Rail = Rail;

    fn address(&self) -> Option<VerbsAddress> {
        self.offered.or_else(|| match &*self.stage.lock() {
            Stage::Ready(candidate) => Some(candidate.address()),
            _ => None,
        })
    }

    fn connect(&mut self, &answer: &VerbsAddress) {
        self.in_background(move |candidate| candidate.on_counter(&answer, Instant::now()));
    }

    fn probe(&mut self, now: Instant) -> Probed {
        match &mut *self.stage.lock() {
            Stage::Ready(candidate) => candidate.probe(now),
            // The job has the only weak reference, and is dropped with its device.
            Stage::Connecting if Arc::weak_count(&self.stage) == 0 => {
                Probed::Fails("its device has gone".into())
            }
            Stage::Connecting => Probed::Pending(None),
            Stage::Failed(why, candidate) => {
                *candidate = None;
                Probed::Fails(why.clone())
            }
        }
    }

    fn into_rail(self) -> Rail {
        let stage = std::mem::replace(&mut *self.stage.lock(), Stage::Connecting);
        let Stage::Ready(candidate) = stage else { unreachable!("it has passed its probe") };
        candidate.member().arm();
        candidate.into_rail()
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
