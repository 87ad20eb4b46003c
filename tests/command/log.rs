//! What `VIPL_LOG` tells the user of a C program.

use std::fs::File;
use std::os::fd::AsRawFd;
use std::ptr::null_mut;

use vipl::{Descriptor, Fault, Nic, RemoteAddress};
use vipl_ffi::*;
use vipl_tests::set;

use crate::program::{assert_has, home};
use crate::stat::{ESCAPED, RAW, connect};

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
    #[derive(Clone, Copy, Default)]
    #[repr(align(64))]
    struct Aligned(VIP_DESCRIPTOR);

    let mut descriptors = [Aligned::default(); 3];
    let (mut nic, mut vi, mut memory) = (null_mut(), null_mut(), 0);
    let mut attributes = VIP_VI_ATTRIBUTES {
        ReliabilityLevel: VIP_SERVICE_RELIABLE_DELIVERY as _,
        MaxTransferSize: 4096,
        ..Default::default()
    };
    let (len, start) = (size_of_val(&descriptors) as VIP_ULONG, descriptors.as_mut_ptr());
    // SAFETY: every pointer is to a local, and the NIC is closed before the descriptors go.
    unsafe {
        assert_eq!(VipOpenNic(c"nic0".as_ptr(), &mut nic), VIP_SUCCESS);
        assert_eq!(VipCreateVi(nic, &mut attributes, null_mut(), null_mut(), &mut vi), VIP_SUCCESS);
        let rights = &mut VIP_MEM_ATTRIBUTES::default();
        assert_eq!(VipRegisterMem(nic, start.cast(), len, rights, &mut memory), VIP_SUCCESS);
        for index in 0..3 {
            assert_eq!(VipPostRecv(vi, &raw mut (*start.add(index)).0, memory), VIP_SUCCESS);
        }
        let result = VipDestroyVi(vi);
        assert_eq!(VipCloseNic(nic), VIP_SUCCESS);
        result
    }
}

fn log_of_refusal(level: &str) -> String {
    let mut result = VIP_SUCCESS;
    let log = log_of(level, || result = destroy_too_early());
    assert_eq!(result, VIP_INVALID_STATE);
    log
}

pub fn explains_a_refused_destroy() {
    let log = log_of_refusal("info");
    assert_has(&log, "VipDestroyVi: the VI's receive queue still holds 3 descriptors");
}

pub fn explains_a_failed_descriptor() {
    let mut outcome = None;
    let log = log_of("info", || {
        vipl::stderr_log::install().unwrap();
        let nic = Nic::new().unwrap();
        let (_door, mut vi, _peer) = connect(&nic, b"client", b"server");
        let nowhere = RemoteAddress::new(8, 1);
        let read = Descriptor::rdma_read(nic.buffer_from(b"word").unwrap(), nowhere);
        outcome = vi.send(read).err().and_then(|refused| refused.error().fault());
    });
    assert_eq!(outcome, Some(Fault::RdmaProtection));
    assert_has(&log, "failed: the peer refused the RDMA operation");
}

pub fn is_quiet_by_default() {
    assert_eq!(log_of_refusal(""), "");
}

pub fn escapes_the_bytes_of_peers() {
    let log = log_of("debug", || {
        vipl::stderr_log::install().unwrap();
        connect(&Nic::new().unwrap(), RAW, b"server");
    });
    assert_has(&log, ESCAPED);
    assert!(log.lines().all(|line| line.starts_with("vipl[") && !line.contains('\x1b')), "{log}");
}
