//! Reliable-connected queue pairs, and the requests that are posted to them.

use std::ffi::c_int;
use std::mem::zeroed;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::{io, ptr};

use rdma_sys::{ibv_qp_attr_mask as mask, *};

use super::completion::Cq;
use super::library::{Owned, api, checked};
use super::memory::{Pd, Rights, Segment, Srq};

/// A device refuses more than it has, and does not say how much that is. These suit mlx5 and qedr,
/// then irdma, bnxt_re and erdma, and then the first irdma.
const INLINE_SIZES: [u32; 3] = [220, 96, 48];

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
    Send { immediate: u32 },
    Write { address: usize, key: u32 },
    Read { address: usize, key: u32 },
}

#[derive(Clone, Copy)]
pub(crate) struct Request<'a> {
    pub(crate) id: u64,
    pub(crate) verb: Verb,
    pub(crate) local: &'a [Segment],
    pub(crate) is_signalled: bool,
    /// It waits for the reads before it.
    pub(crate) is_fenced: bool,
}

/// Once it is dropped, the device no longer touches memory for it.
pub(crate) struct QueuePair {
    pub(crate) number: u32,
    pub(crate) granted: Capacity,
    inline_limit: usize,
    qp: Owned<ibv_qp>,
    _parents: (Arc<Pd>, Arc<Cq>, Option<Arc<Srq>>),
}

impl QueuePair {
    /// It may be granted less than `wanted`, and is never taken to have more.
    pub(crate) fn new(
        pd: &Arc<Pd>,
        cq: &Arc<Cq>,
        srq: Option<&Arc<Srq>>,
        wanted: Capacity,
    ) -> io::Result<Self> {
        let (limits, inline_limit) = (pd.context.limits, &pd.context.inline_limit);
        let create = |max_inline_data| {
            let asked = ibv_qp_cap {
                max_send_wr: wanted.sends.min(limits.queue_depth) as u32,
                max_recv_wr: wanted.receives.min(limits.queue_depth) as u32,
                max_send_sge: wanted.segments.min(limits.segments) as u32,
                max_recv_sge: srq.is_none().into(),
                max_inline_data,
            };
            let mut attributes = ibv_qp_init_attr {
                qp_context: ptr::null_mut(),
                send_cq: cq.cq.raw(),
                recv_cq: cq.cq.raw(),
                srq: srq.map_or(ptr::null_mut(), |srq| srq.srq.raw()),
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
                qp,
                _parents: (pd.clone(), cq.clone(), srq.cloned()),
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
        steps.into_iter().try_for_each(|(state, fields)| {
            attributes.qp_state = state;
            self.modify(&mut attributes, fields | mask::IBV_QP_STATE)
        })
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

    /// Posts a chain of at most `MOST` requests with one call.
    ///
    /// # Safety
    /// Each segment is valid until its request ends.
    #[inline]
    pub(crate) unsafe fn post<'a, const MOST: usize>(
        &self,
        chain: impl IntoIterator<Item = Request<'a>>,
    ) -> io::Result<()> {
        let mut room = [const { std::mem::MaybeUninit::<ibv_send_wr>::uninit() }; MOST];
        let (mut first, mut places) = (ptr::null_mut(), room.iter_mut());
        let mut link: *mut *mut ibv_send_wr = &raw mut first;
        for request in chain {
            let place: *mut _ = places.next().expect("the chain fits").write(self.encode(&request));
            // SAFETY: `link` is `first`, or in the request before this one.
            unsafe {
                *link = place;
                link = &raw mut (*place).next;
            }
        }
        // SAFETY: the chain is whole, and the caller vouches for the memory.
        let post = || unsafe { ibv_post_send(self.qp.raw(), first, &mut ptr::null_mut()) };
        // On hfi1 and Soft-RoCE it is a `write`.
        checked(self.qp.commands.call_quickly(post)?)
    }

    #[inline]
    fn encode(&self, request: &Request<'_>) -> ibv_send_wr {
        // SAFETY: all-zero is valid for the structure.
        let mut raw: ibv_send_wr = unsafe { zeroed() };
        (raw.wr_id, raw.num_sge) = (request.id, request.local.len() as c_int);
        raw.sg_list = request.local.as_ptr().cast_mut().cast();
        raw.opcode = match request.verb {
            Verb::Send { immediate } => {
                raw.imm_data_invalidated_rkey_union.imm_data = immediate.to_be();
                ibv_wr_opcode::IBV_WR_SEND_WITH_IMM
            }
            Verb::Write { address, key } => {
                raw.wr.rdma = rdma_t { remote_addr: address as u64, rkey: key };
                ibv_wr_opcode::IBV_WR_RDMA_WRITE
            }
            Verb::Read { address, key } => {
                raw.wr.rdma = rdma_t { remote_addr: address as u64, rkey: key };
                ibv_wr_opcode::IBV_WR_RDMA_READ
            }
        };
        let is_inline = !matches!(request.verb, Verb::Read { .. })
            && matches!(request.local, [only] if only.span().len <= self.inline_limit);
        let flag = |is_set, flag: ibv_send_flags| if is_set { flag.0 } else { 0 };
        raw.send_flags = flag(request.is_signalled, ibv_send_flags::IBV_SEND_SIGNALED)
            | flag(request.is_fenced, ibv_send_flags::IBV_SEND_FENCE)
            | flag(is_inline, ibv_send_flags::IBV_SEND_INLINE);
        raw
    }

    /// # Safety
    /// The segment may be written until the receive ends.
    #[inline]
    pub(crate) unsafe fn post_receive(&self, id: u64, mut into: Segment) -> io::Result<()> {
        let mut request = into.as_receive(id);
        // SAFETY: as the caller promises.
        checked(unsafe { ibv_post_recv(self.qp.raw(), &mut request, &mut ptr::null_mut()) })
    }
}

fn no_attributes() -> ibv_qp_attr {
    // SAFETY: all-zero is valid for the structure.
    unsafe { zeroed() }
}
