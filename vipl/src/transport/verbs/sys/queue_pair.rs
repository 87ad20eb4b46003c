//! Queue pairs, and the requests that are posted to them.

use std::ffi::c_int;
use std::mem::zeroed;
use std::sync::Arc;
use std::{io, ptr};

use rdma_sys::*;

use super::{Domain, Owned, Rights, api, checked};
use crate::os::span::Span;
use crate::transport::direct::VerbsAddress;

/// The way from a local port to a peer's.
#[derive(Clone, Copy)]
pub(crate) struct Path {
    pub(crate) port: u8,
    pub(crate) gid_index: u8,
    pub(crate) own: VerbsAddress,
    pub(crate) peer: VerbsAddress,
}

#[derive(Clone, Copy)]
pub(crate) enum Verb {
    Send { immediate: u32 },
    Write { address: usize, key: u32 },
    Read { address: usize, key: u32 },
}

#[derive(Clone, Copy)]
pub(crate) struct Work {
    pub(crate) verb: Verb,
    pub(crate) local: Span,
    /// `None` if the bytes are short enough to be copied into the request.
    pub(crate) local_key: Option<u32>,
    pub(crate) id: u64,
    pub(crate) is_signalled: bool,
}

pub(crate) struct QueuePair {
    pub(crate) number: u32,
    pub(crate) inline_limit: usize,
    qp: Owned<ibv_qp>,
    _domain: Arc<Domain>,
}

impl Domain {
    /// Makes a reliable-connected queue pair. Only a target of direct access lets its peer read.
    /// Any lets it write, which the probe of a new connection does with no bytes.
    pub(crate) fn queue_pair(
        self: &Arc<Self>,
        port: u8,
        depths: [usize; 2],
        is_target: bool,
    ) -> io::Result<QueuePair> {
        use ibv_qp_attr_mask as mask;
        // SAFETY: all-zero is valid for both structures, and the objects named in them are live.
        unsafe {
            let mut wanted: ibv_qp_init_attr = zeroed();
            (wanted.send_cq, wanted.recv_cq, wanted.qp_type) =
                (self.cq.raw(), self.cq.raw(), ibv_qp_type::IBV_QPT_RC);
            let mut create = |max_inline_data| {
                wanted.cap = ibv_qp_cap {
                    max_send_wr: depths[0] as u32,
                    max_recv_wr: depths[1] as u32,
                    max_send_sge: 1,
                    max_recv_sge: 1,
                    max_inline_data,
                };
                Owned::new((api().ibv_create_qp)(self.pd.raw(), &mut wanted), api().ibv_destroy_qp)
                    .map(|qp| (qp, max_inline_data as usize))
            };
            let (qp, inline_limit) = create(220).or_else(|_| create(32))?;
            let mut attributes: ibv_qp_attr = zeroed();
            (attributes.qp_state, attributes.port_num) = (ibv_qp_state::IBV_QPS_INIT, port);
            attributes.qp_access_flags =
                Rights { remote_write: true, remote_read: is_target, ..Rights::default() }.bits();
            let fields = mask::IBV_QP_STATE
                | mask::IBV_QP_PKEY_INDEX
                | mask::IBV_QP_PORT
                | mask::IBV_QP_ACCESS_FLAGS;
            checked((api().ibv_modify_qp)(qp.raw(), &mut attributes, fields.0 as c_int))?;
            Ok(QueuePair { number: (*qp.raw()).qp_num, inline_limit, qp, _domain: self.clone() })
        }
    }
}

