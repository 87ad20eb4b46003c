//! Opening a NIC.

use std::sync::Arc;

use super::mailbox::Mailbox;
use super::nic::{Device, NICS, Nic, PROCESS};
use crate::connect::device::DeviceConfig;
use crate::os::sync::Lock;
use crate::via::error::{Error, Result};
use crate::via::handle::Handle;

/// `VipOpenNic`. Each call gives an independent handle.
pub fn open_nic(name: &str) -> Result<Handle> {
    let (process, config) = (PROCESS.get(), DeviceConfig::open(name)?);
    let _transition = process.while_awake()?;
    // Before the progress thread starts, as this is quick only while there is one thread.
    crate::os::fence::register();
    let mut registry = process.registry.lock();
    let strict = config.settings.strict;
    let known = registry.devices.iter().position(|(device, _)| *device.config.lock() == config);
    let device = match known {
        Some(index) => registry.devices[index].0.clone(),
        None => {
            let device = Arc::new(Device {
                name: name.into(),
                config: Lock::new(config),
                mailbox: Mailbox::new(),
                progress_thread: Lock::new(None),
            });
            device.start()?;
            device
        }
    };
    let key = registry.nics.vacant_key();
    let handle = NICS.get().insert(|handle| {
        let (tables, alarms, threads, names) = Default::default();
        let nic = Arc::new(Nic {
            handle,
            key,
            device: device.clone(),
            strict,
            tables,
            alarms,
            threads,
            names,
        });
        registry.nics.insert(nic.clone());
        nic
    });
    match (handle, known) {
        (Some(_), Some(index)) => registry.devices[index].1 += 1,
        (Some(_), None) => registry.devices.push((device, 1)),
        (None, Some(_)) => {}
        (None, None) => {
            drop(registry);
            device.stop();
        }
    }
    handle.ok_or_else(|| Error::resource("the process has no room for another NIC handle"))
}
