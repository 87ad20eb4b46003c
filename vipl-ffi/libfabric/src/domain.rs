//! A domain: its endpoints and completion queues, under one lock.

use std::sync::{Arc, Weak};
use std::task::{Poll, Waker};

use parking_lot::Mutex;
use rustc_hash::FxHashMap;
use slab::Slab;
use vipl::provider::{self, ErrorReport, Handle};
use vipl::runtime::libfabric::{FI_LOG_WARN, FI_RECV};
use vipl::{ErrorCode, WorkQueue};

use crate::endpoint::{Connection, Endpoint};
use crate::error::{AGAIN, Result};
use crate::library::log;
use crate::nic::Nic;
use crate::signal::Signal;
use crate::slots::Slots;
use crate::transfer::Shared;

pub struct Domain {
    pub nic: Arc<Nic>,
    pub tables: Mutex<Tables>,
}

pub struct Tables {
    pub endpoints: Slab<Endpoint>,
    /// The key of each enabled endpoint, by its VI.
    pub keys: FxHashMap<Handle, usize>,
    pub shared: Shared,
}

impl Domain {
    pub fn open() -> Result<Arc<Self>> {
        let nic = Nic::open()?;
        let shared = Shared { slots: Slots::new(nic.clone()), cqs: Slab::new() };
        let tables = Tables { endpoints: Slab::new(), keys: FxHashMap::default(), shared };
        let domain = Arc::new(Self { nic, tables: Mutex::new(tables) });
        let weak = Arc::downgrade(&domain);
        let handler = Arc::new(move |report| on_error(&weak, report));
        provider::set_error_handler(domain.nic.handle, Some(handler))?;
        Ok(domain)
    }

    /// Runs `work` on the endpoint of that VI, unless it has been closed.
    pub fn with_endpoint<T>(
        &self,
        vi: Handle,
        work: impl FnOnce(&mut Endpoint, &mut Shared) -> T,
    ) -> Option<T> {
        let Tables { endpoints, keys, shared } = &mut *self.tables.lock();
        Some(work(&mut endpoints[*keys.get(&vi)?], shared))
    }
}

/// This runs on vipl's thread for errors.
fn on_error(domain: &Weak<Domain>, report: ErrorReport) {
    if report.code != ErrorCode::ConnectionLost {
        log(FI_LOG_WARN, format_args!("VI {}: {:?}", report.vi, report.code));
    } else if let Some(domain) = domain.upgrade() {
        domain.with_endpoint(report.vi, Endpoint::on_loss);
    }
}

impl Tables {
    /// Does nothing if the endpoint is enabled already.
    pub fn enable(&mut self, nic: &Nic, key: usize) -> Result<()> {
        let endpoint = &mut self.endpoints[key];
        if endpoint.connection == Connection::Disabled {
            endpoint.enable(nic, &mut self.shared)?;
            self.keys.insert(endpoint.transfers.vi, key);
        }
        Ok(())
    }

    /// An entry of vipl's CQ may be for a descriptor that has been taken already.
    #[inline]
    fn reap(&mut self, vi: Handle, queue: WorkQueue) {
        if let Some(&key) = self.keys.get(&vi) {
            self.endpoints[key].reap(&mut self.shared, queue);
        }
    }

    /// Moves data, until that many completions are ready or there is nothing more to do. It also
    /// stops at a message, which the program should see before we look for another.
    #[inline]
    pub fn progress(&mut self, cq: usize, wanted: usize) -> Result<()> {
        loop {
            let completions = &self.shared.cqs[cq];
            let has_message =
                completions.ready.back().is_some_and(|last| last.flags & FI_RECV != 0);
            if completions.ready.len() >= wanted || has_message {
                return Ok(());
            }
            let Some((vi, queue)) = provider::cq_done(completions.cq)? else { break };
            self.reap(vi, queue);
        }
        for index in 0..self.shared.cqs[cq].partners.len() {
            self.drain(self.shared.cqs[cq].partners[index])?;
        }
        Ok(())
    }

    /// Takes all that has finished, which makes room for more operations.
    #[cold]
    pub fn drain(&mut self, cq: usize) -> Result<()> {
        while let Some((vi, queue)) = provider::cq_done(self.shared.cqs[cq].cq)? {
            self.reap(vi, queue);
        }
        Ok(())
    }

    /// `fi_trywait`: has the signal raised by the next completion, or fails if one is ready.
    pub fn arm(&mut self, cq: usize, signal: &Arc<Signal>) -> Result<()> {
        let waker = Waker::from(signal.clone());
        signal.lower();
        for index in 0..self.shared.cqs[cq].partners.len() {
            let partner = self.shared.cqs[self.shared.cqs[cq].partners[index]].cq;
            while let Poll::Ready(entry) = provider::cq_poll(partner, Some(&waker)) {
                let (vi, queue) = entry?;
                self.reap(vi, queue);
            }
        }
        while self.shared.cqs[cq].ready.is_empty() {
            let Poll::Ready(entry) = provider::cq_poll(self.shared.cqs[cq].cq, Some(&waker)) else {
                self.shared.cqs[cq].sleeper = Some(signal.clone());
                return Ok(());
            };
            let (vi, queue) = entry?;
            self.reap(vi, queue);
        }
        // Another thread may be asleep on it.
        signal.raise();
        Err(AGAIN)
    }
}
