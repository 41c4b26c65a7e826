/* A stream that one communicator holds after a fault also holds up the process's other ones. Their
 * ends and their inits must not wait for it. */
#include "log.h"
#include "trial.h"

#include <nccl.h>
#include <stdlib.h>

static enum { GROUPED, SECOND_AHEAD, FIRST_UNHARMED } placing;

static void allreduce(int32_t *data, collrsComm_t comm, CUstream stream) {
  OK(collrsAllReduce(data, data, 10, collrsInt32, collrsMax, comm, stream));
}

/* Rank 2 dies once the others have a call of each communicator on their streams. */
static void hold_both(struct member *own, collrsComm_t first, collrsComm_t second, int32_t *data) {
  int32_t *other = new_series(10, 0);
  assemble();
  if (own->rank != 2) {
    if (placing == GROUPED) OK(collrsGroupStart());
    allreduce(other, second, own->stream);
    allreduce(data, first, own->stream);
    if (placing == GROUPED) OK(collrsGroupEnd());
  }
  assemble();
  if (own->rank == 2) die();
  AWAIT(logged("holds its CUDA streams") >= (placing == GROUPED ? 2 : 1));
}

static void destroy_in_turn(struct team *team) {
  struct member *own = &team->own;
  collrsComm_t first;
  int32_t *data = new_series(10, own->rank);
  OK(collrsCommSplit(own->comm, placing == FIRST_UNHARMED && own->rank == 2, 0, &first, NULL));
  hold_both(own, first, own->comm, data);
  OK(collrsCommDestroy(first));
  CHECK(stays_busy(own->stream));
  OK(collrsCommDestroy(own->comm));
  own->comm = NULL;
  FINISH(own->stream);
  if (placing != FIRST_UNHARMED) return;
  expect_series(data, 10, 1);
  /* The peer's call may still need this process. */
  ++*tally();
  AWAIT(*tally() == 2);
}

static void prepare(void) {
  keep_logs();
  nccl_names = true;
  setenv("FAKE_CUDA_ALLOCATION_DRAINS", "1", 1);
}

TEST(bridge_destroy_behind_a_hold) {
  prepare();
  for (placing = GROUPED; placing <= FIRST_UNHARMED; placing++) run_team(bridge, 3, destroy_in_turn);
}

static int inits;

/* The world is shrunk, or aborted and replaced, while its child holds the stream. */
static void init_beside_a_hold(struct team *team) {
  struct member *own = &team->own;
  collrsComm_t child, next = NULL;
  ncclComm_t spares[3];
  int32_t *data = new_series(10, 0), *later = new_series(10, own->rank);
  OK(collrsCommSplit(own->comm, 0, 0, &child, NULL));
  hold_both(own, own->comm, child, data);
  if (!inits) OK(collrsCommShrink(own->comm, (int[]){2}, 1, &next, NULL, COLLRS_SHRINK_DEFAULT));
  OK(collrsCommAbort(own->comm));
  own->comm = NULL;
  for (int i = 0; i < inits; i++) OK((int)ncclCommInitAll(spares + i, 1, (int[]){0}));
  /* The third finds no reserve left. */
  CHECK(logged("an init must wait") == (inits == 3));
  if (inits < 3) CHECK(stays_busy(own->stream));
  OK(collrsCommAbort(child));
  if (next) allreduce(later, next, own->stream);
  FINISH(own->stream);
  expect_series(later, 10, next ? 1 : own->rank);
  OK(collrsCommDestroy(next));
  for (int i = 0; i < inits; i++) OK((int)ncclCommDestroy(spares[i]));
}

TEST(bridge_init_beside_a_hold) {
  prepare();
  run_team(bridge, 3, init_beside_a_hold);
  for (inits = 1; inits <= 3; inits += 2) run_team(bridge, 3, init_beside_a_hold);
}

TEST(direct_shrink_beside_a_hold) { prepare(), run_team(direct, 3, init_beside_a_hold); }
