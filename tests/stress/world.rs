//! The objects that a duel is fought over, and what is known of their ends.

use std::cell::Cell;
use std::sync::atomic::{AtomicBool, AtomicU8, Ordering::SeqCst};

use fastrand::Rng;
use vipl_ffi::*;
use vipl_tests::ffi::{Address, get, host_of, succeeds};

use crate::handles::*;
use crate::ledger::{Floor, Ledger};
use crate::memory::*;
use crate::rounds::Tally;

pub static DESTROYED: Tally = Tally::new("objects ended");
pub static BY_HANDLERS: Tally = Tally::new("of them by handlers");

thread_local! {
    /// In a handler: whether it has made a call that may join another.
    static HAS_TORN_DOWN: Cell<Option<bool>> = const { Cell::new(None) };
}

const ALIVE: u8 = 0;
const ENDED: u8 = 1;
const ENDED_BY_HANDLER: u8 = 2;

/// Something that can be destroyed or closed.
pub struct Mortal {
    pub handle: Handle,
    fate: AtomicU8,
}

impl Mortal {
    fn new(handle: Handle) -> Self {
        Self { handle, fate: AtomicU8::new(ALIVE) }
    }

    pub fn raw(&self) -> VIP_PVOID {
        self.handle.raw()
    }

    pub fn is_alive(&self) -> bool {
        self.fate.load(SeqCst) == ALIVE
    }

    /// Runs a call that may end it. Of all who try, only one may succeed.
    pub fn end(&self, call: impl FnOnce(VIP_PVOID) -> bool) -> bool {
        let is_handler = HAS_TORN_DOWN.replace(HAS_TORN_DOWN.get().and(Some(true))).is_some();
        let has_ended = DESTROYED.add(call(self.raw()));
        if has_ended {
            let fate = if BY_HANDLERS.add(is_handler) { ENDED_BY_HANDLER } else { ENDED };
            assert_eq!(self.fate.swap(fate, SeqCst), ALIVE, "an object was ended twice");
        }
        has_ended
    }
}

/// Runs the body of a handler, which must lie within the lives of its `owners`.
pub fn as_handler_of(owners: [&Mortal; 2], body: impl FnOnce()) {
    assert!(owners.iter().all(|owner| owner.is_alive()), "a handler started after its destroy");
    HAS_TORN_DOWN.set(Some(false));
    body();
    // A join is skipped only in a cycle, whose members are all handlers that tear down.
    let may_be_skipped = HAS_TORN_DOWN.take() == Some(true);
    for fate in owners.map(|owner| owner.fate.load(SeqCst)) {
        assert!(
            fate == ALIVE || (fate == ENDED_BY_HANDLER && may_be_skipped),
            "a destroy returned while its handler was running"
        );
    }
}

/// A NIC handle, and what its VIs share.
pub struct Site {
    pub nic: Mortal,
    pub ptag: Handle,
    pub cq: Mortal,
    pub srq: Mortal,
    pub shared: Ledger,
}

pub struct Vi {
    pub it: Mortal,
    pub level: u16,
    pub has_cq: [bool; 2],
    pub has_srq: bool,
    pub address: Address,
    pub ledgers: [Ledger; 2],
    /// For the partner's RDMA. It holds the text, which writes only renew, until it is revoked.
    pub target: Block,
    pub is_revoked: AtomicBool,
}

/// VI `i` is on site `i % 2`, and its partner is `i ^ 1`.
pub struct World {
    pub sites: [Site; 2],
    pub vis: Vec<Vi>,
}

pub const PAIRS: usize = 2;
pub static POISON: [u8; LONGEST] = [0xDD; LONGEST];

