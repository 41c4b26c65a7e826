/* Host programs that close their standard descriptors, and that fork. */
#include "calls.h"

#include <errno.h>
#include <fcntl.h>
#include <pthread.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

enum { MIB = 1 << 20 };

static atomic_bool stopping;

static pthread_t start(void *(*body)(void *)) {
  pthread_t thread;
  CHECK(pthread_create(&thread, NULL, body, NULL) == 0);
  return thread;
}

static void *host_memory(size_t bytes) {
  void *memory;
  OK(collrsMemAllocHost(&memory, bytes));
  return memory;
}

static void close_standard_descriptors(void) {
  for (int fd = 0; fd < 3; fd++) close(fd);
}

/* With no standard error, the exit status is the message. */
enum { DESCRIPTOR_IS_OPEN = 10, TRANSFER_DID_NOT_FAIL };

static void *use_standard_descriptors(void *unused) {
  char byte = 'x';
  for (int fd = 0; !stopping; fd = (fd + 1) % 3)
    if (write(fd, &byte, 1) != -1 || errno != EBADF || read(fd, &byte, 1) != -1 || errno != EBADF)
      _exit(TRANSFER_DID_NOT_FAIL);
  return unused;
}

static void work_without_descriptors(int rank, int size) {
  close_standard_descriptors();
  pthread_t user = start(use_standard_descriptors);
  collrsComm_t comm;
  for (int round = 0; round < 8; round++) {
    OK(collrsCommInitRank(&comm, size, share_id(rank), rank));
    check_every_kind(&(struct ranks){size, rank, 1, &comm, comm}, 5000);
    if (round < 7) OK(collrsCommDestroy(comm));
  }
  stopping = true;
  pthread_join(user, NULL);
  /* A placeholder lasts only while something is being opened. */
  for (int fd = 0, tries = 0; fd < 3; fd++)
    for (; fcntl(fd, F_GETFD) != -1; sleep_ms(10))
      if (++tries > 500) _exit(DESCRIPTOR_IS_OPEN);
  int null = open("/dev/null", O_RDWR);
  for (int fd = 0; fd < 3; fd++) dup2(null, fd);
  check_every_kind(&(struct ranks){size, rank, 1, &comm, comm}, 70001);
  OK(collrsCommDestroy(comm));
}

PLAIN_TEST(guest_keeps_off_closed_standard_descriptors) {
  setenv("COLLRS_DEBUG", "trace", 1);
  setenv("COLLRS_STATS", "/dev/null", 1);
  call_memory = MIXED;
  run_processes(3, work_without_descriptors);
  setenv("COLLRS_DEBUG_FILE", "/dev/null", 1);
  setenv("COLLRS_TRANSPORT", "tcp", 1);
  run_processes(3, work_without_descriptors);
}

static void log_to_a_broken_pipe(int rank, int size) {
  int ends[2];
  CHECK(pipe(ends) == 0 && dup2(ends[1], 1) == 1 && dup2(ends[1], 2) == 2 && close(ends[0]) == 0);
  collrsComm_t comm;
  OK(collrsCommInitRank(&comm, size, share_id(rank), rank));
  check_usable(comm);
  OK(collrsCommDestroy(comm));
}

TEST(guest_output_to_a_broken_pipe_raises_no_signal) {
  signal(SIGPIPE, SIG_DFL);
  setenv("COLLRS_DEBUG", "info", 1);
  setenv("COLLRS_STATS", "/dev/stdout", 1);
  run_processes(2, log_to_a_broken_pipe);
}

TEST(guest_statistics_on_standard_output_are_not_overwritten) {
  FILE *file = tmpfile();
  static char text[1 << 16];
  collrsComm_t comm;
  setenv("COLLRS_STATS", "/dev/stdout", 1);
  CHECK(file && dup2(fileno(file), 1) == 1);
  OK(collrsCommInitAll(&comm, 1, NULL));
  OK(collrsCommDestroy(comm));
  CHECK(write(1, "later", 5) == 5 && pread(1, text, sizeof text - 1, 0) > 0);
  CHECK(strstr(text, "{\"version\"") == text && strstr(text, "later"));
}

static void await_child(pid_t child) {
  int status;
  CHECK(child > 0 && waitpid(child, &status, 0) == child);
  if (status != 0) FAIL("a child ended with wait status %#x", status);
}

