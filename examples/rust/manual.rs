//! Has `cargo test` compile the Rust code in the manual.

#[cfg(doctest)]
#[doc = include_str!("../../docs/rust.md")]
mod rust {}

#[cfg(doctest)]
#[doc = include_str!("../../docs/extensions.md")]
mod extensions {}

#[cfg(doctest)]
#[doc = include_str!("../../README.md")]
mod readme {}
