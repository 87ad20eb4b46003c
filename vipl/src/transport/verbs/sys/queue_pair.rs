//! Reliable-connected queue pairs, and the requests that are posted to them.

use std::ffi::c_int;
use std::mem::{MaybeUninit, zeroed};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::{io, ptr};

use rdma_sys::{ibv_qp_attr_mask as mask, *};

use super::completion::Cq;
use super::library::{Owned, api, checked};
use super::memory::{Pd, Rights, Segment};

/// A device refuses more than it has, and does not say how much that is. These suit mlx5 and qedr,
/// then irdma, bnxt_re and erdma, and then the first irdma.
const INLINE_SIZES: [u32; 3] = [220, 96, 48];

/// The most segments in one send.
pub(crate) const MAX_SEGMENTS: usize = 4;

/// The most requests, and the most receives, that are posted with one call.
const CHAIN: usize = 16;
const RECEIVE_CHAIN: usize = 18;

/// What a queue pair holds.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Capacity {
    pub(crate) sends: usize,
    pub(crate) receives: usize,
    /// In one send. A receive has one.
    pub(crate) segments: usize,
}

/// The way from a local port to a peer's.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Path {
    pub(crate) port: u8,
    pub(crate) gid_index: u8,
    pub(crate) pkey_index: u16,
    pub(crate) service_level: u8,
    pub(crate) traffic_class: u8,
    pub(crate) peer_lid: u16,
    pub(crate) peer_gid: [u8; 16],
    pub(crate) has_global_header: bool,
    /// As `enum ibv_mtu`.
    pub(crate) mtu: u8,
    pub(crate) reads: u8,
    pub(crate) longest_message: usize,
    /// The first packet sequence numbers: ours, and the peer's.
    pub(crate) psn: [u32; 2],
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Verb {
    Send,
    SendWithImmediate(u32),
    Write { address: u64, key: u32 },
    Read { address: u64, key: u32 },
}

impl Verb {
    /// The same, that many bytes further on in the peer's memory.
    #[inline]
    pub(crate) fn skip(mut self, count: usize) -> Self {
        if let Self::Write { address, .. } | Self::Read { address, .. } = &mut self {
            *address = address.wrapping_add(count as u64);
        }
        self
    }
}

#[derive(Clone, Copy)]
pub(crate) struct Request<'a> {
    pub(crate) id: u64,
    pub(crate) verb: Verb,
    pub(crate) local: &'a [Segment],
    /// The processor can read its segments at their addresses, and so copy them into the request.
    pub(crate) may_be_inline: bool,
    /// It waits for the reads before it.
    pub(crate) is_fenced: bool,
}

/// Once it is dropped, the device no longer touches memory for it.
pub(crate) struct QueuePair {
    pub(crate) number: u32,
    pub(crate) granted: Capacity,
    inline_limit: usize,
    is_software: bool,
    qp: Owned<ibv_qp>,
    pd: Arc<Pd>,
    _cq: Arc<Cq>,
}

impl QueuePair {
    /// It may be granted less than `wanted`, and is never taken to have more.
    pub(crate) fn new(pd: &Arc<Pd>, cq: &Arc<Cq>, wanted: Capacity) -> io::Result<Self> {
        let (limits, inline_limit) = (pd.context.limits, &pd.context.inline_limit);
        let create = |max_inline_data| {
            let asked = ibv_qp_cap {
                max_send_wr: wanted.sends.min(limits.queue_depth) as u32,
                max_recv_wr: wanted.receives.min(limits.queue_depth) as u32,
                max_send_sge: wanted.segments.min(limits.segments) as u32,
                max_recv_sge: 1,
                max_inline_data,
            };
            let mut attributes = ibv_qp_init_attr {
                qp_context: ptr::null_mut(),
                send_cq: cq.cq.raw(),
                recv_cq: cq.cq.raw(),
                srq: ptr::null_mut(),
                cap: asked,
                qp_type: ibv_qp_type::IBV_QPT_RC,
                sq_sig_all: 0,
            };
            // SAFETY: the objects that are named are live, and the result keeps them.
            let create = || unsafe { (api().ibv_create_qp)(pd.pd.raw(), &mut attributes) };
            let qp = pd.pd.commands.create(create, api().ibv_destroy_qp)?;
            let given = attributes.cap;
            inline_limit.store(max_inline_data, Relaxed);
            Ok(Self {
                // SAFETY: it has just been made.
                number: unsafe { (*qp.raw()).qp_num },
                granted: Capacity {
                    sends: asked.max_send_wr.min(given.max_send_wr) as usize,
                    receives: asked.max_recv_wr.min(given.max_recv_wr) as usize,
                    segments: asked.max_send_sge.min(given.max_send_sge) as usize,
                },
                inline_limit: max_inline_data.min(given.max_inline_data) as usize,
                is_software: pd.context.is_software,
                qp,
                pd: pd.clone(),
                _cq: cq.clone(),
            })
        };
        let mut sizes = INLINE_SIZES.into_iter().filter(|&size| size <= inline_limit.load(Relaxed));
        sizes.find_map(|size| create(size).ok()).map_or_else(|| create(0), Ok)
    }

