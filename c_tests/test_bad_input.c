/* Each refusal has NCCL's code, names the argument, and leaves the communicator usable. */
#include "calls.h"

#include <stdint.h>
#include <stdlib.h>
#include <string.h>

static float in[64], out[64];
static void (*refusals)(collrsComm_t);

static void refuse_on_rank_0(struct ranks *ranks) {
  if (ranks->rank == 0) refusals(ranks->comm);
  check_usable(ranks->comm);
}

/* The body runs on rank 0 alone, of one rank and then of three. */
#define REFUSAL_TEST(name)                                                                         \
  static void name##_body(collrsComm_t comm);                                                      \
  TEST(name) {                                                                                     \
    refusals = name##_body;                                                                        \
    run_ranks(PROCESSES, 1, refuse_on_rank_0);                                                     \
    run_ranks(PROCESSES, 3, refuse_on_rank_0);                                                     \
  }                                                                                                \
  static void name##_body(collrsComm_t comm)

/* The arguments of a call, of which each test spoils one. */
struct arguments {
  const void *send;
  void *recv;
  size_t count;
  collrsDataType_t type;
  collrsComm_t comm;
};

static void collectives_refuse(struct arguments a, const char *text) {
  REFUSED(collrsAllReduce(a.send, a.recv, a.count, a.type, collrsSum, a.comm, NULL), text);
  REFUSED(collrsReduce(a.send, a.recv, a.count, a.type, collrsSum, 0, a.comm, NULL), text);
  REFUSED(collrsReduceScatter(a.send, a.recv, a.count, a.type, collrsSum, a.comm, NULL), text);
  REFUSED(collrsBroadcast(a.send, a.recv, a.count, a.type, 0, a.comm, NULL), text);
  REFUSED(collrsAllGather(a.send, a.recv, a.count, a.type, a.comm, NULL), text);
  REFUSED(collrsAlltoAll(a.send, a.recv, a.count, a.type, a.comm, NULL), text);
  REFUSED(collrsGather(a.send, a.recv, a.count, a.type, 0, a.comm, NULL), text);
  REFUSED(collrsScatter(a.send, a.recv, a.count, a.type, 0, a.comm, NULL), text);
}

static void all_refuse(struct arguments a, const char *text) {
  collectives_refuse(a, text);
  REFUSED(collrsBcast(a.recv, a.count, a.type, 0, a.comm, NULL), text);
  REFUSED(collrsSend(a.send, a.count, a.type, 0, a.comm, NULL), text);
  REFUSED(collrsRecv(a.recv, a.count, a.type, 0, a.comm, NULL), text);
}

static void handle_is_refused(collrsComm_t comm, const char *text) {
  int number;
  collrsResult_t state;
  collrsComm_t child;
  collrsRedOp_t op;
  all_refuse((struct arguments){in, out, 4, collrsFloat, comm}, text);
  REFUSED(collrsBarrier(comm, NULL), text);
  REFUSED(collrsCommCount(comm, &number), text);
  REFUSED(collrsCommUserRank(comm, &number), text);
  REFUSED(collrsCommGetAsyncError(comm, &state), text);
  REFUSED(collrsCommSplit(comm, 0, 0, &child, NULL), text);
  REFUSED(collrsRedOpCreatePreMulSum(&op, in, collrsFloat, collrsScalarHostImmediate, comm), text);
  REFUSED(collrsRedOpDestroy(collrsMaxRedOp, comm), text);
  if (!comm) return;
  REFUSED(collrsCommFinalize(comm), text);
  REFUSED(collrsCommDestroy(comm), text);
  REFUSED(collrsCommAbort(comm), text);
}

TEST(bad_handle) {
  collrsComm_t destroyed, aborted, live;
  OK(collrsCommInitAll(&destroyed, 1, NULL));
  OK(collrsCommDestroy(destroyed));
  OK(collrsCommInitAll(&aborted, 1, NULL));
  OK(collrsCommAbort(aborted));
  OK(collrsCommInitAll(&live, 1, NULL));
  handle_is_refused(NULL, "comm is null");
  handle_is_refused(destroyed, "destroyed or aborted");
  handle_is_refused(aborted, "destroyed or aborted");
  handle_is_refused((collrsComm_t)in, "not a communicator");
  check_usable(live);
  OK(collrsCommDestroy(live));
}

REFUSAL_TEST(bad_null_buffer) {
  collectives_refuse((struct arguments){NULL, out, 4, collrsFloat, comm}, "sendbuff");
  collectives_refuse((struct arguments){in, NULL, 4, collrsFloat, comm}, "recvbuff");
  REFUSED(collrsBcast(NULL, 4, collrsFloat, 0, comm, NULL), "buff");
  REFUSED(collrsSend(NULL, 4, collrsFloat, 0, comm, NULL), "sendbuff");
  REFUSED(collrsRecv(NULL, 4, collrsFloat, 0, comm, NULL), "recvbuff");
}

