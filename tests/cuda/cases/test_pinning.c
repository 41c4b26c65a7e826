/* Pinning and unpinning memory can wait for every GPU of the process. So no rank may do either while
 * another's stream waits for it. */
#include "trial.h"

#include <stdlib.h>

static void small_pool(void) {
  setenv("COLLRS_STAGING_SIZE", "64K", 1);
  setenv("FAKE_CUDA_ALLOCATION_DRAINS", "1", 1);
}

/* One rank's stream already waits in the call when the others find their pools too small. */
static void one_rank_ahead(struct team *team) {
  struct member *own = &team->own;
  for (enum kind kind = 0; kind < KIND_COUNT; kind++) {
    struct call call = {kind, collrsInt32, collrsSum, 17001 + 3000 * kind, 1, kind % 2};
    struct trial trial = new_trial(team, own->rank, call, DEVICE, DEVICE, 0);
    assemble();
    if (own->rank != 0) assemble();
    enqueue_trial(&trial, own->comm, own->stream);
    if (own->rank == 0) assemble();
    finish_trials(team, &trial);
    assemble();
  }
}

TEST(per_gpu_pool_grows) {
  small_pool();
  run_teams(per_gpu, (const int[]){2, 3, 2, 0}, one_rank_ahead);
}

/* Only the receiver needs more room, for several buffers, and it captures the call. */
static void late_capture(struct team *team) {
  enum { COUNT = 9001, PARTS = 5 };
  struct member *own = &team->own;
  int32_t *parts[PARTS];
  CUgraphExec graph = NULL;
  for (int i = 0; i < PARTS; i++) parts[i] = new_series(COUNT, own->rank ? -1 : i);
  assemble();
  if (own->rank == 0) {
    OK(collrsBarrier(own->comm, own->stream));
    assemble();
    for (int i = 0; i < 2 * PARTS; i++)
      OK(collrsSend(parts[i < PARTS ? 0 : i - PARTS], COUNT, collrsInt32, 1, own->comm,
                    own->stream));
  } else {
    assemble();
    CU(cuStreamBeginCapture_v2(own->stream, CU_STREAM_CAPTURE_MODE_THREAD_LOCAL));
    OK(collrsGroupStart());
    for (int i = 0; i < PARTS; i++)
      OK(collrsRecv(parts[i], COUNT, collrsInt32, 0, own->comm, own->stream));
    OK(collrsGroupEnd());
    graph = end_capture(own->stream);
    OK(collrsBarrier(own->comm, own->stream));
    for (int i = 0; i < 2; i++) CU(cuGraphLaunch(graph, own->stream));
    CU(cuGraphExecDestroy(graph));
  }
  FINISH(own->stream);
  for (int i = 0; i < PARTS; i++) expect_series(parts[i], COUNT, i);
  assemble();
}

TEST(per_gpu_pool_grows_in_a_capture) {
  small_pool();
  run_teams(per_gpu, (const int[]){2, 2, 2, 0}, late_capture);
}

/* Each rank uses a communicator the moment that it has it, or has destroyed another. */
static void short_lives(struct team *team) {
  struct member *own = &team->own;
  int32_t *data = new_series(10, own->rank);
  assemble();
  for (int round = 0; round < 8; round++) {
    collrsComm_t child;
    OK(collrsCommSplit(own->comm, 0, 0, &child, NULL));
    OK(collrsAllReduce(data, data, 10, collrsInt32, collrsMax, child, own->stream));
    if (own->rank == round % 2) sleep_ms(5);
    OK(collrsCommDestroy(child));
    OK(collrsAllReduce(data, data, 10, collrsInt32, collrsMax, own->comm, own->stream));
  }
  FINISH(own->stream);
  expect_series(data, 10, team->size - 1);
  assemble();
}

TEST(per_gpu_inits_and_destroys) {
  small_pool();
  run_teams(per_gpu, (const int[]){3, 2, 4, 0}, short_lives);
}

/* Rank 0 has no colour, or one of its own, and uses the parent the moment that its split returns. */
static void uneven_splits(struct team *team) {
  struct member *own = &team->own;
  int32_t *data = new_series(10, own->rank);
  assemble();
  for (int round = 0; round < 4; round++) {
    collrsComm_t child;
    int color = own->rank ? 1 : round % 2 ? 0 : COLLRS_SPLIT_NOCOLOR;
    OK(collrsCommSplit(own->comm, color, 0, &child, NULL));
    OK(collrsAllReduce(data, data, 10, collrsInt32, collrsMax, own->comm, own->stream));
    FINISH(own->stream);
    OK(collrsCommDestroy(child));
  }
  expect_series(data, 10, team->size - 1);
  assemble();
}

TEST(per_gpu_uneven_splits) {
  small_pool();
  run_teams(per_gpu, (const int[]){3, 2, 0}, uneven_splits);
}

/* The ranks take two communicators in opposite orders, which works while their streams have a
 * hardware queue each. The pool grows later, once nothing waits. */
static void crossed_communicators(struct team *team) {
  enum { COUNT = 50001 };
  struct member *own = &team->own;
  collrsComm_t comms[2] = {own->comm};
  CUstream other = new_stream();
  int32_t *small = new_series(1, own->rank), *large = new_series(COUNT, own->rank);
  int32_t *arrived = new_series(COUNT, -1);
  int peer = 1 - own->rank;
  OK(collrsCommSplit(own->comm, 0, 0, &comms[1], NULL));
  long long pinned = driver_counter("live.registered");
  OK(collrsRecv(small, 1, collrsInt32, peer, comms[own->rank], other));
  OK(collrsGroupStart());
  OK(collrsSend(large, 1, collrsInt32, peer, comms[peer], own->stream));
  OK(collrsSend(large, COUNT, collrsInt32, peer, comms[peer], own->stream));
  OK(collrsGroupEnd());
  FINISH(other);
  OK(collrsRecv(arrived, COUNT, collrsInt32, peer, comms[own->rank], other));
  FINISH(own->stream);
  FINISH(other);
  expect_series(small, 1, peer);
  expect_series(arrived, COUNT, peer);
  for (int i = 0; i < 2; i++) {
    OK(collrsBcast(large, COUNT, collrsInt32, 1, comms[i], own->stream));
    FINISH(own->stream);
  }
  expect_series(large, COUNT, 1);
  CHECK(driver_counter("live.registered") >= pinned + 2 * 4 * COUNT);
  OK(collrsCommDestroy(comms[1]));
}

TEST(bridge_pool_grows_beside_another_communicator) {
  need_test_driver();
  setenv("COLLRS_STAGING_SIZE", "64K", 1);
  setenv("FAKE_CUDA_SCHEDULE", "random", 1);
  run_team(bridge, 2, crossed_communicators);
}

/* The stream of rank 1 is within its input when it is aborted. */
static void abort_without_room(struct team *team) {
  struct member *own = &team->own;
  struct trial trial = new_allreduce(team, own->rank, 500000, 0);
  assemble();
  if (own->rank == 0) OK(collrsRecv(new_series(1, 0), 1, collrsInt32, 1, own->comm, own->stream));
  assemble();
  if (own->rank == 1) enqueue_trial(&trial, own->comm, own->stream);
  assemble();
  OK(collrsCommAbort(own->comm));
  own->comm = NULL;
  FINISH(own->stream);
}

TEST(per_gpu_abort_before_the_pool_grows) {
  small_pool();
  setenv("COLLRS_DEBUG", "off", 0);
  run_teams(per_gpu, (const int[]){2, 2, 2, 0}, abort_without_room);
}
