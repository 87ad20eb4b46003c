//! The queue pair on which the peer's direct transfers arrive. It is made at the peer's first
//! question, and again whenever the peer has had to make a new one of its own.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;

use super::address::PairName;
use super::cache::{Cache, Registration};
use super::sys::{Capacity, Path, QueuePair, Rights, Segment};
use super::worker::{Inbox, Member, RoutedQueuePair, Serial};
use crate::os::memory_monitor::{Listener, Subscription};
use crate::transport::direct::{Grant, RemoteKey};
use crate::via::attributes::Access;
use crate::via::region::MemHandle;

/// What the memory monitor can reach of a target.
struct Responder {
    queue_pair: RoutedQueuePair,
    is_stopped: AtomicBool,
    inbox: Arc<Inbox>,
}

impl Responder {
    /// A refusal tells the peer exactly which transfers have happened, where silence does not.
    fn stop(&self) {
        if !self.is_stopped.swap(true, SeqCst) {
            self.queue_pair.refuse_rdma();
            self.queue_pair.stop();
        }
    }
}

/// The program may tell the peer to write as soon as it runs again, and that must not go to the old
/// pages. Deregistering would free memory, which is not allowed here, so the queue pair stops.
impl Listener for Responder {
    fn before_unmap(&self) {
        self.stop();
        self.inbox.alert();
    }
}

struct Open {
    /// Set once the peer has a key to watched memory. First, so that `responder` is the last owner.
    subscription: Option<Subscription>,
    responder: Arc<Responder>,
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
        self.open().map(|open| open.responder.queue_pair.serial)
    }

    pub(super) fn queue_pair(&self) -> Option<Arc<QueuePair>> {
        self.open().map(|open| open.responder.queue_pair.queue_pair.clone())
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
                grant.access.shared_with(access_of(registration.rights)),
                open.key_of(&registration),
            ),
        };
        // Even a denial names the queue pair, as the peer's is of no use with another.
        let queue_pair = open.responder.queue_pair.number.into();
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
            let responder =
                Responder { queue_pair, is_stopped: false.into(), inbox: member.inbox.clone() };
            let responder = Arc::new(responder);
            self.state = State::Open(Open { subscription: None, responder, name, receive: None });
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

    pub(super) fn is_stopped(&self) -> bool {
        self.open().is_some_and(|open| open.responder.is_stopped.load(SeqCst))
    }

    /// When this returns, the peer can reach nothing through it. Gives its name, if it was open.
    pub(super) fn close(&mut self) -> Option<PairName> {
        let &Open { name, ref responder, .. } = self.open()?;
        responder.stop();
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
        unsafe { self.responder.queue_pair.post_receive(0, into) }.ok()?;
        self.receive = Some((grant.region, registration));
        Some(())
    }

    fn key_of(&mut self, registration: &Registration) -> Option<u32> {
        if let (Some(watch), None) = (&registration.watch, &self.subscription) {
            self.subscription = Some(watch.subscribe(self.responder.clone()));
            // An event before the subscription has not stopped us.
            watch.is_intact().then_some(())?;
        }
        Some(registration.mr.remote_key)
    }
}

fn access_of(rights: Rights) -> Access {
    let bit = |right, access: Access| if rights.contains(right) { access.bits() } else { 0 };
    Access::from_bits(
        bit(Rights::REMOTE_WRITE, Access::WRITE) | bit(Rights::REMOTE_READ, Access::READ),
    )
}
