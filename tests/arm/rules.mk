# 64-bit Arm: the cross toolchain, and the tests under emulation.

ARM := aarch64-unknown-linux-gnu

# After `rustup target add $(ARM)` the usual toolchain serves. Otherwise one comes from conda-forge.
# ARM_TOOLCHAIN is the prerequisite, and ARM_ENV goes before a command that runs cargo.
ifeq ($(wildcard $(shell rustc --print target-libdir --target $(ARM) 2>/dev/null)/libstd-*),)
ARM_RUST := build/arm-rust
ARM_TOOLCHAIN := $(ARM_RUST)/installed
ARM_ENV := PATH="$(abspath $(ARM_RUST))/bin:$$PATH"

$(ARM_TOOLCHAIN):
	$(if $(call missing,$(MICROMAMBA)),$(error Run 'rustup target add $(ARM)', or install micromamba))
	$(call from_conda,--no-deps rust=1.94.0 rust-std-$(ARM)=1.94.0 rust-std-$(shell uname -m)-unknown-linux-gnu=1.94.0)
endif

.PHONY: test-arm arm-programs

ARM_BUILD := build/arm
ARM_OUT := $(ARM_BUILD)/$(ARM)/debug
ARM_CC := aarch64-linux-gnu-gcc
ARM_CARGO = $(ARM_ENV) CARGO_TARGET_AARCH64_UNKNOWN_LINUX_GNU_LINKER=$(ARM_CC) cargo
ARM_KERNELS := $(ARM_BUILD)/kernels/run
ARM_C_TESTS := matrix fault recovery sharing

test-arm:
	$(call need,$(ARM_CC) qemu-aarch64 $(PYTHON) ip unshare)$(MAKE) -j2 arm-programs $(ARM_KERNELS) $(BUILD)/mixed
	benches/hosts/with-hosts 0 python3 tests/arm/run.py $(ARM_BUILD) $(ARM_OUT) $(BUILD) $(OUT) $(TESTS)

# Clippy is the compiler here, so that one pass both lints and builds the workspace.
arm-programs: $(ARM_TOOLCHAIN)
	RUSTC_WORKSPACE_WRAPPER=clippy-driver CLIPPY_ARGS=-Dwarnings CARGO_PROFILE_DEV_DEBUG=false \
		$(ARM_CARGO) build --locked --target $(ARM) --target-dir $(ARM_BUILD)
	$(MAKE) -o library CC=$(ARM_CC) CXX=$(ARM_CC) CFLAGS=-O2 BUILD=$(ARM_BUILD) OUT=$(ARM_OUT) \
		TEST_SOURCES='$(patsubst %,c_tests/%.c,harness ranks calls reference stats $(ARM_C_TESTS:%=test_%))' \
		$(ARM_BUILD)/c_tests/plain/run $(ARM_BUILD)/mixed

$(BUILD)/mixed: tests/arm/mixed.c $(addprefix $(BUILD)/c_tests/plain/,calls.c.o reference.c.o) | library
	$(CC) -std=c11 $(TEST_FLAGS) $(CFLAGS) -Ic_tests $^ -o $@ $(LINK_COLLRS) -lm

define ARM_KERNELS_MANIFEST
[workspace]

[package]
name = "kernels"
edition = "2024"

[lib]
path = "../../../tests/arm/kernels.rs"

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

$(ARM_KERNELS): export MANIFEST = $(ARM_KERNELS_MANIFEST)
$(ARM_KERNELS): $(ARM_TOOLCHAIN) $(shell find src/reduce) $(addprefix src/,error.rs types.rs float_mode.rs os/clock.rs os/prefetch.rs os/processor.rs) tests/arm/kernels.rs
	@mkdir -p $(@D)
	@printf '%s\n' "$$MANIFEST" > $(@D)/Cargo.toml
	@cp Cargo.lock $(@D)
	$(ARM_CARGO) test --lib --no-run --release --manifest-path $(@D)/Cargo.toml --target $(ARM) \
		--target-dir $(@D) --message-format json-render-diagnostics > $(@D)/messages
	cp "$$(sed -n 's/.*"executable":"\([^"]*\)".*/\1/p' $(@D)/messages)" $@
