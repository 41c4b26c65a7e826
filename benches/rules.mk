# Other people's libraries and launchers, for benchmarks and tests. Each is installed once.
#
#   make bench-peers                                   every suite
#   make bench-peers BENCH='grid --sizes 1K,4M'        see `python3 benches/peers --help`
#   make bench-counts                                  bytes, lines and polls, to 64 ranks
#   make bench-instructions                            a small call, under callgrind
#   make launchers                                     what tests/launchers.rs runs

PEERS ?= build/peers
BENCH ?=
MICROMAMBA ?= micromamba

PEER_MPIS := openmpi mpich impi
TIMER := benches/timer/timer.c benches/timer/library.h
TIMER_CC = $(CC) -std=c11 -O3 -march=native -Wall -Wextra -Werror -o $@ $(filter %.c,$^)

.PHONY: bench-peers bench-peers-build launchers

bench-peers: bench-peers-build
	python3 benches/peers --peers $(PEERS) --library-dir $(CARGO_TARGET_DIR)/release $(BENCH)

bench-peers-build: $(addprefix $(PEERS)/timer-,collrs $(PEER_MPIS)) library

launchers: $(foreach name,openmpi mpich torch,$(PEERS)/$(name)/installed)

PACKAGES_openmpi := 'openmpi=5.*=h*'
PACKAGES_mpich := 'mpich=5.*=h*'
PACKAGES_torch := pytorch-cpu 'libblas=*=*openblas'

$(foreach name,openmpi mpich torch,$(PEERS)/$(name)/installed): $(PEERS)/%/installed:
	@command -v $(MICROMAMBA) >/dev/null || { \
	  echo "$* comes from conda-forge, which needs micromamba. Install it as" \
	    "https://mamba.readthedocs.io says, or pass MICROMAMBA=conda." >&2; exit 1; }
	rm -rf $(@D)
	$(MICROMAMBA) create --quiet --yes --prefix $(abspath $(@D)) --channel conda-forge $(PACKAGES_$*)
	touch $@

$(PEERS)/impi/installed:
	python3 -m pip install --quiet --no-deps --ignore-installed --prefix $(@D) impi-rt impi-devel
	touch $@

$(addprefix $(PEERS)/timer-,$(PEER_MPIS)): $(PEERS)/timer-%: $(TIMER) benches/timer/mpi.c $(PEERS)/%/installed
	$(TIMER_CC) -isystem $(PEERS)/$*/include -L$(PEERS)/$*/lib -lmpi -lm \
	  -Wl,-rpath,$(abspath $(PEERS)/$*/lib),--allow-shlib-undefined

# With no run path: the driver chooses the library.
$(PEERS)/timer-collrs: $(TIMER) benches/timer/collrs.c include/collrs.h | library
	mkdir -p $(@D)
	$(TIMER_CC) -Iinclude -L$(CARGO_TARGET_DIR)/release -lcollrs -lm

.PHONY: bench-counts bench-instructions

bench-counts:
	$(CARGO) test --lib census -- --nocapture --test-threads 1

$(PEERS)/small-call: benches/timer/small_call.c include/collrs.h | library
	mkdir -p $(@D)
	$(CC) -std=c11 -O2 -Wall -Wextra -Werror -o $@ $< -Iinclude -L$(CARGO_TARGET_DIR)/release -lcollrs

# Rank 0 runs under callgrind, and counts 1,000 calls.
bench-instructions: $(PEERS)/small-call
	LD_LIBRARY_PATH=$(CARGO_TARGET_DIR)/release $(CARGO_TARGET_DIR)/release/collrs run -n 2 --bind -- sh -c \
	  '[ $$COLLRS_RANK = 1 ] && exec $<; exec valgrind --quiet --tool=callgrind \
	  --toggle-collect=counted_call --callgrind-out-file=$<.out $<'
	callgrind_annotate $<.out | grep '^ *[0-9]'

.PHONY: bench-python bench-llama calibrate

bench-python bench-llama: bench-%: $(CLIENTS)/bin/collrs
	benches/hosts/with-hosts 0 $< run -n 2 --bind -- $(CLIENTS)/bin/python benches/$*.py $(BENCH)

calibrate: library
	python3 benches/calibrate.py --collrs $(OUT)/collrs $(CALIBRATE)
