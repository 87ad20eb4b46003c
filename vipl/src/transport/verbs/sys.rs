//! libibverbs, loaded at run time, behind owned types. No other module imports rdma-sys.
//!
//! Only its types and its inline data path are used, so the library has no link to libibverbs, and
//! still loads where that is not installed.

use std::ffi::{CStr, c_char, c_int, c_uint, c_void};
use std::io;
use std::mem::zeroed;
use std::os::fd::{AsFd, BorrowedFd};
use std::ptr::{self, NonNull};
use std::sync::{Arc, OnceLock};

use rdma_sys::*;

use crate::os::fork::close_in_child;
use crate::os::span::Span;
use crate::transport::VerbsAddress;

macro_rules! functions {
    ($($name:ident($($argument:ty),*) $(-> $result:ty)?;)*) => {
        struct Functions {
            $($name: unsafe extern "C" fn($($argument),*) $(-> $result)?,)*
        }

        // Checks each signature against rdma-sys, and leaves no reference to the symbol.
        const _: fn() -> Functions = || Functions { $($name: rdma_sys::$name,)* };

        fn load() -> Option<Functions> {
            // SAFETY: the library is never unloaded, and each symbol has the type checked above.
            unsafe {
                let library = NonNull::new(libc::dlopen(c"libibverbs.so.1".as_ptr(), libc::RTLD_NOW))?;
                let find = |name: &str| NonNull::new(libc::dlsym(library.as_ptr(), name.as_ptr().cast()));
                Some(Functions {
                    $($name: std::mem::transmute::<NonNull<c_void>, unsafe extern "C" fn($($argument),*) $(-> $result)?>(
                        find(concat!(stringify!($name), "\0"))?,
                    ),)*
                })
            }
        }
    };
}

functions! {
    ibv_get_device_list(*mut c_int) -> *mut *mut ibv_device;
    ibv_free_device_list(*mut *mut ibv_device);
    ibv_get_device_name(*mut ibv_device) -> *const c_char;
    ibv_open_device(*mut ibv_device) -> *mut ibv_context;
    ibv_close_device(*mut ibv_context) -> c_int;
    ibv_query_device(*mut ibv_context, *mut ibv_device_attr) -> c_int;
    ibv_query_port(*mut ibv_context, u8, *mut _compat_ibv_port_attr) -> c_int;
    ibv_get_async_event(*mut ibv_context, *mut ibv_async_event) -> c_int;
    ibv_ack_async_event(*mut ibv_async_event);
    ibv_alloc_pd(*mut ibv_context) -> *mut ibv_pd;
    ibv_dealloc_pd(*mut ibv_pd) -> c_int;
    ibv_reg_mr(*mut ibv_pd, *mut c_void, usize, c_int) -> *mut ibv_mr;
    ibv_dereg_mr(*mut ibv_mr) -> c_int;
    ibv_create_comp_channel(*mut ibv_context) -> *mut ibv_comp_channel;
    ibv_destroy_comp_channel(*mut ibv_comp_channel) -> c_int;
    ibv_create_cq(*mut ibv_context, c_int, *mut c_void, *mut ibv_comp_channel, c_int) -> *mut ibv_cq;
    ibv_destroy_cq(*mut ibv_cq) -> c_int;
    ibv_get_cq_event(*mut ibv_comp_channel, *mut *mut ibv_cq, *mut *mut c_void) -> c_int;
    ibv_ack_cq_events(*mut ibv_cq, c_uint);
    ibv_create_qp(*mut ibv_pd, *mut ibv_qp_init_attr) -> *mut ibv_qp;
    ibv_modify_qp(*mut ibv_qp, *mut ibv_qp_attr, c_int) -> c_int;
    ibv_destroy_qp(*mut ibv_qp) -> c_int;
}

static FUNCTIONS: OnceLock<Option<Functions>> = OnceLock::new();

pub(super) fn is_installed() -> bool {
    FUNCTIONS.get_or_init(load).is_some()
}

fn api() -> &'static Functions {
    FUNCTIONS.get().and_then(Option::as_ref).expect("a context exists only if the library does")
}

fn checked(status: c_int) -> io::Result<()> {
    if status == 0 { Ok(()) } else { Err(io::Error::from_raw_os_error(status.abs())) }
}

