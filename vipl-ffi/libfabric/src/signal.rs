//! The wait object of a queue: an eventfd.

use std::ffi::c_int;
use std::os::fd::{AsRawFd, OwnedFd, RawFd};
use std::sync::Arc;
use std::task::Wake;
use std::time::{Duration, Instant};

use rustix::event::{EventfdFlags, PollFd, PollFlags, Timespec, eventfd, poll};
use vipl::runtime::libfabric::{FI_WAIT_FD, FI_WAIT_NONE, FI_WAIT_UNSPEC, FI_WAIT_YIELD};

use crate::error::{AGAIN, Result, refusal};

pub struct Signal(OwnedFd);

impl Signal {
    /// `None` for a queue that is only polled.
    pub fn for_wait_object(kind: u32) -> Result<Option<Arc<Self>>> {
        match kind {
            FI_WAIT_NONE => Ok(None),
            FI_WAIT_UNSPEC | FI_WAIT_FD | FI_WAIT_YIELD => {
                let fd = eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?;
                Ok(Some(Arc::new(Self(fd))))
            }
            _ => Err(refusal(libc::ENOSYS, "the only wait object is FI_WAIT_FD")),
        }
    }

    pub fn of(queue: &Option<Arc<Self>>) -> Result<&Arc<Self>> {
        queue.as_ref().ok_or_else(|| refusal(libc::ENOSYS, "the queue has no wait object"))
    }

    pub fn fd(&self) -> RawFd {
        self.0.as_raw_fd()
    }

    pub fn raise(&self) {
        let _ = rustix::io::write(&self.0, &1_u64.to_ne_bytes());
    }

    pub fn lower(&self) {
        let _ = rustix::io::read(&self.0, &mut [0; 8]);
    }

    /// Sleeps until it is raised. A signal handler or the deadline ends that with `FI_EAGAIN`.
    pub fn wait(&self, deadline: Deadline) -> Result<()> {
        let left = deadline.0.map(|end| end.saturating_duration_since(Instant::now()));
        if left == Some(Duration::ZERO) {
            return Err(AGAIN);
        }
        let timeout = left.and_then(|left| Timespec::try_from(left).ok());
        match poll(&mut [PollFd::new(&self.0, PollFlags::IN)], timeout.as_ref()) {
            Ok(1) => Ok(()),
            _ => Err(AGAIN),
        }
    }
}

impl Wake for Signal {
    fn wake(self: Arc<Self>) {
        self.raise();
    }
}

#[derive(Clone, Copy)]
pub struct Deadline(Option<Instant>);

impl Deadline {
    /// A negative timeout never expires.
    pub fn after(milliseconds: c_int) -> Self {
        let timeout = u64::try_from(milliseconds).ok().map(Duration::from_millis);
        Self(timeout.map(|timeout| Instant::now() + timeout))
    }
}
