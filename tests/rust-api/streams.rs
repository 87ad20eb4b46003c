//! Byte streams, blocking and through futures-io. The `services` suite has tokio.

use std::io::{self, BufRead, ErrorKind::*, IoSlice, Read, Write};
use std::time::Duration;

use futures_lite::future::{block_on, poll_once, zip};
use vipl::{Access, CloseReason, ErrorKind, Reliability, Stream, StreamListener};
use vipl_tests::safe::*;
use vipl_tests::{PATIENCE, Peer, pattern, two};

suite! {
    "shm" => [
        only_a_fitting_vi_carries_a_stream,
        accepted_bytes_outlive_the_writer_while_the_reader_is_stopped,
        idle_streams_stay_small_as_they_come_and_go,
    ];
    "tcp" => [an_exit_waits_for_a_reader_that_is_stopped];
    [
        writes_and_reads_of_any_size_keep_the_bytes,
        a_write_that_fills_the_pipe_keeps_no_hold_on_its_bytes,
        a_write_may_have_more_slices_than_a_system_call,
        a_half_closed_stream_still_answers,
        a_dead_peer_is_no_end_of_file,
        a_write_to_a_closed_peer_fails,
        writes_wait_for_a_slow_reader_and_survive_a_drop,
        tiny_writes_wait_too,
        a_dropped_stream_waits_for_a_stopped_reader,
        a_dropped_stream_waits_for_a_suspended_reader,
        a_dropped_stream_goes_when_its_stopped_reader_dies,
        accepted_bytes_survive_an_exit_straight_after_an_async_write,
        a_read_that_times_out_loses_nothing,
        both_directions_flow_at_once_in_one_task,
        dropped_reads_and_writes_lose_nothing,
        the_listener_passes_over_clients_that_fail,
        a_stream_outlasts_a_suspension,
    ]
}

fn bind(peer: &Peer) -> StreamListener {
    let nic = nic();
    let listener = StreamListener::bind(&nic, "test").unwrap();
    peer.tell_host(nic.host());
    listener
}

pub fn streams(first: impl FnOnce(&Peer, Stream), second: impl FnOnce(&Peer, Stream)) {
    two(
        |peer| {
            let stream = bind(peer).accept(PATIENCE).unwrap();
            first(peer, stream)
        },
        |peer| second(peer, Stream::connect(&nic(), &address(peer), PATIENCE).unwrap()),
    );
}

fn rest(mut stream: impl Read) -> Vec<u8> {
    let mut bytes = Vec::new();
    stream.read_to_end(&mut bytes).unwrap();
    bytes
}

fn reason(error: &io::Error) -> CloseReason {
    *error.get_ref().unwrap().downcast_ref().unwrap()
}

fn writes_and_reads_of_any_size_keep_the_bytes() {
    const LEN: usize = 6 << 20;
    let size = |rng: &mut fastrand::Rng| {
        let bits = rng.u32(..19);
        rng.usize(..1 << bits)
    };
    streams(
        |_, stream| {
            let ((mut reader, mut writer), bytes) = (stream.split(), pattern(1, LEN));
            let mut left = &bytes[..];
            std::thread::scope(|scope| {
                scope.spawn(move || {
                    let mut rng = fastrand::Rng::with_seed(1);
                    while !left.is_empty() {
                        let piece = &left[..left.len().min(size(&mut rng))];
                        let (head, tail) = piece.split_at(rng.usize(..=piece.len()));
                        let count =
                            writer.write_vectored(&[head, &[], tail].map(IoSlice::new)).unwrap();
                        assert_eq!(count == 0, piece.is_empty());
                        left = &left[count..];
                    }
                });
                let (mut rng, mut room, mut at) =
                    (fastrand::Rng::with_seed(2), vec![0; 1 << 19], 0);
                while at < LEN {
                    let count = reader.read(&mut room[..size(&mut rng)]).unwrap();
                    assert!(room[..count] == bytes[at..][..count]);
                    at += count;
                }
                assert_eq!(rest(&mut reader), b"");
            });
        },
        |_, stream| {
            let (mut reader, mut writer) = stream.split();
            assert_eq!(io::copy(&mut reader, &mut writer).unwrap(), LEN as u64);
        },
    );
}

