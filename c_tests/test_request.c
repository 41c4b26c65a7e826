/* Groups that run in the background. */
#include "calls.h"

#include <dirent.h>
#include <math.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

/* Makes `call` in a group of its own, and leaves the request in `request`. */
#define START(request, call) (OK(collrsGroupStart()), OK(call), OK(collrsGroupEndAsync(&(request))))

static void finish(collrsRequest_t request) {
  OK(collrsRequestWait(request, -1));
  OK(collrsRequestTest(request));
  OK(collrsRequestFree(request));
}

static collrsResult_t sum(unsigned *data, size_t count, collrsComm_t comm) {
  return collrsAllReduce(data, data, count, collrsUint32, collrsSum, comm, NULL);
}

static void await_value(atomic_int *place, int value) {
  for (double start = seconds(); *place != value; sleep_ms(1)) CHECK(seconds() - start < 20);
}

/* Sums and broadcasts on one buffer do not commute, so the result shows their order. */
static void in_order(struct ranks *ranks) {
  enum { CALLS = 600, COUNT = 3000 };
  static unsigned data[COUNT];
  collrsRequest_t requests[CALLS] = {0};
  unsigned model[8], size = ranks->size;
  for (unsigned rank = 0; rank < size; rank++) model[rank] = rank + 3;
  for (int i = 0; i < COUNT; i++) data[i] = model[ranks->rank];
  for (int i = 0; i < CALLS; i++) {
    /* The ranks do not even agree on which calls block. */
    bool blocking = (i + ranks->rank * 17) % 50 == 0;
    unsigned root = i / 2 % size, total = 0;
    if (!blocking) OK(collrsGroupStart());
    if (i % 7 == 6) OK(collrsBcast(data, COUNT, collrsUint32, root, ranks->comm, NULL));
    else OK(collrsReduce(data, data, COUNT, collrsUint32, collrsSum, root, ranks->comm, NULL));
    if (!blocking) OK(collrsGroupEndAsync(&requests[i]));
    for (unsigned rank = 0; rank < size; rank++) total += model[rank];
    for (unsigned rank = 0; rank < size; rank++)
      if (i % 7 == 6 || rank == root) model[rank] = i % 7 == 6 ? model[root] : total;
    if (blocking) CHECK(data[COUNT - 1] == model[ranks->rank]);
    if (blocking && i > 0) OK(collrsRequestTest(requests[i - 1]));
  }
  for (int i = CALLS - 1; i >= 0; i--)
    if (requests[i]) finish(requests[i]);
  for (int i = 0; i < COUNT; i++) CHECK(data[i] == model[ranks->rank]);
}

TEST(request_many_keep_their_order) {
  for (int size = 1; size <= 4; size++) run_ranks(PROCESSES, size, in_order);
}

/* A receive, a sum of what it brings and a send of the sum, all started before any data exists. */
static void dependent(struct ranks *ranks) {
  enum { COUNT = 200000 };
  static unsigned data[COUNT], back[COUNT];
  collrsComm_t comm = ranks->comm;
  collrsRequest_t requests[3];
  if (ranks->rank == 0) {
    START(requests[0], collrsRecv(data, COUNT, collrsUint32, 1, comm, NULL));
    START(requests[1], sum(data, COUNT, comm));
    START(requests[2], collrsSend(data, COUNT, collrsUint32, 1, comm, NULL));
    meet();
    for (int i = 2; i >= 0; i--) finish(requests[i]);
    return;
  }
  meet();
  for (int i = 0; i < COUNT; i++) data[i] = i;
  /* This receive waits beside the calls that follow it. */
  START(requests[0], collrsRecv(back, COUNT, collrsUint32, 0, comm, NULL));
  OK(collrsSend(data, COUNT, collrsUint32, 0, comm, NULL));
  OK(sum(data, COUNT, comm));
  finish(requests[0]);
  for (unsigned i = 0; i < COUNT; i++) CHECK(back[i] == 2 * i);
}

TEST(request_messages_wait_for_their_memory) { run_ranks(PROCESSES, 2, dependent); }

