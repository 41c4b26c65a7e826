/* Dead peers, mismatched calls and aborts. */
#include "calls.h"

#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

/* Far above the real times, so that a busy machine passes. */
static const double PROMPT_SECONDS = 5;

static int victim;
static size_t count;

/* The library warns of each fault, and these tests cause many. */
static void quiet(void) { setenv("COLLRS_DEBUG", "off", 0); }

static void killed_peer(struct ranks *ranks) {
  char name[16];
  float *data = calloc(count, sizeof *data);
  snprintf(name, sizeof name, "rank %d", victim);
  check_usable(ranks->comm);
  meet();
  if (ranks->rank == victim) {
    sleep_ms(50);
    die();
  }
  double start = seconds();
  FAILS(collrsAllReduce(data, data, count, collrsFloat, collrsSum, ranks->comm, NULL),
        collrsRemoteError, name);
  CHECK(seconds() - start < PROMPT_SECONDS);
  FAILS(settle(ranks->comm), collrsRemoteError, name);
  FAILS(collrsBarrier(ranks->comm, NULL), collrsRemoteError, name);
  free(data);
}

TEST(fault_killed_peer_is_named) {
  quiet();
  for (victim = 0; victim < 5; victim += 3)
    for (count = 1; count <= 1000000; count *= 1000000) run_ranks(PROCESSES, 5, killed_peer);
}

static void killed_while_others_idle(struct ranks *ranks) {
  int value;
  meet();
  if (ranks->rank == 1) die();
  if (ranks->rank == 0) FAILS(await_error(ranks->comm), collrsRemoteError, "rank 1");
  FAILS(collrsRecv(&value, 1, collrsInt32, 1, ranks->comm, NULL), collrsRemoteError, "rank 1");
}

TEST(fault_killed_peer_reaches_a_watchdog) {
  quiet();
  run_ranks(PROCESSES, 3, killed_while_others_idle);
}

static void root_leaves_early(struct ranks *ranks) {
  int value = ranks->rank == 0 ? 42 : 0;
  if (ranks->rank != 0) sleep_ms(100);
  OK(collrsBcast(&value, 1, collrsInt32, 0, ranks->comm, NULL));
  CHECK(value == 42);
}

TEST(fault_finished_peer_may_exit) { run_ranks(PROCESSES, 3, root_leaves_early); }

static enum difference { COUNT, LARGE_COUNT, TYPE, OPERATOR, OPERATION, ROOT } difference;

static collrsResult_t differing_call(bool odd_one, float *data, collrsComm_t comm) {
  if (difference == ROOT) return collrsBcast(data, 100, collrsFloat, odd_one ? 0 : 1, comm, NULL);
  if (!odd_one) return collrsAllReduce(data, data, 100, collrsFloat, collrsSum, comm, NULL);
  if (difference == OPERATION) return collrsBarrier(comm, NULL);
  size_t length = difference == COUNT ? 101 : difference == LARGE_COUNT ? 500000 : 100;
  return collrsAllReduce(data, data, length, difference == TYPE ? collrsInt32 : collrsFloat,
                         difference == OPERATOR ? collrsMax : collrsSum, comm, NULL);
}

static void mismatch(int rank, int size) {
  static const char *const VALUES[][2] = {{"101", "100"},           {"500000", "100"},
                                          {"i32", "f32"},           {"max", "sum"},
                                          {"barrier", "allreduce"}, {"root", "root"}};
  collrsConfig_t config = COLLRS_CONFIG_INITIALIZER;
  config.commName = "gradients";
  collrsComm_t comm;
  OK(collrsCommInitRankConfig(&comm, size, share_id(rank), rank, &config));
  meet();
  bool odd_one = rank == 1;
  float *data = calloc(odd_one ? 500000 : 100, sizeof *data);
  double start = seconds();
  FAILS(differing_call(odd_one, data, comm), collrsInvalidUsage, "gradients");
  CHECK(seconds() - start < PROMPT_SECONDS);
  FAILS(settle(comm), collrsInvalidUsage, "rank 1");
  for (int i = 0; i < 2; i++) FAILS(settle(comm), collrsInvalidUsage, VALUES[difference][i]);
  OK(collrsCommDestroy(comm));
  free(data);
}

TEST(fault_mismatch_names_both_values) {
  quiet();
  for (difference = COUNT; difference <= ROOT; difference++) run_processes(3, mismatch);
}

static void mismatched_message(struct ranks *ranks) {
  int data[9] = {[8] = ranks->rank};
  meet();
  if (ranks->rank == 0) {
    /* It may have finished before the receiver looks. */
    collrsSend(data, 9, collrsInt32, 1, ranks->comm, NULL);
    RETURNS(await_error(ranks->comm), collrsInvalidUsage);
  } else {
    FAILS(collrsRecv(data, 8, collrsInt32, 0, ranks->comm, NULL), collrsInvalidUsage, "count");
    CHECK(data[8] == 1);
  }
}

