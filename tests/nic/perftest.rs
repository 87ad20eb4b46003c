//! The same work with perftest, which shows what the NIC itself can do.

use std::net::IpAddr;
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use vipl_tests::Peer;

/// A tool of perftest, and the size of its messages.
pub type Perftest = (&'static str, usize);

const PATIENCE: Duration = Duration::from_secs(20);

/// Runs it at both ends. The client calls `server`, and gets the figure.
pub fn measure(
    (tool, size): Perftest,
    device: &str,
    port: u16,
    server: Option<IpAddr>,
    peer: &Peer,
) -> String {
    let is_installed = Command::new(tool).arg("--version").output().is_ok();
    peer.tell(is_installed.into());
    if peer.hear() == 0 || !is_installed {
        return format!("no {tool}");
    }
    let (name, number) = device.split_once(':').unwrap_or((device, "1"));
    let mut command = Command::new("timeout");
    command.arg(PATIENCE.as_secs().to_string()).args([tool, "-F", "-d", name, "-i", number]);
    let count = ((64 << 20) / size).min(2000);
    command.args(["-p", &port.to_string(), "-s", &size.to_string(), "-n", &count.to_string()]);
    if let Ok(index) = std::env::var("VIPL_GID_INDEX") {
        command.args(["-x", &index]);
    }
    command.stderr(Stdio::null());
    let Some(server) = server else {
        let _ = command.output();
        return String::new();
    };
    command.arg(server.to_string());
    let began = Instant::now();
    // The client fails at once for as long as the server is not listening yet.
    while began.elapsed() < PATIENCE {
        let output = command.output().map(|output| output.stdout).unwrap_or_default();
        if let Some(figure) = figure(tool, size, &String::from_utf8_lossy(&output)) {
            return format!("{tool}: {figure}");
        }
        std::thread::sleep(Duration::from_millis(100));
    }
    format!("{tool} failed")
}

/// The row of results begins with the size. It has the median microseconds, or the mean MiB a second.
fn figure(tool: &str, size: usize, output: &str) -> Option<String> {
    let numbers =
        |line: &str| line.split_whitespace().map_while(|word| word.parse().ok()).collect();
    let row: Vec<f64> =
        output.lines().map(numbers).find(|row: &Vec<f64>| row.first() == Some(&(size as f64)))?;
    if tool.ends_with("_lat") {
        Some(format!("{:.2}µs", row.get(4)?))
    } else {
        Some(format!("{:.0} MB/s", row.get(3)? * 1.048_576))
    }
}
