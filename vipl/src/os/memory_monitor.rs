//! Tells when the program unmaps, moves or discards pages, with no hook in its allocator.
//!
//! The kernel holds the program's thread until ours has read the event, and that thread may hold
//! the allocator's lock. So our thread never allocates or frees, and nor does anybody who holds a
//! lock that it takes. That rules out parking_lot, which allocates when a thread first parks.

use std::io;
use std::ops::Range;
use std::os::fd::AsFd;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, Barrier, Mutex, MutexGuard, PoisonError, Weak};
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, poll};

use super::caller::uncancelled;
use super::fork::PerProcess;
use super::poller::Flag;
use super::span::Span;
use super::sync::{Lock, back_off};
use super::thread::{self, Role, Thread};
use super::userfault::{Event, Userfault};
use super::{limits, maps};

/// Each can split a mapping in three, and by default a process may have 65,530 of those.
const MAX_WATCHES: usize = 8192;

/// `madvise` drops its pages only after its event has been read, and says nothing once it has.
const DISCARDING: Duration = Duration::from_secs(1);

/// Hears that some watched pages are going, before the program can know that they have gone.
/// Which they are is not known yet: reading the event lets the program go on.
pub(crate) trait Listener: Send + Sync {
    /// It must neither allocate nor free.
    fn before_unmap(&self);
}

struct Watched {
    pages: Range<usize>,
    is_lost: AtomicBool,
}

#[derive(Default)]
struct Lists {
    watched: Vec<Arc<Watched>>,
    listeners: Vec<Arc<dyn Listener>>,
    /// Covers all that was discarded lately, and says when the last of it was.
    discarded: Option<(Range<usize>, Instant)>,
}

struct Shared {
    /// First, so that closing it lets go of the program's threads before anything is freed.
    file: Userfault,
    /// Set from before an event is read until its watches are marked.
    is_reading: AtomicBool,
    lists: Mutex<Lists>,
}

/// A process has at most one, as a page can be registered with only one userfaultfd.
pub(crate) struct MemoryMonitor {
    shared: Weak<Shared>,
    stop: Arc<Flag>,
    thread: Option<Thread>,
}

static CURRENT: PerProcess<Lock<Weak<MemoryMonitor>>> = PerProcess::new();

impl MemoryMonitor {
    pub(crate) fn get() -> io::Result<Arc<Self>> {
        let mut current = CURRENT.get().lock();
        let monitor = current.upgrade().map_or_else(|| Self::start().map(Arc::new), Ok)?;
        *current = Arc::downgrade(&monitor);
        Ok(monitor)
    }

    fn start() -> io::Result<Self> {
        let (file, is_reading, lists) = (Userfault::open()?, false.into(), Mutex::default());
        let owned = Arc::new(Shared { file, is_reading, lists });
        let (shared, stop) = (Arc::downgrade(&owned), Arc::new(Flag::private()?));
        let started = Arc::new(Barrier::new(2));
        let (its_stop, its_start) = (stop.clone(), started.clone());
        let thread = thread::spawn("vipl-memory", Role::Progress, move || {
            // Its first call on a thread may allocate.
            uncancelled(|| its_start.wait());
            owned.run(&its_stop);
            drop(owned);
        })?;
        // A thread allocates as it starts, so nothing may be watched until it has.
        started.wait();
        Ok(Self { shared, stop, thread: Some(thread) })
    }

    /// `None` if the program has closed the descriptor.
    fn shared(&self) -> Option<Arc<Shared>> {
        self.shared.upgrade()
    }

    /// Watches the pages of `span`. `WouldBlock` means that a later try may succeed.
    pub(crate) fn watch(self: &Arc<Self>, span: Span) -> io::Result<Watch> {
        let page = limits::page_size();
        let pages = span.address / page * page..(span.address + span.len).next_multiple_of(page);
        if !maps::is_private(&pages)? {
            return Err(io::Error::other("it is shared, a file's, or not all mapped"));
        }
        let shared = self.shared().ok_or(nix::Error::EBADF)?;
        let watched = Arc::new(Watched { pages, is_lost: false.into() });
        shared.insert(|lists| &mut lists.watched, watched.clone());
        let watch = Watch { watched, shared, _monitor: self.clone() };
        let (pages, lists) = (&watch.watched.pages, watch.shared.lists());
        let is_going =
            |(range, at): &(_, Instant)| overlap(range, pages) && at.elapsed() < DISCARDING;
        let registered = match lists.watched.len() {
            _ if lists.discarded.as_ref().is_some_and(is_going) => Err(nix::Error::EAGAIN),
            ..=MAX_WATCHES => watch.shared.file.register(pages),
            _ => Err(nix::Error::ENOSPC),
        };
        drop(lists);
        Ok(registered.map(|()| watch)?)
    }
}

impl Drop for MemoryMonitor {
    fn drop(&mut self) {
        self.stop.raise();
        if let Some(thread) = self.thread.take() {
            thread.join();
        }
    }
}

impl Shared {
    fn lists(&self) -> MutexGuard<'_, Lists> {
        self.lists.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Adds to a list, which grows outside the lock.
    fn insert<T>(&self, list_of: fn(&mut Lists) -> &mut Vec<T>, item: T) {
        let mut spare = Vec::new();
        loop {
            let mut lists = self.lists();
            let list = list_of(&mut lists);
            if list.len() == list.capacity() && spare.capacity() > list.len() {
                spare.append(list);
                std::mem::swap(list, &mut spare);
            }
            if list.len() < list.capacity() {
                return list.push(item);
            }
            let wanted = 2 * list.len() + 16;
            drop(lists);
            spare = Vec::with_capacity(wanted);
        }
    }

