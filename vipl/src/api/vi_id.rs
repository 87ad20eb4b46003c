//! The name of a VI, for the objects that report on VIs without owning them.

use crate::provider::Handle;

/// Names a VI in completion queue entries and error events. No two VIs ever have the same.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct ViId(pub(crate) Handle);
