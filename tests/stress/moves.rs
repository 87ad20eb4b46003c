//! What a thread or a handler can do to a VI, whatever the others have done to it.

use std::sync::atomic::Ordering::SeqCst;

use fastrand::Rng;
use vipl_ffi::*;
use vipl_tests::ffi::{code, last_error, ok, succeeds};

use crate::handles::*;
use crate::memory::*;
use crate::rounds::Tally;
use crate::world::{POISON, Site, World};

pub static CONNECTED: Tally = Tally::new("connections under fire");
pub static REVOKED: Tally = Tally::new("regions revoked");
pub static CLOSED: Tally = Tally::new("closes under fire");
pub static SUSPENDED: Tally = Tally::new("suspends");

pub type Move = fn(&World, usize, &mut Rng);

/// A duel keeps to one of these, so that its moves are likely to collide.
pub const THEMES: [&[Move]; 6] = [
    &[send, rdma, reap, disconnect, destroy, tear_down, tear_down],
    &[send, rdma, reap, tear_down, close, close, end_shared, ask_for_event],
    &[disconnect, request, request, accept, accept, request_peer, request_peer, tear_down],
    &[send, rdma, rdma, rdma, reap, revoke, set_attributes, resize],
    &[send, rdma, reap, suspend, suspend, resume, reopen, disconnect, request_peer, close],
    &[send, receive, reap, reap, resize, tear_down, end_shared, create, accept, close],
];

pub const CONNECTING: usize = 2;

const UNCONNECTED: [VIP_RETURN; 5] =
    [VIP_INVALID_PARAMETER, VIP_INVALID_STATE, VIP_TIMEOUT, VIP_NO_MATCH, VIP_REJECT];

fn is_connected(code: VIP_RETURN) -> bool {
    assert!(code == VIP_SUCCESS || UNCONNECTED.contains(&code), "{code}: {}", last_error());
    CONNECTED.add(code == VIP_SUCCESS)
}

fn parcel(world: &World, vi: usize, room: usize) -> Option<Parcel> {
    Parcel::new(world.site(vi).nic.handle, world.site(vi).ptag, room)
}

pub fn receive(world: &World, index: usize, _: &mut Rng) {
    let (vi, site) = (&world.vis[index], world.site(index));
    let Some(parcel) = parcel(world, index, LONGEST) else { return };
    parcel.describe(0, LONGEST, 0, None);
    if vi.has_srq {
        site.shared.enter(parcel, |it| {
            succeeds!(
                VipxPostSrqRecv(site.srq.raw(), it.descriptor(), it.0.region),
                VIP_INVALID_PARAMETER
            )
        });
    } else {
        vi.ledgers[RECV].enter(parcel, |it| {
            succeeds!(VipPostRecv(vi.it.raw(), it.descriptor(), it.0.region), VIP_INVALID_PARAMETER)
        });
    }
}

fn post(world: &World, index: usize, control: u16, remote: Option<Remote>, rng: &mut Rng) {
    let (vi, len) = (&world.vis[index], any_length(rng));
    let Some(parcel) = parcel(world, index, len) else { return };
    let offset = rng.usize(..=LONGEST - len);
    if control != VIP_CONTROL_OP_RDMAREAD {
        parcel.fill(&TEXT[offset..][..len]);
    }
    let remote = remote.map(|start| Remote { address: start.address + offset, ..start });
    parcel.describe(control, len, offset, remote);
    vi.ledgers[SEND].enter(parcel, |it| {
        succeeds!(VipPostSend(vi.it.raw(), it.descriptor(), it.0.region), VIP_INVALID_PARAMETER)
    });
}

pub fn send(world: &World, vi: usize, rng: &mut Rng) {
    receive(world, vi ^ 1, rng);
    post(world, vi, VIP_CONTROL_IMMEDIATE, None, rng);
}

