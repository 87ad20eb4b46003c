//! A reliable datagram endpoint of libfabric's, and the buffers that it sends and receives.

use std::ffi::{CStr, c_int};
use std::fmt;
use std::os::fd::{AsFd, BorrowedFd, RawFd};
use std::ptr::{self, NonNull};

use super::library::{self, call};
use crate::os::fork::above_standard_fds;
use crate::os::libfabric::*;
use crate::os::mapping::Mapping;
use crate::os::span::Span;

/// One packet of EFA holds a little more.
pub(super) const LONGEST_MESSAGE: usize = 8 << 10;

/// How many receives are posted. All connections share them.
pub(super) const RECEIVES: usize = 128;

/// How many completions one read takes.
pub(super) const BATCH: usize = 16;

const LONGEST_ADDRESS: usize = 128;

/// How often an endpoint is opened while its port turns out to be taken.
const OPEN_TRIES: usize = 8;

/// A positive error code of libfabric's.
pub(super) type Errno = c_int;

/// A peer's place in the address vector.
pub(super) type PeerAddress = u64;

/// What lies before the bytes of each buffer. Its address is the context of the buffer's operation.
#[repr(C, align(64))]
struct Head {
    /// The provider's own, while the operation is under way.
    scratch: fi_context2,
    descriptor: Opaque,
    /// The connection that is sending it, or `None` for a receive.
    sender: Option<u64>,
}

const STRIDE: usize = size_of::<Head>() + LONGEST_MESSAGE;

/// The only reference to a buffer that the provider does not have. It must not outlive its endpoint.
pub(super) struct Buffer(NonNull<Head>);

// SAFETY: it is the only reference.
unsafe impl Send for Buffer {}

impl Buffer {
    pub(super) fn bytes(&self) -> Span {
        Span::new(self.0.addr().get() + size_of::<Head>(), LONGEST_MESSAGE)
    }

    fn head(&mut self) -> &mut Head {
        // SAFETY: it is the only reference, and a head of zeros is valid.
        unsafe { self.0.as_mut() }
    }
}

pub(super) struct Completion {
    pub(super) buffer: Buffer,
    /// The connection that sent it, or `None` for a receive.
    pub(super) sender: Option<u64>,
    /// With the length of a message that has been received.
    pub(super) outcome: Result<usize, Errno>,
}

/// One of libfabric's objects, which is closed when this is dropped.
struct Object<T>(*mut T);

impl<T> Object<T> {
    /// # Safety
    /// If `open` gives 0, it has stored an object there, which starts with a `fid`.
    unsafe fn open(
        what: &'static str,
        open: impl FnOnce(*mut *mut T) -> c_int,
    ) -> Result<Self, CallError> {
        let mut object = ptr::null_mut();
        check(what, || open(&mut object)).map(|()| Self(object))
    }

    fn fid(&self) -> *mut fid {
        self.0.cast()
    }

    fn bind<U>(&self, other: &Object<U>, flags: u64) -> Result<(), CallError> {
        // SAFETY: both are open.
        check("fi_bind", || unsafe { ((*(*self.fid()).ops).bind)(self.fid(), other.fid(), flags) })
    }

    /// # Safety
    /// The argument is that of the command.
    unsafe fn control(&self, command: c_int, argument: Opaque) -> Result<(), CallError> {
        // SAFETY: it is open, and the caller vouches for the argument.
        check("fi_control", || unsafe {
            ((*(*self.fid()).ops).control)(self.fid(), command, argument)
        })
    }
}

impl<T> Drop for Object<T> {
    fn drop(&mut self) {
        // SAFETY: it is open, and this is its last use.
        call(|| unsafe { ((*(*self.fid()).ops).close)(self.fid()) });
    }
}

pub(super) fn describe(error: Errno) -> String {
    let Ok(functions) = library::load() else { return error.to_string() };
    // SAFETY: the result is a constant string.
    unsafe { CStr::from_ptr((functions.fi_strerror)(error)) }.to_string_lossy().into()
}