impl QueuePair {
    pub(crate) fn connect(&self, path: &Path, peer_number: u32) -> io::Result<()> {
        use ibv_qp_attr_mask as mask;
        // SAFETY: all-zero is valid for the structure.
        let mut attributes: ibv_qp_attr = unsafe { zeroed() };
        (attributes.path_mtu, attributes.dest_qp_num) =
            (path.own.mtu.min(path.peer.mtu).into(), peer_number);
        attributes.max_rd_atomic = path.own.reads.min(path.peer.reads);
        attributes.max_dest_rd_atomic = attributes.max_rd_atomic;
        // Each try waits about half a second, and Soft-RoCE takes 7 retries to mean no limit. A
        // receive is only ever briefly missing.
        (
            attributes.timeout,
            attributes.retry_cnt,
            attributes.rnr_retry,
            attributes.min_rnr_timer,
        ) = (17, 6, 7, 12);
        let route = &mut attributes.ah_attr;
        (route.port_num, route.dlid, route.is_global) =
            (path.port, path.peer.lid.get() as u16, path.own.is_ethernet);
        (route.grh.dgid, route.grh.sgid_index, route.grh.hop_limit) =
            (ibv_gid { raw: path.peer.gid }, path.gid_index, 64);
        let receiving = mask::IBV_QP_AV
            | mask::IBV_QP_PATH_MTU
            | mask::IBV_QP_DEST_QPN
            | mask::IBV_QP_RQ_PSN
            | mask::IBV_QP_MAX_DEST_RD_ATOMIC
            | mask::IBV_QP_MIN_RNR_TIMER;
        let sending = mask::IBV_QP_TIMEOUT
            | mask::IBV_QP_RETRY_CNT
            | mask::IBV_QP_RNR_RETRY
            | mask::IBV_QP_SQ_PSN
            | mask::IBV_QP_MAX_QP_RD_ATOMIC;
        [(ibv_qp_state::IBV_QPS_RTR, receiving), (ibv_qp_state::IBV_QPS_RTS, sending)]
            .into_iter()
            .try_for_each(|(state, fields)| {
                attributes.qp_state = state;
                // SAFETY: the queue pair is live.
                checked(unsafe {
                    (api().ibv_modify_qp)(
                        self.qp.raw(),
                        &mut attributes,
                        (fields | mask::IBV_QP_STATE).0 as c_int,
                    )
                })
            })
    }

    /// Posts a chain of requests with one call.
    ///
    /// # Safety
    /// Each local span is valid until its request ends, or if it has no key, for this call.
    #[inline]
    pub(crate) unsafe fn post<const MOST: usize>(&self, chain: &[Work]) -> io::Result<()> {
        // SAFETY: all-zero is valid for both structures.
        let (mut requests, mut pieces): ([ibv_send_wr; MOST], [ibv_sge; MOST]) =
            unsafe { (zeroed(), zeroed()) };
        let (first, first_piece) = (requests[..chain.len()].as_mut_ptr(), pieces.as_mut_ptr());
        for (index, work) in chain.iter().enumerate() {
            // SAFETY: the arrays are at least as long as the chain.
            let (request, piece) =
                unsafe { (&mut *first.add(index), &mut *first_piece.add(index)) };
            *piece = ibv_sge {
                addr: work.local.address as u64,
                length: work.local.len as u32,
                lkey: work.local_key.unwrap_or(0),
            };
            (request.wr_id, request.sg_list, request.num_sge) =
                (work.id, first_piece.wrapping_add(index), (work.local.len != 0).into());
            request.next = if index + 1 < chain.len() {
                first.wrapping_add(index + 1)
            } else {
                ptr::null_mut()
            };
            request.send_flags =
                if work.is_signalled { ibv_send_flags::IBV_SEND_SIGNALED.0 } else { 0 }
                    | if work.local_key.is_none() { ibv_send_flags::IBV_SEND_INLINE.0 } else { 0 };
            request.opcode = match work.verb {
                Verb::Send { .. } => ibv_wr_opcode::IBV_WR_SEND_WITH_IMM,
                Verb::Write { .. } => ibv_wr_opcode::IBV_WR_RDMA_WRITE,
                Verb::Read { .. } => ibv_wr_opcode::IBV_WR_RDMA_READ,
            };
            match work.verb {
                Verb::Send { immediate } => {
                    request.imm_data_invalidated_rkey_union.imm_data = immediate.to_be()
                }
                Verb::Write { address, key } | Verb::Read { address, key } => {
                    request.wr.rdma = rdma_t { remote_addr: address as u64, rkey: key }
                }
            }
        }
        // SAFETY: the chain is whole, and the caller vouches for the memory.
        checked(unsafe { ibv_post_send(self.qp.raw(), first, &mut ptr::null_mut()) })
    }

    /// # Safety
    /// The span may be written until the receive ends.
    #[inline]
    pub(crate) unsafe fn post_receive(
        &self,
        id: u64,
        span: Span,
        local_key: u32,
    ) -> io::Result<()> {
        let mut piece =
            ibv_sge { addr: span.address as u64, length: span.len as u32, lkey: local_key };
        let mut request =
            ibv_recv_wr { wr_id: id, next: ptr::null_mut(), sg_list: &mut piece, num_sge: 1 };
        // SAFETY: as the caller promises.
        checked(unsafe { ibv_post_recv(self.qp.raw(), &mut request, &mut ptr::null_mut()) })
    }
}
