/* Making and ending communicators that take device memory, and the calls that they refuse. */
#include "trial.h"

static void expect_device(collrsComm_t comm, int expected) {
  collrsCommProperties_t properties = COLLRS_COMM_PROPERTIES_INITIALIZER;
  int device;
  OK(collrsCommCuDevice(comm, &device));
  OK(collrsCommQueryProperties(comm, &properties));
  CHECK(device == expected && properties.cudaDev == expected);
}

static void expect_maximum(collrsComm_t comm, CUstream stream) {
  int rank, size;
  OK(collrsCommUserRank(comm, &rank));
  OK(collrsCommCount(comm, &size));
  int32_t *data = new_series(100, rank);
  OK(collrsAllReduce(data, data, 100, collrsInt32, collrsMax, comm, stream));
  FINISH(stream);
  expect_series(data, 100, size - 1);
}

/* A background init takes its caller's device, and later communicators their parent's. */
static void lineage(int rank, int size) {
  collrsComm_t world, half, grown;
  collrsConfig_t config = COLLRS_CONFIG_INITIALIZER;
  config.blocking = 0;
  use_device(1);
  RETURNS(collrsCommInitRankConfig(&world, size, share_id(rank), rank, &config), collrsInProgress);
  use_device(0);
  OK(settle(world));
  expect_device(world, 1);
  config.blocking = 1;
  RETURNS(collrsCommSplit(world, rank, 0, &half, &config), collrsInProgress);
  OK(settle(world));
  expect_device(half, 1);

  collrsUniqueId id;
  if (rank == 0) OK(collrsCommGetUniqueId(half, &id));
  OK(collrsBcast(&id, sizeof id, collrsUint8, 0, world, NULL));
  OK(collrsCommGrow(rank ? NULL : half, size, &id, rank ? rank : -1, &grown, NULL));
  expect_device(grown, 1 - rank);
  use_device(1 - rank);
  expect_maximum(grown, new_stream());
  meet();
}

TEST(bridge_lineage) {
  need_devices(2);
  run_processes(2, lineage);
}

/* A finalize completes what is queued. It refuses calls, but a graph still works. */
static void finalize(struct team *team) {
  struct member *own = &team->own;
  int32_t *data = new_series(100, own->rank), *pinned;
  CU(cuMemHostAlloc((void **)&pinned, sizeof *pinned, 0));
  *pinned = own->rank;
  CU(cuStreamBeginCapture_v2(own->stream, CU_STREAM_CAPTURE_MODE_GLOBAL));
  OK(collrsBcast(pinned, 1, collrsInt32, 0, own->comm, own->stream));
  CUgraphExec graph = end_capture(own->stream);
  if (own->rank == 1) sleep_ms(30);
  OK(collrsAllReduce(data, data, 100, collrsInt32, collrsMax, own->comm, own->stream));
  OK(collrsCommFinalize(own->comm));
  expect_series(data, 100, 1);
  FAILS(collrsBcast(data, 1, collrsInt32, 0, own->comm, own->stream), collrsInvalidUsage, "final");
  CU(cuGraphLaunch(graph, own->stream));
  FINISH(own->stream);
  assemble();
  CHECK(*pinned == 0);
}

TEAM_TEST(bridge, finalize, 2, 2, 2)

/* Rank 2 lives, but never makes the call that the others' streams wait in. */
static void shrink_past_a_hang(struct team *team) {
  struct member *own = &team->own;
  if (own->rank != 2) {
    int32_t *data = new_series(100, 0);
    collrsComm_t smaller;
    OK(collrsAllReduce(data, data, 100, collrsInt32, collrsSum, own->comm, own->stream));
    assemble();
    OK(collrsCommShrink(own->comm, (int[]){2}, 1, &smaller, NULL, COLLRS_SHRINK_ABORT));
    expect_maximum(smaller, own->stream);
    OK(collrsCommDestroy(smaller));
  } else {
    assemble();
  }
  assemble();
}