TEST(fault_message_longer_than_its_receive) {
  quiet();
  run_ranks(PROCESSES, 2, mismatched_message);
}

static void late_peer(struct ranks *ranks) {
  meet();
  if (ranks->rank != 2) FAILS(collrsBarrier(ranks->comm, NULL), collrsTimeout, "rank 2");
  meet();
}

TEST(fault_timeout_names_the_late_rank) {
  quiet();
  setenv("COLLRS_TIMEOUT", "0.3", 1);
  run_ranks(PROCESSES, 3, late_peer);
}

/* Aborts the handle that appears in `*variable`, once its thread has had time to block. */
static void *abort_soon(void *variable) {
  collrsComm_t comm;
  while (!(comm = __atomic_load_n((collrsComm_t *)variable, __ATOMIC_ACQUIRE))) sleep_ms(1);
  sleep_ms(100);
  double start = seconds();
  OK(collrsCommAbort(comm));
  CHECK(seconds() - start < PROMPT_SECONDS);
  return NULL;
}

static enum blocked { IN_COLLECTIVE, IN_GROUP, IN_SPLIT, IN_INIT } blocked;

static collrsResult_t block(collrsComm_t *comm) {
  int value = 0;
  collrsComm_t child;
  collrsUniqueId id;
  switch (blocked) {
  case IN_COLLECTIVE: return collrsAllReduce(&value, &value, 1, collrsInt, collrsSum, *comm, NULL);
  case IN_GROUP:
    OK(collrsGroupStart());
    collrsRecv(&value, 1, collrsInt, 1, *comm, NULL);
    return collrsGroupEnd();
  case IN_SPLIT: return collrsCommSplit(*comm, 0, 0, &child, NULL);
  default: OK(collrsGetUniqueId(&id)); return collrsCommInitRank(comm, 2, id, 0);
  }
}

static void abort_while_blocked(collrsComm_t comm) {
  pthread_t thread;
  CHECK(pthread_create(&thread, NULL, abort_soon, &comm) == 0);
  collrsResult_t result = block(&comm);
  pthread_join(thread, NULL);
  /* On a very busy machine the abort comes first, and the handle is refused. */
  FAILS(result, result == collrsInvalidArgument ? result : collrsInvalidUsage, "abort");
}

static void abort_from_another_thread(struct ranks *ranks) {
  collrsComm_t doomed;
  OK(collrsCommSplit(ranks->comm, 0, 0, &doomed, NULL));
  meet();
  if (ranks->rank == 0) {
    abort_while_blocked(doomed);
  } else {
    FAILS(await_error(doomed), collrsRemoteError, "rank 0");
    OK(collrsCommDestroy(doomed));
  }
  check_usable(ranks->comm);
}

TEST(fault_abort_from_another_thread) {
  quiet();
  for (blocked = IN_COLLECTIVE; blocked < IN_INIT; blocked++)
    run_ranks(PROCESSES, 3, abort_from_another_thread);
}

TEST(fault_abort_during_init) {
  quiet();
  blocked = IN_INIT;
  abort_while_blocked(NULL);

  collrsConfig_t config = COLLRS_CONFIG_INITIALIZER;
  config.blocking = 0;
  collrsUniqueId id;
  collrsComm_t comm;
  OK(collrsGetUniqueId(&id));
  RETURNS(collrsCommInitRankConfig(&comm, 2, id, 1, &config), collrsInProgress);
  abort_soon(&comm);
}

static void duplicate_rank(int rank, int size) {
  collrsComm_t comm;
  FAILS(collrsCommInitRank(&comm, size, share_id(rank), 0), collrsInvalidUsage, "rank 0");
  CHECK(comm == NULL);
  meet();
}

TEST(fault_duplicate_rank) {
  quiet();
  run_processes(2, duplicate_rank);
}

static void be_two_roots(int rank, int size) {
  collrsComm_t comm;
  int value = rank;
  OK(collrsCommInitRank(&comm, size, share_id(rank), rank));
  OK(collrsBcast(&value, 1, collrsInt, rank, comm, NULL));
  meet();
  FAILS(rank ? collrsCommDestroy(comm) : collrsCommFinalize(comm), collrsInvalidUsage, "root");
  RETURNS(collrsCommDestroy(comm), rank ? collrsInvalidArgument : collrsSuccess);
}

TEST(fault_in_the_last_call_is_reported_by_finalize_or_destroy) {
  run_processes(2, be_two_roots);
}
