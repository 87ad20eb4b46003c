# shellcheck shell=bash
# shellcheck disable=SC2154 # run sets here, work and prefix.
# The group "encryption" of tests/bench/run.

encrypted() { VIPL_ENCRYPT=always over_tcp "$@"; }

# The storm is compared with the last release, which had no encryption.
build_encryption() {
    "${CARGO:-cargo}" build -q --release --locked -p vipl-services --bin tls-stream
    mkdir -p "$work/release"
    git -C "$here/../.." archive "$(sed -n 's/^release=//p' "$here/../last-release")" | tar -xC "$work/release"
    make -s -C "$work/release" stage VERBS=0 CARGO_TARGET_DIR=target
}

# storm_seconds TREE PREFIX
storm_seconds() { "$1/tests/hosts/run" "$2" bench_10000_at_once | awk 'NF == 2 && $1 + 0 { print $1 / 1000 }'; }
our_storm() { storm_seconds "$here/../.." "$prefix"; }
released_storm() { storm_seconds "$work/release" "$work/release/target/stage"; }

rustls_stream() { taskset -c 0 "$work/../release/tls-stream" "$@"; }

# time_for UNITS COMMAND...: the time for that many units, if the command prints a rate.
time_for() { "${@:2}" | awk -v units="$1" '{ print units / $1 }'; }

group_encryption() {
    heading 'Encrypted TCP on loopback'
    row '8 B latency' µs 'encrypted speed latency 8 10000' 'plain TCP' 'over_tcp speed latency 8 10000'
    row '8 B stream, for each message' ns 'time_for 1000 encrypted speed rate 8 600000' \
        'plain TCP' 'time_for 1000 over_tcp speed rate 8 600000'
    row '1 MiB stream, for each message' µs 'time_for 1048.576 encrypted speed bandwidth 1048576 400' \
        "rustls over a \`TcpStream\`" 'time_for 1048.576 rustls_stream 400'
    row '10,000 connections between two hosts, at once' s our_storm 'the last release' released_storm
}
