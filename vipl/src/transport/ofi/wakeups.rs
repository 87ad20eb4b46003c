//! Wakes the progress thread for a worker's armed connections.
//!
//! While a caller is polling, the progress thread does not watch the endpoint's fd, and that caller
//! wakes it when needed. A caller may get stuck, so the thread also looks at each tick until all
//! connections are armed.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use super::endpoint::WaitFd;
use crate::os::poller::{Interest, Poller, QUIET, READABLE, Token, Watched};
use crate::os::timer::Timer;

/// Where the provider will give no event, the progress thread looks after the shorter time if its last
/// look found something. The time then doubles, up to the longer one.
const SOON: Duration = Duration::from_micros(50);
const TICK: Duration = Duration::from_millis(1);

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Mode {
    /// It will be served, and has no need to hear of more.
    Due,
    Armed,
    Polled,
}

pub(super) struct Member {
    pub(super) token: Token,
    mode: Mode,
}

pub(super) struct Wakeups {
    /// How many members there are, and how many have each mode.
    members: usize,
    armed: usize,
    polled: usize,
    due: Vec<Token>,
    wait_fd: Option<Watched<WaitFd>>,
    /// Whether the wait fd will report the next work. Any use of the endpoint may undo that.
    is_asleep: bool,
    timer: Watched<Timer>,
    timer_token: Token,
    /// What the timer was set to, unless it has expired.
    delay: Option<Duration>,
    period: Duration,
}

impl Wakeups {
    pub(super) fn new(
        wait_fd: Option<WaitFd>,
        poller: &Arc<Poller>,
        [fd_token, timer_token]: [Token; 2],
    ) -> io::Result<Self> {
        let wait_fd = wait_fd.map(|fd| Watched::new(fd, poller, fd_token)).transpose()?;
        if let Some(fd) = &wait_fd {
            fd.watch(QUIET);
        }
        let timer = Watched::new(Timer::new()?, poller, timer_token)?;
        timer.watch(READABLE | Interest::ET);
        Ok(Self {
            members: 0,
            armed: 0,
            polled: 0,
            due: Vec::new(),
            wait_fd,
            is_asleep: false,
            timer,
            timer_token,
            delay: None,
            period: SOON,
        })
    }

    pub(super) fn join(&mut self, token: Token) -> Member {
        self.members += 1;
        Member { token, mode: Mode::Due }
    }

    pub(super) fn leave(&mut self, mut member: Member) {
        self.set_mode(&mut member, Mode::Due);
        self.members -= 1;
    }

    /// Whether an armed member relies on the progress thread to hear of its next message. If that
    /// thread `has_found_work`, the callers that were polling may have stopped.
    pub(super) fn needs_watch(&self, has_found_work: bool) -> bool {
        self.armed != 0 && (has_found_work || self.polled == 0)
    }

    pub(super) fn is_asleep(&self) -> bool {
        self.is_asleep
    }

    pub(super) fn has_wait_fd(&self) -> bool {
        self.wait_fd.is_some()
    }

    pub(super) fn set_mode(&mut self, member: &mut Member, mode: Mode) {
        let old = std::mem::replace(&mut member.mode, mode);
        for (count, counted) in [(&mut self.armed, Mode::Armed), (&mut self.polled, Mode::Polled)] {
            *count = *count + usize::from(mode == counted) - usize::from(old == counted);
        }
    }

    pub(super) fn wake(&mut self, member: &mut Member) {
        if member.mode == Mode::Armed {
            self.set_mode(member, Mode::Due);
            self.due.push(member.token);
        }
    }

    pub(super) fn take_due(&mut self, due: &mut Vec<Token>) {
        due.append(&mut self.due);
    }

    pub(super) fn on_use(&mut self) {
        self.is_asleep = false;
    }

    pub(super) fn on_completion(&mut self) {
        (self.is_asleep, self.period) = (false, SOON);
    }

    /// Says whether it is the timer's.
    pub(super) fn on_event(&mut self, token: Token) -> bool {
        if token == self.timer_token {
            (self.delay, self.period) = (None, TICK.min(2 * self.period));
        } else {
            self.is_asleep = false;
        }
        token == self.timer_token
    }

    fn wake_within(&mut self, delay: Duration) {
        if self.delay.is_none_or(|earlier| delay < earlier) {
            self.delay = Some(delay);
            self.timer.set(delay);
        }
    }

    /// The provider has agreed to a sleep. If it `is_busy`, it also gets a look at each tick.
    pub(super) fn watch_fd(&mut self, is_busy: bool) {
        if let Some(fd) = &self.wait_fd {
            fd.watch(READABLE | Interest::ONESHOT);
        }
        self.is_asleep = !is_busy;
    }

    /// For a provider that will give no event.
    pub(super) fn look_again(&mut self) {
        self.wake_within(self.period);
    }

    /// Ends each use of the endpoint. Work in the provider can leave completions that its wait fd does
    /// not report, as fi_cxi(7) warns, so a look follows.
    #[inline]
    pub(super) fn after_use(&mut self) {
        if !self.due.is_empty() {
            self.wake_within(Duration::ZERO);
        } else if self.members != 0 && !(self.is_asleep && self.armed == self.members) {
            self.wake_within(TICK);
        }
    }
}
