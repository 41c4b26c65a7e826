/* Operators that the caller defines. */
#include "calls.h"

#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

/* An operator's context, and how to make its data. */
struct operator {
  collrsReduceFn_t combine;
  size_t size;
  void (*make)(void *element, size_t size, uint64_t seed);
};

static uint64_t mix(uint64_t x) {
  x = (x + 1) * 0x9e3779b97f4a7c15u;
  return (x ^ x >> 29) * 0xbf58476d1ce4e5b9u >> 16;
}

/* 3 x 3 matrices: not commutative, and with rounding not associative. */
static void multiply(void *left, const void *right, size_t count, void *context) {
  CHECK(((struct operator *)context)->combine == multiply);
  double(*a)[9] = left;
  const double *b = right;
  for (; count--; a++, b += 9) {
    double product[9] = {0};
    for (int i = 0; i < 27; i++) product[i / 3] += (*a)[i / 9 * 3 + i % 3] * b[i % 3 * 3 + i / 3 % 3];
    memcpy(a, product, sizeof product);
  }
}

static void make_matrix(void *element, size_t size, uint64_t seed) {
  for (size_t i = 0; i < size / 8; i++) ((double *)element)[i] = mix(seed * 9 + i) % 2001 / 999. - 1;
}

/* Tells every tree and every order apart. */
static void scramble(void *left, const void *right, size_t count, void *context) {
  size_t size = ((struct operator *)context)->size;
  CHECK((uintptr_t)left % 16 == 0 && (uintptr_t)right % 16 == 0);
  unsigned char *a = left;
  const unsigned char *b = right;
  /* Each byte takes in the element's far end, so a cut element would show. */
  for (; count--; a += size, b += size)
    for (size_t i = 0; i < size; i++) a[i] = a[i] * 3 + (b[size - 1 - i] ^ a[i] >> 3) * 5 + 1;
}

static void make_bytes(void *element, size_t size, uint64_t seed) {
  uint64_t x = mix(seed);
  for (size_t i = 0; i < size; i++) ((unsigned char *)element)[i] = (x >> i % 32) + i % 251;
}

/* Element `index` of the `ranks` ranks from `first` on, by the fixed tree. */
static void tree(struct operator *op, int first, int ranks, size_t index, void *out) {
  if (ranks == 1) return op->make(out, op->size, index * 16 + first);
  int left = 1;
  while (left * 2 < ranks) left *= 2;
  void *right = malloc(op->size + 16);
  tree(op, first, left, index, out);
  tree(op, first + left, ranks - left, index, right);
  op->combine(out, right, 1, op);
  free(right);
}

static void check_result(struct operator *op, int ranks, size_t first, size_t count, char *got) {
  void *expected = malloc(op->size + 16);
  for (size_t i = 0; i < count; i++) {
    tree(op, 0, ranks, first + i, expected);
    if (memcmp(got + i * op->size, expected, op->size))
      FAIL("%d ranks: element %zu of %zu, of %zu bytes, is wrong", ranks, i, count, op->size);
  }
  memset(got, 0, count * op->size);
  free(expected);
}

/* Every reduction, with about `total` elements from each rank. */
static void check_operator(struct ranks *ranks, struct operator op, size_t total) {
  collrsComm_t comm = ranks->comm;
  int size = ranks->size, rank = ranks->rank;
  size_t each = (total + size - 1) / size, count = each * size, counts[size];
  collrsRedOp_t handle;
  OK(collrsRedOpCreateCustom(&handle, op.combine, &op, op.size, comm));
  char *in = malloc(count * op.size + 1), *out = calloc(count * op.size + 1, 1);
  for (size_t i = 0; i < count; i++) op.make(in + i * op.size, op.size, i * 16 + rank);

  OK(collrsAllReduce(in, out, total, collrsUint8, handle, comm, NULL));
  check_result(&op, size, 0, total, out);
  OK(collrsReduce(in, out, total, collrsUint8, handle, size / 2, comm, NULL));
  if (rank == size / 2) check_result(&op, size, 0, total, out);
  OK(collrsReduceScatter(in, out, each, collrsFloat64, handle, comm, NULL));
  check_result(&op, size, rank * each, each, out);
  /* Even ranks get nothing, odd ones an element, and the last the rest. */
  for (int i = 0; i < size; i++) counts[i] = each > 0 && i % 2;
  if (each > 0) counts[size - 1] = count - (size - 1) / 2;
  OK(collrsReduceScatterV(in, counts, NULL, out, counts[rank], collrsUint8, handle, comm, NULL));
  check_result(&op, size, rank / 2, counts[rank], out);

  /* In place, in the background, and after the handle is gone. */
  collrsRequest_t request;
  OK(collrsGroupStart());
  OK(collrsAllReduce(in, in, total, collrsUint8, handle, comm, NULL));
  OK(collrsRedOpDestroy(handle, comm));
  OK(collrsGroupEndAsync(&request));
  OK(collrsRequestWait(request, -1));
  OK(collrsRequestFree(request));
  check_result(&op, size, 0, total, in);
  free(in);
  free(out);
}

