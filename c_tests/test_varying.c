/* The collectives whose blocks differ in size, against the reference. */
#include "stats.h"

#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { MOST_RANKS = 12, GUARD = 0xa5 };
static const enum kind KINDS[] = {ALL_GATHER, REDUCE_SCATTER, GATHER, SCATTER, ALL_TO_ALL};

/* A buffer's blocks: back to back, or in reverse order with gaps. */
struct blocks {
  size_t counts[MOST_RANKS], offsets[MOST_RANKS], total;
};

static void arrange(struct blocks *blocks, int size, bool packed) {
  blocks->total = 0;
  for (int i = 0; i < size; i++) {
    int rank = packed ? i : size - 1 - i;
    blocks->offsets[rank] = blocks->total + (packed ? 0 : 3);
    blocks->total = blocks->offsets[rank] + blocks->counts[rank];
  }
}

/* Up to `most` elements, and a quarter of the time none. The two ranks may change places. */
static size_t count_of(unsigned seed, int a, int b, size_t most) {
  uint64_t x = (seed * 977 + (a + 1) * (b + 1) * 31 + a + b) * 0x9e3779b97f4a7c15u >> 33;
  return x % 4 ? x / 4 % (most + 1) : 0;
}

static char *guarded(size_t count, size_t width) {
  return memset(malloc((count + 1) * width), GUARD, (count + 1) * width);
}

/* `call.count` is the most elements in a block. All ranks call this with the same arguments. */
static void check_varying(const struct ranks *ranks, struct call call, unsigned seed) {
  int size = ranks->size, rank = ranks->rank;
  struct data data = {type_of(call.type), call.op, size, seed};
  size_t width = data.type->size;
  bool packed = seed % 2, pairs = call.kind == ALL_TO_ALL, root = rank == call.root;
  bool sends_many = pairs || call.kind == REDUCE_SCATTER || (call.kind == SCATTER && root);
  bool gets_many = pairs || call.kind == ALL_GATHER || (call.kind == GATHER && root);
  bool sends = call.kind != SCATTER || root, gets = call.kind != GATHER || root;

  struct blocks out = {0}, in = {0};
  for (int peer = 0; peer < size; peer++) {
    /* Out of place, the two directions between a pair of ranks differ. */
    unsigned skew = pairs && !call.in_place;
    out.counts[peer] = count_of(seed + skew * (rank < peer), pairs * rank, peer, call.count);
    in.counts[peer] = count_of(seed + skew * (peer < rank), pairs * rank, peer, call.count);
  }
  arrange(&out, size, packed);
  arrange(&in, size, packed);
  size_t own = in.counts[rank];
  size_t send_total = sends_many ? out.total : own, recv_total = gets_many ? in.total : own;

  /* In place, the larger buffer holds the smaller. */
  bool shared = call.in_place && (sends_many || gets_many);
  size_t total = shared && sends_many ? send_total : recv_total;
  char *memory = guarded(total, width), *apart = guarded(send_total, width);
  char *recv = memory + (shared && !gets_many ? out.offsets[rank] * width : 0);
  char *send = !shared ? apart : memory + (sends_many ? 0 : in.offsets[rank] * width);
  /* An element's index in the reference also says which rank it is for. */
  for (int to = 0; sends && to < (sends_many ? size : 1); to++)
    for (size_t i = 0; i < (sends_many ? out.counts[to] : own); i++)
      reference_input(&data, rank, i + 7 * to, send + (sends_many * out.offsets[to] + i) * width);

  char *expected = memcpy(guarded(total, width), memory, (total + 1) * width);
  for (int from = 0; gets && from < (gets_many ? size : 1); from++)
    for (size_t i = 0; i < (gets_many ? in.counts[from] : own); i++) {
      char *place = expected + (recv - memory) + (gets_many * in.offsets[from] + i) * width;
      if (call.kind == REDUCE_SCATTER) reference_result(&data, i + 7 * rank, place);
      else if (call.kind == SCATTER) reference_input(&data, call.root, i + 7 * rank, place);
      else reference_input(&data, from, i + 7 * pairs * rank, place);
    }

  collrsComm_t comm = ranks->comm;
  collrsRedOp_t op = call.op;
  char scalar[16];
  if (call.op == PRE_MUL_SUM) {
    reference_scalar(&data, rank, scalar);
    OK(collrsRedOpCreatePreMulSum(&op, scalar, call.type, collrsScalarHostImmediate, comm));
  }
  size_t *sc = sends_many ? out.counts : NULL, *so = sends_many && !packed ? out.offsets : NULL;
  size_t *rc = gets_many ? in.counts : NULL, *ro = gets_many && !packed ? in.offsets : NULL;
  if (!sends) send = NULL;
  if (!gets) recv = NULL;
  bool background = seed % 3 == 0;
  if (background) OK(collrsGroupStart());
  switch (call.kind) {
  case ALL_GATHER: OK(collrsAllGatherV(send, own, recv, rc, ro, call.type, comm, NULL)); break;
  case GATHER: OK(collrsGatherV(send, own, recv, rc, ro, call.type, call.root, comm, NULL)); break;
  case SCATTER:
    OK(collrsScatterV(send, sc, so, recv, own, call.type, call.root, comm, NULL));
    break;
  case ALL_TO_ALL: OK(collrsAlltoAllV(send, sc, so, recv, rc, ro, call.type, comm, NULL)); break;
  default: OK(collrsReduceScatterV(send, sc, so, recv, own, call.type, op, comm, NULL));
  }
  if (background) {
    /* The arrays have been read. */
    out = in = (struct blocks){0};
    collrsRequest_t request;
    OK(collrsGroupEndAsync(&request));
    OK(collrsRequestWait(request, -1));
    OK(collrsRequestFree(request));
  }
  if (call.op == PRE_MUL_SUM) OK(collrsRedOpDestroy(op, comm));

  if (memcmp(memory, expected, (total + 1) * width))
    FAIL("rank %d of %d: kind %d of %s, op %d, up to %zu, seed %u, in place %d", rank, size,
         call.kind, data.type->name, call.op, call.count, seed, call.in_place);
  free(memory);
  free(apart);
  free(expected);
}

