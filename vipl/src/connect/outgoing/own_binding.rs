//! The name that a peer request or a resumption binds, so that whichever end comes later finds it.

use std::io;
use std::time::Instant;

use crate::connect::context::ConnectContext;
use crate::connect::fd_budget::{Permit, Purpose};
use crate::connect::id::Id;
use crate::connect::rendezvous::acceptor::Acceptor;
use crate::connect::tuning::{QUICK_RETRY, SLOW_RETRY};
use crate::os::socket::Socket;
use crate::via::error::{Error, Result};

pub(super) struct OwnBinding {
    name: String,
    claim: Claim,
}

enum Claim {
    Untried,
    /// Another request has had the name since then.
    Taken {
        since: Instant,
    },
    Bound {
        acceptor: Acceptor,
        _permit: Permit,
    },
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Change {
    None,
    Bound,
    /// Another process has the name.
    Conflict,
}

impl OwnBinding {
    pub(super) fn new(name: String) -> Self {
        Self { name, claim: Claim::Untried }
    }

    pub(super) fn name(&self) -> &str {
        &self.name
    }

    pub(super) fn is_bound(&self) -> bool {
        matches!(self.claim, Claim::Bound { .. })
    }

    /// If it cannot be bound now, `attempt` is advanced when it is worth another try.
    pub(super) fn bind(&mut self, cx: &mut ConnectContext, attempt: Id) -> Result<Change> {
        let since = match self.claim {
            Claim::Bound { .. } => return Ok(Change::None),
            Claim::Untried => cx.now,
            Claim::Taken { since } => since,
        };
        let failed = |error| Error::system("wait for a connection", &error);
        match cx.open(Purpose::RequestBinding, attempt, || Socket::listen_local(&self.name)) {
            Ok(Some((socket, _permit))) => {
                let acceptor = Acceptor::new(cx, socket, attempt).map_err(failed)?;
                self.claim = Claim::Bound { acceptor, _permit };
                cx.bound.insert(self.name.clone(), attempt);
                tracing::debug!(name = self.name, "bound");
                Ok(Change::Bound)
            }
            Ok(None) => Ok(Change::None),
            Err(error) if error.kind() == io::ErrorKind::AddrInUse => {
                self.claim = Claim::Taken { since };
                cx.timers.set(attempt, cx.now + (cx.now - since).clamp(QUICK_RETRY, SLOW_RETRY));
                Ok(if cx.bound.contains_key(&self.name) { Change::None } else { Change::Conflict })
            }
            Err(error) => Err(failed(error)),
        }
    }

    pub(super) fn accept(
        &mut self,
        cx: &mut ConnectContext,
        into: &mut Vec<(Socket, Permit)>,
    ) -> Result<()> {
        if let Claim::Bound { acceptor, .. } = &mut self.claim {
            acceptor.accept_local(cx, into)?;
        }
        Ok(())
    }

    pub(super) fn release(self, cx: &mut ConnectContext) {
        if self.is_bound() {
            cx.bound.remove(&self.name);
        }
    }
}
