//! libibverbs, behind owned types. No other module imports rdma-sys.
//!
//! Only its types and its inline data path are used, so the library has no link to libibverbs, and
//! still loads where that is not installed. Each object holds those that it was made from.

mod completion;
mod context;
mod library;
mod memory;
mod queue_pair;

pub(super) use self::completion::{Batch, Completion, CompletionChannel, Cq, POLL_BATCH, Status};
pub(super) use self::context::{Context, DeviceEvent};
pub(super) use self::library::{ForkSafety, explain, fork_safety, is_installed, preload};
pub(super) use self::memory::{Mr, Pd, Rights, Segment};
pub(super) use self::queue_pair::{Capacity, Chain, MAX_SEGMENTS, Path, QueuePair, Request, Verb};
