//! InfiniBand and RoCE. One queue pair carries the pipe, over buffers of ours. Direct access has a
//! further queue pair for each direction, so that a fault, which breaks a queue pair, costs only
//! that one. The TCP socket of the handshake stays open, and its hang-up is the news of death.

mod direct;
mod pipe;
mod ports;
mod registry;
mod sys;

use std::io;
use std::net::IpAddr;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use rustc_hash::{FxHashMap, FxHashSet};

pub(crate) use self::pipe::Candidate;
use self::sys::{Context, Path};
use crate::os::poller::{Poller, Token, Watched};
use crate::os::removal::Removal;
use crate::os::sync::Lock;
use crate::transport::direct::VerbsAddress;
use crate::via::error::warn_once;

fn usable_ports(named: Option<&(String, u8)>) -> Result<Vec<ports::Port>, String> {
    // Only where there is a device is it worth loading the library.
    let ports = ports::usable(named)?;
    sys::is_installed().then_some(ports).ok_or_else(|| {
        "libibverbs is not installed; install libibverbs1 and ibverbs-providers".into()
    })
}

/// The RDMA ports that could carry a connection.
pub(crate) fn survey() -> Result<Vec<String>, String> {
    let describe = |port: &ports::Port| {
        Context::open(&port.device)
            .map_err(|error| explain(&format!("{} cannot be opened", port.device), &error))?;
        Ok(format!(
            "{}:{} ({})",
            port.device,
            port.number,
            if port.is_ethernet { "RoCE v2" } else { "InfiniBand" }
        ))
    };
    usable_ports(None)?.iter().map(describe).collect()
}

/// Names the limit on locked memory where that may be the cause.
fn explain(what: &str, error: &io::Error) -> String {
    match error.raw_os_error() {
        Some(libc::ENOMEM | libc::EPERM) => {
            format!("{what}: {error}; raise the limit on locked memory (ulimit -l)")
        }
        _ => format!("{what}: {error}"),
    }
}

/// An open RDMA device, and the VIs that must hear if it fails.
struct Device {
    context: Arc<Context>,
    has_failed: AtomicBool,
    vis: Lock<FxHashSet<Token>>,
}

struct Open {
    device: Arc<Device>,
    events: Watched<Arc<Context>>,
    /// Some drivers send no event when their device is deleted, and make that wait until we let go.
    removal: Option<Watched<Removal>>,
}

/// The verbs devices of one progress thread. Each is opened on first use.
pub(crate) struct Verbs {
    poller: Arc<Poller>,
    token: Token,
    named: Option<(String, u8)>,
    zero_copy: bool,
    open: FxHashMap<String, Open>,
}

impl Verbs {
    pub(crate) fn new(
        poller: &Arc<Poller>,
        token: Token,
        named: Option<(String, u8)>,
        zero_copy: bool,
    ) -> Self {
        Self { poller: poller.clone(), token, named, zero_copy, open: FxHashMap::default() }
    }

    /// Whether verbs is worth offering.
    pub(crate) fn check(&mut self) -> Result<(), String> {
        let usable = usable_ports(self.named.as_ref()).map(drop);
        if let (Err(why), false) = (&usable, crate::os::interfaces::rdma_devices().is_empty()) {
            warn_once!("verbs cannot be used, as {why}");
        }
        usable
    }

    /// Makes a queue pair for a connection whose TCP socket has the address `source`.
    pub(crate) fn prepare(&mut self, source: IpAddr, vi: Token) -> Result<Candidate, String> {
        let (port, gid_index, gid) = ports::choose(&usable_ports(self.named.as_ref())?, source)?;
        let prepared = self.device(&port.device).and_then(|device| {
            let state = device.context.port(port.number)?;
            let (lid, is_ethernet) = (u32::from(state.lid).into(), port.is_ethernet.into());
            let own = VerbsAddress {
                gid: gid.octets(),
                queue_pair: 0.into(),
                lid,
                mtu: state.mtu,
                reads: state.reads,
                is_ethernet,
            };
            Candidate::new(
                device,
                Path { port: port.number, gid_index, own, peer: own },
                &self.poller,
                vi,
                self.zero_copy,
            )
        });
        prepared.map_err(|error| {
            explain(&format!("no queue pair can be made on {}", port.device), &error)
        })
    }

    fn device(&mut self, name: &str) -> io::Result<Arc<Device>> {
        if !self.open.contains_key(name) {
            let context = Arc::new(Context::open(name)?);
            let events = Watched::new(context.clone(), &self.poller, self.token)?;
            let removal = Removal::of(context.file())
                .and_then(|removal| Watched::new(removal, &self.poller, self.token));
            let device =
                Device { context, has_failed: AtomicBool::new(false), vis: Lock::default() };
            self.open.insert(
                name.into(),
                Open { device: Arc::new(device), events, removal: removal.ok() },
            );
        }
        Ok(self.open[name].device.clone())
    }

    /// Reads the devices' events, and names the VIs of any that has failed.
    pub(crate) fn on_event(&mut self) -> Vec<Token> {
        let failed = self.open.extract_if(|_, Open { events, removal, .. }| {
            events.has_failed()
                || removal.as_ref().is_some_and(|removal| removal.has_happened(events.file()))
        });
        let troubled = failed.flat_map(|(_, Open { device, .. })| {
            device.has_failed.store(true, Relaxed);
            device.vis.lock().clone()
        });
        troubled.collect()
    }
}
