//! Two processes stream to each other, while other threads make every call that must not disturb
//! that. Nothing may fail, and no wait has a time-out, so one lost wake-up is a hang.

use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};
use std::sync::mpsc::{Sender, channel};
use std::thread;
use std::time::Duration;

use fastrand::Rng;
use vipl_ffi::*;
use vipl_tests::ffi::{Address, get, host_of, ok, succeeds};
use vipl_tests::{PATIENCE, Peer, until};

use crate::handles::*;
use crate::memory::*;
use crate::rounds::{Tally, play_in_two};

const LANES: usize = 3;
const STEPS: usize = 60;

static TRANSFERS: Tally = Tally::new("transfers");
static DRAWN: Tally = Tally::new("shared receives");
static NOTIFIED: Tally = Tally::new("notify calls");
static EVENTS: Tally = Tally::new("waits on an event descriptor");
static WATCHED: Tally = Tally::new("waits without a call");
static SUSPENDS: Tally = Tally::new("suspends");

pub fn lose_nothing(seed: u64) {
    play_in_two(seed, &[&TRANSFERS, &DRAWN, &NOTIFIED, &EVENTS, &WATCHED, &SUSPENDS], round);
}

/// One descriptor of a send queue. Both processes know each other's.
#[derive(Clone, Copy)]
struct Step {
    control: u16,
    offset: usize,
    len: usize,
    /// Where an RDMA write lands.
    place: usize,
}

impl Step {
    fn text(&self) -> &'static [u8] {
        &TEXT[self.offset..][..self.len]
    }

    fn takes_receive(&self) -> bool {
        self.control & VIP_CONTROL_IMMEDIATE != 0
    }

    fn operation(&self) -> u16 {
        self.control & VIP_CONTROL_OP_MASK
    }
}

/// It ends with a send, whose arrival shows that every write before it has landed.
fn script(rng: &mut Rng, level: u16, room: &mut usize) -> Vec<Step> {
    const MESSAGE: u16 = VIP_CONTROL_OP_SENDRECV | VIP_CONTROL_IMMEDIATE;
    let step = |index| {
        let control = match rng.u8(..8) {
            _ if index == STEPS - 1 => MESSAGE,
            0 => VIP_CONTROL_OP_RDMAWRITE,
            1 => VIP_CONTROL_OP_RDMAWRITE | VIP_CONTROL_IMMEDIATE,
            2 if level != VIP_SERVICE_UNRELIABLE => VIP_CONTROL_OP_RDMAREAD,
            3 => MESSAGE | VIP_CONTROL_QFENCE,
            _ => MESSAGE,
        };
        let step =
            Step { control, offset: rng.usize(..LONGEST), len: any_length(rng), place: *room };
        if step.operation() == VIP_CONTROL_OP_RDMAWRITE {
            *room += step.len.next_multiple_of(8);
        }
        step
    };
    (0..STEPS).map(step).collect()
}

/// What the threads of one process share for a round.
struct Stage {
    nic: Handle,
    ptag: Handle,
    cqs: [Handle; 2],
    srq: Handle,
    shared: Vec<Parcel>,
    /// The text for the peer to read, and then room for its writes.
    window: Block,
    theirs: Remote,
    /// Nobody blocks or asks for a handler, so a suspend succeeds.
    is_calm: bool,
    is_over: AtomicBool,
    settled: AtomicUsize,
}

/// One work queue, and how far it has come.
struct Flow {
    vi: Handle,
    side: usize,
    cq: Handle,
    script: Vec<Step>,
    /// Empty if it draws from the shared receive queue.
    parcels: Vec<Parcel>,
    wanted: usize,
    posted: usize,
    reaped: usize,
    /// How many of the peer's steps have been checked.
    checked: usize,
}

impl Flow {
    fn refill(&mut self, stage: &Stage) {
        let depth = self.parcels.len();
        while depth != 0 && self.posted < self.wanted.min(self.reaped + depth) {
            let parcel = &self.parcels[self.posted % depth];
            let (step, vi) = (self.script[self.posted], self.vi.raw());
            self.posted += 1;
            if self.side == RECV {
                parcel.describe(0, LONGEST, 0, None);
                ok!(VipPostRecv(vi, parcel.descriptor(), parcel.0.region));
                continue;
            }
            let at = match step.operation() {
                VIP_CONTROL_OP_RDMAREAD => Some(step.offset),
                VIP_CONTROL_OP_RDMAWRITE => Some(step.place),
                _ => None,
            };
            if step.operation() != VIP_CONTROL_OP_RDMAREAD {
                parcel.fill(step.text());
            }
            let remote = at.map(|at| Remote { address: stage.theirs.address + at, ..stage.theirs });
            parcel.describe(step.control, step.len, step.offset, remote);
            ok!(VipPostSend(vi, parcel.descriptor(), parcel.0.region));
        }
    }

