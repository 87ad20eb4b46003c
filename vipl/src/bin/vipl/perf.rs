//! The measuring end of `vipl ping` and `vipl perf`.

use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use clap::{Args, ValueEnum};
use hdrhistogram::Histogram;
use indicatif::{ProgressBar, ProgressStyle};
use serde_json::{Value, json};
use vipl::limits::MAX_TRANSFER_SIZE;
use vipl::{Address, Nic, WorkQueue};

use crate::plan::{Operation, Plan};
use crate::session::Session;
use crate::{Result, interrupt, responder, table};

#[derive(Args)]
struct Ends {
    /// The host where `--listen` runs. Without it, a peer process is started on this host
    #[arg(conflicts_with = "listen")]
    host: Option<String>,
    /// Be the other end, for both ping and perf. It serves one peer at a time, with that peer's options
    #[arg(short, long)]
    listen: bool,
    /// With --listen: exit after one peer
    #[arg(long, requires = "listen")]
    once: bool,
    /// The NIC to open, as `vipl info` lists them [default: nic0, or lo for a peer of our own]
    #[arg(short, long)]
    device: Option<String>,
    /// The discriminator, to keep several pairs apart
    #[arg(long, default_value = "vipl-perf")]
    name: String,
    /// Sleep in Wait calls at both ends, and do not poll
    #[arg(short, long)]
    blocking: bool,
    /// Seconds for each figure
    #[arg(short, long, default_value = "0.3", value_name = "SECONDS", value_parser = seconds)]
    time: Duration,
    /// With --listen: exit after one peer, or when this parent process ends
    #[arg(long, hide = true)]
    parent: Option<u32>,
}

#[derive(Args)]
#[command(after_help = "Examples:
  vipl ping             between two processes on this host
  vipl ping --listen    on node1, and then
  vipl ping node1       on another host")]
pub struct Ping {
    #[command(flatten)]
    ends: Ends,
}

#[derive(Args)]
#[command(after_help = "Examples:
  vipl perf --op write --sizes 8,1m    between two processes on this host
  vipl perf --listen                   on node1, and then
  vipl perf node1 --blocking --check   on another host")]
pub struct Perf {
    #[command(flatten)]
    ends: Ends,
    /// What to measure. Latency is half a round trip, or a whole one for a read
    #[arg(short, long, value_enum, default_value = "send")]
    op: Operation,
    /// Sizes in bytes, such as 8,4k,1m. A write has at least 8
    #[arg(short, long, value_delimiter = ',', value_parser = size, default_value = "8,64,512,4k,32k,256k,1m")]
    sizes: Vec<usize>,
    /// Fill the transfers with a pattern and check it, which costs time
    #[arg(short, long)]
    check: bool,
}

fn seconds(text: &str) -> std::result::Result<Duration, String> {
    let seconds = text.parse().ok().filter(|seconds| (0.001..=86_400.0).contains(seconds));
    seconds
        .map(Duration::from_secs_f64)
        .ok_or_else(|| "expected a number of seconds from 0.001 to 86400".into())
}

fn size(text: &str) -> std::result::Result<usize, String> {
    let text = text.trim().to_ascii_lowercase();
    let (digits, unit) =
        text.split_at(text.find(|c: char| !c.is_ascii_digit()).unwrap_or(text.len()));
    let unit = match unit.trim() {
        "" | "b" => Some(1),
        "k" | "kb" | "kib" => Some(1 << 10),
        "m" | "mb" | "mib" => Some(1 << 20),
        _ => None,
    };
    let bytes = unit
        .and_then(|unit| digits.parse::<usize>().ok()?.checked_mul(unit))
        .filter(|&bytes| bytes <= MAX_TRANSFER_SIZE);
    bytes.ok_or_else(|| {
        format!("expected a size such as 8, 4k or 1m, of at most {}m", MAX_TRANSFER_SIZE >> 20)
    })
}

/// A peer of our own needs no port that other hosts can reach, unless the settings ask for a device.
fn loopback_will_do() -> bool {
    let setting = |name| std::env::var(name).unwrap_or_default().to_ascii_lowercase();
    let transports = setting("VIPL_TRANSPORTS");
    let names_fabric = transports.contains("verbs") || transports.contains("ofi");
    setting("VIPL_DEVICE").trim().is_empty() && (transports.contains("shm") || !names_fabric)
}

/// A peer process of our own.
struct OwnPeer(Child);

impl Drop for OwnPeer {
    fn drop(&mut self) {
        let _ = (self.0.kill(), self.0.wait());
    }
}

struct Initiator {
    // Dropped before the session, so that the peer is killed before it can report a lost connection.
    _peer: Option<OwnPeer>,
    session: Session,
    plan: Plan,
    time: Duration,
    bar: ProgressBar,
}

