//! The abstract socket names at which waiters listen. Peers of every protocol version
//! must meet there, so that a refusal can name both versions.

use std::net::IpAddr;

use sha2::{Digest, Sha256};

use crate::connect::message::Subject;
use crate::connect::request::{ConnectParams, Mode};

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Whose {
    Ours,
    Theirs,
}

/// The subject of the binding that one end of an attempt makes.
pub(crate) fn attempt_subject(params: &ConnectParams, job: &str, whose: Whose) -> Subject {
    let (local, remote) = (params.local.as_bytes(), params.remote.discriminator());
    match (params.mode, whose) {
        (Mode::Client, _) => waiter_subject(job, remote),
        (Mode::Peer, Whose::Ours) => subject(&[job.as_bytes(), b"peer", local, remote]),
        (Mode::Peer, Whose::Theirs) => subject(&[job.as_bytes(), b"peer", remote, local]),
        (Mode::Resume { session, .. }, _) => {
            let was_client = session.was_client == (whose == Whose::Ours);
            subject(&[b"", b"resume", &session.token, &[was_client.into()]])
        }
    }
}

pub(crate) fn waiter_subject(job: &str, discriminator: &[u8]) -> Subject {
    subject(&[job.as_bytes(), b"client", discriminator])
}

fn subject(parts: &[&[u8]]) -> Subject {
    let hash = parts.iter().fold(Sha256::new(), |hash, part| {
        hash.chain_update((part.len() as u32).to_le_bytes()).chain_update(part)
    });
    *hash.finalize().first_chunk().expect("a hash is longer")
}

/// What all names for one user and port start with.
pub(crate) fn prefix(port: u16) -> String {
    format!("vipl/{}/{port}/", crate::os::user_id())
}

/// `from` is the other host of a peer request, unless it is this one.
pub(crate) fn binding_name(port: u16, subject: &Subject, from: Option<IpAddr>) -> String {
    let name = format!("{}{:032x}", prefix(port), u128::from_be_bytes(*subject));
    from.map_or_else(|| name.clone(), |ip| format!("{name}/{ip}"))
}
