//! Objects that are found by handle.
//!
//! An object lives in a slot, whose lock is the object's lock, so a call reaches it without the NIC
//! mutex. But only the [`Owned`] in its NIC's slab table can take it out of that slot.

use std::marker::PhantomData;
use std::sync::Arc;
use std::time::Duration;

use super::context::NicContext;
use crate::os::fork::PerProcess;
use crate::os::heap;
use crate::via::error::{Error, Result};
use crate::via::handle::Handle;
use crate::via::tables::slots::{Locked, Slots};

/// Where an object is in its NIC's tables.
#[derive(Clone)]
pub(crate) struct Owner {
    pub(crate) context: Arc<NicContext>,
    pub(crate) key: usize,
}

/// The slots of one kind of object. Only this file can reach into them.
pub(crate) struct Storage<T: 'static>(PerProcess<Slots<T>>);

impl<T: Send> Storage<T> {
    pub(crate) const fn new() -> Self {
        Self(PerProcess::new())
    }
}

#[cold]
pub(crate) fn stale(kind: &str) -> Error {
    Error::parameter(format!("the handle is not that of a live {kind} in this process"))
}

pub(crate) trait Object: Sized + Send + 'static {
    const KIND: &'static str;

    fn storage() -> &'static Storage<Self>;

    #[inline(always)]
    fn find(handle: Handle) -> Option<Locked<'static, Self>> {
        Self::storage().0.started()?.lock(handle)
    }

    #[inline(always)]
    fn lock(handle: Handle) -> Result<Locked<'static, Self>> {
        Self::find(handle).ok_or_else(|| stale(Self::KIND))
    }

    /// Like `find`, for a thread that has the lock's bias. It calls nothing.
    #[inline(always)]
    fn enter(handle: Handle) -> Option<Locked<'static, Self>> {
        Self::storage().0.started()?.enter(handle)
    }

    /// Like `find`, but gives `None` too if the object stays busy for that long.
    fn lock_within(handle: Handle, patience: Duration) -> Option<Locked<'static, Self>> {
        Self::storage().0.started()?.lock_within(handle, patience)
    }

    /// Like `find`, but gives `None` too if the object is busy.
    fn try_lock(handle: Handle) -> Option<Locked<'static, Self>> {
        Self::storage().0.started()?.try_lock(handle)
    }

    /// See `Slots::lock_or_leave_note`.
    fn lock_or_leave_note(handle: Handle) -> Option<Locked<'static, Self>> {
        Self::storage().0.started()?.lock_or_leave_note(handle)
    }

    fn has_note(handle: Handle) -> bool {
        Self::storage().0.started().is_some_and(|slots| slots.has_note(handle))
    }

    #[inline(always)]
    fn is_live(handle: Handle) -> bool {
        Self::storage().0.started().is_some_and(|slots| slots.is_live(handle))
    }
}

/// An object that was made through a NIC handle.
pub(crate) trait Child: Object {
    fn owner(&self) -> &Owner;
}

/// Implements `Object`, and with `child`, `Child` for a type with an `owner` field.
macro_rules! object {
    ($type:ty, $kind:literal) => {
        impl $crate::provider::object::Object for $type {
            const KIND: &'static str = $kind;

            #[inline]
            fn storage() -> &'static $crate::provider::object::Storage<Self> {
                static STORAGE: $crate::provider::object::Storage<$type> =
                    $crate::provider::object::Storage::new();
                &STORAGE
            }
        }
    };
    (child $type:ty, $kind:literal) => {
        $crate::provider::object::object!($type, $kind);

        impl $crate::provider::object::Child for $type {
            fn owner(&self) -> &$crate::provider::object::Owner {
                &self.owner
            }
        }
    };
}
pub(crate) use object;

/// The ownership of one object. Its handle is live for as long as this exists.
pub(crate) struct Owned<T> {
    handle: Handle,
    object: PhantomData<fn() -> T>,
}

impl<T: Object> Owned<T> {
    pub(crate) fn new(make: impl FnOnce(Handle) -> T) -> Result<Self> {
        let growth = T::storage().0.started().map_or(Slots::<T>::FIRST_BYTES, Slots::growth);
        heap::check_for(growth).map_err(Error::memory)?;
        let handle = T::storage().0.get().insert(make).ok_or_else(|| {
            Error::resource(format!("the process has no room for another {}", T::KIND))
        })?;
        Ok(Self { handle, object: PhantomData })
    }

    pub(crate) fn handle(&self) -> Handle {
        self.handle
    }

    pub(crate) fn lock(&self) -> Locked<'static, T> {
        T::find(self.handle).expect("only its owner removes an object")
    }

    /// Kills the handle, under the lock that the caller has checked the object under. The object may
    /// own handlers of the program's, so it must be dropped under no lock.
    pub(crate) fn retire(self, locked: Locked<'_, T>) -> Box<T> {
        T::storage().0.get().remove(locked)
    }

    pub(crate) fn into_inner(self) -> Box<T> {
        let locked = self.lock();
        self.retire(locked)
    }
}
