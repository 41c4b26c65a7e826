/* Green contexts, which are shares of a device's primary context. */
#include "trial.h"

static CUcontext context_of(CUgreenCtx green) {
  CUcontext context;
  CU(cuCtxFromGreenCtx(&context, green));
  return context;
}

/* A stream that is made in one, and then its default stream. */
static void green_streams(struct team *team) {
  struct member *own = &team->own;
  struct trial trial = new_allreduce(team, own->rank, 300001, 0);
  CUgreenCtx green = new_green_context();
  CUstream stream;
  CUcontext current;
  CU(cuGreenCtxStreamCreate(&stream, green, CU_STREAM_NON_BLOCKING, 0));
  for (int turn = 0; turn < 3; turn++) {
    if (turn == 1) CU(cuCtxSetCurrent(context_of(green)));
    enqueue_trial(&trial, own->comm, turn < 2 ? stream : NULL);
    FINISH(turn < 2 ? stream : NULL);
    verify_trial(&trial);
  }
  CU(cuCtxGetCurrent(&current));
  CHECK(current == context_of(green));
}

TEAM_TEST(bridge, green_streams, 2, 1, 2)
TEAM_TEST(direct, green_streams, 2)
TEAM_TEST(threads, green_streams, 2, 3, 2)

/* The rank is then in the primary context, and outlives the green one. */
static void init_in_a_green_context(struct team *team) {
  struct member *own = &team->own;
  collrsUniqueId id;
  if (own->rank == 0) OK(collrsGetUniqueId(&id));
  OK(collrsBcast(&id, sizeof id, collrsUint8, 0, own->comm, NULL));
  OK(collrsCommDestroy(own->comm));
  CUgreenCtx green = new_green_context();
  CU(cuCtxSetCurrent(context_of(green)));
  OK(collrsCommInitRank(&own->comm, team->size, id, own->rank));
  CU(cuCtxSetCurrent(own->context));
  CU(cuGreenCtxDestroy(green));
  try_allreduce(team);
}

TEAM_TEST(bridge, init_in_a_green_context, 2)
TEAM_TEST(threads, init_in_a_green_context, 2)

static void foreign_green_stream(struct team *team) {
  struct member *own = &team->own;
  CUstream stream;
  use_device(1);
  CU(cuGreenCtxStreamCreate(&stream, new_green_context(), CU_STREAM_NON_BLOCKING, 0));
  CU(cuCtxSetCurrent(own->context));
  REFUSED(collrsBcast(new_series(1, 0), 1, collrsInt32, 0, own->comm, stream), "another CUDA");
  try_allreduce(team);
}

TEST(bridge_foreign_green_stream) {
  need_devices(2);
  run_team(bridge, 2, foreign_green_stream);
}
