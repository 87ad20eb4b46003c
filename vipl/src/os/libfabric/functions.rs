//! The few functions that libfabric exports. Every other call goes through a table in its object.

use std::ffi::{CStr, c_char, c_int, c_void};
use std::ptr::{self, NonNull};

use super::constants::version;
use super::types::{GetInfo, OpenFabric, fi_info, fi_provider};

pub const SONAME: &CStr = c"libfabric.so.1";

/// That of our declarations. Slingshot systems may have an older libfabric, whose structures are the same.
const DECLARED_VERSION: u32 = version(1, 17);

/// The arguments are the provider, level, subsystem, function, line and a `printf` format.
type Log =
    unsafe extern "C" fn(*const fi_provider, u32, u32, *const c_char, c_int, *const c_char, ...);

pub struct Functions {
    pub fi_version: unsafe extern "C" fn() -> u32,
    pub fi_getinfo: GetInfo,
    pub fi_dupinfo: unsafe extern "C" fn(*const fi_info) -> *mut fi_info,
    pub fi_freeinfo: unsafe extern "C" fn(*mut fi_info),
    pub fi_fabric: OpenFabric,
    pub fi_strerror: unsafe extern "C" fn(c_int) -> *const c_char,
    pub fi_log_enabled: unsafe extern "C" fn(*const fi_provider, u32, u32) -> c_int,
    pub fi_log: Log,
}

impl Functions {
    /// `None` if one is missing.
    ///
    /// # Safety
    /// `library` is libfabric's handle from `dlopen`, or `RTLD_DEFAULT`, and stays loaded.
    pub unsafe fn find(library: *mut c_void) -> Option<Self> {
        unsafe fn find<F>(library: *mut c_void, name: &CStr) -> Option<F> {
            // SAFETY: `F` is the type that the headers give that function.
            unsafe {
                NonNull::new(libc::dlsym(library, name.as_ptr()))
                    .map(|found| std::mem::transmute_copy(&found))
            }
        }
        // SAFETY: as the caller promises.
        unsafe {
            Some(Self {
                fi_version: find(library, c"fi_version")?,
                fi_getinfo: find(library, c"fi_getinfo")?,
                fi_dupinfo: find(library, c"fi_dupinfo")?,
                fi_freeinfo: find(library, c"fi_freeinfo")?,
                fi_fabric: find(library, c"fi_fabric")?,
                fi_strerror: find(library, c"fi_strerror")?,
                fi_log_enabled: find(library, c"fi_log_enabled")?,
                fi_log: find(library, c"fi_log")?,
            })
        }
    }
}

/// A list of `fi_info` that is ours to free. Only libfabric can allocate one, as the structures
/// grow from version to version.
pub struct Info {
    first: NonNull<fi_info>,
    functions: &'static Functions,
}

// SAFETY: it owns all that it points to, and libfabric frees it on any thread.
unsafe impl Send for Info {}

impl Info {
    /// A copy of the first entry of `original`. If that is null, all attributes are there, and zero.
    ///
    /// # Safety
    /// `original` is null or valid.
    pub unsafe fn copy(functions: &'static Functions, original: *const fi_info) -> Option<Self> {
        // SAFETY: as the caller promises, and the copy is ours.
        unsafe { Self::own(functions, (functions.fi_dupinfo)(original)) }
    }

    /// # Safety
    /// `list` is null, or comes from libfabric and has no other owner.
    unsafe fn own(functions: &'static Functions, list: *mut fi_info) -> Option<Self> {
        Some(Self { first: NonNull::new(list)?, functions })
    }

    /// With this as the hints, each entry that `fi_getinfo` gives.
    pub fn matches(&self) -> Vec<Self> {
        let (mut next, mut entries) = (ptr::null_mut(), Vec::new());
        // SAFETY: the hints are valid, and each entry is cut off the list before it is owned.
        unsafe {
            let (version, none) =
                (DECLARED_VERSION.min((self.functions.fi_version)()), ptr::null());
            if (self.functions.fi_getinfo)(version, none, none, 0, self.as_ptr(), &mut next) != 0 {
                return entries;
            }
            while let Some(entry) = Self::own(self.functions, next) {
                next = std::mem::replace(&mut (*entry.as_ptr()).next, ptr::null_mut());
                entries.push(entry);
            }
        }
        entries
    }

    pub fn as_ptr(&self) -> *mut fi_info {
        self.first.as_ptr()
    }

    /// Leaves the freeing to the caller.
    pub fn into_raw(self) -> *mut fi_info {
        std::mem::ManuallyDrop::new(self).as_ptr()
    }
}

impl Drop for Info {
    fn drop(&mut self) {
        // SAFETY: the list is ours.
        unsafe { (self.functions.fi_freeinfo)(self.as_ptr()) }
    }
}