    fn head(&self) -> Option<&Parcel> {
        self.parcels.get(self.reaped.checked_rem(self.parcels.len())?)
    }

    fn settle(&mut self, stage: &Stage, descriptor: usize) {
        let drawn = || stage.shared.iter().find(|parcel| parcel.0.address == descriptor);
        let parcel = self.head().or_else(drawn).expect("an unknown descriptor");
        assert_eq!(parcel.0.address, descriptor, "a descriptor is out of order");
        let head = parcel.head();
        assert_eq!(head.Status & (VIP_STATUS_DONE | VIP_STATUS_ERROR_MASK), VIP_STATUS_DONE);
        let rest = &self.script[self.checked..];
        let count = 1 + rest.iter().take_while(|s| self.side == RECV && !s.takes_receive()).count();
        for step in &rest[..count] {
            let is_intact = match (self.side, step.operation()) {
                (RECV, VIP_CONTROL_OP_RDMAWRITE) => stage.window.holds(step.place, step.text()),
                (RECV, VIP_CONTROL_OP_RDMAREAD) => true,
                _ => parcel.holds(step.text()),
            };
            assert!(is_intact, "{} bytes of control {} are damaged", step.len, step.control);
        }
        let last = rest[count - 1];
        assert_eq!((head.ImmediateData as usize, head.Length as usize), (last.offset, last.len));
        if DRAWN.add(self.parcels.is_empty()) {
            stage.share(parcel);
        }
        TRANSFERS.add(self.side == SEND);
        stage.settled.fetch_add(1, Relaxed);
        (self.checked, self.reaped) = (self.checked + count, self.reaped + 1);
    }
}

type Notice = (Handle, usize);

extern "C" fn on_descriptor(to: VIP_PVOID, _: VIP_PVOID, vi: VIP_PVOID, it: *mut VIP_DESCRIPTOR) {
    pass_on(to, (Handle::new(vi), it.expose_provenance()));
}

extern "C" fn on_entry(to: VIP_PVOID, _: VIP_PVOID, vi: VIP_PVOID, is_recv: VIP_BOOLEAN) {
    pass_on(to, (Handle::new(vi), is_recv as usize));
}

fn pass_on(to: VIP_PVOID, notice: Notice) {
    // SAFETY: `by_handler` has given its box away, and a handler is called once.
    unsafe { Box::from_raw(to.cast::<Sender<Notice>>()) }.send(notice).expect("a waiter");
}

/// `None` if `ask` fails, as it does while the process is suspended.
fn by_handler(ask: impl FnOnce(VIP_PVOID) -> bool) -> Option<Notice> {
    let (sender, receiver) = channel::<Notice>();
    let sender = Box::into_raw(Box::new(sender));
    if !NOTIFIED.add(ask(sender.cast())) {
        // SAFETY: no handler has it.
        drop(unsafe { Box::from_raw(sender) });
    }
    receiver.recv().ok()
}

/// Sleeps until the event descriptor that `ask` gives is readable.
fn await_event(ask: impl FnOnce(&mut i32) -> bool) {
    let mut entry = libc::pollfd { fd: -1, events: libc::POLLIN, revents: 0 };
    if EVENTS.add(ask(&mut entry.fd)) {
        // SAFETY: there is one entry.
        unsafe { libc::poll(&mut entry, 1, -1) };
        assert_eq!(entry.revents, libc::POLLIN);
    }
}

#[derive(Clone, Copy, PartialEq)]
enum Way {
    Poll,
    Watch,
    Wait,
    Notify,
    Event,
}

fn next_descriptor(flow: &Flow, way: Way) -> Option<usize> {
    let (vi, is_send) = (flow.vi.raw(), flow.side == SEND);
    let notify = if is_send { VipSendNotify } else { VipRecvNotify };
    let event = if is_send { VipxSendEventFd } else { VipxRecvEventFd };
    match (way, flow.head()) {
        (Way::Notify, _) => {
            let ask = |to| succeeds!(notify(vi, to, Some(on_descriptor)), VIP_INVALID_STATE);
            return by_handler(ask).map(|(_, descriptor)| descriptor);
        }
        (Way::Event, _) => await_event(|fd| succeeds!(event(vi, fd), VIP_INVALID_STATE)),
        (Way::Watch, Some(head)) => {
            until("a status", || head.is_done().then(|| WATCHED.add(true)));
        }
        _ => {}
    }
    match dequeue(flow.vi, flow.side, (way == Way::Wait).then_some(VIP_INFINITE)) {
        (VIP_SUCCESS, Some(descriptor)) => Some(descriptor),
        (VIP_NOT_DONE, None) if way != Way::Wait => None,
        other => panic!("side {} gave {other:?} after {} descriptors", flow.side, flow.reaped),
    }
}

