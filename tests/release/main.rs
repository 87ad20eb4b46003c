//! Today's build keeps its promises to each release in `list`. `check` has the cases about their
//! programs and interfaces, and `connections` those in which the two versions meet.

mod connections;

use std::path::PathBuf;
use std::process::ExitCode;

use vipl_tests::{Case, script, succeed};

const CHECK: &str = "release/check";

#[derive(Clone, Copy)]
struct Release {
    version: &'static str,
    commit: &'static str,
}

impl Release {
    fn all() -> impl Iterator<Item = Self> {
        let lines =
            include_str!("list").lines().filter(|line| !line.is_empty() && !line.starts_with('#'));
        lines.map(|line| {
            let (version, commit) = line.split_once(' ').expect("a version and a commit");
            Self { version, commit: commit.trim() }
        })
    }

    /// Its source and its builds are kept here between runs.
    fn folder(self) -> String {
        format!("{}/releases/{}", env!("CARGO_TARGET_TMPDIR"), self.commit)
    }

    fn prefix(self) -> PathBuf {
        PathBuf::from(self.folder()).join("prefix")
    }

    /// Builds and installs it, unless that has been done.
    fn install(self) {
        succeed(script::start(CHECK).args(["install_release", self.commit, &self.folder()]));
    }

    fn cases(self) -> Vec<Case> {
        let checks = script::cases(CHECK, self.version, &[self.commit, &self.folder()]);
        let checks = checks.into_iter().map(|case| case.built_by(move || self.install()));
        checks.chain(connections::cases(self)).collect()
    }
}

fn main() -> ExitCode {
    vipl_tests::run_installed(|| Release::all().flat_map(Release::cases).collect())
}
