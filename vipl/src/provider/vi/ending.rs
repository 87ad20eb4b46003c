//! How a VI's connection ends or pauses: for a fault, a loss, a disconnect or a suspension.

use std::time::{Duration, Instant};

use super::connection::{Connection, Remains, TARGET};
use super::state::Vi;
use crate::link::End;
use crate::link::linger::{DrainTimeout, Linger};
use crate::os::park::{Deadline, earliest};
use crate::provider::cq::Cq;
use crate::provider::object::Object;
use crate::provider::policy::loss_report::LossReport;
use crate::transport::Failure;
use crate::via::attributes::WorkQueue;
use crate::via::error::{Error, ErrorCode, warn_once};
use crate::via::status::Operation;

/// How long the receives of a VI whose peer has disconnected stay posted, on a CQ that is still busy.
/// Programs in the style of MPI die on a flushed receive while they finish a last barrier.
const FLUSH_DELAY: Duration = Duration::from_secs(1);

impl Vi {
    /// The program has posted something that could not even be queued.
    #[cold]
    pub(super) fn fail(&mut self) {
        match self.connection.link() {
            Some(link) => link.stop(&mut self.endpoint, End::BrokenHere),
            None => {
                self.transition(Connection::fail);
                self.flush_if_failed();
            }
        }
        self.publish();
    }

    #[cold]
    pub(super) fn on_link_ending(&mut self) {
        let Some(link) = self.connection.link() else { return };
        // The peer's disconnect shows only once its last messages have been received. A loss shows at once.
        let end = link.end().or(link.peer_end().filter(|&end| end != End::Closed));
        if self.end.is_none() && link.peer_end().is_some() {
            self.end = link.peer_end();
            self.completions.wake_all();
        }
        if link.is_revoking() {
            self.watch();
        }
        if let (Some(end), Connection::Connected(_)) = (end, &self.connection) {
            self.on_connection_lost(end);
        }
        let timeout = match self.connection {
            Connection::Disconnecting { timeout, .. } => timeout,
            _ => DrainTimeout::new(),
        };
        let (endpoint, device) = (&mut self.endpoint, &self.owner.context.device);
        if self.connection.remains().is_some_and(|it| it.close_link(endpoint, device, timeout)) {
            self.end = self.end.or(end);
            self.flush_if_failed();
            self.completions.wake_all();
            self.watch();
        }
    }

    fn on_connection_lost(&mut self, end: End) {
        self.transition(Connection::fail);
        self.end = self.end.or(Some(end));
        self.watch();
        let (now, is_lenient) = (Instant::now(), !self.endpoint.is_strict());
        let is_cq_busy = || self.completions.cqs().filter_map(Cq::find).any(|cq| cq.connected != 0);
        if let (End::Closed, Connection::Error { flush_at, .. }) = (end, &mut self.connection)
            && is_lenient
            && is_cq_busy()
        {
            *flush_at = Some(now + FLUSH_DELAY);
        }
        let has_left = matches!(end, End::Closed | End::Lost(Failure::HungUp));
        if let Some(remote) = self.connection.remote() {
            let (vi, peer, _span) = (self.handle, &remote.peer.address, remote.span.enter());
            if has_left {
                tracing::info!(target: TARGET, "VI {vi}: the connection to {peer} is over: {end}");
            } else {
                warn_once!(target: TARGET, "the connection to {peer} is lost: {end}");
            }
        }
        if end == End::Lost(Failure::Device) {
            self.endpoint.raise(ErrorCode::Catastrophic, Operation::Send, None);
        }
        // The report waits even if this VI holds no message, as the peer's last may be on another.
        if has_left && is_lenient {
            self.loss_report = Some(LossReport::new(now));
        } else {
            self.report_loss();
        }
    }

    fn report_loss(&mut self) {
        self.endpoint.raise(ErrorCode::ConnectionLost, Operation::Send, None);
    }

    /// Reports at once a loss whose report was being held back.
    pub(crate) fn report_delayed_loss(&mut self) {
        if self.loss_report.take().is_some() {
            self.report_loss();
            self.publish_errors();
        }
    }

    /// Flushes what the Error state does not keep posted.
    pub(super) fn flush_if_failed(&mut self) {
        let keeps_receives = match self.connection {
            Connection::Error { remains: Remains::Link(_), .. } => return,
            Connection::Error { flush_at, .. } => flush_at.is_some(),
            Connection::FailedWhileConnecting(_) => false,
            _ => return,
        };
        self.endpoint.flush(WorkQueue::Send);
        if !keeps_receives {
            self.endpoint.flush(WorkQueue::Recv);
        }
    }

