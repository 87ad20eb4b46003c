# shellcheck shell=bash
# shellcheck disable=SC2154 # cluster.sh sets user.
# The key file, what it admits, and the hosts file.

secret='correct horse battery staple'

keyed_server() {
    hosts 2
    user_file plain.key 600 "$secret"
    start server h2 VIPL_KEY_FILE=plain.key actor listen s serve-all s
    hear server listening
}

case_key_made_by_many() {
    local n steps=() folder
    folder=$(home)/.config/vipl
    hosts 3
    for n in {1..16}; do
        start "maker$n" "h$((n % 2 + 1))" actor say ready await go listen "s$n" serve "s$n" trade
        steps+=(connect "h$((n % 2 + 1))" "s$n" trade)
    done
    for n in {1..16}; do hear "maker$n" ready; done
    [[ ! -e $folder/key ]] || fail "the key was made before it was needed"
    touch go
    for n in {1..16}; do hear "maker$n" listening; done
    run client h3 actor "${steps[@]}"
    finish maker{1..16}
    [[ $(find "$folder" -mindepth 1 -printf '%P %m') == 'key 600' ]] || fail "$(ls -lA "$folder")"
}

case_key_line_ends() {
    local text
    keyed_server
    for text in "$secret\n" "$secret\r\n" " \t$secret\n\n"; do
        user_file other.key 600 "$text"
        run client h1 VIPL_KEY_FILE=other.key actor connect h2 s trade
    done
}

case_key_as_container_secret() {
    keyed_server
    user_file mounted.key 440 "$secret"
    chown root mounted.key
    ln -s mounted.key link.key
    run client h1 VIPL_KEY_FILE=link.key actor connect h2 s trade
}

case_key_wrong() {
    keyed_server
    user_file other.key 600 "$secret!"
    run client h1 VIPL_KEY_FILE=other.key actor connect-gives h2 s 20000 VIP_REJECT
    said client 'another key.*same key file'
    hear server '10\.0\.0\.1.*refused for its key.*same key file'
    ! has_said server request || fail "the request got through"
}

case_key_open_to_all() {
    keyed_server
    user_file open.key 644 "$secret"
    run client h1 VIPL_KEY_FILE=open.key actor connect-gives h2 s 20000 VIP_ERROR_RESOURCE
    said client 'open\.key is open to other users.*chmod 600'
    run waiter h1 VIPL_KEY_FILE=open.key actor listen s
    said waiter 'only this host.*open\.key is open to other users.*chmod 600'
}

case_key_too_short() {
    keyed_server
    user_file short.key 600 'fifteen letters\n'
    run client h1 VIPL_KEY_FILE=short.key actor connect-gives h2 s 20000 VIP_ERROR_RESOURCE
    said client 'short\.key holds fewer than 16 bytes'
}

case_key_as_link_must_be_named() {
    keyed_server
    install -d -o "$user" "$(home)/.config" "$(home)/.config/vipl"
    ln -s "$PWD/plain.key" "$(home)/.config/vipl/key"
    run client h1 actor connect-gives h2 s 20000 VIP_ERROR_RESOURCE
    said client 'symbolic link.*VIPL_KEY_FILE'
}

# Shared memory goes by the user. TCP goes by the key alone, even on one host.
case_other_user_on_one_host() {
    local port
    keyed_server
    port=VIPL_PORT=$(default_port)
    add_user 61002
    user=61002 user_file copy.key 600 "$secret"
    user=61002 run client h2 "$port" actor connect-gives h2 s 20000 VIP_NO_MATCH
    [[ ! -e home61002/.config ]] || fail "work on one host made a key"
    user=61002 run client h2 "$port" VIPL_TRANSPORTS=tcp actor connect-gives h2 s 20000 VIP_REJECT
    user=61002 run client h2 "$port" actor connect-gives h2 s 20000 VIP_NO_MATCH
    said client 'another user, and has another key.*home61002/.config/vipl/key'
    ! has_said server request || fail "the request got through"
    user=61002 run client h2 "$port" VIPL_KEY_FILE=copy.key actor connect h2 s transport tcp trade
}

# The second cannot open the port, and finds the first there.
case_peers_of_two_users() {
    local port
    hosts 1
    port=VIPL_PORT=$(default_port)
    add_user 61002
    user_file plain.key 600 "$secret"
    user=61002 user_file copy.key 600 "$secret"
    start one h1 VIPL_KEY_FILE=plain.key actor peer h1 p transport tcp trade
    hear one asked
    user=61002 run two h1 "$port" VIPL_KEY_FILE=copy.key actor peer h1 p transport tcp trade
    finish one
}

