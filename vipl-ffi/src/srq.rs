//! Shared receive queues.

use vipl::provider::{self, DescriptorAddress, Handle, ViQueues};

use crate::boundary::*;
use crate::call::{self, export};
use crate::tsan::{self, Order};
use crate::*;

export! {
    data:

    /// Adds a receive to a shared receive queue.
    fn VipxPostSrqRecv(srq: VIPX_SRQ_HANDLE => Handle, descriptor: *mut VIP_DESCRIPTOR => Option<DescriptorAddress>, region: VIP_MEM_HANDLE => u32) {
        call::data("VipxPostSrqRecv", || {
            tsan::release(Order::SharedReceives);
            // SAFETY: as the crate's contract says of registered memory.
            unsafe { provider::srq_post(srq, descriptor.ok_or_else(null_pointer)?, region.into()) }
        })
    }
}

export! {
    /// Makes a shared receive queue.
    fn VipxCreateSrq(nic: VIP_NIC_HANDLE => Handle, ptag: VIP_PROTECTION_HANDLE => Handle, srq: *mut VIPX_SRQ_HANDLE => Pointer<_>) {
        let srq = srq.needed()?;
        provider::create_srq(nic, ptag).map(|handle| srq.set(pointer_of(handle)))
    }

    /// Destroys a shared receive queue that is unused and empty.
    fn VipxDestroySrq(srq: VIPX_SRQ_HANDLE => Handle) {
        tsan::destroying(|| provider::destroy_srq(srq))
    }

    /// Makes an idle VI that draws its receives from a shared receive queue.
    fn VipxCreateViWithSrq(
        nic: VIP_NIC_HANDLE => Handle,
        attributes: *mut VIP_VI_ATTRIBUTES => Pointer<_>,
        send_cq: VIP_CQ_HANDLE => Handle,
        recv_cq: VIP_CQ_HANDLE => Handle,
        srq: VIPX_SRQ_HANDLE => Handle,
        vi: *mut VIP_VI_HANDLE => Pointer<_>,
    ) {
        provider::srq_len(srq)?;
        crate::vi::create(nic, attributes, ViQueues { send_cq, recv_cq, srq }, vi)
    }

    /// Takes back a receive that no VI has drawn.
    fn VipxSrqReclaim(srq: VIPX_SRQ_HANDLE => Handle, descriptor: *mut *mut VIP_DESCRIPTOR => Pointer<_>) {
        let output = descriptor.needed()?;
        let found = provider::srq_reclaim(srq)?;
        tsan::acquire(Order::SharedReceives);
        output.set(descriptor_pointer(found));
        Ok(if found.is_some() { VIP_SUCCESS } else { VIP_DESCRIPTOR_ERROR })
    }

    /// Reports how many receives no VI has drawn.
    fn VipxQuerySrq(srq: VIPX_SRQ_HANDLE => Handle, available: *mut VIP_ULONG => Pointer<_>) {
        let available = available.needed()?;
        provider::srq_len(srq).map(|len| available.set(len as VIP_ULONG))
    }

    /// Has a handler called once, when fewer receives than a level are left.
    fn VipxSrqNotify(srq: VIPX_SRQ_HANDLE => Handle, level: VIP_ULONG => usize, context: VIP_PVOID => UserContext, handler: VIPX_SRQ_CALLBACK => VIPX_SRQ_CALLBACK) {
        let handler = handler.ok_or_else(null_pointer)?;
        // SAFETY: the program gave this handler for this context.
        let call = move |nic| tsan::handler(srq, || unsafe { handler(context.pointer(), pointer_of(nic), pointer_of(srq)) });
        tsan::release(Order::Given(srq));
        provider::srq_notify(srq, level, Box::new(call))
    }
}
