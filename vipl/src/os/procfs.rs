//! What `/proc` says of who listens in this network namespace, and of the load. Without it, nobody
//! seems to listen or run.

use std::io::{self, BufRead, BufReader, Read};
use std::net::IpAddr;

use super::fork::{Fd, without_fork};

/// The address of each TCP socket that listens on `port`.
pub(crate) fn tcp_listeners(port: u16) -> Vec<IpAddr> {
    const LISTEN: &str = "0A";
    // Listeners come first, and the kernel makes only as many lines as are read.
    let listening = |table| {
        lines(&format!("thread-self/net/{table}"), 512).skip(1).map_while(|line| {
            let columns: Vec<_> = line.split_whitespace().collect();
            (*columns.get(3)? == LISTEN).then(|| columns[1].to_owned())
        })
    };
    let suffix = format!(":{port:04X}");
    let addresses = ["tcp", "tcp6"].into_iter().flat_map(listening);
    addresses.filter_map(|address| parse_ip(address.strip_suffix(&suffix)?)).collect()
}

/// The kernel prints each 4 bytes as a number of the host's order.
fn parse_ip(hex: &str) -> Option<IpAddr> {
    let word = |at| Some(u32::from_str_radix(hex.get(at..at + 8)?, 16).ok()?.to_ne_bytes());
    let bytes = (0..hex.len()).step_by(8).map(word).collect::<Option<Vec<_>>>()?.concat();
    let v4 = <[u8; 4]>::try_from(&bytes[..]).map(IpAddr::from);
    v4.or_else(|_| <[u8; 16]>::try_from(&bytes[..]).map(IpAddr::from)).ok()
}

/// The abstract Unix socket names that start with `prefix`.
pub(crate) fn abstract_names(prefix: &str) -> Vec<String> {
    let name = |line: String| Some(line.rsplit_once(" @")?.1.to_owned());
    lines("thread-self/net/unix", 64 << 10)
        .filter_map(name)
        .filter(|name| name.starts_with(prefix))
        .collect()
}

/// How many threads of the whole machine want each processor just now.
pub(crate) fn threads_per_processor() -> u32 {
    let runnable = |line: String| line.split([' ', '/']).nth(3)?.parse::<u32>().ok();
    // SAFETY: it takes no pointer.
    let processors = without_fork(|| unsafe { libc::sysconf(libc::_SC_NPROCESSORS_ONLN) });
    lines("loadavg", 128).next().and_then(runnable).unwrap_or_default() / processors.max(1) as u32
}

fn lines(table: &str, buffer: usize) -> impl Iterator<Item = String> + use<> {
    let file = Fd::open(|| std::fs::File::open(format!("/proc/{table}")).map(Into::into));
    let lines = file
        .into_iter()
        .flat_map(move |file| BufReader::with_capacity(buffer, Table(file)).split(b'\n'));
    lines.map_while(Result::ok).map(|line| String::from_utf8_lossy(&line).into_owned())
}

struct Table(Fd);

impl Read for Table {
    fn read(&mut self, bytes: &mut [u8]) -> io::Result<usize> {
        Ok(nix::unistd::read(&self.0, bytes)?)
    }
}
