define HELP
Build
  make                 The library and the collrs command, in target/release
  make demo            A C++ example on 4 ranks. Also demo-overlap and demo-cuda
  make install         Installs under PREFIX (/usr/local) and DESTDIR; make dist packs the same
  make header ptx      Regenerates include/collrs.h, and the CUDA kernels' PTX
Test
  make test            The quick suites: Rust, C (test-c) and the manual (test-docs)
  make test-slow       test-faults, test-scale, test-sanitized, test-transports, test-install and test-cuda
  make test-clients    The Python package (test-python) and NCCL's clients; downloads 2 GB
  make test-mpi        MPI and JAX programs under --mpi and --jax
  make test-slurm      Jobs on a real Slurm, in namespaces; downloads its Debian packages
  make lint            Formatting, lints and types
  make chaos fuzz      The soak of 1,000 faults, and the fuzzer
  make gpu-check       The CUDA tests on a GPU; make gpu-bundle packs them for another machine
  make launchers       Installs the MPIs and the torchrun that the launchers' tests run
Measure
  make bench-peers     collrs beside MPI. BENCH=--help lists the suites
  make bench-python    The Python package, and torch beside Gloo. Also bench-llama
  make bench-counts    Memory traffic. Also bench-instructions
  make calibrate       The simulator's error

PROFILE=debug builds faster. TESTS="matrix p2p" chooses the tests of test-c by prefix.
endef

CARGO ?= cargo
CARGO_TARGET_DIR ?= target
PROFILE ?= release
CFLAGS ?= -O2 -g
CXXFLAGS ?= -O2 -g

OUT := $(abspath $(CARGO_TARGET_DIR))/$(PROFILE)
BUILD := build/$(PROFILE)
WARNINGS := -Wall -Wextra -Werror
LINK_COLLRS := -L$(OUT) -lcollrs -Wl,-rpath,$(OUT)

.PHONY: library help header demo demo-overlap lint lint-python clean

library:
	$(CARGO) build --profile $(PROFILE:debug=dev)

help:
	@: $(info $(HELP))

header:
	UPDATE_HEADER=1 $(CARGO) test --test header

$(BUILD)/examples/%: examples/%.cpp include/collrs.h | library
	@mkdir -p $(@D)
	$(CXX) -std=c++17 $(WARNINGS) $(CXXFLAGS) -Iinclude $< -o $@ $(LINK_COLLRS)

demo: $(BUILD)/examples/allreduce
	$(OUT)/collrs run -n 4 -- $<

demo-overlap: $(BUILD)/examples/overlap
	$(OUT)/collrs run -n 2 -- $<

include packaging/rules.mk
include c_tests/rules.mk
include tests/rules.mk
include tests/cuda/rules.mk
include tests/mpi/rules.mk
include benches/rules.mk
include tests/arm/rules.mk

lint: lint-python
	$(CARGO) fmt --check
	$(CARGO) clippy --all-targets -- -D warnings
	$(CARGO) clippy --no-default-features -- -D warnings
	$(CC) -std=c99 -pedantic $(WARNINGS) -fsyntax-only -x c include/*.h
	$(CXX) -std=c++11 -pedantic $(WARNINGS) -fsyntax-only -x c++ include/*.h include/*.hpp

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
