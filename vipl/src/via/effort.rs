//! How far a step of the data path may go.

/// It is always a constant, in code that is inlined. So a brief try compiles to straight code with
/// no calls, and still shares each rule with the full one.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Effort {
    /// Give up, with nothing changed, rather than fill a cache, grow a queue or wrap a ring.
    Brief,
    Full,
}
