//! Both ends of `vipl stat`. Each progress thread listens on an abstract socket, and answers its own
//! user with a memory file of text: a line for each VI, rail and discriminator, with tabs between
//! the fields. Bytes from peers are escaped before they are written.

use std::fmt::Write;
use std::io;
use std::sync::Arc;
use std::time::{Duration, Instant};

use crate::connect::id::new_id;
use crate::connect::manager::ConnectionManager;
use crate::link::Link;
use crate::os;
use crate::os::mapping::memory_file;
use crate::os::park::Deadline;
use crate::os::poller::{Poller, QUIET, READABLE, Token, Watched};
use crate::os::socket::{Socket, is_exhaustion};
use crate::provider::device::{Device, NicInfo};
use crate::provider::nic::vis_of;
use crate::provider::vi::{Vi, with_vi};
use crate::transport::RailReport;

fn prefix() -> String {
    format!("vipl/{}/stat/", os::user_id())
}

pub(super) struct StatPort {
    pub(super) token: Token,
    socket: Watched<Socket>,
    /// While the process is out of descriptors.
    paused_until: Deadline,
}

impl StatPort {
    pub(super) fn open(poller: &Arc<Poller>) -> io::Result<Self> {
        // Processes in different PID namespaces may have the same id.
        let name =
            format!("{}{}/{:x}", prefix(), std::process::id(), u64::from_ne_bytes(os::random()?));
        let token = new_id();
        Ok(Self {
            token,
            socket: Watched::new(Socket::listen_local(&name)?, poller, token)?,
            paused_until: None,
        })
    }

    pub(super) fn handle_timeout(&mut self, now: Instant) -> Deadline {
        if self.paused_until.take_if(|until| now >= *until).is_some() {
            self.socket.watch(READABLE);
        }
        self.paused_until
    }

    pub(super) fn answer(&mut self, device: &Arc<Device>, manager: &ConnectionManager) {
        match self.socket.accept() {
            Ok(asker) if asker.is_own_user() => {
                let text = describe(device, manager);
                if let Ok(file) = memory_file(c"vipl-stat", text.len())
                    && rustix::io::pwrite(&file, text.as_bytes(), 0).is_ok()
                {
                    let _ = asker.send_with(&[0], &file);
                }
            }
            Err(error) if is_exhaustion(&error) => {
                self.socket.watch(QUIET);
                self.paused_until = Some(Instant::now() + Duration::from_millis(200));
            }
            _ => {}
        }
    }
}

fn describe(device: &Arc<Device>, manager: &ConnectionManager) -> String {
    let config = device.config.lock().clone();
    let (info, job) = (NicInfo::of(&config), config.settings.job.as_bytes().escape_ascii());
    let key = manager.key_fingerprint().unwrap_or_default();
    let mut text = format!("nic\t{}\t{}\t{job}\t{key}\n", info.name, info.host);
    if let Some(why) = manager.port_failure() {
        let _ = writeln!(text, "port\t{}", why.to_string().escape_debug());
    }
    for discriminator in manager.waited_on() {
        let _ = writeln!(text, "waiting\t{discriminator}");
    }
    for vi in vis_of(device) {
        text.extend(with_vi(vi, |vi| describe_vi(vi, manager)));
    }
    text
}

fn describe_vi(vi: &mut Vi, manager: &ConnectionManager) -> String {
    let (info, counters) = (vi.info(), vi.endpoint.counters);
    let (transport, peer) = info
        .connection
        .map(|(transport, peer)| (transport.to_string(), peer.to_string()))
        .unwrap_or_default();
    let is_disconnecting = vi.connection.is_disconnecting();
    let note = match vi.connection.link() {
        Some(link) if link.absence().is_some() => "the peer is suspended",
        Some(link) if link.is_revoking() => "the peer is in the middle of a direct copy",
        Some(link) if link.awaits_receive() => "a message waits for a receive",
        _ if is_disconnecting => "disconnecting",
        Some(_) if vi.endpoint.send.unfinished() != 0 => "sends wait for the peer",
        _ => "",
    };
    let attempt = vi.connection.attempt().and_then(|attempt| manager.describe_attempt(attempt.id));
    let (peer, note) = attempt.unwrap_or((peer, note));
    let [send, recv] = info.depths.map(|depth| depth as u64);
    let numbers = [
        send,
        recv,
        counters.sent,
        counters.bytes_sent,
        counters.received,
        counters.bytes_received,
        counters.errors,
    ];
    let numbers = numbers.map(|number| number.to_string()).join("\t");
    let (lasted, end) =
        (vi.since.elapsed().as_millis(), vi.end.map(|end| end.to_string()).unwrap_or_default());
    let mut text = format!(
        "vi\t{}\t{:?}\t{:?}\t{transport}\t{peer}\t{note}\t{numbers}\t{lasted}\t{end}\n",
        vi.handle, info.state, info.attributes.reliability
    );
    for rail in
        vi.connection.link().and_then(Link::pipe).map(|pipe| pipe.rails()).unwrap_or_default()
    {
        let RailReport { path, state, bytes_sent, bytes_received } = rail;
        let _ = writeln!(text, "rail\t{path}\t{state}\t{bytes_sent}\t{bytes_received}");
    }
    text
}

