//! A timerfd.

use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::time::Duration;

use rustix::time::{
    Itimerspec, TimerfdClockId, TimerfdFlags, TimerfdTimerFlags, timerfd_create, timerfd_settime,
};

use super::fork::Fd;
use super::futex::timespec;

/// It is readable from when it expires until it is set again.
#[derive(Debug)]
pub(crate) struct Timer(Fd);

impl Timer {
    pub(crate) fn new() -> io::Result<Self> {
        Fd::open(|| timerfd_create(TimerfdClockId::Monotonic, TimerfdFlags::CLOEXEC)).map(Self)
    }

    pub(crate) fn set(&self, delay: Duration) {
        // A time of zero would stop it.
        let it_value = timespec(delay.max(Duration::from_nanos(1)));
        let times = Itimerspec { it_interval: timespec(Duration::ZERO), it_value };
        let _ = timerfd_settime(&self.0, TimerfdTimerFlags::empty(), &times);
    }
}

impl AsFd for Timer {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}
