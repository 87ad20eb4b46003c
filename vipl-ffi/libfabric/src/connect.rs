//! Making connections.
//!
//! The requester's own discriminator carries its address and its connection data. A VIA accept or
//! reject carries nothing, so the listener's end accepts, and then sends its answer as a message.

use std::future::poll_fn;
use std::net::{IpAddr, Ipv6Addr, SocketAddr};
use std::sync::Arc;

use vipl::limits::MAX_DISCRIMINATOR_LEN;
use vipl::provider::{self, Attempt, Discriminator, Handle, ViQueues};
use vipl::runtime::libfabric::FI_LOG_INFO;
use vipl::{Address, WorkQueue};

use crate::domain::Domain;
use crate::endpoint::Connection;
use crate::error::{Errno, Result};
use crate::executor::pause;
use crate::library::log;
use crate::nic::Nic;
use crate::slots::Slots;
use crate::transfer::send_answer;

/// The most connection data: what an IPv6 address and a port leave of a discriminator.
pub const MAX_DATA: usize = MAX_DISCRIMINATOR_LEN - 18;

/// What a passive endpoint waits on.
pub fn discriminator(port: u16) -> String {
    format!("libfabric:{port}")
}

/// The name and the data of a requester. `None` if it is not a libfabric endpoint.
pub fn read_request(from: &Address) -> Option<(SocketAddr, &[u8])> {
    let (&ip, rest) = from.discriminator().split_first_chunk::<16>()?;
    let (&port, data) = rest.split_first_chunk()?;
    // This keeps the zone of a link-local address.
    let mut name = from.host();
    name.set_ip(Ipv6Addr::from(ip).to_canonical());
    name.set_port(u16::from_be_bytes(port));
    Some((name, data))
}

/// Starts to connect. It has no timeout, as an MPI rank may compute for hours before it accepts.
pub fn request(
    nic: &Nic,
    vi: Handle,
    name: SocketAddr,
    peer: SocketAddr,
    data: &[u8],
) -> Result<Attempt> {
    let ip = match name.ip() {
        IpAddr::V4(ip) => ip.to_ipv6_mapped(),
        IpAddr::V6(ip) => ip,
    };
    let local = Discriminator::new(&[&ip.octets()[..], &name.port().to_be_bytes(), data].concat())?;
    let mut host = peer;
    host.set_port(nic.host()?.port());
    Ok(Attempt::start(vi, false, local, Address::new(host, discriminator(peer.port()))?, None)?)
}

async fn outcome(attempt: Attempt) -> vipl::Result<()> {
    poll_fn(|context| attempt.poll(context.waker())).await.map(drop)
}

/// An attempt that the program has cancelled, by closing its endpoint, is no failure.
fn fail(domain: &Domain, vi: Handle, error: vipl::Error) {
    domain.with_endpoint(vi, |endpoint, _| {
        if endpoint.connection == Connection::Connecting {
            endpoint.on_failure(Errno::from(error), Vec::new());
        }
    });
}

pub async fn finish_request(domain: Arc<Domain>, vi: Handle, attempt: Attempt) {
    if let Err(error) = outcome(attempt).await {
        return fail(&domain, vi, error);
    }
    // The answer is on its way. Its arrival wakes only the program's completion queue, so we look.
    loop {
        let is_pending = domain.with_endpoint(vi, |endpoint, shared| {
            endpoint.reap(shared, WorkQueue::Recv);
            endpoint.connection == Connection::Connecting
        });
        if is_pending != Some(true) {
            return;
        }
        pause().await;
    }
}

pub async fn finish_accept(domain: Arc<Domain>, vi: Handle, attempt: Attempt, data: Vec<u8>) {
    if let Err(error) = outcome(attempt).await {
        return fail(&domain, vi, error);
    }
    domain.with_endpoint(vi, |endpoint, shared| {
        if endpoint.connection == Connection::Connecting {
            match send_answer(&mut shared.slots, vi, false, &data) {
                Ok(()) => endpoint.on_connected(Vec::new()),
                Err(error) => endpoint.on_failure(error, Vec::new()),
            }
        }
    });
}

/// Accepts a request on a VI of its own, only to tell it no.
pub fn reject_with_data(
    nic: Arc<Nic>,
    request: Handle,
    data: Vec<u8>,
) -> Result<impl Future<Output = ()>> {
    let vi = nic.create_vi(ViQueues::default())?;
    let attempt = Attempt::accept(request, vi).inspect_err(|_| _ = provider::destroy_vi(vi))?;
    Ok(async move {
        let mut slots = Slots::new(nic);
        match outcome(attempt).await {
            Ok(()) => _ = send_answer(&mut slots, vi, true, &data),
            // It is usual: two ranks have called each other, and one has withdrawn.
            Err(error) => log(FI_LOG_INFO, format_args!("a rejection was not delivered: {error}")),
        }
        let _ = provider::begin_disconnect(vi);
        let _ = poll_fn(|context| provider::poll_disconnected(vi, context.waker())).await;
        slots.dequeue(vi, WorkQueue::Send);
        let _ = provider::destroy_vi(vi);
    })
}
