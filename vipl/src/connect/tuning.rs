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
/// and TCP's retransmissions after a link was down for a second.
pub(super) const OVERLOAD_SLACK: Duration = ms(3000);

/// The longest that a TCP client may take to name its waiter, and again to prove its key.
pub(super) const AUTHENTICATION: Duration = ms(5000);

/// The longest that an accept waits for the client to confirm.
pub(super) const CONFIRMATION: Duration = ms(10_000);

/// For what gives no event: a verbs probe, and room for a descriptor in flight.
pub(super) const POLL: Duration = ms(1);

/// Answers of the system that cost more than a handshake, such as the host's addresses, are kept
/// this long.
pub(super) const CACHE_LIFE: Duration = ms(1000);

/// For each this many threads that want a processor, a greeting or a proof is given its time once
/// more. The limit leaves time to get past stopped processes before a client gives up.
pub(super) const CROWD: u32 = 10;
pub(super) const MOST_STRETCH: u32 = 8;

/// The same for `OVERLOAD_SLACK`, which a user sits through.
pub(super) const MOST_SLACK_STRETCH: u32 = 4;

/// For what gives no event and may last long, such as a port that another program holds.
pub(super) const SLOW_RETRY: Duration = ms(500);

// Rendezvous on one host

/// A binding outlasts its last waiter by this long, so that a program which waits in a loop loses
/// no request in between. A request is held at least as long.
pub(super) const BINDING_LINGER: Duration = ms(30);

/// A process that lets go of a name leaves a rival this long to take it.
pub(super) const REBIND: Duration = ms(2);

/// How often a watched name is tried anyway, as the first of its watchers may be stopped.
pub(super) const WATCHED_RETRY: Duration = ms(50);

/// A peer on this host that comes later finds our binding, so looking for it is a safety net. A
/// full mesh has tens of thousands of such requests, and quick retries starve the late ranks.
pub(super) const LOCAL_PEER_RETRY: Duration = ms(5000);

/// The pause after a try that came to nothing doubles up to this. A client's stays at `POLL`.
pub(super) const LONGEST_RETRY: Duration = ms(512);

/// A request that lost to the peer's gives that one this long to arrive, before it asks again.
pub(super) const CROSSED_RETRY: Duration = ms(20);

/// A client that finds no binding on its host asks the port after this long, in case the waiter is
/// another user. Later tries are as far apart as the request is old.
pub(super) const PORT_FALLBACK: Duration = ms(100);

// Admission at the port

/// Connections taken in one turn. A greeting tells a client that we run, so greetings come first.
pub(super) const ACCEPTS_PER_TURN: usize = 128;

/// How many clients may be connected that have not proved their key. Each that does makes room for
/// `ADMISSION_GROWTH` more, so that a real storm is greeted at once and a flood is not.
pub(super) const UNAUTHENTICATED: usize = 128;
pub(super) const ADMISSION_GROWTH: usize = 4;
pub(super) const MOST_UNAUTHENTICATED: usize = 4096;

/// That room is gone when nobody has proved a key for this long.
pub(super) const ADMISSION_MEMORY: Duration = ms(1000);

/// A client that has taken this long, and three round trips, may be dropped to make room.
pub(super) const EVICTION_GRACE: Duration = ms(300);

/// With this many connections waiting, a process has the kernel drop probes until it has caught up.
/// It is more than one client's `WINDOW`.
pub(super) const BUSY_BACKLOG: u32 = 64;

/// Anyone can provoke some warnings, and must not fill the log that way.
pub(super) const PROVOKED_WARNINGS: usize = 32;

/// A client whose greeted connection overtook this many has met stopped processes, and not just a
/// slow one. The process that greeted it then draws the port's connections to itself, for
/// `STEERING_LIFE` after the last such client, and renews that at most once in `STEERING_PAUSE`.
pub(super) const STEERING_EVIDENCE: u8 = 2;
pub(super) const STEERING_LIFE: Duration = ms(10_000);
pub(super) const STEERING_PAUSE: Duration = ms(250);

// Pacing towards another host

/// How many handshakes a process starts at once with one host. More would only queue there, and
/// hold fds at both ends meanwhile.
pub(super) const WINDOW: usize = 48;

/// A handshake leaves the window after this long and four round trips, so that requests for a
/// stopped or absent waiter do not hold up the others.
pub(super) const WINDOW_SLOT: Duration = ms(250);

/// A stopped process gets its share of the port's connections, and never greets them. A greeting is
/// overdue after two round trips and four times the slowest of late, within these bounds.
pub(super) const GREETING_UNKNOWN: Duration = ms(150);
pub(super) const GREETING_LEAST: Duration = ms(30);
pub(super) const GREETING_MOST: Duration = ms(250);

/// While a host greets nothing, one more connection is opened in each `SLOW_ROUND`. From
/// `BURST_AFTER` on, each `QUICK_ROUND` opens four times as many as the last, up to `BURST`. Beside
/// 64 stopped processes, the one that runs is then missed for 0.5 s once in 100,000 times.
pub(super) const SLOW_ROUND: Duration = ms(50);
pub(super) const BURST_AFTER: Duration = ms(200);
pub(super) const QUICK_ROUND: Duration = ms(20);
pub(super) const BURST: usize = 64;

/// After this many, every process there is taken to be stopped, and is tried seldom.
pub(super) const BURST_BUDGET: usize = 768;
pub(super) const RARE_ROUND: Duration = ms(500);
pub(super) const RARE_BURST: usize = 8;

/// While no SYN is answered, the kernel's own retry comes only after a second. Ours comes sooner at
/// first, since a stopped process with a full queue drops SYNs.
pub(super) const SYN_RETRY_LEAST: Duration = ms(300);
pub(super) const SYN_RETRY_MOST: Duration = ms(1000);

/// A port that refuses is tried again after a quarter of the time since it first did, within these
/// bounds. One connection tries for all the requests that wait.
pub(super) const REFUSED_RETRY_LEAST: Duration = ms(2);
pub(super) const REFUSED_RETRY_MOST: Duration = ms(100);

/// Ranks that start late refuse for a while. Beyond this, a firewall is worth a warning.
pub(super) const REFUSED_WARNING: Duration = ms(10_000);

/// A host is unreachable only once it has been for this long, as links drop and come back.
pub(super) const OUTAGE: Duration = ms(2500);

/// A peer that comes later connects to us, so a peer request that missed is parked. In case the
/// peer cannot reach us, one in `RECHECK_SHARE` of them asks again, at doubling intervals. Those
/// start at `RECHECK_SOON` where we are the only one who can connect.
pub(super) const RECHECK_SOON: Duration = ms(4);
pub(super) const RECHECK_FIRST: Duration = ms(250);
pub(super) const RECHECK_MOST: Duration = ms(1000);
pub(super) const RECHECK_SHARE: usize = 64;

// File descriptors

/// A handshake starts beside others only while this many are free: enough for one of every kind to
/// finish, here and in a process that we pass connections to.
pub(super) const SPARE_DESCRIPTORS: usize = 6;

/// The program's own closes give no event, so a lack of descriptors is checked this often.
pub(super) const DESCRIPTOR_RETRY: Duration = ms(10);

/// A lack of descriptors is final once no handshake has got one for this long.
pub(super) const DESCRIPTOR_STALL: Duration = ms(1000);

/// A listening socket that has no room for its next connection rests at least this long, unless room
/// is made.
pub(super) const ACCEPT_REST: Duration = ms(50);
