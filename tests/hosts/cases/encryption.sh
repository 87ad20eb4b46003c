# shellcheck shell=bash
# Encryption between hosts. tests/rust-api/encryption.rs tampers with it in every way.

# encrypted_if SERVER-SETTING CLIENT-SETTING 0|1
encrypted_if() {
    start server h2 "VIPL_ENCRYPT=$1" actor listen s serve s encrypted "$3" trade
    hear server listening
    run client h1 "VIPL_ENCRYPT=$2" actor connect h2 s encrypted "$3" trade
    finish server
}

case_tcp_is_plain_only_if_both_hosts_say_never() {
    hosts 2
    encrypted_if '' '' 1
    encrypted_if never '' 1
    encrypted_if auto never 1
    encrypted_if ' Never ' NEVER 0
}

case_tcp_to_own_address_is_plain() {
    hosts 1
    set_on h1 VIPL_TRANSPORTS=tcp
    start server h1 actor listen s serve s encrypted 0 trade
    hear server listening
    run client h1 actor connect 10.0.0.1 s encrypted 0 trade
    finish server
}

case_tunnel_between_loopbacks_is_encrypted() {
    hosts 2
    start server h2 VIPL_DEVICE=lo VIPL_TRANSPORTS=tcp actor listen s serve s encrypted 1 trade
    hear server listening
    as_root h1 wire tunnel 127.0.0.1 "$(default_port)" ns/h2.net &>tunnel.log &
    within 20 has_listeners h1 1
    run client h1 VIPL_DEVICE=lo VIPL_TRANSPORTS=tcp actor connect 127.0.0.1 s encrypted 1 trade
    finish server
}

case_peers_stay_encrypted_across_checkpoints() {
    hosts 2
    start one h1 actor peer h2 s encrypted 1 trade checkpoint trade encrypted 1 trade
    run two h2 actor peer h1 s encrypted 1 trade trade checkpoint trade encrypted 1
    finish one
}

# The filter overwrites eight bytes of each long packet. A veth pair checks no TCP checksum.
case_changed_packet_is_named() {
    hosts 2
    filter h2 'meta length > 1200 @th,4000,64 set 33'
    start server h2 actor listen s serve s lost
    hear server listening
    run client h1 actor connect h2 s post 1 1300 lost
    finish server
    said server 'its data was changed on the way'
}

case_multipath_is_encrypted() {
    rail_hosts
    start server h2 actor listen s serve s encrypted 1 receive 200 100000
    hear server listening
    run client h1 actor connect h2 s encrypted 1 post 200 100000 reap disconnect 3000
    finish server
}
