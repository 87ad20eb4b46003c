//! Writes diagnostics to standard error, as `VIPL_LOG` asks. The library itself never calls this.

use std::cell::Cell;
use std::fmt::Write;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use slab::Slab;
use tracing::level_filters::LevelFilter;
use tracing::span::{Attributes, Id, Record};
use tracing::{Event, Metadata, Subscriber};
use tracing_subscriber::field::RecordFields;
use tracing_subscriber::filter::Targets;
use tracing_subscriber::fmt::FormatFields;
use tracing_subscriber::fmt::format::{DefaultFields, Writer};
use tracing_subscriber::layer::SubscriberExt;

use crate::os::fork::PerProcess;
use crate::os::stderr::write_line;
use crate::os::sync::Lock;
use crate::settings::squeezed;
use crate::via::error::{Error, Result};

/// Checks `VIPL_LOG`, and installs a subscriber unless the process has one.
pub fn install() -> Result<()> {
    let value = std::env::var_os("VIPL_LOG").unwrap_or_default();
    let filter = parse(&squeezed(&value.to_string_lossy()));
    if !tracing::dispatcher::has_been_set() {
        let targets =
            filter.clone().unwrap_or_else(|| Targets::new().with_default(LevelFilter::WARN));
        let _ = tracing::subscriber::set_global_default(Lines::default().with(targets));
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
    if is_ours { Some(targets.with_default(default)) } else { None }
}

/// Writes each event as one line. The usual registry and `fmt` layer keep thread-locals that panic
/// in a thread's last destructors, from where programs call the library.
#[derive(Default)]
struct Lines {
    /// How many lines have been dropped since the last one, because standard error was full.
    lost: AtomicU64,
}

/// A span's text starts with that of its parents, so it need not keep them.
struct Span {
    text: String,
    handles: usize,
}

static SPANS: PerProcess<Lock<Slab<Span>>> = PerProcess::new();

thread_local! {
    /// How many spans the thread is in, and the outermost of them.
    static ENTERED: Cell<(usize, [u64; 8])> = const { Cell::new((0, [0; 8])) };
}

/// A span is missing only in a forked child.
fn with_span<T>(id: &Id, work: impl FnOnce(&mut Span) -> T) -> Option<T> {
    SPANS.get().lock().get_mut(id.into_u64() as usize - 1).map(work)
}

/// The spans around an event or a new span.
fn context(parent: Option<&Id>, is_contextual: bool) -> String {
    let (depth, entered) = ENTERED.get();
    let current = entered.into_iter().take(depth).next_back().filter(|_| is_contextual);
    let id = parent.cloned().or(current.map(Id::from_u64));
    id.and_then(|id| with_span(&id, |span| span.text.clone())).unwrap_or_default()
}

fn text_of(fields: impl RecordFields) -> String {
    let mut text = String::new();
    let _ = DefaultFields::new().format_fields(Writer::new(&mut text), fields);
    text
}

impl Subscriber for Lines {
    fn enabled(&self, _: &Metadata<'_>) -> bool {
        true
    }

    fn new_span(&self, new: &Attributes<'_>) -> Id {
        let (around, name) = (context(new.parent(), new.is_contextual()), new.metadata().name());
        let span = Span { text: format!("{around}{name}{{{}}}: ", text_of(new)), handles: 1 };
        Id::from_u64(SPANS.get().lock().insert(span) as u64 + 1)
    }

    // The library's spans have all their fields from the start.
    fn record(&self, _: &Id, _: &Record<'_>) {}

    fn record_follows_from(&self, _: &Id, _: &Id) {}

    fn clone_span(&self, id: &Id) -> Id {
        with_span(id, |span| span.handles += 1);
        id.clone()
    }

    fn try_close(&self, id: Id) -> bool {
        let is_last = with_span(&id, |span| {
            span.handles -= 1;
            span.handles == 0
        });
        is_last == Some(true) && SPANS.get().lock().try_remove(id.into_u64() as usize - 1).is_some()
    }

    fn enter(&self, id: &Id) {
        let (depth, mut entered) = ENTERED.get();
        if let Some(place) = entered.get_mut(depth) {
            *place = id.into_u64();
        }
        ENTERED.set((depth + 1, entered));
    }

    fn exit(&self, _: &Id) {
        let (depth, entered) = ENTERED.get();
        ENTERED.set((depth.saturating_sub(1), entered));
    }

    fn event(&self, event: &Event<'_>) {
        let (process, mut line) = (std::process::id(), String::new());
        let lost = self.lost.swap(0, Relaxed);
        if lost != 0 {
            let _ = writeln!(
                line,
                "vipl[{process}] warn: {lost} lines were lost: standard error was full"
            );
        }
        let level = event.metadata().level().as_str().to_lowercase();
        let around = context(event.parent(), event.is_contextual());
        let _ = writeln!(line, "vipl[{process}] {level}: {around}{}", text_of(event));
        if !write_line(line.as_bytes()) {
            self.lost.fetch_add(lost + 1, Relaxed);
        }
    }
}
