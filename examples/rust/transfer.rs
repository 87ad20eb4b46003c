//! Copies one file of any size to a folder on this host or another.
//!
//! ```text
//! cargo run --release --bin transfer receive FOLDER
//! cargo run --release --bin transfer send FILE HOST [NAME]
//! ```
//!
//! The sender sends the name, the data and its SHA-256, and the receiver answers with a verdict. The
//! file gets its name only once it is whole, checked and on disk, and never replaces another.

use std::ffi::{OsStr, OsString};
use std::fmt::Display;
use std::fs::{File, Permissions};
use std::io::{self, Read, Write};
use std::os::unix::{ffi::OsStrExt, fs::PermissionsExt};
use std::path::Path;
use std::process::ExitCode;
use std::time::Duration;

use sha2::{Digest, Sha256};
use vipl::{Address, Completion, Descriptor, Nic, Vi};

type Result<T> = std::result::Result<T, Box<dyn std::error::Error>>;

const SERVICE: &str = "transfer";
const CHUNK: usize = 1 << 20;
/// How many chunks are in flight, so that the disks and the network work at once.
const WINDOW: usize = 4;

// A message's immediate word says what it holds.
const NAME: u32 = 1;
const DATA: u32 = 2;
const DIGEST: u32 = 3;
const STORED: u32 = 4;
const FAILED: u32 = 5;

fn main() -> ExitCode {
    let arguments: Vec<OsString> = std::env::args_os().skip(1).collect();
    let result = match &arguments[..] {
        [verb, folder] if verb == "receive" => receive(folder.as_ref()),
        [verb, file, host, name @ ..] if verb == "send" && name.len() <= 1 => {
            send(file.as_ref(), &host.to_string_lossy(), name.first().map(OsString::as_os_str))
        }
        _ => {
            eprintln!("usage: transfer receive FOLDER\n       transfer send FILE HOST [NAME]");
            return ExitCode::from(2);
        }
    };
    result.inspect_err(|error| eprintln!("transfer: {error}")).map_or(1.into(), |()| 0.into())
}

/// Puts the path in front of an error.
fn about<E: Display>(path: &Path) -> impl Fn(E) -> String {
    move |error| format!("{path:?}: {error}")
}

fn message(nic: &Nic, kind: u32, bytes: &[u8]) -> Result<Descriptor> {
    Ok(Descriptor::new(nic.buffer_from(bytes)?).immediate(kind))
}

fn send(path: &Path, host: &str, name: Option<&OsStr>) -> Result<()> {
    let mut file = File::open(path).map_err(about(path))?;
    let name = name.or(path.file_name()).ok_or_else(|| about(path)("it names no file"))?;
    let nic = Nic::new()?;
    let mut vi = nic.vi().create()?;
    vi.connect(&Address::new(nic.resolve(host)?, SERVICE)?, Duration::from_secs(30))
        .map_err(|error| format!("cannot reach a `transfer receive` on {host}: {error}"))?;

    // The receiver may give up at any point. Its verdict then says more than our failed sends.
    vi.post_recv(nic.buffer(8192)?)?;
    vi.send(message(&nic, NAME, name.as_bytes())?)?;
    let (mut hash, mut size) = (Sha256::new(), 0_u64);
    for chunk in 0_usize.. {
        let mut buffer = match chunk < WINDOW {
            true => nic.buffer(CHUNK)?,
            false => match vi.wait_send(None)?.check() {
                Ok(sent) => sent.into_buffer(),
                Err(_) => break,
            },
        };
        buffer.clear();
        size += io::copy(&mut (&mut file).take(CHUNK as u64), &mut buffer).map_err(about(path))?;
        if buffer.is_empty() {
            vi.post_send(message(&nic, DIGEST, &hash.finalize())?)?;
            break;
        }
        hash.update(&buffer);
        vi.post_send(Descriptor::new(buffer).immediate(DATA))?;
    }

    let verdict = vi.wait_recv(None)?;
    match verdict.immediate() {
        Some(STORED) => {
            println!("sent {name:?}, {size} bytes");
            Ok(())
        }
        Some(FAILED) => {
            let reason = String::from_utf8_lossy(verdict.data()).replace(char::is_control, "?");
            Err(format!("the receiver says: {reason}").into())
        }
        _ => Err("the connection ended before the receiver had confirmed the file".into()),
    }
}

fn receive(folder: &Path) -> Result<()> {
    folder.read_dir().map_err(about(folder))?;
    let nic = Nic::new()?;
    let (listener, mut vi) = (nic.listen(SERVICE)?, nic.vi().create()?);
    for _ in 0..WINDOW {
        vi.post_recv(nic.buffer(CHUNK)?)?;
    }
    println!("waiting at {}", nic.host());
    listener.wait(None)?.accept(&vi)?;
    drop(listener);

    let result = store(&vi, folder);
    // If the sender has gone, there is nobody to tell.
    _ = vi.send(match &result {
        Ok(()) => message(&nic, STORED, b"")?,
        Err(error) => message(&nic, FAILED, error.to_string().as_bytes())?,
    });
    result
}

fn next(vi: &Vi) -> Result<Completion> {
    let message = vi.wait_recv(None)?.check();
    Ok(message.map_err(|error| format!("the transfer broke off: {error}"))?)
}

fn store(vi: &Vi, folder: &Path) -> Result<()> {
    let first = next(vi)?;
    let name = OsStr::from_bytes(first.data());
    // A path is its own last part only if it has no slash, and is not empty, "." or "..".
    if first.immediate() != Some(NAME)
        || name.len() > 255
        || Path::new(name).file_name() != Some(name)
    {
        return Err("the name is not a plain file name".into());
    }
    let path = folder.join(name);
    if path.symlink_metadata().is_ok() {
        return Err(about(&path)("it exists already").into());
    }
    // This is removed if we leave early.
    let mut partial = tempfile::Builder::new()
        .prefix(".partial-")
        .permissions(Permissions::from_mode(0o666))
        .tempfile_in(folder)
        .map_err(about(folder))?;
    vi.post_recv(first.into_buffer())?;

    let (mut hash, mut size) = (Sha256::new(), 0_u64);
    let mut message = next(vi)?;
    while message.immediate() == Some(DATA) {
        partial.write_all(message.data()).map_err(about(&path))?;
        hash.update(message.data());
        size += message.data().len() as u64;
        vi.post_recv(message.into_buffer())?;
        message = next(vi)?;
    }
    if message.immediate() != Some(DIGEST) || message.data() != &hash.finalize()[..] {
        return Err(about(&path)("the data does not match its checksum").into());
    }
    partial.as_file().sync_all().map_err(about(&path))?;
    partial.persist_noclobber(&path).map_err(about(&path))?;
    File::open(folder).and_then(|folder| folder.sync_all()).map_err(about(folder))?;
    println!("received {path:?}, {size} bytes");
    Ok(())
}