pub fn rdma(world: &World, vi: usize, rng: &mut Rng) {
    let Block { address, region, .. } = world.vis[vi ^ 1].target;
    for _ in 0..rng.u8(1..5) {
        let reads = world.vis[vi].level != VIP_SERVICE_UNRELIABLE && rng.bool();
        let control = if reads { VIP_CONTROL_OP_RDMAREAD } else { VIP_CONTROL_OP_RDMAWRITE };
        post(world, vi, control, Some(Remote { address, region }), rng);
    }
}

/// Says whether the CQ gave an entry.
pub fn take_entry(world: &World, site: usize, timeout: VIP_ULONG) -> bool {
    let (cq, (mut vi, mut side)) = (world.site(site).cq.raw(), Default::default());
    let found =
        succeeds!(VipCQWait(cq, timeout, &mut vi, &mut side), VIP_TIMEOUT | VIP_INVALID_PARAMETER);
    if found {
        follow_entry(world, site, vi, side as usize);
    }
    found
}

pub fn follow_entry(world: &World, site: usize, vi: VIP_VI_HANDLE, side: usize) {
    let vi = world.find(vi);
    assert!(vi % 2 == site % 2 && world.vis[vi].has_cq[side], "an entry is on the wrong CQ");
    world.reap(vi, side, None);
}

fn reap(world: &World, vi: usize, rng: &mut Rng) {
    take_entry(world, vi, 0);
    world.reap(vi, rng.usize(..2), rng.bool().then(|| rng.u64(..3)));
}

pub fn disconnect(world: &World, vi: usize, _: &mut Rng) {
    ok!(VipDisconnect(world.vis[vi].it.raw()), VIP_INVALID_PARAMETER);
}

fn try_to_end(end: unsafe extern "C" fn(VIP_PVOID) -> VIP_RETURN, handle: VIP_PVOID) -> bool {
    succeeds!(end(handle), VIP_INVALID_PARAMETER | VIP_INVALID_STATE | VIP_ERROR_RESOURCE)
}

fn destroy(world: &World, vi: usize, _: &mut Rng) {
    world.vis[vi].it.end(|vi| try_to_end(VipDestroyVi, vi));
}

fn tear_down(world: &World, vi: usize, rng: &mut Rng) {
    disconnect(world, vi, rng);
    world.drain(vi);
    destroy(world, vi, rng);
}

fn end_shared(world: &World, vi: usize, rng: &mut Rng) {
    let site = world.site(vi);
    [vi, vi ^ 2].into_iter().for_each(|vi| tear_down(world, vi, rng));
    site.cq.end(|cq| try_to_end(VipDestroyCQ, cq));
    site.reclaim_all();
    site.srq.end(|srq| try_to_end(VipxDestroySrq, srq));
}

fn close(world: &World, vi: usize, _: &mut Rng) {
    CLOSED.add(world.close(vi));
}

/// Takes and drops counts on a CQ and a shared receive queue that others may be destroying.
fn create(world: &World, vi: usize, _: &mut Rng) {
    let (Site { nic, ptag, cq, srq, .. }, mut made) = (world.site(vi), VIP_PVOID::default());
    let attributes = &mut vi_attributes(world.vis[vi].level, *ptag);
    if succeeds!(
        VipxCreateViWithSrq(nic.raw(), attributes, cq.raw(), cq.raw(), srq.raw(), &mut made),
        VIP_INVALID_PARAMETER
    ) {
        assert!(cq.is_alive() && srq.is_alive(), "a queue was destroyed while a VI used it");
        ok!(VipDestroyVi(made), VIP_INVALID_PARAMETER);
    }
}

fn resize(world: &World, vi: usize, rng: &mut Rng) {
    ok!(VipResizeCQ(world.site(vi).cq.raw(), rng.u64(1..99)), VIP_INVALID_PARAMETER);
}