/// The length is odd, so that some write is cut where the stopped peer's pipe is full.
fn a_write_that_fills_the_pipe_keeps_no_hold_on_its_bytes() {
    const LEN: usize = 50_001;
    streams(
        |peer, mut stream| {
            peer.meet();
            peer.stop();
            stream.set_write_timeout(MOMENT);
            let (mut bytes, mut count) = (pattern(0, LEN), 0);
            while let Ok(written) = stream.write(&bytes) {
                assert_eq!(written, LEN);
                count += 1;
                bytes.copy_from_slice(&pattern(count, LEN));
            }
            peer.resume();
            peer.tell(count);
            stream.set_write_timeout(PATIENCE);
            stream.shutdown_write().unwrap();
            peer.meet();
        },
        |peer, stream| {
            peer.meet();
            let (count, bytes) = (peer.hear() as usize, rest(stream));
            assert!(count >= 4 && bytes.len() == count * LEN);
            assert!((0..).zip(bytes.chunks(LEN)).all(|(seed, part)| part == pattern(seed, LEN)));
            peer.meet();
        },
    );
}

fn a_write_may_have_more_slices_than_a_system_call() {
    let bytes = pattern(1, 60_000);
    streams(
        |peer, mut stream| {
            let slices: Vec<_> = bytes.chunks(20).map(IoSlice::new).collect();
            for _ in 0..3 {
                assert_eq!(stream.write_vectored(&slices).unwrap(), bytes.len());
                stream.flush().unwrap();
            }
            stream.shutdown_write().unwrap();
            peer.meet();
        },
        |peer, stream| {
            assert!(rest(stream) == bytes.repeat(3));
            peer.meet();
        },
    );
}

fn a_half_closed_stream_still_answers() {
    streams(
        |_, mut stream| {
            assert_eq!(stream.transport().unwrap().to_string(), vipl_tests::transport());
            let lines: Vec<_> = (&mut stream).lines().map(Result::unwrap).collect();
            assert_eq!(stream.read(&mut [0]).unwrap(), 0);
            stream.write_all(lines.join("+").as_bytes()).unwrap();
        },
        |_, mut stream| {
            ["one\nt", "wo\n"].iter().for_each(|part| stream.write_all(part.as_bytes()).unwrap());
            (0..2).for_each(|_| stream.shutdown_write().unwrap());
            assert_eq!(stream.write(b"x").unwrap_err().kind(), BrokenPipe);
            assert_eq!(rest(&mut stream), b"one+two");
            eventually("the peer to go", || stream.close_reason().is_some());
            assert_eq!(rest(&mut stream), b"");
        },
    );
}

fn a_dead_peer_is_no_end_of_file() {
    streams(
        |peer, mut stream| {
            peer.meet();
            peer.kill();
            let mut bytes = Vec::new();
            for _ in 0..2 {
                let error = stream.read_to_end(&mut bytes).unwrap_err();
                assert_eq!(
                    (error.kind(), reason(&error)),
                    (ConnectionReset, CloseReason::PeerDied)
                );
            }
            assert!(bytes == pattern(1, 500_000));
        },
        |peer, mut stream| {
            stream.write_all(&pattern(1, 500_000)).and_then(|()| stream.flush()).unwrap();
            peer.meet();
            peer.hear();
        },
    );
}

fn a_write_to_a_closed_peer_fails() {
    streams(
        |peer, mut stream| {
            // The peer closes while we wait for it to read.
            stream.set_write_timeout(MOMENT);
            while stream.write(&[0; 50_000]).is_ok() {}
            stream.set_write_timeout(None);
            peer.meet();
            let error = io::copy(&mut io::repeat(0), &mut stream).unwrap_err();
            assert_eq!((error.kind(), reason(&error)), (BrokenPipe, CloseReason::PeerDisconnected));
            assert!(stream.flush().is_err() && stream.shutdown_write().is_err());
            assert_eq!(rest(stream), b"");
        },
        |peer, _stream| peer.meet(),
    );
}