static void every_shape(struct ranks *ranks) {
  static const size_t MOST[] = {0, 1, 20, 3000};
  for (unsigned seed = 0; seed < 48; seed++)
    for (size_t k = 0; k < LENGTH(KINDS); k++) {
      struct call call = {KINDS[k],           collrsFloat32,      collrsSum,
                          MOST[seed / 4 % 4], seed % ranks->size, seed / 2 % 2};
      check_varying(ranks, call, seed);
    }
}

TEST(varying_shapes) {
  static const int SIZES[] = {1, 2, 3, 5, 8};
  for (size_t i = 0; i < LENGTH(SIZES); i++) run_ranks(PROCESSES, SIZES[i], every_shape);
}

/* More than a link holds, and than one segment of a pre-multiplied sum. */
static void large(struct ranks *ranks) {
  for (unsigned seed = 1; seed <= 2; seed++) {
    for (size_t k = 0; k < LENGTH(KINDS); k++)
      check_varying(ranks, (struct call){KINDS[k], collrsUint64, collrsSum, 400000, 1, seed / 2},
                    seed);
    struct call call = {REDUCE_SCATTER, collrsBfloat16, PRE_MUL_SUM, 300000, 0, seed / 2};
    check_varying(ranks, call, seed);
  }
}

TEST(varying_large) { run_ranks(PROCESSES, 3, large); }

static void every_type(struct ranks *ranks) {
  static const collrsRedOp_t OPERATORS[] = {collrsSum,   collrsProd,  collrsMin,
                                            collrsAvg,   PRE_MUL_SUM, collrsBitXor};
  unsigned seed = 0;
  for (const struct type *type = TYPES; type < TYPES + TYPE_COUNT; type++) {
    for (size_t k = 0; k < LENGTH(KINDS); k++)
      check_varying(ranks, (struct call){KINDS[k], type->code, collrsSum, 50, 0, false}, seed++);
    for (const collrsRedOp_t *op = OPERATORS; op < OPERATORS + LENGTH(OPERATORS); op++, seed++)
      if (is_defined(type, *op))
        check_varying(ranks, (struct call){REDUCE_SCATTER, type->code, *op, 99, 0, seed / 2 % 2},
                      seed);
  }
}

TEST(varying_types) {
  run_ranks(PROCESSES, 1, every_type);
  run_ranks(PROCESSES, 5, every_type);
}

