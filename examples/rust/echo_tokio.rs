//! An echo server on tokio, with a task for each client, and a client for it.
//!
//! ```text
//! cargo run --bin echo-tokio
//! cargo run --bin echo-tokio localhost hello world
//! ```

use std::time::Duration;

use vipl::{Address, Fault, Nic, Request};

const SERVICE: &str = "echo";
const LONGEST: usize = 64 << 10;

#[tokio::main(flavor = "current_thread")]
async fn main() -> vipl::Result<()> {
    let (nic, mut arguments) = (Nic::new()?, std::env::args().skip(1));
    match arguments.next() {
        None => serve(nic).await,
        Some(host) => ask(nic, &host, arguments).await,
    }
}

async fn serve(nic: Nic) -> vipl::Result<()> {
    let listener = nic.listen(SERVICE)?;
    println!("listening at {}", nic.host());
    loop {
        let (request, nic) = (listener.wait_async().await?, nic.clone());
        tokio::spawn(async move {
            let peer = request.peer().host();
            if let Err(error) = echo(nic, request).await
                && error.fault() != Some(Fault::Flushed)
            {
                eprintln!("{peer}: {error}");
            }
        });
    }
}

/// Ends with a flushed descriptor when the client leaves.
async fn echo(nic: Nic, request: Request) -> vipl::Result<()> {
    let mut vi = nic.vi().create()?;
    request.accept_async(&vi).await?;
    let mut buffer = nic.buffer(LONGEST)?;
    loop {
        let message = vi.recv_async(buffer).await?;
        buffer = vi.send_async(message.into_buffer()).await?.into_buffer();
    }
}

async fn ask(nic: Nic, host: &str, words: impl Iterator<Item = String>) -> vipl::Result<()> {
    let server = Address::new(nic.resolve_async(host).await?, SERVICE)?;
    let mut vi = nic.vi().create()?;
    vi.connect_async(&server, Duration::from_secs(30)).await?;
    for word in words {
        let buffer = vi.send_async(nic.buffer_from(word.as_bytes())?).await?.into_buffer();
        println!("{}", String::from_utf8_lossy(vi.recv_async(buffer).await?.data()));
    }
    vi.disconnect_async().await
}
