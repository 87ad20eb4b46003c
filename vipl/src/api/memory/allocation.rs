//! The memory behind a buffer: who owns it, and how it is registered.

use std::any::Any;
use std::panic::{AssertUnwindSafe, RefUnwindSafe};
use std::sync::{Arc, Mutex};

use memmap2::{Advice, MmapMut};
use zerocopy::FromZeros;

use crate::os::limits::memory_cure;
use crate::os::span::Span;
use crate::os::sync::Lock;
use crate::provider::{self, Handle, MemHandle, Memory};
use crate::via::error::{Error, Result};
use crate::{Access, Ptag};

/// New memory starts a cache line, as bulk bytes in a shared-memory ring do. A large block from `malloc`
/// starts 16 bytes into a page, and some processors copy from a ring to there twenty times slower.
const LINE: usize = 64;

/// A smaller allocation is not worth a mapping of its own.
const SMALLEST_MAPPING: usize = 128 << 10;

const HUGE_PAGE: usize = 2 << 20;

/// Bytes that stay where they are for as long as this exists.
pub(crate) struct Allocation {
    pub(crate) span: Span,
    /// 0 while it is not registered.
    pub(crate) handle: MemHandle,
    /// The tag that it is registered with, or null.
    pub(crate) tag: Handle,
    /// It was made without a tag, and is registered with that of whichever VI it is posted to.
    pub(crate) takes_any_tag: bool,
    pub(crate) is_read_only: bool,
    /// Before `owner`, so that the memory is deregistered before it is freed.
    registration: Option<Arc<Registration>>,
    owner: Owner,
}

enum Owner {
    Nobody,
    Heap { _block: Vec<u8> },
    Mapping { _pages: MmapMut },
    Lender { _loan: Loan },
    Program(AssertUnwindSafe<Arc<dyn Any + Send + Sync>>),
    Part(Arc<Whole>),
}

/// What `Owner::Program` holds: a value of the program's, until it is given back. The mutex only makes
/// it `Sync`. It is in an `Arc` that is never cloned, as moving a `Box` would end the borrow of its bytes.
type Kept<T> = Mutex<Option<Aligned<T>>>;

/// An array of bytes then starts on a word, as a region's atomics need.
#[repr(align(16))]
struct Aligned<T>(T);

/// An allocation that has been split. The spans of its parts never overlap.
struct Whole {
    span: Span,
    /// The latest that a part has made, for the other parts to use. It covers the whole span.
    registration: AssertUnwindSafe<Lock<Option<Arc<Registration>>>>,
    owner: Owner,
}

/// A pool or a batch, as the buffers that it has lent see it.
pub(crate) trait Lender: Send + Sync + RefUnwindSafe {
    fn take_back(&self, address: usize);
}

impl Allocation {
    #[inline]
    fn unregistered(span: Span, owner: Owner) -> Self {
        Self {
            span,
            handle: 0,
            tag: Handle::NULL,
            takes_any_tag: true,
            is_read_only: false,
            registration: None,
            owner,
        }
    }

    #[inline]
    pub(crate) fn empty() -> Self {
        Self { takes_any_tag: false, ..Self::unregistered(Span::of(&[]), Owner::Nobody) }
    }

    /// Zeros, which start a cache line and are padded to whole lines.
    pub(crate) fn zeroed(len: usize) -> Result<Self> {
        if len == 0 {
            return Ok(Self::empty());
        }
        // The block has room to spare, and no alignment of its own. With one, the allocator would
        // clear a large block that it has just got from the kernel.
        let room = len.div_ceil(LINE).saturating_add(1).saturating_mul(LINE);
        let mut block = u8::new_vec_zeroed(room).map_err(|_| no_memory(len))?;
        let span = Span::new(Span::of_mut(&mut block).address.next_multiple_of(LINE), len);
        Ok(Self::unregistered(span, Owner::Heap { _block: block }))
    }

    /// Like `zeroed`, for memory of which little may ever be used. Its pages take no room until they are
    /// touched. The heap cannot promise that, as it clears every block that it reuses.
    pub(crate) fn untouched(len: usize) -> Result<Self> {
        if len < SMALLEST_MAPPING {
            return Self::zeroed(len);
        }
        let mut pages = MmapMut::map_anon(len).map_err(|_| no_memory(len))?;
        if len < HUGE_PAGE {
            // The kernel joins neighbouring mappings, and could back several with one huge page.
            let _ = pages.advise(Advice::NoHugePage);
        }
        Ok(Self::unregistered(Span::of_mut(&mut pages), Owner::Mapping { _pages: pages }))
    }

