# shellcheck shell=bash disable=SC2154 # `run` sets the variables
# The groups about libfabric.

build_mpi() {
    local mpich
    mpich=$("$here/../fabric/install-mpich")
    compile ../fabric/mpi/pingpong mpi -isystem "$mpich/include" -L"$mpich/lib" -Wl,-rpath,"$mpich/lib" -lmpi
}

# under_mpich PROVIDER BYTES ROUNDS
under_mpich() {
    FI_PROVIDER=$1 FI_PROVIDER_PATH=$prefix/lib/libfabric MPIR_CVAR_CH4_NETMOD=ofi MPIR_CVAR_NOLOCAL=1 \
        "$("$here/../fabric/install-mpich")/bin/mpiexec" -launcher fork -hosts 127.0.0.1 -bind-to hwthread -n 2 \
        "$work/mpi" "${@:2}"
}

group_mpi() {
    local ours='under_mpich vipl;ofi_rxm'
    heading 'An MPI message under MPICH'
    row 'On one host, 8 B' µs "$ours 8 50000" "libfabric's \`shm\`" 'under_mpich shm 8 50000'
    row 'On one host, 1 MiB' µs "$ours 1048576 300" "libfabric's \`shm\`" 'under_mpich shm 1048576 300'
    row 'Plain TCP, 8 B' µs "over_tcp $ours 8 10000" "libfabric's \`tcp\`" 'under_mpich tcp 8 10000'
    row 'Plain TCP, 1 MiB' µs "over_tcp $ours 1048576 200" "libfabric's \`tcp\`" 'under_mpich tcp 1048576 200'
}

over_ofi() { VIPL_TRANSPORTS=ofi FI_PROVIDER='tcp;ofi_rxm' "$@"; }

# pingpong_of_libfabric BYTES ROUNDS
pingpong_of_libfabric() {
    local run=(fi_pingpong -p 'tcp;ofi_rxm' -e rdm -S "$1" -I "$2") port=$((7000 + pair + $1))
    taskset -c 1 "${run[@]}" -B $port >/dev/null &
    until [[ $(ss -Hltn "sport = $port") ]]; do sleep 0.05; done
    taskset -c 0 "${run[@]}" -P $port 127.0.0.1 | awk '/^[0-9]/ { print $7 }'
    wait
}

for_each_8_kib() { over_ofi speed latency 1048576 100 | awk '{ print $1 / 128 }'; }

group_ofi() {
    heading "The transport ofi, over \`tcp;ofi_rxm\`"
    row '8 B latency' µs 'over_ofi speed latency 8 10000' "\`fi_pingpong\`" 'pingpong_of_libfabric 8 10000'
    row '1 MiB ping-pong, for each 8 KiB' µs for_each_8_kib "\`fi_pingpong\` at 8 KiB" 'pingpong_of_libfabric 8192 5000'
}
