//! Runs each Rust example, and checks what it did.

use std::io::{BufRead, BufReader, Write};
use std::path::{Path, PathBuf};
use std::process::{Child, Stdio};

use vipl::{Address, Descriptor, Nic};
use vipl_tests::{PATIENCE, command, home, pattern, suite, transport, until};

const TRANSFER: &str = env!("CARGO_BIN_EXE_transfer");

suite! {
    [
        pingpong,
        pingpong_ffi,
        echo_tokio,
        srq_server,
        checkpoint,
        kv_store,
        block_cache,
        transfer_copies_any_size,
        transfer_trusts_no_name,
        transfer_replaces_nothing,
        transfer_leaves_nothing_if_the_sender_dies,
        transfer_fails_if_the_receiver_dies,
        transfer_checks_the_data,
        transfer_explains_mistakes,
    ]
}

/// Starts a program that ends with the test, if not before.
fn start(program: &str, arguments: &[&str]) -> Child {
    let mut command = command(program);
    command.args(arguments).stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
    command.spawn().unwrap()
}

/// Its output if it ends with status 0, and otherwise its errors.
#[track_caller]
fn finish(child: Child, status: i32) -> String {
    let output = child.wait_with_output().unwrap();
    assert_eq!(output.status.code(), Some(status), "{output:?}");
    String::from_utf8(if status == 0 { output.stdout } else { output.stderr }).unwrap()
}

#[track_caller]
fn says(child: Child, status: i32, words: &str) {
    let text = finish(child, status);
    assert!(text.contains(words), "{text}");
}

/// Starts a server, and gives the address at the end of its first line.
fn start_server(program: &str, arguments: &[&str]) -> (Child, String) {
    let (mut server, mut line) = (start(program, arguments), String::new());
    BufReader::new(server.stdout.as_mut().unwrap()).read_line(&mut line).unwrap();
    (server, line.split_whitespace().last().unwrap().into())
}

fn pingpong() {
    let expected = format!("1000 round trips over {}", transport());
    says(start(env!("CARGO_BIN_EXE_pingpong"), &[]), 0, &expected);
}

fn pingpong_ffi() {
    says(start(env!("CARGO_BIN_EXE_pingpong-ffi"), &[]), 0, "1000 round trips counted to 2000");
}

fn echo_tokio() {
    const ECHO: &str = env!("CARGO_BIN_EXE_echo-tokio");
    let (mut server, host) = start_server(ECHO, &[]);
    // A client that says nothing holds up no other.
    let silent = Nic::new().unwrap().vi().create().unwrap();
    silent.connect(&Address::new(host.parse().unwrap(), "echo").unwrap(), PATIENCE).unwrap();
    let words = ["one", "two", "three", "four"];
    for (word, client) in words.map(|word| (word, start(ECHO, &[&host, word, "", "end"]))) {
        assert_eq!(finish(client, 0), format!("{word}\n\nend\n"));
    }
    server.kill().unwrap();
    assert_eq!(server.wait_with_output().unwrap().stderr, b"");
}

fn srq_server() {
    says(start(env!("CARGO_BIN_EXE_srq-server"), &[]), 0, "100 clients sent a sum of 5500 through");
}

fn kv_store() {
    let mut expected = vec!["client 0: the peer's process ended".to_owned()];
    expected.extend((1..=4).map(|number| format!("client {number}: the peer disconnected")));
    expected.push("the squares below 1000 add up to 332833500\n".into());
    assert_eq!(finish(start(env!("CARGO_BIN_EXE_kv-store"), &[]), 0), expected.join("\n"));
}

fn block_cache() {
    let output = start(env!("CARGO_BIN_EXE_block-cache"), &[]).wait_with_output().unwrap();
    let expected =
        ["first", "second"].map(|life| format!("the {life} server had 512 of 768 blocks\n"));
    assert!(output.status.success() && output.stdout == expected.concat().as_bytes(), "{output:?}");
    let complaints = String::from_utf8(output.stderr).unwrap();
    assert_eq!(complaints.matches("the peer's process ended").count(), 4, "{complaints}");
}

fn checkpoint() {
    let text = finish(start(env!("CARGO_BIN_EXE_checkpoint"), &[]), 0);
    let files = |when| text.lines().filter_map(|line| line.strip_prefix(when)).collect::<Vec<_>>();
    assert_eq!(files("suspended"), files("at the start").repeat(3));
    assert_ne!(files("connected"), files("at the start"));
    assert!(text.ends_with("3000 messages came in order\n"), "{text}");
}

