//! Fast, safe messaging and RDMA between processes, over shared memory, TCP, InfiniBand and RoCE.
//!
//! This is the Virtual Interface Architecture (VIA). A [`Vi`] is one end of a connection, with a
//! queue for sends and one for receives. You post a [`Buffer`] to a queue, and it comes back in a
//! [`Completion`]. The transport is picked for each connection, and nothing has to be configured.
//!
//! ```
//! use std::time::Duration;
//! use vipl::{Address, Nic};
//!
//! # // SAFETY: no other thread is running yet.
//! # unsafe { std::env::set_var("VIPL_TRANSPORTS", "shm"); std::env::set_var("VIPL_JOB", std::process::id().to_string()) };
//! let nic = Nic::open("lo")?;
//! let listener = nic.listen("greeter")?;
//! let (mut server, mut client) = (nic.vi().create()?, nic.vi().create()?);
//!
//! // The server would usually be another process.
//! let inbox = nic.buffer(64)?;
//! let server = std::thread::spawn(move || -> vipl::Result<Vec<u8>> {
//!     listener.wait(None)?.accept(&server)?;
//!     Ok(server.recv(inbox)?.data().to_vec())
//! });
//!
//! client.connect(&Address::new(nic.host(), "greeter")?, Duration::from_secs(5))?;
//! client.send(nic.buffer_from(b"hello")?)?;
//! assert_eq!(server.join().unwrap()?, b"hello");
//! # Ok::<(), vipl::Error>(())
//! ```
//!
//! | To | Use |
//! |---|---|
//! | keep many transfers in flight | [`Vi::post_send`], [`Vi::post_recv`], then `poll_*` or `wait_*` |
//! | serve many VIs from one thread | [`Cq`], and [`Srq`] for one pool of buffers |
//! | let a peer read or write memory | [`Region`], and [`Descriptor::rdma_write`] at the peer |
//! | run on an async executor | the methods that end in `_async` |
//! | run in an event loop | the methods that end in `event_fd` |
//! | checkpoint the process | [`suspend`] and [`resume`] |
//!
//! Objects may be dropped in any order, as each keeps alive what it needs. Every item can be found
//! by its VIPL name in the documentation's search. Time-outs are a [`Duration`](std::time::Duration),
//! or `None` for no limit.

#[cfg(not(all(target_os = "linux", target_pointer_width = "64")))]
compile_error!("vipl runs on 64-bit Linux");

mod background;
mod buffer;
mod connect;
mod cq;
mod descriptor;
mod future;
#[cfg(feature = "fuzzing")]
#[doc(hidden)]
pub mod fuzzing;
mod link;
mod listener;
mod nic;
mod os;
/// For libvipl and the `vipl` command, which are released with this crate. It may change at any time.
#[doc(hidden)]
pub mod provider;
mod ptag;
mod refused;
mod region;
mod srq;
#[cfg(feature = "stderr-log")]
#[doc(hidden)]
pub mod stderr_log;
mod suspend;
mod transport;
mod vi;
mod via;
mod work_queue;

pub use crate::buffer::Buffer;
pub use crate::connect::address::Address;
pub use crate::cq::{Cq, CqEntry};
pub use crate::descriptor::{Completion, Descriptor};
pub use crate::listener::{Listener, Request};
pub use crate::nic::{ErrorEvent, Nic};
pub use crate::ptag::Ptag;
pub use crate::refused::Refused;
pub use crate::region::{Region, RemoteAddress};
pub use crate::srq::Srq;
pub use crate::suspend::{resume, suspend};
pub use crate::vi::{Vi, ViBuilder, ViId};
pub use crate::via::attributes::{
    Access, Reliability, Transport, ViAttributes, ViState, WorkQueue,
};
pub use crate::via::error::{Error, ErrorCode, ErrorKind, Result};
pub use crate::via::limits;
pub use crate::via::status::{Fault, Operation};
pub use crate::work_queue::{RecvQueue, SendQueue};
