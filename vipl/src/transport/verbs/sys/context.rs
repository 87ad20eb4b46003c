//! An open device: its limits, its ports and its events.

use std::ffi::CStr;
use std::io;
use std::mem::{MaybeUninit, zeroed};
use std::os::fd::{AsFd, BorrowedFd};
use std::ptr::NonNull;
use std::sync::Arc;
use std::sync::atomic::AtomicU32;

use rdma_sys::*;

use super::library::{Commands, ForkSafety, Owned, api, checked, fork_safety, is_installed};
use crate::os::caller::uncancelled;
use crate::os::fork::{ForeignFd, above_standard_fds};
use crate::os::socket::would_block;

/// The most that the device says it can do.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Limits {
    pub(crate) queue_depth: usize,
    pub(crate) segments: usize,
    pub(crate) cq_entries: usize,
    /// RDMA reads in flight on a queue pair, in either direction.
    pub(crate) reads: u8,
}

/// What a port can do now.
#[derive(Clone, Copy, Debug)]
pub(crate) struct PortAttributes {
    pub(crate) is_active: bool,
    /// As `enum ibv_mtu`.
    pub(crate) mtu: u8,
    pub(crate) lid: u16,
    pub(crate) needs_global_header: bool,
    pub(crate) longest_message: u32,
}

/// The gravest of a device's events. A fault of one queue pair also shows in its completions.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum DeviceEvent {
    None,
    /// A port's state, addresses or partitions are not as they were.
    PortChanged,
    Failed,
}

pub(crate) struct Context {
    pub(crate) limits: Limits,
    /// The most inline data that is worth asking for. No query tells it.
    pub(super) inline_limit: AtomicU32,
    pub(super) is_soft_roce: bool,
    /// Its posts are `write`s, which are cancellation points.
    pub(super) is_software: bool,
    events: ForeignFd,
    pub(super) context: Owned<ibv_context>,
}

const SOFT_ROCE_VENDOR: u32 = 0xff_ffff;

const NO_DRIVER: &str = "libibverbs has no driver for it; install ibverbs-providers";

const NOT_FORK_SAFE: &str = "a fork could take its queues from this process, as the kernel is \
                             old and ibv_fork_init has failed; set RDMAV_FORK_SAFE=1";

fn open_device(name: &str) -> io::Result<NonNull<ibv_context>> {
    if !is_installed() {
        return Err(io::ErrorKind::Unsupported.into());
    }
    if fork_safety() == ForkSafety::Unsafe {
        return Err(io::Error::other(NOT_FORK_SAFE));
    }
    let mut count = 0;
    // SAFETY: the list has `count` devices, and is freed after its last use.
    unsafe {
        let list = NonNull::new((api().ibv_get_device_list)(&mut count))
            .ok_or_else(|| why_unlisted(io::Error::last_os_error()))?;
        let mut devices = (0..count as usize).map(|index| list.add(index).read());
        let device = devices.find(|&device| {
            CStr::from_ptr((api().ibv_get_device_name)(device)).to_bytes() == name.as_bytes()
        });
        let context = match device {
            Some(device) => {
                NonNull::new((api().ibv_open_device)(device)).ok_or_else(io::Error::last_os_error)
            }
            None => Err(why_unlisted(io::Error::other(NO_DRIVER))),
        };
        (api().ibv_free_device_list)(list.as_ptr());
        context
    }
}

/// Takes charge of a context that has just been opened, and gives it with its fd for events.
fn adopt(context: NonNull<ibv_context>) -> io::Result<(Owned<ibv_context>, ForeignFd)> {
    let (raw, close) = (context.as_ptr(), api().ibv_close_device);
    // SAFETY: libibverbs and its providers read both numbers from these fields at each use.
    unsafe {
        let commands = match ForeignFd::adopt(&mut (*raw).cmd_fd) {
            Ok(fd) => Commands(Arc::new(fd)),
            Err(error) => {
                close(raw);
                return Err(error);
            }
        };
        let context = commands.create(|| raw, close)?;
        let events =
            ForeignFd::adopt(&mut (*raw).async_fd).inspect_err(|_| commands.0.hand_back())?;
        Ok((context, events))
    }
}

