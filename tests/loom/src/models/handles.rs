//! A lookup finds its own object or nothing, whatever is destroyed or made meanwhile.

use std::sync::Arc;

use loom::thread;

use crate::handle::Handle;
use crate::slots::Slots;

struct Object {
    handle: Handle,
    uses: u32,
}

fn create(slots: &Slots<Object>) -> Handle {
    slots.insert(|handle| Object { handle, uses: 0 }).unwrap()
}

fn take(slots: &Slots<Object>, handle: Handle) -> Option<Box<Object>> {
    slots.lock(handle).map(|locked| slots.remove(locked))
}

fn with_one_object() -> (Arc<Slots<Object>>, Handle) {
    let slots = Arc::new(Slots::default());
    let handle = create(&slots);
    (slots, handle)
}

/// Says whether the object was found.
fn use_object(slots: &Slots<Object>, handle: Handle) -> bool {
    let Some(mut object) = slots.lock(handle) else { return false };
    assert_eq!(object.handle, handle, "a stale handle found another object");
    assert!(slots.is_live(handle));
    object.uses += 1;
    true
}

#[test]
fn a_lookup_races_a_destroy_and_the_reuse_of_its_slot() {
    loom::model(|| {
        let (slots, old) = with_one_object();
        let shared = slots.clone();
        let user = thread::spawn(move || [(); 2].map(|()| use_object(&shared, old)));
        let uses = take(&slots, old).unwrap().uses;
        let new = create(&slots);
        assert_eq!(new.index(), old.index());
        let [first, second] = user.join().unwrap();
        assert!(first || !second, "a dead handle came back to life");
        assert_eq!(uses, u32::from(first) + u32::from(second));
        assert_eq!(slots.lock(new).unwrap().uses, 0);
    });
}

#[test]
fn one_of_two_destroys_wins_and_spares_the_next_object() {
    loom::model(|| {
        let (slots, old) = with_one_object();
        let shared = slots.clone();
        let replace = move |slots: &Slots<Object>| {
            let has_won = take(slots, old).is_some();
            assert!(!slots.is_live(old), "a destroy has returned, and the handle lives");
            (has_won, create(slots))
        };
        let rival = thread::spawn(move || replace(&shared));
        let (ours, theirs) = (replace(&slots), rival.join().unwrap());
        assert_ne!(ours.0, theirs.0);
        assert!(use_object(&slots, ours.1) && use_object(&slots, theirs.1));
    });
}

/// The progress thread tells a busy object from a dead one in this way.
#[test]
fn a_busy_object_is_never_taken_for_dead() {
    loom::model(|| {
        let (slots, handle) = with_one_object();
        let shared = slots.clone();
        let user = thread::spawn(move || use_object(&shared, handle));
        assert!(slots.try_lock(handle).is_some() || slots.is_live(handle));
        assert!(user.join().unwrap());
    });
}
