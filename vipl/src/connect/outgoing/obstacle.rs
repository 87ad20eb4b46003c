//! What holds an attempt up, and how each way of failing is put to the user.

use std::fmt::Display;
use std::io;

use crate::connect::context::ConnectContext;
use crate::connect::handshake::message::{Foreign, ONLY_UNENCRYPTED, Refusal, VERSION};
use crate::connect::request::{ConnectParams, Mode};
use crate::via::attributes::ViAttributes;
use crate::via::error::{Error, ErrorKind};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Obstacle {
    /// Earlier requests of this process go first.
    AwaitingTurn,
    NoFds,
    ReadingKey,
    /// The time ran out before the other end said whether there is a waiter.
    Unfinished,
    /// Nothing comes back from the host.
    NoAnswer,
    /// The system will not send to the host, and gives this errno.
    Unreachable(i32),
    /// Its TCP, or a firewall, refuses the connection.
    Refused,
    /// Its kernel takes the connection, and no process does.
    NoGreeting {
        /// We have dialled often enough to get past stopped processes.
        is_final: bool,
    },
    HungUp,
    NoWaiter,
    /// The port of this host has such a waiter, and it has another key.
    OtherUser,
    /// There is a waiter, and its process does not answer.
    NoReply,
    /// The waiter is serving earlier requests.
    Busy,
    NotAccepted,
}

const FIREWALL: &str = "nobody waits there, or a firewall rejects the port; start the program there, check that VIPL_PORT agrees, and open the port";

impl Obstacle {
    /// For `vipl stat`.
    pub(super) fn note(self) -> &'static str {
        match self {
            Self::AwaitingTurn => "earlier requests go first",
            Self::NoFds => "this process is out of file descriptors",
            Self::ReadingKey => "the key file is being read",
            Self::Unfinished => "the handshake is under way",
            Self::NoAnswer => "the host does not answer",
            Self::Unreachable(_) => "the host is unreachable",
            Self::Refused => "nobody waits there yet, or a firewall rejects the port",
            Self::NoGreeting { .. } => "no process there greets",
            Self::HungUp => "it hangs up",
            Self::NoWaiter => "nobody waits there yet",
            Self::OtherUser => "the waiter has another user and key",
            Self::NoReply => "the waiter does not reply",
            Self::Busy | Self::NotAccepted => "it has not accepted yet",
        }
    }

    /// The error of an attempt that ends here.
    pub(super) fn error(self, cx: &ConnectContext, params: &ConnectParams) -> Error {
        // Programs retry a client request after `VIP_NO_MATCH`. A peer request has used its timeout.
        let absent = match params.mode {
            Mode::Client => ErrorKind::NoMatch,
            _ => ErrorKind::Timeout,
        };
        match self {
            Self::AwaitingTurn | Self::Busy => failure(
                params,
                ErrorKind::Timeout,
                "earlier requests took all the time; allow more",
            ),
            Self::NoFds => Error::system("connect", &io::Error::from_raw_os_error(libc::EMFILE)),
            Self::ReadingKey => host_failure(
                params,
                ErrorKind::Timeout,
                "the key file is still being read; its file system may hang",
            ),
            Self::Unfinished => failure(
                params,
                ErrorKind::Timeout,
                "the time ran out during the handshake; the other end may be stopped or overloaded",
            ),
            Self::NoAnswer => host_failure(
                params,
                ErrorKind::Timeout,
                "the host does not answer; check the address and the firewall",
            ),
            Self::Unreachable(code) => unreachable(params, code),
            // This is not logged, as ports refuse all the time while a job starts.
            Self::Refused if absent == ErrorKind::NoMatch => failure(params, absent, FIREWALL),
            Self::Refused => host_failure(params, absent, FIREWALL),
            Self::NoGreeting { .. } => host_failure(
                params,
                absent,
                "it does not greet; its processes may be stopped, overloaded or out of file descriptors (ulimit -n), or another program may hold the port, which VIPL_PORT changes",
            ),
            Self::HungUp => host_failure(
                params,
                absent,
                "it keeps hanging up; it may be out of file descriptors (ulimit -n), so see its log",
            ),
            Self::NoWaiter if absent == ErrorKind::Timeout => failure(
                params,
                absent,
                format_args!("the peer did not ask in time{}", job_note(cx)),
            ),
            Self::NoWaiter => failure(
                params,
                absent,
                format_args!(
                    "nobody waits there; check that both ends have the same user, VIPL_PORT and VIPL_JOB{}",
                    job_note(cx)
                ),
            ),
            Self::OtherUser => host_failure(
                params,
                absent,
                format_args!("the waiter is another user, and has another key; {}", cx.key_cure()),
            ),
            Self::NoReply => host_failure(
                params,
                absent,
                "the process that waits there does not reply; it may be stopped, cut off or out of file descriptors (ulimit -n)",
            ),
            Self::NotAccepted => {
                failure(params, ErrorKind::Timeout, "it neither accepted nor rejected in time")
            }
        }
    }
}

