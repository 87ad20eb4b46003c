# shellcheck shell=bash
# Hosts, processes on them, and checks. The first failure ends a case.

# Commands run as this user.
user=61001
declare -A pids
# The variables with which each host starts its commands.
declare -A settings_of

fail() {
    local log
    echo "$*"
    for log in $(find . -maxdepth 1 -name '*.log' -size +0 -printf '%T@ %P\n' | sort -rn |
        awk 'NR <= 6 { print $2 }'); do
        tail -n 6 "$log" | sed "s/^/  ${log%.log}: /"
    done
    exit 1
}

now_ms() { echo $((${EPOCHREALTIME/[.,]/} / 1000)); }

# within SECONDS COMMAND...: the command must come to succeed.
within() {
    local limit=$(($(now_ms) + $1 * 1000))
    until "${@:2}"; do
        (($(now_ms) < limit)) || fail "not so within $1 s: ${*:2}"
        sleep 0.05
    done
}

# throughout SECONDS COMMAND...: the command must keep succeeding.
throughout() {
    local limit=$(($(now_ms) + $1 * 1000))
    while (($(now_ms) < limit)); do
        "${@:2}" || fail "not so throughout $1 s: ${*:2}"
        sleep 0.25
    done
}

# at_most LIMIT VALUE WHAT
at_most() {
    echo "measured: $3: $2"
    (($2 <= $1)) || fail "that is over $1"
}

# Hosts

in_guest() { [[ ${RDMA_VM_RXE0_ADDR-} ]]; }

enter_cluster() {
    (($$ == 1)) || fail "--inside is only for the runner's own use"
    set -E
    trap 'fail "failed: $BASH_COMMAND"' ERR
    mkdir ns
    echo '127.0.0.1 localhost' >hosts
    echo 'hosts: files' >nsswitch.conf
    mount --bind hosts /etc/hosts
    [[ ! -e /etc/nsswitch.conf ]] || mount --bind nsswitch.conf /etc/nsswitch.conf
    in_guest || add_switch lan
    add_user "$user"
}

# All hosts share the home folders.
add_user() { install -d -m 700 -o "$1" -g "$1" "home$1"; }

default_port() { echo $((20000 + user % 10000)); }

home() { echo "home$user"; }

# user_file NAME MODE TEXT, where the text may have backslash escapes.
user_file() { printf '%b' "$3" | install -m "$2" -o "$user" -g "$user" /dev/stdin "$1"; }

add_switch() { ip link add name "$1" up type bridge; }

as_root() { nsenter --net="ns/$1.net" "${@:2}"; }

bare_host() {
    touch "ns/$1.net" "ns/$1.uts"
    unshare --net="ns/$1.net" --uts="ns/$1.uts" hostname "$1"
    as_root "$1" ip link set lo up
}

# plug HOST INTERFACE SWITCH ADDRESS/BITS
plug() {
    local flags=()
    [[ $4 != *:* ]] || flags=(nodad)
    ip link add name "$1-$2" up master "$3" type veth peer name "$2" netns "$PWD/ns/$1.net"
    as_root "$1" ip address add "$4" dev "$2" "${flags[@]}"
    as_root "$1" ip link set "$2" up
    within 10 is_forwarding "$1-$2"
}

is_forwarding() { [[ $(bridge link show dev "$1") == *'state forwarding'* ]]; }

# hosts COUNT: h1 at 10.0.0.1, and so on.
hosts() {
    local n
    for ((n = 1; n <= $1; n++)); do
        bare_host "h$n"
        plug "h$n" eth0 lan "10.0.0.$n/24"
        echo "10.0.0.$n h$n" >>hosts
    done
}

# filter HOST RULE: an nftables rule for what the host receives.
filter() {
    as_root "$1" nft "add table inet test
        add chain inet test input { type filter hook input priority 0; }
        add rule inet test input $2"
}

# Processes

# start NAME HOST [VARIABLE=VALUE...] COMMAND...: in the background, with its output in NAME.log.
start() {
    local settings
    read -ra settings <<<"${settings_of[$2]-}"
    : >"$1.log"
    nsenter --net="ns/$2.net" --uts="ns/$2.uts" \
        setpriv --reuid="$user" --regid="$user" --clear-groups \
        env HOME="$PWD/$(home)" "${settings[@]}" "${@:3}" &>>"$1.log" &
    pids[$1]=$!
}

# set_on HOST VARIABLE=VALUE...: for all that the host starts from now on.
set_on() { settings_of[$1]+=" ${*:2}"; }

pid_of() { echo "${pids[$1]}"; }

is_alive() { kill -0 "${pids[$1]}" 2>/dev/null; }

# finish NAME...: each must end with status 0.
finish() {
    local name
    for name; do
        wait "${pids[$name]}" || fail "$name ended with status $?: $(tail -n 3 "$name.log")"
        grep '^measured:' "$name.log" || true
    done
}

fails() { ! wait "${pids[$1]}"; }

# Like start, and then finish.
run() {
    start "$@"
    finish "$1"
}

signal() { kill "-$1" "${pids[$2]}"; }

end() {
    signal KILL "$1"
    wait "${pids[$1]}" 2>/dev/null || true
}

end_all() {
    local name
    for name in "${!pids[@]}"; do end "$name" 2>/dev/null || true; done
}

is_stopped() { ! grep -L '^State:.T' "/proc/${pids[$1]}"/task/*/status | grep -q .; }

freeze() {
    signal STOP "$1"
    within 10 is_stopped "$1"
}

# Observations

has_said() { grep -qE -- "$2" "$1.log"; }

has_said_or_ended() { has_said "$@" || ! is_alive "$1"; }

# said NAME PATTERN...
said() {
    local pattern
    for pattern in "${@:2}"; do has_said "$1" "$pattern" || fail "$1 did not say: $pattern"; done
}

said_once() { (($(grep -cE -- "$2" "$1.log" || true) == 1)) || fail "$1 did not say just once: $2"; }

# hear NAME PATTERN: waits for it.
hear() {
    within 40 has_said_or_ended "$@"
    said "$@"
}

listeners() { as_root "$1" ss -Hltn | wc -l; }

has_listeners() { (($(listeners "$1") == $2)); }

# How many TCP connections all hosts have started.
tcp_connects() {
    local host
    for host in ns/*.net; do nsenter --net="$host" cat /proc/self/net/snmp; done |
        awk '$1 == "Tcp:" { sum += $6 } END { print sum }'
}

descriptors() { find "/proc/${pids[$1]}/fd" -mindepth 1 | wc -l; }

peak_kib() { awk '/^VmHWM/ { print $2 }' "/proc/${pids[$1]}/status"; }

cpu_ms() {
    awk -v hz="$(getconf CLK_TCK)" '{ print int(($14 + $15) * 1000 / hz) }' "/proc/${pids[$1]}/stat"
}
