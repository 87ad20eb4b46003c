//! The key that admits peers from other hosts.

use std::fmt;
use std::fs::{self, DirBuilder, File, OpenOptions, Permissions};
use std::io::{self, Read, Write};
use std::os::unix::fs::{DirBuilderExt, MetadataExt, OpenOptionsExt, PermissionsExt};
use std::path::{Path, PathBuf};

use hmac::{Hmac, Mac};
use rustc_hash::FxHashMap;
use sha2::Sha256;

use crate::os;
use crate::os::fork::PerProcess;
use crate::os::sync::Lock;
use crate::via::error::{Error, Result};
use crate::via::settings::{Secret, Settings, configuration_file};

const SHORTEST: usize = Secret::SHORTEST;
const LONGEST_FILE: u64 = 64 << 10;

#[derive(Clone)]
pub(crate) struct Key {
    mac: Hmac<Sha256>,
    path: PathBuf,
}

impl Key {
    pub(crate) fn from_secret(secret: &[u8]) -> Self {
        let mac = Hmac::new_from_slice(secret).expect("HMAC takes a key of any length");
        Self { mac, path: PathBuf::new() }
    }

    pub(crate) fn mac(&self) -> Hmac<Sha256> {
        self.mac.clone()
    }

    /// For people to compare. No handshake signs this text, as each starts with a packet.
    pub(crate) fn fingerprint(&self) -> String {
        hex(&self.mac().chain_update("fingerprint").finalize().into_bytes()[..4])
    }

    pub(crate) fn read_existing(settings: &Settings) -> Option<Self> {
        Self::read(&path_of(settings).ok()?, settings.key_file.is_some()).ok()
    }

    /// Reads the key file, after making it if there is none.
    pub(crate) fn load(settings: &Settings) -> Result<Self> {
        if let Some(Secret(secret)) = &settings.overrides.key {
            return Ok(Self::from_secret(secret));
        }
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
        let secret = secret_of(bytes);
        if secret.len() < SHORTEST {
            return Err(fail(&format!(
                "holds fewer than {SHORTEST} bytes; delete it to have a new key made"
            )));
        }
        Ok(Self { path: path.into(), ..Self::from_secret(&secret) })
    }
}

impl fmt::Display for Key {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}, with the fingerprint {}", self.path.display(), self.fingerprint())
    }
}

/// A key is any bytes, and may start like a byte-order mark by chance. So it counts as UTF-16 text
/// only if it has the zeros of that too. This rule is part of the format.
fn secret_of(mut bytes: Vec<u8>) -> Vec<u8> {
    if matches!(bytes[..], [0xFF, 0xFE, ..] | [0xFE, 0xFF, ..]) && bytes.contains(&0) {
        bytes = encoding_rs::UTF_8.decode(&bytes[..bytes.len() & !1]).0.as_bytes().into();
    }
    bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&bytes).trim_ascii().into()
}

fn hex(bytes: &[u8]) -> String {
    bytes.iter().map(|byte| format!("{byte:02x}")).collect()
}

/// What each relative key path meant when a NIC was opened with it.
static ANCHORS: PerProcess<Lock<FxHashMap<PathBuf, PathBuf>>> = PerProcess::new();

/// The key is read only when it is needed, and again on resuming, maybe after a `chdir`.
pub(super) fn note_folder(settings: &Settings) {
    if let Some(path) = settings.key_file.as_ref().filter(|path| path.is_relative())
        && let Ok(here) = std::path::absolute(path)
    {
        let (exists, mut anchors) = (here.exists(), ANCHORS.get().lock());
        if exists || !anchors.contains_key(path) {
            anchors.insert(path.clone(), here);
        }
    }
}

fn anchored(path: &Path) -> PathBuf {
    let anchor = ANCHORS.get().lock().get(path).cloned();
    anchor.filter(|anchor| anchor.exists() || !path.exists()).unwrap_or_else(|| path.into())
}

pub(crate) fn path_of(settings: &Settings) -> Result<PathBuf> {
    let path = settings.key_file.as_deref().map(anchored).or_else(|| configuration_file("key"));
    path.ok_or_else(|| {
        Error::resource("there is no home folder for the key file; set HOME or VIPL_KEY_FILE")
    })
}

/// The file appears whole or not at all, and the first of many makers wins, also on NFS.
fn create(path: &Path) -> io::Result<()> {
    path.parent().map(make_folder).transpose()?;
    let draft = path.with_file_name(format!(".key-{}", hex(&os::random::<8>()?)));
    let write = |mut file: File| {
        // Whatever the umask has taken away. Some file systems have no modes.
        let _ = file.set_permissions(Permissions::from_mode(0o600));
        writeln!(file, "{}", hex(&os::random::<32>()?)).and_then(|()| file.sync_all())
    };
    let written =
        OpenOptions::new().write(true).create_new(true).mode(0o600).open(&draft).and_then(write);
    let linked = written.and_then(|()| fs::hard_link(&draft, path));
    let _ = fs::remove_file(&draft);
    match linked {
        Ok(()) => tracing::warn!(
            "made the key file {}; hosts that do not share this folder need a copy of it",
            path.display()
        ),
        Err(error) if error.kind() == io::ErrorKind::AlreadyExists => {}
        Err(error) => return Err(error),
    }
    Ok(())
}

fn make_folder(folder: &Path) -> io::Result<()> {
    if folder.as_os_str().is_empty() || folder.is_dir() {
        return Ok(());
    }
    folder.parent().map(make_folder).transpose()?;
    match DirBuilder::new().mode(0o700).create(folder) {
        Ok(()) => _ = fs::set_permissions(folder, Permissions::from_mode(0o700)),
        Err(_) if folder.is_dir() => {}
        Err(error) => return Err(error),
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Key file 1 is a stored format, so these secrets must never change.
    #[test]
    fn each_form_of_key_file_keeps_its_secret() {
        let forms: [(&[u8], &[u8]); 10] = [
            (b" key\r\n", b"key"),
            (b"\xEF\xBB\xBFkey\n", b"key"),
            (b"\xFF\xFEk\0e\0y\0\r\0\n\0", b"key"),
            (b"\xFE\xFF\0k\0e\0y", b"key"),
            (b"\xFF\xFE\xFF\xFEk\0", b"k"),
            (b"\xFF\xFEk\0e\0\n", b"ke"),
            (b"\xFF\xFE\0\xD8k\0\0\xDC\0\xD8", "\u{fffd}k\u{fffd}\u{fffd}".as_bytes()),
            (b"\xFF\xFE\0\xD8\0\0\0\xD8\0\xD8", "\u{fffd}\0\u{fffd}\u{fffd}".as_bytes()),
            (b"\xFF\xFEbinary", b"\xFF\xFEbinary"),
            (b"\x80\0\xC3", b"\x80\0\xC3"),
        ];
        for (file, secret) in forms {
            assert_eq!(secret_of(file.into()), secret, "{}", file.escape_ascii());
        }
    }
}
