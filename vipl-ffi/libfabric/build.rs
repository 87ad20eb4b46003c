//! How the provider is linked.

fn main() {
    // libfabric unloads its providers at exit, when threads of ours may still be running.
    println!("cargo::rustc-cdylib-link-arg=-Wl,-z,nodelete");
    println!("cargo::rerun-if-changed=build.rs");
}
