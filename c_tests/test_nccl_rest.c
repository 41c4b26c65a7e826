/* The NCCL calls beyond communication, through the nccl.h that collrs ships. */
#include "calls.h"

#include <nccl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define NCCL(comm) ((ncclComm_t)(comm))

struct team {
  int size, rank, stride;
};
struct team ncclTeamWorld(ncclComm_t comm), ncclTeamLsa(ncclComm_t comm);
int ncclTeamRankToWorld(ncclComm_t comm, struct team team, int rank);
int ncclDevCommCreate(ncclComm_t comm, const void *requirements, void *out);
int ncclGetPeerDevicePointer(ncclWindow_t window, size_t offset, int peer, void **out);
int ncclLsaBarrierCreateRequirement(struct team team, int count, void *handle, void *requirement);
int ncclCommQueryProperties(collrsComm_t comm, collrsCommProperties_t *props);

static void join_through_many_ids(int rank, int size) {
  int threads = count_entries("/proc/self/task");
  collrsComm_t comm;
  collrsUniqueId ids[3];
  /* Every rank makes one of the ids. */
  OK(collrsCommInitRank(&comm, size, share_id(rank), rank));
  OK(collrsGetUniqueId(&ids[rank]));
  OK(collrsAllGather(&ids[rank], ids, sizeof *ids, collrsUint8, comm, NULL));
  OK(collrsCommDestroy(comm));

  collrsUniqueId spoiled[2] = {ids[0], {{0}}};
  REFUSED(collrsCommInitRankScalable(&comm, size, rank, 2, spoiled, NULL), "commId");
  REFUSED(collrsCommInitRankScalable(&comm, size, rank, 0, ids, NULL), "nId 0");
  REFUSED(collrsCommInitRankScalable(&comm, size, rank, 4, ids, NULL), "nId 4");
  REFUSED(collrsCommInitRankScalable(&comm, size, rank, 3, NULL, NULL), "commIds");
  collrsConfig_t config = COLLRS_CONFIG_INITIALIZER;
  config.blocking = 0;
  RETURNS(collrsCommInitRankScalable(&comm, size, rank, 3, ids, &config), collrsInProgress);
  OK(settle(comm));
  check_usable(comm);
  OK(collrsCommDestroy(comm));
  /* An id that still waited for ranks would keep the control thread. */
  for (double end = seconds() + 10; count_entries("/proc/self/task") > threads; sleep_ms(5))
    CHECK(seconds() < end);
}

TEST(nccl_scalable_init_releases_spare_ids) { run_processes(3, join_through_many_ids); }

static void call_with_config(struct ranks *ranks) {
  ncclComm_t comm = NCCL(ranks->comm);
  const int rank = ranks->rank, in[2] = {10 * rank + 1, 10 * rank + 2};
  int out[2];
  ncclConfigExt_t foreign = {.key = {77, 1}};
  ncclCollConfig_t config = NCCL_COLLCONFIG_INITIALIZER, *c = &config;
  config.ext = &foreign, config.maxCTAs = 4, config.algSelection = "^symk,Ring,NVLS";

  OK(ncclAllReduceConfig(in, out, 2, ncclInt, ncclSum, comm, NULL, c));
  CHECK(out[0] == 12 && out[1] == 14);
  OK(ncclBroadcastConfig(in, out, 2, ncclInt, 1, comm, NULL, NULL));
  CHECK(out[0] == 11 && out[1] == 12);
  OK(ncclReduceConfig(in, out, 2, ncclInt, ncclProd, 1, comm, NULL, c));
  CHECK(out[1] == (rank ? 24 : 12));
  OK(ncclAllGatherConfig(in, out, 1, ncclInt, comm, NULL, c));
  CHECK(out[0] == 1 && out[1] == 11);
  OK(ncclReduceScatterConfig(in, out, 1, ncclInt, ncclSum, comm, NULL, c));
  CHECK(out[0] == 12 + 2 * rank);
  OK(ncclAlltoAllConfig(in, out, 1, ncclInt, comm, NULL, c));
  CHECK(out[0] == 1 + rank && out[1] == 11 + rank);
  OK(ncclGatherConfig(in + 1, out, 1, ncclInt, 0, comm, NULL, c));
  CHECK(out[0] == 2 && out[1] == 12);
  OK(ncclScatterConfig(in, out, 1, ncclInt, 1, comm, NULL, c));
  CHECK(out[0] == 11 + rank);

  config.algSelection = "two-shot";
  REFUSED(ncclAllGatherConfig(in, out, 1, ncclInt, comm, NULL, c), "COLLRS_ALGO");
  config.forceAlgSelection = 0, config.launchCompletionEvent = (cudaEvent_t)out;
  OK(ncclGroupStart());
  FAILS(ncclAllGatherConfig(in, out, 1, ncclInt, comm, NULL, c), ncclInvalidUsage, "Event");
  FAILS(ncclGroupEnd(), ncclInvalidUsage, "launchCompletionEvent");
  /* An older struct ends before the event. */
  config.size = offsetof(ncclCollConfig_t, launchCompletionEvent);
  OK(ncclAllGatherConfig(in, out, 1, ncclInt, comm, NULL, c));
  config.magic = 0;
  REFUSED(ncclAllGatherConfig(in, out, 1, ncclInt, comm, NULL, c), "magic");
  check_usable(ranks->comm);
}

