//! InfiniBand and RoCE. See docs/verbs.md.
//!
//! A connection runs on a *rail*: one queue pair for the pipe, over buffers of ours, and one for
//! each direction of direct access, made when it is first needed. What is costly is shared: a
//! worker's completion queue and buffers among connections, and registrations among VIs. With
//! `VIPL_RAILS` it has several, and the pipe of `rails`.

mod address;
mod buffers;
mod cache;
mod candidate;
mod device;
mod devices;
mod initiator;
mod messages;
mod pipe;
mod ports;
mod probe;
mod qp_thread;
mod rail;
mod rails;
mod selection;
mod send_queue;
pub(super) mod setup;
mod survey;
mod sys;
mod target;
mod worker;
