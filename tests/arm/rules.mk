# 64-bit Arm: the cross toolchain, and the tests under emulation.

ARM := aarch64-unknown-linux-gnu

# After `rustup target add $(ARM)` the usual toolchain serves. Otherwise one comes from conda-forge.
# ARM_TOOLCHAIN is the prerequisite, and ARM_ENV goes before a command that runs cargo.
ifeq ($(wildcard $(shell rustc --print target-libdir --target $(ARM) 2>/dev/null)/libstd-*),)
ARM_RUST := build/arm-rust
ARM_TOOLCHAIN := $(ARM_RUST)/installed
ARM_ENV := PATH="$(abspath $(ARM_RUST))/bin:$$PATH"

$(ARM_TOOLCHAIN):
	@command -v $(MICROMAMBA) >/dev/null || { \
	  echo "Rust for Arm is missing. Run 'rustup target add $(ARM)', or install micromamba." >&2; exit 1; }
	rm -rf $(@D)
	$(MICROMAMBA) create --quiet --yes --no-deps --prefix $(abspath $(@D)) --channel conda-forge \
		rust=1.94.0 rust-std-$(ARM)=1.94.0 rust-std-x86_64-unknown-linux-gnu=1.94.0
	touch $@
endif

.PHONY: test-arm arm-library

ARM_BUILD := build/arm
ARM_OUT := $(abspath $(ARM_BUILD))/$(ARM)/debug
ARM_CARGO = $(ARM_ENV) CARGO_TARGET_AARCH64_UNKNOWN_LINUX_GNU_LINKER=aarch64-linux-gnu-gcc cargo

# Clippy is the compiler here, so that one pass both lints and builds the workspace.
arm-library: $(ARM_TOOLCHAIN)
	RUSTC_WORKSPACE_WRAPPER=clippy-driver CLIPPY_ARGS=-Dwarnings CARGO_PROFILE_DEV_DEBUG=false \
		$(ARM_CARGO) build --locked --target $(ARM) --target-dir $(ARM_BUILD)

define ARM_KERNELS_MANIFEST
[workspace]

[package]
name = "kernels"
edition = "2024"

[lib]
path = "$(abspath tests/arm/kernels.rs)"

[dependencies]
bytemuck = { version = "*", features = ["extern_crate_alloc"] }
float8 = "*"
half = "*"
libc = "*"
num-complex = "*"
proptest = { version = "*", default-features = false, features = ["std"] }
rustix = { version = "*", features = ["mm"] }
serde = { version = "*", features = ["derive"] }

[profile.release]
codegen-units = 4

[profile.release.package]
proptest.opt-level = 0
rustix.opt-level = 0
endef

ARM_KERNELS := $(ARM_BUILD)/kernels/run

$(ARM_KERNELS): export MANIFEST = $(ARM_KERNELS_MANIFEST)
$(ARM_KERNELS): $(ARM_TOOLCHAIN) $(shell find src/reduce) src/float_mode.rs src/os/clock.rs src/os/prefetch.rs tests/arm/kernels.rs
	@mkdir -p $(@D)
	@printf '%s\n' "$$MANIFEST" > $(@D)/Cargo.toml
	@cp Cargo.lock $(@D)
	$(ARM_CARGO) test --lib --no-run --release --manifest-path $(@D)/Cargo.toml --target $(ARM) \
		--target-dir $(@D) --message-format json-render-diagnostics > $(@D)/messages
	cp "$$(sed -n 's/.*"executable":"\([^"]*\)".*/\1/p' $(@D)/messages)" $@

# Two processors: one with bf16 and pages of 64 KiB, and one with only the base architecture.
export QEMU_LD_PREFIX ?= /usr/aarch64-linux-gnu
NEW_ARM := qemu-aarch64 -cpu max,sve=off,pauth=off -p 65536
OLD_ARM := qemu-aarch64 -cpu cortex-a72

ARM_C_TESTS := matrix fault recovery float_mode p2p zero_copy sharing
ARM_C := CC=aarch64-linux-gnu-gcc CXX=aarch64-linux-gnu-gcc CFLAGS=-O2 BUILD=$(ARM_BUILD) OUT=$(ARM_OUT) \
	TEST_SOURCES='$(patsubst %,c_tests/%.c,harness ranks calls reference stats $(ARM_C_TESTS:%=test_%))'

$(BUILD)/mixed: tests/arm/mixed.c $(PLAIN)/calls.c.o $(PLAIN)/reference.c.o | library
	$(CC) -std=c11 $(TEST_FLAGS) $(CFLAGS) -Ic_tests $^ -o $@ $(LINK_COLLRS) -lm

arm-programs: arm-library
	$(MAKE) $(ARM_C) -o library $(ARM_BUILD)/c_tests/plain/run $(ARM_BUILD)/mixed
