//! A rail that has passed its probe: what it has in flight, how fast it is, and whether it stalls.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use super::rate::Rate;
use super::seam::Rail;

/// A device sends a lost packet again after 0.54 s, and one loss is no reason to leave a rail.
pub(super) const STALL: Duration = Duration::from_millis(600);

/// While less than this is in flight, nothing is timed, and all takes the fastest rail.
const BULK: usize = 2 << 10;

/// How many bytes make one measurement, or on a slow rail, how much time.
const SAMPLE: usize = 32 << 10;
const SAMPLE_TIME: Duration = Duration::from_millis(10);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Health {
    /// It only receives, until the acceptor says that the probe came back whole.
    Unconfirmed,
    Working,
    /// Its device has stopped getting answers. It is given no data until one comes.
    Stalled,
}

struct Segment {
    message: u64,
    offset: u64,
    len: usize,
}

pub(crate) struct Active<R> {
    pub(crate) rail: R,
    pub(super) health: Health,
    pub(super) owes_status: bool,
    /// Of the stream, which is copied, and of direct transfers.
    pub(super) stream_rate: Rate,
    pub(crate) direct_rate: Rate,
    /// When a direct transfer was last seen to end.
    direct_ended: Instant,
    in_flight: VecDeque<Segment>,
    bytes_in_flight: usize,
    /// While `BULK` or more is in flight: the start of the time that `sample` does not have yet.
    timed_since: Option<Instant>,
    sample: (usize, Duration),
    /// The count of acknowledgements, and when it last rose or none was awaited.
    watch: (u64, Instant),
}

impl<R: Rail> Active<R> {
    pub(super) fn new(rail: R, health: Health, rates: [Rate; 2], now: Instant) -> Self {
        Self {
            watch: (rail.acknowledgements(), now),
            rail,
            health,
            owes_status: true,
            stream_rate: rates[0],
            direct_rate: rates[1],
            direct_ended: now,
            in_flight: VecDeque::new(),
            bytes_in_flight: 0,
            timed_since: None,
            sample: Default::default(),
        }
    }

    /// When `len` more bytes would have arrived, in seconds from now. A guess of its rate may be far
    /// too high, so until that is measured, it is `None` for more than a little.
    pub(super) fn delay(&self, len: usize) -> Option<f64> {
        if !self.stream_rate.is_measured() && self.bytes_in_flight >= SAMPLE / 2 {
            return None;
        }
        Some((self.bytes_in_flight + len).max(BULK) as f64 / self.stream_rate.get())
    }

    pub(super) fn has_data_in_flight(&self) -> bool {
        !self.in_flight.is_empty()
    }

    pub(super) fn oldest_offset(&self) -> Option<u64> {
        self.in_flight.iter().map(|segment| segment.offset).min()
    }

    pub(super) fn on_posted(
        &mut self,
        message: u64,
        offset: u64,
        len: usize,
        now: impl Fn() -> Instant,
    ) {
        self.in_flight.push_back(Segment { message, offset, len });
        self.bytes_in_flight += len;
        if self.bytes_in_flight >= BULK {
            self.timed_since.get_or_insert_with(now);
        }
    }

    /// Direct transfers have ended, of which the first `began` then. It may have waited for others.
    pub(super) fn on_direct_bytes(&mut self, bytes: usize, began: Instant, now: Instant) {
        let since = began.max(std::mem::replace(&mut self.direct_ended, now));
        self.direct_rate.measure(bytes, now - since);
    }

    /// Follows a poll. Says whether a stall has ended.
    pub(super) fn on_polled(&mut self, now: impl Fn() -> Instant) -> bool {
        let before = self.bytes_in_flight;
        while let Some(first) = self.in_flight.front()
            && first.message <= self.rail.delivered()
        {
            self.bytes_in_flight -= first.len;
            self.in_flight.pop_front();
        }
        if let Some(since) = self.timed_since.take_if(|_| self.bytes_in_flight != before) {
            let (now, (bytes, time)) = (now(), self.sample);
            self.sample = (bytes + before - self.bytes_in_flight, time + (now - since));
            self.timed_since = if self.bytes_in_flight >= BULK { Some(now) } else { None };
            if self.sample.0 >= SAMPLE || self.sample.1 >= SAMPLE_TIME {
                let (bytes, time) = std::mem::take(&mut self.sample);
                self.stream_rate.measure(bytes, time);
            }
        }
        let has_recovered =
            self.health == Health::Stalled && self.rail.acknowledgements() != self.watch.0;
        if has_recovered {
            self.health = Health::Working;
        }
        has_recovered
    }

    /// Pings an idle rail, and says whether an acknowledgement has been awaited for too long.
    pub(super) fn is_overdue(&mut self, now: Instant) -> bool {
        let count = self.rail.acknowledgements();
        if !self.rail.awaits_acknowledgement() {
            self.rail.ping();
        } else if count == self.watch.0 {
            return now - self.watch.1 >= STALL;
        }
        self.watch = (count, now);
        false
    }

    /// What it has in flight is now for others to carry.
    pub(super) fn stall(&mut self) {
        (self.health, self.watch.0) = (Health::Stalled, self.rail.acknowledgements());
        (self.bytes_in_flight, self.timed_since, self.sample) = (0, None, (0, Duration::ZERO));
        self.in_flight.clear();
        if !self.rail.awaits_acknowledgement() {
            self.rail.ping();
        }
    }
}
