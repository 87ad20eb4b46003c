//! Why each thread's last call failed.

use std::cell::Cell;
use std::ffi::c_char;
use std::fmt::Display;
use std::io::Write;

/// A longer text is cut.
const ROOM: usize = 1024;

thread_local! {
    /// It needs no memory and no destructor, and so works in signal handlers and as a thread ends.
    static TEXT: Cell<[u8; ROOM]> = const { Cell::new([0; ROOM]) };
}

pub(crate) fn set(call: &str, cause: impl Display) {
    let mut text = [0; ROOM];
    let _ = write!(&mut text[..ROOM - 1], "{call}: {cause}");
    if let Err(cut) = str::from_utf8(&text) {
        text[cut.valid_up_to()] = 0;
    }
    TEXT.set(text);
}

pub(crate) fn text() -> *const c_char {
    TEXT.with(Cell::as_ptr).cast()
}
