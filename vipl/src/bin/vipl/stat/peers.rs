//! Tells a busy peer from one that is stopped, or that takes no data.
//!
//! One look cannot, as a busy VI always has sends in flight. But each look has the VI ping its peer,
//! whose progress thread answers whatever its program does. So we look again, until the peer has
//! answered and the sends have moved.

use std::collections::{HashMap, HashSet};
use std::time::{Duration, Instant};

use vipl::provider::{Activity, ProcessReport, ViReport};

use crate::Result;

/// How long a peer has to answer, and sends have to move.
const PATIENCE: Duration = Duration::from_secs(1);

/// A connected VI that has yet to show that it is healthy.
struct Suspect<'a> {
    note: &'a mut Option<String>,
    last: Activity,
    has_answered: bool,
    /// Whether any bytes moved between the last two looks. On a slow link, a ping waits behind them.
    is_moving: bool,
}

impl Suspect<'_> {
    /// Takes in a later look, and says whether it is still a suspect.
    fn update(&mut self, later: &ViReport) -> bool {
        let Some(activity) = later.activity else { return false };
        self.has_answered |= activity.input != self.last.input;
        let has_sent = activity.output != self.last.output;
        self.is_moving = has_sent || activity.departed != self.last.departed;
        self.last = activity;
        !(self.has_answered && (has_sent || later.stats.sends_in_flight == 0))
    }
}

/// Gives a note to each connected VI that its peer holds up.
pub fn note_stalls(processes: &mut [ProcessReport]) -> Result<()> {
    let mut suspects = HashMap::new();
    for ProcessReport { pid, device } in processes {
        for ViReport { vi, note, activity, .. } in device.iter_mut().flat_map(|it| &mut it.vis) {
            if let (None, Some(last)) = (&note, *activity) {
                let suspect = Suspect { note, last, has_answered: false, is_moving: false };
                suspects.insert((*pid, vi.clone()), suspect);
            }
        }
    }
    let began = Instant::now();
    while !suspects.is_empty() && began.elapsed() < PATIENCE {
        std::thread::sleep(began.elapsed().clamp(Duration::from_millis(2), PATIENCE / 2));
        let pids: HashSet<u32> = suspects.keys().map(|&(pid, _)| pid).collect();
        // A VI that this look misses has been destroyed, or can show nothing more.
        let mut earlier = std::mem::take(&mut suspects);
        for ProcessReport { pid, device } in super::ask(|pid| pids.contains(&pid))? {
            for later in device.into_iter().flat_map(|it| it.vis) {
                let key = (pid, later.vi.clone());
                if let Some(mut suspect) = earlier.remove(&key)
                    && suspect.update(&later)
                {
                    suspects.insert(key, suspect);
                }
            }
        }
    }
    for suspect in suspects.into_values() {
        if suspect.has_answered {
            *suspect.note = Some("sends wait for the peer".into());
        } else if !suspect.is_moving {
            *suspect.note = Some("the peer does not respond".into());
        }
    }
    Ok(())
}
