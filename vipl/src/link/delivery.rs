//! Gives the peer's frames their effect: matching, protection, and the target's half of the fault
//! table. A frame is judged by its header, and concluded when its last byte is in.

use super::Link;
use super::endpoint::Endpoint;
use super::frame::{Header, MAX_READS, flag, kind};
use super::inbound::Malformed;
use super::tickets::Awaits;
use crate::os::span::Span;
use crate::transport::Grant;
use crate::via::attributes::Access;
use crate::via::error::ErrorCode;
use crate::via::status::{Fault, Operation, Status};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Verdict {
    Accepted,
    NoReceive,
    /// Our own descriptor is at fault: the receive, or the read that this replies to.
    BadDescriptor(Fault),
    Forbidden,
    /// It comes after a request that broke the connection.
    Ignored,
}

impl Link {
    /// Judges a request, and lists where its payload goes. The list is empty unless it is accepted.
    #[inline]
    pub(super) fn place(&mut self, endpoint: &mut Endpoint, header: &Header) -> Verdict {
        self.inbound.target.clear();
        let verdict = self.judge(endpoint, header);
        if verdict != Verdict::Accepted {
            self.inbound.target.clear();
        }
        verdict
    }

    #[inline]
    fn judge(&mut self, endpoint: &mut Endpoint, header: &Header) -> Verdict {
        let inbound = &mut self.inbound;
        if inbound.refused.is_some() {
            return Verdict::Ignored;
        }
        if header.needs_receive() {
            let Some(&receive) = endpoint.recv.waiting(0) else { return Verdict::NoReceive };
            let length = if header.kind == kind::SEND { header.len() } else { 0 };
            if let Err(fault) = endpoint.read_receive(receive, length, &mut inbound.target) {
                return Verdict::BadDescriptor(fault);
            }
        }
        let region = header.region.get();
        match header.kind {
            kind::WRITE if endpoint.permits(Access::WRITE, region, header.remote()) => {
                let (body, last) = header.remote().split_last_word();
                inbound.target.cursor.push(body);
                inbound.target.cursor.push(Span::of_mut(&mut inbound.last_word[..last.len]));
                inbound.target.regions.push(region);
                Verdict::Accepted
            }
            kind::READ
                if endpoint.is_reliable()
                    && endpoint.permits(Access::READ, region, header.remote()) =>
            {
                Verdict::Accepted
            }
            kind::WRITE | kind::READ => Verdict::Forbidden,
            _ => Verdict::Accepted,
        }
    }

    /// Lists the buffers of the read that a reply answers.
    pub(super) fn place_reply(
        &mut self,
        endpoint: &mut Endpoint,
        header: &Header,
    ) -> Result<Verdict, Malformed> {
        let (index, ticket) = self.tickets.oldest_read().ok_or(Malformed)?;
        if ticket.outcome != Ok(header.length.get()) {
            return Err(Malformed);
        }
        let read = *endpoint.send.waiting(index).expect("a ticket has a descriptor");
        let fault = match endpoint.read_work(read, &mut self.inbound.target) {
            Ok(work) if work.remote.len == header.len() => return Ok(Verdict::Accepted),
            Ok(_) => Fault::Length,
            Err(fault) => fault,
        };
        self.inbound.target.clear();
        Ok(Verdict::BadDescriptor(fault))
    }

    /// Pins have been taken away in the middle of a frame, so it is judged again.
    pub(super) fn recheck_arrival(&mut self, endpoint: &mut Endpoint) {
        let Some(mut arrival) =
            self.inbound.arrival.take_if(|arrival| arrival.verdict == Some(Verdict::Accepted))
        else {
            return;
        };
        let verdict = match arrival.header.kind {
            kind::REPLY => self.place_reply(endpoint, &arrival.header).unwrap_or(Verdict::Ignored),
            _ => self.place(endpoint, &arrival.header),
        };
        match verdict {
            Verdict::Accepted => {
                self.inbound.target.cursor.advance(arrival.header.len() - arrival.remaining)
            }
            _ => self.inbound.target.clear(),
        }
        arrival.verdict = Some(verdict);
        self.inbound.arrival = Some(arrival);
    }

    #[inline]
    pub(super) fn conclude(
        &mut self,
        endpoint: &mut Endpoint,
        header: &Header,
        verdict: Verdict,
    ) -> Result<(), Malformed> {
        let refusal = match (header.kind, verdict) {
            (_, Verdict::Ignored) => return Ok(()),
            (kind::SEND, _) => conclude_receive(endpoint, header, verdict),
            (kind::WRITE, _) => self.conclude_write(endpoint, header, verdict),
            (kind::READ, _) => self.conclude_read(endpoint, header, verdict)?,
            _ => return self.conclude_reply(verdict),
        };
        if header.kind == kind::SEND && std::mem::take(&mut self.receive_granted) {
            self.pipe.revoke_receive();
        }
        match refusal {
            Some(fault) if endpoint.is_reliable() => {
                self.inbound.refused.get_or_insert((self.inbound.landed + 1, fault));
            }
            _ => {
                self.inbound.count(header.cost());
                self.inbound.acknowledgement_due |= header.has(flag::ACKNOWLEDGE);
                self.inbound.one_sided =
                    self.inbound.one_sided.wrapping_add((!header.needs_receive()).into());
            }
        }
        Ok(())
    }

