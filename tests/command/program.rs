//! Runs the command, with its output in files that can be read while it runs.

use std::fs::File;
use std::io::Write;
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, ExitStatus};

use nix::sys::signal::{Signal, kill, killpg};
use nix::unistd::Pid;
use serde_json::Value;
use tempfile::NamedTempFile;
use vipl_tests::{command, eventually, home, prefix, set};

/// The command with `arguments`, which are split at spaces.
pub fn vipl(arguments: &str) -> Command {
    let mut command = command(prefix().join("bin/vipl"));
    // A group of its own, as a shell gives it, so that Ctrl-C can be sent to all of it.
    command.args(arguments.split_whitespace()).env_remove("VIPL_LOG").process_group(0);
    command
}

/// For cases that expect an empty log, since making a key is worth a line.
pub fn provide_key() {
    let (mut file, path) = NamedTempFile::new_in(home()).unwrap().keep().unwrap();
    file.write_all(b"a key for this case alone").unwrap();
    set("VIPL_KEY_FILE", path);
}

#[track_caller]
pub fn assert_has(text: &str, part: &str) {
    assert!(text.contains(part), "no {part:?} in:\n{text}");
}

pub struct Running {
    child: Child,
    out: NamedTempFile,
    err: NamedTempFile,
}

#[derive(Debug)]
pub struct Ended {
    pub status: ExitStatus,
    pub out: String,
    pub err: String,
}

fn text_of(file: &NamedTempFile) -> String {
    std::fs::read_to_string(file).expect("UTF-8 output")
}

pub fn start(command: &mut Command) -> Running {
    let [out, err] = [(); 2].map(|()| NamedTempFile::new_in(home()).unwrap());
    let handle = |file: &NamedTempFile| -> File { file.as_file().try_clone().unwrap() };
    let child = command.stdout(handle(&out)).stderr(handle(&err)).spawn().unwrap();
    Running { child, out, err }
}

#[track_caller]
pub fn run(command: &mut Command) -> Ended {
    start(command).end()
}

/// Starts `vipl ping --listen`, and returns once it listens.
#[track_caller]
pub fn listener(options: &str) -> Running {
    let listener = start(&mut vipl(&format!("ping --listen {options}")));
    listener.await_text("listening");
    listener
}

/// What `vipl stat --json` says of one process.
#[track_caller]
pub fn stat_of(pid: u32) -> Value {
    run(&mut vipl(&format!("stat --json {pid}"))).with(0).json()[0].take()
}

impl Running {
    pub fn pid(&self) -> u32 {
        self.child.id()
    }

    pub fn signal(&self, signal: Signal) {
        kill(Pid::from_raw(self.pid() as i32), signal).unwrap();
    }

    pub fn press_ctrl_c(&self) {
        killpg(Pid::from_raw(self.pid() as i32), Signal::SIGINT).unwrap();
    }

    #[track_caller]
    pub fn await_text(&self, part: &str) {
        eventually(part, || (text_of(&self.out) + &text_of(&self.err)).contains(part).then_some(()))
    }

    /// Waits until the process has sent many messages, and gives the id of its own peer, if any.
    #[track_caller]
    pub fn await_traffic(&self) -> Option<u32> {
        let stat = || run(&mut vipl(&format!("stat --json {}", self.pid()))).json();
        eventually("traffic", || {
            let stats = &stat()[0]["stats"];
            let counts = [&stats["sent"], &stats["issued"]["writes"], &stats["issued"]["reads"]];
            counts.iter().any(|count| count.as_u64() > Some(10))
        });
        std::fs::read_dir("/proc").unwrap().find_map(|entry| {
            let path = entry.ok()?.path();
            let status = std::fs::read_to_string(path.join("status")).ok()?;
            status.contains(&format!("\nPPid:\t{}\n", self.pid())).then_some(())?;
            path.file_name()?.to_str()?.parse().ok()
        })
    }

    #[track_caller]
    pub fn end(mut self) -> Ended {
        let status = eventually("the command to end", || self.child.try_wait().unwrap());
        Ended { status, out: text_of(&self.out), err: text_of(&self.err) }
    }
}

impl Ended {
    #[track_caller]
    pub fn with(self, code: i32) -> Self {
        assert_eq!(self.status.code(), Some(code), "{self:#?}");
        self
    }

    #[track_caller]
    pub fn json(&self) -> Value {
        serde_json::from_str(&self.out).unwrap_or_else(|error| panic!("{error}: {self:#?}"))
    }
}
