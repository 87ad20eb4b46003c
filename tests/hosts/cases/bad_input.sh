# shellcheck shell=bash
# Bad input on a server's port or connection, and a lack of descriptors.

# A server in VipConnectWait on h2, and a true handshake with it recorded through a relay on h3.
recorded_server() {
    hosts 3
    start server h2 actor serve-all s
    within 20 has_listeners h2 1
    start relay h3 wire relay 10.0.0.2 "$(default_port)" -1
    hear relay listening
    run client h1 actor connect h3 s trade
    end relay
    base_descriptors=$(descriptors server)
    base_kib=$(peak_kib server)
}

has_no_more_descriptors() { (($(descriptors server) <= base_descriptors + $1)); }

# Only the recorded client and this one have reached VipConnectWait.
admit_real_client() {
    run client h1 actor connect h2 s trade
    (($(grep -c '^request from' server.log) == 2)) || fail "a bad caller reached VipConnectWait"
}

# The one descriptor is the real client's.
left_no_trace() {
    within 15 has_no_more_descriptors 1
    at_most 4096 $(($(peak_kib server) - base_kib)) "KiB gained by the server"
}

survives() {
    recorded_server
    run caller h3 wire "$1" 10.0.0.2 "$(default_port)"
    admit_real_client
    left_no_trace
}

case_junk() { survives junk; }
case_slow_huge_lengths() { survives huge; }
case_replayed_handshake() { survives replay; }
case_reflected_handshake() { survives reflect; }

case_caller_of_other_version() {
    survives other
    said server 'protocol version 1, and this library 2; install the same release'
    said server 'protocol version 99.*install the same release'
}

case_many_versions_hide_no_warning() {
    survives versions
    user_file other.key 600 'not the key of the server'
    run client h1 VIPL_KEY_FILE=other.key actor connect-gives h2 s 20000 VIP_REJECT
    within 5 has_said server 'refused for its key'
}

case_crowd_of_callers() {
    local steps=() n
    recorded_server
    start callers h3 wire crowd 10.0.0.2 "$(default_port)"
    hear callers crowding
    admit_real_client
    for ((n = 0; n < 20; n++)); do steps+=(connect h2 s trade); done
    run client h1 actor "${steps[@]}"
    is_alive callers
    at_most 300 $(($(descriptors server) - base_descriptors)) "descriptors held for the crowd"
}

case_slow_silent_callers() {
    recorded_server
    start callers h3 wire silence 10.0.0.2 "$(default_port)"
    hear callers holding
    at_most 300 $(($(descriptors server) - base_descriptors)) "descriptors held for 600 callers"
    admit_real_client
    finish callers
    left_no_trace
}

case_server_that_reflects() {
    hosts 2
    start mock h2 wire mock 10.0.0.2 "$(default_port)" mirror
    hear mock listening
    run client h1 actor connect-gives h2 s 20000 VIP_NOT_REACHABLE
}

# spoiled_at OFFSET [BYTES]: in the first record of the second of two connections. They are plain, or the
# change would be caught before the parser.
spoiled_at() {
    hosts 3
    set_on h1 VIPL_ENCRYPT=never
    set_on h2 VIPL_ENCRYPT=never
    start server h2 actor listen s serve s serve s lost use 0 connected trade
    hear server listening
    start relay h3 wire relay 10.0.0.2 "$(default_port)" "$1"
    hear relay listening
    run client h1 actor connect h2 s connect h3 s post 1 "${2:-64}" lost use 0 connected trade
    finish server
}

case_malformed_record_length() { spoiled_at 0; }
case_malformed_frame_kind() { spoiled_at 4; }
# The header of a shorter message has no length.
case_malformed_message_length() { spoiled_at 8 200; }

case_client_out_of_descriptors() {
    hosts 2
    start server h2 actor listen s serve-all s
    hear server listening
    local host
    for host in h1 h2; do
        # Using up the fds would not do: a VI that has slept closes an eventfd once it falls idle.
        run client "$host" prlimit --nofile=64 actor connect 10.0.0.2 s trade \
            fd-limit 4 connect-gives 10.0.0.2 s 20000 VIP_ERROR_RESOURCE \
            fd-limit 64 connect 10.0.0.2 s trade
    done
}

case_waiter_out_of_descriptors() {
    hosts 2
    start server h2 prlimit --nofile=64 actor \
        hog wait-gives s 20000 VIP_ERROR_RESOURCE release 64 listen s serve s trade
    hear server listening
    run client h1 actor connect h2 s trade
    finish server
}

case_slow_server_out_of_descriptors() {
    local before
    hosts 2
    start server h2 prlimit --nofile=64 actor listen s hog say full \
        wait-gives s 20000 VIP_ERROR_RESOURCE say told await go release 64 say freed serve s trade
    hear server full
    before=$(cpu_ms server)
    run client h1 actor connect-gives h2 s 20000 VIP_NO_MATCH
    hear server told
    at_most 500 $(($(cpu_ms server) - before)) "ms of CPU while a client knocked for 4 s"
    touch go
    hear server freed
    run client h1 actor connect h2 s trade
    finish server
}
