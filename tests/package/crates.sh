# The checks of the crates, from outside the checkout. `check` sources this.
# shellcheck shell=bash disable=SC2154

checks+=(packaged_crates install_from_git depend_by_git depend_on_verbs)

# A repository of the files as they are now, committed or not.
source_name=vipl-${work##*.}
source_folder=$work/$source_name

copy_source() {
    [[ ! -d $source_folder ]] || return 0
    mkdir "$source_folder"
    tar -C "$repository" --exclude=.git --exclude=target --exclude-caches-all -c . | tar -C "$source_folder" -x --no-same-owner
    git -C "$source_folder" init -q
    git -C "$source_folder" add -A
    git -C "$source_folder" -c user.name=test -c user.email=test@localhost -c commit.gpgsign=false commit -q -m Snapshot
}

forget_git_source() {
    rm -rf "${CARGO_HOME:-$HOME/.cargo}"/git/{db,checkouts}/"$source_name"-*
}

# All builds are unoptimised and share one folder, so that each dependency is compiled once.
cargo_target=${CARGO_TARGET_DIR:-$repository/target}/package-test

quick_cargo() {
    CARGO_TARGET_DIR=$cargo_target CARGO_INCREMENTAL=0 CARGO_PROFILE_DEV_OPT_LEVEL=0 \
        CARGO_PROFILE_DEV_DEBUG=false "${CARGO:-cargo}" "$@"
}

packaged_crates() {
    local version crate file
    version=$(pkg-config --modversion vipl)
    copy_source
    # Cargo would verify vipl-ffi against a copy of vipl that it keeps between runs. Both are built below.
    quick_cargo package --locked --no-verify --manifest-path "$source_folder/Cargo.toml" -p vipl -p vipl-ffi
    for crate in vipl vipl-ffi; do
        tar -xmf "$cargo_target/package/$crate-$version.crate"
        for file in README.md LICENSE-MIT LICENSE-APACHE; do
            cmp "$source_folder/$file" "$crate-$version/$file"
        done
        grep -q '^rust-version = ' "$crate-$version/Cargo.toml"
    done
    quick_cargo install --locked --debug --root . --features cli --path "vipl-$version"
    pings bin/vipl

    quick_cargo build --manifest-path "vipl-ffi-$version/Cargo.toml" --config "patch.crates-io.vipl.path='$PWD/vipl-$version'"
    cp "$cargo_target/debug/libvipl_ffi.so" libvipl.so.1
    cc -I"vipl-ffi-$version/include" "$repository/examples/c/pingpong.c" -o pingpong libvipl.so.1 -Wl,-rpath,"$PWD"
    plays ./pingpong
}

install_from_git() {
    copy_source
    quick_cargo install --locked --debug --root . --features cli --git "file://$source_folder" vipl
    pings bin/vipl
}

depend_by_git() {
    local transport
    copy_source
    quick_cargo init --vcs none --name greeter
    cp "$here/consumer/main.rs" src/
    # The same versions as in the other builds.
    cp "$source_folder/Cargo.lock" .
    quick_cargo add --git "file://$source_folder" vipl
    quick_cargo build
    for transport in shm tcp; do
        VIPL_TRANSPORTS=$transport prints '^the server got hello$' "$cargo_target/debug/greeter"
    done
}

# The recipe of docs/verbs.md, for a program whose lock file already has the bindgen that fails.
depend_on_verbs() {
    local manual=$repository/docs/verbs.md update
    LIBCLANG_PATH=$("$repository/vipl-ffi/find-libclang")
    [[ $LIBCLANG_PATH ]] || skip "verbs cannot be built here"
    export LIBCLANG_PATH
    copy_source
    quick_cargo init --vcs none --name greeter
    cp "$source_folder/Cargo.lock" .
    quick_cargo add --git "file://$source_folder" --features verbs vipl
    quick_cargo update --workspace
    grep -A1 '^name = "bindgen"' Cargo.lock | grep -q '"0.59.2"'

    grep -A1 -F '[patch.crates-io]' "$manual" | sed "s|URL|file://$source_folder|" >>Cargo.toml
    read -ra update < <(grep '^cargo update' "$manual")
    quick_cargo "${update[@]:1}"
    ! grep -A1 '^name = "bindgen"' Cargo.lock | grep '"0.59.2"' || fail "the old bindgen is still locked"
    # Only this crate runs bindgen.
    quick_cargo check -p rdma-sys
}
