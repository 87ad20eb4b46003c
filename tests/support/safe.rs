//! The rig for the safe API: connected pairs of processes, and short forms of what most tests do.

use std::fmt::Debug;
use std::sync::mpsc::{Receiver, channel};
use std::time::Duration;

use vipl::{
    Address, Completion, Error, ErrorEvent, ErrorKind, Listener, Nic, Region, RemoteAddress, Vi,
    ViBuilder, ViState,
};

pub use crate::{Holdings, allow_many_files, eventually, suite};
use crate::{PATIENCE, Peer, two};

/// For a wait that is meant to time out.
pub const MOMENT: Duration = Duration::from_millis(20);

pub fn nic() -> Nic {
    Nic::new().unwrap()
}

/// Listens, and tells the peer where.
pub fn listen(peer: &Peer, nic: &Nic) -> Listener {
    let listener = nic.listen("test").unwrap();
    peer.tell_host(nic.host());
    listener
}

/// Hears where the peer listens.
pub fn address(peer: &Peer) -> Address {
    Address::new(peer.hear_host(), "test").unwrap()
}

pub fn accept(listener: &Listener, builder: &ViBuilder) -> Vi {
    let vi = builder.create().unwrap();
    listener.wait(PATIENCE).unwrap().accept(&vi).unwrap();
    vi
}

pub fn connect(address: &Address, builder: &ViBuilder) -> Vi {
    let vi = builder.create().unwrap();
    vi.connect(address, PATIENCE).unwrap();
    vi
}

/// Two processes, each with one end of a connection. The first has accepted it.
pub fn pair(first: impl FnOnce(&Peer, &Nic, Vi), second: impl FnOnce(&Peer, &Nic, Vi)) {
    pair_with(|builder| builder, first, second);
}

pub fn pair_with(
    describe: impl Fn(ViBuilder) -> ViBuilder,
    first: impl FnOnce(&Peer, &Nic, Vi),
    second: impl FnOnce(&Peer, &Nic, Vi),
) {
    two(
        |peer| {
            let nic = nic();
            let vi = accept(&listen(peer, &nic), &describe(nic.vi()));
            first(peer, &nic, vi);
        },
        |peer| {
            let nic = nic();
            second(peer, &nic, connect(&address(peer), &describe(nic.vi())));
        },
    );
}

#[track_caller]
pub fn send(nic: &Nic, vi: &mut Vi, bytes: &[u8]) {
    vi.send(nic.buffer_from(bytes).unwrap()).unwrap();
}

#[track_caller]
pub fn expect(nic: &Nic, vi: &mut Vi, bytes: &[u8]) {
    assert!(vi.recv(nic.buffer(bytes.len() + 1).unwrap()).unwrap().data() == bytes);
}

/// Sends back each message until the connection ends, and says how many there were.
pub fn echo(nic: &Nic, vi: &mut Vi) -> u64 {
    let (mut buffer, mut count) = (nic.buffer(1 << 20).unwrap(), 0);
    while let Ok(message) = vi.recv(buffer) {
        count += 1;
        match vi.send(message.into_buffer()) {
            Ok(sent) => buffer = sent.into_buffer(),
            Err(_) => break,
        }
    }
    count
}

#[track_caller]
pub fn number(completion: &Completion) -> u64 {
    assert_eq!(completion.status(), Ok(()));
    u64::from_le_bytes(completion.data().try_into().unwrap())
}

pub fn offer(peer: &Peer, region: &Region) {
    peer.tell_bytes(&region.remote().to_bytes());
}

pub fn offered(peer: &Peer) -> RemoteAddress {
    RemoteAddress::from_bytes(peer.hear_bytes().try_into().unwrap())
}

pub fn contents(region: &Region) -> Vec<u8> {
    let mut bytes = vec![0; region.len()];
    region.read(0, &mut bytes);
    bytes
}

pub fn errors(nic: &Nic) -> Receiver<ErrorEvent> {
    let (sender, events) = channel();
    nic.on_error(move |event| _ = sender.send(event)).unwrap();
    events
}

/// Checks the kind of a failure, and that its text has these words.
#[track_caller]
pub fn fails<T: Debug>(result: Result<T, impl Into<Error>>, kind: ErrorKind, words: &str) {
    let error: Error = result.map_err(Into::into).unwrap_err();
    assert!(error.kind() == kind && error.to_string().contains(words), "{error:?}");
}

#[track_caller]
pub fn await_state(vi: &Vi, state: ViState) {
    eventually("the VI's state", || vi.state() == state);
}
