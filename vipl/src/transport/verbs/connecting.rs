//! A candidate whose QP is connected on its device's QP thread. On RoCE that call waits up to
//! a second for the neighbour's address, which the progress thread must not do.

use std::sync::Arc;
use std::time::Instant;

use super::address::VerbsAddress;
use super::candidate::Candidate;
use super::devices::Devices;
use super::probe::Probed;
use super::sys::explain;
use crate::os::sync::Lock;

enum Custody {
    Here(Box<Candidate>),
    WithThread,
    /// The candidate is kept until the failure is read, as its token is reported only while it lives.
    Failed(String, Option<Box<Candidate>>),
}

pub(super) struct ConnectingCandidate(Arc<Lock<Custody>>);

impl ConnectingCandidate {
    /// If it is dropped, the QP thread also destroys its QP, which can take seconds on a cut path.
    pub(super) fn new(mut candidate: Candidate, devices: &mut Devices) -> Self {
        devices.defer_destroy(&mut candidate);
        Self(Arc::new(Lock::new(Custody::Here(Box::new(candidate)))))
    }

    /// Has the QP thread run `connect`, and then report the candidate's token.
    pub(super) fn connect(
        &self,
        devices: &mut Devices,
        connect: impl FnOnce(&mut Candidate) -> Result<(), String> + Send + 'static,
    ) {
        let Some(mut candidate) = self.take() else { return };
        let device = candidate.source.port.name.0.clone();
        let custody = Arc::downgrade(&self.0);
        let job = move || {
            let Some(custody) = custody.upgrade() else { return };
            let inbox = candidate.member().inbox.clone();
            let outcome = match connect(&mut candidate) {
                Ok(()) => Custody::Here(candidate),
                Err(why) => Custody::Failed(why, Some(candidate)),
            };
            *custody.lock() = outcome;
            inbox.alert();
        };
        if let Err(error) = devices.device(&device).and_then(|open| open.qp_thread.run(job)) {
            *self.0.lock() = Custody::Failed(explain("its QP cannot be connected", &error), None);
        }
    }

    /// `None` while it is being connected, and after that has failed.
    pub(super) fn address(&self) -> Option<VerbsAddress> {
        match &*self.0.lock() {
            Custody::Here(candidate) => Some(candidate.address()),
            Custody::WithThread | Custody::Failed(..) => None,
        }
    }

    pub(super) fn probe(&self, now: Instant) -> Probed {
        match &mut *self.0.lock() {
            Custody::Here(candidate) => candidate.probe(now),
            // The job has the only weak reference, and is dropped with its device.
            Custody::WithThread if Arc::weak_count(&self.0) == 0 => {
                Probed::Fails("its device has gone".into())
            }
            Custody::WithThread => Probed::Pending(None),
            Custody::Failed(why, candidate) => {
                *candidate = None;
                Probed::Fails(why.clone())
            }
        }
    }

    /// For a candidate that has passed its probe.
    pub(super) fn into_candidate(self) -> Candidate {
        *self.take().expect("a candidate that has passed its probe is here")
    }

    fn take(&self) -> Option<Box<Candidate>> {
        let mut custody = self.0.lock();
        match std::mem::replace(&mut *custody, Custody::WithThread) {
            Custody::Here(candidate) => Some(candidate),
            other => {
                *custody = other;
                None
            }
        }
    }
}
