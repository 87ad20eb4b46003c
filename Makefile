# make            build libvipl and the vipl command      make test     run the tests
# make install    install under PREFIX (and DESTDIR)      make bench    compare with UCX
# make uninstall  remove that again                       make deb      build a Debian package
# docs/testing.md describes the other targets.

PREFIX ?= /usr/local
LIBDIR ?= $(PREFIX)/lib
CARGO ?= cargo
OBJCOPY ?= objcopy
TARGET := $(abspath $(or $(CARGO_TARGET_DIR),target))
OUT := $(TARGET)/release
STAGE := $(TARGET)/stage
VERSION := $(shell sed -n 's/^version = "\(.*\)"/\1/p' Cargo.toml)

# VERBS=0 leaves InfiniBand and RoCE out, and VERBS=1 insists on them.
ifneq ($(VERBS),0)
LIBCLANG := $(shell LIBCLANG_PATH='$(LIBCLANG_PATH)' vipl-ffi/find-libclang)
endif
ifneq ($(LIBCLANG),)
export LIBCLANG_PATH := $(LIBCLANG)
FEATURES := ,vipl/verbs
else ifeq ($(VERBS),1)
$(error VERBS=1, but verbs cannot be built)
endif

# A program finds the library by itself, unless it is in a folder that the loader searches anyway.
comma := ,
RPATH := $(if $(filter /usr/lib% /lib%,$(LIBDIR)),, -Wl$(comma)-rpath$(comma)$${libdir})

.PHONY: all build install uninstall stage deb test test-encrypted test-hosts test-guest test-ideal-nic test-families test-rails test-nic test-fabric test-mpi4py test-ofi test-package test-release test-toolchains tsan asan soak fuzz bench clean

all: build $(OUT)/libvipl.a

# Without Cargo, as under sudo, what has been built is installed as it is.
build:
	@if command -v $(CARGO) >/dev/null || [ ! -e $(OUT)/vipl ]; then set -x; \
		$(CARGO) build --release --locked -p vipl -p vipl-ffi -p vipl-libfabric --features vipl/cli,vipl-ffi/standalone$(FEATURES); fi

$(OUT)/libvipl_ffi.a: build

# One object with only the Vip* symbols visible, so that nothing in it can clash with a program.
$(OUT)/libvipl.a: $(OUT)/libvipl_ffi.a
	$(LD) -r --gc-sections --wrap=__cxa_thread_atexit_impl $$(sed 's/^/-u /' vipl-ffi/exports.txt) -o $(OUT)/libvipl.o $<
	$(OBJCOPY) --keep-global-symbols=vipl-ffi/exports.txt --strip-debug -R .llvmbc -R .llvmcmd -R .group $(OUT)/libvipl.o
	rm -f $@
	$(AR) rcs $@ $(OUT)/libvipl.o

LIB := $(DESTDIR)$(LIBDIR)
MAN := $(DESTDIR)$(PREFIX)/share/man
ALIASES := libvipl.so libgnivipl.so vipl.so
# Each page of section 3 covers the calls in its NAME line.
CALLS_OF = sed -n '/^\.SH NAME/{n;s/ \\-.*//;s/,//g;p;}'
# A plain -lvipl in a system folder is found through the loader's cache.
LDCONFIG := $(if $(DESTDIR),,$(if $(filter /usr/%,$(LIBDIR)),-/sbin/ldconfig))