impl World {
    pub fn new(rng: &mut Rng) -> Self {
        let sites = [open_nic(), open_nic()].map(|nic| {
            let ptag = Handle::new(get!(VipCreatePtag(nic.raw())));
            Site {
                nic: Mortal::new(nic),
                ptag,
                cq: Mortal::new(Handle::new(get!(VipCreateCQ(nic.raw(), 2)))),
                srq: Mortal::new(Handle::new(get!(VipxCreateSrq(nic.raw(), ptag.raw())))),
                shared: Ledger::default(),
            }
        });
        let levels = [(); PAIRS].map(|()| 1 << rng.u16(..3));
        let vi = |index: usize| {
            let (site, level) = (&sites[index % 2], levels[index / 2]);
            let [send, recv, has_srq] = [(); 3].map(|()| rng.u8(..3) == 0);
            let cqs = [send, recv].map(|has| if has { site.cq.handle } else { Handle::default() });
            let (nic, srq) = (site.nic.handle, has_srq.then_some(site.srq.handle));
            let target = Block::new(nic, site.ptag, LONGEST).expect("the NIC is open");
            target.write(0, &TEXT[..LONGEST]);
            Vi {
                it: Mortal::new(create_vi(nic, vi_attributes(level, site.ptag), cqs, srq)),
                level,
                has_cq: [send, recv],
                has_srq,
                address: Address::new(&host_of(nic.raw()), index.to_string().as_bytes()),
                ledgers: Default::default(),
                target,
                is_revoked: AtomicBool::new(false),
            }
        };
        let vis = (0..2 * PAIRS).map(vi).collect();
        Self { sites, vis }
    }

    pub fn site(&self, vi: usize) -> &Site {
        &self.sites[vi % 2]
    }

    pub fn find(&self, handle: VIP_VI_HANDLE) -> usize {
        self.vis.iter().position(|vi| vi.it.raw() == handle).expect("an unknown VI")
    }

    pub fn settle(&self, vi: usize, side: usize, floor: Floor, descriptor: usize) {
        match side == RECV && self.vis[vi].has_srq {
            // Several VIs draw from one queue, so there is no order among them.
            true => self.site(vi).shared.settle(Floor::default(), descriptor),
            false => self.vis[vi].ledgers[side].settle(floor, descriptor),
        }
    }

    /// Says whether it dequeued a descriptor.
    pub fn reap(&self, index: usize, side: usize, timeout: Option<VIP_ULONG>) -> bool {
        let vi = &self.vis[index];
        let (was_alive, floor) = (vi.it.is_alive(), vi.ledgers[side].floor());
        let timeout = timeout.filter(|_| !vi.has_cq[side]);
        let (code, found) = dequeue(vi.it.handle, side, timeout);
        let is_allowed = match code {
            VIP_INVALID_PARAMETER => found.is_none(),
            VIP_SUCCESS => was_alive && found.is_some(),
            VIP_DESCRIPTOR_ERROR => was_alive,
            VIP_NOT_DONE => was_alive && timeout.is_none(),
            VIP_TIMEOUT => timeout.is_some_and(|timeout| timeout != VIP_INFINITE),
            _ => false,
        };
        assert!(is_allowed, "a dequeue with time-out {timeout:?} gave {code} and {found:?}");
        found.map(|descriptor| self.settle(index, side, floor, descriptor)).is_some()
    }

    pub fn drain(&self, vi: usize) {
        while self.reap(vi, SEND, None) || self.reap(vi, RECV, None) {}
    }

    pub fn close(&self, site: usize) -> bool {
        let Site { nic, shared, .. } = self.site(site);
        let has_closed = nic.end(|nic| succeeds!(VipCloseNic(nic), VIP_INVALID_PARAMETER));
        if has_closed {
            let own = self.vis.iter().skip(site % 2).step_by(2).flat_map(|vi| &vi.ledgers);
            own.chain([shared]).for_each(Ledger::write_off);
        }
        has_closed
    }
}

impl Site {
    pub fn reclaim_all(&self) {
        let mut found = std::ptr::null_mut();
        while succeeds!(
            VipxSrqReclaim(self.srq.raw(), &mut found),
            VIP_DESCRIPTOR_ERROR | VIP_INVALID_PARAMETER
        ) {
            let parcel = self.shared.take(Floor::default(), found.addr());
            assert!(parcel.is_none_or(|parcel| !parcel.is_done()), "a used receive was reclaimed");
        }
    }
}