static void empty_calls(struct ranks *ranks) {
  /* The other rank is not in the call yet, so this shows that it does not wait. */
  if (ranks->rank == 1) meet();
  OK(collrsAllReduce(NULL, NULL, 0, collrsFloat, collrsSum, ranks->comm, NULL));
  if (ranks->rank == 0) meet();
  check_usable(ranks->comm);
}

TEST(bad_null_buffer_is_fine_when_empty) { run_ranks(PROCESSES, 2, empty_calls); }

REFUSAL_TEST(bad_null_result) {
  collrsUniqueId id;
  collrsRedOp_t op;
  REFUSED(collrsGetVersion(NULL), "version");
  REFUSED(collrsGetUniqueId(NULL), "uniqueId");
  OK(collrsGetUniqueId(&id));
  REFUSED(collrsCommInitRank(NULL, 1, id, 0), "comm is null");
  REFUSED(collrsCommInitRankConfig(NULL, 1, id, 0, NULL), "comm is null");
  REFUSED(collrsCommInitFromEnv(NULL), "comm is null");
  REFUSED(collrsCommInitAll(NULL, 1, NULL), "comms");
  REFUSED(collrsCommSplit(comm, 0, 0, NULL, NULL), "newcomm");
  REFUSED(collrsCommCount(comm, NULL), "count is null");
  REFUSED(collrsCommUserRank(comm, NULL), "rank is null");
  REFUSED(collrsCommGetAsyncError(comm, NULL), "asyncError");
  REFUSED(collrsRedOpCreatePreMulSum(NULL, in, collrsFloat, 1, comm), "op is null");
  REFUSED(collrsRedOpCreatePreMulSum(&op, NULL, collrsFloat, 1, comm), "scalar");
}

REFUSAL_TEST(bad_type) {
  static const int CODES[] = {-1, collrsNumTypes, 255, 262, INT_MAX};
  for (size_t i = 0; i < LENGTH(CODES); i++)
    all_refuse((struct arguments){in, out, i % 2, CODES[i], comm}, "datatype");
}

static void operator_is_refused(collrsRedOp_t op, collrsDataType_t type, collrsComm_t comm,
                                const char *text) {
  REFUSED(collrsAllReduce(in, out, 1, type, op, comm, NULL), text);
  REFUSED(collrsReduce(in, out, 1, type, op, 0, comm, NULL), text);
  REFUSED(collrsReduceScatter(in, out, 0, type, op, comm, NULL), text);
}

REFUSAL_TEST(bad_operator) {
  operator_is_refused(collrsNumOps, collrsFloat, comm, "op 5");
  operator_is_refused(-1, collrsFloat, comm, "op -1");
  operator_is_refused(collrsMaxRedOp, collrsFloat, comm, "op 2147483647");
  static const collrsRedOp_t PARTIAL[] = {collrsMin,    collrsMax,   collrsAvg,
                                          collrsBitAnd, collrsBitOr, collrsBitXor};
  for (const struct type *type = TYPES; type < TYPES + TYPE_COUNT; type++)
    for (size_t i = 0; i < LENGTH(PARTIAL); i++)
      if (!is_defined(type, PARTIAL[i]))
        operator_is_refused(PARTIAL[i], type->code, comm, type->name);
}

REFUSAL_TEST(bad_created_operator) {
  collrsRedOp_t op, other_op;
  collrsComm_t other;
  REFUSED(collrsRedOpCreatePreMulSum(&op, in, 99, 1, comm), "datatype");
  REFUSED(collrsRedOpCreatePreMulSum(&op, in, collrsBool, 1, comm), "bool");
  REFUSED(collrsRedOpCreatePreMulSum(&op, in, collrsFloat, 2, comm), "residence");
  REFUSED(collrsRedOpDestroy(collrsSum, comm), "built-in");
  OK(collrsCommInitAll(&other, 1, NULL));
  OK(collrsRedOpCreatePreMulSum(&op, in, collrsFloat, 1, comm));
  OK(collrsRedOpCreatePreMulSum(&other_op, in, collrsFloat, 1, other));
  operator_is_refused(op, collrsInt32, comm, "i32");
  operator_is_refused(other_op, collrsFloat, comm, "this communicator");
  OK(collrsRedOpDestroy(op, comm));
  operator_is_refused(op, collrsFloat, comm, "live operator");
  REFUSED(collrsRedOpDestroy(op, comm), "live operator");
  OK(collrsCommDestroy(other));
}

