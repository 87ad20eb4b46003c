//! What `vipl info` finds out. It changes nothing: no key is made, and no port stays open.

use std::io::ErrorKind;
use std::net::SocketAddr;
use std::path::PathBuf;

use crate::connect::device::{DeviceConfig, device_names};
use crate::connect::key::{self, IfMissing, Key, path_of};
use crate::connect::message::VERSION;
use crate::os::mapping::memory_file;
use crate::os::socket::{Protocol, Socket};
use crate::provider::device::NicInfo;
use crate::transport::tcp::multipath;
use crate::transport::verbs;
use crate::via::attributes::Transport;
use crate::via::error::Result;

/// This host, as the library sees it.
#[derive(Debug)]
pub struct HostInfo {
    /// The version of the wire protocol.
    pub protocol: u16,
    /// Each name that can be opened, and what it stands for.
    pub nics: Vec<(String, NicInfo)>,
    /// For each transport: what it would use, or why it cannot be used and how to mend that.
    pub transports: Vec<(Transport, Result<String, String>)>,
    /// With `VIPL_RAILS`, for TCP and verbs: the rails, or what is missing and how to mend that.
    pub rails: Vec<(Transport, Result<String, String>)>,
    /// The key file, if there is a place for one.
    pub key_file: Option<PathBuf>,
    /// The fingerprint of the key, if its file can be read.
    pub key_fingerprint: Option<String>,
    /// Why the default NIC's address may not be the right one.
    pub doubt: Option<String>,
}

/// Fails if a setting is not valid.
pub fn host_info() -> Result<HostInfo> {
    let config = DeviceConfig::open("nic0")?;
    let check = |transport| match transport {
        _ if !config.settings.transports.has(transport) => {
            Err("VIPL_TRANSPORTS leaves it out; add it there, or unset that".into())
        }
        Transport::Shm => memory_file(c"vipl-info", 1)
            .map(|_| "between this user's processes on this host".into())
            .map_err(|error| {
                format!("memfd_create fails: {error}; allow it in the container's seccomp profile")
            }),
        Transport::Tcp => check_network(&config),
        Transport::Verbs => verbs::survey(config.settings.verbs)
            .and_then(|ports| check_network(&config).map(|_| ports)),
    };
    let rails = config.settings.rails.as_ref().map(|rails| {
        vec![
            (Transport::Tcp, multipath::survey(rails)),
            (Transport::Verbs, verbs::survey_rails(&config.settings)),
        ]
    });
    Ok(HostInfo {
        rails: rails.unwrap_or_default(),
        protocol: VERSION,
        nics: device_names()
            .into_iter()
            .filter_map(|name| Some((name.clone(), NicInfo::of(&DeviceConfig::open(&name).ok()?))))
            .collect(),
        transports: Transport::ALL
            .into_iter()
            .map(|transport| (transport, check(transport)))
            .collect(),
        key_file: path_of(&config.settings).ok(),
        key_fingerprint: Key::load(&config.settings, IfMissing::Fail)
            .ok()
            .map(|key| key.fingerprint()),
        doubt: config.doubt,
    })
}

fn check_network(config: &DeviceConfig) -> Result<String, String> {
    let has_key = key::check_file(&config.settings).map_err(|error| error.to_string())?;
    let port = config.host.port();
    match Socket::bind_tcp(SocketAddr::new(config.host.ip(), port), Protocol::Tcp) {
        Ok(_) => Ok(format!(
            "port {port}{}",
            if has_key { "" } else { "; the key file is made on first need" }
        )),
        Err(error) if error.kind() == ErrorKind::AddrInUse => Err(format!(
            "port {port} is held by another user or program; set VIPL_PORT to a free port, the same on every host"
        )),
        Err(error) => {
            Err(format!("port {port} cannot be opened: {error}; check VIPL_PORT and VIPL_DEVICE"))
        }
    }
}
