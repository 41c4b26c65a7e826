/* Every collective against the reference, by size, root, type, operator and layout of the ranks.
 * The Makefile runs these again over other transports. */
#include "calls.h"

#include <stdatomic.h>
#include <stdint.h>
#include <string.h>

static const int RANK_COUNTS[] = {1, 2, 3, 5, 8};
static const collrsRedOp_t OPERATORS[] = {collrsSum,    collrsProd,  collrsMax,
                                          collrsMin,    collrsAvg,   PRE_MUL_SUM,
                                          collrsBitAnd, collrsBitOr, collrsBitXor};

static void on_every_rank_count(enum layout layout, void (*body)(struct ranks *)) {
  for (size_t i = 0; i < LENGTH(RANK_COUNTS); i++) run_ranks(layout, RANK_COUNTS[i], body);
}

/* Around the sizes of an inline frame, a cache line, a page and a segment. */
static void small_sizes(struct ranks *ranks) {
  static const size_t COUNTS[] = {0, 1, 2, 7, 8, 9, 16, 17, 255, 1024, 1025, 8191, 32768, 32769};
  for (size_t i = 0; i < LENGTH(COUNTS); i++) check_every_kind(ranks, COUNTS[i]);
}

TEST(matrix_sizes_processes) { on_every_rank_count(PROCESSES, small_sizes); }
TEST(matrix_sizes_threads) { on_every_rank_count(THREADS, small_sizes); }
TEST(matrix_sizes_one_thread) { on_every_rank_count(ONE_THREAD, small_sizes); }

/* More than a rank's staging memory holds. */
static void large_sizes(struct ranks *ranks) {
  check_every_kind(ranks, 1300021 / ranks->size);
  check_call(ranks, (struct call){ALL_REDUCE, collrsBfloat16, collrsAvg, 2600011, 0, true});
  check_call(ranks, (struct call){BCAST, collrsUint8, collrsSum, 6000001, ranks->size - 1, true});
}

TEST(matrix_large_processes) { on_every_rank_count(PROCESSES, large_sizes); }
TEST(matrix_large_one_thread) { run_ranks(ONE_THREAD, 3, large_sizes); }

static void every_byte_count(struct ranks *ranks) {
  for (size_t count = 1; count <= 130; count++)
    for (enum kind kind = 0; kind < KIND_COUNT; kind++)
      check_call(ranks, (struct call){kind, collrsUint8, collrsSum, count, 1, count % 2});
}

TEST(matrix_every_byte_count) {
  run_ranks(PROCESSES, 2, every_byte_count);
  run_ranks(PROCESSES, 3, every_byte_count);
}

static void every_root(struct ranks *ranks) {
  static const enum kind ROOTED[] = {REDUCE, BROADCAST, BCAST, GATHER, SCATTER};
  for (int root = 0; root < ranks->size; root++)
    for (size_t i = 0; i < LENGTH(ROOTED); i++) {
      check_call(ranks, (struct call){ROOTED[i], collrsFloat64, collrsSum, 33, root, false});
      check_call(ranks, (struct call){ROOTED[i], collrsFloat16, collrsSum, 70001, root, true});
    }
}

TEST(matrix_roots) { on_every_rank_count(PROCESSES, every_root); }

static void every_type_and_operator(struct ranks *ranks) {
  int turn = 0;
  for (const struct type *type = TYPES; type < TYPES + TYPE_COUNT; type++) {
    for (enum kind kind = BROADCAST; kind < KIND_COUNT; kind++)
      check_call(ranks, (struct call){kind, type->code, collrsSum, 37, 0, false});
    for (const collrsRedOp_t *op = OPERATORS; op < OPERATORS + LENGTH(OPERATORS); op++) {
      if (!is_defined(type, *op)) continue;
      int root = turn++ % ranks->size;
      for (enum kind kind = ALL_REDUCE; kind <= REDUCE_SCATTER; kind++)
        check_call(ranks, (struct call){kind, type->code, *op, 67, root, turn % 2});
      size_t count = 150001 / type->size;
      check_call(ranks, (struct call){turn % 3, type->code, *op, count, root, turn / 3 % 2});
    }
  }
}

TEST(matrix_types_processes) { on_every_rank_count(PROCESSES, every_type_and_operator); }
TEST(matrix_types_one_thread) { run_ranks(ONE_THREAD, 3, every_type_and_operator); }

/* Without this, the tests above could pass with any order. */
TEST(reference_data_is_order_sensitive) {
  for (const struct type *type = TYPES; type < TYPES + TYPE_COUNT; type++) {
    /* A few of these always add exactly in f32. */
    if (type->family < REAL || type->code == collrsFloat8e4m3) continue;
    struct data data = {type, collrsSum, 5, 1};
    int differences = 0;
    for (size_t index = 0; index < 509; index++) {
      char tree[16], sequential[16];
      reference_result(&data, index, tree);
      sequential_result(&data, index, sequential);
      differences += memcmp(tree, sequential, type->size) != 0;
    }
    if (differences < 10) FAIL("only %d sums of %s depend on the order", differences, type->name);
  }
}

static void narrow_floats(struct ranks *ranks) {
  /* bf16: 256 + 1 + 1 + 1 + 1 is 260, though 256 + 1 rounds to 256. */
  uint16_t value = ranks->rank == 0 ? 0x4380 : 0x3f80;
  OK(collrsAllReduce(&value, &value, 1, collrsBfloat16, collrsSum, ranks->comm, NULL));
  CHECK(value == 0x4382);
  /* f16: the average of 60000s is 60000, though their sum is too large for the type. */
  value = 0x7b53;
  OK(collrsAllReduce(&value, &value, 1, collrsFloat16, collrsAvg, ranks->comm, NULL));
  CHECK(value == 0x7b53);
}

TEST(matrix_narrow_floats_round_once) { run_ranks(PROCESSES, 5, narrow_floats); }

static atomic_int *arrivals;

static void barriers(struct ranks *ranks) {
  for (int late = 0; late < ranks->size; late++) {
    if (ranks->rank == late) sleep_ms(10);
    arrivals[late]++;
    OK(collrsBarrier(ranks->comm, NULL));
    CHECK(arrivals[late] == ranks->size);
  }
}

TEST(matrix_barrier) {
  for (size_t i = 0; i < LENGTH(RANK_COUNTS); i++) {
    arrivals = shared_memory(RANK_COUNTS[i] * sizeof *arrivals);
    run_ranks(PROCESSES, RANK_COUNTS[i], barriers);
  }
}

/* A root that never waits for a result runs ahead, and fills the queues to its peers. */
static void back_to_back(struct ranks *ranks) {
  for (int i = 0; i < 3000; i++) {
    int value = ranks->rank == 0 ? i : -1;
    OK(collrsBcast(&value, 1, collrsInt32, 0, ranks->comm, NULL));
    CHECK(value == i);
  }
  for (int i = 0; i < 3000; i++) {
    int sum = -1;
    OK(collrsReduce(&i, &sum, 1, collrsInt32, collrsSum, 1, ranks->comm, NULL));
    CHECK(sum == (ranks->rank == 1 ? i * ranks->size : -1));
  }
}

TEST(matrix_back_to_back) { run_ranks(PROCESSES, 3, back_to_back); }
