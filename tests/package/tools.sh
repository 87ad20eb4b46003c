# The installed library in programs that are built or loaded in special ways. `check` sources this.
# shellcheck shell=bash disable=SC2154

checks+=(plugin_constructor thread_sanitizer_accepts_ordered_threads thread_sanitizer_reports_races
    address_sanitizer valgrind_memcheck)

# build OUTPUT SOURCE FLAG...
build() {
    # shellcheck disable=SC2046
    cc -std=gnu17 -O1 -g -Wall -Wextra -Werror -pthread -o "$1" "$here/$2" "${@:3}" $(pkg-config --cflags --libs vipl)
}

# The loader holds its lock meanwhile, so no thread of the library may need that.
plugin_constructor() {
    build plugin.so plugin.c -shared -fPIC
    cc -Wall -Wextra -Werror -o host "$here/load_plugin.c" -ldl
    for transport in shm tcp; do
        VIPL_LOG=debug VIPL_TRANSPORTS=$transport prints '^unloaded' ./host ./plugin.so 2>log
    done
}

# runs_clean COMMAND...: every correct case of threads.c, on each transport. A report gives a status.
runs_clean() {
    local name transport
    for name in $(./threads --list | grep -v '^wrong_'); do
        for transport in shm tcp; do
            VIPL_TRANSPORTS=$transport timeout --kill-after=5 120 "$@" "$name" || fail "$name failed on $transport"
        done
    done
}

# is_reported PATTERN COMMAND...
is_reported() {
    local transport
    for transport in shm tcp; do
        if VIPL_TRANSPORTS=$transport timeout --kill-after=5 120 "${@:2}" 2>report || ! grep -q "$1" report; then
            fail "${*:2} on $transport did not report '$1', but: $(cat report)"
        fi
    done
}

thread_sanitizer_accepts_ordered_threads() {
    build threads threads.c -fsanitize=thread
    runs_clean ./threads
    # With the sanitizer and the library both linked into the program.
    # shellcheck disable=SC2046
    cc -std=gnu17 -O1 -fsanitize=thread -static-libtsan -o threads "$here/threads.c" \
        $(pkg-config --cflags --static --libs vipl | sed 's/-lvipl/-l:libvipl.a/')
    runs_clean ./threads
}

thread_sanitizer_reports_races() {
    local name
    build threads threads.c -fsanitize=thread
    for name in $(./threads --list | grep '^wrong_race'); do
        is_reported "Location is global 'shared'" ./threads "$name"
    done
}

address_sanitizer() {
    build threads threads.c -fsanitize=address
    runs_clean ./threads
    is_reported heap-use-after-free ./threads wrong_send_from_freed_memory
}

valgrind_memcheck() {
    local valgrind=(valgrind -q --error-exitcode=9 --fair-sched=yes --leak-check=full
        --show-leak-kinds=definite --errors-for-leak-kinds=definite)
    build threads threads.c
    for transport in shm tcp; do
        VIPL_TRANSPORTS=$transport "${valgrind[@]}" ./threads messages_order_two_threads
    done
    is_reported "free'd" "${valgrind[@]}" ./threads wrong_send_from_freed_memory
}
