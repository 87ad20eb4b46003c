//! The tables of `vipl stat`.

use std::fmt::Display;
use std::io;
use std::time::Duration;

use vipl::RdmaStats;
use vipl::provider::{DeviceReport, ProcessReport, ViReport};

use super::{command_of, escaped};
use crate::table;

pub fn print(ProcessReport { pid, device }: &ProcessReport) -> io::Result<()> {
    let name = format!("process {pid} ({})", command_of(*pid));
    let Some(device) = device else {
        return table::line(format!(
            "{name} does not answer; it may be stopped, out of file descriptors, or of another release"
        ));
    };
    print_summary(&name, device)?;
    let header = [
        "VI", "STATE", "LEVEL", "BY", "PEER", "PID", "SENDQ", "RECVQ", "SENT", "BYTES", "RECEIVED",
        "BYTES", "ERRORS", "NOTE", "FOR", "ENDED",
    ];
    print_table(header, device.vis.iter().map(vi_row).collect())?;
    let header = ["VI", "RDMA", "WRITES", "BYTES", "READS", "BYTES", "ATOMICS"];
    print_table(header, device.vis.iter().flat_map(rdma_rows).collect())?;
    let header = ["VI", "RAIL", "STATE", "SENT", "RECEIVED"];
    print_table(header, device.vis.iter().flat_map(rail_rows).collect())
}

fn print_summary(name: &str, device: &DeviceReport) -> io::Result<()> {
    let DeviceReport { nic, host, stats, .. } = device;
    let job = match device.job.as_str() {
        "" => "no job".into(),
        job => format!("job \"{}\"", escaped(job)),
    };
    let key = device.key.as_ref().map(|key| format!(", key {key}")).unwrap_or_default();
    table::line(format!("{name} on {nic}, {host}, {job}{key}"))?;
    if let Some(why) = &device.port_failure {
        table::line(format!("  other hosts cannot connect: {}", why.escape_debug()))?;
    }
    for discriminator in &device.waiting {
        table::line(format!("  waiting on \"{}\"", escaped(discriminator)))?;
    }
    table::line(format!(
        "  connected: {}, sends in flight: {}, receives posted: {}, registered bytes: {}",
        stats.connected, stats.sends_in_flight, stats.receives_posted, stats.registered_bytes
    ))?;
    for (reason, count) in &stats.ended {
        table::line(format!("  {count} ended, as {reason}"))?;
    }
    if !device.is_whole {
        table::line("  some VIs are missing from these counts, as calls of the program hold them")?;
    }
    if stats.served_is_partial {
        table::line("  RDMA that a device serves alone is counted only by the peer")?;
    }
    Ok(())
}

/// Prints nothing if there are no rows.
fn print_table<const N: usize>(header: [&str; N], mut rows: Vec<[String; N]>) -> io::Result<()> {
    if !rows.is_empty() {
        rows.insert(0, header.map(String::from));
    }
    table::rows(rows)
}

fn or_dash(cell: &Option<impl Display>) -> String {
    cell.as_ref().map_or("-".into(), ToString::to_string)
}

fn vi_row(report: &ViReport) -> [String; 16] {
    [
        report.vi.clone(),
        or_dash(&report.state),
        or_dash(&report.reliability),
        or_dash(&report.transport) + if report.is_encrypted { "+aes" } else { "" },
        or_dash(&report.peer),
        or_dash(&report.peer_pid),
        report.depths[0].to_string(),
        report.depths[1].to_string(),
        report.stats.sent.to_string(),
        report.stats.bytes_sent.to_string(),
        report.stats.received.to_string(),
        report.stats.bytes_received.to_string(),
        report.stats.errors.to_string(),
        or_dash(&report.note),
        briefly(report.lasted),
        or_dash(&report.end),
    ]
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

/// A row for each direction that has had RDMA.
fn rdma_rows(report: &ViReport) -> Vec<[String; 7]> {
    let mut rows = Vec::new();
    for (direction, rdma) in [("issued", report.stats.issued), ("served", report.stats.served)] {
        if rdma != RdmaStats::default() {
            let cells: [&dyn Display; 7] = [
                &report.vi,
                &direction,
                &rdma.writes,
                &rdma.bytes_written,
                &rdma.reads,
                &rdma.bytes_read,
                &rdma.atomics,
            ];
            rows.push(cells.map(ToString::to_string));
        }
    }
    rows
}

fn rail_rows(report: &ViReport) -> impl Iterator<Item = [String; 5]> {
    report.rails.iter().map(|rail| {
        let cells: [&dyn Display; 5] =
            [&report.vi, &rail.path, &rail.state, &rail.bytes_sent, &rail.bytes_received];
        cells.map(ToString::to_string)
    })
}
