//! What `vipl info` finds out. It changes nothing: no key is made, and no port stays open.

use std::io::ErrorKind;
use std::net::SocketAddr;
use std::path::PathBuf;

use crate::connect::handshake::message::VERSION;
use crate::connect::key::{self, IfMissing, Key, path_of};
use crate::connect::names::device::{DeviceConfig, device_names};
use crate::os::socket::{Protocol, Socket};
use crate::provider::device::NicInfo;
use crate::transport::setup::{Medium, Survey, TransportKind};
use crate::via::attributes::Transport;
use crate::via::encrypt::Encrypt;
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
    /// With `VIPL_RAILS`, for each transport that has rails: the rails, or what is missing and how to mend that.
    pub rails: Vec<(Transport, Result<String, String>)>,
    /// When connections are encrypted.
    pub encrypt: Encrypt,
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
    let mut rails = Vec::new();
    for kind in Transport::ALL.into_iter().flat_map(TransportKind::of) {
        if let (Some(survey_rails), Some(_)) = (kind.survey_rails, &config.settings.rails) {
            rails.push((kind.transport, survey_rails(&config.settings)));
        }
    }
    Ok(HostInfo {
        rails,
        encrypt: config.settings.encrypt,
        protocol: VERSION,
        nics: device_names()
            .into_iter()
            .filter_map(|name| Some((name.clone(), NicInfo::of(&DeviceConfig::open(&name).ok()?))))
            .collect(),
        transports: Transport::ALL
            .into_iter()
            .map(|transport| (transport, survey(transport, &config)))
            .collect(),
        key_file: path_of(&config.settings).ok(),
        key_fingerprint: Key::load(&config.settings, IfMissing::Fail)
            .ok()
            .map(|key| key.fingerprint()),
        doubt: config.doubt,
    })
}

fn survey(transport: Transport, config: &DeviceConfig) -> Survey {
    if !config.settings.transports.has(transport) {
        return Err(match TransportKind::of(transport).map(|kind| kind.advice_while_off) {
            Ok(Some(advice)) => advice(),
            _ => "VIPL_TRANSPORTS leaves it out; add it there, or unset that".into(),
        });
    }
    let kind = TransportKind::of(transport)?;
    let found = (kind.survey)(&config.settings)?;
    if kind.medium != Medium::Host && !check_network(config)? {
        return Ok(format!("{found}; the key file is made on first need"));
    }
    Ok(found)
}

/// Whether a handshake over TCP could work, and if so, whether the key file exists.
fn check_network(config: &DeviceConfig) -> Result<bool, String> {
    let has_key = key::check_file(&config.settings).map_err(|error| error.to_string())?;
    let port = config.host.port();
    match Socket::bind_tcp(SocketAddr::new(config.host.ip(), port), Protocol::Tcp) {
        Ok(_) => Ok(has_key),
        Err(error) if error.kind() == ErrorKind::AddrInUse => Err(format!(
            "port {port} is held by another user or program; set VIPL_PORT to a free port, the same on every host"
        )),
        Err(error) => {
            Err(format!("port {port} cannot be opened: {error}; check VIPL_PORT and VIPL_DEVICE"))
        }
    }
}
