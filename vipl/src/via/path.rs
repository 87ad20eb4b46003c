//! Which branch of the data path a step belongs to.

/// Every argument of this type is a constant, and its function is inlined. So the inline path compiles
/// to straight code with no calls, and still shares each rule with the general one.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Path {
    /// Give up, with nothing changed, rather than fill a cache, grow a queue or wrap a ring.
    Inline,
    General,
}

/// Marks the rarer side of a branch, so that the compiler shapes the code for the other.
#[cold]
#[inline]
pub fn unlikely() {}
