//! When a connection is encrypted.

use std::fmt;

/// When a NIC encrypts its connections, as `VIPL_ENCRYPT` says.
///
/// Only TCP is ever encrypted. Shared memory does not leave the host, and an RDMA fabric is trusted.
/// If the two ends of a connection differ, the stricter one wins.
#[doc(alias = "VIPL_ENCRYPT")]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Encrypt {
    /// TCP is encrypted if it leaves the host.
    #[default]
    Auto = 0,
    /// TCP is encrypted on one host too, and no connection between hosts uses an RDMA fabric.
    Always = 1,
    /// TCP between hosts is plain, if the peer says `Never` too.
    Never = 2,
}

impl Encrypt {
    pub(crate) const ALL: [Self; 3] = [Self::Auto, Self::Always, Self::Never];

    /// The setting that holds for a connection between two ends.
    pub(crate) fn stricter(self, other: Self) -> Self {
        match (self, other) {
            (Self::Always, _) | (_, Self::Always) => Self::Always,
            (Self::Never, Self::Never) => Self::Never,
            _ => Self::Auto,
        }
    }

    pub(crate) fn encrypts_tcp(self, leaves_host: bool) -> bool {
        match self {
            Self::Auto => leaves_host,
            Self::Always => true,
            Self::Never => false,
        }
    }

    pub(crate) fn allows_fabric(self, leaves_host: bool) -> bool {
        self != Self::Always || !leaves_host
    }
}

impl fmt::Display for Encrypt {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Auto => "auto",
            Self::Always => "always",
            Self::Never => "never",
        })
    }
}