TEST(nccl_config_collectives) { run_ranks(PROCESSES, 2, call_with_config); }

TEST(nccl_memory_is_allocated_and_checked) {
  void *memory, *other;
  OK(ncclMemAlloc(&memory, 100000));
  CHECK((uintptr_t)memory % NCCL_WIN_REQUIRED_ALIGNMENT == 0);
  memset(memory, 1, 100000);
  REFUSED(ncclMemFree((char *)memory + 8), "not from");
  OK(ncclMemFree(memory));
  REFUSED(ncclMemFree(memory), "was freed");
  OK(ncclMemAlloc(&memory, 0));
  CHECK(!memory);
  OK(ncclMemFree(NULL));
  FAILS(ncclMemAlloc(&other, SIZE_MAX), ncclSystemError, "cannot allocate");
  CHECK(!other);
  REFUSED(ncclMemAlloc(NULL, 8), "ptr is null");
}

static uint64_t figure(ncclComm_t comm, ncclCommMemStat_t stat) {
  uint64_t value = UINT64_MAX;
  OK(ncclCommMemStats(comm, stat, &value));
  return value;
}

TEST(nccl_memory_statistics_follow_the_budget) {
  ncclComm_t small[2], large[2];
  setenv("COLLRS_STAGING_SIZE", "1M", 1);
  OK(ncclCommInitAll(small, 2, NULL));
  setenv("COLLRS_STAGING_SIZE", "16M", 1);
  OK(ncclCommInitAll(large, 2, NULL));
  uint64_t total = figure(small[0], ncclStatGpuMemTotal), value;
  CHECK(total > 1 << 20 && total < 4 << 20 && figure(large[0], ncclStatGpuMemTotal) > 16 << 20);
  CHECK(figure(small[0], ncclStatGpuMemPersist) == total);
  CHECK(figure(small[0], ncclStatGpuMemSuspend) == 0);
  OK(ncclCommSuspend(small[0], NCCL_SUSPEND_MEM));
  CHECK(figure(small[0], ncclStatGpuMemSuspended) && !figure(small[1], ncclStatGpuMemSuspended));
  OK(ncclCommResume(small[0]));
  CHECK(!figure(small[0], ncclStatGpuMemSuspended));
  REFUSED(ncclCommSuspend(small[0], 2), "flags");
  REFUSED(ncclCommMemStats(small[0], (ncclCommMemStat_t)4, &value), "stat 4");
  for (int rank = 0; rank < 2; rank++) {
    OK(ncclCommDestroy(small[rank]));
    OK(ncclCommDestroy(large[rank]));
  }
}

TEST(nccl_properties_fit_the_callers_struct) {
  collrsComm_t comms[2], children[2];
  collrsCommProperties_t first = COLLRS_COMM_PROPERTIES_INITIALIZER, second = first, old = first;
  int device;
  OK(collrsCommInitAll(comms, 2, (int[]){5, 3}));
  second.deviceApiSupport = second.hostRmaSupport = second.ginSupport[2] = true;
  OK(ncclCommQueryProperties(comms[0], &first));
  OK(ncclCommQueryProperties(comms[1], &second));
  CHECK(second.rank == 1 && second.nRanks == 2 && second.cudaDev == 3 && first.cudaDev == 5);
  CHECK(!second.deviceApiSupport && !second.hostRmaSupport && !second.ginSupport[2]);
  CHECK(first.commHash == second.commHash && second.size == sizeof second);
  old.size = offsetof(collrsCommProperties_t, nLsaTeams), old.nLsaTeams = -7;
  OK(ncclCommQueryProperties(comms[1], &old));
  CHECK(old.nRanks == 2 && old.nLsaTeams == -7);
  old.magic = 0;
  REFUSED(ncclCommQueryProperties(comms[1], &old), "magic");

  OK(collrsGroupStart());
  for (int rank = 0; rank < 2; rank++)
    OK(collrsCommSplit(comms[rank], 0, -rank, &children[rank], NULL));
  OK(collrsGroupEnd());
  OK(ncclCommCuDevice(NCCL(children[1]), &device));
  OK(ncclCommQueryProperties(children[1], &second));
  CHECK(device == 3 && second.rank == 0 && second.commHash != first.commHash);
  for (int rank = 0; rank < 2; rank++) {
    OK(collrsCommDestroy(children[rank]));
    OK(collrsCommDestroy(comms[rank]));
  }
}