/// Writes until the stream is full, drops it and exits. Only then does the other end read.
fn fill_and_leave(piece: usize, least: usize) {
    // What the link lets be on its way, and what has landed in the reader's buffers.
    const MOST: usize = (2 << 20) + 4 * (64 << 10);
    streams(
        |peer, stream| {
            let written = peer.hear() as usize;
            peer.await_exit();
            assert!(rest(stream) == pattern(1, 2 * MOST)[..written]);
        },
        |peer, mut stream| {
            let (bytes, mut written) = (pattern(1, 2 * MOST), 0);
            stream.set_write_timeout(MOMENT);
            eventually("a full stream", || {
                loop {
                    match stream.write(&bytes[written..][..piece]) {
                        Ok(count) => written += count,
                        Err(error) => break assert_eq!(error.kind(), TimedOut),
                    }
                    assert!(written <= MOST);
                }
                written >= least
            });
            peer.tell(written as u64);
        },
    );
}

fn writes_wait_for_a_slow_reader_and_survive_a_drop() {
    fill_and_leave(100_000, 1 << 20);
}

fn tiny_writes_wait_too() {
    fill_and_leave(1, 10_000);
}

/// Longer than a disconnect waits for a peer that makes no progress.
const PAST_A_DISCONNECT: Duration = Duration::from_millis(1500);

/// Writes `pattern(1, ..)` in pieces until a write times out, and says how much was accepted.
fn fill(stream: &mut Stream, piece: usize) -> usize {
    let (bytes, mut written) = (pattern(1, 8 << 20), 0);
    stream.set_write_timeout(MOMENT);
    loop {
        match stream.write(&bytes[written..][..piece]) {
            Ok(count) => written += count,
            Err(error) if error.kind() == TimedOut => return written,
            Err(error) => panic!("{error}"),
        }
    }
}

#[track_caller]
fn assert_filled(stream: Stream, written: u64) {
    assert!(written > 0 && rest(stream) == pattern(1, 8 << 20)[..written as usize]);
}

fn a_dropped_stream_waits_for_a_stopped_reader() {
    let start = Holdings::now();
    streams(
        |peer, mut stream| {
            peer.meet();
            peer.stop();
            let written = fill(&mut stream, 60_000);
            drop(stream);
            std::thread::sleep(PAST_A_DISCONNECT);
            peer.resume();
            peer.tell(written as u64);
        },
        |peer, stream| {
            peer.meet();
            assert_filled(stream, peer.hear());
        },
    );
    eventually("everything to go", || Holdings::now() == start);
}

fn a_dropped_stream_waits_for_a_suspended_reader() {
    streams(
        |peer, mut stream| {
            let written = fill(&mut stream, 60_000);
            peer.meet();
            peer.meet();
            assert_eq!(stream.write(b"x").unwrap_err().kind(), TimedOut);
            drop(stream);
            std::thread::sleep(PAST_A_DISCONNECT);
            peer.tell(written as u64);
        },
        |peer, stream| {
            peer.meet();
            vipl::suspend(PATIENCE, None).unwrap();
            peer.meet();
            let written = peer.hear();
            vipl::resume().unwrap();
            assert_filled(stream, written);
        },
    );
}

fn a_dropped_stream_goes_when_its_stopped_reader_dies() {
    let start = Holdings::now();
    streams(
        |peer, mut stream| {
            peer.meet();
            peer.stop();
            fill(&mut stream, 60_000);
            drop(stream);
            peer.kill();
        },
        |peer, _stream| {
            peer.meet();
            peer.hear();
        },
    );
    eventually("everything to go", || Holdings::now() == start);
}

/// The pieces go as short records, as long ones and as bulk bytes, which fill different rings.
fn accepted_bytes_outlive_the_writer_while_the_reader_is_stopped() {
    const PIECES: [usize; 5] = [1, 1000, 4000, 20_000, 65_536];
    let (near, far) = std::os::unix::net::UnixStream::pair().unwrap();
    let (near, far) = (Peer::over(near.into()), Peer::over(far.into()));
    let writer = || {
        let (nic, address) = (nic(), address(&far));
        let streams = PIECES.map(|_| Stream::connect(&nic, &address, PATIENCE).unwrap());
        far.meet();
        for (mut stream, piece) in streams.into_iter().zip(PIECES) {
            far.tell(fill(&mut stream, piece) as u64);
        }
    };
    let writer = vipl_tests::spawn(writer);
    two(
        |reader| {
            near.tell_host(reader.hear_host());
            reader.meet();
            reader.stop();
            near.meet();
            let counts = PIECES.map(|_| near.hear());
            nix::sys::wait::waitpid(writer, None).unwrap();
            reader.resume();
            counts.into_iter().for_each(|count| reader.tell(count));
        },
        |peer| {
            let mut listener = bind(peer);
            let streams = PIECES.map(|_| listener.accept(PATIENCE).unwrap());
            peer.meet();
            for stream in streams {
                assert_filled(stream, peer.hear());
            }
        },
    );
}

