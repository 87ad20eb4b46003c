//! The shape of an export: what happens around its body, wherever the program has called from.

use std::any::Any;
use std::panic::{AssertUnwindSafe, catch_unwind};

use vipl::runtime::{Call, contain};
use vipl::{Error, ErrorKind, Result};

use crate::constants::*;
use crate::last_error;
use crate::tsan::{self, Order};
use crate::types::VIP_RETURN;

/// Declares exports. Each argument is `name: C type => Rust type`, and the body gives a `Result` of
/// `()` or of a return code. After `data:`, it gives a code, and uses `inline` and `data` itself.
macro_rules! export {
    (data: $($(#[$meta:meta])* fn $name:ident($($argument:ident: $c:ty => $rust:ty),* $(,)?) $body:block)*) => {$(
        export!(@function $(#[$meta])* $name($($argument: $c),*) {
            export!(@convert $($argument: $c => $rust),*);
            $body
        });
    )*};
    ($($(#[$meta:meta])* fn $name:ident($($argument:ident: $c:ty => $rust:ty),* $(,)?) $body:block)*) => {$(
        export!(@function $(#[$meta])* $name($($argument: $c),*) {
            $crate::call::control(stringify!($name), move || {
                export!(@convert $($argument: $c => $rust),*);
                $body
            })
        });
    )*};
    (@function $(#[$meta:meta])* $name:ident($($argument:ident: $c:ty),*) $body:block) => {
        $(#[$meta])*
        ///
        /// # Safety
        /// See the [crate's contract](crate#safety).
        #[unsafe(no_mangle)]
        pub unsafe extern "C" fn $name($($argument: $c),*) -> $crate::VIP_RETURN $body
    };
    (@convert $($argument:ident: $c:ty => $rust:ty),*) => {$(
        // SAFETY: as the caller promises.
        let $argument = unsafe { <$rust as $crate::boundary::FromC<$c>>::from_c($argument) };
    )*};
}
pub(crate) use export;

pub(crate) trait Success {
    fn code(self) -> VIP_RETURN;
}

impl Success for () {
    #[inline]
    fn code(self) -> VIP_RETURN {
        VIP_SUCCESS
    }
}

impl Success for VIP_RETURN {
    #[inline]
    fn code(self) -> VIP_RETURN {
        self
    }
}

/// Tries a post or poll that needs only a VI's biased lock. That lock is itself the sign that the
/// thread is in the library, and no thread gets it under ThreadSanitizer, so this adds no work.
#[inline(always)]
pub(crate) fn inline(
    name: &'static str,
    body: impl FnOnce() -> Option<VIP_RETURN>,
) -> Option<VIP_RETURN> {
    catch_unwind(AssertUnwindSafe(body)).unwrap_or_else(|panic| Some(panicked(name, panic)))
}

/// Runs a post, poll or wait. It holds `pthread_cancel` off only if it comes to a system call.
#[inline(always)]
pub(crate) fn data<T: Success>(name: &'static str, body: impl FnOnce() -> Result<T>) -> VIP_RETURN {
    let Some(call) = Call::begin() else { return interrupted(name) };
    let code = run(name, body);
    call.end();
    code
}

/// Runs any other call.
#[inline(always)]
pub(crate) fn control<T: Success>(
    name: &'static str,
    body: impl FnOnce() -> Result<T>,
) -> VIP_RETURN {
    let Some(call) = Call::begin() else { return interrupted(name) };
    call.defer_cancel();
    let code = run(name, body);
    call.end();
    code
}

/// No panic crosses into C.
#[inline(always)]
fn run<T: Success>(name: &'static str, body: impl FnOnce() -> Result<T>) -> VIP_RETURN {
    tsan::hide(true);
    let body = || body().map_or_else(|error| failed(name, error), Success::code);
    let code = catch_unwind(AssertUnwindSafe(body)).unwrap_or_else(|panic| panicked(name, panic));
    tsan::hide(false);
    code
}

#[cold]
fn failed(name: &str, error: Error) -> VIP_RETURN {
    match error.kind() {
        ErrorKind::Timeout | ErrorKind::NoMatch => tracing::debug!("{name}: {error}"),
        _ => {
            tracing::info!("{name}: {error}");
            tsan::acquire(Order::Connections);
        }
    }
    last_error::set(name, &error);
    error.kind() as VIP_RETURN
}

#[cold]
fn panicked(name: &str, panic: Box<dyn Any + Send>) -> VIP_RETURN {
    let text = panic.downcast_ref::<String>().map(String::as_str);
    let text = text.or(panic.downcast_ref::<&str>().copied()).unwrap_or("it has no text");
    last_error::set(name, format_args!("a bug in the library caused a panic: {text}"));
    contain(|| drop(panic));
    VIP_ERROR_RESOURCE
}

/// The interrupted call may hold any lock, the allocator's included, so this neither logs nor allocates.
#[cold]
#[inline(never)]
fn interrupted(name: &str) -> VIP_RETURN {
    last_error::set(
        name,
        "a signal handler cannot make calls while the call that it interrupted is at work",
    );
    VIP_ERROR_RESOURCE
}

#[cfg(test)]
mod tests {
    use std::ffi::CStr;

    use super::*;

    fn last_text() -> String {
        // SAFETY: the text is a C string until this thread's next failure.
        unsafe { CStr::from_ptr(crate::VipxLastErrorText()) }.to_str().unwrap().to_owned()
    }

    #[test]
    fn a_panic_reaches_c_with_its_text() {
        let slot = std::hint::black_box(7);
        assert_eq!(control::<()>("VipOne", || panic!("slot {slot} is free")), VIP_ERROR_RESOURCE);
        assert_eq!(last_text(), "VipOne: a bug in the library caused a panic: slot 7 is free");
        assert_eq!(inline("VipTwo", || panic!("no room")), Some(VIP_ERROR_RESOURCE));
        assert_eq!(last_text(), "VipTwo: a bug in the library caused a panic: no room");
        assert_eq!(data("VipThree", || Ok(())), VIP_SUCCESS);
    }

    #[test]
    fn a_long_text_is_cut_between_characters() {
        failed("Vip", vipl::provider::error(ErrorKind::InvalidParameter, &"€".repeat(999)));
        assert_eq!(last_text(), format!("Vip: {}", "€".repeat(339)));
    }
}
