# shellcheck shell=bash
# shellcheck disable=SC2154 # cluster.sh sets pids.
# Thousands of requests at once. The benchmark has the times.

two_hosts_with_descriptors() {
    hosts 2
    ulimit -n "$(ulimit -Hn)"
}

# few_connects REQUESTS [EARLIER]: under 1.5 TCP connects for each.
few_connects() {
    at_most $(($1 * 3 / 2 - 1)) $(($(tcp_connects) - ${2:-0})) "TCP connects for $1 requests"
}

# peer_storm MODE COUNT FIRST-HOST SECOND-HOST [VARIABLE=VALUE...]
peer_storm() {
    rm -f go
    start one "$3" AWAIT=go "${@:5}" storm "$1" "$2" "$4"
    start two "$4" AWAIT=go SIDE=1 "${@:5}" storm "$1" "$2" "$3"
    hear one ready
    hear two ready
    touch go
    finish one two
}

# client_storm SERVER-MODE CLIENT-MODE COUNT CLIENT-HOST [VARIABLE=VALUE...]
client_storm() {
    start server h2 "${@:5}" storm "$1" "$3"
    within 20 has_listeners h2 1
    run clients "$4" "${@:5}" storm "$2" "$3" h2
    finish server
}

case_storm_of_peers() {
    two_hosts_with_descriptors
    peer_storm peers 3000 h1 h2
    few_connects 6000
}

case_storm_of_equal_peers() {
    two_hosts_with_descriptors
    peer_storm equal-peers 500 h1 h2
    few_connects 1000
}

# The port is open there, so each early request gets an answer. Half then pass through a bystander.
case_storm_of_early_peers() {
    two_hosts_with_descriptors
    start bystander h2 actor listen other await never
    hear bystander listening
    start one h1 storm peers 1500 h2
    hear one asked
    throughout 2 is_alive one
    run two h2 SIDE=1 storm peers 1500 h1
    finish one
    few_connects 3000
}

case_storm_of_peers_through_one_way_firewall() {
    two_hosts_with_descriptors
    filter h1 'tcp flags syn / syn,ack drop'
    start bystander h2 actor listen other await never
    hear bystander listening
    start one h1 storm peers 500 h2
    hear one asked
    throughout 1 is_alive one
    run two h2 SIDE=1 storm peers 500 h1
    finish one
}

case_storm_of_clients() {
    two_hosts_with_descriptors
    client_storm listener clients 2000 h1
    few_connects 2000
}

# On a host of its own, the server would not share its processors with the clients.
case_storm_of_client_processes() {
    local thread
    two_hosts_with_descriptors
    start server h2 storm listener 400
    within 20 has_listeners h2 1
    for thread in "/proc/${pids[server]}"/task/*; do renice -n -19 -p "${thread##*/}" >/dev/null; done
    run clients h1 storm client-processes 400 h2
    finish server
    few_connects 400
}

# A client cannot tell this server from many stopped processes, so it dials ever faster. But it backs
# off in the end, and gets in once the server runs again.
case_slow_server_that_is_stopped_for_long() {
    local before
    hosts 2
    start server h2 actor listen s peer h1 p trade
    hear server asked
    freeze server
    start client h1 actor peer h2 p trade
    throughout 4 is_alive client
    before=$(tcp_connects)
    throughout 2 is_alive client
    at_most 15 $(($(tcp_connects) - before)) "TCP connects in the last 2 s"
    signal CONT server
    finish client server
}

# Silent clients fill the server's room and its queue.
case_slow_server_with_backlog() {
    two_hosts_with_descriptors
    start server h2 actor listen s serve s trade
    hear server listening
    start crowd h1 wire queue 10.0.0.2 "$(default_port)"
    hear crowd queued
    start client h1 actor connect-soon h2 s trade
    throughout 2 is_alive client
    end crowd
    finish client server
}

# The last client's turn comes long after its hold, and after the 4 s that it gives a silent server.
case_slow_storm_at_busy_waiter() {
    two_hosts_with_descriptors
    client_storm waiter clients 300 h1 WORK_MS=20
    few_connects 300
}

case_storm_after_checkpoint() {
    local before
    two_hosts_with_descriptors
    start stays h2 SIDE=1 storm peers 2000 h1
    start leaves h1 storm suspending-peers 2000 h2
    hear leaves suspended
    before=$(tcp_connects)
    touch resume
    finish stays leaves
    few_connects 2000 "$before"
}

# Each process has about 10 descriptors besides.
case_storm_that_just_fits() {
    hosts 2
    ulimit -n 1024
    peer_storm peers 1008 h1 h2
    peer_storm peers 1008 h1 h1
    peer_storm peers 1008 h1 h1 VIPL_TRANSPORTS=tcp
    # In a launcher's job, a peer request takes a second fd if there is one to spare.
    peer_storm peers 1008 h1 h2 PBS_JOBID=1.head
    peer_storm peers 1008 h1 h1 PBS_JOBID=1.head
    client_storm listener clients 1008 h1
    client_storm listener clients 1008 h2
}

# For tests/bench/run: these print milliseconds and TCP connects.

took() { awk '/^connected in/ && $3 > most { most = $3 } END { print most }' ./*.log; }

bench_peers() {
    two_hosts_with_descriptors
    peer_storm "$1" "$2" h1 h2
    echo "measured: $(took) $(tcp_connects)"
}

case_bench_10000_at_once() { bench_peers peers 10000; }
case_bench_2500_at_once() { bench_peers peers 2500; }

bench_mesh() {
    local rank began names=()
    hosts 8
    for rank in {0..63}; do
        start "rank$rank" "h$((rank / 8 + 1))" AWAIT=go mesh "$1" "$rank" 8 h{1..8}
        names+=("rank$rank")
    done
    for rank in "${names[@]}"; do hear "$rank" ready; done
    began=$(now_ms)
    touch go
    finish "${names[@]}"
    echo "measured: $(($(now_ms) - began)) $(tcp_connects)"
}

case_bench_mesh_of_peers() { bench_mesh peer; }
case_bench_mesh_of_clients() { bench_mesh client; }
