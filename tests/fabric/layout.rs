//! vipl's declarations of libfabric, against libfabric's own headers.

use std::fmt::Write;

use vipl::runtime::libfabric::{CONSTANTS, LAYOUTS};
use vipl_tests::{home, succeed, suite};

suite! {
    "shm" => [every_size_offset_and_constant_is_that_of_the_headers];
}

fn every_size_offset_and_constant_is_that_of_the_headers() {
    let mut source = String::new();
    for header in ["fi_cm", "fi_rma", "providers/fi_log"] {
        writeln!(source, "#include <rdma/{header}.h>").unwrap();
    }
    let mut check = |expression: String, value: u64| {
        writeln!(source, "_Static_assert({expression} == {value}UL, \"{expression}\");").unwrap();
    };
    for &(name, value) in CONSTANTS {
        check(name.into(), value);
    }
    for &(name, size, fields) in LAYOUTS {
        check(format!("sizeof(struct {name})"), size as u64);
        for &(field, offset) in fields {
            let field = field.trim_start_matches("r#");
            check(format!("offsetof(struct {name}, {field})"), offset as u64);
        }
    }
    let file = home().join("layout.c");
    std::fs::write(&file, source).unwrap();
    succeed(vipl_tests::c::compiler().arg("-fsyntax-only").arg(file));
}
