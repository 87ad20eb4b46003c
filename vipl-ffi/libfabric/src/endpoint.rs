//! An active endpoint, and the states of its connection.

use std::net::SocketAddr;
use std::sync::Arc;

use vipl::WorkQueue;
use vipl::provider::{self, Handle, ViQueues};
use vipl::runtime::libfabric::*;

use crate::error::{Errno, Result, refusal};
use crate::events::{Event, Events, Source};
use crate::nic::Nic;
use crate::transfer::{Answer, Shared, Transfers};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Connection {
    Disabled,
    Enabled,
    /// Until the listener's answer comes, or we have sent ours.
    Connecting,
    Connected,
    /// An endpoint is connected only once.
    Ended,
}

/// The connection request from which an endpoint was made. Dropping it rejects the request, unless
/// that has been answered.
pub struct Request {
    pub handle: Handle,
    /// A request lasts only as long as the NIC handle that it came through.
    pub _nic: Arc<Nic>,
    /// The address of its `fid`, which the program may use until the request is answered.
    pub fid: usize,
}

impl Drop for Request {
    fn drop(&mut self) {
        let _ = provider::reject(self.handle);
    }
}

pub struct Endpoint {
    pub source: Source,
    pub name: SocketAddr,
    pub peer: Option<SocketAddr>,
    pub request: Option<Request>,
    pub events: Option<Arc<Events>>,
    pub connection: Connection,
    pub transfers: Transfers,
}

impl Endpoint {
    #[cold]
    pub fn wrong_state(&self) -> Errno {
        let code =
            if self.connection == Connection::Ended { libc::ENOTCONN } else { FI_EOPBADSTATE };
        refusal(code, format_args!("the endpoint's state is {:?}", self.connection))
    }

    pub fn require(&self, connection: Connection) -> Result<()> {
        if self.connection == connection { Ok(()) } else { Err(self.wrong_state()) }
    }

    /// Makes the VI, now that its completion queues are known.
    pub fn enable(&mut self, nic: &Nic, shared: &mut Shared) -> Result<()> {
        if self.events.is_none() {
            return Err(refusal(FI_ENOEQ, "the endpoint has no event queue"));
        }
        // The listener's answer needs both directions, even if the program uses only one.
        let (send, recv) = (self.transfers.send.cq, self.transfers.recv.cq);
        let (Some(send), Some(recv)) = (send.or(recv), recv.or(send)) else {
            return Err(refusal(FI_ENOCQ, "the endpoint has no completion queue"));
        };
        let (send_cq, recv_cq) = (shared.cqs[send].cq, shared.cqs[recv].cq);
        self.transfers.vi = nic.create_vi(ViQueues { send_cq, recv_cq, srq: Handle::NULL })?;
        if self.request.is_none()
            && let Err(error) = self.transfers.expect_answer(&mut shared.slots)
        {
            let _ = provider::destroy_vi(std::mem::take(&mut self.transfers.vi));
            return Err(error);
        }
        let partners = &mut shared.cqs[send].partners;
        if recv != send && !partners.contains(&recv) {
            partners.push(recv);
        }
        self.connection = Connection::Enabled;
        Ok(())
    }

    /// Takes one finished descriptor from a work queue, if there is one.
    #[inline]
    pub fn reap(&mut self, shared: &mut Shared, queue: WorkQueue) {
        let Some((slot, status)) = shared.slots.dequeue(self.transfers.vi, queue) else { return };
        if queue == WorkQueue::Send {
            self.transfers.on_sent(shared, slot, status);
        } else if let Some(answer) = self.transfers.on_received(shared, slot, status) {
            self.on_answer(answer);
        }
    }

    #[cold]
    fn on_answer(&mut self, answer: Answer) {
        match answer {
            Answer::Accepted(data) => self.on_connected(data),
            Answer::Rejected(data) => self.on_failure(Errno(libc::ECONNREFUSED), data),
            Answer::Lost => self.on_failure(Errno(libc::ECONNRESET), Vec::new()),
        }
    }

    fn tell(&self, event: Event) {
        if let Some(events) = &self.events {
            events.push(event);
        }
    }

    pub fn on_connected(&mut self, data: Vec<u8>) {
        if self.connection == Connection::Connecting {
            self.connection = Connection::Connected;
            self.tell(Event::Connection {
                kind: FI_CONNECTED,
                source: self.source,
                info: None,
                data,
            });
        }
    }

    /// The connection could not be made.
    pub fn on_failure(&mut self, error: Errno, data: Vec<u8>) {
        if self.connection == Connection::Connecting {
            self.connection = Connection::Ended;
            self.tell(Event::Failure { error, source: self.source, data });
        }
    }

    /// The peer has left or died. Every operation has its completion before the event is there.
    pub fn on_loss(&mut self, shared: &mut Shared) {
        let answer = self.transfers.cancel(shared);
        self.on_answer(answer.unwrap_or(Answer::Lost));
        self.end();
    }

    fn end(&mut self) {
        if std::mem::replace(&mut self.connection, Connection::Ended) == Connection::Connected {
            let data = Vec::new();
            self.tell(Event::Connection {
                kind: FI_SHUTDOWN,
                source: self.source,
                info: None,
                data,
            });
        }
    }

    /// Both ends get an event, as with libfabric's own providers.
    pub fn shut_down(&mut self, shared: &mut Shared) {
        self.transfers.cancel(shared);
        self.end();
    }
}
