//! One path to the peer: a device, a port, and the QPs that go through it. It knows nothing of the
//! connection's socket.

use std::io;
use std::sync::Arc;

use super::address::PairName;
use super::buffers::Window;
use super::cache::Cache;
use super::device::Device;
use super::initiator::Initiator;
use super::messages::Messages;
use super::qp_thread::DeferredDestroy;
use super::send_queue::Destination;
use super::sys::{Completion, MAX_SEGMENTS, Path, Rights, Status};
use super::target::Target;
use super::worker::{Completions, IfBusy, Member, Serial};
use crate::os::span::Span;
use crate::transport::direct::{
    Direct, Grant, Opcode, Outcome, Protection, ReceiveKey, RemoteKey, Transfer,
};
use crate::transport::pipe::Failure;
use crate::via::region::MemHandle;

/// The fields are dropped in order: QPs before the memory that they touch.
pub(super) struct Rail {
    pub(super) initiator: Initiator,
    pub(super) target: Target,
    pub(super) messages: Messages,
    cache: Cache,
    pub(super) member: Member,
    device: Arc<Device>,
    path: Path,
    completions: Completions,
    /// Something has happened on the device since the port was last looked at.
    is_port_unchecked: bool,
    /// Set where there are other rails. Last, so that it is then the only owner of the QPs.
    pub(super) deferred_destroy: Option<DeferredDestroy>,
}

impl Drop for Rail {
    fn drop(&mut self) {
        if let Some(deferred) = &mut self.deferred_destroy {
            let own = Some(self.messages.queue_pair.queue_pair.clone());
            let all = [own, self.initiator.queue_pair(), self.target.queue_pair()];
            for queue_pair in all.into_iter().flatten() {
                deferred.add(queue_pair);
            }
        }
    }
}

impl Rail {
    pub(super) fn new(device: Arc<Device>, member: Member) -> io::Result<Self> {
        Ok(Self {
            initiator: Initiator::default(),
            target: Target::default(),
            messages: Messages::new(&member)?,
            cache: Cache::new(device.domains.clone(), None),
            member,
            device,
            path: Path::default(),
            completions: Completions::new(),
            is_port_unchecked: false,
            deferred_destroy: None,
        })
    }

    /// `theirs` is what the peer can receive.
    pub(super) fn connect(
        &mut self,
        path: Path,
        queue_pair: u32,
        theirs: Window,
    ) -> io::Result<()> {
        self.path = path;
        self.messages.connect(&path, queue_pair, theirs)
    }

    /// Takes in what the device has done.
    pub(super) fn collect(&mut self, if_busy: IfBusy) {
        if self.member.poll(&mut self.completions, if_busy).is_err() {
            self.messages.failure.get_or_insert(Failure::Device);
        }
        if !self.completions.is_empty() {
            for index in 0..self.completions.len() {
                let (serial, completion) = self.completions[index];
                self.on_completion(serial, &completion);
            }
            self.completions.clear();
            self.messages.report();
        }
        if self.member.take_alert() {
            self.on_alert();
        }
    }

    #[inline]
    fn on_completion(&mut self, serial: Serial, completion: &Completion) {
        if serial == self.messages.queue_pair.serial {
            if let Some(count) = self.messages.on_completion(completion) {
                self.initiator.on_target_closed(count);
            }
        } else if Some(serial) == self.initiator.serial() {
            // The path has been silent for as long as the pipe's QP would allow.
            if completion.status == Status::TimedOut {
                self.messages.failure.get_or_insert(Failure::Silent);
                // Destroying a QP on a cut path can take seconds, which the other rails cannot spare.
                if let Some(deferred) = &mut self.deferred_destroy
                    && let Some(queue_pair) = self.initiator.queue_pair()
                {
                    deferred.add(queue_pair);
                }
            }
            self.initiator.on_completion(completion);
        } else if Some(serial) == self.target.serial() {
            self.target.on_completion(completion);
        }
    }

    #[cold]
    fn on_alert(&mut self) {
        self.is_port_unchecked = true;
        if self.device.has_failed() {
            self.messages.failure = Some(Failure::Device);
        }
    }

