//! The QP on which the peer's direct transfers arrive. It is made at the peer's first question, and
//! again whenever the peer has had to make a new one of its own.
//!
//! A large send needs no rkey, as it is a send to the device too: the program's receive is posted
//! here. A posted receive cannot be taken back. If its message comes through the pipe instead, the
//! peer uses it up with a send of no bytes. If its region is deregistered, its lkey has ended.

use std::collections::VecDeque;
use std::sync::Arc;

use super::address::PairName;
use super::cache::Cache;
use super::sys::{Capacity, Completion, Path, QueuePair, Rights, Status};
use super::worker::{Member, RoutedQueuePair, Serial};
use crate::os::span::Span;
use crate::transport::direct::{ARRIVAL_BITS, Arrival, Grant, MAX_OFFERS, ReceiveKey, RemoteKey};
use crate::via::attributes::Access;
use crate::via::region::MemHandle;

/// Besides the receives that are on offer, the QP holds some that the peer has still to use up.
pub(super) const CAPACITY: Capacity = Capacity { sends: 1, receives: MAX_OFFERS + 8, segments: 1 };

/// In a send's immediate data: its arrival completes its receive.
pub(super) const ANNOUNCES: u32 = !ARRIVAL_BITS;

struct OpenPair {
    queue_pair: RoutedQueuePair,
    name: PairName,
    is_in_order: bool,
    /// The message and length of each receive that is posted, oldest first.
    posted: VecDeque<(u64, u32)>,
    newest_message: u64,
}

/// Our end of a pair of QPs.
#[derive(Default)]
enum Pair {
    #[default]
    Unused,
    Open(OpenPair),
    /// The peer may still be connected to it.
    Closed(PairName),
}

#[derive(Default)]
pub(super) struct Target {
    pair: Pair,
    /// Payloads that announce themselves, with their messages. They outlast the pair.
    arrivals: VecDeque<(u64, Arrival)>,
    /// What has arrived in posted receives, until the rails have counted it.
    pub(super) bytes_received: usize,
}

impl Target {
    #[inline]
    fn open(&self) -> Option<&OpenPair> {
        if let Pair::Open(open) = &self.pair { Some(open) } else { None }
    }

    #[inline]
    pub(super) fn serial(&self) -> Option<Serial> {
        self.open().map(|open| open.queue_pair.serial)
    }

    pub(super) fn queue_pair(&self) -> Option<Arc<QueuePair>> {
        self.open().map(|open| open.queue_pair.queue_pair.clone())
    }

    /// Whether the peer's question is about a pair that this end has not heard of.
    pub(super) fn is_new(&self, name: PairName) -> bool {
        match self.pair {
            Pair::Unused => true,
            Pair::Open(OpenPair { name: known, .. }) | Pair::Closed(known) => known != name,
        }
    }

    /// Connects a new QP to the peer's. If that fails, the peer's questions are denied.
    pub(super) fn connect(
        &mut self,
        name: PairName,
        cache: &mut Cache,
        member: &Member,
        path: &Path,
    ) {
        self.pair = Pair::Unused;
        let rights = Rights::REMOTE_WRITE | Rights::REMOTE_READ;
        if let Ok(queue_pair) = cache.pd().and_then(|pd| member.queue_pair(&pd, CAPACITY))
            && queue_pair.connect(&name.path(path), name.queue_pair(), rights).is_ok()
        {
            let is_in_order = queue_pair.places_data_in_order();
            let posted = VecDeque::new();
            self.pair =
                Pair::Open(OpenPair { queue_pair, name, is_in_order, posted, newest_message: 0 });
        }
    }

    /// Even a denial names the QP, as the peer's is of no use with another.
    pub(super) fn answer(&self, grant: Option<Grant>, cache: &mut Cache) -> RemoteKey {
        let mut key = RemoteKey::default();
        let Some(open) = self.open() else { return key };
        key.queue_pair = open.queue_pair.number.into();
        key.is_in_order = open.is_in_order.into();
        if let Some(grant) = grant
            && let Some(registration) = cache.get(grant.region, Rights::empty())
        {
            key.address = (grant.span.address as u64).into();
            key.len = (grant.span.len as u64).into();
            key.base = registration.device_address(grant.span.address).into();
            key.remote_key = registration.mr.remote_key.into();
            key.access = grant.access.intersection(access_of(registration.rights)).bits();
        }
        key
    }

    /// See `KeyExchange::post_receive`.
    pub(super) fn post_receive(
        &mut self,
        message: u64,
        region: MemHandle,
        buffer: Span,
        cache: &mut Cache,
    ) -> ReceiveKey {
        let Pair::Open(open) = &mut self.pair else { return ReceiveKey::default() };
        if message > open.newest_message
            && open.posted.len() < open.queue_pair.granted.receives
            && let Some(registration) = cache.get(region, Rights::LOCAL_WRITE)
            // SAFETY: the lkey ends with the registration, which is gone before the region is.
            && unsafe { open.queue_pair.post_receives([(message, registration.segment(buffer))]) }.is_ok()
        {
            open.newest_message = message;
            open.posted.push_back((message, buffer.len as u32));
        }
        match open.posted.iter().find(|&&(posted, _)| posted == message) {
            Some(&(_, len)) => ReceiveKey { question: open.name.0.into(), len: len.into() },
            None => ReceiveKey::default(),
        }
    }

    /// A posted receive has ended.
    pub(super) fn on_completion(&mut self, completion: &Completion) {
        let Pair::Open(open) = &mut self.pair else { return };
        if completion.status != Status::Success {
            // The device has refused a request, and has told the peer so.
            self.pair = Pair::Closed(open.name);
            return;
        }
        open.posted.pop_front();
        self.bytes_received += completion.len as usize;
        if completion.immediate & ANNOUNCES != 0 {
            let request = completion.immediate & ARRIVAL_BITS;
            self.arrivals.push_back((completion.id, Arrival { request, len: completion.len }));
        }
    }

    #[inline]
    pub(super) fn has_arrivals(&self) -> bool {
        !self.arrivals.is_empty()
    }

    /// See `KeyExchange::arrival`.
    #[inline]
    pub(super) fn arrival(&mut self, wanted: u64) -> Option<Arrival> {
        while let Some(&(message, arrival)) = self.arrivals.front() {
            if message >= wanted {
                return if message == wanted { Some(arrival) } else { None };
            }
            self.arrivals.pop_front();
        }
        None
    }

    /// When this returns, the peer can reach nothing through it. Gives its name, if it was open.
    pub(super) fn stop(&self) -> Option<PairName> {
        let open = self.open()?;
        open.queue_pair.refuse_rdma();
        open.queue_pair.stop();
        Some(open.name)
    }

    /// Destroys the QP that `stop` has named.
    pub(super) fn close(&mut self, name: PairName) {
        self.pair = Pair::Closed(name);
    }
}

fn access_of(rights: Rights) -> Access {
    let bit = |right, access: Access| if rights.contains(right) { access.bits() } else { 0 };
    Access::from_bits_truncate(
        bit(Rights::REMOTE_WRITE, Access::WRITE) | bit(Rights::REMOTE_READ, Access::READ),
    )
}
