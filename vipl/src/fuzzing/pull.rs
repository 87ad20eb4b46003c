//! Pulls, against a peer that scribbles on their slot.

use std::sync::Arc;

use crate::os::mapping::{Mapping, memory_file};
use crate::os::span::{Cursor, Span};
use crate::transport::shm::pull::{PullSource, Puller};
use crate::transport::shm::pull_slot::{Extent, PullSlot};

const FILE: usize = 512;
const GUARD: u8 = 0xFF;

/// The input is a series of payloads, each with the steps of both sides. The reader never gets a byte
/// from outside the file, nor writes outside its buffer. Unless the slot has been scribbled on, it
/// gets the start of the payload, and the writer knows exactly how much.
pub(super) fn pulls(mut input: &[u8]) {
    let file = memory_file(c"vipl-fuzz", 4096).expect("a memory file");
    let memory = Arc::new(Mapping::new(&file, 4096).expect("a mapping"));
    let slot = || PullSlot { memory: memory.clone(), offset: 0 };
    let (mut source, mut puller) = (PullSource::new(slot()), Puller::new(slot()));
    let mut bytes = [GUARD; 3 * FILE];
    for (index, byte) in bytes[FILE..2 * FILE].iter_mut().enumerate() {
        *byte = 1 + (index % 251) as u8;
    }
    let file = Span::of(&bytes[FILE..2 * FILE]);
    let mut record = 0;
    while let Some((&[offset, len, ref steps @ ..], rest)) = input.split_first_chunk::<14>() {
        (input, record) = (rest, record + 1);
        let (offset, len) = (usize::from(offset), usize::from(len) + 1);
        let (mut from, mut into) = (Cursor::default(), Cursor::default());
        let (mut received, mut is_intact) = ([0; FILE], true);
        from.push(file.skip(offset).take(len));
        into.push(Span::of_mut(&mut received[..len]));
        source.start(record, Extent { region: 1, offset, len });
        for (index, &step) in steps.iter().enumerate() {
            if index == 1 {
                puller.start(record);
            }
            match step % 16 {
                0..=10 if index != 0 && into.remaining() != 0 => {
                    let mapped = if step == 0 { None } else { Some(file) };
                    // SAFETY: the file and the buffer are ours.
                    unsafe { puller.pull(mapped, &mut into, usize::from(step) + 1) };
                }
                11 | 12 => assert!(source.poll(&mut from).is_ok() || !is_intact),
                13 => source.close(),
                14 => {
                    let at = memory.span().skip(usize::from(step >> 4) + len % 9).take(1);
                    // SAFETY: the byte is within the mapping.
                    unsafe { at.copy_from(Span::of(steps)) };
                    is_intact = false;
                }
                _ => {}
            }
        }
        source.close();
        assert!(source.poll(&mut from).is_ok() || !is_intact);
        let pulled = len - into.remaining();
        assert!(!received.contains(&GUARD) && received[pulled..].iter().all(|&byte| byte == 0));
        if is_intact {
            assert_eq!(from.remaining(), into.remaining());
            assert_eq!(received[..pulled], bytes[FILE + offset..][..pulled]);
        } else {
            source = PullSource::new(slot());
            slot().close();
        }
    }
}
