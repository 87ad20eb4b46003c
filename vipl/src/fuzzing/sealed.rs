//! The sealed records of encrypted TCP, against a socket that is slow and a network that alters them.

use std::io;

use crate::os::span::Span;
use crate::transport::cipher::{Cipher, Ciphers};
use crate::transport::tcp::encryption::Encryption;

/// The stream that is sent is this pattern, over and over.
const PERIOD: usize = 251;

/// The input picks the sizes of offers, writes and reads, and what happens to the bytes on the way.
/// The receiver must get a beginning of what the sender was told had been taken, and all of it if
/// the network did nothing. Gives the number of bytes that arrived.
pub fn sealed(input: &[u8]) -> usize {
    let pattern: Vec<_> = (0..PERIOD + (1 << 17)).map(|at| (at % PERIOD) as u8).collect();
    let ciphers = Ciphers { outbound: Cipher::new(&[1; 32]), inbound: Cipher::new(&[1; 32]) };
    let mut loopback = Loopback {
        encryption: Encryption::new(ciphers).unwrap(),
        pattern,
        wire: Vec::new(),
        taken: 0,
        received: 0,
        has_failed: false,
    };
    let mut is_altered = false;
    for &[action, a, b, c] in input.as_chunks().0.iter().take(64) {
        // The squares give many small sizes, and some of several records.
        let (size, other) = (1 + 2 * usize::from(a).pow(2), 2 * usize::from(b).pow(2));
        let wire = &mut loopback.wire;
        let at = usize::from(u16::from_le_bytes([a, b])) % wire.len().max(1);
        let stretch = at..wire.len().min(at + usize::from(c));
        match action % 32 {
            0 if !wire.is_empty() => wire[at] ^= c,
            1 => drop(wire.drain(stretch)),
            2 => drop(wire.splice(at..at, wire[stretch].to_vec())),
            3 => wire[stretch].reverse(),
            4..=19 => loopback.send(size, other),
            _ => _ = loopback.receive(size, other),
        }
        is_altered |= action % 32 < 4;
    }
    while loopback.receive(1 << 16, usize::MAX) {}
    if !is_altered {
        assert!(!loopback.has_failed && loopback.received == loopback.taken);
    }
    loopback.received
}

/// Both directions have one key, so that what it sends, it can receive.
struct Loopback {
    encryption: Encryption,
    pattern: Vec<u8>,
    wire: Vec<u8>,
    taken: usize,
    received: usize,
    has_failed: bool,
}

impl Loopback {
    /// Offers the next `size` bytes, in two spans, to a socket with that much `room`.
    fn send(&mut self, size: usize, mut room: usize) {
        let (first, second) = self.pattern[self.taken % PERIOD..][..size].split_at(size / 3);
        let write = |bytes: &[u8]| {
            let count @ 1.. = bytes.len().min(room) else {
                return Err(io::ErrorKind::WouldBlock.into());
            };
            room -= count;
            self.wire.extend(&bytes[..count]);
            Ok(count)
        };
        // SAFETY: the spans are of the pattern.
        let sent = unsafe { self.encryption.sealer.send(&[first, second].map(Span::of), write) };
        let count = sent.unwrap_or(0);
        assert!(count <= size);
        self.taken += count;
    }

    /// Receives up to `size` bytes from a socket where `arrived` are ready. Says whether any came.
    fn receive(&mut self, size: usize, mut arrived: usize) -> bool {
        let mut bytes = vec![0; size];
        let had_input = self.encryption.opener.has_input();
        let read = |room: Span| {
            let count @ 1.. = room.len.min(arrived).min(self.wire.len()) else {
                return Err(io::ErrorKind::WouldBlock.into());
            };
            arrived -= count;
            // SAFETY: the opener has lent the room.
            unsafe { room.copy_from(Span::of(&self.wire[..count])) };
            self.wire.drain(..count);
            Ok(count)
        };
        // SAFETY: the span is of our own vector, and `read` fills what it says.
        let result = unsafe { self.encryption.opener.receive(&[Span::of_mut(&mut bytes)], read) };
        let count = *result.as_ref().unwrap_or(&0);
        assert!(bytes[..count] == self.pattern[self.received % PERIOD..][..count]);
        assert!(bytes[count..].iter().all(|&byte| byte == 0), "unchecked bytes were given out");
        self.received += count;
        assert!(self.received <= self.taken);
        let fails = result.is_err_and(|error| error.kind() == io::ErrorKind::InvalidData);
        assert!(fails || !self.has_failed, "it went on after a bad record");
        assert!(fails || count != 0 || !had_input, "it announced input, and gave none");
        self.has_failed = fails;
        count != 0
    }
}
