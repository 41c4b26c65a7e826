/* collrsCommInitFromEnv: a launched job, local mode, and half a job. */
#include "calls.h"

#include <linux/filter.h>
#include <linux/seccomp.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <unistd.h>

static void set_number(const char *name, int value) {
  char text[16];
  snprintf(text, sizeof text, "%d", value);
  setenv(name, text, 1);
}

static void launched(int rank, int size) {
  set_number("COLLRS_RANK", rank);
  set_number("COLLRS_WORLD_SIZE", size);
  set_number("COLLRS_JOB", getppid());
  /* A job can make several communicators, one after another. */
  collrsComm_t comms[2];
  for (int i = 0; i < 2; i++) OK(collrsCommInitFromEnv(&comms[i]));
  for (int i = 0; i < 2; i++) {
    check_every_kind(&(struct ranks){size, rank, 1, &comms[i], NULL}, 50);
    OK(collrsCommDestroy(comms[i]));
  }
}

TEST(environment_of_a_job) {
  run_processes(1, launched);
  run_processes(5, launched);
}

static void half_set(const char *first, const char *second, const char *missing) {
  collrsComm_t comm;
  clearenv();
  setenv(first, "1", 1);
  if (second) setenv(second, "2", 1);
  REFUSED(collrsCommInitFromEnv(&comm), missing);
  CHECK(comm == NULL);
}

TEST(environment_half_set) {
  half_set("COLLRS_RANK", NULL, "COLLRS_WORLD_SIZE");
  half_set("COLLRS_WORLD_SIZE", NULL, "COLLRS_RANK");
  half_set("COLLRS_JOB", NULL, "COLLRS_RANK");
  half_set("COLLRS_RANK", "COLLRS_WORLD_SIZE", "COLLRS_JOB");
  half_set("COLLRS_WORLD_SIZE", "COLLRS_RANK", "COLLRS_RANK is 2");
  half_set("RANK", NULL, "WORLD_SIZE");
  half_set("WORLD_SIZE", NULL, "RANK");
  half_set("RANK", "WORLD_SIZE", "MASTER_ADDR");
}

/* From here on, making a socket, a thread or shared memory kills this process. */
static void forbid_sharing(void) {
#define LOAD(field) BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, field))
#define KILL BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_KILL_PROCESS)
#define FORBID(call) BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, call, 0, 1), KILL
  struct sock_filter rules[] = {
      LOAD(nr),
      FORBID(SYS_socket),
      FORBID(SYS_socketpair),
      FORBID(SYS_clone),
      FORBID(SYS_clone3),
      FORBID(SYS_memfd_create),
      FORBID(SYS_shmget),
      BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, SYS_mmap, 0, 3),
      LOAD(args[3]),
      BPF_JUMP(BPF_JMP | BPF_JSET | BPF_K, MAP_SHARED, 0, 1),
      KILL,
      BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW),
  };
  CHECK(prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) == 0);
  CHECK(prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &(struct sock_fprog){LENGTH(rules), rules}) ==
        0);
}

/* Returns the wait status of a process that runs `body` under that rule. */
static int run_without_sharing(void (*body)(void)) {
  int status;
  pid_t child = fork();
  if (child == 0) {
    clearenv();
    prctl(PR_SET_DUMPABLE, 0);
    forbid_sharing();
    body();
    /* Not exit: the leak checker would start a thread. */
    _exit(0);
  }
  CHECK(waitpid(child, &status, 0) == child);
  return status;
}

static void local_mode(void) {
  collrsComm_t comm, child;
  int size, sent = 5, received = 0;
  OK(collrsCommInitFromEnv(&comm));
  OK(collrsCommCount(comm, &size));
  CHECK(size == 1);
  struct ranks ranks = {1, 0, 1, &comm, comm};
  check_every_kind(&ranks, 100000);
  check_call(&ranks, (struct call){ALL_REDUCE, collrsBfloat16, PRE_MUL_SUM, 99, 0, true});
  OK(collrsBarrier(comm, NULL));
  OK(collrsGroupStart());
  OK(collrsSend(&sent, 1, collrsInt32, 0, comm, NULL));
  OK(collrsRecv(&received, 1, collrsInt32, 0, comm, NULL));
  OK(collrsGroupEnd());
  CHECK(received == 5);
  OK(collrsCommSplit(comm, 3, 0, &child, NULL));
  check_usable(child);
  OK(collrsCommAbort(child));
  OK(collrsCommFinalize(comm));
  OK(collrsCommDestroy(comm));
}

static void two_ranks(void) {
  collrsComm_t comms[2];
  OK(collrsCommInitAll(comms, 2, NULL));
}

TEST(environment_local_mode_shares_nothing) {
  CHECK(run_without_sharing(local_mode) == 0);
  CHECK(WTERMSIG(run_without_sharing(two_ranks)) == SIGSYS);
}
