//! The libfabric provider. The C files here use libfabric's calls, and `programs` runs the
//! programs of others. All run with Debian's libfabric, which is 1.17, and conda-forge's, which is 2.
//! `ofi` is about the transport of that name, for which libfabric lies below vipl.

mod layout;
mod ofi;

use std::process::ExitCode;

use vipl_tests::{Case, c, command, prefix, script, set, succeed};

fn main() -> ExitCode {
    vipl_tests::run_installed(|| {
        let installed = script::start("fabric/install-mpich").output().expect("a script");
        assert!(installed.status.success(), "{}", String::from_utf8_lossy(&installed.stderr));
        let mpich = String::from_utf8(installed.stdout).expect("a path").trim().to_owned();
        let newer = format!("{mpich}/lib/libfabric.so.1");
        set("FI_PROVIDER_PATH", prefix().join("lib/libfabric"));
        leave_the_network();

        let calls = || c::cases_linked_with("fabric", &["-lfabric"]).into_iter();
        let mut cases = layout::cases();
        cases.extend(calls().map(|case| case.variant("debian", || ())));
        cases.extend(calls().map(|case| with_library(case, newer.clone())));
        cases.extend(ofi::with_shim());
        cases.extend(script::cases("fabric/programs", "programs", &[]));
        cases
    })
}

fn with_library(case: Case, library: String) -> Case {
    case.variant("conda", move || set("LD_PRELOAD", &library))
}

/// libfabric's other providers look at every interface, and MPI listens on them all.
fn leave_the_network() {
    // SAFETY: it takes no pointers.
    let result = unsafe { libc::unshare(libc::CLONE_NEWNET) };
    assert_eq!(result, 0, "a network namespace needs root");
    succeed(command("ip").args(["link", "set", "lo", "up"]));
}
