//! Encrypts a TCP connection's byte stream, beneath the pipe's own framing. It has no I/O of its own.
//!
//! The stream is cut into *sealed records*: a length, its complement, and one Noise message. Bytes
//! are sealed and opened only in our own buffers. So the program cannot change them under the
//! cipher, and none reaches the program before its tag is checked.

use std::io;
use std::ops::Range;

use crate::os::heap;
use crate::os::span::{Cursor, Span};
use crate::transport::cipher::{Cipher, Ciphers, TAG_LEN};

/// The complement shows a changed length at once, where the tag would wait for bytes that may never
/// come.
const HEADER_LEN: usize = 4;
const OVERHEAD: usize = HEADER_LEN + TAG_LEN;

/// A record of this size stays in the first-level cache between its copy and its cipher.
pub(crate) const LONGEST_PLAINTEXT: usize = 16 << 10;

/// One system call moves this much, which holds a message of 64 KiB with its frame.
const BUFFER_LEN: usize = 5 * (LONGEST_PLAINTEXT + OVERHEAD);

/// A send fills its buffer at most this often, so that its caller returns to other work.
const BUFFERS_PER_SEND: usize = 16;

pub(crate) struct Encryption {
    pub(crate) sealer: Sealer,
    pub(crate) opener: Opener,
}

impl Encryption {
    pub(crate) fn new(ciphers: Ciphers) -> io::Result<Self> {
        Ok(Self {
            sealer: Sealer {
                cipher: ciphers.outbound,
                buffer: heap::with_capacity(BUFFER_LEN)?,
                oldest: 0,
                written: 0,
                untaken: 0,
                source: Cursor::default(),
            },
            opener: Opener {
                cipher: ciphers.inbound,
                buffer: heap::with_capacity(BUFFER_LEN)?,
                unread: 0..0,
                next: 0,
                is_broken: false,
                was_filled: false,
                target: Cursor::default(),
            },
        })
    }
}

enum Header {
    Incomplete,
    Invalid,
    /// The length of the record's plaintext.
    Valid(usize),
}

impl Header {
    fn read(record: &[u8]) -> Self {
        let Some(&[a, b, c, d]) = record.first_chunk() else { return Self::Incomplete };
        let (len, complement) = (u16::from_le_bytes([a, b]), u16::from_le_bytes([c, d]));
        if complement == !len && (1..=LONGEST_PLAINTEXT).contains(&len.into()) {
            Self::Valid(len.into())
        } else {
            Self::Invalid
        }
    }
}

fn spare_room(buffer: &mut Vec<u8>) -> Span {
    Span::new(buffer.as_mut_ptr().expose_provenance(), BUFFER_LEN).skip(buffer.len())
}

fn point_at(cursor: &mut Cursor, spans: &[Span]) {
    cursor.clear();
    for &span in spans {
        cursor.push(span);
    }
}

pub(crate) struct Sealer {
    cipher: Cipher,
    /// Sealed records. The socket has taken `written` bytes, and all records before `oldest`.
    buffer: Vec<u8>,
    oldest: usize,
    written: usize,
    /// The plaintext of the records from `oldest` on, in bytes.
    untaken: usize,
    source: Cursor,
}

impl Sealer {
    /// Sends like a socket, through `write`, and says how many of the bytes were taken.
    ///
    /// Bytes count as taken only once `write` has taken the whole of their record, so the caller's
    /// view of what is still to be sent stays true. It must offer the rest again. What was sealed
    /// before is then sent as it is, and never sealed twice.
    ///
    /// # Safety
    /// The spans are readable.
    pub(crate) unsafe fn send(
        &mut self,
        spans: &[Span],
        write: impl FnMut(&[u8]) -> io::Result<usize>,
    ) -> io::Result<usize> {
        point_at(&mut self.source, spans);
        let offered = self.source.remaining();
        self.source.advance(self.untaken.min(offered));
        // SAFETY: as the caller promises.
        unsafe { self.send_up_to(offered, write) }
    }

    /// Sends what has been sealed, for a caller that will not offer all of it again.
    pub(crate) fn send_sealed(
        &mut self,
        write: impl FnMut(&[u8]) -> io::Result<usize>,
    ) -> io::Result<usize> {
        self.source.clear();
        // SAFETY: the source is empty.
        unsafe { self.send_up_to(self.untaken, write) }
    }

    /// Whether the socket has taken a part of a record, which no count of taken bytes shows.
    pub(crate) fn is_within_record(&self) -> bool {
        self.written != self.oldest
    }

