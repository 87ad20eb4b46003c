# shellcheck shell=bash
# The recipes of docs/cluster.md, as they stand there, under the real launchers. They run as root,
# which lets `ssh` be a script that enters a host.

# recipe_after WORDS: the block of shell after the line that starts with them.
recipe_after() {
    awk -v words="$1" 'index($0, words) == 1 { found = 1 }
        found && /^```$/ { exit } inside { print } found && /^```sh$/ { inside = 1 }' "$MANUAL/cluster.md"
}

three_nodes() {
    local n
    for n in 1 2 3; do
        bare_host "node$n"
        plug "node$n" eth0 lan "10.0.0.$n/24"
        echo "10.0.0.$n node$n" >>hosts
    done
    mkdir bin root red blue
    export HOME=$PWD/root TMPDIR=$PWD/root PATH=$PWD/bin:$PATH
    export OMPI_ALLOW_RUN_AS_ROOT=1 OMPI_ALLOW_RUN_AS_ROOT_CONFIRM=1
    # Like the real one, it passes no variables on.
    install /dev/stdin bin/ssh <<END
#!/bin/bash
while [[ \$1 == -* ]]; do shift; done
exec nsenter --net="$PWD/ns/\$1.net" --uts="$PWD/ns/\$1.uts" \\
    env -i -C "$HOME" HOME="$HOME" TMPDIR="$HOME" PATH="$PATH" sh -c "\${*:2}"
END
    # Each rank checks that its peers are from its folder. In red, the last waits for a file.
    for n in red blue; do
        install /dev/stdin "$n/app" <<'END'
#!/bin/bash
[[ ${PWD##*/} == red && $1 == $(($# - 2)) ]] && export AWAIT=../go
MESH_NAME=${PWD##*/} exec mesh client "$1" 1 "${@:2}" >>"../${PWD##*/}.log" 2>&1
END
        : >"$n.log"
    done
}

# on_node1 FOLDER COMMAND...
on_node1() { nsenter --net=ns/node1.net --uts=ns/node1.uts env -C "$1" "${@:2}" </dev/null &>>launcher.log; }

has_ranks() { (($(grep -c "^$2" "$1.log" || true) == $3)); }

# two_jobs WORDS RANKS COMMAND...: a whole job runs while another, with the same ranks, is waiting.
two_jobs() {
    recipe_after "$1" >recipe
    [[ -s recipe ]] || fail "the manual has no recipe after: $1"
    on_node1 red "${@:3}" ../recipe &
    local red=$!
    within 60 has_ranks red ready "$2"
    on_node1 blue "${@:3}" ../recipe
    touch go
    wait "$red"
    has_ranks red meshed "$2"
    has_ranks blue meshed "$2"
    ! grep -E 'several processes|another job' red.log blue.log || fail "the jobs saw each other"
}

# warns_of_crossing NAME ONE-RANK-COMMAND...: two jobs with no VIPL_JOB, and a client outside both.
warns_of_crossing() {
    on_node1 . "${@:2}" sh -c 'actor listen s serve s trade serve s trade >server.log 2>&1' &
    local server=$!
    within 60 grep -qs listening server.log
    on_node1 . sh -c 'actor connect node1 s trade >outside.log 2>&1'
    ! grep 'another job' server.log outside.log || fail "a client outside any job caused a warning"
    on_node1 . "${@:2}" sh -c 'actor connect node1 s trade >client.log 2>&1'
    wait "$server"
    said_once server "$1 job .* another job.*VIPL_JOB=@launcher"
    said_once client "$1 job .* another job.*VIPL_JOB=@launcher"
}

case_launcher_ssh() {
    three_nodes
    two_jobs 'With ssh' 3 sh
}

case_launcher_open_mpi() {
    three_nodes
    ln -s "$(command -v mpirun.openmpi)" bin/mpirun
    two_jobs 'With Open MPI' 2 sh
    warns_of_crossing 'Open MPI' mpirun -n 1
}

case_launcher_mpich() {
    three_nodes
    install /dev/stdin bin/mpiexec <<<"#!/bin/sh
exec mpiexec.mpich -launcher-exec '$PWD/bin/ssh' \"\$@\""
    two_jobs 'With MPICH' 2 sh
    warns_of_crossing MPICH mpiexec -n 1
}

are_idle() { [[ $(nsenter --net=ns/node1.net sinfo -h -t idle -o %D 2>/dev/null) == 3 ]]; }

case_launcher_slurm() {
    local n
    three_nodes
    mkdir state
    export SLURM_CONF=$PWD/slurm.conf
    cat >slurm.conf <<END
ClusterName=test
SlurmctldHost=node1
AuthType=auth/none
CredType=cred/none
MpiDefault=none
ProctrackType=proctrack/pgid
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SchedulerParameters=batch_sched_delay=0
SlurmdParameters=config_overrides
StateSaveLocation=$PWD/state
SlurmctldPidFile=$PWD/state/controller.pid
SlurmdSpoolDir=$PWD/state/%n
SlurmdPidFile=$PWD/state/%n.pid
MailProg=/bin/true
NodeName=node[1-3] CPUs=2
PartitionName=all Nodes=ALL Default=YES
END
    on_node1 . slurmctld -D &
    for n in 1 2 3; do nsenter --net="ns/node$n.net" --uts="ns/node$n.uts" slurmd -D &>"slurmd$n.log" & done
    within 60 are_idle
    two_jobs 'With Slurm' 3 sbatch --wait
    warns_of_crossing Slurm srun -w node1 -n 1
}

# Debian has no PBS, which only sets this variable.
case_launcher_pbs() {
    hosts 2
    start server h2 PBS_JOBID=1.head actor listen s serve-all s
    start apart h2 PBS_JOBID=1.head VIPL_JOB=@launcher actor listen s serve-all s
    hear server listening
    hear apart listening
    run client h1 PBS_JOBID=1.head actor connect h2 s trade
    ! has_said client 'another job' || fail "ranks of one job caused a warning"
    run client h1 PBS_JOBID=2.head actor connect h2 s trade connect h2 s trade
    said_once client 'PBS job 2\.head .* another job'
    run client h1 PBS_JOBID=2.head VIPL_JOB=@launcher actor connect-gives h2 s 300 VIP_NO_MATCH
    run client h1 PBS_JOBID=1.head VIPL_JOB=' @Launcher' actor connect h2 s trade
    start client h1 VIPL_JOB=@launcher actor
    hear client 'VIPL_JOB=@launcher is not valid here'
}

case_equal_peer_requests_of_two_jobs() {
    hosts 2
    start first h1 actor peer h2 p
    hear first asked
    start second h1 actor peer h2 p
    within 20 grep -q 'several processes make the same peer request.*VIPL_JOB' first.log second.log
}
