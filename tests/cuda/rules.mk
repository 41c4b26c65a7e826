# Builds the test driver and runs the CUDA tests. The same cases run on a GPU.
#
# `make test-cuda-cases` takes TESTS, which chooses cases by prefix; TEST_SEED, for other schedules
# and seeds; and TEST_JOBS, for how many run at once.
#
#   contract            What collrs assumes of a driver, from NVIDIA's documentation. A case that
#                       fails on a GPU shows where the test driver is wrong
#   bridge, tcp, hosts  Processes over shared memory, over TCP, and on two hosts
#   spread, per_gpu     Several GPUs in one process, on one thread or with a thread each
#   threads, grouped    Ranks in one context, with a thread each or on one thread
#   direct              Processes, device to device
#   speed               Times and copy ceilings, which are shown and judged only on a GPU
#   hostile             The test driver itself
#   teeth               That a case fails when the test driver simulates a bug in the library

CUDA_BUILD := build/cuda
FAKE := $(CUDA_BUILD)/fake
FAKE_SOURCES := $(wildcard tests/cuda/fake/*.cpp)
HOST_KERNELS := $(filter-out tests/cuda/kernels/test_%,$(wildcard tests/cuda/kernels/*.cpp))
HOST_KERNELS += tests/cuda/contract/probes.cpp
FAKE_FLAGS := -std=c++17 $(WARNINGS) -fPIC -fvisibility=hidden -pthread -MMD -MP

.PHONY: fake-cuda demo-cuda test-cuda test-cuda-cases ptx gpu-bundle gpu-check gpu-status test-gpu-bundle

# One translation unit, because most of the time goes on the standard headers.
$(FAKE)/driver.o: $(FAKE_SOURCES)
	@mkdir -p $(@D)
	printf '#include "%s"\n' $(FAKE_SOURCES) >$(@D)/driver.cpp
	$(CXX) $(FAKE_FLAGS) -g1 -I. -c $(@D)/driver.cpp -o $@

$(FAKE)/%.o: tests/cuda/%.cpp
	@mkdir -p $(@D)
	$(CXX) $(FAKE_FLAGS) -O1 -ffp-contract=off -fno-strict-aliasing -Itests/cuda \
		-Isrc/cuda/kernels -c $< -o $@

# Loaders look for either name.
$(FAKE)/libcuda.so.1: $(FAKE)/driver.o $(HOST_KERNELS:tests/cuda/%.cpp=$(FAKE)/%.o)
	$(CXX) -shared -pthread -Wl,-soname,libcuda.so.1,-z,defs,-z,nodelete,-Bsymbolic $^ -o $@ -ldl
	ln -sf libcuda.so.1 $(@D)/libcuda.so

$(FAKE)/stubs/libcuda.so: tests/cuda/fake/stub.c
	@mkdir -p $(@D)
	$(CC) $(WARNINGS) -shared -fPIC -Wl,-soname,libcuda.so.1 $< -o $@

fake-cuda: $(FAKE)/libcuda.so.1 $(FAKE)/stubs/libcuda.so

CUDA_SOURCES := $(wildcard $(addprefix tests/cuda/,support/*.c contract/*.c cases/*.c speed/*.c))
CUDA_SOURCES += $(addprefix c_tests/,harness.c ranks.c calls.c reference.c stats.c)
CUDA_OBJECTS := $(CUDA_SOURCES:%.c=$(CUDA_BUILD)/objects/%.o)
CUDA_RUNNER := $(BUILD)/cuda/run
# Put this before a command to give it the test driver.
WITH_FAKE := TEST_DRIVER=fake LD_LIBRARY_PATH=$(abspath $(FAKE))

$(CUDA_BUILD)/objects/%.o: %.c
	@mkdir -p $(@D)
	$(CC) -std=c11 $(TEST_FLAGS) -Og -g -Ic_tests -Itests/cuda/support -MMD -MP -c $< -o $@

$(CUDA_BUILD)/objects/tests/cuda/contract/contract.o: tests/cuda/contract/probes.ptx

$(CUDA_RUNNER): $(CUDA_OBJECTS) | library
	@mkdir -p $(@D)
	$(CC) -pthread $^ -o $@ $(LINK_COLLRS) -ldl -lm

test-cuda-cases: $(CUDA_RUNNER) fake-cuda
	$(WITH_FAKE) $< $(TESTS)

test-rdma: $(CUDA_RUNNER) fake-cuda

demo-cuda: fake-cuda | library
	$(CARGO) build --example cuda
	$(WITH_FAKE) $(OUT)/collrs run -n 2 -- $(CARGO_TARGET_DIR)/debug/examples/cuda

-include $(wildcard $(FAKE)/*.d $(FAKE)/*/*.d $(CUDA_OBJECTS:.o=.d))

