//! Encrypted TCP. A connection through a relay counts as one between hosts.

use std::collections::HashSet;
use std::net::SocketAddr;

use vipl::{
    Access, Address, CloseReason, Descriptor, Encrypt, ErrorKind, Nic, Stream, Transport, Vi,
};
use vipl_tests::relay::{HEADER_LEN, LONGEST_DATA, PACKET_LEN, Relay, TAG_LEN, Tamper, Towards};
use vipl_tests::safe::*;
use vipl_tests::{PATIENCE, Peer, pattern, two};

use crate::rdma::open;

suite! {
    "shm" => [
        shared_memory_is_used_and_plain_under_always,
    ];
    "tcp" => [
        on_one_host_tcp_is_plain_unless_an_end_says_always,
        between_hosts_tcp_is_plain_only_if_both_ends_say_never,
        rdma_atomics_and_streams_show_nothing,
        no_change_to_the_handshake_makes_a_connection,
        a_changed_byte_ends_the_connection,
        a_changed_tag_ends_the_connection,
        a_changed_length_ends_the_connection,
        a_length_beyond_the_limit_ends_the_connection,
        a_dropped_record_ends_the_connection,
        a_repeated_record_ends_the_connection,
        swapped_records_end_the_connection,
        a_cut_record_ends_the_connection,
        a_reflected_record_ends_the_connection,
        a_stream_that_stops_within_a_record_is_a_lost_peer,
        a_resume_makes_new_keys,
    ];
    "verbs" => [
        always_keeps_hosts_off_the_fabric,
    ];
}

const SECRET: &[u8] = b"the quarterly figures";
const SETTINGS: [Encrypt; 3] = [Encrypt::Auto, Encrypt::Always, Encrypt::Never];

fn nic_with(encrypt: Encrypt) -> Nic {
    Nic::builder().encrypt(encrypt).open().unwrap()
}

/// Like `pair`, but through a relay that runs in the server's process.
fn relayed(
    relay: impl FnOnce(SocketAddr) -> Relay,
    server: impl FnOnce(&Peer, &Nic, Vi, &Relay),
    client: impl FnOnce(&Peer, &Nic, Vi),
) {
    two(
        |peer| {
            let nic = nic_with(Encrypt::Auto);
            let (listener, relay) = (nic.listen("test").unwrap(), relay(nic.host()));
            peer.tell_host(relay.address);
            server(peer, &nic, accept(&listener, &open(nic.vi())), &relay);
        },
        |peer| {
            let nic = nic_with(Encrypt::Auto);
            client(peer, &nic, connect(&address(peer), &open(nic.vi())));
        },
    );
}

/// Connects two NICs of this process, through `host`.
fn join(server: &Nic, client: &Nic, host: SocketAddr) -> vipl::Result<(Vi, Vi)> {
    let (listener, ours) = (server.listen("test")?, server.vi().create()?);
    let (theirs, address) = (client.vi().create()?, Address::new(host, "test")?);
    std::thread::scope(|scope| {
        let connecting = scope.spawn(|| theirs.connect(&address, PATIENCE));
        eventually("the attempt to end", || {
            if let Some(request) = listener.poll().unwrap() {
                // It fails if the handshake has been spoiled, as the client then says.
                let _ = request.accept(&ours);
            }
            connecting.is_finished()
        });
        connecting.join().unwrap()
    })?;
    Ok((ours, theirs))
}

fn trade_secrets(nic: &Nic, vi: &mut Vi) {
    vi.post_recv(nic.buffer(SECRET.len()).unwrap()).unwrap();
    send(nic, vi, SECRET);
    assert_eq!(vi.wait_recv(PATIENCE).unwrap().data(), SECRET);
}

fn trade_both_ways(nics: [&Nic; 2], (mut ours, mut theirs): (Vi, Vi)) {
    std::thread::scope(|scope| {
        scope.spawn(|| trade_secrets(nics[0], &mut ours));
        trade_secrets(nics[1], &mut theirs);
    });
}

fn shared_memory_is_used_and_plain_under_always() {
    let builder = Nic::builder().transports([Transport::Shm, Transport::Tcp]);
    let nic = builder.encrypt(Encrypt::Always).open().unwrap();
    let (ours, _theirs) = join(&nic, &nic, nic.host()).unwrap();
    assert_eq!((ours.transport(), ours.is_encrypted()), (Some(Transport::Shm), false));
}

