/* The contract: stream order, events, host functions and stream memory operations. */
#include "contract.h"

#include <pthread.h>
#include <stdio.h>

static void write_word(CUstream stream, _Atomic uint32_t *word, uint32_t value) {
  CU(cuStreamWriteValue32_v2(stream, ADDRESS(word), value, 0));
}

TEST(contract_copies_follow_stream_order) {
  use_device(0);
  CUstream stream = new_stream();
  _Atomic uint32_t *host = pinned_words(2);
  CUdeviceptr device = device_words(1);
  struct gate gate = new_gate();
  wait_at(gate, stream);
  CU(cuMemcpyAsync(device, ADDRESS(host), 4, stream));
  CU(cuMemcpyAsync(ADDRESS(host + 1), device, 4, stream));
  CHECK(stays_busy(stream));
  host[0] = 5;
  open_gate(gate);
  FINISH(stream);
  CHECK(host[1] == 5);
}

TEST(contract_legacy_stream) {
  use_device(0);
  CUstream blocking, apart = new_stream();
  CU(cuStreamCreate(&blocking, 0));
  _Atomic uint32_t *words = pinned_words(4);
  struct gate gate = new_gate();
  wait_at(gate, blocking);
  write_word(NULL, words, 1);
  write_word(CU_STREAM_LEGACY, words + 1, 1);
  write_word(CU_STREAM_PER_THREAD, words + 2, 1);
  write_word(apart, words + 3, 1);
  FINISH(apart);
  CHECK(stays_busy(CU_STREAM_PER_THREAD));
  CHECK(!words[0] && !words[1] && !words[2] && words[3]);
  open_gate(gate);
  FINISH(CU_STREAM_PER_THREAD);
  CHECK(words[0] && words[1] && words[2]);
}

TEST(contract_event_wait_takes_the_latest_record) {
  use_device(0);
  CUstream held = new_stream(), early = new_stream(), late = new_stream();
  struct gate gate = new_gate();
  CUevent event;
  CU(cuEventCreate(&event, CU_EVENT_DISABLE_TIMING));
  CU(cuEventQuery(event));
  CU(cuStreamWaitEvent(early, event, 0));
  wait_at(gate, held);
  CU(cuEventRecord(event, held));
  CU_GIVES(cuEventQuery(event), CUDA_ERROR_NOT_READY);
  CU(cuStreamWaitEvent(late, event, 0));
  /* Neither a new record nor the event's end changes a wait that is queued. */
  CU(cuEventRecord(event, early));
  CU(cuEventDestroy_v2(event));
  FINISH(early);
  CHECK(stays_busy(late));
  open_gate(gate);
  FINISH(late);
}

static void double_word(void *word) { *(_Atomic uint32_t *)word *= 2; }

TEST(contract_host_function) {
  use_device(0);
  CUstream stream = new_stream();
  _Atomic uint32_t *word = pinned_words(1);
  CUdeviceptr device = device_words(1);
  write_word(stream, word, 21);
  CU(cuLaunchHostFunc(stream, double_word, word));
  CU(cuMemcpyAsync(device, ADDRESS(word), 4, stream));
  FINISH(stream);
  CHECK(read_word(device) == 42);
}

TEST(contract_wait_conditions) {
  static const struct {
    unsigned condition;
    uint32_t value, holds, frees;
  } WAITS[] = {{CU_STREAM_WAIT_VALUE_GEQ, 5, 4, 6},
               {CU_STREAM_WAIT_VALUE_GEQ, 0xfffffffe, 0xfffffffd, 1},
               {CU_STREAM_WAIT_VALUE_EQ, 5, 6, 5},
               {CU_STREAM_WAIT_VALUE_AND, 6, 9, 2}};
  use_device(0);
  CUstream stream = new_stream();
  _Atomic uint32_t *word = pinned_words(1);
  for (size_t i = 0; i < LENGTH(WAITS); i++) {
    *word = WAITS[i].holds;
    CU(cuStreamWaitValue32_v2(stream, ADDRESS(word), WAITS[i].value, WAITS[i].condition));
    CHECK(stays_busy(stream));
    *word = WAITS[i].frees;
    FINISH(stream);
  }
}

/* Streams clear a flag's low half with 32-bit writes, and wait on all 64 bits. So a mark in the
 * high half, set once, frees every wait that is queued or yet to come. */
TEST(contract_abort_word) {
  use_device(0);
  CUstream stream = new_stream();
  _Atomic uint32_t *halves = pinned_words(2);
  CUstreamBatchMemOpParams waits[] = {
      {CU_STREAM_MEM_OP_WAIT_VALUE_64, ADDRESS(halves), 1, CU_STREAM_WAIT_VALUE_GEQ, 0, 0},
      {CU_STREAM_MEM_OP_WAIT_VALUE_64, ADDRESS(halves), 1ull << 32 | 1, CU_STREAM_WAIT_VALUE_AND, 0,
       0}};
  for (size_t i = 0; i < LENGTH(waits); i++) {
    CUstreamBatchMemOpParams batch[] = {
        waits[i], {CU_STREAM_MEM_OP_WRITE_VALUE_32, ADDRESS(halves), 0, 0, 0, 0}};
    halves[1] = 0;
    for (int step = 0; step < 10; step++) CU(cuStreamBatchMemOp_v2(stream, 2, batch, 0));
    halves[0] = 1;
    AWAIT(halves[0] == 0);
    CHECK(stays_busy(stream));
    halves[1] = 1;
    FINISH(stream);
    CHECK(halves[0] == 0 && halves[1] == 1);
  }
}