fn next_entry(cq: VIP_CQ_HANDLE, way: Way) -> Option<Notice> {
    let (mut vi, mut is_recv) = Default::default();
    let found = match way {
        Way::Notify => {
            return by_handler(|to| {
                succeeds!(VipCQNotify(cq, to, Some(on_entry)), VIP_INVALID_STATE)
            });
        }
        Way::Wait => succeeds!(VipCQWait(cq, VIP_INFINITE, &mut vi, &mut is_recv)),
        _ => {
            if way == Way::Event {
                await_event(|fd| succeeds!(VipxCQEventFd(cq, fd), VIP_INVALID_STATE));
            }
            succeeds!(VipCQDone(cq, &mut vi, &mut is_recv), VIP_NOT_DONE)
        }
    };
    found.then_some((Handle::new(vi), is_recv as usize))
}

impl Stage {
    fn share(&self, parcel: &Parcel) {
        parcel.describe(0, LONGEST, 0, None);
        ok!(VipxPostSrqRecv(self.srq.raw(), parcel.descriptor(), parcel.0.region));
    }

    /// Serves one work queue, or all that share a CQ, and keeps changing how it waits.
    fn reap(&self, flows: &mut [Flow], mut rng: Rng) {
        let ways = [Way::Poll, Way::Watch, Way::Wait, Way::Notify, Way::Event];
        let ways = &ways[..if self.is_calm { 2 } else { rng.usize(4..=5) }];
        let (cq, mut way) = (flows[0].cq, ways[rng.usize(..ways.len())]);
        while flows.iter().any(|flow| flow.reaped < flow.wanted) {
            flows.iter_mut().for_each(|flow| flow.refill(self));
            match rng.u8(..100) {
                // Long enough for the other threads, and the peer, to fall asleep.
                0 => thread::sleep(Duration::from_micros(rng.u64(..3000))),
                1..10 => way = ways[rng.usize(..ways.len())],
                _ => {}
            }
            let found = if cq == Handle::default() {
                next_descriptor(&flows[0], way).map(|descriptor| (&mut flows[0], descriptor))
            } else {
                next_entry(cq.raw(), way).map(|entry| {
                    let flow = flows.iter_mut().find(|flow| (flow.vi, flow.side) == entry);
                    let flow = flow.expect("an entry names a queue of another CQ");
                    let descriptor = next_descriptor(flow, Way::Poll);
                    (flow, descriptor.expect("an entry has no descriptor"))
                })
            };
            match found {
                Some((flow, descriptor)) => flow.settle(self, descriptor),
                None => thread::yield_now(),
            }
        }
    }

    fn meddle(&self, vis: &[(Handle, u16)], mut rng: Rng) {
        let (nic, window, mut other) = (self.nic.raw(), &self.window, VIP_PVOID::default());
        // Suspends without end could cut off every reconnection on a slow machine.
        let mut suspends_left = 4;
        while !self.is_over.load(Relaxed) {
            let ((vi, level), cq) = (vis[rng.usize(..LANES)], self.cqs[rng.usize(..2)]);
            match rng.u8(..12) {
                0 | 1 => ok!(VipResizeCQ(cq.raw(), rng.u64(1..200))),
                // These two take pins and grants away in the middle of transfers.
                2..=4 => ok!(VipSetViAttributes(vi.raw(), &mut vi_attributes(level, self.ptag))),
                5..=7 => {
                    let rights = &mut open_to_peers(self.ptag);
                    ok!(VipSetMemAttributes(nic, window.address as _, window.region, rights));
                }
                8 => {
                    let attributes = vi_attributes(level, self.ptag);
                    let vi = create_vi(self.nic, attributes, [cq; 2], Some(self.srq));
                    ok!(VipDestroyVi(vi.raw()));
                }
                9 if succeeds!(VipOpenNic(c"nic0".as_ptr(), &mut other), VIP_INVALID_STATE) => {
                    ok!(VipCloseNic(other));
                }
                10 if suspends_left != 0 => {
                    let patience = PATIENCE.as_millis() as VIP_ULONG;
                    if succeeds!(VipxSuspend(patience, 0), VIP_ERROR_RESOURCE | VIP_INVALID_STATE) {
                        SUSPENDS.add(true);
                        suspends_left -= 1;
                        ok!(VipxResume());
                        // The next may meet the reconnection, but the streams must get somewhere.
                        let (settled, is_patient) = (self.settled.load(Relaxed), rng.bool());
                        while is_patient
                            && self.settled.load(Relaxed) == settled
                            && !self.is_over.load(Relaxed)
                        {
                            thread::sleep(Duration::from_millis(1));
                        }
                    }
                }
                _ => assert_eq!(state_of(vi), Some(VIP_STATE_CONNECTED)),
            }
            thread::sleep(Duration::from_micros(rng.u64(..1500)));
        }
    }
}

