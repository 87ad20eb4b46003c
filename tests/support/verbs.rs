//! Traffic for the tests of verbs, in the guest and between real hosts. Both ends make each call.

use crate::ffi::*;

/// How many bytes the kernel holds pinned for this process.
pub fn pinned_bytes() -> usize {
    let status = std::fs::read_to_string("/proc/self/status").unwrap();
    let line = status.lines().find_map(|line| line.strip_prefix("VmPin:")).unwrap();
    line.trim_end_matches("kB").trim().parse::<usize>().unwrap() * KIB
}

/// The four parts of a region that the peer may read and write, and the peer's own target.
#[derive(Clone, Copy)]
pub struct Buffers {
    source: Segment,
    inbox: Segment,
    sink: Segment,
    pub target: Segment,
    pub remote: Segment,
}

impl Buffers {
    pub fn new(end: &End, region: Segment) -> Self {
        let [source, inbox, sink, target] =
            [0, 1, 2, 3].map(|index| region.part(index * (region.len / 4), region.len / 4));
        target.tell(end.peer);
        Self { source, inbox, sink, target, remote: Segment::hear(end.peer) }
    }

    /// Writes, sends and reads `len` bytes on `vi`, and checks those that the peer does.
    pub fn exchange(self, end: &End, vi: Vi, len: usize, seed: usize) {
        let [source, inbox, sink, target] =
            [self.source, self.inbox, self.sink, self.target].map(|whole| whole.part(0, len));
        let receive = vi.post(Recv, end.descriptor(VIP_CONTROL_OP_SENDRECV, &[inbox]));
        source.fill(seed);
        end.meet();
        let work = [
            (end.rdma(VIP_CONTROL_OP_RDMAWRITE, self.remote, &[source]), WRITTEN),
            (end.descriptor(VIP_CONTROL_OP_SENDRECV, &[source]), SENT),
            (end.rdma(VIP_CONTROL_OP_RDMAREAD, self.remote, &[sink]), READ),
        ];
        work.into_iter()
            .for_each(|(work, status)| _ = vi.expect(Send, vi.post(Send, work), status));
        vi.expect(Recv, receive, RECEIVED);
        [inbox, target, sink].into_iter().for_each(|memory| memory.assert_holds(seed));
        end.meet();
    }
}

/// Exchanges each length, in fresh memory of that kind.
pub fn exercise(end: &End, kind: fn(&Nic, usize) -> Segment, lengths: &[usize]) {
    let buffers = Buffers::new(end, kind(end, 4 * lengths.iter().max().unwrap()));
    lengths.iter().enumerate().for_each(|(round, &len)| buffers.exchange(end, end.vi, len, round));
}

/// Only the initiator calls this, on a target that it has used before and that may be stopped.
pub fn write_and_read_back(end: &End, remote: Segment) {
    let (source, sink) = (end.memory(remote.len), end.memory(remote.len));
    for len in [8, 5000, remote.len] {
        let (source, sink) = (source.part(0, len).fill(len), sink.part(0, len));
        end.sent(end.write(remote, &[source]), WRITTEN);
        end.sent(end.read(remote, &[sink]), READ);
        sink.assert_holds(len);
    }
}

/// The client writes without pause until the server has `withdrawn` its access to the target. The
/// server then clears that, and nothing may land in it any more.
pub fn withdraw_under_writes(end: &End, is_client: bool, withdraw: impl FnOnce(Segment)) {
    const LEN: usize = 96 * KIB;
    let target = end.target(LEN).tell(end.peer);
    let (remote, ones) = (Segment::hear(end.peer), end.memory(LEN).set(&[1; LEN]));
    // Another VI of the same tag keeps the region registered, and so its key alive.
    let other = end.join(end.nic.vi(RECEPTION));
    let write = || end.rdma(VIP_CONTROL_OP_RDMAWRITE, remote, &[ones]);
    if is_client {
        other.expect(Send, other.post(Send, write()), WRITTEN);
        end.meet();
        let writes = [(); 4].map(|()| end.vi.post(Send, write()));
        let is_written = |&write: &Desc| end.vi.take(Send, write) == WRITTEN;
        writes
            .iter()
            .cycle()
            .take_while(|write| is_written(write))
            .for_each(|&write| _ = end.vi.post(Send, write));
        end.meet();
    } else {
        end.meet();
        for _ in 0..3 {
            target.part(LEN - 1, 1).set(&[0]);
            crate::until("a write", || target.last_byte() == 1);
        }
        withdraw(target);
        target.set(&[0; LEN]);
        end.meet();
        target.assert_zero();
    }
}

pub fn forbid_writes(end: &End) {
    let mut attributes =
        VIP_VI_ATTRIBUTES { EnableRdmaWrite: VIP_FALSE, ..end.vi_attributes(end.level) };
    ok!(VipSetViAttributes(end.vi.0, &mut attributes));
}

/// Puts fresh pages at that address, with those further flags.
pub fn map_at(range: Segment, flags: i32) {
    let (access, flags) =
        (libc::PROT_READ | libc::PROT_WRITE, flags | libc::MAP_PRIVATE | libc::MAP_ANONYMOUS);
    assert_eq!(
        call!(libc::mmap(range.pointer(), range.len, access, flags, -1, 0)),
        range.pointer()
    );
}
