//! Non-blocking, close-on-exec sockets that never raise SIGPIPE: TCP, abstract Unix sockets, and
//! netlink.

use std::io::{self, IoSlice, IoSliceMut};
use std::mem::{MaybeUninit, zeroed};
use std::net::{IpAddr, SocketAddr};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, RawFd};
use std::time::Duration;

use rustix::event::{PollFd, PollFlags, poll};
use rustix::io::Errno;
use rustix::net::{
    self, AddressFamily, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags, SocketAddrUnix, SocketFlags, SocketType, ipproto, sockopt,
};
use zerocopy::{FromBytes, FromZeros};

use super::caller::uncancelled;
use super::fork::Fd;
use super::futex::timespec;
use super::span::Span;

const FLAGS: SocketFlags = SocketFlags::CLOEXEC.union(SocketFlags::NONBLOCK);

const ROOM_FOR_ONE_FD: [MaybeUninit<u8>; rustix::cmsg_space!(ScmRights(1))] =
    [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];

/// The kernel lowers this to `net.core.somaxconn`.
const LONGEST_BACKLOG: i32 = i32::MAX;

#[derive(Debug)]
pub(crate) struct Socket(Fd);

/// Who the kernel says is at the other end of a Unix socket.
#[derive(FromBytes)]
#[repr(C)]
pub(crate) struct Credentials {
    /// 0 if the process is in another PID namespace. rustix's own type does not allow that.
    pub(crate) pid: i32,
    pub(crate) user: u32,
    _group: u32,
}

/// The start of the kernel's `struct tcp_info`. glibc's copy ends too early.
#[derive(Clone, Copy, Default, FromBytes)]
#[repr(C)]
pub(crate) struct TcpInfo {
    state: u8,
    _congestion_state: u8,
    /// How often in a row the oldest segment has timed out.
    pub(crate) retransmits: u8,
    /// How many keepalives in a row are unanswered.
    keepalives: u8,
    _options: [u8; 4],
    retransmit_timeout_us: u32,
    _ack_timeout_and_sizes: [u32; 3],
    pub(crate) unacknowledged_segments: u32,
    _counts_and_times: [u32; 10],
    round_trip_us: u32,
    _congestion: [u32; 12],
    pub(crate) bytes_acknowledged: u64,
    pub(crate) bytes_received: u64,
    _segments_out: u32,
    /// Keepalives and bare acknowledgements included.
    pub(crate) segments_in: u32,
    pub(crate) bytes_unsent: u32,
    _least_round_trip: u32,
}

const _: () = assert!(size_of::<TcpInfo>() == 152);

impl TcpInfo {
    pub(super) fn of(socket: BorrowedFd<'_>) -> Option<Self> {
        let mut info = Self::default();
        let len = get_option(socket, libc::IPPROTO_TCP, libc::TCP_INFO, &mut info).ok()?;
        if len == size_of::<Self>() { Some(info) } else { None }
    }

    /// Whether it has a connection that can still carry output.
    pub(super) fn can_send(&self) -> bool {
        const SYN_SENT: u8 = 2;
        const CLOSE: u8 = 7;
        const LISTEN: u8 = 10;
        !matches!(self.state, SYN_SENT | CLOSE | LISTEN)
    }

    /// It doubles with each retransmission in a row.
    pub(crate) fn retransmit_timeout(&self) -> Duration {
        Duration::from_micros(self.retransmit_timeout_us.into())
    }

