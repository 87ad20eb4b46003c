//! Creating a VI, and its attributes.

use crate::link::endpoint::Endpoint;
use crate::os::sync::back_off;
use crate::provider::cq::Cq;
use crate::provider::nic::{Nic, RefCount, Uses, ViEntry, check_limit};
use crate::provider::object::Object;
use crate::provider::srq::{Srq, SrqBinding};
use crate::provider::vi::{Vi, ViInfo, with_vi};
use crate::transport::await_peer;
use crate::via::attributes::{ViAttributes, ViState};
use crate::via::error::{Error, ErrorKind, Result};
use crate::via::handle::Handle;
use crate::via::limits::MAX_VIS;
use crate::via::tables::pins::Pins;

/// What a VI's work queues are bound to, for life. Each may be null.
#[derive(Clone, Copy, Debug, Default)]
pub struct ViQueues {
    /// The CQ of the send queue.
    pub send_cq: Handle,
    /// The CQ of the receive queue.
    pub recv_cq: Handle,
    /// The shared receive queue that it draws from.
    pub srq: Handle,
}

/// `VipCreateVi`.
pub fn create_vi(
    nic: Handle,
    attributes: ViAttributes,
    ptag: Handle,
    queues: ViQueues,
) -> Result<Handle> {
    let nic = Nic::find(nic)?;
    let mut tables = nic.tables()?;
    let cqs = [nic.optional_key::<Cq>(queues.send_cq)?, nic.optional_key::<Cq>(queues.recv_cq)?];
    let srq = nic.optional_key::<Srq>(queues.srq)?;
    attributes.validate()?;
    let uses = Uses { cqs, srq, ptag: nic.ptag_key(ptag)? };
    if srq.is_some_and(|srq| tables.srqs[srq].uses.ptag != uses.ptag) {
        return Err(other_tag_than_srq());
    }
    check_limit(tables.vis.len() + 1, MAX_VIS, "VIs")?;
    for key in cqs.into_iter().flatten() {
        let cq = &tables.cqs[key];
        // Both of the new VI's work queues may be bound to it.
        cq.object.lock().reserve_queues(cq.users + 2)?;
    }
    let make = |vi, owner| {
        let pins = Pins::new(vi, nic.context.nic, ptag);
        let mut endpoint = Endpoint::new(attributes, nic.context.leniency, pins);
        if srq.is_some() {
            endpoint.srq = Some(Box::new(SrqBinding { srq: queues.srq, vi }));
        }
        Vi::new(vi, owner, endpoint, [queues.send_cq, queues.recv_cq])
    };
    let entry = |vi| ViEntry { vi: Some(vi), uses, refs: RefCount::default() };
    let handle = nic.insert(&mut tables.vis, make, entry)?;
    tables.acquire(uses);
    Ok(handle)
}

fn other_tag_than_srq() -> Error {
    let why = "a VI must have the protection tag of its shared receive queue";
    Error::new(ErrorKind::InvalidPtag, why)
}

/// `VipQueryVi`.
pub fn query_vi(vi: Handle) -> Result<ViInfo> {
    with_vi(vi, |vi| vi.info())
}

/// A part of `query_vi` that allocates nothing.
pub(crate) fn vi_state(vi: Handle) -> Result<ViState> {
    with_vi(vi, |vi| vi.connection.state())
}

/// `VipSetViAttributes`. Unless the VI is idle, only the tag and the RDMA access may change.
pub fn set_vi_attributes(handle: Handle, attributes: ViAttributes, ptag: Handle) -> Result<()> {
    let (nic, key) = Nic::of::<Vi>(handle)?;
    // No lock is held while the VI's device finishes its transfers.
    let mut tries = 0;
    let (mut tables, mut vi) = loop {
        let (tables, mut vi) = (nic.tables()?, Vi::lock(handle)?);
        if vi.quiesce(None) {
            break (tables, vi);
        }
        drop((vi, tables));
        back_off(&mut tries);
    };
    attributes.validate()?;
    let old = tables.vis[key].uses;
    let uses = Uses { ptag: nic.ptag_key(ptag)?, ..old };
    if uses.srq.is_some() && uses.ptag != old.ptag {
        return Err(other_tag_than_srq());
    }
    if vi.connection.state() != ViState::Idle
        && (ViAttributes { access: attributes.access, ..vi.endpoint.attributes }) != attributes
    {
        return Err(Error::state(
            "only the tag and the RDMA enable bits can change while the VI is not idle",
        ));
    }
    tables.vis[key].uses = uses;
    tables.acquire(uses);
    tables.release(old);
    drop(tables);
    vi.unpin(None, |endpoint| {
        endpoint.attributes = attributes;
        endpoint.pins.set_ptag(ptag);
    });
    drop(vi);
    await_peer(|| Vi::find(handle).is_some_and(|mut vi| vi.has_active_copy()));
    Ok(())
}

/// Names one end of a connection, in a way that the other end can work out.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct ConnectionEnd([u8; 16], bool);

impl ConnectionEnd {
    /// The peer's end.
    pub fn other(self) -> Self {
        Self(self.0, !self.1)
    }
}

/// The VI's end of its connection, if it has one.
pub fn connection_end(vi: Handle) -> Option<ConnectionEnd> {
    let session = Vi::find(vi)?.connection.remote()?.peer.session;
    Some(ConnectionEnd(session.token, session.was_client))
}

/// `VipSetUserData`.
pub fn set_user_data(vi: Handle, data: usize) -> Result<()> {
    with_vi(vi, |vi| vi.user_data = data)
}

/// `VipGetUserData`.
pub fn user_data(vi: Handle) -> Result<usize> {
    with_vi(vi, |vi| vi.user_data)
}
