//! What the state machine needs of devices and of the clock. No method blocks.

use std::sync::Arc;
use std::time::Instant;

use crate::transport::pipe::Failure;
use crate::transport::verbs::address::VerbsAddress;
use crate::transport::verbs::ports::Source;
use crate::transport::verbs::probe::Probed;

pub(crate) trait RailIo {
    type Candidate: Candidate<Rail = Self::Rail>;
    type Rail: Rail;

    fn now(&self) -> Instant;

    /// The local ports that are allowed and active.
    fn sources(&mut self) -> Arc<[Source]>;

    /// With the peer's offer, it also starts to connect.
    fn open(
        &mut self,
        source: &Source,
        offer: Option<&VerbsAddress>,
    ) -> Result<Self::Candidate, String>;

    /// For the peer's `Rails::on_socket_status`. It may never arrive.
    fn send_on_socket(&mut self, status: &[u8]);

    /// A rail has passed its probe.
    fn on_up(&mut self, source: &Source);

    /// A rail has been given up, and others carry on.
    fn on_failover(&mut self, source: &Source, why: &str);
}

/// A rail that has not passed its probe.
pub(crate) trait Candidate {
    type Rail;

    /// What to tell the peer. The answer to an offer is `None` until it is connected.
    fn address(&self) -> Option<VerbsAddress>;

    /// The peer has answered our offer.
    fn connect(&mut self, answer: &VerbsAddress);

    /// For an answer, `Works` means only that it has done its part.
    fn probe(&mut self, now: Instant) -> Probed;

    fn into_rail(self) -> Self::Rail;
}

/// Carries messages in order and without loss, until it fails. Once it is dropped, nothing that was
/// sent on it takes effect here.
pub(crate) trait Rail {
    /// Takes in what the device has done. Unless it `is_thorough`, it may leave that to another thread.
    fn poll(&mut self, is_thorough: bool);

    fn failure(&self) -> Option<Failure>;

    /// Whether its port has been found down since the last call.
    fn take_port_down(&mut self) -> bool;

    /// Has the device accept nothing more, so that a thorough poll finds all that it has acknowledged.
    fn stop(&mut self);

    /// The oldest message that has arrived.
    fn input(&self) -> Option<&[u8]>;

    fn consume(&mut self);

    /// Room for the next message: at least `least` bytes, and `wanted` if that can be had.
    fn room(&mut self, least: usize, wanted: usize) -> Option<&mut [u8]>;

    /// Sends that much of the last room, and gives the message's number.
    fn post(&mut self, len: usize) -> u64;

    /// The number of the last message that the peer's device has acknowledged.
    fn delivered(&self) -> u64;

    /// Asks the peer's device for an acknowledgement, which needs nothing of the peer's process.
    fn ping(&mut self);

    /// How many messages and pings have been acknowledged.
    fn acknowledgements(&self) -> u64;

    fn awaits_acknowledgement(&self) -> bool;
}