install: all
	install -d "$(DESTDIR)$(PREFIX)/bin" "$(DESTDIR)$(PREFIX)/include" "$(LIB)/pkgconfig" "$(LIB)/libfabric" "$(MAN)/man1" "$(MAN)/man3" "$(MAN)/man7"
	install -m 755 $(OUT)/vipl "$(DESTDIR)$(PREFIX)/bin/"
	install -m 644 vipl-ffi/include/*.h "$(DESTDIR)$(PREFIX)/include/"
	install -m 644 $(OUT)/libvipl_ffi.so "$(LIB)/libvipl.so.1"
	install -m 644 $(OUT)/libvipl.a "$(LIB)/"
	install -m 644 $(OUT)/libvipl_fi.so "$(LIB)/libfabric/libvipl-fi.so"
	for name in $(ALIASES); do ln -sf libvipl.so.1 "$(LIB)/$$name"; done
	sed -e 's|@PREFIX@|$(abspath $(PREFIX))|; s|@LIBDIR@|$(abspath $(LIBDIR))|; s|@VERSION@|$(VERSION)|; s|@RPATH@|$(RPATH)|' \
		vipl-ffi/vipl.pc.in >"$(LIB)/pkgconfig/vipl.pc"
	chmod 644 "$(LIB)/pkgconfig/vipl.pc"
	@for page in $(wildcard vipl-ffi/man/*); do install -m 644 $$page "$(MAN)/man$${page##*.}/"; done
	@for page in $(wildcard vipl-ffi/man/*.3); do for call in $$($(CALLS_OF) $$page); do \
		[ $$call.3 = $${page##*/} ] || ln -sf $${page##*/} "$(MAN)/man3/$$call.3"; done; done
	$(LDCONFIG)

uninstall:
	rm -f "$(DESTDIR)$(PREFIX)/bin/vipl" "$(DESTDIR)$(PREFIX)/include/vipl.h" "$(DESTDIR)$(PREFIX)/include/vipl_ext.h"
	for name in libvipl.so.1 libvipl.a pkgconfig/vipl.pc libfabric/libvipl-fi.so $(ALIASES); do rm -f "$(LIB)/$$name"; done
	rm -f "$(MAN)/man1/vipl.1" "$(MAN)/man7/vipl.7"
	for call in $$(cat vipl-ffi/exports.txt); do rm -f "$(MAN)/man3/$$call.3"; done
	$(LDCONFIG)

# The tests and the benchmark use the library as it is installed.
stage:
	@$(MAKE) --no-print-directory -s install PREFIX=$(STAGE) LIBDIR=$(STAGE)/lib DESTDIR=

deb:
	rm -rf $(TARGET)/deb
	$(MAKE) install PREFIX=/usr LIBDIR=/usr/lib/$$(dpkg-architecture -qDEB_HOST_MULTIARCH) DESTDIR=$(TARGET)/deb
	vipl-ffi/make-deb $(TARGET)/deb $(VERSION) $(TARGET)

# One set of features for all suites, so that each reuses the others' build.
CARGO_TEST := TEST_VIPL_PREFIX=$(STAGE) $(CARGO) test --locked --workspace --features vipl/fuzzing$(FEATURES)

test: stage
	$(if $(CASES),$(if $(SUITE),,$(error name the suite of those cases, as in: make test SUITE=conformance CASES=rdma)))
	$(CARGO_TEST) $(SUITE:%=--test %) -- $(CASES)

# On one host, TCP is encrypted only on demand.
test-encrypted: stage
	VIPL_ENCRYPT=always TEST_VIPL_TRANSPORTS=tcp $(CARGO_TEST) --test conformance --test rust-api -- $(CASES)
	$(if $(CASES),,VIPL_ENCRYPT=always TEST_VIPL_TRANSPORTS=tcp $(CARGO_TEST) --test process -- failures:: limits:: fork)

test-hosts: stage
	tests/hosts/run $(STAGE)

test-guest:
	tests/guest/run

# The ideal NIC delays its work here, so that many requests are in flight.
IDEAL := TEST_VIPL_TRANSPORTS=verbs VIPL_ZERO_COPY=1 IDEAL_NIC_DELAY=50
test-ideal-nic:
	$(IDEAL) tests/ideal-nic/run env $(CARGO_TEST) --test conformance --test guest -- $(CASES)
	$(IDEAL) IDEAL_NIC_UNORDERED=1 tests/ideal-nic/run env $(CARGO_TEST) --test guest
	$(IDEAL) VIPL_RAILS=ideal0,ideal1 tests/ideal-nic/run env $(CARGO_TEST) --test guest

test-families:
	tests/guest/run families

test-rails: export RAIL_CUTS := $(or $(CUTS),200)
test-rails: stage
	tests/hosts/run $(STAGE) $$(sed -n 's/^case_\(.*\(rails\|multipath\)_.*\)() {$$/\1/p' tests/hosts/cases/rails.sh)
	tests/guest/run all-rails

# With PEER=wait on one host and PEER=ADDRESS on another, it tests the path between them.
# With PROVIDER=NAME it tests that provider of libfabric, and DEVICE is an interface.
test-nic: export TEST_VIPL_TRANSPORTS := $(if $(PROVIDER),ofi,verbs)
test-nic: export FI_PROVIDER := $(PROVIDER)
test-nic: SHELL := bash
test-nic:
	$(if $(DEVICE),,$(error name the RDMA device, as in: make test-nic DEVICE=mlx5_0, or with PROVIDER the interface))
	$(if $(FEATURES)$(PROVIDER),,$(error verbs cannot be built))
ifeq ($(PEER),)
	TEST_VIPL_DEVICE=$(DEVICE) $(CARGO_TEST) --test conformance -- $(CASES)
else
	mkdir -p $(TARGET)
	set -o pipefail; $(CARGO_TEST) --release --test nic -- $(DEVICE) $(filter-out wait,$(PEER)) | tee $(TARGET)/nic-report.txt
endif

test-fabric: stage
	$(CARGO_TEST) --test fabric -- $(CASES)

# Each run is LIBRARY:PROVIDER.
RUNS ?= $(foreach library,debian conda,$(library):shim $(library):tcp;ofi_rxm $(library):udp;ofi_rxd)
test-ofi:
	TEST_VIPL_FEATURES=vipl/fuzzing$(FEATURES) tests/fabric/conformance '$(RUNS)' $(CASES)

test-mpi4py: stage
	TEST_VIPL_PREFIX=$(STAGE) tests/fabric/programs all_of_mpi4py

test-package: stage
	$(CARGO_TEST) --test package -- $(CASES)

test-release: stage
	tests/last-release $(STAGE)

test-toolchains:
	tests/toolchains

tsan asan:
	tests/sanitize $@ $(SECONDS)

soak:
	tests/sanitize tsan $(or $(SECONDS),600)

fuzz:
	tests/fuzz/run $(or $(SECONDS),300)

bench: stage
	tests/bench/run $(STAGE) $(CASES)

clean:
	$(CARGO) clean