static void matrices(struct ranks *ranks) {
  static const size_t COUNTS[] = {0, 1, 7, 10007};
  for (size_t i = 0; i < LENGTH(COUNTS); i++)
    check_operator(ranks, (struct operator){multiply, 72, make_matrix}, COUNTS[i]);
}

TEST(custom_matrix_products) {
  static const int SIZES[] = {1, 2, 3, 5, 7};
  for (size_t i = 0; i < LENGTH(SIZES); i++) run_ranks(PROCESSES, SIZES[i], matrices);
}

/* Up to more than a frame, a segment and a link hold. */
static void element_sizes(struct ranks *ranks) {
  static const size_t SIZES[] = {1, 3, 33, 4099, 70001, 1200007};
  for (size_t i = 0; i < LENGTH(SIZES); i++) {
    struct operator op = {scramble, SIZES[i], make_bytes};
    check_operator(ranks, op, 1);
    check_operator(ranks, op, SIZES[i] < 33 ? 20011 : 2 + 400000 / SIZES[i]);
  }
}

TEST(custom_element_sizes) {
  run_ranks(PROCESSES, 2, element_sizes);
  run_ranks(PROCESSES, 3, element_sizes);
}

static void scrambled(struct ranks *ranks) {
  check_operator(ranks, (struct operator){scramble, 13, make_bytes}, 3);
  check_operator(ranks, (struct operator){scramble, 1001, make_bytes}, 301);
}

/* No setting takes a custom operator off the tree, not even a ring by name. */
TEST(custom_by_every_algorithm) {
  static const char *SETTINGS[] = {
      "allreduce:ring,reduce:ring,reducescatter:ring",
      "allreduce:one-shot,reduce:direct,reducescatter:direct",
      "allreduce:two-shot,reduce:two-shot,reducescatter:flat",
      "allreduce:flat,reduce:hierarchical-two-shot",
      "allreduce:recursive-doubling",
      "allreduce:halving-doubling,reducescatter:halving",
      "allreduce:binomial,reduce:binomial,reducescatter:binomial",
      "allreduce:hierarchical,reduce:hierarchical,reducescatter:hierarchical",
      "allreduce:hierarchical-two-shot"};
  setenv("COLLRS_DETERMINISTIC", "0", 1);
  run_ranks(PROCESSES, 5, scrambled);
  for (size_t i = 0; i < LENGTH(SETTINGS); i++) {
    setenv("COLLRS_ALGO", SETTINGS[i], 1);
    run_ranks(PROCESSES, 5, scrambled);
  }
}

struct candidate {
  float value;
  int rank;
};

static void keep_greater(void *left, const void *right, size_t count, void *context) {
  (void)context;
  struct candidate *a = left;
  const struct candidate *b = right;
  for (size_t i = 0; i < count; i++)
    if (b[i].value > a[i].value) a[i] = b[i];
}

/* Ties are many, and go to the lowest rank only if the left operand is the lower. */
static void argmax(struct ranks *ranks) {
  static struct candidate best[100003];
  for (size_t i = 0; i < LENGTH(best); i++)
    best[i] = (struct candidate){mix(i * 8 + ranks->rank) % 4, ranks->rank};
  collrsRedOp_t op;
  OK(collrsRedOpCreateCustom(&op, keep_greater, NULL, sizeof *best, ranks->comm));
  OK(collrsAllReduce(best, best, LENGTH(best), collrsUint8, op, ranks->comm, NULL));
  for (size_t i = 0; i < LENGTH(best); i++) {
    int winner = 0;
    for (int rank = 1; rank < ranks->size; rank++)
      if (mix(i * 8 + rank) % 4 > mix(i * 8 + winner) % 4) winner = rank;
    CHECK(best[i].rank == winner && best[i].value == mix(i * 8 + winner) % 4);
  }
}

TEST(custom_argmax) {
  run_ranks(PROCESSES, 1, argmax);
  run_ranks(PROCESSES, 6, argmax);
}

static collrsComm_t own_comm;
static int refusals;

static void call_own_communicator(void *left, const void *right, size_t count, void *context) {
  keep_greater(left, right, count, context);
  FAILS(collrsBarrier(own_comm, NULL), collrsInvalidUsage, "custom operator");
  refusals++;
}

static void abort_own_communicator(void *left, const void *right, size_t count, void *context) {
  keep_greater(left, right, count, context);
  if (own_comm) OK(collrsCommAbort(own_comm));
  own_comm = NULL;
}

static bool in_background;

