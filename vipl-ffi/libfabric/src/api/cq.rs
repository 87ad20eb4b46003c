//! The calls on a completion queue.

use std::ffi::{CStr, c_char, c_int, c_void};
use std::ptr;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;

use vipl::Fault;
use vipl::provider::{self, Status};
use vipl::runtime::libfabric::*;

use super::domain::OpenDomain;
use super::object::{self, Class, check_flags, unknown_command};
use crate::completions::{Completion, Completions};
use crate::domain::Domain;
use crate::error::{AGAIN, Errno, Result, code_of, refusal};
use crate::signal::{Deadline, Signal};

/// Both vipl's CQ and ours grow as needed, so the program's size does not matter.
const FIRST_SIZE: usize = 1024;

pub struct CompletionQueue {
    pub domain: Arc<Domain>,
    pub key: usize,
    format: u32,
    signal: Option<Arc<Signal>>,
    /// By `fi_cq_signal`.
    is_interrupted: AtomicBool,
}

impl Class for CompletionQueue {
    type Head = fid_cq;
    const CLASS: usize = FI_CLASS_CQ;

    fn ops() -> &'static fi_ops {
        static OPS: fi_ops = fi_ops { control, ..object::ops(close) };
        &OPS
    }
}

static CQ_OPS: fi_ops_cq = fi_ops_cq {
    size: size_of::<fi_ops_cq>(),
    read,
    readfrom,
    readerr,
    sread,
    sreadfrom,
    signal,
    strerror,
};

/// # Safety
/// The buffer has room for the entry with that index.
#[inline]
unsafe fn write_entry(format: u32, buffer: Opaque, index: usize, completion: Completion) {
    let Completion { context, flags, len, data, .. } = completion;
    let (op_context, buf, data) = (context as Opaque, ptr::null_mut(), data.into());
    // SAFETY: as the caller promises.
    unsafe {
        match format {
            FI_CQ_FORMAT_DATA => {
                let entry = fi_cq_data_entry { op_context, flags, len, buf, data };
                buffer.cast::<fi_cq_data_entry>().add(index).write(entry);
            }
            FI_CQ_FORMAT_TAGGED => {
                let entry = fi_cq_tagged_entry { op_context, flags, len, buf, data, tag: 0 };
                buffer.cast::<fi_cq_tagged_entry>().add(index).write(entry);
            }
            FI_CQ_FORMAT_MSG => {
                let entry = fi_cq_msg_entry { op_context, flags, len };
                buffer.cast::<fi_cq_msg_entry>().add(index).write(entry);
            }
            _ => buffer.cast::<fi_cq_entry>().add(index).write(fi_cq_entry { op_context }),
        }
    }
}

impl CompletionQueue {
    /// With a `count` of 0 it only moves data, and says whether there is an entry.
    ///
    /// # Safety
    /// The buffer has room for `count` entries.
    #[inline]
    unsafe fn read(&self, buffer: Opaque, count: usize) -> Result<usize> {
        let mut tables = self.domain.tables.lock();
        tables.progress(self.key, count.max(1))?;
        let Completions { ready, closed, .. } = &mut tables.shared.cqs[self.key];
        let Some(first) = ready.front() else {
            closed.clear();
            return Err(AGAIN);
        };
        if !first.status.is_ok() {
            return Err(Errno(FI_EAVAIL));
        }
        let mut written = 0;
        while written < count
            && let Some(&completion) = ready.front()
            && completion.status.is_ok()
        {
            // SAFETY: as the caller promises.
            unsafe { write_entry(self.format, buffer, written, completion) };
            ready.pop_front();
            written += 1;
        }
        Ok(written)
    }

    /// # Safety
    /// As for `read`.
    unsafe fn wait(&self, buffer: Opaque, count: usize, deadline: Deadline) -> Result<usize> {
        let signal = Signal::of(&self.signal)?;
        loop {
            // SAFETY: as the caller promises.
            let result = unsafe { self.read(buffer, count) };
            if result != Err(AGAIN) {
                return result;
            }
            // Arming lowers the signal, so it comes before the look for an interruption.
            if self.arm().is_ok() {
                if self.is_interrupted.swap(false, SeqCst) {
                    return Err(AGAIN);
                }
                signal.wait(deadline)?;
            }
        }
    }

    pub fn arm(&self) -> Result<()> {
        self.domain.tables.lock().arm(self.key, Signal::of(&self.signal)?)
    }
}

/// A connected endpoint has no addresses to give.
///
/// # Safety
/// There is room for `count` addresses.
unsafe fn without_sources(count: usize, sources: *mut u64) -> usize {
    for index in 0..count {
        // SAFETY: as the caller promises.
        unsafe { sources.add(index).write(FI_ADDR_NOTAVAIL) };
    }
    count
}

/// The `fi_control` of both kinds of queue.
///
/// # Safety
/// The argument is that of the command.
pub unsafe fn give_wait_object(
    signal: &Option<Arc<Signal>>,
    command: c_int,
    argument: Opaque,
) -> Result<()> {
    // SAFETY: as the caller promises.
    unsafe {
        match (command, signal) {
            (FI_GETWAIT, Some(signal)) => *argument.cast() = signal.fd(),
            (FI_GETWAIT, None) => {
                return Err(refusal(libc::ENODATA, "the queue has no wait object"));
            }
            (FI_GETWAITOBJ, Some(_)) => *argument.cast() = FI_WAIT_FD,
            (FI_GETWAITOBJ, None) => *argument.cast() = FI_WAIT_NONE,
            _ => return Err(unknown_command(command)),
        }
    }
    Ok(())
}

