//! The rules of thumb that exist only for speed, and a switch for each, so that the benchmark can
//! measure what it gains. docs/architecture.md lists them.

/// Each name is also a row of `tests/bench/heuristics`.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Heuristic {
    BiasedLock,

    Disarming,
    StayingArmed,
    SendBatching,
    CreditPolls,
    LateDoorbell,
    QuietVis,
    PacedPolls,

    Spinning,
    ShortSlices,
    LeavingEvents,
    SpareParker,
    ShortPolls,
    WaitingInPipe,

    LookingAway,
    WriterPrefetch,
    Preparing,
    NextRecord,
    LongRecords,
    InlineBulk,
    AnswerParts,
    NonTemporal,
    Pulls,
    WriteStreams,
}

impl Heuristic {
    /// In an ordinary build this is a constant, so it costs nothing.
    #[cfg(not(feature = "heuristic-switches"))]
    #[inline(always)]
    pub(crate) const fn is_on(self) -> bool {
        true
    }

    /// `BENCH_VIPL_WITHOUT` names those that are off, with commas between.
    #[cfg(feature = "heuristic-switches")]
    #[inline]
    pub(crate) fn is_on(self) -> bool {
        use std::sync::OnceLock;
        static IS_ON: [OnceLock<bool>; 32] = [const { OnceLock::new() }; 32];
        let read = || {
            let off = std::env::var("BENCH_VIPL_WITHOUT").unwrap_or_default();
            !off.split(',').any(|name| name == format!("{self:?}"))
        };
        *IS_ON[self as usize].get_or_init(read)
    }
}