impl Ends {
    /// `None` if this process was the listening end.
    fn connect(&self, operation: Operation, figures: usize) -> Result<Option<Initiator>> {
        interrupt::catch()?;
        let is_alone = self.host.is_none() && !self.listen && loopback_will_do();
        let device = self.device.as_deref().unwrap_or(if is_alone { "lo" } else { "nic0" });
        let nic = Nic::open(device)?;
        if self.listen {
            responder::serve(&nic, &self.name, self.once, self.parent)?;
            return Ok(None);
        }
        let (session, pid) = (Session::new(&nic)?, std::process::id().to_string());
        let (mut peer, address) = match &self.host {
            Some(host) => (None, Address::new(nic.resolve(host)?, &self.name)?),
            None => {
                let name = format!("vipl-own-{pid}");
                let arguments =
                    ["ping", "--listen", "--device", device, "--name", &name, "--parent", &pid];
                let child = Command::new(std::env::current_exe()?)
                    .args(arguments)
                    .stdin(Stdio::null())
                    .spawn()?;
                (Some(OwnPeer(child)), Address::new(nic.host(), name)?)
            }
        };
        while let Err(error) = session.connect(&address) {
            interrupt::check()?;
            let is_starting =
                peer.as_mut().is_some_and(|peer| matches!(peer.0.try_wait(), Ok(None)));
            match error.kind() {
                vipl::ErrorKind::NoMatch if is_starting => {}
                vipl::ErrorKind::NoMatch if peer.is_none() => {
                    return Err(format!("{error}. Is `vipl ping --listen` running there?").into());
                }
                _ => return Err(error.into()),
            }
        }
        let plan = Plan {
            operation,
            stream: false,
            blocking: self.blocking,
            check: true,
            size: 8,
            first: 1,
            count: 0,
        };
        let bar = ProgressBar::new(figures as u64 * 100)
            .with_style(ProgressStyle::with_template("{msg:20} {wide_bar} {percent:>3}%")?);
        Ok(Some(Initiator { _peer: peer, session, plan, time: self.time, bar }))
    }
}

/// Minimum, median, 99th and 99.9th percentile, in microseconds.
struct Latency([f64; 4]);

impl Latency {
    fn to_json(&self) -> Value {
        json!({"min": self.0[0], "median": self.0[1], "p99": self.0[2], "p99.9": self.0[3]})
    }
}

impl Initiator {
    /// Runs one round, and says how long it took. The two ends trade its plan before and after it.
    fn round(&mut self, count: u64, times: &mut Histogram<u64>) -> Result<Duration> {
        self.plan = Plan { first: self.plan.numbers().end, count, ..self.plan };
        let (session, plan) = (&mut self.session, &self.plan);
        let hear = |session: &mut Session| -> Result<Plan> {
            Ok(session.hear()?.ok_or("the other end has gone; see what it printed")?)
        };
        session.prepare(plan)?;
        session.tell(plan)?;
        hear(session)?;
        let started = Instant::now();
        let expected = if plan.operation == Operation::Read { Some(plan.first) } else { None };
        if plan.stream {
            for number in plan.numbers() {
                if number - plan.first >= plan.window() {
                    session.reap(plan, WorkQueue::Send, expected)?;
                }
                session.post(plan, number)?;
            }
            for _ in 0..plan.window().min(count) {
                session.reap(plan, WorkQueue::Send, expected)?;
            }
        } else {
            let mut before = started;
            for number in plan.numbers() {
                session.post(plan, number)?;
                session.reap(plan, WorkQueue::Send, expected)?;
                match plan.operation {
                    Operation::Send => {
                        session.post_recv(plan)?;
                        session.reap(plan, WorkQueue::Recv, Some(number))?;
                    }
                    Operation::Write => session.watch(plan, number)?,
                    Operation::Read => {}
                }
                let now = Instant::now();
                times.saturating_record((now - before).as_nanos() as u64);
                before = now;
            }
        }
        if plan.operation == Operation::Read || (plan.operation == Operation::Write && plan.stream)
        {
            session.tell(plan)?;
        }
        hear(session)?;
        Ok(started.elapsed())
    }

    /// Gives the time of each transfer, and transfers per second.
    fn measure(&mut self, size: usize, stream: bool, check: bool) -> Result<(Histogram<u64>, f64)> {
        self.plan = Plan { size, stream, check, ..self.plan };
        self.bar.set_message(format!("{size} B {}", if stream { "bandwidth" } else { "latency" }));
        let (mut times, start) = (Histogram::new_with_max(60_000_000_000, 3)?, self.bar.position());
        // The rounds that find out how many transfers fill a twentieth of the time are the warm-up.
        let mut count = 2;
        while self.round(count, &mut times)? < self.time.min(Duration::from_secs(1)) / 20 {
            count *= 2;
        }
        times.reset();
        let (mut spent, mut done) = (Duration::ZERO, 0);
        while spent < self.time {
            spent += self.round(count, &mut times)?;
            done += count;
            self.bar
                .set_position(start + (spent.div_duration_f64(self.time).min(1.0) * 100.0) as u64);
        }
        Ok((times, done as f64 / spent.as_secs_f64()))
    }

