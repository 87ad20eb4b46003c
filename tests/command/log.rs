//! What `VIPL_LOG` tells the user of a C program.

use std::fs::File;
use std::os::fd::AsRawFd;

use vipl::{Descriptor, Fault, Nic, RemoteAddress};
use vipl_tests::ffi::{
    self, DELIVERY, Queue, VIP_INVALID_STATE, VIP_RETURN, VIP_SUCCESS, VipCloseNic, VipDestroyVi,
    call, ok,
};
use vipl_tests::{home, set, suite};

use crate::program::assert_has;
use crate::stat::{ESCAPED, RAW, connect};

suite! {
    "shm" => [
        explains_a_refused_destroy,
        is_quiet_by_default,
 a_filter_shows_teardown,
 ];
    [
        a_filter_shows_the_life_of_a_connection,
escapes_the_bytes_of_peers, explains_a_failed_descriptor,
    ]
}

/// What `work` writes to standard error.
fn log_of(level: &str, work: impl FnOnce()) -> String {
    let path = home().join("stderr");
    let file = File::create(&path).unwrap();
    set("VIPL_LOG", level);
    // SAFETY: all these descriptors are open. The runner gives both outputs one file.
    let redirect = |fd| assert!(unsafe { libc::dup2(fd, libc::STDERR_FILENO) } >= 0);
    redirect(file.as_raw_fd());
    // A panic's text would go to the file, so a failed check belongs after this.
    work();
    redirect(libc::STDOUT_FILENO);
    std::fs::read_to_string(path).expect("UTF-8")
}

/// Tries to destroy a VI that holds three receives.
fn destroy_too_early() -> VIP_RETURN {
    let nic = ffi::Nic::open();
    let vi = nic.vi(DELIVERY);
    for _ in 0..3 {
        vi.post(Queue::Recv, nic.descriptor(0, &[]));
    }
    let result = call!(VipDestroyVi(vi.0));
    ok!(VipCloseNic(nic.handle));
    result
}

fn log_of_refusal(level: &str) -> String {
    let mut result = VIP_SUCCESS;
    let log = log_of(level, || result = destroy_too_early());
    assert_eq!(result, VIP_INVALID_STATE);
    log
}

fn explains_a_refused_destroy() {
    let log = log_of_refusal("info");
    assert_has(&log, "VipDestroyVi: the VI's receive queue still holds 3 descriptors");
}

fn explains_a_failed_descriptor() {
    let mut outcome = None;
    let log = log_of("info", || {
        vipl::stderr_log::install().unwrap();
        let nic = Nic::new().unwrap();
        let (_listener, mut vi, _peer) = connect(&nic, b"client", b"server");
        let nowhere = RemoteAddress::new(8, 1);
        let read = Descriptor::rdma_read(nic.buffer_from(b"word").unwrap(), nowhere);
        outcome = vi.send(read).err().and_then(|refused| refused.error().fault());
    });
    assert_eq!(outcome, Some(Fault::RdmaProtection));
    assert_has(&log, "failed: the peer refused the RDMA operation");
}

fn a_filter_shows_teardown() {
    let log = log_of_refusal("vipl::teardown=debug");
    assert_has(&log, "debug: destroy");
    assert_has(&log, "debug: close");
}

fn a_filter_shows_the_life_of_a_connection() {
    let log = log_of("vipl::connect=debug", || {
        vipl::stderr_log::install().unwrap();
        connect(&Nic::new().unwrap(), b"client", b"server");
    });
    assert_has(&log, "debug: outgoing");
    assert_has(&log, "to=Connected");
    assert!(!log.contains("debug: destroy"), "{log}");
}

fn is_quiet_by_default() {
    assert_eq!(log_of_refusal(""), "");
}

fn escapes_the_bytes_of_peers() {
    let log = log_of("debug", || {
        vipl::stderr_log::install().unwrap();
        connect(&Nic::new().unwrap(), RAW, b"server");
    });
    assert_has(&log, ESCAPED);
    assert!(log.lines().all(|line| line.starts_with("vipl[") && !line.contains('\x1b')), "{log}");
}
