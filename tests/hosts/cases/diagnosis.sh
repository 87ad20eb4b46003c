# shellcheck shell=bash
# shellcheck disable=SC2154 # cluster.sh sets pids.
# What the command tells someone whose job hangs. docs/troubleshooting.md relies on these texts.

# stat_shows HOST NAME PATTERN
stat_shows() {
    run stat "$1" vipl stat "${pids[$2]}"
    has_said stat "$3"
}

case_stat_of_stalled_transfer() {
    hosts 2
    start server h2 actor listen s serve s await never
    hear server listening
    start sender h1 actor connect h2 s post 64 1048576 say posted reap
    hear sender posted
    within 20 stat_shows h1 sender 'Connected .* tcp\+aes +10\.0\.0\.2:[0-9]+/s .* sends wait for the peer'
    within 20 stat_shows h2 server ' 10\.0\.0\.1:.* a message waits for a receive'
    said stat 'waiting on "s"'
}

case_stat_tells_slow_link_from_stopped_peer() {
    hosts 2
    tc qdisc add dev h2-eth0 root tbf rate 8mbit burst 64kb limit 256kb
    start server h2 actor listen s serve s receive 64 1048576
    hear server listening
    start sender h1 actor connect h2 s post 64 1048576 say posted reap
    hear sender posted
    stat_shows h1 sender 'sends in flight: [1-9]' || fail "the link is not slow"
    ! has_said stat 'the peer' || fail "a slow link has got a note"
    freeze server
    within 30 stat_shows h1 sender " ${pids[server]} .* the peer does not respond"
}

case_stat_of_peers_in_different_jobs() {
    hosts 2
    start red h1 VIPL_JOB=red actor peer h2 p
    start blue h2 VIPL_JOB=blue actor peer h1 p
    hear red asked
    hear blue asked
    within 5 stat_shows h1 red 'ConnectPending .* 10\.0\.0\.2:[0-9]+/p .*nobody waits'
    said stat 'job.*red'
    within 5 stat_shows h2 blue 'ConnectPending .* 10\.0\.0\.1:[0-9]+/p .*nobody waits'
    said stat 'job.*blue'
}

case_stat_of_peer_behind_firewall() {
    hosts 2
    filter h2 'meta l4proto tcp drop'
    start rank h1 actor peer h2 p
    hear rank asked
    within 5 stat_shows h1 rank 'ConnectPending .* 10\.0\.0\.2:[0-9]+/p .*does not answer'
}

case_stat_keeps_to_its_user_and_host() {
    hosts 2
    add_user 61002
    start server h2 actor listen s await never
    hear server listening
    run stat h2 vipl stat
    said stat "^process ${pids[server]} " 'waiting on "s"'
    run elsewhere h1 vipl stat --json
    user=61002 run other h2 vipl stat --json
    said elsewhere '^\[\]$'
    said other '^\[\]$'
}

case_info_names_the_cure() {
    hosts 1
    add_user 51001
    start server h1 actor listen s await never
    hear server listening
    run info h1 vipl info
    said info "tcp +available +port $(default_port)"
    user=51001 run info h1 vipl info
    said info 'tcp +unavailable .*held by another user.*VIPL_PORT'
    chmod 500 home51001
    user=51001 run info h1 vipl info
    said info 'tcp +unavailable .*cannot be made.*VIPL_KEY_FILE'
}

case_perf_between_hosts() {
    local operation
    hosts 2
    start listener h2 vipl perf --listen
    hear listener listening
    for operation in send write read; do
        run perf h1 vipl perf h2 --op "$operation" --check --blocking --sizes 9,70001 --time 0.02
        said perf "$operation by tcp, encrypted, blocking, checked" '^ +70001 '
    done
}

has_sent_syn() { [[ $(as_root h1 ss -Htn state syn-sent) ]]; }

# Well under the 5 s for which it would go on trying.
case_ping_interrupted_behind_firewall() {
    local began status=0
    hosts 2
    filter h2 'meta l4proto tcp drop'
    start ping h1 vipl ping h2
    within 20 has_sent_syn
    began=$(now_ms)
    signal INT ping
    wait "${pids[ping]}" || status=$?
    at_most 2500 $(($(now_ms) - began)) "ms until it stopped"
    ((status == 130)) || fail "the status is $status"
}

# The rule that docs/cluster.md gives is enough, also when both ends connect.
case_firewall_with_one_port_open() {
    local host
    hosts 2
    for host in h1 h2; do
        filter "$host" 'ct state established accept'
        filter "$host" "ip saddr 10.0.0.0/24 tcp dport 20000-29999 accept"
        filter "$host" drop
    done
    ping_between h1 h2
    peers_between h1 h2
}
