/* Calls share what is kept of earlier ones, whatever their sizes and buffers. */
#include "calls.h"

#include <stdlib.h>
#include <string.h>

/* Each rank is the late one in turn, so that every step of a call is somewhere left waiting. */
static void repeats(struct ranks *ranks) {
  static const size_t COUNTS[] = {1, 8, 9, 250, 2048};
  for (size_t i = 0; i < LENGTH(COUNTS); i++)
    for (enum kind kind = 0; kind < KIND_COUNT; kind++)
      for (int turn = 0; turn < 2 * (ranks->size + 1); turn++) {
        if (turn / 2 == ranks->rank + 1 && i == 1) sleep_ms(1);
        collrsDataType_t type = i == 3 ? collrsBfloat16 : collrsFloat32;
        check_call(ranks, (struct call){kind, type, collrsSum, COUNTS[i], 1, turn % 2});
      }
}

TEST(repeat_gives_the_same_bits_by_every_algorithm) {
  static const char *const ALGORITHMS[] = {"direct,allreduce:one-shot", "binomial", "two-shot",
                                           "bruck,allreduce:recursive-doubling", "flat"};
  run_ranks(PROCESSES, 2, repeats);
  for (size_t i = 0; i < LENGTH(ALGORITHMS); i++) {
    setenv("COLLRS_ALGO", ALGORITHMS[i], 1);
    run_ranks(PROCESSES, 3 + i % 3, repeats);
  }
}

/* Sizes on both sides of each power of two, and more kinds of call than a rank keeps programs for. */
static void changes(struct ranks *ranks) {
  static const collrsDataType_t TYPES[] = {collrsUint8, collrsBfloat16, collrsInt32, collrsFloat64};
  for (int lap = 0; lap < 2; lap++)
    for (size_t type = 0; type < LENGTH(TYPES); type++)
      for (enum kind kind = 0; kind < KIND_COUNT; kind++)
        for (size_t bit = 0; bit < 11; bit++)
          for (size_t count = 1 << bit; count <= (1u << bit) + 1; count++)
            check_call(ranks, (struct call){kind, TYPES[type], count % 2 ? collrsMax : collrsSum,
                                            count, count % ranks->size, (bit + lap) % 2});
}

PLAIN_TEST(repeat_with_changing_sizes_and_kinds) { run_ranks(PROCESSES, 3, changes); }

static collrsResult_t sum(void *in, void *out, size_t count, struct ranks *ranks) {
  return collrsAllReduce(in, out, count, collrsInt32, collrsSum, ranks->comm, NULL);
}

static void bad_repeats(struct ranks *ranks) {
  int in[9] = {1, 2, 3, 4, 5, 6, 7, 8, 9}, out[9];
  for (size_t count = 7; count <= 8; count++) OK(sum(in, out, count, ranks));
  OK(collrsBcast(in, 8, collrsInt32, 0, ranks->comm, NULL));
  REFUSED(sum(NULL, out, 8, ranks), "sendbuff is NULL");
  REFUSED(sum(in, in + 1, 8, ranks), "partly overlap");
  REFUSED(collrsBcast(in, 8, collrsInt32, -1, ranks->comm, NULL), "root is -1");

  memset(out, 0, sizeof out);
  OK(collrsGroupStart());
  OK(sum(in, out, 8, ranks));
  CHECK(out[7] == 0);
  OK(collrsGroupEnd());
  CHECK(out[7] == 16);

  FAILS(sum(in, out, 7 + ranks->rank, ranks), collrsInvalidUsage, "count");
  FAILS(sum(in, out, 8, ranks), collrsInvalidUsage, "count");
}

TEST(repeat_is_checked_grouped_and_compared_as_any_call) {
  setenv("COLLRS_DEBUG", "off", 1);
  run_ranks(PROCESSES, 2, bad_repeats);
}
