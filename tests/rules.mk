# The suites, but for those in c_tests and tests/cuda.

.PHONY: test test-slow test-faults test-scale test-docs test-install test-python test-clients \
	test-wheels test-mpi test-slurm test-rdma fuzz

# These Rust tests mostly wait: for timeouts, and for other people's launchers.
SLOW_RUST_TESTS := faults launchers
RUST_TESTS := $(patsubst tests/%.rs,%,$(subst /main.rs,.rs,$(wildcard tests/*.rs tests/*/main.rs)))

TEST_TOOLS = $(BUILD_TOOLS) $(firstword $(CXX)) $(PYTHON) bash nm taskset
# The tests of a few of the manual's commands skip without these.
OPTIONAL_TOOLS := ip jq
SLOW_TOOLS := cmake gfortran git pkg-config readelf

# The C tests compile while the library does.
test:
	@$(if $(call missing,$(OPTIONAL_TOOLS)),$(info Some tests will skip without: $(call missing,$(OPTIONAL_TOOLS))))
	$(call need,$(TEST_TOOLS))$(MAKE) -j2 library $(PLAIN)/run $(BUILD)/examples/elastic
	$(MAKE) test-c test-docs
	COLLRS_SOCKET_IFNAME=lo $(BUILD)/examples/elastic
	$(CARGO) test --lib --bins $(addprefix --test=,$(filter-out $(SLOW_RUST_TESTS),$(RUST_TESTS)))
	$(CARGO) test --doc

test-slow:
	$(call need,$(TEST_TOOLS) $(SLOW_TOOLS))
	$(MAKE) test-faults test-scale test-sanitized test-transports test-install test-cuda

test-faults:
	$(CARGO) test $(addprefix --test=,$(SLOW_RUST_TESTS))

# 1,024 real ranks, and 16,384 in the control plane's simulator.
test-scale:
	$(CARGO) test --lib --test scale -- --ignored --nocapture thousand_ranks

# $(call from_debian,PACKAGES) unpacks them into DIRECTORY. Installed, they would start daemons, displace
# other packages, or become this machine's kernel.
define from_debian
rm -rf $(@D) && mkdir -p $(@D)
cd $(@D) && download() { apt-get -qq download $(1); } && \
	{ download || { apt-get -qq update && download; }; }
cd $(@D) && for package in *.deb; do dpkg -x $$package . && rm $$package || exit; done
endef

SLURM_PACKAGES := slurmd slurmctld slurm-client slurm-wlm-basic-plugins libhwloc15 liblua5.1-0 \
	libmunge2 libpmix2 libpmix-dev libevent-core-2.1-7 libevent-pthreads-2.1-7

build/slurm/installed:
	$(call from_debian,$(SLURM_PACKAGES))
	ln -s slurmstepd-wlm $(@D)/usr/sbin/slurmstepd
	touch $@

test-slurm: build/slurm/installed

# Debian's libfabric needs its own dependencies installed, and ibverbs-providers for the guest's card.
FABRIC := build/fabric
DEBIAN_debian := libfabric1 libfabric-dev libfabric-bin
DEBIAN_guest = qemu-system-x86 qemu-system-common qemu-system-data seabios libcapstone4 libfdt1 libpmem1 \
	libdaxctl1 libndctl6 libslirp0 libvdeplug2 libaio1 libbpf1 libfuse3-3 libjpeg62-turbo libpixman-1-0 \
	libpng16-16 liburing2 busybox-static $$(apt-cache depends linux-image-amd64 | sed -n 's/ *Depends: //p')

$(FABRIC)/debian/installed $(FABRIC)/guest/installed: $(FABRIC)/%/installed:
	$(call from_debian,$(DEBIAN_$*))
	touch $@

$(FABRIC)/conda/installed:
	$(call from_conda,'libfabric1=2.*')

$(FABRIC)/libstrict-fi.so: tests/rdma/strict.c $(FABRIC)/debian/installed
	$(CC) -std=gnu2x -D_GNU_SOURCE $(WARNINGS) $(CFLAGS) -shared -fPIC -isystem $(@D)/debian/usr/include \
		$< -o $@ $(@D)/debian/usr/lib/*/libfabric.so.1

test-rdma: $(FABRIC)/libstrict-fi.so $(FABRIC)/conda/installed $(FABRIC)/guest/installed $(PLAIN)/run

test-docs test-install test-slurm test-rdma: test-%: library
	PROFILE=$(PROFILE) python3 -m unittest -v tests/$*/test_*.py

