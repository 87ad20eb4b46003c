//! A VI. `state` joins its work queues, its `connection` and its `completions`. On that, `progress`
//! moves its data, and on that, `work` posts and dequeues. `conditions` has the other waits.

mod completions;
mod conditions;
mod connection;
mod driver;
mod progress;
mod state;
mod work;

pub(crate) use self::completions::Demand;
pub use self::completions::ViHandler;
pub(crate) use self::conditions::Probed;
pub(super) use self::connection::ConnectResult;
pub(super) use self::progress::{MoreWork, Visit};
pub use self::state::ViInfo;
pub(super) use self::state::{Vi, with_locked, with_vi};
pub use self::work::Dequeued;
