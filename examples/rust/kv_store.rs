//! A key-value store whose server only lends its memory. Clients read and change it by RDMA and
//! atomics. They take no lock, so one that is killed at any moment harms no other.
//!
//! `cargo run --bin kv-store` starts the server and its clients, and kills one of them.
//!
//! The region holds a count of records, a table of buckets, and the records, which are never freed.
//! A bucket has the offset of its newest record, and each record that of the one before.

use std::process::Command;
use std::time::Duration;

use tokio::task::JoinSet;
use vipl::{Access, Address, Descriptor, Nic, RemoteAddress, SharedVi};

type Result<T> = std::result::Result<T, Box<dyn std::error::Error + Send + Sync>>;

const BUCKETS: usize = 1 << 14;
const FIRST_RECORD: usize = 8 + 8 * BUCKETS;
/// The offset of the record before, a key and a value.
const RECORD: usize = 24;
const REGION: usize = FIRST_RECORD + RECORD * 1_000_000;

#[derive(Clone)]
struct Store {
    vi: SharedVi,
    base: RemoteAddress,
}

impl Store {
    async fn connect(nic: &Nic) -> Result<Self> {
        let mut vi = nic.vi().create()?;
        vi.connect_async(&Address::new(nic.host(), "kv-store")?, Duration::from_secs(30)).await?;
        let base = RemoteAddress::from_bytes(vi.recv_up_to_async(12).await?.data().try_into()?);
        Ok(Self { vi: vi.into_shared()?, base })
    }

    fn bucket(&self, key: u64) -> RemoteAddress {
        self.base.offset(8 + 8 * (key as usize % BUCKETS))
    }

    async fn read<const WORDS: usize>(&self, at: RemoteAddress) -> Result<[u64; WORDS]> {
        let done = self.vi.send(Descriptor::rdma_read(vec![0; 8 * WORDS].into(), at)).await?;
        let (words, _) = done.data().as_chunks();
        Ok(std::array::from_fn(|index| u64::from_le_bytes(words[index])))
    }

    async fn atomic(&self, atomic: Descriptor) -> Result<u64> {
        Ok(self.vi.send(atomic).await?.fetched().expect("it is an atomic"))
    }

    async fn get(&self, key: u64) -> Result<Option<u64>> {
        let [mut offset] = self.read(self.bucket(key)).await?;
        while offset != 0 {
            let [before, found, value] = self.read(self.base.offset(offset as usize)).await?;
            if found == key {
                return Ok(Some(value));
            }
            offset = before;
        }
        Ok(None)
    }

    async fn put(&self, key: u64, value: u64) -> Result<()> {
        let number = self.atomic(Descriptor::fetch_add(self.base, 1)).await?;
        let offset = FIRST_RECORD + RECORD * number as usize;
        if offset >= REGION {
            return Err("the store is full".into());
        }
        let mut newest = 0;
        loop {
            // The write lands before the swap that makes it visible, as both are on one VI.
            let record = [newest, key, value].map(u64::to_le_bytes).concat();
            self.vi.send(Descriptor::rdma_write(record.into(), self.base.offset(offset))).await?;
            let swap = Descriptor::compare_swap(self.bucket(key), newest, offset as u64);
            match self.atomic(swap).await? {
                found if found == newest => return Ok(()),
                found => newest = found,
            }
        }
    }
}

/// Stores the squares of `keys`, from eight tasks on one VI.
async fn client(nic: Nic, keys: std::ops::Range<u64>) -> Result<()> {
    let (store, mut tasks) = (Store::connect(&nic).await?, JoinSet::<Result<()>>::new());
    for task in 0..8 {
        let (store, keys) = (store.clone(), keys.clone().skip(task).step_by(8));
        tasks.spawn(async move {
            for key in keys {
                store.put(key, key * key).await?;
            }
            Ok(())
        });
    }
    tasks.join_all().await.into_iter().collect::<Result<()>>()?;
    Ok(store.vi.disconnect_async().await?)
}

async fn server(nic: Nic) -> Result<()> {
    let (region, listener) =
        (nic.shared_region(REGION, Access::READ_WRITE)?, nic.listen("kv-store")?);
    let accept = async || -> Result<vipl::Vi> {
        let mut vi = nic.vi().access(Access::READ_WRITE).create()?;
        listener.wait_async().await?.accept_async(&vi).await?;
        vi.send_async(region.remote().to_bytes().to_vec()).await?;
        Ok(vi)
    };
    let start = |first: u64, end: u64| {
        Command::new(std::env::current_exe()?).args([first, end].map(|key| key.to_string())).spawn()
    };

    // The first client has far more to do than it gets time for.
    let (mut doomed, mut vis) = (start(1000, 900_000)?, vec![accept().await?]);
    let mut others = Vec::new();
    for first in (0..1000).step_by(250) {
        others.push(start(first, first + 250)?);
        vis.push(accept().await?);
    }
    doomed.kill()?;
    for (number, vi) in vis.iter().enumerate() {
        println!("client {number}: {}", vi.wait_closed_async().await?);
    }
    others.iter_mut().chain([&mut doomed]).try_for_each(|child| child.wait().map(drop))?;

    let (store, _vi) = tokio::try_join!(Store::connect(&nic), accept())?;
    let mut sum = 0;
    for key in 0..1000 {
        sum += store.get(key).await?.ok_or("a key is missing")?;
    }
    println!("the squares below 1000 add up to {sum}");
    Ok(())
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<()> {
    match &std::env::args().collect::<Vec<_>>()[1..] {
        [first, end] => client(Nic::new()?, first.parse()?..end.parse()?).await,
        _ => server(Nic::new()?).await,
    }
}