/// The reader stops just before it owes a credit report, which would reset a socket that was closed.
fn an_exit_waits_for_a_reader_that_is_stopped() {
    const FIRST: usize = 500_000;
    let (near, far) = std::os::unix::net::UnixStream::pair().unwrap();
    let (near, far) = (Peer::over(near.into()), Peer::over(far.into()));
    let writer = vipl_tests::spawn(|| {
        let mut stream = Stream::connect(&nic(), &address(&far), PATIENCE).unwrap();
        stream.write_all(&[0; FIRST]).unwrap();
        far.meet();
        far.tell(fill(&mut stream, 60_000) as u64);
    });
    two(
        |reader| {
            near.tell_host(reader.hear_host());
            reader.meet();
            reader.stop();
            near.meet();
            let written = near.hear();
            // Longer than the exit waits for anything but a stream.
            std::thread::sleep(Duration::from_millis(4500));
            reader.resume();
            reader.tell(written);
            nix::sys::wait::waitpid(writer, None).unwrap();
        },
        |peer| {
            let mut stream = bind(peer).accept(PATIENCE).unwrap();
            stream.read_exact(&mut vec![0; FIRST]).unwrap();
            peer.meet();
            assert_filled(stream, peer.hear());
        },
    );
}

fn accepted_bytes_survive_an_exit_straight_after_an_async_write() {
    const LEN: usize = 3 << 19;
    streams(
        |_, stream| assert!(rest(stream) == pattern(1, LEN)),
        |_, mut stream| {
            let bytes = pattern(1, LEN);
            block_on(futures_lite::AsyncWriteExt::write_all(&mut stream, &bytes)).unwrap();
        },
    );
}

/// From the second round on, the heap would hand out used memory, which it must clear.
fn idle_streams_stay_small_as_they_come_and_go() {
    const COUNT: usize = 50;
    let private_kib = || -> usize {
        let status = std::fs::read_to_string("/proc/self/status").unwrap();
        status.split("RssAnon:").nth(1).unwrap().split_whitespace().next().unwrap().parse().unwrap()
    };
    two(
        |peer| {
            let (mut listener, start) = (bind(peer), private_kib());
            for _ in 0..4 {
                let mut streams = [(); COUNT].map(|()| listener.accept(PATIENCE).unwrap());
                streams.iter_mut().for_each(|stream| stream.read_exact(&mut [0; 5]).unwrap());
                let each = private_kib().saturating_sub(start) / COUNT;
                assert!(each < 128, "each stream holds {each} KiB");
            }
        },
        |peer| {
            let (nic, address) = (nic(), address(peer));
            for _ in 0..4 * COUNT {
                Stream::connect(&nic, &address, PATIENCE).unwrap().write_all(b"hello").unwrap();
            }
        },
    );
}

fn a_read_that_times_out_loses_nothing() {
    streams(
        |peer, mut stream| {
            for timeout in [Duration::ZERO, MOMENT] {
                stream.set_read_timeout(timeout);
                assert_eq!(stream.read(&mut [0]).unwrap_err().kind(), TimedOut);
            }
            assert_eq!(stream.read(&mut []).unwrap(), 0);
            stream.set_read_timeout(None);
            peer.meet();
            assert_eq!(rest(stream), b"late");
        },
        |peer, mut stream| {
            peer.meet();
            stream.write_all(b"late").unwrap();
        },
    );
}

fn both_directions_flow_at_once_in_one_task() {
    use futures_lite::{AsyncReadExt, AsyncWriteExt};
    const LEN: usize = 8 << 20;
    let exchange = async |stream: Stream, ours: u64| {
        let ((mut reader, mut writer), mut bytes) = (stream.split(), Vec::new());
        let writing = async {
            AsyncWriteExt::write_all(&mut writer, &pattern(ours, LEN)).await?;
            writer.close().await
        };
        let (written, read) =
            zip(writing, AsyncReadExt::read_to_end(&mut reader, &mut bytes)).await;
        written.and(read).unwrap();
        assert!(bytes == pattern(1 - ours, LEN));
    };
    two(
        |peer| block_on(async { exchange(bind(peer).accept_async().await.unwrap(), 0).await }),
        |peer| {
            let (nic, address) = (nic(), address(peer));
            block_on(async {
                exchange(Stream::connect_async(&nic, &address, PATIENCE).await.unwrap(), 1).await
            })
        },
    );
}

