//! The seam on simulated cables, in simulated time, for the tests.

use std::cell::RefCell;
use std::collections::VecDeque;
use std::rc::Rc;
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::seam::{Candidate, Rail, RailIo};
use crate::transport::pipe::Failure;
use crate::transport::verbs::address::VerbsAddress;
use crate::transport::verbs::ports::{LinkLayer, Port, Source};
use crate::transport::verbs::probe::Probed;

pub(super) const STEP: Duration = Duration::from_millis(1);
const CREDITS: usize = 16;

/// How long a device tries before it fails, and a probe.
const RETRIES: Duration = Duration::from_secs(4);
const PROBE: Duration = Duration::from_secs(2);

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Fault {
    LinkDown,
    Silent,
    /// Messages arrive, and their acknowledgements do not.
    NoAcknowledgements,
    /// At that end, with all that it had acknowledged.
    Deleted(usize),
}

#[derive(Default)]
pub(super) struct QueuePair {
    end: usize,
    cable: usize,
    peer: Option<usize>,
    is_dead: bool,
    has_failed: bool,
    has_port_event: bool,
    has_echoed: bool,
    /// `None` is a ping. Each says whether it has arrived.
    sending: VecDeque<(Option<Vec<u8>>, bool)>,
    pub(super) arrived: VecDeque<Vec<u8>>,
    allowance: usize,
    waited: Duration,
    posted: u64,
    delivered: u64,
    acknowledgements: u64,
}

pub(super) struct Fabric {
    pub(super) now: Instant,
    /// Bytes in a step, and what is wrong.
    pub(super) cables: Vec<(usize, Option<Fault>)>,
    /// For each end, its ports' cables.
    pub(super) plugged: [Vec<usize>; 2],
    /// Whether a port's address tells its cable.
    pub(super) has_subnets: bool,
    pub(super) pairs: Vec<QueuePair>,
    pub(super) failovers: [usize; 2],
    /// For each end, what the socket has brought. `None` while it is cut.
    pub(super) socket: Option<[VecDeque<Vec<u8>>; 2]>,
}

impl Fabric {
    pub(super) fn port(&self, end: usize, cable: usize) -> Source {
        let mut gid = [0; 16];
        (gid[0], gid[14], gid[15]) =
            (if self.has_subnets { cable as u8 } else { 0 }, cable as u8, end as u8);
        let port =
            Port { name: (cable.to_string(), 1), link: LinkLayer::Ethernet, gigabits: 100.0 };
        Source { port, gid_index: 0, gid: gid.into(), prefix: 64, ipoib_partition: None }
    }

    fn reaches(&self, from: usize) -> Option<usize> {
        let (own, to) = (&self.pairs[from], self.pairs[from].peer?);
        let is_open = matches!(self.cables[own.cable].1, None | Some(Fault::NoAcknowledgements));
        let peer = &self.pairs[to];
        let is_paired = peer.cable == own.cable && peer.peer == Some(from);
        if is_open && is_paired && !peer.is_dead { Some(to) } else { None }
    }

    pub(super) fn step(&mut self) {
        self.now += STEP;
        for from in 0..self.pairs.len() {
            if self.pairs[from].is_dead || self.pairs[from].sending.is_empty() {
                continue;
            }
            let (speed, fault) = self.cables[self.pairs[from].cable];
            let (to, own) = (self.reaches(from), &mut self.pairs[from]);
            let mut sent = Vec::new();
            own.allowance += speed;
            for (message, has_arrived) in own.sending.iter_mut().filter(|it| to.is_some() && !it.1)
            {
                let Some(left) = own.allowance.checked_sub(message.as_ref().map_or(0, Vec::len))
                else {
                    break;
                };
                (own.allowance, *has_arrived) = (left, true);
                sent.extend(message.clone());
            }
            if to.is_none() || own.sending.iter().all(|it| it.1) {
                own.allowance = 0;
            }
            own.waited += STEP;
            while fault.is_none() && to.is_some() && own.sending.front().is_some_and(|it| it.1) {
                own.delivered += u64::from(own.sending.pop_front().unwrap().0.is_some());
                (own.acknowledgements, own.waited) = (own.acknowledgements + 1, Duration::ZERO);
            }
            own.has_failed |= own.waited >= RETRIES;
            if let Some(to) = to {
                self.pairs[to].arrived.extend(sent);
            }
        }
    }

    pub(super) fn cut(&mut self, cable: usize, fault: Fault) {
        self.cables[cable].1 = Some(fault);
        for pair in self.pairs.iter_mut().filter(|pair| pair.cable == cable) {
            pair.has_port_event = fault == Fault::LinkDown;
            if fault == Fault::Deleted(pair.end) {
                (pair.has_failed, pair.is_dead, pair.arrived) = (true, true, VecDeque::new());
            }
        }
    }
}

#[derive(Clone)]
pub(super) struct Host(pub(super) Rc<RefCell<Fabric>>, pub(super) usize);

