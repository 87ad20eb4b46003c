# The checks of an installed prefix. `check` sources this.
# shellcheck shell=bash disable=SC2154

checks+=(installed_names exported_symbols needs_only_the_c_runtime man_pages man_synopses
    headers_alone link_from_make link_from_cmake readme_example)

exports=$repository/vipl-ffi/exports.txt

installed_names() {
    local name
    diff <(cd "$prefix" && find . ! -type d ! -path './share/man/man3/*' | sort) - <<END
./bin/vipl
./include/vipl.h
./include/vipl_ext.h
./lib/libfabric/libvipl-fi.so
./lib/libgnivipl.so
./lib/libvipl.a
./lib/libvipl.so
./lib/libvipl.so.1
./lib/pkgconfig/vipl.pc
./lib/vipl.so
./share/man/man1/vipl.1
./share/man/man7/vipl.7
END
    for name in libvipl.so libgnivipl.so vipl.so; do
        [[ $(readlink "$prefix/lib/$name") == libvipl.so.1 ]] || fail "$name is not a link to libvipl.so.1"
    done
    prints 'SONAME.*\[libvipl\.so\.1\]' readelf -d "$prefix/lib/libvipl.so"
    prints "^vipl $(pkg-config --modversion vipl)\$" "$prefix/bin/vipl" --version
}

exported_symbols() {
    diff <(echo fi_prov_ini) <(nm -D --defined-only "$prefix/lib/libfabric/libvipl-fi.so" | awk '{print $3}')
    diff "$exports" <(nm -D --defined-only "$prefix/lib/libvipl.so" | awk '{print $3}' | sort)
    diff "$exports" <(nm -g --defined-only "$prefix/lib/libvipl.a" | awk 'NF == 3 {print $3}' | sort)
    diff "$exports" <(grep -hoE '\bVip[A-Za-z]+\(' "$prefix"/include/*.h | tr -d '(' | sort)
}

# libibverbs and libfabric are found at run time, so one build also serves hosts without them.
needs_only_the_c_runtime() {
    readelf -d "$prefix"/{lib/libvipl.so,lib/libfabric/libvipl-fi.so,bin/vipl} | grep NEEDED >needed
    if grep -vE '\[(lib(c|m|dl|rt|util|pthread|gcc_s)|ld-linux[^.]*)\.so' needed; then
        fail "those libraries must not be needed"
    fi
}

man_pages() {
    local page
    diff <(sed 's/$/.3/' "$exports") <(ls "$prefix/share/man/man3")
    while read -r page; do
        groff -t -man -Tutf8 -ww -z "$page"
    done < <(find "$prefix/share/man" -type f) 2>warnings
    [[ ! -s warnings ]] || fail "$(cat warnings)"
    # Every reference to a call leads somewhere, and the overview leads to every page.
    grep -rhoE '\bVip[A-Za-z]+ ?\(3\)' "$prefix/share/man" | sed 's/ *(3)//' | sort -u >references
    diff /dev/null <(comm -23 references "$exports")
    for page in $(find "$prefix/share/man/man3" -type f -printf '%f\n' | sed 's/\.3$//'); do
        grep -qw "$page" "$prefix/share/man/man7/vipl.7" || fail "vipl.7 does not name $page"
    done
}

# A prototype that differs from the header's is a conflicting declaration.
man_synopses() {
    local call
    while read -r call; do
        sed -n '/^\.SH SYNOPSIS/,/^\.SH /p' "$prefix/share/man/man3/$call.3" |
            sed -e '/^\./d' -e 's/\\f[BIRP]//g' >"$call.c"
        grep -q "\b$call(" "$call.c" || fail "the page of $call lacks its prototype"
    done <"$exports"
    cat ./*.c | cc -I"$prefix/include" -Wall -Wextra -Werror -fsyntax-only -x c -
}

headers_alone() {
    local compiler header
    for compiler in 'cc -x c -std=gnu89' 'cc -x c -std=c17' 'c++ -x c++ -std=c++98' 'c++ -x c++ -std=c++20'; do
        compiler+=" -O2 -Wall -Wextra -Werror -I$prefix/include"
        for header in vipl.h vipl_ext.h; do
            $compiler -pedantic -fsyntax-only - <<<"#include <$header>"
        done
        # shellcheck disable=SC2046
        $compiler "$here/spellings.c" -o spellings $(pkg-config --libs vipl)
        ./spellings
    done
}

# Runs a build of the ping-pong example against itself.
plays() {
    local transport
    for transport in shm tcp; do
        VIPL_TRANSPORTS=$transport prints 'answered 1000' "$@" &
        VIPL_TRANSPORTS=$transport prints 'came back as 1000' "$@" 127.0.0.1
        wait $!
    done
}

check_links() {
    local program
    prints 'NEEDED.*\[libvipl\.so\.1\]' readelf -d dynamic
    plays ./dynamic
    for program in "$@"; do
        [[ $(readelf -d "$program") != *libvipl* ]] || fail "$program needs the shared library"
        plays "./$program"
    done
}

link_from_make() {
    cp "$here/consumer/Makefile" "$repository/examples/c/pingpong.c" .
    make
    check_links static all-static
}

link_from_cmake() {
    cp "$here/consumer/CMakeLists.txt" "$repository/examples/c/pingpong.c" .
    cmake .
    cmake --build .
    check_links static
}

readme_example() {
    awk '/^```c$/ {inside = 1; next} inside && /^```/ {exit} inside' "$repository/README.md" >example.c
    [[ -s example.c ]] || fail "the README has no C example"
    # shellcheck disable=SC2046
    cc -Wall -Wextra -Werror example.c -o example $(pkg-config --cflags --libs vipl)
    timeout --kill-after=5 60 ./example
}