fn on_one_host_tcp_is_plain_unless_an_end_says_always() {
    for server_setting in SETTINGS {
        for client_setting in SETTINGS {
            let (server, client) = (nic_with(server_setting), nic_with(client_setting));
            let (ours, theirs) = join(&server, &client, server.host()).unwrap();
            let expected = [server_setting, client_setting].contains(&Encrypt::Always);
            assert_eq!([ours.is_encrypted(), theirs.is_encrypted()], [expected; 2]);
            ours.disconnect().unwrap();
            assert!(!ours.is_encrypted(), "an idle VI has no connection to encrypt");
        }
    }
}

fn between_hosts_tcp_is_plain_only_if_both_ends_say_never() {
    for server_setting in SETTINGS {
        for client_setting in SETTINGS {
            let (server, client) = (nic_with(server_setting), nic_with(client_setting));
            let relay = Relay::honest(server.host());
            let (ours, theirs) = join(&server, &client, relay.address).unwrap();
            let is_plain = [server_setting, client_setting] == [Encrypt::Never; 2];
            assert_eq!([ours.is_encrypted(), theirs.is_encrypted()], [!is_plain; 2]);
            trade_both_ways([&server, &client], (ours, theirs));
            assert_eq!(relay.has_seen(SECRET), is_plain, "{server_setting} and {client_setting}");
        }
    }
}

fn rdma_atomics_and_streams_show_nothing() {
    const ADDEND: &[u8; 8] = b"a number";
    let bulk = SECRET.repeat(10_000);
    for setting in [Encrypt::Never, Encrypt::Auto] {
        let (server, client) = (nic_with(setting), nic_with(setting));
        let relay = Relay::honest(server.host());
        let listener = server.listen("rdma").unwrap();
        let address = Address::new(relay.address, "rdma").unwrap();
        let (_target, mut vi) = std::thread::scope(|scope| {
            let accepting = scope.spawn(|| accept(&listener, &open(server.vi())));
            let vi = connect(&address, &open(client.vi()));
            (accepting.join().unwrap(), vi)
        });
        let [region, word] =
            [bulk.len(), 8].map(|len| server.region(len, Access::READ_WRITE).unwrap());
        let buffer = || client.buffer_from(&bulk).unwrap();
        vi.send(Descriptor::rdma_write(buffer(), region.remote())).unwrap();
        let empty = client.buffer(bulk.len()).unwrap();
        assert!(vi.send(Descriptor::rdma_read(empty, region.remote())).unwrap().data() == bulk);
        vi.send(Descriptor::fetch_add(word.remote(), u64::from_le_bytes(*ADDEND))).unwrap();
        assert_eq!(contents(&word), ADDEND);

        let (ours, theirs) = join(&server, &client, relay.address).unwrap();
        let (mut ours, mut theirs) = (Stream::new(ours).unwrap(), Stream::new(theirs).unwrap());
        let mut streamed = *b"........";
        std::io::Write::write_all(&mut theirs, b"streamed").unwrap();
        std::io::Read::read_exact(&mut ours, &mut streamed).unwrap();
        assert_eq!(&streamed, b"streamed");
        assert_eq!(ours.is_encrypted(), setting == Encrypt::Auto);

        for text in [SECRET, ADDEND, b"streamed"] {
            assert_eq!(relay.has_seen(text), setting == Encrypt::Never);
        }
    }
}

/// The server would gladly be plain, so only the client's word stands in the way. The offsets are
/// those of the client's setting in its request, and of the server's verdict in its accept.
fn no_change_to_the_handshake_makes_a_connection() {
    let (server, client) = (nic_with(Encrypt::Never), nic_with(Encrypt::Auto));
    for (spoiled, offset, bits) in [(Towards::Server, 127, 2), (Towards::Client, 15, 1)] {
        // A packet that is not sealed has zeros there. The server's first is TAKEN.
        let mut is_taken = false;
        let tamper = move |towards, mut packet: Vec<u8>| {
            if towards == spoiled && packet[176..208] != [0; 32] {
                if towards == Towards::Server || is_taken {
                    packet[offset] ^= bits;
                }
                is_taken = true;
            }
            Some(packet)
        };
        let relay = Relay::tampering(server.host(), Box::new(tamper));
        let result = join(&server, &client, relay.address);
        match spoiled {
            Towards::Server => fails(result, ErrorKind::NoMatch, ""),
            Towards::Client => fails(result, ErrorKind::NotReachable, "changed on the way"),
        }
    }
}

