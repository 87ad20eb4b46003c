//! Completion queues, and the channel that reports on them.

use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;
use std::{io, ptr};

use rdma_sys::*;

use super::context::Context;
use super::library::{Owned, api};
use crate::os::fork::{ForeignFd, above_standard_fds};
use crate::os::socket::would_block;

pub(crate) const POLL_BATCH: usize = 16;

/// How a request has ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Status {
    Success,
    /// The target has refused its key, address or rights.
    AccessDenied,
    /// No acknowledgement came. That does not show whether the request has landed.
    TimedOut,
    Failed,
}

/// What a request was is told by its id, and never by the opcode: some versions of irdma report
/// every receive with immediate data as an RDMA write.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Completion {
    pub(crate) id: u64,
    pub(crate) queue_pair: u32,
    pub(crate) status: Status,
    /// These two mean something only for a receive that succeeded.
    pub(crate) len: u32,
    pub(crate) immediate: u32,
}

impl Completion {
    #[inline(always)]
    fn of(entry: &ibv_wc) -> Self {
        let has_immediate = entry.wc_flags & ibv_wc_flags::IBV_WC_WITH_IMM.0 != 0;
        // SAFETY: both fields of the union are plain numbers.
        let immediate = unsafe { entry.imm_data_invalidated_rkey_union.imm_data };
        Self {
            id: entry.wr_id,
            queue_pair: entry.qp_num,
            status: match entry.status {
                ibv_wc_status::IBV_WC_SUCCESS => Status::Success,
                ibv_wc_status::IBV_WC_REM_ACCESS_ERR => Status::AccessDenied,
                ibv_wc_status::IBV_WC_RETRY_EXC_ERR => Status::TimedOut,
                _ => Status::Failed,
            },
            len: entry.byte_len,
            immediate: if has_immediate { u32::from_be(immediate) } else { 0 },
        }
    }
}

/// Room for one poll. It is kept, as a provider writes only some fields of each entry.
pub(crate) struct Batch([ibv_wc; POLL_BATCH]);

impl Default for Batch {
    fn default() -> Self {
        // SAFETY: all-zero is valid for the structure.
        Self(unsafe { std::mem::zeroed() })
    }
}

pub(crate) struct CompletionChannel {
    events: ForeignFd,
    channel: Owned<ibv_comp_channel>,
    context: Arc<Context>,
}

impl CompletionChannel {
    pub(crate) fn new(context: &Arc<Context>) -> io::Result<Arc<Self>> {
        // SAFETY: the context is live, and the result keeps it.
        let create = || unsafe { (api().ibv_create_comp_channel)(context.context.raw()) };
        let commands = &context.context.commands;
        let channel =
            above_standard_fds(|| commands.create(create, api().ibv_destroy_comp_channel))?;
        // SAFETY: libibverbs reads the number from this field at each use.
        let events = unsafe { ForeignFd::adopt(&mut (*channel.raw()).fd) }?;
        Ok(Arc::new(Self { events, channel, context: context.clone() }))
    }

    /// The number of a CQ that has reported. An error means that the device has failed.
    pub(crate) fn take_event(&self) -> io::Result<Option<usize>> {
        let (mut cq, mut number) = (ptr::null_mut(), ptr::null_mut());
        // SAFETY: the channel is live, and each event is acknowledged at once.
        unsafe {
            if (api().ibv_get_cq_event)(self.channel.raw(), &mut cq, &mut number) != 0 {
                let error = io::Error::last_os_error();
                return if would_block(&error) { Ok(None) } else { Err(error) };
            }
            (api().ibv_ack_cq_events)(cq, 1);
        }
        Ok(Some(number.addr()))
    }
}

impl Drop for CompletionChannel {
    fn drop(&mut self) {
        // If the program has closed the fd, this keeps libibverbs from closing its number.
        self.events.check();
        self.events.hand_back();
    }
}

impl AsFd for CompletionChannel {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.events.as_fd()
    }
}

pub(crate) struct Cq {
    pub(super) cq: Owned<ibv_cq>,
    _channel: Arc<CompletionChannel>,
}

impl Cq {
    /// `number` names it in the channel's events.
    pub(crate) fn new(
        channel: &Arc<CompletionChannel>,
        entries: usize,
        number: usize,
    ) -> io::Result<Arc<Self>> {
        let (context, number) =
            (channel.context.context.raw(), ptr::without_provenance_mut(number));
        // SAFETY: the context and the channel are live, and the result keeps them.
        let create = || unsafe {
            (api().ibv_create_cq)(context, entries as i32, number, channel.channel.raw(), 0)
        };
        let cq = channel.channel.commands.create(create, api().ibv_destroy_cq)?;
        Ok(Arc::new(Self { cq, _channel: channel.clone() }))
    }

    /// Takes a batch of completions. An error means that the device has failed.
    #[inline(always)]
    pub(crate) fn poll<'a>(
        &self,
        entries: &'a mut Batch,
    ) -> io::Result<impl ExactSizeIterator<Item = Completion> + use<'a>> {
        // SAFETY: the array has room for a batch.
        let count =
            unsafe { ibv_poll_cq(self.cq.raw(), POLL_BATCH as i32, entries.0.as_mut_ptr()) };
        let count = usize::try_from(count).map_err(|_| io::ErrorKind::Other)?;
        Ok(entries.0[..count].iter().map(Completion::of))
    }

    /// Has the next completion cause one event.
    pub(crate) fn request_event(&self) {
        // SAFETY: the CQ is live.
        let _ = self.cq.commands.call_quickly(|| unsafe { ibv_req_notify_cq(self.cq.raw(), 0) });
    }
}