TEAM_TEST(bridge, shrink_past_a_hang, 3, 3, 3)

static void refusals(struct team *team) {
  struct member *own = &team->own;
  int32_t *data = new_series(10, 0);
  collrsRequest_t request;
  collrsBlobs_t blobs;
  collrsRedOp_t op;
  OK(collrsGroupStart());
  OK(collrsBcast(data, 10, collrsInt32, 0, own->comm, own->stream));
  FAILS(collrsGroupEndAsync(&request), collrsInvalidUsage, "stream order");
  OK(collrsGroupStart());
  OK(collrsBcast(data, 10, collrsInt32, 0, own->comm, own->stream));
  OK(collrsAllGatherBytes("text", 4, &blobs, own->comm, NULL));
  FAILS(collrsGroupEnd(), collrsInvalidUsage, "share a group");
  REFUSED(collrsRecvTagged(data, 1, collrsInt32, 1 - own->rank, 0, data + 1, own->comm, NULL),
          "source");
  REFUSED(collrsRedOpCreatePreMulSum(&op, data, collrsInt32, collrsScalarHostImmediate, own->comm),
          "scalar");
  try_allreduce(team);
}

TEAM_TEST(bridge, refusals, 2)

TEST(bridge_partly_shared_context) {
  need_devices(2);
  use_device(0);
  collrsComm_t comms[3];
  REFUSED(collrsCommInitAll(comms, 1, (int[]){device_count()}), "no CUDA device");
  OK(collrsCommInitAll(comms, 3, (int[]){0, 1, 0}));
  FAILS(collrsBcast(new_series(1, 0), 1, collrsInt32, 0, comms[0], NULL), collrsInvalidUsage,
        "ranks 0 and 2 share a CUDA context");
  int32_t values[] = {7, 0, 0};
  OK(collrsGroupStart());
  for (int rank = 0; rank < 3; rank++)
    OK(collrsBcast(values + rank, 1, collrsInt32, 0, comms[rank], NULL));
  OK(collrsGroupEnd());
  CHECK(values[1] == 7 && values[2] == 7);
}

static CUgraphExec capture_a_call(struct member *own) {
  int32_t *data = new_series(10, 0);
  CU(cuStreamBeginCapture_v2(own->stream, CU_STREAM_CAPTURE_MODE_GLOBAL));
  OK(collrsBcast(data, 10, collrsInt32, 0, own->comm, own->stream));
  return end_capture(own->stream);
}

static void finalize_with_a_request(struct team *team) {
  struct member *own = &team->own;
  CUgraphExec graph = capture_a_call(own);
  int32_t value = 7 * own->rank;
  collrsRequest_t request;
  assemble();
  if (own->rank == 1) sleep_ms(300);
  OK(collrsGroupStart());
  OK(collrsBcast(&value, 1, collrsInt32, 1, own->comm, NULL));
  OK(collrsGroupEndAsync(&request));
  OK(collrsCommFinalize(own->comm));
  CHECK(value == 7);
  OK(collrsRequestFree(request));
  CU(cuGraphExecDestroy(graph));
}

TEAM_TEST(bridge, finalize_with_a_request, 2)

/* Rank 2 has no handle left to vote with, so it must leave although its graph lives. */
static void recover_past_an_idle_graph(struct team *team) {
  struct member *own = &team->own;
  CUgraphExec graph = capture_a_call(own);
  if (own->rank == 2) OK(collrsCommDestroy(own->comm)), own->comm = NULL;
  assemble();
  if (own->rank != 2) {
    collrsComm_t next;
    int size;
    OK(collrsCommRecover(own->comm, &next, NULL, NULL, NULL));
    OK(collrsCommCount(next, &size));
    CHECK(size == 2);
    expect_maximum(next, own->stream);
    OK(collrsCommDestroy(next));
  }
  assemble();
  CU(cuGraphExecDestroy(graph));
}

TEAM_TEST(bridge, recover_past_an_idle_graph, 3)
