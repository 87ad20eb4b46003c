//! A relay between a client and a NIC's TCP port. It keeps a copy of what passes, and may tamper
//! with it. docs/protocol.md gives the formats.

use std::io::{Read, Write};
use std::net::{Shutdown, SocketAddr, TcpListener, TcpStream};
use std::sync::{Arc, Mutex};
use std::thread;

pub const PACKET_LEN: usize = 256;
/// A sealed record has a length, its complement, the data and a tag.
pub const HEADER_LEN: usize = 4;
pub const TAG_LEN: usize = 16;
pub const LONGEST_DATA: usize = 16 << 10;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Towards {
    Server,
    Client,
}

/// Gets each handshake packet and each sealed record in turn, and gives the bytes to send in its
/// place, or `None` to hang up.
pub type Tamper = Box<dyn FnMut(Towards, Vec<u8>) -> Option<Vec<u8>> + Send>;

struct Shared {
    tamper: Tamper,
    seen: Vec<(Towards, Vec<u8>)>,
}

pub struct Relay {
    pub address: SocketAddr,
    shared: Arc<Mutex<Shared>>,
}

impl Relay {
    pub fn honest(server: SocketAddr) -> Self {
        Self::tampering(server, Box::new(|_, bytes| Some(bytes)))
    }

    /// Its threads run until the process ends.
    pub fn tampering(server: SocketAddr, tamper: Tamper) -> Self {
        let listener = TcpListener::bind((server.ip(), 0)).unwrap();
        let shared = Arc::new(Mutex::new(Shared { tamper, seen: Vec::new() }));
        let relay = Self { address: listener.local_addr().unwrap(), shared: shared.clone() };
        thread::spawn(move || {
            for client in listener.incoming() {
                let Ok(server) = TcpStream::connect(server) else { continue };
                let (client, server) = (Arc::new(client.unwrap()), Arc::new(server));
                let directions = [
                    (Towards::Server, client.clone(), server.clone()),
                    (Towards::Client, server, client),
                ];
                for (towards, from, to) in directions {
                    let shared = shared.clone();
                    thread::spawn(move || pass_on(towards, &from, &to, &shared));
                }
            }
        });
        relay
    }

    /// The packets and records that have come for one end, before any tampering.
    pub fn seen(&self, towards: Towards) -> Vec<Vec<u8>> {
        let shared = self.shared.lock().unwrap();
        shared.seen.iter().filter(|it| it.0 == towards).map(|it| it.1.clone()).collect()
    }

    /// Whether these bytes have passed in either direction.
    pub fn has_seen(&self, wanted: &[u8]) -> bool {
        [Towards::Server, Towards::Client].into_iter().any(|towards| {
            self.seen(towards).concat().windows(wanted.len()).any(|bytes| bytes == wanted)
        })
    }
}

fn pass_on(towards: Towards, mut from: &TcpStream, mut to: &TcpStream, shared: &Mutex<Shared>) {
    to.set_nodelay(true).unwrap();
    let (mut input, mut chunk) = (Vec::new(), vec![0; 64 << 10]);
    'stream: while let Ok(count @ 1..) = from.read(&mut chunk) {
        input.extend(&chunk[..count]);
        while let Some(len) = whole_unit(&input) {
            let unit: Vec<_> = input.drain(..len).collect();
            let mut shared = shared.lock().unwrap();
            shared.seen.push((towards, unit.clone()));
            let output = (shared.tamper)(towards, unit);
            drop(shared);
            if output.is_none_or(|bytes| to.write_all(&bytes).is_err()) {
                break 'stream;
            }
        }
    }
    let _ = to.shutdown(Shutdown::Write);
}

/// The length of the packet or the record at the start of `input`, once all of it is there.
fn whole_unit(input: &[u8]) -> Option<usize> {
    let len = match *input.first_chunk()? {
        [b'V', b'I', b'P', b'L'] => PACKET_LEN,
        [a, b, c, d] if [a, b] == [!c, !d] => {
            HEADER_LEN + usize::from(u16::from_le_bytes([a, b])) + TAG_LEN
        }
        // The connection is plain.
        _ => input.len(),
    };
    if len <= input.len() { Some(len) } else { None }
}
