//! The name service.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use vipl::ErrorKind;
use vipl::provider::{self, Handle, error};

use crate::boundary::*;
use crate::call::export;
use crate::*;

export! {
    /// Starts the name service, with the path of a hosts file or null.
    fn VipNSInit(nic: VIP_NIC_HANDLE => Handle, hosts_file: VIP_PVOID => Text) {
        provider::names_init(nic, hosts_file.as_deref().map(|path| Path::new(OsStr::from_bytes(path))))
    }

    /// Finds a host's address. Only the host's length and bytes are written.
    fn VipNSGetHostByName(nic: VIP_NIC_HANDLE => Handle, name: *mut VIP_CHAR => Text, address: *mut VIP_NET_ADDRESS => Pointer<VIP_NET_ADDRESS>, index: VIP_ULONG => usize) {
        let (name, address) = (name.ok_or_else(null_pointer)?, address.needed()?);
        address.set_host(provider::resolve(nic, &String::from_utf8_lossy(&name), index)?, provider::query_nic(nic)?.host);
        Ok(())
    }

    /// Finds a host's name.
    fn VipNSGetHostByAddr(
        nic: VIP_NIC_HANDLE => Handle,
        address: *mut VIP_NET_ADDRESS => Pointer<VIP_NET_ADDRESS>,
        name: *mut VIP_CHAR => Pointer<_>,
        len: *mut VIP_ULONG => Pointer<VIP_ULONG>,
    ) {
        let (name, len) = (name.needed()?, len.needed()?);
        let found = provider::name_of(nic, address.needed()?.host()?)?;
        let needed = found.len() as VIP_ULONG + 1;
        if len.get() < needed {
            len.set(needed);
            return Err(error(ErrorKind::InvalidParameter, &format!("the name needs {needed} bytes")));
        }
        name.put_bytes(0, found.as_bytes());
        name.put_bytes(found.len(), &[0]);
        len.set(needed - 1);
        Ok(())
    }

    /// Stops the name service. Addresses that it gave stay valid.
    fn VipNSShutdown(nic: VIP_NIC_HANDLE => Handle) {
        provider::names_shutdown(nic)
    }
}