/// A verbs object, and the call that releases it.
struct Owned<T> {
    object: NonNull<T>,
    release: unsafe extern "C" fn(*mut T) -> c_int,
}

// SAFETY: libibverbs is thread-safe.
unsafe impl<T> Send for Owned<T> {}
// SAFETY: likewise.
unsafe impl<T> Sync for Owned<T> {}

impl<T> Owned<T> {
    fn new(object: *mut T, release: unsafe extern "C" fn(*mut T) -> c_int) -> io::Result<Self> {
        Ok(Self { object: NonNull::new(object).ok_or_else(io::Error::last_os_error)?, release })
    }

    fn raw(&self) -> *mut T {
        self.object.as_ptr()
    }
}

impl<T> Drop for Owned<T> {
    fn drop(&mut self) {
        // SAFETY: each object holds what it was made from, so that is released after it.
        if let Err(error) = checked(unsafe { (self.release)(self.raw()) }) {
            // The kernel still holds the object and its pages, until the context is closed.
            tracing::info!("the RDMA device refused to release an object: {error}");
        }
    }
}

/// A descriptor of libibverbs. It does not block, and a forked child does not keep it.
struct Lent(c_int);

impl Lent {
    fn new(fd: c_int) -> Self {
        // SAFETY: this only sets a flag.
        unsafe {
            libc::fcntl(fd, libc::F_SETFL, libc::fcntl(fd, libc::F_GETFL) | libc::O_NONBLOCK)
        };
        close_in_child(fd, true);
        Self(fd)
    }

    fn borrow(&self) -> BorrowedFd<'_> {
        // SAFETY: this is dropped before the object that owns the descriptor.
        unsafe { BorrowedFd::borrow_raw(self.0) }
    }
}

impl Drop for Lent {
    fn drop(&mut self) {
        close_in_child(self.0, false);
    }
}

pub(super) struct Context {
    events: Lent,
    _commands: Lent,
    context: Owned<ibv_context>,
}

/// What a port can do now.
pub(super) struct PortState {
    pub(super) mtu: u8,
    pub(super) lid: u16,
    pub(super) reads: u8,
}

impl Context {
    pub(super) fn open(name: &str) -> io::Result<Self> {
        if !is_installed() {
            return Err(io::ErrorKind::Unsupported.into());
        }
        let mut count = 0;
        // SAFETY: the list has `count` devices, and is freed after its last use.
        unsafe {
            let list = NonNull::new((api().ibv_get_device_list)(&mut count))
                .ok_or_else(io::Error::last_os_error)?;
            let mut devices = (0..count as usize).map(|index| list.add(index).read());
            let device = devices.find(|&device| {
                CStr::from_ptr((api().ibv_get_device_name)(device)).to_bytes() == name.as_bytes()
            });
            let missing =
                || io::Error::other("libibverbs has no driver for it; install ibverbs-providers");
            let context = device.ok_or_else(missing).and_then(|device| {
                Owned::new((api().ibv_open_device)(device), api().ibv_close_device)
            });
            (api().ibv_free_device_list)(list.as_ptr());
            context.map(|context| Self {
                events: Lent::new((*context.raw()).async_fd),
                _commands: Lent::new((*context.raw()).cmd_fd),
                context,
            })
        }
    }

    pub(super) fn port(&self, number: u8) -> io::Result<PortState> {
        // SAFETY: all-zero is valid for both structures, and the older one is a prefix of the newer.
        unsafe {
            let (mut port, mut device): (ibv_port_attr, ibv_device_attr) = (zeroed(), zeroed());
            checked((api().ibv_query_port)(self.context.raw(), number, (&raw mut port).cast()))?;
            checked((api().ibv_query_device)(self.context.raw(), &mut device))?;
            let reads = device.max_qp_rd_atom.min(device.max_qp_init_rd_atom).clamp(1, 16);
            Ok(PortState { mtu: port.active_mtu as u8, lid: port.lid, reads: reads as u8 })
        }
    }

