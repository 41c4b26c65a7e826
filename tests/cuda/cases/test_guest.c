/* When collrs uses CUDA, what it allocates, what it counts, and what it refuses. */
#include "stats.h"
#include "trial.h"

#include <dlfcn.h>
#include <nccl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

static unsigned memory_type(void *pointer) {
  unsigned type = 0;
  CU(cuPointerGetAttributes(1, (int[]){CU_POINTER_ATTRIBUTE_MEMORY_TYPE}, (void *[]){&type},
                            ADDRESS(pointer)));
  return type;
}

static collrsComm_t world_of_one(void) {
  collrsUniqueId id;
  collrsComm_t comm;
  OK(collrsGetUniqueId(&id));
  OK(collrsCommInitRank(&comm, 1, id, 0));
  return comm;
}

static void check_sum(collrsComm_t comm, int32_t *data, collrsResult_t wanted) {
  FAILS(collrsAllReduce(data, data, 10, collrsInt32, collrsSum, comm, NULL), wanted,
        wanted ? "CUDA was not initialised" : "");
}

static void stays_on_the_host(struct ranks *ranks) {
  void *memory;
  OK(collrsMemAlloc(&memory, 100));
  *(volatile char *)memory = 1;
  OK(collrsMemFree(memory));
  check_usable(ranks->comm);
  CHECK(!dlopen("libcuda.so.1", RTLD_NOW | RTLD_NOLOAD));
}

TEST(bridge_host_programs_never_load_cuda) {
  need_devices(1);
  run_ranks(PROCESSES, 2, stays_on_the_host);
}

TEST(bridge_loaded_driver_stays_uninitialised) {
  int count;
  load_driver();
  check_usable(world_of_one());
  CU_GIVES(cuDeviceGetCount(&count), CUDA_ERROR_NOT_INITIALIZED);
}

/* The first call looks for the driver before it is there, and the second before it has started. */
TEST(bridge_device_memory_on_a_host_communicator) {
  need_devices(1);
  collrsComm_t comm = world_of_one();
  static int32_t host[3][2048];
  OK(collrsAllReduce(host[0], host[0], 1, collrsInt32, collrsSum, comm, NULL));
  load_driver();
  OK(collrsAllReduce(host[1], host[1], 2, collrsInt32, collrsSum, comm, NULL));
  use_device(0);
  int32_t *data = new_series(10, 0);
  collrsBlobs_t blobs;
  collrsRedOp_t op;
  const char *why = "CUDA was not initialised";
  REFUSED(collrsAllReduce(data, host[2], 10, collrsInt32, collrsSum, comm, NULL), why);
  REFUSED(collrsAllReduce(host[2], data, 10, collrsInt32, collrsSum, comm, NULL), "recvbuff");
  REFUSED(collrsAllGatherBytes(data, 40, &blobs, comm, NULL), why);
  REFUSED(collrsRedOpCreatePreMulSum(&op, data, collrsInt32, collrsScalarDevice, comm), why);
  OK(collrsGroupStart());
  REFUSED(collrsSend(data, 10, collrsInt32, 0, comm, NULL), why);
  REFUSED(collrsRecv(data, 10, collrsInt32, 0, comm, NULL), why);
  REFUSED(collrsGroupEnd(), why);
  OK(collrsAllReduce(data, data, 0, collrsInt32, collrsSum, comm, NULL));

  long long calls = driver_counter("library.calls");
  OK(collrsAllReduce(host[2], host[2], 11, collrsInt32, collrsSum, comm, NULL));
  CHECK(driver_counter("library.calls") == calls);
  check_usable(comm);
}

/* The call is one that the communicator has made before, on host memory. */
static void repeated_call(int rank, int size) {
  collrsComm_t comm;
  int32_t host[10] = {0};
  OK(collrsCommInitRank(&comm, size, share_id(rank), rank));
  for (int i = 0; i < 3; i++) check_sum(comm, host, collrsSuccess);
  use_device(0);
  int32_t *data = new_series(10, 0);
  check_sum(comm, host, collrsSuccess);
  check_sum(comm, data, collrsInvalidArgument);
  check_usable(comm);
}

TEST(bridge_device_memory_in_a_repeated_call) {
  need_devices(1);
  run_processes(1, repeated_call);
  run_processes(2, repeated_call);
}

