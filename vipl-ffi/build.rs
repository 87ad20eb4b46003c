//! Names the shared library, and keeps it loaded: its threads may outlive a `dlclose`.

fn main() {
    println!("cargo::rustc-cdylib-link-arg=-Wl,-soname,libvipl.so.1,-z,nodelete");
    println!("cargo::rerun-if-changed=build.rs");
}
