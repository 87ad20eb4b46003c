# shellcheck shell=bash
# A stopped job shares the port with one that runs.

# stopped_job COUNT [VARIABLE=VALUE...]
stopped_job() {
    local n
    for ((n = 0; n < $1; n++)); do
        start "stopped$n" h2 VIPL_JOB=stopped "${@:2}" actor listen "$n" serve-all "$n"
    done
    for ((n = 0; n < $1; n++)); do hear "stopped$n" listening; done
    for ((n = 0; n < $1; n++)); do signal STOP "stopped$n"; done
    for ((n = 0; n < $1; n++)); do within 10 is_stopped "stopped$n"; done
}

live_server() {
    start server h2 actor listen server serve-all server
    hear server listening
}

# Each connection takes 61 tries on average, and must still be made before its client gives up.
case_sixty_stopped() {
    hosts 2
    live_server
    stopped_job 60
    run client h1 actor connect h2 server trade
    connect_often
    signal CONT stopped7
    freeze server
    run client h1 VIPL_JOB=stopped actor connect h2 7 trade
}

# If the client's port picked the process, only 460 of its 28,000 ports would lead to the server.
case_storm_beside_sixty_stopped() {
    two_hosts_with_descriptors
    stopped_job 60
    start server h2 storm listener 600
    within 20 has_listeners h2 61
    run clients h1 storm clients 600 h2
    finish server
    at_most $((600 * 61 * 2)) "$(tcp_connects)" "TCP connects for 600 requests"
}

# The kernel prefers a socket on one address to all that listen on every address.
case_stopped_on_one_address_first() {
    hosts 2
    stopped_job 1 VIPL_DEVICE=eth0
    live_server
    connect_often
}

case_stopped_on_one_address_later() {
    hosts 2
    live_server
    stopped_job 1 VIPL_DEVICE=eth0
    connect_often
}

# The waiter is there, and the time runs out before its silence proves anything.
case_short_timeout_at_stopped_waiter() {
    hosts 2
    live_server
    freeze server
    run local h2 actor connect-gives h2 server 300 VIP_TIMEOUT
    run local h2 VIPL_TRANSPORTS=tcp actor connect-gives h2 server 20 VIP_TIMEOUT
}

case_slow_stopped_waiter_is_named() {
    hosts 2
    start bystander h2 actor listen other await never
    hear bystander listening
    live_server
    freeze server
    start remote h1 actor connect-gives h2 server 20000 VIP_NO_MATCH
    start local h2 actor connect-gives h2 server 20000 VIP_NO_MATCH
    start rival h2 actor listen server await never
    finish remote local
    said remote 'process that waits there does not reply.*stopped'
    said local 'process that waits there does not reply.*stopped'
    hear rival 'seems to be stopped waits on the discriminator "server".*VIPL_JOB'
}
