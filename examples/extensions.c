/* Some calls that NCCL lacks. Run it as `collrs run -n 4 -- ./extensions`, on any even rank count. */
#include <collrs.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static int rank, size;

static void check(collrsResult_t result) {
  if (result == collrsSuccess) return;
  fprintf(stderr, "%s\n", collrsGetLastError(NULL));
  exit(1);
}

/* Rank i contributes i elements. NULL offsets put the blocks back to back. */
static void differing_sizes(collrsComm_t comm) {
  size_t counts[size], total = 0;
  int mine[size], all[size * size];
  for (int i = 0; i < size; i++) {
    counts[i] = i;
    total += counts[i];
    mine[i] = rank;
  }
  check(collrsAllGatherV(mine, counts[rank], all, counts, NULL, collrsInt32, comm, NULL));
  if (rank == 0) printf("gathered %zu elements, and the last is %d\n", total, all[total - 1]);
}

/* The receivers do not know the lengths, so the call allocates its result. */
static void unknown_lengths(collrsComm_t comm) {
  const char *name = rank % 2 ? "odd" : "even";
  const void *data;
  size_t bytes;
  collrsBlobs_t blobs;
  check(collrsAllGatherBytes(name, strlen(name), &blobs, comm, NULL));
  check(collrsBlobsGet(blobs, 1, &data, &bytes, NULL));
  if (rank == 0) printf("rank 1 is %.*s\n", (int)bytes, (const char *)data);
  check(collrsBlobsFree(blobs));
}

/* Rank 0 takes a message with the tag 7 from whichever rank sends one. */
static void any_source(collrsComm_t comm) {
  int value = 42, source;
  if (rank == size - 1) check(collrsSendTagged(&value, 1, collrsInt32, 0, 7, comm, NULL));
  if (rank != 0) return;
  check(collrsRecvTagged(&value, 1, collrsInt32, COLLRS_ANY_SOURCE, 7, &source, comm, NULL));
  printf("rank %d sent %d\n", source, value);
}

/* The ranks form a grid of two columns, and each column sums its ranks' numbers. */
static void mesh(collrsComm_t comm) {
  const int shape[] = {size / 2, 2}, axes[] = {0};
  collrsComm_t column;
  int sum;
  check(collrsCommSplitMesh(comm, 2, shape, 1, axes, &column, NULL));
  check(collrsAllReduce(&rank, &sum, 1, collrsInt32, collrsSum, column, NULL));
  if (rank == 0) printf("the first column's sum is %d\n", sum);
  check(collrsCommDestroy(column));
}

struct best {
  float value;
  int rank;
};

static void argmax(void *left, const void *right, size_t count, void *context) {
  struct best *a = left;
  const struct best *b = right;
  (void)context;
  for (size_t i = 0; i < count; i++)
    if (b[i].value > a[i].value) a[i] = b[i];
}

/* With a custom operator, the count is in its elements and the type is ignored. */
static void custom_operator(collrsComm_t comm) {
  struct best best = {rank == 1 ? 9 : 5, rank};
  collrsRedOp_t op;
  check(collrsRedOpCreateCustom(&op, argmax, NULL, sizeof best, comm));
  check(collrsAllReduce(&best, &best, 1, collrsUint8, op, comm, NULL));
  check(collrsRedOpDestroy(op, comm));
  if (rank == 0) printf("rank %d has the greatest value, %g\n", best.rank, best.value);
}

int main(void) {
  collrsComm_t comm;
  check(collrsCommInitFromEnv(&comm));
  check(collrsCommUserRank(comm, &rank));
  check(collrsCommCount(comm, &size));
  if (size % 2) {
    fprintf(stderr, "this example needs an even number of ranks\n");
    return 1;
  }
  differing_sizes(comm);
  unknown_lengths(comm);
  any_source(comm);
  mesh(comm);
  custom_operator(comm);
  check(collrsCommDestroy(comm));
}
