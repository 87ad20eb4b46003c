//! `vipl stat`, on this test's own process.

use std::process::id as own_pid;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Instant;

use nix::sys::signal::Signal;
use serde_json::{Value, json};
use vipl::{Access, Address, Descriptor, Listener, Nic, Vi};
use vipl_tests::safe::pair;
use vipl_tests::{PATIENCE, eventually, suite, transport};

use crate::program::{assert_has, listener, provide_key, run, stat_of, vipl};

suite! {
    "shm" => [
        shows_a_stopped_process,
        fails_for_a_process_without_a_nic,
    ];
    "tcp" => [shows_the_key_that_info_shows];
    [
        shows_queues_and_traffic,
        shows_rdma_at_both_ends_and_what_stats_gives,
        tells_a_busy_peer_from_one_that_takes_no_data_or_is_stopped,
        shows_a_broken_connection,
        shows_how_long_a_state_has_lasted_and_why_a_connection_ended,
        shows_whom_a_request_waits_for,
        escapes_the_bytes_of_peers,
    ]
}

/// Bytes that would clear a screen, forge a row or end a field, and then what must stand for them.
pub const RAW: &[u8] = b"\x1b[2J\nvi\t\" at \xff\0";
pub const ESCAPED: &str = r#"\x1b[2J\nvi\t\" at \xff\x00"#;

/// A listener on `to`, a client that calls itself `from`, and the server's VI.
pub fn connect(nic: &Nic, from: &[u8], to: &[u8]) -> (Listener, Vi, Vi) {
    let listener = nic.listen(to).unwrap();
    let [client, server] = [(); 2].map(|()| nic.vi().access(Access::READ_WRITE).create().unwrap());
    let address = Address::new(nic.host(), to).unwrap();
    std::thread::scope(|scope| {
        scope.spawn(|| client.connect_as(from, &address, PATIENCE).unwrap());
        listener.wait(PATIENCE).unwrap().accept(&server).unwrap();
    });
    (listener, client, server)
}

/// Our VI whose peer has that discriminator.
fn vi_facing(discriminator: &str) -> Option<Value> {
    let process = stat_of(own_pid());
    process["vis"]
        .as_array()?
        .iter()
        .find(|vi| vi["peer"]["discriminator"] == discriminator)
        .cloned()
}

#[track_caller]
fn assert_fields(vi: &Value, expected: Value) {
    for (name, value) in expected.as_object().unwrap() {
        assert_eq!(&vi[name], value, "{name} in {vi}");
    }
}

fn own_text() -> String {
    run(&mut vipl(&format!("stat {}", own_pid()))).with(0).out
}

fn shows_queues_and_traffic() {
    let nic = Nic::new().unwrap();
    let (_listener, client, server) = connect(&nic, b"client", b"server");
    let _idle = nic.vi().create().unwrap();
    (0..5).for_each(|_| server.post_recv(nic.buffer(100).unwrap()).unwrap());
    (0..3).for_each(|_| client.post_send(nic.buffer_from(&[7; 100]).unwrap()).unwrap());
    (0..3).for_each(|_| drop(server.wait_recv(PATIENCE).unwrap()));
    (0..2).for_each(|_| drop(client.wait_send(PATIENCE).unwrap()));

    let process = stat_of(own_pid());
    let address = nic.host().to_string();
    assert_fields(
        &process,
        json!({"pid": own_pid(), "answered": true, "address": address, "waiting": ["server"]}),
    );
    let states = process["vis"].as_array().unwrap().iter().map(|vi| vi["state"].as_str().unwrap());
    assert_eq!(states.collect::<Vec<_>>(), ["Connected", "Connected", "Idle"]);
    let receiver = vi_facing("client").unwrap();
    assert_eq!(receiver["peer"]["address"], address);
    assert_fields(&receiver, json!({"transport": transport(), "recv_queue": 2, "errors": 0}));
    assert_fields(
        &receiver,
        json!({"encrypted": false, "received": 3, "bytes_received": 300, "sent": 0}),
    );
    let sender = eventually("the third send", || vi_facing("server").filter(|vi| vi["sent"] == 3));
    assert_fields(&sender, json!({"send_queue": 1, "bytes_sent": 300, "received": 0}));

    let text = own_text();
    assert_has(&text, "waiting on \"server\"");
    let row = format!("{} {address}/client {} 0 2 0 0 3 300 0 -", transport(), own_pid());
    assert_has(&text.split_whitespace().collect::<Vec<_>>().join(" "), &row);
}

