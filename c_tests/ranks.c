/* Starts ranks as processes, as threads, or all on one thread. */
#include "harness.h"

#include <pthread.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

static struct run {
  pthread_barrier_t barrier;
  collrsUniqueId id;
  _Atomic pid_t victims[8];
  _Atomic size_t victim_count;
} *run;
static void (*rank_body)(struct ranks *);

static void begin_run(int participants) {
  pthread_barrierattr_t shared;
  pthread_barrierattr_init(&shared);
  pthread_barrierattr_setpshared(&shared, PTHREAD_PROCESS_SHARED);
  run = shared_memory(sizeof *run);
  CHECK(pthread_barrier_init(&run->barrier, &shared, participants) == 0);
}

void meet(void) { pthread_barrier_wait(&run->barrier); }

collrsUniqueId share_id(int rank) {
  if (rank == 0) OK(collrsGetUniqueId(&run->id));
  meet();
  collrsUniqueId id = run->id;
  meet();
  return id;
}

void die(void) {
  run->victims[run->victim_count++ % LENGTH(run->victims)] = getpid();
  raise(SIGKILL);
  abort();
}

static void choose_host(int rank) {
  const char *hosts = getenv("TEST_HOSTS");
  if (!hosts) return;
  /* With two hosts: a b b a b b ..., so no host's ranks form a subtree. */
  char name[32];
  snprintf(name, sizeof name, "host%d", (rank * 2 + 2) / 3 % atoi(hosts));
  setenv("COLLRS_HOSTID", name, 1);
}

void run_processes(int size, void (*body)(int rank, int size)) {
  begin_run(size);
  for (int rank = 0; rank < size; rank++) {
    pid_t child = fork();
    CHECK(child >= 0);
    if (child == 0) {
      prctl(PR_SET_PDEATHSIG, SIGKILL);
      choose_host(rank);
      body(rank, size);
      exit(0);
    }
  }
  for (int left = size; left > 0; left--) {
    int status;
    pid_t child = wait(&status);
    CHECK(child > 0);
    bool is_victim = false;
    for (size_t i = 0; i < LENGTH(run->victims); i++) is_victim |= child == run->victims[i];
    if (status != 0 && !is_victim)
      FAIL("one of %d processes ended with wait status %#x", size, status);
  }
}

static void one_rank(int rank, int size) {
  collrsComm_t comm;
  OK(collrsCommInitRank(&comm, size, share_id(rank), rank));
  struct ranks ranks = {size, rank, 1, &comm, comm};
  rank_body(&ranks);
  OK(collrsCommDestroy(ranks.comm));
}

struct thread {
  pthread_t handle;
  int rank, size;
};

static void *thread_main(void *argument) {
  struct thread *thread = argument;
  one_rank(thread->rank, thread->size);
  return NULL;
}

static void run_threads(int size) {
  begin_run(size);
  struct thread threads[size];
  for (int rank = 0; rank < size; rank++) {
    threads[rank] = (struct thread){.rank = rank, .size = size};
    CHECK(pthread_create(&threads[rank].handle, NULL, thread_main, &threads[rank]) == 0);
  }
  for (int rank = 0; rank < size; rank++) pthread_join(threads[rank].handle, NULL);
}

static void run_on_this_thread(int size) {
  begin_run(1);
  collrsComm_t comms[size];
  OK(collrsCommInitAll(comms, size, NULL));
  struct ranks ranks = {size, 0, size, comms, comms[0]};
  rank_body(&ranks);
  comms[0] = ranks.comm;
  for (int rank = 0; rank < size; rank++) OK(collrsCommDestroy(comms[rank]));
}

void run_ranks(enum layout layout, int size, void (*body)(struct ranks *)) {
  rank_body = body;
  if (layout == PROCESSES) run_processes(size, one_rank);
  if (layout == THREADS) run_threads(size);
  if (layout == ONE_THREAD) run_on_this_thread(size);
}
