//! The times and limits of connection set-up, each with its reason.

use std::time::Duration;

const fn ms(count: u64) -> Duration {
    Duration::from_millis(count)
}

// How long each end waits for the other

/// The longest that a request is held for a waiter to come. Programs start clients and servers
/// together, and many do not retry.
pub(super) const HOLD: Duration = ms(1000);

/// How long past its hold a client waits for a host that is up. It covers an overloaded machine,
/// stopped processes on the port, and TCP's retransmissions after a link was down for a second.
pub(super) const OVERLOAD_SLACK: Duration = ms(3000);

/// The longest that a TCP client may take to name its waiter, and again to prove its key.
pub(super) const AUTHENTICATION: Duration = ms(5000);

/// The longest that an accept waits for the client to confirm.
pub(super) const CONFIRMATION: Duration = ms(10_000);

/// A host is unreachable only once it has been for this long, as links drop and come back.
pub(super) const OUTAGE: Duration = ms(2500);

/// The ports of ranks that start late refuse for a while. Beyond this, a firewall is worth a warning.
pub(super) const REFUSED_WARNING: Duration = ms(10_000);

// Pauses before another try, where no event tells us of a change

/// For what is due at any moment, such as room for an fd in flight.
pub(super) const POLL: Duration = ms(1);

/// For what passes within moments, such as a name that one process leaves for another to take.
pub(super) const QUICK_RETRY: Duration = ms(2);

/// For what may take a while, and a program is waiting for.
pub(super) const RETRY: Duration = ms(50);

/// For what may last for good, such as a port that another program holds. Back-offs end here.
pub(super) const SLOW_RETRY: Duration = ms(1000);

/// How long we trust what we have found out, such as the host's addresses or that a peer is alive.
pub(super) const CACHE_LIFE: Duration = ms(1000);

// Rendezvous on one host

/// A binding outlasts its last waiter by this long, so that a program which waits in a loop loses
/// no request in between. A request is held at least as long.
pub(super) const BINDING_LINGER: Duration = ms(30);

/// A peer on this host that comes later finds our binding, so looking for it is a safety net. A
/// full mesh has tens of thousands of such requests, and quick retries starve the late ranks.
pub(super) const LOCAL_PEER_RETRY: Duration = ms(5000);

/// A client that finds no binding on its host asks the port after this long, in case the waiter is
/// another user. Later tries are as far apart as the request is old.
pub(super) const PORT_FALLBACK: Duration = ms(100);

// Admission at the port

/// The most connections that one turn of the progress thread accepts from a socket.
pub(super) const ACCEPTS_PER_TURN: usize = 128;

/// How many clients may be connected that have not proved their key. Each that does makes room for
/// `ADMISSION_GROWTH` more, so that a real storm is greeted at once and a flood is not.
pub(super) const UNAUTHENTICATED: usize = 128;
pub(super) const ADMISSION_GROWTH: usize = 4;
pub(super) const MOST_UNAUTHENTICATED: usize = 4096;

/// A client that has taken this long, and three round trips, may be dropped to make room.
pub(super) const EVICTION_GRACE: Duration = ms(300);

/// Anyone can provoke some warnings, and must not fill the log that way.
pub(super) const PROVOKED_WARNINGS: usize = 32;

// Dialling another host

/// How many handshakes a process starts at once with one host. With those that are ending, that
/// stays under `UNAUTHENTICATED`.
pub(super) const WINDOW: usize = 48;

/// The longest that a process which runs is expected to take over a step of the handshake, besides
/// the round trips. After that it may be stopped, and others need not wait for it.
pub(super) const RESPONSE: Duration = ms(250);

/// How often a client dials a host that takes connections and greets none. Beside 64 stopped
/// processes, it then misses the one that runs 4 times in a million. That takes under 3 s, but this is
/// a count, as a client on an overloaded machine gets few turns in that time.
pub(super) const REDIALS: usize = 800;

/// A peer request that has missed waits for the peer to dial us. In case the peer cannot reach us,
/// one in this many of them asks again, at doubling intervals.
pub(super) const RECHECK_SHARE: usize = 64;

// File descriptors

/// A handshake starts beside others only while this many fds are free: enough for one of every kind
/// to finish, here and in a process that we pass connections to.
pub(super) const SPARE_FDS: usize = 6;

/// A lack of fds is final once no handshake has got one for this long.
pub(super) const FD_STALL: Duration = ms(1000);
