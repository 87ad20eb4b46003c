//! What only the verbs transport does. These cases change the guest's devices, so `tests/guest/run`
//! starts them there, one at a time.

use std::process::{Command, ExitCode};

use vipl_tests::ffi::*;
use vipl_tests::set;

fn main() -> ExitCode {
    if std::env::var_os("RDMA_VM_RXE1_ADDR").is_none() {
        eprintln!("these tests need the guest: run `make test-guest`");
        return ExitCode::FAILURE;
    }
    vipl_tests::run(cases())
}

suite! {
    [
        verbs_is_preferred_to_tcp,
        each_device_and_port_is_a_nic,
        allocated_memory_needs_no_cpu_at_the_target,
        zero_copy_needs_no_cpu_at_the_target,
        traffic_survives_packet_loss,
        a_cut_link_is_a_lost_connection,
        closing_leaves_no_verbs_object,
        a_low_limit_on_locked_memory_stages_the_data,
        no_locked_memory_falls_back_to_tcp,
        iwarp_falls_back_to_tcp,
        a_port_that_is_down_falls_back_to_tcp,
        an_unreachable_queue_pair_falls_back_to_tcp,
        demanded_verbs_fails_clearly,
        a_device_is_deleted_under_traffic,
    ]
}

fn shell(command: &str) -> String {
    let output = Command::new("sh").args(["-ec", command]).output().unwrap();
    assert!(output.status.success(), "{command}: {}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap()
}

/// Connects from `first` to `second`, so that packets cross the link between them.
fn between(first: &str, second: &str) {
    set("VIPL_DEVICE", first);
    set("TEST_VIPL_SECOND_DEVICE", second);
}

fn counter(device: &str, name: &str) -> u64 {
    let folder = format!("/sys/class/infiniband/{device}/ports/1/hw_counters");
    // The kernel otherwise gives a reading that is up to 10 ms old.
    std::fs::write(format!("{folder}/lifespan"), "0").unwrap();
    std::fs::read_to_string(format!("{folder}/{name}")).unwrap().trim().parse().unwrap()
}

#[track_caller]
fn assert_logged(text: &str) {
    let log = std::fs::read_to_string(format!("{}/log", std::env::var("HOME").unwrap())).unwrap();
    assert!(log.contains(text), "the log does not mention {text:?}");
}

/// Sends, writes and reads messages of each length, and checks them.
fn exercise(end: &End, lengths: &[usize]) {
    for &len in lengths {
        let (inbox, sink) = (end.memory(len), end.memory(len));
        let (receive, target) = (end.recv(&[inbox]), end.allocated(len).tell(end.peer));
        let (remote, data) = (Segment::hear(end.peer), end.memory(len).fill(len));
        end.sent(end.write(remote, &[data]), WRITTEN);
        end.sent(end.send(&[data]), SENT);
        end.sent(end.read(remote, &[sink]), READ);
        end.received(receive, RECEIVED);
        [inbox, target, sink].into_iter().for_each(|memory| memory.assert_holds(len));
    }
}

/// With both transports allowed, the connection must work, and be carried by `expected`.
fn choice_is(expected: &str) {
    set("VIPL_TRANSPORTS", "tcp,verbs");
    set("VIPL_LOG", "info");
    let run = |end: &End| {
        assert_eq!(end.vi.transport(), expected);
        exercise(end, &[8, 100 * KIB]);
    };
    connected(DELIVERY, run, run);
}

fn verbs_is_preferred_to_tcp() {
    between("veth1", "veth0");
    choice_is("verbs");
}

fn each_device_and_port_is_a_nic() {
    for (name, variable) in [(c"rxe0", "RDMA_VM_RXE0_ADDR"), (c"rxe1:1", "RDMA_VM_RXE1_ADDR")] {
        let nic = get!(VipOpenNic(name.as_ptr()));
        let attributes: VIP_NIC_ATTRIBUTES = get!(VipQueryNic(nic));
        let address = call!(attributes.LocalNicAddress.cast::<[u8; 4]>().read());
        assert_eq!(std::net::Ipv4Addr::from(address).to_string(), std::env::var(variable).unwrap());
    }
    gives!(VIP_INVALID_PARAMETER, VipOpenNic(c"rxe0:2".as_ptr(), &mut null_mut()));
}

fn one_sided_work_with_a_stopped_target(kind: fn(&Nic, usize) -> Segment) {
    between("rxe1", "rxe0");
    connected(
        RECEPTION,
        |end| {
            let (remote, data, sink) = (Segment::hear(end.peer), end.memory(MIB), end.memory(MIB));
            // The first use asks the target for its key.
            end.sent(end.read(remote, &[sink]), READ);
            end.peer.stop();
            for len in [8, 5000, MIB] {
                let (data, sink) = (data.part(0, len).fill(len), sink.part(0, len));
                end.sent(end.write(remote, &[data]), WRITTEN);
                end.sent(end.read(remote, &[sink]), READ);
                sink.assert_holds(len);
            }
            end.peer.resume();
            end.meet();
        },
        |end| {
            let target = kind(end, MIB).tell(end.peer);
            end.meet();
            target.assert_holds(MIB);
        },
    );
}

fn allocated_memory_needs_no_cpu_at_the_target() {
    one_sided_work_with_a_stopped_target(Nic::allocated);
}

fn zero_copy_needs_no_cpu_at_the_target() {
    set("VIPL_ZERO_COPY", "1");
    one_sided_work_with_a_stopped_target(Nic::target);
}

/// Drops that share of the packets on both ends of the link, while `test` runs.
fn with_loss(share: &str, test: impl FnOnce()) {
    shell(&format!(
        "for end in veth0 veth1; do tc qdisc replace dev $end root netem loss {share}; done"
    ));
    test();
    shell("for end in veth0 veth1; do tc qdisc del dev $end root; done");
}

fn traffic_survives_packet_loss() {
    between("rxe1", "rxe0");
    with_loss("5%", || {
        let retries =
            || counter("rxe0", "completer_retry_err") + counter("rxe1", "completer_retry_err");
        let before = retries();
        let run = |end: &End| exercise(end, &[8, 100, 5000, 40 * KIB, 100 * KIB, 300 * KIB, 8]);
        connected(RECEPTION, run, run);
        assert!(retries() > before, "no packet was sent again");
    });
}

fn a_cut_link_is_a_lost_connection() {
    between("rxe1", "rxe0");
    let cut = |end: &End| {
        with_loss("100%", || {
            end.sent(end.send(&[]), SENT | VIP_STATUS_TRANSPORT_ERROR);
            end.expect_error(VIP_ERROR_CONN_LOST, end.vi);
        })
    };
    connected(RECEPTION, cut, |end| _ = end.expect_error(VIP_ERROR_CONN_LOST, end.vi));
}

fn closing_leaves_no_verbs_object() {
    between("rxe1", "rxe0");
    let before = shell("rdma resource");
    let run = |end: &End| {
        exercise(end, &[8, 100 * KIB]);
        assert_ne!(shell("rdma resource"), before);
        end.meet();
        ok!(VipCloseNic(end.handle));
        end.meet();
        assert_eq!(shell("rdma resource"), before);
    };
    connected(DELIVERY, run, run);
}

/// The limit binds root only once it has given up its capabilities.
fn limit_locked_memory(bytes: usize) {
    let limit = libc::rlimit { rlim_cur: bytes as _, rlim_max: bytes as _ };
    let (header, none) = ([0x2008_0522u32, 0], [0u32; 6]);
    assert_eq!(call!(libc::setrlimit(libc::RLIMIT_MEMLOCK, &limit)), 0);
    assert_eq!(call!(libc::syscall(libc::SYS_capset, &header, &none)), 0);
}

fn a_low_limit_on_locked_memory_stages_the_data() {
    limit_locked_memory(512 * KIB);
    let run = |end: &End| exercise(end, &[8, 2 * MIB, 100 * KIB]);
    connected(DELIVERY, run, run);
    assert_logged("ulimit -l");
}

fn no_locked_memory_falls_back_to_tcp() {
    limit_locked_memory(64 * KIB);
    choice_is("tcp");
    assert_logged("ulimit -l");
}

fn iwarp_falls_back_to_tcp() {
    between("siw0", "siw0");
    choice_is("tcp");
    assert_logged("iWARP");
}

/// Adds a Soft-RoCE device, on an interface with the same number.
fn add_device(number: u8) {
    shell(&format!(
        "ip link add spare{number} type dummy
         ip address add 203.0.113.{number}/32 dev spare{number}
         ip link set spare{number} up
         rdma link add rxe{number} type rxe netdev spare{number}"
    ));
    between(&format!("rxe{number}"), &format!("rxe{number}"));
}

fn a_port_that_is_down_falls_back_to_tcp() {
    add_device(2);
    // Without a carrier, the interface keeps its address.
    shell("ip link set spare2 carrier off");
    until("the port to go down", || shell("rdma link show rxe2/1").contains("DOWN").then_some(()));
    choice_is("tcp");
    assert_logged("is down");
}

fn an_unreachable_queue_pair_falls_back_to_tcp() {
    between("rxe1", "rxe0");
    with_loss("100%", || choice_is("tcp"));
    assert_logged("cannot reach its peer");
}

fn demanded_verbs_fails_clearly() {
    between("rxe1", "rxe0");
    with_loss("100%", || {
        two(
            |peer| {
                let nic = Nic::beside(peer);
                assert_eq!(nic.ask(nic.vi(DELIVERY), b"", b"server").0, VIP_NOT_REACHABLE);
                assert!(last_error().contains("verbs does not work"), "{}", last_error());
            },
            |peer| {
                let nic = Nic::beside(peer);
                let vi = nic.vi(DELIVERY);
                gives!(VIP_NOT_REACHABLE, VipConnectAccept(nic.wait("server").0, vi.0));
                assert_eq!(vi.state(), VIP_STATE_IDLE);
            },
        );
    });
}

fn a_device_is_deleted_under_traffic() {
    add_device(3);
    let run = |end: &End, deletes: bool| {
        end.allocated(100 * KIB).tell(end.peer);
        let (remote, data) = (Segment::hear(end.peer), end.memory(100 * KIB));
        let (write, receive) = (end.rdma(VIP_CONTROL_OP_RDMAWRITE, remote, &[data]), end.recv(&[]));
        end.sent(end.vi.post(Send, write), WRITTEN);
        end.meet();
        let deleter = deletes.then(|| std::thread::spawn(|| shell("rdma link delete rxe3")));
        until("the loss", || {
            (end.vi.take(Send, end.vi.post(Send, write)) != WRITTEN).then_some(())
        });
        end.received(receive, RECEIVED | FLUSHED);
        // One end may hear of the other's loss before it hears from the device.
        let was_first = end.next_error().ErrorCode == VIP_ERROR_CATASTROPHIC;
        if was_first {
            end.expect_error(VIP_ERROR_CONN_LOST, end.vi);
        }
        end.peer.tell(was_first.into());
        assert!(end.peer.hear() == 1 || was_first);
        // The deletion returns only once both processes have let go of the device.
        deleter.map(|thread| thread.join().unwrap());
        end.vi.destroy();
    };
    connected(DELIVERY, |end| run(end, true), |end| run(end, false));
    assert!(!shell("rdma link").contains("rxe3"));
}
