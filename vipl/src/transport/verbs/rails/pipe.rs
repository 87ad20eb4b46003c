//! The pipe over several rails. In its stream each record is behind its length and kind, and bulk
//! bytes are as they are.

use std::sync::Arc;
use std::time::Instant;

use super::device_io::DeviceIo;
use super::notice::Notice;
use super::stripe::Stripe;
use crate::os::park::{Deadline, earliest};
use crate::os::poller::{QUIET, Watched};
use crate::os::socket::{Socket, would_block};
use crate::os::span::{Cursor, Span};
use crate::os::sync::Lock;
use crate::transport::NetworkPipe;
use crate::transport::cipher::Cipher;
use crate::transport::direct::{
    Arrival, Direct, DirectAccess, Grant, KeyExchange, Outcome, Protection, ReceiveKey, RemoteKey,
    Transfer,
};
use crate::transport::pipe::{Batched, Failure, Interest, Pipe, RailReport, RecordFlags};
use crate::transport::setup::{Attempt, Connected};
use crate::transport::verbs::candidate::Candidate;
use crate::transport::verbs::devices::Devices;
use crate::transport::verbs::rails::{LONGEST, Rails};
use crate::via::region::MemHandle;

const PREFIX: usize = 4;

/// The kind of the link's records.
const LINK: u16 = 0;

pub(in crate::transport::verbs) struct RailsPipe {
    rails: Rails<DeviceIo>,
    stripe: Stripe,
    /// Its end is the news of death. It may be cut like a rail, and is then done without.
    socket: Watched<Arc<Socket>>,
    /// What has come through it of a status. `None` once it is lost.
    socket_input: Option<Vec<u8>>,
    /// Opens each status, if TCP between these two ends is encrypted.
    socket_cipher: Option<Cipher>,
    /// The length of what `peek` gave, with its prefix.
    peeked: usize,
    /// Set once all the input from before a failure has been read.
    failure: Option<Failure>,
}

impl RailsPipe {
    pub(in crate::transport::verbs) fn new(
        first: Candidate,
        Connected { socket, vi, ciphers }: Connected,
        devices: &Arc<Lock<Devices>>,
    ) -> Self {
        // The rails tell of a dead host, and an idle socket outlasts a cut of any length.
        socket.stop_keepalive();
        let attempt = Attempt { token: vi, has_fallback: true, ..first.attempt };
        let (outbound, inbound) = ciphers.map(|both| (both.outbound, both.inbound)).unzip();
        let devices = Arc::downgrade(devices);
        let io = DeviceIo { devices, socket: Arc::clone(&socket), attempt, cipher: outbound };
        let rails = Rails::new(io, first.role, first.source.clone(), first.into_rail(vi));
        Self {
            rails,
            stripe: Stripe::default(),
            socket,
            socket_input: Some(Vec::new()),
            socket_cipher: inbound,
            peeked: 0,
            failure: None,
        }
    }

    /// Room for a record, whose prefix has been written.
    fn room(rails: &mut Rails<DeviceIo>, kind: u16, len: usize) -> Option<&mut [u8]> {
        if rails.outbound.reserve(PREFIX + len).is_none() {
            rails.poll();
        }
        let (prefix, rest) = rails.outbound.reserve(PREFIX + len)?.split_at_mut(PREFIX);
        prefix.copy_from_slice(&(len as u32 | u32::from(kind) << 16).to_le_bytes());
        Some(rest)
    }

    #[cold]
    fn write_notices(&mut self) -> Option<()> {
        while let Some(notice) = self.stripe.notices.front() {
            let (kind, bytes) = notice.encode();
            Self::room(&mut self.rails, kind, bytes.len())?.copy_from_slice(bytes);
            if let &Notice::Mark(rail) = notice {
                self.rails.outbound.route_next(rail.slot.into());
            }
            self.rails.outbound.commit(PREFIX + bytes.len());
            self.stripe.notices.pop_front();
        }
        Some(())
    }

