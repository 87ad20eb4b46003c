//! Settings for a library that takes them only from the environment.

use std::ffi::{CStr, c_char};
use std::ptr;
use std::sync::atomic::AtomicPtr;
use std::sync::atomic::Ordering::SeqCst;

unsafe extern "C" {
    static mut environ: *mut *const c_char;
}

/// `setenv` and `unsetenv` could free or shift the list while another thread reads it. So a changed
/// copy takes the list's place, and is never freed.
fn edit(change: impl Fn(&mut Vec<*const c_char>)) {
    // SAFETY: the variable is an aligned pointer, which lasts as long as the process.
    let place = unsafe { AtomicPtr::from_ptr(&raw mut environ) };
    loop {
        let list = place.load(SeqCst);
        let mut entries = Vec::new();
        // SAFETY: the list ends with a null entry.
        while !list.is_null() && unsafe { !list.add(entries.len()).read().is_null() } {
            // SAFETY: likewise.
            entries.push(unsafe { list.add(entries.len()).read() });
        }
        change(&mut entries);
        entries.push(ptr::null());
        if place.compare_exchange(list, entries.leak().as_mut_ptr(), SeqCst, SeqCst).is_ok() {
            return;
        }
    }
}

/// Runs `work` with these `NAME=VALUE` entries at the end of the environment, where the user's own
/// values win over them. What is set meanwhile stays, as libfabric's cxi sets variables of its own.
pub(crate) fn with_defaults(defaults: &[&'static CStr], work: impl FnOnce()) {
    let ours: Vec<_> = defaults.iter().map(|entry| entry.as_ptr()).collect();
    edit(|entries| entries.extend_from_slice(&ours));
    work();
    edit(|entries| entries.retain(|entry| !ours.contains(entry)));
}
