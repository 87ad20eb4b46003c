//! Non-blocking, close-on-exec sockets that never raise SIGPIPE: TCP, abstract Unix sockets, and
//! netlink.

use std::io::{self, IoSlice};
use std::mem::zeroed;
use std::net::{IpAddr, SocketAddr};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd, OwnedFd, RawFd};
use std::time::Duration;

use nix::errno::Errno;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::socket::{
    self as sys, AddressFamily, Backlog, ControlMessage, MsgFlags, SockFlag, SockProtocol,
    SockType, SockaddrStorage, UnixAddr, getsockopt, setsockopt, sockopt,
};
use zerocopy::FromBytes;

use super::caller::uncancelled;
use super::fork::Fd;
use super::span::Span;

#[derive(Debug)]
pub(crate) struct Socket(Fd);

/// Who the kernel says is at the other end of a Unix socket.
pub(crate) struct Credentials {
    pub(crate) user: u32,
    /// 0 if the process is in another PID namespace.
    pub(crate) pid: i32,
}

/// A probe has a low hop limit, by which a listener can tell it. An ordinary user may not attach a
/// filter to a TCP socket on every kernel, but may ask for a least hop limit.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) enum Syn {
    #[default]
    Plain,
    Probe,
}

/// Linux starts other packets at 64, so they arrive with more than this over any path of this length.
const PROBE_HOPS: libc::c_int = 30;

/// The start of the kernel's `struct tcp_info`. glibc's copy ends too early.
#[derive(Clone, Copy, Default, FromBytes)]
#[repr(C)]
pub(crate) struct TcpInfo {
    state: u8,
    _congestion_state: u8,
    /// How often in a row the oldest segment has timed out.
    pub(crate) retransmits: u8,
    /// How many keepalive probes are unanswered.
    probes: u8,
    _options: [u8; 4],
    retransmit_timeout_us: u32,
    _ack_timeout_and_sizes: [u32; 3],
    /// Of a listener: the connections that wait to be accepted. Otherwise, unacknowledged segments.
    pub(crate) backlog: u32,
    _counts_and_times: [u32; 10],
    round_trip_us: u32,
    _congestion: [u32; 12],
    pub(crate) bytes_acknowledged: u64,
    pub(crate) bytes_received: u64,
    _segments_out: u32,
    /// Probes and bare acknowledgements included.
    pub(crate) segments_in: u32,
    pub(crate) bytes_unsent: u32,
    _least_round_trip: u32,
}

const _: () = assert!(size_of::<TcpInfo>() == 152);

