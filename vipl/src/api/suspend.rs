//! Checkpoint and resume.

use std::time::Duration;

use crate::api::task::background;
use crate::provider;
use crate::via::error::Result;

/// Releases every socket, mapping, queue pair, pinned page and thread of the library, so that a
/// checkpoint tool sees a plain process. Objects and posted descriptors stay valid. Peers stay
/// connected, and their sends wait.
///
/// Peers have `timeout` to settle, or else this fails and traffic carries on. They then wait for
/// [`resume`] for `absence`, before the connection counts as lost. With no limit on that, they never
/// learn of a process that dies suspended.
///
/// It is refused while a call is blocked, a notify handler is pending, a connection is being made, an
/// event fd has been handed out, or a [shared region](crate::Nic::shared_region) exists.
#[doc(alias = "VipxSuspend")]
pub fn suspend(
    timeout: impl Into<Option<Duration>>,
    absence: impl Into<Option<Duration>>,
) -> Result<()> {
    background::finish_teardown();
    provider::suspend(timeout.into(), absence.into().unwrap_or(Duration::MAX))?;
    background::BATCHES.finish();
    Ok(())
}

/// Ends a [`suspend`]. The settings are read again, and each VI reconnects in the background, on
/// whichever transport now fits. If this fails, the process stays suspended.
#[doc(alias = "VipxResume")]
pub fn resume() -> Result<()> {
    provider::resume()
}