/// libibverbs silently leaves out a device whose files or provider it could not open.
fn why_unlisted(otherwise: io::Error) -> io::Error {
    if crate::os::poller::has_spare_fds() {
        otherwise
    } else {
        io::Error::from_raw_os_error(libc::EMFILE)
    }
}

impl Context {
    pub(crate) fn open(name: &str, is_software: bool) -> io::Result<Self> {
        let opened = || adopt(above_standard_fds(|| open_device(name))?);
        let (context, events) = uncancelled(opened)?;
        let mut opened = Self {
            limits: Limits::default(),
            inline_limit: u32::MAX.into(),
            is_soft_roce: false,
            is_software,
            events,
            context,
        };
        // SAFETY: all-zero is valid for the structure, and the context is live.
        let device = unsafe {
            let mut device: ibv_device_attr = zeroed();
            checked((api().ibv_query_device)(opened.context.raw(), &mut device))?;
            device
        };
        let count = |limit: i32| usize::try_from(limit).unwrap_or(0);
        opened.limits = Limits {
            queue_depth: count(device.max_qp_wr),
            segments: count(device.max_sge),
            cq_entries: count(device.max_cqe),
            reads: device.max_qp_rd_atom.min(device.max_qp_init_rd_atom).clamp(0, 16) as u8,
        };
        opened.is_soft_roce = device.vendor_id == SOFT_ROCE_VENDOR;
        Ok(opened)
    }

    /// The device's node.
    pub(crate) fn file(&self) -> BorrowedFd<'_> {
        self.context.commands.0.as_fd()
    }

    pub(crate) fn port(&self, number: u8) -> io::Result<PortAttributes> {
        /// `IBV_QPF_GRH_REQUIRED`.
        const NEEDS_GLOBAL_HEADER: u8 = 1;
        // SAFETY: all-zero is valid for the structure, of which the older one is a prefix.
        let port = unsafe {
            let mut port: ibv_port_attr = zeroed();
            let query =
                || (api().ibv_query_port)(self.context.raw(), number, (&raw mut port).cast());
            checked(self.context.commands.call(query)?)?;
            port
        };
        Ok(PortAttributes {
            is_active: port.state == ibv_port_state::IBV_PORT_ACTIVE,
            mtu: port.active_mtu as u8,
            lid: port.lid,
            needs_global_header: port.flags & NEEDS_GLOBAL_HEADER != 0,
            // Some drivers leave it unset.
            longest_message: if port.max_msg_sz == 0 { 1 << 30 } else { port.max_msg_sz },
        })
    }

    /// Reads the pending events.
    pub(crate) fn take_events(&self) -> DeviceEvent {
        use ibv_event_type::*;
        const FAILURES: [u32; 2] = [IBV_EVENT_DEVICE_FATAL as u32, IBV_EVENT_CQ_ERR as u32];
        const CHANGES: [u32; 4] = [
            IBV_EVENT_PORT_ACTIVE as u32,
            IBV_EVENT_PORT_ERR as u32,
            IBV_EVENT_GID_CHANGE as u32,
            IBV_EVENT_PKEY_CHANGE as u32,
        ];
        if !self.events.check() {
            return DeviceEvent::Failed;
        }
        let mut gravest = DeviceEvent::None;
        loop {
            let mut event = MaybeUninit::<ibv_async_event>::zeroed();
            // SAFETY: the event is written before it is read. Its type is read as a number, since a
            // newer library may know more of them.
            let kind = unsafe {
                if (api().ibv_get_async_event)(self.context.raw(), event.as_mut_ptr()) != 0 {
                    let is_drained = would_block(&io::Error::last_os_error());
                    return if is_drained { gravest } else { DeviceEvent::Failed };
                }
                let kind = (&raw const (*event.as_ptr()).event_type).cast::<u32>().read();
                (api().ibv_ack_async_event)(event.as_mut_ptr());
                kind
            };
            if FAILURES.contains(&kind) {
                gravest = DeviceEvent::Failed;
            } else if CHANGES.contains(&kind) {
                gravest = gravest.max(DeviceEvent::PortChanged);
            }
        }
    }
}

impl Drop for Context {
    fn drop(&mut self) {
        // If the program has closed either fd, this keeps libibverbs from closing both.
        self.events.check();
        self.events.hand_back();
        self.context.commands.0.hand_back();
    }
}

impl AsFd for Context {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.events.as_fd()
    }
}
