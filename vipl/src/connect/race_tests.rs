//! The handshake's races, between two real managers that have no thread. A seed picks which of
//! them handles which event next, and when an attempt is cancelled or runs out of time.
//!
//! Their sockets are real, but their clock is not. It stands still while either has an event.

use std::cell::Cell;
use std::net::{Ipv4Addr, SocketAddr, TcpListener};
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::backlog::Backlog;
use super::id::{Id, new_id};
use super::manager::ConnectionManager;
use super::names::address::{Address, Discriminator};
use super::names::device::DeviceConfig;
use super::request::{Command, ConnectParams, Connection, Mode};
use crate::os::poller::Poller;
use crate::settings::{Overrides, Secret, Settings};
use crate::transport::RecordFlags;
use crate::via::attributes::{Transport, Transports, ViAttributes};
use crate::via::error::Result;
use crate::via::handle::Handle;

const PATIENCE: Duration = Duration::from_secs(30);
const SEEDS: u64 = 40;

thread_local! {
    static NOW: Cell<Instant> = Cell::new(Instant::now());
}

fn pass(time: Duration) {
    NOW.set(NOW.get() + time);
}

/// One process. Both have one address, and the first to open the port passes connections on to the other.
struct End {
    manager: ConnectionManager,
    poller: Arc<Poller>,
    backlog: Option<Arc<Backlog>>,
    attempt: Option<Id>,
    outcome: Option<Result<Connection>>,
}

struct Race {
    ends: [End; 2],
    host: SocketAddr,
    random: u64,
    began: Instant,
}

impl End {
    fn new(transports: Transports, host: SocketAddr, job: &str) -> Self {
        let settings = Settings {
            rails: None,
            overrides: Overrides { key: Some(Secret([7; 16].into())), ..Overrides::default() },
            transports,
            encrypt: Default::default(),
            device: None,
            port: host.port(),
            key_file: None,
            job: job.into(),
            verbs: Default::default(),
            strict: false,
            rnr_timeout: Duration::ZERO,
        };
        let config = DeviceConfig {
            settings,
            interface: "lo".into(),
            host,
            is_named: true,
            rdma_port: None,
            zone: 0,
            doubt: None,
            launcher: None,
        };
        let poller = Poller::new().unwrap();
        let mut manager = ConnectionManager::new(config, poller.clone());
        manager.clock = || NOW.get();
        Self { manager, poller, backlog: None, attempt: None, outcome: None }
    }

    /// Accepts a request, or handles one event, or runs the timers. False if there was no event.
    fn step(&mut self, pick: usize) -> bool {
        let request = self.backlog.as_ref().and_then(|it| it.with(|it| it.requests.pop_front()));
        let mut tokens = Vec::new();
        self.poller.wait(Some(Instant::now()), &mut tokens);
        tokens.retain(|&token| !Handle::is_one(token));
        if let Some(request) = &request {
            let (id, attributes) = (*self.attempt.insert(request.id), request.attributes);
            self.manager.obey(Command::Accept { id, vi: Handle::issue(0), attributes });
        } else if let Some(&token) = tokens.get(pick % tokens.len().max(1)) {
            self.manager.advance(token);
        } else {
            self.manager.run_timers(NOW.get());
        }
        self.collect();
        request.is_some() || !tokens.is_empty()
    }

    /// Whether it has a request or an event. The kernel gets a moment to deliver what has been sent.
    fn has_event(&self) -> bool {
        let mut tokens = Vec::new();
        self.poller.wait(Some(Instant::now() + Duration::from_micros(50)), &mut tokens);
        tokens.iter().any(|&token| !Handle::is_one(token))
            || self.backlog.as_ref().is_some_and(|it| it.with(|it| !it.requests.is_empty()))
    }

    fn collect(&mut self) {
        for outcome in self.manager.outcomes.drain(..) {
            assert_eq!(Some(outcome.attempt), self.attempt.take(), "an attempt ended twice");
            self.outcome = Some(outcome.result);
        }
    }

    fn connection(&mut self) -> Option<&mut Connection> {
        self.outcome.as_mut()?.as_mut().ok()
    }
}

