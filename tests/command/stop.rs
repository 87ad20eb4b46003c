//! Ctrl-C, other signals, and the death of one end.

use std::os::unix::process::ExitStatusExt;
use std::time::{Duration, Instant};

use nix::sys::signal::Signal;
use vipl::Nic;
use vipl_tests::{PATIENCE, eventually, suite};

use crate::program::{Ended, listener, provide_key, run, start, vipl};

suite! {
    "shm" => [
        listener_ends_by_its_signal,
        ctrl_c_ends_an_unanswered_request,
        own_peer_ends_with_a_killed_initiator,
    ];
    [
        ctrl_c_stops_both_ends_and_keeps_the_figures,
        listener_outlives_a_killed_peer,
        initiator_fails_when_the_listener_dies,
    ]
}

#[track_caller]
fn assert_ended_by(ended: &Ended, signal: Signal) {
    assert_eq!(ended.status.signal(), Some(signal as i32), "{ended:#?}");
}

fn has_ended(pid: u32) -> bool {
    let status = std::fs::read_to_string(format!("/proc/{pid}/status"));
    status.ok().is_none_or(|status| status.contains("\nState:\tZ"))
}

fn ctrl_c_stops_both_ends_and_keeps_the_figures() {
    provide_key();
    for operation in ["send", "write", "read"] {
        let perf = start(&mut vipl(&format!("perf --op {operation} --time 600 --json")));
        let peer = perf.await_traffic().expect("a peer process");
        perf.press_ctrl_c();
        let ended = perf.end();
        assert_ended_by(&ended, Signal::SIGINT);
        assert_eq!(ended.json()["complete"], false);
        assert_eq!(ended.err, "");
        assert!(has_ended(peer), "the peer is left behind");
    }
    let perf = start(&mut vipl(&format!("perf -b --time 0.05 --sizes 77{}", ",8".repeat(9999))));
    perf.await_text(" 77 ");
    perf.press_ctrl_c();
    let ended = perf.end();
    assert_ended_by(&ended, Signal::SIGINT);
    assert!(ended.out.lines().skip(2).all(|row| row.split_whitespace().count() == 7), "{ended:#?}");
}

fn listener_ends_by_its_signal() {
    for signal in [Signal::SIGINT, Signal::SIGTERM] {
        let listener = listener("");
        listener.signal(signal);
        let ended = listener.end();
        assert_ended_by(&ended, signal);
        assert_eq!(ended.err.lines().count(), 1, "{ended:#?}");
    }
}

fn ctrl_c_ends_an_unanswered_request() {
    let nic = Nic::new().unwrap();
    let listener = nic.listen("vipl-perf").unwrap();
    let ping = start(&mut vipl("ping 127.0.0.1"));
    let _request = listener.wait(PATIENCE).unwrap();
    let pressed = Instant::now();
    ping.press_ctrl_c();
    assert_ended_by(&ping.end(), Signal::SIGINT);
    assert!(pressed.elapsed() < Duration::from_secs(4), "it sat out its time-out of 5 s");
}

fn own_peer_ends_with_a_killed_initiator() {
    let ping = start(&mut vipl("ping --blocking --time 600"));
    let peer = ping.await_traffic().expect("a peer process");
    ping.signal(Signal::SIGKILL);
    ping.end();
    eventually("the peer to end", || has_ended(peer).then_some(()));
}

fn listener_outlives_a_killed_peer() {
    let listener = listener("");
    for operation in ["send", "write", "read"] {
        let perf = start(&mut vipl(&format!("perf 127.0.0.1 -b --op {operation} --time 600")));
        perf.await_traffic();
        perf.signal(Signal::SIGKILL);
        perf.end();
    }
    run(&mut vipl("ping 127.0.0.1 --blocking --time 0.01")).with(0);
    listener.await_text("served 127.0.0.1");
}

fn initiator_fails_when_the_listener_dies() {
    for operation in ["send", "write", "read"] {
        let listener = listener("");
        let perf = start(&mut vipl(&format!("perf 127.0.0.1 --op {operation} --time 600 --json")));
        perf.await_traffic();
        listener.signal(Signal::SIGKILL);
        listener.end();
        let ended = perf.end().with(1);
        assert!(["lost", "has gone"].iter().any(|word| ended.err.contains(word)), "{ended:#?}");
        assert_eq!(ended.json()["complete"], false);
    }
}
