//! The functions that libfabric calls, through the tables of our objects.
//!
//! # Safety
//!
//! Every entry point has libfabric's contract: an object is open and has the class that the call is
//! for, and each pointer is what libfabric's manual says, with room for what is written there.

/// Declares entry points. A body is unsafe code under the contract above, and gives a `Result` of
/// `()` or of a count.
macro_rules! entry_points {
    ($($visibility:vis fn $name:ident($($argument:ident: $type:ty),* $(,)?) -> $result:ty $body:block)*) => {$(
        $visibility unsafe extern "C" fn $name($($argument: $type),*) -> $result {
            #[allow(unused_unsafe, reason = "a few bodies need none")]
            // SAFETY: libfabric's contract.
            let body = || unsafe { $body };
            $crate::api::object::run(body) as $result
        }
    )*};
}

mod address;
mod cm;
mod cq;
mod domain;
mod endpoint;
mod eq;
mod fabric;
mod hints;
mod info;
mod memory;
mod messages;
mod object;
mod passive;

use vipl::runtime::libfabric::{Functions, fi_provider, version};

/// libfabric calls this when it loads the provider. The result is null if its functions are hidden.
#[unsafe(no_mangle)]
pub extern "C" fn fi_prov_ini() -> *mut fi_provider {
    let number = |text: &str| text.parse().unwrap_or(0);
    let (major, minor) = (env!("CARGO_PKG_VERSION_MAJOR"), env!("CARGO_PKG_VERSION_MINOR"));
    let describe = |functions: &Functions| fi_provider {
        version: version(number(major), number(minor)),
        // A program that asks for a later version would not be offered us, though libfabric keeps
        // its binary interface from version to version.
        // SAFETY: it takes no arguments.
        fi_version: unsafe { (functions.fi_version)() },
        context: [0; 4],
        name: c"vipl".as_ptr(),
        getinfo: info::getinfo,
        fabric: fabric::open,
        cleanup: None,
    };
    crate::library::attach(describe).map_or(std::ptr::null_mut(), |library| library.provider)
}
