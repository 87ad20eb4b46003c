//! Remote atomics from Rust. The conformance suite has their rules.

use std::sync::atomic::Ordering::SeqCst;

use vipl::{Access, Descriptor, ErrorKind, Fault, Nic, Operation, Transport, Vi};
use vipl_tests::safe::*;
use vipl_tests::{PATIENCE, two};

use crate::rdma::{KINDS, open};

suite! {
    [
        they_give_the_old_value_and_a_refusal_costs_nothing,
        they_are_atomic_across_transports_and_with_the_target,
    ]
}

fn fetched(vi: &mut Vi, atomic: Descriptor) -> u64 {
    vi.send(atomic).unwrap().fetched().unwrap()
}

fn they_give_the_old_value_and_a_refusal_costs_nothing() {
    pair_with(
        open,
        |peer, nic, mut vi| {
            let at = offered(peer).offset(8);
            fails(
                vi.send(Descriptor::fetch_add(at.offset(4), 1)),
                ErrorKind::InvalidParameter,
                "multiple of 8",
            );
            let added = vi.send(Descriptor::fetch_add(at, u64::MAX).user_data(5)).unwrap();
            assert_eq!(
                (added.operation(), added.fetched(), added.user_data()),
                (Operation::FetchAdd, Some(40), 5)
            );
            assert_eq!(fetched(&mut vi, Descriptor::compare_swap(at, 40, 1)), 39);
            assert_eq!(fetched(&mut vi, Descriptor::compare_swap(at, 39, 2)), 39);
            let read = vi.send(Descriptor::rdma_read(nic.buffer(8).unwrap(), at)).unwrap();
            assert_eq!((number(&read), read.fetched()), (2, None));
            vi.post_send(Descriptor::fetch_add(at.offset(8), 1)).unwrap();
            let outside = vi.wait_send(PATIENCE).unwrap();
            assert_eq!((outside.status(), outside.fetched()), (Err(Fault::RdmaProtection), None));
        },
        |peer, nic, vi| {
            let region = nic.region(20, Access::READ_WRITE).unwrap();
            region.atomic(8).store(40, SeqCst);
            offer(peer, &region);
            vi.wait_closed(PATIENCE).unwrap();
            assert_eq!((region.load(0), region.load(8)), (0, 2));
        },
    );
}

/// Each adder must see values that no other sees, so together they see each value once.
fn they_are_atomic_across_transports_and_with_the_target() {
    const ROUNDS: usize = 1500;
    let transports = || {
        let under_test = vipl_tests::transport();
        let all = [Transport::Shm, Transport::Tcp, Transport::Verbs].into_iter();
        all.filter(move |&one| one != Transport::Verbs || under_test == "verbs")
    };
    two(
        |peer| {
            let nic = Nic::builder().transports(transports()).open().unwrap();
            let listener = listen(peer, &nic);
            let _vis: Vec<_> = transports().map(|_| accept(&listener, &open(nic.vi()))).collect();
            for make in KINDS {
                let region = make(&nic, 16, Access::READ_WRITE).unwrap();
                offer(peer, &region);
                let mut seen = Vec::new();
                while region.load(8) != transports().count() as u64 {
                    seen.extend((0..50).map(|_| region.atomic(0).fetch_add(1, SeqCst)));
                    std::thread::sleep(std::time::Duration::from_micros(10));
                }
                seen.extend((0..transports().count() * ROUNDS).map(|_| peer.hear()));
                seen.sort();
                assert!(seen.into_iter().eq(0..region.load(0)));
            }
        },
        |peer| {
            let address = address(peer);
            let connect = |transport| {
                let nic = Nic::builder().transports([transport]).open().unwrap();
                let vi = connect(&address, &open(nic.vi()));
                assert_eq!(vi.transport(), Some(transport));
                vi
            };
            let mut vis: Vec<_> = transports().map(connect).collect();
            for _ in KINDS {
                let at = offered(peer);
                let add = move |vi: &mut Vi| {
                    let mut seen = Vec::new();
                    while seen.len() < ROUNDS {
                        let old = fetched(vi, Descriptor::fetch_add(at, 1));
                        let swapped = fetched(vi, Descriptor::compare_swap(at, old + 1, old + 2));
                        seen.extend(
                            [old].into_iter().chain((swapped == old + 1).then_some(swapped)),
                        );
                        if seen.len() + 1 == ROUNDS {
                            seen.push(fetched(vi, Descriptor::fetch_add(at, 1)));
                        }
                    }
                    fetched(vi, Descriptor::fetch_add(at.offset(8), 1));
                    seen
                };
                std::thread::scope(|scope| {
                    let adders: Vec<_> =
                        vis.iter_mut().map(|vi| scope.spawn(move || add(vi))).collect();
                    let seen: Vec<_> =
                        adders.into_iter().flat_map(|adder| adder.join().unwrap()).collect();
                    seen.into_iter().for_each(|value| peer.tell(value));
                });
            }
        },
    );
}
