//! Carries out a batch: checks it, cuts its ranges into pieces, and keeps a window of those posted.

use std::collections::VecDeque;
use std::sync::Arc;

use super::Batch;
use super::range::LentRanges;
use crate::api::task::budget::take_turns;
use crate::api::task::dispatcher::Outcome;
use crate::via::error::{Error, Result};
use crate::{Descriptor, Fault, Operation, Refused, Reliability, SharedSendQueue, Transfer};
use crate::{WorkQueue, provider};

/// A piece may be copied in one go under the VI's lock, so this bounds how long others wait for that.
const PIECE_BYTES: usize = 1 << 20;

/// What a batch has posted at most. It keeps a fast link busy while its thread wakes, and it is all
/// that other work on the VI can find ahead of it.
const WINDOW_BYTES: usize = 8 << 20;
const WINDOW_PIECES: usize = 256;

/// How much a batch posts before other batches get a turn on its thread.
const TURN_BYTES: usize = 1 << 20;

/// What a piece counts for in a turn, besides its bytes.
const PIECE_COST: usize = 2 << 10;

/// A batch that costs no more than this is posted by its caller, which is quicker than waking a thread.
const SMALL_BATCH: usize = 128 << 10;

impl Batch {
    pub(super) fn is_small(&self) -> bool {
        let mut cost = 0_usize;
        for range in &self.ranges {
            cost = cost.saturating_add(PIECE_COST).saturating_add(range.len());
        }
        cost <= SMALL_BATCH
    }

    fn prepare(&mut self, queue: &SharedSendQueue) -> Result<()> {
        if queue.attributes().reliability == Reliability::Unreliable {
            return Err(Error::parameter("a batch needs a reliable VI"));
        }
        let ptag = &queue.live.bindings.ptag;
        for (index, range) in self.ranges.iter_mut().enumerate() {
            let prepared = range.prepare(ptag);
            prepared.map_err(|error| error.within(format_args!("range {index} of the batch")))?;
        }
        if let Some(work) = &mut self.notification {
            let prepared = work.prepare(WorkQueue::Send, ptag, queue.live.max_transfer_size());
            prepared.map_err(|error| error.within("the batch's notification"))?;
        }
        Ok(())
    }
}

pub(super) async fn run(queue: SharedSendQueue, mut batch: Batch) -> Result<Batch, Refused<Batch>> {
    if let Err(error) = batch.prepare(&queue) {
        return Err(Refused::new(batch, error));
    }
    let ranges = Arc::new(LentRanges(std::mem::take(&mut batch.ranges)));
    let mut window = Window::new(&queue);
    window.post_all(&ranges).await;
    while window.finish_oldest().await {}
    // A piece stays posted only if the VI itself has gone, as it has in a forked child.
    if let Some(LentRanges(ranges)) = Arc::into_inner(ranges) {
        batch.ranges = ranges;
    }
    // Every read has its bytes by now, and a send never overtakes a write. So this needs no fence.
    if window.failure.is_none()
        && let Some(mut work) = batch.notification.take()
    {
        let operands = *work.operands_mut();
        let mut work = window.note(queue.send(work).outcome().await);
        // The batch may be sent again, and a swap must then expect the same value.
        *work.operands_mut() = operands;
        batch.notification = Some(work);
    }
    if let Some(error) = window.into_failure() {
        return Err(Refused::new(batch, error));
    }
    for range in &mut batch.ranges {
        range.on_success();
    }
    Ok(batch)
}

/// The pieces that are posted, and the outcome of those that have finished.
struct Window<'a> {
    queue: &'a SharedSendQueue,
    posted: VecDeque<(Transfer, usize)>,
    bytes: usize,
    /// The first failure. Nothing is posted after it.
    failure: Option<Error>,
    may_have_written: bool,
}

impl<'a> Window<'a> {
    fn new(queue: &'a SharedSendQueue) -> Self {
        Self { queue, posted: VecDeque::new(), bytes: 0, failure: None, may_have_written: false }
    }

    async fn post_all(&mut self, ranges: &Arc<LentRanges>) {
        let longest = PIECE_BYTES.min(self.queue.live.max_transfer_size());
        let mut turn = 0;
        for (index, range) in ranges.0.iter().enumerate() {
            for offset in (0..range.len()).step_by(longest) {
                let len = longest.min(range.len() - offset);
                while self.bytes + len > WINDOW_BYTES || self.posted.len() == WINDOW_PIECES {
                    self.finish_oldest().await;
                }
                if self.failure.is_some() {
                    return;
                }
                self.posted.push_back((self.queue.send(ranges.piece(index, offset, len)), len));
                self.bytes += len;
                turn += len + PIECE_COST;
                if turn >= TURN_BYTES {
                    turn = 0;
                    take_turns().await;
                }
            }
        }
    }

    /// Waits for the oldest piece. It is false if none is posted.
    async fn finish_oldest(&mut self) -> bool {
        let Some((transfer, len)) = self.posted.pop_front() else { return false };
        let outcome = transfer.outcome().await;
        self.bytes -= len;
        self.note(outcome);
        true
    }

    /// Records an outcome, and gives its descriptor back.
    fn note(&mut self, outcome: Outcome) -> Descriptor {
        match outcome {
            Ok(done) => {
                self.may_have_written |= done.operation() == Operation::RdmaWrite;
                done.into_descriptor()
            }
            Err(refused) => {
                let (descriptor, error) = refused.into_parts();
                self.may_have_written |= error.fault() == Some(Fault::Transport);
                self.failure.get_or_insert(error);
                descriptor
            }
        }
    }

    fn into_failure(self) -> Option<Error> {
        let error = self.failure?;
        // `Flushed` promises that nothing has changed at the peer, which must hold for the whole batch.
        if error.fault() == Some(Fault::Flushed) && self.may_have_written {
            return Some(provider::explain(self.queue.live.handle, Fault::Transport));
        }
        Some(error)
    }
}
