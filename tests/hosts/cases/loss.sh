# shellcheck shell=bash
# Peers that die, stop, lag or are cut off. The limits on time leave room for a loaded machine.

# pair 'SERVER STEPS' 'CLIENT STEPS': the steps follow once the two are connected.
pair() {
    local server_steps client_steps transport=tcp
    ! in_guest || transport=verbs
    read -ra server_steps <<<"$1"
    read -ra client_steps <<<"$2"
    start server h2 actor listen s serve s transport "$transport" say joined "${server_steps[@]}"
    hear server listening
    start client h1 actor connect h2 s say joined "${client_steps[@]}"
    hear server joined
    hear client joined
}

cut_link() {
    filter h1 drop
    filter h2 drop
}

# lost_within MS NAME...
lost_within() {
    local began name
    began=$(now_ms)
    for name in "${@:2}"; do hear "$name" '^lost'; done
    at_most "$1" $(($(now_ms) - began)) "ms until the loss was reported"
    finish "${@:2}"
}

# Well under the 9 s that keepalive would need.
case_peer_killed() {
    hosts 2
    pair 'await never' lost
    end server
    lost_within 3000 client
}

case_peer_killed_with_data_waiting() {
    hosts 2
    pair 'await never' 'post 64 1048576 backlog say waiting lost'
    hear client waiting
    end server
    lost_within 3000 client
}

case_slow_cut_idle() {
    hosts 2
    pair lost lost
    cut_link
    lost_within 14000 client server
}

case_slow_cut_with_data_waiting() {
    hosts 2
    pair lost 'await go post 64 1048576 backlog lost'
    cut_link
    touch go
    lost_within 14000 client server
}

# The hang-up never leaves the host, and its neighbours no longer find it.
case_slow_dead_host() {
    hosts 2
    pair 'await never' 'await go post 1 64 lost'
    ip link delete h2-eth0
    end server
    as_root h1 ip neighbour flush all
    touch go
    lost_within 14000 client
}

window_is_shut() { [[ $(as_root h1 ss -Htno) == *persist* ]]; }

# Here the kernel neither retransmits nor sends keepalives: it only probes the window.
case_slow_cut_with_window_shut() {
    hosts 2
    pair 'await never' 'await go post 64 1048576 backlog lost'
    freeze server
    touch go
    within 20 window_is_shut
    cut_link
    lost_within 14000 client
}

case_slow_peer_stopped() {
    hosts 2
    pair 'await go receive 32 1048576 trade' \
        'await go post 32 1048576 say waiting await resume connected backlog say held reap trade'
    freeze server
    touch go
    hear client waiting
    throughout 15 is_alive client
    touch resume
    hear client held
    signal CONT server
    finish client server
}

case_slow_peer_stopped_idle() {
    hosts 2
    pair 'await never' 'await go connected'
    freeze server
    throughout 15 is_alive client
    touch go
    finish client
}

case_slow_packet_loss() {
    local host steps='post 100 30000 post 500 40 receive 100 30000 receive 500 40 reap'
    hosts 2
    for host in h1 h2; do
        # One segment to a packet, as on a wire.
        as_root "$host" ip link set eth0 gso_max_segs 1
        filter "$host" 'meta l4proto tcp numgen random mod 100 < 3 counter drop'
    done
    pair "$steps say through await go" "$steps say through await go"
    hear client through
    hear server through
    touch go
    finish client server
    for host in h1 h2; do
        [[ $(as_root "$host" nft list ruleset) == *'packets '[1-9]* ]] || fail "nothing was dropped"
    done
}

# The link is slow and the receiver floods it, so input is still coming when the sender goes.
last_words() {
    local host
    hosts 2
    for host in h1 h2; do
        tc qdisc add dev "$host-eth0" root tbf rate 20mbit burst 64kb limit 16mb
    done
    exchange_last_words "$1"
}

exchange_last_words() {
    local round
    for round in 1 2 3; do
        pair "expect 40 10000 await go$round post 64 65536 check" \
            "await go$round receive 1 65536 post 40 10000 reap $1"
        touch "go$round"
        finish client server
    done
}

case_sender_exits_at_once() { last_words vanish; }
case_sender_disconnects_at_once() { last_words 'disconnect 4500 vanish'; }

# The last message is dropped at first, and the receiver sends something before it is sent again.
case_sender_exits_and_its_last_packet_is_lost() {
    hosts 2
    pair 'expect 1 1000 await sent post 1 8 say answered check' 'await go post 1 1000 reap say sent exit'
    filter h2 'meta length > 1000 drop'
    touch go
    hear client sent
    touch sent
    hear server answered
    as_root h2 nft flush ruleset
    finish client server
}

case_slow_exit_over_cut_link() {
    local began
    hosts 2
    pair 'await never' 'await go post 1 1000 reap say sent exit'
    cut_link
    touch go
    hear client sent
    began=$(now_ms)
    finish client
    at_most 2500 $(($(now_ms) - began)) "ms until the process had ended"
}

case_slow_disconnect_from_stopped_peer() {
    hosts 2
    pair 'await never' 'await go post 64 1048576 backlog disconnect 4500'
    freeze server
    touch go
    finish client
}

case_slow_disconnect_over_cut_link() {
    hosts 2
    pair 'await never' 'await go post 64 1048576 backlog disconnect 4500'
    cut_link
    touch go
    finish client
}

case_disconnect_from_flooding_peer() {
    hosts 2
    pair 'post 4000 1048576 await never' 'receive 1 1048576 post 64 1048576 disconnect 4500'
    finish client
}

# Steady progress, so only the bound on the whole can end it.
case_slow_disconnect_over_slow_link() {
    hosts 2
    tc qdisc add dev h2-eth0 root tbf rate 2mbit burst 64kb limit 16mb
    pair 'receive 1000 65536' 'post 1000 65536 backlog disconnect 4500'
    finish client
}

# Both post everything before either receives.
case_mutual_flood() {
    local steps='post 128 1048576 post 3000 100 receive 128 1048576 receive 3000 100 reap'
    hosts 2
    pair "$steps" "$steps"
    finish client server
}

# 125 MiB are posted.
case_slow_receiver_bounds_memory() {
    local name
    local -A before
    hosts 2
    pair 'await resume receive 2000 65536 say through await end' \
        'await go post 2000 65536 say posted await resume reap say through await end'
    for name in client server; do before[$name]=$(peak_kib "$name"); done
    touch go
    hear client posted
    throughout 3 is_alive client
    touch resume
    for name in client server; do
        hear "$name" through
        at_most 16384 $(($(peak_kib "$name") - ${before[$name]})) "KiB gained by the $name"
    done
}
