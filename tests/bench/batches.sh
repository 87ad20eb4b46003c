# shellcheck shell=bash disable=SC2154 # tests/bench/run sources this file, and sets its variables
# Batches of scattered blocks, beside UCX's gets and beside the fabric model's link.

batch() { value "$1" taskset -c 0 "$work/../release/batch" "${@:2}"; }
gets_ucx() { UCX_TLS=$1 UCX_LOG_LEVEL=error UCX_WARN_UNUSED_ENV_VARS=n value milliseconds "$work/gets-ucx" "${@:2}"; }

group_batches() {
    heading '256 blocks of 16 KiB to 2 MiB, read and checked'
    row 'One host, a region' ms 'batch milliseconds ordinary 256 8 5' UCX 'gets_ucx sm ordinary 256 8 5'
    row 'One host, a shared region' ms 'batch milliseconds shared 256 8 5' UCX 'gets_ucx sm shared 256 8 5'
    VIPL_ENCRYPT=never row 'Plain TCP' ms 'over_tcp batch milliseconds ordinary 256 8 5' UCX 'gets_ucx tcp ordinary 256 8 5'
    printf '\nThe batches after the first made %s registrations.\n' "$(batch registrations ordinary 256 8 5)"
}
