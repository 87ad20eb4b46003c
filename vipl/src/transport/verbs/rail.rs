//! One path to the peer: a device, a port, and the queue pairs that go through it. It knows nothing
//! of the connection's socket.

use std::io;
use std::sync::Arc;

use super::address::PairName;
use super::buffers::Window;
use super::cache::Cache;
use super::connector::DeferredDestroy;
use super::device::Device;
use super::initiator::Initiator;
use super::messages::Messages;
use super::sys::{Path, Rights};
use super::target::Target;
use super::worker::{Completions, IfBusy, Member};
use crate::transport::direct::{Direct, Grant, Protection, RemoteKey, Transfer};
use crate::transport::pipe::Failure;
use crate::via::region::MemHandle;

/// The fields are dropped in order: queue pairs before the memory that they touch.
pub(super) struct Rail {
    pub(super) initiator: Initiator,
    target: Target,
    pub(super) messages: Messages,
    cache: Cache,
    pub(super) member: Member,
    device: Arc<Device>,
    path: Path,
    completions: Completions,
    /// Something has happened on the device since the port was last looked at.
    is_port_unchecked: bool,
    /// Set where there are other rails. Last, so that it is then the only owner of the queue pairs.
    pub(super) deferred_destroy: Option<DeferredDestroy>,
}

impl Drop for Rail {
    fn drop(&mut self) {
        if let Some(deferred) = &mut self.deferred_destroy {
            let own = Some(self.messages.queue_pair.queue_pair.clone());
            let all = [own, self.initiator.queue_pair(), self.target.queue_pair()];
            all.into_iter().flatten().for_each(|queue_pair| deferred.add(queue_pair));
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

    pub(super) fn connect(
        &mut self,
        path: Path,
        queue_pair: u32,
        windows: [Window; 2],
    ) -> io::Result<()> {
        self.path = path;
        self.messages.connect(&path, queue_pair, windows)
    }

    /// Takes in what the device has done.
    #[inline]
    pub(super) fn collect(&mut self, if_busy: IfBusy) {
        if self.member.poll(&mut self.completions, if_busy).is_err() {
            self.messages.failure.get_or_insert(Failure::Device);
        }
        if !self.completions.is_empty() {
            self.on_completions();
        }
        if self.member.take_alert() {
            self.on_alert();
        }
    }

    fn on_completions(&mut self) {
        for (serial, completion) in self.completions.drain(..) {
            if serial == self.messages.queue_pair.serial {
                if let Some(count) = self.messages.on_completion(&completion) {
                    self.initiator.on_target_closed(count);
                }
            } else if Some(serial) == self.initiator.serial() {
                self.initiator.on_completion(&completion);
            } else if Some(serial) == self.target.serial() {
                self.target.on_completion();
            }
        }
        self.messages.report();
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

    /// When this returns, nothing more lands of the direct transfers that the peer has started.
    pub(super) fn close_target(&mut self) {
        if let Some(name) = self.target.close() {
            self.messages.announce_closed_target(name.count());
        }
    }
}

/// Direct access.
impl Rail {
    /// # Safety
    /// As for `DirectAccess::start`.
    pub(super) unsafe fn start(&mut self, transfer: &Transfer<'_>) -> Direct {
        // SAFETY: as the caller promises.
        unsafe { self.initiator.start(transfer, &mut self.cache, &self.member, &self.path) }
    }

    /// Whether the device can be given a receive's buffer in that region.
    pub(super) fn can_receive_in(&mut self, region: MemHandle) -> bool {
        self.cache.get(region, Rights::LOCAL_WRITE).is_some()
    }

    pub(super) fn learn(&mut self, key: RemoteKey) {
        self.initiator.learn(key, &self.path);
    }

    pub(super) fn answer(&mut self, name: PairName, grant: Grant) -> Option<RemoteKey> {
        self.target.answer(name, grant, &mut self.cache, &self.member, &self.path)
    }

    pub(super) fn relies_on(&self, region: MemHandle) -> bool {
        self.cache.has(region) || self.initiator.is_touching(Some(region))
    }

    /// Stops touching one region or all, at once. The peer's keys end with the registration, when
    /// every connection that holds it has done this.
    pub(super) fn revoke(&mut self, region: Option<MemHandle>) {
        if self.initiator.is_touching(region) {
            self.initiator.reset();
        }
        self.revoke_receive(region);
        self.cache.forget(region);
    }

    /// A receive that has been posted can be taken back only with its queue pair.
    pub(super) fn revoke_receive(&mut self, region: Option<MemHandle>) {
        if self.target.has_receive_in(region) {
            self.collect(IfBusy::Wait);
        }
        if self.target.has_receive_in(region) {
            self.close_target();
        }
    }

    /// Queue pairs cannot change their domain, so they go.
    pub(super) fn set_protection(&mut self, protection: Option<Protection>) {
        if self.cache.protection() != protection {
            self.initiator.reset();
            match protection {
                Some(_) => self.close_target(),
                // The peer is about to hear of the end.
                None => self.target = Target::default(),
            }
            self.cache = Cache::new(self.device.domains.clone(), protection);
        }
    }
}
