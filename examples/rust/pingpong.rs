//! Two processes bounce a counter to and fro.
//!
//! `cargo run --bin pingpong` listens, and starts a second copy of itself that connects.

use std::error::Error;
use std::process::Command;
use std::time::{Duration, Instant};

use vipl::{Address, Fault, Nic};

const ROUNDS: u32 = 1000;
const TIMEOUT: Duration = Duration::from_secs(30);

fn main() -> Result<(), Box<dyn Error>> {
    let nic = Nic::new()?;
    match std::env::args().nth(1) {
        None => ping(&nic),
        Some(name) => pong(&nic, &name),
    }
}

fn ping(nic: &Nic) -> Result<(), Box<dyn Error>> {
    let name = format!("pingpong-{}", std::process::id());
    let listener = nic.listen(&name)?;
    let mut child = Command::new(std::env::current_exe()?).arg(&name).spawn()?;
    let mut vi = nic.vi().create()?;
    listener.wait(TIMEOUT)?.accept(&vi)?;
    let transport = vi.transport().ok_or("not connected")?;

    // Each call takes the buffer, and gives it back in the completion.
    let (mut buffer, started) = (nic.buffer(4)?, Instant::now());
    for round in 0..ROUNDS {
        buffer.copy_from_slice(&round.to_le_bytes());
        buffer = vi.send(buffer)?.into_buffer();
        buffer = vi.recv(buffer)?.into_buffer();
        assert_eq!(*buffer, (round + 1).to_le_bytes());
    }
    println!("{ROUNDS} round trips over {transport}, {:.1?} each", started.elapsed() / ROUNDS);

    vi.disconnect()?;
    if child.wait()?.success() { Ok(()) } else { Err("the other process failed".into()) }
}

fn pong(nic: &Nic, name: &str) -> Result<(), Box<dyn Error>> {
    let mut vi = nic.vi().create()?;
    vi.connect(&Address::new(nic.host(), name)?, TIMEOUT)?;
    let mut buffer = nic.buffer(4)?;
    loop {
        buffer = match vi.recv(buffer) {
            Ok(message) => message.into_buffer(),
            // A flushed receive is the end of the connection.
            Err(end) if end.error().fault() == Some(Fault::Flushed) => return Ok(()),
            Err(error) => return Err(error.into()),
        };
        let count = u32::from_le_bytes(buffer[..].try_into()?);
        buffer.copy_from_slice(&(count + 1).to_le_bytes());
        buffer = vi.send(buffer)?.into_buffer();
    }
}
