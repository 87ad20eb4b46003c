//! Creating and destroying VIs, and their attributes.

use vipl::provider::{self, Handle, ViQueues, error};
use vipl::{ErrorKind, Result};

use crate::boundary::*;
use crate::call::{self, export};
use crate::tsan::{self, Order};
use crate::*;

pub(crate) fn create(
    nic: Handle,
    attributes: Pointer<VIP_VI_ATTRIBUTES>,
    queues: ViQueues,
    vi: Pointer<VIP_VI_HANDLE>,
) -> Result<()> {
    let (attributes, vi) = (attributes.needed()?, vi.needed()?);
    provider::query_nic(nic)?;
    let (attributes, ptag) = attributes.get().decode()?;
    provider::create_vi(nic, attributes, ptag, queues).map(|handle| vi.set(pointer_of(handle)))
}

export! {
    /// Makes an idle VI.
    fn VipCreateVi(
        nic: VIP_NIC_HANDLE => Handle,
        attributes: *mut VIP_VI_ATTRIBUTES => Pointer<_>,
        send_cq: VIP_CQ_HANDLE => Handle,
        recv_cq: VIP_CQ_HANDLE => Handle,
        vi: *mut VIP_VI_HANDLE => Pointer<_>,
    ) {
        create(nic, attributes, ViQueues { send_cq, recv_cq, srq: Handle::NULL }, vi)
    }

    /// Destroys a VI that is unreferenced, idle and empty, and joins its notify threads.
    fn VipDestroyVi(vi: VIP_VI_HANDLE => Handle) {
        tsan::destroying(|| provider::destroy_vi(vi))
    }

    /// Reports a VI's state and attributes, and whether its queues are empty.
    fn VipQueryVi(
        vi: VIP_VI_HANDLE => Handle,
        state: *mut VIP_VI_STATE => Pointer<_>,
        attributes: *mut VIP_VI_ATTRIBUTES => Pointer<_>,
        send_empty: *mut VIP_BOOLEAN => Pointer<_>,
        recv_empty: *mut VIP_BOOLEAN => Pointer<_>,
    ) {
        let (state, attributes, empty) = (state.needed()?, attributes.needed()?, [send_empty.needed()?, recv_empty.needed()?]);
        let info = provider::query_vi(vi)?;
        tsan::acquire(Order::Connections);
        state.set(info.state as VIP_VI_STATE);
        attributes.set(VIP_VI_ATTRIBUTES::encode(info.attributes, info.ptag));
        for (empty, depth) in empty.iter().zip(info.depths) {
            empty.set((depth == 0).into());
        }
        Ok(())
    }

    /// Changes a VI's attributes, all or nothing.
    fn VipSetViAttributes(vi: VIP_VI_HANDLE => Handle, attributes: *mut VIP_VI_ATTRIBUTES => Pointer<VIP_VI_ATTRIBUTES>) {
        provider::query_vi(vi)?;
        let (attributes, ptag) = attributes.needed()?.get().decode()?;
        provider::set_vi_attributes(vi, attributes, ptag)
    }

    /// Names what carries a VI's connection.
    fn VipxQueryTransport(vi: VIP_VI_HANDLE => Handle, name: *mut *const VIP_CHAR => Pointer<_>) {
        let name = name.needed()?;
        let Some((transport, _)) = provider::query_vi(vi)?.connection else {
            return Err(error(ErrorKind::InvalidState, "the VI has no connection"));
        };
        name.set(transport.c_name().as_ptr());
        Ok(())
    }

    /// Says whether a VI's connection is encrypted.
    fn VipxQueryEncryption(vi: VIP_VI_HANDLE => Handle, encrypted: *mut VIP_BOOLEAN => Pointer<_>) {
        let (encrypted, info) = (encrypted.needed()?, provider::query_vi(vi)?);
        if info.connection.is_none() {
            return Err(error(ErrorKind::InvalidState, "the VI has no connection"));
        }
        encrypted.set(VIP_BOOLEAN::from(info.is_encrypted));
        Ok(())
    }
}

/// Keeps one pointer of the program's with a VI.
///
/// # Safety
/// See the [crate's contract](crate#safety).
#[unsafe(no_mangle)]
pub unsafe extern "C" fn VipSetUserData(vi: VIP_VI_HANDLE, data: VIP_PVOID) {
    call::data("VipSetUserData", || {
        tsan::release(Order::Given(handle_of(vi)));
        provider::set_user_data(handle_of(vi), data.expose_provenance())
    });
}

/// The pointer from `VipSetUserData`, or null.
///
/// # Safety
/// See the [crate's contract](crate#safety).
#[unsafe(no_mangle)]
pub unsafe extern "C" fn VipGetUserData(vi: VIP_VI_HANDLE) -> VIP_PVOID {
    let mut data = 0;
    call::data("VipGetUserData", || {
        data = provider::user_data(handle_of(vi))?;
        tsan::acquire(Order::Given(handle_of(vi)));
        Ok(())
    });
    std::ptr::with_exposed_provenance_mut(data)
}
