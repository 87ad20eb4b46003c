# shellcheck shell=bash
# The port that a user's processes share, and who opens it.

with_bystanders() {
    local name
    hosts 2
    for name in early server late; do
        start "$name" h2 actor listen "$name" serve-all "$name"
        hear "$name" listening
    done
    has_listeners h2 3
}

# The kernel spreads these over all three processes, so some are sure to meet a bystander.
connect_often() {
    local steps=() n
    for ((n = 0; n < 20; n++)); do steps+=(connect h2 server trade); done
    run client h1 actor "${steps[@]}"
}

case_bystander_killed() {
    with_bystanders
    connect_often
    start held h1 actor connect h2 server trade say joined await go connected
    hear held joined
    end early
    end late
    connect_often
    touch go
    finish held
}

case_bystander_stopped() {
    with_bystanders
    freeze early
    freeze late
    connect_often
    signal CONT early
    run client h1 actor connect h2 early trade
}

case_waiter_killed_and_restarted() {
    with_bystanders
    end server
    run client h1 actor connect-gives h2 server 20000 VIP_NO_MATCH
    start server h2 actor listen server serve-all server
    hear server listening
    connect_often
}

case_shared_discriminator() {
    local n
    hosts 2
    for n in 1 2 3 4; do start "server$n" h2 actor serve s trade; done
    within 20 has_listeners h2 4
    within 20 grep -q 'several processes.*VIPL_JOB' server{1..4}.log
    for n in 1 2 3 4; do start "client$n" "h$((n % 2 + 1))" actor connect h2 s trade; done
    finish client{1..4} server{1..4}
    (($(grep -h '^request from' server?.log | sort -u | wc -l) == 4)) || fail "a request came twice"
}

case_other_job_is_no_waiter() {
    hosts 2
    start server h2 VIPL_JOB=red actor listen s serve-all s
    hear server listening
    start remote h1 VIPL_JOB=blue actor connect-gives h2 s 20000 VIP_NO_MATCH
    start local h2 actor connect-gives h2 s 20000 VIP_NO_MATCH
    finish remote local
    run client h1 VIPL_JOB=red actor connect h2 s trade
}

case_client_opens_no_port() {
    hosts 2
    start server h2 actor listen s serve-all s
    hear server listening
    start client h1 actor connect h2 s trade say joined await go
    hear client joined
    has_listeners h2 1
    has_listeners h1 0
}

case_shm_opens_no_port() {
    hosts 1
    start server h1 VIPL_TRANSPORTS=shm actor listen s serve s trade peer h1 p trade await go
    hear server listening
    run client h1 VIPL_TRANSPORTS=shm actor connect h1 s transport shm trade peer h1 p trade
    is_alive server
    has_listeners h1 0
}

case_home_not_writable() {
    hosts 1
    chmod 500 "$(home)"
    start server h1 actor serve s trade
    hear server 'only this host can connect.*key file.*VIPL_KEY_FILE'
    has_listeners h1 0
    run client h1 actor connect h1 s transport shm trade
    finish server
}

serves_own_host_only() {
    start server h2 actor listen s serve-all s
    hear server listening
    said server "port $(default_port) is held by another user or program.*VIPL_PORT"
    run local h2 actor connect h2 s transport shm trade
}

case_port_held_by_program() {
    hosts 2
    start mock h2 wire mock 10.0.0.2 "$(default_port)" banner
    hear mock listening
    serves_own_host_only
    run client h1 actor connect-gives h2 s 20000 VIP_NOT_REACHABLE
    said client 'another program holds that port.*VIPL_PORT'
}

case_port_is_taken_once_free() {
    hosts 2
    start mock h2 wire mock 10.0.0.2 "$(default_port)" banner
    hear mock listening
    start server h2 actor listen s reachable VIP_NOT_REACHABLE say lacking \
        serve s transport tcp reachable VIP_SUCCESS trade await go
    hear server lacking
    stat_shows h2 server 'other hosts cannot connect: port .* is held by another user or program'
    end mock
    run client h1 actor connect-soon h2 s trade
    ! stat_shows h2 server 'cannot connect' || fail "vipl stat has not noticed"
    touch go
    finish server
}

# Without shared memory, a listener that lacks the port fails. One that has been suspended lives on.
case_port_is_taken_again_after_resume() {
    hosts 2
    start server h2 VIPL_TRANSPORTS=tcp actor listen s suspend say suspended await go resume \
        wait-gives s 20000 VIP_ERROR_RESOURCE say lacking serve s trade
    hear server suspended
    start mock h2 wire mock 10.0.0.2 "$(default_port)" banner
    hear mock listening
    run second h2 VIPL_TRANSPORTS=tcp actor wait-gives t 20000 VIP_ERROR_RESOURCE
    touch go
    hear server lacking
    end mock
    run client h1 actor connect-soon h2 s trade
    finish server
}

# Like a web server, which waits for its client to speak first.
case_slow_port_held_by_mute_program() {
    hosts 2
    start mock h2 wire mock 10.0.0.2 "$(default_port)" mute
    hear mock listening
    run client h1 actor connect-gives h2 s 20000 VIP_NO_MATCH
    said client 'another program may hold the port.*VIPL_PORT'
}

# Ids that differ by 10000 have the same default port.
case_port_held_by_user() {
    hosts 2
    add_user 51001
    user=51001 start other h2 actor listen s serve-all s
    hear other listening
    serves_own_host_only
    run client h1 actor connect-gives h2 s 20000 VIP_REJECT
    ! has_said other request || fail "a request reached the other user"
    said client 'another key' 'another user.*VIPL_PORT'
}

case_other_version() {
    hosts 2
    start mock h2 wire mock 10.0.0.2 "$(default_port)" future
    hear mock listening
    run client h1 actor connect-gives h2 s 20000 VIP_REJECT
    said client 'protocol version 99.*install the same release'
}

case_earlier_version() {
    hosts 2
    start mock h2 wire mock 10.0.0.2 "$(default_port)" past
    hear mock listening
    run client h1 actor connect-gives h2 s 20000 VIP_REJECT
    said client 'protocol version 1, and this library 2; install the same release'
}
