//! Settings for a library that takes them only from the environment.

use std::ffi::{CStr, c_char};
use std::ptr;
use std::sync::atomic::AtomicPtr;
use std::sync::atomic::Ordering::SeqCst;

unsafe extern "C" {
    static mut environ: *mut *const c_char;
}

/// Runs `work` with these `NAME=VALUE` entries at the end of the environment, where the user's own
/// values win over them.
///
/// `setenv` could free the list while another thread reads it. So a longer copy stands in for the
/// list, and is never freed.
pub(crate) fn with_defaults(defaults: &[&'static CStr], work: impl FnOnce()) {
    // SAFETY: the variable is an aligned pointer, which lasts as long as the process.
    let place = unsafe { AtomicPtr::from_ptr(&raw mut environ) };
    let original = place.load(SeqCst);
    let mut entries = Vec::new();
    // SAFETY: the list ends with a null entry.
    while !original.is_null() && unsafe { !original.add(entries.len()).read().is_null() } {
        // SAFETY: likewise.
        entries.push(unsafe { original.add(entries.len()).read() });
    }
    entries.extend(defaults.iter().map(|entry| entry.as_ptr()));
    entries.push(ptr::null());
    let copy = entries.leak().as_mut_ptr();
    place.store(copy, SeqCst);
    work();
    // If somebody has set a variable meanwhile, the original may be gone, and the newer list stays.
    let _ = place.compare_exchange(copy, original, SeqCst, SeqCst);
}
