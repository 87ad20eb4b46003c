//! What only the `ofi` transport does. `conformance` holds it to the rules of VIA.

use std::ffi::CString;
use std::os::fd::AsRawFd;
use std::path::Path;
use std::time::{Duration, Instant};
use std::{fs, ptr};

use vipl::{Address, CloseReason, ErrorKind, Nic, Transport, Vi, resume, suspend};
use vipl_tests::safe::*;
use vipl_tests::{
    Case, PATIENCE, home, open_fds, pattern, programs, script, set, succeed, two, unset,
};

const OVER_TCP: &str = "tcp;ofi_rxm";

suite! {
    "shm" => [
        it_is_off_unless_it_is_named,
        a_host_with_such_a_nic_is_told_how_to_turn_it_on,
        plain_sockets_and_our_own_provider_are_not_chosen,
        two_different_providers_end_in_tcp,
        a_path_that_fails_its_probe_ends_in_tcp,
        a_path_that_has_failed_is_not_probed_again_at_once,
        a_send_that_fails_ends_the_connection,
        a_send_that_the_provider_resets_is_no_success,
        lost_messages_end_the_connection,
        a_dead_peer_is_reported_and_disturbs_no_other,
        signal_handlers_and_the_environment_are_left_alone,
        our_settings_go_and_those_of_a_provider_stay,
        connections_share_one_endpoint,
        an_idle_process_sleeps,
        a_suspension_closes_the_endpoint,
    ];
}

/// Its cases, which have the shim built first.
pub fn with_shim() -> Vec<Case> {
    let build = || {
        let library = programs().join("libshim-fi.so");
        if !library.exists() {
            succeed(script::start("fabric/shim/build").arg(programs()));
        }
    };
    cases().into_iter().map(|case| case.built_by(build)).collect()
}

fn choose(transports: &str, provider: &str) {
    let ours = std::env::var("FI_PROVIDER_PATH").expect("set by main");
    set("FI_PROVIDER_PATH", format!("{}:{ours}", programs().display()));
    set("VIPL_TRANSPORTS", transports);
    set("FI_PROVIDER", provider);
}

/// Each process sends a long message, and gets the other's.
fn exchange(nic: &Nic, vi: &mut Vi, transport: Transport) {
    assert_eq!(vi.transport(), Some(transport));
    let bytes = pattern(1, 100_000);
    send(nic, vi, &bytes);
    expect(nic, vi, &bytes);
}

fn a_pair_takes(transport: Transport) {
    let side = |peer: &vipl_tests::Peer, nic: &Nic, mut vi: Vi| {
        exchange(nic, &mut vi, transport);
        peer.meet();
    };
    pair(side, side);
}

/// Runs `work` in a child, and gives what its processes have logged.
fn log_of(work: impl FnOnce()) -> String {
    let path = home().join("warnings");
    let child = vipl_tests::spawn(|| {
        let log = fs::File::create(&path).unwrap();
        // SAFETY: both fds are open.
        unsafe { libc::dup2(log.as_raw_fd(), libc::STDERR_FILENO) };
        vipl::stderr_log::install().unwrap();
        work();
    });
    let (status, log) = (nix::sys::wait::waitpid(child, None), fs::read_to_string(&path).unwrap());
    assert_eq!(status, Ok(nix::sys::wait::WaitStatus::Exited(child, 0)), "{log}");
    log
}

#[track_caller]
fn assert_has(text: &str, words: &str) {
    assert!(text.contains(words), "{words:?} is not in {text:?}");
}

fn survey() -> Result<String, String> {
    let transports = vipl::provider::host_info().unwrap().transports;
    transports.into_iter().find(|(transport, _)| *transport == Transport::Ofi).unwrap().1
}

fn is_loaded() -> bool {
    fs::read_to_string("/proc/self/maps").unwrap().contains("/libfabric.so")
}

