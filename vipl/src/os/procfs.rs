//! What `/proc` says of socket names and of the load. Without it, there seem to be none.

use std::io::{self, BufRead, BufReader, Read};

use super::fork::{Fd, without_fork};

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
        Ok(rustix::io::read(&self.0, bytes)?)
    }
}
