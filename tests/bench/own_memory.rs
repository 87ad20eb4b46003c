//! Microseconds for one operation of the safe API, with a peer that only takes them.
//!
//! `taskset -c 0 own-memory CASE ROUNDS` starts its own peer, on CPU 1. The cases:
//!
//! - `buffer`: a send of 1 MiB from a `Buffer`, with a word of each page written and checked.
//! - `vec`: the same from a `Vec`, which is handed over and taken back each time.
//! - `read`: an RDMA read of 8 bytes from a shared region.
//! - `atomic`: a fetch-and-add on them.

use std::error::Error;
use std::process::Command;
use std::time::{Duration, Instant};

use vipl::{Access, Address, Descriptor, Nic, RemoteAddress, Vi};

type Result<T> = std::result::Result<T, Box<dyn Error>>;

const MIB: usize = 1 << 20;
const TIMEOUT: Duration = Duration::from_secs(30);

fn stamp(bytes: &mut [u8], round: u64) {
    bytes.chunks_mut(4096).for_each(|page| page[..8].copy_from_slice(&round.to_le_bytes()));
}

fn measure(nic: &Nic, mut vi: Vi, case: &str, rounds: u64) -> Result<f64> {
    let remote = RemoteAddress::from_bytes(vi.recv_up_to(12)?.data().try_into()?);
    let (mut buffer, mut vec) = (nic.buffer(if case == "buffer" { MIB } else { 8 })?, vec![0; MIB]);
    let (warm_up, mut start) = (rounds / 10, Instant::now());
    for round in 0..warm_up + rounds {
        if round == warm_up {
            start = Instant::now();
        }
        match case {
            "buffer" => {
                stamp(&mut buffer, round);
                buffer = vi.send(buffer)?.into_buffer();
            }
            "vec" => {
                stamp(&mut vec, round);
                vec = vi.send(vec)?.into_buffer().into_vec();
            }
            "read" => {
                buffer = vi.send(Descriptor::rdma_read(buffer, remote))?.into_buffer();
                assert_eq!(*buffer, [0; 8]);
            }
            _ => assert_eq!(vi.send(Descriptor::fetch_add(remote, 1))?.fetched(), Some(round)),
        }
    }
    Ok(start.elapsed().as_secs_f64() * 1e6 / rounds as f64)
}

fn take(nic: &Nic, mut vi: Vi) -> Result<()> {
    let (region, mut buffer) = (nic.shared_region(8, Access::READ_WRITE)?, nic.buffer(MIB)?);
    vi.send(region.remote().to_bytes().to_vec())?;
    // With a second receive posted, no message has to wait while the one before is checked.
    vi.post_recv(nic.buffer(MIB)?)?;
    for round in 0_u64.. {
        let Ok(message) = vi.recv(buffer) else { break };
        buffer = message.into_buffer();
        assert!(buffer.chunks(4096).all(|page| page[..8] == round.to_le_bytes()));
    }
    Ok(())
}

fn main() -> Result<()> {
    let (nic, arguments) = (Nic::new()?, std::env::args().collect::<Vec<_>>());
    let vi = nic.vi().access(Access::READ_WRITE).create()?;
    match &arguments[..] {
        [program, case, rounds] => {
            let listener = nic.listen("own-memory")?;
            let mut peer = Command::new("taskset").args(["-c", "1", program, "peer"]).spawn()?;
            listener.wait(TIMEOUT)?.accept(&vi)?;
            println!("{:.5}", measure(&nic, vi, case, rounds.parse()?)?);
            assert!(peer.wait()?.success());
            Ok(())
        }
        [_, role] if role == "peer" => {
            vi.connect(&Address::new(nic.host(), "own-memory")?, TIMEOUT)?;
            take(&nic, vi)
        }
        _ => Err("usage: own-memory buffer|vec|read|atomic ROUNDS".into()),
    }
}