fn it_is_off_unless_it_is_named() {
    choose("", "shim");
    a_pair_takes(Transport::Shm);
    assert_has(&survey().unwrap_err(), "is off unless");
    assert!(!is_loaded());
    let nic = Nic::builder().transports([Transport::Ofi]).open().unwrap();
    assert!(is_loaded());
    drop(nic);
    set("VIPL_TRANSPORTS", "ofi");
    assert_has(&survey().unwrap(), "shim on shim0, by libfabric 1.17");
}

fn a_host_with_such_a_nic_is_told_how_to_turn_it_on() {
    unset("VIPL_TRANSPORTS");
    let mount = |kind: &str, place: &str, flags| {
        let [kind, place] = [kind, place].map(|text| CString::new(text).unwrap());
        // SAFETY: the strings last through the call.
        let result = unsafe {
            libc::mount(kind.as_ptr(), place.as_ptr(), kind.as_ptr(), flags, ptr::null())
        };
        assert_eq!(result, 0);
    };
    // SAFETY: it takes no pointers.
    assert_eq!(unsafe { libc::unshare(libc::CLONE_NEWNS) }, 0);
    mount("none", "/", libc::MS_REC | libc::MS_PRIVATE);
    let devices = [
        ("cxi/cxi0/dev", "", "the Slingshot device cxi0"),
        ("infiniband/rdmap0s6/device/uevent", "DRIVER=efa\n", "the EFA device rdmap0s6"),
        ("infiniband/cxgb4_0/node_type", "4: RNIC\n", "the iWARP device cxgb4_0"),
        ("infiniband/mlx5_0/node_type", "1: CA\n", "is off unless"),
    ];
    for (file, contents, advice) in devices {
        mount("tmpfs", "/sys/class", 0);
        let file = Path::new("/sys/class").join(file);
        fs::create_dir_all(file.parent().unwrap()).unwrap();
        fs::write(file, contents).unwrap();
        assert_has(&survey().unwrap_err(), advice);
    }
}

fn plain_sockets_and_our_own_provider_are_not_chosen() {
    // The second admits the shim, which stands for a provider that we do not know.
    for provider in ["^shim", "^vipl", "vipl", "vipl;ofi_rxm"] {
        let log = log_of(|| {
            choose("ofi,tcp", provider);
            a_pair_takes(Transport::Tcp);
        });
        assert_has(&log, "libfabric cannot be used, as libfabric has no provider");
    }
}

fn two_different_providers_end_in_tcp() {
    let log = log_of(|| {
        two(
            |peer| {
                choose("ofi,tcp", "shim");
                let nic = nic();
                exchange(&nic, &mut accept(&listen(peer, &nic), &nic.vi()), Transport::Tcp);
            },
            |peer| {
                choose("ofi,tcp", OVER_TCP);
                let nic = nic();
                exchange(&nic, &mut connect(&address(peer), &nic.vi()), Transport::Tcp);
            },
        );
    });
    assert_has(&log, "set FI_PROVIDER alike");
}

fn a_path_that_fails_its_probe_ends_in_tcp() {
    let faults = [
        ("changes", "were changed on their way"),
        ("fails", "cannot reach the peer"),
        ("refuses", "fi_mr_reg failed"),
        ("loses", "did not come back"),
    ];
    for (fault, cause) in faults {
        let log = log_of(|| {
            choose("ofi,tcp", "shim");
            set("SHIM_FAULT", fault);
            a_pair_takes(Transport::Tcp);
        });
        assert_has(&log, "TCP is used in place of libfabric");
        assert_has(&log, cause);
    }
    choose("ofi", "shim");
    set("SHIM_FAULT", "fails");
    two(
        |peer| {
            let nic = nic();
            let (listener, vi) = (listen(peer, &nic), nic.vi().create().unwrap());
            let accepted = listener.wait(PATIENCE).unwrap().accept(&vi);
            fails(accepted, ErrorKind::NotReachable, "VIPL_TRANSPORTS demands ofi");
        },
        |peer| assert!(nic().vi().create().unwrap().connect(&address(peer), PATIENCE).is_err()),
    );
}

