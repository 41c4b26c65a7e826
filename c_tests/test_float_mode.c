/* The caller's rounding mode and floating-point traps have no effect on the library. */
#include "harness.h"

#include <fenv.h>
#include <stdlib.h>

static void sum_in_own_mode(int rank, int size) {
  const int modes[] = {FE_TONEAREST, FE_UPWARD, FE_DOWNWARD, FE_TOWARDZERO};
  static int values[1 << 18];
  collrsComm_t comm, child;
  setenv("COLLRS_HOSTID", size == 2 || rank < size / 2 ? "a" : "b", 1);
  collrsUniqueId id = share_id(rank);
  CHECK(fesetround(modes[rank % 4]) == 0);
  int traps = rank % 3 == 1 && feenableexcept(FE_ALL_EXCEPT) != -1 ? FE_ALL_EXCEPT : 0;
  OK(collrsCommInitRank(&comm, size, id, rank));
  OK(collrsCommSplit(comm, 0, 0, &child, NULL));
  for (size_t count = 1; count <= LENGTH(values); count *= 4) {
    for (int repeat = 0; repeat < 2; repeat++) {
      /* The others wait for long enough to time that, and to warn. */
      if (rank == 0 && count == 1) sleep_ms(150);
      for (size_t i = 0; i < count; i++) values[i] = 1 << rank;
      OK(collrsAllReduce(values, values, count, collrsInt, collrsSum, child, NULL));
      CHECK(values[0] == (1 << size) - 1 && values[count - 1] == values[0]);
    }
  }
  OK(collrsCommDestroy(child));
  OK(collrsCommDestroy(comm));
  CHECK(fegetround() == modes[rank % 4] && fegetexcept() == traps);
}

PLAIN_TEST(float_mode_differs_between_ranks) {
  setenv("COLLRS_WARN_INTERVAL", "0.1", 1);
  setenv("COLLRS_DEBUG_FILE", "/dev/null", 1);
  for (int size = 2; size <= 8; size += 2) run_processes(size, sum_in_own_mode);
}
