//! The verbs transport of a build that has none.

use std::net::IpAddr;
use std::sync::Arc;

use crate::os::interfaces;
use crate::os::poller::{Poller, Token, Watched};
use crate::os::socket::Socket;
use crate::transport::direct::{RdmaPipe, VerbsAddress};
use crate::via::error::warn_once;

const ABSENT: &str =
    "this build has no verbs support; build with `make`, or with the Cargo feature `verbs`";

/// The RDMA ports that could carry a connection.
pub(crate) fn survey() -> Result<Vec<String>, String> {
    Err(ABSENT.into())
}

pub(crate) struct Verbs;

impl Verbs {
    pub(crate) fn new(
        _: &Arc<Poller>,
        _: Token,
        _port: Option<(String, u8)>,
        _zero_copy: bool,
    ) -> Self {
        Self
    }

    pub(crate) fn check(&mut self) -> Result<(), String> {
        if let Some(device) = interfaces::rdma_devices().first() {
            warn_once!("the RDMA device {device} is not used: {ABSENT}");
        }
        survey().map(drop)
    }

    pub(crate) fn prepare(&mut self, _source: IpAddr, _: Token) -> Result<Candidate, String> {
        Err(ABSENT.into())
    }

    pub(crate) fn on_event(&mut self) -> Vec<Token> {
        Vec::new()
    }
}

pub(crate) enum Candidate {}

impl Candidate {
    pub(crate) fn address(&self) -> VerbsAddress {
        match *self {}
    }

    pub(crate) fn connect(&mut self, _: &VerbsAddress) -> Result<(), String> {
        match *self {}
    }

    pub(crate) fn probe(&mut self) -> Option<Result<(), String>> {
        match *self {}
    }

    pub(crate) fn into_pipe(self, _: Watched<Arc<Socket>>) -> Box<dyn RdmaPipe> {
        match self {}
    }
}
