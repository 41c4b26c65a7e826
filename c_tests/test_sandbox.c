/* Seccomp filters that kill for a system call which the library can do without. */
#include "calls.h"

#include <errno.h>
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <pthread.h>
#include <signal.h>
#include <stddef.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <unistd.h>

enum { BYTES = 64 << 10, END = -1 };

static const int READING[] = {SYS_process_vm_readv, END};
static const int OTHERS[] = {SYS_process_vm_writev, SYS_pidfd_open, SYS_pidfd_getfd, SYS_prctl,
                             SYS_membarrier,        SYS_sysinfo,    SYS_uname,       SYS_ptrace,
                             SYS_sched_getaffinity, SYS_sched_setaffinity,           END};
static const int AFTER_SET_UP[] = {SYS_process_vm_readv, SYS_clone, SYS_openat, SYS_prctl, END};

static unsigned action = SECCOMP_RET_KILL_PROCESS;

static void forbid(const int *calls, unsigned flags) {
  struct sock_filter rules[64] = {
      BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, nr))};
  unsigned short count = 1;
  for (; *calls != END; calls++) {
    rules[count++] = (struct sock_filter)BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, *calls, 0, 1);
    rules[count++] = (struct sock_filter)BPF_STMT(BPF_RET | BPF_K, action);
  }
  rules[count++] = (struct sock_filter)BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW);
  CHECK(syscall(SYS_seccomp, SECCOMP_SET_MODE_FILTER, flags, &(struct sock_fprog){count, rules}) ==
        0);
}

static void unexpected(int signal) { _exit(100 + signal); }

static void prepare(void) {
  signal(SIGCHLD, unexpected);
  signal(SIGSYS, unexpected);
  CHECK(prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) == 0);
  /* Under Yama, siblings may not read each other unless they say so. */
  prctl(PR_SET_PTRACER, PR_SET_PTRACER_ANY, 0, 0, 0);
}

static collrsComm_t comm;

static void join(int rank, int size) { OK(collrsCommInitRank(&comm, size, share_id(rank), rank)); }

static void *gather(void *unused) {
  struct ranks ranks = {.held = 1, .comms = &comm, .comm = comm};
  OK(collrsCommCount(comm, &ranks.size));
  OK(collrsCommUserRank(comm, &ranks.rank));
  for (int call = 0; call < 3; call++)
    check_call(&ranks, (struct call){ALL_GATHER, collrsUint8, collrsSum, BYTES, 0, false});
  return unused;
}

static void leave(void) {
  OK(collrsCommDestroy(comm));
  CHECK(waitpid(-1, NULL, WNOHANG | __WALL) == -1 && errno == ECHILD);
}

/* Whether rank 0's broadcast, which fits the staging, waits for rank 1 to read it in place. */
static void expect_reading_in_place(int rank) {
  static char data[BYTES];
  collrsRequest_t request;
  if (rank == 1) meet();
  OK(collrsGroupStart());
  OK(collrsBcast(data, BYTES, collrsUint8, 0, comm, NULL));
  OK(collrsGroupEndAsync(&request));
  if (rank == 0) {
    CHECK(collrsRequestWait(request, 0.3) != collrsSuccess);
    meet();
  }
  OK(collrsRequestWait(request, -1));
  OK(collrsRequestFree(request));
}

static void run(int size, void (*body)(int rank, int size)) {
  setenv("COLLRS_ZERO_COPY", "always", 1);
  run_processes(size, body);
}

static void filtered_from_the_start(int rank, int size) {
  prepare();
  if (rank > 0) forbid(READING, 0);
  if (rank > 1) forbid(OTHERS, 0);
  join(rank, size);
  gather(NULL);
  leave();
}

PLAIN_TEST(sandbox_that_kills_for_reading_ends_nothing_and_leaves_no_core) {
  char folder[] = "/tmp/collrs-sandbox-XXXXXX";
  struct rlimit core;
  CHECK(mkdtemp(folder) && chdir(folder) == 0 && getrlimit(RLIMIT_CORE, &core) == 0);
  CHECK(setrlimit(RLIMIT_CORE, &(struct rlimit){core.rlim_max, core.rlim_max}) == 0);
  const unsigned actions[] = {SECCOMP_RET_KILL_PROCESS, SECCOMP_RET_KILL_THREAD, SECCOMP_RET_TRAP};
  for (size_t i = 0; i < LENGTH(actions); i++) {
    action = actions[i];
    run(3, filtered_from_the_start);
  }
  CHECK(rmdir(folder) == 0);
}

static void allowed_to_read(int rank, int size) {
  void *memory;
  prepare();
  forbid(OTHERS, 0);
  OK(collrsMemAllocHost(&memory, 65 << 20));
  OK(collrsMemFree(memory));
  join(rank, size);
  gather(NULL);
  expect_reading_in_place(rank);
  expect_reading_in_place(rank);
  leave();
}

PLAIN_TEST(sandbox_that_allows_reading_keeps_it) { run(2, allowed_to_read); }

static void locked_down_later(int rank, int size) {
  prepare();
  if (rank == 1) forbid(OTHERS, 0);
  join(rank, size);
  gather(NULL);
  expect_reading_in_place(rank);
  gather(NULL);
  forbid(AFTER_SET_UP, SECCOMP_FILTER_FLAG_TSYNC);
  gather(NULL);
  leave();
}

PLAIN_TEST(sandbox_that_comes_after_the_first_read_ends_nothing) { run(2, locked_down_later); }

static void *gather_under_a_filter(void *unused) {
  forbid(READING, 0);
  return gather(unused);
}

/* The two threads have one filter each, and only one of them allows the call. */
static void *join_under_a_harmless_filter(void *rank) {
  forbid(OTHERS, 0);
  join(*(int *)rank, 2);
  return gather(NULL);
}

static void threads_differ(int rank, int size) {
  (void)size;
  prepare();
  void *(*bodies[])(void *) = {join_under_a_harmless_filter, gather, gather_under_a_filter};
  for (size_t i = 0; i < LENGTH(bodies); i++) {
    pthread_t thread;
    CHECK(pthread_create(&thread, NULL, bodies[i], &rank) == 0 && pthread_join(thread, NULL) == 0);
  }
  leave();
}

PLAIN_TEST(sandbox_of_one_thread_ends_nothing) { run(2, threads_differ); }