TEST(contract_batch_runs_in_order) {
  use_device(0);
  CUstream stream = new_stream();
  _Atomic uint32_t *words = pinned_words(2);
  CUstreamBatchMemOpParams batch[255];
  for (size_t i = 0; i < LENGTH(batch); i++)
    batch[i] =
        (CUstreamBatchMemOpParams){CU_STREAM_MEM_OP_WRITE_VALUE_32, ADDRESS(words), i, 0, 0, 0};
  batch[100] =
      (CUstreamBatchMemOpParams){CU_STREAM_MEM_OP_WAIT_VALUE_32, ADDRESS(words + 1), 1, 0, 0, 0};
  CU(cuStreamBatchMemOp_v2(stream, LENGTH(batch), batch, 0));
  AWAIT(words[0] == 99);
  CHECK(stays_busy(stream) && words[0] == 99);
  words[1] = 1;
  FINISH(stream);
  CHECK(words[0] == 254);
}

/* The doorbell: a stream's write must not be seen before the copy that is queued ahead of it. */
TEST(contract_write_fences_copies) {
  enum { WORDS = 1 << 18 };
  use_device(0);
  CUstream stream = new_stream();
  _Atomic uint32_t *host = pinned_words(WORDS), *bell = pinned_words(1);
  CUdeviceptr device = device_words(WORDS);
  for (uint32_t round = 1; round <= 20; round++) {
    CU(cuMemsetD32Async(device, round, WORDS, stream));
    CU(cuMemcpyAsync(ADDRESS(host), device, WORDS * 4, stream));
    write_word(stream, bell, round);
    for (double start = seconds(); *bell != round;) CHECK(seconds() - start < patience());
    for (int i = WORDS - 1; i >= 0; i -= 1021) CHECK(host[i] == round);
  }
}

static struct filler {
  CUcontext context;
  CUstream stream;
  _Atomic uint32_t *word, calls;
} filler;

enum { MOST_CALLS = 5000 };

static void *fill_queue(void *unused) {
  CU(cuCtxSetCurrent(filler.context));
  while (filler.calls < MOST_CALLS) write_word(filler.stream, filler.word, ++filler.calls);
  return unused;
}

/* A call "never blocks" only while the stream's queue has room. */
TEST(contract_queue_depth) {
  filler.context = use_device(0);
  filler.stream = new_stream();
  filler.word = pinned_words(1);
  struct gate gate = new_gate();
  wait_at(gate, filler.stream);
  pthread_t thread;
  CHECK(pthread_create(&thread, NULL, fill_queue, NULL) == 0);
  AWAIT(filler.calls >= 256);
  uint32_t depth = 0;
  for (; depth != filler.calls; sleep_ms(50)) depth = filler.calls;
  printf("figure: a held stream took %u of %d calls before one blocked\n", depth, MOST_CALLS);
  open_gate(gate);
  pthread_join(thread, NULL);
  FINISH(filler.stream);
  CHECK(*filler.word == MOST_CALLS);
}

/* A green context's streams take the events and the flags of the primary context. */
TEST(contract_green_context) {
  CUcontext primary = use_device(0), context;
  CUgreenCtx green = new_green_context(), found;
  CUstream stream, other = new_stream();
  CUevent event;
  struct gate gate = new_gate();
  CU(cuEventCreate(&event, CU_EVENT_DISABLE_TIMING));
  CU(cuGreenCtxStreamCreate(&stream, green, CU_STREAM_NON_BLOCKING, 0));
  CU(cuStreamGetCtx(stream, &context));
  CU(cuStreamGetGreenCtx(NULL, &found));
  CHECK(context != primary && !found);
  wait_at(gate, stream);
  CU(cuEventRecord(event, stream));
  CU(cuStreamWaitEvent(other, event, 0));
  CHECK(stays_busy(other));
  open_gate(gate);
  FINISH(other);
  CU(cuCtxSetCurrent(context));
  CU(cuStreamGetGreenCtx(NULL, &found));
  CHECK(found == green);
}

/* So a record tells whether a stream can be used with a context's events. */
TEST(contract_event_of_another_context) {
  CUcontext primary = use_device(0), other;
  CUevent event;
  CU(cuEventCreate(&event, CU_EVENT_DISABLE_TIMING));
  CU(cuCtxCreate_v2(&other, 0, 0));
  CUstream stream = new_stream();
  CU(cuCtxSetCurrent(primary));
  CU_GIVES(cuEventRecord(event, stream), CUDA_ERROR_INVALID_HANDLE);
}
