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
//! let nic = Nic::open("lo")?;
//! # let job = std::process::id().to_string();
//! # let nic = Nic::builder().device("lo").transports([vipl::Transport::Shm]).job(job).open()?;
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
//! | send memory of yours, or reuse buffers | [`Buffer::from_owner`] and its kin, and [`Pool`] |
//! | receive a message of unknown size | [`Vi::recv_up_to`] |
//! | carry HTTP, gRPC, TLS or other bytes | [`Stream`] and [`StreamListener`] |
//! | use one VI from many tasks | [`SharedVi`], or [`SharedSendQueue`] beside a [`RecvQueue`] |
//! | serve many VIs from one thread | [`Cq`], and [`Srq`] for one pool of buffers |
//! | let a peer read or write memory | [`Region`], and [`Descriptor::rdma_write`] at the peer |
//! | move many blocks, or large ones, with one future | [`Batch`], and [`RemoteRegion`] |
//! | change a word of a peer's memory atomically | [`Descriptor::fetch_add`], [`Descriptor::compare_swap`] |
//! | give up on a peer | [`Transfer::wait_timeout`], [`Connection::abort`] |
//! | learn that a connection has ended, and why | [`Connection::wait_closed`] |
//! | export metrics | [`Nic::stats`], [`Connection::stats`] |
//! | choose transports, port, job or key in code | [`Nic::builder`] |
//! | run on an async executor | the methods that end in `_async` |
//! | run in an event loop | the methods that end in `event_fd` |
//! | checkpoint the process | [`suspend`] and [`resume`] |
//!
//! Objects may be dropped in any order, as each keeps alive what it needs. Every item can be found
//! by its VIPL name in the documentation's search. Timeouts are a [`Duration`](std::time::Duration),
//! or `None` for no limit.
//!
//! | Feature | Adds |
//! |---|---|
//! | `bytes` | conversions between [`Buffer`] and `Bytes` or `BytesMut` |
//! | `tokio` | tokio's `AsyncRead` and `AsyncWrite` for [`Stream`], and wake-ups by its I/O driver |
//! | `futures-io` | the same traits of futures-io |
//! | `axum` | `axum::serve` on a [`StreamListener`] |
//! | `hyper` | hyper's I/O traits for [`Stream`], and `HttpConnector` for the clients of hyper and tonic |
//! | `verbs` | InfiniBand and RoCE |

#[cfg(not(all(target_os = "linux", target_pointer_width = "64")))]
compile_error!("vipl runs on 64-bit Linux");

mod api;
mod connect;
#[cfg(feature = "fuzzing")]
#[doc(hidden)]
pub mod fuzzing;
mod heuristic;
mod link;
mod os;
/// For libvipl and the `vipl` command, which are released with this crate. It may change at any time.
#[doc(hidden)]
pub mod provider;
#[doc(hidden)]
pub mod runtime;
mod settings;
#[cfg(feature = "stderr-log")]
#[doc(hidden)]
pub mod stderr_log;
mod transport;
mod via;

pub use crate::api::batch::{Batch, BatchTransfer};
pub use crate::api::connection::{Connection, ViId};
pub use crate::api::cq::{Cq, CqEntry};
pub use crate::api::descriptor::{Completion, Descriptor};
pub use crate::api::listener::{Listener, Request};
pub use crate::api::memory::buffer::Buffer;
pub use crate::api::memory::pool::Pool;
pub use crate::api::memory::ptag::Ptag;
pub use crate::api::memory::region::Region;
pub use crate::api::memory::remote_address::RemoteAddress;
pub use crate::api::memory::remote_region::RemoteRegion;
pub use crate::api::nic::{ErrorEvent, Nic};
pub use crate::api::nic_builder::NicBuilder;
pub use crate::api::queues::{RecvQueue, SendQueue};
pub use crate::api::refused::Refused;
pub use crate::api::shared::{SharedSendQueue, SharedVi, Transfer};
pub use crate::api::srq::Srq;
#[cfg(feature = "hyper")]
pub use crate::api::stream::HttpConnector;
pub use crate::api::stream::{Stream, StreamListener, StreamReader, StreamWriter};
pub use crate::api::suspend::{resume, suspend};
pub use crate::api::vi::{Vi, ViBuilder};
pub use crate::connect::names::address::Address;
pub use crate::via::attributes::{
    Access, Reliability, Transport, ViAttributes, ViState, WorkQueue,
};
pub use crate::via::close_reason::CloseReason;
pub use crate::via::encrypt::Encrypt;
pub use crate::via::error::{Error, ErrorCode, ErrorKind, Result};
pub use crate::via::limits;
pub use crate::via::stats::{RdmaStats, Stats};
pub use crate::via::status::{Fault, Operation};

/// What must not compile. Stable rustdoc ignores the error code, so each case has a twin that differs
/// only in its last line, and compiles.
#[cfg(doctest)]
mod forbidden {
    macro_rules! program {
        ($fence:expr, $setup:literal, $last:literal) => {
            concat!(
                "```", $fence, "\nuse vipl::*;\n",
                "fn case(nic: Nic, mut vi: Vi, mut buffer: Buffer, region: Region) -> Result<()> {\n",
                $setup, "\n", $last, "\nOk(())\n}\n```"
            )
        };
    }

