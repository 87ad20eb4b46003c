//! A release and today's build connect, each in both roles. `interop.c` is the program at each end.

use std::fs::{self, File};
use std::net::SocketAddr;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};

use vipl_tests::c::Program;
use vipl_tests::{
    Case, command, eventually, home, prefix, reserve_port, succeed, transport, unset,
};

use crate::Release;

#[derive(Clone, Copy, PartialEq)]
enum Hosts {
    One,
    /// Each end has a port and a configuration folder of its own.
    Two,
    /// Likewise, and today's build has several rails.
    TwoWithRails,
}

/// A release, or with `None`, today's build.
type Build = Option<Release>;

fn prefix_of(build: Build) -> PathBuf {
    build.map_or_else(prefix, Release::prefix)
}

fn interop(build: Build) -> Program {
    let name = format!("interop-{}", build.map_or("today", |release| release.version));
    Program::new(&name, "release/interop.c", &prefix_of(build))
}

pub fn cases(release: Release) -> Vec<Case> {
    let mut cases = Vec::new();
    for (order, builds) in
        [("old_first", [Some(release), None]), ("new_first", [None, Some(release)])]
    {
        let name = |what: &str| format!("{}::connections::{what}::{order}", release.version);
        for mode in ["server_and_client", "peers"] {
            let case = |hosts, word: &str| {
                Case::new(name(&format!("{word}::{mode}")), move || {
                    exchange(release, builds, mode, hosts)
                })
            };
            cases.push(case(Hosts::One, "one_host"));
            for (hosts, word) in [(Hosts::Two, "two_hosts"), (Hosts::TwoWithRails, "rails")] {
                cases.extend(["tcp", "verbs"].map(|on| case(hosts, word).only_on(on)));
            }
        }
        cases.push(Case::new(name("ping"), move || ping(builds)));
    }
    let build = move || {
        release.install();
        interop(Some(release)).build();
        interop(None).build();
    };
    cases.into_iter().map(|case| case.built_by(build)).collect()
}

/// Gives the transports that may carry a connection. In place of `shm` the default settings are
/// tested, under which two versions use TCP if their shared memory differs.
fn choose_transports() -> String {
    let wanted = transport();
    if wanted != "shm" {
        return wanted;
    }
    unset("VIPL_TRANSPORTS");
    "shm,tcp".into()
}

/// Has the release make its key file, and gives the file's bytes.
fn make_key(release: Release, path: &Path) -> Vec<u8> {
    succeed(interop(Some(release)).command().arg("key").env("VIPL_TRANSPORTS", "tcp"));
    fs::read(path).expect("the release's key file")
}

fn exchange(release: Release, builds: [Build; 2], mode: &str, hosts: Hosts) {
    let own = vipl::Nic::new().unwrap().host();
    let (other_port, _reservation) = reserve_port();
    let ends = match hosts {
        Hosts::One => [(own, home()), (own, home())],
        Hosts::Two | Hosts::TwoWithRails => {
            [(own, home()), (SocketAddr::new(own.ip(), other_port), home().join("other"))]
        }
    };
    let key_files = ends.each_ref().map(|(_, folder)| folder.join("vipl/key"));
    let key = make_key(release, &key_files[0]);
    let hosts_file = format!(
        "# the ends\r\n{}\tfirst\r\n{} node2 Second # and an alias\n",
        ends[0].0, ends[1].0
    );
    for (_, folder) in &ends {
        fs::create_dir_all(folder.join("vipl")).unwrap();
        fs::write(folder.join("vipl/hosts"), &hosts_file).unwrap();
    }
    if hosts != Hosts::One {
        fs::copy(&key_files[0], &key_files[1]).unwrap();
    }

    let transports = choose_transports();
    let lines = <[_; 2]>::from(UnixStream::pair().unwrap());
    let start = |(index, line): (usize, UnixStream)| {
        let ((host, folder), mut end) = (&ends[index], interop(builds[index]).command());
        end.args([["first", "second"][index], mode, &transports]).stdin(OwnedFd::from(line));
        end.envs((release.version == "0.1.0").then_some(("TEST_PEER_LACKS_ATOMICS", "1")));
        if hosts == Hosts::TwoWithRails && builds[index].is_none() {
            // On TCP, naming any interface makes the sockets multipath.
            end.env("VIPL_RAILS", if transport() == "verbs" { "rxe0,rxe1" } else { "lo" });
        }
        end.env("VIPL_PORT", host.port().to_string())
            .env("XDG_CONFIG_HOME", folder)
            .spawn()
            .unwrap()
    };
    let children: Vec<_> = lines.into_iter().enumerate().map(start).collect();
    let statuses: Vec<_> = children.into_iter().map(|mut child| child.wait().unwrap()).collect();
    assert!(statuses.iter().all(|status| status.success()), "{statuses:?}");
    assert!(key_files.iter().all(|path| fs::read(path).unwrap() == key), "a key file has changed");
}

/// `vipl ping` is what users try first between two hosts.
fn ping(builds: [Build; 2]) {
    choose_transports();
    let host = vipl::Nic::new().unwrap().host().ip().to_string();
    let [mut listener, mut caller] = builds.map(|build| command(prefix_of(build).join("bin/vipl")));
    let log = home().join("listener");
    let output = File::create(&log).unwrap();
    listener
        .args(["ping", "--listen", "--once"])
        .stdout(output.try_clone().unwrap())
        .stderr(output);
    let mut listener = listener.spawn().unwrap();
    eventually("the listener", || fs::read_to_string(&log).unwrap().contains("listening"));
    succeed(caller.args(["ping", &host, "--blocking", "--time", "0.05"]));
    assert!(listener.wait().unwrap().success(), "{}", fs::read_to_string(&log).unwrap());
}
