//! C calls, with their results checked.

/// Makes a C call, and gives its result.
#[macro_export]
macro_rules! call {
    ($call:expr) => {
        // SAFETY: tests pass null, or pointers to values that live for as long as they are used.
        unsafe { $call }
    };
}

/// Makes a C call that must return `$code`.
#[macro_export]
macro_rules! gives {
    ($code:expr, $call:expr) => {
        assert_eq!(
            $crate::call!($call),
            $code,
            "{}: {}",
            stringify!($call),
            $crate::ffi::last_error()
        )
    };
}

/// Makes a C call that must succeed or give one of the codes after it, and gives the code.
#[macro_export]
macro_rules! code {
    ($call:expr $(, $allowed:pat)?) => {{
        let code = $crate::call!($call);
        if !matches!(code, $crate::ffi::VIP_SUCCESS $(| $allowed)?) {
            panic!("{} gave {code} ({})", stringify!($call), $crate::ffi::last_error());
        }
        code
    }};
}

/// Like `code!`, and gives nothing.
#[macro_export]
macro_rules! ok {
    ($($all:tt)*) => {{ $crate::code!($($all)*); }};
}

/// Like `code!`, and says whether the call succeeded.
#[macro_export]
macro_rules! succeeds {
    ($($all:tt)*) => { matches!($crate::code!($($all)*), $crate::ffi::VIP_SUCCESS) };
}

/// Makes a C call that must succeed, and gives what it stored through its last argument.
#[macro_export]
macro_rules! get {
    ($function:ident($($argument:expr),*)) => {{
        let mut output = Default::default();
        $crate::ok!($function($($argument,)* &mut output));
        output
    }};
}
