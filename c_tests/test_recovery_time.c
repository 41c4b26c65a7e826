/* Times the way from a kill to the end of the first collective on the shrunken communicator, on the
 * last rank to get there. RECOVERY_KILLS sets the number of samples. */
#include "harness.h"

#include <stdio.h>
#include <stdlib.h>

enum { RANKS = 8, COUNT = 1024, WARM_CALLS = 50 };

static int victim;
static struct {
  double killed, resumed[RANKS];
} *times;

static void kill_and_go_on(struct ranks *ranks) {
  static int ones[COUNT], sums[COUNT];
  for (int i = 0; i < COUNT; i++) ones[i] = 1;
  for (int call = 0; !collrsAllReduce(ones, sums, COUNT, collrsInt, collrsSum, ranks->comm, NULL);
       call++) {
    if (ranks->rank != victim || call < WARM_CALLS) continue;
    times->killed = seconds();
    die();
  }
  collrsComm_t next;
  OK(collrsCommRecover(ranks->comm, &next, NULL, NULL, NULL));
  OK(collrsCommDestroy(ranks->comm));
  ranks->comm = next;
  OK(collrsAllReduce(ones, sums, COUNT, collrsInt, collrsSum, next, NULL));
  times->resumed[ranks->rank] = seconds();
  CHECK(sums[COUNT - 1] == RANKS - 1);
}

static int ascending(const void *left, const void *right) {
  double first = *(const double *)left, second = *(const double *)right;
  return (first > second) - (first < second);
}

TEST(recovery_time) {
  const char *setting = getenv("RECOVERY_KILLS");
  int kills = setting ? atoi(setting) : RANKS;
  CHECK(kills > 0 && kills <= 10000);
  double samples[kills];
  times = shared_memory(sizeof *times);
  for (int kill = 0; kill < kills; kill++) {
    victim = kill % RANKS;
    run_ranks(PROCESSES, RANKS, kill_and_go_on);
    qsort(times->resumed, RANKS, sizeof(double), ascending);
    samples[kill] = times->resumed[RANKS - 1] - times->killed;
  }
  qsort(samples, kills, sizeof *samples, ascending);
  printf("  %d kills among %d ranks: median %.1f ms, worst %.1f ms\n", kills, RANKS,
         1e3 * samples[kills / 2], 1e3 * samples[kills - 1]);
  /* Far above the real times, so that a busy machine passes. */
  CHECK(samples[kills / 2] < 2);
}
