/* Versions, configs, operators, and a handle's life. */
#include "calls.h"

#include <pthread.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>

TEST(lifecycle_version_and_error_strings) {
  int version;
  CHECK(!strcmp(collrsGetLastError(NULL), ""));
  OK(collrsGetVersion(&version));
  CHECK(version == COLLRS_VERSION_CODE);
  for (int a = 0; a <= collrsNumResults; a++)
    for (int b = 0; b < a; b++) CHECK(strcmp(collrsGetErrorString(a), collrsGetErrorString(b)));
  CHECK(strstr(collrsGetErrorString(-5), "unknown"));
}

static void finalize(struct ranks *ranks) {
  check_usable(ranks->comm);
  OK(collrsCommFinalize(ranks->comm));
  OK(settle(ranks->comm));
  REFUSED(collrsCommFinalize(ranks->comm), "finalize");
  FAILS(collrsBarrier(ranks->comm, NULL), collrsInvalidUsage, "finalize");
}

TEST(lifecycle_finalize) {
  run_ranks(PROCESSES, 3, finalize);
  OK(collrsCommFinalize(NULL));
  OK(collrsCommDestroy(NULL));
  OK(collrsCommAbort(NULL));
}

static void any_stream(struct ranks *ranks) {
  int value = 2;
  OK(collrsAllReduce(&value, &value, 1, collrsInt32, collrsProd, ranks->comm, (void *)0x10));
  CHECK(value == 4);
}

TEST(lifecycle_any_stream_is_accepted) { run_ranks(PROCESSES, 2, any_stream); }

static void scalar_residence(struct ranks *ranks) {
  float scalar = 1, one = 1, sum;
  collrsRedOp_t early, late;
  OK(collrsRedOpCreatePreMulSum(&early, &scalar, collrsFloat, collrsScalarHostImmediate,
                                ranks->comm));
  OK(collrsRedOpCreatePreMulSum(&late, &scalar, collrsFloat, collrsScalarDevice, ranks->comm));
  scalar = 10 + ranks->rank;
  OK(collrsAllReduce(&one, &sum, 1, collrsFloat, early, ranks->comm, NULL));
  CHECK(sum == 2);
  OK(collrsAllReduce(&one, &sum, 1, collrsFloat, late, ranks->comm, NULL));
  CHECK(sum == 21);
}

TEST(lifecycle_scalar_residence) { run_ranks(THREADS, 2, scalar_residence); }

/* Makes a world of one from the first `bytes` of `config`, in memory of just that size. */
static collrsResult_t init_with(collrsConfig_t config, size_t bytes) {
  collrsUniqueId id;
  collrsComm_t comm;
  config.size = bytes;
  void *exact = calloc(bytes, 1);
  memcpy(exact, &config, bytes < sizeof config ? bytes : sizeof config);
  OK(collrsGetUniqueId(&id));
  collrsResult_t result = collrsCommInitRankConfig(&comm, 1, id, 0, exact);
  free(exact);
  if (comm) OK(settle(comm));
  OK(collrsCommDestroy(comm));
  return result;
}

TEST(lifecycle_config_of_any_version) {
  collrsConfig_t config = COLLRS_CONFIG_INITIALIZER;
  CHECK(sizeof config == 120 && offsetof(collrsConfig_t, commName) == 48);
  OK(init_with(config, sizeof config));
  config.blocking = 0;
  config.commName = (const char *)8;
  RETURNS(init_with(config, 24), collrsInProgress);
  OK(init_with(config, 16));
  REFUSED(init_with(config, 8), "config");
  config.version = 22600;
  RETURNS(init_with(config, sizeof config), collrsInProgress);
  config.version = 21300;
  OK(init_with(config, sizeof config));
  config.version = 30000;
  config.commName = "future";
  RETURNS(init_with(config, 400), collrsInProgress);
  config.blocking = 2;
  REFUSED(init_with(config, sizeof config), "blocking");
  config.magic = 0;
  REFUSED(init_with(config, sizeof config), "magic");
}

TEST(lifecycle_environment_overrides_blocking) {
  collrsConfig_t config = COLLRS_CONFIG_INITIALIZER;
  setenv("NCCL_COMM_BLOCKING", "0", 1);
  RETURNS(init_with(config, sizeof config), collrsInProgress);
  config.blocking = 0;
  setenv("NCCL_COMM_BLOCKING", "1", 1);
  OK(init_with(config, sizeof config));
}

static void without_blocking(int rank, int size) {
  collrsConfig_t config = COLLRS_CONFIG_INITIALIZER;
  config.blocking = 0;
  collrsUniqueId id = share_id(rank);
  collrsComm_t comm;
  if (rank != 0) meet();
  RETURNS(collrsCommInitRankConfig(&comm, size, id, rank, &config), collrsInProgress);
  if (rank == 0) {
    collrsResult_t state;
    OK(collrsCommGetAsyncError(comm, &state));
    CHECK(state == collrsInProgress);
    REFUSED(collrsCommCount(comm, &size), "in progress");
    REFUSED(collrsCommDestroy(comm), "in progress");
    meet();
  }
  OK(settle(comm));
  check_usable(comm);
  OK(collrsCommDestroy(comm));
}

TEST(lifecycle_init_without_blocking) { run_processes(3, without_blocking); }

static _Atomic(collrsComm_t) contested;
static atomic_bool finished;

static void *use_contested(void *communicates) {
  while (!finished) {
    collrsResult_t state;
    collrsComm_t comm = contested;
    state = communicates ? collrsBarrier(comm, NULL) : collrsCommGetAsyncError(comm, &state);
    CHECK(state == collrsSuccess || state == collrsInvalidArgument || state == collrsInvalidUsage);
  }
  return NULL;
}

TEST(lifecycle_handles_are_freed_while_in_use) {
  pthread_t caller, watcher;
  CHECK(pthread_create(&caller, NULL, use_contested, &watcher) == 0);
  CHECK(pthread_create(&watcher, NULL, use_contested, NULL) == 0);
  for (double start = seconds(); seconds() - start < 0.5;) {
    collrsComm_t comms[2];
    for (int i = 0; i < 2; i++) {
      OK(collrsCommInitAll(&comms[i], 1, NULL));
      contested = comms[i];
      sleep_ms(1);
      OK(i ? collrsCommAbort(comms[i]) : collrsCommDestroy(comms[i]));
    }
  }
  finished = true;
  pthread_join(caller, NULL);
  pthread_join(watcher, NULL);
}

static void cycle(bool by_abort) {
  collrsComm_t comms[3];
  OK(collrsCommInitAll(comms, 3, (int[]){0, 0, 5}));
  check_every_kind(&(struct ranks){3, 0, 3, comms, NULL}, 10);
  for (int i = 0; i < 3; i++)
    OK(by_abort ? collrsCommAbort(comms[i]) : collrsCommDestroy(comms[i]));
}

TEST(lifecycle_leaves_no_descriptor_or_thread) {
  setenv("COLLRS_DEBUG", "off", 1);
  cycle(false);
  int descriptors = count_entries("/proc/self/fd"), threads = count_entries("/proc/self/task");
  for (int i = 0; i < 50; i++) cycle(i % 2);
  double start = seconds();
  while (count_entries("/proc/self/fd") > descriptors ||
         count_entries("/proc/self/task") > threads) {
    CHECK(seconds() - start < 10);
    sleep_ms(1);
  }
}