fn shows_rdma_at_both_ends_and_what_stats_gives() {
    let nic = Nic::new().unwrap();
    let (_listener, mut client, server) = connect(&nic, b"client", b"server");
    let region = nic.region(1000, Access::READ_WRITE).unwrap();
    for work in [Descriptor::rdma_write, Descriptor::rdma_read, Descriptor::rdma_read] {
        client.send(work(vec![1; 1000].into(), region.remote())).unwrap();
    }
    let rdma =
        json!({"writes": 1, "bytes_written": 1000, "reads": 2, "bytes_read": 2000, "atomics": 0});
    assert_fields(&vi_facing("server").unwrap(), json!({"issued": rdma, "bytes_sent": 0}));
    assert_fields(&vi_facing("client").unwrap(), json!({"served": rdma}));
    let text = own_text().split_whitespace().collect::<Vec<_>>().join(" ");
    assert_has(&text, "issued 1 1000 2 2000 0");
    assert_has(&text, "served 1 1000 2 2000 0");

    drop(client);
    server.wait_closed(PATIENCE).unwrap();
    let mut expected = json!(nic.stats());
    expected["ended"] = json!({"this side disconnected": 1, "the peer disconnected": 1});
    assert_eq!(stat_of(own_pid())["stats"], expected);
    assert_has(&own_text(), "1 ended, as the peer disconnected");
}

fn tells_a_busy_peer_from_one_that_takes_no_data_or_is_stopped() {
    const SIZE: usize = 1 << 20;
    let shown = || vi_facing("").unwrap();
    pair(
        |peer, nic, vi| {
            assert_fields(&shown()["peer"], json!({"pid": peer.hear()}));
            assert_eq!(shown()["note"], Value::Null);
            peer.stop();
            assert_eq!(shown()["note"], "the peer does not respond");
            peer.resume();

            for _ in 0..8 {
                vi.post_send(nic.buffer_from(&[7; SIZE]).unwrap()).unwrap();
            }
            eventually("the note", || shown()["note"] == "sends wait for the peer");
            peer.stop();
            assert_eq!(shown()["note"], "the peer does not respond");
            peer.resume();

            peer.meet();
            let is_over = AtomicBool::new(false);
            let busy = std::thread::scope(|scope| {
                scope.spawn(|| {
                    while !is_over.load(Relaxed) {
                        vi.post_send(vi.wait_send(PATIENCE).unwrap().into_buffer()).unwrap();
                    }
                });
                let busy = eventually("sends in flight", || {
                    Some(shown()).filter(|vi| vi["sends_in_flight"] != 0)
                });
                is_over.store(true, Relaxed);
                busy
            });
            assert_eq!(busy["note"], Value::Null);
        },
        |peer, nic, mut vi| {
            peer.tell(own_pid().into());
            peer.meet();
            while vi.recv(nic.buffer(SIZE).unwrap()).is_ok() {}
        },
    );
}

fn shows_a_broken_connection() {
    let nic = Nic::new().unwrap();
    let (_listener, client, server) = connect(&nic, b"client", b"server");
    client.post_send(nic.buffer_from(&[7; 100]).unwrap()).unwrap();
    eventually("the note", || {
        vi_facing("client").filter(|vi| vi["note"] == "a message waits for a receive")
    });
    server.post_recv(nic.buffer(10).unwrap()).unwrap();
    let broken =
        eventually("the break", || vi_facing("client").filter(|vi| vi["state"] == "Error"));
    assert!(broken["errors"].as_u64() > Some(0), "{broken}");
}

