//! A process suspends in the middle of a stream, as for a checkpoint, and loses none of it.
//!
//! `cargo run --bin checkpoint` starts a second copy of itself, which sends and notices nothing.

use std::error::Error;
use std::process::Command;
use std::time::Duration;

use vipl::{Address, Nic, Reliability, Vi};

const MESSAGES: u32 = 3000;
const TIMEOUT: Duration = Duration::from_secs(30);

fn main() -> Result<(), Box<dyn Error>> {
    let name = std::env::args().nth(1);
    if name.is_none() {
        report("at the start")?;
    }
    let nic = Nic::new()?;
    // A send then finishes only once it has been received, so the sender stays until the end.
    let vi = nic.vi().reliability(Reliability::Reception).create()?;
    match name {
        None => receive(&nic, vi),
        Some(name) => send(&nic, vi, &name),
    }
}

fn receive(nic: &Nic, mut vi: Vi) -> Result<(), Box<dyn Error>> {
    let name = format!("checkpoint-{}", std::process::id());
    let listener = nic.listen(&name)?;
    let mut child = Command::new(std::env::current_exe()?).arg(&name).spawn()?;
    listener.wait(TIMEOUT)?.accept(&vi)?;
    report("connected")?;

    let mut buffer = nic.buffer(4)?;
    for number in 0..MESSAGES {
        if number % 1000 == 500 {
            // The peer has 30 s to settle, and then waits a minute for us to come back.
            vipl::suspend(TIMEOUT, Duration::from_secs(60))?;
            // A checkpoint tool would save the process here.
            report("suspended")?;
            vipl::resume()?;
        }
        buffer = vi.recv(buffer)?.into_buffer();
        assert_eq!(*buffer, number.to_le_bytes());
    }
    println!("{MESSAGES} messages came in order");
    if child.wait()?.success() { Ok(()) } else { Err("the sender failed".into()) }
}

fn send(nic: &Nic, mut vi: Vi, name: &str) -> Result<(), Box<dyn Error>> {
    vi.connect(&Address::new(nic.host(), name)?, TIMEOUT)?;
    for number in 0..MESSAGES {
        vi.send(nic.buffer_from(&number.to_le_bytes())?)?;
    }
    Ok(())
}

fn report(when: &str) -> std::io::Result<()> {
    // One is the listing's own.
    let files = std::fs::read_dir("/proc/self/fd")?.count() - 1;
    println!("{when}: {files} open files");
    Ok(())
}
