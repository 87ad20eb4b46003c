//! Loads libibverbs at run time, and owns what it hands out.

use std::ffi::{c_char, c_int, c_uint, c_void};
use std::io;
use std::os::fd::BorrowedFd;
use std::ptr::NonNull;
use std::sync::OnceLock;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::{Acquire, Release};

use rdma_sys::*;

use crate::os::caller::uncancelled;
use crate::os::fork::close_in_child;

macro_rules! functions {
    ($($name:ident($($argument:ty),*) $(-> $result:ty)?;)*) => {
        pub(super) struct Functions {
            $(pub(super) $name: unsafe extern "C" fn($($argument),*) $(-> $result)?,)*
            /// It came with rdma-core 35.
            ibv_is_fork_initialized: Option<extern "C" fn() -> c_uint>,
        }

        // Checks each signature against rdma-sys, and leaves no reference to the symbol.
        const _: fn() -> Functions =
            || Functions { $($name: rdma_sys::$name,)* ibv_is_fork_initialized: None };

        fn load() -> Option<Functions> {
            Some(Functions {
                // SAFETY: the library is never unloaded, and each symbol has the type checked above.
                $($name: unsafe {
                    std::mem::transmute::<NonNull<c_void>, unsafe extern "C" fn($($argument),*) $(-> $result)?>(
                        find(concat!(stringify!($name), "\0"))?,
                    )
                },)*
                // SAFETY: it takes nothing, and gives an `enum ibv_fork_status`.
                ibv_is_fork_initialized: find("ibv_is_fork_initialized\0").map(|symbol| unsafe {
                    std::mem::transmute::<NonNull<c_void>, extern "C" fn() -> c_uint>(symbol)
                }),
            })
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
    ibv_create_srq(*mut ibv_pd, *mut ibv_srq_init_attr) -> *mut ibv_srq;
    ibv_destroy_srq(*mut ibv_srq) -> c_int;
    ibv_create_qp(*mut ibv_pd, *mut ibv_qp_init_attr) -> *mut ibv_qp;
    ibv_modify_qp(*mut ibv_qp, *mut ibv_qp_attr, c_int) -> c_int;
    ibv_destroy_qp(*mut ibv_qp) -> c_int;
}

/// `name` ends in a zero byte.
fn find(name: &str) -> Option<NonNull<c_void>> {
    // SAFETY: both strings end in a zero byte.
    unsafe {
        let library = NonNull::new(libc::dlopen(c"libibverbs.so.1".as_ptr(), libc::RTLD_NOW))?;
        NonNull::new(libc::dlsym(library.as_ptr(), name.as_ptr().cast()))
    }
}

static FUNCTIONS: OnceLock<Option<Functions>> = OnceLock::new();

pub(crate) fn is_installed() -> bool {
    // Not within the cell's lock, for which a thread that has the loader's might wait.
    if FUNCTIONS.get().is_none() {
        let _ = FUNCTIONS.set(load());
    }
    matches!(FUNCTIONS.get(), Some(Some(_)))
}

/// Does all that takes the dynamic loader's lock.
pub(crate) fn preload() {
    const UNTRIED: u32 = 0;
    const DONE: u32 = u32::MAX;
    /// Or the id of the process that is at it. Its forked child may find libibverbs locked for good.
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
    NotInherited,
    /// The parent's next write moves it to new pages, and the device stays with the child's.
    Unsafe,
}

pub(crate) fn fork_safety() -> ForkSafety {
    match api().ibv_is_fork_initialized.map(|status| status()) {
        Some(2) => ForkSafety::CopiedByKernel,
        Some(1) => ForkSafety::NotInherited,
        _ => ForkSafety::Unsafe,
    }
}

/// Providers give an error's number, its negative, or -1 with `errno`.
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

/// A verbs object, and the call that releases it.
pub(super) struct Owned<T> {
    object: NonNull<T>,
    release: unsafe extern "C" fn(*mut T) -> c_int,
}

// SAFETY: libibverbs is thread-safe.
unsafe impl<T> Send for Owned<T> {}
// SAFETY: likewise.
unsafe impl<T> Sync for Owned<T> {}

impl<T> Owned<T> {
    pub(super) fn new(
        object: *mut T,
        release: unsafe extern "C" fn(*mut T) -> c_int,
    ) -> io::Result<Self> {
        Ok(Self { object: NonNull::new(object).ok_or_else(io::Error::last_os_error)?, release })
    }

    #[inline]
    pub(super) fn raw(&self) -> *mut T {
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

/// A descriptor that libibverbs owns. It does not block, and a forked child does not keep it.
pub(super) struct ForeignFd(c_int);

impl ForeignFd {
    pub(super) fn new(fd: c_int) -> Self {
        // SAFETY: this only sets a flag.
        unsafe {
            libc::fcntl(fd, libc::F_SETFL, libc::fcntl(fd, libc::F_GETFL) | libc::O_NONBLOCK)
        };
        close_in_child(fd, true);
        Self(fd)
    }

    pub(super) fn borrow(&self) -> BorrowedFd<'_> {
        // SAFETY: this is dropped before the object that owns the descriptor.
        unsafe { BorrowedFd::borrow_raw(self.0) }
    }
}

impl Drop for ForeignFd {
    fn drop(&mut self) {
        close_in_child(self.0, false);
    }
}
