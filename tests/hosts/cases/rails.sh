# shellcheck shell=bash
# Several rails under one VI. The rails_* cases also run on verbs, in the guest.

bytes_on() { rails_of "$1" | awk -v rail="$2" '$1 == rail { print $3 }'; }

carries() { (($(bytes_on "$1" "$2") > $3 + 100000)); }

is_used() { within 30 carries "$1" "$2" "$(bytes_on "$1" "$2")"; }

# all_have_said COUNT PATTERN: the three clients have, each at least that often.
all_have_said() {
    local level
    for level in 1 2 4; do (($(grep -c -- "$2" "client$level.log" || true) >= $1)) || return; done
}

# RAIL_CUTS sets how many there are. The kinds take turns, and the rest is by chance. On verbs the
# log tells of every cut, and is quicker to ask than vipl stat.
case_rails_outlast_random_cuts() {
    local cut level rail host kind kinds=(down silent) cuts_of=(0 0)
    if in_guest; then kinds+=(deleted) && rail_hosts 30 30; else rail_hosts 200 200; fi
    for level in 1 2 4; do traffic mixed $level VIPL_LOG=vipl::rails=info; done
    for ((cut = 0; cut < RAIL_CUTS; cut++)); do
        rail=$((cut < 2 ? cut : RANDOM % 2)) host=h$((1 + RANDOM % 2)) kind=${kinds[cut % ${#kinds[@]}]}
        echo "cut $cut: rail $rail is $kind at $host"
        if ((cut == 0)) || ! in_guest; then
            for level in 1 2 4; do within 30 has_rails "client$level" '0 up 1 up'; done
            is_used client2 $rail
        fi
        cut_rail $rail "$kind" $host
        goes_on 15 1 2 4
        ! in_guest || within 15 all_have_said $((++cuts_of[rail])) "rxe$rail.* is down"
        mend_rail $rail "$kind" $host
        ! in_guest || within 30 all_have_said "${cuts_of[rail]}" "rxe$rail.* is used again"
    done
    stop_traffic 1 2 4
    echo "measured: $RAIL_CUTS cuts in $(rounds 1), $(rounds 2) and $(rounds 4) rounds"
}

case_rails_failover_is_shown_and_logged_once() {
    rail_hosts 30 30
    traffic mixed 2 VIPL_LOG=info
    within 30 has_rails client2 '0 up 1 up'
    is_used client2 1
    cut_rail 1 silent
    hear client2 'the rail .* is down'
    within 30 has_rails client2 '0 up 1 (down|stalled)'
    throughout 3 goes_on 15 2
    said_once client2 'is down'
    mend_rail 1 silent
    hear client2 'is used again'
    is_used client2 1
    stop_traffic 2
}

case_rails_come_back_as_the_last_one_fails() {
    local rail
    rail_hosts 30 30
    traffic mixed 2
    within 30 has_rails client2 '0 up 1 up'
    cut_rail 1 down h1
    goes_on 15 2
    for rail in 0 1; do
        cut_rail $rail down h1 && mend_rail $((1 - rail)) down h1
        goes_on 15 2
    done
    stop_traffic 2
}

# On verbs the socket goes through lo, and is cut as well.
case_slow_rails_are_lost_with_the_last() {
    rail_hosts
    pair_on_rails 'await one trade await two lost' 'await one trade say traded await two lost'
    ! in_guest || tc qdisc add dev lo root netem loss 100%
    cut_rail 0 silent
    throughout 11 is_alive client
    touch one
    hear client traded
    cut_rail 1 silent
    touch two
    lost_within 14000 client server
}

pair_on_rails() {
    pair "$@"
    within 30 has_rails client '0 up 1 up'
}

case_rails_peer_killed() {
    rail_hosts
    pair_on_rails 'await never' lost
    end server
    lost_within 3000 client
}

case_slow_rails_peer_stopped() {
    rail_hosts
    pair_on_rails 'await go receive 8 1048576 trade' 'await go post 8 1048576 reap trade'
    freeze server
    touch go
    throughout 11 is_alive client
    signal CONT server
    finish client server
    ! has_said client 'is down' || fail "a rail was given up"
}

# The news of the exit can take the fast rail.
case_rails_sender_exits_at_once() {
    rail_hosts 20 2
    exchange_last_words vanish
}

case_rails_peer_with_one_connects_on_one() {
    local settings
    rail_hosts
    for settings in VIPL_RAILS= "VIPL_RAILS=$(interface h1 0)"; do
        rm -f stop rounds-2
        traffic mixed 2 "$settings"
        goes_on 15 2
        # On TCP the administrator's endpoints decide, and the list does not.
        if in_guest || [[ $settings == *= ]]; then has_rails client2 ''; fi
        stop_traffic 2
    done
}

case_rails_come_back_after_a_checkpoint() {
    rail_hosts
    pair_on_rails 'await go trade await end' 'await go checkpoint trade say traded await end'
    touch go
    hear client traded
    within 30 has_rails client '0 up 1 up'
    touch end
    finish client server
}

case_rails_info_lists_them_and_names_one_that_is_unknown() {
    rail_hosts
    run info h1 vipl info
    said info 'available +(eth0|h1-rxe0:1) at 10.0.0.1; (eth1|h1-rxe1:1) at 10.1.0.1'
    start info h1 "VIPL_RAILS= $(interface h1 0 | tr '[:lower:]' '[:upper:]') , eht1," vipl info
    fails info || fail "the NIC opened"
    said info 'VIPL_RAILS names "eht1"'
}

case_slow_multipath_cut_idle() {
    rail_hosts
    pair_on_rails lost lost
    cut_link
    lost_within 14000 client server
}

next_try_is_far() { [[ $(as_root h1 ss -Htno src 10.0.0.1) =~ timer:\(on,(1[2-9]|2[0-9])sec ]]; }

# The kernel has backed off on the first rail, and tries it again only after the usual 9 s of silence.
case_slow_multipath_rail_that_is_mended_outlasts_the_other() {
    rail_hosts 30 30
    traffic mixed 2
    within 30 has_rails client2 '0 up 1 up'
    is_used client2 0
    cut_rail 0 silent
    within 40 next_try_is_far
    mend_rail 0 silent
    cut_rail 1 silent
    goes_on 40 2
    stop_traffic 2
}

case_multipath_sender_exits_at_once_towards_plain_tcp() {
    rail_hosts 20 20
    set_on h2 VIPL_RAILS=
    exchange_last_words vanish
}

case_multipath_that_is_not_set_up_is_named_with_its_commands() {
    local host
    rail_hosts
    for host in h1 h2; do
        as_root "$host" ip mptcp endpoint flush
        as_root "$host" ip mptcp limits set subflows 0 add_addr_accepted 0
    done
    pair trade trade
    finish client server
    said_once client 'only one path.*ip mptcp endpoint add 10.1.0.1 dev eth1 signal'
    for host in h1 h2; do
        run info "$host" vipl info
        grep '^ *tcp' info.log | grep -o '.ip mptcp[^`]*' | cut -c2- | as_root "$host" sh -e
    done
    pair_on_rails 'await never' 'await never'
    ! has_said client 'one path' || fail "it still warns"
}

case_multipath_that_is_off_leaves_one_path() {
    rail_hosts
    as_root h1 sysctl -q net.mptcp.enabled=0
    pair trade trade
    finish client server
    said_once client 'only one path.*net.mptcp.enabled=1'
}

# For the benchmark: RAIL_BENCH is "stream|latency|down|silent RAILS MBIT MBIT", with 1 or 2 rails.
case_bench_rails() {
    local what count rates mode=mixed one=()
    read -r what count rates <<<"$RAIL_BENCH"
    [[ $what == down || $what == silent ]] || mode=$what
    ((count == 2)) || one=(VIPL_RAILS=)
    # shellcheck disable=SC2086 # there are two, or none
    rail_hosts $rates
    traffic "$mode" 2 AWAIT=go "${one[@]}"
    ((count == 1)) || within 30 has_rails client2 '0 up 1 up'
    touch go
    if [[ $mode == mixed ]]; then
        goes_on 30 2 && is_used client2 0
        cut_rail 0 "$what" h2
        goes_on 30 2 && throughout 2 goes_on 30 2
    fi
    stop_traffic 2
    sed -n 's/^result/measured:/p' client2.log
}
