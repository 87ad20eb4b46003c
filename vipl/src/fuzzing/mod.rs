//! The properties that the fuzz targets check. Each takes arbitrary bytes, panics if its property
//! does not hold, and says how many things succeeded, so that a test can tell that it got deep.

mod frames;
mod handshake;
mod pull;
mod ring;
mod sealed;

pub use self::frames::frames;
pub use self::handshake::handshake;
pub use self::ring::ring;
pub use self::sealed::sealed;
