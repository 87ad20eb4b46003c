//! The ping-pong of `speed latency`, through the safe API. Prints one-way microseconds.
//!
//! `taskset -c 0 safe BYTES ROUNDS` starts its own peer, on CPU 1.

use std::error::Error;
use std::process::Command;
use std::time::{Duration, Instant};

use vipl::{Address, Buffer, Completion, Nic};

fn spin(poll: impl Fn() -> Option<Completion>) -> Buffer {
    loop {
        if let Some(completion) = poll() {
            assert_eq!(completion.status(), Ok(()));
            return completion.into_buffer();
        }
    }
}

fn main() -> Result<(), Box<dyn Error>> {
    let arguments: Vec<_> = std::env::args().collect();
    let [program, size, rounds, role @ ..] = &arguments[..] else {
        return Err("usage: safe BYTES ROUNDS".into());
    };
    let (size, rounds, is_first): (usize, i64, _) =
        (size.parse()?, rounds.parse()?, role.is_empty());
    let nic = Nic::new()?;
    let vi = nic.vi().create()?;
    vi.post_recv(nic.buffer(size)?)?;
    let mut peer = None;
    if is_first {
        let listener = nic.listen("safe")?;
        let mut command = Command::new("taskset");
        peer = Some(command.args(["-c", "1", program]).args(&arguments[1..]).arg("peer").spawn()?);
        listener.wait(Duration::from_secs(30))?.accept(&vi)?;
    } else {
        vi.connect(&Address::new(nic.host(), "safe")?, Duration::from_secs(30))?;
    }

    let (mut message, mut spare, mut start) =
        (nic.buffer(size)?, nic.buffer(size)?, Instant::now());
    for round in -rounds / 10..rounds {
        if round == 0 {
            start = Instant::now();
        }
        let filled = (!is_first).then(|| spin(|| vi.poll_recv()));
        vi.post_send(message)?;
        vi.post_recv(spare)?;
        message = spin(|| vi.poll_send());
        spare = filled.unwrap_or_else(|| spin(|| vi.poll_recv()));
    }
    if let Some(mut peer) = peer {
        println!("{:.4}", start.elapsed().as_secs_f64() * 1e6 / rounds as f64 / 2.0);
        assert!(peer.wait()?.success());
    }
    Ok(())
}
