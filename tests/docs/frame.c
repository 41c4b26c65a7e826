/* The manual's C fragments, each with what it needs and a check of what it did. It runs on three
 * ranks. */
#include <assert.h>
#include <collrs.h>
#include <stdio.h>
#include <stdlib.h>

static int rank, nranks;

static void statistics(collrsComm_t comm) {
  uint64_t rows = 64;
  // EXAMPLE statistics.md#from-a-program
}

/* Rank 2 dies, once the others are past the earlier fragments. */
static collrsResult_t step(collrsComm_t comm) {
  int size;
  char word = 0;
  if (rank == 2) {
    for (int peer = 0; peer < 2; peer++) collrsRecv(&word, 1, collrsInt8, peer, comm, NULL);
    _Exit(0);
  }
  collrsCommCount(comm, &size);
  if (size == 3) collrsSend(&word, 1, collrsInt8, 2, comm, NULL);
  return collrsBarrier(comm, NULL);
}

static collrsComm_t recovery(collrsComm_t comm) {
  int size;
  // EXAMPLE recovery.md#recovery
  assert(!collrsCommCount(comm, &size) && size == 2 && members[1] == 1);
  return comm;
}

int main(void) {
  collrsComm_t comm;
  setvbuf(stdout, NULL, _IOLBF, 0);
  assert(!collrsCommInitFromEnv(&comm));
  assert(!collrsCommUserRank(comm, &rank) && !collrsCommCount(comm, &nranks));
  statistics(comm);
  /* The fragments leave out their checks of each result. */
  assert(!*collrsGetLastError(NULL));
  return collrsCommDestroy(recovery(comm));
}
