//! Bad handles, null pointers and bad attributes get their code, and change nothing.

use vipl_tests::ffi::*;

suite! {
    [every_call_refuses_a_bad_handle, every_call_refuses_a_null_pointer, bad_attributes_are_named]
}

unsafe extern "C" fn no_descriptor(
    _: VIP_PVOID,
    _: VIP_PVOID,
    _: VIP_PVOID,
    _: *mut VIP_DESCRIPTOR,
) {
    panic!("a refused handler has run");
}

unsafe extern "C" fn no_entry(_: VIP_PVOID, _: VIP_PVOID, _: VIP_PVOID, _: VIP_BOOLEAN) {
    panic!("a refused handler has run");
}

macro_rules! all_invalid {
    ($($call:expr;)*) => {$(gives!(VIP_INVALID_PARAMETER, $call);)*};
}

fn every_call_refuses_a_bad_handle() {
    let (nic, closed) = (Nic::open(), Nic::open());
    let stale = [closed.handle, closed.vi(DELIVERY).0, closed.cq(), closed.ptag];
    ok!(VipCloseNic(closed.handle));
    let (vi, memory, descriptor) = (nic.vi(DELIVERY), nic.memory(64), nic.descriptor(0, &[]));
    let (mut address, mut name) = (nic.here("a"), *b"localhost\0");
    let (address, name, at, mem) =
        (address.raw(), name.as_mut_ptr().cast(), memory.pointer(), memory.handle);
    let (vi_attributes, out) = (&mut nic.vi_attributes(DELIVERY), &mut null_mut());
    let made_up = [null_mut(), 1 as _, usize::MAX as _, at, (vi.0 as usize ^ 1 << 40) as _];
    // No call takes a tag first, so a live one is of the wrong kind for each.
    for bad in stale.into_iter().chain(made_up).chain([nic.ptag]) {
        all_invalid! {
            VipCloseNic(bad);
            VipQueryNic(bad, &mut Default::default());
            VipQuerySystemManagementInfo(bad, VIP_SMI_AUTODISCOVERY, at);
            VipErrorCallback(bad, null_mut(), None);
            VipCreatePtag(bad, out);
            VipDestroyPtag(bad, nic.ptag);
            VipRegisterMem(bad, at, 1, null_mut(), &mut 0);
            VipDeregisterMem(bad, at, mem);
            VipQueryMem(bad, at, mem, &mut Default::default());
            VipSetMemAttributes(bad, at, mem, &mut Default::default());
            VipCreateVi(bad, vi_attributes, null_mut(), null_mut(), out);
            VipDestroyVi(bad);
            VipQueryVi(bad, &mut 0, &mut Default::default(), &mut 0, &mut 0);
            VipSetViAttributes(bad, vi_attributes);
            VipConnectWait(bad, address, 0, address, &mut Default::default(), out);
            VipConnectAccept(bad, vi.0);
            VipConnectReject(bad);
            VipConnectRequest(bad, address, address, 1, &mut Default::default());
            VipConnectPeerRequest(bad, address, address, 1);
            VipConnectPeerDone(bad, &mut Default::default());
            VipConnectPeerWait(bad, &mut Default::default());
            VipDisconnect(bad);
            VipPostSend(bad, descriptor.pointer, descriptor.handle);
            VipPostRecv(bad, descriptor.pointer, descriptor.handle);
            VipSendDone(bad, &mut null_mut());
            VipRecvDone(bad, &mut null_mut());
            VipSendWait(bad, VIP_INFINITE, &mut null_mut());
            VipRecvWait(bad, VIP_INFINITE, &mut null_mut());
            VipSendNotify(bad, null_mut(), Some(no_descriptor));
            VipRecvNotify(bad, null_mut(), Some(no_descriptor));
            VipCreateCQ(bad, 1, out);
            VipDestroyCQ(bad);
            VipResizeCQ(bad, 1);
            VipCQDone(bad, out, &mut 0);
            VipCQWait(bad, VIP_INFINITE, out, &mut 0);
            VipCQNotify(bad, null_mut(), Some(no_entry));
            VipNSInit(bad, null_mut());
            VipNSGetHostByName(bad, name, address, 0);
            VipNSGetHostByAddr(bad, address, name, &mut 10);
            VipNSShutdown(bad);
            VipxAllocMem(bad, 1, null_mut(), out, &mut 0);
            VipxFreeMem(bad, at, mem);
            VipxQueryTransport(bad, &mut std::ptr::null());
            VipxQueryEncryption(bad, &mut 0);
        }
        call!(VipSetUserData(bad, at));
        assert_eq!(call!(VipGetUserData(bad)), null_mut());
    }
    let other = Nic::open();
    all_invalid! {
        VipCreateVi(nic.handle, vi_attributes, other.cq(), null_mut(), out);
        VipCreateVi(nic.handle, vi_attributes, null_mut(), stale[2], out);
        VipDeregisterMem(other.handle, at, mem);
        VipDestroyPtag(other.handle, nic.ptag);
        VipxFreeMem(nic.handle, at, mem);
    }
    assert_eq!(*out, null_mut(), "a failed call stores no handle");
    nic.deregister(memory);
    ok!(VipDestroyVi(vi.0));
}