    fn modify(&self, attributes: &mut ibv_qp_attr, fields: mask) -> io::Result<()> {
        // SAFETY: the queue pair is live.
        let mut modify =
            || unsafe { (api().ibv_modify_qp)(self.qp.raw(), attributes, fields.0 as c_int) };
        self.qp.commands.call(|| checked(modify()))?
    }

    /// Makes it ready to send. Only the rights of memory regions protect memory: bnxt_re, irdma and
    /// mana ignore some or all of the queue pair's own.
    pub(crate) fn connect(&self, path: &Path, peer: u32, rights: Rights) -> io::Result<()> {
        let mut attributes = ibv_qp_attr {
            port_num: path.port,
            pkey_index: path.pkey_index,
            qp_access_flags: (rights | Rights::LOCAL_WRITE).bits(),
            path_mtu: path.mtu.into(),
            dest_qp_num: peer,
            sq_psn: path.psn[0],
            rq_psn: path.psn[1],
            max_rd_atomic: path.reads,
            max_dest_rd_atomic: path.reads,
            // Each try waits about half a second, and Soft-RoCE takes 7 retries to mean no limit.
            timeout: 17,
            retry_cnt: 6,
            // A peer with no receive buffer is asked again every 0.64 ms, without limit.
            rnr_retry: 7,
            min_rnr_timer: 12,
            ah_attr: ibv_ah_attr {
                grh: ibv_global_route {
                    dgid: ibv_gid { raw: path.peer_gid },
                    flow_label: 0,
                    sgid_index: path.gid_index,
                    hop_limit: 64,
                    traffic_class: path.traffic_class,
                },
                dlid: path.peer_lid,
                sl: path.service_level,
                src_path_bits: 0,
                static_rate: 0,
                is_global: path.has_global_header.into(),
                port_num: path.port,
            },
            ..no_attributes()
        };
        let local = mask::IBV_QP_PKEY_INDEX | mask::IBV_QP_PORT | mask::IBV_QP_ACCESS_FLAGS;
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
        let steps = [
            (ibv_qp_state::IBV_QPS_INIT, local),
            (ibv_qp_state::IBV_QPS_RTR, receiving),
            (ibv_qp_state::IBV_QPS_RTS, sending),
        ];
        for (state, fields) in steps {
            attributes.qp_state = state;
            self.modify(&mut attributes, fields | mask::IBV_QP_STATE)?;
        }
        Ok(())
    }

    /// Has the peer's further RDMA refused, where the device obeys that.
    pub(crate) fn refuse_rdma(&self) {
        let _ = self.modify(&mut no_attributes(), mask::IBV_QP_ACCESS_FLAGS);
    }

    /// Ends all its work, by putting it in the error state.
    pub(crate) fn stop(&self) {
        let mut attributes = ibv_qp_attr { qp_state: ibv_qp_state::IBV_QPS_ERR, ..no_attributes() };
        let _ = self.modify(&mut attributes, mask::IBV_QP_STATE);
    }

    /// Whether the peer's RDMA writes become visible to the processor in their order.
    pub(crate) fn places_data_in_order(&self) -> bool {
        // Soft-RoCE makes no promise, but a processor copies each of its requests before the next.
        if self.pd.context.is_soft_roce {
            return cfg!(target_arch = "x86_64");
        }
        let Some(query) = api().ibv_query_qp_data_in_order else { return false };
        // SAFETY: the queue pair is live.
        let query = || unsafe { query(self.qp.raw(), ibv_wr_opcode::IBV_WR_RDMA_WRITE, 0) };
        self.qp.commands.call(query).is_ok_and(|answer| answer == 1)
    }

    /// Without a signal, a request that succeeds has no completion.
    ///
    /// # Safety
    /// Each segment is valid until the request ends.
    #[inline(always)]
    pub(crate) unsafe fn post(&self, request: &Request<'_>, is_signalled: bool) -> io::Result<()> {
        // SAFETY: all-zero is valid for the structure.
        let mut raw: ibv_send_wr = unsafe { zeroed() };
        self.encode(request, &mut raw);
        if is_signalled {
            raw.send_flags |= ibv_send_flags::IBV_SEND_SIGNALED.0;
        }
        // SAFETY: as the caller promises.
        unsafe { self.post_list(&mut raw) }
    }

    /// # Safety
    /// The list is whole, and each segment is valid until its request ends.
    #[inline(always)]
    unsafe fn post_list(&self, first: *mut ibv_send_wr) -> io::Result<()> {
        if self.is_software {
            // SAFETY: as the caller promises.
            return unsafe { self.post_by_system_call(first) };
        }
        // SAFETY: likewise.
        checked(unsafe { ibv_post_send(self.qp.raw(), first, &mut ptr::null_mut()) })
    }

    /// # Safety
    /// As for `post_list`.
    #[inline(never)]
    unsafe fn post_by_system_call(&self, first: *mut ibv_send_wr) -> io::Result<()> {
        // SAFETY: as the caller promises.
        let post = || unsafe { ibv_post_send(self.qp.raw(), first, &mut ptr::null_mut()) };
        checked(self.qp.commands.call_quickly(post)?)
    }