    pub(crate) fn of<T: AsMut<[u8]> + Send + 'static>(value: T) -> Self {
        Self::of_program(value, |value| Span::of_mut(value.as_mut()))
    }

    pub(crate) fn of_read_only<T: AsRef<[u8]> + Send + 'static>(value: T) -> Self {
        Self { is_read_only: true, ..Self::of_program(value, |value| Span::of(value.as_ref())) }
    }

    /// The value is neither moved nor touched after `bytes_of`, so the span stays valid.
    fn of_program<T: Send + 'static>(value: T, bytes_of: impl FnOnce(&mut T) -> Span) -> Self {
        let owner: Arc<Kept<T>> = Arc::default();
        let span = bytes_of(&mut owner.lock().expect("it is new").insert(Aligned(value)).0);
        Self::unregistered(span, Owner::Program(AssertUnwindSafe(owner)))
    }

    /// # Safety
    /// The lender keeps `span` allocated and registered as `handle`. While anybody else can
    /// reach those bytes, no slice of them is made.
    pub(crate) unsafe fn lent(
        lender: Arc<dyn Lender>,
        span: Span,
        handle: MemHandle,
        tag: Handle,
    ) -> Self {
        let owner = Owner::Lender { _loan: Loan { lender, address: span.address } };
        Self { handle, tag, takes_any_tag: false, ..Self::unregistered(span, owner) }
    }

    /// Registers it with a tag that it then keeps, whichever VI it is posted to.
    pub(crate) fn with_tag(mut self, ptag: &Ptag) -> Result<Self> {
        self.prepare_for(ptag)?;
        Ok(Self { takes_any_tag: false, ..self })
    }

    /// Gets it ready to be posted to a queue that has this tag. An empty one is never registered.
    pub(crate) fn prepare_for(&mut self, ptag: &Ptag) -> Result<()> {
        if !self.takes_any_tag || self.span.len == 0 || self.tag == ptag.handle() {
            return Ok(());
        }
        self.registration = None;
        self.handle = 0;
        self.tag = Handle::NULL;
        let registration = match &self.owner {
            Owner::Part(whole) => whole.registration_for(ptag)?,
            _ => Registration::new(self.span, ptag)?,
        };
        self.handle = registration.memory.handle;
        self.tag = ptag.handle();
        self.registration = Some(registration);
        Ok(())
    }

    /// Keeps the first `at` bytes, and gives the rest.
    pub(crate) fn split_off(&mut self, at: usize) -> Self {
        let whole = match std::mem::replace(&mut self.owner, Owner::Nobody) {
            Owner::Part(whole) => whole,
            owner => {
                let registration = AssertUnwindSafe(Lock::new(self.registration.clone()));
                Arc::new(Whole { span: self.span, registration, owner })
            }
        };
        self.owner = Owner::Part(whole.clone());
        let span = self.span.skip(at);
        self.span = self.span.take(at);
        Self { span, registration: self.registration.clone(), owner: Owner::Part(whole), ..*self }
    }

    /// Takes over the bytes of `tail`, if it is the next part of the same whole. The caller must then
    /// drop `tail`.
    pub(crate) fn try_join(&mut self, tail: &Self) -> bool {
        let (Owner::Part(ours), Owner::Part(theirs)) = (&self.owner, &tail.owner) else {
            return false;
        };
        let is_next =
            Arc::ptr_eq(ours, theirs) && self.span.address + self.span.len == tail.span.address;
        if is_next {
            self.span.len += tail.span.len;
        }
        is_next
    }

    pub(crate) fn has_other_parts(&self) -> bool {
        matches!(&self.owner, Owner::Part(whole) if Arc::strong_count(whole) > 1)
    }

    /// The bytes of all its parts together.
    pub(crate) fn owner_span(&self) -> Span {
        if let Owner::Part(whole) = &self.owner { whole.span } else { self.span }
    }

    /// Whether the program gave it, as a `T`.
    pub(crate) fn is<T: 'static>(&self) -> bool {
        let owner = if let Owner::Part(whole) = &self.owner { &whole.owner } else { &self.owner };
        matches!(owner, Owner::Program(value) if value.is::<Kept<T>>())
    }

    /// Deregisters it, and gives the program its `T` back.
    pub(crate) fn into_owner<T: 'static>(self) -> Option<T> {
        drop(self.registration);
        let owner = match self.owner {
            Owner::Part(whole) => Arc::into_inner(whole)?.owner,
            owner => owner,
        };
        let Owner::Program(AssertUnwindSafe(value)) = owner else { return None };
        let Aligned(value) = value.downcast_ref::<Kept<T>>()?.lock().ok()?.take()?;
        Some(value)
    }
}

impl Whole {
    fn registration_for(&self, ptag: &Ptag) -> Result<Arc<Registration>> {
        let mut latest = self.registration.lock();
        if let Some(known) = &*latest
            && known.ptag.handle() == ptag.handle()
        {
            return Ok(known.clone());
        }
        let new = Registration::new(self.span, ptag)?;
        // Deregistering may wait, and may call wakers, so the old one goes outside the lock.
        let _old = latest.replace(new.clone());
        drop(latest);
        Ok(new)
    }
}

fn no_memory(len: usize) -> Error {
    Error::resource(format!("there is no memory for {len} bytes; {}", memory_cure()))
}

struct Registration {
    memory: Memory,
    ptag: Ptag,
}

impl Registration {
    /// `span` is that of an allocation or a whole, which drops this before its owner.
    fn new(span: Span, ptag: &Ptag) -> Result<Arc<Self>> {
        let (nic, attributes) = (ptag.nic().handle, ptag.attributes(Access::NONE));
        // SAFETY: it is deregistered before it is freed. With no access, only a descriptor that owns
        // bytes of it can name them, and none writes to them if they are read-only.
        let memory = unsafe { provider::register_stable(nic, span, attributes) }?;
        Ok(Arc::new(Self { memory, ptag: ptag.clone() }))
    }
}

impl Drop for Registration {
    fn drop(&mut self) {
        // This fails only in a forked child, where nothing can reach the memory either.
        let _ = provider::deregister(self.memory);
    }
}

struct Loan {
    lender: Arc<dyn Lender>,
    address: usize,
}

impl Drop for Loan {
    fn drop(&mut self) {
        self.lender.take_back(self.address);
    }
}
