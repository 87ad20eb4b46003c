//! Completion queues.

use std::ffi::c_int;

use vipl::provider::{self, Handle};
use vipl::{Result, WorkQueue};

use crate::boundary::*;
use crate::call::{self, export};
use crate::tsan::{self, Order};
use crate::*;

/// The outputs are written only if there is an entry.
#[inline]
fn take(
    vi: Pointer<VIP_VI_HANDLE>,
    is_recv: Pointer<VIP_BOOLEAN>,
    look: impl FnOnce() -> Result<Option<(Handle, WorkQueue)>>,
) -> Result<VIP_RETURN> {
    let (vi, is_recv) = (vi.needed()?, is_recv.needed()?);
    let Some((handle, queue)) = look()? else { return Ok(VIP_NOT_DONE) };
    tsan::after_completion(handle, queue, true);
    vi.set(pointer_of(handle));
    is_recv.set((queue == WorkQueue::Recv).into());
    Ok(VIP_SUCCESS)
}

export! {
    data:

    /// Takes the oldest entry, if there is one.
    fn VipCQDone(cq: VIP_CQ_HANDLE => Handle, vi: *mut VIP_VI_HANDLE => Pointer<_>, is_recv: *mut VIP_BOOLEAN => Pointer<_>) {
        call::data("VipCQDone", || take(vi, is_recv, || provider::cq_done(cq)))
    }

    /// Waits for an entry, and takes it.
    fn VipCQWait(cq: VIP_CQ_HANDLE => Handle, timeout: VIP_ULONG => Timeout, vi: *mut VIP_VI_HANDLE => Pointer<_>, is_recv: *mut VIP_BOOLEAN => Pointer<_>) {
        call::data("VipCQWait", || take(vi, is_recv, || provider::cq_wait(cq, timeout).map(Some)))
    }
}

export! {
    /// Makes a completion queue.
    fn VipCreateCQ(nic: VIP_NIC_HANDLE => Handle, size: VIP_ULONG => usize, cq: *mut VIP_CQ_HANDLE => Pointer<_>) {
        let cq = cq.needed()?;
        provider::create_cq(nic, size).map(|handle| cq.set(pointer_of(handle)))
    }

    /// Destroys a completion queue that no VI uses.
    fn VipDestroyCQ(cq: VIP_CQ_HANDLE => Handle) {
        tsan::destroying(|| provider::destroy_cq(cq))
    }

    /// Changes the size of a completion queue, losing no entry.
    fn VipResizeCQ(cq: VIP_CQ_HANDLE => Handle, size: VIP_ULONG => usize) {
        provider::resize_cq(cq, size)
    }

    /// Has the next entry given to a handler.
    fn VipCQNotify(cq: VIP_CQ_HANDLE => Handle, context: VIP_PVOID => UserContext, handler: VIP_CQ_CALLBACK => VIP_CQ_CALLBACK) {
        let handler = handler.ok_or_else(null_pointer)?;
        let call = move |nic, vi, queue| {
            tsan::after_completion(vi, queue, true);
            // SAFETY: the program gave this handler for this context.
            tsan::handler(cq, || unsafe { handler(context.pointer(), pointer_of(nic), pointer_of(vi), (queue == WorkQueue::Recv).into()) });
        };
        tsan::release(Order::Given(cq));
        provider::cq_notify(cq, Box::new(call))
    }

    /// Gives an fd that is readable when a completion queue has an entry.
    fn VipxCQEventFd(cq: VIP_CQ_HANDLE => Handle, fd: *mut c_int => Pointer<_>) {
        let fd = fd.needed()?;
        provider::cq_event(cq).map(|event| fd.set(event))
    }
}