static void do_without_the_device_api(struct ranks *ranks) {
  ncclComm_t comm = NCCL(ranks->comm);
  char buffer[64];
  void *handle = buffer;
  ncclWindow_t window = (ncclWindow_t)buffer;
  OK(ncclCommRegister(comm, buffer, sizeof buffer, &handle));
  OK(ncclCommWindowRegister(comm, buffer, sizeof buffer, &window, NCCL_WIN_COLL_SYMMETRIC));
  CHECK(!handle && !window);
  OK(ncclCommDeregister(comm, handle));
  OK(ncclCommWindowDeregister(comm, window));
  REFUSED(ncclCommDeregister(comm, buffer), "handle");
  REFUSED(ncclCommRegister(NULL, buffer, sizeof buffer, &handle), "comm is null");
  REFUSED(ncclCommWindowRegister(comm, NULL, 8, &window, 0), "buff");
  REFUSED(ncclCommWindowRegister(comm, buffer, 0, &window, 0), "size");
  handle = buffer;
  OK(ncclWinGetUserPtr(comm, window, &handle));
  CHECK(!handle);
  REFUSED(ncclGetPeerDevicePointer(window, 0, 0, &handle), "symmetric memory");
  REFUSED(ncclSignal(0, 0, 0, 0, comm, NULL), "one-sided");

  struct team world = ncclTeamWorld(comm), near = ncclTeamLsa(comm);
  CHECK(world.size == ranks->size && world.rank == ranks->rank && world.stride == 1);
  CHECK(near.size == 1 && ncclTeamRankToWorld(comm, near, 0) == ranks->rank);
  CHECK(ncclTeamRankToWorld(comm, world, 2) == 2);
  FAILS(ncclTeamWorld(NULL).size, 0, "ncclTeamWorld: comm is null");
  size_t requirement[8] = {1, 1, 1, 1, 1, 1, 1, 1};
  OK(ncclLsaBarrierCreateRequirement(near, 1, buffer, requirement));
  CHECK(requirement[0] == 0 && requirement[6] == 0 && requirement[7] == 1);
  FAILS(ncclDevCommCreate(comm, NULL, NULL), ncclInvalidUsage, "device API");
  check_usable(ranks->comm);
}

/* Threads would overwrite one another's last error. */
TEST(nccl_device_api_is_absent) { run_ranks(PROCESSES, 3, do_without_the_device_api); }

static void set_key(const char *key) {
  ncclEncryptionConfig_t config = NCCL_ENCRYPTION_CONFIG_INITIALIZER;
  config.mode = NCCL_ENCRYPTION_MODE_PSK, config.psk = key;
  OK(pncclSetEncryption(&config));
}

/* Rank 1 comes with another key, with none, and at last with the job's. */
static void join_with_keys(int rank, int size) {
  const char *key = "0123456789abcdef0123456789abcdef";
  setenv("COLLRS_HOSTID", rank ? "b" : "a", 1);
  set_key(rank ? "another key, and just as long as that" : key);
  collrsUniqueId id = share_id(rank);
  collrsComm_t comm;
  if (rank) {
    FAILS(collrsCommInitRank(&comm, size, id, rank), ncclInvalidUsage, "from ncclSetEncryption");
    OK(ncclSetEncryption(NULL));
    FAILS(collrsCommInitRank(&comm, size, id, rank), ncclInvalidUsage, "its key differs");
    set_key(key);
  }
  OK(collrsCommInitRank(&comm, size, id, rank));
  int sum = rank + 1;
  OK(collrsAllReduce(&sum, &sum, 1, collrsInt32, collrsSum, comm, NULL));
  CHECK(sum == 3);
  OK(collrsCommDestroy(comm));
}

TEST(nccl_encryption_key_keeps_others_out) {
  ncclEncryptionConfig_t config = NCCL_ENCRYPTION_CONFIG_INITIALIZER;
  OK(ncclSetEncryption(&config));
  config.mode = NCCL_ENCRYPTION_MODE_PSK;
  REFUSED(ncclSetEncryption(&config), "32 bytes");
  config.psk = "too short";
  REFUSED(ncclSetEncryption(&config), "32 bytes");
  setenv("COLLRS_DEBUG", "off", 1);
  run_processes(2, join_with_keys);
}