    /// Reads the pending events, and says whether the device is beyond use. A fault of one queue
    /// pair or port needs no action here, as it also shows in completions.
    pub(super) fn has_failed(&self) -> bool {
        let mut failed = false;
        loop {
            let mut event = std::mem::MaybeUninit::<ibv_async_event>::zeroed();
            // SAFETY: the event is written before it is read. Its type is read as a number, since a
            // newer library may know more of them.
            unsafe {
                if (api().ibv_get_async_event)(self.context.raw(), event.as_mut_ptr()) != 0 {
                    return failed || !crate::os::socket::would_block(&io::Error::last_os_error());
                }
                let kind = (&raw const (*event.as_ptr()).event_type).cast::<u32>().read();
                failed |= kind == ibv_event_type::IBV_EVENT_DEVICE_FATAL as u32
                    || kind == ibv_event_type::IBV_EVENT_CQ_ERR as u32;
                (api().ibv_ack_async_event)(event.as_mut_ptr());
            }
        }
    }
}

impl AsFd for Context {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.events.borrow()
    }
}

/// What one connection's queue pairs share: a protection domain, and a CQ with its channel. So a
/// key is of use on that connection alone.
pub(super) struct Domain {
    cq: Owned<ibv_cq>,
    events: Lent,
    channel: Owned<ibv_comp_channel>,
    pd: Owned<ibv_pd>,
    _context: Arc<Context>,
}

#[derive(Clone, Copy, Default)]
pub(super) struct Completion {
    pub(super) id: u64,
    pub(super) queue_pair: u32,
    pub(super) succeeded: bool,
    pub(super) len: u32,
    pub(super) immediate: u32,
}

/// What may be done to registered memory.
#[derive(Clone, Copy, Default)]
pub(super) struct Rights {
    pub(super) local_write: bool,
    pub(super) remote_write: bool,
    pub(super) remote_read: bool,
    pub(super) on_demand: bool,
}

impl Rights {
    fn bits(self) -> c_uint {
        let bit = |wanted: bool, flag: ibv_access_flags| if wanted { flag.0 } else { 0 };
        bit(self.local_write || self.remote_write, ibv_access_flags::IBV_ACCESS_LOCAL_WRITE)
            | bit(self.remote_write, ibv_access_flags::IBV_ACCESS_REMOTE_WRITE)
            | bit(self.remote_read, ibv_access_flags::IBV_ACCESS_REMOTE_READ)
            | bit(self.on_demand, ibv_access_flags::IBV_ACCESS_ON_DEMAND)
    }
}

pub(super) const POLL_BATCH: usize = 16;

impl Domain {
    pub(super) fn new(context: &Arc<Context>, entries: usize) -> io::Result<Arc<Self>> {
        let raw = context.context.raw();
        // SAFETY: each object is made from live ones, which the result keeps.
        unsafe {
            let pd = Owned::new((api().ibv_alloc_pd)(raw), api().ibv_dealloc_pd)?;
            let channel =
                Owned::new((api().ibv_create_comp_channel)(raw), api().ibv_destroy_comp_channel)?;
            let cq = Owned::new(
                (api().ibv_create_cq)(raw, entries as c_int, ptr::null_mut(), channel.raw(), 0),
                api().ibv_destroy_cq,
            )?;
            Ok(Arc::new(Self {
                cq,
                events: Lent::new((*channel.raw()).fd),
                channel,
                pd,
                _context: context.clone(),
            }))
        }
    }

    /// # Safety
    /// Until the result is dropped, the memory may be touched as `rights` allows.
    pub(super) unsafe fn register(
        self: &Arc<Self>,
        span: Span,
        rights: Rights,
    ) -> io::Result<Registration> {
        // SAFETY: as the caller promises.
        unsafe {
            let mr = Owned::new(
                (api().ibv_reg_mr)(
                    self.pd.raw(),
                    span.pointer().cast(),
                    span.len,
                    rights.bits() as c_int,
                ),
                api().ibv_dereg_mr,
            )?;
            Ok(Registration {
                local_key: (*mr.raw()).lkey,
                remote_key: (*mr.raw()).rkey,
                _mr: mr,
                _domain: self.clone(),
            })
        }
    }

