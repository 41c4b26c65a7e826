/* The rules of groups. */
#include "calls.h"

#include <pthread.h>
#include <stdlib.h>

static collrsResult_t add_up(int *value, collrsComm_t comm) {
  return collrsAllReduce(value, value, 1, collrsInt32, collrsSum, comm, NULL);
}

static void nesting(struct ranks *ranks) {
  int value = 1;
  OK(collrsGroupStart());
  OK(collrsGroupStart());
  OK(add_up(&value, ranks->comm));
  OK(collrsGroupEnd());
  OK(add_up(&value, ranks->comm));
  CHECK(value == 1);
  OK(collrsGroupEnd());
  CHECK(value == 9);
  FAILS(collrsGroupEnd(), collrsInvalidUsage, "no group is open");
  OK(collrsGroupStart());
  OK(collrsGroupEnd());
  check_usable(ranks->comm);
}

TEST(group_runs_in_order_at_the_outermost_end) { run_ranks(PROCESSES, 3, nesting); }

/* Only rank 0 makes the cancelled calls, so they must leave no trace. */
static void poisoning(struct ranks *ranks) {
  if (ranks->rank == 0) {
    int value = 1;
    OK(collrsGroupStart());
    OK(add_up(&value, ranks->comm));
    OK(collrsGroupStart());
    REFUSED(collrsBcast(&value, 1, collrsInt32, 9, ranks->comm, NULL), "root");
    OK(collrsGroupEnd());
    REFUSED(add_up(&value, NULL), "comm");
    OK(collrsSend(&value, 1, collrsInt32, 1, ranks->comm, NULL));
    REFUSED(collrsGroupEnd(), "root");
    CHECK(value == 1);
  }
  check_usable(ranks->comm);
}

TEST(group_is_cancelled_by_a_failed_call) { run_ranks(PROCESSES, 2, poisoning); }

static void *end_group(void *unused) {
  RETURNS(collrsGroupEnd(), collrsInvalidUsage);
  return unused;
}

TEST(group_belongs_to_its_thread) {
  pthread_t thread;
  OK(collrsGroupStart());
  CHECK(pthread_create(&thread, NULL, end_group, NULL) == 0);
  pthread_join(thread, NULL);
  OK(collrsGroupEnd());
}

static void several_ranks_each(int process, int processes) {
  enum { HELD = 3 };
  collrsUniqueId id = share_id(process);
  collrsComm_t comms[HELD] = {NULL};
  struct ranks ranks = {HELD * processes, HELD * process, HELD, comms, NULL};
  int count;
  OK(collrsGroupStart());
  for (int i = 0; i < HELD; i++) OK(collrsCommInitRank(&comms[i], ranks.size, id, ranks.rank + i));
  CHECK(comms[0] != NULL);
  REFUSED(collrsCommCount(comms[0], &count), "in progress");
  OK(collrsGroupEnd());
  check_every_kind(&ranks, 1000);

  OK(collrsGroupStart());
  for (int i = 0; i < HELD; i++) OK(collrsCommFinalize(comms[i]));
  OK(collrsGroupEnd());
  REFUSED(collrsCommFinalize(comms[0]), "finalize");
  OK(collrsGroupStart());
  OK(collrsCommAbort(comms[0]));
  for (int i = 1; i < HELD; i++) OK(collrsCommDestroy(comms[i]));
  OK(collrsCommCount(comms[1], &count));
  OK(collrsGroupEnd());
  for (int i = 0; i < HELD; i++) REFUSED(collrsCommCount(comms[i], &count), "destroyed");
}

TEST(group_of_inits_and_of_endings) {
  run_processes(1, several_ranks_each);
  run_processes(2, several_ranks_each);
}

TEST(group_refuses_init_with_communication) {
  collrsComm_t old, new;
  collrsUniqueId id;
  OK(collrsCommInitAll(&old, 1, NULL));
  OK(collrsGetUniqueId(&id));
  OK(collrsGroupStart());
  OK(collrsCommInitRank(&new, 1, id, 0));
  OK(collrsBarrier(old, NULL));
  FAILS(collrsGroupEnd(), collrsInvalidUsage, "init");
  RETURNS(settle(new), collrsInvalidUsage);
  OK(collrsCommDestroy(new));
  check_usable(old);
  OK(collrsCommDestroy(old));
}

TEST(group_refuses_blocking_with_non_blocking) {
  collrsConfig_t config = COLLRS_CONFIG_INITIALIZER;
  config.blocking = 0;
  collrsComm_t blocking, polled;
  collrsUniqueId id;
  OK(collrsCommInitAll(&blocking, 1, NULL));
  OK(collrsGetUniqueId(&id));
  OK(collrsGroupStart());
  OK(collrsCommInitRankConfig(&polled, 1, id, 0, &config));
  RETURNS(collrsGroupEnd(), collrsInProgress);
  OK(settle(polled));
  OK(collrsGroupStart());
  OK(collrsBarrier(blocking, NULL));
  REFUSED(collrsBarrier(polled, NULL), "non-blocking");
  REFUSED(collrsGroupEnd(), "non-blocking");
  OK(collrsCommDestroy(blocking));
  OK(collrsCommDestroy(polled));
}

TEST(group_with_an_aborted_communicator_fails) {
  collrsComm_t comms[2];
  int value = 1;
  OK(collrsCommInitAll(comms, 2, NULL));
  OK(collrsGroupStart());
  OK(add_up(&value, comms[0]));
  OK(collrsCommAbort(comms[0]));
  OK(collrsCommDestroy(comms[1]));
  FAILS(collrsGroupEnd(), collrsInvalidUsage, "abort");
  REFUSED(collrsCommDestroy(comms[1]), "destroyed");
}

static collrsComm_t left_over[2];

static void finish_at_exit(void) {
  int values[2] = {1, 2};
  OK(collrsGroupStart());
  for (int i = 0; i < 2; i++) OK(add_up(&values[i], left_over[i]));
  for (int i = 0; i < 2; i++) OK(collrsCommDestroy(left_over[i]));
  OK(collrsGroupEnd());
  CHECK(values[0] == 3 && values[1] == 3);
}

TEST(group_works_in_an_exit_handler) {
  OK(collrsCommInitAll(left_over, 2, NULL));
  check_every_kind(&(struct ranks){2, 0, 2, left_over, NULL}, 1);
  atexit(finish_at_exit);
}
