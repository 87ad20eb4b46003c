//! InfiniBand and RoCE. See docs/verbs.md.
//!
//! A connection runs on a *rail*: one queue pair for the pipe, over buffers of ours, and one for
//! each direction of direct access, made when it is first needed. What is costly is shared: a
//! worker's completion queue and buffers among connections, and registrations among VIs. With
//! `VIPL_RAILS` it has several, and the pipe of `rails`.

mod address;
mod buffers;
mod cache;
mod candidate;
mod connector;
mod device;
mod devices;
mod initiator;
mod messages;
mod pipe;
mod ports;
mod probe;
mod rail;
mod rails;
mod selection;
mod send_queue;
mod survey;
mod sys;
mod target;
mod worker;

use std::sync::Arc;
use std::time::Instant;

pub(crate) use self::candidate::Candidate;
use self::device::Tokens;
use self::devices::Devices;
use self::pipe::VerbsPipe;
use self::rails::RailsPipe;
use self::selection::{Selection, read_ports};
pub(crate) use self::survey::{survey, survey_rails};
use super::direct::{RdmaPipe, VerbsAddress, VerbsAttempt};
use crate::os::interfaces::rdma_devices;
use crate::os::poller::{Poller, Token, Watched, has_spare_descriptors};
use crate::os::socket::Socket;
use crate::os::sync::Lock;
use crate::via::attributes::Transport;
use crate::via::error::warn_once;
use crate::via::settings::Settings;

/// Each can cost seconds of the time that the requester allows.
const MAX_PROPOSALS: usize = 3;

/// For the thread that opens a NIC, under no lock. In a library's constructor it holds the dynamic
/// loader's lock, and so the progress thread could not load libibverbs for it.
pub(crate) fn preload(settings: &Settings) {
    // A load that fails for want of a descriptor would never be tried again.
    if settings.transports.has(Transport::Verbs)
        && !rdma_devices().is_empty()
        && has_spare_descriptors()
    {
        sys::preload();
    }
}

/// What connection set-up asks of the transport.
pub(crate) struct Verbs {
    /// Connections with several rails also reach them, and only from the progress thread.
    devices: Arc<Lock<Devices>>,
}

impl Verbs {
    pub(crate) fn new(
        poller: &Arc<Poller>,
        [completions, wakeups, events]: [Token; 3],
        named: Option<(String, u8)>,
        settings: &Settings,
    ) -> Self {
        let selection = Selection::new(named, settings.verbs.gid_index, settings.rails.clone());
        let devices = Devices::new(
            poller,
            Tokens { completions, wakeups, events },
            settings.verbs,
            selection,
        );
        Self { devices: Arc::new(Lock::new(devices)) }
    }

    /// Whether the user has allowed more than one port, whatever their state is now.
    pub(crate) fn has_rails(&self) -> bool {
        self.devices.lock().selection.rail_ports().len() > 1
    }

    /// Whether verbs is worth offering.
    pub(crate) fn check(&self) -> Result<(), String> {
        read_ports(self.devices.lock().selection.named()).map(drop).inspect_err(|why| {
            if !rdma_devices().is_empty() {
                warn_once!("verbs cannot be used, as {why}");
            }
        })
    }

    /// The acceptor's first proposal.
    pub(crate) fn propose(&self, attempt: VerbsAttempt, now: Instant) -> Result<Candidate, String> {
        let sources = self.devices.lock().selection.for_proposal(&attempt, now)?;
        self.devices.lock().first_candidate(&sources, attempt, None)
    }

    /// Its next, after the requester has declined one or its probe has failed.
    pub(crate) fn propose_again(
        &self,
        mut failed: Candidate,
        why: String,
        now: Instant,
    ) -> Result<Candidate, String> {
        let (attempt, mut earlier) = (failed.attempt, std::mem::take(&mut failed.earlier));
        // The fault may lie with the requester's port, if it has others.
        let may_repeat = failed.peer.is_some_and(|peer| peer.other_ports != 0);
        if failed.peer.is_some() && !may_repeat {
            self.devices.lock().selection.on_failure(
                (failed.source.port.name.clone(), attempt.remote, None),
                &why,
                now,
            );
        }
        earlier.push((failed.source.port.name.clone(), may_repeat));
        drop(failed);
        let mut sources =
            self.devices.lock().selection.for_proposal(&attempt, now).unwrap_or_default();
        sources.retain(|source| !earlier.contains(&(source.port.name.clone(), false)));
        if sources.is_empty() || earlier.len() == MAX_PROPOSALS {
            return Err(why);
        }
        tracing::info!("another path is tried, as {why}");
        let mut candidate =
            self.devices.lock().first_candidate(&sources, attempt, None).or(Err(why))?;
        candidate.earlier = earlier;
        Ok(candidate)
    }

    /// The requester's answer to a proposal.
    pub(crate) fn counter(
        &self,
        attempt: VerbsAttempt,
        proposal: &VerbsAddress,
        now: Instant,
    ) -> Result<Candidate, String> {
        let (sources, untried) =
            self.devices.lock().selection.for_counter(&attempt, proposal, now)?;
        let mut candidate =
            self.devices.lock().first_candidate(&sources, attempt, Some(proposal))?;
        candidate.on_proposal(proposal, untried.saturating_sub(1))?;
        Ok(candidate)
    }

    /// The acceptor has passed over the requester's answer, for another proposal or for TCP.
    pub(crate) fn on_passed_over(&self, answer: Candidate, now: Instant) {
        let path =
            (answer.source.port.name, answer.attempt.remote, answer.peer.map(|peer| peer.gid));
        self.devices.lock().selection.on_failure(path, "its probe failed", now);
    }

    /// From here on, its completions are reported under the VI's token.
    pub(crate) fn pipe(
        &self,
        candidate: Candidate,
        socket: Watched<Arc<Socket>>,
        vi: Token,
        has_rails: bool,
    ) -> Box<dyn RdmaPipe> {
        candidate.member().rename(vi);
        match has_rails {
            true => Box::new(RailsPipe::new(candidate, socket, vi, &self.devices)),
            false => Box::new(VerbsPipe::new(candidate.into_rail(), socket)),
        }
    }

    /// If the token is one of ours, adds those of the VIs and attempts that have work.
    pub(crate) fn on_event(&self, token: Token, due: &mut Vec<Token>) {
        self.devices.lock().on_event(token, due);
    }
}