fn every_call_refuses_a_null_pointer() {
    let nic = Nic::open();
    let (vi, cq, memory, mut address) =
        (nic.vi(DELIVERY).0, nic.cq(), nic.memory(64), nic.here("a"));
    let (address, at, mem) = (address.raw(), memory.pointer(), memory.handle);
    let (attributes, out) = (&mut nic.vi_attributes(DELIVERY), &mut null_mut());
    ok!(VipNSInit(nic.handle, null_mut()));
    let send = Vi(vi).post(Send, nic.descriptor(0, &[]));
    all_invalid! {
        VipOpenNic(std::ptr::null(), out);
        VipOpenNic(c"nic0".as_ptr(), null_mut());
        VipOpenNic(c"no-such-device".as_ptr(), out);
        VipQueryNic(nic.handle, null_mut());
        VipQuerySystemManagementInfo(nic.handle, VIP_SMI_AUTODISCOVERY, null_mut());
        VipQuerySystemManagementInfo(nic.handle, 99, at);
        VipCreatePtag(nic.handle, null_mut());
        VipRegisterMem(nic.handle, null_mut(), 1, null_mut(), &mut 0);
        VipRegisterMem(nic.handle, at, 0, null_mut(), &mut 0);
        VipRegisterMem(nic.handle, usize::MAX as _, 2, null_mut(), &mut 0);
        VipRegisterMem(nic.handle, at, 1, null_mut(), null_mut());
        VipQueryMem(nic.handle, at, mem, null_mut());
        VipSetMemAttributes(nic.handle, at, mem, null_mut());
        VipCreateVi(nic.handle, null_mut(), null_mut(), null_mut(), out);
        VipCreateVi(nic.handle, attributes, null_mut(), null_mut(), null_mut());
        VipQueryVi(vi, null_mut(), &mut Default::default(), &mut 0, &mut 0);
        VipSetViAttributes(vi, null_mut());
        VipConnectWait(nic.handle, null_mut(), 0, address, &mut Default::default(), out);
        VipConnectWait(nic.handle, address, 0, null_mut(), &mut Default::default(), out);
        VipConnectWait(nic.handle, address, 0, address, &mut Default::default(), null_mut());
        VipConnectRequest(vi, null_mut(), address, 1, &mut Default::default());
        VipConnectRequest(vi, address, null_mut(), 1, &mut Default::default());
        VipConnectRequest(vi, address, address, 1, null_mut());
        VipConnectPeerRequest(vi, address, null_mut(), 1);
        VipConnectPeerRequest(vi, address, Address::new(&[1; 5], b"").raw(), 1);
        VipConnectPeerDone(vi, null_mut());
        VipConnectPeerWait(vi, null_mut());
        VipPostSend(vi, null_mut(), mem);
        VipPostRecv(vi, null_mut(), mem);
        VipSendDone(vi, null_mut());
        VipSendWait(vi, 0, null_mut());
        VipRecvDone(vi, null_mut());
        VipRecvWait(vi, 0, null_mut());
        VipSendNotify(vi, null_mut(), None);
        VipRecvNotify(vi, null_mut(), None);
        VipCreateCQ(nic.handle, 1, null_mut());
        VipCreateCQ(nic.handle, 0, out);
        VipResizeCQ(cq, 0);
        VipCQDone(cq, null_mut(), &mut 0);
        VipCQWait(cq, 0, out, null_mut());
        VipCQNotify(cq, null_mut(), None);
        VipNSGetHostByName(nic.handle, null_mut(), address, 0);
        VipNSGetHostByAddr(nic.handle, null_mut(), at.cast(), &mut 64);
        VipxAllocMem(nic.handle, 0, null_mut(), out, &mut 0);
        VipxAllocMem(nic.handle, 1, null_mut(), null_mut(), &mut 0);
    }
    Vi(vi).expect(Send, send, SENT | FLUSHED);
    ok!(VipDestroyVi(vi));
}

fn bad_attributes_are_named() {
    let nic = Nic::open();
    let (good, vi) = (nic.vi_attributes(DELIVERY), nic.vi(DELIVERY));
    for (mut bad, code) in [
        (VIP_VI_ATTRIBUTES { ReliabilityLevel: 0, ..good }, VIP_INVALID_RELIABILITY_LEVEL),
        (VIP_VI_ATTRIBUTES { ReliabilityLevel: RELIABLE, ..good }, VIP_INVALID_RELIABILITY_LEVEL),
        (VIP_VI_ATTRIBUTES { MaxTransferSize: good.MaxTransferSize + 1, ..good }, VIP_INVALID_MTU),
        (VIP_VI_ATTRIBUTES { QoS: 1 as _, ..good }, VIP_INVALID_QOS),
        (VIP_VI_ATTRIBUTES { Ptag: Nic::open().ptag, ..good }, VIP_INVALID_PTAG),
        (VIP_VI_ATTRIBUTES { Ptag: vi.0, ..good }, VIP_INVALID_PTAG),
        (VIP_VI_ATTRIBUTES { ReliabilityLevel: UNRELIABLE, ..good }, VIP_INVALID_RDMAREAD),
    ] {
        gives!(code, VipCreateVi(nic.handle, &mut bad, null_mut(), null_mut(), &mut null_mut()));
        gives!(code, VipSetViAttributes(vi.0, &mut bad));
        assert_eq!(vi.query().1, good);
    }
}
