//! Faults that a sanitizer must report. `tests/sanitize` runs them to show that it is on.

use std::hint::black_box;
use std::time::{Duration, Instant};

use vipl_ffi::{VIP_NIC_ATTRIBUTES, VIP_NIC_HANDLE, VIP_SUCCESS, VipOpenNic, VipQueryNic};

/// The faulty write is the library's, so a library that was built without checks goes unreported.
fn main() {
    let mut nic = VIP_NIC_HANDLE::default();
    // SAFETY: both pointers are valid.
    assert_eq!(unsafe { VipOpenNic(c"lo".as_ptr(), &mut nic) }, VIP_SUCCESS);
    let place = black_box(Box::into_raw(Box::<VIP_NIC_ATTRIBUTES>::default()));
    let (nic, address) = (nic.addr(), place.expose_provenance());
    // SAFETY: it is not sound, on purpose.
    let write = move || unsafe { VipQueryNic(nic as _, address as _) };
    match std::env::args().nth(1).as_deref() {
        Some("race") => {
            let end = Instant::now() + Duration::from_secs(20);
            let race = move || while Instant::now() < end && write() == VIP_SUCCESS {};
            std::thread::spawn(race);
            race();
        }
        Some("use-after-free") => {
            // SAFETY: it came from a box.
            drop(unsafe { Box::from_raw(place) });
            write();
        }
        _ => panic!("name a fault: race or use-after-free"),
    }
}
