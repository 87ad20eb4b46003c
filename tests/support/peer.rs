//! Two processes that keep in step over a socket, apart from the library under test.

use std::cell::Cell;
use std::io::{Read, Write};
use std::net::SocketAddr;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;

use nix::sys::signal::{Signal, kill};
use nix::sys::wait::{WaitPidFlag, WaitStatus, waitpid};
use nix::unistd::Pid;

use crate::{process, settings};

/// The other process.
pub struct Peer {
    line: UnixStream,
    /// Set in the first process, until the second has been reaped.
    child: Cell<Option<Pid>>,
    has_ended: Cell<bool>,
}

/// Runs `first` here and `second` in a child, and fails if either does.
pub fn two(first: impl FnOnce(&Peer), second: impl FnOnce(&Peer)) {
    let (near, far) = UnixStream::pair().expect("socketpair");
    let mut near = Some(near);
    let child = process::spawn(|| {
        near = None;
        settings::become_second();
        second(&Peer::over(far.into()));
    });
    let peer = Peer::over(near.expect("kept in the parent").into());
    peer.child.set(Some(child));
    first(&peer);
    if peer.child.get().is_some() {
        peer.await_exit();
    }
}

impl Peer {
    /// The process at the other end of a stream socket, which may be on another host.
    pub fn over(socket: OwnedFd) -> Self {
        Self { line: socket.into(), child: None.into(), has_ended: false.into() }
    }

    /// Sends a number.
    #[track_caller]
    pub fn tell(&self, value: u64) {
        (&self.line).write_all(&value.to_ne_bytes()).expect("the other process has ended");
    }

    /// Waits for a number.
    #[track_caller]
    pub fn hear(&self) -> u64 {
        let mut bytes = [0; 8];
        (&self.line).read_exact(&mut bytes).expect("the other process has ended");
        u64::from_ne_bytes(bytes)
    }

    /// Sends a byte string.
    #[track_caller]
    pub fn tell_bytes(&self, bytes: &[u8]) {
        self.tell(bytes.len() as u64);
        (&self.line).write_all(bytes).expect("the other process has ended");
    }

    /// Waits for a byte string.
    #[track_caller]
    pub fn hear_bytes(&self) -> Vec<u8> {
        let mut bytes = vec![0; self.hear() as usize];
        (&self.line).read_exact(&mut bytes).expect("the other process has ended");
        bytes
    }

    /// Sends a NIC's host address.
    #[track_caller]
    pub fn tell_host(&self, host: SocketAddr) {
        self.tell_bytes(host.to_string().as_bytes());
    }

    /// Waits for a NIC's host address.
    #[track_caller]
    pub fn hear_host(&self) -> SocketAddr {
        String::from_utf8(self.hear_bytes()).expect("text").parse().expect("a host address")
    }

    /// Waits until both processes are here.
    #[track_caller]
    pub fn meet(&self) {
        const MEETING: u64 = u64::from_ne_bytes(*b"meeting!");
        self.tell(MEETING);
        assert_eq!(self.hear(), MEETING, "the processes are out of step");
    }

    /// Whether the first process has seen the second end.
    pub fn has_ended(&self) -> bool {
        self.has_ended.get()
    }

    fn child(&self) -> Pid {
        self.child.get().expect("only the first process can do this, while the second lives")
    }

    /// Stops the second process, and returns once it has stopped.
    pub fn stop(&self) {
        kill(self.child(), Signal::SIGSTOP).expect("kill");
        let status = waitpid(self.child(), Some(WaitPidFlag::WUNTRACED));
        assert_eq!(status, Ok(WaitStatus::Stopped(self.child(), Signal::SIGSTOP)));
    }

    /// Lets the second process go on.
    pub fn resume(&self) {
        kill(self.child(), Signal::SIGCONT).expect("kill");
    }

    /// Kills the second process, and returns once it is gone.
    #[track_caller]
    pub fn kill(&self) {
        kill(self.child(), Signal::SIGKILL).expect("kill");
        self.reap(WaitStatus::Signaled(self.child(), Signal::SIGKILL, false));
    }

    /// Waits for the second process to end well.
    #[track_caller]
    pub fn await_exit(&self) {
        self.reap(WaitStatus::Exited(self.child(), 0));
    }

    #[track_caller]
    fn reap(&self, expected: WaitStatus) {
        assert_eq!(waitpid(self.child(), None), Ok(expected), "the second process");
        self.child.set(None);
        self.has_ended.set(true);
    }
}
