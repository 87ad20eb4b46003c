//! Once a target has revoked a grant and waited, the memory is its own again. loom reports any
//! direct copy that is not ordered before the target's next use.

use std::sync::Arc;

use loom::thread;

use crate::grant_table::{GrantTable, Mark};
use crate::os::mapping::Mapping;
use crate::os::span::Span;

const WRITE: u8 = 1;
const READ: u8 = 2;

/// The two have one slot.
const REGIONS: [u32; 2] = [64, 128];

fn span_of(region: u32) -> Span {
    Span::new(136 + region as usize / 8, 8)
}

fn table() -> GrantTable {
    let memory: Arc<Mapping> = Mapping::new(192);
    GrantTable { memory, grants: 0, mark: 64 }
}

/// Makes copies in a thread of its own. It says how many were allowed.
fn initiator(table: &GrantTable, region: u32, copies: u32) -> thread::JoinHandle<usize> {
    let table = table.clone();
    thread::spawn(move || {
        let allowed = (1..=copies).filter(|&count| {
            let granted = table.begin_copy(Mark::new(count, region), WRITE);
            if let Some(span) = granted {
                assert_eq!(span.address, span_of(region).address, "it got another region's range");
                table.memory.write(span, &[count.into()]);
            }
            table.end_copy();
            granted.is_some()
        });
        allowed.count()
    })
}

fn revoke_and_wait(table: &GrantTable, region: u32) {
    if let Some(mark) = table.revoke(region) {
        while table.is_copying(mark) {
            thread::yield_now();
        }
    }
}

#[test]
fn no_copy_outlasts_a_revocation() {
    loom::model(|| {
        let (table, region) = (table(), REGIONS[0]);
        table.publish(region, WRITE, span_of(region));
        let peer = initiator(&table, region, 2);
        revoke_and_wait(&table, region);
        table.memory.write(span_of(region), &[99]);
        peer.join().unwrap();
        assert_eq!(table.memory.read(span_of(region)), [99]);
    });
}

#[test]
fn no_write_outlasts_a_reduction_of_rights() {
    loom::model(|| {
        let (table, region) = (table(), REGIONS[0]);
        table.publish(region, READ | WRITE, span_of(region));
        let peer = initiator(&table, region, 1);
        revoke_and_wait(&table, region);
        table.publish(region, READ, span_of(region));
        table.memory.write(span_of(region), &[99]);
        peer.join().unwrap();
    });
}

#[test]
fn a_slot_that_is_reused_never_lends_its_new_range_to_the_old_region() {
    loom::model(|| {
        let (table, [old, new]) = (table(), REGIONS);
        table.publish(old, WRITE, span_of(old));
        let peer = initiator(&table, old, 1);
        // An eviction does not wait.
        table.revoke(old);
        table.publish(new, WRITE, span_of(new));
        peer.join().unwrap();
    });
}