impl Race {
    fn new(transport: Transport, seed: u64) -> Self {
        let transports = Transports::from(transport);
        let host = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).unwrap().local_addr().unwrap();
        let job = format!("race-{}-{}", std::process::id(), new_id());
        let ends = [(); 2].map(|()| End::new(transports, host, &job));
        // The managers have read the real clock as they were made.
        NOW.set(Instant::now());
        Self { ends, host, random: seed, began: Instant::now() }
    }

    fn connect(&mut self, end: usize, mode: Mode, timeout: Duration) {
        let params = ConnectParams {
            vi: Handle::issue(0),
            attributes: ViAttributes::default(),
            mode,
            local: Discriminator::new(&[end as u8]).unwrap(),
            remote: Address::new(self.host, [1 - end as u8]).unwrap(),
            deadline: Some(NOW.get() + timeout),
        };
        let end = &mut self.ends[end];
        end.manager.obey(Command::Connect(*end.attempt.insert(new_id()), params));
        end.collect();
    }

    /// End 0 connects. End 1 does too, or waits.
    fn start(&mut self, mode: Mode, timeouts: [Duration; 2]) {
        if let Mode::Client = mode {
            let backlog = Backlog::new(Discriminator::new(&[1]).unwrap(), 1);
            self.ends[1].manager.obey(Command::Listen(backlog.clone()));
            self.ends[1].backlog = Some(backlog);
        } else {
            self.connect(1, mode, timeouts[1]);
            // Now the first try of end 1 has missed, and its second may cross that of end 0.
            pass(Duration::from_millis(3));
        }
        self.connect(0, mode, timeouts[0]);
    }

    /// Says whether there was an event.
    fn step(&mut self) -> bool {
        assert!(self.began.elapsed() < PATIENCE, "the race never ends");
        self.random = self.random.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1);
        self.ends[(self.random >> 63) as usize].step((self.random >> 40) as usize)
    }

    fn is_decided(&self) -> bool {
        self.ends.iter().all(|end| end.attempt.is_none())
    }

    fn run(&mut self, events: usize) {
        for _ in 0..events {
            while !self.is_decided() && !self.step() {
                if !self.ends.iter().any(End::has_event) {
                    pass(Duration::from_millis(1));
                }
            }
        }
    }

    /// Says how many ends count themselves connected. Two share a pipe, and one has a broken pipe.
    fn judge(mut self) -> usize {
        while !self.is_decided() {
            self.run(1);
        }
        let mut pipes: Vec<_> =
            self.ends.iter_mut().filter_map(End::connection).map(|it| &mut it.pipe).collect();
        let count = pipes.len();
        for pipe in &mut pipes {
            pipe.reserve(0);
            pipe.commit(0, RecordFlags::empty());
            pipe.flush();
        }
        for pipe in pipes {
            while pipe.peek().is_none() && pipe.failure().is_none() {
                assert!(self.began.elapsed() < PATIENCE, "a side is left connected alone");
                pipe.on_event();
            }
            assert_eq!(pipe.failure().is_none(), count == 2);
        }
        count
    }
}

fn for_each_kind(test: impl Fn(Transport, Mode)) {
    for transport in [Transport::Shm, Transport::Tcp] {
        test(transport, Mode::Client);
        test(transport, Mode::Peer);
    }
}

#[test]
fn both_ends_connect_to_each_other_in_any_order_of_events() {
    for_each_kind(|transport, mode| {
        for seed in 0..SEEDS {
            let mut race = Race::new(transport, seed);
            race.start(mode, [PATIENCE; 2]);
            assert_eq!(race.judge(), 2, "{transport}, {mode:?}, seed {seed}");
        }
    });
}

#[test]
fn a_cancel_at_any_step_leaves_nobody_connected_alone() {
    const SHORT: Duration = Duration::from_millis(15);
    for_each_kind(|transport, mode| {
        for seed in 0..SEEDS {
            let (mut race, quitter) = (Race::new(transport, seed), seed as usize % 2);
            race.start(mode, [SHORT; 2]);
            race.run(seed as usize / 2);
            let end = &mut race.ends[quitter];
            if let Some(id) = end.attempt.take() {
                end.manager.obey(Command::Cancel(id));
            }
            race.judge();
        }
    });
}

#[test]
fn a_timeout_at_any_step_connects_both_or_neither() {
    const SHORT: Duration = Duration::from_millis(10);
    for_each_kind(|transport, mode| {
        for seed in 0..SEEDS {
            let mut race = Race::new(transport, seed);
            // Only one end runs out of time in the middle. The other can still answer.
            race.start(mode, [[SHORT, 3 * SHORT], [3 * SHORT, SHORT]][seed as usize % 2]);
            race.run(seed as usize / 2);
            pass(SHORT);
            assert_ne!(race.judge(), 1, "{transport}, {mode:?}, seed {seed}");
        }
    });
}
