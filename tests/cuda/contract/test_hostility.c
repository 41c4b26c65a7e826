/* What the test driver does beyond the contract: it takes every liberty that a real one may. */
#include "contract.h"

#include <pthread.h>
#include <stdlib.h>

static struct gate gate;
static _Atomic bool is_open;

static void begin(const char *schedule) {
  need_test_driver();
  setenv("FAKE_CUDA_SCHEDULE", schedule, 1);
  use_device(0);
  gate = new_gate();
}

static void *open_later(void *unused) {
  sleep_ms(20);
  is_open = true;
  open_gate(gate);
  return unused;
}

/* Checks that `call` does not return while `stream` is held. */
#define BLOCKS(stream, call)                                                                       \
  do {                                                                                             \
    pthread_t opener;                                                                              \
    *gate.word = is_open = false;                                                                  \
    wait_at(gate, stream);                                                                         \
    CHECK(pthread_create(&opener, NULL, open_later, NULL) == 0);                                   \
    call;                                                                                          \
    CHECK(is_open);                                                                                \
    pthread_join(opener, NULL);                                                                    \
  } while (0)

TEST(hostile_calls_block) {
  begin("random");
  CUstream stream = new_stream();
  CUdeviceptr device = device_words(1);
  _Atomic uint32_t *pinned = pinned_words(2);
  void *page = shared_memory(4096);
  BLOCKS(stream, CU(cuMemcpyAsync(ADDRESS(page), device, 4, stream)));
  BLOCKS(stream, CU(cuMemcpyAsync(device, ADDRESS(page), 4, stream)));
  BLOCKS(stream, CU(cuMemcpyAsync(ADDRESS(pinned), ADDRESS(pinned + 1), 4, stream)));
  BLOCKS(stream, register_page(page));
  BLOCKS(stream, CU(cuMemHostUnregister(page)));
  BLOCKS(stream, CU(cuMemFree_v2(device)));
  BLOCKS(stream, CU(cuMemFreeHost(pinned)));
  BLOCKS(stream, load_probe("probe_add"));
  use_device(1);
  BLOCKS(stream, register_page(page));
  BLOCKS(stream, CU(cuMemHostUnregister(page)));
}

TEST(hostile_slow_start) {
  setenv("FAKE_CUDA_START", "1", 1);
  double start = seconds();
  begin("random");
  CHECK(seconds() - start >= 1);
}

TEST(hostile_new_memory_is_poisoned) {
  begin("random");
  CUdeviceptr word;
  CU(cuMemAlloc_v2(&word, 4));
  CHECK(read_word(word) == 0xa5a5a5a5);
}

static void stray_kernel(int rank, int size) {
  use_device(1);
  CUdeviceptr foreign = device_words(1);
  use_device(0);
  CUdeviceptr own = device_words(1), freed = device_words(1);
  CU(cuMemFree_v2(freed));
  void *page = shared_memory(4096);
  register_page(page);
  CUdeviceptr strays[] = {own + 2, freed, foreign, ADDRESS(page), ADDRESS(&foreign)};
  CHECK(size == LENGTH(strays));
  launch_probe(load_probe("probe_add"), strays[rank], 1, NULL);
  CHECK(await_stream(NULL) == CUDA_ERROR_ILLEGAL_ADDRESS);
  CU_GIVES(cuMemAlloc_v2(&own, 4), CUDA_ERROR_ILLEGAL_ADDRESS);
}

TEST(hostile_stray_addresses_end_the_context) {
  need_test_driver();
  run_processes(5, stray_kernel);
}

/* Two streams write one word with no order between them. Returns how often the first came last. */
static int lost_races(void) {
  CUstream first = new_stream(), second = new_stream(), start = new_stream();
  _Atomic uint32_t *word = pinned_words(1);
  CUevent both;
  CU(cuEventCreate(&both, 0));
  int lost = 0;
  for (int race = 0; race < 40; race++) {
    *gate.word = 0;
    wait_at(gate, start);
    CU(cuEventRecord(both, start));
    for (uint32_t turn = 1; turn <= 2; turn++) {
      CU(cuStreamWaitEvent(turn == 1 ? first : second, both, 0));
      CU(cuStreamWriteValue32_v2(turn == 1 ? first : second, ADDRESS(word), turn, 0));
    }
    CU_GIVES(cuStreamQuery(second), CUDA_ERROR_NOT_READY);
    open_gate(gate);
    FINISH(second);
    FINISH(first);
    lost += *word == 1;
  }
  return lost;
}

TEST(hostile_random_schedule) {
  begin("random");
  int lost = lost_races();
  CHECK(lost > 0 && lost < 40);
}

TEST(hostile_late_schedule) {
  begin("late");
  CHECK(lost_races() == 40);
}

TEST(hostile_serial_schedule) {
  begin("serial");
  CHECK(lost_races() == 0);
  CUstream held = new_stream(), other = new_stream();
  CUdeviceptr word = device_words(1);
  *gate.word = 0;
  wait_at(gate, held);
  CU(cuMemsetD32Async(word, 1, 1, other));
  CHECK(stays_busy(other));
}

TEST(hostile_injected_errors) {
  setenv("FAKE_CUDA_FAIL", "cuStreamCreate:2:1:1", 1);
  begin("random");
  CUstream stream = new_stream();
  CU_GIVES(cuStreamCreate(&stream, 0), CUDA_ERROR_OUT_OF_MEMORY);
  CU(cuStreamCreate(&stream, 0));
  fail_driver_call("cuStreamQuery", CUDA_ERROR_UNKNOWN, 0, 1);
  CU_GIVES(cuStreamQuery(stream), CUDA_ERROR_UNKNOWN);
  CU(cuStreamQuery(stream));
}
