//! The kernel's Multipath TCP: a socket's subflows, and what the administrator has allowed.

use std::io;
use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::os::fd::AsFd;

use rustix::net::{Protocol, netlink};
use zerocopy::{FromBytes, FromZeros, IntoBytes};

use super::netlink::{attribute, dump, exchange};
use super::socket::{self, Socket, TcpInfo, canonical, get_option};

/// The kernel allows 8 besides the first.
const MAX_SUBFLOWS: usize = 16;

/// Whether the kernel makes Multipath TCP sockets, with every option that a connection needs.
pub(crate) fn check_kernel() -> Result<(), String> {
    let socket = Socket::tcp(Ipv4Addr::UNSPECIFIED.into(), socket::Protocol::Multipath).map_err(
        |error| {
            format!(
                "Multipath TCP cannot be used: {error}; as root, run `sysctl net.mptcp.enabled=1`"
            )
        },
    )?;
    socket
        .tune_tcp()
        .map_err(|_| "this kernel's Multipath TCP has no keepalive; use Linux 6.10 or later".into())
}

/// Asks for an item of each subflow. `None` unless the socket uses MPTCP with its peer.
fn of_each_subflow<T: FromBytes + Copy>(socket: &Socket, option: libc::c_int) -> Option<Vec<T>> {
    const SOL_MPTCP: libc::c_int = 284;
    /// `struct mptcp_subflow_data`, and the items that follow it.
    #[derive(FromBytes)]
    #[repr(C)]
    struct Reply<T> {
        header_size: u32,
        count: u32,
        _kernels_item_size: u32,
        item_size: u32,
        items: [T; MAX_SUBFLOWS],
    }
    // It is on the heap, as the caller's stack may be small.
    let mut reply = Reply::<T>::new_box_zeroed().ok()?;
    (reply.header_size, reply.item_size) = (16, size_of::<T>() as u32);
    get_option(socket.as_fd(), SOL_MPTCP, option, &mut *reply).ok()?;
    Some(reply.items.iter().take(reply.count as usize).copied().collect())
}

pub(crate) fn subflows(socket: &Socket) -> Option<Vec<TcpInfo>> {
    const MPTCP_TCPINFO: libc::c_int = 2;
    of_each_subflow(socket, MPTCP_TCPINFO)
}

/// The local and the remote address of each subflow, in the same order.
pub(crate) fn subflow_addresses(socket: &Socket) -> Vec<[IpAddr; 2]> {
    const MPTCP_SUBFLOW_ADDRS: libc::c_int = 3;
    let ip = |storage: [u8; 128]| {
        let ip = match u16::from_ne_bytes([storage[0], storage[1]]).into() {
            libc::AF_INET => IpAddr::from(*storage[4..].first_chunk::<4>().expect("it is longer")),
            _ => IpAddr::from(*storage[8..].first_chunk::<16>().expect("it is longer")),
        };
        canonical(SocketAddr::new(ip, 0)).ip()
    };
    let pairs = of_each_subflow::<[[u8; 128]; 2]>(socket, MPTCP_SUBFLOW_ADDRS);
    pairs.into_iter().flatten().map(|pair| pair.map(ip)).collect()
}

/// What `ip mptcp` has set.
#[derive(Debug, Default)]
pub(crate) struct PathManager {
    /// The endpoints that peers are told of.
    pub(crate) signalled: Vec<IpAddr>,
    /// How many further subflows a connection may have, and how many of a peer's addresses it takes.
    pub(crate) subflows: u32,
    pub(crate) addresses_accepted: u32,
}

/// The numbers are those of `linux/genetlink.h` and `linux/mptcp.h`.
pub(crate) fn path_manager() -> io::Result<PathManager> {
    const GENERIC: Option<Protocol> = Some(netlink::GENERIC);
    let number =
        |list: &[u8], kind| Some(u32::from_ne_bytes(*attribute(list, kind)?.first_chunk()?));
    let command = |number: u8| [number, 1, 0, 0];
    let find_family = |body: &[u8]| {
        let list = body.get(4..)?;
        if attribute(list, libc::CTRL_ATTR_FAMILY_NAME as u16)? != b"mptcp_pm\0" {
            return None;
        }
        Some(u16::read_from_prefix(attribute(list, libc::CTRL_ATTR_FAMILY_ID as u16)?).ok()?.0)
    };
    let request = command(libc::CTRL_CMD_GETFAMILY as u8);
    let families = dump(GENERIC, libc::GENL_ID_CTRL as u16, request.as_bytes(), find_family)?;
    let &family = families.first().ok_or(io::ErrorKind::Unsupported)?;

    const GET_ADDR: u8 = 3;
    const GET_LIMITS: u8 = 6;
    // A reply's attributes, and those within `ENDPOINT`.
    const ENDPOINT: u16 = 1;
    const ADDRESSES_ACCEPTED: u16 = 2;
    const SUBFLOWS: u16 = 3;
    const IPV4: u16 = 3;
    const IPV6: u16 = 4;
    const FLAGS: u16 = 6;
    const SIGNAL: u32 = 1;
    let endpoint = |body: &[u8]| {
        let list = attribute(body.get(4..)?, ENDPOINT)?;
        if number(list, FLAGS)? & SIGNAL == 0 {
            return None;
        }
        Some(match attribute(list, IPV4) {
            Some(bytes) => IpAddr::from(*bytes.first_chunk::<4>()?),
            None => IpAddr::from(*attribute(list, IPV6)?.first_chunk::<16>()?),
        })
    };
    let signalled = dump(GENERIC, family, &command(GET_ADDR), endpoint)?;
    let limits = |body: &[u8]| {
        let list = body.get(4..)?;
        Some((number(list, SUBFLOWS)?, number(list, ADDRESSES_ACCEPTED)?))
    };
    let limits = exchange(GENERIC, (family, libc::NLM_F_ACK), &command(GET_LIMITS), limits)?;
    let (subflows, addresses_accepted) = limits.first().copied().unwrap_or_default();
    Ok(PathManager { signalled, subflows, addresses_accepted })
}
