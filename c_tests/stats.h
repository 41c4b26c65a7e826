/* Reads statistics, for the tests of them. */
#ifndef STATS_H
#define STATS_H

#include "calls.h"

#include <inttypes.h>

/* The statistic whose name the format gives. */
__attribute__((format(printf, 2, 3))) collrsStatistic_t statistic(collrsComm_t comm,
                                                                  const char *format, ...);
collrsStats_t totals(collrsComm_t comm);

#define EXPECT(got, wanted_count, wanted_value, wanted_max)                                        \
  do {                                                                                             \
    collrsStatistic_t it = got;                                                                    \
    if (it.count != (uint64_t)(wanted_count) || it.value != (uint64_t)(wanted_value) ||            \
        it.max != (uint64_t)(wanted_max))                                                          \
      FAIL("%s is %" PRIu64 ", %" PRIu64 ", %" PRIu64 "; expected %s, %s, %s", #got, it.count,     \
           it.value, it.max, #wanted_count, #wanted_value, #wanted_max);                           \
  } while (0)

#endif