fn dropped_reads_and_writes_lose_nothing() {
    use futures_lite::{AsyncReadExt, AsyncWriteExt};
    const LEN: usize = 5 << 20;
    streams(
        |_, mut stream| {
            let (mut bytes, mut room) = (Vec::<u8>::new(), [0; 30_000]);
            let mut once =
                |room: &mut [u8]| block_on(poll_once(AsyncReadExt::read(&mut stream, room)));
            while let count @ 1.. = vipl_tests::until("a read", || once(&mut room)).unwrap() {
                bytes.extend(&room[..count]);
            }
            assert!(bytes == pattern(1, LEN));
        },
        |_, mut stream| {
            let (bytes, mut at) = (pattern(1, LEN), 0);
            while at < LEN {
                let once = || block_on(poll_once(AsyncWriteExt::write(&mut stream, &bytes[at..])));
                at += vipl_tests::until("a write", once).unwrap();
            }
            vipl_tests::until("the close", || block_on(poll_once(stream.close()))).unwrap();
        },
    );
}

fn the_listener_passes_over_clients_that_fail() {
    const CLIENTS: u8 = 20;
    two(
        |peer| {
            let mut listener = bind(peer);
            fails(listener.accept(MOMENT), ErrorKind::Timeout, "client");
            peer.meet();
            let mut marks: Vec<_> = (0..CLIENTS)
                .flat_map(|_| {
                    let once = || block_on(poll_once(listener.accept_async()));
                    rest(vipl_tests::until("a client", once).unwrap())
                })
                .collect();
            marks.sort();
            assert!(marks.into_iter().eq(0..CLIENTS));
        },
        |peer| {
            let (nic, address) = (&nic(), &address(peer));
            peer.meet();
            let other = nic.vi().reliability(Reliability::Unreliable).create().unwrap();
            fails(other.connect(address, PATIENCE), ErrorKind::Rejected, "");
            std::thread::scope(|scope| {
                for mark in 0..CLIENTS {
                    scope.spawn(move || {
                        Stream::connect(nic, address, PATIENCE).unwrap().write_all(&[mark]).unwrap()
                    });
                }
            });
        },
    );
}

fn only_a_fitting_vi_carries_a_stream() {
    two(
        |peer| {
            let nic = nic();
            let (listener, cq, srq) = (listen(peer, &nic), nic.cq().unwrap(), nic.srq().unwrap());
            let stream = |builder| Stream::new(accept(&listener, &builder));
            let small = || nic.vi().max_transfer_size(10);
            fails(Stream::new(small().create().unwrap()), ErrorKind::InvalidState, "connected");
            fails(stream(small().flow_control(false)), ErrorKind::InvalidParameter, "flow control");
            fails(stream(small().access(Access::READ)), ErrorKind::InvalidParameter, "no RDMA");
            fails(stream(small().send_cq(&cq)), ErrorKind::Resource, "completion queue");
            fails(stream(small().srq(&srq)), ErrorKind::InvalidState, "shared receive queue");
            assert_eq!(rest(stream(small().ptag(&nic.ptag().unwrap())).unwrap()), pattern(1, 95));
        },
        |peer| {
            let (small, address) = (nic().vi().max_transfer_size(10), address(peer));
            (0..4).for_each(|_| drop(connect(&address, &small)));
            Stream::new(connect(&address, &small)).unwrap().write_all(&pattern(1, 95)).unwrap();
        },
    );
}

fn a_stream_outlasts_a_suspension() {
    const LEN: usize = 4 << 20;
    streams(
        |_, mut stream| {
            let mut bytes = vec![0; LEN];
            for piece in bytes.chunks_mut(LEN / 4) {
                vipl::suspend(PATIENCE, None).and_then(|()| vipl::resume()).unwrap();
                stream.read_exact(piece).unwrap();
            }
            assert!(bytes == pattern(1, LEN));
        },
        |_, mut stream| {
            stream.write_all(&pattern(1, LEN)).unwrap();
            assert_eq!(rest(stream), b"");
        },
    );
}