/* The driver puts device memory where a host buffer was: one from before CUDA, and one from after. */
TEST(bridge_device_memory_at_a_host_address) {
  need_test_driver();
  setenv("FAKE_CUDA_START", "1", 0);
  collrsComm_t comm = world_of_one();
  int32_t *pages[2];
  for (int i = 0; i < 2; i++) {
    pages[i] = shared_memory(4096);
    check_sum(comm, pages[i], collrsSuccess);
    use_device(0);
    CHECK(munmap(pages[i], 4096) == 0);
    allocate_at(pages[i], 4096);
    check_sum(comm, pages[i], collrsInvalidArgument);
  }
}

/* The host can read pinned and managed memory, but must let the stream fill it first. That holds
 * for a repeated call too. */
TEST(bridge_stream_on_a_host_communicator) {
  need_devices(1);
  setenv("FAKE_CUDA_SCHEDULE", "late", 1);
  collrsComm_t comm = world_of_one();
  use_device(0);
  CUstream stream = new_stream();
  int32_t earlier[2][10] = {0};
  OK(collrsAllReduce(earlier[0], earlier[1], 10, collrsInt32, collrsSum, comm, NULL));
  CUdeviceptr inputs[2], series = ADDRESS(new_series(12, 5));
  CU(cuMemHostAlloc((void **)&inputs[0], 40, 0));
  CU(cuMemAllocManaged(&inputs[1], 40, CU_MEM_ATTACH_GLOBAL));
  for (int turn = 0; turn < 3; turn++) {
    int32_t output[10], *input = (int32_t *)inputs[turn > 0];
    if (turn == 2) stream = NULL;
    CU(cuMemcpyAsync(ADDRESS(input), series + 4 * turn, 40, stream));
    OK(collrsAllReduce(input, output, 10, collrsInt32, collrsSum, comm, stream));
    for (int i = 0; i < 10; i++) CHECK(output[i] == 5 + turn + i);
  }
}

/* A toolkit's `stubs` directory has a libcuda.so, and comes first on the search path. */
TEST(bridge_stub_before_the_driver) {
  need_test_driver();
  char path[4096];
  const char *driver = getenv("LD_LIBRARY_PATH");
  CHECK(driver);
  snprintf(path, sizeof path, "%.*s/stubs/libcuda.so", (int)strcspn(driver, ":"), driver);
  CHECK(access(path, R_OK) == 0);
  sprintf(strrchr(path, '/'), ":%.2000s", driver);
  setenv("LD_LIBRARY_PATH", path, 1);
  execl("/proc/self/exe", "run", "bridge_nccl_names_initialise_cuda", (char *)NULL);
  FAIL("cannot run this program again");
}

/* With no peer, nothing need go through the host. */
static void copies_on_the_device(struct team *team) {
  enum { COUNT = 2000001 };
  struct member *own = &team->own;
  int32_t *data[6] = {new_series(COUNT, 7)};
  for (int i = 1; i < 6; i++) data[i] = new_series(COUNT, -1);
  long long through_host = driver_counter("bytes.dtoh") + driver_counter("bytes.htod");
  long long pinned = driver_counter("live.registered");
  OK(collrsAllReduce(data[0], data[0], COUNT, collrsInt32, collrsSum, own->comm, own->stream));
  OK(collrsAllReduce(data[0], data[1], COUNT, collrsInt32, collrsAvg, own->comm, own->stream));
  OK(collrsAllGather(data[1], data[2], COUNT, collrsInt32, own->comm, own->stream));
  OK(collrsAlltoAllV(data[2], (size_t[]){COUNT - 3}, (size_t[]){3}, data[3], (size_t[]){COUNT - 3},
                     (size_t[]){0}, collrsInt32, own->comm, own->stream));
  int source = -1;
  OK(collrsGroupStart());
  OK(collrsSend(data[2], COUNT, collrsInt32, 0, own->comm, own->stream));
  OK(collrsRecvTagged(data[4], COUNT, collrsInt32, 0, 0, &source, own->comm, own->stream));
  OK(collrsBroadcast(data[2], data[5], COUNT, collrsInt32, 0, own->comm, own->stream));
  OK(collrsGroupEnd());
  FINISH(own->stream);
  CHECK(driver_counter("bytes.dtoh") + driver_counter("bytes.htod") == through_host);
  CHECK(driver_counter("live.registered") == pinned && source == 0);
  expect_series(data[3], COUNT - 3, 10);
  for (int i = 4; i < 6; i++) expect_series(data[i], COUNT, 7);
  unsigned long long completed;
  OK(collrsCommGetCompleted(own->comm, &completed));
  CHECK(completed == 5);
  EXPECT(statistic(own->comm, "allreduce-calls"), 2, 8 * COUNT, 4 * COUNT);
}

