//! The key that admits peers from other hosts.

use std::fs::{self, DirBuilder, File, OpenOptions, Permissions};
use std::io::{self, Read, Write};
use std::os::unix::fs::{DirBuilderExt, MetadataExt, OpenOptionsExt, PermissionsExt};
use std::path::{Path, PathBuf};

use ring::hmac;

use crate::os;
use crate::settings::{Secret, Settings, configuration_file};
use crate::via::error::{Error, Result};

const SHORTEST: usize = Secret::SHORTEST;
const LONGEST_FILE: u64 = 64 << 10;

#[derive(Clone)]
pub(crate) struct Key {
    secret: hmac::Key,
    origin: KeyOrigin,
}

#[derive(Clone)]
enum KeyOrigin {
    Code,
    File(PathBuf),
    /// This process has made the file, so no other host has it unless they share the directory.
    NewFile(PathBuf),
}

/// What to do if there is no key file.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum IfMissing {
    Fail,
    Make,
}

impl Key {
    pub(crate) fn from_secret(secret: &[u8]) -> Self {
        Self { secret: hmac::Key::new(hmac::HMAC_SHA256, secret), origin: KeyOrigin::Code }
    }

    /// The pre-shared key of the Noise handshake.
    pub(crate) fn preshared(&self) -> [u8; 32] {
        self.derive("noise")
    }

    /// What is derived for one purpose shows nothing of the secret, or of another purpose's bytes.
    fn derive(&self, purpose: &str) -> [u8; 32] {
        let tag = hmac::sign(&self.secret, purpose.as_bytes());
        tag.as_ref().try_into().expect("SHA-256 gives 32 bytes")
    }

    /// For people to compare.
    pub(crate) fn fingerprint(&self) -> String {
        hex(&self.derive("fingerprint")[..4])
    }

    /// How to mend it, if a peer has another key.
    pub(crate) fn cure(&self) -> String {
        let (whose, ours) = match &self.origin {
            KeyOrigin::Code => ("both ends the same key", "was set in code".to_owned()),
            KeyOrigin::File(path) => {
                ("every host the same key file", format!("is {}", path.display()))
            }
            KeyOrigin::NewFile(path) => (
                "every host the same key file",
                format!("is {}, which this process has made", path.display()),
            ),
        };
        format!("give {whose} (ours {ours}, with the fingerprint {})", self.fingerprint())
    }

    /// Reads the key file. This may block for as long as its file system does.
    pub(crate) fn load(settings: &Settings, if_missing: IfMissing) -> Result<Self> {
        let (path, is_named) = (path_of(settings)?, settings.key_file.is_some());
        let is_missing =
            fs::symlink_metadata(&path).is_err_and(|error| error.kind() == io::ErrorKind::NotFound);
        if !is_missing || if_missing == IfMissing::Fail {
            return Self::read(&path, is_named);
        }
        let is_ours = create(&path, is_named).map_err(|error| cannot_make(&path, &error))?;
        let mut key = Self::read(&path, is_named)?;
        if is_ours {
            key.origin = KeyOrigin::NewFile(path);
        }
        Ok(key)
    }

    /// A file that the user named may be a link and readable by its group, as container secrets are.
    fn read(path: &Path, is_named: bool) -> Result<Self> {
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
        Ok(Self { origin: KeyOrigin::File(path.into()), ..Self::from_secret(&secret) })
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

pub(crate) fn path_of(settings: &Settings) -> Result<PathBuf> {
    let path = settings.key_file.clone().or_else(|| configuration_file("key"));
    path.ok_or_else(|| {
        Error::resource("there is no home directory for the key file; set HOME or VIPL_KEY_FILE")
    })
}

fn cannot_make(path: &Path, error: &io::Error) -> Error {
    let why = match error.kind() {
        io::ErrorKind::NotFound => "its directory does not exist".into(),
        _ => error.to_string(),
    };
    Error::resource(format!(
        "the key file {} cannot be made: {why}; set VIPL_KEY_FILE to a file that every host can read",
        path.display()
    ))
}

/// Whether `Key::load` would succeed, and whether the file exists. It makes nothing.
pub(crate) fn check_file(settings: &Settings) -> Result<bool> {
    let (path, is_named) = (path_of(settings)?, settings.key_file.is_some());
    if path.symlink_metadata().is_ok() {
        return Key::read(&path, is_named).map(|_| true);
    }
    let directory = path.ancestors().skip(1).find(|directory| is_named || directory.exists());
    rustix::fs::access(directory.unwrap_or(&path), rustix::fs::Access::WRITE_OK)
        .map_err(|error| cannot_make(&path, &error.into()))?;
    Ok(false)
}

/// The file appears whole or not at all, and the first of many makers wins, also on NFS. Says whether
/// that was this call. A named file whose directory is missing is a mistake, so none is made for it.
fn create(path: &Path, is_named: bool) -> io::Result<bool> {
    if !is_named && let Some(directory) = path.parent() {
        make_directory(directory)?;
    }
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
        Ok(()) => {
            tracing::warn!(
                "made the key file {}; hosts that do not share this directory need a copy of it",
                path.display()
            );
            Ok(true)
        }
        Err(error) if error.kind() == io::ErrorKind::AlreadyExists => Ok(false),
        Err(error) => Err(error),
    }
}

/// Like `mkdir -p`, with mode 0700 whatever the umask is.
fn make_directory(directory: &Path) -> io::Result<()> {
    if directory.is_dir() {
        return Ok(());
    }
    if let Some(parent) = directory.parent() {
        make_directory(parent)?;
    }
    match DirBuilder::new().mode(0o700).create(directory) {
        Ok(()) => _ = fs::set_permissions(directory, Permissions::from_mode(0o700)),
        Err(_) if directory.is_dir() => {}
        Err(error) => return Err(error),
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    /// People compare it with those that they have noted, also under earlier releases.
    #[test]
    fn the_fingerprint_is_that_of_the_manual() {
        assert_eq!(Key::from_secret(b"sixteen or more bytes").fingerprint(), "25bd0ade");
    }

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