    /// Takes a batch of completions, and says how many. An error means that the device has failed.
    #[inline]
    pub(super) fn poll(&self, into: &mut [Completion; POLL_BATCH]) -> io::Result<usize> {
        let mut raw = [const { std::mem::MaybeUninit::<ibv_wc>::uninit() }; POLL_BATCH];
        // SAFETY: only the entries that the library has written are read, and of a failed one only
        // the fields that are defined.
        unsafe {
            let count = usize::try_from(ibv_poll_cq(
                self.cq.raw(),
                POLL_BATCH as i32,
                raw.as_mut_ptr().cast(),
            ))
            .map_err(io::Error::other)?;
            for (entry, completion) in raw[..count].iter().map(|entry| entry.as_ptr()).zip(into) {
                let succeeded = (*entry).status == ibv_wc_status::IBV_WC_SUCCESS;
                *completion = Completion {
                    id: (*entry).wr_id,
                    queue_pair: (*entry).qp_num,
                    succeeded,
                    ..Completion::default()
                };
                if succeeded && (*entry).opcode == ibv_wc_opcode::IBV_WC_RECV {
                    (completion.len, completion.immediate) = (
                        (*entry).byte_len,
                        u32::from_be((*entry).imm_data_invalidated_rkey_union.imm_data),
                    );
                }
            }
            Ok(count)
        }
    }

    /// Has the next completion make the descriptor readable.
    pub(super) fn request_event(&self) {
        // SAFETY: the CQ is live.
        unsafe { ibv_req_notify_cq(self.cq.raw(), 0) };
    }

    /// Says whether there was an event. An error means that the device has failed.
    pub(super) fn take_event(&self) -> io::Result<bool> {
        let (mut cq, mut context) = (ptr::null_mut(), ptr::null_mut());
        // SAFETY: the channel is live, and each event is acknowledged at once.
        unsafe {
            if (api().ibv_get_cq_event)(self.channel.raw(), &mut cq, &mut context) != 0 {
                return Some(io::Error::last_os_error())
                    .filter(|error| !crate::os::socket::would_block(error))
                    .map_or(Ok(false), Err);
            }
            (api().ibv_ack_cq_events)(cq, 1);
        }
        Ok(true)
    }

    /// Makes a reliable-connected queue pair. Only a target of direct access lets its peer read.
    /// Any lets it write, which the probe of a new connection does with no bytes.
    pub(super) fn queue_pair(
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

impl AsFd for Domain {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.events.borrow()
    }
}

pub(super) struct Registration {
    pub(super) local_key: u32,
    pub(super) remote_key: u32,
    _mr: Owned<ibv_mr>,
    _domain: Arc<Domain>,
}

/// The way from a local port to a peer's.
#[derive(Clone, Copy)]
pub(super) struct Path {
    pub(super) port: u8,
    pub(super) gid_index: u8,
    pub(super) own: VerbsAddress,
    pub(super) peer: VerbsAddress,
}

#[derive(Clone, Copy)]
pub(super) enum Verb {
    Send { immediate: u32 },
    Write { address: usize, key: u32 },
    Read { address: usize, key: u32 },
}

#[derive(Clone, Copy)]
pub(super) struct Work {
    pub(super) verb: Verb,
    pub(super) local: Span,
    /// `None` if the bytes are short enough to be copied into the request.
    pub(super) local_key: Option<u32>,
    pub(super) id: u64,
    pub(super) is_signalled: bool,
}

pub(super) struct QueuePair {
    pub(super) number: u32,
    pub(super) inline_limit: usize,
    qp: Owned<ibv_qp>,
    _domain: Arc<Domain>,
}

impl QueuePair {
    pub(super) fn connect(&self, path: &Path, peer_number: u32) -> io::Result<()> {
        use ibv_qp_attr_mask as mask;
        // SAFETY: all-zero is valid for the structure.
        let mut attributes: ibv_qp_attr = unsafe { zeroed() };
        (attributes.path_mtu, attributes.dest_qp_num) =
            (path.own.mtu.min(path.peer.mtu).into(), peer_number);
        attributes.max_rd_atomic = path.own.reads.min(path.peer.reads);
        attributes.max_dest_rd_atomic = attributes.max_rd_atomic;
        // Each try waits about a quarter of a second. A receive is only ever briefly missing.
        (
            attributes.timeout,
            attributes.retry_cnt,
            attributes.rnr_retry,
            attributes.min_rnr_timer,
        ) = (16, 7, 7, 12);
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
    pub(super) unsafe fn post<const MOST: usize>(&self, chain: &[Work]) -> io::Result<()> {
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
    pub(super) unsafe fn post_receive(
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