/// For a request that may have missed its peer only because a launcher started the two apart.
fn job_note(cx: &ConnectContext) -> String {
    match &cx.config.launcher {
        Some(job) if cx.config.settings.job.is_empty() => {
            format!("; this process of {job} meets another job only if both set one VIPL_JOB")
        }
        _ => String::new(),
    }
}

fn failure(params: &ConnectParams, kind: ErrorKind, why: impl Display) -> Error {
    Error::new(kind, format!("cannot connect to {}: {why}", params.remote))
}

/// It names no discriminator, so that it is logged once for all the ranks of a host.
pub(super) fn host_failure(params: &ConnectParams, kind: ErrorKind, why: impl Display) -> Error {
    Error::new(kind, format!("cannot connect to {}: {why}", params.remote.host)).logged()
}

pub(super) fn warn_of_refusal(params: &ConnectParams) {
    host_failure(params, ErrorKind::Timeout, FIREWALL);
}

pub(super) fn unreachable(params: &ConnectParams, code: i32) -> Error {
    let cure = match code {
        libc::ENETUNREACH | libc::ENETDOWN => "; check the address, the link and the routes",
        libc::EHOSTUNREACH | libc::EHOSTDOWN => {
            "; the host is down, or a firewall rejects the port"
        }
        libc::EACCES | libc::EPERM => "; a firewall or a sandbox forbids it",
        libc::EADDRNOTAVAIL => "; this host has lost its address, or has no local port left",
        libc::EINVAL => "; that address cannot be reached from the one that VIPL_DEVICE picks",
        _ => "",
    };
    let cause = io::Error::from_raw_os_error(code);
    host_failure(params, ErrorKind::NotReachable, format_args!("{cause}{cure}")).with_source(&cause)
}

pub(super) fn foreign(params: &ConnectParams, foreign: Foreign) -> Error {
    match foreign {
        Foreign::Version(version) => host_failure(
            params,
            ErrorKind::Rejected,
            format_args!(
                "it speaks protocol version {version}, and this library {VERSION}; install the same release at both ends"
            ),
        ),
        Foreign::Altered => host_failure(
            params,
            ErrorKind::NotReachable,
            "its packets were changed on the way; check the network between the hosts",
        ),
        Foreign::Junk => host_failure(
            params,
            ErrorKind::NotReachable,
            "another program holds that port; set VIPL_PORT to a free port, the same on every host",
        ),
    }
}

/// For a refusal that ends the attempt. `theirs` are the attributes that came with it.
pub(super) fn refusal(
    cx: &ConnectContext,
    params: &ConnectParams,
    refusal: Refusal,
    theirs: Option<ViAttributes>,
) -> Error {
    let (kind, why) = match refusal {
        Refusal::NoWaiter | Refusal::Retry => return Obstacle::NoWaiter.error(cx, params),
        Refusal::Rejected => {
            return failure(params, ErrorKind::Rejected, "it rejected the request");
        }
        Refusal::Mismatch => match theirs.map(|theirs| params.attributes.matches(&theirs)) {
            Some(Err(mismatch)) => return mismatch.logged(),
            _ => (ErrorKind::Rejected, "its attributes do not match".into()),
        },
        Refusal::WrongKey => (
            ErrorKind::Rejected,
            format!(
                "it has another key; {}, or if another user holds that port, set VIPL_PORT",
                cx.key_cure()
            ),
        ),
        Refusal::NoTransport | Refusal::UseNetwork => (
            ErrorKind::NotReachable,
            "the two ends have no transport in common; check VIPL_TRANSPORTS at both".into(),
        ),
        Refusal::NoPath => (
            ErrorKind::NotReachable,
            "no RDMA path works between the two ends, and VIPL_TRANSPORTS forbids tcp".into(),
        ),
        Refusal::OnlyUnencrypted => (ErrorKind::NotReachable, ONLY_UNENCRYPTED.into()),
        Refusal::NoResources => (
            ErrorKind::Resource,
            "it has run out of file descriptors or memory; raise its ulimit -n".into(),
        ),
    };
    host_failure(params, kind, why)
}