/// How many full records of a large transfer are left alone, before one is tampered with.
const INTACT_RECORDS: usize = 2;

/// Gives `spoil` two full records that follow each other, and sends what it makes of them.
fn once(victim: Towards, spoil: fn(Vec<u8>, Vec<u8>) -> Vec<u8>) -> Tamper {
    let (mut full_records, mut held) = (0, None);
    Box::new(move |towards, record| {
        if towards != victim {
            return Some(record);
        }
        if let Some(first) = held.take() {
            return Some(spoil(first, record));
        }
        if record.len() == HEADER_LEN + LONGEST_DATA + TAG_LEN {
            full_records += 1;
            if full_records == INTACT_RECORDS + 1 {
                held = Some(record);
                return Some(Vec::new());
            }
        }
        Some(record)
    })
}

const LARGE: usize = 12 * LONGEST_DATA;

/// Sends a small message, and then a large one or an RDMA write, whose fate is of no interest.
fn send_large(peer: &Peer, nic: &Nic, mut vi: Vi, is_rdma: bool) {
    let (target, buffer) = (offered(peer), nic.buffer_from(&pattern(1, LARGE)).unwrap());
    send(nic, &mut vi, SECRET);
    let work = if is_rdma { Descriptor::rdma_write(buffer, target) } else { buffer.into() };
    vi.post_send(work).unwrap();
    assert!(vi.wait_send(PATIENCE).unwrap().status().is_err());
    peer.meet();
}

/// The small message must arrive. Of the rest, only the data of `records` records may.
fn receive_large(peer: &Peer, nic: &Nic, mut vi: Vi, records: usize, reason: CloseReason) {
    let region = nic.region(LARGE, Access::READ_WRITE).unwrap();
    offer(peer, &region);
    expect(nic, &mut vi, SECRET);
    vi.post_recv(nic.buffer(LARGE).unwrap()).unwrap();
    let message = vi.wait_recv(PATIENCE).unwrap();
    assert!(message.status().is_err());
    assert_eq!(vi.wait_closed(PATIENCE).unwrap(), reason);
    let mut buffer = message.into_buffer();
    buffer.set_len(LARGE);
    for memory in [&contents(&region)[..], &buffer[..]] {
        let genuine = memory.iter().zip(pattern(1, LARGE)).take_while(|(a, b)| *a == b).count();
        assert!(memory[genuine..].iter().all(|&byte| byte == 0), "forged bytes have landed");
        assert!(memory[records * LONGEST_DATA..].iter().all(|&byte| byte == 0));
    }
    peer.meet();
}

/// Tries a message towards the server, and an RDMA write towards the client.
fn ends_with(reason: CloseReason, records: usize, tamper: impl Fn(Towards) -> Tamper) {
    let towards_server = || {
        relayed(
            |server| Relay::tampering(server, tamper(Towards::Server)),
            |peer, nic, vi, _| receive_large(peer, nic, vi, records, reason),
            |peer, nic, vi| send_large(peer, nic, vi, false),
        );
    };
    let towards_client = || {
        relayed(
            |server| Relay::tampering(server, tamper(Towards::Client)),
            |peer, nic, vi, _| send_large(peer, nic, vi, true),
            |peer, nic, vi| receive_large(peer, nic, vi, records, reason),
        );
    };
    // Each forks, so each needs a process that has no threads yet. They take turns with the port.
    two(
        |peer| {
            peer.meet();
            towards_server();
        },
        |peer| {
            towards_client();
            peer.meet();
        },
    );
}

fn is_caught(spoil: fn(Vec<u8>, Vec<u8>) -> Vec<u8>) {
    ends_with(CloseReason::Tampered, INTACT_RECORDS, |victim| once(victim, spoil));
}

fn flipped(mut record: Vec<u8>, offset: usize) -> Vec<u8> {
    record[offset] ^= 1;
    record
}

fn a_changed_byte_ends_the_connection() {
    is_caught(|first, second| [flipped(first, 5000), second].concat());
}

fn a_changed_tag_ends_the_connection() {
    is_caught(|first, second| [flipped(first, HEADER_LEN + LONGEST_DATA), second].concat());
}

