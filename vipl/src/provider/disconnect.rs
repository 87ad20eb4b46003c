//! `VipDisconnect`: push out the sends, say goodbye, flush the rest, and call in the counts.
//!
//! The steps belong to the VI and not to the caller, so the progress thread can take them too.

use std::task::{Poll, Waker};

use super::blocking::block_on_vi;
use super::connection::with_tables_and_vi;
use super::nic::Object;
use super::vi::{Vi, with_vi};
use crate::link::End;
use crate::link::linger::DrainTimeout;
use crate::os::park::block_on;
use crate::via::attributes::{ViState, WorkQueue};
use crate::via::error::{Error, Result};
use crate::via::handle::Handle;

impl Vi {
    pub(super) fn advance_disconnect(&mut self) {
        let Some(mut timeout) = self.closing else { return };
        if let Some(link) = &self.link {
            // With no pipe and no search for one, as while suspended, waiting gains nothing.
            let can_send = link.has_pipe() || self.rejoin.is_some();
            if can_send
                && link.has_output(&self.endpoint)
                && !timeout.has_run_out(link.output_mark(&self.endpoint))
            {
                self.closing = Some(timeout);
                return;
            }
            self.close_link(End::Closed, timeout);
        }
        if self.linger.is_none() {
            (self.closing, self.flush_at, self.connection, self.peer_request) =
                (None, None, None, None);
            self.set_state(ViState::Idle);
            self.endpoint.flush(WorkQueue::Send);
            self.endpoint.flush(WorkQueue::Recv);
        }
        self.digest();
    }

    fn poll_closed(&mut self, waker: &Waker) -> Poll<()> {
        if self.closing.is_none() {
            return Poll::Ready(());
        }
        self.changes.add(waker);
        Poll::Pending
    }
}

/// Starts a disconnect, which then goes on by itself.
pub fn begin_disconnect(vi: Handle) -> Result<()> {
    with_tables_and_vi(vi, |tables, vi| {
        vi.cancel_attempt(tables, Error::state("the VI was disconnected while it was connecting"));
        vi.closing.get_or_insert_with(DrainTimeout::new);
    })?;
    with_vi(vi, |vi| {
        vi.arm();
        vi.advance_disconnect();
        if vi.closing.is_some() {
            vi.watch();
        }
    })
}

/// Says whether the disconnect has ended, or has `waker` called when it may have.
pub fn poll_disconnected(vi: Handle, waker: &Waker) -> Poll<Result<()>> {
    with_vi(vi, |vi| vi.poll_closed(waker))?.map(Ok)
}

/// `VipDisconnect`.
pub fn disconnect(handle: Handle) -> Result<()> {
    let owner = Vi::owner_of(handle)?;
    begin_disconnect(handle)?;
    // From here on, a dead handle means that another thread has finished the job.
    let _ = block_on_vi(handle, None, Vi::poll_closed);
    let _ = with_tables_and_vi(handle, |tables, vi| {
        let entry = &mut tables.vis[owner.key];
        entry.woken += std::mem::take(&mut entry.blocked);
        vi.epoch += 1;
        vi.wake_all();
    });
    block_on(|waker| {
        let mut tables = owner.nic.tables.lock();
        if !tables
            .vis
            .get(owner.key)
            .is_some_and(|entry| entry.handle == handle && entry.woken != 0)
        {
            return Poll::Ready(());
        }
        tables.releases.add(waker);
        Poll::Pending
    });
    Ok(())
}
