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
    ! grep 'several processes' red.log blue.log || fail "the jobs saw each other"
}

# stay_apart ONE-RANK-COMMAND...: two jobs with no VIPL_JOB, and a client outside both.
stay_apart() {
    on_node1 . "$@" sh -c 'actor listen s serve s trade >server.log 2>&1' &
    local server=$!
    within 60 grep -qs listening server.log
    on_node1 . "$@" sh -c 'actor connect-gives node1 s 20000 VIP_NO_MATCH >client.log 2>&1'
    on_node1 . sh -c 'actor connect node1 s trade >outside.log 2>&1'
    wait "$server"
}

case_launcher_ssh() {
    three_nodes
    two_jobs 'With ssh' 3 sh
}

case_launcher_open_mpi() {
    three_nodes
    ln -s "$(command -v mpirun.openmpi)" bin/mpirun
    two_jobs 'With Open MPI' 2 sh
    stay_apart mpirun -n 1
}

case_launcher_mpich() {
    three_nodes
    install /dev/stdin bin/mpiexec <<<"#!/bin/sh
exec mpiexec.mpich -launcher-exec '$PWD/bin/ssh' \"\$@\""
    two_jobs 'With MPICH' 2 sh
    stay_apart mpiexec -n 1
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
    stay_apart srun -w node1 -n 1
}

# Debian has no PBS, which only sets this variable. So it stands for every launcher from here on.
one=PBS_JOBID=1.head two=PBS_JOBID=2.head

case_jobs_meet_only_by_vipl_job() {
    local host
    hosts 2
    start server h2 "$one" actor listen s serve-all s
    start closed h2 "$one" VIPL_JOB=@launcher actor listen t serve-all t
    start shared h2 "$one" VIPL_JOB=both actor listen u serve-all u
    start open h2 actor listen v serve-all v
    for host in server closed shared open; do hear "$host" listening; done
    for host in h1 h2; do
        run client "$host" "$one" actor connect h2 s trade connect h2 v trade
        run client "$host" "$two" actor connect-gives h2 s 500 VIP_NO_MATCH connect h2 v trade
        run client "$host" actor connect h2 s trade connect-gives h2 t 500 VIP_NO_MATCH
        run client "$host" "$one" VIPL_JOB=' @Launcher' actor connect h2 t trade
        run client "$host" "$two" VIPL_JOB=both actor connect h2 u trade
    done
    run client h1 "$two" VIPL_JOB=@launcher actor connect-gives h2 t 500 VIP_NO_MATCH
    start client h1 "$two" vipl ping h2
    hear client 'PBS job 2\.head meets another job only if both set one VIPL_JOB'
    start client h1 VIPL_JOB=@launcher actor
    hear client 'VIPL_JOB=@launcher is not valid here'
}

# The stopped job holds its names, and the other's clients come before their own waiter.
case_job_does_not_wait_behind_another() {
    local host
    hosts 2
    start first h2 "$one" actor listen s peer h1 p
    hear first asked
    freeze first
    for host in h1 h2; do start "from-$host" "$host" "$two" actor say ready connect-soon h2 s trade; done
    for host in h1 h2; do hear "from-$host" ready; done
    start second h2 "$two" actor serve s trade serve s trade peer h1 p trade
    run peer h1 "$two" actor peer h2 p trade
    finish from-h1 from-h2 second
    ! grep -E 'several processes|seems to be stopped waits' ./*.log || fail "the jobs saw each other"
}

# peers_meet FIRST-JOB SECOND-JOB HOST [VARIABLE=VALUE...]: the first asks from h1, and then the second.
peers_meet() {
    start first h1 "$1" "${@:4}" actor peer-gives "$3" p 4000 VIP_SUCCESS trade
    hear first asked
    run second "$3" "$2" "${@:4}" actor peer-gives h1 p 4000 VIP_SUCCESS trade
    finish first
}

case_peers_of_jobs() {
    local where place none=PBS_JOBID=
    hosts 2
    for where in h2 h1 'h1 VIPL_TRANSPORTS=tcp'; do
        read -ra place <<<"$where"
        peers_meet "$one" "$one" "${place[@]}"
        peers_meet "$one" "$none" "${place[@]}"
        peers_meet "$none" "$one" "${place[@]}"
        start first h1 "$one" "${place[@]:1}" actor peer-gives "${place[0]}" p 700 VIP_TIMEOUT
        run second "${place[0]}" "$two" "${place[@]:1}" actor peer-gives h1 p 700 VIP_TIMEOUT
        finish first
    done
}

case_equal_peer_requests_of_two_jobs() {
    hosts 2
    start first h1 actor peer h2 p
    hear first asked
    start second h1 actor peer h2 p
    within 20 grep -q 'several processes make the same peer request.*VIPL_JOB' first.log second.log
}
