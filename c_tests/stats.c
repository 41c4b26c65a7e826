#include "stats.h"

#include <stdarg.h>
#include <stdio.h>

collrsStatistic_t statistic(collrsComm_t comm, const char *format, ...) {
  char name[300];
  va_list arguments;
  va_start(arguments, format);
  vsnprintf(name, sizeof name, format, arguments);
  va_end(arguments);
  collrsStatistic_t found = COLLRS_STATISTIC_INITIALIZER;
  OK(collrsCommGetStatistic(comm, name, &found));
  return found;
}

collrsStats_t totals(collrsComm_t comm) {
  collrsStats_t stats = COLLRS_STATS_INITIALIZER;
  OK(collrsCommGetStats(comm, &stats));
  return stats;
}
