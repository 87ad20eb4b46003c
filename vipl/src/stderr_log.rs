//! Writes diagnostics to standard error, as `VIPL_LOG` asks. The library itself never calls this.

use std::io;

use tracing::level_filters::LevelFilter;
use tracing_subscriber::filter::Targets;
use tracing_subscriber::fmt::FormattedFields;
use tracing_subscriber::layer::SubscriberExt;

use crate::via::error::{Error, Result};
use crate::via::settings::squeezed;

/// It takes no lock, which a fork could leave held, and each line is one write.
struct Stderr;

impl io::Write for Stderr {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        crate::os::thread::without_sigpipe(|| nix::unistd::write(io::stderr(), bytes))
            .or(Ok(bytes.len()))
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// Checks `VIPL_LOG`, and installs a subscriber unless the process has one.
pub fn install() -> Result<()> {
    let value = std::env::var_os("VIPL_LOG").unwrap_or_default();
    let filter = parse(&squeezed(&value.to_string_lossy()));
    if !tracing::dispatcher::has_been_set() {
        let lines = tracing_subscriber::fmt::layer().with_writer(|| Stderr).event_format(Line);
        let targets =
            filter.clone().unwrap_or_else(|| Targets::new().with_default(LevelFilter::WARN));
        let _ = tracing::subscriber::set_global_default(
            tracing_subscriber::registry().with(lines).with(targets),
        );
    }
    filter.map(drop).ok_or_else(|| {
        let expected = "off, error, warn, info, debug, or a filter such as vipl::connect=debug";
        Error::parameter(format!("VIPL_LOG={value:?} is not valid: expected {expected}")).logged()
    })
}

/// Whether this text has already been written as a warning.
pub fn has_warned(text: &str) -> bool {
    tracing::enabled!(target: "vipl::error", tracing::Level::WARN)
        && crate::via::error::has_warned(text)
}

fn parse(value: &str) -> Option<Targets> {
    let targets: Targets = if value.is_empty() { "warn" } else { value }.parse().ok()?;
    // Any other word would be read as a target, and so silence everything.
    let is_ours = targets.iter().all(|(target, _)| target.starts_with("vipl"));
    // A filter that names only targets adds to the warnings, and does not hide them.
    let default = targets.default_level().unwrap_or(LevelFilter::WARN);
    is_ours.then(|| targets.with_default(default))
}

struct Line;

impl<S, N> tracing_subscriber::fmt::FormatEvent<S, N> for Line
where
    S: tracing::Subscriber + for<'a> tracing_subscriber::registry::LookupSpan<'a>,
    N: for<'a> tracing_subscriber::fmt::FormatFields<'a> + 'static,
{
    fn format_event(
        &self,
        context: &tracing_subscriber::fmt::FmtContext<'_, S, N>,
        mut writer: tracing_subscriber::fmt::format::Writer<'_>,
        event: &tracing::Event<'_>,
    ) -> std::fmt::Result {
        write!(
            writer,
            "vipl[{}] {}: ",
            std::process::id(),
            event.metadata().level().as_str().to_lowercase()
        )?;
        for span in context.event_scope().into_iter().flat_map(|scope| scope.from_root()) {
            let extensions = span.extensions();
            let fields = extensions.get::<FormattedFields<N>>().map_or("", |fields| fields);
            write!(writer, "{}{{{fields}}}: ", span.name())?;
        }
        context.field_format().format_fields(writer.by_ref(), event)?;
        writeln!(writer)
    }
}