fn a_changed_length_ends_the_connection() {
    is_caught(|first, second| [flipped(first, 0), second].concat());
}

fn a_length_beyond_the_limit_ends_the_connection() {
    is_caught(|first, second| [&[0xFF, 0xFF, 0, 0], &first[HEADER_LEN..], &second].concat());
}

fn a_dropped_record_ends_the_connection() {
    is_caught(|_, second| second);
}

fn a_repeated_record_ends_the_connection() {
    ends_with(CloseReason::Tampered, INTACT_RECORDS + 1, |victim| {
        once(victim, |first, second| [&first[..], &first, &second].concat())
    });
}

fn swapped_records_end_the_connection() {
    is_caught(|first, second| [second, first].concat());
}

fn a_cut_record_ends_the_connection() {
    is_caught(|first, second| [&first[..5000], &second].concat());
}

/// Each direction has a key of its own, so an end does not take its own record for the peer's.
fn a_reflected_record_ends_the_connection() {
    let mut from_server = None;
    let reflect = move |towards, record: Vec<u8>| match towards {
        _ if record.len() == PACKET_LEN => Some(record),
        Towards::Client => Some(from_server.insert(record).clone()),
        Towards::Server => from_server.clone(),
    };
    relayed(
        |server| Relay::tampering(server, Box::new(reflect)),
        |peer, nic, vi, _| {
            vi.post_send(nic.buffer_from(SECRET).unwrap()).unwrap();
            assert_eq!(vi.wait_closed(PATIENCE).unwrap(), CloseReason::Tampered);
            peer.meet();
        },
        |peer, nic, mut vi| {
            expect(nic, &mut vi, SECRET);
            peer.meet();
        },
    );
}

/// That is also what a killed peer leaves behind.
fn a_stream_that_stops_within_a_record_is_a_lost_peer() {
    ends_with(CloseReason::PeerDied, INTACT_RECORDS, |victim| {
        let (mut cut, mut is_over) = (once(victim, |first, _| first[..5000].to_vec()), false);
        Box::new(move |towards, record| {
            if towards == victim && is_over {
                return None;
            }
            let output = cut(towards, record)?;
            is_over |= output.len() == 5000;
            Some(output)
        })
    });
}

/// With the old keys and fresh nonces, the same message would give the same record twice.
fn a_resume_makes_new_keys() {
    const ROUNDS: usize = 3;
    relayed(
        Relay::honest,
        |peer, nic, mut vi, relay| {
            for _ in 0..ROUNDS {
                trade_secrets(nic, &mut vi);
                assert!(vi.is_encrypted());
                peer.meet();
            }
            assert!(!relay.has_seen(SECRET));
            let seen = relay.seen(Towards::Server);
            let preambles = seen.iter().filter(|it| it.starts_with(b"VIPL\x02\x00\x02\x00"));
            assert!(preambles.count() >= ROUNDS);
            assert_eq!(seen.iter().collect::<HashSet<_>>().len(), seen.len());
        },
        |peer, nic, mut vi| {
            for round in 0..ROUNDS {
                if round != 0 {
                    vipl::suspend(PATIENCE, None).unwrap();
                    vipl::resume().unwrap();
                }
                trade_secrets(nic, &mut vi);
                assert!(vi.is_encrypted());
                peer.meet();
            }
        },
    );
}

fn always_keeps_hosts_off_the_fabric() {
    let both = Nic::builder().transports([Transport::Verbs, Transport::Tcp]);
    let server = both.clone().encrypt(Encrypt::Auto).open().unwrap();
    let client = both.encrypt(Encrypt::Always).open().unwrap();
    let relay = Relay::honest(server.host());
    for (client, host, transport) in [
        (&server, relay.address, Transport::Verbs),
        (&client, server.host(), Transport::Verbs),
        (&client, relay.address, Transport::Tcp),
    ] {
        let (ours, _theirs) = join(&server, client, host).unwrap();
        assert_eq!(ours.transport(), Some(transport));
        assert_eq!(ours.is_encrypted(), transport == Transport::Tcp);
    }
    let only_verbs = nic_with(Encrypt::Always);
    fails(
        join(&server, &only_verbs, relay.address),
        ErrorKind::NotReachable,
        "VIPL_ENCRYPT=always",
    );
}
