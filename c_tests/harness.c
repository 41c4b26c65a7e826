/* The test runner. Arguments, if any, are prefixes of the names of the tests to run.
 * TEST_JOBS of them run at once, or else one. */
#include "harness.h"

#include <dirent.h>
#include <net/if.h>
#include <sched.h>
#include <signal.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/ioctl.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

enum { DEADLINE_SECONDS = 120, POLL_SECONDS = 20, EXIT_SKIPPED = 77 };
enum outcome { PASSED, FAILED, SKIPPED };

static struct test {
  const char *name;
  void (*body)(void);
} tests[512];
static size_t test_count;

void register_test(const char *name, void (*body)(void), bool plain_only) {
#ifdef __SANITIZE_ADDRESS__
  if (plain_only) return;
#endif
  (void)plain_only;
  CHECK(test_count < LENGTH(tests));
  tests[test_count++] = (struct test){name, body};
}

void fail_at(const char *file, int line, const char *format, ...) {
  char text[8192];
  va_list arguments;
  va_start(arguments, format);
  vsnprintf(text, sizeof text, format, arguments);
  va_end(arguments);
  fprintf(stderr, "%s:%d: %s\n", file, line, text);
  _exit(1);
}

void skip(const char *reason) {
  const char *ci = getenv("CI");
  fprintf(stderr, "cannot run: %s\n", reason);
  _exit(ci && !strcmp(ci, "true") ? 1 : EXIT_SKIPPED);
}

void expect_at(const char *file, int line, const char *call, int got, int wanted,
               const char *text) {
  const char *last = collrsGetLastError(NULL);
  if (got != wanted || !strstr(last, text))
    fail_at(file, line, "%s\n  gave %d \"%s\"\n  expected %d \"%s\"", call, got, last, wanted,
            text);
}

double seconds(void) {
  struct timespec now;
  clock_gettime(CLOCK_MONOTONIC, &now);
  return now.tv_sec + now.tv_nsec * 1e-9;
}

void sleep_ms(int milliseconds) { usleep(milliseconds * 1000); }

void *shared_memory(size_t bytes) {
  void *memory = mmap(NULL, bytes, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
  CHECK(memory != MAP_FAILED);
  return memory;
}

int count_entries(const char *folder) {
  DIR *entries = opendir(folder);
  CHECK(entries);
  int count = 0;
  for (struct dirent *entry; (entry = readdir(entries));) count += entry->d_name[0] != '.';
  closedir(entries);
  return count;
}

static collrsResult_t poll_while(collrsComm_t comm, collrsResult_t transient) {
  for (double start = seconds(); seconds() - start < POLL_SECONDS; sleep_ms(1)) {
    collrsResult_t state;
    OK(collrsCommGetAsyncError(comm, &state));
    if (state != transient) return state;
  }
  FAIL("the communicator stayed in state %d", transient);
}

collrsResult_t settle(collrsComm_t comm) { return poll_while(comm, collrsInProgress); }

collrsResult_t await_error(collrsComm_t comm) { return poll_while(comm, collrsSuccess); }

/* Moves to a network namespace with loopback alone, if this user may. */
static void isolate_network(void) {
  if (unshare(CLONE_NEWNET) != 0) {
    puts("note: cannot make a network namespace; the tests use this one's loopback");
    setenv("COLLRS_SOCKET_IFNAME", "lo", 1);
    return;
  }
  struct ifreq request = {.ifr_name = "lo", .ifr_flags = IFF_UP};
  int control = socket(AF_INET, SOCK_DGRAM, 0);
  CHECK(ioctl(control, SIOCSIFFLAGS, &request) == 0);
  close(control);
}

static enum outcome run_test(const struct test *test) {
  double start = seconds();
  pid_t child = fork();
  CHECK(child >= 0);
  if (child == 0) {
    setpgid(0, 0);
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    test->body();
    exit(0);
  }
  const char *setting = getenv("TEST_DEADLINE");
  int status = -1, deadline = setting ? atoi(setting) : DEADLINE_SECONDS;
  while (waitpid(child, &status, WNOHANG) == 0 && seconds() - start < deadline) sleep_ms(2);
  kill(-child, SIGKILL);
  while (wait(NULL) > 0) continue;

  enum outcome outcome = status == 0 ? PASSED : status == EXIT_SKIPPED << 8 ? SKIPPED : FAILED;
  const char *words[] = {"ok", status == -1 ? "TIMED OUT" : "FAILED", "skipped"};
  printf("%-48s %s (%.2f s)\n", test->name, words[outcome], seconds() - start);
  if (status != -1 && WIFSIGNALED(status)) printf("  killed by signal %d\n", WTERMSIG(status));
  return outcome;
}

/* Shared by the processes that run tests. */
struct progress {
  _Atomic size_t next;
  _Atomic int counts[3];
};

/* Takes tests in turn, until none is left. */
static void run_tests(struct progress *progress, int argc, char **argv) {
  prctl(PR_SET_CHILD_SUBREAPER, 1);
  for (size_t i; (i = progress->next++) < test_count;) {
    bool chosen = argc == 1;
    for (int j = 1; j < argc; j++) chosen |= !strncmp(tests[i].name, argv[j], strlen(argv[j]));
    if (chosen) progress->counts[run_test(&tests[i])]++;
  }
}

static void run_side_by_side(int jobs, struct progress *progress, int argc, char **argv) {
  while (jobs-- > 0) {
    pid_t child = fork();
    CHECK(child >= 0);
    if (child == 0) {
      prctl(PR_SET_PDEATHSIG, SIGKILL);
      run_tests(progress, argc, argv);
      _exit(0);
    }
  }
  for (int status; wait(&status) > 0;) progress->counts[FAILED] += status != 0;
}

int main(int argc, char **argv) {
  setvbuf(stdout, NULL, _IOLBF, 0);
  isolate_network();
  struct progress *progress = shared_memory(sizeof *progress);
  const char *jobs = getenv("TEST_JOBS");
  if (jobs && atoi(jobs) > 1) run_side_by_side(atoi(jobs), progress, argc, argv);
  else run_tests(progress, argc, argv);
  int passed = progress->counts[PASSED], failed = progress->counts[FAILED];
  int skipped = progress->counts[SKIPPED];
  printf("%d passed, %d failed", passed, failed);
  if (skipped) printf(", %d skipped", skipped);
  puts("");
  return failed || !(passed + skipped);
}
