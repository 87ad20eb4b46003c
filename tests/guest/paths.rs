//! Which port a connection takes, when it takes TCP, and what the user is told.

use crate::rig::*;

suite! {
    [
        verbs_is_preferred_to_tcp,
        a_plugin_connects_in_its_constructor,
        each_device_and_port_is_a_nic,
        a_gid_is_found_behind_a_long_gap,
        a_device_opens_on_the_vlan_that_has_its_address,
        the_fabrics_settings_reach_every_queue_pair,
        a_gid_index_that_is_not_there_falls_back_to_tcp,
        a_low_limit_on_locked_memory_stages_the_data,
        no_locked_memory_falls_back_to_tcp,
        iwarp_falls_back_to_tcp,
        a_device_without_reliable_connections_falls_back_to_tcp,
        a_port_that_is_down_falls_back_to_tcp,
        a_narrow_path_falls_back_to_tcp,
        a_path_that_is_narrow_on_the_way_back_falls_back_to_tcp,
        a_device_that_changes_bytes_falls_back_to_tcp,
        an_unreachable_port_falls_back_to_tcp_and_is_remembered,
        the_next_port_is_tried_when_one_fails,
        demanded_verbs_fails_clearly,
        info_names_a_missing_node_and_uses_the_other_devices,
        info_says_that_a_device_has_no_reliable_connections,
        info_says_that_no_descriptor_is_left,
    ]
}

fn allow_tcp() {
    set("VIPL_TRANSPORTS", "tcp,verbs");
    set("VIPL_LOG", "info");
}

fn check_choice(end: &End, expected: &str) {
    assert_eq!(end.vi.transport(), expected);
    exercise(end, Nic::target, &[8, 100 * KIB]);
}

/// With both transports allowed, the connection must work, and be carried by `expected`.
fn choice_is(expected: &str) {
    allow_tcp();
    both(DELIVERY, |end| check_choice(end, expected));
}

fn verbs_is_preferred_to_tcp() {
    between("veth1", "veth0");
    choice_is("verbs");
}

