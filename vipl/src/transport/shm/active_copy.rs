//! Peers that were in the middle of a direct copy when its grant was revoked.
//!
//! Whoever takes memory away waits for them, without limit: a late write would be worse than any
//! delay. A peer that is stopped there delays this until it runs again or dies.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use super::grant_table::{GrantTable, Mark};
use crate::os::caller::sleep;
use crate::os::fork::PerProcess;
use crate::os::socket::Socket;
use crate::os::sync::Lock;
use crate::via::handle::Handle;
use crate::via::region::{self, MemHandle};

/// No copy takes this long while its process runs.
const WARN_AFTER: Duration = Duration::from_secs(1);

/// A wait looks at once, and then ever more seldom, up to this far apart.
const LONGEST_SLEEP: Duration = Duration::from_millis(2);

pub(crate) struct ActiveCopy {
    pub(crate) region: MemHandle,
    /// The NIC handle of that region.
    pub(crate) nic: Handle,
    table: GrantTable,
    mark: Mark,
    /// Its hang-up shows that the peer has died, and so has stopped copying.
    socket: Arc<Socket>,
    since: Instant,
    has_warned: AtomicBool,
}

static COPIES: PerProcess<Lock<Vec<Arc<ActiveCopy>>>> = PerProcess::new();

impl ActiveCopy {
    /// The region is still in its table, as the caller holds a pin on it.
    pub(super) fn track(table: GrantTable, mark: Mark, socket: &Arc<Socket>) -> Arc<Self> {
        let copy = Arc::new(Self {
            region: mark.region(),
            nic: region::with(mark.region(), |region| region.nic).unwrap_or_default(),
            table,
            socket: socket.clone(),
            mark,
            since: Instant::now(),
            has_warned: AtomicBool::new(false),
        });
        let mut copies = COPIES.get().lock();
        copies.retain(|copy| copy.is_under_way());
        copies.push(copy.clone());
        copy
    }

    fn is_under_way(&self) -> bool {
        self.table.is_copying(self.mark) && !self.socket.has_hung_up()
    }

    /// Like `is_under_way`, for a caller that is held up by it.
    pub(super) fn holds_up(&self) -> bool {
        let is_under_way = self.is_under_way();
        if is_under_way && self.since.elapsed() > WARN_AFTER && !self.has_warned.swap(true, Relaxed)
        {
            let peer = match self.socket.credentials().map_or(0, |peer| peer.pid) {
                0 => "a process in another PID namespace".into(),
                pid => format!("process {pid}"),
            };
            tracing::warn!(
                target: "vipl::teardown",
                "waiting for {peer}, which has stopped in the middle of an RDMA on this process's memory; let it continue, or end it"
            );
        }
        is_under_way
    }
}

/// Sleeps while `is_copying`. No lock may be held.
pub(crate) fn await_peer(mut is_copying: impl FnMut() -> bool) {
    let mut time = Duration::ZERO;
    while is_copying() {
        sleep(time);
        time = (time + Duration::from_micros(10)).min(LONGEST_SLEEP);
    }
}

/// Waits for the copies that `concerns` picks, of those that have been found so far.
pub(crate) fn await_active_copies(concerns: impl Fn(&ActiveCopy) -> bool) {
    let copies: Vec<_> =
        COPIES.get().lock().iter().filter(|copy| concerns(copy)).cloned().collect();
    for copy in copies {
        await_peer(|| copy.holds_up());
    }
    COPIES.get().lock().retain(|copy| copy.is_under_way());
}
