//! Offers of receives. VIA has no tags: the nth message meets the nth receive. So a receiver can say
//! where a message will go before it has been sent.

use zerocopy::little_endian::{U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes, Unaligned};

use crate::link::endpoint::Endpoint;
use crate::link::rules;
use crate::os::span::Span;
use crate::transport::{KeyExchange, LARGE_TRANSFER, MAX_OFFERS, ReceiveKey};
use crate::via::path::Path;

/// Offers stop once this many messages have come without a large transfer among them.
const MESSAGES_AFTER_LARGE: u64 = 64;

/// The payload of an `OFFER`.
#[derive(Clone, Copy, Debug, Default, FromBytes, IntoBytes, Immutable, Unaligned)]
#[repr(C)]
pub(in crate::link) struct Offer {
    pub(super) message: U64,
    /// All the receive's buffers lie between these two addresses.
    start: U64,
    end: U64,
    room: U32,
    /// 0 if any message would fail in it.
    is_sound: u8,
    pub(super) key: ReceiveKey,
}

impl Offer {
    pub(super) fn takes(&self, len: usize) -> bool {
        self.is_sound != 0 && len <= self.room.get() as usize
    }

    pub(super) fn extent(&self) -> Span {
        let len = self.end.get().saturating_sub(self.start.get());
        Span::new(self.start.get() as usize, len as usize)
    }
}

/// Which of our receives the peer is still to hear of. Each is named by the message that will meet it.
#[derive(Debug, Default)]
pub(in crate::link) struct Offering {
    /// The next to offer, and the last that is worth it. That is 0 until the peer has asked.
    next: u64,
    last_wanted: u64,
    /// The newest that has ever been offered.
    newest: u64,
    /// The pipe had no room for it. It must go even if its message comes first, since the peer has
    /// to use up every receive that is posted.
    unsent: Option<Offer>,
}

impl Offering {
    /// The peer has asked, perhaps with a new QP on which no receive is posted yet.
    pub(super) fn restart(&mut self, arriving: u64) {
        (self.next, self.last_wanted) = (arriving, arriving + MESSAGES_AFTER_LARGE);
    }

    pub(in crate::link) fn on_large_transfer(&mut self, arriving: u64) {
        if self.last_wanted != 0 {
            self.last_wanted = arriving + MESSAGES_AFTER_LARGE;
        }
    }

    pub(in crate::link) fn on_pipe_gone(&mut self) {
        (self.last_wanted, self.unsent) = (0, None);
    }

    #[inline]
    pub(in crate::link) fn has_offered(&self, message: u64) -> bool {
        message <= self.newest
    }

    /// The message to make an offer for, if one is due. `arriving` meets the oldest receive.
    #[inline]
    pub(in crate::link) fn due(&self, endpoint: &Endpoint, arriving: u64) -> Option<u64> {
        if self.last_wanted == 0 {
            return None;
        }
        if let Some(offer) = &self.unsent {
            return Some(offer.message.get());
        }
        let message = self.next.max(arriving);
        let is_due = message <= self.last_wanted
            && message - arriving < endpoint.recv.unfinished().min(MAX_OFFERS) as u64;
        if is_due { Some(message) } else { None }
    }

    /// The offer for the message that is due.
    pub(in crate::link) fn make(
        &mut self,
        endpoint: &mut Endpoint,
        pipe: &mut dyn KeyExchange,
        message: u64,
        arriving: u64,
    ) -> Offer {
        if self.unsent.is_none() {
            (self.next, self.newest) = (message + 1, self.newest.max(message));
        }
        *self.unsent.get_or_insert_with(|| Self::describe(endpoint, pipe, message, arriving))
    }

    /// Also posts the receive, if it is large.
    fn describe(
        endpoint: &mut Endpoint,
        pipe: &mut dyn KeyExchange,
        message: u64,
        arriving: u64,
    ) -> Offer {
        let unsound = Offer { message: message.into(), ..Offer::default() };
        let posted = *endpoint.recv.waiting((message - arriving) as usize).expect("it is due");
        let Ok(descriptor) = rules::reopen(endpoint, posted, Path::General) else { return unsound };
        let (mut first, mut start, mut end, mut room) = (None, usize::MAX, 0, 0);
        let list = |region, span: Span| {
            if span.len != 0 {
                first.get_or_insert((region, span));
                (start, end) =
                    (start.min(span.address), end.max(span.address.wrapping_add(span.len)));
                room += span.len;
            }
        };
        let limit = endpoint.attributes.max_transfer_size;
        let checked = rules::check_recv(endpoint, posted, descriptor, limit, Path::General, list);
        if checked.and_then(|checked| checked.takes(0)).is_err() {
            return unsound;
        }
        let key = match first {
            Some((region, buffer)) if buffer.len >= LARGE_TRANSFER => {
                pipe.post_receive(message, region, buffer)
            }
            _ => ReceiveKey::default(),
        };
        let (start, end) = ((start as u64).into(), (end as u64).into());
        Offer { start, end, room: (room as u32).into(), is_sound: 1, key, ..unsound }
    }

    pub(in crate::link) fn on_sent(&mut self) {
        self.unsent = None;
    }
}
