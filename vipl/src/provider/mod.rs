//! VIA's objects and rules, behind handles. The safe API and libvipl are both thin layers on this.
//!
//! Locks are taken in this order: the registry, a NIC's tables, a VI, then any one of a CQ, a shared
//! receive queue, a NIC's alarms or an backlog, then a region. No handler or waker runs under any.

mod alarms;
mod blocking;
mod connection;
mod cq;
mod cq_poll;
mod disconnect;
mod host_info;
mod mailbox;
mod memory;
mod name_service;
mod nic;
mod open;
mod pace;
mod progress;
mod ptag;
mod srq;
mod stat;
mod suspend;
mod teardown;
mod vi;
mod vi_calls;
mod waiting;
mod work;
mod worker;

pub use self::alarms::{ErrorHandler, ErrorReport, set_error_handler};
pub use self::connection::{Attempt, accept, connect, connect_peer, peer_done, peer_wait};
pub use self::cq::{CqHandler, create_cq, resize_cq};
pub use self::cq_poll::{cq_done, cq_event, cq_notify, cq_poll, cq_wait};
pub use self::disconnect::{begin_disconnect, disconnect, poll_disconnected};
pub use self::host_info::{HostInfo, host_info};
pub use self::memory::{
    Memory, allocate, deregister, free, query_memory, register, set_memory_attributes,
};
pub use self::name_service::{known_hosts, name_of, names_init, names_shutdown, resolve};
pub use self::nic::{NicInfo, query_nic};
pub use self::open::open_nic;
pub use self::ptag::{create_ptag, destroy_ptag};
pub use self::srq::{LowWaterHandler, create_srq, srq_len, srq_notify, srq_post, srq_reclaim};
pub use self::stat::{ProcessReport, ViReport, process_reports};
pub use self::suspend::{DEFAULT_ABSENCE, resume, suspend};
pub use self::teardown::{close_nic, destroy_cq, destroy_srq, destroy_vi};
pub use self::vi::ViHandler;
pub use self::vi_calls::{
    ViInfo, ViQueues, create_vi, query_vi, set_user_data, set_vi_attributes, user_data,
    vi_attributes,
};
pub use self::waiting::{
    RequestInfo, close_listener, connect_wait, forget_listener_waker, listen, listener_event,
    listener_poll, listener_wait, reject,
};
pub use self::work::{
    Dequeued, done, done_inline, forget_waker, notify, poll, post, queue_event, wait,
};
pub use crate::connect::address::{
    Discriminator, check_host_len, host_from_bytes, host_to_bytes, lasting_host_bytes,
};
pub use crate::via::attributes::MemAttributes;
pub use crate::via::descriptor::DescriptorAddress;
pub use crate::via::error::error;
pub use crate::via::handle::Handle;
pub use crate::via::region::MemHandle;
pub use crate::via::settings::SETTINGS;
pub use crate::via::status::Status;

pub(crate) use self::cq_poll::forget_cq_waker;
pub(crate) use self::memory::register_stable;
pub(crate) use self::name_service::resolver;
pub(crate) use self::srq::srq_post_in;
pub(crate) use self::vi_calls::vi_state;
pub(crate) use self::work::post_in;
