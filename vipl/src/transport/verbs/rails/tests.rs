//! Two ends of a connection, on the simulator.

use std::cell::RefCell;
use std::rc::Rc;
use std::time::{Duration, Instant};

use super::simulator::{Fabric, Fault, Host, STEP};
use super::*;
use crate::transport::pipe::Failure;
use crate::transport::setup::Role;

/// The stream repeats this, whose length shares no factor with a ring's.
fn pattern(position: u64, len: usize) -> &'static [u8] {
    const PERIOD: u32 = 65_521;
    static BYTES: std::sync::LazyLock<Vec<u8>> = std::sync::LazyLock::new(|| {
        (0..8 * PERIOD).map(|at| ((at % PERIOD).wrapping_mul(0x9e37_79b1) >> 24) as u8).collect()
    });
    &BYTES[(position % u64::from(PERIOD)) as usize..][..len]
}

struct World {
    fabric: Rc<RefCell<Fabric>>,
    ends: [Rails<Host>; 2],
    read: [u64; 2],
    /// The most that each end writes in a step. With `None` it is stopped.
    loads: [Option<usize>; 2],
    longest_pause: Duration,
    last_read: Instant,
}

impl World {
    fn plugged(speeds: &[usize], plugged: [&[usize]; 2], has_subnets: bool) -> Self {
        let (now, cables) = (Instant::now(), speeds.iter().map(|&speed| (speed, None)).collect());
        let (plugged, pairs) = (plugged.map(Vec::from), Vec::new());
        let fabric =
            Fabric { now, cables, plugged, has_subnets, pairs, failovers: [0; 2], socket: None };
        let fabric = Rc::new(RefCell::new(fabric));
        let mut hosts = [0, 1].map(|end| Host(fabric.clone(), end));
        let ports = [0, 1].map(|end| fabric.borrow().port(end, 0));
        let mut offer = hosts[0].open(&ports[0], None).unwrap();
        let answer = hosts[1].open(&ports[1], offer.address().as_ref()).unwrap();
        offer.connect(&answer.address().unwrap());
        let ends =
            [(0, Role::Acceptor, offer), (1, Role::Requester, answer)].map(|(end, role, rail)| {
                Rails::new(hosts[end].clone(), role, ports[end].clone(), rail)
            });
        let loads = [Some(0); 2];
        Self { fabric, ends, read: [0; 2], loads, longest_pause: Duration::ZERO, last_read: now }
    }

    fn new(speeds: &[usize]) -> Self {
        let all: Vec<_> = (0..speeds.len()).collect();
        let mut world = Self::plugged(speeds, [&all; 2], true);
        world.await_rails(speeds.len(), 20);
        world
    }

    fn step(&mut self) {
        self.fabric.borrow_mut().step();
        let now = self.fabric.borrow().now;
        for (index, end) in self.ends.iter_mut().enumerate() {
            let Some(load) = self.loads[index] else { continue };
            let statuses =
                self.fabric.borrow_mut().socket.as_mut().map(|it| std::mem::take(&mut it[index]));
            for status in statuses.unwrap_or_default() {
                end.on_socket_status(&status);
            }
            end.poll();
            // Both ways of reading and of writing take turns, so that each meets the ring's end.
            while let Some(record) = end.inbound.peek(LONGEST - 3) {
                assert!(record == pattern(self.read[index], record.len()));
                end.inbound.consume(LONGEST - 3);
                self.read[index] += LONGEST as u64 - 3;
                let bulk = end.inbound.peek_some();
                let len = bulk.len().min(3000);
                assert!(bulk[..len] == *pattern(self.read[index], len));
                end.inbound.consume(len);
                self.read[index] += len as u64;
                if index == 1 {
                    self.longest_pause = self.longest_pause.max(now - self.last_read);
                    self.last_read = now;
                }
            }
            let limit = end.outbound.written() + load as u64;
            while let at = end.outbound.written()
                && at < limit
                && let Some(record) = end.outbound.reserve(LONGEST - 1)
            {
                record.copy_from_slice(pattern(at, LONGEST - 1));
                end.outbound.commit(LONGEST - 1);
                let bulk = end.outbound.reserve_some(load / 8);
                let len = bulk.len();
                bulk.copy_from_slice(pattern(at + LONGEST as u64 - 1, len));
                end.outbound.commit(len);
            }
            end.transmit();
            end.check(now, false);
            end.maintain(now);
        }
    }

