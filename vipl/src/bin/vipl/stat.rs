//! `vipl stat`.

use std::time::Duration;

use serde_json::{Value, json};
use vipl::provider::{ProcessReport, RailReport, ViReport, process_reports};

use crate::{Result, table};

const NUMBERS: [&str; 7] =
    ["send_queue", "recv_queue", "sent", "bytes_sent", "received", "bytes_received", "errors"];

fn command_of(pid: u32) -> String {
    std::fs::read(format!("/proc/{pid}/comm"))
        .unwrap_or_default()
        .trim_ascii()
        .escape_ascii()
        .to_string()
}

fn or_null(text: &str) -> Value {
    Some(text).filter(|text| !text.is_empty()).into()
}

/// JSON has quotes of its own. The escapes stay, as the bytes need not be text.
fn unquoted(text: &str) -> &str {
    text.strip_prefix('"').and_then(|text| text.strip_suffix('"')).unwrap_or(text)
}

fn vi_to_json(report: &ViReport) -> Value {
    let [vi, state, reliability, transport, peer, note] = &report.text;
    let peer = peer.rsplit_once(" at ").map(|(discriminator, address)| {
        json!({"address": address, "discriminator": unquoted(discriminator)})
    });
    let mut object = json!({
        "vi": vi,
        "state": state,
        "reliability": reliability,
        "transport": or_null(transport),
        "peer": peer,
        "note": or_null(note),
    });
    for (name, number) in NUMBERS.into_iter().zip(report.numbers) {
        object[name] = number.into();
    }
    object["seconds_in_state"] = report.lasted.as_secs_f64().into();
    object["ended"] = or_null(&report.end);
    let rail = |RailReport { path, state, bytes_sent, bytes_received }: &RailReport| json!({"path": path, "state": state, "bytes_sent": bytes_sent, "bytes_received": bytes_received});
    object["rails"] = report.rails.iter().map(rail).collect();
    object
}

fn to_json(process: &ProcessReport) -> Value {
    json!({
        "pid": process.pid,
        "command": command_of(process.pid),
        "answered": process.answered,
        "nic": or_null(&process.nic),
        "address": or_null(&process.host),
        "job": or_null(&process.job),
        "waiting": process.waiting.iter().map(|text| unquoted(text)).collect::<Value>(),
        "vis": process.vis.iter().map(vi_to_json).collect::<Value>(),
        "port_failure": or_null(&process.port_failure),
        "key_fingerprint": or_null(&process.key),
    })
}

pub fn run(pids: &[u32], as_json: bool) -> Result<()> {
    let processes = process_reports(|pid| pids.is_empty() || pids.contains(&pid))
        .map_err(|error| format!("cannot list the sockets in /proc/net/unix: {error}"))?;
    if as_json {
        table::json(&processes.iter().map(to_json).collect())?;
    } else if processes.is_empty() && pids.is_empty() {
        table::line(
            "None of your processes on this host has a NIC open. A suspended one does not show.\n\
             For another user's, run `sudo -u USER vipl stat`.",
        )?;
    } else {
        processes.iter().try_for_each(print)?;
    }
    match pids.iter().find(|&&pid| !processes.iter().any(|process| process.pid == pid)) {
        Some(pid) => {
            Err(format!("process {pid} is not yours, has no NIC open, or is suspended").into())
        }
        None => Ok(()),
    }
}

/// As one word, so that the columns still split at spaces.
fn briefly(time: Duration) -> String {
    match time.as_secs() {
        ..10 => format!("{:.1}s", time.as_secs_f64()),
        seconds @ 10..120 => format!("{seconds}s"),
        seconds @ 120..7200 => format!("{}m", seconds / 60),
        seconds => format!("{}h", seconds / 3600),
    }
}

fn print(process: &ProcessReport) -> std::io::Result<()> {
    let name = format!("process {} ({})", process.pid, command_of(process.pid));
    if !process.answered {
        return table::line(format!(
            "{name} does not answer; it may be stopped, or out of file descriptors"
        ));
    }
    let job = match process.job.as_str() {
        "" => "no job".into(),
        job => format!("job \"{job}\""),
    };
    let key = if process.key.is_empty() { String::new() } else { format!(", key {}", process.key) };
    table::line(format!("{name} on {}, {}, {job}{key}", process.nic, process.host))?;
    if !process.port_failure.is_empty() {
        table::line(format!("  other hosts cannot connect: {}", process.port_failure))?;
    }
    process
        .waiting
        .iter()
        .try_for_each(|discriminator| table::line(format!("  waiting on {discriminator}")))?;
    let header = [
        "VI", "STATE", "LEVEL", "BY", "PEER", "SENDQ", "RECVQ", "SENT", "BYTES", "RECEIVED",
        "BYTES", "ERRORS", "NOTE", "FOR", "ENDED",
    ]
    .map(String::from);
    let rows = process.vis.iter().map(|ViReport { text, numbers, lasted, end, .. }| {
        let mut cells = text[..5]
            .iter()
            .cloned()
            .chain(numbers.iter().map(u64::to_string))
            .chain([text[5].clone(), briefly(*lasted), end.clone()]);
        std::array::from_fn(|_| {
            cells.next().filter(|cell| !cell.is_empty()).unwrap_or_else(|| "-".into())
        })
    });
    table::rows((!process.vis.is_empty()).then_some(header).into_iter().chain(rows))?;
    let rails: Vec<_> = process.vis.iter().flat_map(rail_rows).collect();
    let header = ["VI", "RAIL", "STATE", "SENT", "RECEIVED"].map(String::from);
    table::rows((!rails.is_empty()).then_some(header).into_iter().chain(rails))
}

fn rail_rows(vi: &ViReport) -> impl Iterator<Item = [String; 5]> {
    vi.rails.iter().map(|RailReport { path, state, bytes_sent, bytes_received }| {
        [
            vi.text[0].clone(),
            path.clone(),
            state.clone(),
            bytes_sent.to_string(),
            bytes_received.to_string(),
        ]
    })
}
