//! The one entry point of bindgen that the build script of rdma-sys uses.

use std::process::Command;

/// Stands for the builder of bindgen 0.59.
pub struct Builder;

impl Builder {
    /// A libclang that is installed without its compiler lacks headers such as `stddef.h`, so those
    /// of the C compiler are lent to it.
    #[allow(clippy::should_implement_trait, reason = "it gives another type")]
    pub fn default() -> current::Builder {
        let found = Command::new("cc").arg("-print-file-name=include").output();
        let folder = found.map(|found| String::from_utf8_lossy(&found.stdout).trim().to_owned());
        current::Builder::default().clang_args(folder.map(|folder| format!("-idirafter{folder}")))
    }
}
