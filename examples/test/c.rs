//! Builds each C example as its user would, runs it, and checks its output.

use std::fs::File;
use std::path::PathBuf;

use vipl_tests::{Case, c, command, home, prefix, succeed};

fn folder() -> PathBuf {
    PathBuf::from(env!("CARGO_MANIFEST_DIR")).join("c")
}

pub fn cases() -> Vec<Case> {
    let case = |name: String| Case::new(format!("c::{name}"), move || check(&name));
    c::sources(&folder()).into_iter().map(case).collect()
}

/// In sorted order, since the processes of an example print in no fixed one.
fn expected(name: &str) -> Vec<&'static str> {
    match name {
        "pingpong" => {
            vec!["client: the number came back as 1000", "server: answered 1000 messages"]
        }
        "cq_server" => {
            let mut lines = vec!["client: the squares add up to 338350"; 8];
            lines.push("server: 800 answers to 8 clients");
            lines
        }
        "rdma" => vec![
            r#"client: read "remote direct memory access""#,
            r#"server: now holds "REMOTE DIRECT MEMORY ACCESS""#,
        ],
        "notify" => vec![
            "server: VIP_ERROR_CONN_LOST: the connection is lost",
            "server: the numbers add up to 5050",
        ],
        "event_loop" => vec!["server: the numbers of 4 clients add up to 20200"],
        "shared_receives" => {
            vec!["server: the numbers of 16 clients add up to 80800, in 4 buffers"]
        }
        "suspend" => vec![
            "client: the numbers add up to 500500",
            "server: suspended, the library holds 0 descriptors",
        ],
        _ => panic!("add what {name}.c prints to `expected`"),
    }
}

/// From pkg-config, which `make test` can do without.
fn library_flags() -> Vec<String> {
    let mut asked = command("pkg-config");
    asked
        .args(["--cflags", "--libs", "vipl"])
        .env("PKG_CONFIG_PATH", prefix().join("lib/pkgconfig"));
    let Ok(answer) = asked.output() else { return c::library_flags(&prefix()) };
    assert!(answer.status.success(), "{answer:?}");
    String::from_utf8(answer.stdout).unwrap().split_whitespace().map(Into::into).collect()
}

fn check(name: &str) {
    let (source, program) = (folder().join(format!("{name}.c")), home().join(name));
    succeed(c::compiler().args(["-O2", "-o"]).args([&program, &source]).args(library_flags()));

    let (path, _key) = (home().join("output"), c::provide_key());
    let output = File::options().create(true).append(true).open(&path).unwrap();
    let start = |arguments: &[&str]| {
        let [out, err] = [(); 2].map(|()| output.try_clone().unwrap());
        command(&program)
            .args(arguments)
            .env_remove("VIPL_LOG")
            .stdout(out)
            .stderr(err)
            .spawn()
            .unwrap()
    };
    // The others start their own peers.
    let runs: &[&[&str]] = if name == "pingpong" { &[&[], &["localhost"]] } else { &[&[]] };
    let children: Vec<_> = runs.iter().map(|arguments| start(arguments)).collect();
    let statuses: Vec<_> = children.into_iter().map(|mut child| child.wait().unwrap()).collect();

    let text = std::fs::read_to_string(path).unwrap();
    let mut lines: Vec<_> = text.lines().collect();
    lines.sort();
    assert_eq!(lines, expected(name));
    assert!(statuses.iter().all(|status| status.success()), "{statuses:?}");
}
