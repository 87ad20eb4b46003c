//! The name service: the hosts file first, and then the system's resolver.

use std::net::{SocketAddr, ToSocketAddrs};
use std::path::Path;

use super::device::DeviceConfig;
use super::hosts::{self, BadLine, Host};
use crate::os::interfaces::host_name;
use crate::os::socket::canonical;
use crate::settings::{configuration_file, expand_home};
use crate::via::error::{Error, ErrorKind, Result, warn_once};

#[derive(Debug)]
pub(crate) struct Names {
    /// The NIC's own address.
    own: SocketAddr,
    pub(crate) hosts: Vec<Host>,
}

impl Names {
    /// Without a path, the user's own hosts file is read if there is one.
    pub(crate) fn load(config: &DeviceConfig, path: Option<&Path>) -> Result<Self> {
        let (own, port) = (config.host, config.host.port());
        if let Some(path) = path.filter(|path| !path.as_os_str().is_empty()) {
            // Programs from Windows pass a fixed path, which means nothing here.
            if path.exists() || !path.to_string_lossy().contains('\\') {
                let path = expand_home(path).unwrap_or_else(|| path.into());
                return Ok(Self { own, hosts: hosts::read(&path, port, BadLine::Fails)? });
            }
            warn_once!("the hosts file {} does not exist, and is ignored", path.display());
        }
        let hosts = match configuration_file("hosts") {
            Some(path) if path.exists() => hosts::read(&path, port, BadLine::Warns)?,
            _ => Vec::new(),
        };
        Ok(Self { own, hosts })
    }

    /// A host's addresses, those of the NIC's own family first. There is at least one. A port in
    /// `text` wins over one in the hosts file.
    pub(crate) fn resolve(&self, text: &str) -> Result<Vec<SocketAddr>> {
        let Some((name, port)) = hosts::split_port(text.trim()) else {
            return Err(failure(format!(
                "{text:?} is not a host; write a name or an IP address, with :port from 1 to 65535 if needed"
            )));
        };
        let mut found = self.find(name)?;
        // Many systems give their own name a loopback address, which means nothing to other hosts.
        let is_own_name = same_name(first_label(name), first_label(&host_name()))
            && !same_name(name, "localhost");
        for address in &mut found {
            if is_own_name && address.ip().is_loopback() {
                *address = self.own_at(address.port());
            }
            if let Some(port) = port {
                address.set_port(port);
            }
        }
        found.sort_by_key(|address| address.is_ipv4() != self.own.is_ipv4());
        let mut seen = rustc_hash::FxHashSet::default();
        found.retain(|address| seen.insert(*address));
        Ok(found)
    }

    fn find(&self, name: &str) -> Result<Vec<SocketAddr>> {
        let listed = self.listed_as(name);
        if !listed.is_empty() {
            return Ok(listed);
        }
        if let Some(address) = hosts::parse_ip(name, self.own.port()) {
            return Ok(vec![address]);
        }
        let all_names = self.hosts.iter().flat_map(|host| &host.names);
        let mut namesakes = all_names.filter(|known| same_name(first_label(known), name));
        let Some(first) = namesakes.next() else { return self.ask_system(name) };
        let listed = self.listed_as(first);
        match namesakes.find(|other| self.listed_as(other).iter().any(|it| !listed.contains(it))) {
            Some(other) => Err(failure(format!(
                "the host name {name:?} may mean {first} or {other} in the hosts file; give the whole name"
            ))),
            None => Ok(listed),
        }
    }

    fn listed_as(&self, name: &str) -> Vec<SocketAddr> {
        let has_name = |host: &&Host| host.names.iter().any(|known| same_name(known, name));
        self.hosts.iter().filter(has_name).map(|host| host.address).collect()
    }

    fn own_at(&self, port: u16) -> SocketAddr {
        let mut own = self.own;
        own.set_port(port);
        own
    }

    fn ask_system(&self, name: &str) -> Result<Vec<SocketAddr>> {
        let own_name = host_name();
        // The C library would read 10.0.0.010 as 10.0.0.8, 10.1.2 as 10.1.0.2, and a rank as 0.0.0.N.
        if !name.is_empty() && name.split('.').all(is_number) {
            // A container's name may consist of digits.
            if name == own_name {
                return Ok(vec![self.own]);
            }
            return Err(failure(format!(
                "{name:?} is not an IP address; write four numbers up to 255, without leading zeros"
            )));
        }
        let mut found = Vec::new();
        if let Ok(addresses) = (name, self.own.port()).to_socket_addrs() {
            found.extend(addresses.map(canonical));
        }
        if !found.is_empty() {
            Ok(found)
        } else if same_name(name, &own_name) || same_name(name, first_label(&own_name)) {
            Ok(vec![self.own])
        } else {
            Err(failure(format!(
                "the host name {name:?} is not in the hosts file, and the system cannot resolve it"
            )))
        }
    }

    pub(crate) fn name_of(&self, address: SocketAddr) -> Result<String> {
        let exact = self.hosts.iter().find(|host| host.address == address);
        if let Some(host) =
            exact.or_else(|| self.hosts.iter().find(|host| host.address.ip() == address.ip()))
        {
            return Ok(host.names[0].clone());
        }
        if address.ip() == self.own.ip() && !address.ip().is_loopback() {
            return Ok(host_name());
        }
        dns_lookup::lookup_addr(&address.ip()).map_err(|_| {
            Error::new(ErrorKind::NameService, format!("no name is known for {}", address.ip()))
        })
    }
}

fn failure(text: String) -> Error {
    Error::new(ErrorKind::NameService, text).logged()
}

/// In decimal, octal or hexadecimal, as `inet_aton` takes it.
fn is_number(label: &str) -> bool {
    match label.to_ascii_lowercase().strip_prefix("0x") {
        Some(digits) => digits.bytes().all(|byte| byte.is_ascii_hexdigit()),
        None => label.bytes().all(|byte| byte.is_ascii_digit()),
    }
}

fn same_name(a: &str, b: &str) -> bool {
    a.trim_end_matches('.').to_lowercase() == b.trim_end_matches('.').to_lowercase()
}

fn first_label(name: &str) -> &str {
    name.split('.').next().unwrap_or(name)
}
