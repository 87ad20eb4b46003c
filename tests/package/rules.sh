# The checks of `make install`, `make uninstall` and `make deb`. `check` sources this.
# shellcheck shell=bash disable=SC2154

checks+=(destdir_and_uninstall debian_package user_who_is_not_root)

# CARGO=true keeps the release build as it is.
make_here() {
    make -s -C "$repository" CARGO=true VERBS=0 "$@"
}

destdir_and_uninstall() {
    local settings=(PREFIX="$PWD/final" LIBDIR="$PWD/final/lib64" DESTDIR="$PWD/staging area")
    local staged="$PWD/staging area$PWD/final"
    mkdir -p "$staged/share/man/man3"
    touch "$staged/share/man/man3/other.3"
    chmod -R a+rX .
    (umask 077 && make_here install "${settings[@]}")
    [[ ! -e final ]] || fail "make install wrote outside DESTDIR"
    diff /dev/null <(find "$staged" ! -perm -o=r -o -xtype l)
    PKG_CONFIG_PATH=$staged/lib64/pkgconfig prints "^$PWD/final/lib64\$" pkg-config --variable=libdir vipl
    make_here uninstall "${settings[@]}"
    diff <(echo other.3) <(find . ! -type d -printf '%f\n')
}

debian_package() {
    local package libraries
    package=$(make_here deb | tail -n 1)
    prints 'libc6 (>= ' dpkg-deb --field "$package" Depends
    prints "^$(pkg-config --modversion vipl)\$" dpkg-deb --field "$package" Version
    diff /dev/null <(dpkg-deb --contents "$package" | grep -v ' root/root ')
    dpkg-deb --raw-extract "$package" .
    md5sum --quiet --check DEBIAN/md5sums
    diff /dev/null <(find usr -xtype l)
    diff <(sed 's/$/.3.gz/' "$exports") <(ls usr/share/man/man3)
    pings usr/bin/vipl

    libraries=$PWD/usr/lib/$(dpkg-architecture -qDEB_HOST_MULTIARCH)
    FI_PROVIDER_PATH=$libraries/libfabric prints '^provider: vipl;ofi_rxm' fi_info -p vipl
    PKG_CONFIG_PATH=$libraries/pkgconfig PKG_CONFIG_SYSROOT_DIR=$PWD pkg-config --cflags --libs vipl >flags
    [[ $(<flags) != *rpath* ]] || fail "a system package needs no run path"
    cc usr/share/doc/vipl/examples/c/pingpong.c -o pingpong @flags
    LD_LIBRARY_PATH=$libraries plays ./pingpong
}

# With a home folder of its own and no key yet, and then with no home at all.
user_who_is_not_root() {
    local user=(env -u VIPL_KEY_FILE -u XDG_CONFIG_HOME)
    ((EUID != 0)) || user+=(setpriv --reuid=65534 --regid=65534 --clear-groups)
    make_here install PREFIX="$PWD/local" LIBDIR="$PWD/local/lib" DESTDIR=
    # shellcheck disable=SC2046
    cc "$repository/examples/c/pingpong.c" -o pingpong $(PKG_CONFIG_PATH=local/lib/pkgconfig pkg-config --cflags --libs vipl)
    mkdir -m 777 home
    chmod a+rx . pingpong
    pings "${user[@]}" env HOME="$PWD/home" local/bin/vipl
    plays "${user[@]}" env HOME="$PWD/home" ./pingpong
    prints '^600 [1-9]' stat -c '%a %u' home/.config/vipl/key
    prints '^transport *shm' "${user[@]}" env HOME=/nonexistent local/bin/vipl ping --time 0.02
}
