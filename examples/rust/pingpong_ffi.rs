//! The ping-pong through VIPL's own calls, from `VipOpenNic` to `VipDestroyVi`.
//!
//! `cargo run --bin pingpong-ffi` starts a second copy of itself, and the two connect as peers.

use std::ffi::CStr;
use std::process::{Command, exit};
use std::ptr::null_mut;

use vipl_ffi::*;

const ROUNDS: u32 = 1000;
const TIMEOUT_MS: VIP_ULONG = 30_000;

/// A descriptor and its data, which must both be in registered memory.
#[derive(Default)]
#[repr(C, align(64))]
struct Message {
    descriptor: VIP_DESCRIPTOR,
    count: u32,
}

/// A `VIP_NET_ADDRESS` with room for the host and the discriminator.
#[repr(C)]
struct NetAddress {
    host_len: u16,
    discriminator_len: u16,
    bytes: [u8; 18 + 64],
}

fn net_address(host: &[u8], discriminator: &str) -> NetAddress {
    let (mut bytes, used) = ([0; 18 + 64], [host, discriminator.as_bytes()].concat());
    bytes[..used.len()].copy_from_slice(&used);
    NetAddress { host_len: host.len() as u16, discriminator_len: discriminator.len() as u16, bytes }
}

#[track_caller]
fn check(code: VIP_RETURN) {
    if code != VIP_SUCCESS {
        // SAFETY: the text is a C string that is never freed.
        let text = unsafe { CStr::from_ptr(VipxReturnText(code)) };
        eprintln!("{}: {}", std::panic::Location::caller(), text.to_string_lossy());
        exit(1);
    }
}

fn main() -> std::io::Result<()> {
    if let Some(id) = std::env::args().nth(1) {
        play(&format!("pong-{id}"), &format!("ping-{id}"), false);
        return Ok(());
    }
    let id = std::process::id().to_string();
    let mut child = Command::new(std::env::current_exe()?).arg(&id).spawn()?;
    let count = play(&format!("ping-{id}"), &format!("pong-{id}"), true);
    assert!(child.wait()?.success() && count == 2 * ROUNDS);
    println!("{ROUNDS} round trips counted to {count}");
    Ok(())
}

/// Each side adds one to what it last received. This gives the last count that it received.
fn play(own_name: &str, other_name: &str, begins: bool) -> u32 {
    let (mut nic, mut ptag, mut vi, mut done) = (null_mut(), null_mut(), null_mut(), null_mut());
    let mut messages = <[Message; 2]>::default();
    let (size, outbox) = (size_of_val(&messages) as VIP_ULONG, messages.as_mut_ptr());

    // SAFETY: every pointer is to a live value of its type. `messages` outlives its registration,
    // and a message is touched only while it is not posted.
    unsafe {
        let (inbox, mut memory) = (outbox.add(1), 0);
        check(VipOpenNic(c"nic0".as_ptr(), &mut nic));
        check(VipCreatePtag(nic, &mut ptag));
        let mut rights = VIP_MEM_ATTRIBUTES { Ptag: ptag, ..Default::default() };
        check(VipRegisterMem(nic, outbox.cast(), size, &mut rights, &mut memory));
        for message in [outbox, inbox] {
            let data = VIP_PVOID64 { Address: (&raw mut (*message).count).cast() };
            let descriptor = &mut (*message).descriptor;
            (descriptor.CS.SegCount, descriptor.CS.Length) = (1, 4);
            descriptor.DS[0].Local = VIP_DATA_SEGMENT { Data: data, Handle: memory, Length: 4 };
        }
        let mut attributes = VIP_VI_ATTRIBUTES {
            ReliabilityLevel: VIP_SERVICE_RELIABLE_DELIVERY,
            MaxTransferSize: 4,
            Ptag: ptag,
            ..Default::default()
        };
        check(VipCreateVi(nic, &mut attributes, null_mut(), null_mut(), &mut vi));

        // A receive must be posted before its message comes, so the first goes in before connecting.
        check(VipPostRecv(vi, inbox.cast(), memory));
        let mut info = VIP_NIC_ATTRIBUTES::default();
        check(VipQueryNic(nic, &mut info));
        let host = std::slice::from_raw_parts(info.LocalNicAddress, info.NicAddressLen.into());
        let (mut own, mut other) = (net_address(host, own_name), net_address(host, other_name));
        check(VipConnectPeerRequest(
            vi,
            (&raw mut own).cast(),
            (&raw mut other).cast(),
            TIMEOUT_MS,
        ));
        check(VipConnectPeerWait(vi, &mut attributes));

        let mut count = 0;
        for turn in 0..2 * ROUNDS {
            if turn.is_multiple_of(2) == begins {
                (*outbox).count = count + 1;
                check(VipPostSend(vi, outbox.cast(), memory));
                check(VipSendWait(vi, TIMEOUT_MS, &mut done));
            } else {
                check(VipRecvWait(vi, TIMEOUT_MS, &mut done));
                count = (*inbox).count;
                check(VipPostRecv(vi, inbox.cast(), memory));
            }
        }

        // Only an idle VI with empty queues can be destroyed. The disconnect flushes the last receive.
        check(VipDisconnect(vi));
        assert_eq!(VipRecvDone(vi, &mut done), VIP_DESCRIPTOR_ERROR);
        check(VipDestroyVi(vi));
        check(VipDeregisterMem(nic, outbox.cast(), memory));
        check(VipDestroyPtag(nic, ptag));
        check(VipCloseNic(nic));
        count
    }
}
