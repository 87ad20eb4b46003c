//! The objects that the program holds, and what all entry points have in common.

use std::ffi::{c_char, c_int};
use std::panic::{AssertUnwindSafe, catch_unwind};

use vipl::runtime::libfabric::*;

use crate::error::{Errno, Result, refusal};

pub trait Success {
    fn count(self) -> isize;
}

impl Success for () {
    fn count(self) -> isize {
        0
    }
}

impl Success for usize {
    fn count(self) -> isize {
        self as isize
    }
}

/// No panic crosses into C.
#[inline(always)]
pub fn run<T: Success>(body: impl FnOnce() -> Result<T>) -> isize {
    let result = catch_unwind(AssertUnwindSafe(body))
        .unwrap_or_else(|_| Err(refusal(FI_EOTHER, "a bug in the provider caused a panic")));
    result.map_or_else(|Errno(code)| -(code as isize), Success::count)
}

/// Stands for any function that we lack. In C, a function may ignore its arguments.
pub extern "C" fn unsupported() -> isize {
    -(refusal(libc::ENOSYS, "the provider does not support this call").0 as isize)
}

/// Stands for the tables of tagged, atomic and collective operations, none of which is longer.
pub static UNSUPPORTED: UnsupportedTable =
    UnsupportedTable { size: size_of::<UnsupportedTable>(), functions: [unsupported; 16] };

#[repr(C)]
pub struct UnsupportedTable {
    size: usize,
    functions: [Unused; 16],
}

/// What we keep behind one of libfabric's structures.
pub trait Class: Sized + 'static {
    /// That structure. It starts with a `fid`.
    type Head;
    const CLASS: usize;

    /// Its address also tells our objects from those of other providers.
    fn ops() -> &'static fi_ops;
}

#[repr(C)]
pub struct Object<T: Class> {
    head: T::Head,
    pub body: T,
}

// SAFETY: the head points only to constant tables, and to a context that we never follow.
unsafe impl<T: Class + Send> Send for Object<T> {}

/// Makes an object, and fills in the `fid` at its start. `body` is given its address.
pub fn open<T: Class>(
    head: T::Head,
    context: Opaque,
    body: impl FnOnce(usize) -> T,
) -> *mut T::Head {
    let object = Box::into_raw(Box::<Object<T>>::new_uninit()).cast::<Object<T>>();
    // SAFETY: the allocation is an object's, whose head starts with a `fid`.
    unsafe {
        object.write(Object { head, body: body(object.expose_provenance()) });
        object.cast::<fid>().write(fid { fclass: T::CLASS, context, ops: T::ops() });
    }
    object.cast()
}

/// # Safety
/// It is an open object of that class.
#[inline(always)]
pub unsafe fn body<'a, T: Class>(object: *mut impl Sized) -> &'a T {
    // SAFETY: as the caller promises.
    unsafe { &(*object.cast::<Object<T>>()).body }
}

/// `None` if it is null, or of another class or provider.
///
/// # Safety
/// It is null or an open object.
pub unsafe fn find<'a, T: Class>(object: *mut fid) -> Option<&'a T> {
    // SAFETY: as the caller promises, and its table shows its class.
    unsafe { if std::ptr::eq(object.as_ref()?.ops, T::ops()) { Some(body(object)) } else { None } }
}

/// # Safety
/// It is an open object of that class, and the program is done with it.
pub unsafe fn take<T: Class>(object: *mut fid) -> Box<Object<T>> {
    // SAFETY: as the caller promises.
    unsafe { Box::from_raw(object.cast()) }
}

/// The table of an object that can only be closed.
pub const fn ops(close: unsafe extern "C" fn(*mut fid) -> c_int) -> fi_ops {
    fi_ops {
        size: size_of::<fi_ops>(),
        close,
        bind: no_bind,
        control: no_control,
        ops_open: no_extension,
        tostr: None,
        ops_set: no_extension,
    }
}

/// `ofi_rxm` asks every provider for its extensions, so this is not worth a warning.
extern "C" fn no_extension() -> isize {
    -(libc::ENOSYS as isize)
}

extern "C" fn no_bind(_: *mut fid, _: *mut fid, _: u64) -> c_int {
    unsupported() as c_int
}

pub extern "C" fn no_control(_: *mut fid, _: c_int, _: Opaque) -> c_int {
    unsupported() as c_int
}

pub fn unknown_command(command: c_int) -> Errno {
    refusal(libc::ENOSYS, format_args!("the provider does not support the command {command} here"))
}

pub fn check_flags(flags: u64, known: u64) -> Result<()> {
    match flags & !known {
        0 => Ok(()),
        unknown => Err(bad_flags(unknown)),
    }
}

#[cold]
fn bad_flags(flags: u64) -> Errno {
    refusal(FI_EBADFLAGS, format_args!("the provider does not support the flags {flags:#x} here"))
}

/// # Safety
/// Unless there are none, that many items may be read.
#[inline(always)]
pub unsafe fn slice<'a, T>(first: *const T, count: usize) -> &'a [T] {
    // SAFETY: as the caller promises.
    if count == 0 { &[] } else { unsafe { std::slice::from_raw_parts(first, count) } }
}

/// The result of a `strerror` call: the text itself, or the buffer with as much as fits.
///
/// # Safety
/// `text` is a C string that lasts. The buffer is null, or has room for `len` bytes.
pub unsafe fn give_text(text: *const c_char, buffer: *mut c_char, len: usize) -> *const c_char {
    if buffer.is_null() || len == 0 {
        return text;
    }
    // SAFETY: as the caller promises.
    unsafe { libc::snprintf(buffer, len, c"%s".as_ptr(), text) };
    buffer
}
