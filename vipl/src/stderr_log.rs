//! Writes diagnostics to standard error, as `VIPL_LOG` asks. The library itself never calls this.

use std::fmt::Write;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};

use tracing::level_filters::LevelFilter;
use tracing::{Event, Subscriber, span};
use tracing_subscriber::field::RecordFields;
use tracing_subscriber::filter::Targets;
use tracing_subscriber::fmt::FormatFields;
use tracing_subscriber::fmt::format::{DefaultFields, Writer};
use tracing_subscriber::layer::{Context, Layer, SubscriberExt};
use tracing_subscriber::registry::LookupSpan;

use crate::os::stderr::write_line;
use crate::via::error::{Error, Result};
use crate::via::settings::squeezed;

/// Checks `VIPL_LOG`, and installs a subscriber unless the process has one.
pub fn install() -> Result<()> {
    let value = std::env::var_os("VIPL_LOG").unwrap_or_default();
    let filter = parse(&squeezed(&value.to_string_lossy()));
    if !tracing::dispatcher::has_been_set() {
        let targets =
            filter.clone().unwrap_or_else(|| Targets::new().with_default(LevelFilter::WARN));
        let _ = tracing::subscriber::set_global_default(
            tracing_subscriber::registry().with(Lines::default()).with(targets),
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

/// Writes each event as one line. The `fmt` layer would do so through a thread-local, which panics
/// in a thread's last destructors, and whose first use aborts if memory is short.
#[derive(Default)]
struct Lines {
    /// How many standard error has had no room for, since it last had.
    lost: AtomicU64,
    /// The registry has such thread-locals too, so it is left alone until it knows a span.
    has_spans: AtomicBool,
}

struct SpanFields(String);

fn add_fields(text: &mut String, fields: impl RecordFields) {
    let _ = DefaultFields::new().format_fields(Writer::new(text), fields);
}

impl<S: Subscriber + for<'a> LookupSpan<'a>> Layer<S> for Lines {
    fn on_new_span(&self, new: &span::Attributes<'_>, id: &span::Id, context: Context<'_, S>) {
        let mut fields = String::new();
        add_fields(&mut fields, new);
        context.span(id).inspect(|span| span.extensions_mut().insert(SpanFields(fields)));
        self.has_spans.store(true, Relaxed);
    }

    fn on_record(&self, id: &span::Id, values: &span::Record<'_>, context: Context<'_, S>) {
        if let Some(span) = context.span(id)
            && let Some(SpanFields(fields)) = span.extensions_mut().get_mut()
        {
            fields.push(' ');
            add_fields(fields, values);
        }
    }

    fn on_event(&self, event: &Event<'_>, context: Context<'_, S>) {
        let (process, mut line) = (std::process::id(), String::new());
        let lost = self.lost.swap(0, Relaxed);
        if lost != 0 {
            let _ = writeln!(
                line,
                "vipl[{process}] warn: {lost} lines were lost: standard error was full"
            );
        }
        let level = event.metadata().level().as_str().to_lowercase();
        let _ = write!(line, "vipl[{process}] {level}: ");
        let scope = self.has_spans.load(Relaxed).then(|| context.event_scope(event)).flatten();
        for span in scope.into_iter().flat_map(|scope| scope.from_root()) {
            let extensions = span.extensions();
            let fields = extensions.get().map_or("", |SpanFields(fields)| fields);
            let _ = write!(line, "{}{{{fields}}}: ", span.name());
        }
        add_fields(&mut line, event);
        line.push('\n');
        if !write_line(line.as_bytes()) {
            self.lost.fetch_add(lost + 1, Relaxed);
        }
    }
}
