//! The threads that run the program's handlers.

mod errors;
mod join;
mod notify;
mod threads;

pub(super) use self::errors::ErrorQueue;
pub use self::errors::{ErrorHandler, ErrorReport};
pub(super) use self::join::is_in_handler;
pub(super) use self::notify::Notify;
pub(super) use self::threads::{HandlerThreads, Job};
