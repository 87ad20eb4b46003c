//! How futures wait, and how work that blocks stays off an executor's threads.

pub(crate) mod background;
pub(crate) mod budget;
pub(crate) mod dispatcher;
pub(crate) mod spin;
pub(crate) mod waiter;
