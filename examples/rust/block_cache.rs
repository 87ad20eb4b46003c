//! A cache of blocks, such as tensors, whose clients move many blocks at a time by RDMA.
//!
//! `cargo run --bin block-cache` starts the server and its clients. It kills the server half-way and
//! starts another, to which the clients reconnect.
//!
//! A client sends a list of keys, and the server leases it a slot for each. In one batch, the client
//! reads the blocks that the cache has, and writes those that it lacked. The batch's notification
//! ends the leases, so no slot is reused while a client still reads or writes it.

use std::process::Command;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use tokio::task::JoinSet;
use vipl::{Access, Address, Batch, Nic, Region, RemoteRegion, Request, SharedVi};

type Result<T> = std::result::Result<T, Box<dyn std::error::Error + Send + Sync>>;

const BLOCK: usize = 128 << 10;
const SLOTS: usize = 256;
/// How many keys a client asks for at a time.
const KEYS: usize = 32;
const TIMEOUT: Duration = Duration::from_secs(10);

#[derive(Clone, Copy, Default)]
struct Slot {
    key: u64,
    is_filled: bool,
    leases: usize,
}

struct Cache {
    region: Region,
    slots: Mutex<[Slot; SLOTS]>,
}

impl Cache {
    /// The lease allows a read on a hit, a write on a miss, and nothing if the slot is busy.
    fn lease(&self, key: u64) -> RemoteRegion {
        let index = key as usize % SLOTS;
        let slot = &mut self.slots.lock().unwrap()[index];
        let access = if slot.key == key && slot.is_filled {
            slot.leases += 1;
            Access::READ
        } else if slot.leases == 0 {
            *slot = Slot { key, is_filled: false, leases: 1 };
            Access::WRITE
        } else {
            Access::NONE
        };
        RemoteRegion::new(self.region.remote().offset(index * BLOCK), BLOCK, access)
    }

    fn release(&self, key: u64, lease: RemoteRegion, is_done: bool) {
        if lease.access() != Access::NONE {
            let slot = &mut self.slots.lock().unwrap()[key as usize % SLOTS];
            slot.leases -= 1;
            slot.is_filled |= is_done;
        }
    }
}

/// Ends with an error when the client leaves.
async fn serve(nic: Nic, cache: Arc<Cache>, request: Request) -> Result<()> {
    let mut vi = nic.vi().access(Access::READ_WRITE).create()?;
    request.accept_async(&vi).await?;
    loop {
        let message = vi.recv_up_to_async(8 * KEYS).await?;
        let keys = message.data().as_chunks().0.iter().map(|key| u64::from_le_bytes(*key));
        let leases: Vec<_> = keys.map(|key| (key, cache.lease(key))).collect();
        let answer: Vec<u8> = leases.iter().flat_map(|(_, lease)| lease.to_bytes()).collect();
        let is_done = vi.send_async(answer).await.is_ok() && vi.recv_up_to_async(0).await.is_ok();
        if !is_done {
            // After this, nothing of the client's can land in a slot that another has leased.
            vi.disconnect_async().await?;
        }
        for (key, lease) in leases {
            cache.release(key, lease, is_done);
        }
    }
}

async fn server(nic: Nic) -> Result<()> {
    let region = nic.shared_region(SLOTS * BLOCK, Access::READ_WRITE)?;
    let cache = Arc::new(Cache { region, slots: Mutex::new([Slot::default(); SLOTS]) });
    let listener = nic.listen("block-cache")?;
    loop {
        tokio::spawn(serve(nic.clone(), cache.clone(), listener.wait_async().await?));
    }
}

/// Stands for the costly work that the cache saves.
fn compute(key: u64) -> Vec<u8> {
    key.to_le_bytes().repeat(BLOCK / 8)
}

struct Client {
    nic: Nic,
    vi: Option<SharedVi>,
    /// One registration holds the blocks of every batch.
    blocks: Region,
}

impl Client {
    /// Puts the block of each key in `blocks`, and says how many the cache had.
    async fn fetch(&mut self, keys: &[u64]) -> Result<usize> {
        for _ in 0..30 {
            match tokio::time::timeout(TIMEOUT, self.try_fetch(keys)).await {
                Ok(Ok(hits)) => return Ok(hits),
                Ok(Err(error)) => eprintln!("reconnecting: {error}"),
                Err(_) => eprintln!("reconnecting: the server took more than {TIMEOUT:?}"),
            }
            // The abort keeps a late answer of the old server's out of `blocks`.
            if let Some(vi) = self.vi.take() {
                vi.abort();
            }
        }
        Err("the cache cannot be reached".into())
    }

    async fn try_fetch(&mut self, keys: &[u64]) -> Result<usize> {
        let vi = match &self.vi {
            Some(vi) => vi,
            None => {
                let vi = self.nic.vi().create()?;
                vi.connect_async(&Address::new(self.nic.host(), "block-cache")?, None).await?;
                self.vi.insert(vi.into_shared()?)
            }
        };
        vi.send(keys.iter().flat_map(|key| key.to_le_bytes()).collect::<Vec<u8>>()).await?;
        let answer = vi.recv(vec![0; keys.len() * RemoteRegion::BYTES]).await?;
        let (mut batch, mut hits) = (Batch::new(), 0);
        for (index, lease) in answer.data().chunks(RemoteRegion::BYTES).enumerate() {
            let (lease, start) = (RemoteRegion::from_bytes(lease)?, index * BLOCK);
            if lease.access() == Access::READ {
                batch.read_to_region(lease, &self.blocks, start);
                hits += 1;
                continue;
            }
            self.blocks.write(start, &compute(keys[index]));
            if lease.access() == Access::WRITE {
                batch.write_from_region(&self.blocks, start..start + BLOCK, lease);
            }
        }
        batch.notify(Vec::new());
        vi.send_batch(batch).await?;
        Ok(hits)
    }

    /// Fetches two lists of keys by turns, checks every block, and counts the hits.
    async fn work(mut self, first_key: u64) -> Result<(Self, usize)> {
        let (mut hits, mut block) = (0, vec![0; BLOCK]);
        for round in 0..6 {
            let keys: Vec<u64> = (first_key + round % 2..).step_by(2).take(KEYS).collect();
            hits += self.fetch(&keys).await?;
            for (index, &key) in keys.iter().enumerate() {
                self.blocks.read(index * BLOCK, &mut block);
                assert!(block == compute(key), "the block of key {key} is wrong");
            }
        }
        Ok((self, hits))
    }
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<()> {
    let nic = Nic::new()?;
    if std::env::args().nth(1).as_deref() == Some("server") {
        return server(nic).await;
    }
    let mut clients = Vec::new();
    for _ in 0..4 {
        let blocks = nic.region(KEYS * BLOCK, Access::NONE)?;
        clients.push(Client { nic: nic.clone(), vi: None, blocks });
    }
    for life in ["first", "second"] {
        let mut server = Command::new(std::env::current_exe()?).arg("server").spawn()?;
        let mut tasks = JoinSet::new();
        for (client, first_key) in clients.drain(..).zip((0..).step_by(2 * KEYS)) {
            tasks.spawn(client.work(first_key));
        }
        let results = tasks.join_all().await;
        server.kill()?;
        server.wait()?;
        let hits: Vec<usize>;
        (clients, hits) = results.into_iter().collect::<Result<_>>()?;
        println!("the {life} server had {} of 768 blocks", hits.iter().sum::<usize>());
    }
    Ok(())
}