    /// # Safety
    /// The rest of the source is readable.
    unsafe fn send_up_to(
        &mut self,
        offered: usize,
        mut write: impl FnMut(&[u8]) -> io::Result<usize>,
    ) -> io::Result<usize> {
        let mut taken = 0;
        for _ in 0..BUFFERS_PER_SEND {
            if self.untaken == 0 {
                // SAFETY: as the caller promises.
                unsafe { self.fill() };
            }
            // A record goes out only while all of it is on offer, or it could not be reported.
            let (end, _) = self.records_within(self.buffer.len(), offered - taken);
            if end <= self.written {
                break;
            }
            match write(&self.buffer[self.written..end]) {
                Ok(count) => self.written += count,
                Err(error) if taken == 0 => return Err(error),
                Err(_) => break,
            }
            let (oldest, plaintext) = self.records_within(self.written, self.untaken);
            self.oldest = oldest;
            self.untaken -= plaintext;
            taken += plaintext;
            if self.untaken != 0 || taken == offered {
                break;
            }
        }
        Ok(taken)
    }

    /// Seals as much of the source as the buffer holds.
    ///
    /// # Safety
    /// The rest of the source is readable.
    unsafe fn fill(&mut self) {
        self.buffer.clear();
        (self.oldest, self.written) = (0, 0);
        while self.source.remaining() != 0 && self.buffer.len() < BUFFER_LEN {
            let len = self.source.remaining().min(LONGEST_PLAINTEXT);
            self.buffer.extend((len as u16).to_le_bytes());
            self.buffer.extend((!(len as u16)).to_le_bytes());
            let start = self.buffer.len();
            // SAFETY: the buffer holds a whole number of the longest records, and only the last is
            // shorter, so there is room. The copy fills it, and the caller vouches for the source.
            unsafe {
                self.source.gather(spare_room(&mut self.buffer).take(len));
                self.buffer.set_len(start + len);
            }
            let tag = self.cipher.seal(&mut self.buffer[start..]);
            self.buffer.extend(tag);
            self.untaken += len;
        }
    }

    /// Goes over the records from `oldest` on that end by `end`, and have at most `most` bytes of
    /// plaintext together. Gives where the last of them ends, and how much plaintext they have.
    fn records_within(&self, end: usize, most: usize) -> (usize, usize) {
        let (mut at, mut plaintext) = (self.oldest, 0);
        while let Header::Valid(len) = Header::read(&self.buffer[at..])
            && at + len + OVERHEAD <= end
            && plaintext + len <= most
        {
            at += len + OVERHEAD;
            plaintext += len;
        }
        (at, plaintext)
    }
}

pub(crate) struct Opener {
    cipher: Cipher,
    /// What has been received. `unread` is checked plaintext, and from `next` on it is still sealed.
    buffer: Vec<u8>,
    unread: Range<usize>,
    next: usize,
    /// The record at `next` has failed its check.
    is_broken: bool,
    /// The last read took all the room that there was, so the socket may hold more.
    was_filled: bool,
    target: Cursor,
}

impl Opener {
    /// Receives like a socket, through `read`. After all that came before a record that fails its
    /// check, it gives `InvalidData` for good.
    ///
    /// # Safety
    /// The spans are writable, and `read` fills as much of its span as it says.
    pub(crate) unsafe fn receive(
        &mut self,
        spans: &[Span],
        mut read: impl FnMut(Span) -> io::Result<usize>,
    ) -> io::Result<usize> {
        point_at(&mut self.target, spans);
        let mut given = 0;
        loop {
            if !self.unread.is_empty() {
                let plaintext = Span::of(&self.buffer[self.unread.clone()]);
                // SAFETY: the plaintext is ours, and the caller vouches for the target.
                let count = unsafe { self.target.scatter(plaintext) };
                self.unread.start += count;
                given += count;
            }
            if self.target.remaining() == 0 {
                return Ok(given);
            }
            if self.open_next() {
                continue;
            }
            // A socket reports an error only once, so it is not read while there is a count to give.
            if given != 0 {
                return Ok(given);
            }
            if self.is_broken {
                return Err(io::ErrorKind::InvalidData.into());
            }
            self.buffer.drain(..self.next);
            (self.unread, self.next, self.was_filled) = (0..0, 0, false);
            let count @ 1.. = read(spare_room(&mut self.buffer))? else { return Ok(0) };
            // SAFETY: `read` has filled that much of the spare room.
            unsafe { self.buffer.set_len(self.buffer.len() + count) };
            self.was_filled = self.buffer.len() == BUFFER_LEN;
        }
    }

