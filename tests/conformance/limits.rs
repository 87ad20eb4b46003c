//! Each limit that `VipQueryNic` reports can be reached, and one more is refused by name.

use vipl_tests::ffi::*;

// None of them involves a transport.
suite! {
    "shm" => [objects, registered_bytes, sizes, queue_depth];
}

/// A NIC handle with nothing made through it.
fn bare() -> (VIP_NIC_HANDLE, VIP_NIC_ATTRIBUTES) {
    let nic = get!(VipOpenNic(c"nic0".as_ptr()));
    (nic, get!(VipQueryNic(nic)))
}

#[track_caller]
fn reach(limit: VIP_ULONG, mut create: impl FnMut() -> VIP_RETURN) {
    (0..limit).for_each(|made| assert_eq!(create(), VIP_SUCCESS, "after {made}: {}", last_error()));
    assert_eq!(create(), VIP_ERROR_RESOURCE);
    assert!(last_error().contains(&limit.to_string()), "{}", last_error());
}

fn objects() {
    let ((nic, limits), mut last) = (bare(), null_mut());
    let attributes = &mut VIP_VI_ATTRIBUTES {
        ReliabilityLevel: DELIVERY,
        MaxTransferSize: 1,
        ..Default::default()
    };
    reach(limits.MaxPtags, || call!(VipCreatePtag(nic, &mut last)));
    reach(limits.MaxCQ, || call!(VipCreateCQ(nic, 1, &mut last)));
    reach(limits.MaxRegisterRegions, || {
        call!(VipRegisterMem(nic, 4096 as _, 1, null_mut(), &mut 0))
    });
    reach(limits.MaxVI, || call!(VipCreateVi(nic, attributes, null_mut(), null_mut(), &mut last)));
    ok!(VipDestroyVi(last));
    ok!(VipCreateVi(nic, attributes, null_mut(), null_mut(), &mut last));
    ok!(VipCloseNic(nic));
}

/// Registering touches no page, so the ranges need not exist.
fn registered_bytes() {
    let (nic, limits) = bare();
    let register = |len| call!(VipRegisterMem(nic, 4096 as _, len, null_mut(), &mut 0));
    assert_eq!(register(limits.MaxRegisterBlockBytes + 1), VIP_ERROR_RESOURCE);
    for _ in 0..limits.MaxRegisterBytes / limits.MaxRegisterBlockBytes {
        assert_eq!(register(limits.MaxRegisterBlockBytes), VIP_SUCCESS);
    }
    assert_eq!(register(limits.MaxRegisterBytes % limits.MaxRegisterBlockBytes), VIP_SUCCESS);
    assert_eq!(register(1), VIP_ERROR_RESOURCE);
}

fn sizes() {
    let nic = Nic::open();
    let limits = nic.attributes();
    assert!(limits.MaxTransferSize >= MIB as VIP_ULONG);
    assert_eq!((limits.MaxSegmentsPerDesc, limits.MaxDiscriminatorLen), (252, 64));
    let cq = get!(VipCreateCQ(nic.handle, limits.MaxCQEntries));
    gives!(VIP_ERROR_RESOURCE, VipResizeCQ(cq, limits.MaxCQEntries + 1));
    gives!(VIP_ERROR_RESOURCE, VipCreateCQ(nic.handle, limits.MaxCQEntries + 1, &mut null_mut()));
    gives!(VIP_INVALID_PARAMETER, VipxListen(nic.handle, nic.here([1; 65]).raw(), &mut null_mut()));
}

fn queue_depth() {
    let nic = Nic::open();
    let (vi, descriptor) = (nic.vi(DELIVERY), nic.descriptor(0, &[]));
    (0..vipl::limits::MAX_QUEUE_DEPTH).for_each(|_| _ = vi.post(Recv, descriptor));
    assert_eq!(vi.state(), VIP_STATE_IDLE);
    vi.post(Recv, descriptor);
    nic.expect_error(VIP_ERROR_VI_OVERRUN, vi);
    assert_eq!(vi.state(), VIP_STATE_ERROR);
}
