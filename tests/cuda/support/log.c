#include "log.h"

#include "harness.h"

#include <ftw.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

static char folder[] = "/tmp/collrs-logs-XXXXXX";
static pid_t owner;

static int remove_entry(const char *path, const struct stat *status, int kind, struct FTW *place) {
  (void)status, (void)kind, (void)place;
  return remove(path);
}

static void remove_logs(void) {
  if (getpid() == owner) nftw(folder, remove_entry, 4, FTW_DEPTH);
}

void keep_logs(void) {
  char pattern[64];
  CHECK(mkdtemp(folder));
  owner = getpid();
  atexit(remove_logs);
  snprintf(pattern, sizeof pattern, "%s/%%p", folder);
  setenv("COLLRS_DEBUG_FILE", pattern, 1);
  unsetenv("COLLRS_DEBUG");
}

int logged(const char *text) {
  char line[8192];
  int count = 0;
  CHECK(owner);
  snprintf(line, sizeof line, "%s/%d", folder, getpid());
  FILE *log = fopen(line, "r");
  while (log && fgets(line, sizeof line, log)) count += strstr(line, text) != NULL;
  if (log) fclose(log);
  return count;
}
