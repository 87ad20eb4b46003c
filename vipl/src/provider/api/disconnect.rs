//! `VipDisconnect`. Its steps belong to the VI and not to the caller, so the progress thread can
//! take them too: see `Vi::advance_disconnect`.

use std::task::{Poll, Waker};

use crate::os::park::block_on;
use crate::provider::nic::Nic;
use crate::provider::object::Object;
use crate::provider::progress::with_attempt;
use crate::provider::vi::{Vi, with_vi};
use crate::provider::wait::block_on_vi;
use crate::via::error::Result;
use crate::via::handle::Handle;

fn poll_idle(vi: &mut Vi, waker: &Waker) -> Poll<()> {
    if !vi.connection.is_disconnecting() {
        return Poll::Ready(());
    }
    vi.completions.changes.add(waker);
    Poll::Pending
}

/// Starts a disconnect, which then goes on by itself.
pub fn begin_disconnect(vi: Handle) -> Result<()> {
    with_attempt(vi, Vi::begin_disconnect)?;
    with_vi(vi, Vi::drive_disconnect)
}

/// Like `begin_disconnect`, but it pushes nothing out, and so is usually over on return.
pub(crate) fn abort(vi: Handle) -> Result<()> {
    with_attempt(vi, Vi::begin_disconnect)?;
    with_vi(vi, Vi::abort)
}

/// Says whether the disconnect has ended, or has `waker` called when it may have.
pub fn poll_disconnected(vi: Handle, waker: &Waker) -> Poll<Result<()>> {
    with_vi(vi, |vi| poll_idle(vi, waker))?.map(Ok)
}

/// `VipDisconnect`.
pub fn disconnect(vi: Handle) -> Result<()> {
    let (nic, key) = Nic::of::<Vi>(vi)?;
    let _ = nic.context.device.mailbox.check_fds();
    begin_disconnect(vi)?;
    // From here on, a dead handle means that another thread has finished the job.
    let _ = block_on_vi(vi, None, poll_idle);
    wake_blocked_callers(&nic, key, vi);
    block_on(|waker| {
        let mut tables = nic.tables.lock();
        if tables.is_closed || !Vi::is_live(vi) || tables.vis[key].refs.woken.is_empty() {
            return Poll::Ready(());
        }
        tables.releases.add(waker);
        Poll::Pending
    });
    Ok(())
}

/// Wakes the callers that are blocked now. Later ones are not waited for.
fn wake_blocked_callers(nic: &Nic, key: usize, handle: Handle) {
    let _woken = {
        let (Ok(mut tables), Some(mut vi)) = (nic.tables(), Vi::find(handle)) else { return };
        let refs = &mut tables.vis[key].refs;
        refs.woken.append(&mut refs.blocked);
        // A wait of this thread's has been interrupted by a signal handler, and cannot end before it.
        refs.woken.retain(|caller| !caller.is_current());
        tables.releases.release(&mut vi.completions.woken);
        vi.disconnects += 1;
        vi.completions.wake_all();
        std::mem::take(&mut vi.completions.woken)
    };
}
