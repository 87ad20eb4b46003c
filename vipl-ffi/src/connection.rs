//! Making and ending connections.

use std::ffi::c_int;

use vipl::Result;
use vipl::provider::{self, Attempt, Handle, RequestInfo};

use crate::boundary::*;
use crate::call::export;
use crate::tsan::{self, Order, connecting};
use crate::*;

type NetAddress = Pointer<VIP_NET_ADDRESS>;

/// The outputs are written only if a request comes.
fn wait(
    remote: NetAddress,
    attributes: Pointer<VIP_VI_ATTRIBUTES>,
    conn: Pointer<VIP_CONN_HANDLE>,
    wait: impl FnOnce() -> Result<RequestInfo>,
) -> Result<()> {
    let (remote, attributes, conn) = (remote.needed()?, attributes.needed()?, conn.needed()?);
    let info = connecting(wait)?;
    remote.set_address(info.from.host(), info.from.discriminator(), info.to);
    attributes.set(VIP_VI_ATTRIBUTES::of_peer(info.attributes));
    conn.set(pointer_of(info.request));
    Ok(())
}

export! {
    /// Waits for one connection request.
    fn VipConnectWait(
        nic: VIP_NIC_HANDLE => Handle,
        local: *mut VIP_NET_ADDRESS => NetAddress,
        timeout: VIP_ULONG => Timeout,
        remote: *mut VIP_NET_ADDRESS => NetAddress,
        attributes: *mut VIP_VI_ATTRIBUTES => Pointer<_>,
        conn: *mut VIP_CONN_HANDLE => Pointer<_>,
    ) {
        wait(remote, attributes, conn, || provider::connect_wait(nic, local.needed()?.discriminator()?, timeout))
    }

    /// Connects an idle VI to a requester.
    fn VipConnectAccept(conn: VIP_CONN_HANDLE => Handle, vi: VIP_VI_HANDLE => Handle) {
        connecting(|| provider::accept(conn, vi))
    }

    /// Tells a requester no.
    fn VipConnectReject(conn: VIP_CONN_HANDLE => Handle) {
        connecting(|| provider::reject(conn))
    }

    /// Connects a VI to a waiter.
    fn VipConnectRequest(
        vi: VIP_VI_HANDLE => Handle,
        local: *mut VIP_NET_ADDRESS => NetAddress,
        remote: *mut VIP_NET_ADDRESS => NetAddress,
        timeout: VIP_ULONG => Timeout,
        attributes: *mut VIP_VI_ATTRIBUTES => Pointer<_>,
    ) {
        let attributes = attributes.needed()?;
        let (local, remote) = (local.needed()?.discriminator()?, remote.needed()?.address()?);
        let peer = connecting(|| Attempt::start(vi, false, local, remote, timeout)?.wait())?;
        attributes.set(VIP_VI_ATTRIBUTES::of_peer(peer));
        Ok(())
    }

    /// Starts to connect a VI to a peer that does the same.
    fn VipConnectPeerRequest(vi: VIP_VI_HANDLE => Handle, local: *mut VIP_NET_ADDRESS => NetAddress, remote: *mut VIP_NET_ADDRESS => NetAddress, timeout: VIP_ULONG => Timeout) {
        tsan::release(Order::Connections);
        let (local, remote) = (local.needed()?.discriminator()?, remote.needed()?.address()?);
        Attempt::start(vi, true, local, remote, timeout).map(drop)
    }

    /// Looks for the result of a peer request.
    fn VipConnectPeerDone(vi: VIP_VI_HANDLE => Handle, attributes: *mut VIP_VI_ATTRIBUTES => Pointer<_>) {
        let attributes = attributes.needed()?;
        let Some(peer) = provider::peer_done(vi)? else { return Ok(VIP_NOT_DONE) };
        tsan::acquire(Order::Connections);
        attributes.set(VIP_VI_ATTRIBUTES::of_peer(peer));
        Ok(VIP_SUCCESS)
    }

    /// Waits for the result of a peer request.
    fn VipConnectPeerWait(vi: VIP_VI_HANDLE => Handle, attributes: *mut VIP_VI_ATTRIBUTES => Pointer<_>) {
        let attributes = attributes.needed()?;
        connecting(|| provider::peer_wait(vi)).map(|peer| attributes.set(VIP_VI_ATTRIBUTES::of_peer(peer)))
    }

    /// Pushes out the posted sends, flushes the rest, and makes a VI idle.
    fn VipDisconnect(vi: VIP_VI_HANDLE => Handle) {
        tsan::before_disconnect(vi);
        provider::disconnect(vi)
    }

    /// Claims a discriminator until the listener is closed.
    fn VipxListen(nic: VIP_NIC_HANDLE => Handle, local: *mut VIP_NET_ADDRESS => NetAddress, listener: *mut VIPX_LISTENER_HANDLE => Pointer<_>) {
        let listener = listener.needed()?;
        provider::listen(nic, local.needed()?.discriminator()?).map(|handle| listener.set(pointer_of(handle)))
    }

    /// Waits for one of a listener's requests.
    fn VipxListenerWait(
        listener: VIPX_LISTENER_HANDLE => Handle,
        timeout: VIP_ULONG => Timeout,
        remote: *mut VIP_NET_ADDRESS => NetAddress,
        attributes: *mut VIP_VI_ATTRIBUTES => Pointer<_>,
        conn: *mut VIP_CONN_HANDLE => Pointer<_>,
    ) {
        wait(remote, attributes, conn, || provider::listener_wait(listener, timeout))
    }

    /// Gives an fd that is readable when a listener has a request.
    fn VipxListenerEventFd(listener: VIPX_LISTENER_HANDLE => Handle, fd: *mut c_int => Pointer<_>) {
        let fd = fd.needed()?;
        provider::listener_event(listener).map(|event| fd.set(event))
    }

    /// Says whether other hosts can connect to a listener.
    fn VipxListenerReachable(listener: VIPX_LISTENER_HANDLE => Handle) {
        provider::listener_reachable(listener)
    }

    /// Gives up a listener's claim.
    fn VipxCloseListener(listener: VIPX_LISTENER_HANDLE => Handle) {
        provider::close_listener(listener)
    }
}
