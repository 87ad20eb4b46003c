//! A device's one endpoint, which all its connections share, as an endpoint costs tens of megabytes.
//! Whoever polls it hands the other connections their messages.

use std::collections::VecDeque;
use std::sync::Arc;

use rustc_hash::{FxHashMap, FxHashSet};

use super::endpoint::{
    BATCH, Buffer, Completion, Endpoint, Errno, LONGEST_MESSAGE, PeerAddress, RECEIVES, describe,
};
use super::selection::Choice;
use super::wakeups::{Member, Mode, Wakeups};
use super::window::{Header, WINDOW, Window};
use crate::os::heap;
use crate::os::poller::{Poller, Token};
use crate::os::span::Span;
use crate::os::sync::Lock;
use crate::transport::pipe::Failure;
use crate::via::error::warn_once;

const HEADER: usize = size_of::<Header>();

/// The most data in one message.
pub(super) const PAYLOAD: usize = LONGEST_MESSAGE - HEADER;

/// Send buffers are added so many at a time.
const SEND_BUFFERS: usize = 2 * WINDOW as usize;

/// A message that has come.
pub(super) enum Message {
    /// With the length of its data.
    InPlace(Buffer, usize),
    Copied(Vec<u8>),
}

impl Message {
    pub(super) fn data(&self) -> Span {
        match self {
            Self::InPlace(buffer, len) => buffer.bytes().skip(HEADER).take(*len),
            Self::Copied(bytes) => Span::of(bytes),
        }
    }
}

/// A message that is being written. Its connection has a credit for it.
pub(super) struct Draft {
    buffer: Buffer,
    pub(super) len: usize,
}

impl Draft {
    pub(super) fn room(&self) -> Span {
        self.buffer.bytes().skip(HEADER + self.len)
    }
}

pub(super) struct Connection {
    pub(super) member: Member,
    /// The peer's endpoint, and the peer's name for the connection.
    peer: Option<(PeerAddress, u64)>,
    pub(super) window: Window<Message>,
    /// The messages that the provider has yet to take. An empty one only reports counts.
    unsent: VecDeque<Draft>,
    /// How many sends the provider has not finished.
    in_flight: usize,
    pub(super) failure: Option<Failure>,
}

impl Connection {
    fn fail(&mut self, failure: Failure, wakeups: &mut Wakeups) {
        self.failure.get_or_insert(failure);
        wakeups.wake(&mut self.member);
    }
}

pub(super) struct State {
    /// By our name for them.
    connections: FxHashMap<u64, Connection>,
    /// Those that wait for the provider to take a send, or for a buffer.
    blocked: FxHashSet<u64>,
    /// Those that have had data since the timer last expired.
    recent: FxHashSet<u64>,
    /// The sends of open connections that the provider has not finished.
    in_flight: usize,
    /// By the names of their endpoints. None is removed, as a send to a dead peer may never finish.
    peers: FxHashMap<Vec<u8>, PeerAddress>,
    free: Vec<Buffer>,
    can_grow: bool,
    /// The receive buffers that the provider has yet to take, and how many hold messages.
    unposted: Vec<Buffer>,
    lent: usize,
    completions: Vec<Completion>,
    has_failed: bool,
    /// They are dropped first, as their wait fd is the endpoint's.
    pub(super) wakeups: Wakeups,
    endpoint: Endpoint,
}

/// A provider reports the end of its own connection to a dead peer, perhaps before TCP does.
#[cold]
fn failure_of(error: Errno) -> Failure {
    match error {
        libc::ECONNRESET | libc::ENOTCONN | libc::EPIPE | libc::ECANCELED | libc::ESHUTDOWN => {
            Failure::HungUp
        }
        _ => {
            tracing::info!("a send through libfabric has failed: {}", describe(error));
            Failure::Device
        }
    }
}

impl State {
    pub(super) fn connection(&mut self, name: u64) -> &mut Connection {
        self.connections.get_mut(&name).expect("a channel has its connection")
    }

