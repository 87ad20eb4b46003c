//! A stream of 1 MiB writes through rustls over a `TcpStream`. Prints GB/s.
//!
//! `taskset -c 0 tls-stream ROUNDS` starts its own receiver, on CPU 1.

use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream};
use std::process::{Command, Stdio};
use std::time::Instant;

use rustls::{ClientConnection, ServerConnection, StreamOwned};
use vipl_services::tls_config;

type Result<T> = std::result::Result<T, Box<dyn std::error::Error>>;

const WRITE: usize = 1 << 20;

fn send(rounds: usize) -> Result<()> {
    let listener = TcpListener::bind("127.0.0.1:0")?;
    let (config, certificate) = tls_config::server();
    let mut receiver = Command::new("taskset")
        .args(["-c", "1"])
        .args(std::env::args())
        .arg(listener.local_addr()?.to_string())
        .stdin(Stdio::piped())
        .spawn()?;
    receiver.stdin.take().ok_or("no pipe")?.write_all(&certificate)?;
    let (socket, _) = listener.accept()?;
    socket.set_nodelay(true)?;
    let mut stream = StreamOwned::new(ServerConnection::new(config)?, socket);
    let bytes = vec![1; WRITE];
    // The receiver sends a byte after the handshake, and another when it has everything.
    stream.read_exact(&mut [0])?;
    let start = Instant::now();
    for _ in 0..rounds {
        stream.write_all(&bytes)?;
    }
    stream.read_exact(&mut [0])?;
    println!("{:.4}", (rounds * WRITE) as f64 / start.elapsed().as_secs_f64() / 1e9);
    assert!(receiver.wait()?.success());
    Ok(())
}

fn receive(rounds: usize, sender: &str) -> Result<()> {
    let mut certificate = Vec::new();
    std::io::stdin().read_to_end(&mut certificate)?;
    let connection = ClientConnection::new(
        tls_config::client(certificate.into()),
        tls_config::NAME.try_into()?,
    )?;
    let mut stream = StreamOwned::new(connection, TcpStream::connect(sender)?);
    let mut bytes = vec![0; WRITE];
    stream.write_all(&[0])?;
    for _ in 0..rounds {
        stream.read_exact(&mut bytes)?;
    }
    Ok(stream.write_all(&[0])?)
}

fn main() -> Result<()> {
    match &std::env::args().collect::<Vec<_>>()[1..] {
        [rounds] => send(rounds.parse()?),
        [rounds, sender] => receive(rounds.parse()?, sender),
        _ => Err("usage: tls-stream ROUNDS".into()),
    }
}
