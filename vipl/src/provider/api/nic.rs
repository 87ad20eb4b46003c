//! Opening a NIC, and its error handler.

use std::sync::Arc;

use crate::connect::names::device::DeviceConfig;
use crate::link::endpoint::Leniency;
use crate::os::heap;
use crate::os::sync::Lock;
use crate::provider::context::NicContext;
use crate::provider::device::{Device, NicInfo};
use crate::provider::handlers::{ErrorHandler, HandlerThreads};
use crate::provider::mailbox::Mailbox;
use crate::provider::nic::{Nic, REGISTRY};
use crate::provider::object::Owned;
use crate::provider::process::{PROCESS, check_awake};
use crate::provider::progress;
use crate::settings::{Overrides, Settings};
use crate::transport::setup::TRANSPORTS;
use crate::via::error::{Error, Result};
use crate::via::handle::Handle;

/// `VipOpenNic`. Each call gives an independent handle.
pub fn open_nic(name: &str) -> Result<Handle> {
    open_nic_with(name, &Overrides::default())
}

pub(crate) fn open_nic_with(name: &str, overrides: &Overrides) -> Result<Handle> {
    heap::check().map_err(Error::memory)?;
    open_configured(name, DeviceConfig::with_settings(name, Settings::read(overrides)?)?)
}

// Listing the interfaces takes half of the smallest stack, so this frame must not lie beneath it.
#[inline(never)]
fn open_configured(name: &str, config: DeviceConfig) -> Result<Handle> {
    let rnr_timeout = config.settings.rnr_timeout;
    let leniency =
        if config.settings.strict { Leniency::Strict } else { Leniency::Lenient { rnr_timeout } };
    for kind in TRANSPORTS.iter().filter(|kind| config.settings.transports.has(kind.transport)) {
        if let Some(preload) = kind.preload {
            preload();
        }
    }
    let _transition = PROCESS.get().while_awake()?;
    // Before the progress thread starts, as this is quick only while there is one thread.
    crate::os::fence::register();
    let mut registry = REGISTRY.get().lock();
    // If the program has closed a device's fds, that must be noticed before a new one reuses the numbers.
    let sound = registry.devices().filter(|device| device.mailbox.check_fds().is_ok());
    let known = sound.filter(|device| *device.config.lock() == config).last().cloned();
    let device = known.map_or_else(|| start_device(name, config), Ok)?;
    let key = registry.nics.vacant_key();
    let made = Owned::new(|nic| {
        let context = Arc::new(NicContext {
            nic,
            device: device.clone(),
            leniency,
            errors: Arc::default(),
            threads: HandlerThreads::default(),
            last_unread: Lock::new(None),
        });
        let (tables, names) = (Lock::default(), Lock::new(None));
        Arc::new(Nic { context, key, tables, has_several_tags: Arc::default(), names })
    });
    match made {
        Ok(owned) => {
            let (handle, nic) = (owned.handle(), Arc::clone(&owned.lock()));
            registry.nics.insert((Some(owned), nic));
            Ok(handle)
        }
        Err(error) => {
            let is_unused = !registry.has(&device);
            drop(registry);
            if is_unused {
                progress::stop(&device);
            }
            Err(error)
        }
    }
}

fn start_device(name: &str, config: DeviceConfig) -> Result<Arc<Device>> {
    let device = Arc::new(Device {
        name: name.into(),
        config: Lock::new(config),
        mailbox: Mailbox::new(),
        farewells: Default::default(),
        stopping: Lock::new(()),
    });
    progress::start(&device).map(|()| device)
}

/// `VipQueryNic`.
pub fn query_nic(nic: Handle) -> Result<NicInfo> {
    Ok(NicInfo::of(&Nic::find(nic)?.context.device.config.lock()))
}

/// `VipErrorCallback`. Without a handler, errors are only logged.
pub fn set_error_handler(nic: Handle, handler: Option<ErrorHandler>) -> Result<()> {
    let nic = Nic::find(nic)?;
    let (tables, NicContext { errors, threads, .. }) = (nic.tables()?, &*nic.context);
    if handler.is_some() {
        check_awake().and_then(|()| errors.start(threads))?;
    }
    let old = errors.replace_handler(handler);
    drop(tables);
    drop(old);
    Ok(())
}
