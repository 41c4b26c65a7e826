# The benchmarks, and other people's libraries and launchers. Each of those is installed once.

PEERS ?= build/peers
BENCH ?=

.PHONY: bench-peers bench-counts bench-instructions bench-python bench-llama bench-mpi calibrate launchers

# It makes the adapters that it needs.
bench-peers: library
	python3 benches/peers --peers $(PEERS) --library-dir $(abspath $(OUT)) \
		--command $(abspath $(OUT))/collrs $(BENCH)

MPI_PROGRAMS := $(foreach name,openmpi mpich impi petsc mpi4py,$(PEERS)/$(name)/installed)

launchers: $(MPI_PROGRAMS) $(PEERS)/torch/installed

PACKAGES_openmpi := 'openmpi=5.*=h*'
PACKAGES_mpich := 'mpich=5.*=h*'
PACKAGES_petsc := $(PACKAGES_openmpi) 'petsc=3.*=real*'
PACKAGES_torch := pytorch-cpu 'libblas=*=*openblas'

$(foreach name,openmpi mpich petsc torch,$(PEERS)/$(name)/installed): $(PEERS)/%/installed:
	$(call from_conda,$(PACKAGES_$*))

PACKAGES_impi := --no-deps impi-rt impi-devel
PACKAGES_oneccl := 'oneccl<2022.2' 'oneccl-devel<2022.2'

$(PEERS)/impi/installed $(PEERS)/oneccl/installed: $(PEERS)/%/installed:
	python3 -m pip install --quiet --ignore-installed --prefix $(@D) $(PACKAGES_$*)
	touch $@

$(PEERS)/mpi4py/installed:
	python3 -m pip install --quiet --upgrade --target $(@D) 'mpi4py>=4.1,<5'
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

bench-mpi: library $(MPI_PROGRAMS) $(CLIENTS)/installed-for-python
	PROFILE=$(PROFILE) python3 tests/mpi/bench.py $(BENCH)

calibrate: library
	python3 benches/calibrate.py --collrs $(abspath $(OUT))/collrs $(CALIBRATE)