fn ask_for_event(world: &World, index: usize, rng: &mut Rng) {
    let (vi, side) = (&world.vis[index], rng.usize(..2));
    let (event, of) = match vi.has_cq[side] {
        true => (VipxCQEventFd as unsafe extern "C" fn(_, _) -> _, &world.site(index).cq),
        false => ([VipxSendEventFd, VipxRecvEventFd][side], &vi.it),
    };
    ok!(event(of.raw(), &mut 0), VIP_INVALID_PARAMETER);
}

fn set_attributes(world: &World, index: usize, rng: &mut Rng) {
    let vi = &world.vis[index];
    let mut attributes = vi_attributes(vi.level, world.site(index).ptag);
    attributes.EnableRdmaWrite = (rng.u8(..4) != 0).into();
    ok!(VipSetViAttributes(vi.it.raw(), &mut attributes));
}

/// The audit finds the poison untouched, and no read may bring any back.
fn revoke(world: &World, index: usize, _: &mut Rng) {
    let vi = &world.vis[index];
    if REVOKED.add(vi.target.deregister()) {
        assert!(!vi.is_revoked.swap(true, SeqCst), "a region was deregistered twice");
        assert!(vi.target.holds(0, &TEXT[..LONGEST]), "an RDMA write was damaged");
        vi.target.write(0, &POISON);
    }
}

fn request(world: &World, index: usize, rng: &mut Rng) {
    let (vi, to) = (&world.vis[index & !1], world.vis[index | 1].address.input());
    let (from, timeout) = (vi.address.input(), rng.u64(1..25));
    is_connected(code!(
        VipConnectRequest(vi.it.raw(), from, to, timeout, &mut Default::default()),
        _
    ));
}

fn accept(world: &World, index: usize, rng: &mut Rng) {
    let (vi, nic, timeout) = (&world.vis[index | 1], world.site(1).nic.raw(), rng.u64(..25));
    let (mut from, (mut attributes, mut conn)) = (vi.address, Default::default());
    let found = succeeds!(
        VipConnectWait(nic, vi.address.input(), timeout, from.raw(), &mut attributes, &mut conn),
        VIP_TIMEOUT | VIP_INVALID_PARAMETER
    );
    if found && (rng.u8(..6) == 0 || !is_connected(code!(VipConnectAccept(conn, vi.it.raw()), _))) {
        ok!(VipConnectReject(conn), VIP_INVALID_PARAMETER);
    }
}

pub fn start_peer_request(world: &World, vi: usize, timeout: VIP_ULONG) -> bool {
    let [ours, theirs] = [vi, vi ^ 1].map(|vi| world.vis[vi].address.input());
    succeeds!(
        VipConnectPeerRequest(world.vis[vi].it.raw(), ours, theirs, timeout),
        VIP_INVALID_PARAMETER | VIP_INVALID_STATE
    )
}

fn request_peer(world: &World, vi: usize, rng: &mut Rng) {
    // Some are patient, so that a slow machine connects too.
    let limit = if rng.u8(..8) == 0 { 1000 } else { 25 };
    start_peer_request(world, vi ^ 1, rng.u64(1..limit));
    if start_peer_request(world, vi, rng.u64(1..limit)) {
        is_connected(code!(VipConnectPeerWait(world.vis[vi].it.raw(), &mut Default::default()), _));
    }
}

/// The absence is short, as the partner of a VI that goes meanwhile waits it out.
fn suspend(world: &World, vi: usize, rng: &mut Rng) {
    if succeeds!(
        VipxSuspend(rng.u64(..50), 60),
        VIP_ERROR_RESOURCE | VIP_INVALID_STATE | VIP_TIMEOUT
    ) {
        SUSPENDED.add(true);
        resume(world, vi, rng);
    }
}

fn resume(_: &World, _: usize, _: &mut Rng) {
    ok!(VipxResume(), VIP_INVALID_STATE);
}

fn reopen(_: &World, _: usize, _: &mut Rng) {
    let mut nic = VIP_PVOID::default();
    if succeeds!(VipOpenNic(c"nic0".as_ptr(), &mut nic), VIP_INVALID_STATE) {
        ok!(VipCloseNic(nic));
    }
}
