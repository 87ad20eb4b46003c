use std::collections::BTreeMap;

use super::*;

/// A host's files. Each device has one port.
#[derive(Default)]
struct Host {
    files: BTreeMap<String, String>,
    error: Option<i32>,
}

impl Files for Host {
    fn read(&self, path: &str) -> io::Result<String> {
        self.files.get(path).map(|text| format!("{text}\n")).ok_or(ErrorKind::NotFound.into())
    }

    fn list(&self, path: &str) -> io::Result<Vec<String>> {
        self.error.map_or(Ok(()), |code| Err(io::Error::from_raw_os_error(code)))?;
        let below = self.files.keys().filter_map(|name| name.strip_prefix(path)?.strip_prefix('/'));
        let mut names: Vec<_> =
            below.map(|rest| rest.split('/').next().unwrap().to_owned()).collect();
        names.dedup();
        Ok(names)
    }

    fn exists(&self, path: &str) -> bool {
        self.files.contains_key(path)
    }
}

impl Host {
    fn set(&mut self, path: &str, text: &str) -> &mut Self {
        self.files.insert(path.into(), text.into());
        self
    }

    fn set_port(&mut self, device: &str, file: &str, text: &str) -> &mut Self {
        self.set(&path(&(device.into(), 1), file), text)
    }

    fn add(&mut self, device: &str, link: &str, gigabits: &str) -> &mut Self {
        self.set(&format!("{NODES}/uverbs-{device}/ibdev"), device);
        self.set(&format!("/dev/infiniband/uverbs-{device}"), "");
        self.set_port(device, "link_layer", link).set_port(device, "state", "4: ACTIVE");
        (0..256).for_each(|index| _ = self.set_port(device, &format!("gids/{index}"), "::"));
        self.set_port(device, "rate", &format!("{gigabits} Gb/sec (4X)"))
    }

    fn add_infiniband(&mut self, device: &str, gigabits: &str, guid: u16) -> &mut Self {
        self.add(device, "InfiniBand", gigabits).set_port(
            device,
            "gids/0",
            &format!("fe80::{guid:x}"),
        )
    }

    /// An address takes one place for each version of RoCE.
    fn add_address(&mut self, device: &str, index: usize, address: &str) -> &mut Self {
        for (index, kind) in [(index, "IB/RoCE v1"), (index + 1, "RoCE v2")] {
            self.set_port(device, &format!("gids/{index}"), address);
            self.set_port(device, &format!("gid_attrs/types/{index}"), kind);
        }
        self
    }

    fn ranked(&self, local: &str, interface: &str, gid_index: Option<u8>) -> Vec<String> {
        let ports: Vec<_> = list(self, None).unwrap().into_iter().flatten().collect();
        let sources = rank(self, &ports, (local.parse().unwrap(), Some(interface)), gid_index);
        let name = |source: Source| format!("{}/{}", source.port.name.0, source.gid_index);
        sources.unwrap().into_iter().map(name).collect()
    }
}

#[test]
fn roce_takes_the_second_version_of_the_sockets_address_behind_any_gap() {
    let mut host = Host::default();
    host.add("a", "Ethernet", "100").add_address("a", 0, "fe80::1").add_address(
        "a",
        2,
        "::ffff:10.0.0.1",
    );
    host.add("b", "Ethernet", "25")
        .add_address("b", 200, "::ffff:10.0.7.1")
        .add_address("b", 4, "fd00::1");
    assert_eq!(host.ranked("10.0.0.1", "eth0", None), ["a/3"]);
    assert_eq!(host.ranked("10.0.7.1", "eth1.7", None), ["b/201"]);
    assert_eq!(host.ranked("fd00::1", "bond0", None), ["b/5"]);
    assert_eq!(host.ranked("127.0.0.1", "lo", None), ["a/3", "b/5"]);
    assert!(host.ranked("10.9.9.9", "eth2", None).is_empty());
    assert_eq!(host.ranked("10.9.9.9", "eth2", Some(2)), ["a/2"]);
}

#[test]
fn the_port_behind_ipoib_comes_first_and_then_the_fastest() {
    let mut host = Host::default();
    host.add("eth", "Ethernet", "2.5").add_address("eth", 0, "::ffff:10.0.0.1");
    host.add_infiniband("ib_a", "56", 0xa).add_infiniband("ib_b", "200", 0xb);
    host.set(
        "/sys/class/net/ib0.8001/address",
        "00:00:10:49:fe:80:00:00:00:00:00:00:00:00:00:00:00:00:00:0a",
    );
    assert_eq!(host.ranked("10.0.0.1", "eth0", None), ["ib_b/0", "ib_a/0", "eth/1"]);
    assert_eq!(host.ranked("10.1.0.1", "ib0.8001", None), ["ib_a/0", "ib_b/0"]);
}

#[test]
fn each_device_that_is_left_out_has_its_own_reason() {
    let mut host = Host::default();
    host.add("efa", "Unknown", "100").add("good", "Ethernet", "100");
    host.add("iw", "Ethernet", "100").set(&format!("{DEVICES}/iw/node_type"), "4: RNIC");
    host.add("masked", "Ethernet", "100").files.remove("/dev/infiniband/uverbs-masked");
    host.add("unplugged", "InfiniBand", "10").set_port("unplugged", "state", "1: DOWN");
    let found = list(&host, None)
        .unwrap()
        .into_iter()
        .map(|port| port.map_or_else(|why| why, |_| "used".into()));
    let expected =
        ["no reliable connections", "used", "iWARP", "/dev/infiniband/uverbs-masked", "is down"];
    assert_eq!(found.zip(expected).filter(|(found, part)| found.contains(part)).count(), 5);
}

#[test]
fn a_list_that_cannot_be_read_is_not_empty() {
    let host = Host { error: Some(libc::EMFILE), ..Host::default() };
    assert_eq!(list(&host, None).unwrap_err().raw_os_error(), Some(libc::EMFILE));
}

#[test]
fn a_full_members_key_is_taken_first() {
    let mut host = Host::default();
    for (index, key) in
        ["0x7fff", "0x0000", "0x0002", "0x8001", "0x8002", "0x8000"].into_iter().enumerate()
    {
        host.set_port("ib", &format!("pkeys/{index}"), key);
    }
    let find = |partition| find_pkey(&host, &("ib".into(), 1), partition).unwrap();
    assert_eq!(
        [0, 2, 0xffff, 5].map(find),
        [Some((3, 0x8001)), Some((4, 0x8002)), Some((0, 0x7fff)), None]
    );
}
