//! A connection's ordered, lossless stream of messages. Their bytes are copied outside the worker's lock.

use std::io;
use std::sync::Arc;

use super::wakeups::Mode;
use super::window::Window;
use super::worker::{Connection, Draft, Message, State, Worker};
use crate::os::poller::Token;
use crate::os::span::Span;
use crate::transport::pipe::Failure;

pub(super) struct Channel {
    pub(super) name: u64,
    /// How many messages have been written, but for the draft.
    sent: u64,
    draft: Option<Draft>,
    /// The message that is being read, and what is left of it.
    input: Option<(Message, Span)>,
    worker: Arc<Worker>,
}

impl Channel {
    /// `token` is how the connection is named when it is to be served.
    pub(super) fn new(worker: Arc<Worker>, token: Token) -> io::Result<Self> {
        let name = u64::from_ne_bytes(crate::os::random()?);
        worker.state.lock().add(name, token);
        Ok(Self { name, sent: 0, draft: None, input: None, worker })
    }

    #[inline]
    fn with<T>(&self, work: impl FnOnce(&mut State, u64) -> T) -> T {
        let state = &mut *self.worker.state.lock();
        let result = work(state, self.name);
        state.wakeups.after_use();
        result
    }

    pub(super) fn connect(&mut self, address: &[u8], their_name: u64) -> Result<(), String> {
        self.with(|state, name| state.connect(name, address, their_name))
    }

    pub(super) fn rename(&mut self, token: Token) {
        self.with(|state, name| {
            state.set_mode(name, Mode::Due);
            state.connection(name).member.token = token;
        });
    }

    /// Room for at least that many bytes, of which `fill` keeps some.
    #[inline]
    pub(super) fn room(&mut self, least: usize) -> Option<Span> {
        if self.draft.as_ref().is_some_and(|draft| draft.room().len < least) {
            self.flush();
        }
        if self.draft.is_none() {
            self.draft = self.with(State::begin);
        }
        Some(self.draft.as_ref()?.room())
    }

    #[inline]
    pub(super) fn fill(&mut self, len: usize) {
        self.draft.as_mut().expect("there was room").len += len;
    }

    #[inline]
    pub(super) fn flush(&mut self) {
        let Some(draft) = self.draft.take_if(|draft| draft.len != 0) else { return };
        self.sent += 1;
        self.with(|state, name| state.send(name, draft));
    }

    /// How many messages have been begun.
    pub(super) fn written(&self) -> u64 {
        self.sent + u64::from(self.draft.as_ref().is_some_and(|draft| draft.len != 0))
    }

    /// How many of them the peer has.
    pub(super) fn departed(&self) -> u64 {
        self.with(|state, name| state.connection(name).window.acknowledged())
    }

    /// What is left of the oldest message. `Err` once nothing more will come.
    ///
    /// Our next message would carry the acknowledgement for free. So it is sent by itself only if
    /// the caller `is_waiting` and nothing has come.
    #[inline]
    pub(super) fn input(&mut self, is_waiting: bool) -> Result<Option<Span>, Failure> {
        if let Some((_, rest)) = &self.input
            && rest.len != 0
        {
            return Ok(Some(*rest));
        }
        let finished = self.input.take();
        let next = self.with(|state, name| {
            if let Some((message, _)) = finished {
                state.release(message);
            }
            let next = state.receive(name)?;
            let is_idle = is_waiting && next.is_none();
            state.report(name, |it| it.owes_credits() || (is_idle && it.owes_acknowledgement()));
            Ok(next)
        })?;
        let Some(message) = next else { return Ok(None) };
        let data = message.data();
        self.input = Some((message, data));
        Ok(Some(data))
    }

    /// Drops that many bytes of the input.
    #[inline]
    pub(super) fn advance(&mut self, len: usize) {
        if let Some((_, rest)) = &mut self.input {
            *rest = rest.skip(len);
        }
    }

    pub(super) fn has_input(&self) -> bool {
        self.input.as_ref().is_some_and(|(_, rest)| rest.len != 0)
            || self.with(|state, name| state.connection(name).window.has_input())
    }

    /// Takes the socket's news, which shows once the input that has reached this host has been read.
    pub(super) fn fail(&mut self, news: Failure) {
        self.with(|state, name| {
            let Connection { window, failure, .. } = state.connection(name);
            // After an earlier failure, messages may have been lost while the peer was still there.
            if failure.is_none() && news == Failure::HungUp {
                window.on_hang_up();
            }
            failure.get_or_insert(news);
        });
    }

    /// Has the connection served at its next message. A poll must follow.
    pub(super) fn arm(&mut self) {
        // An idle connection must not keep a receive buffer.
        let finished = self.input.take_if(|(_, rest)| rest.len == 0);
        self.with(|state, name| {
            if let Some((message, _)) = finished {
                state.release(message);
            }
            state.set_mode(name, Mode::Due);
            state.report(name, Window::owes_acknowledgement);
            state.watch();
            // The watch may have found more.
            state.report(name, Window::owes_acknowledgement);
            state.set_mode(name, Mode::Armed);
        });
    }

    /// Its callers are polling, and it will be armed within a tick of their stopping.
    pub(super) fn disarm(&mut self) {
        self.with(|state, name| state.set_mode(name, Mode::Polled));
    }
}

impl Drop for Channel {
    fn drop(&mut self) {
        let (draft, input) = (self.draft.take(), self.input.take());
        self.with(|state, name| {
            if let Some((message, _)) = input {
                state.release(message);
            }
            state.remove(name, draft);
        });
    }
}