    macro_rules! forbid {
        ($($name:ident $code:literal: $setup:literal allow $good:literal forbid $bad:literal)*) => {$(
            #[doc = program!("", $setup, $good)]
            #[doc = program!(concat!("compile_fail,", $code), $setup, $bad)]
            mod $name {}
        )*};
    }

    forbid! {
        touching_a_posted_buffer "E0382": "vi.post_send(buffer)?;"
            allow "vi.wait_send(None)?.into_buffer()[0] = 1;"
            forbid "buffer[0] = 1;"
        keeping_a_slice_across_a_post "E0505": "let bytes = &buffer[..];"
            allow "let _first = bytes[0]; vi.post_recv(buffer)?;"
            forbid "vi.post_recv(buffer)?; let _first = bytes[0];"
        keeping_received_data_across_a_post "E0505":
            "let message = vi.recv(buffer)?; let bytes = message.data();"
            allow "let _first = bytes[0]; vi.post_recv(message.into_buffer())?;"
            forbid "vi.post_recv(message.into_buffer())?; let _first = bytes[0];"
        posting_borrowed_memory "E0277": "let bytes = [0_u8; 8];"
            allow "vi.post_send(nic.buffer_from(&bytes)?)?;"
            forbid "vi.post_send(&bytes[..])?;"
        touching_a_posted_vec "E0382": "let mut bytes = vec![0_u8; 8]; vi.post_recv(bytes)?;"
            allow "vi.wait_recv(None)?.into_buffer().into_vec()[0] = 1;"
            forbid "bytes[0] = 1;"
        an_owner_that_borrows "E0597": "let mut bytes = [0_u8; 8];"
            allow "let _ = Buffer::from_owner(bytes);"
            forbid "let _ = Buffer::from_owner(&mut bytes);"
        keeping_a_word_of_a_closed_region "E0505": "let word = region.atomic(0);"
            allow "let _ = word.as_ptr(); region.into_buffer()?;"
            forbid "region.into_buffer()?; let _ = word.as_ptr();"
        touching_a_buffer_of_a_batch "E0382":
            "let mut batch = Batch::new(); batch.read(region.describe(), buffer);"
            allow "batch.into_buffers()[0][0] = 1;"
            forbid "buffer[0] = 1;"
        posting_a_descriptor_twice "E0599": "let work = Descriptor::new(buffer);"
            allow "vi.post_recv(work)?;"
            forbid "vi.post_recv(work.clone())?;"
        lending_a_region_as_a_slice "E0308": ""
            allow "let _: &[u8] = &buffer;"
            forbid "let _: &[u8] = &region;"
        opening_a_buffer_to_rdma "E0599": ""
            allow "region.set_access(Access::WRITE)?;"
            forbid "buffer.set_access(Access::WRITE)?;"
        using_a_destroyed_vi "E0382": "let refused = vi.destroy().unwrap_err();"
            allow "refused.into_inner().disconnect()?;"
            forbid "vi.disconnect()?;"
        answering_a_request_twice "E0382": "let request = nic.listen([])?.wait(None)?;"
            allow "request.accept(&vi).unwrap_err().into_inner().reject();"
            forbid "request.accept(&vi).unwrap_err(); request.reject();"
        receiving_on_the_send_half "E0599": "let (sender, receiver) = vi.split();"
            allow "receiver.post_recv(buffer)?;"
            forbid "sender.post_recv(buffer)?;"
        two_callers_awaiting_their_own_send "E0499": "let first = vi.send_async(buffer);"
            allow "drop(first); vi.send(nic.buffer(1)?)?;"
            forbid "vi.send(nic.buffer(1)?)?; drop(first);"
        an_event_fd_that_outlives_its_queue "E0505": "let cq = nic.cq()?; let fd = cq.event_fd()?;"
            allow "let _copy = fd.try_clone_to_owned(); drop(cq);"
            forbid "drop(cq); let _copy = fd.try_clone_to_owned();"
        a_handler_that_borrows "E0373": ""
            allow "vi.notify_recv(move |_| buffer.clear())?;"
            forbid "vi.notify_recv(|_| buffer.clear())?;"
        a_handler_bound_to_its_thread "E0277": "use std::{rc::Rc, sync::Arc};"
            allow "let shared = Arc::new(1); vi.notify_recv(move |_| drop(shared))?;"
            forbid "let shared = Rc::new(1); vi.notify_recv(move |_| drop(shared))?;"
        forging_a_handle_for_the_provider "E0133": "use provider::Handle;"
            allow "provider::close_nic(Handle::NULL)?;"
            forbid "provider::close_nic(Handle::from_raw(1))?;"
        counting_up_to_another_handle "E0616": "let mut own = provider::open_nic(\"lo\")?;"
            allow "let _number = own.into_raw() - 1;"
            forbid "own.0 -= 1;"
        relying_on_the_list_of_attributes "E0639": "let mut all = ViAttributes::default();"
            allow "all.flow_control = false;"
            forbid "all = ViAttributes { flow_control: false, ..all };"
    }
}