TEAM_TEST(bridge, copies_on_the_device, 1)

TEST(bridge_nccl_names_initialise_cuda) {
  need_devices(1);
  ncclUniqueId id;
  ncclComm_t comm;
  void *memory;
  CHECK(ncclGetUniqueId(&id) == ncclSuccess && ncclCommInitRank(&comm, 1, id, 0) == ncclSuccess);
  CHECK(ncclMemAlloc(&memory, 400) == ncclSuccess);
  use_device(0);
  CHECK(memory_type(memory) == CU_MEMORYTYPE_DEVICE);
  CHECK(ncclAllReduce(new_series(100, 5), memory, 100, ncclInt32, ncclSum, comm, NULL) ==
        ncclSuccess);
  expect_series(memory, 100, 5);
  CHECK(ncclMemFree(memory) == ncclSuccess && ncclCommDestroy(comm) == ncclSuccess);
}

static void allocation(struct team *team) {
  struct member *own = &team->own;
  void *memory;
  int device, current, owner;
  OK(collrsMemAlloc(&memory, 4000));
  CHECK(memory_type(memory) == CU_MEMORYTYPE_DEVICE && ADDRESS(memory) % 256 == 0);
  CU(cuCtxGetDevice(&current));
  CU(cuPointerGetAttribute(&owner, CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL, ADDRESS(memory)));
  OK(collrsCommCuDevice(own->comm, &device));
  CHECK(device == current && owner == current);
  OK(collrsBroadcast(new_series(1000, own->rank), memory, 1000, collrsInt32, 1, own->comm,
                     own->stream));
  FINISH(own->stream);
  expect_series(memory, 1000, 1);
  OK(collrsMemFree(memory));
  CHECK(memory_type(memory) == 0);
  RETURNS(collrsMemFree(memory), collrsInvalidArgument);
}

TEAM_TEST(bridge, allocation, 3)

/* A replay counts as the call that it repeats, and a capture as nothing. */
static void statistics(struct team *team) {
  struct member *own = &team->own;
  struct trial trial = new_allreduce(team, own->rank, 1000, 0);
  CUgraphExec graph = NULL;
  if (team->arrangement != threads) {
    CU(cuStreamBeginCapture_v2(own->stream, CU_STREAM_CAPTURE_MODE_GLOBAL));
    enqueue_trial(&trial, own->comm, own->stream);
    graph = end_capture(own->stream);
  }
  for (int round = 0; round < 3; round++) {
    if (graph && round) CU(cuGraphLaunch(graph, own->stream));
    else enqueue_trial(&trial, own->comm, own->stream);
    finish_trials(team, &trial);
  }
  AWAIT(totals(own->comm).calls >= 3);
  EXPECT(statistic(own->comm, "allreduce-calls"), 3, 12000, 4000);
  collrsStats_t seen = totals(own->comm);
  CHECK(seen.bytesSent == 12000 && seen.bytesReceived == 12000);
  CHECK(statistic(own->comm, "peer-%d-payload-send", 1 - own->rank).value == 12000);
  CHECK(seen.shmBytesSent == (team->arrangement == bridge ? 12000 : 0));
  bool is_tcp = team->arrangement == tcp && !strcmp(getenv("COLLRS_TRANSPORT"), "tcp");
  CHECK(seen.tcpBytesSent == (is_tcp ? 12000 : 0));
}

TEAM_TEST(bridge, statistics, 2)
TEAM_TEST(tcp, statistics, 2)
TEAM_TEST(direct, statistics, 2)
TEAM_TEST(threads, statistics, 2)

static const char *const RESOURCES[] = {"live.device",  "live.pinned",  "live.registered",
                                        "live.mapped",  "live.streams", "live.events",
                                        "live.modules", "live.handles", "live.retains"};

