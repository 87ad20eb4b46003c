//! Posting descriptors, and taking them back.

use std::ffi::c_int;

use vipl::Result;
use vipl::WorkQueue::{self, Recv, Send};
use vipl::provider::{self, Dequeued, DescriptorAddress, Handle};

use crate::boundary::*;
use crate::*;

type Posting = Option<DescriptorAddress>;
type Output = Pointer<*mut VIP_DESCRIPTOR>;
type Slot = Place<*mut VIP_DESCRIPTOR>;

#[inline(always)]
fn post(vi: Handle, queue: WorkQueue, descriptor: Posting, region: VIP_MEM_HANDLE) -> Result<()> {
    // SAFETY: as the crate's contract says of registered memory.
    unsafe { provider::post(vi, queue, descriptor.ok_or_else(null_pointer)?, region) }
}

fn post_atomic(vi: Handle, descriptor: Posting, region: VIP_MEM_HANDLE) -> Result<()> {
    // SAFETY: as the crate's contract says of registered memory.
    unsafe { provider::post_atomic(vi, descriptor.ok_or_else(null_pointer)?, region) }
}

/// Programs loop until the pointer is null, whatever the code, so null is stored whenever nothing
/// is dequeued.
#[inline(always)]
fn hand_over(output: &Slot, found: Result<Dequeued>) -> Result<VIP_RETURN> {
    let (descriptor, code) = match found {
        Ok(Dequeued::Done(descriptor, status)) => {
            (Some(descriptor), Ok(if status.is_ok() { VIP_SUCCESS } else { VIP_DESCRIPTOR_ERROR }))
        }
        Ok(Dequeued::NotDone) => (None, Ok(VIP_NOT_DONE)),
        Ok(Dequeued::Empty) => (None, Ok(VIP_DESCRIPTOR_ERROR)),
        Err(error) => (None, Err(error)),
    };
    output.set(descriptor_pointer(descriptor));
    code
}

#[inline(always)]
fn done(vi: Handle, queue: WorkQueue, output: Output) -> Result<VIP_RETURN> {
    let output = output.needed()?;
    match provider::done_inline(vi, queue) {
        Some(found) => hand_over(&output, Ok(found)),
        None => Ok(done_in_full(vi, output, queue)),
    }
}

/// A `Result` would come back through memory, and make the brief way do so too, with a stall.
#[cold]
#[inline(never)]
fn done_in_full(vi: Handle, output: Slot, queue: WorkQueue) -> VIP_RETURN {
    let name = if queue == Send { "VipSendDone" } else { "VipRecvDone" };
    guarded(name, || hand_over(&output, provider::done(vi, queue)))
}

fn wait(vi: Handle, queue: WorkQueue, timeout: Timeout, output: Output) -> Result<VIP_RETURN> {
    hand_over(&output.needed()?, provider::wait(vi, queue, timeout))
}

fn notify(vi: Handle, queue: WorkQueue, context: Context, handler: VIP_VI_CALLBACK) -> Result<()> {
    let handler = handler.ok_or_else(null_pointer)?;
    // SAFETY: the program gave this handler for this context.
    let call = move |nic, descriptor, _| unsafe {
        handler(
            context.pointer(),
            pointer_of(nic),
            pointer_of(vi),
            descriptor_pointer(Some(descriptor)),
        )
    };
    provider::notify(vi, queue, Box::new(call))
}

fn event(vi: Handle, queue: WorkQueue, fd: Pointer<c_int>) -> Result<()> {
    let fd = fd.needed()?;
    provider::queue_event(vi, queue).map(|event| fd.set(event))
}

export! {
    /// Posts a send or an RDMA operation.
    fn VipPostSend(vi: VIP_VI_HANDLE => Handle, descriptor: *mut VIP_DESCRIPTOR => Posting, region: VIP_MEM_HANDLE => u32) {
        post(vi, Send, descriptor, region)
    }

    /// Posts a fetch-and-add or a compare-and-swap.
    fn VipxPostAtomic(vi: VIP_VI_HANDLE => Handle, descriptor: *mut VIPX_ATOMIC_DESCRIPTOR => Posting, region: VIP_MEM_HANDLE => u32) {
        post_atomic(vi, descriptor, region)
    }

    /// Posts a receive.
    fn VipPostRecv(vi: VIP_VI_HANDLE => Handle, descriptor: *mut VIP_DESCRIPTOR => Posting, region: VIP_MEM_HANDLE => u32) {
        post(vi, Recv, descriptor, region)
    }

    /// Dequeues the head of the send queue, if it has finished.
    fn VipSendDone(vi: VIP_VI_HANDLE => Handle, descriptor: *mut *mut VIP_DESCRIPTOR => Output) {
        done(vi, Send, descriptor)
    }

    /// Dequeues the head of the receive queue, if it has finished.
    fn VipRecvDone(vi: VIP_VI_HANDLE => Handle, descriptor: *mut *mut VIP_DESCRIPTOR => Output) {
        done(vi, Recv, descriptor)
    }

    /// Waits for the head of the send queue, and dequeues it.
    fn VipSendWait(vi: VIP_VI_HANDLE => Handle, timeout: VIP_ULONG => Timeout, descriptor: *mut *mut VIP_DESCRIPTOR => Output) {
        wait(vi, Send, timeout, descriptor)
    }

    /// Waits for the head of the receive queue, and dequeues it.
    fn VipRecvWait(vi: VIP_VI_HANDLE => Handle, timeout: VIP_ULONG => Timeout, descriptor: *mut *mut VIP_DESCRIPTOR => Output) {
        wait(vi, Recv, timeout, descriptor)
    }

    /// Has the next completion of the send queue given to a handler.
    fn VipSendNotify(vi: VIP_VI_HANDLE => Handle, context: VIP_PVOID => Context, handler: VIP_VI_CALLBACK => VIP_VI_CALLBACK) {
        notify(vi, Send, context, handler)
    }

    /// Has the next completion of the receive queue given to a handler.
    fn VipRecvNotify(vi: VIP_VI_HANDLE => Handle, context: VIP_PVOID => Context, handler: VIP_VI_CALLBACK => VIP_VI_CALLBACK) {
        notify(vi, Recv, context, handler)
    }

    /// Gives a descriptor that is readable when the head of the send queue has finished.
    fn VipxSendEventFd(vi: VIP_VI_HANDLE => Handle, fd: *mut c_int => Pointer<_>) {
        event(vi, Send, fd)
    }

    /// Gives a descriptor that is readable when the head of the receive queue has finished.
    fn VipxRecvEventFd(vi: VIP_VI_HANDLE => Handle, fd: *mut c_int => Pointer<_>) {
        event(vi, Recv, fd)
    }
}
