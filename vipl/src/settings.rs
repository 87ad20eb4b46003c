//! The `VIPL_*` environment variables, which are read each time a NIC is opened or resumed.

pub(crate) mod rails;

use std::collections::BTreeMap;
use std::ffi::{OsStr, OsString};
use std::path::{Path, PathBuf};
use std::time::Duration;
use std::{env, fmt};

use self::rails::RailChoice;
use crate::os;
use crate::via::attributes::{Transport, Transports};
use crate::via::encrypt::Encrypt;
use crate::via::error::{Error, Result, warn_once};

/// One setting, as `vipl info` lists it.
#[derive(Debug)]
pub struct Setting {
    /// The environment variable.
    pub name: &'static str,
    /// What holds while it is unset or empty.
    pub default: &'static str,
    /// What it does.
    pub help: &'static str,
    parse: fn(&mut Settings, &str) -> Result<(), &'static str>,
}

const DEFAULT_TRANSPORTS: [Transport; 3] = [Transport::Shm, Transport::Tcp, Transport::Verbs];

/// Every setting.
pub const SETTINGS: &[Setting] = &[
    Setting {
        name: "VIPL_TRANSPORTS",
        default: "shm,tcp,verbs",
        help: "which of shm, tcp, verbs and ofi may be used",
        parse: |settings, value| transports(value).map(|set| settings.transports = set),
    },
    Setting {
        name: "VIPL_ENCRYPT",
        default: "auto",
        help: "when TCP is encrypted: auto between hosts, always, or never if the peer says so too",
        parse: |settings, value| {
            let named = Encrypt::ALL.into_iter().find(|when| when.to_string() == squeezed(value));
            named.map(|when| settings.encrypt = when).ok_or("auto, always or never")
        },
    },
    Setting {
        name: "VIPL_DEVICE",
        default: "chosen by host name and route",
        help: "the interface, address or RDMA device behind the default NIC",
        parse: |settings, value| {
            settings.device = Some(squeezed(value));
            Ok(())
        },
    },
    Setting {
        name: "VIPL_PORT",
        default: "20000 + user id % 10000",
        help: "the TCP port that all of a user's processes share",
        parse: |settings, value| {
            let port = squeezed(value).parse().ok().filter(|&port| port != 0);
            port.map(|port| settings.port = port).ok_or("a number from 1 to 65535")
        },
    },
    Setting {
        name: "VIPL_KEY_FILE",
        default: "~/.config/vipl/key",
        help: "the key that admits peers from other hosts",
        parse: |settings, value| {
            let path = expand_home(Path::new(value));
            settings.key_file = Some(path.ok_or("a path without ~, as HOME is not set")?);
            Ok(())
        },
    },
    Setting {
        name: "VIPL_JOB",
        default: "none",
        help: "only processes with the same value can connect; unset, a launcher's jobs stay apart",
        parse: |settings, value| {
            settings.job = squeezed(value);
            Ok(())
        },
    },
    Setting {
        name: "VIPL_RAILS",
        default: "none",
        help: "all, or the interfaces and RDMA devices that one VI may use together",
        parse: |settings, value| RailChoice::parse(value).map(|rails| settings.rails = rails),
    },
    Setting {
        name: "VIPL_ZERO_COPY",
        default: "0",
        help: "on verbs, 1 spares the copies, if the program always deregisters memory before it frees it",
        parse: |settings, value| switch(value).map(|on| settings.verbs.zero_copy = on),
    },
    Setting {
        name: "VIPL_TRAFFIC_CLASS",
        default: "0",
        help: "on RoCE, the traffic class, which is 4 times the DSCP",
        parse: |settings, value| {
            let class = number(value).ok_or("a number from 0 to 255");
            class.map(|class| settings.verbs.traffic_class = class)
        },
    },
    Setting {
        name: "VIPL_SERVICE_LEVEL",
        default: "0",
        help: "on verbs, the service level, which on RoCE is the VLAN priority",
        parse: |settings, value| {
            let level = number(value).filter(|&level| level < 16).ok_or("a number from 0 to 15");
            level.map(|level| settings.verbs.service_level = level)
        },
    },
    Setting {
        name: "VIPL_GID_INDEX",
        default: "chosen by address",
        help: "on verbs, the entry of the port's GID table to send from",
        parse: |settings, value| {
            let index = number(value).ok_or("a number from 0 to 255");
            index.map(|index| settings.verbs.gid_index = Some(index))
        },
    },
    Setting {
        name: "VIPL_PKEY",
        default: "that of IPoIB, or the first full member's",
        help: "on InfiniBand, the key of the partition",
        parse: |settings, value| {
            let key = number::<u16>(value).filter(|key| key & 0x7fff != 0);
            key.map(|key| settings.verbs.pkey = Some(key)).ok_or("a partition key, such as 0x8001")
        },
    },
    Setting {
        name: "VIPL_RNR_TIMEOUT",
        default: "100ms",
        help: "how long a message waits for a receive to be posted, without flow control",
        parse: |settings, value| duration(value).map(|time| settings.rnr_timeout = time),
    },
    Setting {
        name: "VIPL_STRICT",
        default: "0",
        help: "apply the standard without the allowances for old programs",
        parse: |settings, value| switch(value).map(|on| settings.strict = on),
    },
    Setting {
        name: "VIPL_LOG",
        default: "warn",
        help: "what libvipl and the command log: off, error, warn, info, debug or a tracing filter",
        // Whoever installs the subscriber reads this one.
        parse: |_, _| Ok(()),
    },
];

