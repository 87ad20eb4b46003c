//! Whenever the writer closes a pull, both sides agree on how much was pulled, and none of that is
//! what the writer stored afterwards. A copy that is discarded may race, so the payload is atomic here.

use loom::sync::atomic::Ordering::Relaxed;
use loom::thread;

use crate::os::mapping::Mapping;
use crate::pull_slot::{Extent, PullSlot};

const PAYLOAD: Extent = Extent { region: 1, offset: 32, len: 16 };
const SENT: u64 = 7;
const RECORD: u64 = 3;

/// The writer's slot, which is open, and a reader that gives the words that it has confirmed.
fn start_pull() -> (PullSlot, thread::JoinHandle<Vec<u64>>) {
    let memory = Mapping::new(64);
    for offset in [PAYLOAD.offset, PAYLOAD.offset + 8] {
        memory.word(offset).store(SENT, Relaxed);
    }
    let (ours, theirs) =
        (PullSlot { memory: memory.clone(), offset: 0 }, PullSlot { memory, offset: 0 });
    ours.open(RECORD, PAYLOAD);
    let reader = thread::spawn(move || {
        let mut words = Vec::new();
        let Some((payload, mut progress)) = theirs.find(RECORD) else { return words };
        while progress.pulled() < payload.len {
            let word = theirs.memory.word(payload.offset + progress.pulled()).load(Relaxed);
            let Some(after) = theirs.confirm(progress, 8) else { break };
            words.push(word);
            progress = after;
        }
        words
    });
    (ours, reader)
}

#[test]
fn what_was_confirmed_is_what_was_sent() {
    loom::model(|| {
        let (slot, reader) = start_pull();
        let pulled = slot.close().pulled();
        for offset in [PAYLOAD.offset, PAYLOAD.offset + 8] {
            slot.memory.word(offset).store(SENT + 1, Relaxed);
        }
        assert_eq!(reader.join().unwrap(), vec![SENT; pulled / 8]);
    });
}

#[test]
fn a_late_reader_confirms_nothing_of_the_next_payload() {
    loom::model(|| {
        let (slot, reader) = start_pull();
        let pulled = slot.close().pulled();
        slot.open(RECORD + 1, Extent { offset: 48, ..PAYLOAD });
        assert_eq!(reader.join().unwrap(), vec![SENT; pulled / 8]);
        assert_eq!(slot.progress().pulled(), 0);
    });
}