/// One device of a running process.
#[derive(Debug, Default)]
pub struct ProcessReport {
    /// The process id, as the process itself knows it.
    pub pid: u32,
    /// False if it did not answer, as when it is stopped.
    pub answered: bool,
    /// The device's name.
    pub nic: String,
    /// Its host address.
    pub host: String,
    /// Its `VIPL_JOB`, escaped.
    pub job: String,
    /// The fingerprint of its key, if it has needed one.
    pub key: String,
    /// Why other hosts cannot connect, though it has waited for them.
    pub port_failure: String,
    /// The discriminators being waited on, escaped and quoted.
    pub waiting: Vec<String>,
    /// Its VIs.
    pub vis: Vec<ViReport>,
}

/// One VI of a running process.
#[derive(Debug)]
pub struct ViReport {
    /// Its number, state, reliability, transport and peer, and what it is held up by.
    pub text: [String; 6],
    /// Its send and receive queue depths, messages and bytes sent, the same received, and errors.
    pub numbers: [u64; 7],
    /// How long it has been in its state.
    pub lasted: Duration,
    /// Why its last connection ended, if it has started no other since.
    pub end: String,
    /// Its paths, if it may have several.
    pub rails: Vec<RailReport>,
}

/// Asks those of the user's processes in this network namespace that `wanted` picks by id.
pub fn process_reports(wanted: impl Fn(u32) -> bool) -> io::Result<Vec<ProcessReport>> {
    let (sockets, prefix) = (std::fs::read("/proc/net/unix")?, format!("@{}", prefix()));
    let sockets = String::from_utf8_lossy(&sockets);
    let pid_of = |name: &str| name.strip_prefix(&prefix)?.split('/').next()?.parse().ok();
    let names: std::collections::BTreeSet<_> = sockets
        .lines()
        .filter_map(|line| line.split(' ').next_back())
        .filter_map(|name| Some((pid_of(name).filter(|&pid| wanted(pid))?, name)))
        .collect();
    let deadline = Instant::now() + Duration::from_secs(2);
    let mut reports = Vec::new();
    // Each batch is asked at once, so that stopped processes do not add up.
    for batch in names.into_iter().collect::<Vec<_>>().chunks(256) {
        let asked: Vec<_> = batch
            .iter()
            .filter_map(|&(pid, name)| {
                Some((pid, Socket::connect_local(&name[1..]).ok().filter(Socket::is_own_user)?))
            })
            .collect();
        for (pid, socket) in asked {
            socket.await_input(
                deadline.saturating_duration_since(Instant::now()).as_millis().max(20) as u16,
            );
            reports.push(ProcessReport {
                pid,
                ..read_answer(&socket).map(|text| parse(&text)).unwrap_or_default()
            });
        }
    }
    Ok(reports)
}

fn read_answer(socket: &Socket) -> Option<String> {
    let file = socket.receive_with(&mut [0]).ok()?.1?;
    io::read_to_string(std::fs::File::from(
        std::os::fd::AsFd::as_fd(&file).try_clone_to_owned().ok()?,
    ))
    .ok()
}

fn parse(text: &str) -> ProcessReport {
    let mut report = ProcessReport { answered: true, ..ProcessReport::default() };
    for line in text.lines() {
        match line.split('\t').collect::<Vec<_>>()[..] {
            ["nic", nic, host, job, key] => {
                (report.nic, report.host, report.job) = (nic.into(), host.into(), job.into());
                report.key = key.into();
            }
            ["port", why] => report.port_failure = why.into(),
            ["waiting", discriminator] => report.waiting.push(discriminator.into()),
            ["vi", ref fields @ ..] if fields.len() == 15 => report.vis.push(ViReport {
                text: std::array::from_fn(|index| fields[index].into()),
                numbers: std::array::from_fn(|index| fields[6 + index].parse().unwrap_or_default()),
                lasted: Duration::from_millis(fields[13].parse().unwrap_or_default()),
                end: fields[14].into(),
                rails: Vec::new(),
            }),
            ["rail", path, state, sent, received] => {
                let [bytes_sent, bytes_received] =
                    [sent, received].map(|it| it.parse().unwrap_or_default());
                let rail = RailReport {
                    path: path.into(),
                    state: state.into(),
                    bytes_sent,
                    bytes_received,
                };
                report.vis.last_mut().into_iter().for_each(|vi| vi.rails.push(rail.clone()));
            }
            _ => {}
        }
    }
    report
}
