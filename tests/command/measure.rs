//! `vipl ping` and `vipl perf`. The figures must make sense, and may be of any size.

use std::fs::File;
use std::io::Read;
use std::os::fd::FromRawFd;
use std::process::Stdio;
use std::ptr::{null, null_mut};

use serde_json::Value;
use vipl::{Address, Nic, Vi};
use vipl_tests::{PATIENCE, eventually, port, suite, transport};

use crate::program::{assert_has, listener, provide_key, run, start, vipl};

suite! {
    "shm" => [
        progress_bar_only_on_a_terminal,
    ];
    [
        ping_needs_no_arguments,
        ping_and_perf_show_encryption,
        ping_reaches_a_listener,
        perf_runs_every_operation_polling,
        perf_runs_every_operation_blocking,
        damaged_echo_fails_the_initiator,
        damaged_message_fails_the_listener,
    ]
}

#[track_caller]
fn check_figures(figures: &Value) {
    let times = ["min", "median", "p99", "p99.9"].map(|name| figures["latency_us"][name].as_f64());
    assert!(times[0] > Some(0.0) && times.is_sorted(), "{figures}");
    assert!(figures["bandwidth_gb_per_s"].as_f64() > Some(0.0), "{figures}");
}

fn ping_needs_no_arguments() {
    provide_key();
    let ended = run(&mut vipl("ping")).with(0);
    assert_has(&ended.out, &format!("transport  {}\ndata       intact\n", transport()));
    ["minimum", "99th percentile", "GB/s"].iter().for_each(|part| assert_has(&ended.out, part));
    assert_eq!(ended.err, "");
}

fn ping_and_perf_show_encryption() {
    provide_key();
    for (setting, is_encrypted) in [("auto", false), ("always", transport() == "tcp")] {
        let output = |words| run(vipl(words).env("VIPL_ENCRYPT", setting)).with(0);
        let line = if is_encrypted { "encrypted  yes" } else { "encrypted  no" };
        assert_has(&output("ping -b -t 0.005").out, line);
        assert_eq!(output("ping -b -t 0.005 --json").json()["encrypted"], is_encrypted);
        assert_eq!(output("perf -b -s 8 -t 0.005").out.contains("encrypted"), is_encrypted);
    }
}

fn ping_reaches_a_listener() {
    let listener = listener("--once --name pair7");
    run(&mut vipl("ping 127.0.0.1")).with(1);
    let ping = run(&mut vipl("ping 127.0.0.1 --name pair7 -b -t 0.01 --json")).with(0).json();
    assert_eq!(ping["peer"], format!("127.0.0.1:{}", port()));
    assert_eq!(ping["transport"], transport());
    check_figures(&ping);
    listener.end().with(0);
}

fn run_every_operation(blocking: bool) {
    for operation in ["send", "write", "read"] {
        let mut command = vipl(&format!("perf -o {operation} -s 8,1001,65k -c -t 0.005 --json"));
        let perf = run(command.args(blocking.then_some("--blocking"))).with(0).json();
        assert_eq!([&perf["operation"], &perf["transport"]], [operation, &transport()]);
        assert_eq!(perf["blocking"], blocking);
        assert!(perf["checked"] == true && perf["complete"] == true, "{perf}");
        let rows = perf["sizes"].as_array().unwrap();
        assert!(rows.iter().map(|row| row["bytes"].as_u64()).eq([8, 1001, 65 << 10].map(Some)));
        rows.iter().for_each(check_figures);
    }
}

fn perf_runs_every_operation_polling() {
    run_every_operation(false);
}

fn perf_runs_every_operation_blocking() {
    run_every_operation(true);
}

/// The length of the command's own messages between rounds.
const PLAN_LEN: usize = 40;

/// Relays between two ends of the command until one leaves. It flips a bit in each large message
/// that goes to the end with index `victim`.
fn relay(nic: &Nic, ends: [&Vi; 2], victim: usize) {
    let post = |vi: &Vi| vi.post_recv(nic.buffer(1 << 10).unwrap()).unwrap();
    ends.into_iter().for_each(post);
    eventually("an end to leave", || {
        for (from, to) in [(0, 1), (1, 0)] {
            let Some(message) = ends[from].poll_recv() else { continue };
            if message.status().is_err() {
                return Some(());
            }
            let mut bytes = message.data().to_vec();
            if to == victim && bytes.len() > PLAN_LEN {
                bytes[PLAN_LEN] ^= 1;
            }
            post(ends[from]);
            ends[to].post_send(nic.buffer_from(&bytes).unwrap()).unwrap();
        }
        None
    });
}

/// Gives what the initiator and the listener print when they fail.
fn run_with_damage(victim: usize) -> [String; 2] {
    let listener = listener("--once --name far");
    let nic = Nic::new().unwrap();
    let near_listener = nic.listen("near").unwrap();
    let initiator = start(&mut vipl("perf 127.0.0.1 --name near --check -b --sizes 100"));
    let [near, far] = [(); 2].map(|()| nic.vi().create().unwrap());
    far.connect(&Address::new(nic.host(), "far").unwrap(), PATIENCE).unwrap();
    near_listener.wait(PATIENCE).unwrap().accept(&near).unwrap();
    relay(&nic, [&near, &far], victim);
    drop((near, far));
    [initiator, listener].map(|end| end.end().with(1).err)
}

fn damaged_echo_fails_the_initiator() {
    assert_has(&run_with_damage(0)[0], "the data of transfer 1, of 100 bytes, is wrong");
}

fn damaged_message_fails_the_listener() {
    assert_has(&run_with_damage(1)[1], "the data of transfer 1, of 100 bytes, is wrong");
}

/// The screen's end of a terminal, and the program's.
fn open_terminal() -> [File; 2] {
    let (mut screen, mut program) = (0, 0);
    let size = libc::winsize { ws_row: 24, ws_col: 80, ws_xpixel: 0, ws_ypixel: 0 };
    // SAFETY: the pointers are valid or null, and the new descriptors are ours alone.
    unsafe {
        assert_eq!(libc::openpty(&mut screen, &mut program, null_mut(), null(), &size), 0);
        [screen, program].map(|fd| File::from_raw_fd(fd))
    }
}

fn progress_bar_only_on_a_terminal() {
    let arguments = "perf --blocking --sizes 8 --time 0.1";
    let piped = run(vipl(arguments).env("TERM", "xterm")).with(0);
    assert_eq!((piped.err.as_str(), piped.out.lines().count()), ("", 3), "{piped:#?}");

    let [mut screen, terminal] = open_terminal();
    let child =
        vipl(arguments).env("TERM", "xterm").stdout(Stdio::piped()).stderr(terminal).spawn();
    let mut shown = Vec::new();
    let end = screen.read_to_end(&mut shown).unwrap_err();
    assert_eq!(end.raw_os_error(), Some(libc::EIO), "a terminal's way to say that all have left");
    let (shown, output) = (String::from_utf8_lossy(&shown), child.unwrap().wait_with_output());
    let output = output.unwrap();
    assert!(output.status.success() && !output.stdout.contains(&0x1b), "{output:?}");
    assert_has(&shown, "8 B latency");
    let (_, after_last_bar) = shown.rsplit_once('%').expect("a percentage");
    assert_has(after_last_bar, "\x1b[2K");
}
