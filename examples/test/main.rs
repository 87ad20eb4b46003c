//! Runs each example, and checks what it did.

mod c;
mod rust;

fn main() -> std::process::ExitCode {
    let mut cases = rust::cases();
    cases.extend(vipl_tests::installed("c", c::cases));
    vipl_tests::run(cases)
}
