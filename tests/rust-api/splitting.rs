//! Buffers that are split into parts, and joined again.

use std::sync::Arc;

use vipl::{Buffer, ErrorKind};
use vipl_tests::safe::*;
use vipl_tests::{PATIENCE, pattern};

suite! {
    "shm" => [
        parts_keep_their_bytes_and_join_only_their_neighbours,
        the_memory_goes_with_the_last_part,
        a_slice_splits_within_its_whole,
    ];
    [the_parts_of_any_buffer_are_in_flight_at_once]
}

fn digits() -> Buffer {
    b"0123456789".to_vec().into()
}

fn parts_keep_their_bytes_and_join_only_their_neighbours() {
    let mut first = digits();
    first.set_len(5);
    let mut second = first.split_off(3);
    let third = second.split_off(4);
    let shape = |part: &Buffer| (part.to_vec(), part.capacity());
    assert_eq!(
        [&first, &second, &third].map(shape),
        [(b"012".into(), 3), (b"34".into(), 4), (vec![], 3)]
    );
    let third = first.join(third).unwrap_err().into_inner();
    fails(first.join(digits().split_off(3)), ErrorKind::InvalidParameter, "neighbouring parts");
    let mut first = second.join(first).unwrap_err().into_inner();
    second.join(third).unwrap();
    first.join(second).unwrap();
    for at in [0, 10] {
        let tail = first.split_off(at);
        first.join(tail).unwrap();
        assert_eq!(shape(&first), (b"01234".into(), 10));
    }
    let address = first.as_ptr();
    let bytes = first.into_vec();
    assert_eq!((bytes.as_ptr(), &bytes[..]), (address, &b"01234"[..]));

    // Two buffers of a pool touch, but each must go back by itself.
    let pool = nic().pool(2, 64).unwrap();
    let [mut low, mut high] = [(); 2].map(|()| pool.try_get().unwrap());
    assert!(low.split_off(0).join(high.split_off(0)).is_err());
}

fn the_memory_goes_with_the_last_part() {
    let pool = nic().pool(1, 64).unwrap();
    let tail = pool.try_get().unwrap().split_off(8);
    assert_eq!(pool.available(), 0);
    drop(tail);
    assert_eq!(pool.available(), 1);

    let bytes: Arc<[u8]> = Arc::from(&b"0123"[..]);
    let mut head = Buffer::from_read_only(bytes.clone());
    let tail = head.split_off(2);
    assert!(tail.is_read_only());
    let (head, error) = head.into_owner::<Arc<[u8]>>().unwrap_err().into_parts();
    assert!(error.to_string().contains("another part"));
    drop(head);
    assert!(Arc::ptr_eq(&tail.into_owner::<Arc<[u8]>>().unwrap(), &bytes));

    let mut head = digits();
    let tail = head.split_off(4);
    assert_eq!((head.into_vec(), tail.into_vec()), (b"0123".into(), b"456789".into()));
}

fn a_slice_splits_within_its_whole() {
    let mut head = digits().slice(2..8);
    let tail = head.split_off(3);
    assert_eq!((&head[..], &tail[..]), (&b"234"[..], &b"567"[..]));
    head.join(tail).unwrap();
    assert_eq!(&head[..], b"234567");
    let tail = head.split_off(3).slice(1..);
    let tail = head.join(tail).unwrap_err().into_inner().unslice();
    let mut head = head.unslice();
    assert_eq!((&head[..], &tail[..]), (&b"01234"[..], &b"56789"[..]));
    head.join(tail).unwrap();
    assert_eq!(head.into_vec(), b"0123456789");
}

fn the_parts_of_any_buffer_are_in_flight_at_once() {
    const PART: usize = 70_001;
    const LEN: usize = 8 * PART;
    let kinds = |nic: &vipl::Nic| {
        let pooled = nic.pool(1, LEN).unwrap().try_get().unwrap();
        [nic.buffer(LEN).unwrap(), vec![0; LEN].into(), pooled]
    };
    let parts = |mut whole: Buffer| {
        let mut parts: Vec<_> = (0..8).rev().map(|index| whole.split_off(index * PART)).collect();
        parts.reverse();
        (whole, parts)
    };
    pair(
        |_, nic, vi| {
            for mut whole in kinds(nic) {
                whole.copy_from_slice(&pattern(1, LEN));
                parts(whole).1.into_iter().for_each(|part| vi.post_send(part).unwrap());
                (0..8).for_each(|_| vi.wait_send(PATIENCE).unwrap().status().unwrap());
            }
        },
        |_, nic, vi| {
            for whole in kinds(nic) {
                let (mut whole, parts) = parts(whole);
                parts.into_iter().for_each(|part| vi.post_recv(part).unwrap());
                (0..8).for_each(|_| {
                    whole.join(vi.wait_recv(PATIENCE).unwrap().into_buffer()).unwrap()
                });
                assert!(*whole == pattern(1, LEN));
            }
        },
    );
}
