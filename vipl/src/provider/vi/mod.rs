//! A VI. `state` joins its work queues, its `connection` and its `completions`. On that, `progress`
//! moves its data, and on that, `work` posts and dequeues.

mod completions;
mod connection;
mod progress;
mod state;
mod work;

pub use self::completions::ViHandler;
pub(super) use self::connection::ConnectResult;
pub(super) use self::progress::{Backlogged, Visit};
pub use self::state::ViInfo;
pub(super) use self::state::{Vi, with_locked, with_vi};
pub use self::work::Dequeued;
