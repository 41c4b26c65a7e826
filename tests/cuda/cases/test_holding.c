/* After a fault, a communicator that was made under one of NCCL's names holds its streams until the
 * program acts. Any other lets them drain. Both log the fault. */
#include "log.h"
#include "trial.h"

enum ending { ABORT, DESTROY, REVOKE, SHRINK, RECOVER };
static enum ending ending;

/* The last rank never makes the call. Ranks in one context hear of that from the call itself. */
static void time_out(struct team *team, collrsComm_t comm) {
  struct trial trial = new_allreduce(team, team->own.rank, 1000, 0);
  assemble();
  if (team->own.rank == team->size - 1) return;
  OK(collrsCommSetTimeout(comm, 0.05));
  collrsResult_t result = issue_trial(&trial, comm, team->own.stream);
  RETURNS(result, team->arrangement == threads ? collrsTimeout : collrsSuccess);
  FAILS(await_error(comm), collrsTimeout, "rank 1");
  OK(collrsCommSetTimeout(comm, 0));
}

static void act(collrsComm_t *comm) {
  collrsComm_t next = NULL;
  if (ending == ABORT) OK(collrsCommAbort(*comm));
  if (ending == DESTROY) OK(collrsCommDestroy(*comm));
  if (ending == REVOKE) OK(collrsCommRevoke(*comm, COLLRS_REVOKE_DEFAULT));
  if (ending == SHRINK)
    OK(collrsCommShrink(*comm, (int[]){1}, 1, &next, NULL, COLLRS_SHRINK_DEFAULT));
  if (ending == RECOVER) OK(collrsCommRecover(*comm, &next, NULL, NULL, NULL));
  if (ending <= DESTROY) *comm = NULL;
  OK(collrsCommDestroy(next));
}

static void held_until_the_end(struct team *team) {
  struct member *own = &team->own;
  time_out(team, own->comm);
  if (own->rank == 0) {
    AWAIT(logged("holds its CUDA streams"));
    CHECK(stays_busy(own->stream));
  }
  assemble();
  if (own->rank == 0 || ending == RECOVER) act(&own->comm);
  FINISH(own->stream);
  if (own->rank == 0) CHECK(logged("rank 1") == 1);
  assemble();
}

static void every_ending(enum arrangement arrangement) {
  keep_logs();
  nccl_names = true;
  for (ending = ABORT; ending <= RECOVER; ending++) run_team(arrangement, 2, held_until_the_end);
}

TEST(bridge_holds_after_a_fault) { every_ending(bridge); }
TEST(direct_holds_after_a_fault) { every_ending(direct); }
TEST(threads_holds_after_a_fault) { every_ending(threads); }

static void drained(struct team *team) {
  time_out(team, team->own.comm);
  FINISH(team->own.stream);
  if (team->own.rank == 0) CHECK(logged("rank 1") == 1 && logged("garbage") == 1);
  assemble();
}

TEST(bridge_logs_a_fault) { keep_logs(), run_team(bridge, 2, drained); }
TEST(direct_logs_a_fault) { keep_logs(), run_team(direct, 2, drained); }
TEST(threads_logs_a_fault) { keep_logs(), run_team(threads, 2, drained); }

/* A split holds as its parent would. Neither its finalize nor its parent's end waits for the held
 * stream, or lets it go. */
static void held_by_a_child(struct team *team) {
  struct member *own = &team->own;
  collrsComm_t child;
  OK(collrsCommSplit(own->comm, 0, 0, &child, NULL));
  time_out(team, child);
  if (own->rank == 0) {
    (void)collrsCommFinalize(child);
    OK(collrsCommDestroy(own->comm));
    own->comm = NULL;
    CHECK(stays_busy(own->stream));
  }
  assemble();
  OK(collrsCommAbort(child));
  FINISH(own->stream);
}

TEST(bridge_child_holds) {
  keep_logs();
  nccl_names = true;
  run_team(bridge, 2, held_by_a_child);
}

/* A shrink leaves a working parent as it is, so that still holds a replay when its peer dies. */
static void replay_without_its_peer(struct team *team) {
  struct member *own = &team->own;
  struct trial trial = new_allreduce(team, own->rank, 1000, 0);
  if (own->rank == 0) ending = SHRINK, act(&own->comm);
  CU(cuStreamBeginCapture_v2(own->stream, CU_STREAM_CAPTURE_MODE_GLOBAL));
  enqueue_trial(&trial, own->comm, own->stream);
  CUgraphExec graph = end_capture(own->stream);
  CU(cuGraphLaunch(graph, own->stream));
  finish_trials(team, &trial);
  assemble();
  if (own->rank == 1) die();
  CU(cuGraphLaunch(graph, own->stream));
  AWAIT(logged("rank 1"));
  CHECK(stays_busy(own->stream));
  OK(collrsCommAbort(own->comm));
  own->comm = NULL;
  FINISH(own->stream);
}

static void with_a_death(enum arrangement arrangement) {
  keep_logs();
  nccl_names = true;
  run_team(arrangement, 2, replay_without_its_peer);
}

TEST(bridge_holds_a_replay) { with_a_death(bridge); }
TEST(direct_holds_a_replay) { with_a_death(direct); }