static collrsResult_t reduce_with(collrsReduceFn_t combine, struct candidate *data, size_t count) {
  collrsRedOp_t op;
  collrsRequest_t request;
  OK(collrsRedOpCreateCustom(&op, combine, NULL, sizeof *data, own_comm));
  OK(collrsGroupStart());
  OK(collrsReduce(data, data, count, collrsUint8, op, 0, own_comm, NULL));
  if (!in_background) return collrsGroupEnd();
  OK(collrsGroupEndAsync(&request));
  collrsResult_t result = collrsRequestWait(request, -1);
  OK(collrsRequestFree(request));
  return result;
}

/* Each of these calls would wait for the operator that makes it. */
static void calls_from_within(struct ranks *ranks) {
  static struct candidate data[1 << 20];
  own_comm = ranks->comm;
  data[0] = (struct candidate){ranks->rank, ranks->rank};
  OK(reduce_with(call_own_communicator, data, 1));
  CHECK(data[0].rank == 1 && (ranks->rank == 1 || refusals == 1));
  check_usable(ranks->comm);
  collrsResult_t result =
      reduce_with(ranks->rank == 0 ? abort_own_communicator : keep_greater, data, LENGTH(data));
  if (ranks->rank == 0) FAILS(result, collrsInvalidUsage, "aborted");
  ranks->comm = own_comm;
  meet();
}

TEST(custom_calls_its_own_communicator) {
  run_ranks(PROCESSES, 2, calls_from_within);
  in_background = true;
  run_ranks(PROCESSES, 2, calls_from_within);
}

enum { GIVEN = 0x11, SCRIBBLED = 0x77 };
static int meetings_left;

static void check_operands(void *left, const void *right, size_t count, void *context) {
  (void)left, (void)context;
  for (; meetings_left > 0; meetings_left--) meet();
  for (size_t i = 0; i < count; i++) CHECK(((const unsigned char *)right)[i] == GIVEN);
}

/* While rank 0 is in its operator, rank 1 aborts and then overwrites memory that rank 0 can map. */
static void owner_moves_on(struct ranks *ranks) {
  enum { BYTES = 1 << 20 };
  void *in, *out = malloc(BYTES);
  collrsRedOp_t op;
  collrsRequest_t request;
  OK(collrsMemAllocHost(&in, BYTES));
  memset(in, GIVEN, BYTES);
  OK(collrsRedOpCreateCustom(&op, check_operands, NULL, 1, ranks->comm));
  /* The peer gets to map the memory. */
  for (int i = 0; i < 20; i++, sleep_ms(2))
    OK(collrsReduce(in, out, BYTES, collrsUint8, collrsMax, 0, ranks->comm, NULL));
  meetings_left = ranks->rank == 0 ? 2 : 0;
  OK(collrsGroupStart());
  OK(collrsReduce(in, out, BYTES, collrsUint8, op, 0, ranks->comm, NULL));
  OK(collrsGroupEndAsync(&request));
  if (ranks->rank == 1) {
    meet();
    OK(collrsCommAbort(ranks->comm));
    ranks->comm = NULL;
    memset(in, SCRIBBLED, BYTES);
    meet();
  }
  /* The call may end either way. */
  collrsRequestWait(request, -1);
  CHECK(meetings_left == 0);
  OK(collrsRequestFree(request));
  OK(collrsMemFree(in));
  free(out);
}

TEST(custom_sees_only_what_ranks_gave) {
  setenv("COLLRS_ZERO_COPY", "always", 1);
  run_ranks(PROCESSES, 2, owner_moves_on);
}

static size_t least_size;

static void sizes_disagree(struct ranks *ranks) {
  static char data[100000];
  collrsRedOp_t op;
  collrsComm_t comm = ranks->comm;
  REFUSED(collrsRedOpCreateCustom(&op, keep_greater, NULL, 0, comm), "0 bytes");
  REFUSED(collrsRedOpCreateCustom(&op, keep_greater, NULL, SIZE_MAX, comm), "elementSize");
  REFUSED(collrsRedOpCreateCustom(&op, NULL, NULL, 8, comm), "combine is null");
  REFUSED(collrsRedOpCreateCustom(NULL, keep_greater, NULL, 8, comm), "op is null");
  OK(collrsRedOpCreateCustom(&op, keep_greater, NULL, least_size + 8 * ranks->rank, comm));
  REFUSED(collrsAllReduce(data, data, SIZE_MAX / 8, collrsUint8, op, comm, NULL), "overflows");
  FAILS(collrsAllReduce(data, data, 1, collrsUint8, op, comm, NULL), collrsInvalidUsage,
        "passed type");
  meet();
}

TEST(custom_refusals_and_mismatches) {
  for (least_size = 8; least_size <= 80000; least_size *= 100)
    run_ranks(PROCESSES, 2, sizes_disagree);
}
