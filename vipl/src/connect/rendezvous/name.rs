//! The abstract socket names at which waiters listen. Peers of every protocol version
//! must meet there, so that a refusal can name both versions.

use std::net::IpAddr;

use ring::digest;

use crate::connect::handshake::message::Subject;
use crate::connect::names::address::Discriminator;
use crate::connect::names::device::DeviceConfig;
use crate::connect::names::launcher::LauncherJob;
use crate::connect::request::{ConnectParams, Mode};

/// Whether the subjects are those that this process binds, or those at which it looks for a peer.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Whose {
    Ours,
    Theirs,
}

/// The subjects of one end of an attempt: one or two, the preferred one first.
pub(crate) fn attempt_subjects(
    config: &DeviceConfig,
    params: &ConnectParams,
    whose: Whose,
) -> Vec<Subject> {
    let (local, remote) = (params.local.as_bytes(), params.remote.discriminator());
    let job = config.settings.job.as_bytes();
    let plain = match (params.mode, whose) {
        (Mode::Client, _) => subject(&[job, b"client", remote]),
        (Mode::Peer, Whose::Ours) => subject(&[job, b"peer", local, remote]),
        (Mode::Peer, Whose::Theirs) => subject(&[job, b"peer", remote, local]),
        // The token names one connection, whatever job the process is restarted in.
        (Mode::Resume { session, .. }, _) => {
            let was_client = session.was_client == (whose == Whose::Ours);
            return vec![subject(&[b"", b"resume", &session.token, &[was_client.into()]])];
        }
    };
    by_launcher_job(config, plain, whose)
}

/// The names that a waiter binds. In a launcher's job, the second is for clients of no job.
pub(crate) fn waiter_names(config: &DeviceConfig, discriminator: &Discriminator) -> Vec<String> {
    let plain = subject(&[config.settings.job.as_bytes(), b"client", discriminator.as_bytes()]);
    let subjects = by_launcher_job(config, plain, Whose::Ours);
    subjects.iter().map(|subject| binding_name(config.host.port(), subject, None)).collect()
}

/// Without `VIPL_JOB`, keeps a launcher's jobs apart, and lets an end of no job meet any of them.
/// An end of no job binds the plain subject. An end of a job binds its job's, and one more for
/// visitors, who are of no job. No job looks at a name that another binds, so none holds another up.
fn by_launcher_job(config: &DeviceConfig, plain: Subject, whose: Whose) -> Vec<Subject> {
    if !config.settings.job.is_empty() {
        return vec![plain];
    }
    let for_visitors = || subject(&[&plain, b"visitors"]);
    let of_job = |job: &LauncherJob| subject(&[&plain, b"job", job.name().as_bytes()]);
    match (&config.launcher, whose) {
        (Some(job), Whose::Ours) => vec![of_job(job), for_visitors()],
        (Some(job), Whose::Theirs) => vec![of_job(job), plain],
        (None, Whose::Ours) => vec![plain],
        (None, Whose::Theirs) => vec![plain, for_visitors()],
    }
}

fn subject(parts: &[&[u8]]) -> Subject {
    let mut hash = digest::Context::new(&digest::SHA256);
    for part in parts {
        hash.update(&(part.len() as u32).to_le_bytes());
        hash.update(part);
    }
    *hash.finish().as_ref().first_chunk().expect("a hash is longer")
}

/// What all names for one user and port start with.
pub(crate) fn prefix(port: u16) -> String {
    format!("vipl/{}/{port}/", crate::os::user_id())
}

/// `from` is the other host of a peer request, unless it is this one.
pub(crate) fn binding_name(port: u16, subject: &Subject, from: Option<IpAddr>) -> String {
    let name = format!("{}{:032x}", prefix(port), u128::from_be_bytes(*subject));
    if let Some(ip) = from { format!("{name}/{ip}") } else { name }
}
