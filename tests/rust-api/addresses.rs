//! Addresses as text, and listeners in the manner of sockets.

use std::io::{Read, Write};

use vipl::{Address, ErrorKind, Stream, StreamListener};
use vipl_tests::safe::*;
use vipl_tests::{PATIENCE, two};

suite! {
    "shm" => [
        any_address_parses_from_what_it_prints,
        bad_text_is_refused_with_the_form_that_is_wanted,
        a_lookup_takes_a_host_name_and_needs_no_port,
    ];
    [
        clients_reach_a_listener_at_the_address_that_it_prints,
        streams_come_in_one_after_another,
    ]
}

fn any_address_parses_from_what_it_prints() {
    for (host, name, text) in [
        ("10.0.0.2:21001", &b"cache"[..], "10.0.0.2:21001/cache"),
        ("10.0.0.2:1", b"", "10.0.0.2:1/"),
        ("[fd00::2]:7", b"/kv/shard-3", "[fd00::2]:7//kv/shard-3"),
        ("[fe80::2%3]:7", b"50% a\n\xff", "[fe80::2%3]:7/50%25%20a%0A%FF"),
    ] {
        let address = Address::new(host.parse().unwrap(), name).unwrap();
        assert_eq!(address.to_string(), text);
        assert_eq!(format!(" {text}\r\n").parse::<Address>().unwrap(), address);
    }
    let bytes: Vec<u8> = (0..=255).collect();
    for name in bytes.chunks(64) {
        let address = Address::new("10.0.0.2:1".parse().unwrap(), name).unwrap();
        assert!(address.to_string().bytes().all(|byte| byte.is_ascii_graphic()));
        assert_eq!(address.to_string().parse::<Address>().unwrap(), address);
    }
    let typed: Address = "10.0.0.2:1/café au lait".parse().unwrap();
    assert_eq!(typed.discriminator(), "café au lait".as_bytes());
}

fn bad_text_is_refused_with_the_form_that_is_wanted() {
    let long = format!("10.0.0.2:1/{}", "x".repeat(65));
    for (text, words) in [
        ("", "10.0.0.2:21001/cache"),
        ("10.0.0.2:1", "10.0.0.2:21001/cache"),
        ("/cache", "10.0.0.2:21001/cache"),
        ("http://10.0.0.2:1/cache", "not an IP address"),
        ("10.0.0.2/cache", "with a port"),
        ("10.0.0.2:65536/cache", "with a port"),
        ("node2:1/cache", "Nic::lookup"),
        (&long, "the limit is 64"),
    ] {
        fails(text.parse::<Address>(), ErrorKind::InvalidParameter, words);
    }
}

fn a_lookup_takes_a_host_name_and_needs_no_port() {
    let directory = std::path::Path::new(&std::env::var("XDG_CONFIG_HOME").unwrap()).join("vipl");
    std::fs::create_dir_all(&directory).unwrap();
    std::fs::write(directory.join("hosts"), "127.0.0.9 node9\n").unwrap();
    let nic = nic();
    let port = nic.host().port();
    assert_eq!(nic.lookup("node9/a%20b").unwrap().to_string(), format!("127.0.0.9:{port}/a%20b"));
    assert_eq!(nic.lookup("node9:7/kv").unwrap().to_string(), "127.0.0.9:7/kv");
    let found = futures_lite::future::block_on(nic.lookup_async("[::1]:7/kv"));
    assert_eq!(found.unwrap().to_string(), "[::1]:7/kv");
    fails(nic.lookup("node9"), ErrorKind::InvalidParameter, "a host, a port and a name");
    fails(nic.lookup("node9:0/kv"), ErrorKind::NameService, "from 1 to 65535");
}

fn heard_address(peer: &vipl_tests::Peer) -> Address {
    String::from_utf8(peer.hear_bytes()).unwrap().parse().unwrap()
}

fn clients_reach_a_listener_at_the_address_that_it_prints() {
    two(
        |peer| {
            let nic = nic();
            let listener = nic.listen(b"odd \xff/name").unwrap();
            peer.tell_bytes(listener.local_addr().to_string().as_bytes());
            for (request, number) in listener.incoming().take(3).zip(0..) {
                let mut vi = nic.vi().create().unwrap();
                request.unwrap().accept(&vi).unwrap();
                expect(&nic, &mut vi, &[number]);
            }
        },
        |peer| {
            let (nic, address) = (nic(), heard_address(peer));
            for number in 0..3 {
                send(&nic, &mut connect(&address, &nic.vi()), &[number]);
            }
        },
    );
}

fn streams_come_in_one_after_another() {
    two(
        |peer| {
            let mut listener = StreamListener::bind(&nic(), "test").unwrap();
            peer.tell_bytes(listener.local_addr().to_string().as_bytes());
            let mut text = String::new();
            for stream in listener.incoming().take(2) {
                stream.unwrap().read_to_string(&mut text).unwrap();
            }
            assert_eq!(text, "onetwo");
        },
        |peer| {
            let (nic, address) = (nic(), heard_address(peer));
            for word in [b"one", b"two"] {
                Stream::connect(&nic, &address, PATIENCE).unwrap().write_all(word).unwrap();
            }
        },
    );
}
