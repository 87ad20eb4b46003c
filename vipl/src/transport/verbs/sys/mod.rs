//! libibverbs, loaded at run time, behind owned types. No other module imports rdma-sys.
//!
//! Only its types and its inline data path are used, so the library has no link to libibverbs, and
//! still loads where that is not installed.

mod queue_pair;

use std::ffi::{CStr, c_char, c_int, c_uint, c_void};
use std::io;
use std::mem::zeroed;
use std::os::fd::{AsFd, BorrowedFd};
use std::ptr::{self, NonNull};
use std::sync::{Arc, OnceLock};

use rdma_sys::*;

pub(super) use self::queue_pair::{Path, QueuePair, Verb, Work};
use crate::os::caller::uncancelled;
use crate::os::fork::{above_standard_descriptors, close_in_child};
use crate::os::span::Span;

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
        if let Err(error) = checked(uncancelled(|| unsafe { (self.release)(self.raw()) })) {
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
    commands: Lent,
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
                above_standard_descriptors(|| {
                    Owned::new((api().ibv_open_device)(device), api().ibv_close_device)
                })
            });
            (api().ibv_free_device_list)(list.as_ptr());
            context.map(|context| Self {
                events: Lent::new((*context.raw()).async_fd),
                commands: Lent::new((*context.raw()).cmd_fd),
                context,
            })
        }
    }

    /// The device's node.
    pub(super) fn file(&self) -> BorrowedFd<'_> {
        self.commands.borrow()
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
                if uncancelled(|| {
                    (api().ibv_get_async_event)(self.context.raw(), event.as_mut_ptr())
                }) != 0
                {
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
            let channel = above_standard_descriptors(|| {
                Owned::new((api().ibv_create_comp_channel)(raw), api().ibv_destroy_comp_channel)
            })?;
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
                uncancelled(|| {
                    (api().ibv_reg_mr)(
                        self.pd.raw(),
                        span.pointer().cast(),
                        span.len,
                        rights.bits() as c_int,
                    )
                }),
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
        uncancelled(|| unsafe { ibv_req_notify_cq(self.cq.raw(), 0) });
    }

    /// Says whether there was an event. An error means that the device has failed.
    pub(super) fn take_event(&self) -> io::Result<bool> {
        let (mut cq, mut context) = (ptr::null_mut(), ptr::null_mut());
        // SAFETY: the channel is live, and each event is acknowledged at once.
        unsafe {
            if uncancelled(|| (api().ibv_get_cq_event)(self.channel.raw(), &mut cq, &mut context))
                != 0
            {
                return Some(io::Error::last_os_error())
                    .filter(|error| !crate::os::socket::would_block(error))
                    .map_or(Ok(false), Err);
            }
            (api().ibv_ack_cq_events)(cq, 1);
        }
        Ok(true)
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
