//! A test, and how a module lists its tests.

use std::time::Duration;

use vipl_ffi::{
    VIP_SERVICE_RELIABLE_DELIVERY, VIP_SERVICE_RELIABLE_RECEPTION, VIP_SERVICE_UNRELIABLE,
};

/// One test.
pub struct Case {
    pub(crate) name: String,
    pub(crate) test: Box<dyn Fn()>,
    pub(crate) build: Box<dyn Fn()>,
    pub(crate) deadline: Duration,
    pub(crate) transport: Option<String>,
}

impl Case {
    /// A test that fails by panicking, or by taking more than two minutes.
    pub fn new(name: impl Into<String>, test: impl Fn() + 'static) -> Self {
        let (test, build, deadline) = (Box::new(test), Box::new(|| ()), Duration::from_secs(120));
        Self { name: name.into(), test, build, deadline, transport: None }
    }

    /// A case for each of the reliability levels whose bit is in `levels`.
    pub fn at_levels(name: &str, levels: u16, test: fn(u16)) -> Vec<Self> {
        let names = [
            (VIP_SERVICE_UNRELIABLE, "unreliable"),
            (VIP_SERVICE_RELIABLE_DELIVERY, "delivery"),
            (VIP_SERVICE_RELIABLE_RECEPTION, "reception"),
        ];
        let chosen = names.into_iter().filter(|(level, _)| level & levels != 0);
        chosen
            .map(|(level, word)| Self::new(format!("{name}::{word}"), move || test(level)))
            .collect()
    }

    /// For a test that takes long. Zero means no deadline.
    pub fn deadline(self, deadline: Duration) -> Self {
        Self { deadline, ..self }
    }

    /// For a test that is about one transport, or about none.
    pub fn only_on(self, transport: &str) -> Self {
        Self { transport: Some(transport.into()), ..self }
    }

    /// The same test under a longer name, with settings of its own that `prepare` makes.
    pub fn variant(self, name: &str, prepare: impl Fn() + 'static) -> Self {
        let (name, plain) = (format!("{name}::{}", self.name), self.test);
        let test = Box::new(move || {
            prepare();
            plain();
        });
        Self { name, test, ..self }
    }

    /// For a test that needs a program. The runner calls `build` before it starts any case.
    pub fn built_by(self, build: impl Fn() + 'static) -> Self {
        Self { build: Box::new(build), ..self }
    }
}

/// Defines a module's `cases()`, from up to three kinds of list, in this order:
///
/// ```text
/// suite! {
///     RELIABLE => [a, b]; // functions of a reliability level, run at each of these
///     "shm" => [c];       // run on this transport only
///     [d, e]              // run on every transport
/// }
/// ```
#[macro_export]
macro_rules! suite {
    (
        $($levels:ident => [$($of_level:ident),* $(,)?];)*
        $($transport:literal => [$($of_transport:ident),* $(,)?];)*
        $([$($plain:ident),* $(,)?])?
    ) => {
        pub fn cases() -> Vec<$crate::Case> {
            use $crate::Case;
            let name = |test| format!("{}::{test}", module_path!().rsplit("::").next().unwrap());
            let groups = [
                $($(Case::at_levels(&name(stringify!($of_level)), $levels, $of_level),)*)*
                $(vec![$(
                    Case::new(name(stringify!($of_transport)), $of_transport).only_on($transport)
                ),*],)*
                $(vec![$(Case::new(name(stringify!($plain)), $plain)),*],)?
            ];
            groups.into_iter().flatten().collect()
        }
    };
}