    /// The next of the link's records, if it has arrived whole. Notices before it are acted on.
    fn buffered_record(&mut self) -> Option<Span> {
        while self.failure.is_none() {
            let prefix = u32::from_le_bytes(*self.rails.inbound.peek(PREFIX)?.first_chunk()?);
            let (kind, len) = ((prefix >> 16) as u16, PREFIX + usize::from(prefix as u16));
            let notice = if len > LONGEST {
                None
            } else if kind == LINK {
                self.peeked = len;
                return Some(Span::of(&self.rails.inbound.peek(len)?[PREFIX..]));
            } else {
                Notice::decode(kind, &self.rails.inbound.peek(len)?[PREFIX..])
            };
            let Some(notice) = notice else {
                self.failure = Some(Failure::Malformed);
                break;
            };
            self.rails.inbound.consume(len);
            self.stripe.on_notice(&mut self.rails, notice);
        }
        None
    }

    /// The input has run out.
    fn note_failure(&mut self) {
        self.failure = self.failure.or(self.rails.failure());
    }

    /// A reset may only mean that the peer's socket was cut. A process that ends sends one only if it
    /// has a status unread, and the rails then find it gone.
    fn check_socket(&mut self) {
        let Some(input) = &mut self.socket_input else { return };
        let mut bytes = [0; LONGEST];
        match self.socket.receive(&mut bytes) {
            Err(error) if would_block(&error) => return,
            Err(_) => {}
            Ok(0) => self.rails.fail(Failure::HungUp),
            Ok(count) => {
                input.extend(&bytes[..count]);
                while let Some((&mut len, rest)) = input.split_first_chunk_mut()
                    && let Some(message) = rest.get_mut(..u16::from_le_bytes(len).into())
                {
                    let end = len.len() + message.len();
                    match open_status(&mut self.socket_cipher, message) {
                        Some(status) => self.rails.on_socket_status(status),
                        None => self.rails.fail(Failure::Tampered),
                    }
                    input.drain(..end);
                }
                return;
            }
        }
        self.socket_input = None;
        self.socket.watch(QUIET);
    }
}

/// The status in a message from the socket, unless it has been changed on its way.
fn open_status<'a>(cipher: &mut Option<Cipher>, message: &'a mut [u8]) -> Option<&'a [u8]> {
    let Some(cipher) = cipher else { return Some(message) };
    let (status, tag) = message.split_last_chunk_mut()?;
    if cipher.open(status, *tag) { Some(status) } else { None }
}

impl Pipe for RailsPipe {
    fn record_limit(&self) -> usize {
        LONGEST - PREFIX
    }

    fn is_cheap_to_poll(&self) -> bool {
        false
    }

    fn reserve(&mut self, len: usize) -> Option<Span> {
        if !self.stripe.notices.is_empty() {
            self.write_notices()?;
        }
        Self::room(&mut self.rails, LINK, len).map(Span::of_mut)
    }

    fn commit(&mut self, len: usize, _: RecordFlags) {
        self.rails.outbound.commit(PREFIX + len);
    }

    unsafe fn write_bulk(&mut self, from: &mut Cursor) {
        self.rails.poll();
        // The room may lie on both sides of the ring's end.
        for _ in 0..2 {
            let room = Span::of_mut(self.rails.outbound.reserve_some(from.remaining()));
            // SAFETY: the room is ours, and the caller vouches for `from`.
            self.rails.outbound.commit(unsafe { from.gather(room) });
        }
        self.rails.transmit();
    }

    fn flush(&mut self) {
        self.rails.transmit();
    }

    fn peek(&mut self) -> Option<Span> {
        if let Some(record) = self.buffered_record() {
            return Some(record);
        }
        self.rails.poll();
        let record = self.buffered_record();
        if record.is_none() {
            self.note_failure();
        }
        record
    }

    fn consume(&mut self, _: bool) {
        self.rails.inbound.consume(self.peeked);
        self.rails.report_if_due();
    }

    unsafe fn read_bulk(&mut self, into: &mut Cursor) {
        if self.rails.inbound.available() < into.remaining() {
            self.rails.poll();
        }
        for _ in 0..2 {
            // SAFETY: the source is ours, and the caller vouches for `into`.
            let count = unsafe { into.scatter(Span::of(self.rails.inbound.peek_some())) };
            self.rails.inbound.consume(count);
        }
        self.rails.report_if_due();
        if into.remaining() != 0 {
            self.note_failure();
        }
    }