    /// A stopped peer keeps the buffers that are on their way to it, so the pool must be able to grow.
    fn take_buffer(&mut self, name: u64) -> Option<Draft> {
        if self.free.is_empty() && self.can_grow {
            match self.endpoint.new_buffers(SEND_BUFFERS) {
                Ok(buffers) => self.free = buffers,
                Err(why) => {
                    self.can_grow = false;
                    warn_once!("sends through libfabric will wait for buffers, as {why}");
                }
            }
        }
        if self.free.is_empty() {
            self.block(name);
        }
        Some(Draft { buffer: self.free.pop()?, len: 0 })
    }

    #[cold]
    fn block(&mut self, name: u64) {
        self.wakeups.on_use();
        self.blocked.insert(name);
    }

    /// Gives the provider as many of a connection's messages as it takes.
    fn push(&mut self, name: u64) {
        let Some(connection) = self.connections.get_mut(&name) else { return };
        let Some((address, their_name)) = connection.peer else { return };
        while connection.failure.is_none()
            && let Some(Draft { buffer, len }) = connection.unsent.pop_front()
        {
            self.wakeups.on_use();
            // SAFETY: the buffer is ours, and starts with room for a header.
            unsafe {
                buffer
                    .bytes()
                    .pointer()
                    .cast::<Header>()
                    .write(connection.window.header(their_name))
            };
            match self.endpoint.send(buffer, HEADER + len, address, name) {
                Ok(()) => {
                    connection.window.on_sent(len != 0);
                    connection.in_flight += 1;
                    self.in_flight += 1;
                }
                Err((buffer, libc::EAGAIN)) => {
                    connection.unsent.push_front(Draft { buffer, len });
                    return self.block(name);
                }
                Err((buffer, error)) => {
                    self.free.push(buffer);
                    connection.fail(failure_of(error), &mut self.wakeups);
                }
            }
        }
    }

    /// Sends the report that `is_owed` asks for, unless a message is waiting that will carry it.
    pub(super) fn report(&mut self, name: u64, is_owed: impl Fn(&Window<Message>) -> bool) {
        let connection = self.connection(name);
        if is_owed(&connection.window)
            && connection.unsent.is_empty()
            && connection.failure.is_none()
            && let Some(report) = self.take_buffer(name)
        {
            self.connection(name).unsent.push_back(report);
            self.push(name);
        }
    }

    fn repost(&mut self, buffer: Buffer) {
        match self.endpoint.post_receive(buffer) {
            Ok(()) => {}
            Err((buffer, libc::EAGAIN)) => self.unposted.push(buffer),
            Err((_, error)) => self.fail_all(error),
        }
    }

    pub(super) fn release(&mut self, message: Message) {
        if let Message::InPlace(buffer, _) = message {
            self.lent -= 1;
            self.repost(buffer);
        }
    }

    #[cold]
    fn fail_all(&mut self, error: Errno) {
        warn_once!("libfabric's endpoint has failed: {}", describe(error));
        self.has_failed = true;
        for connection in self.connections.values_mut() {
            connection.fail(Failure::Device, &mut self.wakeups);
        }
    }

    fn on_sent(&mut self, name: u64, buffer: Buffer, outcome: Result<usize, Errno>) {
        self.free.push(buffer);
        let Some(connection) = self.connections.get_mut(&name) else { return };
        connection.in_flight -= 1;
        self.in_flight -= 1;
        if let Err(error) = outcome {
            connection.fail(failure_of(error), &mut self.wakeups);
        }
    }

    /// Once half the receive buffers are lent, data is copied, so that slow readers starve nobody.
    /// `None` if there is no memory for that.
    fn keep(&mut self, buffer: Buffer, len: usize) -> Option<Message> {
        let message = Message::InPlace(buffer, len);
        self.lent += 1;
        if self.lent <= RECEIVES / 2 {
            return Some(message);
        }
        let copy = heap::zeroed(len).ok().map(|mut bytes| {
            // SAFETY: the provider is done with the buffer.
            unsafe { Span::of_mut(&mut bytes).copy_from(message.data()) };
            Message::Copied(bytes)
        });
        self.release(message);
        copy
    }

