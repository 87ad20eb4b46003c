//! The verbs transport of a build that has none.

use std::sync::Arc;
use std::time::Instant;

use crate::os::interfaces;
use crate::os::poller::{Poller, Token, Watched};
use crate::os::socket::Socket;
use crate::transport::direct::{Probed, RdmaPipe, VerbsAddress, VerbsAttempt};
use crate::via::error::warn_once;
use crate::via::settings::{Settings, VerbsSettings};

const ABSENT: &str =
    "this build has no verbs support; build with `make`, or with the Cargo feature `verbs`";

pub(crate) fn survey(_: VerbsSettings) -> Result<String, String> {
    Err(ABSENT.into())
}

pub(crate) fn survey_rails(_: &Settings) -> Result<String, String> {
    Err(ABSENT.into())
}

pub(crate) fn preload(_: &Settings) {}

pub(crate) struct Verbs;

impl Verbs {
    pub(crate) fn new(
        _: &Arc<Poller>,
        _: [Token; 3],
        _: Option<(String, u8)>,
        _: &Settings,
    ) -> Self {
        Self
    }

    pub(crate) fn has_rails(&self) -> bool {
        false
    }

    pub(crate) fn check(&self) -> Result<(), String> {
        if let Some(device) = interfaces::rdma_devices().first() {
            warn_once!("the RDMA device {device} is not used: {ABSENT}");
        }
        Err(ABSENT.into())
    }

    pub(crate) fn propose(&self, _: VerbsAttempt, _: Instant) -> Result<Candidate, String> {
        Err(ABSENT.into())
    }

    pub(crate) fn propose_again(
        &self,
        failed: Candidate,
        _: String,
        _: Instant,
    ) -> Result<Candidate, String> {
        match failed {}
    }

    pub(crate) fn counter(
        &self,
        _: VerbsAttempt,
        _: &VerbsAddress,
        _: Instant,
    ) -> Result<Candidate, String> {
        Err(ABSENT.into())
    }

    pub(crate) fn on_passed_over(&self, answer: Candidate, _: Instant) {
        match answer {}
    }

    pub(crate) fn pipe(
        &self,
        candidate: Candidate,
        _: Watched<Arc<Socket>>,
        _: Token,
        _: bool,
    ) -> Box<dyn RdmaPipe> {
        match candidate {}
    }

    pub(crate) fn on_event(&self, _: Token, _: &mut Vec<Token>) {}
}

pub(crate) enum Candidate {}

impl Candidate {
    pub(crate) fn address(&self) -> VerbsAddress {
        match *self {}
    }

    pub(crate) fn on_counter(&mut self, _: &VerbsAddress, _: Instant) -> Result<(), String> {
        match *self {}
    }

    pub(crate) fn probe(&mut self, _: Instant) -> Probed {
        match *self {}
    }
}
