//! The library's threads.
//!
//! They are plain pthreads. One of `std::thread` registers thread-local destructors as it starts,
//! which aborts the process if memory is short.

mod scheduling;

use std::cell::Cell;
use std::ffi::{CString, c_int, c_void};
use std::io;
use std::mem::{ManuallyDrop, MaybeUninit};
use std::ptr;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, OnceLock};

use nix::sys::signal::{SigSet, SigmaskHow, Signal};

use super::heap;
use super::unwind::contain;
use crate::os::mapping::Mapping;
use crate::os::{limits, read_clock};

/// What a thread is for.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Role {
    /// It moves data for threads that may be spinning, and never spins itself.
    Progress,
    /// It runs the program's handlers or destructors.
    Handler,
}

/// As much as Rust gives a thread, since wakers and subscribers run on ours.
const LEAST_STACK: usize = 2 << 20;

/// For the library's own frames beneath a handler's.
const OWN_FRAMES: usize = 64 << 10;

/// Called with true as each thread starts, and with false as it ends.
pub(crate) static HOOK: OnceLock<fn(bool)> = OnceLock::new();

thread_local! {
    /// `None` on the program's own threads.
    static ROLE: Cell<Option<Role>> = const { Cell::new(None) };
}

pub(crate) fn current_role() -> Option<Role> {
    ROLE.get()
}

/// Dropping it detaches the thread.
pub(crate) struct Thread(libc::pthread_t);

impl Thread {
    pub(crate) fn join(self) {
        // SAFETY: the thread has been neither joined nor detached.
        unsafe { libc::pthread_join(ManuallyDrop::new(self).0, ptr::null_mut()) };
    }
}

impl Drop for Thread {
    fn drop(&mut self) {
        // SAFETY: likewise.
        unsafe { libc::pthread_detach(self.0) };
    }
}

type Body = Box<dyn FnOnce() + Send>;

/// Starts a thread that takes none of the program's signals.
pub(crate) fn spawn(
    name: &str,
    role: Role,
    body: impl FnOnce() + Send + 'static,
) -> io::Result<Thread> {
    heap::check()?;
    // The kernel keeps 15 bytes of a name.
    let name = CString::new(&name[..name.len().min(15)])?;
    // The thread waits until it has been given its cores and priority, and so cannot end before that.
    let placed = Arc::new(OnceLock::<()>::new());
    let own_placed = placed.clone();
    let body = Box::new(move || {
        // SAFETY: the name is a C string.
        unsafe { libc::pthread_setname_np(libc::pthread_self(), name.as_ptr()) };
        ROLE.set(Some(role));
        own_placed.wait();
        scheduling::limit_niceness();
        body();
    });

    let mut blocked = SigSet::all();
    // The thread's own faults raise these. If they were blocked, the kernel would kill the process
    // without calling the handler of a crash reporter, a sandbox or a debugger.
    use Signal::{SIGBUS, SIGFPE, SIGILL, SIGSEGV, SIGSYS, SIGTRAP};
    for own in [SIGSEGV, SIGBUS, SIGFPE, SIGILL, SIGSYS, SIGTRAP] {
        blocked.remove(own);
    }
    let original = blocked.thread_swap_mask(SigmaskHow::SIG_SETMASK)?;
    let thread = create(role, body);
    let _ = original.thread_set_mask();

    let thread = thread?;
    scheduling::place(thread.0, role == Role::Progress);
    let _ = placed.set(());
    Ok(thread)
}

fn create(role: Role, body: Body) -> io::Result<Thread> {
    extern "C" fn run(body: *mut c_void) -> *mut c_void {
        let hook = HOOK.get().copied().unwrap_or(|_| ());
        hook(true);
        // SAFETY: it is the box that `create` gave up.
        contain(unsafe { *Box::from_raw(body.cast::<Body>()) });
        hook(false);
        ptr::null_mut()
    }

    let (mut attributes, mut thread, mut usual) = (MaybeUninit::uninit(), 0, 0);
    let (attributes, body) = (attributes.as_mut_ptr(), Box::into_raw(Box::new(body)));
    // SAFETY: the attributes are initialised before their use. The box is the thread's, if it starts.
    unsafe {
        libc::pthread_attr_init(attributes);
        libc::pthread_attr_getstacksize(attributes, &mut usual);
        let room = if role == Role::Handler { usual.max(LEAST_STACK) } else { LEAST_STACK };
        let stack = room + OWN_FRAMES + thread_local_bytes();
        libc::pthread_attr_setstacksize(attributes, stack);
        let status = libc::pthread_create(&mut thread, attributes, run, body.cast());
        libc::pthread_attr_destroy(attributes);
        if status == 0 {
            return Ok(Thread(thread));
        }
        drop(Box::from_raw(body));
        // EAGAIN stands for the limit on threads, and also for a stack that could not be mapped.
        Mapping::private(stack + OWN_FRAMES)?;
        Err(limits::thread_error(io::Error::from_raw_os_error(status)))
    }
}

/// The C library takes the thread-local variables of the program and its libraries out of each stack.
fn thread_local_bytes() -> usize {
    unsafe extern "C" fn add(object: *mut libc::dl_phdr_info, _: usize, sum: *mut c_void) -> c_int {
        // SAFETY: the loader passes an object with that many headers, and our own pointer.
        unsafe {
            let headers =
                (0..usize::from((*object).dlpi_phnum)).map(|at| &*(*object).dlpi_phdr.add(at));
            for header in headers.filter(|header| header.p_type == libc::PT_TLS) {
                *sum.cast::<usize>() += (header.p_memsz + header.p_align) as usize;
            }
        }
        0
    }

    // Only the libraries that are loaded with the program count, so one answer serves for good. That
    // also spares a forked child the call, which could wait for a lock of the parent's loader.
    static BYTES: AtomicUsize = AtomicUsize::new(0);
    let mut sum = BYTES.load(Relaxed);
    if sum == 0 {
        // SAFETY: `add` takes a pointer to a `usize`.
        unsafe { libc::dl_iterate_phdr(Some(add), (&raw mut sum).cast()) };
        BYTES.store(sum, Relaxed);
    }
    sum
}

/// How much processor time the calling thread has used.
pub(crate) fn cpu_time() -> std::time::Duration {
    read_clock(libc::CLOCK_THREAD_CPUTIME_ID)
}

/// Asks for short time slices, with which the calling thread preempts a spinning one as soon as it
/// wakes. This needs no privilege. Kernels before 6.12 ignore it.
pub(crate) fn request_short_slices() {
    // SAFETY: all-zero is a valid `sched_attr`.
    let mut attr: libc::sched_attr = unsafe { std::mem::zeroed() };
    // SAFETY: the kernel writes at most the given size.
    let read =
        unsafe { libc::syscall(libc::SYS_sched_getattr, 0, &raw mut attr, size_of_val(&attr), 0) };
    if read == 0 && attr.sched_policy == libc::SCHED_OTHER as u32 {
        attr.sched_runtime = 100_000;
        // SAFETY: the kernel only reads the structure, whose size field it has just filled in.
        unsafe { libc::syscall(libc::SYS_sched_setattr, 0, &raw const attr, 0) };
    }
}
