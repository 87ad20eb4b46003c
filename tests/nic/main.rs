//! Tests an RDMA NIC between two hosts, and writes a report of one page.
//!
//!     nic DEVICE         waits for the other host
//!     nic DEVICE HOST    calls it
//!
//! The two keep in step over TCP, apart from the library. Each check runs in a child at both ends,
//! so that one that crashes or hangs is a line of the report. The job has a key of its own.

mod checks;
mod host;
mod perftest;

use std::collections::BTreeSet;
use std::fmt::Write;
use std::fs::File;
use std::net::{IpAddr, SocketAddr, TcpListener, TcpStream};
use std::os::fd::AsRawFd;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::process::ExitCode;

use nix::sys::signal::{Signal, kill};
use nix::sys::wait::{WaitPidFlag, WaitStatus, waitpid};
use vipl_tests::ffi::End;
use vipl_tests::{Peer, call, eventually, set, setting, spawn};

use self::checks::Check;

/// The library gets the one after it, and perftest the next.
const PORT: u64 = 19_900;

const SECONDS_PER_CHECK: u32 = 120;

enum Role {
    Server(TcpListener),
    Client(SocketAddr),
}

impl Role {
    fn line(&self) -> (Peer, IpAddr) {
        let stream = match self {
            Self::Server(listener) => listener.accept().expect("the other host's call").0,
            Self::Client(server) => {
                eventually("the other host", || TcpStream::connect(server).ok())
            }
        };
        stream.set_nodelay(true).expect("a TCP socket");
        let other = stream.peer_addr().expect("the other host has gone").ip();
        (Peer::over(stream.into()), other)
    }

    fn is_client(&self) -> bool {
        matches!(self, Self::Client(_))
    }
}

/// Gives what the check printed, or how it failed.
fn run(check: &Check, is_client: bool, peer: &Peer, home: &Path) -> Result<String, String> {
    let paths = ["figures", "log"].map(|name| home.join(name));
    let child = spawn(|| {
        for (path, output) in paths.iter().zip([libc::STDOUT_FILENO, libc::STDERR_FILENO]) {
            let file = File::create(path).expect("a file in the temporary folder");
            call!(libc::dup2(file.as_raw_fd(), output));
        }
        nix::unistd::alarm::set(SECONDS_PER_CHECK);
        End::run(
            peer,
            is_client,
            check.level,
            |nic| nic.vi(check.level),
            |end| (check.run)(end, is_client),
        );
    });
    let status = loop {
        match waitpid(child, Some(WaitPidFlag::WUNTRACED)).expect("a child") {
            // The client says when it has done without the server.
            WaitStatus::Stopped(..) => {
                let _ = std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| {
                    [(); 2].map(|()| peer.meet())
                }));
                kill(child, Signal::SIGCONT).expect("a child");
            }
            status => break status,
        }
    };
    let [figures, log] = paths.map(|path| std::fs::read_to_string(path).unwrap_or_default());
    let panic = log
        .split_once(" panicked at ")
        .map(|(_, rest)| rest.lines().take(2).collect::<Vec<_>>().join(" "));
    match status {
        WaitStatus::Exited(_, 0) => Ok(figures.trim().into()),
        WaitStatus::Signaled(_, Signal::SIGALRM, _) => Err("it hung".into()),
        _ => Err(panic.unwrap_or_else(|| format!("{status:?}"))),
    }
}

/// Tells the other host something, and gives both hosts' versions, the client's first.
fn swap(peer: &Peer, is_client: bool, own: &str) -> [String; 2] {
    peer.tell_bytes(own.as_bytes());
    let theirs = String::from_utf8_lossy(&peer.hear_bytes()).into_owned();
    if is_client { [own.into(), theirs] } else { [theirs, own.into()] }
}

