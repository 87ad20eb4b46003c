//! Runs each example, and checks what it did.

mod c;
mod rust;

fn main() -> std::process::ExitCode {
    let mut cases = rust::cases();
    // These are built against the installed library, which `make test` names.
    if std::env::var_os("TEST_VIPL_PREFIX").is_some() {
        cases.extend(c::cases());
    }
    vipl_tests::run(cases)
}