    fn run(&self, stop: &Flag) {
        loop {
            let mut files = [self.file.as_fd(), stop.as_fd()]
                .map(|fd| PollFd::from_borrowed_fd(fd, PollFlags::IN));
            let _ = poll(&mut files, None);
            let [news, stopping] = files.map(|file| file.revents());
            if !stopping.is_empty() || news.intersects(!PollFlags::IN) {
                // Nothing more will be heard, so nothing can be trusted any more.
                return self.read_events(Some(Event::Unmapped(0..usize::MAX)).into_iter());
            }
            if !news.is_empty() {
                self.read_events(std::iter::from_fn(|| self.file.next_event()));
            }
        }
    }

    fn read_events(&self, events: impl Iterator<Item = Event>) {
        let mut lists = self.lists();
        self.is_reading.store(true, SeqCst);
        lists.listeners.iter().for_each(|listener| listener.before_unmap());
        for event in events {
            let gone = match event {
                Event::Unmapped(pages) => pages,
                Event::Discarded(pages) => {
                    let recent = lists.discarded.take().filter(|(_, at)| at.elapsed() < DISCARDING);
                    let all = recent.map_or(pages.clone(), |(earlier, _)| {
                        earlier.start.min(pages.start)..earlier.end.max(pages.end)
                    });
                    lists.discarded = Some((all, Instant::now()));
                    pages
                }
                Event::Moved { from, to } => {
                    self.unregister_unwatched(&lists, to);
                    from
                }
            };
            let lost = lists.watched.iter().filter(|watched| overlap(&watched.pages, &gone));
            lost.for_each(|watched| watched.is_lost.store(true, SeqCst));
        }
        self.is_reading.store(false, SeqCst);
    }

    fn unregister_unwatched(&self, lists: &Lists, pages: Range<usize>) {
        let watched = lists.watched.iter().map(|watched| &watched.pages);
        gaps(pages, watched).for_each(|gap| self.file.unregister(&gap));
    }
}

fn overlap(a: &Range<usize>, b: &Range<usize>) -> bool {
    a.start < b.end && b.start < a.end
}

/// The parts of `rest` that none of `taken` covers.
fn gaps<'a>(
    mut rest: Range<usize>,
    taken: impl Iterator<Item = &'a Range<usize>> + Clone,
) -> impl Iterator<Item = Range<usize>> {
    std::iter::from_fn(move || {
        while !rest.is_empty() {
            let first =
                taken.clone().filter(|range| overlap(range, &rest)).min_by_key(|range| range.start);
            let gap = rest.start..first.map_or(rest.end, |range| range.start);
            rest.start = first.map_or(rest.end, |range| range.end);
            if !gap.is_empty() {
                return Some(gap);
            }
        }
        None
    })
}

pub(crate) struct Watch {
    watched: Arc<Watched>,
    /// Before the monitor, whose thread must be the last to hold it.
    shared: Arc<Shared>,
    _monitor: Arc<MemoryMonitor>,
}

impl Watch {
    /// Whether the pages are known to have changed. It may lag behind `is_intact`.
    pub(crate) fn is_lost(&self) -> bool {
        self.watched.is_lost.load(SeqCst)
    }

    /// Whether the pages are still those that were there at first. It takes a system call, since
    /// another thread can be given the address again before the event has even been read.
    pub(crate) fn is_intact(&self) -> bool {
        let (shared, mut tries) = (&self.shared, 0);
        while !self.is_lost() {
            if !shared.file.has_event_under_way() && !shared.is_reading.load(SeqCst) {
                return !self.is_lost();
            }
            back_off(&mut tries);
        }
        false
    }

    /// Has `listener` told of every event of the monitor. A check of `is_intact` must follow.
    pub(crate) fn subscribe(&self, listener: Arc<dyn Listener>) -> Subscription {
        self.shared.insert(|lists| &mut lists.listeners, listener.clone());
        Subscription { listener, shared: self.shared.clone(), _monitor: self._monitor.clone() }
    }
}

impl Drop for Watch {
    fn drop(&mut self) {
        let mut lists = self.shared.lists();
        lists.watched.retain(|other| !Arc::ptr_eq(other, &self.watched));
        self.shared.unregister_unwatched(&lists, self.watched.pages.clone());
    }
}

/// Once it is dropped, the listener is no longer being called.
pub(crate) struct Subscription {
    listener: Arc<dyn Listener>,
    shared: Arc<Shared>,
    _monitor: Arc<MemoryMonitor>,
}

impl Drop for Subscription {
    fn drop(&mut self) {
        self.shared.lists().listeners.retain(|other| !Arc::ptr_eq(other, &self.listener));
    }
}

#[cfg(test)]
mod tests {
    use super::gaps;

    #[test]
    fn pages_that_another_watch_covers_stay_registered() {
        let taken = [30..40, 0..12, 35..45, 20..25, 90..200];
        let found: Vec<_> = gaps(10..100, taken.iter()).collect();
        assert_eq!(found, [12..20, 25..30, 45..90]);
        assert_eq!(gaps(21..24, taken.iter()).count(), 0);
    }
}