impl TcpInfo {
    pub(super) fn of(socket: BorrowedFd<'_>) -> Option<Self> {
        let mut info = Self::default();
        let mut len = size_of_val(&info) as libc::socklen_t;
        let (fd, start) = (socket.as_raw_fd(), (&raw mut info).cast());
        // SAFETY: the kernel writes at most `len` bytes.
        let status =
            unsafe { libc::getsockopt(fd, libc::IPPROTO_TCP, libc::TCP_INFO, start, &mut len) };
        (status == 0 && len as usize == size_of_val(&info)).then_some(info)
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
        self.retransmits >= 2 || self.probes > 2
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Protocol {
    Tcp,
    /// With a peer that lacks it, it falls back to TCP. It has no hop limits and no steering.
    Multipath,
}

impl Socket {
    fn new(family: AddressFamily, kind: SockType) -> io::Result<Self> {
        let flags = SockFlag::SOCK_CLOEXEC | SockFlag::SOCK_NONBLOCK;
        Fd::open(|| sys::socket(family, kind, flags, None)).map(Self)
    }

    /// For questions to the kernel.
    pub(super) fn netlink(protocol: SockProtocol) -> io::Result<Self> {
        let flags = SockFlag::SOCK_CLOEXEC | SockFlag::SOCK_NONBLOCK;
        Fd::open(|| sys::socket(AddressFamily::Netlink, SockType::Raw, flags, protocol)).map(Self)
    }

    /// Listens on an abstract name, which the kernel frees when the process dies.
    pub(crate) fn listen_local(name: &str) -> io::Result<Self> {
        let socket = Self::new(AddressFamily::Unix, SockType::SeqPacket)?;
        sys::bind(socket.raw(), &UnixAddr::new_abstract(name.as_bytes())?)?;
        sys::listen(&socket, Backlog::MAXALLOWABLE)?;
        Ok(socket)
    }

    pub(crate) fn connect_local(name: &str) -> io::Result<Self> {
        let socket = Self::new(AddressFamily::Unix, SockType::SeqPacket)?;
        sys::connect(socket.raw(), &UnixAddr::new_abstract(name.as_bytes())?)?;
        Ok(socket)
    }

    pub(crate) fn tcp(ip: IpAddr, protocol: Protocol) -> io::Result<Self> {
        let family = if ip.is_ipv4() { libc::AF_INET } else { libc::AF_INET6 };
        let kind = libc::SOCK_STREAM | libc::SOCK_CLOEXEC | libc::SOCK_NONBLOCK;
        let protocol = if protocol == Protocol::Multipath { libc::IPPROTO_MPTCP } else { 0 };
        // SAFETY: the descriptor is new, and nobody else owns it.
        let open = || unsafe {
            Errno::result(libc::socket(family, kind, protocol)).map(|fd| OwnedFd::from_raw_fd(fd))
        };
        Fd::open(open).map(Self)
    }

    pub(crate) fn protocol(&self) -> Protocol {
        let (mut number, mut len) = (0, 4);
        // SAFETY: the kernel writes one int.
        unsafe {
            libc::getsockopt(
                self.raw(),
                libc::SOL_SOCKET,
                libc::SO_PROTOCOL,
                (&raw mut number).cast(),
                &mut len,
            )
        };
        if number == libc::IPPROTO_MPTCP { Protocol::Multipath } else { Protocol::Tcp }
    }

    /// Listens on a port that the user's other processes may share.
    pub(crate) fn listen_tcp(address: SocketAddr, protocol: Protocol) -> io::Result<Self> {
        let socket = Self::bind_tcp(address, protocol)?;
        sys::listen(&socket, Backlog::MAXALLOWABLE)?;
        Ok(socket)
    }

    pub(crate) fn bind_tcp(address: SocketAddr, protocol: Protocol) -> io::Result<Self> {
        let socket = Self::tcp(address.ip(), protocol)?;
        setsockopt(&socket, sockopt::ReuseAddr, &true)?;
        setsockopt(&socket, sockopt::ReusePort, &true)?;
        if address.is_ipv6() {
            setsockopt(&socket, sockopt::Ipv6V6Only, &false)?;
        }
        sys::bind(socket.raw(), &SockaddrStorage::from(address))?;
        Ok(socket)
    }

    /// Gives three in four of the port's connections at this address to the socket in this place,
    /// counted in the order of listening. That socket's process may be stopped later, so the rest,
    /// and all probes, are dealt among all as usual. So is everything, if there is no such place.
    pub(crate) fn steer_port(&self, place: u32) -> io::Result<()> {
        use libc::{BPF_ABS, BPF_B, BPF_JA, BPF_JGT, BPF_JMP, BPF_JSET, BPF_LD, BPF_RET, BPF_W};
        const IP: u32 = libc::SKF_NET_OFF as u32;
        const RANDOM: u32 = (libc::SKF_AD_OFF + libc::SKF_AD_RANDOM) as u32;
        let step = |code: u32, jt, jf, k| libc::sock_filter { code: code as u16, jt, jf, k };
        let load = |size, at| step(BPF_LD | size | BPF_ABS, 0, 0, at);
        let mut steps = [
            // The hop limit, whose place depends on the IP version.
            load(BPF_B, IP),
            step(BPF_JMP | BPF_JSET, 2, 0, 0x20),
            load(BPF_B, IP + 8),
            step(BPF_JMP | BPF_JA, 0, 0, 1),
            load(BPF_B, IP + 7),
            step(BPF_JMP | BPF_JGT, 0, 3, PROBE_HOPS as u32),
            load(BPF_W, RANDOM),
            step(BPF_JMP | BPF_JSET, 0, 1, 0b11),
            step(BPF_RET, 0, 0, place),
            step(BPF_RET, 0, 0, u32::MAX),
        ];
        let program = libc::sock_fprog { len: steps.len() as u16, filter: steps.as_mut_ptr() };
        Ok(setsockopt(self, sockopt::AttachReusePortCbpf, &program)?)
    }

    /// Undoes `steer_port`, whoever called it.
    pub(crate) fn stop_steering(&self) {
        const SO_DETACH_REUSEPORT_BPF: libc::c_int = 68;
        self.set_option(libc::SOL_SOCKET, SO_DETACH_REUSEPORT_BPF, 0);
    }

    /// Has a listener ignore probes, or no longer. Its connections inherit this.
    pub(crate) fn drop_probes(&self, on: bool) {
        let least = if on { PROBE_HOPS + 1 } else { 0 };
        self.set_option(libc::IPPROTO_IP, libc::IP_MINTTL, least);
        self.set_option(libc::IPPROTO_IPV6, libc::IPV6_MINHOPCOUNT, least);
    }

    /// Gives a probe the usual hop limit again.
    pub(crate) fn end_probe(&self) {
        self.set_hop_limit(-1);
    }

    fn set_hop_limit(&self, hops: libc::c_int) {
        self.set_option(libc::IPPROTO_IP, libc::IP_TTL, hops);
        self.set_option(libc::IPPROTO_IPV6, libc::IPV6_UNICAST_HOPS, hops);
    }

    pub(crate) fn reset_on_close(&self) {
        let _ = setsockopt(self, sockopt::Linger, &libc::linger { l_onoff: 1, l_linger: 0 });
    }

    fn set_option(&self, level: libc::c_int, name: libc::c_int, value: libc::c_int) {
        // SAFETY: the kernel reads one int.
        unsafe { libc::setsockopt(self.raw(), level, name, (&raw const value).cast(), 4) };
    }

    /// Starts to connect. A later failure shows as an error from the first read.
    pub(crate) fn connect_tcp(
        to: SocketAddr,
        from: Option<SocketAddr>,
        syn: Syn,
        protocol: Protocol,
    ) -> io::Result<Self> {
        let socket = Self::tcp(to.ip(), protocol)?;
        if syn == Syn::Probe {
            socket.set_hop_limit(PROBE_HOPS);
        }
        socket.tune_tcp()?;
        if let Some(mut from) = from {
            from.set_port(0);
            setsockopt(&socket, sockopt::IpBindAddressNoPort, &true)?;
            sys::bind(socket.raw(), &SockaddrStorage::from(from))?;
        }
        match sys::connect(socket.raw(), &SockaddrStorage::from(to)) {
            Ok(()) => Ok(socket),
            // An ICMP error that comes back within the call is only noted, and causes no event.
            Err(Errno::EINPROGRESS) => match sys::getsockopt(&socket, sockopt::SocketError)? {
                0 => Ok(socket),
                code => Err(io::Error::from_raw_os_error(code)),
            },
            Err(error) => Err(error.into()),
        }
    }

    /// Turns Nagle's delay off, and has keepalive notice a dead host in 9 s.
    pub(crate) fn tune_tcp(&self) -> io::Result<()> {
        setsockopt(self, sockopt::TcpNoDelay, &true)?;
        setsockopt(self, sockopt::KeepAlive, &true)?;
        setsockopt(self, sockopt::TcpKeepIdle, &3)?;
        setsockopt(self, sockopt::TcpKeepInterval, &1)?;
        Ok(setsockopt(self, sockopt::TcpKeepCount, &6)?)
    }

    /// Keepalive then still probes every 3 s, but ends a subflow only after 6 minutes.
    pub(crate) fn prolong_keepalive(&self) {
        let _ = setsockopt(self, sockopt::TcpKeepInterval, &3);
        let _ = setsockopt(self, sockopt::TcpKeepCount, &127);
    }

    #[cfg(feature = "verbs")]
    pub(crate) fn stop_keepalive(&self) {
        let _ = setsockopt(self, sockopt::KeepAlive, &false);
    }

    pub(crate) fn accept(&self) -> io::Result<Self> {
        let flags = SockFlag::SOCK_CLOEXEC | SockFlag::SOCK_NONBLOCK;
        // SAFETY: the descriptor is new, and nobody else owns it.
        Fd::open(|| sys::accept4(self.raw(), flags).map(|fd| unsafe { OwnedFd::from_raw_fd(fd) }))
            .map(Self)
    }

    pub(crate) fn credentials(&self) -> io::Result<Credentials> {
        let peer = getsockopt(self, sockopt::PeerCredentials)?;
        Ok(Credentials { user: peer.uid(), pid: peer.pid() })
    }

    /// Whether the other end of a Unix socket belongs to our user.
    pub(crate) fn is_own_user(&self) -> bool {
        self.credentials().is_ok_and(|peer| peer.user == super::user_id())
    }

    pub(crate) fn local_ip(&self) -> Option<IpAddr> {
        address_of(&sys::getsockname(self.raw()).ok()?).map(|address| address.ip())
    }

    pub(crate) fn peer_address(&self) -> Option<SocketAddr> {
        address_of(&sys::getpeername(self.raw()).ok()?)
    }

    pub(crate) fn send(&self, bytes: &[u8]) -> io::Result<usize> {
        self.0.check();
        // SAFETY: the kernel only reads the bytes.
        unsafe { self.transfer(libc::SYS_sendto, Span::of(bytes), libc::MSG_NOSIGNAL) }
    }

    /// `send` or `recv`. The C library's are cancellation points, and making them none costs a short
    /// message on TCP a twentieth of its time.
    ///
    /// # Safety
    /// The call may use the bytes.
    unsafe fn transfer(&self, call: libc::c_long, bytes: Span, flags: i32) -> io::Result<usize> {
        let [fd, flags] = [self.raw(), flags].map(libc::c_long::from);
        // SAFETY: as the caller promises. There is no address.
        let count =
            unsafe { libc::syscall(call, fd, bytes.pointer(), bytes.len, flags, 0_usize, 0_usize) };
        usize::try_from(count).map_err(|_| io::Error::last_os_error())
    }

    pub(crate) fn receive(&self, bytes: &mut [u8]) -> io::Result<usize> {
        Ok(uncancelled(|| sys::recv(self.raw(), bytes, MsgFlags::empty()))?)
    }

    /// Sends a message with a copy of a descriptor.
    pub(crate) fn send_with(&self, bytes: &[u8], fd: &impl AsFd) -> io::Result<usize> {
        self.0.check();
        let fds = [fd.as_fd().as_raw_fd()];
        let rights = [ControlMessage::ScmRights(&fds)];
        let (bytes, flags) = ([IoSlice::new(bytes)], MsgFlags::MSG_NOSIGNAL);
        Ok(uncancelled(|| sys::sendmsg::<()>(self.raw(), &bytes, &rights, flags, None))?)
    }

    /// Receives a message, and its descriptor if it has one and this process has room for it.
    pub(crate) fn receive_with(&self, bytes: &mut [u8]) -> io::Result<(usize, Option<Fd>)> {
        #[repr(C)]
        struct Rights(libc::cmsghdr, RawFd);
        Fd::receive(|| {
            // SAFETY: all-zero is valid for this C structure.
            let mut rights: Rights = unsafe { zeroed() };
            let spans = [Span::of_mut(bytes)];
            let mut message = message_of(&spans);
            message.msg_control = (&raw mut rights).cast();
            // Room for exactly one: the kernel drops any others.
            message.msg_controllen = (size_of::<libc::cmsghdr>() + size_of::<RawFd>()) as _;
            // SAFETY: the message points to `bytes` and `rights`, with their true sizes.
            let count = counted(|| unsafe {
                libc::recvmsg(self.raw(), &mut message, libc::MSG_CMSG_CLOEXEC)
            })?;
            let brought = message.msg_controllen > size_of::<libc::cmsghdr>() as _
                && (rights.0.cmsg_level, rights.0.cmsg_type)
                    == (libc::SOL_SOCKET, libc::SCM_RIGHTS);
            // SAFETY: the kernel has just installed this descriptor for us.
            Ok((count, brought.then(|| unsafe { OwnedFd::from_raw_fd(rights.1) })))
        })
    }

    /// The kernel checks the addresses, so this cannot fault.
    pub(crate) fn send_spans(&self, spans: &[Span]) -> io::Result<usize> {
        self.0.check();
        // SAFETY: the kernel only reads the message and what it points to.
        counted(|| unsafe { libc::sendmsg(self.raw(), &message_of(spans), libc::MSG_NOSIGNAL) })
    }

    /// # Safety
    /// The spans may be written.
    pub(crate) unsafe fn receive_spans(&self, spans: &[Span]) -> io::Result<usize> {
        // SAFETY: as the caller promises.
        unsafe {
            match spans {
                // The kernel then has no list to copy in, which a poll would pay for each time.
                &[span] => self.transfer(libc::SYS_recvfrom, span, 0),
                _ => counted(|| libc::recvmsg(self.raw(), &mut message_of(spans), 0)),
            }
        }
    }

    /// Whether the peer has closed its end, or died.
    pub(crate) fn has_hung_up(&self) -> bool {
        let mut fds = [PollFd::new(self.as_fd(), PollFlags::from_bits_retain(libc::POLLRDHUP))];
        uncancelled(|| poll(&mut fds, PollTimeout::ZERO)).is_ok_and(|ready| ready > 0)
    }

    /// Sleeps until there is input, for at most `milliseconds`.
    pub(crate) fn await_input(&self, milliseconds: u16) -> bool {
        uncancelled(|| poll(&mut [PollFd::new(self.as_fd(), PollFlags::POLLIN)], milliseconds))
            .is_ok_and(|ready| ready > 0)
    }

    /// Tells the peer that nothing more will come, whoever else still holds the socket.
    pub(crate) fn end_output(&self) {
        self.0.check();
        let _ = sys::shutdown(self.raw(), sys::Shutdown::Write);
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

    fn raw(&self) -> RawFd {
        self.0.as_raw_fd()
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

/// Whether closing a descriptor would help.
pub(crate) fn is_out_of_descriptors(error: &io::Error) -> bool {
    matches!(error.raw_os_error(), Some(libc::EMFILE | libc::ENFILE))
}

/// Whether the user has too many descriptors in flight between processes, which passes by itself.
pub(crate) fn is_congestion(error: &io::Error) -> bool {
    error.raw_os_error() == Some(libc::ETOOMANYREFS)
}

/// For each socket, whether a read would give something: input, its end, or an error.
pub(crate) fn with_input<'a>(sockets: impl Iterator<Item = &'a Socket>) -> Vec<bool> {
    let mut fds: Vec<_> = sockets.map(|it| PollFd::new(it.as_fd(), PollFlags::POLLIN)).collect();
    let is_known = fds.is_empty() || uncancelled(|| poll(&mut fds, PollTimeout::ZERO)).is_ok();
    fds.iter().map(|fd| !is_known || fd.any() != Some(false)).collect()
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

pub(super) fn address_of(address: &SockaddrStorage) -> Option<SocketAddr> {
    let v4 = address.as_sockaddr_in().map(|&address| address.into());
    v4.or_else(|| address.as_sockaddr_in6().map(|&address| canonical(address.into())))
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
