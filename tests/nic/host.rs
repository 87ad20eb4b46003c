//! What the report says of a host. It has neither the host's name nor its addresses.

fn read(path: &str) -> String {
    let text = std::fs::read_to_string(path).unwrap_or_default();
    if text.trim().is_empty() { "?" } else { text.trim() }.into()
}

/// The last part of where a link leads.
fn target(path: &str) -> String {
    let target = std::fs::canonicalize(path).ok();
    target.and_then(|path| Some(path.file_name()?.to_str()?.into())).unwrap_or("?".into())
}

pub fn describe(device: &str) -> String {
    let name = device.split(':').next().unwrap_or(device);
    let of_device = |file: &str| format!("/sys/class/infiniband/{name}/{file}");
    let transports = vipl::provider::host_info().map(|host| host.transports).unwrap_or_default();
    let tested = vipl_tests::transport();
    let survey = transports.into_iter().find(|(transport, _)| transport.to_string() == tested);
    let survey = survey.map_or("?".into(), |(_, found)| found.unwrap_or_else(|why| why));
    let release = read("/etc/os-release");
    let system = release.lines().find_map(|line| line.strip_prefix("PRETTY_NAME=")).unwrap_or("?");
    let maps = read("/proc/self/maps");
    let library = maps
        .lines()
        .find_map(|line| line.split_once("/libibverbs.so."))
        .map_or("?", |(_, version)| version);
    let limits = read("/proc/self/limits");
    let locked = limits
        .lines()
        .find_map(|line| line.strip_prefix("Max locked memory")?.split_whitespace().next());
    let settings = [
        "VIPL_TRAFFIC_CLASS",
        "VIPL_SERVICE_LEVEL",
        "VIPL_GID_INDEX",
        "VIPL_PKEY",
        "VIPL_RAILS",
        "VIPL_ZERO_COPY",
        "FI_PROVIDER",
    ];
    let settings = settings
        .map(|name| std::env::var(name).map_or(String::new(), |value| format!(", {name}={value}")));
    let rows = [
        (
            "system",
            format!(
                "{}, Linux {}, {}",
                system.trim_matches('"'),
                read("/proc/sys/kernel/osrelease"),
                std::env::consts::ARCH
            ),
        ),
        (
            "device",
            format!(
                "{device}, driver {}, PCI id {}:{}, firmware {}",
                target(&of_device("device/driver")),
                read(&of_device("device/vendor")),
                read(&of_device("device/device")),
                read(&of_device("fw_ver")),
            ),
        ),
        (
            "library",
            format!(
                "libibverbs {library}, locked memory {}{}",
                locked.unwrap_or("?"),
                settings.concat()
            ),
        ),
        (&tested, survey),
    ];
    rows.map(|(name, value)| format!("  {name:8} {value:.300}\n")).concat()
}
