//! How futures wait, and how drops stay off an executor's threads. Nothing here is public.

pub(crate) mod background;
pub(crate) mod future;
pub(crate) mod spin;
