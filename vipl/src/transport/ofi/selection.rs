//! Chooses a provider and one of its domains.

use std::ffi::{CStr, c_char, c_void};
use std::net::{IpAddr, SocketAddr};
use std::ptr;

use rustix::net::SocketAddrAny;

use super::endpoint::{LONGEST_MESSAGE, RECEIVES};
use super::library;
use crate::os::interfaces::libfabric_hardware;
use crate::os::libfabric::*;
use crate::transport::setup::Survey;

/// These run only on a fabric. Others, such as tcp, psm3 and ucx, may send plain text over any network,
/// so they must not take TCP's place unless they are named.
const ON_A_FABRIC: [&str; 4] = ["efa", "cxi", "opx", "verbs"];

/// A way to open an endpoint.
pub(super) struct Choice {
    pub(super) info: Info,
    /// With its layers, as in `verbs;ofi_rxm`.
    provider: String,
    fabric: String,
    domain: String,
    /// If the provider's addresses are those of IP.
    ip: Option<IpAddr>,
}

/// # Safety
/// It is null or a C string.
unsafe fn text(text: *const c_char) -> String {
    if text.is_null() {
        return String::new();
    }
    // SAFETY: as the caller promises.
    unsafe { CStr::from_ptr(text) }.to_string_lossy().into()
}

/// # Safety
/// It is null, or a socket address of that length.
unsafe fn ip_of(address: *const c_void, len: usize) -> Option<IpAddr> {
    if address.is_null()
        || !(size_of::<libc::sockaddr>()..=size_of::<libc::sockaddr_in6>()).contains(&len)
    {
        return None;
    }
    // SAFETY: as the caller promises.
    let address = unsafe { SocketAddrAny::read(address.cast(), len as u32) };
    Some(SocketAddr::try_from(address).ok()?.ip())
}

impl Choice {
    fn new(info: Info) -> Self {
        // SAFETY: it comes from `fi_getinfo`, which fills in every attribute.
        unsafe {
            let fields = &*info.as_ptr();
            let is_ip = (FI_SOCKADDR..=FI_SOCKADDR_IN6).contains(&fields.addr_format);
            Self {
                provider: text((*fields.fabric_attr).prov_name),
                fabric: text((*fields.fabric_attr).name),
                domain: text((*fields.domain_attr).name),
                ip: if is_ip { ip_of(fields.src_addr, fields.src_addrlen) } else { None },
                info,
            }
        }
    }

    fn core_provider(&self) -> &str {
        self.provider.split(';').next().unwrap_or_default()
    }

    /// What both ends must have. The two fabrics of efa speak different protocols, while the fabric
    /// of an IP provider is only a subnet.
    pub(super) fn protocol(&self) -> String {
        match self.ip {
            Some(_) => self.provider.clone(),
            None => format!("{}/{}", self.provider, self.fabric),
        }
    }
}

/// Every mode is offered that efa, cxi, opx, psm3 or verbs may demand.
fn hints(functions: &'static Functions) -> Option<Info> {
    // SAFETY: a new `fi_info` has all its attributes, and frees its name.
    unsafe {
        let hints = Info::copy(functions, ptr::null())?;
        let info = &mut *hints.as_ptr();
        info.caps = FI_MSG | FI_REMOTE_COMM;
        info.mode = FI_CONTEXT | FI_CONTEXT2 | FI_ASYNC_IOV | FI_RX_CQ_DATA;
        (*info.ep_attr).r#type = FI_EP_RDM;
        (*info.ep_attr).max_msg_size = LONGEST_MESSAGE;
        (*info.rx_attr).size = RECEIVES;
        let domain = &mut *info.domain_attr;
        domain.threading = FI_THREAD_DOMAIN;
        domain.data_progress = FI_PROGRESS_MANUAL;
        // A message that finds no receive must wait, and not be lost.
        domain.resource_mgmt = FI_RM_ENABLED;
        domain.mr_mode =
            FI_MR_LOCAL | FI_MR_VIRT_ADDR | FI_MR_ALLOCATED | FI_MR_PROV_KEY | FI_MR_ENDPOINT;
        // Our own provider would open a NIC, and so come back here.
        (*info.fabric_attr).prov_name = libc::strdup(c"^vipl".as_ptr());
        Some(hints)
    }
}

