//! What `/proc` says of socket names. Without it, there seem to be none.

use std::io::{self, BufRead, BufReader, Read};

use super::fork::Fd;

/// The abstract Unix socket names that start with `prefix`.
pub(crate) fn abstract_names(prefix: &str) -> Vec<String> {
    let open = || std::fs::File::open("/proc/thread-self/net/unix").map(Into::into);
    let Ok(file) = Fd::open(open) else { return Vec::new() };
    let mut names = Vec::new();
    for line in BufReader::with_capacity(64 << 10, Reader(file)).split(b'\n').map_while(Result::ok)
    {
        if let Some((_, name)) = String::from_utf8_lossy(&line).rsplit_once(" @")
            && name.starts_with(prefix)
        {
            names.push(name.to_owned());
        }
    }
    names
}

struct Reader(Fd);

impl Read for Reader {
    fn read(&mut self, bytes: &mut [u8]) -> io::Result<usize> {
        Ok(rustix::io::read(&self.0, bytes)?)
    }
}
