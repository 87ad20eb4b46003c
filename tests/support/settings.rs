//! Keeps each test's port, key, job and device apart from the user's and from other tests'.

use std::net::TcpListener;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixListener};
use std::path::{Path, PathBuf};

/// Sets an environment variable. Call it only while the process has one thread.
pub fn set(name: &str, value: impl AsRef<std::ffi::OsStr>) {
    // SAFETY: tests choose their settings before they open a NIC or start a thread.
    unsafe { std::env::set_var(name, value) }
}

/// Removes an environment variable, likewise.
pub fn unset(name: impl AsRef<std::ffi::OsStr>) {
    // SAFETY: tests choose their settings before they open a NIC or start a thread.
    unsafe { std::env::remove_var(name) }
}

/// A number from the environment, such as `TEST_VIPL_SEED`.
pub fn setting(name: &str) -> Option<u64> {
    std::env::var(name).ok().map(|text| text.parse().expect("a number"))
}

/// Where the library under test is installed.
pub fn prefix() -> PathBuf {
    std::env::var_os("TEST_VIPL_PREFIX").expect("checked by `installed`").into()
}

/// The folder of the C programs that have been built.
pub fn programs() -> PathBuf {
    std::env::var_os("TEST_VIPL_PROGRAMS").expect("set by the runner").into()
}

/// This test's own folder, which the runner removes.
pub fn home() -> PathBuf {
    std::env::var_os("HOME").expect("set by the runner").into()
}

/// This test's own port.
pub fn port() -> String {
    std::env::var("VIPL_PORT").expect("set by the runner")
}

/// The transport under test: `shm`, `tcp` or `verbs`.
pub fn transport() -> String {
    std::env::var("VIPL_TRANSPORTS").expect("set by the runner")
}

/// Settles the environment of one test. The port is its own for as long as the result lives.
pub fn isolate(transport: &str, home: &Path) -> UnixListener {
    for (name, _) in std::env::vars_os() {
        let kept = ["VIPL_LOG", "VIPL_ZERO_COPY", "VIPL_RAILS", "VIPL_ENCRYPT"]
            .iter()
            .any(|kept| name == *kept);
        if name.as_encoded_bytes().starts_with(b"VIPL_") && !kept {
            unset(name);
        }
    }
    let (port, reservation) = reserve_port();
    set("VIPL_TRANSPORTS", transport);
    set("VIPL_DEVICE", std::env::var("TEST_VIPL_DEVICE").as_deref().unwrap_or("lo"));
    set("VIPL_PORT", port.to_string());
    set("VIPL_JOB", format!("test-{}", std::process::id()));
    set("HOME", home);
    set("XDG_CONFIG_HOME", home);
    reservation
}

/// Gives the second process a device of its own, if one was asked for.
pub fn become_second() {
    if let Ok(device) = std::env::var("TEST_VIPL_SECOND_DEVICE") {
        set("VIPL_DEVICE", device);
    }
}

/// Finds a port below both the default ones and those that the kernel hands out.
/// It is the caller's for as long as the socket lives.
pub fn reserve_port() -> (u16, UnixListener) {
    let start = std::process::id();
    let reserve = |step: u32| {
        let port = 10_000 + ((start + step) % 5_000) as u16;
        let name = SocketAddr::from_abstract_name(format!("vipl-test-port-{port}")).ok()?;
        let reservation = UnixListener::bind_addr(&name).ok()?;
        TcpListener::bind(("127.0.0.1", port)).ok()?;
        Some((port, reservation))
    };
    (0..5_000).find_map(reserve).expect("a free port")
}
