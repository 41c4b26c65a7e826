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