    /// Whether two tries in a row have gone unanswered.
    pub(crate) fn is_stalled(&self) -> bool {
        self.retransmits >= 2 || self.keepalives > 2
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Protocol {
    Tcp,
    /// With a peer that lacks it, it falls back to TCP.
    Multipath,
}

impl Socket {
    fn new(
        family: AddressFamily,
        kind: SocketType,
        protocol: Option<net::Protocol>,
    ) -> io::Result<Self> {
        Fd::open(|| net::socket_with(family, kind, FLAGS, protocol)).map(Self)
    }

    /// For questions to the kernel. `None` is the protocol for routes.
    pub(super) fn netlink(protocol: Option<net::Protocol>) -> io::Result<Self> {
        Self::new(AddressFamily::NETLINK, SocketType::RAW, protocol)
    }

    /// Listens on an abstract name, which the kernel frees when the process dies.
    pub(crate) fn listen_local(name: &str) -> io::Result<Self> {
        let socket = Self::new(AddressFamily::UNIX, SocketType::SEQPACKET, None)?;
        net::bind(&socket, &SocketAddrUnix::new_abstract_name(name.as_bytes())?)?;
        net::listen(&socket, LONGEST_BACKLOG)?;
        Ok(socket)
    }

    pub(crate) fn connect_local(name: &str) -> io::Result<Self> {
        let socket = Self::new(AddressFamily::UNIX, SocketType::SEQPACKET, None)?;
        net::connect(&socket, &SocketAddrUnix::new_abstract_name(name.as_bytes())?)?;
        Ok(socket)
    }

    pub(crate) fn tcp(ip: IpAddr, protocol: Protocol) -> io::Result<Self> {
        let family = if ip.is_ipv4() { AddressFamily::INET } else { AddressFamily::INET6 };
        let protocol = match protocol {
            Protocol::Tcp => ipproto::TCP,
            Protocol::Multipath => ipproto::MPTCP,
        };
        Self::new(family, SocketType::STREAM, Some(protocol))
    }

    pub(crate) fn protocol(&self) -> Protocol {
        match sockopt::socket_protocol(self) {
            Ok(Some(ipproto::MPTCP)) => Protocol::Multipath,
            _ => Protocol::Tcp,
        }
    }

    /// Listens on a port that the user's other processes may share.
    pub(crate) fn listen_tcp(address: SocketAddr, protocol: Protocol) -> io::Result<Self> {
        let socket = Self::bind_tcp(address, protocol)?;
        net::listen(&socket, LONGEST_BACKLOG)?;
        Ok(socket)
    }

    pub(crate) fn bind_tcp(address: SocketAddr, protocol: Protocol) -> io::Result<Self> {
        let socket = Self::tcp(address.ip(), protocol)?;
        sockopt::set_socket_reuseaddr(&socket, true)?;
        sockopt::set_socket_reuseport(&socket, true)?;
        if address.is_ipv6() {
            sockopt::set_ipv6_v6only(&socket, false)?;
        }
        net::bind(&socket, &address)?;
        Ok(socket)
    }

    /// Has the kernel deal the port's connections at random among its first `places` listeners. For
    /// a place that has no listener, it goes by a hash of the two addresses, as usual.
    pub(crate) fn deal_at_random(&self, places: u32) -> io::Result<()> {
        use libc::{BPF_A, BPF_ABS, BPF_ALU, BPF_LD, BPF_MOD, BPF_RET, BPF_W};
        use nix::sys::socket::{setsockopt, sockopt::AttachReusePortCbpf};
        let step = |code: u32, k| libc::sock_filter { code: code as u16, jt: 0, jf: 0, k };
        let mut steps = [
            step(BPF_LD | BPF_W | BPF_ABS, (libc::SKF_AD_OFF + libc::SKF_AD_RANDOM) as u32),
            step(BPF_ALU | BPF_MOD, places),
            step(BPF_RET | BPF_A, 0),
        ];
        let program = libc::sock_fprog { len: steps.len() as u16, filter: steps.as_mut_ptr() };
        Ok(setsockopt(self, AttachReusePortCbpf, &program)?)
    }

    pub(crate) fn reset_on_close(&self) {
        let _ = sockopt::set_socket_linger(self, Some(Duration::ZERO));
    }

    /// For the options that rustix lacks.
    fn set_option(&self, level: libc::c_int, name: libc::c_int, value: libc::c_int) {
        // SAFETY: the kernel reads one int.
        unsafe { libc::setsockopt(self.as_raw_fd(), level, name, (&raw const value).cast(), 4) };
    }

    /// Starts to connect. A later failure shows as an error from the first read.
    pub(crate) fn connect_tcp(
        to: SocketAddr,
        from: Option<SocketAddr>,
        protocol: Protocol,
    ) -> io::Result<Self> {
        let socket = Self::tcp(to.ip(), protocol)?;
        socket.tune_tcp()?;
        if let Some(mut from) = from {
            from.set_port(0);
            socket.set_option(libc::IPPROTO_IP, libc::IP_BIND_ADDRESS_NO_PORT, 1);
            net::bind(&socket, &from)?;
        }
        match net::connect(&socket, &to) {
            // An ICMP error that comes back within the call is only noted, and causes no event.
            Err(Errno::INPROGRESS) => sockopt::socket_error(&socket)??,
            result => result?,
        }
        Ok(socket)
    }

    /// Turns Nagle's delay off, and has keepalive notice a dead host in 9 s.
    pub(crate) fn tune_tcp(&self) -> io::Result<()> {
        sockopt::set_tcp_nodelay(self, true)?;
        sockopt::set_socket_keepalive(self, true)?;
        sockopt::set_tcp_keepidle(self, Duration::from_secs(3))?;
        sockopt::set_tcp_keepintvl(self, Duration::from_secs(1))?;
        Ok(sockopt::set_tcp_keepcnt(self, 6)?)
    }

    pub(crate) fn congestion_control(&self) -> Option<String> {
        sockopt::tcp_congestion(self).ok()
    }

    /// A route may lock its choice, which then stays.
    pub(crate) fn set_congestion_control(&self, name: &str) {
        let _ = sockopt::set_tcp_congestion(self, name);
    }

    /// Keepalive then still asks every 3 s, but ends a subflow only after 6 minutes.
    pub(crate) fn prolong_keepalive(&self) {
        let _ = sockopt::set_tcp_keepintvl(self, Duration::from_secs(3));
        let _ = sockopt::set_tcp_keepcnt(self, 127);
    }

    #[cfg(feature = "verbs")]
    pub(crate) fn stop_keepalive(&self) {
        let _ = sockopt::set_socket_keepalive(self, false);
    }

    pub(crate) fn accept(&self) -> io::Result<Self> {
        Fd::open(|| net::accept_with(self, FLAGS)).map(Self)
    }

    pub(crate) fn credentials(&self) -> io::Result<Credentials> {
        let mut peer = Credentials::new_zeroed();
        get_option(self.as_fd(), libc::SOL_SOCKET, libc::SO_PEERCRED, &mut peer)?;
        Ok(peer)
    }

    /// Whether the other end of a Unix socket belongs to our user.
    pub(crate) fn is_own_user(&self) -> bool {
        self.credentials().is_ok_and(|peer| peer.user == super::user_id())
    }

    pub(crate) fn local_ip(&self) -> Option<IpAddr> {
        Some(self.local_address()?.ip())
    }

    pub(crate) fn local_address(&self) -> Option<SocketAddr> {
        net::getsockname(self).ok()?.try_into().ok().map(canonical)
    }

    pub(crate) fn peer_address(&self) -> Option<SocketAddr> {
        net::getpeername(self).ok()??.try_into().ok().map(canonical)
    }

    pub(crate) fn send(&self, bytes: &[u8]) -> io::Result<usize> {
        Ok(net::send(self.0.checked()?, bytes, SendFlags::NOSIGNAL)?)
    }

    pub(crate) fn receive(&self, bytes: &mut [u8]) -> io::Result<usize> {
        Ok(net::recv(self, bytes, RecvFlags::empty())?.0)
    }

    /// Sends a message with a copy of an fd.
    pub(crate) fn send_with(&self, bytes: &[u8], fd: &impl AsFd) -> io::Result<usize> {
        let (fds, mut room) = ([fd.as_fd()], ROOM_FOR_ONE_FD);
        let mut rights = SendAncillaryBuffer::new(&mut room);
        rights.push(SendAncillaryMessage::ScmRights(&fds));
        let bytes = [IoSlice::new(bytes)];
        Ok(net::sendmsg(self.0.checked()?, &bytes, &mut rights, SendFlags::NOSIGNAL)?)
    }

    /// Receives a message, and its fd if it has one and this process has room for it. Any further
    /// fds are closed.
    pub(crate) fn receive_with(&self, bytes: &mut [u8]) -> io::Result<(usize, Option<Fd>)> {
        Fd::receive(|| {
            let (mut bytes, mut room) = ([IoSliceMut::new(bytes)], ROOM_FOR_ONE_FD);
            let mut rights = RecvAncillaryBuffer::new(&mut room);
            let message = net::recvmsg(self, &mut bytes, &mut rights, RecvFlags::CMSG_CLOEXEC)?;
            let fd = match rights.drain().next() {
                Some(RecvAncillaryMessage::ScmRights(mut fds)) => fds.next(),
                _ => None,
            };
            Ok((message.bytes, fd))
        })
    }

    /// The kernel checks the addresses, so this cannot fault. The program's buffers go through the C
    /// library, where AddressSanitizer checks them, and are never made into slices.
    pub(crate) fn send_spans(&self, spans: &[Span]) -> io::Result<usize> {
        let fd = self.0.checked()?.as_raw_fd();
        // SAFETY: the kernel only reads the message and what it points to.
        counted(|| unsafe { libc::sendmsg(fd, &message_of(spans), libc::MSG_NOSIGNAL) })
    }

    /// # Safety
    /// The spans may be written. If there is only one, nobody else uses it meanwhile.
    pub(crate) unsafe fn receive_spans(&self, spans: &[Span]) -> io::Result<usize> {
        // This is what a poll does, and `recv` is quicker than `recvmsg`.
        if let &[span] = spans {
            let start = span.pointer().cast::<MaybeUninit<u8>>();
            // SAFETY: as the caller promises.
            let room = unsafe { std::slice::from_raw_parts_mut(start, span.len) };
            return Ok(net::recv(self, room, RecvFlags::empty())?.1);
        }
        // SAFETY: as the caller promises.
        counted(|| unsafe { libc::recvmsg(self.as_raw_fd(), &mut message_of(spans), 0) })
    }

    /// Whether the peer has closed its end, or died.
    pub(crate) fn has_hung_up(&self) -> bool {
        self.has_event(PollFlags::RDHUP, Duration::ZERO)
    }

    /// Sleeps until there is input, for at most `milliseconds`.
    pub(crate) fn await_input(&self, milliseconds: u16) -> bool {
        self.has_event(PollFlags::IN, Duration::from_millis(milliseconds.into()))
    }

    fn has_event(&self, events: PollFlags, timeout: Duration) -> bool {
        poll(&mut [PollFd::new(self, events)], Some(&timespec(timeout))) == Ok(1)
    }

    /// Tells the peer that nothing more will come, whoever else still holds the socket.
    pub(crate) fn end_output(&self) {
        if let Ok(fd) = self.0.checked() {
            let _ = net::shutdown(fd, net::Shutdown::Write);
        }
    }

    /// TCP: how many bytes the kernel has accepted and not yet sent.
    pub(crate) fn unsent(&self) -> usize {
        queued(self.as_fd(), libc::SIOCOUTQNSD as _)
    }

    /// TCP: how many bytes the kernel has accepted and the peer has not acknowledged.
    pub(crate) fn unacknowledged(&self) -> usize {
        queued(self.as_fd(), libc::TIOCOUTQ)
    }

    /// TCP: counts as writable only once nothing is unsent, or again as usual.
    pub(crate) fn writable_when_sent(&self, on: bool) {
        self.set_option(libc::IPPROTO_TCP, libc::TCP_NOTSENT_LOWAT, libc::c_int::from(on));
    }

    /// TCP: the smoothed round-trip time, or zero if it is not known.
    pub(crate) fn round_trip(&self) -> Duration {
        Duration::from_micros(self.tcp_info().map_or(0, |info| info.round_trip_us).into())
    }

    pub(crate) fn tcp_info(&self) -> Option<TcpInfo> {
        TcpInfo::of(self.as_fd())
    }
}

impl From<Fd> for Socket {
    fn from(fd: Fd) -> Self {
        Self(fd)
    }
}

impl AsFd for Socket {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

impl AsRawFd for Socket {
    fn as_raw_fd(&self) -> RawFd {
        self.0.as_raw_fd()
    }
}

pub(crate) fn would_block(error: &io::Error) -> bool {
    matches!(error.kind(), io::ErrorKind::WouldBlock | io::ErrorKind::Interrupted)
}

/// Whether the process or the system has run out of something.
pub(crate) fn is_exhaustion(error: &io::Error) -> bool {
    matches!(
        error.raw_os_error(),
        Some(libc::EMFILE | libc::ENFILE | libc::ENOMEM | libc::ENOBUFS | libc::ENOSPC)
    )
}

/// Whether closing an fd would help.
pub(crate) fn is_out_of_fds(error: &io::Error) -> bool {
    matches!(error.raw_os_error(), Some(libc::EMFILE | libc::ENFILE))
}

/// Whether the user has too many fds in flight between processes, which passes by itself.
pub(crate) fn is_congestion(error: &io::Error) -> bool {
    error.raw_os_error() == Some(libc::ETOOMANYREFS)
}

/// For each socket, whether a read would give something: input, its end, or an error.
pub(crate) fn with_input<'a>(sockets: impl Iterator<Item = &'a Socket>) -> Vec<bool> {
    let mut fds: Vec<_> = sockets.map(|it| PollFd::new(it, PollFlags::IN)).collect();
    let is_known = fds.is_empty() || poll(&mut fds, Some(&timespec(Duration::ZERO))).is_ok();
    fds.iter().map(|fd| !is_known || !fd.revents().is_empty()).collect()
}

/// One form for each address: IPv4 is not mapped to IPv6, and only a link-local one has a zone.
pub(crate) fn canonical(address: SocketAddr) -> SocketAddr {
    match address {
        SocketAddr::V6(mut zoned) if zoned.ip().is_unicast_link_local() => {
            zoned.set_flowinfo(0);
            zoned.into()
        }
        _ => SocketAddr::new(address.ip().to_canonical(), address.port()),
    }
}

/// Reads an option that rustix lacks, and says how many bytes the kernel has written.
pub(super) fn get_option<T: FromBytes>(
    socket: BorrowedFd<'_>,
    level: libc::c_int,
    name: libc::c_int,
    value: &mut T,
) -> io::Result<usize> {
    let (start, mut len) = (std::ptr::from_mut(value).cast(), size_of::<T>() as libc::socklen_t);
    // SAFETY: the kernel writes at most `len` bytes, and any bytes are a `T`.
    match unsafe { libc::getsockopt(socket.as_raw_fd(), level, name, start, &mut len) } {
        0 => Ok(len as usize),
        _ => Err(io::Error::last_os_error()),
    }
}

pub(super) fn queued(socket: BorrowedFd<'_>, request: libc::Ioctl) -> usize {
    let mut count: libc::c_int = 0;
    // SAFETY: the requests for a socket's queues write one int.
    unsafe { libc::ioctl(socket.as_raw_fd(), request, &raw mut count) };
    count.max(0) as usize
}

fn message_of(spans: &[Span]) -> libc::msghdr {
    // SAFETY: all-zero is valid for this C structure.
    let mut message: libc::msghdr = unsafe { zeroed() };
    message.msg_iov = spans.as_ptr().cast_mut().cast();
    message.msg_iovlen = spans.len() as _;
    message
}

fn counted(call: impl FnOnce() -> isize) -> io::Result<usize> {
    uncancelled(|| usize::try_from(call()).map_err(|_| io::Error::last_os_error()))
}