static void join_over_rdma(int rank, int size) {
  set_key("0123456789abcdef0123456789abcdef");
  setenv("COLLRS_TRANSPORT", "rdma", 1);
  collrsUniqueId id = share_id(rank);
  collrsComm_t comm;
  FAILS(collrsCommInitRank(&comm, size, id, rank), ncclInvalidUsage, "not encrypted");
}

TEST(nccl_encryption_key_rules_out_rdma) { run_processes(2, join_over_rdma); }

TEST(nccl_simulation_is_refused) {
  OK(ncclGroupStart());
  FAILS(ncclGroupSimulateEnd(NULL), ncclInvalidUsage, "ncclGroupSimulateEnd");
  FAILS(ncclGroupEnd(), ncclInvalidUsage, "no group is open");
}

TEST(nccl_version_can_be_chosen) {
  int version;
  OK(ncclGetVersion(&version));
  CHECK(version == NCCL_VERSION_CODE && version == NCCL_VERSION(2, 30, 7));
  setenv("COLLRS_NCCL_VERSION", "23207", 1);
  OK(ncclGetVersion(&version));
  CHECK(version == 23207);
  setenv("COLLRS_NCCL_VERSION", "2.32", 1);
  REFUSED(ncclGetVersion(&version), "COLLRS_NCCL_VERSION");
}

static void check_bits(struct ranks *ranks) { check_every_kind(ranks, 70001); }

TEST(nccl_tuning_variables_change_nothing) {
  setenv("NCCL_PROTO", "LL128", 1);
  setenv("NCCL_IB_DISABLE", "1", 1);
  setenv("NCCL_MAX_NCHANNELS", "2", 1);
  setenv("NCCL_SOCKET_FAMILY", "AF_ANY", 1);
  const char *algorithms[] = {"Ring", "^NVLS;allreduce:tree,unheard-of"};
  for (size_t i = 0; i < LENGTH(algorithms); i++) {
    setenv("NCCL_ALGO", algorithms[i], 1);
    run_ranks(PROCESSES, 5, check_bits);
  }
}

TEST(nccl_variables_come_from_the_conf_file) {
  char conf[] = "/tmp/collrs-conf-XXXXXX", log[64], text[4096] = "";
  int file = mkstemp(conf), length;
  dprintf(file, "# NCCL_DEBUG=INFO\nNCCL_DEBUG_FILE=%s.%%p\nNCCL_DEBUG=VERSION\n", conf);
  dprintf(file, "NCCL_HOSTID=filed\nNCCL_COMM_BLOCKING=1\n");
  setenv("NCCL_CONF_FILE", conf, 1);
  setenv("NCCL_HOSTID", "set", 1);
  unsetenv("COLLRS_DEBUG");

  const char *value, **keys;
  ncclParamHandle_t handle;
  int8_t number;
  OK(ncclParamGetParameter("NCCL_HOSTID", &value, &length));
  CHECK(!strcmp(value, "set") && length == 3);
  OK(ncclParamBind(&handle, "NCCL_COMM_BLOCKING"));
  OK(ncclParamGetI8(handle, &number));
  CHECK(number == 1);
  OK(ncclParamBind(&handle, "NCCL_DEBUG"));
  OK(ncclParamGetStr(handle, &value));
  OK(ncclParamGet(handle, text, 8, &length));
  CHECK(!strcmp(value, "VERSION") && !strcmp(text, "VERSION") && length == 8);
  REFUSED(ncclParamGet(handle, text, 7, &length), "maxLen");
  REFUSED(ncclParamGetI8(handle, &number), "VERSION");
  REFUSED(ncclParamGetStr(NULL, &value), "ncclParamBind");
  REFUSED(ncclParamBind(&handle, "NCCL_IB_TC"), "NCCL_IB_TC");
  OK(ncclParamGetAllParameterKeys(&keys, &length));
  CHECK(length > 3);
  for (int i = 0; i < length; i++) OK(ncclParamBind(&handle, keys[i]));

  ncclParamDumpAll();
  snprintf(log, sizeof log, "%s.%d", conf, (int)getpid());
  FILE *written = fopen(log, "r");
  unlink(conf), unlink(log);
  CHECK(written && fread(text, 1, sizeof text - 1, written) > 0);
  fclose(written);
  char *version = strstr(text, "VERSION: collrs ");
  CHECK(version && !strstr(version + 1, "VERSION: collrs ") && strstr(text, "NCCL_HOSTID=set\n"));
}
