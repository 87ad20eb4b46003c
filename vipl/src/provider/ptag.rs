//! Protection tags. A tag is only its handle.

use super::object::{Owner, object};

pub(super) struct Ptag {
    pub(super) owner: Owner,
}

object!(child Ptag, "protection tag");
