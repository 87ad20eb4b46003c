//! Panics of the program's code, which the library runs on its own threads.

use std::panic::{AssertUnwindSafe, catch_unwind};

/// Runs a waker, a handler or the like, and says whether it returned. If not, the panic hook has
/// reported that, and the thread goes on serving everybody else.
pub fn contain(work: impl FnOnce()) -> bool {
    let Err(payload) = catch_unwind(AssertUnwindSafe(work)) else { return true };
    // Dropping the payload runs the program's code once more.
    if let Err(another) = catch_unwind(AssertUnwindSafe(|| drop(payload))) {
        std::mem::forget(another);
    }
    false
}
