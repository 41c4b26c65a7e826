# make fuzz   runs libFuzzer over the decoders of src/fuzz for FUZZ_SECONDS, on stable Rust
#
# The corpus and any failing input stay in build/fuzz. FUZZ_ARGS=FILE replays one input.

FUZZ := build/fuzz
FUZZ_SECONDS ?= 60
FUZZ_ARGS ?= corpus
# Naming the target keeps the instrumentation out of build scripts and macros.
FUZZ_TARGET = $(shell rustc --print host-tuple)
FUZZ_FLAGS := --cfg fuzzing -Cpasses=sancov-module \
	$(addprefix -Cllvm-args=-sanitizer-coverage-,level=4 inline-8bit-counters pc-table trace-compares)

# A second manifest in the repository would break `cargo install --git`.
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

.PHONY: fuzz fuzzer

fuzzer: export MANIFEST = $(FUZZ_MANIFEST)
fuzzer:
	@mkdir -p $(FUZZ)/corpus
	@printf '%s\n' "$$MANIFEST" > $(FUZZ)/Cargo.toml
	@test $(FUZZ)/Cargo.lock -nt Cargo.lock || cp Cargo.lock $(FUZZ)
	RUSTFLAGS="$(FUZZ_FLAGS)" $(CARGO) build --manifest-path $(FUZZ)/Cargo.toml \
		--target $(FUZZ_TARGET) --target-dir $(FUZZ)/target

fuzz: fuzzer
	cd $(FUZZ) && target/$(FUZZ_TARGET)/debug/fuzzer -max_total_time=$(FUZZ_SECONDS) -timeout=10 \
		-max_len=8192 -print_final_stats=1 $(FUZZ_ARGS)