    /// Whether it may have left bytes in the socket, which an edge-triggered poller would not report.
    pub(crate) fn may_have_left_input(&self) -> bool {
        self.was_filled
    }

    /// Whether `receive` has something to report without reading the socket.
    pub(crate) fn has_input(&self) -> bool {
        let sealed = &self.buffer[self.next..];
        !self.unread.is_empty()
            || match Header::read(sealed) {
                Header::Incomplete => false,
                Header::Invalid => true,
                Header::Valid(len) => len + OVERHEAD <= sealed.len(),
            }
    }

    /// Opens the next record in place, and says whether there was a whole and genuine one.
    fn open_next(&mut self) -> bool {
        let record = &mut self.buffer[self.next..];
        let len = match Header::read(record) {
            Header::Valid(len) if len + OVERHEAD <= record.len() && !self.is_broken => len,
            Header::Valid(_) | Header::Incomplete => return false,
            Header::Invalid => {
                self.is_broken = true;
                return false;
            }
        };
        let message = &mut record[HEADER_LEN..len + OVERHEAD];
        let (bytes, tag) = message.split_last_chunk_mut().expect("a record has a tag");
        if !self.cipher.open(bytes, *tag) {
            self.is_broken = true;
            return false;
        }
        self.unread = self.next + HEADER_LEN..self.next + HEADER_LEN + len;
        self.next += len + OVERHEAD;
        true
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// It can open what it seals.
    fn looped() -> Encryption {
        let ciphers = Ciphers { outbound: Cipher::new(&[1; 32]), inbound: Cipher::new(&[1; 32]) };
        Encryption::new(ciphers).unwrap()
    }

    /// Writes to a socket that has room for `room` bytes in all.
    fn socket(wire: &mut Vec<u8>, room: usize) -> impl FnMut(&[u8]) -> io::Result<usize> {
        move |bytes| {
            let count = bytes.len().min(room - wire.len());
            wire.extend(&bytes[..count]);
            if count == 0 { Err(io::ErrorKind::WouldBlock.into()) } else { Ok(count) }
        }
    }

    fn send(sealer: &mut Sealer, parts: &[&[u8]], wire: &mut Vec<u8>, room: usize) -> usize {
        let spans: Vec<_> = parts.iter().map(|part| Span::of(part)).collect();
        // SAFETY: the spans are of slices.
        unsafe { sealer.send(&spans, socket(wire, room)) }.unwrap_or(0)
    }

    fn receive(opener: &mut Opener, wire: &mut Vec<u8>) -> Vec<u8> {
        let mut bytes = vec![0; 1 << 20];
        let read = |room: Span| {
            let count @ 1.. = room.len.min(wire.len()) else {
                return Err(io::ErrorKind::WouldBlock.into());
            };
            // SAFETY: the opener has lent the room.
            unsafe { room.copy_from(Span::of(&wire[..count])) };
            wire.drain(..count);
            Ok(count)
        };
        // SAFETY: the span is of our own vector, and `read` fills what it says.
        let count = unsafe { opener.receive(&[Span::of_mut(&mut bytes)], read) }.unwrap_or(0);
        bytes.truncate(count);
        bytes
    }

    #[test]
    fn a_record_still_goes_out_when_the_sender_gives_up_its_second_half() {
        let (Encryption { mut sealer, mut opener }, mut wire) = (looped(), Vec::new());
        assert_eq!(send(&mut sealer, &[b"staged", b"bulk"], &mut wire, 3), 0);
        assert!(sealer.is_within_record());
        assert_eq!(send(&mut sealer, &[b"staged"], &mut wire, 1000), 0);
        assert_eq!(sealer.send_sealed(socket(&mut wire, 1000)).unwrap(), 10);
        assert_eq!(sealer.send_sealed(socket(&mut wire, 1000)).unwrap(), 0);
        assert!(!sealer.is_within_record());
        assert_eq!(receive(&mut opener, &mut wire), b"stagedbulk");
    }

    #[test]
    fn the_opener_says_so_while_it_leaves_bytes_in_the_socket() {
        let (Encryption { mut sealer, mut opener }, mut wire) = (looped(), Vec::new());
        let long = vec![7; 3 * BUFFER_LEN];
        send(&mut sealer, &[b"short"], &mut wire, usize::MAX);
        send(&mut sealer, &[&long], &mut wire, usize::MAX);
        let mut received = receive(&mut opener, &mut wire).len();
        while opener.may_have_left_input() {
            received += receive(&mut opener, &mut wire).len();
        }
        assert_eq!((received, wire.len()), (5 + long.len(), 0));
    }
}
