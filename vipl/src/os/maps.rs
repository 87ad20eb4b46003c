//! What kind of memory lies at an address.

use std::fs::File;
use std::io::{self, BufRead, BufReader};
use std::ops::Range;

use super::caller::uncancelled;
use super::fork::Fd;

/// Whether the range is all mapped, and only this process's own calls can replace its pages. Those
/// of a shared or file mapping also go when anybody truncates the file, or with `shmdt`.
pub(super) fn is_private(range: &Range<usize>) -> io::Result<bool> {
    let file = Fd::open(|| File::open("/proc/self/maps").map(Into::into))?;
    is_private_in(BufReader::new(Reader(file)), range)
}

struct Reader(Fd);

impl io::Read for Reader {
    fn read(&mut self, bytes: &mut [u8]) -> io::Result<usize> {
        Ok(uncancelled(|| nix::unistd::read(&self.0, bytes))?)
    }
}

fn is_private_in(maps: impl BufRead, range: &Range<usize>) -> io::Result<bool> {
    let (mut covered, mut last_code) = (range.start, String::new());
    for line in maps.split(b'\n') {
        let line = line?;
        let line = String::from_utf8_lossy(&line);
        let mut fields = line.split_whitespace();
        let [bounds, mode, _, device, inode, name] = [(); 6].map(|()| fields.next().unwrap_or(""));
        let address = |text| usize::from_str_radix(text, 16).map_err(io::Error::other);
        let (start, end) = bounds.split_once('-').unwrap_or_default();
        let file = || format!("{device} {inode}");
        if mode.contains('x') {
            last_code = file();
        }
        if address(end)? <= covered {
            continue;
        }
        // The data of a program or library follows its code, and nobody truncates that file.
        let is_own = inode == "0" || name == "/anon_hugepage" || file() == last_code;
        if address(start)? > covered || !mode.ends_with('p') || !is_own {
            return Ok(false);
        }
        covered = address(end)?;
        if covered >= range.end {
            return Ok(true);
        }
    }
    Ok(false)
}

#[cfg(test)]
mod tests {
    const MAPS: &str = "\
1000-2000 r-xp 00000000 fe:00 77 /bin/a program
2000-3000 rw-p 00001000 fe:00 77 /bin/a program
3000-5000 rw-p 00000000 00:00 0
6000-7000 rw-p 00000000 00:00 0 [heap]
7000-8000 rw-s 00000000 00:01 0 /SYSV00000000 (deleted)
8000-9000 rw-s 00000000 00:01 12 /memfd:x (deleted)
9000-a000 rw-p 00000000 fe:00 78 /data
a000-b000 rw-p 00000000 00:0f 13 /anon_hugepage (deleted)
";

    #[test]
    fn only_memory_that_nobody_else_can_replace_is_private() {
        let cases = [
            (0x2800..0x4800, true),
            (0x6000..0x7000, true),
            (0xa000..0xb000, true),
            (0x4000..0x6800, false),
            (0x6000..0x7001, false),
            (0x8000..0x9000, false),
            (0x9000..0xa000, false),
            (0xa000..0xc000, false),
        ];
        for (range, expected) in cases {
            assert_eq!(
                super::is_private_in(MAPS.as_bytes(), &range).unwrap(),
                expected,
                "{range:x?}"
            );
        }
    }
}
