//! The RDMA devices of one progress thread, and the making of rails on them. Each is opened on
//! first use.

use std::collections::hash_map::Entry;
use std::sync::Arc;

use rustc_hash::FxHashMap;

use super::address::VerbsAddress;
use super::candidate::Candidate;
use super::device::{OpenDevice, Tokens};
use super::ports::Source;
use super::qp_thread::QpThread;
use super::selection::Selection;
use super::sys::{DeviceEvent, explain};
use crate::os::poller::{Poller, Token};
use crate::settings::VerbsSettings;
use crate::transport::setup::{Attempt, DeviceParts};

pub(super) struct Devices {
    poller: Arc<Poller>,
    tokens: Tokens,
    settings: VerbsSettings,
    pub(super) selection: Selection,
    open: FxHashMap<String, OpenDevice>,
    /// The QP thread of the device that failed last. Joining it at once would hold up the failover.
    closed: Option<QpThread>,
}

impl Devices {
    pub(super) fn new(device: &DeviceParts<'_>) -> Self {
        let new_token = device.new_token;
        Self {
            poller: device.poller.clone(),
            tokens: Tokens { completions: new_token(), wakeups: new_token(), events: new_token() },
            settings: device.settings.verbs,
            selection: Selection::new(device.rdma_port.clone(), device.settings),
            open: FxHashMap::default(),
            closed: None,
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

    fn candidate(
        &mut self,
        source: &Source,
        attempt: Attempt,
        offer: Option<&VerbsAddress>,
    ) -> Result<Candidate, String> {
        let (name, _) = &source.port.name;
        let open = match self.open.entry(name.clone()) {
            Entry::Occupied(open) => open.into_mut(),
            Entry::Vacant(place) => place.insert(
                OpenDevice::new(name, &self.poller, self.tokens, self.settings.zero_copy)
                    .map_err(|error| explain(&format!("{name} cannot be opened"), &error))?,
            ),
        };
        Candidate::new(open, source, self.settings, attempt, offer)
    }

    /// If the token is one of ours, adds those of the VIs and attempts that have work.
    pub(super) fn on_event(&mut self, token: Token, due: &mut Vec<Token>) {
        let Self { tokens, open, selection, closed, .. } = self;
        if ![tokens.completions, tokens.wakeups, tokens.events].contains(&token) {
            return;
        }
        let failed = open.extract_if(|_, device| {
            let event = device.on_event(token, *tokens, due);
            if event != DeviceEvent::None {
                selection.forget_ports();
            }
            event == DeviceEvent::Failed
        });
        for (_, device) in failed {
            device.qp_thread.jobs.close();
            *closed = Some(device.qp_thread);
        }
    }
}
