//! Together, the light and the heavy fence do what two full ones do.

use loom::sync::atomic::{Ordering::SeqCst, fence};

/// Short, so that the models reach the bias.
pub(crate) const STREAK: u32 = 2;

pub(crate) fn is_available() -> bool {
    true
}

pub(crate) fn light() {
    fence(SeqCst);
}

pub(crate) fn heavy() {
    fence(SeqCst);
}
