/* Buffers that peers read where they lie: mapped, in one process, or through the kernel. */
#include "calls.h"

#include <errno.h>
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <stdatomic.h>
#include <stddef.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <unistd.h>

enum { MIB = 1 << 20 };

static void zero_copy(const char *setting) {
  setenv("COLLRS_ZERO_COPY", setting, 1);
  setenv("COLLRS_DEBUG", "off", 1);
}

static unsigned char *host_memory(size_t bytes) {
  void *memory;
  OK(collrsMemAllocHost(&memory, bytes));
  return memory;
}

/* Memory that faults once it is released, if it is ORDINARY. */
static unsigned char *obtain(size_t bytes) {
  if (call_memory == MAPPED) return host_memory(bytes);
  void *memory = mmap(NULL, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  CHECK(memory != MAP_FAILED);
  return memory;
}

static void release(unsigned char *memory, size_t bytes) {
  if (call_memory == MAPPED) OK(collrsMemFree(memory));
  else CHECK(mprotect(memory, bytes, PROT_NONE) == 0);
}

static void exchange_messages(struct ranks *ranks, size_t bytes) {
  int next = (ranks->rank + 1) % ranks->size, last = (ranks->rank + ranks->size - 1) % ranks->size;
  unsigned char *out = obtain(bytes), *in = obtain(bytes);
  for (size_t i = 0; i < bytes; i++) out[i] = i % 251 + ranks->rank;
  OK(collrsGroupStart());
  OK(collrsSend(out, bytes, collrsUint8, next, ranks->comm, NULL));
  OK(collrsRecv(in, bytes, collrsUint8, last, ranks->comm, NULL));
  OK(collrsGroupEnd());
  release(out, bytes);
  for (size_t i = 0; i < bytes; i++) CHECK(in[i] == (unsigned char)(i % 251 + last));
  release(in, bytes);
}

static void every_call(struct ranks *ranks) {
  static const size_t COUNTS[] = {2047, 2049, 70001, 9001};
  for (size_t i = 0; i < LENGTH(COUNTS); i++) check_every_kind(ranks, COUNTS[i]);
  check_call(ranks, (struct call){ALL_REDUCE, collrsBfloat16, collrsAvg, 1300021, 0, true});
  check_call(ranks, (struct call){ALL_REDUCE, collrsFloat64, PRE_MUL_SUM, 100003, 0, false});
  /* More than one zero-copy read holds. */
  check_call(ranks, (struct call){BCAST, collrsUint8, collrsSum, 17 * MIB + 1, 1, true});
  if (ranks->held == 1) exchange_messages(ranks, 700001);
}

TEST(zero_copy_gives_the_same_bits) {
  zero_copy("always");
  for (call_memory = ORDINARY; call_memory <= MIXED; call_memory++) {
    run_ranks(PROCESSES, 2, every_call);
    run_ranks(PROCESSES, 5, every_call);
  }
  call_memory = ORDINARY;
  run_ranks(THREADS, 3, every_call);
  run_ranks(ONE_THREAD, 3, every_call);
}

/* Enough calls of one shape for each way to have several turns. */
static void repeated_calls(struct ranks *ranks) {
  for (int call = 0; call < 40; call++) {
    check_call(ranks, (struct call){ALL_GATHER, collrsInt32, collrsSum, MIB / 8, 0, false});
    check_call(ranks, (struct call){ALL_REDUCE, collrsFloat32, collrsSum, MIB / 8, 0, false});
  }
}

TEST(zero_copy_on_trial_gives_the_same_bits) {
  call_memory = MIXED;
  run_ranks(PROCESSES, 3, repeated_calls);
}

/* Whether rank 0's broadcast, which fits the staging, waits for rank 1: only a zero-copy read does. */
static bool is_zero_copy(struct ranks *ranks, unsigned char *data) {
  enum { BYTES = 64 << 10 };
  int done = false;
  memset(data, ranks->rank == 0 ? 7 : 0, BYTES);
  collrsRequest_t request;
  if (ranks->rank == 1) meet();
  OK(collrsGroupStart());
  OK(collrsBcast(data, BYTES, collrsUint8, 0, ranks->comm, NULL));
  OK(collrsGroupEndAsync(&request));
  if (ranks->rank == 0) {
    done = collrsRequestWait(request, 0.3) == collrsSuccess;
    meet();
  }
  OK(collrsRequestWait(request, -1));
  OK(collrsRequestFree(request));
  CHECK(data[0] == 7 && data[BYTES - 1] == 7);
  OK(collrsBcast(&done, 1, collrsInt32, 0, ranks->comm, NULL));
  return !done;
}

/* The first calls are staged, while the peer is given the memory. */
static void settle_in(struct ranks *ranks, unsigned char *data) {
  for (int call = 0; call < 40; call++) {
    OK(collrsBcast(data, 64 << 10, collrsUint8, 0, ranks->comm, NULL));
    OK(collrsBarrier(ranks->comm, NULL));
    if (call == 0) sleep_ms(200);
  }
}

static bool is_expected;

static void offer_buffer(struct ranks *ranks) {
  unsigned char *data = obtain(MIB);
  settle_in(ranks, data);
  bool was_zero_copy = is_zero_copy(ranks, data);
  /* A busy machine can make a staged call look zero-copy, but not the other way round. */
  for (int again = 0; was_zero_copy && !is_expected && again < 20; again++)
    was_zero_copy = is_zero_copy(ranks, data);
  CHECK(was_zero_copy == is_expected);
  release(data, MIB);
}

TEST(zero_copy_follows_its_setting) {
  static const struct {
    const char *setting;
    enum layout layout;
    enum memory memory;
    bool is_expected;
  } CASES[] = {{"auto", PROCESSES, MAPPED, true},      {"auto", THREADS, ORDINARY, true},
               {"mapped", PROCESSES, ORDINARY, false}, {"off", PROCESSES, MAPPED, false},
               {"off", THREADS, ORDINARY, false}};
  for (size_t i = 0; i < LENGTH(CASES); i++) {
    zero_copy(CASES[i].setting);
    call_memory = CASES[i].memory, is_expected = CASES[i].is_expected;
    run_ranks(CASES[i].layout, 2, offer_buffer);
  }
}

static void forbid_pulling(void) {
  struct sock_filter rules[] = {BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, nr)),
                                BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, SYS_process_vm_readv, 0, 1),
                                BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ERRNO | EPERM),
                                BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW)};
  struct sock_fprog program = {LENGTH(rules), rules};
  CHECK(prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) == 0);
  CHECK(prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &program) == 0);
}

