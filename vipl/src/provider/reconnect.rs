//! How the two ends of a paused connection find each other again, also once one end has closed.
//!
//! A connection that ends while it has no pipe cannot tell its peer, who would go on waiting for
//! the whole absence. So it leaves a farewell with the device. The farewell keeps looking for the
//! peer, and then writes the connection's last frames on the new pipe.

use std::time::Duration;

use super::mailbox::Mailbox;
use super::process::is_awake;
use crate::connect::id::{Id, new_id};
use crate::connect::names::address::Address;
use crate::connect::request::{Command, ConnectParams, Mode, Outcome, Peer};
use crate::link::Absence;
use crate::link::endpoint::Endpoint;
use crate::link::linger::{DrainTimeout, LastFrames, Linger};
use crate::os::park::deadline_after;
use crate::os::sync::Lock;
use crate::via::handle::Handle;

/// What the connection manager needs in order to find the peer.
pub(crate) struct SearchTerms {
    params: ConnectParams,
    absence: Duration,
}

impl SearchTerms {
    pub(crate) fn new(endpoint: &Endpoint, peer: &Peer, absence: Absence) -> Self {
        let params = ConnectParams {
            vi: endpoint.pins.vi(),
            attributes: endpoint.attributes,
            mode: Mode::Resume { session: peer.session, initiates: absence.is_ours() },
            local: peer.address.discriminator.clone(),
            remote: Address { host: peer.route, ..peer.address.clone() },
            deadline: None,
        };
        Self { params, absence: absence.longest() }
    }
}

/// The connection manager's search for a new pipe.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(crate) enum PipeSearch {
    #[default]
    Off,
    Running(Id),
    /// We are suspending again, so a failure now loses nothing.
    Withdrawn(Id),
}

impl PipeSearch {
    pub(crate) fn id(self) -> Option<Id> {
        match self {
            Self::Off => None,
            Self::Running(id) | Self::Withdrawn(id) => Some(id),
        }
    }

    /// Does nothing if it is under way, or the process is suspended.
    pub(crate) fn start(&mut self, terms: &SearchTerms, mailbox: &Mailbox) {
        if *self == Self::Off && is_awake() {
            let id = new_id();
            *self = Self::Running(id);
            let deadline = deadline_after(Some(terms.absence));
            let params = ConnectParams { deadline, ..terms.params.clone() };
            mailbox.command(Command::Connect(id, params));
        }
    }

    /// It still has an outcome, which may be a pipe.
    pub(crate) fn withdraw(&mut self, mailbox: &Mailbox) {
        if let Self::Running(id) = *self {
            *self = Self::Withdrawn(id);
            mailbox.command(Command::Withdraw(id));
        }
    }
}

struct Farewell {
    nic: Handle,
    terms: SearchTerms,
    search: PipeSearch,
    frames: LastFrames,
}

#[derive(Default)]
struct FarewellLists {
    /// Those that have no pipe yet.
    waiting: Vec<Farewell>,
    /// Those that have one, each with its NIC handle.
    sending: Vec<(Handle, Linger)>,
}

/// The farewells of one device. They outlive a suspension, and end with the device's last close.
#[derive(Default)]
pub(crate) struct Farewells(Lock<FarewellLists>);

impl Farewells {
    /// Takes over the closed connection's search, as the peer may be about to answer it.
    pub(crate) fn add(
        &self,
        nic: Handle,
        terms: SearchTerms,
        mut search: PipeSearch,
        frames: LastFrames,
        mailbox: &Mailbox,
    ) {
        let mut lists = self.0.lock();
        search.start(&terms, mailbox);
        lists.waiting.push(Farewell { nic, terms, search, frames });
    }

    /// Whether a peer of that NIC handle has still to be told.
    pub(crate) fn has_any_of(&self, nic: Handle) -> bool {
        let lists = self.0.lock();
        lists.waiting.iter().any(|it| it.nic == nic) || lists.sending.iter().any(|it| it.0 == nic)
    }

    /// Takes an outcome that no VI is waiting for. If no farewell is either, the peer sees a hang-up.
    pub(crate) fn on_outcome(&self, outcome: Outcome, mailbox: &Mailbox) {
        let mut lists = self.0.lock();
        let is_its_search = |farewell: &Farewell| farewell.search.id() == Some(outcome.attempt);
        let Some(index) = lists.waiting.iter().position(is_its_search) else { return };
        let mut farewell = lists.waiting.swap_remove(index);
        match (outcome.result, std::mem::take(&mut farewell.search)) {
            (Ok(connection), _) => {
                let linger = Linger::new(connection.pipe, farewell.frames, DrainTimeout::new());
                lists.sending.push((farewell.nic, linger));
            }
            (Err(_), PipeSearch::Withdrawn(_)) => {
                farewell.search.start(&farewell.terms, mailbox);
                lists.waiting.push(farewell);
            }
            (Err(error), _) => {
                tracing::info!("a suspended peer never heard that its connection ended: {error}")
            }
        }
    }

    /// Writes what the pipes take, and says whether to call again in a moment.
    pub(crate) fn advance(&self) -> bool {
        let sending = &mut self.0.lock().sending;
        sending.retain_mut(|(_, linger)| !linger.advance());
        !sending.is_empty()
    }

    /// For a suspension. Says how many still have a search or a pipe.
    pub(crate) fn pause(&self, mailbox: &Mailbox) -> usize {
        let mut lists = self.0.lock();
        for farewell in &mut lists.waiting {
            farewell.search.withdraw(mailbox);
        }
        lists.waiting.iter().filter(|it| it.search != PipeSearch::Off).count() + lists.sending.len()
    }

    /// Any searches have gone with the old progress thread.
    pub(crate) fn on_new_thread(&self) {
        for farewell in &mut self.0.lock().waiting {
            farewell.search = PipeSearch::Off;
        }
    }

    pub(crate) fn resume(&self, mailbox: &Mailbox) {
        for farewell in &mut self.0.lock().waiting {
            farewell.search.start(&farewell.terms, mailbox);
        }
    }
}
