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

pub(crate) use self::api::stats::*;
// Each call's own visibility says whether it leaves the crate.
pub use self::api::{
    connect::*, cq::*, disconnect::*, host_info::*, listen::*, memory::*, name_service::*, nic::*,
    poll::*, ptag::*, srq::*, suspend::*, teardown::*, vi::*, work::*,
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

pub(crate) use self::vi::{Demand, NextMessage};
