# The suites, but for those in c_tests and tests/cuda.

.PHONY: test test-slow test-rust test-faults test-scale test-elastic test-docs test-install test-python \
	test-clients test-slurm fuzz

# These Rust tests mostly wait: for timeouts, and for other people's launchers.
SLOW_RUST_TESTS := faults launchers
RUST_TESTS := $(patsubst tests/%.rs,%,$(subst /main.rs,.rs,$(wildcard tests/*.rs tests/*/main.rs)))

# The C tests compile while the library does.
test:
	$(MAKE) -j2 library $(PLAIN)/run
	$(MAKE) test-c test-elastic test-docs
	$(CARGO) test --lib --bins $(addprefix --test=,$(filter-out $(SLOW_RUST_TESTS),$(RUST_TESTS)))
	$(CARGO) test --doc

test-slow: test-faults test-scale test-sanitized test-transports test-install test-cuda

test-rust:
	$(CARGO) test

test-faults:
	$(CARGO) test $(addprefix --test=,$(SLOW_RUST_TESTS))

# 1,024 real ranks, and 16,384 in the control plane's simulator.
test-scale:
	$(CARGO) test --lib --test scale -- --ignored --nocapture thousand_ranks

test-elastic: $(BUILD)/examples/elastic
	COLLRS_SOCKET_IFNAME=lo $<

# Slurm is unpacked and not installed, so that no daemon starts on this machine.
SLURM_PACKAGES := slurmd slurmctld slurm-client slurm-wlm-basic-plugins libhwloc15 liblua5.1-0 \
	libmunge2 libpmix2 libpmix-dev libevent-core-2.1-7 libevent-pthreads-2.1-7

build/slurm/installed:
	rm -rf $(@D) && mkdir -p $(@D)
	cd $(@D) && download() { apt-get -qq download $(SLURM_PACKAGES); } && \
		{ download || { apt-get -qq update && download; }; }
	cd $(@D) && for package in *.deb; do dpkg -x $$package . && rm $$package || exit; done
	ln -s slurmstepd-wlm $(@D)/usr/sbin/slurmstepd
	touch $@

test-slurm: build/slurm/installed

test-docs test-install test-slurm: test-%: library
	PROFILE=$(PROFILE) python3 -m unittest -v tests/$*/test_*.py

# The environment of torch, CuPy, JAX and NCCL's other clients.
CLIENTS := build/clients/venv
CLIENTS_PIP := $(CLIENTS)/bin/pip install --quiet --no-deps

$(CLIENTS)/installed: tests/clients/requirements.txt
	python3 -m venv $(CLIENTS)
	$(CLIENTS_PIP) --no-compile --no-cache-dir -r $<
	touch $@

$(CLIENTS)/installed-for-python: tests/python/requirements.txt $(CLIENTS)/installed
	$(CLIENTS_PIP) --no-compile --no-cache-dir -r $<
	touch $@

$(CLIENTS)/bin/collrs: library $(CLIENTS)/installed-for-python
	COLLRS_BUILD_PROFILE=$(PROFILE) $(CLIENTS_PIP) --no-build-isolation --force-reinstall .

# TESTS='torch ray' chooses some of tests/python/test_*.py.
test-python: $(CLIENTS)/bin/collrs fake-cuda
	PROFILE=$(PROFILE) $(CLIENTS)/bin/python -m unittest -v \
		$(if $(TESTS),$(TESTS:%=tests/python/test_%.py),tests/python/test_*.py)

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