    fn failure(&self) -> Option<Failure> {
        self.failure
    }

    /// Room and departure both come with a completion.
    fn arm(&mut self, _: Interest) -> bool {
        for rail in self.rails.all() {
            rail.member.arm();
        }
        true
    }

    fn on_event(&mut self) {
        self.check_socket();
    }

    fn handle_timeout(&mut self, now: Instant) -> Deadline {
        let before = (self.rails.inbound.available(), self.rails.failure());
        let next =
            earliest(self.rails.check(now, self.stripe.is_under_way()), self.rails.maintain(now));
        // What these have found may cause no event.
        let has_news = before != (self.rails.inbound.available(), self.rails.failure())
            || self.stripe.has_lost_rail(&mut self.rails);
        if has_news { Some(now) } else { next }
    }

    fn linger(&mut self) -> usize {
        self.check_socket();
        self.rails.check(Instant::now(), false);
        self.rails.poll();
        self.rails.inbound.consume(self.rails.inbound.available());
        self.note_failure();
        (self.rails.outbound.written() - self.rails.departed()) as usize
    }
}

impl Batched for RailsPipe {
    fn has_read_ahead(&mut self) -> bool {
        self.rails.inbound.available() != 0
    }

    fn keeps_time(&self) -> bool {
        true
    }

    fn is_slow_to_depart(&self) -> bool {
        false
    }

    fn written(&self) -> u64 {
        self.rails.outbound.written()
    }

    fn departed(&mut self) -> u64 {
        self.rails.poll();
        self.rails.departed()
    }
}

impl DirectAccess for RailsPipe {
    unsafe fn start(&mut self, transfer: &Transfer<'_>) -> Direct {
        // SAFETY: as the caller promises.
        unsafe { self.stripe.start(&mut self.rails, transfer) }
    }

    fn relies_on(&self, region: MemHandle) -> bool {
        self.rails.any(|rail| rail.relies_on(region))
    }

    fn revoke(&mut self, region: Option<MemHandle>) {
        for rail in self.rails.all() {
            rail.revoke(region);
        }
    }
}

impl KeyExchange for RailsPipe {
    fn set_protection(&mut self, protection: Option<Protection>) {
        self.stripe.set_protection(&mut self.rails, protection);
    }

    /// Nothing is waited for, as a transfer that is cut off can be repeated.
    fn quiesce(&mut self, _: Option<MemHandle>) -> bool {
        true
    }

    fn keeps_order(&self) -> bool {
        false
    }

    fn outcome(&mut self) -> Option<Outcome> {
        self.rails.poll();
        self.stripe.outcome(&mut self.rails)
    }

    /// Each rail's key goes in a notice.
    fn answer(&mut self, _: u32, grant: Option<Grant>) -> RemoteKey {
        self.stripe.answer(&mut self.rails, grant);
        RemoteKey::default()
    }

    fn learn(&mut self, _: RemoteKey) {
        self.stripe.learn(&mut self.rails);
    }

    /// Likewise for each rail's part.
    fn post_receive(&mut self, message: u64, region: MemHandle, buffer: Span) -> ReceiveKey {
        self.stripe.post_receive(&mut self.rails, message, region, buffer);
        ReceiveKey::default()
    }

    fn learn_receive(&mut self, _: u64, _: ReceiveKey, next_message: u64) {
        for rail in self.rails.all() {
            rail.initiator.skip_receives_before(next_message);
            rail.initiator.flush();
        }
    }

    /// No part shows that a message is whole.
    fn arrival(&mut self, _: u64) -> Option<Arrival> {
        None
    }
}

impl NetworkPipe for RailsPipe {
    fn key_exchange(&mut self) -> Option<&mut dyn KeyExchange> {
        Some(self)
    }

    fn disarm(&mut self) {
        for rail in self.rails.all() {
            rail.member.disarm();
        }
    }

    fn rails(&self) -> Vec<RailReport> {
        self.rails.reports()
    }
}

impl Drop for RailsPipe {
    fn drop(&mut self) {
        self.socket.end_output();
    }
}
