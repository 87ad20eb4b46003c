//! InfiniBand and RoCE. See docs/verbs.md.
//!
//! A connection runs on a *rail*: one queue pair for the pipe, over buffers of ours, and one for
//! each direction of direct access, made when it is first needed. What is costly is shared: a
//! worker's completion queue and buffers among connections, and registrations among VIs.

mod address;
mod buffers;
mod cache;
mod candidate;
mod device;
mod initiator;
mod messages;
mod pipe;
mod ports;
mod probe;
mod rail;
mod selection;
mod send_queue;
mod survey;
mod sys;
mod target;
mod worker;

use std::collections::hash_map::Entry;
use std::io;
use std::sync::Arc;
use std::time::Instant;

use rustc_hash::FxHashMap;

use self::address::Revision;
pub(crate) use self::candidate::Candidate;
use self::device::{OpenDevice, Tokens};
use self::ports::{LinkLayer, PortName, Source, System};
use self::rail::Rail;
use self::selection::{Selection, read_ports};
pub(crate) use self::survey::survey;
use self::sys::{DeviceEvent, Path, explain};
use super::direct::{VerbsAddress, VerbsAttempt};
use crate::os::poller::{Poller, Token};
use crate::via::error::warn_once;
use crate::via::settings::VerbsSettings;

/// Each can cost seconds of the time that the requester allows.
const MAX_PROPOSALS: usize = 3;

/// The RDMA devices of one progress thread. Each is opened on first use.
pub(crate) struct Verbs {
    poller: Arc<Poller>,
    tokens: Tokens,
    settings: VerbsSettings,
    selection: Selection,
    open: FxHashMap<String, OpenDevice>,
}

impl Verbs {
    pub(crate) fn new(
        poller: &Arc<Poller>,
        [completions, wakeups, events]: [Token; 3],
        named: Option<(String, u8)>,
        settings: VerbsSettings,
    ) -> Self {
        let (tokens, selection) =
            (Tokens { completions, wakeups, events }, Selection::new(named, settings.gid_index));
        Self { poller: poller.clone(), tokens, settings, selection, open: FxHashMap::default() }
    }

    /// Whether verbs is worth offering.
    pub(crate) fn check(&mut self) -> Result<(), String> {
        read_ports(self.selection.named()).map(drop).inspect_err(|why| {
            if !crate::os::interfaces::rdma_devices().is_empty() {
                warn_once!("verbs cannot be used, as {why}");
            }
        })
    }

    /// The acceptor's first proposal.
    pub(crate) fn propose(
        &mut self,
        attempt: VerbsAttempt,
        now: Instant,
    ) -> Result<Candidate, String> {
        let sources = self.selection.for_proposal(&attempt, now)?;
        self.first_candidate(&sources, attempt, None)
    }

    /// Its next, after the requester has declined one or its probe has failed.
    pub(crate) fn propose_again(
        &mut self,
        mut failed: Candidate,
        why: String,
        now: Instant,
    ) -> Result<Candidate, String> {
        let (attempt, mut earlier) = (failed.attempt, std::mem::take(&mut failed.earlier));
        // The fault may lie with the requester's port, if it has others.
        let may_repeat = failed.peer.is_some_and(|peer| peer.other_ports != 0);
        if failed.peer.is_some() && !may_repeat {
            self.selection.on_failure((failed.port.clone(), attempt.remote, None), &why, now);
        }
        earlier.push((failed.port.clone(), may_repeat));
        drop(failed);
        let mut sources = self.selection.for_proposal(&attempt, now).unwrap_or_default();
        sources.retain(|source| !earlier.contains(&(source.port.name.clone(), false)));
        if sources.is_empty() || !attempt.takes_more_proposals || earlier.len() == MAX_PROPOSALS {
            return Err(why);
        }
        tracing::info!("another path is tried, as {why}");
        let mut candidate = self.first_candidate(&sources, attempt, None).or(Err(why))?;
        candidate.earlier = earlier;
        Ok(candidate)
    }

    /// The requester's answer to a proposal.
    pub(crate) fn counter(
        &mut self,
        attempt: VerbsAttempt,
        proposal: &VerbsAddress,
        now: Instant,
    ) -> Result<Candidate, String> {
        let (sources, untried) = self.selection.for_counter(&attempt, proposal, now)?;
        let mut candidate = self.first_candidate(&sources, attempt, Some(proposal))?;
        candidate.on_proposal(proposal, untried.saturating_sub(1))?;
        Ok(candidate)
    }

