//! Milliseconds to read a batch of scattered blocks from a peer, and to check every word of them. It
//! also counts the registrations after the first batch.
//!
//! `taskset -c 0 batch MEMORY BLOCKS SIZES ROUNDS` starts its own peer, on CPU 1. MEMORY is the peer's
//! kind of region, `ordinary` or `shared`. The blocks have SIZES sizes, which double from 16 KiB.
//! The peer has the device `BATCH_PEER_DEVICE`, if that is set. gets_ucx.c does the same over UCX.

use std::error::Error;
use std::process::Command;
use std::time::{Duration, Instant};

use vipl::{Access, Address, Batch, Buffer, Nic, RemoteRegion, Vi};

type Result<T> = std::result::Result<T, Box<dyn Error>>;

const TIMEOUT: Duration = Duration::from_secs(60);
const WARM_UP: usize = 2;

#[derive(Clone, Copy)]
struct Shape {
    blocks: usize,
    sizes: usize,
}

impl Shape {
    fn len(self, block: usize) -> usize {
        (16 << 10) << (block % self.sizes)
    }

    /// Where a block is at the peer. That changes with each round, so old bytes fail the check.
    fn offset(self, block: usize, round: usize) -> usize {
        (block * 97 + round * 13) % self.blocks * self.len(self.sizes - 1) / 2
    }

    fn region_len(self) -> usize {
        (self.blocks + 1) * self.len(self.sizes - 1) / 2
    }
}

/// Each word of the peer's region holds its own index.
fn check(bytes: &[u8], offset: usize) {
    let mut wrong = 0;
    for (word, index) in bytes.as_chunks().0.iter().zip(offset as u64 / 8..) {
        wrong |= u64::from_le_bytes(*word) ^ index;
    }
    assert_eq!(wrong, 0);
}

fn measure(nic: &Nic, mut vi: Vi, shape: Shape, rounds: usize) -> Result<()> {
    let remote = RemoteRegion::from_bytes(vi.recv_up_to(RemoteRegion::BYTES)?.data())?;
    let vi = vi.into_shared()?;
    let lens = (0..shape.blocks).map(|block| shape.len(block));
    let mut arena = nic.buffer(lens.clone().sum())?;
    let mut buffers: Vec<Buffer> = lens.map(|len| arena.split_off(arena.len() - len)).collect();
    let (mut start, mut registered) = (Instant::now(), 0);
    for round in 0..WARM_UP + rounds {
        if round == 1 {
            registered = nic.stats().registrations;
        }
        if round == WARM_UP {
            start = Instant::now();
        }
        let mut batch = Batch::new();
        for (block, buffer) in buffers.into_iter().enumerate() {
            let offset = shape.offset(block, round);
            batch.read(remote.slice(offset..offset + shape.len(block))?, buffer);
        }
        batch.notify(Vec::new());
        buffers = vi.send_batch(batch).wait()?.into_buffers();
        for (block, buffer) in buffers.iter().enumerate() {
            check(buffer, shape.offset(block, round));
        }
    }
    println!("milliseconds {:.3}", start.elapsed().as_secs_f64() * 1e3 / rounds as f64);
    println!("registrations {}", nic.stats().registrations - registered);
    Ok(())
}

fn serve(nic: &Nic, mut vi: Vi, memory: &str, shape: Shape) -> Result<()> {
    let make = if memory == "shared" { Nic::shared_region } else { Nic::region };
    let region = make(nic, shape.region_len(), Access::READ)?;
    for index in 0..region.len() / 8 {
        region.write(8 * index, &index.to_le_bytes());
    }
    vi.send(region.describe().to_bytes().to_vec())?;
    while vi.recv_up_to(0).is_ok() {}
    Ok(())
}

fn main() -> Result<()> {
    let arguments: Vec<String> = std::env::args().collect();
    let [program, memory, blocks, sizes, rounds, host @ ..] = &arguments[..] else {
        return Err("usage: batch ordinary|shared BLOCKS SIZES ROUNDS".into());
    };
    let (nic, shape) = (Nic::new()?, Shape { blocks: blocks.parse()?, sizes: sizes.parse()? });
    let vi = nic.vi().access(Access::READ).create()?;
    if let [host] = host {
        vi.connect(&Address::new(host.parse()?, "batch")?, TIMEOUT)?;
        return serve(&nic, vi, memory, shape);
    }
    let (listener, mut peer) = (nic.listen("batch")?, Command::new("taskset"));
    peer.args(["-c", "1", program, memory, blocks, sizes, rounds, &nic.host().to_string()]);
    if let Some(device) = std::env::var_os("BATCH_PEER_DEVICE") {
        peer.env("VIPL_DEVICE", device);
    }
    let mut peer = peer.spawn()?;
    listener.wait(TIMEOUT)?.accept(&vi)?;
    measure(&nic, vi, shape, rounds.parse()?)?;
    assert!(peer.wait()?.success());
    Ok(())
}
