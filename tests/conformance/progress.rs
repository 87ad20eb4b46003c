//! A caller that is stuck inside one VI holds up no other.

use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

use vipl_tests::ffi::*;

suite! {
    DELIVERY => [a_vi_whose_lock_is_held_delays_only_itself];
}

static IS_STUCK: AtomicBool = AtomicBool::new(false);

/// Stands for a page that a slow file system must bring.
extern "C" fn wait_in_fault(_: i32) {
    IS_STUCK.store(true, SeqCst);
    while IS_STUCK.load(SeqCst) {
        call!(libc::usleep(1000));
    }
}

fn is_progress_thread_asleep() -> bool {
    std::fs::read_dir("/proc/self/task").unwrap().any(|thread| {
        let stat = std::fs::read_to_string(thread.unwrap().path().join("stat"));
        stat.is_ok_and(|stat| stat.contains("(vipl-progress) S"))
    })
}

fn a_vi_whose_lock_is_held_delays_only_itself(level: u16) {
    connected(
        level,
        |end| {
            let (other, page) = (end.join(end.nic.vi(level)), end.memory(4096));
            let (vi, held_up) = (end.vi, end.recv(&[]));
            let (free, slow) = (end.descriptor(0, &[]), Desc::new(page, 0, &[]));
            other.post(Recv, free);
            page.protect(libc::PROT_NONE);
            call!(libc::signal(libc::SIGSEGV, wait_in_fault as *const () as libc::sighandler_t));
            let post = Shared::new(move || _ = vi.post(Send, slow));
            let poster = std::thread::spawn(move || post.get()());
            until("the post to get stuck", || IS_STUCK.load(SeqCst));

            end.meet();
            end.meet();
            // Nobody polls, so only the progress thread can do these.
            assert_eq!(free.await_status(), RECEIVED);
            // The stuck VI's event is still unread, and must not keep that thread spinning.
            until("the progress thread to sleep", is_progress_thread_asleep);
            end.join(end.nic.vi(level));
            let reports = vipl::provider::process_reports(|pid| pid == std::process::id()).unwrap();
            let answer = reports[0].device.as_ref().expect("`vipl stat` gets an answer");
            assert!(!answer.is_whole && answer.vis.len() == 3, "{answer:?}");
            assert_eq!(held_up.status(), 0);
            page.protect(libc::PROT_READ | libc::PROT_WRITE);
            IS_STUCK.store(false, SeqCst);
            poster.join().unwrap();
            assert_eq!(held_up.await_status(), RECEIVED);
        },
        |end| {
            let other = end.join(end.nic.vi(level));
            let receive = end.recv(&[]);
            end.meet();
            end.sent(end.send(&[]), SENT);
            end.meet();
            other.post(Send, end.descriptor(0, &[]));
            end.join(end.nic.vi(level));
            end.received(receive, RECEIVED);
        },
    );
}
