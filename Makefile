define HELP
Build
  make                 The library and the collrs command, in target/release
  make demo            An example on 4 ranks. Also demo-overlap and demo-cuda
  make install         Installs under PREFIX (/usr/local) and DESTDIR; make dist packs the same
  make wheels          The manylinux wheels and the source distribution, in build/wheels
  make header ptx      Regenerates include/collrs.h, and the CUDA kernels' PTX
Test
  make test            The quick suites: Rust, C (test-c) and the manual (test-docs)
  make test-slow       test-faults, test-scale, test-sanitized, test-transports, test-install and test-cuda
  make test-clients    The Python package (test-python) and NCCL's clients; downloads 2 GB
  make test-wheels     Every wheel, and builds from the source distribution and from git, by pip and by Cargo
  make test-mpi        MPI and JAX programs under --mpi and --jax
  make test-arm        The Arm build under emulation, and a job of x86 and Arm ranks
  make test-slurm      Jobs on a real Slurm, in namespaces; downloads its Debian packages
  make test-rdma       The transport over libfabric: its tcp provider, a strict one, and verbs in a guest
  make lint            Formatting, lints and types
  make chaos fuzz      The soak of 1,000 faults, and the fuzzer
  make gpu-check       The CUDA tests on a GPU; make gpu-bundle packs them for another machine
  make gpu-status      The last check on a GPU, and whether the CUDA code has changed since
  make launchers       Installs the MPIs, the torchrun and the programs that the tests run
Measure
  make bench-peers     collrs beside MPI. BENCH=--help lists the suites
  make bench-python    The Python package, and torch beside Gloo. Also bench-llama and bench-mpi
  make bench-counts    Memory traffic. Also bench-instructions
  make calibrate       The simulator's error

PROFILE=debug builds faster. TESTS="matrix p2p" chooses the tests of test-c by prefix.
endef

CARGO ?= cargo
CARGO_TARGET_DIR ?= target
PROFILE ?= release
CFLAGS ?= -O2 -g
CXXFLAGS ?= -O2 -g
MICROMAMBA ?= micromamba
ifeq ($(origin CXX),default)
CXX := c++
endif

# Relative, since make cannot name a file in a checkout whose path has a space.
OUT := $(CARGO_TARGET_DIR)/$(PROFILE)
BUILD := build/$(PROFILE)
# The environment of torch, CuPy, JAX and NCCL's other clients.
CLIENTS := build/clients/venv
CARGO_FLAGS := --profile $(PROFILE:debug=dev)
WARNINGS := -Wall -Wextra -Werror
LINK_COLLRS := -L$(OUT) -lcollrs -Wl,-rpath,'$(abspath $(OUT))'

# $(call need,TOOLS) stops make, and names each of the tools that is missing or too old.
RUST_VERSION := $(shell sed -n 's/^rust-version = "\(.*\)"/\1/p' Cargo.toml)
RUST := Rust-$(RUST_VERSION)-or-later
PYTHON := Python-3.10-or-later
PROBE_$(RUST) = $(CARGO) --version && \
	{ echo $(RUST_VERSION); $(or $(RUSTC),rustc) --version | cut -d ' ' -f 2; } | sort -CV
PROBE_$(PYTHON) = python3 -c 'import sys; sys.exit(sys.version_info < (3, 10))'
missing = $(strip $(foreach tool,$(1), \
	$(shell { $(or $(PROBE_$(tool)),command -v $(tool)); } >/dev/null 2>&1 || echo $(tool))))
need = $(if $(call missing,$(1)),$(error Install these first: $(call missing,$(1))))
BUILD_TOOLS = $(RUST) $(firstword $(CC))

# $(call from_conda,PACKAGES) is the recipe of DIRECTORY/installed.
define from_conda
$(call need,$(MICROMAMBA))rm -rf $(@D)
$(MICROMAMBA) create --quiet --yes --prefix '$(abspath $(@D))' --channel conda-forge $(1)
touch $@
endef

.PHONY: library help header demo demo-overlap lint lint-python clean

library:
	$(call need,$(BUILD_TOOLS))$(CARGO) build $(CARGO_FLAGS)

help:
	@: $(info $(HELP))

header:
	UPDATE_HEADER=1 $(CARGO) test --test header

$(BUILD)/examples/%: examples/%.cpp include/collrs.h | library
	@mkdir -p $(@D)
	$(CXX) -std=c++17 $(WARNINGS) $(CXXFLAGS) -Iinclude $< -o $@ $(LINK_COLLRS)

$(BUILD)/examples/sum: examples/ffi/sum.c include/collrs.h | library
	@mkdir -p $(@D)
	$(CC) $(WARNINGS) $(CFLAGS) -Iinclude $< -o $@ $(LINK_COLLRS)

# In C++, or in C where there is no compiler for that.
demo: $(BUILD)/examples/$(if $(call missing,$(firstword $(CXX))),sum,allreduce)
	$(OUT)/collrs run -n 4 -- $<

demo-overlap: $(BUILD)/examples/overlap
	$(OUT)/collrs run -n 2 -- $<

include tests/arm/rules.mk
include packaging/rules.mk
include benches/rules.mk
include c_tests/rules.mk
include tests/rules.mk
include tests/cuda/rules.mk

lint: lint-python
	$(CARGO) fmt --check
	$(CARGO) clippy --all-targets -- -D warnings
	$(CARGO) clippy --no-default-features -- -D warnings
	$(CC) -std=c99 -pedantic $(WARNINGS) -fsyntax-only -x c include/*.h
	$(CXX) -std=c++11 -pedantic $(WARNINGS) -fsyntax-only -x c++ include/*.h include/*.hpp
	$(CC) $(EXTENSION_FLAGS) -Werror -fsyntax-only $(EXTENSION_SOURCES)

LINTERS := build/linters/bin
PYTHON_FILES = $(shell git ls-files --cached --others --exclude-standard '*.py' '*.pyi')
TYPED_FILES = $(foreach file,$(PYTHON_FILES),$(if $(findstring tests/,$(file)),,$(file)))

$(LINTERS)/mypy:
	python3 -m venv $(dir $(LINTERS))
	$(LINTERS)/pip install --quiet ruff mypy

lint-python: $(LINTERS)/mypy
	$(LINTERS)/ruff check --cache-dir build/ruff
	$(LINTERS)/ruff format --check --cache-dir build/ruff
	$(if $(strip $(TYPED_FILES)),$(LINTERS)/mypy --strict --cache-dir build/mypy $(TYPED_FILES))

clean:
	$(CARGO) clean
	rm -rf build