REFUSAL_TEST(bad_root_peer_or_colour) {
  int outside[] = {-1, 0, INT_MAX, INT_MIN};
  OK(collrsCommCount(comm, &outside[1]));
  for (size_t i = 0; i < LENGTH(outside); i++) {
    REFUSED(collrsReduce(in, out, 1, collrsFloat, collrsSum, outside[i], comm, NULL), "root");
    REFUSED(collrsBroadcast(in, out, 1, collrsFloat, outside[i], comm, NULL), "root");
    REFUSED(collrsBcast(out, 0, collrsFloat, outside[i], comm, NULL), "root");
    REFUSED(collrsGather(in, out, 1, collrsFloat, outside[i], comm, NULL), "root");
    REFUSED(collrsScatter(in, out, 1, collrsFloat, outside[i], comm, NULL), "root");
    REFUSED(collrsSend(in, 1, collrsFloat, outside[i], comm, NULL), "peer");
    REFUSED(collrsRecv(out, 1, collrsFloat, outside[i], comm, NULL), "peer");
  }
  collrsComm_t child;
  REFUSED(collrsCommSplit(comm, -2, 0, &child, NULL), "color");
}

REFUSAL_TEST(bad_count) {
  all_refuse((struct arguments){in, out, SIZE_MAX, collrsInt8, comm}, "count");
  all_refuse((struct arguments){in, out, SIZE_MAX / 4 + 2, collrsFloat, comm}, "count");
  int size;
  OK(collrsCommCount(comm, &size));
  /* It overflows only when multiplied by the rank count. */
  if (size == 3)
    REFUSED(collrsAllGather(in, out, SIZE_MAX / 3 + 1, collrsInt8, comm, NULL), "count");
}

REFUSAL_TEST(bad_overlap) {
  collectives_refuse((struct arguments){out, out + 1, 4, collrsFloat, comm}, "overlap");
  collectives_refuse((struct arguments){out + 3, out, 4, collrsFloat, comm}, "overlap");
  int size;
  OK(collrsCommCount(comm, &size));
  if (size == 1) return;
  /* The in-place form of another rank. */
  REFUSED(collrsAllGather(out + 4, out, 4, collrsFloat, comm, NULL), "overlap");
  REFUSED(collrsReduceScatter(out, out + 4, 4, collrsFloat, collrsSum, comm, NULL), "overlap");
}

TEST(bad_init) {
  collrsUniqueId id, corrupt;
  collrsComm_t comm = (collrsComm_t)in;
  OK(collrsGetUniqueId(&id));
  REFUSED(collrsCommInitRank(&comm, 0, id, 0), "nranks");
  CHECK(comm == NULL);
  REFUSED(collrsCommInitRank(&comm, -1, id, 0), "nranks");
  REFUSED(collrsCommInitRank(&comm, 2, id, 2), "rank 2");
  REFUSED(collrsCommInitRank(&comm, 2, id, -1), "rank -1");
  REFUSED(collrsCommInitAll(&comm, 0, NULL), "ndev");
  REFUSED(collrsCommInitAll(&comm, INT_MAX, NULL), "ndev");
  REFUSED(collrsCommInitAll(&comm, 1, (int[]){-1}), "devlist");
  memset(&corrupt, 0, sizeof corrupt);
  REFUSED(collrsCommInitRank(&comm, 1, corrupt, 0), "commId");
  for (size_t i = 0; i < sizeof id; i++) {
    corrupt = id;
    corrupt.internal[i] ^= 0x10;
    REFUSED(collrsCommInitRank(&comm, 1, corrupt, 0), "commId");
  }
  OK(collrsCommInitRank(&comm, 1, id, 0));
  OK(collrsCommDestroy(comm));
}

TEST(bad_setting) {
  static const char *const NAMES[] = {"COLLRS_TRANSPORT", "COLLRS_ALGO",  "COLLRS_DETERMINISTIC",
                                      "COLLRS_TIMEOUT",   "COLLRS_DEBUG", "NCCL_COMM_BLOCKING"};
  collrsUniqueId id;
  collrsComm_t comm;
  OK(collrsGetUniqueId(&id));
  for (size_t i = 0; i < LENGTH(NAMES); i++) {
    setenv(NAMES[i], "nonsense", 1);
    REFUSED(collrsCommInitRank(&comm, 1, id, 0), NAMES[i]);
    REFUSED(collrsCommInitAll(&comm, 1, NULL), NAMES[i]);
    REFUSED(collrsCommInitFromEnv(&comm), NAMES[i]);
    unsetenv(NAMES[i]);
  }
  OK(collrsCommInitRank(&comm, 1, id, 0));
  OK(collrsCommDestroy(comm));
}
