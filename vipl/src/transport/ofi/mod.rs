//! EFA, Slingshot and iWARP, through libfabric. See docs/transports.md.
//!
//! It asks only for what all their providers give: reliable, unordered sends of up to 8 KiB between
//! buffers of ours, and progress by polling. No provider sees the program's memory.
//!
//! | File | Job |
//! |---|---|
//! | `library`, `selection` | load libfabric, and choose a provider |
//! | `endpoint` | libfabric's objects and our buffers |
//! | `worker`, `wakeups` | share a device's one endpoint among its connections, and wake them |
//! | `channel`, `window` | one connection's messages: their order, acknowledgements and credits |
//! | `pipe`, `stall` | records and bulk bytes, and news of the peer |
//! | `setup` | the offer, the answer and the probe |

mod channel;
mod endpoint;
mod library;
mod pipe;
mod selection;
pub(super) mod setup;
mod stall;
mod wakeups;
mod window;
mod worker;
