# shellcheck shell=bash
# Two hosts with two cables between them, on which TCP or Soft-RoCE runs. Rail N is the interface ethN
# of h1 or h2, at 10.N.0.1 or 10.N.0.2.

# interface HOST N. Soft-RoCE has only one namespace, so there the names must differ.
interface() { if in_guest; then echo "$1-eth$2"; else echo "eth$2"; fi; }

add_device() { rdma link add "$1-rxe$2" type rxe netdev "$1-eth$2"; }

remove_cables() {
    local n
    end_all
    for n in 0 1; do ip link delete "h1-eth$n"; done
    tc qdisc delete dev lo root 2>/dev/null || true
    within 20 has_no_devices
}

has_no_devices() { [[ $(rdma link) != *-rxe* ]]; }

has_gid() { grep -qs ffff "/sys/class/infiniband/$1/ports/1/gids/"[0-3]; }

# rail_hosts [MBIT MBIT]: the administrator has set them up, and VIPL_RAILS is all.
rail_hosts() {
    local n host rates=("$@")
    export VIPL_RAILS=all
    for host in h1 h2; do
        echo "10.0.0.${host#h} $host" >>hosts
        if in_guest; then
            ln -s /proc/1/ns/net "ns/$host.net" && ln -s /proc/1/ns/uts "ns/$host.uts"
            set_on "$host" VIPL_TRANSPORTS=verbs "VIPL_DEVICE=$host-eth0" "VIPL_RAILS=$host-rxe0,$host-eth1"
        else
            bare_host "$host"
            set_on "$host" VIPL_DEVICE=eth0
            as_root "$host" ip mptcp limits set subflows 8 add_addr_accepted 8
        fi
    done
    ! in_guest || trap remove_cables EXIT
    for n in 0 1; do
        as_root h1 ip link add "$(interface h1 $n)" mtu 9000 type veth \
            peer name "$(interface h2 $n)" mtu 9000 netns "$(realpath -s ns/h2.net)"
        for host in h1 h2; do
            as_root "$host" ip address add "10.$n.0.${host#h}/24" dev "$(interface "$host" $n)"
            as_root "$host" ip link set "$(interface "$host" $n)" up
            as_root "$host" tc qdisc add dev "$(interface "$host" $n)" root handle 1: \
                tbf rate "${rates[n]:-10000}mbit" burst 32kb limit 4mb
            if in_guest; then
                add_device "$host" $n
                within 20 has_gid "$host-rxe$n"
            else
                as_root "$host" ip mptcp endpoint add "10.$n.0.${host#h}" dev "eth$n" signal
            fi
        done
    done
}

# cut_rail N down|silent|deleted HOST, and the same for mend_rail.
cut_rail() {
    local host
    case $2 in
    down) as_root "$3" ip link set "$(interface "$3" "$1")" down ;;
    deleted) rdma link delete "$3-rxe$1" ;;
    silent)
        for host in h1 h2; do
            if in_guest; then
                tc qdisc replace dev "$host-eth$1" parent 1:1 handle 2: netem loss 100%
            else
                filter "$host" "iifname eth$1 drop"
            fi
        done ;;
    esac
}

mend_rail() {
    local host
    case $2 in
    down) as_root "$3" ip link set "$(interface "$3" "$1")" up ;;
    deleted) add_device "$3" "$1" ;;
    silent)
        for host in h1 h2; do
            if in_guest; then
                tc qdisc replace dev "$host-eth$1" parent 1:1 handle 3: bfifo limit 4mb
            else
                as_root "$host" nft flush ruleset
            fi
        done ;;
    esac
}

# rails_of NAME: a line for each rail of a client, with its number, state, and bytes each way.
rails_of() {
    start stat h1 vipl stat "$(pid_of "$1")"
    finish stat
    sed -En 's/.*(rxe([0-9]):1|10\.([0-9])\.0\.1-[0-9.]+) +/\2\3 /p' stat.log | sort
}

# has_rails NAME PATTERN: the pattern is for its rails' numbers and states, as in '0 up 1 down'.
has_rails() {
    rails_of "$1" >rails
    [[ $(cut -d' ' -f1,2 rails | xargs) =~ ^$2$ ]]
}

# traffic MODE LEVEL [VARIABLE=VALUE...]: as serverLEVEL and clientLEVEL. The settings are the client's.
traffic() {
    start "server$2" h2 traffic "$1" "$2"
    start "client$2" h1 "${@:3}" traffic "$1" "$2" h2
    hear "client$2" ready
}

rounds() { if [[ -s rounds-$1 ]]; then echo $(($(<"rounds-$1"))); else echo 0; fi; }

has_rounds() { (($(rounds "$1") >= $2)) || ! is_alive "client$1"; }

# goes_on SECONDS LEVEL...: each pair finishes a few more rounds.
goes_on() {
    local level
    local -A goal
    for level in "${@:2}"; do goal[$level]=$(($(rounds "$level") + 3)); done
    for level in "${@:2}"; do
        within "$1" has_rounds "$level" "${goal[$level]}"
        is_alive "client$level" || fail "the traffic of level $level has ended"
    done
}

# stop_traffic LEVEL...
stop_traffic() {
    local level
    touch stop
    for level; do finish "client$level" "server$level"; done
}