    fn latency(&mut self, size: usize, check: bool) -> Result<Latency> {
        let (times, _) = self.measure(size, false, check)?;
        let per_microsecond = if self.plan.operation == Operation::Read { 1000.0 } else { 2000.0 };
        Ok(Latency(
            [0.0, 0.5, 0.99, 0.999]
                .map(|quantile| times.value_at_quantile(quantile) as f64 / per_microsecond),
        ))
    }

    fn transport(&self) -> String {
        self.session.vi.transport().map_or_else(String::new, |transport| transport.to_string())
    }
}

impl Drop for Initiator {
    fn drop(&mut self) {
        self.bar.finish_and_clear();
    }
}

impl Ping {
    pub fn run(&self, as_json: bool) -> Result<()> {
        const LARGE: usize = 1 << 20;
        let Some(mut initiator) = self.ends.connect(Operation::Send, 3)? else { return Ok(()) };
        let latency = initiator.latency(8, true)?;
        // Checked first, and then timed without the cost of that.
        initiator.measure(LARGE, true, true)?;
        let bandwidth = initiator.measure(LARGE, true, false)?.1 * LARGE as f64 / 1e9;
        let (transport, is_encrypted) =
            (initiator.transport(), initiator.session.vi.is_encrypted());
        let peer = initiator.session.vi.peer().map(|it| it.host().to_string()).unwrap_or_default();
        drop(initiator);
        if as_json {
            return Ok(table::json(&json!({
                "peer": peer,
                "transport": transport,
                "encrypted": is_encrypted,
                "data": "intact",
                "latency_us": latency.to_json(),
                "bandwidth_gb_per_s": bandwidth,
            }))?);
        }
        let [min, median, p99, _] = latency.0;
        let encrypted = if is_encrypted { "yes" } else { "no" };
        Ok(table::line(format!(
            "peer       {peer}\ntransport  {transport}\ndata       intact\nencrypted  {encrypted}\n\
             latency    {median:.2} us one way, for 8 bytes (minimum {min:.2}, 99th percentile {p99:.2})\n\
             bandwidth  {bandwidth:.2} GB/s, in messages of 1 MiB"
        ))?)
    }
}

impl Perf {
    pub fn run(&self, as_json: bool) -> Result<()> {
        if self.op == Operation::Write && self.sizes.iter().any(|&size| size < 8) {
            clap::Error::raw(
                clap::error::ErrorKind::ValueValidation,
                "a write has at least 8 bytes, since its target watches the last word\n",
            )
            .exit();
        }
        let Some(mut initiator) = self.ends.connect(self.op, 2 * self.sizes.len())? else {
            return Ok(());
        };
        let (transport, bar) = (initiator.transport(), initiator.bar.clone());
        let is_encrypted = initiator.session.vi.is_encrypted();
        let operation = self.op.to_possible_value().expect("none is hidden").get_name().to_owned();
        let print = |text: String| if as_json { Ok(()) } else { bar.suspend(|| table::line(text)) };
        print(format!(
            "{operation} by {transport}, {}{}{}",
            if is_encrypted { "encrypted, " } else { "" },
            if self.ends.blocking { "blocking" } else { "polling" },
            if self.check { ", checked" } else { "" }
        ))?;
        print(
            ["bytes", "min us", "median us", "99% us", "99.9% us", "GB/s", "per second"]
                .map(|title| format!("{title:>11}"))
                .concat(),
        )?;
        let mut rows = Vec::new();
        let mut measure_size = |size| -> Result<()> {
            let latency = initiator.latency(size, self.check)?;
            let (_, rate) = initiator.measure(size, true, self.check)?;
            let bandwidth = rate * size as f64 / 1e9;
            rows.push(json!({
                "bytes": size,
                "latency_us": latency.to_json(),
                "bandwidth_gb_per_s": bandwidth,
                "per_second": rate.round(),
            }));
            let times = latency.0.map(|time| format!("{time:>11.2}")).concat();
            Ok(print(format!("{size:>11}{times}{bandwidth:>11.3}{rate:>11.0}"))?)
        };
        // After a failure, the JSON still has the sizes that were measured.
        let swept = self.sizes.iter().try_for_each(|&size| measure_size(size));
        drop(initiator);
        if as_json {
            table::json(&json!({
                "operation": operation,
                "transport": transport,
                "encrypted": is_encrypted,
                "blocking": self.ends.blocking,
                "checked": self.check,
                "complete": swept.is_ok(),
                "sizes": rows,
            }))?;
        }
        swept
    }
}