TEST(guest_child_keeps_the_memory_as_it_was_at_the_fork) {
  unsigned char *changed = host_memory(3 * MIB + 1), *freed = host_memory(100);
  unsigned char *untouched = host_memory(MIB);
  atomic_bool *done = shared_memory(sizeof *done);
  memset(changed, 1, 3 * MIB + 1);
  freed[99] = 2;
  pid_t child = fork();
  if (child == 0) {
    while (!*done) sleep_ms(1);
    for (size_t i = 0; i <= 3 * MIB; i++) CHECK(changed[i] == 1);
    CHECK(freed[99] == 2 && untouched[MIB / 2] == 0);
    _exit(0);
  }
  memset(changed, 3, 3 * MIB + 1);
  untouched[MIB / 2] = 4;
  OK(collrsMemFree(freed));
  *done = true;
  await_child(child);
}

/* Sums on two communicators of one thread, in the background. */
static void use_pair(collrsComm_t *pair) {
  int *sums = host_memory(2 * sizeof *sums);
  collrsRequest_t request;
  OK(collrsGroupStart());
  for (int rank = 0; rank < 2; rank++) {
    sums[rank] = rank + 1;
    OK(collrsAllReduce(sums + rank, sums + rank, 1, collrsInt32, collrsSum, pair[rank], NULL));
  }
  OK(collrsGroupEndAsync(&request));
  OK(collrsRequestWait(request, -1));
  OK(collrsRequestFree(request));
  CHECK(sums[0] == 3 && sums[1] == 3);
  OK(collrsMemFree(sums));
}

static void live_once(void) {
  collrsComm_t pair[2];
  OK(collrsCommInitAll(pair, 2, NULL));
  for (int call = 0; call < 3; call++) use_pair(pair);
  for (int rank = 0; rank < 2; rank++) OK(collrsCommDestroy(pair[rank]));
}

TEST(guest_child_starts_with_no_open_group) {
  collrsComm_t comm;
  int in = 5, out = 0;
  OK(collrsCommInitAll(&comm, 1, NULL));
  OK(collrsGroupStart());
  OK(collrsAllReduce(&in, &out, 1, collrsInt32, collrsSum, comm, NULL));
  pid_t child = fork();
  if (child == 0) {
    live_once();
    FAILS(collrsGroupEnd(), collrsInvalidUsage, "no group is open");
    _exit(0);
  }
  await_child(child);
  OK(collrsGroupEnd());
  CHECK(out == 5);
  OK(collrsCommDestroy(comm));
}

int ncclGetUniqueId(collrsUniqueId *id);
void ncclParamDumpAll(void);

static collrsComm_t busy_pair[2];
static atomic_bool pair_is_made;

static void *keep_making(void *unused) {
  while (!stopping) live_once();
  return unused;
}

static void *keep_communicating(void *unused) {
  OK(collrsCommInitAll(busy_pair, 2, NULL));
  pair_is_made = true;
  while (!stopping) use_pair(busy_pair);
  return unused;
}

static void log_and_allocate(void) {
  collrsUniqueId id;
  CHECK(ncclGetUniqueId(&id) == 0);
  ncclParamDumpAll();
  REFUSED(collrsCommCount(NULL, NULL), "");
  OK(collrsMemFree(host_memory(MIB)));
}

static void *keep_logging(void *unused) {
  while (!stopping) log_and_allocate();
  return unused;
}

static void be_a_child(void) {
  alarm(30);
  if (pair_is_made) {
    collrsResult_t state;
    collrsStats_t totals = COLLRS_STATS_INITIALIZER;
    RETURNS(collrsBarrier(busy_pair[0], NULL), collrsInvalidUsage);
    collrsCommGetAsyncError(busy_pair[0], &state);
    collrsCommGetStats(busy_pair[0], &totals);
    collrsCommAbort(busy_pair[0]);
    collrsCommDestroy(busy_pair[1]);
  }
  log_and_allocate();
  live_once();
  exit(0);
}

/* The first forks come while the threads make their first calls. */
static void fork_among_busy_threads(int rank, int size) {
  (void)rank, (void)size;
  pthread_t threads[] = {start(keep_making), start(keep_communicating), start(keep_logging)};
  pid_t children[6];
  for (size_t i = 0; i < LENGTH(children); usleep(60 << i++))
    if ((children[i] = fork()) == 0) be_a_child();
  stopping = true;
  for (size_t i = 0; i < LENGTH(children); i++) await_child(children[i]);
  for (size_t i = 0; i < LENGTH(threads); i++) pthread_join(threads[i], NULL);
}

/* The sanitizers' allocator does not survive such forks. */
PLAIN_TEST(guest_child_works_whatever_the_parents_threads_were_doing) {
  setenv("COLLRS_DEBUG", "info", 1);
  setenv("COLLRS_DEBUG_FILE", "/dev/null", 1);
  setenv("COLLRS_STATS", "/dev/null", 1);
  for (int round = 0; round < 40; round++) run_processes(1, fork_among_busy_threads);
}
