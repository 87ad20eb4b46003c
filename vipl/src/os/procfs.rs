//! What `/proc` says of socket names. Without it, there seem to be none.

use std::io::{self, BufRead, BufReader, Read};

use super::fork::Fd;

/// The abstract Unix socket names that start with `prefix`.
pub(crate) fn abstract_names(prefix: &str) -> Vec<String> {
    let name = |line: String| Some(line.rsplit_once(" @")?.1.to_owned());
    lines("thread-self/net/unix", 64 << 10)
        .filter_map(name)
        .filter(|name| name.starts_with(prefix))
        .collect()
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
        Ok(rustix::io::read(&self.0, bytes)?)
    }
}
