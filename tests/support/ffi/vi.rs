//! A VI and its work queues.

use super::*;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Queue {
    Send,
    Recv,
}

/// What `done` and `wait` give for a descriptor if the call stored nothing, not even null.
pub const UNTOUCHED: *mut VIP_DESCRIPTOR = std::ptr::dangling_mut();

#[derive(Clone, Copy, Debug)]
pub struct Vi(pub VIP_VI_HANDLE);

impl Vi {
    pub fn post(self, queue: Queue, descriptor: Desc) -> Desc {
        let post = if queue == Send { VipPostSend } else { VipPostRecv };
        ok!(post(self.0, descriptor.pointer, descriptor.handle));
        descriptor
    }

    pub fn done(self, queue: Queue) -> (VIP_RETURN, *mut VIP_DESCRIPTOR) {
        let (done, mut found) = (if queue == Send { VipSendDone } else { VipRecvDone }, UNTOUCHED);
        (call!(done(self.0, &mut found)), found)
    }

    pub fn wait(self, queue: Queue, timeout: VIP_ULONG) -> (VIP_RETURN, *mut VIP_DESCRIPTOR) {
        let (wait, mut found) = (if queue == Send { VipSendWait } else { VipRecvWait }, UNTOUCHED);
        (call!(wait(self.0, timeout, &mut found)), found)
    }

    /// Waits for the head of a queue, which must be `descriptor`, and gives its status.
    #[track_caller]
    pub fn take(self, queue: Queue, descriptor: Desc) -> u32 {
        let (code, found) = self.wait(queue, PATIENCE);
        assert_eq!(found, descriptor.pointer, "the wait gave {code}");
        let failed = descriptor.status() & VIP_STATUS_ERROR_MASK != 0;
        assert_eq!(code, if failed { VIP_DESCRIPTOR_ERROR } else { VIP_SUCCESS });
        descriptor.status()
    }

    #[track_caller]
    pub fn expect(self, queue: Queue, descriptor: Desc, status: u32) -> Desc {
        let found = self.take(queue, descriptor);
        assert!(found == status, "the status is {found:#x}, and not {status:#x}");
        descriptor
    }

    /// The state, the attributes, and whether each queue is empty.
    pub fn query(self) -> (VIP_VI_STATE, VIP_VI_ATTRIBUTES, [VIP_BOOLEAN; 2]) {
        let (mut state, mut attributes, mut send) = Default::default();
        let recv = get!(VipQueryVi(self.0, &mut state, &mut attributes, &mut send));
        (state, attributes, [send, recv])
    }

    pub fn transport(self) -> &'static str {
        let name = get!(VipxQueryTransport(self.0));
        call!(std::ffi::CStr::from_ptr(name)).to_str().unwrap()
    }

    pub fn state(self) -> VIP_VI_STATE {
        self.query().0
    }

    #[track_caller]
    pub fn await_state(self, state: VIP_VI_STATE) {
        until("a VI's state", || (self.state() == state).then_some(()));
    }

    pub fn disconnect(self) {
        ok!(VipDisconnect(self.0));
        assert_eq!(self.state(), VIP_STATE_IDLE);
    }

    /// Disconnect, drain and destroy, which must succeed at the first try.
    pub fn destroy(self) {
        self.disconnect();
        for queue in [Send, Recv] {
            while !self.done(queue).1.is_null() {}
        }
        ok!(VipDestroyVi(self.0));
    }
}
