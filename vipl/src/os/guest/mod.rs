//! What makes the library a good guest in its process. It survives the program's forks, signals,
//! cancels, exit and lack of memory, and its own threads and log disturb nothing of the program's.

pub(crate) mod caller;
pub(crate) mod environment;
pub(super) mod exit;
pub(crate) mod fork;
pub(crate) mod heap;
#[cfg(feature = "stderr-log")]
pub(crate) mod stderr;
pub(crate) mod thread;
pub(crate) mod unwind;
