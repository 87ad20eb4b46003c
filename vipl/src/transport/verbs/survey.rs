//! What `vipl info` says of the RDMA ports. Each is tried as far as that is possible without a peer.

use std::io;
use std::sync::Arc;

use super::buffers::{Budget, SendBuffers};
use super::ports::{LinkLayer, Port, Source, is_software, no_reliable_connections};
use super::selection::{Selection, read_ports};
use super::sys::{
    Capacity, CompletionChannel, Context, Cq, ForkSafety, Pd, QueuePair, explain, fork_safety,
};
use crate::os::{interfaces, limits};
use crate::settings::{Settings, VerbsSettings};

/// Why a device cannot carry a connection, from the error with which making one failed.
pub(super) fn obstacle(device: &str, error: &io::Error) -> String {
    match error.raw_os_error() {
        Some(libc::EOPNOTSUPP) => no_reliable_connections(device),
        _ => explain(&format!("no queue pair can be made on {device}"), error),
    }
}

fn try_port(port: &Port) -> Result<String, String> {
    let (device, number) = &port.name;
    let context = Context::open(device, is_software(device))
        .map_err(|error| explain(&format!("{device} cannot be opened"), &error))?;
    let context = Arc::new(context);
    let try_objects = || {
        let (pd, cq) = (Pd::new(&context)?, Cq::new(&CompletionChannel::new(&context)?, 2, 0)?);
        QueuePair::new(&pd, &cq, Capacity { sends: 1, receives: 1, segments: 1 })?;
        SendBuffers::new(&pd, &Budget::new(limits::locked_memory()))?;
        context.port(*number)
    };
    let mtu =
        super::address::mtu_bytes(try_objects().map_err(|error| obstacle(device, &error))?.mtu);
    let link = if port.link == LinkLayer::Ethernet { "RoCE v2" } else { "InfiniBand" };
    Ok(format!("{device}:{number} ({link}) at {} Gb/s with an MTU of {mtu}", port.gigabits))
}

/// The ports that could carry a connection, and then whatever else the user should know.
pub(crate) fn survey(settings: VerbsSettings) -> Result<String, String> {
    let (ports, mut obstacles) = read_ports(None)?;
    let usable: Vec<_> = ports
        .iter()
        .filter_map(|port| try_port(port).map_err(|why| obstacles.push(why)).ok())
        .collect();
    if usable.is_empty() {
        return Err(obstacles.join("; "));
    }
    let staging = match fork_safety() {
        ForkSafety::HiddenForUs => Some(
            "only memory from VipxAllocMem is used directly, as this kernel or libibverbs does not \
             keep pinned pages through a fork; set RDMAV_FORK_SAFE=1 if no forked child uses \
             registered memory",
        ),
        _ if settings.zero_copy => None,
        _ => Some(
            "a C program's ordinary memory is copied; set VIPL_ZERO_COPY=1 if the program always \
             deregisters memory before it frees it",
        ),
    };
    let notes = obstacles.into_iter().map(|why| format!("not used: {why}"));
    let notes = notes.chain(staging.map(String::from));
    Ok([usable.join(", ")].into_iter().chain(notes).collect::<Vec<_>>().join("; "))
}

/// The ports that would be rails, or why there are fewer than two.
pub(crate) fn survey_rails(settings: &Settings) -> Result<String, String> {
    let mut selection = Selection::new(None, settings);
    let read = selection.read_rails(&interfaces::list().unwrap_or_default());
    let count = read.iter().flatten().count();
    let describe = |rail: Result<Source, String>| match rail {
        Ok(source) => format!("{} at {}", source.label(), source.gid.to_canonical()),
        Err(why) => format!("not used: {why}"),
    };
    let mut parts: Vec<_> = read.into_iter().map(describe).collect();
    if count >= 2 {
        return Ok(parts.join("; "));
    }
    parts.push("VIPL_RAILS needs two active RDMA ports".into());
    Err(parts.join("; "))
}
