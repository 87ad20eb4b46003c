//! Reads or makes the key file on a short-lived thread. The file may be on a network file system
//! that hangs, and the progress thread must go on serving the device's connections meanwhile.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::task::Poll;

use rustc_hash::FxHashMap;

use super::id::Id;
use super::key::{IfMissing, Key};
use crate::os::poller::Poller;
use crate::os::sync::Lock;
use crate::os::thread::{Role, Thread, spawn};
use crate::os::unwind::contain;
use crate::settings::Settings;
use crate::via::error::{Error, Result};

pub(super) struct KeyLoader {
    settings: Settings,
    poller: Arc<Poller>,
    /// Once it is set, it never changes.
    key: Option<Key>,
    load: Option<Load>,
    waiters: BTreeSet<Id>,
    /// A failure is kept only for those who waited for it, as the user may mend the file.
    failures: FxHashMap<Id, (IfMissing, Error)>,
}

struct Load {
    thread: Thread,
    if_missing: IfMissing,
    result: Arc<Lock<Option<Result<Key>>>>,
}

impl KeyLoader {
    pub(super) fn new(settings: Settings, poller: Arc<Poller>) -> Self {
        Self {
            key: settings.overrides.key.as_ref().map(|secret| Key::from_secret(&secret.0)),
            settings,
            poller,
            load: None,
            waiters: BTreeSet::new(),
            failures: FxHashMap::default(),
        }
    }

    pub(super) fn loaded(&self) -> Option<&Key> {
        self.key.as_ref()
    }

    pub(super) fn is_loading(&self) -> bool {
        self.load.is_some()
    }

    pub(super) fn is_awaited_by(&self, id: Id) -> bool {
        self.waiters.contains(&id)
    }

    /// Loads the key, unless that is done. While it is pending, `finish` will name `asker`.
    pub(super) fn poll(&mut self, asker: Id, if_missing: IfMissing) -> Poll<Result<()>> {
        if self.key.is_some() {
            return Poll::Ready(Ok(()));
        }
        if let Some((tried, error)) = self.failures.remove(&asker)
            && (tried == IfMissing::Make || if_missing == IfMissing::Fail)
        {
            return Poll::Ready(Err(error));
        }
        if self.load.is_none() {
            self.load = Some(self.start(if_missing)?);
        }
        self.waiters.insert(asker);
        Poll::Pending
    }

    fn start(&self, if_missing: IfMissing) -> Result<Load> {
        let result = Arc::new(Lock::new(None));
        let (settings, poller, slot) = (self.settings.clone(), self.poller.clone(), result.clone());
        let thread = spawn("vipl-key", Role::Progress, move || {
            let mut loaded = Err(Error::resource("a panic ended the reading of the key file"));
            contain(|| loaded = Key::load(&settings, if_missing));
            *slot.lock() = Some(loaded);
            poller.interrupt();
        });
        let thread = thread.map_err(|error| Error::system("start a thread for the key", &error))?;
        Ok(Load { thread, if_missing, result })
    }

    /// If a load has ended, gives those who should now poll again, oldest first.
    pub(super) fn finish(&mut self) -> Vec<Id> {
        let Some(result) = self.load.as_ref().and_then(|load| load.result.lock().take()) else {
            return Vec::new();
        };
        let load = self.load.take().expect("it has given a result");
        load.thread.join();
        let waiters: Vec<_> = std::mem::take(&mut self.waiters).into_iter().collect();
        match result {
            Ok(key) => self.key = Some(key),
            Err(error) => {
                for &waiter in &waiters {
                    self.failures.insert(waiter, (load.if_missing, error.clone()));
                }
            }
        }
        waiters
    }

    pub(super) fn forget(&mut self, id: Id) {
        self.waiters.remove(&id);
        self.failures.remove(&id);
    }
}

/// A closed NIC and a suspended process have no thread left.
impl Drop for KeyLoader {
    fn drop(&mut self) {
        if let Some(load) = self.load.take() {
            load.thread.join();
        }
    }
}
