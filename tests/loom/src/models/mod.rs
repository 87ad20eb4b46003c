//! The models, and the two ends of a small ring that they share.

mod bias;
mod grants;
mod handles;
mod pulls;
mod rings;
mod sleep;

use std::collections::VecDeque;
use std::sync::Arc;

use crate::os::mapping::Mapping;
use crate::record::Found;
use crate::ring::{Layout, Reader, Writer};

const LAYOUT: Layout = Layout {
    lines_read: 0,
    bulk_written: 64,
    bulk_read: 128,
    records: 320,
    lines: 8,
    bulk: 832,
    bulk_len: 128,
};
const DOORBELLS: [usize; 2] = [192, 256];
const LEN: usize = 960;

type Record = Vec<u64>;

/// Records that take these numbers of lines, and all differ.
fn records(lines: &[usize]) -> VecDeque<Record> {
    (1..).zip(lines).map(|(number, lines)| vec![number; 8 * lines - 7]).collect()
}

struct Producer {
    memory: Arc<Mapping>,
    writer: Writer,
    unsent: VecDeque<Record>,
}

struct Consumer {
    memory: Arc<Mapping>,
    reader: Reader,
    expected: VecDeque<Record>,
}

fn ends(records: VecDeque<Record>) -> (Producer, Consumer) {
    let memory = Mapping::new(LEN);
    let (writer, reader) = (Writer::new(&memory, LAYOUT), Reader::new(&memory, LAYOUT));
    (
        Producer { memory: memory.clone(), writer, unsent: records.clone() },
        Consumer { memory, reader, expected: records },
    )
}

impl Producer {
    /// Says whether there was a record, and room for it.
    fn send(&mut self) -> bool {
        let Some(record) = self.unsent.front() else { return false };
        let Some(room) = self.writer.reserve(8 * record.len()).unwrap() else {
            return false;
        };
        self.memory.write(room, record);
        self.writer.commit(room.len);
        self.unsent.pop_front().is_some()
    }
}

impl Consumer {
    /// Checks the next record, if there is one, and says whether that reported room.
    fn receive(&mut self) -> Option<bool> {
        let record = self.reader.peek().unwrap()?;
        assert_eq!(Some(self.memory.read(record)), self.expected.pop_front());
        Some(self.reader.consume())
    }

    /// The same, as the reader of a stream does it.
    fn receive_and_erase(&mut self) -> Option<bool> {
        let has_reported = self.reader.report_if_due();
        let record = match self.reader.look() {
            Found::Nothing => return None,
            Found::Unknown => return self.receive(),
            Found::Record(record) => record,
        };
        assert_eq!(Some(self.memory.read(record)), self.expected.pop_front());
        self.reader.erase(record.len);
        self.reader.pass(record.len);
        Some(has_reported)
    }
}