/// Gives the shim that fault for as long as the result exists as a file.
fn fault_switch(fault: &str) -> std::path::PathBuf {
    let file = home().join("fault");
    set("SHIM_FAULT", format!("{fault}:{}", file.display()));
    file
}

fn a_path_that_has_failed_is_not_probed_again_at_once() {
    choose("ofi,tcp", "shim");
    let switch = fault_switch("fails");
    fs::write(&switch, "").unwrap();
    two(
        |peer| {
            let nic = nic();
            let listener = listen(peer, &nic);
            exchange(&nic, &mut accept(&listener, &nic.vi()), Transport::Tcp);
            fs::remove_file(&switch).unwrap();
            exchange(&nic, &mut accept(&listener, &nic.vi()), Transport::Tcp);
        },
        |peer| {
            let (nic, address) = (nic(), address(peer));
            for _ in 0..2 {
                exchange(&nic, &mut connect(&address, &nic.vi()), Transport::Tcp);
            }
        },
    );
}

fn a_later_fault_ends_the_connection(fault: &str, reason: CloseReason) {
    choose("ofi", "shim");
    two(
        |peer| {
            let switch = fault_switch(fault);
            let nic = nic();
            let mut vi = accept(&listen(peer, &nic), &nic.vi());
            exchange(&nic, &mut vi, Transport::Ofi);
            peer.meet();
            fs::write(&switch, "").unwrap();
            assert!(vi.send(b"this never arrives".to_vec()).is_err());
            assert_eq!(vi.close_reason(), Some(reason));
        },
        |peer| {
            let nic = nic();
            let mut vi = connect(&address(peer), &nic.vi());
            exchange(&nic, &mut vi, Transport::Ofi);
            peer.meet();
            assert!(vi.recv_up_to(100).is_err());
        },
    );
}

fn a_send_that_fails_ends_the_connection() {
    a_later_fault_ends_the_connection("fails", CloseReason::DeviceFailed);
}

/// efa and cxi also give such an error while the peer is running.
fn a_send_that_the_provider_resets_is_no_success() {
    a_later_fault_ends_the_connection("resets", CloseReason::PeerDied);
}

fn lost_messages_end_the_connection() {
    a_later_fault_ends_the_connection("loses", CloseReason::LinkLost);
}

/// The shim never finishes a send to a peer that is stopped or dead.
fn a_dead_peer_is_reported_and_disturbs_no_other() {
    choose("ofi", "shim");
    two(
        |peer| {
            let nic = nic();
            let listener = listen(peer, &nic);
            let doomed: Vec<_> = (0..4).map(|_| accept(&listener, &nic.vi())).collect();
            let own = Address::new(nic.host(), "test").unwrap();
            let (mut near, mut far) = std::thread::scope(|scope| {
                let far = scope.spawn(|| accept(&listener, &nic.vi()));
                (connect(&own, &nic.vi()), far.join().unwrap())
            });
            let mut goes_on = || {
                send(&nic, &mut near, &pattern(2, 100_000));
                expect(&nic, &mut far, &pattern(2, 100_000));
            };
            peer.stop();
            for vi in &doomed {
                vi.post_send(vec![0; 1 << 20]).unwrap();
            }
            goes_on();
            peer.kill();
            for vi in &doomed {
                assert_eq!(vi.wait_closed(PATIENCE).unwrap(), CloseReason::PeerDied);
            }
            goes_on();
        },
        |peer| {
            let (nic, address) = (nic(), address(peer));
            let _vis: Vec<_> = (0..4).map(|_| connect(&address, &nic.vi())).collect();
            peer.hear();
        },
    );
}

fn status_line(name: &str) -> String {
    let status = fs::read_to_string("/proc/self/status").unwrap();
    status.lines().find_map(|line| line.strip_prefix(name)).unwrap().trim().into()
}

