//! The NIC, and the process as a whole.

use std::sync::Arc;
use std::time::Duration;

use vipl::provider::{self, ErrorHandler, ErrorReport, Handle, error};
use vipl::{ErrorKind, limits};

use crate::boundary::*;
use crate::call::export;
use crate::tsan::{self, Order};
use crate::*;

export! {
    /// Opens a NIC. Each call gives an independent handle.
    fn VipOpenNic(name: *const VIP_CHAR => Text, nic: *mut VIP_NIC_HANDLE => Pointer<_>) {
        tsan::start();
        #[cfg(feature = "standalone")]
        standalone::log_panics();
        vipl::stderr_log::install()?;
        let (name, nic) = (name.ok_or_else(null_pointer)?, nic.needed()?);
        provider::open_nic(&String::from_utf8_lossy(&name)).map(|handle| nic.set(pointer_of(handle)))
    }

    /// Releases all that was made through a NIC handle.
    fn VipCloseNic(nic: VIP_NIC_HANDLE => Handle) {
        tsan::destroying(|| provider::close_nic(nic))
    }

    /// Reports a NIC's address and limits.
    fn VipQueryNic(nic: VIP_NIC_HANDLE => Handle, attributes: *mut VIP_NIC_ATTRIBUTES => Pointer<_>) {
        let attributes = attributes.needed()?;
        provider::query_nic(nic).map(|info| attributes.set(describe(&info)))
    }

    /// Lists the hosts of the hosts file.
    fn VipQuerySystemManagementInfo(nic: VIP_NIC_HANDLE => Handle, kind: VIP_ULONG => usize, list: VIP_PVOID => Pointer<VIP_AUTODISCOVERY_LIST>) {
        let (own, list) = (provider::query_nic(nic)?.host, list.needed()?);
        if kind != VIP_SMI_AUTODISCOVERY as usize {
            return Err(error(ErrorKind::InvalidParameter, "the only kind of management information is VIP_SMI_AUTODISCOVERY"));
        }
        let (hosts, given) = (provider::known_hosts(nic)?, list.get());
        let room = if given.ADAddrArray.is_null() { 0 } else { given.NumAdAddrs as usize };
        let places = (0..room.min(hosts.len())).map(|index| list.entry(index)).collect::<Result<Vec<_>, _>>()?;
        for (place, &host) in places.iter().zip(&hosts) {
            place.set_address(host, &[], own);
        }
        let count = if room == 0 { hosts.len() } else { places.len() };
        list.set(VIP_AUTODISCOVERY_LIST { NumAdAddrs: count as VIP_ULONG, ..given });
        Ok(())
    }

    /// Sets the handler for errors that no descriptor can report.
    fn VipErrorCallback(nic: VIP_NIC_HANDLE => Handle, context: VIP_PVOID => UserContext, handler: VIP_ERROR_HANDLER => VIP_ERROR_HANDLER) {
        let handler = handler.map(|handler| -> ErrorHandler {
            Arc::new(move |report| {
                tsan::acquire(Order::Connections);
                // SAFETY: the program gave this handler for this context.
                tsan::handler(nic, || unsafe { handler(context.pointer(), &mut error_descriptor(report)) });
            })
        });
        tsan::release(Order::Given(nic));
        provider::set_error_handler(nic, handler)
    }

    /// Releases every socket, mapping and thread of the library, for a checkpoint.
    fn VipxSuspend(timeout: VIP_ULONG => Timeout, absence: VIP_ULONG => Timeout) {
        let absence = match absence {
            None => Duration::MAX,
            Some(Duration::ZERO) => provider::DEFAULT_ABSENCE,
            Some(absence) => absence,
        };
        tsan::destroying(|| provider::suspend(timeout, absence))
    }

    /// Ends a suspension.
    fn VipxResume() {
        tsan::connecting(provider::resume)
    }
}

fn error_descriptor(report: ErrorReport) -> VIP_ERROR_DESCRIPTOR {
    let is_about_descriptor =
        matches!(report.code as VIP_ERROR_CODE, VIP_ERROR_POST_DESC | VIP_ERROR_COMP_PROT);
    VIP_ERROR_DESCRIPTOR {
        NicHandle: pointer_of(report.nic),
        ViHandle: pointer_of(report.vi),
        CQHandle: pointer_of(Handle::NULL),
        DescriptorPtr: descriptor_pointer(report.descriptor),
        OpCode: (report.operation as VIP_ULONG) << 16,
        ResourceCode: match report.code as VIP_ERROR_CODE {
            VIP_ERROR_CATASTROPHIC => VIP_RESOURCE_NIC,
            _ if is_about_descriptor => VIP_RESOURCE_DESCRIPTOR,
            _ => VIP_RESOURCE_VI,
        },
        ErrorCode: report.code as VIP_ERROR_CODE,
    }
}

fn describe(info: &provider::NicInfo) -> VIP_NIC_ATTRIBUTES {
    let number = |part: &str| part.parse::<VIP_ULONG>().unwrap_or_default();
    let (address, mut name) = (provider::lasting_host_bytes(info.host), [0; 64]);
    for (place, byte) in name.iter_mut().zip(info.name.bytes().take(63)) {
        *place = byte as VIP_CHAR;
    }
    VIP_NIC_ATTRIBUTES {
        Name: name,
        HardwareVersion: 1,
        ProviderVersion: env!("CARGO_PKG_VERSION")
            .split('.')
            .fold(0, |version, part| version << 8 | number(part)),
        NicAddressLen: address.len() as u16,
        LocalNicAddress: address.as_ptr(),
        ThreadSafe: VIP_TRUE,
        MaxDiscriminatorLen: limits::MAX_DISCRIMINATOR_LEN as u16,
        MaxRegisterBytes: limits::MAX_REGISTERED_BYTES,
        MaxRegisterRegions: limits::MAX_REGIONS as VIP_ULONG,
        MaxRegisterBlockBytes: limits::MAX_REGION_BYTES,
        MaxVI: limits::MAX_VIS as VIP_ULONG,
        MaxDescriptorsPerQueue: limits::ADVISED_QUEUE_DEPTH as VIP_ULONG,
        MaxSegmentsPerDesc: limits::MAX_SEGMENTS as VIP_ULONG,
        MaxCQ: limits::MAX_CQS as VIP_ULONG,
        MaxCQEntries: limits::MAX_CQ_ENTRIES as VIP_ULONG,
        MaxTransferSize: limits::MAX_TRANSFER_SIZE as VIP_ULONG,
        NativeMTU: limits::NATIVE_MTU as VIP_ULONG,
        MaxPtags: limits::MAX_PTAGS as VIP_ULONG,
        ReliabilityLevelSupport: VIP_BASE_SERVICES,
        RDMAReadSupport: VIP_SERVICE_RELIABLE_DELIVERY | VIP_SERVICE_RELIABLE_RECEPTION,
    }
}
