//! What only the verbs transport does. `tests/guest/run` starts these cases in the guest, with
//! `fakehw.c` preloaded. Those of `paths` and `faults` change its devices, and run one at a time.
//! Those of `pipeline` need no guest, and `make test-ideal-nic` runs them too.

mod costs;
mod faults;
mod keys;
mod paths;
mod pipeline;
mod rig;
mod unmapping;

use std::process::ExitCode;

fn main() -> ExitCode {
    if std::path::Path::new("/sys/class/infiniband/ideal0").exists() {
        return vipl_tests::run(pipeline::cases());
    }
    if std::env::var_os("RDMA_VM_RXE1_ADDR").is_none() {
        eprintln!("these tests need the guest: run `make test-guest`");
        return ExitCode::FAILURE;
    }
    let modules =
        [costs::cases, keys::cases, unmapping::cases, pipeline::cases, paths::cases, faults::cases];
    vipl_tests::run(modules.into_iter().flat_map(|cases| cases()).collect())
}
