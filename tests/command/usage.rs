//! Help, exit codes and bad settings.

use std::fs::File;

use vipl_tests::suite;

use crate::program::{assert_has, run, vipl};

suite! {
    "shm" => [
        help_and_version,
        bad_usage_gives_2,
        bad_settings_are_named_once,
        unknown_setting_is_a_warning,
        failures_give_1_and_the_cure,
        unwritable_output,
    ];
}

fn help_and_version() {
    let help = run(&mut vipl("--help")).with(0).out;
    assert_has(&help, "Exit status");
    for (command, options) in [
        ("info", &["--json"][..]),
        ("stat", &["--json", "PIDS"]),
        ("ping", &["--json", "HOST", "--listen", "--blocking", "Examples"]),
        ("perf", &["--json", "HOST", "--listen", "--op", "--sizes", "--check", "Examples"]),
    ] {
        assert_has(&help, &format!("\n  {command} "));
        let own = run(&mut vipl(&format!("{command} --help"))).with(0).out;
        options.iter().for_each(|option| assert_has(&own, option));
    }
    let version = run(&mut vipl("--version")).with(0).out;
    assert_eq!(version.trim(), concat!("vipl ", env!("CARGO_PKG_VERSION")));
}

fn bad_usage_gives_2() {
    for (arguments, hint) in [
        ("", "Usage"),
        ("pong", "ping"),
        ("info --wide", "--wide"),
        ("stat me", "me"),
        ("ping --once", "--listen"),
        ("ping --listen 127.0.0.1", "--listen"),
        ("ping --time 0", "0.001"),
        ("ping --time nan", "0.001"),
        ("perf --op swap", "send, write, read"),
        ("perf --sizes 17m", "at most 16m"),
        ("perf --sizes 8,,9", "4k"),
        ("perf --sizes 99999999999999999999k", "at most 16m"),
        ("perf --op write --sizes 7", "at least 8 bytes"),
    ] {
        let ended = run(&mut vipl(arguments)).with(2);
        assert_has(&ended.err, hint);
        assert_eq!(ended.out, "", "{arguments}");
    }
}

fn bad_settings_are_named_once() {
    for (name, value) in [
        ("VIPL_TRANSPORTS", "shm,udp"),
        ("VIPL_DEVICE", "nosuch0"),
        ("VIPL_PORT", "65536"),
        ("VIPL_STRICT", "maybe"),
        ("VIPL_ZERO_COPY", "2"),
        ("VIPL_RAILS", "all,lo"),
        ("VIPL_LOG", "loud"),
    ] {
        for command in ["info", "ping"] {
            let ended = run(vipl(command).env(name, value)).with(1);
            assert_has(&ended.err, &format!("{name}=\"{value}\""));
            assert_eq!((ended.out.as_str(), ended.err.lines().count()), ("", 1), "{ended:#?}");
        }
    }
    let unlogged = run(vipl("info").env("VIPL_PORT", "x").env("VIPL_LOG", "off")).with(1);
    assert_has(&unlogged.err, "VIPL_PORT");
}

fn unknown_setting_is_a_warning() {
    let ended = run(vipl("info --json").env("VIPL_PROT", "1")).with(0);
    assert_has(&ended.err, "VIPL_PROT is not a setting");
    assert!(ended.json().is_object());
}

fn failures_give_1_and_the_cure() {
    assert_has(&run(&mut vipl("ping 127.0.0.1")).with(1).err, "vipl ping --listen");
    assert_has(&run(&mut vipl("ping --device nosuch0")).with(1).err, "vipl info");
    let long_name = format!("ping --listen --name {}", "x".repeat(65));
    assert_has(&run(&mut vipl(&long_name)).with(1).err, "the limit is 64");
}

fn unwritable_output() {
    let (reader, writer) = std::io::pipe().unwrap();
    drop(reader);
    let unread = vipl("info").stdout(writer).output().unwrap();
    assert_eq!((unread.status.code(), &unread.stderr[..]), (Some(0), &b""[..]));
    let full = vipl("info").stdout(File::create("/dev/full").unwrap()).output().unwrap();
    assert_eq!(full.status.code(), Some(1));
    assert_has(&String::from_utf8_lossy(&full.stderr), "No space");
}
