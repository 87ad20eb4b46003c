//! A server that adds up the numbers of many clients, with one small pool of buffers for all.
//!
//! `cargo run --bin srq-server` listens, and starts a second copy of itself to play the clients.

use std::collections::HashMap;
use std::error::Error;
use std::process::Command;
use std::sync::mpsc::channel;
use std::thread;
use std::time::Duration;

use vipl::{Address, ErrorCode, Nic, Request, Srq, Vi, ViId};

const CLIENTS: usize = 100;
const BATCH: usize = 8;
const MOST_BUFFERS: usize = 32;

enum Event {
    Request(Request),
    Message(ViId),
    Gone(ViId),
    LowWater,
}

fn main() -> Result<(), Box<dyn Error>> {
    let nic = Nic::new()?;
    match std::env::args().nth(1) {
        None => serve(&nic),
        Some(name) => play_clients(&nic, &name),
    }
}

fn serve(nic: &Nic) -> Result<(), Box<dyn Error>> {
    let name = format!("sums-{}", std::process::id());
    let (srq, cq, listener) = (nic.srq()?, nic.cq()?, nic.listen(&name)?);
    let builder = nic.vi().srq(&srq).recv_cq(&cq);

    let (sender, events) = channel();
    let [requests, messages, losses] = [(); 3].map(|()| sender.clone());
    thread::spawn(move || {
        while let Ok(request) = listener.wait(None) {
            _ = requests.send(Event::Request(request));
        }
    });
    thread::spawn(move || {
        while let Ok(entry) = cq.wait(None) {
            _ = messages.send(Event::Message(entry.vi));
        }
    });
    // These VIs have no receives of their own to flush, so this is how we hear that one has ended.
    nic.on_error(move |event| {
        if event.code == ErrorCode::ConnectionLost {
            _ = losses.send(Event::Gone(event.vi));
        }
    })?;
    sender.send(Event::LowWater)?;

    let mut child = Command::new(std::env::current_exe()?).arg(&name).spawn()?;
    let (mut clients, mut buffers, mut served, mut sum) = (HashMap::new(), 0, 0, 0);
    while served < CLIENTS {
        match events.recv_timeout(Duration::from_secs(30))? {
            Event::Request(request) => {
                let vi = builder.create()?;
                request.accept(&vi)?;
                clients.insert(vi.id(), vi);
            }
            Event::Message(id) => sum += clients.get(&id).map_or(Ok(0), |vi| drain(vi, &srq))?,
            Event::Gone(id) => {
                // Dropping the VI would free what it has drawn, so that goes back to the pool first.
                sum += clients.remove(&id).map_or(Ok(0), |vi| drain(&vi, &srq))?;
                served += 1;
            }
            Event::LowWater if buffers < MOST_BUFFERS => {
                for _ in 0..BATCH {
                    srq.post(nic.buffer(8)?)?;
                }
                buffers += BATCH;
                let sender = sender.clone();
                srq.notify_below(BATCH / 2, move || _ = sender.send(Event::LowWater))?;
            }
            // The pool is as large as it may be. Messages now wait their turn for a buffer.
            Event::LowWater => {}
        }
    }
    println!("{served} clients sent a sum of {sum} through {buffers} buffers");
    if child.wait()?.success() { Ok(()) } else { Err("the clients failed".into()) }
}

/// Adds up what has come on one VI, and returns the buffers to the pool.
fn drain(vi: &Vi, srq: &Srq) -> vipl::Result<u64> {
    let mut sum = 0;
    while let Some(message) = vi.poll_recv() {
        sum += message.data().try_into().map_or(0, u64::from_le_bytes);
        srq.post(message.into_buffer())?;
    }
    Ok(sum)
}

fn play_clients(nic: &Nic, name: &str) -> Result<(), Box<dyn Error>> {
    let (server, mut vis) = (Address::new(nic.host(), name)?, Vec::new());
    for _ in 0..CLIENTS {
        let vi = nic.vi().create()?;
        vi.connect(&server, Duration::from_secs(30))?;
        vis.push(vi);
    }
    for number in 1..=10_u64 {
        for vi in &mut vis {
            vi.send(nic.buffer_from(&number.to_le_bytes())?)?;
        }
    }
    Ok(())
}
