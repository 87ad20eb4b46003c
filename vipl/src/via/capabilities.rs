//! What a release can do beyond protocol 1. A connection uses only what both of its ends have.

bitflags::bitflags! {
    /// A bit keeps its meaning for good. A protocol 1 peer has none.
    #[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
    pub(crate) struct Capabilities: u32 {
        /// The frames `FETCH_ADD` and `COMPARE_SWAP`.
        const ATOMICS = 1;
        /// It answers a further proposal of verbs after one has failed, on the port and partition
        /// that suit the proposal.
        const MORE_PROPOSALS = 2;
        /// On verbs, several rails. It is set only by an end whose user has allowed several.
        const RAILS = 4;
    }
}

impl Capabilities {
    pub(crate) fn ours(has_rails: bool) -> Self {
        if has_rails { Self::all() } else { Self::all() - Self::RAILS }
    }
}
