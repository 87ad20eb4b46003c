//! How other threads reach a device's progress thread.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

use crossbeam::channel::{Receiver, Sender, unbounded};

use crate::connect::request::Command;
use crate::os::poller::Poller;
use crate::os::sync::Lock;
use crate::via::handle::Handle;

pub(crate) enum Task {
    /// Visit this VI at each tick.
    Watch(Handle),
    /// Look at each tick whether this CQ is still being polled.
    WatchCq(Handle),
    /// Serve this VI now.
    Serve(Handle),
    Connect(Command),
    Stop,
}

/// It outlives the thread, which stops while the process is suspended.
pub(crate) struct Mailbox {
    sender: Sender<Task>,
    pub(crate) receiver: Receiver<Task>,
    pub(crate) poller: Lock<Option<Arc<Poller>>>,
    /// The thread will look within a tick, with no need to be woken.
    ticking: AtomicBool,
}

impl Mailbox {
    pub(crate) fn new() -> Self {
        let (sender, receiver) = unbounded();
        Self { sender, receiver, poller: Lock::new(None), ticking: AtomicBool::new(false) }
    }

    #[inline(never)]
    pub(crate) fn send(&self, task: Task) {
        let can_wait = matches!(task, Task::Watch(_) | Task::WatchCq(_));
        let _ = self.sender.send(task);
        if !(can_wait && self.ticking.swap(true, SeqCst))
            && let Some(poller) = &*self.poller.lock()
        {
            poller.interrupt();
        }
    }

    pub(crate) fn command(&self, command: Command) {
        self.send(Task::Connect(command));
    }

    /// The thread says how it is about to sleep. False if it must not, as there is mail.
    pub(crate) fn may_sleep(&self, ticking: bool) -> bool {
        self.ticking.swap(ticking, SeqCst);
        self.receiver.is_empty()
    }
}
