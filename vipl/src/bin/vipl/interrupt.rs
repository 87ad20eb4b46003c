//! Ctrl-C and SIGTERM. The first signal asks for a clean stop, and a second ends the process.

use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, LazyLock};
use std::time::Duration;

use signal_hook::consts::{SIGINT, SIGTERM};
use signal_hook::{flag, low_level};

use crate::Result;

/// How often a wait looks for a signal.
pub const CHECK_PERIOD: Duration = Duration::from_millis(100);

/// The signal that has come, or 0.
static SIGNAL: LazyLock<Arc<AtomicUsize>> = LazyLock::new(Arc::default);

pub fn catch() -> Result<()> {
    let has_come = Arc::new(AtomicBool::new(false));
    for signal in [SIGINT, SIGTERM] {
        flag::register_conditional_default(signal, has_come.clone())?;
        flag::register(signal, has_come.clone())?;
        flag::register_usize(signal, SIGNAL.clone(), signal as usize)?;
    }
    Ok(())
}

pub fn check() -> Result<()> {
    if SIGNAL.load(Relaxed) == 0 { Ok(()) } else { Err("interrupted".into()) }
}

/// Ends the process by the signal that came, if any. A shell leaves its loop only for that, and
/// not for an exit status.
pub fn obey() {
    if let signal @ 1.. = SIGNAL.load(Relaxed) {
        let _ = low_level::emulate_default_handler(signal as i32);
    }
}
