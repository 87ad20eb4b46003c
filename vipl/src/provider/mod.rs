//! VIA's objects and their states, behind handles. The safe API and libvipl are both thin layers on this.
//!
//! A file imports only from those further down this list: `api`, `progress`, `wait`, `nic`, `vi`,
//! the other objects, `object`, `context`, `device`, `reconnect`, and then `mailbox`, `handlers`, `policy` and `process`.
//! docs/architecture.md has the order of the locks. No handler or waker runs under any.

mod api;
mod context;
mod cq;
mod device;
mod handlers;
mod listener;
mod mailbox;
mod nic;
mod object;
mod policy;
mod process;
mod progress;
mod ptag;
mod reconnect;
mod srq;
mod vi;
mod wait;

pub use self::api::connect::{Attempt, accept, peer_done, peer_wait};
pub use self::api::cq::{cq_done, cq_event, cq_notify, cq_poll, cq_wait, create_cq, resize_cq};
pub use self::api::disconnect::{begin_disconnect, disconnect, poll_disconnected};
pub use self::api::host_info::{HostInfo, host_info};
pub use self::api::listen::{
    RequestInfo, close_listener, connect_wait, forget_listener_waker, listen, listener_event,
    listener_poll, listener_reachable, listener_wait, reject,
};
pub use self::api::memory::{
    Memory, allocate, deregister, free, query_memory, register, set_memory_attributes,
};
pub use self::api::name_service::{known_hosts, name_of, names_init, names_shutdown, resolve};
pub use self::api::nic::{open_nic, query_nic, set_error_handler};
pub use self::api::poll::{close_reason, wait};
pub use self::api::ptag::{create_ptag, destroy_ptag};
pub use self::api::srq::{create_srq, srq_len, srq_notify, srq_post, srq_reclaim};
pub use self::api::suspend::{DEFAULT_ABSENCE, resume, suspend};
pub use self::api::teardown::{close_nic, destroy_cq, destroy_srq, destroy_vi};
pub use self::api::vi::{
    ConnectionEnd, ViQueues, connection_end, create_vi, query_vi, set_user_data, set_vi_attributes,
    user_data,
};
pub use self::api::work::{
    done, done_inline, forget_waker, notify, post, post_atomic, post_inline, queue_event, sources,
};
pub use self::cq::CqHandler;
pub use self::device::NicInfo;
pub use self::handlers::{ErrorHandler, ErrorReport};
pub use self::progress::{DeviceReport, ProcessReport, ViReport, process_reports};
pub use self::srq::LowWaterHandler;
pub use self::vi::{Dequeued, ViHandler, ViInfo};
pub use crate::connect::names::address::{
    Discriminator, check_host_len, host_from_bytes, host_to_bytes, lasting_host_bytes,
};
pub use crate::link::Activity;
pub use crate::settings::SETTINGS;
pub use crate::via::attributes::MemAttributes;
pub use crate::via::descriptor::DescriptorAddress;
pub use crate::via::error::error;
pub use crate::via::handle::Handle;
pub use crate::via::path::unlikely;
pub use crate::via::region::MemHandle;
pub use crate::via::status::Status;

pub(crate) use self::api::cq::forget_cq_waker;
pub(crate) use self::api::disconnect::abort;
pub(crate) use self::api::memory::register_stable;
pub(crate) use self::api::name_service::resolver;
pub(crate) use self::api::nic::open_nic_with;
#[cfg(feature = "tokio")]
pub(crate) use self::api::poll::use_driver;
pub(crate) use self::api::poll::{
    check_can_wait, done_or_flush, explain, is_sending, poll, poll_closed, poll_probe, poll_room,
    probe, take_finished, wait_closed, wait_for_room,
};

pub(crate) use self::api::stats::{nic_stats, vi_stats};
pub(crate) use self::api::teardown::{PendingReports, destroy_vi_with};
pub(crate) use self::api::vi::vi_state;

pub(crate) use self::vi::{Demand, NextMessage};