# Compiles the kernels to PTX, and tests them.
NVRTC := build/nvrtc
KERNEL_TESTS := $(BUILD)/cuda/kernel_tests
KERNEL_HEADERS := $(wildcard src/cuda/kernels/*.h src/cuda/kernels/*.cu tests/cuda/kernels/*.h)
KERNEL_FLAGS := -std=c++17 $(WARNINGS) -O1 -ffp-contract=off -fno-strict-aliasing -Iinclude \
	-Itests/cuda -Isrc/cuda/kernels
SANITIZE_KERNELS := -fsanitize=address,undefined -fno-sanitize-recover=all
# The oldest architecture that the PTX serves, and two recent ones.
ARCHITECTURES ?= sm_75 sm_90 sm_120

$(NVRTC)/installed: tests/cuda/kernels/requirements.txt
	python3 -m venv $(NVRTC)
	$(NVRTC)/bin/pip install --quiet --no-deps -r $<
	touch $@

ptx: $(NVRTC)/installed
	$(NVRTC)/bin/python tests/cuda/kernels/ptx.py write

$(KERNEL_TESTS)/%.o: tests/cuda/kernels/%.cpp $(KERNEL_HEADERS) src/cuda/kernels/kernels.ptx
	@mkdir -p $(@D)
	$(CXX) $(KERNEL_FLAGS) -DPTX_FILE='"src/cuda/kernels/kernels.ptx"' -c $< -o $@

# Optimised, it takes far longer to compile than to run.
$(KERNEL_TESTS)/on_host.o: KERNEL_FLAGS += -O0 $(SANITIZE_KERNELS)

$(KERNEL_TESTS)/sanitized: $(addprefix $(KERNEL_TESTS)/,test_kernels.o test_on_host.o on_host.o) | library
	$(CXX) $(SANITIZE_KERNELS) $^ -o $@ $(LINK_COLLRS)

# Packs the check for a real GPU, and runs it.
BUNDLE := $(BUILD)/collrs-gpu-check
BUNDLE_FILE := build/collrs-gpu-check.tar.gz
MOST_BUNDLE_BYTES := 50000000
GPU_RESULTS := build/gpu-check-results
# The test driver is the processor, so more would only slow each case down.
GPU_JOBS ?= 2
BUNDLE_LINK := -pthread -s -L$(BUNDLE)/lib -lcollrs -ldl -lm \
	-Wl,--gc-sections,--disable-new-dtags,-rpath,'$$ORIGIN/../lib'
KERNEL_OBJECTS := $(addprefix $(KERNEL_TESTS)/,test_kernels.o test_on_driver.o)
CUDA_FILES = $(sort $(shell find src/cuda -type f))
CUDA_HASH = $(shell sha256sum $(CUDA_FILES) | sha256sum | cut -c 1-16)
COMMIT = $(shell git describe --always --dirty --exclude='*' 2>/dev/null || echo unknown)

gpu-bundle: $(CUDA_OBJECTS) $(KERNEL_OBJECTS)
	rm -rf $(BUNDLE)
	$(MAKE) install DESTDIR= PREFIX='$(abspath $(BUNDLE))' LIBDIR=lib
	cd $(BUNDLE) && rm -r include lib/libcollrs.a lib/cmake lib/pkgconfig && mkdir tests clients
	strip $(BUNDLE)/bin/collrs $(BUNDLE)/lib/libcollrs.so.$(VERSION)
	$(CC) $(CUDA_OBJECTS) -o $(BUNDLE)/tests/run $(BUNDLE_LINK)
	$(CXX) $(KERNEL_OBJECTS) -o $(BUNDLE)/tests/kernels -static-libstdc++ $(BUNDLE_LINK)
	cp tests/cuda/gpu/*.py $(BUNDLE)/clients
	cp tests/cuda/gpu/check $(BUNDLE)
	printf 'commit %s\ncuda-sources %s\n' $(COMMIT) $(CUDA_HASH) >$(BUNDLE)/sources
	test $$(du -sb $(BUNDLE) | cut -f 1) -lt $(MOST_BUNDLE_BYTES)
	tar -czf $(BUNDLE_FILE) --owner=0 --group=0 --sort=name -C $(BUILD) $(notdir $(BUNDLE))
	@echo 'Packed $(BUNDLE_FILE)'

# Once every step has run on a real GPU, the summary becomes the record, whatever its verdicts. 77 is
# the status for no GPU.
gpu-check: gpu-bundle
	$(if $(STEPS),,rm -rf $(GPU_RESULTS))
	$(BUNDLE)/check $(GPU_RESULTS) $(STEPS); status=$$?; summary=$(GPU_RESULTS)/summary.txt; \
	[ $$status != 77 ] || exit 0; \
	grep -qE ' not run$$|on the test driver\.' $$summary || cp $$summary tests/cuda/gpu/checked; \
	exit $$status

gpu-status:
	@if grep -qx 'cuda-sources $(CUDA_HASH)' tests/cuda/gpu/checked; \
	then echo 'The last GPU check ran on these CUDA sources:'; \
	else echo 'These CUDA sources, $(CUDA_HASH), have NOT run on a GPU. The last check:'; fi
	@cat tests/cuda/gpu/checked

# The packed file works away from the tree, and has no driver of its own.
test-gpu-bundle: gpu-bundle fake-cuda
	tests/cuda/gpu/test_check
	! tar -tf $(BUNDLE_FILE) | grep libcuda
	away=$$(mktemp -d) && trap 'rm -rf $$away' EXIT && tar -xf $(BUNDLE_FILE) -C $$away && \
	cd $$away && TEST_SEED=1 TEST_JOBS=$(GPU_JOBS) $(WITH_FAKE) collrs-gpu-check/check results $(STEPS)

# The last two suites are the longest, and each keeps about one core busy.
test-cuda: demo-cuda $(NVRTC)/installed $(KERNEL_TESTS)/sanitized
	$(NVRTC)/bin/python tests/cuda/kernels/ptx.py check $(ARCHITECTURES)
	$(KERNEL_TESTS)/sanitized
	$(WITH_FAKE) $(CARGO) test --test cuda_api -- --ignored
	$(WITH_FAKE) $(CARGO) test --test command cuda -- --ignored
	$(MAKE) -j2 --output-sync test-cuda-cases test-gpu-bundle gpu-status
