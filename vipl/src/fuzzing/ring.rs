//! A ring, against a peer that scribbles on it.

use std::collections::VecDeque;
use std::sync::Arc;

use crate::os::mapping::{Mapping, memory_file};
use crate::os::span::{Cursor, Span};
use crate::transport::shm::ring::{Layout, Reader, Writer};

/// A writer and a reader use a ring, which the input may scribble on. Neither ever reaches outside
/// it, and until the first scribble, every record and bulk byte arrives whole and in order. The input
/// also drives `pulls`.
pub fn ring(input: &[u8]) -> usize {
    const LAYOUT: Layout = Layout {
        lines_read: 0,
        bulk_written: 64,
        bulk_read: 128,
        records: 192,
        lines: 16,
        bulk: 2048,
        bulk_len: 256,
    };
    super::pull::pulls(input);
    let file = memory_file(c"vipl-fuzz", 4096).expect("a memory file");
    let memory = Arc::new(Mapping::new(&file, 4096).expect("a mapping"));
    let records = memory.span().skip(LAYOUT.records).take(LAYOUT.lines as usize * 64);
    let (mut writer, mut reader) = (Writer::new(&memory, LAYOUT), Reader::new(&memory, LAYOUT));
    let (mut expected, mut expected_bulk) = (VecDeque::new(), VecDeque::new());
    let (mut is_intact, mut arrived, mut steps) = (true, 0, input);
    while let Some((&[action, size], rest)) = steps.split_first_chunk() {
        steps = rest;
        let payload = &rest[..rest.len().min(usize::from(size)).min(248)];
        let (mut private, mut bulk) = ([0; 256], Cursor::default());
        // SAFETY: each span is checked to be within the mapping, and the rest is ours.
        unsafe {
            match action % 32 {
                0..=9 => match writer.reserve(payload.len()) {
                    Ok(Some(room)) => {
                        assert!(records.contains(room));
                        writer.commit(room.copy_from(Span::of(payload)));
                        expected.push_back(payload);
                    }
                    other => assert!(!is_intact || (other.is_ok() && !expected.is_empty())),
                },
                10..=20 => match reader.peek() {
                    Ok(Some(record)) => {
                        assert!(records.contains(record));
                        let len = Span::of_mut(&mut private).copy_from(record);
                        assert!(!is_intact || expected.pop_front() == Some(&private[..len]));
                        reader.consume();
                        arrived += usize::from(is_intact);
                    }
                    other => assert!(!is_intact || (other.is_ok() && expected.is_empty())),
                },
                21..=25 => {
                    bulk.push(Span::of(payload));
                    assert!(writer.write_bulk(&mut bulk, 128).is_ok() || !is_intact);
                    expected_bulk.extend(&payload[..payload.len() - bulk.remaining()]);
                }
                26 => {
                    if let Ok(Some(whole)) = reader.peek_bulk(size.into()) {
                        assert!(
                            memory
                                .span()
                                .skip(LAYOUT.bulk)
                                .take(LAYOUT.bulk_len as usize)
                                .contains(whole)
                        );
                    }
                }
                27..=30 => {
                    bulk.push(Span::of_mut(&mut private[..=usize::from(size)]));
                    assert!(reader.read_bulk(&mut bulk, 128).is_ok() || !is_intact);
                    let read = &private[..usize::from(size) + 1 - bulk.remaining()];
                    let is_next = |&byte| expected_bulk.pop_front() == Some(byte);
                    assert!(!is_intact || read.iter().all(is_next));
                }
                // One byte of a counter or of a line's first word, so that a stamp can survive.
                _ => {
                    let at = usize::from(size) % 19 * 64 + usize::from(action >> 5);
                    memory.span().skip(at).take(1).copy_from(Span::of(rest));
                    is_intact = false;
                }
            }
        }
    }
    for guard in [records.len + LAYOUT.records, LAYOUT.bulk + LAYOUT.bulk_len as usize] {
        let mut found = [1; 768];
        // SAFETY: the range is within the mapping.
        unsafe { Span::of_mut(&mut found).copy_from(memory.span().skip(guard)) };
        assert_eq!(found, [0; 768]);
    }
    arrived
}
