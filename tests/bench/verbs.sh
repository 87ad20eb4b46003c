# shellcheck shell=bash disable=SC2154 # `run` sets the variables
# The groups about the verbs transport's own speed, which Soft-RoCE hides. See docs/verbs.md.

# ---- The processor's time, on a device without latency

on_ideal_nic() { VIPL_TRANSPORTS=verbs VIPL_ZERO_COPY=${VIPL_ZERO_COPY:-1} taskset -c 0 "$work/overhead" "$@"; }
on_shm() { VIPL_TRANSPORTS=shm taskset -c 0 "$work/overhead" "$@"; }

group_ideal-nic() {
    if [[ $BENCH_INSIDE == host ]]; then
        BENCH_INSIDE=ideal-nic "$here/../ideal-nic/run" "$0" "$prefix" ideal-nic
        return
    fi
    local bytes
    heading 'On the ideal NIC, in one thread'
    row 'An 8 B message' ns 'on_ideal_nic pingpong 8 1000000' 'shared memory' 'on_shm pingpong 8 2000000'
    row 'A stream of 8 B sends' ns 'on_ideal_nic stream 8 2000000' 'shared memory' 'on_shm stream 8 4000000'
    row 'A stream of 8 B direct writes' ns 'on_ideal_nic write 8 2000000' 'sends on shared memory' 'on_shm stream 8 4000000'
    printf '\n| Bytes that the processor copies for a send of | Memory that may be pinned | Staged memory |\n|---|---|---|\n'
    for bytes in 4096 65535 65536 1048576; do
        echo "| $bytes B | $(on_ideal_nic stream $bytes 320 copies) | $(VIPL_ZERO_COPY=0 on_ideal_nic stream $bytes 320 copies) |"
    done
}

# ---- Round trips and idle wire, on a scale model: 200 Gb/s and 1 µs, slowed 10,000 times

model_sizes=(4096 16384 65536 262144)

# Adds a second cable, and slows both down.
lay_model() {
    local end
    ip link add veth2 mtu 9000 type veth peer name veth3 mtu 9000
    for end in 2 3; do
        ip address add "203.0.113.$end/24" dev veth$end
        ip link set veth$end up
        rdma link add rxe$end type rxe netdev veth$end
    done
    for end in 0 1 2 3; do tc qdisc add dev veth$end root netem delay 10ms rate 20mbit limit 10000; done
    export VIPL_TRANSPORTS=verbs VIPL_LOG=error VIPL_ZERO_COPY=1
    export UCX_TLS=rc_verbs,ud_verbs UCX_LOG_LEVEL=error UCX_IB_GID_INDEX=1 UCX_WARN_UNUSED_ENV_VARS=n
    export BENCH_FIRST='VIPL_DEVICE=rxe0 UCX_NET_DEVICES=rxe0:1' BENCH_SECOND='VIPL_DEVICE=rxe1 UCX_NET_DEVICES=rxe1:1'
}

# model_count PATTERN BYTES
model_count() { if [[ $1 == pingpong ]]; then echo 8; elif (($2 > 65536)); then echo 16; else echo 48; fi; }

# against_link TITLE PATTERN: a row of times, each divided by what the link alone would need.
against_link() {
    local bytes count line="| $1 |"
    for bytes in "${model_sizes[@]}"; do
        count=$(model_count "$2" "$bytes")
        # A packet carries 4096 bytes in 4154. Each of eight transfers in flight waits for a round trip.
        line+=$("$work/patterns" "$2" "$bytes" "$count" | awk -v pattern="$2" -v bytes="$bytes" -v count="$count" '{
            latency = 10000; flight = bytes / 2.5 * 4154 / 4096; each = (flight + 2 * latency) / 8
            limit = pattern == "pingpong" ? flight + latency : (flight > each ? flight : each) + 2 * latency / count
            printf " %.2f |", $1 / limit }')
    done
    echo "$line"
}

# against_ucx PATTERN: rows of vipl's time and UCX's, in the microseconds of the real fabric.
against_ucx() {
    local bytes program line
    for program in guest-work:vipl guest-work-ucx:UCX; do
        line="| $1, ${program#*:} |"
        for bytes in "${model_sizes[@]}"; do
            line+=$("$work/${program%:*}" "$1" "$bytes" $(($(model_count "$1" "$bytes") + 12)) 1 | awk '{ printf " %.2f |", $1 / 10000 }')
        done
        echo "$line"
    done
}

model_heading() { printf '\n| %s | 4 KiB | 16 KiB | 64 KiB | 256 KiB |\n|---|---|---|---|---|\n' "$1"; }

group_model() {
    if [[ $BENCH_INSIDE == host ]]; then in_guest model; return; fi
    local one two
    lay_model
    model_heading 'Time on the model, against the link alone'
    against_link 'Stream of sends' stream
    against_link Ping-pong pingpong
    against_link 'Stream of writes' write
    against_link 'Writes with immediate data' write-immediate
    against_link 'Writes that a send follows' write-then-send
    against_link 'Stream of reads' read
    VIPL_ZERO_COPY=0 against_link 'Staged sends' stream
    VIPL_ZERO_COPY=0 against_link 'Staged writes' write
    VIPL_ZERO_COPY=0 against_link 'Staged reads' read
    one=$("$work/patterns" stream 262144 32 24)
    two=$(BENCH_FIRST='VIPL_DEVICE=rxe0 VIPL_RAILS=rxe0,rxe2' BENCH_SECOND='VIPL_DEVICE=rxe1 VIPL_RAILS=rxe1,rxe3' "$work/patterns" stream 262144 32 24)
    awk -v one="$one" -v two="$two" 'BEGIN { printf "\nA stream of 256 KiB sends takes %.2f times as long on two rails as on one.\n", two / one }'
}

group_model-ucx() {
    if [[ $BENCH_INSIDE == host ]]; then in_guest model-ucx; return; fi
    lay_model
    model_heading 'Modelled µs for each message'
    against_ucx pingpong
    against_ucx stream
}