static const struct forced {
  enum kind kind;
  const char *collective, *algorithm;
} *forced, FORCED[] = {
    {ALL_GATHER, "allgather", "flat"},
    {ALL_GATHER, "allgather", "bruck"},
    {ALL_GATHER, "allgather", "ring"},
    {ALL_GATHER, "allgather", "hierarchical"},
    {REDUCE_SCATTER, "reducescatter", "flat"},
    {REDUCE_SCATTER, "reducescatter", "halving"},
    {REDUCE_SCATTER, "reducescatter", "binomial"},
    {REDUCE_SCATTER, "reducescatter", "ring"},
    {REDUCE_SCATTER, "reducescatter", "hierarchical"},
    {ALL_TO_ALL, "alltoall", "pairwise"},
};

static void force(const struct forced *choice) {
  char text[64];
  forced = choice;
  snprintf(text, sizeof text, "%s:%s", choice->collective, choice->algorithm);
  setenv("COLLRS_ALGO", text, 1);
}

/* The larger calls take several segments, and their short blocks end before the last. */
static void by_one_algorithm(struct ranks *ranks) {
  static const size_t MOST[] = {0, 1, 20, 1500};
  /* A ring keeps the bits of integers alone. */
  bool ring = !strcmp(forced->algorithm, "ring");
  for (unsigned seed = 0; seed < 16; seed++) {
    collrsDataType_t type = ring ? collrsInt64 : seed % 3 ? collrsFloat32 : collrsBfloat16;
    collrsRedOp_t op = seed % 5 ? collrsSum : collrsAvg;
    check_varying(ranks, (struct call){forced->kind, type, op, MOST[seed / 4], 0, seed / 2 % 2}, seed);
  }
  CHECK(statistic(ranks->comm, "%sv-calls-%s", forced->collective, forced->algorithm).count == 16);
  check_varying(ranks, (struct call){forced->kind, collrsFloat32, PRE_MUL_SUM, 900, 0, false}, 1);
}

TEST(varying_by_every_algorithm) {
  setenv("COLLRS_CHUNK_SIZE", "1K", 1);
  for (size_t i = 0; i < LENGTH(FORCED); i++) {
    force(&FORCED[i]);
    for (int size = 2; size <= 8; size += 3) run_ranks(PROCESSES, size, by_one_algorithm);
  }
}

/* Small blocks are not worth a connection to every peer. */
static void on_many_connections(struct ranks *ranks) {
  for (size_t k = 0; k < 2; k++) {
    check_varying(ranks, (struct call){KINDS[k], collrsFloat32, collrsSum, 20, 0, false}, 1);
    const char *name = k ? "reducescatterv" : "allgatherv";
    CHECK(statistic(ranks->comm, "%s-calls", name).count == 1);
    /* An algorithm has a statistic once it has been used. */
    collrsStatistic_t found;
    const char *direct = k ? "reducescatterv-calls-direct" : "allgatherv-calls-direct";
    REFUSED(collrsCommGetStatistic(ranks->comm, direct, &found), "no statistic is called");
  }
}

TEST(varying_follows_the_cost_model) {
  setenv("COLLRS_TRANSPORT", "tcp", 1);
  run_ranks(PROCESSES, MOST_RANKS, on_many_connections);
}

#define SIZES(...) ((size_t[]){__VA_ARGS__})

