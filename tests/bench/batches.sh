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

group_model-batch() {
    if [[ $BENCH_INSIDE == host ]]; then in_guest model-batch; return; fi
    local link
    lay_model
    # The blocks have 1920 KiB in all. The link needs a round trip, and carries 4096 bytes in 4154.
    link=$(awk 'BEGIN { print 20 + 1920 * 1024 / 2500 * 4154 / 4096 }')
    heading '32 blocks of 16 KiB to 128 KiB, read and checked'
    VIPL_DEVICE=rxe0 BATCH_PEER_DEVICE=rxe1 row 'On the model' ms 'batch milliseconds ordinary 32 4 3' 'the link alone' "constant $link"
}