static void pulling_is_forbidden_later(struct ranks *ranks) {
  /* Under Yama, siblings may not read each other unless they say so. */
  prctl(PR_SET_PTRACER, PR_SET_PTRACER_ANY, 0, 0, 0);
  meet();
  offer_buffer(ranks);
  if (ranks->rank == 1) forbid_pulling();
  every_call(ranks);
}

PLAIN_TEST(zero_copy_stages_what_the_kernel_refuses) {
  zero_copy("always");
  is_expected = true;
  run_ranks(PROCESSES, 2, pulling_is_forbidden_later);
}

static void no_file_can_be_made(struct ranks *ranks) {
  CHECK(setrlimit(RLIMIT_FSIZE, &(struct rlimit){MIB, MIB}) == 0);
  every_call(ranks);
}

TEST(zero_copy_memory_is_ordinary_where_it_cannot_be_shared) {
  call_memory = MAPPED;
  run_ranks(PROCESSES, 2, no_file_can_be_made);
}

static struct {
  atomic_bool reading, released;
} *stage;
static bool sender_dies;

/* Holds the reader in the middle of a read, until its sender is rid of the memory. A sender in
 * the same process cannot be, so the wait ends by itself too. */
static void slow_sum(void *left, const void *right, size_t count, void *context) {
  (void)context;
  if (!atomic_exchange(&stage->reading, true))
    for (int wait = 0; wait < 30 && !stage->released; wait++) sleep_ms(10);
  for (size_t i = 0; i < count; i++) ((uint8_t *)left)[i] += ((const uint8_t *)right)[i];
}

static void sender_goes_away(struct ranks *ranks) {
  enum { BYTES = 4 * MIB };
  unsigned char *data = obtain(BYTES);
  collrsRedOp_t op;
  collrsRequest_t request;
  OK(collrsRedOpCreateCustom(&op, slow_sum, NULL, 1, ranks->comm));
  settle_in(ranks, data);
  memset(data, 1, BYTES);
  OK(collrsGroupStart());
  OK(collrsReduce(data, data, BYTES, collrsUint8, op, 1, ranks->comm, NULL));
  OK(collrsGroupEndAsync(&request));
  if (ranks->rank == 0) {
    while (!stage->reading) sleep_ms(1);
    if (sender_dies) die();
    OK(collrsCommAbort(ranks->comm));
    ranks->comm = NULL;
    memset(data, 9, BYTES);
  } else if (collrsRequestWait(request, -1) == collrsSuccess) {
    /* The sender was slow to abort, or died with its memory whole. */
    for (size_t i = 0; i < BYTES; i++) CHECK(data[i] == 2);
  } else {
    FAILS(collrsRequestWait(request, -1), collrsRemoteError, "rank 0");
  }
  release(data, BYTES);
  stage->released = true;
  OK(collrsRequestFree(request));
}

