# shellcheck shell=bash
# shellcheck disable=SC2154 # cluster.sh sets pids.
# Whole jobs. Every rank checks its data, and that one CQ serves its shm and tcp VIs.

ranks=()

# start_rank JOB MODE RANK: one of 4 ranks on each of 4 hosts.
start_rank() {
    start "$user-$1-$3" "h$(($3 / 4 + 1))" VIPL_JOB="$1" mesh "$2" "$3" 4 h1 h2 h3 h4
    ranks+=("$user-$1-$3")
}

# One failure brings down the other ranks, so the rarest messages tell the most.
finish_ranks() {
    local name failed=0
    for name in "${ranks[@]}"; do wait "${pids[$name]}" || failed=$((failed + 1)); done
    ((failed != 0)) || return 0
    echo "$failed ranks failed"
    cat ./*.log | sed -E 's/vipl\[[0-9]+\]/vipl/; s/"[0-9]+"/RANK/' | sort | uniq -c | sort -n
    exit 1
}

four_hosts() {
    local rank
    hosts 4
    for rank in {0..15}; do start_rank job "$1" "$rank"; done
    finish_ranks
}

case_mesh_four_hosts_client() { four_hosts client; }
case_mesh_four_hosts_peer() { four_hosts peer; }

# No job can end without its last rank, so holding those back makes all four overlap.
users_and_jobs() {
    local rank user job name
    hosts 4
    add_user 61002
    for rank in {0..15}; do
        if ((rank == 15)); then
            for name in "${ranks[@]}"; do hear "$name" ready; done
        fi
        for user in 61001 61002; do
            for job in red blue; do start_rank "$job" "$1" "$rank"; done
        done
    done
    finish_ranks
    ! grep 'several processes' ./*.log || fail "the jobs saw each other"
}

case_mesh_users_and_jobs_client() { users_and_jobs client; }
case_mesh_users_and_jobs_peer() { users_and_jobs peer; }

one_host() {
    local rank began
    hosts 1
    ulimit -n 1024
    began=$(now_ms)
    for ((rank = 0; rank < MESH_SIZE; rank++)); do
        start "rank$rank" h1 mesh "$1" "$rank" "$MESH_SIZE" h1
        ranks+=("rank$rank")
    done
    finish_ranks
    echo "measured: $MESH_SIZE processes, from start to exit: $(($(now_ms) - began)) ms"
}

case_mesh_one_host_client() { one_host client; }
case_mesh_one_host_peer() { one_host peer; }