    /// The result points to the request's segments.
    #[inline(always)]
    fn encode(&self, request: &Request<'_>, raw: &mut ibv_send_wr) {
        (raw.wr_id, raw.num_sge) = (request.id, request.local.len() as c_int);
        raw.sg_list = request.local.as_ptr().cast_mut().cast();
        raw.opcode = match request.verb {
            Verb::Send => ibv_wr_opcode::IBV_WR_SEND,
            Verb::SendWithImmediate(immediate) => {
                raw.imm_data_invalidated_rkey_union.imm_data = immediate.to_be();
                ibv_wr_opcode::IBV_WR_SEND_WITH_IMM
            }
            Verb::Write { address, key } => {
                raw.wr.rdma = rdma_t { remote_addr: address, rkey: key };
                ibv_wr_opcode::IBV_WR_RDMA_WRITE
            }
            Verb::Read { address, key } => {
                raw.wr.rdma = rdma_t { remote_addr: address, rkey: key };
                ibv_wr_opcode::IBV_WR_RDMA_READ
            }
        };
        let is_inline = request.may_be_inline
            && matches!(request.local, [only] if only.span().len <= self.inline_limit);
        let flag = |is_set, flag: ibv_send_flags| if is_set { flag.0 } else { 0 };
        raw.send_flags = flag(request.is_fenced, ibv_send_flags::IBV_SEND_FENCE)
            | flag(is_inline, ibv_send_flags::IBV_SEND_INLINE);
    }

    /// Posts receives, each with its id, in one call.
    ///
    /// # Safety
    /// Each segment may be written until its receive ends.
    pub(crate) unsafe fn post_receives(
        &self,
        receives: impl IntoIterator<Item = (u64, Segment)>,
    ) -> io::Result<()> {
        let mut room = [const { MaybeUninit::<(ibv_recv_wr, Segment)>::uninit() }; RECEIVE_CHAIN];
        let (mut first, mut places) = (ptr::null_mut(), room.iter_mut());
        let mut link: *mut *mut ibv_recv_wr = &raw mut first;
        for (wr_id, into) in receives {
            let raw =
                ibv_recv_wr { wr_id, next: ptr::null_mut(), sg_list: ptr::null_mut(), num_sge: 1 };
            let place: *mut _ = places.next().expect("the chain fits").write((raw, into));
            // SAFETY: `link` is `first`, or in the receive before this one.
            unsafe {
                (*place).0.sg_list = (&raw mut (*place).1).cast();
                *link = &raw mut (*place).0;
                link = &raw mut (*place).0.next;
            }
        }
        // SAFETY: the chain is whole, and the caller vouches for the memory.
        checked(unsafe { ibv_post_recv(self.qp.raw(), first, &mut ptr::null_mut()) })
    }
}

/// Requests that are posted together, with one doorbell and one completion.
pub(crate) struct Chain {
    requests: Box<[(ibv_send_wr, [Segment; MAX_SEGMENTS]); CHAIN]>,
    len: usize,
}

// SAFETY: its pointers are set and used within `post`, and point only into itself.
unsafe impl Send for Chain {}

impl Chain {
    pub(crate) fn new() -> Self {
        // SAFETY: all-zero is valid for both structures.
        Self { requests: Box::new(unsafe { zeroed() }), len: 0 }
    }

    #[inline]
    pub(crate) fn is_full(&self) -> bool {
        self.len == CHAIN
    }

    #[inline(always)]
    pub(crate) fn push(&mut self, queue_pair: &QueuePair, request: &Request<'_>) {
        let (raw, segments) = &mut self.requests[self.len];
        queue_pair.encode(request, raw);
        segments[..request.local.len()].copy_from_slice(request.local);
        self.len += 1;
    }

    /// # Safety
    /// Each segment is valid until its request ends.
    #[inline(always)]
    pub(crate) unsafe fn post(&mut self, queue_pair: &QueuePair) -> io::Result<()> {
        // SAFETY: as the caller promises.
        if self.len == 0 { Ok(()) } else { unsafe { self.link_and_post(queue_pair) } }
    }

    /// # Safety
    /// As for `post`.
    #[inline(never)]
    unsafe fn link_and_post(&mut self, queue_pair: &QueuePair) -> io::Result<()> {
        let count = std::mem::take(&mut self.len);
        self.requests[count - 1].0.send_flags |= ibv_send_flags::IBV_SEND_SIGNALED.0;
        let mut next = ptr::null_mut();
        for (raw, segments) in self.requests[..count].iter_mut().rev() {
            (raw.next, raw.sg_list) = (next, segments.as_mut_ptr().cast());
            next = raw;
        }
        // SAFETY: the chain is whole, and the caller vouches for the memory.
        unsafe { queue_pair.post_list(next) }
    }
}

fn no_attributes() -> ibv_qp_attr {
    // SAFETY: all-zero is valid for the structure.
    unsafe { zeroed() }
}
