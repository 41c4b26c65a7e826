/* Every collective against the reference: by size, type, operator and kind of memory. */
#include "trial.h"

#include <stdlib.h>

static void sizes(struct team *team) {
  static const size_t COUNTS[] = {0, 1, 2, 1025, 33334};
  for (size_t i = 0; i < LENGTH(COUNTS); i++) try_every_kind(team, COUNTS[i], DEVICE);
}

/* Even a brief run has all these rank counts. */
TEST(bridge_sizes) {
  for (int size = 1; size <= 4; size++) run_team(bridge, size, sizes);
}

TEST(threads_sizes) {
  for (int size = 2; size <= 8; size += 3) run_team(threads, size, sizes);
}

TEAM_TEST(tcp, sizes, 3)
TEAM_TEST(hosts, sizes, 4)
TEAM_TEST(spread, sizes, 2, 3, 2)
TEAM_TEST(direct, sizes, 4, 2, 3)
TEAM_TEST(grouped, sizes, 2, 5, 8)

/* More than the staging memory holds. */
static void large(struct team *team) {
  try_call(team, (struct call){ALL_REDUCE, collrsBfloat16, collrsAvg, 2600011, 0, true}, DEVICE,
           DEVICE);
  try_call(team, (struct call){BCAST, collrsUint8, collrsSum, 6000001, 1, true}, DEVICE, DEVICE);
  try_call(team, (struct call){ALL_TO_ALL, collrsInt64, collrsSum, 300007, 0, false}, DEVICE,
           DEVICE);
}

TEAM_TEST(bridge, large, 2)
TEAM_TEST(tcp, large, 2)
TEAM_TEST(direct, large, 2)
TEAM_TEST(grouped, large, 3)

static void many_chunks(struct team *team) {
  try_every_kind(team, 5001, DEVICE);
  try_every_kind(team, 5002, DEVICE);
}

TEST(bridge_many_chunks) {
  setenv("COLLRS_CHUNK_SIZE", "4K", 1);
  setenv("COLLRS_STAGING_SIZE", "64K", 1);
  for (int size = 2; size <= 4; size++) run_team(bridge, size, many_chunks);
  run_team(hosts, 3, many_chunks);
}

static void types_and_operators(struct team *team) {
  static const collrsRedOp_t OPERATORS[] = {collrsSum,    collrsProd,  collrsMax,
                                            collrsMin,    collrsAvg,   PRE_MUL_SUM,
                                            collrsBitAnd, collrsBitOr, collrsBitXor};
  int turn = 0;
  for (const struct type *type = TYPES; type < TYPES + TYPE_COUNT; type++)
    for (const collrsRedOp_t *op = OPERATORS; op < OPERATORS + LENGTH(OPERATORS); op++) {
      if (!is_defined(type, *op)) continue;
      turn++;
      struct call call = {turn % 3, type->code, *op, 67 + turn, turn % team->size, turn / 3 % 2};
      try_call(team, call, DEVICE, DEVICE);
    }
}

TEAM_TEST(bridge, types_and_operators, 3, 1)
TEAM_TEST(direct, types_and_operators, 3)
TEAM_TEST(grouped, types_and_operators, 5)

/* The scalar reaches the device by a copy that is still queued when the call is made. */
static void device_multiplier(struct team *team) {
  for (size_t count = 1000; count < 1003; count++)
    for (enum kind kind = ALL_REDUCE; kind <= REDUCE_SCATTER; kind++) {
      collrsDataType_t type = kind == REDUCE ? collrsFloat64 : collrsFloat16;
      try_call(team, (struct call){kind, type, PRE_MUL_SUM, count, 0, count % 2}, DEVICE, DEVICE);
    }
}

TEAM_TEST(bridge, device_multiplier, 2, 1)
TEAM_TEST(direct, device_multiplier, 2)
TEAM_TEST(threads, device_multiplier, 3)

static void pinned_and_managed(struct team *team) {
  for (enum residence memory = PINNED; memory <= MANAGED; memory++) {
    try_every_kind(team, 7, memory);
    try_every_kind(team, 20000, memory);
  }
}

TEAM_TEST(bridge, pinned_and_managed, 2, 3, 1)
TEAM_TEST(tcp, pinned_and_managed, 2)
TEAM_TEST(direct, pinned_and_managed, 2)
TEAM_TEST(threads, pinned_and_managed, 2)

/* Kinds of memory differ between a call's buffers, and between ranks. Only the bridge lets
 * pageable memory meet the others. */
static void mixed_memory(struct team *team) {
  int kinds = team->arrangement < direct ? RESIDENCES : PAGEABLE;
  for (int turn = 0; turn < kinds * kinds; turn++) {
    struct call call = {turn % KIND_COUNT, collrsFloat32, collrsSum, 3001,
                        turn % team->size, false};
    int own = turn + team->own.rank * 5;
    try_call(team, call, own % kinds, own / kinds % kinds);
  }
}

TEAM_TEST(bridge, mixed_memory, 3, 2, 2)
TEAM_TEST(hosts, mixed_memory, 3)
TEAM_TEST(direct, mixed_memory, 3)
TEAM_TEST(threads, mixed_memory, 3)

