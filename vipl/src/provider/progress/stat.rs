//! Both ends of `vipl stat`. Each progress thread listens on an abstract socket, and answers its own
//! user with a memory file that holds a [`DeviceReport`].

use std::collections::BTreeSet;
use std::fs::File;
use std::io::{self, Read};
use std::os::fd::AsFd;
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::report::{DeviceReport, describe};
use crate::connect::id::new_id;
use crate::connect::manager::ConnectionManager;
use crate::os;
use crate::os::mapping::memory_file;
use crate::os::park::Deadline;
use crate::os::poller::{Poller, QUIET, READABLE, Token, Watched};
use crate::os::socket::{Socket, is_exhaustion};
use crate::provider::device::Device;

fn prefix() -> String {
    format!("vipl/{}/stat/", os::user_id())
}

pub(super) struct StatPort {
    pub(super) token: Token,
    socket: Watched<Socket>,
    /// While the process is out of fds.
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
                if let Ok(bytes) = postcard::to_allocvec(&describe(device, manager))
                    && let Ok(file) = memory_file(c"vipl-stat", bytes.len())
                    && rustix::io::pwrite(&file, &bytes, 0) == Ok(bytes.len())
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

/// One device of a running process.
#[derive(Debug)]
pub struct ProcessReport {
    /// The process id, as the process itself knows it.
    pub pid: u32,
    /// `None` if it did not answer, as when it is stopped.
    pub device: Option<DeviceReport>,
}

/// Asks those of the user's processes in this network namespace that `wanted` picks by id.
pub fn process_reports(wanted: impl Fn(u32) -> bool) -> io::Result<Vec<ProcessReport>> {
    let (table, prefix) = (std::fs::read("/proc/net/unix")?, prefix());
    let table = String::from_utf8_lossy(&table);
    let pid_in = |name: &str| name.strip_prefix(&prefix)?.split('/').next()?.parse().ok();
    let mut names = BTreeSet::new();
    for line in table.lines() {
        if let Some((_, name)) = line.split_once(" @")
            && let Some(pid) = pid_in(name)
            && wanted(pid)
        {
            names.insert((pid, name));
        }
    }
    let deadline = Instant::now() + Duration::from_secs(2);
    let mut reports = Vec::new();
    // Each batch is asked at once, so that the waits for stopped processes do not add up.
    for batch in Vec::from_iter(names).chunks(256) {
        let mut asked = Vec::new();
        for &(pid, name) in batch {
            if let Ok(socket) = Socket::connect_local(name)
                && socket.is_own_user()
            {
                asked.push((pid, socket));
            }
        }
        for (pid, socket) in asked {
            let left = deadline.saturating_duration_since(Instant::now());
            socket.await_input(left.as_millis().max(20) as u16);
            reports.push(ProcessReport { pid, device: read_answer(&socket) });
        }
    }
    Ok(reports)
}

fn read_answer(socket: &Socket) -> Option<DeviceReport> {
    let file = socket.receive_with(&mut [0]).ok()?.1?;
    let mut bytes = Vec::new();
    File::from(file.as_fd().try_clone_to_owned().ok()?).read_to_end(&mut bytes).ok()?;
    postcard::from_bytes(&bytes).ok()
}
