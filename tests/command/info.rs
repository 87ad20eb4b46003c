//! `vipl info`.

use std::fs::{Permissions, set_permissions};
use std::net::TcpListener;
use std::os::unix::fs::PermissionsExt;

use serde_json::{Value, json};

use vipl_tests::{home, port, suite};

use crate::program::{assert_has, run, vipl};

suite! {
    "shm" => [
        text_and_json_agree,
        shows_the_settings_in_force,
        says_what_is_encrypted,
        says_why_tcp_is_unavailable,
    ];
}

#[track_caller]
fn named<'a>(list: &'a Value, name: &str) -> &'a Value {
    let mut entries = list.as_array().unwrap().iter();
    entries.find(|entry| entry["name"] == name).unwrap_or_else(|| panic!("no {name} in {list}"))
}

fn text_and_json_agree() {
    let text = run(&mut vipl("info")).with(0).out;
    let info = run(&mut vipl("info --json")).with(0).json();
    assert_eq!(named(&info["nics"], "nic0")["address"], format!("127.0.0.1:{}", port()));
    assert_eq!(info["limits"]["MaxTransferSize"], vipl::limits::MAX_TRANSFER_SIZE);
    let key = home().join("vipl/key");
    assert_eq!(info["key_file"], key.to_str().unwrap());
    assert!(!key.exists(), "looking made a key");

    for (list, field) in [("nics", "address"), ("transports", "detail"), ("settings", "help")] {
        for entry in info[list].as_array().unwrap() {
            let [name, value] = ["name", field].map(|field| entry[field].as_str().unwrap());
            let is_its = |line: &str| line.trim_start().starts_with(name) && line.ends_with(value);
            assert!(text.lines().any(is_its), "no {entry} in:\n{text}");
        }
    }
    for (name, value) in info["limits"].as_object().unwrap() {
        let row = [name.clone(), value.to_string()];
        assert!(text.lines().any(|line| line.split_whitespace().eq(&row)), "no {name} in:\n{text}");
    }
}

fn shows_the_settings_in_force() {
    let info = run(vipl("info --json").env("VIPL_TRANSPORTS", " TCP ")).with(0).json();
    assert_eq!(named(&info["settings"], "VIPL_PORT")["value"], port());
    let unset = named(&info["settings"], "VIPL_STRICT");
    assert_eq!([&unset["value"], &unset["default"]], [&Value::Null, &json!("0")]);
    assert_eq!(named(&info["transports"], "tcp")["available"], true);
    for left_out in ["shm", "verbs"].map(|name| named(&info["transports"], name)) {
        assert_eq!(left_out["available"], false);
        assert_has(left_out["detail"].as_str().unwrap(), "VIPL_TRANSPORTS");
    }
}

fn says_what_is_encrypted() {
    for (value, name) in [("", "auto"), (" Always ", "always"), ("NEVER", "never")] {
        let output = |words| run(vipl(words).env("VIPL_ENCRYPT", value)).with(0);
        assert_eq!(output("info --json").json()["encrypt"], name);
        assert_has(&output("info").out, &format!("Encryption\n  {name}: "));
    }
    let refused = run(vipl("info").env("VIPL_ENCRYPT", "off")).with(1);
    assert_has(&refused.err, "VIPL_ENCRYPT=\"off\" is not valid: expected auto, always or never");
}

fn says_why_tcp_is_unavailable() {
    let key = home().join("key");
    let trouble = || {
        let mut command = vipl("info --json");
        command.env_remove("VIPL_TRANSPORTS").env("VIPL_KEY_FILE", &key);
        let info = run(&mut command).with(0).json();
        let tcp = named(&info["transports"], "tcp");
        (tcp["available"] == false).then(|| tcp["detail"].as_str().unwrap().to_owned())
    };
    std::fs::write(&key, "short").unwrap();
    set_permissions(&key, Permissions::from_mode(0o644)).unwrap();
    assert_has(&trouble().unwrap(), "chmod 600");
    set_permissions(&key, Permissions::from_mode(0o600)).unwrap();
    assert_has(&trouble().unwrap(), "fewer than 16 bytes");
    std::fs::write(&key, "long enough to be a key").unwrap();
    assert_eq!(trouble(), None);
    let _holder = TcpListener::bind(format!("127.0.0.1:{}", port())).unwrap();
    assert_has(&trouble().unwrap(), "set VIPL_PORT");
}
