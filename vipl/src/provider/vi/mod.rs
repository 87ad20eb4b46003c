//! A VI. `state` joins its work queues, its `connection` and its `completions`. `wakeup` moves its
//! data, `work` posts and dequeues, `conditions` has the other waits, and `ending` ends its connection.

mod completions;
mod conditions;
mod connection;
mod ending;
mod pins;
mod state;
mod stats;
mod wakeup;
mod work;

pub(crate) use self::completions::Demand;
pub use self::completions::ViHandler;
pub(crate) use self::conditions::NextMessage;
pub(super) use self::connection::ConnectResult;
pub use self::state::ViInfo;
pub(super) use self::state::{Vi, with_locked, with_vi};
pub(super) use self::wakeup::{MoreWork, Visit};
pub use self::work::Dequeued;
pub(super) use self::work::queue_is_full;
