//! The libfabric that has loaded us, and its log.

use std::ffi::CString;
use std::fmt::Display;
use std::sync::OnceLock;

use vipl::runtime::libfabric::{FI_LOG_CORE, Functions, SONAME, fi_provider};

pub struct Library {
    pub functions: Functions,
    pub provider: *mut fi_provider,
}

// SAFETY: only libfabric writes to the provider's structure, and it does so before any other call.
unsafe impl Send for Library {}
// SAFETY: likewise.
unsafe impl Sync for Library {}

static LIBRARY: OnceLock<Library> = OnceLock::new();

/// Finds libfabric's functions. An MPI library or Python may have loaded it privately, so the
/// dynamic linker cannot be left to do that.
pub fn attach(describe: impl FnOnce(&Functions) -> fi_provider) -> Option<&'static Library> {
    // SAFETY: this loads nothing. If libfabric is linked into the program, the result is null,
    // which is `RTLD_DEFAULT`. The handle is never closed.
    let functions = unsafe {
        Functions::find(libc::dlopen(SONAME.as_ptr(), libc::RTLD_NOW | libc::RTLD_NOLOAD))?
    };
    Some(LIBRARY.get_or_init(|| {
        let provider = Box::into_raw(Box::new(describe(&functions)));
        Library { functions, provider }
    }))
}

fn library() -> &'static Library {
    LIBRARY.get().expect("libfabric calls fi_prov_ini first")
}

pub fn functions() -> &'static Functions {
    &library().functions
}

pub fn log(level: u32, text: impl Display) {
    let Library { functions, provider } = library();
    // SAFETY: the provider is registered, and the format takes one C string.
    unsafe {
        if (functions.fi_log_enabled)(*provider, level, FI_LOG_CORE) != 0 {
            let text = CString::new(text.to_string()).unwrap_or_default();
            let (function, format) = (c"vipl".as_ptr(), c"%s\n".as_ptr());
            (functions.fi_log)(*provider, level, FI_LOG_CORE, function, 0, format, text.as_ptr());
        }
    }
}
