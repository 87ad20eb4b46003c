//! Handlers of every kind stand in a ring, and each tears down the next one's object. Exactly one
//! join would close the cycle, so exactly one of them returns while its victim still runs.

use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, Barrier};

use fastrand::Rng;
use vipl_ffi::*;
use vipl_tests::ffi::{get, ok};
use vipl_tests::until;

use crate::handles::*;
use crate::memory::Parcel;
use crate::rounds::{Tally, play};

static SUICIDES: Tally = Tally::new("rings of one");
static RINGS: Tally = Tally::new("longer rings");

#[derive(Clone, Copy, Debug, PartialEq)]
enum Kind {
    Queue,
    Cq,
    Srq,
    Error,
}

struct Member {
    kind: Kind,
    nic: Handle,
    vi: Handle,
    cq: Handle,
    srq: Handle,
    parcel: Parcel,
    is_ended_by_close: bool,
    has_returned: AtomicBool,
}

struct Ring {
    seats: Vec<Member>,
    all_running: Barrier,
    skipped: AtomicUsize,
}

type HandlerContext = (Arc<Ring>, usize);

extern "C" fn on_descriptor(ticket: VIP_PVOID, _: VIP_PVOID, _: VIP_PVOID, _: *mut VIP_DESCRIPTOR) {
    tear_down_next(ticket);
}

extern "C" fn on_entry(ticket: VIP_PVOID, _: VIP_PVOID, _: VIP_PVOID, _: VIP_BOOLEAN) {
    tear_down_next(ticket);
}

extern "C" fn on_low_water(ticket: VIP_PVOID, _: VIP_PVOID, _: VIP_PVOID) {
    tear_down_next(ticket);
}

extern "C" fn on_error(ticket: VIP_PVOID, _: *mut VIP_ERROR_DESCRIPTOR) {
    tear_down_next(ticket);
}

fn tear_down_next(ticket: VIP_PVOID) {
    // SAFETY: each handler is given a box of its own, and is called once.
    let (ring, index) = *unsafe { Box::from_raw(ticket.cast::<HandlerContext>()) };
    let victim = &ring.seats[(index + 1) % ring.seats.len()];
    ring.all_running.wait();
    victim.end();
    ring.skipped.fetch_add((!victim.has_returned.load(SeqCst)).into(), SeqCst);
    ring.seats[index].has_returned.store(true, SeqCst);
}

impl Member {
    fn new(rng: &mut Rng) -> Self {
        let (nic, none) = (open_nic(), Handle::default());
        let kind = [Kind::Queue, Kind::Cq, Kind::Srq, Kind::Error][rng.usize(..4)];
        let cq = Handle::new(get!(VipCreateCQ(nic.raw(), 1)));
        let cqs = [if kind == Kind::Cq { cq } else { none }; 2];
        Self {
            kind,
            nic,
            vi: create_vi(nic, vi_attributes(VIP_SERVICE_RELIABLE_DELIVERY, none), cqs, None),
            cq,
            srq: Handle::new(get!(VipxCreateSrq(nic.raw(), none.raw()))),
            parcel: Parcel::new(nic, none, 0).expect("the NIC is open"),
            is_ended_by_close: rng.u8(..3) == 0,
            has_returned: AtomicBool::new(false),
        }
    }

    /// Has its handler called. A send on an idle VI finishes at once.
    fn provoke(&self, ticket: VIP_PVOID) {
        let (vi, mut region) = (self.vi.raw(), self.parcel.0.region);
        match self.kind {
            Kind::Queue => ok!(VipSendNotify(vi, ticket, Some(on_descriptor))),
            Kind::Cq => ok!(VipCQNotify(self.cq.raw(), ticket, Some(on_entry))),
            Kind::Srq => {
                return ok!(VipxSrqNotify(self.srq.raw(), 1, ticket, Some(on_low_water)));
            }
            Kind::Error => {
                ok!(VipErrorCallback(self.nic.raw(), ticket, Some(on_error)));
                region = !region;
            }
        }
        ok!(VipPostSend(vi, self.parcel.descriptor(), region));
    }

    fn end(&self) {
        if self.is_ended_by_close {
            return ok!(VipCloseNic(self.nic.raw()));
        }
        ok!(VipDisconnect(self.vi.raw()));
        assert_eq!(dequeue(self.vi, SEND, None).1.is_some(), self.kind == Kind::Cq);
        ok!(VipDestroyVi(self.vi.raw()));
        ok!(VipDestroyCQ(self.cq.raw()));
        ok!(VipxDestroySrq(self.srq.raw()));
    }
}

pub fn skip_one_join(seed: u64) {
    play(seed, &[&SUICIDES, &RINGS], |wanted| wanted, round);
}

fn round(mut rng: Rng) {
    let seats: Vec<_> = (0..rng.usize(1..=4)).map(|_| Member::new(&mut rng)).collect();
    RINGS.add(!SUICIDES.add(seats.len() == 1));
    let all_running = Barrier::new(seats.len());
    let ring = Arc::new(Ring { seats, all_running, skipped: AtomicUsize::new(0) });
    for (index, seat) in ring.seats.iter().enumerate() {
        seat.provoke(Box::into_raw(Box::<HandlerContext>::new((ring.clone(), index))).cast());
    }
    let have_returned = || ring.seats.iter().all(|seat| seat.has_returned.load(SeqCst));
    until("the handlers to return", || have_returned().then_some(()));
    let kinds: Vec<_> = ring.seats.iter().map(|seat| (seat.kind, seat.is_ended_by_close)).collect();
    assert_eq!(ring.skipped.load(SeqCst), 1, "joins were skipped in {kinds:?}");
    for seat in ring.seats.iter().filter(|seat| !seat.is_ended_by_close) {
        ok!(VipCloseNic(seat.nic.raw()));
    }
}
