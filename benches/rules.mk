# The benchmarks, and other people's libraries and launchers. Each of those is installed once.

PEERS ?= build/peers
BENCH ?=
MICROMAMBA ?= micromamba

.PHONY: bench-peers bench-counts bench-instructions bench-python bench-llama calibrate launchers

# It makes the adapters that it needs.
bench-peers: library
	python3 benches/peers --peers $(PEERS) --library-dir $(OUT) --command $(OUT)/collrs $(BENCH)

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

PACKAGES_impi := --no-deps impi-rt impi-devel
PACKAGES_oneccl := 'oneccl<2022.2' 'oneccl-devel<2022.2'

$(PEERS)/impi/installed $(PEERS)/oneccl/installed: $(PEERS)/%/installed:
	python3 -m pip install --quiet --ignore-installed --prefix $(@D) $(PACKAGES_$*)
	touch $@

ADAPTER = -O2 -shared -fPIC $(WARNINGS) -Iinclude -o $@ $<
WITH = -isystem $(PEERS)/$(1)/include -L$(PEERS)/$(1)/lib $(2) -Wl,--disable-new-dtags,-rpath,$(abspath $(PEERS)/$(1)/lib)

$(PEERS)/%.so: benches/adapters/mpi.c $(PEERS)/%/installed
	$(CC) -std=c11 $(ADAPTER) $(call WITH,$*,-lmpi)

$(PEERS)/oneccl.so: benches/adapters/oneccl.cpp $(PEERS)/oneccl/installed $(PEERS)/impi/installed
	$(CXX) -std=c++17 $(ADAPTER) $(call WITH,impi,-lmpi) $(call WITH,oneccl,-lccl)

bench-counts:
	$(CARGO) test --lib traffic_tests -- --nocapture --test-threads 1

$(BUILD)/small-call: benches/small_call.c include/collrs.h | library
	@mkdir -p $(@D)
	$(CC) -std=c11 -O2 $(WARNINGS) -o $@ $< -Iinclude $(LINK_COLLRS)

# Rank 0 runs under callgrind, and counts 1,000 calls.
bench-instructions: $(BUILD)/small-call
	for call in allreduce changing exchange; do \
	  echo "$$call:" && $(OUT)/collrs run -n 2 --bind -- sh -c \
	    '[ $$COLLRS_RANK = 1 ] && exec $< $$0; exec valgrind --quiet --tool=callgrind \
	    --toggle-collect=counted_call --callgrind-out-file=$<.$$0 $< $$0' $$call && \
	  callgrind_annotate $<.$$call | grep '^ *[0-9]' || exit; \
	done

bench-python bench-llama: bench-%: $(CLIENTS)/bin/collrs
	benches/hosts/with-hosts 0 $< run -n 2 --bind -- $(CLIENTS)/bin/python benches/$*.py $(BENCH)

calibrate: library
	python3 benches/calibrate.py --collrs $(OUT)/collrs $(CALIBRATE)
