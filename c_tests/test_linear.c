/* The processor time of outstanding work grows in step with its amount, in any order. */
#include "calls.h"

#include <stdlib.h>
#include <time.h>

/* Linear work gives a ratio of 25, and quadratic work one of 625. */
enum { FEW = 1600, MANY = 25 * FEW, MOST_RATIO = 125, GO = INT_MAX };
/* The smallest count of a message that waits for its receive. */
enum { LARGE = (64 << 10) / sizeof(int) + 1 };

enum order { FORWARD, REVERSE, SHUFFLED };

/* The numbers below `count`. */
static int *permutation(enum order order, int count) {
  int *numbers = malloc(count * sizeof *numbers);
  unsigned seed = 1;
  for (int i = 0; i < count; i++) numbers[i] = order == REVERSE ? count - 1 - i : i;
  for (int i = 1; order == SHUFFLED && i < count; i++) {
    int other = rand_r(&seed) % (i + 1);
    numbers[i] = numbers[other];
    numbers[other] = i;
  }
  return numbers;
}

static void finish_all(collrsRequest_t *requests, enum order order, int count) {
  int *turns = permutation(order, count);
  for (int i = 0; i < count; i++) {
    collrsResult_t result = collrsRequestTest(requests[turns[i]]);
    OK(result == collrsInProgress ? collrsRequestWait(requests[turns[i]], -1) : result);
    OK(collrsRequestFree(requests[turns[i]]));
  }
  free(turns);
  free(requests);
}

/* One rank lets the other go on. */
static void signal_from(int rank, struct ranks *ranks) {
  if (ranks->rank == rank) OK(collrsSendTagged(NULL, 0, collrsInt, !rank, GO, ranks->comm, NULL));
  else OK(collrsRecvTagged(NULL, 0, collrsInt, rank, GO, NULL, ranks->comm, NULL));
}

static void (*scenario)(struct ranks *, int count);

static double cost(struct ranks *ranks, int count) {
  clock_t start = clock();
  scenario(ranks, count);
  return (double)(clock() - start) / CLOCKS_PER_SEC;
}

/* A busy machine can spoil one measurement, but makes no quadratic work look linear. */
static void compare(struct ranks *ranks) {
  for (int tries = 3;; tries--) {
    double few = cost(ranks, FEW), many = cost(ranks, MANY);
    int is_steep = many > MOST_RATIO * few, any;
    OK(collrsAllReduce(&is_steep, &any, 1, collrsInt, collrsMax, ranks->comm, NULL));
    if (!any) return;
    if (tries == 1 && is_steep) FAIL("%d took %.3f s, and %d took %.3f s", FEW, few, MANY, many);
    if (tries == 1) return;
  }
}

static void check_linear(int size, void (*body)(struct ranks *, int count)) {
  scenario = body;
  run_ranks(PROCESSES, size, compare);
}

static struct {
  /* That of the receives, against the sends, and of the waits. */
  enum order order;
  bool one_group, one_tag, any_source, unexpected, large;
} shape;

/* Rank 1 sends to rank 0. One of them posts all its side before the other starts. */
static void messages(struct ranks *ranks, int count) {
  int size = shape.large ? LARGE : 1, posted = shape.one_group ? 1 : count;
  bool sends = ranks->rank == 1, is_first = sends == shape.unexpected;
  /* Message i starts at element i, so large ones overlap. */
  int *data = calloc(count + size, sizeof *data);
  for (int i = 0; sends && i < count + size; i++) data[i] = i;
  int *turns = permutation(sends || shape.one_tag ? FORWARD : shape.order, count);
  int source = shape.any_source ? COLLRS_ANY_SOURCE : 1;
  collrsRequest_t *requests = calloc(posted, sizeof *requests);
  if (!is_first) signal_from(shape.unexpected, ranks);
  for (int turn = 0; turn < count; turn++) {
    int i = turns[turn], tag = shape.one_tag ? 0 : i;
    if (turn < posted) OK(collrsGroupStart());
    if (sends) OK(collrsSendTagged(data + i, size, collrsInt, 0, tag, ranks->comm, NULL));
    else OK(collrsRecvTagged(data + i, size, collrsInt, source, tag, NULL, ranks->comm, NULL));
    if (turn >= count - posted) OK(collrsGroupEndAsync(&requests[turn % posted]));
  }
  if (is_first) signal_from(shape.unexpected, ranks);
  finish_all(requests, shape.order, posted);
  for (int i = 0; i < count; i++) CHECK(data[i] == i);
  free(turns);
  free(data);
}

