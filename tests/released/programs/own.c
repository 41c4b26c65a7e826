#include "check.h"
#include <collrs.h>
#include <string.h>

static void append_digits(void *left, const void *right, size_t count, void *context) {
  for (size_t i = 0; i < count; i++)
    ((int *)left)[i] = ((int *)left)[i] * *(int *)context + ((const int *)right)[i];
}

int main(void) {
  collrsComm_t world, comm;
  int rank, base = 10;
  OK(collrsCommInitFromEnv(&world));
  OK(collrsCommUserRank(world, &rank));

  collrsConfig_t config = COLLRS_CONFIG_INITIALIZER;
  config.commName = "reversed";
  OK(collrsCommSplit(world, 0, -rank, &comm, &config));
  /* The library must write nothing past a struct of this version. */
  struct {
    collrsCommProperties_t properties;
    uint64_t first_guard;
    collrsStats_t totals;
    uint64_t second_guard;
    collrsStatistic_t rows;
    uint64_t third_guard;
  } out = {COLLRS_COMM_PROPERTIES_INITIALIZER, 7, COLLRS_STATS_INITIALIZER, 7,
           COLLRS_STATISTIC_INITIALIZER,       7};
  OK(collrsCommQueryProperties(comm, &out.properties));
  CHECK(out.properties.rank == RANKS - 1 - rank && out.properties.nRanks == RANKS);

  float *mean;
  OK(collrsMemAllocHost((void **)&mean, sizeof *mean));
  *mean = rank * 2;
  OK(collrsAllReduce(mean, mean, 1, collrsFloat32, collrsAvg, comm, NULL));
  CHECK(*mean == 2);
  OK(collrsMemFree(mean));

  collrsRedOp_t append;
  int digits = rank + 1;
  OK(collrsRedOpCreateCustom(&append, append_digits, &base, sizeof digits, comm));
  OK(collrsAllReduce(&digits, &digits, 1, collrsInt32, append, comm, NULL));
  CHECK(digits == 321);
  OK(collrsRedOpDestroy(append, comm));

  OK(collrsCommAddStatistic(comm, "rows", 5));
  OK(collrsCommGetStatistic(comm, "rows", &out.rows));
  OK(collrsCommGetStats(comm, &out.totals));
  CHECK(out.totals.calls == 2 && out.rows.count == 1 && out.rows.max == 5);
  CHECK(out.first_guard == 7 && out.second_guard == 7 && out.third_guard == 7);

  const size_t counts[RANKS] = {1, 2, 3}, offsets[RANKS] = {0, 1, 3};
  const char *words[RANKS] = {"a", "bb", "ccc"};
  char all[7] = "";
  int received = -1, source = -1;
  collrsRequest_t request;
  OK(collrsGroupStart());
  OK(collrsAllGatherV(words[rank], counts[rank], all, counts, offsets, collrsChar, world, NULL));
  OK(collrsSendTagged(&rank, 1, collrsInt, (rank + 1) % RANKS, 9, world, NULL));
  OK(collrsRecvTagged(&received, 1, collrsInt, COLLRS_ANY_SOURCE, 9, &source, world, NULL));
  OK(collrsGroupEndAsync(&request));
  OK(collrsRequestWait(request, -1));
  OK(collrsRequestFree(request));
  CHECK(!strcmp(all, "abbccc") && source == (rank + RANKS - 1) % RANKS && received == source);

  CHECK(collrsBcast(all, 1, collrsChar, RANKS, world, NULL) == collrsInvalidArgument);
  OK(collrsCommDestroy(comm));
  OK(collrsCommDestroy(world));
  puts("done");
}
