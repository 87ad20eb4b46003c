//! tokio's traits, and how its tasks are woken.

use std::future::poll_fn;
use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::task::{Context, Poll, Wake, Waker};
use std::thread::ThreadId;
use std::time::{Duration, Instant};

use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt};
use tokio::time::timeout;
use vipl::{Address, Nic};
use vipl_tests::safe::*;
use vipl_tests::{PATIENCE, pattern};

use crate::streams;

suite! {
    [
        halves_in_two_tasks_echo_everything,
        reads_that_time_out_lose_no_line,
        data_moves_while_the_runtime_is_blocked,
        the_runtime_itself_wakes_a_reader,
        a_runtime_without_io_serves_a_nic_that_has_not_asked_for_it,
    ]
}

/// Notes whether it is called on the thread that made it, outside the polls of its future.
struct Witness {
    task: Waker,
    thread: ThreadId,
    is_polling: AtomicBool,
    was_woken_here: AtomicBool,
}

impl Wake for Witness {
    fn wake(self: Arc<Self>) {
        if std::thread::current().id() == self.thread && !self.is_polling.load(SeqCst) {
            self.was_woken_here.store(true, SeqCst);
        }
        self.task.wake_by_ref();
    }
}

async fn is_woken_by_runtime(future: impl Future) -> bool {
    let task = poll_fn(|context| Poll::Ready(context.waker().clone())).await;
    let (thread, is_polling, was_woken_here) =
        (std::thread::current().id(), false.into(), false.into());
    let (witness, mut future) =
        (Arc::new(Witness { task, thread, is_polling, was_woken_here }), pin!(future));
    poll_fn(|_| {
        witness.is_polling.store(true, SeqCst);
        let polled = future.as_mut().poll(&mut Context::from_waker(&witness.clone().into()));
        witness.is_polling.store(false, SeqCst);
        polled.map(drop)
    })
    .await;
    witness.was_woken_here.load(SeqCst)
}

/// On a loaded machine the progress thread may often be first, but without the driver it always is.
fn the_runtime_itself_wakes_a_reader() {
    const PAUSE: Duration = Duration::from_micros(300);
    streams(
        async |peer, mut stream| {
            let nic = Nic::builder().tokio(true).open().unwrap();
            let listener = nic.listen("messages").unwrap();
            peer.tell_host(nic.host());
            let mut vi = accept(&listener, &nic.vi());
            let (deadline, mut count) = (Instant::now() + PATIENCE, [0; 2]);
            while count.iter().any(|&count| count < 5) {
                assert!(Instant::now() < deadline, "the runtime woke them {count:?} times");
                stream.write_u8(0).await.unwrap();
                count[0] += u32::from(is_woken_by_runtime(stream.read_u8()).await);
                count[1] += u32::from(is_woken_by_runtime(vi.recv_up_to_async(0)).await);
            }
        },
        async |peer, mut stream| {
            let mut vi = connect(&Address::new(peer.hear_host(), "messages").unwrap(), &nic().vi());
            while stream.read_u8().await.is_ok() {
                std::thread::sleep(PAUSE);
                stream.write_u8(0).await.unwrap();
                std::thread::sleep(PAUSE);
                vi.send(Vec::new()).unwrap();
            }
        },
    );
}

/// Another crate may have turned the feature on, and a program that does not use it must not panic.
fn a_runtime_without_io_serves_a_nic_that_has_not_asked_for_it() {
    pair(
        |peer, _, mut vi| {
            let runtime = tokio::runtime::Builder::new_current_thread().build().unwrap();
            let (message, ()) = runtime.block_on(async {
                tokio::join!(biased; vi.recv_up_to_async(9), async { peer.meet() })
            });
            assert_eq!(message.unwrap().data(), b"late");
        },
        |peer, nic, mut vi| {
            peer.meet();
            send(nic, &mut vi, b"late");
        },
    );
}

fn halves_in_two_tasks_echo_everything() {
    const LEN: usize = 10 << 20;
    streams(
        async |_, stream| {
            let (mut reader, mut writer) = stream.split();
            assert_eq!(tokio::io::copy_buf(&mut reader, &mut writer).await.unwrap(), LEN as u64);
            writer.shutdown().await.unwrap();
        },
        async |_, stream| {
            let ((mut reader, mut writer), mut bytes) = (stream.split(), Vec::new());
            let writing = tokio::spawn(async move { writer.write_all(&pattern(1, LEN)).await });
            reader.read_to_end(&mut bytes).await.unwrap();
            writing.await.unwrap().unwrap();
            assert!(bytes == pattern(1, LEN));
        },
    );
}

/// The pauses reach from a spin, through a sleep in the runtime, to one that the library ends.
fn reads_that_time_out_lose_no_line() {
    const COUNT: u64 = 400;
    streams(
        async |_, mut stream| {
            let mut lines = (&mut stream).lines();
            for count in 0..COUNT {
                let line = loop {
                    if let Ok(line) = timeout(Duration::from_millis(3), lines.next_line()).await {
                        break line.unwrap();
                    }
                };
                assert_eq!(line, Some(count.to_string()));
                lines.get_mut().write_u8(1).await.unwrap();
            }
            assert_eq!(lines.next_line().await.unwrap(), None);
        },
        async |_, mut stream| {
            for count in 0..COUNT {
                std::thread::sleep(Duration::from_micros((1 << (count % 14)) - 1));
                stream.write_all(format!("{count}\n").as_bytes()).await.unwrap();
                stream.read_u8().await.unwrap();
            }
            stream.shutdown().await.unwrap();
        },
    );
}

/// A task that waits for its runtime to wake it must not keep the progress thread from its work.
fn data_moves_while_the_runtime_is_blocked() {
    const LEN: usize = 1_500_000;
    streams(
        async |peer, mut stream| {
            for _ in 0..50 {
                let byte = stream.read_u8().await.unwrap();
                stream.write_u8(byte).await.unwrap();
            }
            let reading = tokio::spawn(async move {
                let mut bytes = Vec::new();
                stream.read_to_end(&mut bytes).await.map(|_| bytes)
            });
            tokio::time::sleep(Duration::from_micros(1)).await;
            // These block the runtime's only thread, until more than a pipe holds has left the peer.
            peer.meet();
            peer.meet();
            assert!(reading.await.unwrap().unwrap() == pattern(1, LEN));
        },
        async |peer, mut stream| {
            for _ in 0..50 {
                stream.write_u8(1).await.unwrap();
                stream.read_u8().await.unwrap();
            }
            peer.meet();
            stream.write_all(&pattern(1, LEN)).await.unwrap();
            stream.shutdown().await.unwrap();
            peer.meet();
        },
    );
}
