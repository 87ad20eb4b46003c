//! What libvipl needs in order to live in a C program. Like `provider`, it may change at any time.

pub use crate::os::caller::Call;
pub use crate::os::heap::Allocator;
pub use crate::os::libfabric;
pub use crate::os::unwind::contain;

/// Opens a NIC as if `VIPL_JOB` named that job.
pub fn open_nic_in_job(name: &str, job: &str) -> crate::Result<crate::provider::Handle> {
    let mut overrides = crate::settings::Overrides::default();
    overrides.values.insert("VIPL_JOB", job.into());
    crate::provider::open_nic_with(name, &overrides)
}

/// For a tool that must see every call and thread. From now on no post or poll is done inline, and
/// each new thread of the library calls `hook` with true as it starts and with false as it ends.
pub fn observe(hook: fn(bool)) {
    crate::os::fence::forbid();
    crate::os::thread::HOOK.get_or_init(|| hook);
}