/// The `prov_errno` of an entry is the `Status` of its descriptor.
unsafe extern "C" fn strerror(
    _: *mut fid_cq,
    status: c_int,
    _: *const c_void,
    buffer: *mut c_char,
    len: usize,
) -> *const c_char {
    let text: &CStr = match Status(status as u32).fault() {
        Some(Fault::Flushed) => c"the connection ended first",
        Some(Fault::Partial | Fault::Transport) => c"the connection was lost during the transfer",
        Some(Fault::Length) => c"the message is longer than the receive",
        Some(Fault::Protection) => {
            c"a buffer is outside its memory region, or the region is closed"
        }
        Some(Fault::RdmaProtection) => c"the peer refused the key, the range or the kind of access",
        _ => c"the transfer failed",
    };
    // SAFETY: libfabric's contract.
    unsafe { object::give_text(text.as_ptr(), buffer, len) }
}

entry_points! {
    pub fn open(domain: *mut fid_domain, attr: *mut fi_cq_attr, result: *mut *mut fid_cq, context: Opaque) -> c_int {
        let (domain, attr) = (object::body::<OpenDomain>(domain).domain.clone(), &mut *attr);
        check_flags(attr.flags, FI_AFFINITY)?;
        match attr.format {
            FI_CQ_FORMAT_UNSPEC => attr.format = FI_CQ_FORMAT_CONTEXT,
            FI_CQ_FORMAT_CONTEXT..=FI_CQ_FORMAT_TAGGED => {}
            _ => return Err(refusal(libc::EINVAL, "the format of completions is not known")),
        }
        let signal = Signal::for_wait_object(attr.wait_obj)?;
        let completions = Completions::new(provider::create_cq(domain.nic.handle, FIRST_SIZE)?);
        let key = domain.tables.lock().shared.cqs.insert(completions);
        let queue = CompletionQueue { domain, key, format: attr.format, signal, is_interrupted: false.into() };
        *result = object::open(fid_cq { ops: &CQ_OPS, ..Default::default() }, context, |_| queue);
        Ok(())
    }

    fn close(fid: *mut fid) -> c_int {
        let &CompletionQueue { ref domain, key, .. } = object::body(fid);
        let mut tables = domain.tables.lock();
        for (_, endpoint) in &tables.endpoints {
            if [endpoint.transfers.send.cq, endpoint.transfers.recv.cq].contains(&Some(key)) {
                return Err(refusal(libc::EBUSY, "an endpoint is still bound to the completion queue"));
            }
        }
        provider::destroy_cq(tables.shared.cqs[key].cq)?;
        tables.shared.cqs.remove(key);
        for (_, other) in &mut tables.shared.cqs {
            other.partners.retain(|&partner| partner != key);
        }
        drop(tables);
        drop(object::take::<CompletionQueue>(fid));
        Ok(())
    }

    fn control(fid: *mut fid, command: c_int, argument: Opaque) -> c_int {
        give_wait_object(&object::body::<CompletionQueue>(fid).signal, command, argument)
    }

    fn read(cq: *mut fid_cq, buffer: Opaque, count: usize) -> isize {
        object::body::<CompletionQueue>(cq).read(buffer, count)
    }

    fn readfrom(cq: *mut fid_cq, buffer: Opaque, count: usize, sources: *mut u64) -> isize {
        Ok(without_sources(object::body::<CompletionQueue>(cq).read(buffer, count)?, sources))
    }

    fn sread(cq: *mut fid_cq, buffer: Opaque, count: usize, _threshold: *const c_void, timeout: c_int) -> isize {
        object::body::<CompletionQueue>(cq).wait(buffer, count, Deadline::after(timeout))
    }

    fn sreadfrom(
        cq: *mut fid_cq,
        buffer: Opaque,
        count: usize,
        sources: *mut u64,
        _threshold: *const c_void,
        timeout: c_int,
    ) -> isize {
        let queue = object::body::<CompletionQueue>(cq);
        Ok(without_sources(queue.wait(buffer, count, Deadline::after(timeout))?, sources))
    }

    fn readerr(cq: *mut fid_cq, entry: *mut fi_cq_err_entry, _flags: u64) -> isize {
        let queue = object::body::<CompletionQueue>(cq);
        let mut tables = queue.domain.tables.lock();
        let ready = &mut tables.shared.cqs[queue.key].ready;
        let &Completion { context, flags, status, .. } = ready.front().ok_or(AGAIN)?;
        let fault = status.fault().ok_or(AGAIN)?;
        ready.pop_front();
        *entry = fi_cq_err_entry {
            op_context: context as Opaque,
            flags,
            err: code_of(fault),
            prov_errno: status.0 as c_int,
            // A buffer for details stays the program's, and we have none to put there.
            err_data: if (*entry).err_data_size == 0 { ptr::null_mut() } else { (*entry).err_data },
            ..Default::default()
        };
        Ok(1_usize)
    }

    fn signal(cq: *mut fid_cq) -> c_int {
        let queue = object::body::<CompletionQueue>(cq);
        let signal = Signal::of(&queue.signal)?;
        queue.is_interrupted.store(true, SeqCst);
        signal.raise();
        Ok(())
    }
}