/* Only rank 0 makes these calls, so any that was sent would spoil the check at the end. */
static void refusals(struct ranks *ranks) {
  collrsComm_t comm = ranks->comm;
  collrsDataType_t type = collrsInt32;
  int a[16] = {0}, b[16];
  size_t *twos = SIZES(2, 2);
  if (ranks->rank == 0) {
    REFUSED(collrsAllGatherV(a, 2, b, NULL, NULL, type, comm, NULL), "recvcounts is null");
    REFUSED(collrsAllGatherV(NULL, 2, b, twos, NULL, type, comm, NULL), "sendbuff is NULL");
    REFUSED(collrsAllGatherV(a, 2, NULL, twos, NULL, type, comm, NULL), "recvbuff is NULL");
    REFUSED(collrsAllGatherV(a, 3, b, twos, NULL, type, comm, NULL), "own block has 3 elements");
    REFUSED(collrsAllGatherV(a, 2, b, twos, SIZES(1, 0), type, comm, NULL), "blocks 1 and 0");
    REFUSED(collrsAllGatherV(b + 1, 2, b, twos, SIZES(0, 8), type, comm, NULL), "overlaps");
    REFUSED(collrsAllGatherV(b + 2, 2, b, twos, NULL, type, comm, NULL), "overlaps block 1");
    REFUSED(collrsAllGatherV(a, 2, b, SIZES(2, SIZE_MAX), NULL, type, comm, NULL), "overflows");
    REFUSED(collrsAllGatherV(a, 2, b, twos, SIZES(0, SIZE_MAX / 4), type, comm, NULL), "overflows");
    REFUSED(collrsAllGatherV(a, 2, b, twos, NULL, 99, comm, NULL), "datatype 99");
    REFUSED(collrsGatherV(a, 2, b, twos, NULL, type, 2, comm, NULL), "root is 2");
    REFUSED(collrsGatherV(a, 1, b, twos, NULL, type, 0, comm, NULL), "own block");
    REFUSED(collrsScatterV(a, twos, NULL, b, 2, type, -1, comm, NULL), "root is -1");
    REFUSED(collrsScatterV(a, NULL, NULL, b, 2, type, 0, comm, NULL), "sendcounts is null");
    REFUSED(collrsScatterV(a, twos, NULL, b, 1, type, 0, comm, NULL), "own block");
    REFUSED(collrsAlltoAllV(a, twos, NULL, b, SIZES(1, 2), NULL, type, comm, NULL), "own block");
    REFUSED(collrsAlltoAllV(a, twos, NULL, a, SIZES(2, 3), NULL, type, comm, NULL), "overlaps");
    REFUSED(collrsReduceScatterV(a, twos, NULL, b, 1, type, collrsSum, comm, NULL), "own block");
    /* Both blocks read the memory that the result replaces. */
    REFUSED(collrsReduceScatterV(a, twos, SIZES(0, 0), a, 2, type, collrsSum, comm, NULL),
            "block 1 of sendbuff overlaps");
    REFUSED(collrsReduceScatterV(a, twos, NULL, b, 2, collrsComplex64, collrsMax, comm, NULL),
            "operator max is not defined for type complex64");
  }
  check_usable(comm);
  /* Blocks that are only read may overlap. */
  a[0] = a[1] = 7;
  OK(collrsScatterV(a, twos, SIZES(0, 0), b, 2, type, 0, comm, NULL));
  CHECK(b[0] == 7 && b[1] == 7);
}

TEST(varying_refusals) { run_ranks(PROCESSES, 2, refusals); }

static size_t sent_count;

/* Rank 1 expects 2 elements from rank 0, which sends another count. */
static void counts_disagree(struct ranks *ranks) {
  static int a[100002], b[8];
  size_t *sent = SIZES(2, ranks->rank == 0 ? sent_count : 2);
  collrsResult_t result =
      collrsAlltoAllV(a, sent, NULL, b, SIZES(2, 2), NULL, collrsInt32, ranks->comm, NULL);
  if (result == collrsSuccess && ranks->rank == 0) result = await_error(ranks->comm);
  FAILS(result, collrsInvalidUsage, "alltoallv #1");
  CHECK(strstr(collrsGetLastError(NULL), "passed count"));
  meet();
}

TEST(varying_counts_disagree) {
  static const size_t COUNTS[] = {0, 1, 3, 100000};
  for (size_t i = 0; i < LENGTH(COUNTS); i++) {
    sent_count = COUNTS[i];
    run_ranks(PROCESSES, 2, counts_disagree);
  }
}

/* Rank 0 has other counts for ranks 2 and 3 than the rest have. Their total is the same, unless
 * `sent_count` makes one so large that rank 0 takes other segments. */
static void tables_disagree(struct ranks *ranks) {
  static int a[300000], b[300000];
  size_t *counts = ranks->rank == 0 ? SIZES(5, 5, 3, sent_count) : SIZES(5, 5, 2, 3);
  size_t own = counts[ranks->rank];
  collrsComm_t comm = ranks->comm;
  collrsResult_t result =
      forced->kind == ALL_GATHER
          ? collrsAllGatherV(a, own, b, counts, NULL, collrsInt32, comm, NULL)
          : collrsReduceScatterV(a, counts, NULL, b, own, collrsInt32, collrsSum, comm, NULL);
  if (result == collrsSuccess) result = await_error(comm);
  FAILS(result, collrsInvalidUsage, "v #1");
  const char *error = collrsGetLastError(NULL);
  if (!strstr(error, "count") || strstr(error, "bug")) FAIL("%s: %s", forced->algorithm, error);
  meet();
}

TEST(varying_tables_disagree) {
  for (size_t i = 0; FORCED[i].kind != ALL_TO_ALL; i++)
    for (int large = 0; large < 2; large++) {
      force(&FORCED[i]);
      sent_count = large ? 200000 : 2;
      run_ranks(PROCESSES, 4, tables_disagree);
    }
}
