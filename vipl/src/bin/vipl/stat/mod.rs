//! `vipl stat`.

mod json;
mod peers;
mod text;

use std::time::{Duration, Instant};

use vipl::provider::{ProcessReport, process_reports};

use crate::{Result, table};

pub fn run(pids: &[u32], as_json: bool) -> Result<()> {
    let mut processes = ask(|pid| pids.is_empty() || pids.contains(&pid))?;
    peers::note_stalls(&mut processes)?;
    if as_json {
        table::json(&processes.iter().map(json::of_process).collect())?;
    } else if processes.is_empty() && pids.is_empty() {
        table::line(
            "None of your processes on this host has a NIC open. A suspended one does not show.\n\
             For another user's, run `sudo -u USER vipl stat`.",
        )?;
    } else {
        for process in &processes {
            text::print(process)?;
        }
    }
    match pids.iter().find(|&&pid| !processes.iter().any(|process| process.pid == pid)) {
        Some(pid) => {
            Err(format!("process {pid} is not yours, has no NIC open, or is suspended").into())
        }
        None => Ok(()),
    }
}

/// Asks again for a moment while some process cannot get at all of its VIs.
fn ask(wanted: impl Fn(u32) -> bool) -> Result<Vec<ProcessReport>> {
    let began = Instant::now();
    loop {
        let processes = process_reports(&wanted)
            .map_err(|error| format!("cannot list the sockets in /proc/net/unix: {error}"))?;
        let is_whole = processes.iter().flat_map(|it| &it.device).all(|it| it.is_whole);
        if is_whole || began.elapsed() > Duration::from_millis(500) {
            return Ok(processes);
        }
        std::thread::sleep(Duration::from_millis(10));
    }
}

/// Makes any bytes safe to print.
fn escaped(bytes: impl AsRef<[u8]>) -> String {
    bytes.as_ref().escape_ascii().to_string()
}

fn command_of(pid: u32) -> String {
    escaped(std::fs::read(format!("/proc/{pid}/comm")).unwrap_or_default().trim_ascii())
}
