//! The RDMA devices of one progress thread, and the making of rails on them. Each is opened on
//! first use.

use std::collections::hash_map::Entry;
use std::io;
use std::sync::Arc;

use rustc_hash::FxHashMap;

use super::address::VerbsAddress;
use super::candidate::Candidate;
use super::device::{OpenDevice, Tokens};
use super::ports::{self, LinkLayer, PortName, Source, System};
use super::qp_thread::QpThread;
use super::rail::Rail;
use super::selection::Selection;
use super::survey;
use super::sys::{DeviceEvent, Path, explain};
use crate::os::poller::{Poller, Token};
use crate::settings::VerbsSettings;
use crate::transport::setup::Attempt;

pub(super) struct Devices {
    poller: Arc<Poller>,
    tokens: Tokens,
    settings: VerbsSettings,
    pub(super) selection: Selection,
    open: FxHashMap<String, OpenDevice>,
    /// The QP thread of the device that failed last. Joining its thread at once would hold up the
    /// failover.
    closed: QpThread,
}

impl Devices {
    pub(super) fn new(
        poller: &Arc<Poller>,
        tokens: Tokens,
        settings: VerbsSettings,
        selection: Selection,
    ) -> Self {
        Self {
            poller: poller.clone(),
            tokens,
            settings,
            selection,
            open: FxHashMap::default(),
            closed: QpThread::default(),
        }
    }

    /// A candidate on the first source that works. If none does, gives the first one's failure.
    pub(super) fn first_candidate(
        &mut self,
        sources: &[Source],
        attempt: Attempt,
        offer: Option<&VerbsAddress>,
    ) -> Result<Candidate, String> {
        let mut first_failure = None;
        for source in sources {
            match self.candidate(source, attempt, offer) {
                Ok(candidate) => return Ok(candidate),
                Err(why) => first_failure = first_failure.or(Some(why)),
            }
            self.selection.forget_ports();
        }
        Err(first_failure.unwrap_or_else(|| "no port is left to try".into()))
    }

    pub(super) fn candidate(
        &mut self,
        source: &Source,
        attempt: Attempt,
        offer: Option<&VerbsAddress>,
    ) -> Result<Candidate, String> {
        let name @ (device, number) = &source.port.name;
        let (pkey_index, partition) = self.partition(source, offer)?;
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
        Ok(Candidate::new(rail, own, local, source.clone(), attempt))
    }

    /// The index and value of the partition key: the user's, the offer's, or that of IPoIB.
    fn partition(
        &self,
        source: &Source,
        offer: Option<&VerbsAddress>,
    ) -> Result<(u16, u16), String> {
        if source.port.link == LinkLayer::Ethernet {
            return Ok((0, 0));
        }
        let offered = offer.map(|peer| peer.partition.get());
        let wanted = self.settings.pkey.or(offered).or(source.ipoib_partition).unwrap_or(0);
        let name @ (device, number): &PortName = &source.port.name;
        let found = ports::find_pkey(&System, name, wanted);
        found.map_err(|error| explain("the partition keys cannot be read", &error))?.ok_or_else(|| {
            format!("port {number} of {device} is not in the partition {wanted:#06x}; check VIPL_PKEY at both ends")
        })
    }

    /// Has the QP thread destroy the candidate's QPs, so that dropping it never waits for the device.
    pub(super) fn defer_destroy(&mut self, candidate: &mut Candidate) {
        let open = self.open.get_mut(&candidate.source.port.name.0);
        candidate.rail.deferred_destroy = open.and_then(|it| it.qp_thread.deferred_destroy());
    }

    pub(super) fn device(&mut self, name: &str) -> io::Result<&mut OpenDevice> {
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
    pub(super) fn on_event(&mut self, token: Token, due: &mut Vec<Token>) {
        let Self { tokens, open, selection, closed, .. } = self;
        if [tokens.completions, tokens.wakeups, tokens.events].contains(&token) {
            open.retain(|_, device| {
                let event = device.on_event(token, *tokens, due);
                if event != DeviceEvent::None {
                    selection.forget_ports();
                }
                if event == DeviceEvent::Failed {
                    *closed = std::mem::take(&mut device.qp_thread);
                    closed.close();
                }
                event != DeviceEvent::Failed
            });
        }
    }
}
