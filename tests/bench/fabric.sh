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
    row 'On one host, 8 B' µs "$ours 8 100000" "libfabric's \`shm\`" 'under_mpich shm 8 100000'
    row 'On one host, 1 MiB' µs "$ours 1048576 300" "libfabric's \`shm\`" 'under_mpich shm 1048576 300'
    row 'Plain TCP, 8 B' µs "over_tcp $ours 8 10000" "libfabric's \`tcp\`" 'under_mpich tcp 8 10000'
    row 'Plain TCP, 1 MiB' µs "over_tcp $ours 1048576 200" "libfabric's \`tcp\`" 'under_mpich tcp 1048576 200'
}
