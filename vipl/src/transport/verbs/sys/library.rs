//! Loads libibverbs at run time, and owns what it hands out.

use std::ffi::{c_char, c_int, c_uint, c_void};
use std::io;
use std::ptr::NonNull;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::{Acquire, Release};
use std::sync::{Arc, OnceLock};

use libloading::os::unix::{Library, RTLD_NOW};
use rdma_sys::*;

use crate::os::caller::uncancelled;
use crate::os::fork::ForeignFd;

macro_rules! functions {
    (
        $($name:ident($($argument:ty),*) $(-> $result:ty)?;)*
        [optional]
        $($optional:ident($($optional_argument:ty),*) -> $optional_result:ty;)*
    ) => {
        pub(super) struct Functions {
            $(pub(super) $name: unsafe extern "C" fn($($argument),*) $(-> $result)?,)*
            $(pub(super) $optional: Option<unsafe extern "C" fn($($optional_argument),*) -> $optional_result>,)*
        }

        // Checks each signature against rdma-sys, and leaves no reference to the symbol.
        const _: fn() -> Functions = || Functions { $($name: rdma_sys::$name,)* $($optional: None,)* };

        fn load() -> Option<Functions> {
            // SAFETY: the library is never unloaded, and each symbol has the type of its man page.
            unsafe {
                let library = Library::open(Some("libibverbs.so.1"), RTLD_NOW).ok()?;
                let library = std::mem::ManuallyDrop::new(library);
                Some(Functions {
                    $($name: *library.get(stringify!($name).as_bytes()).ok()?,)*
                    $($optional: library.get(stringify!($optional).as_bytes()).ok().map(|found| *found),)*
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
    // Older versions of libibverbs lack some of these.
    [optional]
    ibv_fork_init() -> c_int;
    ibv_is_fork_initialized() -> c_uint;
    ibv_reg_mr_iova(*mut ibv_pd, *mut c_void, usize, u64, c_int) -> *mut ibv_mr;
    ibv_query_qp_data_in_order(*mut ibv_qp, c_uint, u32) -> c_int;
}

static FUNCTIONS: OnceLock<Option<Functions>> = OnceLock::new();

pub(crate) fn is_installed() -> bool {
    // The load runs outside the cell's lock. A thread that holds the dynamic loader's lock may be
    // waiting for the cell.
    if FUNCTIONS.get().is_none() {
        let _ = FUNCTIONS.set(load());
    }
    matches!(FUNCTIONS.get(), Some(Some(_)))
}

/// Does all that takes the dynamic loader's lock.
pub(crate) fn preload() {
    const UNTRIED: u32 = 0;
    const DONE: u32 = u32::MAX;
    /// Any other value is the pid of the process that is loading. If that process forks meanwhile,
    /// its child may find libibverbs locked for good, and so must not try.
    static STATE: AtomicU32 = AtomicU32::new(UNTRIED);
    let own = std::process::id();
    let earlier = STATE.compare_exchange(UNTRIED, own, Acquire, Acquire).err();
    if earlier.is_none_or(|state| state == own) && is_installed() {
        // SAFETY: the list is freed unread. The first one loads the providers.
        unsafe {
            if let Some(list) = NonNull::new((api().ibv_get_device_list)(std::ptr::null_mut())) {
                (api().ibv_free_device_list)(list.as_ptr());
            }
        }
        STATE.store(DONE, Release);
    }
}

pub(super) fn api() -> &'static Functions {
    FUNCTIONS.get().and_then(Option::as_ref).expect("a context exists only if the library does")
}

/// What a fork does to private pages that are pinned.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum ForkSafety {
    /// The child gets copies.
    CopiedByKernel,
    /// The program has asked libibverbs to keep them from the child.
    HiddenForProgram,
    /// We have asked for that, to protect the device's queues. The program does not expect its child
    /// to lack any of its own pages, so those are not pinned.
    HiddenForUs,
    /// The parent's next write moves it to new pages, and the device stays with the child's.
    Unsafe,
}

/// Makes forks safe for the queues that providers keep in the heap, where the kernel does not. That
/// works only before the first verbs object of the process exists.
pub(crate) fn fork_safety() -> ForkSafety {
    const IBV_FORK_ENABLED: c_uint = 1;
    const IBV_FORK_UNNEEDED: c_uint = 2;
    static FOUND: OnceLock<ForkSafety> = OnceLock::new();
    // SAFETY: neither call takes an argument.
    *FOUND.get_or_init(|| unsafe {
        match (api().ibv_is_fork_initialized.map(|status| status()), api().ibv_fork_init) {
            (Some(IBV_FORK_UNNEEDED), _) => ForkSafety::CopiedByKernel,
            (Some(IBV_FORK_ENABLED), _) => ForkSafety::HiddenForProgram,
            (_, Some(init)) if init() == 0 => ForkSafety::HiddenForUs,
            _ => ForkSafety::Unsafe,
        }
    })
}

/// Providers give an error's number, its negative, or -1 with `errno`.
#[inline]
pub(super) fn checked(status: c_int) -> io::Result<()> {
    match status {
        0 => Ok(()),
        -1 => Err(io::Error::last_os_error()),
        _ => Err(io::Error::from_raw_os_error(status.abs())),
    }
}

/// Says what failed, and what the user can do about it.
pub(crate) fn explain(what: &str, error: &io::Error) -> String {
    let cure = match error.raw_os_error() {
        Some(libc::ENOMEM | libc::EPERM) => Some("raise the limit on locked memory (ulimit -l)"),
        _ => crate::os::limits::cure(error),
    };
    cure.map_or_else(|| format!("{what}: {error}"), |cure| format!("{what}: {error}; {cure}"))
}

/// The fd through which libibverbs gives a device its commands. A program that closes all fds may
/// get that number for a file of its own, which libibverbs would then write to or close.
#[derive(Clone)]
pub(super) struct Commands(pub(super) Arc<ForeignFd>);

impl Commands {
    /// Makes a call into libibverbs, unless the program has closed the fd.
    pub(super) fn call<T>(&self, call: impl FnOnce() -> T) -> io::Result<T> {
        if self.0.check() { Ok(uncancelled(call)) } else { Err(closed()) }
    }

    /// Like `call`, for the data path. It makes no system call of its own, and so relies on an
    /// earlier call having noticed.
    #[inline]
    pub(super) fn call_quickly<T>(&self, call: impl FnOnce() -> T) -> io::Result<T> {
        if self.0.is_ours() { Ok(uncancelled(call)) } else { Err(closed()) }
    }

    pub(super) fn create<T>(
        &self,
        create: impl FnOnce() -> *mut T,
        release: unsafe extern "C" fn(*mut T) -> c_int,
    ) -> io::Result<Owned<T>> {
        let object =
            self.call(|| NonNull::new(create()).ok_or_else(io::Error::last_os_error))??;
        Ok(Owned { object, release, commands: self.clone() })
    }
}

#[cold]
fn closed() -> io::Error {
    io::Error::from_raw_os_error(libc::EBADF)
}

/// A verbs object, and the call that releases it.
pub(super) struct Owned<T> {
    object: NonNull<T>,
    release: unsafe extern "C" fn(*mut T) -> c_int,
    pub(super) commands: Commands,
}

// SAFETY: libibverbs is thread-safe.
unsafe impl<T> Send for Owned<T> {}
// SAFETY: likewise.
unsafe impl<T> Sync for Owned<T> {}

impl<T> Owned<T> {
    #[inline]
    pub(super) fn raw(&self) -> *mut T {
        self.object.as_ptr()
    }
}

impl<T> Drop for Owned<T> {
    fn drop(&mut self) {
        // SAFETY: each object holds what it was made from, so that is released after it.
        let release = || checked(unsafe { (self.release)(self.raw()) });
        if let Ok(Err(error)) = self.commands.call(release) {
            // The kernel still holds the object and its pages, until the context is closed.
            tracing::info!("the RDMA device refused to release an object: {error}");
        }
    }
}