/// What a program has set in code. It wins over the environment, at a resume too.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct Overrides {
    /// By the name of the setting.
    pub(crate) values: BTreeMap<&'static str, OsString>,
    /// It stands in for the key file.
    pub(crate) key: Option<Secret>,
    /// The working directory at the open, if the key path is relative. The key is read only when it
    /// is needed, and again on resuming, maybe after a `chdir`.
    pub(crate) key_directory: Option<PathBuf>,
}

/// A key, which no diagnostic may show.
#[derive(Clone, PartialEq, Eq)]
pub(crate) struct Secret(pub(crate) Box<[u8]>);

impl Secret {
    /// A key has at least this many bytes.
    pub(crate) const SHORTEST: usize = 16;
}

impl fmt::Debug for Secret {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Secret")
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Settings {
    pub(crate) overrides: Overrides,
    pub(crate) transports: Transports,
    pub(crate) encrypt: Encrypt,
    pub(crate) device: Option<String>,
    pub(crate) port: u16,
    pub(crate) key_file: Option<PathBuf>,
    pub(crate) job: String,
    pub(crate) rails: Option<RailChoice>,
    pub(crate) verbs: VerbsSettings,
    pub(crate) rnr_timeout: Duration,
    pub(crate) strict: bool,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct VerbsSettings {
    pub(crate) zero_copy: bool,
    pub(crate) traffic_class: u8,
    pub(crate) service_level: u8,
    pub(crate) gid_index: Option<u8>,
    pub(crate) pkey: Option<u16>,
}

impl Settings {
    pub(crate) fn from_environment() -> Result<Self> {
        Self::read(&Overrides::default())
    }

    pub(crate) fn read(overrides: &Overrides) -> Result<Self> {
        if overrides.key.as_ref().is_some_and(|key| key.0.len() < Secret::SHORTEST) {
            return Err(Error::parameter(format!(
                "a key needs at least {} bytes",
                Secret::SHORTEST
            )));
        }
        let mut settings = Self {
            overrides: overrides.clone(),
            transports: DEFAULT_TRANSPORTS.into_iter().map(Transports::from).collect(),
            encrypt: Encrypt::Auto,
            device: None,
            port: 20_000 + (os::user_id() % 10_000) as u16,
            key_file: None,
            job: String::new(),
            rails: None,
            verbs: VerbsSettings::default(),
            rnr_timeout: Duration::from_millis(100),
            strict: false,
        };
        warn_of_unknown_names();
        for setting in SETTINGS {
            if let Some(value) = overrides.values.get(setting.name) {
                settings.apply(setting, value, ", as set in code,")?;
            } else if let Some(value) = env::var_os(setting.name) {
                settings.apply(setting, &value, "")?;
            }
        }
        if let Some(path) = settings.key_file.as_mut().filter(|path| path.is_relative()) {
            let directory = match &overrides.key_directory {
                Some(directory) => directory.clone(),
                None => env::current_dir()
                    .map_err(|error| Error::system("find the directory of the key file", &error))?,
            };
            *path = directory.join(&*path);
            settings.overrides.key_directory = Some(directory);
        }
        Ok(settings)
    }

    fn apply(&mut self, setting: &Setting, value: &OsStr, origin: &str) -> Result<()> {
        let outcome = match value.to_str().map(str::trim) {
            Some("") => Ok(()),
            Some(text) => (setting.parse)(self, text),
            None => Err("UTF-8 text"),
        };
        outcome.map_err(|expected| {
            let name = setting.name;
            Error::parameter(format!("{name}={value:?}{origin} is not valid: expected {expected}"))
                .logged()
        })
    }
}

fn warn_of_unknown_names() {
    for (name, _) in env::vars_os() {
        let name = name.to_string_lossy();
        let is_known = SETTINGS.iter().any(|setting| setting.name == name);
        if !is_known && name.to_ascii_uppercase().starts_with("VIPL_") {
            warn_once!("{name} is not a setting, and is ignored; `vipl info` lists the settings");
        }
    }
}

fn home_directory() -> Option<PathBuf> {
    env::home_dir().filter(|home| home.is_absolute())
}

/// Replaces a leading `~/`, which no shell has done if the path comes from a unit file or from code.
/// `None` if there is no home directory to put there.
pub(crate) fn expand_home(path: &Path) -> Option<PathBuf> {
    match path.strip_prefix("~") {
        Ok(rest) => Some(home_directory()?.join(rest)),
        Err(_) => Some(path.into()),
    }
}

/// The path of a file in the user's configuration directory, if there is one.
pub(crate) fn configuration_file(name: &str) -> Option<PathBuf> {
    let directory = match env::var_os("XDG_CONFIG_HOME").map(PathBuf::from) {
        Some(named) if named.is_absolute() => named,
        _ => home_directory()?.join(".config"),
    };
    Some(directory.join("vipl").join(name))
}

/// A value without its letter case and spaces.
pub(crate) fn squeezed(value: &str) -> String {
    value.split_whitespace().collect::<String>().to_lowercase()
}

/// The items of a list, with commas or spaces between them.
fn words(value: &str) -> impl Iterator<Item = &str> {
    value.split(|c: char| c == ',' || c.is_whitespace()).filter(|word| !word.is_empty())
}

fn switch(value: &str) -> Result<bool, &'static str> {
    match squeezed(value).as_str() {
        "1" | "y" | "yes" | "on" | "true" => Ok(true),
        "0" | "n" | "no" | "off" | "false" => Ok(false),
        _ => Err("1 or 0"),
    }
}

/// A number in decimal, or after `0x` in hexadecimal.
fn number<T: TryFrom<u32>>(value: &str) -> Option<T> {
    let value = squeezed(value);
    let (digits, radix) = value.strip_prefix("0x").map_or((&*value, 10), |digits| (digits, 16));
    u32::from_str_radix(digits, radix).ok()?.try_into().ok()
}

fn duration(value: &str) -> Result<Duration, &'static str> {
    let value = squeezed(value);
    let (number, per_second) = match (value.strip_suffix("ms"), value.strip_suffix('s')) {
        (None, Some(seconds)) => (seconds, 1.0),
        (milliseconds, _) => (milliseconds.unwrap_or(&value), 1000.0),
    };
    let seconds = number.parse::<f64>().ok().map(|number| number / per_second);
    seconds
        .and_then(|it| Duration::try_from_secs_f64(it).ok())
        .ok_or("a time, such as 250, 250ms or 2s")
}

fn transports(value: &str) -> Result<Transports, &'static str> {
    const EXPECTED: &str = "one or more of shm, tcp, verbs and ofi, with commas between";
    let mut set = Transports::empty();
    for word in words(value) {
        let named = Transport::ALL
            .into_iter()
            .find(|transport| transport.to_string().eq_ignore_ascii_case(word));
        set |= named.ok_or(EXPECTED)?.into();
    }
    if set.is_empty() { Err(EXPECTED) } else { Ok(set) }
}