# As in a rootless container, the user has another id only as seen from inside.
case_waiter_in_user_namespace() {
    hosts 1
    user_file plain.key 600 "$secret"
    start server h1 VIPL_PORT="$(default_port)" VIPL_KEY_FILE=plain.key \
        unshare --map-user=1000 actor listen s serve s trade
    hear server listening
    run client h1 VIPL_KEY_FILE=plain.key actor connect h1 s transport tcp trade
    finish server
}

# The client asks the port several times before its own user's waiter comes.
case_late_waiter_is_still_met_by_shared_memory() {
    local before
    keyed_server
    start late h2 VIPL_KEY_FILE=plain.key actor say ready await go serve late trade
    hear late ready
    before=$(tcp_connects)
    start client h2 VIPL_KEY_FILE=plain.key actor connect-soon h2 late transport shm trade
    within 10 has_connected_since "$before"
    touch go
    finish client late
}

has_connected_since() { (($(tcp_connects) > $1)); }

fingerprint_in() { grep -oE 'fingerprint [0-9a-f]{8}' "$1.log"; }

case_key_made_on_each_host() {
    local host
    hosts 2
    for host in h1 h2; do install -d -o "$user" "$host"; done
    start server h2 HOME="$PWD/h2" actor listen s serve-all s
    hear server listening
    run client h1 HOME="$PWD/h1" actor connect-gives h2 s 20000 VIP_REJECT connect-gives h2 s 20000 VIP_REJECT
    said_once client "made the key file $PWD/h1/\.config/vipl/key"
    said_once client "another key.*$PWD/h1/\.config/vipl/key"
    said_once server "made the key file $PWD/h2/\.config/vipl/key"
    said_once server "refused for its key.*$PWD/h2/\.config/vipl/key"
    run info h1 HOME="$PWD/h1" vipl info
    [[ $(fingerprint_in client) == "$(fingerprint_in info)" ]] || fail "vipl info shows another key"
    [[ $(fingerprint_in client) != "$(fingerprint_in server)" ]] || fail "the fingerprints are equal"
}

case_key_path_survives_chdir() {
    keyed_server
    run client h1 VIPL_KEY_FILE=plain.key actor chdir "$(home)" connect h2 s trade \
        checkpoint connect h2 s trade
    [[ ! -e $(home)/plain.key ]] || fail "another key was made"
}

# shellcheck disable=SC2088 # As from a unit file, the library gets the tilde itself.
case_key_path_with_tilde() {
    keyed_server
    user_file "$(home)/cluster.key" 600 "$secret"
    run client h1 VIPL_KEY_FILE='~/cluster.key' actor connect h2 s trade
    [[ ! -e ./~ ]] || fail "a directory named ~ was made"
}

case_named_key_gets_no_directory() {
    keyed_server
    run client h1 VIPL_KEY_FILE=keys/plain.key actor connect-gives h2 s 20000 VIP_ERROR_RESOURCE
    said client 'keys/plain\.key cannot be made: its directory does not exist.*VIPL_KEY_FILE'
    run info h1 VIPL_KEY_FILE=keys/plain.key vipl info
    said info 'tcp +unavailable .*its directory does not exist'
    [[ ! -e keys ]] || fail "the directory was made"
    run client h1 VIPL_KEY_FILE=plane.key actor connect-gives h2 s 20000 VIP_REJECT
    said client 'plane\.key, which this process has made'
}

# While the key file hangs, timeouts still run, this host is still served, and `vipl stat` is answered.
case_key_on_hanging_disk() {
    hosts 2
    start server h1 VIPL_TRANSPORTS=shm actor listen s serve s trade
    hear server listening
    start client h1 SLOW_DISK=mended actor connect-gives h2 s 300 VIP_TIMEOUT \
        connect h1 s transport shm trade say traded peer h2 p transport tcp trade
    hear client asked
    said client 'key file is still being read' traded
    within 5 stat_shows h1 client 'ConnectPending .* the key file is being read'
    touch mended
    run other h2 actor peer h1 p trade
    finish client server
}

case_key_in_utf16() {
    keyed_server
    printf '%s\r\n' "$secret" | iconv -t UTF-16 | install -m 600 -o "$user" /dev/stdin wide.key
    run client h1 VIPL_KEY_FILE=wide.key actor connect h2 s trade
}

case_hosts_file_with_bad_line() {
    keyed_server
    install -d -o "$user" "$(home)/.config/vipl"
    user_file "$(home)/.config/vipl/hosts" 644 '10.0.0.1 fast1\n10.0.0.9  # spare\n10.0.0.2 fast2\n'
    run client h1 VIPL_KEY_FILE=plain.key actor connect fast2 s trade connect 10.0.0.2 s trade
    said_once client 'vipl/hosts: line 2 is ignored.*10\.0\.0\.9 has no name'
}
