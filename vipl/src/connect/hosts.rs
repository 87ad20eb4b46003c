//! The hosts file: on each line an address, with an optional port, and then its names.

use std::net::{IpAddr, SocketAddr};
use std::path::Path;

use crate::via::error::{Error, ErrorKind, Result};

#[derive(Clone, Debug)]
pub(crate) struct Host {
    pub(crate) address: SocketAddr,
    pub(crate) names: Vec<String>,
}

pub(crate) fn read(path: &Path, default_port: u16) -> Result<Vec<Host>> {
    let fail = |problem: String| {
        Error::new(ErrorKind::NameService, format!("the hosts file {}: {problem}", path.display()))
            .logged()
    };
    let text = decode(&std::fs::read(path).map_err(|error| fail(error.to_string()))?)
        .replace("\r\n", "\n");
    let mut hosts = Vec::new();
    for (index, line) in text.split(['\n', '\r']).enumerate() {
        let host = parse(line, default_port)
            .map_err(|problem| fail(format!("line {}: {problem}", index + 1)))?;
        hosts.extend(host);
    }
    Ok(hosts)
}

/// Windows editors also save UTF-16. A comment may be in any encoding.
pub(crate) fn decode(bytes: &[u8]) -> String {
    let utf16 = |rest: &[u8], unit: fn([u8; 2]) -> u16| {
        String::from_utf16_lossy(
            &rest.as_chunks().0.iter().map(|&pair| unit(pair)).collect::<Vec<_>>(),
        )
    };
    match bytes {
        [0xFF, 0xFE, rest @ ..] => utf16(rest, u16::from_le_bytes),
        [0xFE, 0xFF, rest @ ..] => utf16(rest, u16::from_be_bytes),
        _ => String::from_utf8_lossy(bytes).into_owned(),
    }
}

fn parse(line: &str, default_port: u16) -> Result<Option<Host>, String> {
    let content = line.split('#').next().unwrap_or_default();
    // A byte-order mark may also stand in the middle, where two files were joined.
    let mut words = content
        .split(|c: char| c.is_whitespace() || c == '\u{feff}' || c == '\u{1a}')
        .filter(|word| !word.is_empty());
    let Some(first) = words.next() else { return Ok(None) };
    // A link-local address with a zone, as in some systems' own hosts files, is of no use to a peer.
    if first.split_once('%').is_some_and(|(ip, _)| ip.parse::<IpAddr>().is_ok()) {
        return Ok(None);
    }
    let address = parse_address(first, default_port)
        .ok_or_else(|| format!("{first:?} is not an address; write an IP address, with :port if needed, and then the names"))?;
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

pub(crate) fn parse_address(text: &str, default_port: u16) -> Option<SocketAddr> {
    let with_port = text.parse().ok().filter(|address: &SocketAddr| address.port() != 0);
    let address = with_port.or_else(|| Some(SocketAddr::new(text.parse().ok()?, default_port)))?;
    Some(SocketAddr::new(address.ip().to_canonical(), address.port()))
}