    fn run(&mut self, milliseconds: usize) {
        for _ in 0..milliseconds {
            self.step();
        }
    }

    fn has_rails(&self, count: usize) -> bool {
        self.ends.iter().all(|end| end.working().len() == count)
    }

    #[track_caller]
    fn await_rails(&mut self, count: usize, milliseconds: usize) {
        let has_come = (0..milliseconds).any(|_| (self.step(), self.has_rails(count)).1);
        assert!(has_come, "{:?}", self.ends.each_ref().map(Rails::reports));
    }

    /// In bytes a step, from the acceptor.
    fn throughput(&mut self) -> f64 {
        self.loads[0] = Some(1 << 20);
        self.run(500);
        let before = self.read[1];
        self.run(1000);
        (self.read[1] - before) as f64 / 1000.0
    }

    fn failures(&self) -> [Option<Failure>; 2] {
        self.ends.each_ref().map(Rails::failure)
    }
}

#[test]
fn rails_add_up_and_a_slow_one_drags_down_no_other() {
    for (speeds, least) in [
        (&[8000, 8000][..], 15_500.0),
        (&[2000, 8000], 9500.0),
        (&[8000, 200], 7800.0),
        (&[200, 8000], 7800.0),
        (&[4000; 8], 30_000.0),
    ] {
        let carried = World::new(speeds).throughput();
        assert!(carried >= least, "{speeds:?} carry {carried}");
    }
}

#[test]
fn random_cuts_lose_nothing_and_pause_briefly() {
    let faults = [
        Fault::LinkDown,
        Fault::Silent,
        Fault::NoAcknowledgements,
        Fault::Deleted(0),
        Fault::Deleted(1),
    ];
    for count in [2, 3] {
        let (mut world, mut seed) = (World::new(&[1500, 600, 1000][..count]), 1u64);
        let mut random = |below: usize| {
            seed = seed.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1);
            (seed >> 33) as usize % below
        };
        for cut in 1..=200 {
            world.loads = [Some([1, 5000][random(2)]), Some([0, 1, 5000][random(3)])];
            world.run(1 + random(100));
            let (cable, fault) = (random(count), faults[random(faults.len())]);
            world.longest_pause = Duration::ZERO;
            world.fabric.borrow_mut().cut(cable, fault);
            world.run(2300 + random(2000));
            let limit = if fault == Fault::LinkDown { 500 } else { 1000 };
            let pause = world.longest_pause.max(world.fabric.borrow().now - world.last_read);
            assert!(pause.as_millis() < limit, "cut {cut}, {fault:?}: {pause:?}");
            assert!(world.has_rails(count - 1));
            assert_eq!(world.fabric.borrow().failovers, [cut; 2]);
            world.fabric.borrow_mut().cables[cable].1 = None;
            world.await_rails(count, 2500);
        }
        world.loads = [Some(0); 2];
        world.run(1000);
        for (end, other) in [(0, 1), (1, 0)] {
            let written = world.ends[end].outbound.written();
            assert_eq!(world.ends[end].departed(), written);
            assert_eq!(world.read[other] + world.ends[other].inbound.available() as u64, written);
        }
    }
}

#[test]
fn nothing_has_departed_before_it_has_arrived() {
    let mut world = World::new(&[1000, 3000]);
    world.loads[0] = Some(5000);
    for step in 0..3000 {
        if step == 500 {
            world.fabric.borrow_mut().cut(1, Fault::Silent);
        }
        world.step();
        let arrived = world.read[1] + world.ends[1].inbound.available() as u64;
        assert!(world.ends[0].departed() <= arrived);
    }
    assert!(world.ends[0].departed() > 2_500_000);
}

#[test]
fn the_connection_is_lost_with_its_last_rail_and_outlasts_a_short_loss_of_all() {
    let mut world = World::new(&[1000; 2]);
    world.loads = [Some(500); 2];
    for milliseconds in [2000, 9000] {
        for cable in 0..2 {
            world.fabric.borrow_mut().cut(cable, Fault::Silent);
        }
        world.run(milliseconds);
        for cable in 0..2 {
            world.fabric.borrow_mut().cables[cable].1 = None;
        }
        let before = world.read;
        world.run(3000);
        let is_lost = milliseconds == 9000;
        assert_eq!(world.failures(), [is_lost.then_some(Failure::Silent); 2]);
        assert_eq!(world.has_rails(2) && world.read[0] > before[0], !is_lost);
    }
}