/// A call that has failed.
struct CallError {
    what: &'static str,
    code: Errno,
}

impl fmt::Display for CallError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} failed: {}; FI_LOG_LEVEL=warn says more", self.what, describe(self.code))
    }
}

impl From<CallError> for String {
    fn from(error: CallError) -> Self {
        error.to_string()
    }
}

fn check(what: &'static str, work: impl FnOnce() -> c_int) -> Result<(), CallError> {
    match call(work).unwrap_or(-libc::ESHUTDOWN) {
        0 => Ok(()),
        code => Err(CallError { what, code: -code }),
    }
}

/// An operation that cannot be started while the process exits only has to wait.
#[inline]
fn outcome(work: impl FnOnce() -> isize) -> Result<usize, Errno> {
    let result = call(work).unwrap_or(-libc::EAGAIN as isize);
    usize::try_from(result).or(Err(-result as Errno))
}

/// The fd of a completion queue's wait object. It must not outlive its endpoint.
pub(super) struct WaitFd(RawFd);

impl AsFd for WaitFd {
    fn as_fd(&self) -> BorrowedFd<'_> {
        // SAFETY: it is open for as long as the queue.
        unsafe { BorrowedFd::borrow_raw(self.0) }
    }
}

/// The fields are closed in this order.
pub(super) struct Endpoint {
    /// cxi refuses to close an endpoint that has regions bound to it.
    bound_regions: Vec<Object<fid_mr>>,
    endpoint: Object<fid_ep>,
    /// efa must not lose a region while a receive is posted there.
    regions: Vec<Object<fid_mr>>,
    addresses: Object<fid_av>,
    completions: Object<fid_cq>,
    /// Nothing is read from it, but without one, efa aborts the process at some errors.
    _events: Object<fid_eq>,
    domain: Object<fid_domain>,
    fabric: Object<fid_fabric>,
    memory: Vec<Mapping>,
    mr_mode: c_int,
}

// SAFETY: FI_THREAD_DOMAIN allows calls from any thread, one at a time.
unsafe impl Send for Endpoint {}

/// # Safety
/// The domain is open.
unsafe fn open_cq(domain: *mut fid_domain, wait_obj: u32) -> Result<Object<fid_cq>, CallError> {
    let mut attr = fi_cq_attr { format: FI_CQ_FORMAT_MSG, wait_obj, ..Default::default() };
    // SAFETY: as the caller promises.
    unsafe {
        Object::open("fi_cq_open", |cq| {
            ((*(*domain).ops).cq_open)(domain, &mut attr, cq, ptr::null_mut())
        })
    }
}

impl Endpoint {
    pub(super) fn open(info: &Info) -> Result<(Self, Option<WaitFd>), String> {
        let functions = library::load()?;
        // On iWARP, rdma_cm picks a port that is free among its own, and the driver may then find
        // that a TCP socket has it. Each try gets another port.
        for _ in 1..OPEN_TRIES {
            match Self::try_open(functions, info) {
                Err(CallError { code: libc::EADDRINUSE, .. }) => {}
                result => return Ok(result?),
            }
        }
        Ok(Self::try_open(functions, info)?)
    }

