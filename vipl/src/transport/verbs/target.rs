//! The queue pair on which the peer's direct transfers arrive. It is made at the peer's first
//! question, and again whenever the peer has had to make a new one of its own.

use std::sync::Arc;

use super::address::PairName;
use super::cache::{Cache, Registration};
use super::sys::{Capacity, Path, QueuePair, Rights, Segment};
use super::worker::{Member, RoutedQueuePair, Serial};
use crate::transport::direct::{Grant, RemoteKey};
use crate::via::attributes::Access;
use crate::via::region::MemHandle;

struct Open {
    queue_pair: RoutedQueuePair,
    name: PairName,
    /// The buffer of the next receive, while it is posted here.
    receive: Option<(MemHandle, Arc<Registration>)>,
}

#[derive(Default)]
enum State {
    #[default]
    Unused,
    Open(Open),
    /// The peer may still be connected to it.
    Closed(PairName),
}

#[derive(Default)]
pub(super) struct Target {
    state: State,
}

impl Target {
    pub(super) fn serial(&self) -> Option<Serial> {
        self.open().map(|open| open.queue_pair.serial)
    }

    pub(super) fn queue_pair(&self) -> Option<Arc<QueuePair>> {
        self.open().map(|open| open.queue_pair.queue_pair.clone())
    }

    fn open(&self) -> Option<&Open> {
        if let State::Open(open) = &self.state { Some(open) } else { None }
    }

    /// `None` denies it, and the peer uses the pipe.
    pub(super) fn answer(
        &mut self,
        name: PairName,
        grant: Grant,
        cache: &mut Cache,
        member: &Member,
        path: &Path,
    ) -> Option<RemoteKey> {
        let needed = if grant.for_receive { Rights::LOCAL_WRITE } else { Rights::empty() };
        let registration = cache.get(grant.region, needed)?;
        let open = self.open_for(name, cache, member, path)?;
        let (access, remote_key) = match grant.for_receive {
            true => (grant.access, open.post_receive(grant, registration).map(|()| 0)),
            false => (
                grant.access.intersection(access_of(registration.rights)),
                Some(registration.mr.remote_key),
            ),
        };
        // Even a denial names the queue pair, as the peer's is of no use with another.
        let queue_pair = open.queue_pair.number.into();
        Some(remote_key.map_or(RemoteKey { queue_pair, ..RemoteKey::default() }, |key| RemoteKey {
            address: (grant.span.address as u64).into(),
            len: (grant.span.len as u64).into(),
            access: u32::from(access.bits()).into(),
            remote_key: key.into(),
            queue_pair,
        }))
    }

    fn open_for(
        &mut self,
        name: PairName,
        cache: &mut Cache,
        member: &Member,
        path: &Path,
    ) -> Option<&mut Open> {
        let known = match &self.state {
            State::Unused => None,
            State::Open(Open { name, .. }) | State::Closed(name) => Some(*name),
        };
        if known != Some(name) {
            self.state = State::Unused;
            let wanted = Capacity { sends: 1, receives: 1, segments: 1 };
            let queue_pair = member.queue_pair(&cache.pd().ok()?, None, wanted).ok()?;
            let rights = Rights::REMOTE_WRITE | Rights::REMOTE_READ;
            queue_pair.connect(&name.path(path), name.queue_pair(), rights).ok()?;
            self.state = State::Open(Open { queue_pair, name, receive: None });
        }
        if let State::Open(open) = &mut self.state { Some(open) } else { None }
    }

    /// The posted receive has ended, one way or another.
    pub(super) fn on_completion(&mut self) {
        if let State::Open(open) = &mut self.state {
            open.receive = None;
        }
    }

    /// Whether the device may still write to a receive's buffer in one region, or in any.
    pub(super) fn has_receive_in(&self, region: Option<MemHandle>) -> bool {
        let posted = self.open().and_then(|open| open.receive.as_ref());
        posted.is_some_and(|(posted, _)| region.is_none_or(|region| region == *posted))
    }

    /// When this returns, the peer can reach nothing through it. Gives its name, if it was open.
    pub(super) fn close(&mut self) -> Option<PairName> {
        let &Open { name, ref queue_pair, .. } = self.open()?;
        queue_pair.refuse_rdma();
        queue_pair.stop();
        self.state = State::Closed(name);
        Some(name)
    }
}

impl Open {
    /// A large send needs no key, as it is a send to the device too.
    fn post_receive(&mut self, grant: Grant, registration: Arc<Registration>) -> Option<()> {
        let into =
            self.receive.is_none().then(|| Segment::new(grant.span, registration.mr.local_key))?;
        // SAFETY: the queue pair is closed if the grant is revoked before the receive has ended.
        unsafe { self.queue_pair.post_receive(0, into) }.ok()?;
        self.receive = Some((grant.region, registration));
        Some(())
    }
}

fn access_of(rights: Rights) -> Access {
    let bit = |right, access: Access| if rights.contains(right) { access.bits() } else { 0 };
    Access::from_bits_truncate(
        bit(Rights::REMOTE_WRITE, Access::WRITE) | bit(Rights::REMOTE_READ, Access::READ),
    )
}
