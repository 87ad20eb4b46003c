//! Creating a VI, and its attributes.

use super::cq::Cq;
use super::nic::{Nic, Object, ViEntry, count, too_many};
use super::ptag::ptag_key;
use super::srq::Srq;
use super::vi::{Vi, with_vi};
use crate::connect::address::Address;
use crate::link::endpoint::Endpoint;
use crate::transport::shm;
use crate::via::attributes::{Access, Transport, ViAttributes, ViState};
use crate::via::error::{Error, ErrorKind, Result};
use crate::via::handle::Handle;
use crate::via::limits::MAX_VIS;
use crate::via::pins::Pins;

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

/// Reads `VIP_VI_ATTRIBUTES`.
pub fn vi_attributes(
    level: u16,
    max_transfer_size: usize,
    qos: usize,
    access: Access,
) -> Result<ViAttributes> {
    ViAttributes::from_vipl(level, max_transfer_size, qos, access)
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
    let cq_key = |cq: Handle| (!cq.is_null()).then(|| Cq::key_in(&nic, cq)).transpose();
    let cqs = [cq_key(queues.send_cq)?, cq_key(queues.recv_cq)?];
    let srq = (!queues.srq.is_null()).then(|| Srq::key_in(&nic, queues.srq)).transpose()?;
    attributes.validate()?;
    let ptag_key = ptag_key(&nic, ptag)?;
    if srq.is_some_and(|srq| tables.srqs[srq].ptag != ptag_key) {
        return Err(other_tag_than_srq());
    }
    if tables.vis.len() == MAX_VIS {
        return Err(too_many("VIs", MAX_VIS));
    }
    let handle = Vi::register(&nic, tables.vis.vacant_key(), |handle, owner| {
        let mut endpoint =
            Endpoint::new(attributes, nic.strict, Pins::new(handle, nic.handle, ptag));
        endpoint.pool = srq.map(|_| Srq::tap(queues.srq, handle));
        Vi::new(handle, owner, endpoint, [queues.send_cq, queues.recv_cq])
    })?;
    tables.vis.insert(ViEntry {
        handle,
        cqs,
        srq,
        ptag: ptag_key,
        attempts: 0,
        blocked: 0,
        woken: 0,
    });
    cqs.into_iter().for_each(|cq| count(&mut tables.cqs, cq, 1));
    count(&mut tables.srqs, srq, 1);
    count(&mut tables.ptags, ptag_key, 1);
    Ok(handle)
}

fn other_tag_than_srq() -> Error {
    Error::new(
        ErrorKind::InvalidPtag,
        "a VI must have the protection tag of its shared receive queue",
    )
}

/// What `VipQueryVi` reports, and more.
#[derive(Clone, Debug)]
pub struct ViInfo {
    /// Its state.
    pub state: ViState,
    /// Its attributes.
    pub attributes: ViAttributes,
    /// Its protection tag.
    pub ptag: Handle,
    /// How many descriptors are on the send queue and on the receive queue, finished or not.
    pub depths: [usize; 2],
    /// What carries its connection, and whom to.
    pub connection: Option<(Transport, Address)>,
}

/// `VipQueryVi`.
pub fn query_vi(vi: Handle) -> Result<ViInfo> {
    with_vi(vi, |vi| vi.info())
}

/// A part of `query_vi` that allocates nothing.
pub(crate) fn vi_state(vi: Handle) -> Result<ViState> {
    with_vi(vi, |vi| vi.state)
}

impl Vi {
    pub(super) fn info(&self) -> ViInfo {
        ViInfo {
            state: self.state,
            attributes: self.endpoint.attributes,
            ptag: self.endpoint.pins.ptag(),
            depths: [self.endpoint.send.len(), self.endpoint.recv.len()],
            connection: self
                .connection
                .as_ref()
                .map(|(transport, peer)| (*transport, peer.address.clone())),
        }
    }
}

/// `VipSetViAttributes`. Unless the VI is idle, only the tag and the RDMA access may change.
pub fn set_vi_attributes(handle: Handle, attributes: ViAttributes, ptag: Handle) -> Result<()> {
    let owner = Vi::owner_of(handle)?;
    let mut tables = owner.nic.tables()?;
    let mut vi = Vi::lock(handle)?;
    attributes.validate()?;
    let key = ptag_key(&owner.nic, ptag)?;
    let entry = &mut tables.vis[owner.key];
    if entry.srq.is_some() && entry.ptag != key {
        return Err(other_tag_than_srq());
    }
    if vi.state != ViState::Idle
        && (ViAttributes { access: attributes.access, ..vi.endpoint.attributes }) != attributes
    {
        return Err(Error::state(
            "only the tag and the RDMA enable bits can change while the VI is not idle",
        ));
    }
    let old = std::mem::replace(&mut entry.ptag, key);
    count(&mut tables.ptags, key, 1);
    count(&mut tables.ptags, old, -1);
    drop(tables);
    let pinned = vi.endpoint.pins.handles();
    vi.unpin(None, |endpoint| {
        endpoint.attributes = attributes;
        endpoint.pins.set_ptag(ptag);
    });
    drop(vi);
    shm::await_active_copies(|touched| pinned.contains(&touched));
    Ok(())
}

/// `VipSetUserData`.
pub fn set_user_data(vi: Handle, data: usize) -> Result<()> {
    with_vi(vi, |vi| vi.user_data = data)
}

/// `VipGetUserData`.
pub fn user_data(vi: Handle) -> Result<usize> {
    with_vi(vi, |vi| vi.user_data)
}