    fn try_open(functions: &Functions, info: &Info) -> Result<(Self, Option<WaitFd>), CallError> {
        let (info, no_context) = (info.as_ptr(), ptr::null_mut());
        let mut eq_attr = fi_eq_attr { wait_obj: FI_WAIT_UNSPEC, ..Default::default() };
        let mut av_attr = fi_av_attr::default();
        // SAFETY: each call has the arguments that libfabric's manual gives it.
        above_standard_fds(|| unsafe {
            let fabric = Object::open("fi_fabric", |fabric| {
                (functions.fi_fabric)((*info).fabric_attr, fabric, no_context)
            })?;
            let of_fabric = &*(*fabric.0).ops;
            let domain =
                Object::open("fi_domain", |it| (of_fabric.domain)(fabric.0, info, it, no_context))?;
            let of_domain = &*(*domain.0).ops;
            let events = Object::open("fi_eq_open", |it| {
                (of_fabric.eq_open)(fabric.0, &mut eq_attr, it, no_context)
            })?;
            let mut fd: RawFd = -1;
            let completions = match open_cq(domain.0, FI_WAIT_FD) {
                Ok(cq) if cq.control(FI_GETWAIT, (&raw mut fd).cast()).is_ok() => cq,
                _ => open_cq(domain.0, FI_WAIT_NONE)?,
            };
            let addresses = Object::open("fi_av_open", |it| {
                (of_domain.av_open)(domain.0, &mut av_attr, it, no_context)
            })?;
            let endpoint = Object::open("fi_endpoint", |it| {
                (of_domain.endpoint)(domain.0, info, it, no_context)
            })?;
            endpoint.bind(&events, 0)?;
            endpoint.bind(&addresses, 0)?;
            endpoint.bind(&completions, FI_SEND | FI_RECV)?;
            endpoint.control(FI_ENABLE, ptr::null_mut())?;
            let opened = Self {
                bound_regions: Vec::new(),
                endpoint,
                regions: Vec::new(),
                addresses,
                completions,
                _events: events,
                domain,
                fabric,
                memory: Vec::new(),
                mr_mode: (*(*info).domain_attr).mr_mode,
            };
            Ok((opened, if fd < 0 { None } else { Some(WaitFd(fd)) }))
        })
    }

    /// Its address, which only the provider understands.
    pub(super) fn name(&self) -> Result<Vec<u8>, String> {
        let (mut name, mut len, endpoint) =
            (vec![0; LONGEST_ADDRESS], LONGEST_ADDRESS, &self.endpoint);
        // SAFETY: the buffer has that length.
        check("fi_getname", || unsafe {
            ((*(*endpoint.0).cm).getname)(endpoint.fid(), name.as_mut_ptr().cast(), &mut len)
        })?;
        name.truncate(len);
        Ok(name)
    }

    pub(super) fn insert(&mut self, name: &[u8]) -> Result<PeerAddress, String> {
        // The provider takes the length from the address itself, which comes from a peer. Zeros end
        // it in time.
        let mut padded = name.to_vec();
        padded.resize(name.len() + LONGEST_ADDRESS, 0);
        let (mut address, av) = (FI_ADDR_NOTAVAIL, self.addresses.0);
        // SAFETY: there is one name, and room for one address.
        call(|| unsafe {
            ((*(*av).ops).insert)(av, padded.as_ptr().cast(), 1, &mut address, 0, ptr::null_mut())
        });
        if address == FI_ADDR_NOTAVAIL {
            return Err("libfabric refuses the peer's address; FI_LOG_LEVEL=warn says more".into());
        }
        Ok(address)
    }

    /// Gives the region's descriptor. No region allows remote access, and no key leaves this process.
    fn register(&mut self, range: Span) -> Result<Opaque, String> {
        let (domain, key) = (&self.domain, self.memory.len() as u64);
        // SAFETY: the range is mapped until all regions are closed.
        unsafe {
            let region = Object::open("fi_mr_reg", |it| {
                let (start, access) = (range.pointer().cast(), FI_SEND | FI_RECV);
                ((*(*domain.0).mr).reg)(
                    domain.fid(),
                    start,
                    range.len,
                    access,
                    0,
                    key,
                    0,
                    it,
                    ptr::null_mut(),
                )
            })
            .map_err(|why| format!("{why}; check `ulimit -l`"))?;
            let mut list = &mut self.regions;
            if self.mr_mode & FI_MR_ENDPOINT != 0 {
                region.bind(&self.endpoint, 0)?;
                region.control(FI_ENABLE, ptr::null_mut())?;
                list = &mut self.bound_regions;
            }
            let descriptor = (*region.0).mem_desc;
            list.push(region);
            Ok(descriptor)
        }
    }

