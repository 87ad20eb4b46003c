# shellcheck shell=bash
# shellcheck disable=SC2154 # cluster.sh sets user.
# Networks as they are: odd addresses, links that drop, delay, firewalls and narrow paths.

# published_works [VARIABLE=VALUE...]: h1 reaches a server on h2 at the address that it prints.
published_works() {
    start listener h2 "$@" vipl ping --listen --once
    hear listener listening
    run ping h1 vipl ping --blocking --time 0.01 "$(grep -oE "[0-9.]+:$(default_port)" listener.log)"
    finish listener
}

no_guess() { ! has_said listener guess || fail "it warned of a guess"; }

case_second_address() {
    hosts 2
    as_root h2 ip address flush dev eth0
    as_root h2 ip address add 10.9.0.2/24 dev eth0
    as_root h2 ip address add 10.0.0.2/24 dev eth0
    published_works
    no_guess
    published_works VIPL_DEVICE=eth0
    no_guess
    echo '127.0.1.1 h2' >hosts
    as_root h2 ip route add default via 10.0.0.254
    published_works
    no_guess
}

case_container_bridge_on_every_host() {
    local n
    for n in 1 2; do
        bare_host "h$n"
        add_switch "inside$n"
        plug "h$n" docker0 "inside$n" 172.17.0.1/16
        plug "h$n" eth0 lan "10.0.0.$n/24"
        printf '172.17.0.1 h%s\n10.0.0.%s h%s\n' "$n" "$n" "$n" >>hosts
    done
    published_works
    no_guess
    start one h1 actor peer 10.0.0.2 p transport tcp trade
    start two h2 actor peer 10.0.0.1 p transport tcp trade
    finish one two
}

case_loopback_name_without_default_route() {
    hosts 2
    echo '127.0.1.1 h2' >hosts
    published_works
    no_guess
    add_switch fast
    plug h2 eth1 fast 10.1.0.2/24
    published_works
    said listener 'address 10\.0\.0\.2 on eth0 is a guess.*eth0, eth1.*VIPL_DEVICE'
    run info h2 vipl info
    said info 'warning: .*is a guess'
}

# The second link has the same addresses, so only the zone can pick the first.
case_link_local() {
    local n
    for n in 1 2; do
        bare_host "h$n"
        add_switch "dead-end$n"
        plug "h$n" eth1 "dead-end$n" fe80::9/64
        plug "h$n" eth0 lan "fe80::$n/64"
    done
    start listener h2 vipl ping --listen
    hear listener listening
    said listener 'address is loopback.*VIPL_DEVICE'
    run ping h1 vipl ping --blocking --time 0.01 fe80::2%eth0
    start ping h1 vipl ping fe80::2
    hear ping 'link-local address needs its zone'
    end listener

    install -d -o "$user" "$(home)/.config/vipl"
    user_file "$(home)/.config/vipl/hosts" 644 'fe80::1%eth0 h1\nfe80::2%eth0 h2\nfe80::3%gone h3\n'
    start server h2 VIPL_DEVICE=fe80::2%eth0 actor listen s serve s trade peer h1 p trade
    hear server listening
    run client h1 VIPL_DEVICE=fe80::1%eth0 actor address-length 18 connect h2 s trade peer h2 p trade
    finish server
}

# The address stays, and the route goes.
case_link_down_for_a_second() {
    hosts 2
    start server h2 actor listen s serve s trade
    start peer h2 actor peer h1 p trade
    start client h1 actor say ready await go connect h2 s trade
    start rank h1 actor say ready await go peer h2 p trade
    hear server listening
    hear client ready
    hear rank ready
    as_root h1 ip link set eth0 down
    touch go
    throughout 1 is_alive client
    as_root h1 ip link set eth0 up
    finish client server rank peer
}

case_slow_distant_host() {
    local n before steps=()
    delay 50 cable1 cable2 &
    for n in 1 2; do
        bare_host "h$n"
        within 10 ip link set "cable$n" netns "$PWD/ns/h$n.net" 2>/dev/null
        as_root "h$n" sh -ec "ip address add 10.0.0.$n/24 dev cable$n; ip link set cable$n up"
        echo "10.0.0.$n h$n" >>hosts
    done
    start server h2 actor listen s serve-all s
    hear server listening
    for n in {1..8}; do steps+=(connect h2 s trade); done
    run client h1 actor "${steps[@]}"
    few_connects 8
    end server
    before=$(tcp_connects)
    peer_storm peers 300 h1 h2
    few_connects 600 "$before"
}

# The kernel sends a host only one ICMP error a second, so the two requests come from two hosts.
case_slow_firewall_that_rejects() {
    hosts 3
    start server h2 actor listen s await never
    hear server listening
    filter h2 "tcp dport $(default_port) reject"
    start rank h1 actor peer-gives h2 p 2000 VIP_TIMEOUT
    start client h3 VIPL_LOG=debug actor connect-gives h2 s 20000 VIP_NO_MATCH
    finish rank client
    said rank 'warn: .*firewall rejects the port'
    said client 'VipConnectRequest: .*firewall rejects the port'
    ! has_said client 'warn: .*firewall' || fail "a server that is late would cause a warning"
}

case_slow_firewall_that_rejects_a_loop() {
    local steps=() n
    hosts 2
    filter h2 "tcp dport $(default_port) reject with tcp reset"
    for n in {1..13}; do steps+=(connect-gives h2 "$n" 20000 VIP_NO_MATCH); done
    run client h1 actor "${steps[@]}"
    said_once client 'firewall rejects the port'
}

case_slow_firewall_that_prohibits() {
    hosts 2
    filter h2 "tcp dport $(default_port) reject with icmpx admin-prohibited"
    run client h1 actor connect-gives h2 s 30000 VIP_NOT_REACHABLE
    said client 'firewall rejects the port'
}

case_slow_unreachable_ranks_are_one_warning() {
    local steps=() n
    hosts 1
    for n in {1..60}; do steps+=(connect-gives 10.9.9.9 "$n" 20000 VIP_NOT_REACHABLE); done
    run client h1 actor "${steps[@]}"
    said_once client 'is unreachable'
}

# Both hosts have jumbo frames, and the path between them has not.
narrow_path() {
    local host
    hosts 2
    for host in h1 h2; do
        ip link set "$host-eth0" mtu 9000
        as_root "$host" ip link set eth0 mtu 9000 gso_max_segs 1
        filter "$host" 'meta length > 1500 drop'
    done
}

case_slow_path_drops_large_packets() {
    narrow_path
    pair 'receive 1 8 lost' 'post 1 8 reap post 1 65536 lost'
    lost_within 25000 client server
    said client 'is lost.*the peer answers.*MTU'
}

case_slow_path_drops_large_packets_both_ways() {
    narrow_path
    pair 'await go post 1 65536 lost' 'await go post 1 65536 lost'
    touch go
    lost_within 25000 client server
    said client 'is lost.*MTU'
    said server 'is lost.*MTU'
}

# The server gives up first, and its reset does get through.
case_slow_path_drops_large_packets_one_way_and_then_both() {
    narrow_path
    pair 'post 1 65536 say posted lost' 'await go post 1 65536 lost'
    hear server posted
    throughout 1 is_alive client
    touch go
    lost_within 25000 client server
    said client 'is lost.*MTU'
}
