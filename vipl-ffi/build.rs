//! How libvipl is linked.

fn main() {
    // It stays loaded, as its threads may outlive a `dlclose`.
    println!("cargo::rustc-cdylib-link-arg=-Wl,-soname,libvipl.so.1,-z,nodelete");
    // See src/standalone.rs. The Makefile does the same for the static library.
    if std::env::var_os("CARGO_FEATURE_STANDALONE").is_some() {
        println!("cargo::rustc-cdylib-link-arg=-Wl,--wrap=__cxa_thread_atexit_impl");
    }
    println!("cargo::rustc-check-cfg=cfg(instrumented)");
    if std::env::var("CARGO_CFG_SANITIZE").is_ok_and(|kinds| kinds.contains("thread")) {
        println!("cargo::rustc-cfg=instrumented");
    }
    println!("cargo::rerun-if-changed=build.rs");
}
