//! Posting descriptors, and taking them back.

use std::ffi::c_int;

use vipl::Result;
use vipl::WorkQueue::{self, Recv, Send};
use vipl::provider::{self, Dequeued, DescriptorAddress, Handle, Status, unlikely};

use crate::boundary::*;
use crate::call::{self, export};
use crate::tsan::{self, Order};
use crate::*;

type Posting = Option<DescriptorAddress>;
type Output = Pointer<*mut VIP_DESCRIPTOR>;

const SEND: bool = true;
const RECV: bool = false;

/// The queue is a constant, so that each export has a closure of its own, which is inlined.
#[inline(always)]
fn post<const IS_SEND: bool>(
    vi: Handle,
    descriptor: Posting,
    region: VIP_MEM_HANDLE,
) -> VIP_RETURN {
    let (name, queue) = if IS_SEND { ("VipPostSend", Send) } else { ("VipPostRecv", Recv) };
    let inline = || {
        // SAFETY: as the crate's contract says of registered memory.
        let is_posted = unsafe { provider::post_inline(vi, queue, descriptor?, region.into()) };
        if is_posted { Some(VIP_SUCCESS) } else { None }
    };
    call::inline(name, inline).unwrap_or_else(|| {
        unlikely();
        post_in_full::<IS_SEND>(vi, descriptor.map_or(0, |it| it.0), region)
    })
}

fn post_atomic(vi: Handle, descriptor: Posting, region: VIP_MEM_HANDLE) -> VIP_RETURN {
    call::data("VipxPostAtomic", || {
        tsan::before_post(vi, Send);
        // SAFETY: as the crate's contract says of registered memory.
        unsafe { provider::post_atomic(vi, descriptor.ok_or_else(null_pointer)?, region.into()) }
    })
}

/// The arguments stay in the registers that they came in. It is not cold, as TCP and ofi use only this.
#[inline(never)]
fn post_in_full<const IS_SEND: bool>(
    vi: Handle,
    address: usize,
    region: VIP_MEM_HANDLE,
) -> VIP_RETURN {
    let (name, queue) = if IS_SEND { ("VipPostSend", Send) } else { ("VipPostRecv", Recv) };
    call::data(name, || {
        if address == 0 {
            return Err(null_pointer());
        }
        let descriptor = DescriptorAddress(address);
        if queue == Send {
            // SAFETY: as the crate's contract says of registered memory.
            tsan::will_send(move || unsafe { provider::sources(vi, descriptor, region) });
        }
        tsan::before_post(vi, queue);
        // SAFETY: as the crate's contract says of registered memory.
        unsafe { provider::post(vi, queue, descriptor, region.into()) }
    })
}

#[inline(always)]
fn hand_over(output: &Place<*mut VIP_DESCRIPTOR>, found: Dequeued) -> VIP_RETURN {
    let (descriptor, code) = match found {
        Dequeued::Done(descriptor, status) => {
            (Some(descriptor), if status.is_ok() { VIP_SUCCESS } else { VIP_DESCRIPTOR_ERROR })
        }
        Dequeued::NotDone => (None, VIP_NOT_DONE),
        Dequeued::Empty => (None, VIP_DESCRIPTOR_ERROR),
    };
    output.set(descriptor_pointer(descriptor));
    code
}

#[inline(always)]
fn dequeue(
    name: &'static str,
    (vi, queue): (Handle, WorkQueue),
    output: Output,
    look: impl FnOnce() -> Result<Dequeued>,
) -> VIP_RETURN {
    // Programs loop until the pointer is null, whatever the code.
    if let Some(output) = output.optional() {
        output.set(descriptor_pointer(None));
    }
    call::data(name, || {
        let (output, found) = (output.needed()?, look()?);
        if let Dequeued::Done(_, status) = found {
            tsan::after_completion(vi, queue, status.is_ok());
        }
        Ok(hand_over(&output, found))
    })
}

#[inline(always)]
fn done<const IS_SEND: bool>(vi: Handle, output: Output) -> VIP_RETURN {
    let (name, queue) = if IS_SEND { ("VipSendDone", Send) } else { ("VipRecvDone", Recv) };
    let inline = || Some(hand_over(&output.optional()?, provider::done_inline(vi, queue)?));
    call::inline(name, inline).unwrap_or_else(|| {
        unlikely();
        done_in_full::<IS_SEND>(vi, output)
    })
}

#[inline(never)]
fn done_in_full<const IS_SEND: bool>(vi: Handle, output: Output) -> VIP_RETURN {
    let (name, queue) = if IS_SEND { ("VipSendDone", Send) } else { ("VipRecvDone", Recv) };
    dequeue(name, (vi, queue), output, || provider::done(vi, queue))
}