TEST(zero_copy_sender_may_abort_and_free_or_die) {
  zero_copy("always");
  setenv("COLLRS_ALGO", "reduce:direct", 1);
  for (int way = 0; way < 3; way++) {
    stage = shared_memory(sizeof *stage);
    call_memory = way == 0 ? ORDINARY : MAPPED, sender_dies = way == 2;
    run_ranks(way == 0 ? THREADS : PROCESSES, 2, sender_goes_away);
  }
}

/* Rank 0 offers its buffer, and is gone before rank 1 reads. */
static void reader_comes_late(struct ranks *ranks) {
  unsigned char *data = obtain(MIB);
  collrsRequest_t request;
  settle_in(ranks, data);
  if (ranks->rank == 1) {
    meet();
    FAILS(collrsBcast(data, MIB, collrsUint8, 0, ranks->comm, NULL), collrsRemoteError, "rank 0");
    return;
  }
  OK(collrsGroupStart());
  OK(collrsBcast(data, MIB, collrsUint8, 0, ranks->comm, NULL));
  OK(collrsGroupEndAsync(&request));
  RETURNS(collrsRequestWait(request, 0.1), collrsInProgress);
  OK(collrsCommAbort(ranks->comm));
  ranks->comm = NULL;
  OK(collrsRequestFree(request));
  release(data, MIB);
  meet();
}

TEST(zero_copy_revoked_buffer_is_not_read) {
  zero_copy("always");
  run_ranks(THREADS, 2, reader_comes_late);
  for (call_memory = ORDINARY; call_memory <= MAPPED; call_memory++)
    run_ranks(PROCESSES, 2, reader_comes_late);
}

static size_t resident_pages(void *start, size_t bytes) {
  size_t pages = bytes / sysconf(_SC_PAGESIZE), resident = 0;
  unsigned char present[pages];
  CHECK(mincore(start, bytes, present) == 0);
  for (size_t page = 0; page < pages; page++) resident += present[page] & 1;
  return resident;
}

TEST(zero_copy_memory_is_zeroed_returned_and_needs_few_descriptors) {
  unsigned char *small[8 * MIB / sysconf(_SC_PAGESIZE)], *large = host_memory(8 * MIB);
  int descriptors = count_entries("/proc/self/fd");
  for (size_t i = 0; i < LENGTH(small); i++) *(small[i] = host_memory(1 + i)) = 1;
  CHECK(count_entries("/proc/self/fd") == descriptors);
  memset(large, 1, 8 * MIB);
  CHECK(resident_pages(large, 8 * MIB) > 0);
  OK(collrsMemFree(large));
  CHECK(resident_pages(large, 8 * MIB) == 0);
  for (size_t i = 0; i < LENGTH(small); i++) OK(collrsMemFree(small[i]));
  large = host_memory(20 * MIB);
  for (size_t i = 0; i < 20 * MIB; i++) CHECK(large[i] == 0);

  void *memory = large;
  REFUSED(collrsMemFree(large + COLLRS_MEM_ALIGNMENT), "not from");
  FAILS(collrsMemAllocHost(&memory, SIZE_MAX / 4), collrsSystemError, "cannot allocate");
  CHECK(!memory);
  REFUSED(collrsMemAllocHost(NULL, 1), "ptr is null");
}

TEST(zero_copy_memory_is_safe_from_a_forked_child) {
  unsigned char *memory = host_memory(MIB);
  memset(memory, 1, MIB);
  pid_t child = fork();
  if (child == 0) {
    CHECK(memory[5] == 1);
    memory[5] = 2;
    OK(collrsMemFree(memory));
    memset(host_memory(MIB), 3, MIB);
    _exit(0);
  }
  int status;
  CHECK(waitpid(child, &status, 0) == child && status == 0);
  for (size_t i = 0; i < MIB; i++) CHECK(memory[i] == 1);
  CHECK(host_memory(MIB)[0] == 0);
}