/* Work that waits for its memory holds back only what it could be confused with. */
static void independent(struct ranks *ranks) {
  collrsComm_t comm = ranks->comm;
  collrsRequest_t requests[3];
  int value = 5, other = 9, go = 0, first, second;
  if (ranks->rank == 0) {
    START(requests[0], collrsRecv(&value, 1, collrsInt, 1, comm, NULL));
    START(requests[1], collrsSend(&value, 1, collrsInt, 1, comm, NULL));
    START(requests[2], collrsSend(&other, 1, collrsInt, 1, comm, NULL));
    OK(collrsBarrier(comm, NULL));
    OK(collrsSendTagged(&go, 1, collrsInt, 1, 1, comm, NULL));
    for (int i = 0; i < 3; i++) finish(requests[i]);
    return;
  }
  value = 6;
  OK(collrsBarrier(comm, NULL));
  OK(collrsRecvTagged(&go, 1, collrsInt, 0, 1, NULL, comm, NULL));
  OK(collrsSend(&value, 1, collrsInt, 0, comm, NULL));
  OK(collrsRecv(&first, 1, collrsInt, 0, comm, NULL));
  OK(collrsRecv(&second, 1, collrsInt, 0, comm, NULL));
  CHECK(first == 6 && second == 9);
}

TEST(request_unrelated_work_passes_held_work) { run_ranks(PROCESSES, 2, independent); }

struct outcome {
  atomic_int calls;
  collrsResult_t result;
  collrsComm_t comm;
  unsigned value;
};

static void record(collrsResult_t result, void *context) {
  struct outcome *outcome = context;
  outcome->result = result;
  outcome->calls++;
}

static void sum_again(collrsResult_t result, void *context) {
  struct outcome *outcome = context;
  OK(sum(&outcome->value, 1, outcome->comm));
  record(result, context);
}

static void waits_and_callbacks(struct ranks *ranks) {
  struct outcome first = {.comm = ranks->comm, .value = 1}, late = {0}, freed = {0};
  collrsRequest_t request;
  if (ranks->rank == 1) meet();
  START(request, sum(&first.value, 1, ranks->comm));
  OK(collrsRequestOnComplete(request, sum_again, &first));
  if (ranks->rank == 0) {
    RETURNS(collrsRequestTest(request), collrsInProgress);
    double start = seconds();
    RETURNS(collrsRequestWait(request, 0.1), collrsInProgress);
    CHECK(seconds() - start >= 0.1 && first.calls == 0);
    meet();
  }
  /* No call is needed for the work to move. */
  await_value(&first.calls, 1);
  CHECK(first.result == collrsSuccess && first.value == 4);
  OK(collrsRequestOnComplete(request, record, &late));
  await_value(&late.calls, 1);
  OK(collrsRequestWait(request, INFINITY));
  finish(request);

  if (ranks->rank == 1) meet();
  START(request, sum(&first.value, 1, ranks->comm));
  OK(collrsRequestOnComplete(request, record, &freed));
  OK(collrsRequestFree(request));
  if (ranks->rank == 0) meet();
  /* A destroy finishes what is in flight. */
  OK(collrsCommDestroy(ranks->comm));
  ranks->comm = NULL;
  CHECK(first.value == 8);
  await_value(&freed.calls, 1);
  CHECK(first.calls == 1 && late.calls == 1 && freed.result == collrsSuccess);
}

TEST(request_waits_and_callbacks) { run_ranks(PROCESSES, 2, waits_and_callbacks); }

enum { ROUNDS = 300 };

static void *receive_all(void *comm) {
  for (int i = 0; i < ROUNDS; i++) {
    int value, source;
    OK(collrsRecvTagged(&value, 1, collrsInt, COLLRS_ANY_SOURCE, 1, &source, comm, NULL));
    CHECK(value == i * 2 + source);
  }
  return NULL;
}

/* One thread is blocked in a receive that ends only if the other's calls get through. */
static void two_threads(struct ranks *ranks) {
  pthread_t thread;
  CHECK(pthread_create(&thread, NULL, receive_all, ranks->comm) == 0);
  sleep_ms(20);
  for (int i = 0; i < ROUNDS; i++) {
    unsigned one = 1;
    int value = i * 2 + ranks->rank;
    OK(sum(&one, 1, ranks->comm));
    CHECK(one == 2);
    OK(collrsSendTagged(&value, 1, collrsInt, 1 - ranks->rank, 1, ranks->comm, NULL));
  }
  pthread_join(thread, NULL);
}

TEST(request_two_threads_block_on_one_communicator) { run_ranks(PROCESSES, 2, two_threads); }

static pthread_barrier_t turns;

static void *hold_in_a_group(void *comm) {
  int value;
  OK(collrsGroupStart());
  OK(collrsRecv(&value, 1, collrsInt, 1, comm, NULL));
  pthread_barrier_wait(&turns);
  pthread_barrier_wait(&turns);
  /* Cancels the group. */
  REFUSED(collrsBarrier(NULL, NULL), "null");
  REFUSED(collrsGroupEnd(), "null");
  return NULL;
}