    fn conclude_write(
        &mut self,
        endpoint: &mut Endpoint,
        header: &Header,
        verdict: Verdict,
    ) -> Option<Fault> {
        if verdict == Verdict::Accepted && !header.has(flag::PLACED) {
            // The peer may write directly as soon as it sees an effect of this write.
            self.offer(endpoint, header);
            // SAFETY: the range is pinned, and was found writable for the peer.
            unsafe { header.remote().split_last_word().1.publish(*self.inbound.last_word) };
        }
        if header.needs_receive() {
            return conclude_receive(endpoint, header, verdict);
        }
        (verdict != Verdict::Accepted).then(|| {
            endpoint.raise(ErrorCode::RdmaWriteProtection, Operation::RemoteRdmaWrite, None);
            Fault::RdmaProtection
        })
    }

    fn conclude_read(
        &mut self,
        endpoint: &mut Endpoint,
        header: &Header,
        verdict: Verdict,
    ) -> Result<Option<Fault>, Malformed> {
        if !endpoint.is_reliable() || self.outbound.replies.len() == MAX_READS {
            return Err(Malformed);
        }
        if verdict != Verdict::Accepted {
            endpoint.raise(ErrorCode::RdmaReadProtection, Operation::RdmaRead, None);
            return Ok(Some(Fault::RdmaProtection));
        }
        self.offer(endpoint, header);
        self.outbound.replies.push_back((self.inbound.landed + 1, *header));
        Ok(None)
    }

    fn offer(&mut self, endpoint: &mut Endpoint, header: &Header) {
        if let Some(grant) = endpoint.grant(header.region.get()) {
            self.pipe.offer(grant);
        }
    }

    fn conclude_reply(&mut self, verdict: Verdict) -> Result<(), Malformed> {
        let (_, ticket) = self.tickets.oldest_read().ok_or(Malformed)?;
        ticket.awaits = Awaits::Nothing;
        if let Verdict::BadDescriptor(fault) = verdict {
            ticket.outcome = Err(fault);
        }
        let request = ticket.request;
        self.tickets.acknowledged = self.tickets.acknowledged.max(request);
        self.outbound.reads -= 1;
        Ok(())
    }

    /// Answers the peer's question about direct access. Its flags hold the kind of its request.
    pub(super) fn answer_question(
        &mut self,
        endpoint: &mut Endpoint,
        header: &Header,
    ) -> Result<(), Malformed> {
        // Direct access must not pass a held request, nor wait for it: the pipe would not.
        let is_open = self.inbound.stash.is_empty() && self.inbound.refused.is_none();
        let key = is_open.then(|| {
            let grant = match header.flags {
                kind::SEND => self.grant_receive(endpoint, header.len()),
                _ => endpoint.grant(header.region.get()),
            };
            self.pipe.answer(header.immediate.get(), grant)
        });
        // The answer also tells the peer how many of its requests have landed.
        self.inbound.acknowledgement_due = true;
        self.outbound.answer.replace(key).map_or(Ok(()), |_| Err(Malformed))
    }

    /// The next receive's buffer, if it takes a message of that length in one piece.
    fn grant_receive(&mut self, endpoint: &mut Endpoint, length: usize) -> Option<Grant> {
        let (receive, target) = (endpoint.next_receive()?, &mut self.inbound.target);
        target.clear();
        endpoint.read_receive(receive, length, target).ok()?;
        let (&[span], &[region]) = (target.cursor.rest(), &target.regions[..]) else { return None };
        self.receive_granted = true;
        Some(Grant { region, span, access: Access::WRITE, for_receive: true })
    }

    /// The connection has ended in the middle of a frame.
    pub(super) fn cut_arrival(&mut self, endpoint: &mut Endpoint) {
        let Some(arrival) = self.inbound.arrival.take() else { return };
        match (arrival.verdict, arrival.header.kind) {
            (Some(Verdict::Accepted), _) if arrival.header.needs_receive() => {
                conclude_receive(endpoint, &arrival.header, Verdict::BadDescriptor(Fault::Partial));
            }
            (Some(Verdict::Accepted), kind::WRITE) => {
                endpoint.raise(ErrorCode::RdmaWriteAborted, Operation::RemoteRdmaWrite, None)
            }
            _ => {}
        }
    }
}

/// Finishes the receive that a request consumes, and says what the initiator is to be told.
#[inline]
fn conclude_receive(endpoint: &mut Endpoint, header: &Header, verdict: Verdict) -> Option<Fault> {
    let operation =
        if header.kind == kind::SEND { Operation::Receive } else { Operation::RemoteRdmaWrite };
    let (fault, refusal) = match verdict {
        Verdict::Accepted => (None, Fault::RemoteDescriptor),
        Verdict::BadDescriptor(fault) => (Some(fault), Fault::RemoteDescriptor),
        Verdict::Forbidden => (Some(Fault::Protection), Fault::RdmaProtection),
        Verdict::NoReceive | Verdict::Ignored => {
            endpoint.raise(ErrorCode::RecvQueueEmpty, operation, None);
            return Some(Fault::RemoteDescriptor);
        }
    };
    let status = Status::new(operation, fault).with_immediate(header.has(flag::IMMEDIATE));
    (!endpoint.finish_receive(status, header.length.get(), header.immediate.get()))
        .then_some(refusal)
}
