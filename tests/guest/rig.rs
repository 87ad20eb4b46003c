//! The guest's devices, the counts of `fakehw.c`, and a process's limits.

use std::process::Command;

pub use vipl_tests::ffi::*;
pub use vipl_tests::set;
pub use vipl_tests::verbs::*;

pub fn shell(command: &str) -> String {
    let output = Command::new("sh").args(["-ec", command]).output().unwrap();
    assert!(output.status.success(), "{command}: {}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap()
}

/// Connects from `first` to `second`, so that packets cross the link between them.
pub fn between(first: &str, second: &str) {
    set("VIPL_DEVICE", first);
    set("TEST_VIPL_SECOND_DEVICE", second);
}

/// Adds a Soft-RoCE device, on an interface with the same number and that last byte of its address.
pub fn add_device(number: u8) {
    shell(&format!(
        "ip link add spare{number} type dummy
         ip address add 203.0.113.{number}/32 dev spare{number}
         ip link set spare{number} up
         rdma link add rxe{number} type rxe netdev spare{number}"
    ));
    between(&format!("rxe{number}"), &format!("rxe{number}"));
}

/// Drops that share of the packets on both ends of the link, while `test` runs.
pub fn with_loss(share: &str, test: impl FnOnce()) {
    shell(&format!(
        "for end in veth0 veth1; do tc qdisc replace dev $end root netem loss {share}; done"
    ));
    test();
    shell("for end in veth0 veth1; do tc qdisc del dev $end root; done");
}

#[track_caller]
pub fn assert_logged(text: &str) {
    let log = std::fs::read_to_string(vipl_tests::home().join("log")).unwrap();
    assert!(log.contains(text), "the log does not mention {text:?}");
}

/// As in `fakehw.c`.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct Counts {
    pub reg_mr: i64,
    pub alloc_pd: i64,
    pub create_cq: i64,
    pub create_qp: i64,
    pub timely_fork_init: i64,
    pub service_level: i64,
    pub traffic_class: i64,
    pub gid_index: i64,
}

pub fn counts() -> Counts {
    let counts = call!(libc::dlsym(libc::RTLD_DEFAULT, c"fakehw_counts".as_ptr()));
    assert!(!counts.is_null(), "fakehw.so is not preloaded");
    call!(counts.cast::<Counts>().read_volatile())
}

/// The limit binds root only once it has given up its capabilities.
pub fn limit_locked_memory(bytes: usize) {
    let limit = libc::rlimit { rlim_cur: bytes as _, rlim_max: bytes as _ };
    let (header, none) = ([0x2008_0522u32, 0], [0u32; 6]);
    assert_eq!(call!(libc::setrlimit(libc::RLIMIT_MEMLOCK, &limit)), 0);
    assert_eq!(call!(libc::syscall(libc::SYS_capset, &header, &none)), 0);
}

/// Lets the NIC touch the test's ordinary memory.
pub fn zero_copy() {
    set("VIPL_ZERO_COPY", "1");
}

/// Runs `work` at both ends of a connection.
pub fn both(level: u16, work: impl Fn(&End)) {
    connected(level, &work, &work);
}