/* The destroy is not what frees the communicator here, and must wait all the same. */
static void destroy_while_shared(struct ranks *ranks) {
  unsigned value = 1;
  pthread_t thread;
  collrsRequest_t request;
  if (ranks->rank == 1) {
    meet();
    sleep_ms(200);
    OK(sum(&value, 1, ranks->comm));
    return meet();
  }
  pthread_barrier_init(&turns, NULL, 2);
  CHECK(pthread_create(&thread, NULL, hold_in_a_group, ranks->comm) == 0);
  pthread_barrier_wait(&turns);
  START(request, sum(&value, 1, ranks->comm));
  meet();
  OK(collrsCommDestroy(ranks->comm));
  ranks->comm = NULL;
  CHECK(value == 2);
  finish(request);
  pthread_barrier_wait(&turns);
  pthread_join(thread, NULL);
  meet();
}

TEST(request_destroy_waits_while_another_thread_has_a_share) {
  run_ranks(PROCESSES, 2, destroy_while_shared);
}

static bool by_abort;

static void ended_early(struct ranks *ranks) {
  enum { COUNT = 1 << 20 };
  if (ranks->rank == 1) {
    meet();
    if (!by_abort) die();
    return meet();
  }
  unsigned *data = calloc(COUNT, sizeof *data);
  struct outcome outcome = {0};
  collrsRequest_t requests[4];
  collrsBlobs_t blobs;
  START(requests[0], sum(data, COUNT, ranks->comm));
  START(requests[1], collrsAllGatherBytes(data, 5, &blobs, ranks->comm, NULL));
  START(requests[2], collrsRecv(data, 9, collrsInt, 1, ranks->comm, NULL));
  START(requests[3], collrsBarrier(ranks->comm, NULL));
  OK(collrsRequestOnComplete(requests[3], record, &outcome));
  RETURNS(collrsRequestWait(requests[0], 0.02), collrsInProgress);
  meet();
  if (by_abort) {
    OK(collrsCommAbort(ranks->comm));
    ranks->comm = NULL;
  }
  collrsResult_t code = by_abort ? collrsInvalidUsage : collrsRemoteError;
  for (size_t i = 0; i < LENGTH(requests); i++) {
    FAILS(collrsRequestWait(requests[i], by_abort ? 0 : 20), code, by_abort ? "aborted" : "rank 1");
    OK(collrsRequestFree(requests[i]));
  }
  free(data);
  await_value(&outcome.calls, 1);
  CHECK(outcome.result == code && !blobs);
  if (by_abort) meet();
}

TEST(request_peer_dies) { run_ranks(PROCESSES, 2, ended_early); }

TEST(request_abort_ends_all) {
  by_abort = true;
  run_ranks(PROCESSES, 2, ended_early);
}

/* How often the progress thread has been switched out, or -1 if there is none. */
static long progress_switches(void) {
  long total = -1, count;
  DIR *tasks = opendir("/proc/self/task");
  for (struct dirent *task; (task = readdir(tasks));) {
    char path[300], line[200];
    snprintf(path, sizeof path, "/proc/self/task/%s/status", task->d_name);
    FILE *status = fopen(path, "r");
    if (!status) continue;
    if (fgets(line, sizeof line, status) && strstr(line, "collrs-progress"))
      for (total = 0; fgets(line, sizeof line, status);) {
        char *field = strstr(line, "ctxt_switches:");
        if (field && sscanf(field, "ctxt_switches: %ld", &count) == 1) total += count;
        /* A thread that spins need never be switched out. */
        if (!strncmp(line, "State:\tR", 8)) total += (long)(seconds() * 1e6);
      }
    fclose(status);
  }
  closedir(tasks);
  return total;
}

static void thread_life(struct ranks *ranks) {
  unsigned value = 1;
  collrsRequest_t request;
  check_every_kind(ranks, 1000);
  OK(collrsGroupStart());
  OK(collrsGroupEndAsync(&request));
  OK(collrsRequestTest(request));
  finish(request);
  CHECK(progress_switches() < 0);
  START(request, sum(&value, 1, ranks->comm));
  finish(request);
  long before;
  double start = seconds();
  do {
    CHECK(seconds() - start < 10);
    before = progress_switches();
    sleep_ms(300);
  } while (progress_switches() != before);
  CHECK(before >= 0);
  OK(collrsCommDestroy(ranks->comm));
  ranks->comm = NULL;
  /* A joined thread can stay listed for a moment. */
  for (start = seconds(); progress_switches() >= 0; sleep_ms(1)) CHECK(seconds() - start < 10);
}

