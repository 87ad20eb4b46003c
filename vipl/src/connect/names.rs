//! The name service: the hosts file first, and then the system's resolver.

use std::net::{SocketAddr, ToSocketAddrs};
use std::path::Path;

use super::device::DeviceConfig;
use super::hosts::{self, BadLine, Host};
use crate::os::interfaces::host_name;
use crate::os::socket::canonical;
use crate::via::error::{Error, ErrorKind, Result, warn_once};
use crate::via::settings::configuration_file;

#[derive(Debug)]
pub(crate) struct Names {
    /// The NIC's own address.
    own: SocketAddr,
    pub(crate) hosts: Vec<Host>,
}

impl Names {
    /// Without a path, the user's own hosts file is read if there is one.
    pub(crate) fn load(config: &DeviceConfig, path: Option<&Path>) -> Result<Self> {
        // Programs from Windows pass a fixed path, which means nothing here.
        let foreign = path.filter(|path| path.to_string_lossy().contains('\\') && !path.exists());
        if let Some(path) = foreign {
            warn_once!("the hosts file {} does not exist, and is ignored", path.display());
        }
        let named = path
            .filter(|path| foreign.is_none() && !path.as_os_str().is_empty())
            .map(Path::to_owned);
        let bad_line = if named.is_some() { BadLine::Fails } else { BadLine::Warns };
        let path = named.or_else(|| configuration_file("hosts").filter(|path| path.exists()));
        let hosts =
            path.map_or(Ok(Vec::new()), |path| hosts::read(&path, config.host.port(), bad_line))?;
        Ok(Self { own: config.host, hosts })
    }

    /// A host's addresses, those of the NIC's own family first. There is at least one.
    pub(crate) fn resolve(&self, name: &str) -> Result<Vec<SocketAddr>> {
        let name = name.trim();
        let listed = |matches: &dyn Fn(&str) -> bool| -> Vec<_> {
            self.hosts
                .iter()
                .filter(|host| host.names.iter().any(|known| matches(known)))
                .map(|host| host.address)
                .collect()
        };
        let mut found = listed(&|known| same_name(known, name));
        if found.is_empty() {
            found = listed(&|known| same_name(short(known), name));
        }
        if found.is_empty() {
            found.extend(hosts::parse_address(name, self.own.port()));
        }
        if found.is_empty() {
            found = self.ask_system(name)?;
        }
        // Many systems give their own name a loopback address, which means nothing to other hosts.
        if same_name(short(name), short(&host_name())) && !same_name(name, "localhost") {
            found
                .iter_mut()
                .filter(|address| address.ip().is_loopback())
                .for_each(|address| *address = self.own_at(address.port()));
        }
        found.sort_by_key(|address| address.is_ipv4() != self.own.is_ipv4());
        let mut seen = rustc_hash::FxHashSet::default();
        found.retain(|address| seen.insert(*address));
        Ok(found)
    }

    fn own_at(&self, port: u16) -> SocketAddr {
        let mut own = self.own;
        own.set_port(port);
        own
    }

    fn ask_system(&self, name: &str) -> Result<Vec<SocketAddr>> {
        let with_port =
            name.rsplit_once(':').and_then(|(host, port)| Some((host, port.parse().ok()?)));
        let (host, port) = with_port.unwrap_or((name, self.own.port()));
        let found =
            (host, port).to_socket_addrs().map(|found| found.map(canonical).collect::<Vec<_>>());
        match found {
            Ok(found) if !found.is_empty() => Ok(found),
            _ if same_name(short(host), short(&host_name())) => Ok(vec![self.own_at(port)]),
            _ => Err(Error::new(ErrorKind::NameService, format!("the host name {name:?} is not in the hosts file, and the system cannot resolve it")).logged()),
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

fn same_name(a: &str, b: &str) -> bool {
    a.trim_end_matches('.').to_lowercase() == b.trim_end_matches('.').to_lowercase()
}

fn short(name: &str) -> &str {
    name.split('.').next().unwrap_or(name)
}
