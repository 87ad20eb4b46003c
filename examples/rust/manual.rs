//! Has `cargo test` compile the Rust code in the manual.

#[cfg(doctest)]
#[doc = include_str!("../../docs/rust.md")]
mod rust {}

#[cfg(doctest)]
#[doc = include_str!("../../docs/rust-memory.md")]
mod rust_memory {}

#[cfg(doctest)]
#[doc = include_str!("../../docs/event-loops.md")]
mod event_loops {}

#[cfg(doctest)]
#[doc = include_str!("../../docs/shared-receive-queues.md")]
mod shared_receive_queues {}

#[cfg(doctest)]
#[doc = include_str!("../../docs/checkpoint.md")]
mod checkpoint {}

#[cfg(doctest)]
#[doc = include_str!("../../README.md")]
mod readme {}
