//! Short fights over fresh objects. Threads and handlers start together, and each makes a few moves
//! on the same VIs, with transfers in flight and others asleep on them. An audit follows.

use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, RwLock};
use std::thread;
use std::time::{Duration, Instant};

use fastrand::Rng;
use vipl_ffi::*;
use vipl_tests::ffi::{ok, succeeds};
use vipl_tests::until;

use crate::handles::*;
use crate::ledger::{self, Floor};
use crate::memory::{LONGEST, TEXT};
use crate::moves::{self, Move, THEMES};
use crate::rounds::{Tally, play};
use crate::world::{self, PAIRS, POISON, World, as_handler_of};

static HANDLED: [Tally; 4] = [
    Tally::new("queue handlers"),
    Tally::new("CQ handlers"),
    Tally::new("low-water handlers"),
    Tally::new("error handlers"),
];

/// Handlers find the duel here, so that one which comes too late fails cleanly.
static CURRENT: RwLock<Option<Arc<Duel>>> = RwLock::new(None);

struct Duel {
    world: World,
    theme: &'static [Move],
    /// Most moves go to this VI or its partner.
    focus: usize,
    seed: u64,
    /// How many have come to the start, and how many are expected.
    arrivals: AtomicUsize,
    fighters: usize,
    /// How many are making moves, plus `OVER` once no more may begin.
    fighting: AtomicUsize,
    floors: Vec<[Floor; 2]>,
}

const OVER: usize = 1 << 32;

impl Duel {
    fn current() -> Arc<Self> {
        CURRENT.read().unwrap().clone().expect("a handler started after its NIC was closed")
    }

    fn fight(&self) {
        if self.fighting.fetch_add(1, SeqCst) < OVER {
            let mut rng = Rng::with_seed(self.seed + self.arrivals.fetch_add(1, SeqCst) as u64);
            // A handler may never be called, so the others do not wait for long.
            let start = Instant::now() + Duration::from_millis(2);
            while self.arrivals.load(SeqCst) < self.fighters && Instant::now() < start {
                thread::yield_now();
            }
            for _ in 0..rng.u8(1..6) {
                let vi = self.focus ^ [0, 0, 0, 1, 1, 2, 3][rng.usize(..7)];
                self.theme[rng.usize(..self.theme.len())](&self.world, vi, &mut rng);
            }
        }
        self.fighting.fetch_sub(1, SeqCst);
    }

    /// Asks for a handler on one queue of a VI, or on what stands for it.
    fn enlist(&self, index: usize, side: usize, rng: &mut Rng) {
        let (vi, site) = (&self.world.vis[index], self.world.site(index));
        let (site_number, side_number) = ((index % 2) as VIP_PVOID, side as VIP_PVOID);
        let notify = [VipSendNotify, VipRecvNotify][side];
        if vi.has_srq && rng.bool() {
            ok!(VipxSrqNotify(site.srq.raw(), 1, site_number, Some(on_low_water)));
        } else if vi.has_cq[side] {
            ok!(VipCQNotify(site.cq.raw(), site_number, Some(on_entry)));
        } else {
            ok!(notify(vi.it.raw(), side_number, Some(on_descriptor)));
        }
    }

    /// Waits with no time-out, which a disconnect, a destroy or a close must end.
    fn sleep_on(&self, vi: usize, side: usize) {
        if self.world.vis[vi].has_cq[side] {
            while moves::take_entry(&self.world, vi, VIP_INFINITE) {}
        } else {
            while self.world.reap(vi, side, Some(VIP_INFINITE)) {}
        }
    }
}

extern "C" fn on_descriptor(side: VIP_PVOID, _: VIP_PVOID, vi: VIP_PVOID, it: *mut VIP_DESCRIPTOR) {
    let (duel, side) = (Duel::current(), side.addr());
    let (world, vi) = (&duel.world, duel.world.find(vi));
    as_handler_of([&world.vis[vi].it, &world.site(vi).nic], || {
        HANDLED[0].add(true);
        world.settle(vi, side, duel.floors[vi][side], it.addr());
        duel.fight();
    });
}

extern "C" fn on_entry(site: VIP_PVOID, _: VIP_PVOID, vi: VIP_PVOID, is_recv: VIP_BOOLEAN) {
    let (duel, site) = (Duel::current(), site.addr());
    as_handler_of([&duel.world.site(site).cq, &duel.world.site(site).nic], || {
        HANDLED[1].add(true);
        moves::follow_entry(&duel.world, site, vi, is_recv as usize);
        duel.fight();
    });
}

extern "C" fn on_low_water(site: VIP_PVOID, _: VIP_PVOID, _: VIP_PVOID) {
    let (duel, site) = (Duel::current(), site.addr());
    as_handler_of([&duel.world.site(site).srq, &duel.world.site(site).nic], || {
        HANDLED[2].add(true);
        duel.fight();
    });
}

unsafe extern "C" fn on_error(_: VIP_PVOID, error: *mut VIP_ERROR_DESCRIPTOR) {
    // SAFETY: the library lends it for the call.
    let (duel, error) = (Duel::current(), unsafe { *error });
    let (world, vi) = (&duel.world, duel.world.find(error.ViHandle));
    assert!(!matches!(error.ErrorCode, VIP_ERROR_POST_DESC | VIP_ERROR_COMP_PROT), "{error:?}");
    as_handler_of([&world.vis[vi].it, &world.site(vi).nic], || {
        HANDLED[3].add(true);
        duel.fight();
    });
}

