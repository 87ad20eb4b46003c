//! A new crate that depends on vipl, and sends a message to a second process.

use std::process::Command;
use std::time::Duration;

use vipl::{Address, Nic};

const PATIENCE: Duration = Duration::from_secs(30);

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let nic = Nic::open("nic0")?;
    let mut vi = nic.vi().create()?;
    if std::env::args().len() > 1 {
        vi.connect(&Address::new(nic.host(), "greeter")?, PATIENCE)?;
        vi.send(nic.buffer_from(b"hello")?)?;
        return Ok(());
    }
    let listener = nic.listen("greeter")?;
    let mut client = Command::new(std::env::current_exe()?).arg("client").spawn()?;
    listener.wait(PATIENCE)?.accept(&vi)?;
    println!("the server got {}", String::from_utf8_lossy(vi.recv(nic.buffer(64)?)?.data()));
    assert!(client.wait()?.success());
    Ok(())
}
