//! Settings in code.

use std::os::unix::fs::PermissionsExt;

use vipl::{Address, ErrorKind, Nic, NicBuilder, Transport, Vi};
use vipl_tests::safe::*;
use vipl_tests::{PATIENCE, home, reserve_port, set};

suite! {
    "shm" => [
        two_nics_of_one_process_differ,
        a_bad_setting_is_named_and_a_replaced_one_is_not_read,
        a_key_in_code_is_the_only_key,
        each_nic_keeps_the_directory_of_its_relative_key_path,
        a_listener_tells_that_it_lacks_its_port_until_it_gets_it,
    ];
    "tcp" => [
        a_key_in_code_is_the_key_of_a_file,
        settings_outlast_a_resume,
    ];
}

const KEY: &str = "sixteen or more bytes";

/// Connects a VI of `client` to one of `server`.
fn join(server: &Nic, client: &NicBuilder) -> vipl::Result<(Vi, Vi)> {
    let (listener, ours) = (server.listen("test")?, server.vi().create()?);
    let (theirs, address) = (client.open()?.vi().create()?, Address::new(server.host(), "test")?);
    std::thread::scope(|scope| {
        let connecting = scope.spawn(|| theirs.connect(&address, PATIENCE));
        eventually("the attempt to end", || {
            listener.poll().unwrap().into_iter().for_each(|request| request.accept(&ours).unwrap());
            connecting.is_finished()
        });
        connecting.join().unwrap()
    })?;
    Ok((ours, theirs))
}

fn two_nics_of_one_process_differ() {
    let (port, _reservation) = reserve_port();
    let job = format!("own {}", std::process::id());
    let common = Nic::builder().device("lo").port(port).job(&job);
    let server = common.clone().transports([Transport::Shm, Transport::Tcp]).open().unwrap();
    assert_eq!((server.name(), server.host().port()), ("lo", port));
    assert_ne!(nic().host().port(), port);
    for transport in [Transport::Shm, Transport::Tcp] {
        let (_, client) = join(&server, &common.clone().transports([transport])).unwrap();
        assert_eq!(client.transport(), Some(transport));
    }
    join(&server, &common.clone().job(job.to_uppercase())).unwrap();
    fails(join(&server, &common.job("other")), ErrorKind::NoMatch, "");
}

fn a_bad_setting_is_named_and_a_replaced_one_is_not_read() {
    let builder = Nic::builder;
    fails(
        builder().port(0).open(),
        ErrorKind::InvalidParameter,
        "VIPL_PORT=\"0\", as set in code,",
    );
    fails(builder().transports([]).open(), ErrorKind::InvalidParameter, "VIPL_TRANSPORTS");
    fails(builder().device("no-such-nic").open(), ErrorKind::InvalidParameter, "no-such-nic");
    fails(
        builder().rails(["lo", "no-such-rail"]).open(),
        ErrorKind::InvalidParameter,
        "no-such-rail",
    );
    fails(builder().key("  short            ").open(), ErrorKind::InvalidParameter, "16 bytes");
    assert_eq!(format!("{:?}", builder().key(KEY)), format!("{:?}", builder().key(KEY.repeat(2))));
    set("VIPL_TRANSPORTS", "pigeon");
    fails(builder().open(), ErrorKind::InvalidParameter, "pigeon");
    set("VIPL_RAILS", "no-such-rail");
    builder().transports([Transport::Shm]).rails([""; 0]).open().unwrap();
}

fn a_key_in_code_is_the_key_of_a_file() {
    let file = home().join("secret");
    std::fs::write(&file, format!("{KEY}\n")).unwrap();
    std::fs::set_permissions(&file, PermissionsExt::from_mode(0o600)).unwrap();
    let server = Nic::builder().key(KEY).open().unwrap();
    join(&server, &Nic::builder().key(KEY.repeat(2)).key_file(&file)).unwrap();
    fails(
        join(&server, &Nic::builder().key_file(&file).key(KEY.repeat(2))),
        ErrorKind::Rejected,
        "give both ends the same key (ours was set in code, with the fingerprint ",
    );
    assert!(!home().join("vipl").exists());
}

fn each_nic_keeps_the_directory_of_its_relative_key_path() {
    let builder = Nic::builder().transports([Transport::Tcp]);
    let homes = [(); 2].map(|()| tempfile::tempdir().unwrap());
    std::env::set_current_dir(&homes[0]).unwrap();
    let first = builder.clone().job("first").key_file("key").open().unwrap();
    std::env::set_current_dir(&homes[1]).unwrap();
    drop(builder.clone().key_file("key").open().unwrap().listen("makes its key").unwrap());
    let with_key_of =
        |home: usize| builder.clone().job("first").key_file(homes[home].path().join("key"));
    fails(join(&first, &with_key_of(1)), ErrorKind::Rejected, "another key");
    join(&first, &with_key_of(0)).unwrap();
}

fn a_key_in_code_is_the_only_key() {
    let with_file = Nic::builder().transports([Transport::Tcp]);
    drop(with_file.open().unwrap().listen("makes the key file").unwrap());
    let nic = Nic::builder().transports([Transport::Shm, Transport::Tcp]).key(KEY).open().unwrap();
    // A request that finds no waiter on this host also asks the port, for which it needs a key.
    let absent = Address::new(nic.host(), "absent").unwrap();
    fails(nic.vi().create().unwrap().connect(&absent, PATIENCE), ErrorKind::NoMatch, "");
    fails(join(&nic, &with_file), ErrorKind::Rejected, "another key");
    join(&nic, &with_file.key(KEY)).unwrap();
}

fn a_listener_tells_that_it_lacks_its_port_until_it_gets_it() {
    let local = nic().listen("local").unwrap();
    fails(local.check_reachable(), ErrorKind::NotReachable, "only shared memory");
    let holder = std::net::TcpListener::bind(nic().host()).unwrap();
    let server = Nic::builder().transports([Transport::Shm, Transport::Tcp]).open().unwrap();
    let listener = vipl::StreamListener::bind(&server, "service").unwrap();
    fails(listener.check_reachable(), ErrorKind::NotReachable, "held by another user or program");
    drop(holder);
    eventually("the port to be opened", || listener.check_reachable().is_ok());
    std::net::TcpStream::connect(server.host()).unwrap();
}

fn settings_outlast_a_resume() {
    let (port, _reservation) = reserve_port();
    let builder = Nic::builder().port(port).key(KEY).transports([Transport::Tcp]);
    let server = builder.open().unwrap();
    let (mut ours, mut theirs) = join(&server, &builder).unwrap();
    vipl::suspend(PATIENCE, None).unwrap();
    set("VIPL_TRANSPORTS", "shm");
    vipl::resume().unwrap();
    theirs.send(b"back".to_vec()).unwrap();
    expect(&server, &mut ours, b"back");
    assert_eq!((ours.transport(), server.host().port()), (Some(Transport::Tcp), port));
}
