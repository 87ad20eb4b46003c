//! The output of `vipl stat --json`.

use serde_json::{Value, json};
use vipl::Stats;
use vipl::provider::{ProcessReport, ViReport};

use super::{command_of, escaped};

pub fn of_process(ProcessReport { pid, device }: &ProcessReport) -> Value {
    let device = device.as_ref();
    json!({
        "pid": pid,
        "command": command_of(*pid),
        "answered": device.is_some(),
        "complete": device.is_some_and(|it| it.is_whole),
        "nic": device.map(|it| &it.nic),
        "address": device.map(|it| it.host),
        "job": device.filter(|it| !it.job.is_empty()).map(|it| escaped(&it.job)),
        "waiting": device.iter().flat_map(|it| &it.waiting).map(escaped).collect::<Value>(),
        "stats": device.map(|it| of_stats(&it.stats)),
        "vis": device.iter().flat_map(|it| &it.vis).map(of_vi).collect::<Value>(),
        "port_failure": device.map(|it| &it.port_failure),
        "key_fingerprint": device.map(|it| &it.key),
    })
}

fn of_stats(stats: &Stats) -> Value {
    let mut object = json!(stats);
    let ended = stats.ended.iter().map(|(reason, count)| (reason.to_string(), *count));
    object["ended"] = ended.collect();
    object
}

fn of_vi(report: &ViReport) -> Value {
    let peer = report.peer.as_ref().map(|peer| {
        let discriminator = escaped(peer.discriminator());
        json!({"address": peer.host(), "discriminator": discriminator, "pid": report.peer_pid})
    });
    let stats = &report.stats;
    json!({
        "vi": report.vi,
        "state": report.state,
        "reliability": report.reliability,
        "transport": report.transport,
        "encrypted": report.is_encrypted,
        "peer": peer,
        "note": report.note,
        "send_queue": report.depths[0],
        "recv_queue": report.depths[1],
        "sends_in_flight": stats.sends_in_flight,
        "receives_posted": stats.receives_posted,
        "sent": stats.sent,
        "bytes_sent": stats.bytes_sent,
        "received": stats.received,
        "bytes_received": stats.bytes_received,
        "issued": stats.issued,
        "served": stats.served,
        "served_is_partial": stats.served_is_partial,
        "errors": stats.errors,
        "seconds_in_state": report.lasted.as_secs_f64(),
        "ended": report.end,
        "rails": report.rails,
    })
}