fn round(mut rng: Rng, peer: &Peer, me: usize) {
    let levels = [(); LANES].map(|()| 1 << rng.u16(..3));
    let mut room = TEXT.len();
    let scripts = levels.map(|level| [(); 2].map(|()| script(&mut rng, level, &mut room)));
    let mut rng = Rng::with_seed(rng.u64(..) ^ me as u64);

    let nic = open_nic();
    let ptag = Handle::new(get!(VipCreatePtag(nic.raw())));
    let parcels = |count| (0..count).flat_map(|_| Parcel::new(nic, ptag, LONGEST)).collect();
    let window = Block::new(nic, ptag, room).expect("the NIC is open");
    window.write(0, &TEXT);
    peer.tell(window.address as u64);
    peer.tell(window.region.into());
    peer.tell_bytes(&host_of(nic.raw()));
    let stage = Stage {
        nic,
        ptag,
        cqs: [(); 2].map(|()| Handle::new(get!(VipCreateCQ(nic.raw(), 1)))),
        srq: Handle::new(get!(VipxCreateSrq(nic.raw(), ptag.raw()))),
        shared: parcels(rng.usize(1..5)),
        window,
        theirs: Remote { address: peer.hear() as usize, region: peer.hear() as u32 },
        is_calm: rng.u8(..4) == 0,
        is_over: AtomicBool::new(false),
        settled: AtomicUsize::new(0),
    };
    stage.shared.iter().for_each(|parcel| stage.share(parcel));

    let (host, mut vis, mut flows) = (peer.hear_bytes(), Vec::new(), Vec::new());
    for (lane, scripts) in scripts.iter().enumerate() {
        let cqs = [(); 2].map(|()| stage.cqs.get(rng.usize(..4)).copied().unwrap_or_default());
        let (level, srq) = (levels[lane] | VIP_SERVICE_DFC, rng.bool().then_some(stage.srq));
        let vi = create_vi(nic, vi_attributes(level, ptag), cqs, srq);
        let [ours, theirs] =
            [me, 1 - me].map(|end| Address::new(&host, format!("{lane}.{end}").as_bytes()));
        ok!(VipConnectPeerRequest(vi.raw(), ours.input(), theirs.input(), VIP_INFINITE));
        vis.push((vi, level));
        for side in [SEND, RECV] {
            let script = scripts[me ^ side].clone();
            let wanted = script.iter().filter(|step| side == SEND || step.takes_receive()).count();
            let parcels = parcels(if side == RECV && srq.is_some() { 0 } else { rng.usize(1..9) });
            let (cq, (posted, reaped, checked)) = (cqs[side], Default::default());
            flows.push(Flow { vi, side, cq, script, parcels, wanted, posted, reaped, checked });
        }
    }
    vis.iter().for_each(|(vi, _)| ok!(VipConnectPeerWait(vi.raw(), &mut Default::default())));

    flows.sort_by_key(|flow| flow.cq.raw());
    thread::scope(|scope| {
        let (stage, vis) = (&stage, &vis);
        for rng in (0..rng.u8(..3)).map(|_| rng.fork()) {
            scope.spawn(move || stage.meddle(vis, rng));
        }
        thread::scope(|scope| {
            for flows in flows.chunk_by_mut(|a, b| a.cq == b.cq && a.cq != Handle::default()) {
                let rng = rng.fork();
                scope.spawn(move || stage.reap(flows, rng));
            }
        });
        stage.is_over.store(true, Relaxed);
    });
    peer.meet();

    // Each of these is refused if a descriptor, an entry or a count is left over.
    stage.cqs.iter().for_each(|cq| assert_eq!(next_entry(cq.raw(), Way::Poll), None));
    for (vi, _) in vis {
        ok!(VipDisconnect(vi.raw()));
        ok!(VipDestroyVi(vi.raw()));
    }
    stage.cqs.iter().for_each(|cq| ok!(VipDestroyCQ(cq.raw())));
    stage.shared.iter().for_each(|_| ok!(VipxSrqReclaim(stage.srq.raw(), &mut Default::default())));
    ok!(VipxDestroySrq(stage.srq.raw()));
    drop((stage, flows));
    ok!(VipDestroyPtag(nic.raw(), ptag.raw()));
    ok!(VipCloseNic(nic.raw()));
}