    /// Starts a disconnect, once any attempt has been cancelled. The progress thread carries it on.
    pub(crate) fn begin_disconnect(&mut self) {
        self.cancel_attempt(Error::state("the VI was disconnected while it was connecting"));
        self.connection.begin_disconnect();
    }

    pub(crate) fn drive_disconnect(&mut self) {
        self.arm();
        self.advance_disconnect();
        if self.connection.is_disconnecting() {
            self.watch();
        }
    }

    /// Takes the next steps of a disconnect: push out the sends, wait for the peer's direct copy,
    /// tell the peer, and flush the rest.
    fn advance_disconnect(&mut self) {
        let Connection::Disconnecting { remains, timeout, .. } = &mut self.connection else {
            return;
        };
        if let Remains::Link(open) = remains {
            open.reconnect(&self.endpoint, &self.owner.context.device.mailbox);
            // While we are suspended there is no pipe to wait for, and the sends go in a farewell.
            if open.can_send()
                && open.link.has_output(&self.endpoint)
                && !timeout.has_expired(open.link.output_mark(&self.endpoint))
            {
                return;
            }
            open.link.stop(&mut self.endpoint, End::Disconnected);
            self.on_link_ending();
        }
        if let Some(Remains::Nothing | Remains::Closed(_, None)) = self.connection.remains() {
            if let Some(remote) = self.connection.remote() {
                self.last_peer = Some(remote.peer.address.clone());
            }
            self.transition(|connection| *connection = Connection::Idle);
            self.peer_request = None;
            self.endpoint.flush(WorkQueue::Send);
            self.endpoint.flush(WorkQueue::Recv);
        }
        self.publish();
    }

    /// A disconnect that pushes nothing out.
    pub(crate) fn abort(&mut self) {
        self.connection.abort();
        self.advance_disconnect();
        if self.connection.is_disconnecting() {
            self.watch();
        }
    }

    /// Ends everything without touching any descriptor, and gives what is left to tell the peer.
    pub(crate) fn abandon(&mut self) -> Option<Linger> {
        let mut linger = self.connection.abandon(&self.endpoint, &self.owner.context.device);
        linger.take_if(Linger::advance);
        self.endpoint.pins.release_all();
        linger
    }

    /// Takes a step towards having no pipe, and says whether it has none.
    pub(crate) fn pause(&mut self, absence: Duration) -> bool {
        // A suspended process has no fds, and the spare parker may have one.
        drop(self.take_parker());
        // A disconnect is left to push out its sends, and soon lets its pipe go by itself.
        if !self.connection.is_disconnecting()
            && let Some(open) = self.connection.established()
        {
            open.search.withdraw(&self.owner.context.device.mailbox);
            open.link.pause(absence);
        }
        self.arm();
        if self.connection.is_disconnecting() || self.connection.linger().is_some() {
            return false;
        }
        self.connection
            .established()
            .is_none_or(|open| !open.can_send() && !open.link.is_revoking())
    }

    /// Does what depends on time, and says when that is next needed.
    pub(crate) fn handle_timeout(&mut self, now: Instant) -> Deadline {
        let link = self.connection.link().and_then(|link| link.handle_timeout(&self.endpoint, now));
        if link.is_some_and(|at| at <= now) {
            self.arm();
        }
        if let Some(remains) = self.connection.remains() {
            remains.advance_linger();
        }
        self.advance_disconnect();
        self.reconnect();
        self.prune_pins();
        self.publish();
        let next = earliest(link, earliest(self.flush_if_due(now), self.report_loss_if_due(now)));
        self.publish();
        let is_ending = self.connection.is_disconnecting() || self.connection.linger().is_some();
        if is_ending { Some(now) } else { next }
    }

    fn flush_if_due(&mut self, now: Instant) -> Deadline {
        let Connection::Error { flush_at, .. } = &mut self.connection else { return None };
        if flush_at.is_none_or(|at| now < at) {
            return *flush_at;
        }
        *flush_at = None;
        self.flush_if_failed();
        None
    }

    fn report_loss_if_due(&mut self, now: Instant) -> Deadline {
        let report = self.loss_report.take()?;
        let has_messages = self.endpoint.recv.holds_success()
            || self.connection.link().is_some_and(|link| link.awaits_receive());
        let next = report.next_look(now, has_messages, &mut self.owner.context.last_unread.lock());
        match next {
            Some(_) => self.loss_report = Some(report),
            None => self.report_loss(),
        }
        next
    }
}
