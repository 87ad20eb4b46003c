# shellcheck shell=bash
# shellcheck disable=SC2154 # cluster.sh sets user.
# Hosts find each other, however their interfaces and names are laid out.

# ping_between CLIENT SERVER
ping_between() {
    start listener "$2" vipl ping --listen --once
    hear listener listening
    run ping "$1" vipl ping "$2"
    said ping tcp
    finish listener
}

# peers_between FIRST SECOND [STEP...]: the first has asked before the second starts.
peers_between() {
    start first "$1" actor "${@:3}" peer "$2" p transport tcp await go trade
    hear first asked
    start second "$2" actor "${@:3}" peer "$1" p transport tcp say joined trade
    hear second joined
    touch go
    finish first second
}

case_ping() {
    hosts 2
    ping_between h1 h2
}

case_peer_to_peer() {
    hosts 2
    peers_between h1 h2 address-length 6
}

case_ipv6_only() {
    local n
    for n in 1 2; do
        bare_host "h$n"
        plug "h$n" eth0 lan "fd00::$n/64"
        echo "fd00::$n h$n" >>hosts
    done
    ping_between h1 h2
    peers_between h1 h2 address-length 18
    start server h2 actor listen s serve-all s
    hear server listening
    run client h1 actor connect '[fd00::2]' s trade connect "[fd00::2]:$(default_port)" s trade
}

# Each host's name is on eth1, and its default route on eth0.
two_networks() {
    local n
    add_switch fast
    for n in 1 2; do
        bare_host "h$n"
        plug "h$n" eth0 lan "10.0.0.$n/24"
        plug "h$n" eth1 fast "10.1.0.$n/24"
        as_root "h$n" ip route add default via 10.0.0.254
        echo "10.1.0.$n h$n" >>hosts
    done
}

case_several_interfaces() {
    two_networks
    run info h1 vipl info
    said info 'nic0 +eth1 +10\.1\.0\.1:'
    ping_between h1 h2
    start server h2 actor listen s serve-all s
    hear server listening
    run client h1 actor connect 10.0.0.2 s trade connect 10.1.0.2 s trade
}

case_peers_named_on_different_networks() {
    two_networks
    start one h1 actor peer 10.0.0.2 p trade
    start two h2 actor peer 10.1.0.1 p trade
    finish one two
}

case_chosen_interface() {
    two_networks
    start server h2 VIPL_DEVICE=eth0 actor listen s serve-all s
    hear server listening
    run client h1 actor connect 10.0.0.2 s trade connect-gives 10.1.0.2 s 20000 VIP_NO_MATCH
}

# As Debian installs it.
case_host_name_is_loopback() {
    two_networks
    printf '127.0.1.1 h1\n10.0.0.2 h2\n' >hosts
    run info h1 vipl info
    said info 'nic0 +eth0 +10\.0\.0\.1:'
    start server h1 actor listen s serve-all s
    hear server listening
    run remote h2 actor connect 10.0.0.1 s transport tcp trade
    run local h1 actor connect h1 s transport shm trade
    start one h1 actor peer h2 p trade
    start two h2 actor peer 10.0.0.1 p trade
    finish one two
}

case_name_reads_the_same_with_port_or_brackets() {
    local name steps=()
    hosts 2
    install -d -o "$user" "$(home)/.config/vipl"
    user_file "$(home)/.config/vipl/hosts" 644 '10.0.0.2 fast2.example\n[10.0.0.2]:25000 other\n'
    for name in h2 10.0.0.2 fast2 FAST2.example.; do
        steps+=(resolves "$name" "10.0.0.2:$(default_port)" resolves "[$name]" "10.0.0.2:$(default_port)"
            resolves "$name:24000" 10.0.0.2:24000 resolves "[$name]:24000" 10.0.0.2:24000
            unknown "$name:0" unknown "$name:70000" unknown "$name:" unknown "[$name")
    done
    run client h1 actor "${steps[@]}" resolves other 10.0.0.2:25000 resolves other:24000 10.0.0.2:24000
}

case_name_never_means_another_host() {
    local own
    hosts 1
    own=10.0.0.1:$(default_port)
    nsenter --uts=ns/h1.uts hostname worker.1.example
    install -d -o "$user" "$(home)/.config/vipl"
    user_file "$(home)/.config/vipl/hosts" 644 '10.0.0.7 db.east db.east.example\n10.0.0.8 db.west\n'
    run client h1 actor resolves worker.1.example "$own" resolves worker "$own" \
        resolves worker:24000 10.0.0.1:24000 unknown worker.2.example unknown worker.2.example:24000 \
        unknown db resolves db.west "10.0.0.8:$(default_port)" unknown 10.0.0.010 unknown 10.0.2 \
        unknown 10.0.0.0x10 unknown 0X0a000008 unknown 010 unknown 0
    said client '"db" may mean db\.east or db\.west' 'without leading zeros'
}

case_unroutable_host() {
    hosts 1
    run client h1 actor connect-gives 10.9.9.9 s 20000 VIP_NOT_REACHABLE
    said client '10\.9\.9\.9.*unreachable'
}

case_slow_silent_host() {
    hosts 2
    filter h2 'meta l4proto tcp drop'
    run client h1 actor connect-gives h2 s 6000 VIP_TIMEOUT
    said client 'does not answer.*firewall'
}

case_slow_host_without_server() {
    hosts 2
    run client h1 actor connect-gives h2 s 20000 VIP_NO_MATCH
}

case_slow_silent_host_of_peer() {
    hosts 2
    filter h2 'meta l4proto tcp drop'
    run rank h1 actor peer-gives h2 p 3000 VIP_TIMEOUT
    said rank 'does not answer.*firewall'
}