    /// The acceptor has passed over the requester's answer, for another proposal or for TCP.
    pub(crate) fn on_passed_over(&mut self, answer: Candidate, now: Instant) {
        let path = (answer.port, answer.attempt.remote, answer.peer.map(|peer| peer.gid));
        self.selection.on_failure(path, "its probe failed", now);
    }

    /// Of sources that all fail, the best one's failure is told.
    fn first_candidate(
        &mut self,
        sources: &[Source],
        attempt: VerbsAttempt,
        proposal: Option<&VerbsAddress>,
    ) -> Result<Candidate, String> {
        let mut first_failure = None;
        for source in sources {
            match self.candidate(source, attempt, proposal) {
                Ok(candidate) => return Ok(candidate),
                Err(why) => first_failure = first_failure.or(Some(why)),
            }
            self.selection.forget_ports();
        }
        Err(first_failure.expect("there is a source"))
    }

    fn candidate(
        &mut self,
        source: &Source,
        attempt: VerbsAttempt,
        proposal: Option<&VerbsAddress>,
    ) -> Result<Candidate, String> {
        let name @ (device, number) = &source.port.name;
        let (pkey_index, partition) = self.partition(source, attempt, proposal)?;
        let VerbsSettings { service_level, traffic_class, .. } = self.settings;
        let open = self
            .device(device)
            .map_err(|error| explain(&format!("{device} cannot be opened"), &error))?;
        let obstacle = |error| survey::obstacle(device, &error);
        let port = open.device.context.port(*number).map_err(obstacle)?;
        if !port.is_active {
            return Err(ports::is_down(name));
        }
        let rail = open
            .join(attempt.token)
            .and_then(|member| Rail::new(open.device.clone(), member))
            .map_err(obstacle)?;
        let window = rail.messages.window();
        let own = VerbsAddress {
            gid: source.gid.octets(),
            queue_pair: rail.messages.queue_pair.number.into(),
            lid: u32::from(port.lid).into(),
            mtu: port.mtu,
            reads: open.device.context.limits.reads,
            is_ethernet: (source.port.link == LinkLayer::Ethernet).into(),
            revision: Revision::OURS,
            needs_global_header: port.needs_global_header.into(),
            other_ports: 0,
            credits: window.credits as u8,
            message_size: (window.message_size as u16).into(),
            partition: partition.into(),
            psn: u32::from_ne_bytes(crate::os::random().map_err(obstacle)?).into(),
            longest_message: port.longest_message.into(),
        };
        let local = Path {
            port: *number,
            gid_index: source.gid_index,
            pkey_index,
            service_level,
            traffic_class,
            ..Path::default()
        };
        Ok(Candidate::new(rail, own, local, name.clone(), attempt))
    }

    /// The index and value of the partition key: the user's, the proposal's, or that of IPoIB.
    fn partition(
        &self,
        source: &Source,
        attempt: VerbsAttempt,
        proposal: Option<&VerbsAddress>,
    ) -> Result<(u16, u16), String> {
        // The first release always takes the first key.
        let is_first_release = proposal
            .map_or(!attempt.takes_more_proposals, |peer| Revision::of(peer) == Revision::First);
        if source.port.link == LinkLayer::Ethernet
            || (is_first_release && self.settings.pkey.is_none())
        {
            return Ok((0, 0));
        }
        let proposed = proposal.map(|peer| peer.partition.get());
        let wanted = self.settings.pkey.or(proposed).or(source.ipoib_partition).unwrap_or(0);
        let name @ (device, number): &PortName = &source.port.name;
        let found = ports::find_pkey(&System, name, wanted);
        found.map_err(|error| explain("the partition keys cannot be read", &error))?.ok_or_else(|| {
            format!("port {number} of {device} is not in the partition {wanted:#06x}; check VIPL_PKEY at both ends")
        })
    }

    fn device(&mut self, name: &str) -> io::Result<&mut OpenDevice> {
        Ok(match self.open.entry(name.into()) {
            Entry::Occupied(open) => open.into_mut(),
            Entry::Vacant(place) => place.insert(OpenDevice::new(
                name,
                &self.poller,
                self.tokens,
                self.settings.zero_copy,
            )?),
        })
    }

    /// If the token is one of ours, adds those of the VIs and attempts that have work.
    pub(crate) fn on_event(&mut self, token: Token, due: &mut Vec<Token>) {
        let Self { tokens, open, selection, .. } = self;
        if [tokens.completions, tokens.wakeups, tokens.events].contains(&token) {
            open.retain(|_, device| {
                let event = device.on_event(token, *tokens, due);
                if event != DeviceEvent::None {
                    selection.forget_ports();
                }
                event != DeviceEvent::Failed
            });
        }
    }
}
