//! The key that admits peers from other hosts.

use std::fs::{self, DirBuilder, File, OpenOptions};
use std::io::{self, Read, Write};
use std::os::unix::fs::{DirBuilderExt, MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use hmac::{Hmac, Mac};
use sha2::Sha256;

use super::hosts::decode;
use crate::os;
use crate::via::error::{Error, Result};
use crate::via::settings::{Settings, configuration_file};

const SHORTEST: usize = 16;
const LONGEST_FILE: u64 = 64 << 10;

#[derive(Clone)]
pub(crate) struct Key(pub(crate) Hmac<Sha256>);

impl Key {
    pub(crate) fn from_secret(secret: &[u8]) -> Self {
        Self(Hmac::new_from_slice(secret).expect("HMAC takes a key of any length"))
    }

    /// Reads the key file, after making it if there is none.
    pub(crate) fn load(settings: &Settings) -> Result<Self> {
        let path = path_of(settings)?;
        if matches!(fs::symlink_metadata(&path), Err(error) if error.kind() == io::ErrorKind::NotFound)
        {
            create(&path).map_err(|error| {
                Error::resource(format!("cannot make the key file {}: {error}; set VIPL_KEY_FILE to a file that every host can read", path.display()))
            })?;
        }
        Self::read(&path, settings.key_file.is_some())
    }

    /// A file that the user named may be a link and readable by its group, as container secrets are.
    pub(crate) fn read(path: &Path, is_named: bool) -> Result<Self> {
        let fail =
            |problem: &str| Error::resource(format!("the key file {} {problem}", path.display()));
        let unreadable = |error: io::Error| match error.raw_os_error() {
            Some(libc::ELOOP) => {
                fail("is a symbolic link; name it with VIPL_KEY_FILE to allow that")
            }
            _ => fail(&format!("cannot be read: {error}")),
        };
        let flags = libc::O_NONBLOCK | if is_named { 0 } else { libc::O_NOFOLLOW };
        let file =
            OpenOptions::new().read(true).custom_flags(flags).open(path).map_err(unreadable)?;
        let metadata = file.metadata().map_err(unreadable)?;
        if !metadata.is_file() || metadata.len() > LONGEST_FILE {
            return Err(fail("is not a regular file of at most 64 KiB"));
        }
        if metadata.mode() & if is_named { 0o027 } else { 0o077 } != 0 {
            return Err(fail(&format!(
                "is open to other users (mode {:o}); run chmod 600 on it",
                metadata.mode() & 0o777
            )));
        }
        let mut bytes = Vec::new();
        file.take(LONGEST_FILE).read_to_end(&mut bytes).map_err(unreadable)?;
        if matches!(bytes[..], [0xFF, 0xFE, ..] | [0xFE, 0xFF, ..]) && bytes.contains(&0) {
            bytes = decode(&bytes).into_bytes();
        }
        let secret = bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&bytes).trim_ascii();
        if secret.len() < SHORTEST {
            return Err(fail(&format!(
                "holds fewer than {SHORTEST} bytes; delete it to have a new key made"
            )));
        }
        Ok(Self::from_secret(secret))
    }
}

pub(crate) fn path_of(settings: &Settings) -> Result<PathBuf> {
    let path = settings.key_file.clone().or_else(|| configuration_file("key"));
    path.ok_or_else(|| {
        Error::resource("there is no home folder for the key file; set HOME or VIPL_KEY_FILE")
    })
}

/// The file appears whole or not at all, and the first of many makers wins, also on NFS.
fn create(path: &Path) -> io::Result<()> {
    let hex = |bytes: &[u8]| bytes.iter().map(|byte| format!("{byte:02x}")).collect::<String>();
    if let Some(folder) = path.parent() {
        DirBuilder::new().recursive(true).mode(0o700).create(folder)?;
    }
    let draft = path.with_file_name(format!(".key-{}", hex(&os::random::<8>()?)));
    let write = |mut file: File| {
        writeln!(file, "{}", hex(&os::random::<32>()?)).and_then(|()| file.sync_all())
    };
    let written =
        OpenOptions::new().write(true).create_new(true).mode(0o600).open(&draft).and_then(write);
    let linked = written.and_then(|()| fs::hard_link(&draft, path));
    let _ = fs::remove_file(&draft);
    linked.or_else(
        |error| if error.kind() == io::ErrorKind::AlreadyExists { Ok(()) } else { Err(error) },
    )
}