    /// What names no connection is dropped: it is a stranger's, or has come after a close.
    fn on_received(&mut self, buffer: Buffer, len: usize) {
        // SAFETY: the provider is done with the buffer, and any bytes are a header.
        let header = unsafe { buffer.bytes().pointer().cast::<Header>().read() };
        let name = header.connection.get();
        let (Some(len), Some(connection)) =
            (len.checked_sub(HEADER), self.connections.get_mut(&name))
        else {
            return self.repost(buffer);
        };
        self.wakeups.wake(&mut connection.member);
        if connection.window.on_report(&header).is_err() {
            connection.failure.get_or_insert(Failure::Malformed);
        } else if len != 0 {
            return self.on_data(&header, buffer, len);
        }
        self.repost(buffer);
    }

    fn on_data(&mut self, header: &Header, buffer: Buffer, len: usize) {
        let message = self.keep(buffer, len);
        self.recent.insert(header.connection.get());
        let connection = self.connection(header.connection.get());
        let Some(message) = message else {
            connection.failure.get_or_insert(Failure::OutOfMemory);
            return;
        };
        if let Err(message) = connection.window.on_message(header, message) {
            connection.failure.get_or_insert(Failure::Malformed);
            self.release(message);
        }
    }

    /// Tries again what the provider has put off.
    #[cold]
    fn retry(&mut self) {
        for buffer in std::mem::take(&mut self.unposted) {
            self.repost(buffer);
        }
        for name in std::mem::take(&mut self.blocked) {
            let Some(connection) = self.connections.get_mut(&name) else { continue };
            if self.free.is_empty() && !self.can_grow {
                self.block(name);
            } else if connection.unsent.is_empty() {
                self.wakeups.wake(&mut connection.member);
            }
            self.push(name);
            self.report(name, |window| window.owes_acknowledgement() || window.owes_credits());
        }
    }

    /// Lets the provider work, and hands out what has finished. Says whether there was anything.
    fn drain(&mut self) -> bool {
        let (mut completions, mut has_found) = (std::mem::take(&mut self.completions), false);
        // The bound keeps a flood from holding one caller here.
        for _ in 0..RECEIVES / BATCH {
            if let Err(error) = self.endpoint.poll(&mut completions) {
                self.fail_all(error);
            }
            let count = completions.len();
            for Completion { buffer, sender, outcome } in completions.drain(..) {
                match sender {
                    Some(name) => self.on_sent(name, buffer, outcome),
                    None => self.on_received(buffer, outcome.unwrap_or(0)),
                }
            }
            has_found |= count != 0;
            if count < BATCH {
                break;
            }
        }
        self.completions = completions;
        if has_found {
            self.wakeups.on_completion();
        }
        if !self.blocked.is_empty() || !self.unposted.is_empty() {
            self.retry();
        }
        has_found
    }
}

/// What a channel asks for.
impl State {
    /// `token` is how the connection is named when it is to be served.
    pub(super) fn add(&mut self, name: u64, token: Token) {
        let connection = Connection {
            member: self.wakeups.join(token),
            peer: None,
            window: Window::new(),
            unsent: VecDeque::new(),
            in_flight: 0,
            failure: None,
        };
        self.connections.insert(name, connection);
    }

    pub(super) fn remove(&mut self, name: u64, draft: Option<Draft>) {
        let Some(connection) = self.connections.remove(&name) else { return };
        self.wakeups.leave(connection.member);
        self.in_flight -= connection.in_flight;
        self.free.extend(connection.unsent.into_iter().chain(draft).map(|draft| draft.buffer));
        for message in connection.window.into_messages() {
            self.release(message);
        }
    }

    pub(super) fn connect(
        &mut self,
        name: u64,
        address: &[u8],
        their_name: u64,
    ) -> Result<(), String> {
        let peer = match self.peers.get(address) {
            Some(&known) => known,
            None => self.endpoint.insert(address)?,
        };
        self.peers.insert(address.into(), peer);
        self.connection(name).peer = Some((peer, their_name));
        Ok(())
    }

