//! What libvipl does as a whole program would, since it has a standard library of its own.

use std::ffi::{c_int, c_void};
use std::sync::{Once, OnceLock};

#[global_allocator]
static ALLOCATOR: vipl::runtime::Allocator = vipl::runtime::Allocator;

/// The usual hook would block on a full standard error, and raise SIGPIPE on a broken one.
pub(crate) fn log_panics() {
    static HOOK: Once = Once::new();
    HOOK.call_once(|| {
        std::panic::set_hook(Box::new(|panic| tracing::error!("a bug in the library: {panic}")));
    });
}

type Destructor = unsafe extern "C" fn(*mut c_void);

/// A thread-local's destructor, and the one registered before it.
struct Registered {
    destructor: Destructor,
    object: *mut c_void,
    next: *mut c_void,
}

// The linker's `--wrap` sends the standard library here for the C library's function. That one aborts
// if memory is short. It also takes the loader's lock, which a library's constructor holds while it
// waits for our threads.
std::arch::global_asm!(
    ".globl __wrap___cxa_thread_atexit_impl",
    ".hidden __wrap___cxa_thread_atexit_impl",
    ".set __wrap___cxa_thread_atexit_impl, {}",
    sym at_thread_exit,
);

/// If the C library has no key or memory left, the destructor never runs.
extern "C" fn at_thread_exit(destructor: Destructor, object: *mut c_void) -> c_int {
    unsafe extern "C" fn run(mut list: *mut c_void) {
        while !list.is_null() {
            // SAFETY: each is a box from below, and its thread is ending.
            unsafe {
                let first = Box::from_raw(list.cast::<Registered>());
                (first.destructor)(first.object);
                list = first.next;
            }
        }
    }

    static KEY: OnceLock<Option<libc::pthread_key_t>> = OnceLock::new();
    // SAFETY: the key's values are lists that `run` can take, and the library is never unloaded.
    unsafe {
        let mut new = 0;
        let key = KEY.get_or_init(|| {
            if libc::pthread_key_create(&mut new, Some(run)) == 0 { Some(new) } else { None }
        });
        let Some(key) = *key else { return -1 };
        let next = libc::pthread_getspecific(key);
        let first = Box::new(Registered { destructor, object, next });
        libc::pthread_setspecific(key, Box::into_raw(first).cast())
    }
}