/// Debian's libfabric links libinfinipath, which handles six signals if it may.
fn signal_handlers_and_the_environment_are_left_alone() {
    choose("ofi", OVER_TCP);
    // The C library takes a signal of its own at a process's first thread, and the mask has it from bit 32 on.
    let handled = || u64::from_str_radix(&status_line("SigCgt:"), 16).unwrap() as u32;
    let before = (handled(), std::env::vars_os().collect::<Vec<_>>());
    a_pair_takes(Transport::Ofi);
    assert!(fs::read_to_string("/proc/self/maps").unwrap().contains("libinfinipath"));
    assert_eq!((handled(), std::env::vars_os().collect()), before);
}

fn our_settings_go_and_those_of_a_provider_stay() {
    choose("ofi", "shim");
    set("SHIM_FAULT", "sets");
    unset("IPATH_NO_BACKTRACE");
    drop(nic());
    assert_eq!(std::env::var("SHIM_HAS_STARTED").unwrap(), "yes");
    assert_eq!(std::env::var_os("IPATH_NO_BACKTRACE"), None);
}

fn connections_share_one_endpoint() {
    const MORE: usize = 100;
    choose("ofi", OVER_TCP);
    let resident_kib = || status_line("VmRSS:").trim_end_matches(" kB").parse::<usize>().unwrap();
    let side = |peer: &vipl_tests::Peer, nic: &Nic, join: &dyn Fn() -> Vi| {
        let mut vis = vec![join()];
        exchange(nic, &mut vis[0], Transport::Ofi);
        let (fds, kib) = (open_fds(), resident_kib());
        peer.meet();
        for _ in 0..MORE {
            vis.push(join());
        }
        // Together these are more than the receives that are posted.
        for vi in &vis {
            vi.post_send(pattern(3, 40_000)).unwrap();
        }
        for vi in &mut vis {
            expect(nic, vi, &pattern(3, 40_000));
            assert_eq!(vi.wait_send(PATIENCE).unwrap().status(), Ok(()));
        }
        assert_eq!(open_fds(), fds + MORE);
        assert!(resident_kib() < kib + MORE * 400, "from {kib} to {} KiB", resident_kib());
        peer.meet();
    };
    two(
        |peer| {
            let nic = nic();
            let listener = listen(peer, &nic);
            side(peer, &nic, &|| accept(&listener, &nic.vi()));
        },
        |peer| {
            let (nic, address) = (nic(), address(peer));
            side(peer, &nic, &|| connect(&address, &nic.vi()));
        },
    );
}

fn wakeups() -> i64 {
    // SAFETY: the call fills in the structure.
    unsafe {
        let mut usage = std::mem::zeroed();
        libc::getrusage(libc::RUSAGE_SELF, &mut usage);
        usage.ru_nvcsw + usage.ru_nivcsw
    }
}

fn an_idle_process_sleeps() {
    choose("ofi", OVER_TCP);
    let side = |peer: &vipl_tests::Peer, nic: &Nic, mut vi: Vi| {
        exchange(nic, &mut vi, Transport::Ofi);
        let began = Instant::now();
        loop {
            let before = wakeups();
            std::thread::sleep(Duration::from_millis(300));
            if wakeups() - before <= 2 {
                break;
            }
            assert!(began.elapsed() < PATIENCE, "it woke {} times in 0.3 s", wakeups() - before);
        }
        peer.meet();
        exchange(nic, &mut vi, Transport::Ofi);
        peer.meet();
    };
    pair(side, side);
}

fn a_suspension_closes_the_endpoint() {
    choose("ofi", OVER_TCP);
    two(
        |peer| {
            let (start, nic) = (Holdings::now(), nic());
            let mut vi = accept(&listen(peer, &nic), &nic.vi());
            for _ in 0..3 {
                suspend(PATIENCE, PATIENCE).unwrap();
                start.assert_restored();
                resume().unwrap();
                send(&nic, &mut vi, b"back");
                expect(&nic, &mut vi, b"back");
            }
        },
        |peer| {
            let nic = nic();
            assert_eq!(echo(&nic, &mut connect(&address(peer), &nic.vi())), 3);
        },
    );
}