    pub(super) fn new_buffers(&mut self, count: usize) -> Result<Vec<Buffer>, String> {
        let memory = Mapping::private(count * STRIDE).map_err(|error| error.to_string())?;
        let range = memory.span();
        let descriptor =
            if self.mr_mode & FI_MR_LOCAL == 0 { ptr::null_mut() } else { self.register(range)? };
        self.memory.push(memory);
        let buffer = |index| {
            let head = NonNull::new(range.skip(index * STRIDE).pointer().cast::<Head>())?;
            // SAFETY: the place is aligned, and within the new mapping.
            unsafe { head.write(Head { scratch: Default::default(), descriptor, sender: None }) };
            Some(Buffer(head))
        };
        Ok((0..count).filter_map(buffer).collect())
    }

    /// The buffer comes back here, or else in a completion.
    #[inline]
    pub(super) fn send(
        &mut self,
        mut buffer: Buffer,
        len: usize,
        to: PeerAddress,
        sender: u64,
    ) -> Result<(), (Buffer, Errno)> {
        buffer.head().sender = Some(sender);
        let (endpoint, descriptor) = (self.endpoint.0, buffer.head().descriptor);
        let (bytes, context) = (buffer.bytes().take(len), buffer.0.as_ptr().cast());
        // SAFETY: the provider has the buffer and its head until the completion.
        let send = || unsafe {
            ((*(*endpoint).msg).send)(
                endpoint,
                bytes.pointer().cast(),
                bytes.len,
                descriptor,
                to,
                context,
            )
        };
        outcome(send).map(drop).map_err(|error| (buffer, error))
    }

    /// The buffer comes back here, or else in a completion.
    #[inline]
    pub(super) fn post_receive(&mut self, mut buffer: Buffer) -> Result<(), (Buffer, Errno)> {
        let (endpoint, descriptor) = (self.endpoint.0, buffer.head().descriptor);
        let (room, context) = (buffer.bytes(), buffer.0.as_ptr().cast());
        // SAFETY: the provider has the buffer and its head until the completion.
        let receive = || unsafe {
            let start = room.pointer().cast();
            ((*(*endpoint).msg).recv)(
                endpoint,
                start,
                room.len,
                descriptor,
                FI_ADDR_UNSPEC,
                context,
            )
        };
        outcome(receive).map(drop).map_err(|error| (buffer, error))
    }

    /// Lets the provider work, and adds up to [`BATCH`] completions. An error is the endpoint's own.
    #[inline]
    pub(super) fn poll(&mut self, into: &mut Vec<Completion>) -> Result<(), Errno> {
        let mut add = |context: Opaque, outcome| {
            // ofi_rxm also reports failures of its own operations, which have no context.
            if let Some(mut buffer) = NonNull::new(context.cast()).map(Buffer) {
                into.push(Completion { sender: buffer.head().sender, buffer, outcome });
            }
        };
        let (cq, mut entries) = (self.completions.0, [fi_cq_msg_entry::default(); BATCH]);
        // SAFETY: there is room for that many entries.
        match outcome(|| unsafe { ((*(*cq).ops).read)(cq, entries.as_mut_ptr().cast(), BATCH) }) {
            Ok(count) => {
                for entry in &entries[..count] {
                    add(entry.op_context, Ok(entry.len));
                }
            }
            Err(libc::EAGAIN | libc::EINTR) => {}
            Err(FI_EAVAIL) => {
                // The second is room for the fields of later versions.
                let mut entries = [fi_cq_err_entry::default(); 2];
                // SAFETY: with no buffer for details, the provider lends its own.
                if outcome(|| unsafe { ((*(*cq).ops).readerr)(cq, entries.as_mut_ptr(), 0) })
                    == Ok(1)
                {
                    add(entries[0].op_context, Err(entries[0].err.abs()));
                }
            }
            Err(error) => return Err(error),
        }
        Ok(())
    }

    /// Whether the provider has nothing to do until its wait fd is readable.
    pub(super) fn may_sleep(&mut self) -> bool {
        let (fabric, mut cq) = (self.fabric.0, self.completions.fid());
        // SAFETY: the list has one open queue.
        call(|| unsafe { ((*(*fabric).ops).trywait)(fabric, &mut cq, 1) }) == Some(0)
    }
}
