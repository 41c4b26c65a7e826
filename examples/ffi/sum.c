/* cc sum.c $(pkg-config --cflags --libs collrs) && collrs run -n 4 -- ./a.out */
#include <collrs.h>
#include <stdio.h>
#include <stdlib.h>

static void check(collrsResult_t result) {
  if (result == collrsSuccess) return;
  fprintf(stderr, "%s\n", collrsGetLastError(NULL));
  exit(1);
}

int main(void) {
  collrsComm_t comm;
  int rank;
  check(collrsCommInitFromEnv(&comm));
  check(collrsCommUserRank(comm, &rank));
  double value = rank + 1;
  check(collrsAllReduce(&value, &value, 1, collrsFloat64, collrsSum, comm, NULL));
  check(collrsCommDestroy(comm));
  printf("rank %d: %g\n", rank, value);
}