fn shows_how_long_a_state_has_lasted_and_why_a_connection_ended() {
    let (nic, began) = (Nic::new().unwrap(), Instant::now());
    let (_listener, client, _server) = connect(&nic, b"client", b"server");
    let seconds = |vi: &Value| vi["seconds_in_state"].as_f64().unwrap();
    let connected =
        eventually("time to pass", || vi_facing("client").filter(|vi| seconds(vi) > 0.1));
    assert!(seconds(&connected) <= began.elapsed().as_secs_f64());
    assert_eq!(connected["ended"], Value::Null);

    let left = Instant::now();
    client.disconnect().unwrap();
    let ended = eventually("the end", || vi_facing("client").filter(|vi| vi["state"] == "Error"));
    assert!(seconds(&ended) <= left.elapsed().as_secs_f64(), "{ended}");
    assert_eq!(ended["ended"], "the peer disconnected");
    let text = own_text().split_whitespace().collect::<Vec<_>>().join(" ");
    assert_has(&text, "s the peer disconnected");
    assert_has(&text, "s this side disconnected");
}

fn shows_the_key_that_info_shows() {
    let nic = Nic::new().unwrap();
    assert_eq!(stat_of(own_pid())["key_fingerprint"], Value::Null);
    let _listener = nic.listen("server").unwrap();
    let shown = || run(&mut vipl("info --json")).with(0).json()["key_fingerprint"].take();
    let fingerprint = stat_of(own_pid())["key_fingerprint"].take();
    assert_eq!(fingerprint, shown());
    assert_has(&own_text(), &format!(", key {}\n", fingerprint.as_str().unwrap()));
    // The process keeps the key that it has read.
    provide_key();
    assert_eq!(shown(), "7cab9d8b");
    assert_eq!(stat_of(own_pid())["key_fingerprint"], fingerprint);
}

fn shows_whom_a_request_waits_for() {
    let nic = Nic::new().unwrap();
    let (vi, absent) = (nic.vi().create().unwrap(), Address::new(nic.host(), "rank1").unwrap());
    std::thread::scope(|scope| {
        scope.spawn(|| vi.connect_peer("rank0", &absent, None).unwrap_err());
        let pending = eventually("the request", || vi_facing("rank1"));
        assert_fields(&pending, json!({"state": "ConnectPending", "transport": null}));
        assert_eq!(stat_of(own_pid())["job"], std::env::var("VIPL_JOB").unwrap());
        vi.disconnect().unwrap();
    });
}

fn escapes_the_bytes_of_peers() {
    let nic = Nic::new().unwrap();
    let _connection = connect(&nic, RAW, RAW);
    let text = own_text();
    assert!(text.bytes().all(|byte| matches!(byte, b' '..=b'~' | b'\n')), "{text:?}");
    let in_address = "/%1B%5B2J%0Avi%09%22%20at%20%FF%00 ";
    assert_eq!((text.matches(ESCAPED).count(), text.matches(in_address).count()), (1, 2), "{text}");
    assert_eq!(text.lines().count(), 6, "{text}");
    assert_eq!(stat_of(own_pid())["waiting"], json!([ESCAPED]));
    assert_eq!(vi_facing(ESCAPED).unwrap()["peer"]["address"], nic.host().to_string());
}

fn shows_a_stopped_process() {
    let listener = listener("");
    listener.signal(Signal::SIGSTOP);
    eventually("silence", || (stat_of(listener.pid())["answered"] == false).then_some(()));
    assert_has(&run(&mut vipl(&format!("stat {}", listener.pid()))).with(0).out, "stopped");
    listener.signal(Signal::SIGCONT);
    assert_eq!(stat_of(listener.pid())["waiting"], json!(["vipl-perf"]));
}

fn fails_for_a_process_without_a_nic() {
    drop(Nic::new().unwrap());
    let ended = run(&mut vipl(&format!("stat --json {}", own_pid()))).with(1);
    assert_has(&ended.err, "has no NIC open");
    assert_eq!(ended.json(), json!([]));
}
