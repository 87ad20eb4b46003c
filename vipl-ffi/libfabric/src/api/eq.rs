//! The calls on an event queue.

use std::ffi::{c_char, c_int, c_void};
use std::ptr;
use std::sync::Arc;

use parking_lot::Mutex;
use vipl::runtime::libfabric::*;

use super::cq::give_wait_object;
use super::object::{self, Class, check_flags};
use crate::error::{AGAIN, Errno, Result, refusal};
use crate::events::{Event, Events};
use crate::library::functions;
use crate::signal::{Deadline, Signal};

pub struct EventQueue {
    /// Each endpoint that is bound to the queue shares it.
    pub events: Arc<Events>,
    is_writable: bool,
    /// The data of the last error, which is lent to a program that gives no buffer for it.
    error_data: Mutex<Vec<u8>>,
}

impl Class for EventQueue {
    type Head = fid_eq;
    const CLASS: usize = FI_CLASS_EQ;

    fn ops() -> &'static fi_ops {
        static OPS: fi_ops = fi_ops { control, ..object::ops(close) };
        &OPS
    }
}

static EQ_OPS: fi_ops_eq =
    fi_ops_eq { size: size_of::<fi_ops_eq>(), read, readerr, write, sread, strerror };

impl EventQueue {
    pub fn arm(&self) -> Result<()> {
        Signal::of(&self.events.signal)?;
        if self.events.is_empty() { Ok(()) } else { Err(AGAIN) }
    }

    /// Connection data that does not fit is cut off.
    ///
    /// # Safety
    /// The buffer has room for `len` bytes, and `result` may be written.
    unsafe fn read(
        &self,
        result: *mut u32,
        buffer: Opaque,
        len: usize,
        flags: u64,
    ) -> Result<usize> {
        let is_peek = flags & FI_PEEK != 0;
        let head_len = size_of::<fi_eq_cm_entry>();
        // SAFETY: as the caller promises.
        self.events.read(is_peek, |event| unsafe {
            match event {
                Event::Failure { .. } => Err(Errno(FI_EAVAIL)),
                Event::Connection { kind, source, info, data } if len >= head_len => {
                    let fid = source.fid as *mut fid;
                    let lent = info.as_ref().map_or(ptr::null_mut(), Info::as_ptr);
                    if !is_peek {
                        info.take().map(Info::into_raw);
                    }
                    let data_len = data.len().min(len - head_len);
                    *result = *kind;
                    ptr::write_unaligned(
                        buffer.cast(),
                        fi_eq_cm_entry { fid, info: lent, data: [] },
                    );
                    buffer.add(head_len).copy_from(data.as_ptr().cast(), data_len);
                    Ok(head_len + data_len)
                }
                Event::Written { kind, bytes } if len >= bytes.len() => {
                    *result = *kind;
                    buffer.copy_from(bytes.as_ptr().cast(), bytes.len());
                    Ok(bytes.len())
                }
                _ => Err(refusal(FI_ETOOSMALL, "the buffer is too small for the event")),
            }
        })
    }

    /// # Safety
    /// The entry's `err_data` has room for its `err_data_size`.
    unsafe fn read_error(&self, entry: &mut fi_eq_err_entry, flags: u64) -> Result<usize> {
        self.events.read(flags & FI_PEEK != 0, |event| {
            let Event::Failure { error, source, data } = event else { return Err(AGAIN) };
            if entry.err_data_size == 0 {
                let mut lent = self.error_data.lock();
                lent.clone_from(data);
                entry.err_data =
                    if data.is_empty() { ptr::null_mut() } else { lent.as_mut_ptr().cast() };
                entry.err_data_size = data.len();
            } else {
                entry.err_data_size = entry.err_data_size.min(data.len());
                // SAFETY: as the caller promises.
                unsafe { entry.err_data.copy_from(data.as_ptr().cast(), entry.err_data_size) };
            }
            (entry.fid, entry.context) = (source.fid as *mut fid, source.context as Opaque);
            (entry.data, entry.err, entry.prov_errno) = (0, error.0, error.0);
            Ok(size_of::<fi_eq_err_entry>())
        })
    }
}

unsafe extern "C" fn strerror(
    _: *mut fid_eq,
    code: c_int,
    _: *const c_void,
    buffer: *mut c_char,
    len: usize,
) -> *const c_char {
    // SAFETY: libfabric's contract.
    unsafe { object::give_text((functions().fi_strerror)(code), buffer, len) }
}

entry_points! {
    pub fn open(_fabric: *mut fid_fabric, attr: *mut fi_eq_attr, result: *mut *mut fid_eq, context: Opaque) -> c_int {
        let fi_eq_attr { flags, wait_obj, .. } = *attr;
        check_flags(flags, FI_WRITE | FI_AFFINITY)?;
        let events = Arc::new(Events::new(Signal::for_wait_object(wait_obj)?));
        let queue = EventQueue { events, is_writable: flags & FI_WRITE != 0, error_data: Mutex::default() };
        *result = object::open(fid_eq { ops: &EQ_OPS, ..Default::default() }, context, |_| queue);
        Ok(())
    }

    fn close(fid: *mut fid) -> c_int {
        if Arc::strong_count(&object::body::<EventQueue>(fid).events) > 1 {
            return Err(refusal(libc::EBUSY, "an endpoint is still bound to the event queue"));
        }
        drop(object::take::<EventQueue>(fid));
        Ok(())
    }

    fn control(fid: *mut fid, command: c_int, argument: Opaque) -> c_int {
        give_wait_object(&object::body::<EventQueue>(fid).events.signal, command, argument)
    }

    fn read(eq: *mut fid_eq, kind: *mut u32, buffer: Opaque, len: usize, flags: u64) -> isize {
        object::body::<EventQueue>(eq).read(kind, buffer, len, flags)
    }

    fn sread(eq: *mut fid_eq, kind: *mut u32, buffer: Opaque, len: usize, timeout: c_int, flags: u64) -> isize {
        let (queue, deadline) = (object::body::<EventQueue>(eq), Deadline::after(timeout));
        let signal = Signal::of(&queue.events.signal)?;
        loop {
            match queue.read(kind, buffer, len, flags) {
                Err(AGAIN) => signal.wait(deadline)?,
                result => return result,
            }
        }
    }

    fn readerr(eq: *mut fid_eq, entry: *mut fi_eq_err_entry, flags: u64) -> isize {
        object::body::<EventQueue>(eq).read_error(&mut *entry, flags)
    }

    fn write(eq: *mut fid_eq, kind: u32, buffer: *const c_void, len: usize, _flags: u64) -> isize {
        let queue = object::body::<EventQueue>(eq);
        if !queue.is_writable {
            return Err(refusal(libc::EINVAL, "the event queue was opened without FI_WRITE"));
        }
        queue.events.push(Event::Written { kind, bytes: object::slice(buffer.cast::<u8>(), len).into() });
        Ok(len)
    }
}
