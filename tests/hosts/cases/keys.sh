# shellcheck shell=bash
# shellcheck disable=SC2154 # cluster.sh sets user.
# The key file.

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
    ! has_said server request ||    user=61002 run client h2 "$port" actor connect-gives h2 s 20000 VIP_NO_MATCH
    said client 'another user, and has another key.*home61002/.config/vipl/key'
 fail "the request got through"
    user=61002 run client h2 "$port" VIPL_KEY_FILE=copy.key actor connect h2 s transport tcp trade
}
