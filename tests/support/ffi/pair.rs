//! Two processes with a connected VI each.

use std::ops::Deref;

use super::*;

pub struct End<'a> {
    pub nic: Nic,
    pub vi: Vi,
    pub peer: &'a Peer,
    pub level: u16,
    is_client: bool,
}

impl Deref for End<'_> {
    type Target = Nic;

    fn deref(&self) -> &Nic {
        &self.nic
    }
}

/// Runs `client` here and `server` in a child. Neither process ends before both are done.
pub fn connected(level: u16, client: impl FnOnce(&End), server: impl FnOnce(&End)) {
    connected_with(level, |nic| nic.vi(level), client, server);
}

pub fn connected_with(
    level: u16,
    make: impl Fn(&Nic) -> Vi,
    client: impl FnOnce(&End),
    server: impl FnOnce(&End),
) {
    two(
        |peer| End::run(peer, true, level, &make, client),
        |peer| End::run(peer, false, level, &make, server),
    );
}

impl End<'_> {
    /// One process's part of `connected_with`.
    pub fn run(
        peer: &Peer,
        is_client: bool,
        level: u16,
        make: impl Fn(&Nic) -> Vi,
        work: impl FnOnce(&End),
    ) {
        let nic = Nic::beside(peer);
        let end = End { vi: make(&nic), nic, peer, level, is_client };
        end.join(end.vi);
        assert!(crate::transport().contains(end.vi.transport()));
        peer.meet();
        work(&end);
        if !(is_client && peer.has_ended()) {
            peer.meet();
        }
    }

    /// Connects a VI to the one for which the peer calls this.
    pub fn join(&self, vi: Vi) -> Vi {
        if self.is_client {
            self.connect(vi)
        } else {
            self.accept(vi)
        }
        vi
    }

    pub fn meet(&self) {
        self.peer.meet();
    }

    pub fn send(&self, segments: &[Segment]) -> Desc {
        self.vi.post(Send, self.descriptor(VIP_CONTROL_OP_SENDRECV, segments))
    }

    pub fn recv(&self, segments: &[Segment]) -> Desc {
        self.vi.post(Recv, self.descriptor(VIP_CONTROL_OP_SENDRECV, segments))
    }

    /// An RDMA descriptor that is not posted yet.
    pub fn rdma(&self, control: u16, remote: Segment, local: &[Segment]) -> Desc {
        self.descriptor(control, &[&[remote], local].concat())
    }

    pub fn write(&self, remote: Segment, local: &[Segment]) -> Desc {
        self.vi.post(Send, self.rdma(VIP_CONTROL_OP_RDMAWRITE, remote, local))
    }

    pub fn write_and_announce(&self, remote: Segment, local: &[Segment], value: u32) -> Desc {
        self.vi.post(Send, self.rdma(VIP_CONTROL_OP_RDMAWRITE, remote, local).with_immediate(value))
    }

    pub fn read(&self, remote: Segment, local: &[Segment]) -> Desc {
        self.vi.post(Send, self.rdma(VIP_CONTROL_OP_RDMAREAD, remote, local))
    }

    #[track_caller]
    pub fn sent(&self, descriptor: Desc, status: u32) -> Desc {
        self.vi.expect(Send, descriptor, status)
    }

    #[track_caller]
    pub fn received(&self, descriptor: Desc, status: u32) -> Desc {
        self.vi.expect(Recv, descriptor, status)
    }

    /// Both ends call this. Afterwards, all that the client posted before has taken effect.
    #[track_caller]
    pub fn settle(&self) {
        let receive = (!self.is_client).then(|| self.recv(&[]));
        self.meet();
        match receive {
            Some(receive) => self.received(receive, RECEIVED),
            None => self.sent(self.send(&[]), SENT),
        };
        self.meet();
    }

    /// Both ends call this after a fault: it breaks a reliable connection, and no other.
    #[track_caller]
    pub fn after_fault(&self) {
        if self.level & UNRELIABLE != 0 {
            self.settle();
            assert_eq!(self.vi.state(), VIP_STATE_CONNECTED);
        } else {
            self.expect_error(VIP_ERROR_CONN_LOST, self.vi);
            assert_eq!(self.vi.state(), VIP_STATE_ERROR);
        }
        self.assert_no_error();
    }

    /// Both ends call this: `after_fault`, and then a fresh connection if the old one broke.
    #[track_caller]
    pub fn recover(&self) {
        self.after_fault();
        if self.level & RELIABLE != 0 {
            self.meet();
            self.vi.disconnect();
            self.join(self.vi);
        }
        self.meet();
    }
}