fn report(role: &Role, device: &str, port: u16, home: &Path) -> (String, usize) {
    let ((peer, other), is_client) = (role.line(), role.is_client());
    let [key, _] = swap(&peer, is_client, &format!("{:032x}", fastrand::u128(..)));
    std::fs::write(home.join("key"), key).expect("a key file");
    std::fs::set_permissions(home.join("key"), PermissionsExt::from_mode(0o600))
        .expect("a key file");
    let mut text = format!("vipl {} between two hosts\n", env!("CARGO_PKG_VERSION"));
    for (name, facts) in
        ["Caller", "Waiter"].iter().zip(swap(&peer, is_client, &host::describe(device)))
    {
        _ = write!(text, "\n{name}\n{facts}");
    }
    text.push('\n');
    let (mut failed, mut warnings) = (0, BTreeSet::new());
    let checks = checks::for_this_transport();
    for check in &checks {
        eprintln!("{} ...", check.name);
        let (line, caller) = role.line();
        assert_eq!(caller, other, "a third host has called");
        let result = run(check, is_client, &line, home);
        drop(line);
        let mut figures = result.clone().unwrap_or_default();
        if let Some(tool) = check.perftest {
            let server = if is_client { Some(other) } else { None };
            _ = write!(figures, "; {}", perftest::measure(tool, device, port + 2, server, &peer));
        }
        let [figures, _] = swap(&peer, is_client, &figures);
        let failures = swap(&peer, is_client, result.as_ref().err().map_or("", String::as_str));
        let has_failed = failures.iter().any(|failure| !failure.is_empty());
        failed += usize::from(has_failed);
        _ = writeln!(
            text,
            "{}",
            format!("{:6} {:58} {figures}", if has_failed { "FAILED" } else { "ok" }, check.name)
                .trim_end()
        );
        for (name, failure) in
            ["caller", "waiter"].iter().zip(failures).filter(|(_, failure)| !failure.is_empty())
        {
            _ = writeln!(text, "         {name}: {failure:.200}");
        }
        let log = std::fs::read_to_string(home.join("log")).unwrap_or_default();
        // Some checks are about faults, and cause these two.
        let is_expected =
            |line: &str| !has_failed && (line.contains("is lost") || line.contains("was refused"));
        let logged = log.lines().filter_map(|line| Some(line.split_once(" warn: ")?.1));
        warnings.extend(
            logged
                .filter(|line| !is_expected(line))
                .map(|line| format!("  warning: {line:.200}\n")),
        );
    }
    let warnings =
        swap(&peer, is_client, &warnings.into_iter().take(4).collect::<String>()).concat();
    _ = write!(text, "\n{} of {} checks passed.\n{warnings}", checks.len() - failed, checks.len());
    let addresses = swap(&peer, is_client, &other.to_string());
    (addresses.iter().fold(text, |text, address| text.replace(address, "HOST")), failed)
}

fn main() -> ExitCode {
    let arguments: Vec<_> = std::env::args().skip(1).collect();
    let ([device] | [device, _]) = &arguments[..] else {
        eprintln!(
            "run `make test-nic DEVICE=mlx5_0 PEER=wait` on one host, and then with PEER=ADDRESS on the other"
        );
        return ExitCode::from(2);
    };
    let (home, port) = (
        tempfile::tempdir().expect("a temporary folder"),
        setting("TEST_VIPL_PORT").unwrap_or(PORT) as u16,
    );
    set("VIPL_DEVICE", device);
    set("VIPL_TRANSPORTS", std::env::var("TEST_VIPL_TRANSPORTS").unwrap_or("verbs".into()));
    set("VIPL_PORT", (port + 1).to_string());
    set("VIPL_KEY_FILE", home.path().join("key"));
    set("VIPL_JOB", "test-nic");
    set("VIPL_LOG", "warn");
    let role = vipl::Nic::new().map_err(|error| error.to_string()).and_then(|nic| match arguments
        .get(1)
    {
        Some(host) => {
            let found = std::net::ToSocketAddrs::to_socket_addrs(&(host.as_str(), port));
            found
                .ok()
                .and_then(|mut all| all.next())
                .map(Role::Client)
                .ok_or(format!("{host} is no known host"))
        }
        None => {
            let ip = nic.host().ip();
            eprintln!(
                "waiting on port {port}; on the other host, run: make test-nic DEVICE=... PEER={ip}"
            );
            TcpListener::bind((ip, port))
                .map(Role::Server)
                .map_err(|error| format!("port {port}: {error}; set TEST_VIPL_PORT"))
        }
    });
    let Ok(role) = role.inspect_err(|why| eprintln!("{why}")) else { return ExitCode::from(2) };
    let (text, failed) = report(&role, device, port, home.path());
    print!("{text}");
    if failed == 0 { ExitCode::SUCCESS } else { ExitCode::FAILURE }
}