/// A `transfer receive` into a folder of the test's own.
fn receiver() -> (Child, String, PathBuf) {
    let folder = home().join("inbox");
    std::fs::create_dir_all(&folder).unwrap();
    let (child, host) = start_server(TRANSFER, &["receive", folder.to_str().unwrap()]);
    (child, host, folder)
}

/// A `transfer send` that has read these bytes, and waits for more until it is finished.
fn sender(host: &str, name: &str, bytes: &[u8]) -> Child {
    let mut child = start(TRANSFER, &["send", "/dev/stdin", host, name]);
    child.stdin.as_mut().unwrap().write_all(bytes).unwrap();
    child
}

fn names(folder: &Path) -> Vec<String> {
    let entries = folder.read_dir().unwrap();
    entries.map(|entry| entry.unwrap().file_name().into_string().unwrap()).collect()
}

fn transfer_copies_any_size() {
    for size in [0, 1, 1 << 20, (9 << 20) + 17] {
        let (receiver, host, folder) = receiver();
        let (name, bytes) = (format!("a file of {size}"), pattern(1, size));
        let source = folder.with_file_name(&name);
        std::fs::write(&source, &bytes).unwrap();
        let report = format!(", {size} bytes");
        says(start(TRANSFER, &["send", source.to_str().unwrap(), &host]), 0, &report);
        says(receiver, 0, &report);
        assert_eq!(names(&folder), [&*name]);
        assert!(std::fs::read(folder.join(name)).unwrap() == bytes);
        std::fs::remove_dir_all(folder).unwrap();
    }
}

fn transfer_trusts_no_name() {
    let outside = home().join("outside");
    for name in ["../outside", outside.to_str().unwrap(), "a/b", "a/", "..", ".", ""] {
        let (receiver, host, folder) = receiver();
        says(sender(&host, name, b"data"), 1, "not a plain file name");
        says(receiver, 1, "not a plain file name");
        assert!(names(&folder).is_empty() && !outside.exists());
    }
}

fn transfer_replaces_nothing() {
    let (early, host, folder) = receiver();
    let source = folder.with_file_name("there");
    std::fs::write(&source, pattern(1, 20 << 20)).unwrap();
    std::fs::write(folder.join("there"), "old").unwrap();
    says(start(TRANSFER, &["send", source.to_str().unwrap(), &host]), 1, "exists already");
    says(early, 1, "exists already");
    assert_eq!(std::fs::read(folder.join("there")).unwrap(), b"old");

    let (late, host, _) = receiver();
    let sender = sender(&host, "meanwhile", b"new");
    until("the partial file", || (names(&folder).len() == 2).then_some(()));
    std::fs::write(folder.join("meanwhile"), "old").unwrap();
    says(sender, 1, "exists");
    says(late, 1, "exists");
    assert_eq!(std::fs::read(folder.join("meanwhile")).unwrap(), b"old");
    assert_eq!(names(&folder).len(), 2);
}

fn transfer_leaves_nothing_if_the_sender_dies() {
    let (receiver, host, folder) = receiver();
    let mut sender = sender(&host, "cut", &pattern(1, 3 << 20));
    until("the partial file", || names(&folder).pop());
    sender.kill().unwrap();
    sender.wait().unwrap();
    says(receiver, 1, "broke off");
    assert_eq!(names(&folder), [""; 0]);
}

fn transfer_fails_if_the_receiver_dies() {
    let (mut receiver, host, folder) = receiver();
    let sender = sender(&host, "cut", &pattern(1, 3 << 20));
    receiver.kill().unwrap();
    receiver.wait().unwrap();
    says(sender, 1, "before the receiver had confirmed");
    assert!(!folder.join("cut").exists());
}

fn transfer_checks_the_data() {
    let (receiver, host, folder) = receiver();
    let nic = Nic::new().unwrap();
    let mut vi = nic.vi().create().unwrap();
    vi.connect(&Address::new(host.parse().unwrap(), "transfer").unwrap(), PATIENCE).unwrap();
    for (kind, bytes) in [(1, &b"name"[..]), (2, b"data"), (3, &[0; 32])] {
        vi.send(Descriptor::new(nic.buffer_from(bytes).unwrap()).immediate(kind)).unwrap();
    }
    says(receiver, 1, "checksum");
    assert_eq!(names(&folder), [""; 0]);
}

fn transfer_explains_mistakes() {
    let missing = home().join("missing");
    let (missing, host) = (missing.to_str().unwrap(), Nic::new().unwrap().host().to_string());
    says(start(TRANSFER, &[]), 2, "usage");
    says(start(TRANSFER, &["receive", missing]), 1, "missing\": No such file");
    says(start(TRANSFER, &["send", missing, &host]), 1, "missing\": No such file");
    says(sender(&host, "name", b""), 1, "cannot reach a `transfer receive`");
}