TEST(request_thread_starts_on_need_and_sleeps) { run_ranks(PROCESSES, 2, thread_life); }

static void hoard(struct ranks *ranks) {
  enum { COUNT = 70000 };
  static collrsRequest_t requests[COUNT];
  static collrsBlobs_t results[COUNT];
  static int values[COUNT];
  for (int i = 0; i < COUNT; i++) {
    values[i] = i;
    START(requests[i], collrsAllGatherBytes(values + i, sizeof i, results + i, ranks->comm, NULL));
  }
  for (int i = 0; i < COUNT; i++) {
    const void *data;
    size_t bytes;
    finish(requests[i]);
    OK(collrsBlobsGet(results[i], 0, &data, &bytes, NULL));
    CHECK(bytes == sizeof i && !memcmp(data, &i, bytes));
  }
  for (int i = 0; i < COUNT; i++) OK(collrsBlobsFree(results[i]));
}

PLAIN_TEST(request_handles_grow_with_need) { run_ranks(PROCESSES, 1, hoard); }

static void refusals(struct ranks *ranks) {
  collrsComm_t comm = ranks->comm, child;
  collrsRequest_t request;
  int in = 1, out = 0;
  FAILS(collrsGroupEndAsync(&request), collrsInvalidUsage, "no group is open");
  CHECK(!request);

  OK(collrsGroupStart());
  OK(collrsAllGather(&in, &out, 1, collrsInt, comm, NULL));
  REFUSED(collrsGroupEndAsync(NULL), "request is null");

  OK(collrsGroupStart());
  OK(collrsAllGather(&in, &out, 1, collrsInt, comm, NULL));
  OK(collrsGroupStart());
  FAILS(collrsGroupEndAsync(&request), collrsInvalidUsage, "outermost");
  FAILS(collrsGroupEnd(), collrsInvalidUsage, "outermost");

  OK(collrsGroupStart());
  OK(collrsAllGather(&in, &out, 1, collrsInt, comm, NULL));
  REFUSED(collrsBcast(&in, 1, collrsInt, 5, comm, NULL), "root is 5");
  REFUSED(collrsGroupEndAsync(&request), "root is 5");

  OK(collrsGroupStart());
  OK(collrsCommSplit(comm, 0, 0, &child, NULL));
  FAILS(collrsGroupEndAsync(&request), collrsInvalidUsage, "only communication");

  OK(collrsGroupStart());
  OK(collrsSend(&in, 1, collrsInt, 0, comm, NULL));
  FAILS(collrsGroupEndAsync(&request), collrsInvalidUsage, "matching recv");
  OK(collrsBarrier(comm, NULL));
  CHECK(!request && out == 0);

  START(request, collrsAllGather(&in, &out, 1, collrsInt, comm, NULL));
  REFUSED(collrsRequestWait(request, NAN), "NaN");
  REFUSED(collrsRequestOnComplete(request, NULL, NULL), "callback is null");
  finish(request);
  CHECK(out == 1);
  REFUSED(collrsRequestTest(request), "freed");
  REFUSED(collrsRequestFree(request), "freed");
  REFUSED(collrsRequestWait(NULL, 0), "null");
  OK(collrsRequestFree(NULL));
}

TEST(request_refusals) { run_ranks(PROCESSES, 1, refusals); }

/* A large send needs a second step from its rank, which is away, or waiting on another communicator. */
static void left_alone(struct ranks *ranks) {
  static char data[200000];
  collrsComm_t other;
  OK(collrsCommSplit(ranks->comm, 0, ranks->rank, &other, NULL));
  for (int turn = 1; turn <= 6; turn++) {
    collrsRequest_t request = NULL;
    if (ranks->rank == 0) {
      memset(data, turn, sizeof data);
      OK(collrsGroupStart());
      OK(collrsSend(data, sizeof data, collrsUint8, 1, ranks->comm, NULL));
      OK(collrsGroupEndAsync(&request));
    }
    meet();
    if (ranks->rank == 1) {
      OK(collrsRecv(data, sizeof data, collrsUint8, 0, ranks->comm, NULL));
      CHECK(data[0] == turn && data[sizeof data - 1] == turn);
    }
    if (turn % 2)
      meet();
    else
      OK(collrsBarrier(other, NULL));
    if (request) OK(collrsRequestWait(request, -1));
    OK(collrsRequestFree(request));
    /* The progress thread goes to sleep for good. */
    if (turn == 4) sleep_ms(50);
  }
  OK(collrsCommDestroy(other));
}

TEST(request_that_is_left_alone_goes_on) { run_ranks(PROCESSES, 2, left_alone); }
