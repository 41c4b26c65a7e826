# Packs the check for a real GPU, and runs it. tests/cuda/rules.mk includes this.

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

.PHONY: gpu-bundle gpu-check gpu-status test-gpu-bundle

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