# HPCC and LAMMPS are Debian's, on its own Open MPI.
test-mpi: library $(MPI_PROGRAMS) $(CLIENTS)/installed-for-python
	PROFILE=$(PROFILE) python3 -m unittest -v tests/mpi/test_*.py

CLIENTS_PIP := $(CLIENTS)/bin/pip install --quiet --no-deps

$(CLIENTS)/installed: tests/clients/requirements.txt
	python3 -m venv $(CLIENTS)
	$(CLIENTS_PIP) --no-compile --no-cache-dir -r $<
	touch $@

$(CLIENTS)/installed-for-python: tests/python/requirements.txt $(CLIENTS)/installed
	$(CLIENTS_PIP) --no-compile --no-cache-dir -r $<
	touch $@

# The tests run the wheel that users get.
$(CLIENTS)/bin/collrs: wheel-$(HOST_ARCH)-3.11 $(CLIENTS)/installed-for-python
	$(CLIENTS_PIP) --force-reinstall $(WHEELS)/collrs-$(VERSION)-cp311-abi3-*$(HOST_ARCH).whl

PACKAGE_TESTS := sdist $(PEERS)/mpich/installed $(PEERS)/mpi4py/installed $(PYTHONS)/3.15/installed

# TESTS='torch ray' chooses some of tests/python/test_*.py.
test-python: $(CLIENTS)/bin/collrs fake-cuda
	$(if $(filter package,$(or $(TESTS),package)),$(MAKE) $(PACKAGE_TESTS) wheel-$(HOST_ARCH)-3.10)
	PROFILE=$(PROFILE) $(CLIENTS)/bin/python -m unittest -v \
		$(if $(TESTS),$(TESTS:%=tests/python/test_%.py),tests/python/test_*.py)

# Too long for CI, which has two of the wheels, and gives its builds from source a compiled library.
test-wheels: wheels $(foreach name,3.12 3.13t 3.14t arm,$(PYTHONS)/$(name)/installed)
	ALL_PACKAGES=1 $(MAKE) test-install test-python TESTS=package

$(PYTHONS)/arm/installed:
	$(call from_conda,--platform linux-aarch64 python=3.11)

test-clients: test-python
	PROFILE=$(PROFILE) $(CLIENTS)/bin/python -m unittest -v tests/clients/test_*.py

# libFuzzer runs over src/fuzz for FUZZ_SECONDS, on stable Rust.
# The corpus and any failing input stay in build/fuzz. FUZZ_ARGS=FILE replays one input.
FUZZ := build/fuzz
FUZZ_SECONDS ?= 60
FUZZ_ARGS ?= corpus
# Naming the target keeps the instrumentation out of build scripts and macros.
FUZZ_TARGET = $(shell rustc --print host-tuple)
FUZZ_FLAGS := --cfg fuzzing -Cpasses=sancov-module \
	$(addprefix -Cllvm-args=-sanitizer-coverage-,level=4 inline-8bit-counters pc-table trace-compares)

# A second package with a binary in the repository would break `cargo install --git`.
define FUZZ_MANIFEST
[workspace]

[package]
name = "fuzzer"
edition = "2024"

[[bin]]
name = "fuzzer"
path = "../../tests/fuzz/fuzzer.rs"

[dependencies]
collrs = { path = "../..", default-features = false }
libfuzzer-sys = "0.4.13"

[profile.dev]
opt-level = 1
debug = false
incremental = false
codegen-units = 4
lto = "off"
endef

fuzz: export MANIFEST = $(FUZZ_MANIFEST)
fuzz:
	@mkdir -p $(FUZZ)/corpus
	@printf '%s\n' "$$MANIFEST" > $(FUZZ)/Cargo.toml
	@test $(FUZZ)/Cargo.lock -nt Cargo.lock || cp Cargo.lock $(FUZZ)
	RUSTFLAGS="$(FUZZ_FLAGS)" $(CARGO) build --manifest-path $(FUZZ)/Cargo.toml \
		--target $(FUZZ_TARGET) --target-dir $(FUZZ)/target
	cd $(FUZZ) && target/$(FUZZ_TARGET)/debug/fuzzer -max_total_time=$(FUZZ_SECONDS) -timeout=10 \
		-max_len=8192 -print_final_stats=1 $(FUZZ_ARGS)