static void nothing_left(struct team *team) {
  struct member *own = &team->own;
  try_every_kind(team, 3001, DEVICE);
  assemble();
  OK(collrsCommDestroy(own->comm));
  own->comm = NULL;
  CU(cuStreamDestroy_v2(own->stream));
  assemble();
  for (size_t i = 0; i < LENGTH(RESOURCES); i++) {
    /* Each rank has retained its context. */
    int expected = i < LENGTH(RESOURCES) - 1 ? 0 : team->arrangement == threads ? team->size : 1;
    if (driver_counter(RESOURCES[i]) != expected)
      FAIL("%s is %lld", RESOURCES[i], driver_counter(RESOURCES[i]));
  }
}

static void leaves_nothing(enum arrangement arrangement) {
  need_test_driver();
  run_team(arrangement, 2, nothing_left);
}

TEST(bridge_leaves_nothing) { leaves_nothing(bridge); }
TEST(direct_leaves_nothing) { leaves_nothing(direct); }
TEST(threads_leaves_nothing) { leaves_nothing(threads); }

static void wrong_device(struct team *team) {
  struct member *own = &team->own;
  use_device(1);
  int32_t *foreign = new_series(10, 0);
  CUstream foreign_stream = new_stream();
  CU(cuCtxSetCurrent(own->context));
  int32_t *data = new_series(10, 0);
  collrsComm_t comm = own->comm;
  REFUSED(collrsAllReduce(foreign, data, 10, collrsInt32, collrsSum, comm, own->stream),
          "device 1");
  REFUSED(collrsAllReduce(data, foreign, 10, collrsInt32, collrsSum, comm, own->stream),
          "device 1");
  REFUSED(collrsSend(foreign, 10, collrsInt32, 1 - own->rank, comm, own->stream), "device 1");
  REFUSED(collrsAllReduce(data, data, 10, collrsInt32, collrsSum, comm, foreign_stream), "stream");
  try_allreduce(team);
}

TEST(bridge_wrong_device) {
  need_devices(2);
  run_team(bridge, 2, wrong_device);
}

TEST(direct_wrong_device) {
  need_devices(2);
  run_team(direct, 2, wrong_device);
}

TEST(threads_wrong_device) {
  need_devices(2);
  run_team(threads, 2, wrong_device);
}

static void host_only_calls(struct team *team) {
  struct member *own = &team->own;
  int32_t *data = new_series(10, 0);
  collrsBlobs_t blobs;
  REFUSED(collrsAllGatherBytes(data, 40, &blobs, own->comm, own->stream), "host memory");
  float pageable[10];
  CU(cuStreamBeginCapture_v2(own->stream, CU_STREAM_CAPTURE_MODE_GLOBAL));
  FAILS(collrsAllReduce(data, pageable, 10, collrsInt32, collrsSum, own->comm, own->stream),
        collrsInvalidUsage, "captur");
  end_capture(own->stream);
  try_allreduce(team);
}

TEAM_TEST(bridge, host_only_calls, 2)

static const char *flaw;

/* The host's calls still work. */
static void unfit_driver(struct team *team) {
  struct member *own = &team->own;
  int32_t *data = new_series(10, 0);
  FAILS(collrsBcast(data, 10, collrsInt32, 0, own->comm, own->stream), collrsUnhandledCudaError,
        flaw);
  check_usable(own->comm);
}

TEST(bridge_unfit_driver) {
  need_test_driver();
  setenv("FAKE_CUDA_VERSION", "11080", 1);
  flaw = "CUDA 11.8, is too old";
  run_team(bridge, 2, unfit_driver);
  unsetenv("FAKE_CUDA_VERSION");
  setenv("FAKE_CUDA_ATTRIBUTES", "122=0", 1);
  flaw = "stream memory operations";
  run_team(bridge, 2, unfit_driver);
}

static void beyond_the_limit(struct team *team) {
  struct member *own = &team->own;
  int32_t *data = new_series(2 << 20, 0);
  CHECK(collrsAllReduce(data, data, 2 << 20, collrsInt32, collrsSum, own->comm, own->stream));
  CHECK(strstr(collrsGetLastError(NULL), "COLLRS_CUDA_PINNED_LIMIT"));
  try_allreduce(team);
}

TEST(bridge_pinned_limit) {
  setenv("COLLRS_CUDA_PINNED_LIMIT", "4M", 1);
  run_team(bridge, 2, beyond_the_limit);
}
