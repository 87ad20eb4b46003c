//! The name service of a NIC handle.

use std::net::SocketAddr;
use std::path::Path;
use std::sync::Arc;

use super::nic::query_nic;
use crate::connect::names::resolver::Names;
use crate::provider::nic::Nic;
use crate::via::error::{Error, ErrorKind, Result};
use crate::via::handle::Handle;

fn load(nic: &Nic, hosts_file: Option<&Path>) -> Result<Arc<Names>> {
    let config = nic.context.device.config.lock().clone();
    Names::load(&config, hosts_file).map(Arc::new)
}

/// `VipNSInit`. It may be repeated, and a failure leaves the service as it was.
pub fn names_init(nic: Handle, hosts_file: Option<&Path>) -> Result<()> {
    let nic = Nic::find(nic)?;
    let names = load(&nic, hosts_file)?;
    *nic.names.lock() = Some(names);
    Ok(())
}

fn not_started() -> Error {
    Error::new(ErrorKind::NameService, "the name service is not running; call VipNSInit first")
        .logged()
}

/// `VipNSShutdown`.
pub fn names_shutdown(nic: Handle) -> Result<()> {
    Nic::find(nic)?.names.lock().take().map(drop).ok_or_else(not_started)
}

fn started(nic: Handle) -> Result<Arc<Names>> {
    Nic::find(nic)?.names.lock().clone().ok_or_else(not_started)
}

/// The running service, or else one with the user's own hosts file.
pub(crate) fn resolver(nic: Handle) -> Result<Arc<Names>> {
    let nic = Nic::find(nic)?;
    let running = nic.names.lock().clone();
    running.map_or_else(|| load(&nic, None), Ok)
}

/// `VipNSGetHostByName`. It gives only addresses that fit the NIC's address length.
pub fn resolve(nic: Handle, name: &str, index: usize) -> Result<SocketAddr> {
    let (names, own) = (started(nic)?, query_nic(nic)?.host);
    let mut usable = names.resolve(name)?.into_iter().filter(|it| it.is_ipv4() || own.is_ipv6());
    if let Some(address) = usable.nth(index) {
        return Ok(address);
    }
    if index != 0 {
        let why = format!("{name:?} has no address with index {index}");
        return Err(Error::new(ErrorKind::NameService, why));
    }
    let cure = "set VIPL_DEVICE to an IPv6 address of this host";
    let why = format!("{name:?} has only IPv6 addresses; {cure}");
    Err(Error::new(ErrorKind::NameService, why).logged())
}

/// `VipNSGetHostByAddr`.
pub fn name_of(nic: Handle, address: SocketAddr) -> Result<String> {
    started(nic)?.name_of(address)
}

/// `VIP_SMI_AUTODISCOVERY`: the hosts of the hosts file.
pub fn known_hosts(nic: Handle) -> Result<Vec<SocketAddr>> {
    let (names, mut seen) = (resolver(nic)?, rustc_hash::FxHashSet::default());
    Ok(names.hosts.iter().map(|host| host.address).filter(|&it| seen.insert(it)).collect())
}
