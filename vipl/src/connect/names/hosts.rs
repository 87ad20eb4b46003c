//! The hosts file: on each line an address, with an optional port, and then its names.

use std::net::{IpAddr, SocketAddr};
use std::num::NonZeroU16;
use std::path::Path;

use super::address::with_zone;
use crate::os::interfaces::index_of;
use crate::os::socket::canonical;
use crate::via::error::{Error, ErrorKind, Result, warn_once};

/// A file of the wrong kind must not fill the log.
const NAMED_BAD_LINES: usize = 10;

#[derive(Clone, Debug)]
pub(crate) struct Host {
    pub(crate) address: SocketAddr,
    pub(crate) names: Vec<String>,
}

/// What a line that does not parse does.
#[derive(Clone, Copy)]
pub(crate) enum BadLine {
    /// The program has named the file, and so relies on it.
    Fails,
    /// The user's own file serves every program, most of which need none of its lines.
    Warns,
}

pub(crate) fn read(path: &Path, default_port: u16, bad_line: BadLine) -> Result<Vec<Host>> {
    let file = format!("the hosts file {}", path.display());
    let fail = |problem| Error::new(ErrorKind::NameService, format!("{file}: {problem}")).logged();
    let bytes = std::fs::read(path).map_err(|error| fail(error.to_string()))?;
    // This follows a byte-order mark to UTF-16. A comment may be in any encoding.
    let text = encoding_rs::UTF_8.decode(&bytes).0.replace("\r\n", "\n");
    let (mut hosts, mut skipped) = (Vec::new(), 0);
    for (number, line) in (1..).zip(text.split(['\n', '\r'])) {
        match (parse(line, default_port), bad_line) {
            (Ok(host), _) => hosts.extend(host),
            (Err(problem), BadLine::Fails) => {
                return Err(fail(format!("line {number}: {problem}")));
            }
            (Err(problem), BadLine::Warns) => {
                skipped += 1;
                if skipped <= NAMED_BAD_LINES {
                    warn_once!("{file}: line {number} is ignored: {problem}");
                }
            }
        }
    }
    if skipped > NAMED_BAD_LINES {
        warn_once!("{file}: {} more lines are ignored", skipped - NAMED_BAD_LINES);
    }
    Ok(hosts)
}

fn parse(line: &str, default_port: u16) -> Result<Option<Host>, String> {
    let content = line.split('#').next().unwrap_or_default();
    // A byte-order mark may also stand in the middle, where two files were joined.
    let mut words = content
        .split(|c: char| c.is_whitespace() || c == '\u{feff}' || c == '\u{1a}')
        .filter(|word| !word.is_empty());
    let Some(first) = words.next() else { return Ok(None) };
    let not_an_address = || {
        format!(
            "{first:?} is not an address; write an IP address, with :port if needed, and then the names"
        )
    };
    let (host, port) = split_port(first).ok_or_else(not_an_address)?;
    let Some(address) = parse_ip(host, port.unwrap_or(default_port)) else {
        // A file that many hosts share may name a zone that only some of them have.
        let has_zone = host.split_once('%').is_some_and(|(ip, _)| ip.parse::<IpAddr>().is_ok());
        return if has_zone { Ok(None) } else { Err(not_an_address()) };
    };
    let names: Vec<_> = words.map(str::to_owned).collect();
    if names.is_empty() {
        return Err(format!("the address {first} has no name after it"));
    }
    match names.iter().find(|name| !name.chars().all(|c| c.is_alphanumeric() || "-._".contains(c)))
    {
        Some(name) => Err(format!(
            "{name:?} is not a host name; separate names with spaces, and start comments with #"
        )),
        None => Ok(Some(Host { address, names })),
    }
}

/// Splits `HOST`, `HOST:PORT`, `[HOST]` or `[HOST]:PORT`. An IPv6 address needs the brackets only
/// before a port. `None` if the port is not a number from 1 to 65535, or a bracket is not closed.
pub(crate) fn split_port(text: &str) -> Option<(&str, Option<u16>)> {
    let (host, port) = if let Some(rest) = text.strip_prefix('[') {
        match rest.split_once(']')? {
            (host, "") => return Some((host, None)),
            (host, rest) => (host, rest.strip_prefix(':')?),
        }
    } else {
        match text.split_once(':') {
            Some((host, port)) if !port.contains(':') => (host, port),
            _ => return Some((text, None)),
        }
    };
    Some((host, Some(port.parse::<NonZeroU16>().ok()?.get())))
}

/// An IP address. One of IPv6 may have a zone, as in `fe80::2%eth0`.
pub(crate) fn parse_ip(host: &str, port: u16) -> Option<SocketAddr> {
    let Some((ip, zone)) = host.split_once('%') else {
        return Some(canonical(SocketAddr::new(host.parse().ok()?, port)));
    };
    let zone = zone.parse().ok().or_else(|| index_of(zone))?;
    let address = parse_ip(ip, port).filter(SocketAddr::is_ipv6)?;
    Some(with_zone(address, zone))
}
