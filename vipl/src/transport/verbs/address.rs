//! What two ends tell each other of their ports, and the path that follows from it.

use zerocopy::little_endian::{U16, U32};
use zerocopy::{FromBytes, Immutable, IntoBytes, Unaligned};

use super::buffers::{LARGE, SMALL, Window};
use super::ports::Source;
use super::sys::Path;

/// Where a QP is, and what its port can do, as it travels in an offer or an answer.
#[derive(
    Clone, Copy, Debug, Default, PartialEq, Eq, FromBytes, IntoBytes, Immutable, Unaligned,
)]
#[repr(C)]
pub(crate) struct VerbsAddress {
    pub(crate) gid: [u8; 16],
    pub(crate) queue_pair: U32,
    pub(crate) lid: U32,
    pub(crate) mtu: u8,
    pub(crate) reads: u8,
    pub(crate) is_ethernet: u8,
    pub(crate) needs_global_header: u8,
    /// In an answer: how many more ports the requester could try.
    pub(crate) other_ports: u8,
    /// How many messages it has room for, and how long each may be.
    pub(crate) credits: u8,
    pub(crate) message_size: U16,
    pub(crate) partition: U16,
    /// The sequence number of its first packet.
    pub(crate) psn: U32,
    pub(crate) longest_message: U32,
}

impl VerbsAddress {
    /// Whether both are InfiniBand, or both RoCE.
    pub(super) fn has_link_layer_of(&self, source: &Source) -> bool {
        (self.is_ethernet != 0) == source.is_ethernet()
    }

    pub(super) fn is_on_network_of(&self, source: &Source) -> bool {
        (u128::from_be_bytes(self.gid) ^ source.gid.to_bits()).leading_zeros() >= source.prefix
    }
}

/// The bytes in a packet, from an `enum ibv_mtu`.
pub(super) fn mtu_bytes(mtu: u8) -> usize {
    128 << mtu
}

/// The subnet prefix of an InfiniBand GID.
fn subnet(gid: &[u8; 16]) -> &[u8] {
    &gid[..8]
}

fn window(address: &VerbsAddress) -> Window {
    Window {
        credits: address.credits.into(),
        message_size: usize::from(address.message_size.get()).min(LARGE),
    }
}

/// Completes `local`, which has what the peer has no say in. Also gives the peer's window.
pub(super) fn agree(
    local: Path,
    own: &VerbsAddress,
    peer: &VerbsAddress,
) -> Result<(Path, Window), String> {
    if peer.is_ethernet != own.is_ethernet {
        return Err("one end has InfiniBand and the other RoCE".into());
    }
    let psn = [own.psn.get() % PSNS, peer.psn.get() % PSNS];
    let windows = [window(own), window(peer)];
    let longest = own.longest_message.min(peer.longest_message);
    let is_valid =
        (1..=5).contains(&peer.mtu) && windows[1].credits != 0 && windows[1].message_size >= SMALL;
    if !is_valid || (longest.get() as usize) < LARGE {
        return Err("the peer's port has limits that no connection fits".into());
    }
    // The probe is a message, and must fill a packet.
    let fits = |&mtu: &u8| windows.iter().all(|window| mtu_bytes(mtu) <= window.message_size);
    let is_routed = subnet(&own.gid) != subnet(&peer.gid);
    let path = Path {
        peer_lid: peer.lid.get() as u16,
        peer_gid: peer.gid,
        has_global_header: is_routed
            || own.is_ethernet | own.needs_global_header | peer.needs_global_header != 0,
        mtu: (1..=own.mtu.min(peer.mtu)).rfind(fits).unwrap_or(1),
        reads: own.reads.min(peer.reads),
        longest_message: longest.get() as usize,
        psn,
        ..local
    };
    Ok((path, windows[1]))
}

/// Sequence numbers have 24 bits, as do the numbers of queue pairs.
const PSNS: u32 = 1 << 24;

/// Names the two queue pairs of one direction of direct access: the initiator's number, below a
/// count that tells a reused number apart.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct PairName(pub(super) u32);

impl PairName {
    pub(super) fn new(count: u8, queue_pair: u32) -> Self {
        Self(u32::from(count) << 24 | queue_pair)
    }

    pub(super) fn count(self) -> u8 {
        (self.0 >> 24) as u8
    }

    pub(super) fn queue_pair(self) -> u32 {
        self.0 % PSNS
    }

    /// A device does not check whom a packet is from. So each pair starts at sequence numbers of its
    /// own, lest a late packet for an earlier queue pair with the same number take effect.
    pub(super) fn path(self, connection: &Path) -> Path {
        let step = u32::from(self.count()) * 0x9e_3779;
        Path { psn: connection.psn.map(|psn| psn.wrapping_add(step) % PSNS), ..*connection }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn infiniband(subnet: u8) -> VerbsAddress {
        VerbsAddress {
            gid: [subnet; 16],
            mtu: 5,
            reads: 16,
            psn: 77.into(),
            credits: 16,
            message_size: 8192.into(),
            longest_message: (1 << 30).into(),
            ..VerbsAddress::default()
        }
    }

    fn path_to(peer: VerbsAddress) -> Path {
        agree(Path::default(), &infiniband(1), &peer).unwrap().0
    }

    #[test]
    fn infiniband_has_a_global_header_only_when_routed_or_demanded() {
        assert!(!path_to(infiniband(1)).has_global_header);
        assert!(path_to(infiniband(2)).has_global_header);
        assert!(
            path_to(VerbsAddress { needs_global_header: 1, ..infiniband(1) }).has_global_header
        );
    }

    #[test]
    fn the_lesser_end_sets_each_limit() {
        let peer = VerbsAddress {
            reads: 1,
            message_size: 2048.into(),
            longest_message: 65536.into(),
            ..infiniband(1)
        };
        let path = path_to(peer);
        assert_eq!((path.reads, mtu_bytes(path.mtu), path.longest_message), (1, 2048, 65536));
    }

    #[test]
    fn a_senseless_address_is_refused() {
        let good = infiniband(1);
        let bad = [
            VerbsAddress { mtu: 200, ..good },
            VerbsAddress { credits: 0, ..good },
            VerbsAddress { message_size: 8.into(), ..good },
            VerbsAddress { longest_message: 0.into(), ..good },
            VerbsAddress { is_ethernet: 1, ..good },
        ];
        assert!(bad.iter().all(|peer| agree(Path::default(), &good, peer).is_err()));
    }
}