    /// Whether the port has been found down since the last call.
    pub(super) fn take_port_down(&mut self) -> bool {
        std::mem::take(&mut self.is_port_unchecked)
            && !self.device.context.port(self.path.port).is_ok_and(|port| port.is_active)
    }
}

/// Direct access by this side.
impl Rail {
    /// Whether the device could make such a transfer, if the peer allowed it.
    #[inline]
    pub(super) fn can_make(&mut self, transfer: &Transfer<'_>) -> bool {
        match transfer.opcode {
            Opcode::Send { .. } => {
                let is_pinned = |&region| self.cache.get(region, Rights::empty()).is_some();
                transfer.remote.len <= self.path.longest_message
                    && transfer.local.len() <= MAX_SEGMENTS.min(self.device.context.limits.segments)
                    && transfer.local_regions.iter().all(is_pinned)
            }
            Opcode::Read => self.path.reads != 0,
            Opcode::Write => true,
            Opcode::Atomic(..) => false,
        }
    }

    /// See `Initiator::question`.
    pub(super) fn question(&mut self, transfer: &Transfer<'_>) -> Option<PairName> {
        let is_send = matches!(transfer.opcode, Opcode::Send { .. });
        let region = if is_send { None } else { Some(transfer.region) };
        self.initiator.question(region, &mut self.cache, &self.member, &self.path)
    }

    pub(super) fn learn(&mut self, key: RemoteKey) {
        self.initiator.learn(key, &self.path);
    }

    /// # Safety
    /// As for `DirectAccess::start`.
    #[inline(always)]
    pub(super) unsafe fn start_rdma(
        &mut self,
        transfer: &Transfer<'_>,
        destination: Destination,
        is_whole: bool,
    ) -> Direct {
        // SAFETY: as the caller promises.
        unsafe { self.initiator.start_rdma(transfer, destination, is_whole, &mut self.cache) }
    }

    /// # Safety
    /// As for `DirectAccess::start`.
    pub(super) unsafe fn start_send(
        &mut self,
        transfer: &Transfer<'_>,
        announces: Option<u64>,
    ) -> Direct {
        // SAFETY: as the caller promises.
        unsafe { self.initiator.start_send(transfer, announces, &mut self.cache) }
    }
}

/// Direct access by the peer, and the end of all direct access.
impl Rail {
    pub(super) fn answer(&mut self, name: PairName, grant: Option<Grant>) -> RemoteKey {
        if self.target.is_new(name) {
            self.target.connect(name, &mut self.cache, &self.member, &self.path);
        }
        self.target.answer(grant, &mut self.cache)
    }

    pub(super) fn post_receive(
        &mut self,
        message: u64,
        region: MemHandle,
        buffer: Span,
    ) -> ReceiveKey {
        self.target.post_receive(message, region, buffer, &mut self.cache)
    }

    /// When this returns, nothing more lands of the direct transfers that the peer has started.
    pub(super) fn close_target(&mut self) {
        if let Some(name) = self.target.stop() {
            // The peer may have been told that a send has arrived, so its completion must not be lost.
            self.collect(IfBusy::Wait);
            self.target.close(name);
            self.messages.announce_closed_target(name.count());
        }
    }

    pub(super) fn relies_on(&self, region: MemHandle) -> bool {
        self.cache.has(region) || self.initiator.is_touching(Some(region))
    }

    /// Stops touching one region or all, at once. The peer's keys and our posted receives end with
    /// the registration, when every connection that holds it has done this.
    pub(super) fn revoke(&mut self, region: Option<MemHandle>) {
        if self.initiator.is_touching(region) {
            self.initiator.reset(Outcome::Unknown);
        }
        self.cache.forget(region);
    }

    /// QPs cannot change their domain, so they go.
    #[inline]
    pub(super) fn set_protection(&mut self, protection: Option<Protection>) {
        if self.cache.protection() != protection {
            self.change_protection(protection);
        }
    }

    #[cold]
    fn change_protection(&mut self, protection: Option<Protection>) {
        self.initiator.reset(Outcome::Unknown);
        match protection {
            Some(_) => self.close_target(),
            // The peer is about to hear of the end.
            None => self.target = Target::default(),
        }
        self.cache = Cache::new(self.device.domains.clone(), protection);
    }
}
