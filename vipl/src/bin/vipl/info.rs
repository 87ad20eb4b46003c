//! `vipl info`.

use std::io;

use serde_json::{Map, Value, json};
use vipl::limits::*;
use vipl::provider::{HostInfo, SETTINGS, host_info};
use vipl::{Encrypt, Transport};

use crate::{Result, table};

const VERSION: &str = env!("CARGO_PKG_VERSION");

const LIMITS: [(&str, u64); 12] = [
    ("MaxTransferSize", MAX_TRANSFER_SIZE as u64),
    ("NativeMTU", NATIVE_MTU as u64),
    ("MaxSegmentsPerDesc", MAX_SEGMENTS as u64),
    ("MaxDiscriminatorLen", MAX_DISCRIMINATOR_LEN as u64),
    ("MaxVI", MAX_VIS as u64),
    ("MaxDescriptorsPerQueue", ADVISED_QUEUE_DEPTH as u64),
    ("MaxCQ", MAX_CQS as u64),
    ("MaxCQEntries", MAX_CQ_ENTRIES as u64),
    ("MaxPtags", MAX_PTAGS as u64),
    ("MaxRegisterRegions", MAX_REGIONS as u64),
    ("MaxRegisterBlockBytes", MAX_REGION_BYTES),
    ("MaxRegisterBytes", MAX_REGISTERED_BYTES),
];

fn value_of(setting: &str) -> Option<String> {
    std::env::var(setting).ok().filter(|value| !value.trim().is_empty())
}

fn describe(encrypt: Encrypt) -> &'static str {
    match encrypt {
        Encrypt::Always => "all TCP is encrypted, and no RDMA fabric is used between hosts",
        Encrypt::Never => "TCP is plain if the peer says never too, and an RDMA fabric is trusted",
        _ => "TCP between hosts is encrypted, and an RDMA fabric is trusted",
    }
}

/// What a transport would use, or why it is unavailable.
type Survey = (Transport, std::result::Result<String, String>);

pub fn run(as_json: bool) -> Result<()> {
    let host = host_info()?;
    if as_json { Ok(table::json(&to_json(&host))?) } else { Ok(print(&host)?) }
}

fn survey_to_json((transport, found): &Survey) -> Value {
    let (Ok(detail) | Err(detail)) = found;
    json!({"name": transport.to_string(), "available": found.is_ok(), "detail": detail})
}

fn to_json(host: &HostInfo) -> Value {
    let nics = host.nics.iter();
    let nics =
        nics.map(|(name, nic)| json!({"name": name, "device": nic.name, "address": nic.host}));
    let limits = LIMITS.map(|(name, value)| (name.to_owned(), value.into()));
    let settings = SETTINGS.iter().map(|it| {
        json!({"name": it.name, "value": value_of(it.name), "default": it.default, "help": it.help})
    });
    json!({
        "version": VERSION,
        "protocol": host.protocol,
        "nics": nics.collect::<Value>(),
        "transports": host.transports.iter().map(survey_to_json).collect::<Value>(),
        "rails": host.rails.iter().map(survey_to_json).collect::<Value>(),
        "encrypt": host.encrypt.to_string(),
        "key_file": host.key_file.as_ref().map(|path| path.to_string_lossy()),
        "key_fingerprint": host.key_fingerprint,
        "address_warning": host.doubt,
        "limits": Map::from_iter(limits),
        "settings": settings.collect::<Value>(),
    })
}

fn survey_row((transport, found): &Survey) -> [String; 3] {
    match found {
        Ok(detail) => [transport.to_string(), "available".into(), detail.clone()],
        Err(why) => [transport.to_string(), "unavailable".into(), why.clone()],
    }
}

fn print(host: &HostInfo) -> io::Result<()> {
    table::line(format!("vipl {VERSION}, protocol {}\n\nNICs", host.protocol))?;
    let nics = host.nics.iter();
    table::rows(nics.map(|(name, nic)| [name.clone(), nic.name.clone(), nic.host.to_string()]))?;
    if let Some(doubt) = &host.doubt {
        table::line(format!("  warning: {doubt}"))?;
    }
    for (title, surveys) in [("Transports", &host.transports), ("Rails", &host.rails)] {
        if !surveys.is_empty() {
            table::line(format!("\n{title}"))?;
            table::rows(surveys.iter().map(survey_row))?;
        }
    }
    table::line(format!("\nEncryption\n  {}: {}", host.encrypt, describe(host.encrypt)))?;
    let key_file = host.key_file.as_deref().unwrap_or("none".as_ref());
    table::line(format!("\nKey file\n  {}", key_file.display()))?;
    if let Some(fingerprint) = &host.key_fingerprint {
        table::line(format!("  fingerprint {fingerprint}"))?;
    }
    table::line("\nLimits")?;
    table::rows(LIMITS.map(|(name, value)| [name.into(), value.to_string()]))?;
    table::line("\nSettings, with defaults in brackets")?;
    table::rows(SETTINGS.iter().map(|setting| {
        let value = value_of(setting.name).unwrap_or_else(|| format!("[{}]", setting.default));
        [setting.name.into(), value, setting.help.into()]
    }))
}
