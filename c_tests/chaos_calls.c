/* The calls that the chaos soak makes. Their data can be worked out from the seed alone. */
#include "chaos.h"

enum { COUNT_BITS = 16, MOST = SLOTS << COUNT_BITS };
enum kind {
  ALLREDUCE,
  REDUCE,
  REDUCESCATTER,
  BROADCAST,
  ALLGATHER,
  ALLTOALL,
  GATHER,
  SCATTER,
  RING,
  SPLIT,
  KINDS
};

static uint32_t input[MOST], output[MOST];

/* A rank's input is a line, so a sum of inputs is one too. */
struct line {
  uint32_t start, step;
};

static struct line line_of(uint64_t seed, int rank) {
  uint64_t bits = mix(seed, rank);
  return (struct line){bits, bits >> 32};
}

/* The sum over ranks `first`, `first + stride`, ... */
static struct line sum_of(uint64_t seed, int size, int first, int stride) {
  struct line sum = {0, 0};
  for (int rank = first; rank < size; rank += stride) {
    sum.start += line_of(seed, rank).start;
    sum.step += line_of(seed, rank).step;
  }
  return sum;
}

static void expect(uint64_t seed, const uint32_t *got, size_t count, struct line line,
                   size_t from) {
  for (size_t i = 0; i < count; i++)
    if (got[i] != (uint32_t)(line.start + (from + i) * line.step))
      FAIL("wrong result: element %zu of %zu, call seed %#lx", i, count, (unsigned long)seed);
}

static collrsResult_t ring(collrsComm_t comm, int to, int from, size_t count) {
  OK(collrsGroupStart());
  collrsSend(input, count, collrsUint32, to, comm, NULL);
  collrsRecv(output, count, collrsUint32, from, comm, NULL);
  return collrsGroupEnd();
}

/* Sums over the ranks of equal parity, in a communicator of their own. */
static collrsResult_t split_and_sum(collrsComm_t comm, int rank, size_t count) {
  collrsComm_t half;
  collrsResult_t result = collrsCommSplit(comm, rank % 2, 0, &half, NULL);
  if (result != collrsSuccess) return result;
  result = collrsAllReduce(input, output, count, collrsUint32, collrsSum, half, NULL);
  OK(collrsCommDestroy(half));
  return result;
}

collrsResult_t random_call(collrsComm_t comm, int rank, int size, uint64_t seed,
                           uint64_t *completed, uint64_t *unsure) {
  const collrsDataType_t type = collrsUint32;
  uint64_t state = seed;
  enum kind kind = draw(&state) % KINDS;
  size_t count = draw_size(&state, COUNT_BITS);
  int root = draw(&state) % size, before = (rank + size - root) % size;
  bool blocks = kind == REDUCESCATTER || kind == ALLTOALL || kind == SCATTER;
  struct line own = line_of(seed, rank), sum = sum_of(seed, size, 0, 1);
  for (size_t i = 0; i < count * (blocks ? size : 1); i++) input[i] = own.start + i * own.step;

  collrsResult_t result;
  switch (kind) {
  case ALLREDUCE:
    result = collrsAllReduce(input, output, count, type, collrsSum, comm, NULL);
    break;
  case REDUCE:
    result = collrsReduce(input, output, count, type, collrsSum, root, comm, NULL);
    break;
  case REDUCESCATTER:
    result = collrsReduceScatter(input, output, count, type, collrsSum, comm, NULL);
    break;
  case BROADCAST: result = collrsBroadcast(input, output, count, type, root, comm, NULL); break;
  case ALLGATHER: result = collrsAllGather(input, output, count, type, comm, NULL); break;
  case ALLTOALL: result = collrsAlltoAll(input, output, count, type, comm, NULL); break;
  case GATHER: result = collrsGather(input, output, count, type, root, comm, NULL); break;
  case SCATTER: result = collrsScatter(input, output, count, type, root, comm, NULL); break;
  case RING: result = ring(comm, (rank + root) % size, before, count); break;
  default: result = split_and_sum(comm, rank, count);
  }
  if (result != collrsSuccess) {
    *unsure += kind == SPLIT;
    return result;
  }

  *completed += kind != RING;
  if (kind == ALLREDUCE || (kind == REDUCE && rank == root)) expect(seed, output, count, sum, 0);
  if (kind == REDUCESCATTER) expect(seed, output, count, sum, rank * count);
  if (kind == BROADCAST) expect(seed, output, count, line_of(seed, root), 0);
  if (kind == SCATTER) expect(seed, output, count, line_of(seed, root), rank * count);
  if (kind == RING) expect(seed, output, count, line_of(seed, before), 0);
  if (kind == SPLIT) expect(seed, output, count, sum_of(seed, size, rank % 2, 2), 0);
  if (kind == ALLGATHER || kind == ALLTOALL || (kind == GATHER && rank == root))
    for (int peer = 0; peer < size; peer++)
      expect(seed, output + peer * count, count, line_of(seed, peer), blocks ? rank * count : 0);
  scene->checked++;
  return collrsSuccess;
}
