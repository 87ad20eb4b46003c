//! Loads libfabric, and keeps it from disturbing the program.

use std::ffi::{CStr, c_int};
use std::ptr;
use std::sync::OnceLock;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::time::{Duration, Instant};

use crate::os::caller::{sleep, uncancelled};
use crate::os::environment::with_defaults;
use crate::os::fork::above_standard_fds;
use crate::os::interfaces::has_slingshot;
use crate::os::libfabric::{Functions, Info, SONAME};

/// `None` if it is not installed.
static LIBRARY: OnceLock<Option<Functions>> = OnceLock::new();

/// How many threads are in a call of a provider.
static CALLS: AtomicUsize = AtomicUsize::new(0);
static IS_EXITING: AtomicBool = AtomicBool::new(false);

/// libfabric and its libraries read these only as they start, and have no calls for them.
fn quiet_settings() -> [&'static CStr; 3] {
    // The cache of registrations would patch `munmap`. Only cxi needs the cache, as it ignores our
    // own registrations.
    let cache = if has_slingshot() {
        c"FI_MR_CACHE_MONITOR=userfaultfd"
    } else {
        c"FI_MR_CACHE_MAX_COUNT=0"
    };
    // libinfinipath would handle SIGINT, SIGTERM, SIGSEGV and others. So would the shared memory of
    // efa, which also leaves efa without a wait object.
    [cache, c"IPATH_NO_BACKTRACE=1", c"FI_EFA_ENABLE_SHM_TRANSFER=0"]
}

fn open(flags: c_int) -> Option<Functions> {
    // SAFETY: libfabric is never unloaded, as the handle is never closed.
    unsafe {
        let library = libc::dlopen(SONAME.as_ptr(), libc::RTLD_NOW | flags);
        if library.is_null() { None } else { Functions::find(library) }
    }
}

/// The first `fi_getinfo` starts the providers, and loads those that are libraries of their own.
fn start_providers(functions: &'static Functions) {
    // SAFETY: a new `fi_info` has all its attributes, and frees its name.
    unsafe {
        let Some(hints) = Info::copy(functions, ptr::null()) else { return };
        // No provider has this name, so none is asked anything.
        (*(*hints.as_ptr()).fabric_attr).prov_name = libc::strdup(c"none".as_ptr());
        hints.matches();
    }
}

/// A program that has loaded libfabric for itself keeps its own settings.
fn start() {
    let loaded = open(libc::RTLD_NOLOAD);
    let settings = if loaded.is_some() { &[][..] } else { &quiet_settings() };
    with_defaults(settings, || {
        // No lock is held over a `dlopen`, as a library's constructor may be on its way here.
        let found = loaded.or_else(|| open(0));
        if let Some(functions) = LIBRARY.get_or_init(|| found) {
            start_providers(functions);
        }
    });
}

pub(super) fn load() -> Result<&'static Functions, String> {
    if LIBRARY.get().is_none() {
        uncancelled(|| above_standard_fds(start));
    }
    let functions = LIBRARY.get().and_then(Option::as_ref);
    functions.ok_or_else(|| "libfabric.so.1 cannot be loaded; install libfabric".into())
}

/// Makes a call that reaches a provider. `None` once the process is exiting.
#[inline]
pub(super) fn call<T>(work: impl FnOnce() -> T) -> Option<T> {
    CALLS.fetch_add(1, SeqCst);
    let result = if IS_EXITING.load(SeqCst) { None } else { Some(uncancelled(work)) };
    CALLS.fetch_sub(1, SeqCst);
    result
}

#[used]
#[unsafe(link_section = ".fini_array")]
static ON_EXIT: extern "C" fn() = stop_calls;

/// libfabric's destructor frees its providers, whether or not our threads are using them. It runs
/// after this one, as it was loaded later.
extern "C" fn stop_calls() {
    IS_EXITING.store(true, SeqCst);
    // The count may never fall if a signal handler has called `exit`, or in a forked child.
    let give_up = Instant::now() + Duration::from_millis(100);
    while CALLS.load(SeqCst) != 0 && Instant::now() < give_up {
        sleep(Duration::from_micros(100));
    }
}