    /// `None` without a credit or a buffer. The connection is woken when that changes.
    pub(super) fn begin(&mut self, name: u64) -> Option<Draft> {
        let Connection { window, unsent, failure, .. } = self.connection(name);
        let waiting = unsent.iter().filter(|draft| draft.len != 0).count() as u64;
        if window.credits() > waiting && failure.is_none() { self.take_buffer(name) } else { None }
    }

    pub(super) fn send(&mut self, name: u64, draft: Draft) {
        self.connection(name).unsent.push_back(draft);
        self.push(name);
    }

    /// The connection's next message. A failure shows once all that has reached this host is taken.
    pub(super) fn receive(&mut self, name: u64) -> Result<Option<Message>, Failure> {
        if !self.connection(name).window.has_input() {
            self.drain();
        }
        let connection = self.connection(name);
        let (false, Some(failure)) = (connection.window.has_input(), connection.failure) else {
            return Ok(connection.window.take());
        };
        // A provider may need a second call to hand over what the first has read.
        for _ in 0..RECEIVES {
            if !self.drain() && !self.drain() {
                break;
            }
        }
        self.connection(name).window.take().map(Some).ok_or(failure)
    }

    pub(super) fn set_mode(&mut self, name: u64, mode: Mode) {
        if let Some(connection) = self.connections.get_mut(&name) {
            self.wakeups.set_mode(&mut connection.member, mode);
        }
    }

    /// Has the progress thread hear of the endpoint's next work.
    pub(super) fn watch(&mut self) {
        if self.wakeups.is_asleep() || self.has_failed {
            return;
        }
        if !self.wakeups.has_wait_fd() {
            return self.wakeups.look_again();
        }
        // ofi_rxm refuses for up to 10 ms while it connects, so the tries are few.
        for _ in 0..4 {
            self.drain();
            if self.endpoint.may_sleep() {
                // A provider repeats a send by its own clock, with no event.
                let is_busy =
                    self.in_flight != 0 || !self.blocked.is_empty() || !self.unposted.is_empty();
                return self.wakeups.watch_fd(is_busy);
            }
        }
        self.wakeups.look_again();
    }
}

pub(super) struct Worker {
    /// The address of its endpoint.
    pub(super) address: Vec<u8>,
    pub(super) state: Lock<State>,
}

impl Worker {
    /// The events of both tokens must go to [`Self::on_event`].
    pub(super) fn open(
        choice: &Choice,
        poller: &Arc<Poller>,
        tokens: [Token; 2],
    ) -> Result<Arc<Self>, String> {
        let (mut endpoint, wait_fd) = Endpoint::open(&choice.info)?;
        let wakeups = Wakeups::new(wait_fd, poller, tokens).map_err(|error| error.to_string())?;
        let address = endpoint.name()?;
        let mut state = State {
            connections: FxHashMap::default(),
            blocked: FxHashSet::default(),
            recent: FxHashSet::default(),
            in_flight: 0,
            peers: FxHashMap::default(),
            free: endpoint.new_buffers(SEND_BUFFERS)?,
            can_grow: true,
            unposted: endpoint.new_buffers(RECEIVES)?,
            lent: 0,
            completions: Vec::with_capacity(BATCH),
            has_failed: false,
            wakeups,
            endpoint,
        };
        state.retry();
        if state.has_failed {
            return Err("libfabric refuses a receive; FI_LOG_LEVEL=warn says more".into());
        }
        Ok(Arc::new(Self { address, state: Lock::new(state) }))
    }

    pub(super) fn has_failed(&self) -> bool {
        self.state.lock().has_failed
    }

    /// Adds the tokens of the connections that are to be served.
    pub(super) fn on_event(&self, token: Token, due: &mut Vec<Token>) {
        let state = &mut *self.state.lock();
        if state.wakeups.on_event(token) {
            // The peer's sends must not wait for a VI that is busy or stuck.
            for name in std::mem::take(&mut state.recent) {
                if state.connections.contains_key(&name) {
                    state.report(name, Window::owes_acknowledgement);
                }
            }
        }
        let has_found_work = state.drain();
        if state.wakeups.needs_watch(has_found_work) {
            state.watch();
        }
        state.wakeups.take_due(due);
        state.wakeups.after_use();
    }
}