#[test]
fn a_rail_that_comes_back_as_the_last_one_fails_takes_over() {
    for fault in [Fault::LinkDown, Fault::Silent, Fault::Deleted(0), Fault::Deleted(1)] {
        let mut world = World::new(&[1000; 2]);
        world.fabric.borrow_mut().socket = Some(Default::default());
        world.loads = [Some(500); 2];
        for turn in 0..20 {
            world.fabric.borrow_mut().cut(turn % 2, fault);
            world.fabric.borrow_mut().cables[1 - turn % 2].1 = None;
            world.run(4500 + 113 * turn);
            let silence = world.fabric.borrow().now - world.last_read;
            assert!(world.has_rails(1) && silence < 100 * STEP, "{fault:?}, turn {turn}");
        }
    }
}

#[test]
fn a_host_that_dies_at_any_step_of_adding_a_rail_is_lost() {
    for (steps, dead) in (0..12).flat_map(|steps| [(steps, 0), (steps, 1)]) {
        let mut world = World::plugged(&[1000; 2], [&[0, 1]; 2], true);
        world.run(steps);
        world.loads[dead] = None;
        for cable in 0..2 {
            world.fabric.borrow_mut().cut(cable, Fault::Silent);
        }
        world.run(11_000);
        assert_eq!(world.failures()[1 - dead], Some(Failure::Silent), "after {steps} steps");
    }
}

#[test]
fn a_routed_byte_arrives_only_with_its_rail() {
    let mut world = World::new(&[1000; 3]);
    let rails = &mut world.ends[0];
    rails.outbound.route_next(2);
    rails.outbound.reserve(4).unwrap().copy_from_slice(pattern(0, 4));
    rails.outbound.commit(4);
    rails.transmit();
    // It is sent again at the stall of another.
    world.fabric.borrow_mut().cut(1, Fault::LinkDown);
    world.run(20);
    let received: Vec<_> =
        world.ends[1].reports().iter().map(|it| it.bytes_received != 0).collect();
    assert_eq!((world.ends[1].inbound.available(), received), (4, vec![false, false, true]));
}

#[test]
fn a_stopped_peer_costs_no_rail() {
    for stopped in 0..2 {
        let mut world = World::new(&[1000; 2]);
        world.loads = [Some(5000); 2];
        world.loads[stopped] = None;
        world.run(20_000);
        world.loads[stopped] = Some(5000);
        world.run(2000);
        assert!(world.has_rails(2) && world.fabric.borrow().failovers == [0; 2]);
    }
}

#[test]
fn ports_are_paired_with_those_that_they_reach() {
    let all: [&[usize]; 2] = [&[0, 1, 2, 3], &[0, 3, 4, 1]];
    World::plugged(&[1000; 5], all, true).await_rails(3, 20);
    World::plugged(&[1000; 5], all, false).await_rails(3, 60_000);
    let mut world = World::plugged(&[1000; 2], [&[0, 1], &[0]], true);
    world.run(10_000);
    assert!(world.has_rails(1) && world.fabric.borrow().pairs.len() <= 3);
}

#[test]
fn a_senseless_message_is_malformed() {
    let header = |offset: u64, read: u64| [offset.to_le_bytes(), read.to_le_bytes()].concat();
    let messages = [
        vec![1; 3],
        header(0, 1),
        [header(1 << 20, 0), vec![1]].concat(),
        [header(u64::MAX - 1, 0), vec![1; 9]].concat(),
        [header(u64::MAX, 0), vec![1; 20]].concat(),
        [header(u64::MAX, 0), vec![0xff; 9 + 48]].concat(),
        [header(u64::MAX, 0), vec![1; 9 + 17 * 48]].concat(),
    ];
    for message in messages {
        let mut world = World::new(&[1000; 2]);
        world.fabric.borrow_mut().pairs[0].arrived.push_back(message);
        world.step();
        assert_eq!(world.failures()[0], Some(Failure::Malformed));
    }
}
