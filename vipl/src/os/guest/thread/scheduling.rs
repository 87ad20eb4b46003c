//! The cores and priority of the library's threads.
//!
//! A new thread inherits those of its starter. If that is a real-time loop on a core of its own, the
//! new thread would never run. So it takes those of the process. Each step may be refused, and then
//! the thread keeps what it has.

use std::ffi::c_int;
use std::mem::zeroed;
use std::sync::OnceLock;

use rustix::process::{getpid, getpriority_process, setpriority_process};

#[derive(Clone, Copy)]
struct Scheduling {
    cores: libc::cpu_set_t,
    policy: c_int,
    priority: c_int,
}

/// What `taskset`, `chrt` or a launcher gave the process, before the program changed anything.
static AT_LOAD: OnceLock<Option<Scheduling>> = OnceLock::new();

#[used]
#[unsafe(link_section = ".init_array")]
static ON_LOAD: extern "C" fn() = {
    extern "C" fn on_load() {
        AT_LOAD.get_or_init(|| Scheduling::of(main_thread()));
    }
    on_load
};

const THIS_THREAD: libc::pid_t = 0;

fn main_thread() -> libc::pid_t {
    std::process::id() as _
}

impl Scheduling {
    fn of(thread: libc::pid_t) -> Option<Self> {
        // SAFETY: all-zero is valid for both structures, and the kernel writes only those.
        unsafe {
            let (mut cores, mut param): (libc::cpu_set_t, libc::sched_param) = (zeroed(), zeroed());
            let policy = libc::sched_getscheduler(thread) & !libc::SCHED_RESET_ON_FORK;
            if policy < 0
                || libc::sched_getparam(thread, &mut param) != 0
                || libc::sched_getaffinity(thread, size_of_val(&cores), &mut cores) != 0
            {
                return None;
            }
            Some(Self { cores, policy, priority: param.sched_priority })
        }
    }

    fn is_real_time(&self) -> bool {
        self.priority > 0
    }

    fn core_count(&self) -> c_int {
        // SAFETY: it only reads the set.
        unsafe { libc::CPU_COUNT(&self.cores) }
    }

    fn add_cores_of(&mut self, other: &Self) {
        for core in 0..libc::CPU_SETSIZE as usize {
            // SAFETY: the index is within both sets.
            unsafe {
                if libc::CPU_ISSET(core, &other.cores) {
                    libc::CPU_SET(core, &mut self.cores);
                }
            }
        }
    }
}

/// Sets the cores and priority of a thread that the caller has just started, and that cannot end
/// meanwhile. A thread that `preempts` never spins, and so may rank above a real-time thread whose core
/// it has to share.
pub(super) fn place(thread: libc::pthread_t, preempts: bool) {
    let (Some(starter), Some(main)) = (Scheduling::of(THIS_THREAD), Scheduling::of(main_thread()))
    else {
        return;
    };
    let at_load = AT_LOAD.get().copied().flatten().unwrap_or(main);
    let mut wanted = match (starter.policy, main.is_real_time()) {
        (libc::SCHED_OTHER, _) => starter,
        (_, false) => main,
        (_, true) => at_load,
    };
    wanted.add_cores_of(&starter);
    wanted.add_cores_of(&main);
    // An ordinary program that binds itself wants its threads with it, and starves nobody.
    if starter.is_real_time() || main.is_real_time() {
        wanted.add_cores_of(&at_load);
    }
    if wanted.core_count() != starter.core_count() {
        // SAFETY: the thread is live, and the set is only read.
        unsafe { libc::pthread_setaffinity_np(thread, size_of_val(&wanted.cores), &wanted.cores) };
    }
    if preempts && starter.is_real_time() && (wanted.is_real_time() || wanted.core_count() == 1) {
        (wanted.policy, wanted.priority) = (starter.policy, starter.priority + 1);
    }
    if (wanted.policy, wanted.priority) != (starter.policy, starter.priority) {
        // SAFETY: all-zero is valid for the structure, and the thread is live.
        unsafe {
            let mut param: libc::sched_param = zeroed();
            param.sched_priority = wanted.priority;
            libc::pthread_setschedparam(thread, wanted.policy, &param);
        }
    }
}

/// Makes the calling thread no nicer than the main thread.
pub(super) fn limit_niceness() {
    if let (Ok(own), Ok(main)) = (getpriority_process(None), getpriority_process(Some(getpid())))
        && own > main
    {
        let _ = setpriority_process(None, main);
    }
}
