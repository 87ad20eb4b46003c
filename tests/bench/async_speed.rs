//! The same code under tokio over vipl and over a socket. Prints one figure.
//!
//! `taskset -c 0 async-speed CASE OVER ROUNDS` starts its own peer, on CPU 1. OVER is `vipl`, `unix`
//! or `tcp`. The cases:
//!
//! - `stream`: GB/s of 64 KiB writes, with a word of each cache line written and checked.
//! - `round-trip`: median microseconds for 16 bytes each way.
//! - `slow-round-trip`: the same from a server that computes for 300 µs first, which is not counted.
//! - `messages`: `round-trip` by `send_async` and `recv_async`, over vipl only.
//! - `grpc`: thousands of 16-byte calls each second, one at a time.
//! - `grpc-32`: the same from 32 tasks.

use std::process::{Child, Command};
use std::time::{Duration, Instant};

use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream, UnixListener, UnixStream};
use tokio::task::JoinSet;
use vipl::{Address, Nic, Stream, StreamListener, Vi};
use vipl_services::{Io, channel, echo, serve_echo};

type Result<T> = std::result::Result<T, Box<dyn std::error::Error>>;

const WRITE: usize = 64 << 10;
const SLOW: Duration = Duration::from_micros(300);
const TIMEOUT: Duration = Duration::from_secs(30);

fn median_micros(mut times: Vec<Duration>) -> f64 {
    times.sort();
    times[times.len() / 2].as_secs_f64() * 1e6
}

async fn measure(case: &str, mut io: impl Io, rounds: u64) -> Result<f64> {
    let start = Instant::now();
    match case {
        "stream" => {
            let mut bytes = vec![0; WRITE];
            for round in 0..rounds {
                bytes
                    .chunks_mut(64)
                    .for_each(|line| line[..8].copy_from_slice(&round.to_le_bytes()));
                io.write_all(&bytes).await?;
            }
            assert_eq!(io.read_u64().await?, rounds);
            Ok(rounds as f64 * WRITE as f64 / start.elapsed().as_secs_f64() / 1e9)
        }
        "round-trip" | "slow-round-trip" => {
            let mut times = Vec::new();
            for round in 0..rounds.into() {
                let start = Instant::now();
                io.write_u128(round).await?;
                assert_eq!(io.read_u128().await?, !round);
                times.push(
                    start.elapsed() - if case == "round-trip" { Duration::ZERO } else { SLOW },
                );
            }
            Ok(median_micros(times))
        }
        _ => {
            let (channel, tasks) = (channel(io).await?, if case == "grpc" { 1 } else { 32 });
            let mut callers = JoinSet::new();
            for channel in std::iter::repeat_n(channel, tasks as usize) {
                callers.spawn(async move {
                    for round in 0..u128::from(rounds / tasks) {
                        let message = round.to_le_bytes();
                        assert_eq!(
                            *echo(channel.clone(), message.to_vec().into()).await.unwrap(),
                            message
                        );
                    }
                });
            }
            callers.join_all().await;
            Ok((rounds / tasks * tasks) as f64 / start.elapsed().as_secs_f64() / 1e3)
        }
    }
}

async fn answer(case: &str, mut io: impl Io, rounds: u64) -> Result<()> {
    match case {
        "stream" => {
            let mut bytes = vec![0; WRITE];
            for round in 0..rounds {
                io.read_exact(&mut bytes).await?;
                assert!(bytes.chunks(64).all(|line| line[..8] == round.to_le_bytes()));
            }
            io.write_u64(rounds).await?;
        }
        "round-trip" | "slow-round-trip" => {
            for _ in 0..rounds {
                let (number, start) = (io.read_u128().await?, Instant::now());
                while case != "round-trip" && start.elapsed() < SLOW {}
                io.write_u128(!number).await?;
            }
        }
        _ => return Ok(_ = serve_echo(io).await),
    }
    Ok(io.flush().await?)
}

async fn measure_messages(nic: &Nic, mut vi: Vi, rounds: u64) -> Result<f64> {
    let (mut buffer, mut times) = (nic.buffer(16)?, Vec::new());
    for round in 0..u128::from(rounds) {
        let start = Instant::now();
        buffer.copy_from_slice(&round.to_le_bytes());
        buffer = vi.send_async(buffer).await?.into_buffer();
        buffer = vi.recv_async(buffer).await?.into_buffer();
        assert_eq!(*buffer, (!round).to_le_bytes());
        times.push(start.elapsed());
    }
    Ok(median_micros(times))
}

async fn answer_messages(nic: &Nic, mut vi: Vi, rounds: u64) -> Result<()> {
    let mut buffer = nic.buffer(16)?;
    for _ in 0..rounds {
        buffer = vi.recv_async(buffer).await?.into_buffer();
        buffer.iter_mut().for_each(|byte| *byte = !*byte);
        buffer = vi.send_async(buffer).await?.into_buffer();
    }
    Ok(())
}

fn start_peer(place: &str) -> std::io::Result<Child> {
    Command::new("taskset").args(["-c", "1"]).args(std::env::args()).arg(place).spawn()
}

async fn first(case: &str, over: &str, rounds: u64) -> Result<(Child, f64)> {
    let name = format!("async-speed-{}", std::process::id());
    Ok(match (case, over) {
        (_, "unix") => {
            let listener = UnixListener::bind(format!("\0{name}"))?;
            (start_peer(&name)?, measure(case, listener.accept().await?.0, rounds).await?)
        }
        (_, "tcp") => {
            let listener = TcpListener::bind("127.0.0.1:0").await?;
            let peer = start_peer(&listener.local_addr()?.to_string())?;
            let (socket, _) = listener.accept().await?;
            socket.set_nodelay(true)?;
            (peer, measure(case, socket, rounds).await?)
        }
        ("messages", _) => {
            let nic = Nic::builder().tokio(true).open()?;
            let (listener, vi, peer) = (nic.listen(&name)?, nic.vi().create()?, start_peer(&name)?);
            listener.wait(TIMEOUT)?.accept(&vi)?;
            (peer, measure_messages(&nic, vi, rounds).await?)
        }
        _ => {
            let mut listener = StreamListener::bind(&Nic::new()?, &name)?;
            (start_peer(&name)?, measure(case, listener.accept(TIMEOUT)?, rounds).await?)
        }
    })
}

async fn second(case: &str, over: &str, rounds: u64, place: &str) -> Result<()> {
    match over {
        "unix" => answer(case, UnixStream::connect(format!("\0{place}")).await?, rounds).await,
        "tcp" => {
            let socket = TcpStream::connect(place).await?;
            socket.set_nodelay(true)?;
            answer(case, socket, rounds).await
        }
        _ => {
            let nic = Nic::builder().tokio(true).open()?;
            let vi = nic.vi().create()?;
            vi.connect(&Address::new(nic.host(), place)?, TIMEOUT)?;
            match case {
                "messages" => answer_messages(&nic, vi, rounds).await,
                _ => answer(case, Stream::new(vi)?, rounds).await,
            }
        }
    }
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<()> {
    match &std::env::args().collect::<Vec<_>>()[1..] {
        [case, over, rounds] => {
            let (mut peer, figure) = first(case, over, rounds.parse()?).await?;
            // The runtime must go on, so that the gRPC server sees its client leave.
            assert!(tokio::task::spawn_blocking(move || peer.wait()).await??.success());
            println!("{figure:.4}");
            Ok(())
        }
        [case, over, rounds, place] => second(case, over, rounds.parse()?, place).await,
        _ => Err("usage: async-speed CASE vipl|unix|tcp ROUNDS".into()),
    }
}
