//! How other threads reach a device's progress thread.

use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

use crossbeam::channel::{Receiver, Sender, unbounded};

use crate::connect::request::Command;
use crate::os::poller::Poller;
use crate::os::sync::Lock;
use crate::os::thread::Thread;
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

/// The thread that reads the mail, and how to wake it.
pub(crate) struct Reader {
    pub(crate) thread: Thread,
    pub(crate) poller: Arc<Poller>,
    /// Starts a thread that takes over. If the program closes the poller's fds, the one that sleeps
    /// in it is *stranded*: nothing can wake it. This is `None` once it has been used.
    pub(crate) successor: Option<Box<dyn Fn() -> io::Result<Thread> + Send>>,
}

impl Reader {
    fn replace_if_stranded(&mut self) {
        if self.poller.is_closed()
            && let Some(Ok(thread)) = self.successor.as_ref().map(|start| start())
        {
            (self.thread, self.successor) = (thread, None);
        }
    }
}

/// It outlives the thread, which stops while the process is suspended.
pub(crate) struct Mailbox {
    sender: Sender<Task>,
    pub(crate) receiver: Receiver<Task>,
    pub(crate) reader: Lock<Option<Reader>>,
    /// The thread will look within a tick, with no need to be woken.
    ticking: AtomicBool,
}

impl Mailbox {
    pub(crate) fn new() -> Self {
        let (sender, receiver) = unbounded();
        Self { sender, receiver, reader: Lock::new(None), ticking: AtomicBool::new(false) }
    }

    #[inline(never)]
    pub(crate) fn send(&self, task: Task) {
        let can_wait = matches!(task, Task::Watch(_) | Task::WatchCq(_));
        let _ = self.sender.send(task);
        if !(can_wait && self.ticking.swap(true, SeqCst))
            && let Some(reader) = &mut *self.reader.lock()
        {
            reader.poller.interrupt();
            reader.replace_if_stranded();
        }
    }

    /// Looks whether the program has closed the device's fds. If so, the progress thread
    /// ends its connections.
    pub(crate) fn check_fds(&self) -> io::Result<()> {
        let Some(reader) = &mut *self.reader.lock() else { return Ok(()) };
        reader.poller.check();
        reader.replace_if_stranded();
        if reader.poller.is_closed() {
            Err(io::Error::from_raw_os_error(libc::EBADF))
        } else {
            Ok(())
        }
    }

    /// Has the thread end, and gives it to be joined, unless it cannot be woken.
    pub(crate) fn stop(&self) -> Option<Thread> {
        self.reader.lock().as_ref()?;
        self.send(Task::Stop);
        let reader = self.reader.lock().take()?;
        let is_stranded = reader.poller.is_closed() && reader.successor.is_some();
        if is_stranded { None } else { Some(reader.thread) }
    }

    pub(crate) fn command(&self, command: Command) {
        self.send(Task::Connect(command));
    }

    /// Notes whether the thread's next sleep ends within a tick. False if there is mail to read first.
    pub(crate) fn may_sleep(&self, ticking: bool) -> bool {
        self.ticking.swap(ticking, SeqCst);
        self.receiver.is_empty()
    }
}
