//! Tasks share their executor and their pools fairly, on an executor that knows nothing of the library.

use std::cell::Cell;
use std::pin::{Pin, pin};
use std::task::{Context, Waker};

use futures_lite::future::{block_on, or, poll_fn, poll_once};
use futures_lite::{AsyncReadExt, AsyncWriteExt};
use vipl::{Access, Descriptor, Vi};
use vipl_tests::safe::*;
use vipl_tests::two;

use crate::streams::streams;

suite! {
    "shm" => [
        a_pool_with_free_buffers_still_yields,
        ready_transfers_in_a_select_still_yield,
        a_pool_serves_its_waiters_in_turn,
        futures_that_are_polled_only_once_get_through,
    ];
    [
        a_select_over_two_vis_yields,
        small_reads_and_writes_of_a_stream_yield,
    ]
}

const STEPS: usize = 3000;

/// Runs a task that takes `STEPS` steps, and checks that it returns to its executor every few hundred.
#[track_caller]
fn assert_yields(mut step: impl AsyncFnMut()) {
    let (in_a_row, mut longest) = (Cell::new(0), 0);
    let mut task = pin!(async {
        for _ in 0..STEPS {
            step().await;
            in_a_row.set(in_a_row.get() + 1);
        }
    });
    block_on(poll_fn(|context| {
        let polled = task.as_mut().poll(context);
        longest = in_a_row.take().max(longest);
        polled
    }));
    assert!(longest <= 300, "{longest} steps in a row");
}

fn a_select_over_two_vis_yields() {
    let next = async |vi: &mut Vi| drop(vi.recv_up_to_async(1).await.unwrap());
    two(
        |peer| {
            let nic = nic();
            let listener = listen(peer, &nic);
            let [mut quiet, mut busy, mut other] = [(); 3].map(|()| accept(&listener, &nic.vi()));
            peer.meet();
            assert_yields(async || or(next(&mut quiet), next(&mut busy)).await);
            assert_yields(async || or(next(&mut busy), next(&mut other)).await);
            peer.meet();
        },
        |peer| {
            let (nic, address) = (nic(), address(peer));
            let [_quiet, mut busy, mut other] = [(); 3].map(|()| connect(&address, &nic.vi()));
            for _ in 0..STEPS {
                send(&nic, &mut busy, b"1");
                send(&nic, &mut busy, b"2");
                send(&nic, &mut other, b"3");
            }
            peer.meet();
            peer.meet();
        },
    );
}

fn small_reads_and_writes_of_a_stream_yield() {
    streams(
        |peer, mut stream| {
            peer.meet();
            assert_yields(async || stream.read_exact(&mut [0; 8]).await.unwrap());
            assert_yields(async || stream.write_all(&[1]).await.unwrap());
            assert_yields(async || assert_eq!(stream.read(&mut [0]).await.unwrap(), 0));
            peer.meet();
        },
        |peer, mut stream| {
            block_on(stream.write_all(&[0; 8 * STEPS])).unwrap();
            stream.shutdown_write().unwrap();
            peer.meet();
            peer.meet();
        },
    );
}

fn a_pool_with_free_buffers_still_yields() {
    let pool = nic().pool(1, 8).unwrap();
    assert_yields(async || drop(pool.get_async().await));
}

fn ready_transfers_in_a_select_still_yield() {
    pair_with(
        |builder| builder.access(Access::READ),
        |peer, _, vi| {
            let (vi, remote) = (vi.into_shared().unwrap(), offered(peer));
            let read = || vi.send(Descriptor::rdma_read(vec![0; 8].into(), remote));
            assert_yields(async || drop(or(vi.recv(vec![0]), or(read(), read())).await.unwrap()));
            peer.meet();
        },
        |peer, nic, _vi| {
            let region = nic.shared_region(8, Access::READ).unwrap();
            offer(peer, &region);
            peer.meet();
        },
    );
}

fn futures_that_are_polled_only_once_get_through() {
    let pool = nic().pool(1, 8).unwrap();
    let ready = (0..STEPS).filter(|_| block_on(poll_once(pool.get_async())).is_some()).count();
    assert!(ready > STEPS * 9 / 10, "{ready} were ready");
}

fn a_pool_serves_its_waiters_in_turn() {
    fn poll<T>(future: &mut Pin<Box<impl Future<Output = T>>>) -> Option<T> {
        match future.as_mut().poll(&mut Context::from_waker(Waker::noop())) {
            std::task::Poll::Ready(value) => Some(value),
            std::task::Poll::Pending => None,
        }
    }
    let pool = nic().pool(1, 8).unwrap();
    let buffer = pool.try_get().unwrap();
    let [mut first, mut leaver, mut woken_leaver, mut last] =
        [(); 4].map(|()| Box::pin(pool.get_async()));
    for waiter in [&mut first, &mut leaver, &mut woken_leaver, &mut last] {
        assert!(poll(waiter).is_none());
    }
    drop((leaver, buffer));
    // Nobody jumps the line, though the first in it has not run yet.
    assert!(pool.try_get().is_none() && pool.get(MOMENT).is_err() && poll(&mut last).is_none());
    drop(poll(&mut first).unwrap());
    assert!(poll(&mut last).is_none());
    drop(woken_leaver);
    drop(poll(&mut last).unwrap());
    assert_eq!(pool.available(), 1);
}