/// A candidate, and then a rail.
pub(super) struct Pair {
    fabric: Rc<RefCell<Fabric>>,
    number: usize,
    is_answer: bool,
    connected_at: Option<Instant>,
    room: Vec<u8>,
    input: VecDeque<Vec<u8>>,
}

impl Pair {
    fn with<T>(&self, work: impl FnOnce(&mut QueuePair) -> T) -> T {
        work(&mut self.fabric.borrow_mut().pairs[self.number])
    }
}

impl Drop for Pair {
    fn drop(&mut self) {
        self.stop();
    }
}

impl RailIo for Host {
    type Candidate = Pair;
    type Rail = Pair;

    fn now(&self) -> Instant {
        self.0.borrow().now
    }

    fn sources(&mut self) -> Arc<[Source]> {
        let fabric = self.0.borrow();
        let gone = [Some(Fault::LinkDown), Some(Fault::Deleted(self.1))];
        let active =
            fabric.plugged[self.1].iter().filter(|&&it| !gone.contains(&fabric.cables[it].1));
        active.map(|&cable| fabric.port(self.1, cable)).collect()
    }

    fn open(&mut self, source: &Source, offer: Option<&VerbsAddress>) -> Result<Pair, String> {
        let number = self.0.borrow().pairs.len();
        let cable = source.gid.octets()[14].into();
        let pair = QueuePair { end: self.1, cable, ..QueuePair::default() };
        self.0.borrow_mut().pairs.push(pair);
        let (fabric, is_answer) = (self.0.clone(), offer.is_some());
        let mut pair = Pair {
            fabric,
            number,
            is_answer,
            connected_at: None,
            room: Vec::new(),
            input: VecDeque::new(),
        };
        if let Some(offer) = offer {
            pair.connect(offer);
        }
        Ok(pair)
    }

    fn send_on_socket(&mut self, status: &[u8]) {
        if let Some(ends) = &mut self.0.borrow_mut().socket {
            ends[1 - self.1].push_back(status.into());
        }
    }

    fn on_up(&mut self, _: &Source) {}

    fn on_failover(&mut self, _: &Source, _: &str) {
        self.0.borrow_mut().failovers[self.1] += 1;
    }
}

impl Candidate for Pair {
    type Rail = Self;

    fn address(&self) -> Option<VerbsAddress> {
        let (end, cable) = self.with(|pair| (pair.end, pair.cable));
        let (gid, queue_pair) =
            (self.fabric.borrow().port(end, cable).gid.octets(), (self.number as u32).into());
        Some(VerbsAddress { gid, queue_pair, is_ethernet: 1, ..VerbsAddress::default() })
    }

    fn connect(&mut self, peer: &VerbsAddress) {
        self.with(|pair| pair.peer = Some(peer.queue_pair.get() as usize));
        self.connected_at = Some(self.fabric.borrow().now);
    }

    fn probe(&mut self, now: Instant) -> Probed {
        let fabric = &mut *self.fabric.borrow_mut();
        let is_sound = fabric.cables[fabric.pairs[self.number].cable].1.is_none();
        match fabric.reaches(self.number).filter(|_| is_sound) {
            Some(peer) if self.is_answer || fabric.pairs[peer].has_echoed => {
                fabric.pairs[self.number].has_echoed = true;
                Probed::Works
            }
            _ if !self.is_answer && now >= self.connected_at.unwrap() + PROBE => {
                Probed::Fails("cut".into())
            }
            _ => Probed::Pending(None),
        }
    }

    fn into_rail(self) -> Self {
        self
    }
}

impl Rail for Pair {
    fn poll(&mut self, _: bool) {
        let arrived = self.with(|pair| std::mem::take(&mut pair.arrived));
        self.input.extend(arrived);
    }

    fn failure(&self) -> Option<Failure> {
        if self.with(|pair| pair.has_failed) { Some(Failure::Silent) } else { None }
    }

    fn take_port_down(&mut self) -> bool {
        self.with(|pair| std::mem::take(&mut pair.has_port_event))
    }

    fn stop(&mut self) {
        self.with(|pair| pair.is_dead = true);
    }

    fn input(&self) -> Option<&[u8]> {
        self.input.front().map(Vec::as_slice)
    }

    fn consume(&mut self) {
        self.input.pop_front();
    }

    fn room(&mut self, _: usize, wanted: usize) -> Option<&mut [u8]> {
        self.room = vec![0; wanted.min(8 << 10)];
        if self.with(|pair| pair.sending.len() < CREDITS) { Some(&mut self.room) } else { None }
    }

    fn post(&mut self, len: usize) -> u64 {
        self.with(|pair| {
            pair.sending.push_back((Some(self.room[..len].into()), false));
            pair.posted += 1;
            pair.posted
        })
    }

    fn delivered(&self) -> u64 {
        self.with(|pair| pair.delivered)
    }

    fn ping(&mut self) {
        self.with(|pair| pair.sending.push_back((None, false)));
    }

    fn acknowledgements(&self) -> u64 {
        self.with(|pair| pair.acknowledgements)
    }

    fn awaits_acknowledgement(&self) -> bool {
        self.with(|pair| !pair.sending.is_empty())
    }
}
