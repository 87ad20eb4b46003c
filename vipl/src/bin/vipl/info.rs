//! `vipl info`.

use serde_json::{Map, Value, json};
use vipl::Encrypt;
use vipl::limits::*;
use vipl::provider::{SETTINGS, host_info};

use crate::{Result, table};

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

pub fn run(as_json: bool) -> Result<()> {
    let (host_info, version) = (host_info()?, env!("CARGO_PKG_VERSION"));
    let key_file = host_info.key_file.as_ref().map(|path| path.display().to_string());
    let [transports, rails] = [&host_info.transports, &host_info.rails].map(|list| {
        list.iter().map(|(name, found)| {
            (name.to_string(), found.is_ok(), found.clone().unwrap_or_else(|why| why))
        })
    });
    if as_json {
        let nics = host_info.nics.iter().map(|(name, nic)| json!({"name": name, "device": nic.name, "address": nic.host.to_string()}));
        let [transports, rails] = [transports, rails].map(|list| list.map(|(name, available, detail)| json!({"name": name, "available": available, "detail": detail})));
        let settings = SETTINGS.iter().map(|s| json!({"name": s.name, "value": value_of(s.name), "default": s.default, "help": s.help}));
        return Ok(table::json(&json!({
            "version": version,
            "protocol": host_info.protocol,
            "nics": nics.collect::<Value>(),
            "transports": transports.collect::<Value>(),
            "rails": rails.collect::<Value>(),
            "encrypt": host_info.encrypt.to_string(),
            "key_file": key_file,
            "key_fingerprint": host_info.key_fingerprint,
            "address_warning": host_info.doubt,
            "limits": LIMITS.iter().map(|&(name, value)| (name.to_owned(), value.into())).collect::<Map<_, _>>(),
            "settings": settings.collect::<Value>(),
        }))?);
    }
    table::line(format!("vipl {version}, protocol {}\n\nNICs", host_info.protocol))?;
    table::rows(
        host_info
            .nics
            .iter()
            .map(|(name, nic)| [name.clone(), nic.name.clone(), nic.host.to_string()]),
    )?;
    if let Some(doubt) = &host_info.doubt {
        table::line(format!("  warning: {doubt}"))?;
    }
    for (title, list) in [("Transports", transports), ("Rails", rails)] {
        if list.len() != 0 {
            table::line(format!("\n{title}"))?;
        }
        table::rows(list.map(|(name, available, detail)| {
            [name, if available { "available" } else { "unavailable" }.into(), detail]
        }))?;
    }
    let encrypt = host_info.encrypt;
    table::line(format!("\nEncryption\n  {encrypt}: {}", describe(encrypt)))?;
    table::line(format!("\nKey file\n  {}", key_file.as_deref().unwrap_or("none")))?;
    if let Some(fingerprint) = &host_info.key_fingerprint {
        table::line(format!("  fingerprint {fingerprint}"))?;
    }
    table::line("\nLimits")?;
    table::rows(LIMITS.map(|(name, value)| [name.into(), value.to_string()]))?;
    table::line("\nSettings, with defaults in brackets")?;
    Ok(table::rows(SETTINGS.iter().map(|s| {
        [
            s.name.into(),
            value_of(s.name).unwrap_or_else(|| format!("[{}]", s.default)),
            s.help.into(),
        ]
    }))?)
}
