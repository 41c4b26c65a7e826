# Builds and runs the C and C++ tests.

.PHONY: test-c test-sanitized test-transports chaos

TEST_SOURCES := $(wildcard c_tests/*.c c_tests/*.cpp)
TEST_HEADERS := $(wildcard c_tests/*.h) $(wildcard include/*)
# The reference must round after every operation, so no multiply-add may be fused.
TEST_FLAGS := $(WARNINGS) -D_GNU_SOURCE -ffp-contract=off -pthread -Iinclude
PLAIN := $(BUILD)/c_tests/plain
SANITIZED := $(BUILD)/c_tests/sanitized
TRANSPORT_TESTS := matrix p2p split fault recovery
TRANSPORT_TESTS += varying blobs tags custom request complex sharing

$(SANITIZED)/%: SANITIZE := -fsanitize=address,undefined -fno-sanitize-recover=all

define test_runner
$(1)/%.c.o: c_tests/%.c $$(TEST_HEADERS)
	@mkdir -p $$(@D)
	$$(CC) -std=c11 $$(TEST_FLAGS) $$(SANITIZE) $$(CFLAGS) -c $$< -o $$@

$(1)/%.cpp.o: c_tests/%.cpp $$(TEST_HEADERS)
	@mkdir -p $$(@D)
	$$(CXX) -std=c++17 $$(TEST_FLAGS) $$(SANITIZE) $$(CXXFLAGS) -c $$< -o $$@

$(1)/run: $$(TEST_SOURCES:c_tests/%=$(1)/%.o) | library
	$$(CXX) -pthread $$(SANITIZE) $$^ -o $$@ $$(LINK_COLLRS) -ldl -lm
endef
$(eval $(call test_runner,$(PLAIN)))
$(eval $(call test_runner,$(SANITIZED)))

$(PLAIN)/libnccl.so.2: c_tests/preload/stand_in.c c_tests/preload/stand_in.h
	@mkdir -p $(@D)
	$(CC) $(WARNINGS) $(CFLAGS) -shared -fPIC -Wl,-soname,libnccl.so.2 $< -o $@

$(PLAIN)/client: c_tests/preload/client.c $(PLAIN)/libnccl.so.2
	$(CC) $(WARNINGS) $(CFLAGS) $^ -o $@ -Wl,-rpath,'$$ORIGIN'

test-c: $(PLAIN)/run $(PLAIN)/client
	$< $(TESTS)

SANITIZED_TESTS ?= $(TESTS)

test-sanitized: $(SANITIZED)/run
	$< $(SANITIZED_TESTS)

test-transports: $(PLAIN)/run
	COLLRS_TRANSPORT=tcp $< $(TRANSPORT_TESTS)
	TEST_HOSTS=2 $< $(TRANSPORT_TESTS)

SEED ?= 1
FAULTS ?= 1000

chaos: $(PLAIN)/run
	CHAOS_SEED=$(SEED) CHAOS_FAULTS=$(FAULTS) TEST_DEADLINE=$$((120 + $(FAULTS))) $< chaos
	RECOVERY_KILLS=50 $< recovery_time