/// In libfabric's order of preference. There is at least one.
fn choices() -> Result<Vec<Choice>, String> {
    let hints = hints(library::load()?).ok_or("memory is short")?;
    let matches = library::call(|| hints.matches()).ok_or("the process is exiting")?;
    let mut choices: Vec<_> = matches.into_iter().map(Choice::new).collect();
    let named = std::env::var("FI_PROVIDER").unwrap_or_default();
    let is_named = |name: &str| named.split(',').any(|word| word == name);
    choices.retain(|choice| {
        let core = choice.core_provider();
        let is_chosen = !named.starts_with('^') && (is_named(core) || is_named(&choice.provider));
        core != "vipl" && (is_chosen || ON_A_FABRIC.contains(&core))
    });
    // FI_PROVIDER=tcp also admits every layer on tcp.
    choices.sort_by_key(|choice| !is_named(&choice.provider));
    match (choices.is_empty(), named.is_empty()) {
        (false, _) => Ok(choices),
        (true, true) => Err("libfabric finds no NIC that it has a provider for; see `fi_info`, or name a provider in FI_PROVIDER".into()),
        (true, false) => Err(format!("libfabric has no provider for FI_PROVIDER={named:?} that can serve; see `fi_info -t FI_EP_RDM`")),
    }
}

/// A domain has its device's name, to which some providers add a suffix such as `-rdm`.
fn is_on_device(domain: &str, device: &str) -> bool {
    domain.strip_prefix(device).is_some_and(|suffix| suffix.is_empty() || suffix.starts_with('-'))
}

/// A provider with IP addresses must have the NIC's, so that it listens nowhere else. `rdma_device`
/// is the one by whose name the NIC was opened.
pub(super) fn choose(ip: IpAddr, rdma_device: Option<&str>) -> Result<Choice, String> {
    let choices = choices()?;
    let provider = choices[0].provider.clone();
    let suits = |choice: &Choice| {
        choice.ip.is_none_or(|own| own == ip)
            && rdma_device.is_none_or(|device| is_on_device(&choice.domain, device))
    };
    choices.into_iter().find(suits).ok_or_else(|| {
        format!("libfabric's {provider} is not on the interface of {ip}; name its interface in VIPL_DEVICE")
    })
}

pub(super) fn survey() -> Survey {
    let choices = choices()?;
    let provider = &choices[0].provider;
    let mut domains = Vec::new();
    for choice in choices.iter().filter(|choice| choice.provider == *provider) {
        if !domains.contains(&&*choice.domain) {
            domains.push(&*choice.domain);
        }
    }
    // SAFETY: it takes no arguments.
    let version = unsafe { (library::load()?.fi_version)() };
    let (major, minor) = (version >> 16, version & 0xffff);
    Ok(format!("{provider} on {}, by libfabric {major}.{minor}", domains.join(", ")))
}

/// What `vipl info` says while the transport is off. It does not load libfabric.
pub(super) fn advice_while_off() -> String {
    match libfabric_hardware() {
        Some(device) => format!(
            "it is off, and this host has {device}; to use that, install libfabric and set VIPL_TRANSPORTS=shm,ofi,tcp"
        ),
        None => {
            "it is for EFA, Slingshot and iWARP, and is off unless VIPL_TRANSPORTS names it".into()
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_device_is_not_taken_for_one_with_a_longer_name() {
        assert!(is_on_device("siw1", "siw1") && is_on_device("efa_1-rdm", "efa_1"));
        assert!(!is_on_device("siw10", "siw1") && !is_on_device("efa_10-rdm", "efa_1"));
    }
}
