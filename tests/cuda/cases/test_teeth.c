/* The tests can fail. The test driver simulates one bug in the library's calls, and a test that
 * otherwise passes must then report it. */
#include "gpu.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

/* How it fails depends on which rank notices first, so that is only shown. */
static void expect_failure(const char *bug, const char *test) {
  need_test_driver();
  setenv("FAKE_CUDA_SABOTAGE", bug, 1);
  char command[200], output[16384];
  snprintf(command, sizeof command, "exec /proc/%d/exe %s 2>&1", getpid(), test);
  FILE *run = popen(command, "r");
  CHECK(run);
  output[fread(output, 1, sizeof output - 1, run)] = 0;
  int status = pclose(run);
  if (!WIFEXITED(status) || WEXITSTATUS(status) != 1 || !strstr(output, " FAILED ("))
    FAIL("with %s, %s did not fail:\n%s", bug, test, output);
  printf("  with %s, %s fails: %.*s\n", bug, test, (int)strcspn(output, "\n"), output);
}

TEST(teeth_bridge_dropped_wait) { expect_failure("drop-wait", "bridge_late_stream"); }
TEST(teeth_direct_dropped_wait) { expect_failure("drop-wait", "direct_late_stream"); }

TEST(teeth_bridge_dropped_event_wait) {
  expect_failure("drop-event-wait", "bridge_group_of_streams");
}

TEST(teeth_grouped_dropped_event_wait) { expect_failure("drop-event-wait", "grouped_sizes"); }

TEST(teeth_bridge_dropped_reset) { expect_failure("drop-reset", "bridge_sizes"); }
TEST(teeth_direct_dropped_reset) { expect_failure("drop-reset", "direct_tunables"); }

TEST(teeth_bridge_early_free) { expect_failure("early-free", "bridge_sizes"); }

/* Here the library itself frees too soon, as it believes that the graph is gone. */
TEST(teeth_bridge_early_release) {
  expect_failure("early-release", "bridge_graph_outlives_communicator");
}

/* Its stream then waits for a thread that has ended. */
TEST(teeth_direct_early_release) {
  setenv("TEST_PATIENCE", "3", 1);
  expect_failure("early-release", "direct_graph_outlives_communicator");
}

/* The first launch then waits for the absent peer, so the call never returns. */
TEST(teeth_direct_late_kernel_load) {
  setenv("TEST_PATIENCE", "1", 1);
  expect_failure("late-load", "direct_absent_peer");
}