fn a_plugin_connects_in_its_constructor() {
    // The loader holds its lock meanwhile. `fakehw.c` would need that itself.
    let programs = vipl_tests::programs();
    let mut host = vipl_tests::command(programs.join("load_plugin"));
    vipl_tests::succeed(host.arg(programs.join("plugin.so")).env_remove("LD_PRELOAD"));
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

/// The kernel enters an address in the table of GIDs a little later.
fn await_gid(device: &str, address: &str) {
    let command = format!(
        "cat /sys/class/infiniband/{device}/ports/1/gids/[0-9] /sys/class/infiniband/{device}/ports/1/gids/[0-3][0-9]"
    );
    until("the GID", || shell(&command).contains(address));
}

fn a_gid_is_found_behind_a_long_gap() {
    add_device(4);
    let each = |verb, last| {
        format!(
            "for i in $(seq 100 {last}); do echo address {verb} 203.0.113.$i/32 dev spare4; done | ip -batch -"
        )
    };
    shell(&each("add", 120));
    await_gid("rxe4", "cb00:7178");
    shell(&each("del", 119));
    between("203.0.113.120", "203.0.113.120");
    allow_tcp();
    both(DELIVERY, |end| {
        check_choice(end, "verbs");
        assert!(counts().gid_index > 20);
    });
    shell("rdma link delete rxe4");
}

fn a_device_opens_on_the_vlan_that_has_its_address() {
    shell(
        "ip link add spare5 type dummy
         ip link add spare5.7 link spare5 type vlan id 7
         ip link set spare5 up
         ip link set spare5.7 up
         rdma link add rxe5 type rxe netdev spare5
         ip address add 203.0.113.5/32 dev spare5.7",
    );
    await_gid("rxe5", "cb00:7105");
    between("rxe5", "rxe5");
    choice_is("verbs");
    shell("rdma link delete rxe5");
}

fn the_fabrics_settings_reach_every_queue_pair() {
    between("rxe1", "rxe0");
    set("VIPL_SERVICE_LEVEL", "3");
    set("VIPL_TRAFFIC_CLASS", " 0x6A");
    set("VIPL_GID_INDEX", "1");
    both(DELIVERY, |end| {
        for _ in 0..2 {
            let Counts { service_level, traffic_class, gid_index, .. } = counts();
            assert_eq!((service_level, traffic_class, gid_index), (3, 106, 1));
            exercise(end, Nic::target, &[KIB]);
        }
    });
}

fn a_gid_index_that_is_not_there_falls_back_to_tcp() {
    set("VIPL_GID_INDEX", "99");
    choice_is("tcp");
    assert_logged("VIPL_GID_INDEX=99");
}

fn a_low_limit_on_locked_memory_stages_the_data() {
    zero_copy();
    limit_locked_memory(512 * KIB);
    both(DELIVERY, |end| exercise(end, Nic::target, &[8, 2 * MIB, 100 * KIB]));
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

fn a_device_without_reliable_connections_falls_back_to_tcp() {
    set("FAKEHW", "efa");
    choice_is("tcp");
    assert_logged("has no reliable connections");
}

fn a_port_that_is_down_falls_back_to_tcp() {
    add_device(2);
    // Without a carrier, the interface keeps its address.
    shell("ip link set spare2 carrier off");
    until("the port to go down", || shell("rdma link show rxe2/1").contains("DOWN"));
    choice_is("tcp");
    assert_logged("is down");
    shell("rdma link delete rxe2");
}

fn a_narrow_path_falls_back_to_tcp() {
    set("FAKEHW_PATH_MTU", "2048");
    choice_is("tcp");
    assert_logged("TCP is used in place of verbs");
}

fn a_path_that_is_narrow_on_the_way_back_falls_back_to_tcp() {
    allow_tcp();
    let run = |peer: &Peer, is_client| {
        End::run(peer, is_client, DELIVERY, |nic| nic.vi(DELIVERY), |end| check_choice(end, "tcp"))
    };
    let client = |peer: &Peer| {
        set("FAKEHW_PATH_MTU", "2048");
        run(peer, true);
    };
    two(client, |peer| run(peer, false));
    assert_logged("TCP is used in place of verbs");
}

fn a_device_that_changes_bytes_falls_back_to_tcp() {
    set("FAKEHW_CORRUPT", "4096");
    choice_is("tcp");
    assert_logged("were changed on their way");
}

fn an_unreachable_port_falls_back_to_tcp_and_is_remembered() {
    between("rxe1", "rxe0");
    allow_tcp();
    with_loss("100%", || {
        both(DELIVERY, |end| {
            check_choice(end, "tcp");
            assert_eq!(end.join(end.nic.vi(DELIVERY)).transport(), "tcp");
            assert_eq!(counts().create_qp, 1);
        })
    });
    assert_logged("cannot reach its peer");
}

/// On loopback any port will do. The acceptor has only rxe1, and the requester tries rxe0 first.
fn the_next_port_is_tried_when_one_fails() {
    between("lo", "lo");
    allow_tcp();
    let run = |peer: &Peer, is_client| {
        End::run(
            peer,
            is_client,
            DELIVERY,
            |nic| nic.vi(DELIVERY),
            |end| check_choice(end, "verbs"),
        )
    };
    let server = |peer: &Peer| {
        hide_node("rxe0");
        run(peer, false);
    };
    with_loss("100%", || two(|peer| run(peer, true), server));
    assert_logged("another path is tried");
}

fn demanded_verbs_fails_clearly() {
    between("rxe1", "rxe0");
    with_loss("100%", || {
        two(
            |peer| {
                let nic = Nic::beside(peer);
                assert_eq!(nic.ask(nic.vi(DELIVERY), b"", b"server").0, VIP_NOT_REACHABLE);
                assert!(last_error().contains("no RDMA path works"), "{}", last_error());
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

/// Gives this process a container's view, which lacks that device's node.
fn hide_node(device: &str) {
    assert_eq!(call!(libc::unshare(libc::CLONE_NEWNS)), 0);
    let nodes = tempfile::tempdir().unwrap();
    shell(&format!(
        "cp -a /dev/infiniband/uverbs* {nodes}
         rm {nodes}/$(basename $(dirname $(grep -lx {device} /sys/class/infiniband_verbs/*/ibdev)))
         mount --make-private /dev
         mount -t tmpfs nodes /dev/infiniband
         cp -a {nodes}/* /dev/infiniband",
        nodes = nodes.path().display()
    ));
}

fn verbs_in_info() -> String {
    let info = shell(&format!("{}/bin/vipl info --json", vipl_tests::prefix().display()));
    let info: serde_json::Value = serde_json::from_str(&info).unwrap();
    let transports = info["transports"].as_array().unwrap();
    transports.iter().find(|transport| transport["name"] == "verbs").unwrap().to_string()
}

fn info_names_a_missing_node_and_uses_the_other_devices() {
    hide_node("rxe1");
    let verbs = verbs_in_info();
    let parts =
        ["\"available\":true", "rxe0:1 (RoCE v2)", "the node of rxe1", "siw0 is an iWARP device"];
    assert!(parts.iter().all(|part| verbs.contains(part)), "{verbs}");
    choice_is("verbs");
}

fn info_says_that_a_device_has_no_reliable_connections() {
    set("FAKEHW", "efa");
    let verbs = verbs_in_info();
    assert!(
        verbs.contains("\"available\":false") && verbs.contains("rxe0 has no reliable connections"),
        "{verbs}"
    );
}

/// Whichever step meets the limit, the limit is named.
fn info_says_that_no_descriptor_is_left() {
    for limit in [4, 5] {
        let info = shell(&format!(
            "exec 2>&1; ulimit -n {limit}; {}/bin/vipl info || :",
            vipl_tests::prefix().display()
        ));
        let is_misleading =
            ["no RDMA device", "install ibverbs"].iter().any(|text| info.contains(text));
        assert!(info.contains("ulimit -n") && !is_misleading, "with {limit}: {info}");
    }
}
