//! Builds C programs against an installed library, and makes cases of those in a folder.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Duration;

use crate::case::Case;
use crate::process::{command, run_as_case, succeed};
use crate::settings::{home, prefix, programs, set, setting};

/// A source file, named from `tests/`, and the installed library that it is built against.
#[derive(Clone)]
pub struct Program {
    source: PathBuf,
    prefix: PathBuf,
    name: String,
    /// Further flags for the linker.
    libraries: &'static [&'static str],
}

/// The folder `tests/`.
pub fn tests() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR"))
}

/// The C compiler, with warnings as errors.
pub fn compiler() -> Command {
    let mut compiler = command(std::env::var_os("CC").unwrap_or("cc".into()));
    compiler.args(["-Wall", "-Wextra", "-Werror"]);
    compiler
}

/// What a compiler needs to find the library under `prefix`. These go after the sources.
pub fn library_flags(prefix: &Path) -> Vec<String> {
    let flags = ["-I@/include", "-L@/lib", "-Wl,-rpath,@/lib", "-lvipl"];
    flags.map(|flag| flag.replace('@', prefix.to_str().expect("UTF-8"))).into()
}

/// The C files in a folder, each as its name without `.c`.
pub fn sources(folder: &Path) -> Vec<String> {
    let files = folder.read_dir().expect("a folder").map(|file| file.unwrap().file_name());
    let mut names: Vec<_> =
        files.filter_map(|file| Some(file.to_str()?.strip_suffix(".c")?.to_owned())).collect();
    names.sort();
    names
}

impl Program {
    /// `name` is the program's file name, which must be unique in its suite.
    pub fn new(name: &str, source: &str, prefix: &Path) -> Self {
        Self {
            source: tests().join(source),
            prefix: prefix.into(),
            name: name.into(),
            libraries: &[],
        }
    }

    /// Builds it, unless it is there already, and says whether it did.
    pub fn build(&self) -> bool {
        let output = programs().join(&self.name);
        let is_missing = !output.exists();
        if is_missing {
            let mut compiler = compiler();
            compiler
                .args(["-std=gnu17", "-O1", "-g", "-pthread", "-o"])
                .args([&output, &self.source]);
            succeed(compiler.args(library_flags(&self.prefix)).args(self.libraries).arg("-ldl"));
        }
        is_missing
    }

    /// Starts it, once it is built.
    pub fn command(&self) -> Command {
        command(programs().join(&self.name))
    }

    /// The names of its cases, each with its transport if it has one. They are read from the
    /// source, so that running a few cases compiles only their files.
    fn cases(&self) -> Vec<(String, Option<String>)> {
        let parse = |line: &str| match line.split_once(')')?.0.split_once('(')? {
            ("CASE", name) => Some((name.into(), None)),
            ("CASE_ON", both) => {
                both.split_once(", ").map(|(on, name)| (name.into(), Some(on.into())))
            }
            _ => None,
        };
        std::fs::read_to_string(&self.source).expect("a C file").lines().filter_map(parse).collect()
    }

    fn build_cases(&self) {
        if self.build() {
            let listed = String::from_utf8(self.command().arg("--list").output().unwrap().stdout);
            let found = self.cases().len();
            assert_eq!(listed.unwrap().lines().count(), found, "a CASE does not begin its line");
        }
    }

    fn run_case(&self, name: &str) {
        let _key = provide_key();
        run_as_case(self.command().arg(name).current_dir(home()));
    }
}

/// With the key made beforehand, its making is neither logged nor counted among the library's calls.
pub fn provide_key() -> tempfile::NamedTempFile {
    let key = tempfile::NamedTempFile::new_in(home()).expect("a key file");
    std::fs::write(&key, format!("{:032x}", fastrand::u128(..))).expect("a key file");
    set("VIPL_KEY_FILE", key.path());
    key
}

/// Each `CASE` of each C file in that folder of `tests/`, named `FILE::CASE`.
pub fn cases(folder: &str) -> Vec<Case> {
    cases_linked_with(folder, &[])
}

/// Like [`cases`], for programs that need other libraries too.
pub fn cases_linked_with(folder: &str, libraries: &'static [&'static str]) -> Vec<Case> {
    // A longer run that was asked for has only the deadlines of its own steps.
    let is_long = setting("TEST_VIPL_ROUNDS").or(setting("TEST_VIPL_SECONDS")).is_some();
    let mut all = Vec::new();
    for file in sources(&tests().join(folder)) {
        let program = Program::new(&file, &format!("{folder}/{file}.c"), &prefix());
        let program = Program { libraries, ..program };
        let cases = program.cases();
        assert!(!cases.is_empty(), "{folder}/{file}.c has no CASE");
        for (name, transport) in cases {
            let (to_run, to_build) = (program.clone(), program.clone());
            let case = Case::new(format!("{file}::{name}"), move || to_run.run_case(&name));
            let case = Case { transport, ..case.built_by(move || to_build.build_cases()) };
            all.push(if is_long { case.deadline(Duration::ZERO) } else { case });
        }
    }
    all
}