PLAIN_TEST(linear_requests_with_one_tag) {
  shape.one_tag = true;
  check_linear(2, messages);
}

PLAIN_TEST(linear_requests_with_shuffled_tags) {
  shape.order = SHUFFLED;
  check_linear(2, messages);
}

PLAIN_TEST(linear_group_with_reversed_tags) {
  shape.order = REVERSE, shape.one_group = true;
  check_linear(2, messages);
  shape.any_source = true;
  check_linear(2, messages);
}

PLAIN_TEST(linear_unexpected_messages) {
  shape.order = REVERSE, shape.one_group = shape.unexpected = true;
  check_linear(2, messages);
  shape.order = SHUFFLED, shape.any_source = true;
  check_linear(2, messages);
}

static void few_messages(struct ranks *ranks) { messages(ranks, FEW); }

/* Their copies would hide the cost of matching, so this checks only what arrives. */
TEST(linear_large_messages) {
  shape.order = SHUFFLED, shape.one_group = shape.unexpected = shape.large = true;
  run_ranks(PROCESSES, 2, few_messages);
}

static void to_self(struct ranks *ranks, int count) {
  int *out = permutation(FORWARD, count), *in = calloc(count, sizeof *in);
  int *turns = permutation(SHUFFLED, count);
  OK(collrsGroupStart());
  for (int i = 0; i < count; i++) {
    OK(collrsSendTagged(out + i, 1, collrsInt, 0, i, ranks->comm, NULL));
    OK(collrsRecvTagged(in + turns[i], 1, collrsInt, 0, turns[i], NULL, ranks->comm, NULL));
  }
  OK(collrsGroupEnd());
  for (int i = 0; i < count; i++) CHECK(in[i] == i);
  free(out), free(in), free(turns);
}

PLAIN_TEST(linear_sends_to_self) { check_linear(1, to_self); }

/* Rank 0 queues, twice over, a receive of each element, a sum of them all, and a sum of each. All
 * but the first receives wait for their memory. */
static void held_back(struct ranks *ranks, int count) {
  int length = count / 4, *data = calloc(length, sizeof *data), started = 0;
  collrsComm_t comm = ranks->comm;
  collrsRequest_t *requests = calloc(count + 2, sizeof *requests);
  if (ranks->rank == 1) signal_from(0, ranks);
  for (int step = 0; step < 2 * (2 * length + 1); step++) {
    int i = step % (2 * length + 1), *at = data + (i < length ? i : i - length - (i > length));
    if (ranks->rank == 0) OK(collrsGroupStart());
    if (ranks->rank == 1 && i < length) *at = i;
    if (i >= length)
      OK(collrsAllReduce(at, at, i == length ? length : 1, collrsInt, collrsSum, comm, NULL));
    else if (ranks->rank == 0) OK(collrsRecv(at, 1, collrsInt, 1, comm, NULL));
    else OK(collrsSend(at, 1, collrsInt, 0, comm, NULL));
    if (ranks->rank == 0) OK(collrsGroupEndAsync(&requests[started++]));
  }
  if (ranks->rank == 0) signal_from(0, ranks);
  finish_all(requests, REVERSE, started);
  for (int i = 0; i < length; i++) CHECK(data[i] == 4 * i);
  free(data);
}

PLAIN_TEST(linear_work_that_waits_for_memory) { check_linear(2, held_back); }

/* A group indexes its communicators once it has many. Each must keep its calls, in order. */
TEST(linear_communicators_in_a_group) {
  enum { SIZE = 50, STEPS = 4 };
  collrsComm_t comms[SIZE];
  int values[SIZE][STEPS + 1] = {{0}}, echoes[SIZE];
  for (int i = 0; i < SIZE; i++) OK(collrsCommInitAll(&comms[i], 1, NULL));
  OK(collrsGroupStart());
  for (int i = 0; i < SIZE; i++) {
    values[i][0] = i;
    OK(collrsSend(values[i], 1, collrsInt, 0, comms[i], NULL));
  }
  for (int step = 0; step < STEPS; step++)
    for (int i = SIZE - 1; i >= 0; i--)
      OK(collrsAllGather(&values[i][step], &values[i][step + 1], 1, collrsInt, comms[i], NULL));
  for (int i = 0; i < SIZE; i++) OK(collrsRecv(&echoes[i], 1, collrsInt, 0, comms[i], NULL));
  OK(collrsGroupEnd());
  for (int i = 0; i < SIZE; i++) {
    CHECK(values[i][STEPS] == i && echoes[i] == i);
    OK(collrsCommDestroy(comms[i]));
  }
}