pub fn end_cleanly(seed: u64) {
    let mut tallies = vec![&ledger::DELIVERED, &ledger::READ, &ledger::FAILED];
    tallies.extend(&HANDLED);
    tallies.extend([&world::DESTROYED, &world::BY_HANDLERS, &moves::CLOSED]);
    tallies.extend([&moves::CONNECTED, &moves::REVOKED, &moves::SUSPENDED]);
    play(seed, &tallies, |wanted| wanted, round);
}

fn round(mut rng: Rng) {
    let (world, theme) = (World::new(&mut rng), rng.usize(..THEMES.len()));
    // Most pairs start connected, unless the duel is about connecting.
    let is_connected = |_: &usize| (rng.u8(..5) == 0) == (theme == moves::CONNECTING);
    for pair in (0..PAIRS).filter(is_connected).collect::<Vec<_>>() {
        let ends = [2 * pair, 2 * pair + 1];
        assert!(ends.iter().all(|&vi| moves::start_peer_request(&world, vi, VIP_INFINITE)));
        for vi in ends {
            ok!(VipConnectPeerWait(world.vis[vi].it.raw(), &mut Default::default()));
            // The first RDMA operation earns the grant for direct ones.
            moves::rdma(&world, vi, &mut rng);
        }
        ends.into_iter().for_each(|vi| world.drain(vi));
    }
    let (threads, handlers, sleepers) = (rng.usize(2..5), rng.usize(..4), rng.usize(..3));
    let duel = Arc::new(Duel {
        floors: world.vis.iter().map(|vi| vi.ledgers.each_ref().map(|it| it.floor())).collect(),
        world,
        theme: THEMES[theme],
        focus: rng.usize(..2 * PAIRS),
        seed: rng.u32(..).into(),
        arrivals: AtomicUsize::new(0),
        fighters: threads + handlers,
        fighting: AtomicUsize::new(0),
    });
    *CURRENT.write().unwrap() = Some(duel.clone());
    let (duel, world) = (&*duel, &duel.world);
    let near_focus = |rng: &mut Rng| (duel.focus ^ rng.usize(..2), rng.usize(..2));

    for site in &world.sites {
        ok!(VipErrorCallback(site.nic.raw(), VIP_PVOID::default(), Some(on_error)));
    }
    thread::scope(|scope| {
        for (vi, side) in (0..sleepers).map(|_| near_focus(&mut rng)).collect::<Vec<_>>() {
            moves::receive(world, vi, &mut rng);
            scope.spawn(move || duel.sleep_on(vi, side));
        }
        // No handler fights until all of them have been asked for.
        let gate = CURRENT.write().unwrap();
        let queues: Vec<_> = (0..handlers).map(|_| near_focus(&mut rng)).collect();
        queues.iter().for_each(|&(vi, side)| duel.enlist(vi, side, &mut rng));
        queues.iter().for_each(|&(vi, side)| moves::send(world, vi ^ side, &mut rng));
        drop(gate);
        thread::scope(|scope| (0..threads).for_each(|_| drop(scope.spawn(|| duel.fight()))));
        duel.fighting.fetch_add(OVER, SeqCst);
        until("handlers to stop", || (duel.fighting.load(SeqCst) == OVER).then_some(()));
        audit_connections(world);
        empty(world);
    });
    audit_books(world);
    *CURRENT.write().unwrap() = None;
}

/// No side is left connected alone, or pending for ever.
fn audit_connections(world: &World) {
    for pair in world.vis.chunks(2) {
        until("both ends of a pair to agree", || {
            let states = [0, 1].map(|end| state_of(pair[end].it.handle));
            let [a, b] = states.map(|state| state == Some(VIP_STATE_CONNECTED));
            (a == b && !states.contains(&Some(VIP_STATE_CONNECT_PENDING))).then_some(())
        });
    }
}

/// Disconnect, drain and destroy succeed at the first try, and leave no count behind.
fn empty(world: &World) {
    for (index, vi) in world.vis.iter().enumerate() {
        if vi.it.is_alive() && world.site(index).nic.is_alive() {
            ok!(VipDisconnect(vi.it.raw()));
            world.drain(index);
            vi.it.end(|vi| succeeds!(VipDestroyVi(vi)));
        }
        assert_eq!(state_of(vi.it.handle), None);
    }
    for site in world.sites.iter().filter(|site| site.nic.is_alive()) {
        site.reclaim_all();
        site.cq.end(|cq| site.cq.is_alive() && succeeds!(VipDestroyCQ(cq)));
        site.srq.end(|srq| site.srq.is_alive() && succeeds!(VipxDestroySrq(srq)));
    }
}

fn audit_books(world: &World) {
    let ledgers = world.vis.iter().flat_map(|vi| &vi.ledgers);
    for ledger in ledgers.chain(world.sites.iter().map(|site| &site.shared)) {
        assert_eq!(ledger.outstanding(), 0, "descriptors never came back");
    }
    for vi in &world.vis {
        vi.target.deregister();
        let expected = if vi.is_revoked.load(SeqCst) { &POISON } else { &TEXT[..LONGEST] };
        assert!(vi.target.holds(0, expected), "a region was damaged, or written once deregistered");
    }
    for (index, site) in world.sites.iter().enumerate().filter(|(_, site)| site.nic.is_alive()) {
        ok!(VipDestroyPtag(site.nic.raw(), site.ptag.raw()));
        assert!(world.close(index));
    }
}
