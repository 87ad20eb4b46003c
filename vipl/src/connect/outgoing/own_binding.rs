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
    pub(super) name: String,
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

impl OwnBinding {
    pub(super) fn new(name: String) -> Self {
        Self { name, claim: Claim::Untried }
    }

    pub(super) fn is_bound(&self) -> bool {
        matches!(self.claim, Claim::Bound { .. })
    }

    /// Whether the last try found the name in use, and not by this device.
    pub(super) fn is_taken_elsewhere(&self, cx: &ConnectContext) -> bool {
        matches!(self.claim, Claim::Taken { .. }) && !cx.bound.contains_key(&self.name)
    }

    /// If the name cannot be bound now, `attempt` is advanced when it is worth another try.
    pub(super) fn bind(&mut self, cx: &mut ConnectContext, attempt: Id) -> Result<()> {
        let failed = |error| Error::system("wait for a connection", &error);
        match cx.open(Purpose::RequestBinding, attempt, || Socket::listen_local(&self.name)) {
            Ok(Some((socket, _permit))) => {
                let acceptor = Acceptor::new(cx, socket, attempt).map_err(failed)?;
                self.claim = Claim::Bound { acceptor, _permit };
                cx.bound.insert(self.name.clone(), attempt);
                tracing::debug!(name = self.name, "bound");
            }
            Ok(None) => self.claim = Claim::Untried,
            Err(error) if error.kind() == io::ErrorKind::AddrInUse => {
                let since = if let Claim::Taken { since } = self.claim { since } else { cx.now };
                self.claim = Claim::Taken { since };
                cx.timers.set(attempt, cx.now + (cx.now - since).clamp(QUICK_RETRY, SLOW_RETRY));
            }
            Err(error) => return Err(failed(error)),
        }
        Ok(())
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
