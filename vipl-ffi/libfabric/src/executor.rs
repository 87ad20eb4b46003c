//! The thread of a fabric, on which connections are made while the program does other things.

use std::cell::Cell;
use std::future::poll_fn;
use std::pin::Pin;
use std::sync::Arc;
use std::sync::mpsc::{Receiver, Sender, TryRecvError, channel};
use std::task::{Context, Poll, Wake, Waker};
use std::thread::{self, JoinHandle, Thread};
use std::time::Duration;
use std::{io, mem};

use nix::sys::signal::{SigSet, SigmaskHow};

type Task = Pin<Box<dyn Future<Output = ()> + Send>>;

const PAUSE: Duration = Duration::from_micros(500);

thread_local! {
    static IS_ANY_PAUSED: Cell<bool> = const { Cell::new(false) };
}

/// Dropping it waits for its tasks.
pub struct Executor(Option<(Sender<Task>, JoinHandle<()>)>);

impl Executor {
    pub fn start() -> io::Result<Self> {
        let (sender, receiver) = channel();
        let builder = thread::Builder::new().name("vipl-fabric".into());
        let thread = with_signals_blocked(|| builder.spawn(move || run(&receiver)))?;
        Ok(Self(Some((sender, thread))))
    }

    pub fn spawn(&self, task: impl Future<Output = ()> + Send + 'static) {
        if let Some((sender, thread)) = &self.0 {
            let _ = sender.send(Box::pin(task));
            thread.thread().unpark();
        }
    }
}

impl Drop for Executor {
    fn drop(&mut self) {
        if let Some((sender, thread)) = self.0.take() {
            drop(sender);
            thread.thread().unpark();
            let _ = thread.join();
        }
    }
}

/// For a task that no waker serves: it goes on after a short while.
pub async fn pause() {
    IS_ANY_PAUSED.set(true);
    let mut has_waited = false;
    poll_fn(|_| if mem::replace(&mut has_waited, true) { Poll::Ready(()) } else { Poll::Pending })
        .await;
}

struct Unpark(Thread);

impl Wake for Unpark {
    fn wake(self: Arc<Self>) {
        self.0.unpark();
    }
}

/// Tasks are few and short-lived, so any wake-up polls them all.
fn run(new_tasks: &Receiver<Task>) {
    let waker = Waker::from(Arc::new(Unpark(thread::current())));
    let mut tasks: Vec<Task> = Vec::new();
    loop {
        tasks.retain_mut(|task| task.as_mut().poll(&mut Context::from_waker(&waker)).is_pending());
        match new_tasks.try_recv() {
            Ok(task) => {
                tasks.push(task);
                tasks.extend(new_tasks.try_iter());
            }
            Err(TryRecvError::Disconnected) if tasks.is_empty() => return,
            Err(_) if IS_ANY_PAUSED.take() => thread::park_timeout(PAUSE),
            Err(_) => thread::park(),
        }
    }
}

/// A new thread inherits the mask, and so never takes a signal that is meant for the program.
fn with_signals_blocked<T>(work: impl FnOnce() -> io::Result<T>) -> io::Result<T> {
    let old = SigSet::all().thread_swap_mask(SigmaskHow::SIG_SETMASK)?;
    let result = work();
    old.thread_set_mask()?;
    result
}
