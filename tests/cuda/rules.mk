# Builds the test driver and runs the CUDA tests. The top-level Makefile includes this.

CUDA_BUILD := build/cuda
FAKE := $(CUDA_BUILD)/fake
FAKE_SOURCES := $(wildcard tests/cuda/fake/*.cpp)
HOST_KERNELS := $(filter-out tests/cuda/kernels/test_%,$(wildcard tests/cuda/kernels/*.cpp))
HOST_KERNELS += tests/cuda/contract/probes.cpp
FAKE_FLAGS := -std=c++17 $(WARNINGS) -fPIC -fvisibility=hidden -pthread -MMD -MP

.PHONY: fake-cuda test-cuda test-cuda-cases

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

.PHONY: demo-cuda test-cuda-api test-cuda-bench
CUDA_TESTS += demo-cuda test-cuda-api test-cuda-bench

demo-cuda: fake-cuda | library
	$(CARGO) build --example cuda
	$(WITH_FAKE) $(OUT)/collrs run -n 2 -- $(CARGO_TARGET_DIR)/debug/examples/cuda

test-cuda-api: fake-cuda
	$(WITH_FAKE) $(CARGO) test --test cuda_api -- --ignored

test-cuda-bench: fake-cuda
	$(WITH_FAKE) $(CARGO) test --test command_bench cuda -- --ignored

-include $(wildcard $(FAKE)/*.d $(FAKE)/*/*.d $(CUDA_OBJECTS:.o=.d))
include tests/cuda/kernels/rules.mk
include tests/cuda/gpu/rules.mk

# These two are the longest, and each keeps about one core busy.
test-cuda: $(CUDA_TESTS)
	$(MAKE) -j2 --output-sync test-cuda-cases test-gpu-bundle gpu-status