/* Blocks of unequal sizes, some empty, with gaps between them. Each holds a series. */
static void varying_sizes(struct team *team) {
  enum { ROOM = 4000, GAP = -1000000 };
  int rank = team->own.rank, size = team->size, root = size - 1;
  collrsComm_t comm = team->own.comm;
  CUstream stream = team->own.stream;
  size_t counts[MOST_RANKS], pair_counts[MOST_RANKS], offsets[MOST_RANKS], total = size * ROOM;
  for (int peer = 0; peer < size; peer++) {
    counts[peer] = (peer + 2) % 3 * 1501;
    pair_counts[peer] = (peer + rank) % 3 * 1003;
    offsets[peer] = (size - 1 - peer) * ROOM;
  }
  int32_t *input = new_series(total, rank * 100000), *outputs[5];
  for (size_t i = 0; i < LENGTH(outputs); i++) outputs[i] = new_series(total, GAP);
  size_t own = counts[rank];
  OK(collrsAllGatherV(input, own, outputs[0], counts, offsets, collrsInt32, comm, stream));
  OK(collrsGatherV(input, own, outputs[1], counts, offsets, collrsInt32, root, comm, stream));
  OK(collrsAlltoAllV(input, pair_counts, offsets, outputs[2], pair_counts, offsets, collrsInt32,
                     comm, stream));
  OK(collrsScatterV(input, counts, offsets, outputs[3], own, collrsInt32, root, comm, stream));
  OK(collrsReduceScatterV(input, counts, offsets, outputs[4], own, collrsInt32, collrsMax, comm,
                          stream));
  FINISH(stream);

  for (int peer = 0; peer < size; peer++) {
    size_t filled[] = {counts[peer], rank == root ? counts[peer] : 0, pair_counts[peer]};
    for (int i = 0; i < 3; i++) {
      size_t end = offsets[peer] + filled[i];
      expect_series(outputs[i] + offsets[peer], filled[i],
                    peer * 100000 + (i == 2 ? offsets[rank] : 0));
      expect_series(outputs[i] + end, ROOM - filled[i], GAP + end);
    }
  }
  for (int i = 3; i < 5; i++) {
    expect_series(outputs[i], own, root * 100000 + offsets[rank]);
    expect_series(outputs[i] + own, total - own, GAP + own);
  }
}

TEAM_TEST(bridge, varying_sizes, 3, 4, 2)
TEAM_TEST(tcp, varying_sizes, 3)
TEAM_TEST(direct, varying_sizes, 3, 4)
TEAM_TEST(threads, varying_sizes, 3, 4)

/* Only its pointer says that rank 1, with nothing to give and no stream, is in a device call. */
static void empty_share(struct team *team) {
  struct member *own = &team->own;
  int32_t *input = new_series(10, 5), *output = new_series(10, 0);
  OK(collrsGatherV(input, own->rank ? 0 : 10, output, (size_t[]){10, 0}, (size_t[]){0, 10},
                   collrsInt32, 0, own->comm, NULL));
  FINISH(NULL);
  OK(settle(own->comm));
  expect_series(output, 10, own->rank ? 0 : 5);
}

TEAM_TEST(bridge, empty_share, 2)
TEAM_TEST(direct, empty_share, 2)
TEAM_TEST(threads, empty_share, 2)

TEST(bridge_varying_chunks) {
  setenv("COLLRS_CHUNK_SIZE", "1K", 1);
  run_team(bridge, 4, varying_sizes);
  run_team(hosts, 3, varying_sizes);
}

static void keep_right(void *left, const void *right, size_t count, void *context) {
  (void)context;
  for (size_t i = 0; i < count; i++) ((int32_t *)left)[i] = ((const int32_t *)right)[i];
}

/* A function of the host's can run only where the data passes through the host. */
static void custom_operator(struct team *team) {
  struct member *own = &team->own;
  int32_t *data = new_series(5000, own->rank * 10);
  collrsRedOp_t op;
  OK(collrsRedOpCreateCustom(&op, keep_right, NULL, 4, own->comm));
  collrsResult_t result =
      collrsAllReduce(data, data, 5000, collrsInt32, op, own->comm, own->stream);
  if (team->arrangement != threads) OK(result);
  else REFUSED(result, "custom");
  FINISH(own->stream);
  expect_series(data, 5000, (result ? own->rank : team->size - 1) * 10);
  try_allreduce(team);
}

TEAM_TEST(bridge, custom_operator, 3)
TEAM_TEST(direct, custom_operator, 2)
TEAM_TEST(threads, custom_operator, 2)

/* The custom operator takes the bridge, so it would read its input before the broadcast came. */
static void chained_across_paths(struct team *team) {
  struct member *own = &team->own;
  int32_t *data = new_series(100, own->rank), *other = new_series(100, 10 + own->rank);
  collrsRedOp_t op;
  OK(collrsRedOpCreateCustom(&op, keep_right, NULL, 4, own->comm));
  for (int is_chained = 1; is_chained >= 0; is_chained--) {
    OK(collrsGroupStart());
    OK(collrsBcast(data, 100, collrsInt32, 0, own->comm, own->stream));
    OK(collrsAllReduce(is_chained ? data : other, other, 100, collrsInt32, op, own->comm,
                       own->stream));
    if (is_chained) FAILS(collrsGroupEnd(), collrsInvalidUsage, "separate groups");
    else OK(collrsGroupEnd());
  }
  FINISH(own->stream);
  expect_series(data, 100, 0);
  expect_series(other, 100, 11);
}

TEAM_TEST(direct, chained_across_paths, 2)
