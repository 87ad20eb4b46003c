//! The biased lock keeps threads apart while its bias is given, withdrawn and given again.

use std::sync::Arc;

use loom::cell::UnsafeCell;
use loom::thread;

use crate::os::biased::{BiasedLock, Guard};

/// loom fails the model if two threads touch the cell with no order between them.
type Counter = UnsafeCell<u32>;

fn count(guard: Guard<'_, Counter>) -> u32 {
    // SAFETY: that is what the model checks.
    guard.with_mut(|count| unsafe {
        *count += 1;
        *count
    })
}

fn biased_to_this_thread() -> Arc<BiasedLock<Counter>> {
    let lock = Arc::new(BiasedLock::new(Counter::new(0)));
    assert_eq!([count(lock.lock()), count(lock.lock())], [1, 2]);
    lock
}

#[test]
fn the_bias_passes_to_another_thread() {
    let mut model = loom::model::Builder::new();
    model.preemption_bound = Some(3);
    model.check(|| {
        let lock = biased_to_this_thread();
        let shared = lock.clone();
        let rival = thread::spawn(move || (0..3).for_each(|_| _ = count(shared.lock())));
        (0..2).for_each(|_| _ = count(lock.lock()));
        rival.join().unwrap();
        assert_eq!(count(lock.lock()), 8);
    });
}

#[test]
fn a_look_that_gives_up_leaves_the_next_thread_waiting() {
    loom::model(|| {
        let lock = biased_to_this_thread();
        let shared = lock.clone();
        let rival = thread::spawn(move || {
            let has_looked = shared.try_lock().map(count).is_some();
            count(shared.lock());
            has_looked
        });
        count(lock.lock());
        let has_looked = rival.join().unwrap();
        assert_eq!(count(lock.lock()), 5 + u32::from(has_looked));
    });
}