fn wait(vi: Handle, queue: WorkQueue, timeout: Timeout, output: Output) -> VIP_RETURN {
    let name = if queue == Send { "VipSendWait" } else { "VipRecvWait" };
    dequeue(name, (vi, queue), output, || provider::wait(vi, queue, timeout))
}

fn notify(
    vi: Handle,
    queue: WorkQueue,
    context: UserContext,
    handler: VIP_VI_CALLBACK,
) -> Result<()> {
    let handler = handler.ok_or_else(null_pointer)?;
    let call = move |nic, descriptor, status: Status| {
        let (nic, descriptor) = (pointer_of(nic), descriptor_pointer(Some(descriptor)));
        tsan::after_completion(vi, queue, status.is_ok());
        // SAFETY: the program gave this handler for this context.
        tsan::handler(vi, || unsafe {
            handler(context.pointer(), nic, pointer_of(vi), descriptor)
        });
    };
    tsan::release(Order::Given(vi));
    provider::notify(vi, queue, Box::new(call))
}

fn event(vi: Handle, queue: WorkQueue, fd: Pointer<c_int>) -> Result<()> {
    let fd = fd.needed()?;
    provider::queue_event(vi, queue).map(|event| fd.set(event))
}

export! {
    data:

    /// Posts a send or an RDMA operation.
    fn VipPostSend(vi: VIP_VI_HANDLE => Handle, descriptor: *mut VIP_DESCRIPTOR => Posting, region: VIP_MEM_HANDLE => u32) {
        post::<SEND>(vi, descriptor, region)
    }

    /// Posts a fetch-and-add or a compare-and-swap.
    fn VipxPostAtomic(vi: VIP_VI_HANDLE => Handle, descriptor: *mut VIPX_ATOMIC_DESCRIPTOR => Posting, region: VIP_MEM_HANDLE => u32) {
        post_atomic(vi, descriptor, region)
    }

    /// Posts a receive.
    fn VipPostRecv(vi: VIP_VI_HANDLE => Handle, descriptor: *mut VIP_DESCRIPTOR => Posting, region: VIP_MEM_HANDLE => u32) {
        post::<RECV>(vi, descriptor, region)
    }

    /// Dequeues the head of the send queue, if it has finished.
    fn VipSendDone(vi: VIP_VI_HANDLE => Handle, descriptor: *mut *mut VIP_DESCRIPTOR => Output) {
        done::<SEND>(vi, descriptor)
    }

    /// Dequeues the head of the receive queue, if it has finished.
    fn VipRecvDone(vi: VIP_VI_HANDLE => Handle, descriptor: *mut *mut VIP_DESCRIPTOR => Output) {
        done::<RECV>(vi, descriptor)
    }

    /// Waits for the head of the send queue, and dequeues it.
    fn VipSendWait(vi: VIP_VI_HANDLE => Handle, timeout: VIP_ULONG => Timeout, descriptor: *mut *mut VIP_DESCRIPTOR => Output) {
        wait(vi, Send, timeout, descriptor)
    }

    /// Waits for the head of the receive queue, and dequeues it.
    fn VipRecvWait(vi: VIP_VI_HANDLE => Handle, timeout: VIP_ULONG => Timeout, descriptor: *mut *mut VIP_DESCRIPTOR => Output) {
        wait(vi, Recv, timeout, descriptor)
    }
}

export! {
    /// Has the next completion of the send queue given to a handler.
    fn VipSendNotify(vi: VIP_VI_HANDLE => Handle, context: VIP_PVOID => UserContext, handler: VIP_VI_CALLBACK => VIP_VI_CALLBACK) {
        notify(vi, Send, context, handler)
    }

    /// Has the next completion of the receive queue given to a handler.
    fn VipRecvNotify(vi: VIP_VI_HANDLE => Handle, context: VIP_PVOID => UserContext, handler: VIP_VI_CALLBACK => VIP_VI_CALLBACK) {
        notify(vi, Recv, context, handler)
    }

    /// Gives an fd that is readable when the head of the send queue has finished.
    fn VipxSendEventFd(vi: VIP_VI_HANDLE => Handle, fd: *mut c_int => Pointer<_>) {
        event(vi, Send, fd)
    }

    /// Gives an fd that is readable when the head of the receive queue has finished.
    fn VipxRecvEventFd(vi: VIP_VI_HANDLE => Handle, fd: *mut c_int => Pointer<_>) {
        event(vi, Recv, fd)
    }
}
