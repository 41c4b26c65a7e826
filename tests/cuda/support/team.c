#include "team.h"

#include <nccl.h>
#include <pthread.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

static const char *const SCHEDULES[] = {"late", "random", "serial"};

static struct shared {
  pthread_barrier_t barrier;
  collrsUniqueId id;
  _Atomic int tally;
} *shared;
static enum arrangement run_arrangement;
static int run_size;
bool nccl_names;
static void (*run_body)(struct team *);

_Atomic int *tally(void) { return &shared->tally; }

void assemble(void) { pthread_barrier_wait(&shared->barrier); }

bool enter_member(const struct team *team, const struct member *member) {
  if (member == team->members + team->held) return false;
  CU(cuCtxSetCurrent(member->context));
  return true;
}

static void play(struct team *team) {
  run_body(team);
  EACH_MEMBER(member, team) {
    CUcontext current;
    OK(collrsCommDestroy(member->comm));
    CU(cuCtxGetCurrent(&current));
    CHECK(current == member->context);
  }
}

static void *one_rank(void *argument) {
  struct team team = {run_arrangement, run_size, 1, {{.rank = (intptr_t)argument}}};
  struct member *own = &team.own;
  int device = run_arrangement == per_gpu ? own->rank : own->rank / 2;
  own->context = use_device(run_arrangement == threads ? 0 : device);
  own->stream = new_stream();
  if (own->rank == 0) OK(collrsGetUniqueId(&shared->id));
  assemble();
  ncclUniqueId id;
  memcpy(&id, &shared->id, sizeof id);
  if (nccl_names) OK((int)ncclCommInitRank((ncclComm_t *)&own->comm, run_size, id, own->rank));
  else OK(collrsCommInitRank(&own->comm, run_size, shared->id, own->rank));
  play(&team);
  return NULL;
}

static void one_process(int rank, int size) {
  if (run_arrangement == tcp) setenv("COLLRS_TRANSPORT", "tcp", 0); /* rdma may take its place */
  if (run_arrangement == hosts) setenv("COLLRS_HOSTID", rank < size / 2 ? "one" : "other", 1);
  if (run_arrangement == direct) setenv("COLLRS_CUDA_DIRECT", "1", 1);
  one_rank((void *)(intptr_t)rank);
}

static void all_threads(void) {
  pthread_t handles[MOST_RANKS];
  for (intptr_t rank = 0; rank < run_size; rank++)
    CHECK(pthread_create(&handles[rank], NULL, one_rank, (void *)rank) == 0);
  for (int rank = 0; rank < run_size; rank++) pthread_join(handles[rank], NULL);
}

static void all_on_this_thread(void) {
  struct team team = {.arrangement = run_arrangement, .size = run_size, .held = run_size};
  collrsComm_t comms[MOST_RANKS];
  int devices[MOST_RANKS];
  for (int rank = 0; rank < run_size; rank++) {
    devices[rank] = run_arrangement == spread ? rank : 0;
    CUcontext context = use_device(devices[rank]);
    team.members[rank] = (struct member){rank, NULL, context, new_stream()};
  }
  if (nccl_names) OK((int)ncclCommInitAll((ncclComm_t *)comms, run_size, devices));
  else OK(collrsCommInitAll(comms, run_size, devices));
  for (int rank = 0; rank < run_size; rank++) team.members[rank].comm = comms[rank];
  play(&team);
}

static void supervise(void) {
  pthread_barrierattr_t between_processes;
  pthread_barrierattr_init(&between_processes);
  pthread_barrierattr_setpshared(&between_processes, PTHREAD_PROCESS_SHARED);
  shared = shared_memory(sizeof *shared);
  int parties = run_arrangement < grouped ? run_size : 1;
  CHECK(pthread_barrier_init(&shared->barrier, &between_processes, parties) == 0);
  if (run_arrangement < threads) run_processes(run_size, one_process);
  else if (run_arrangement < grouped) all_threads();
  else all_on_this_thread();
}

void run_team(enum arrangement arrangement, int size, void (*body)(struct team *)) {
  static int runs;
  if (arrangement == spread || arrangement == per_gpu) need_devices(size);
  else if (runs == 0) need_devices(1);
  CHECK(size <= MOST_RANKS);
  const char *first = getenv("TEST_SEED"), *schedule = getenv("FAKE_CUDA_SCHEDULE");
  int turn = (first ? atoi(first) : 0) + runs++;
  if (!schedule) schedule = SCHEDULES[turn % LENGTH(SCHEDULES)];
  run_arrangement = arrangement, run_size = size, run_body = body;

  pid_t child = fork();
  CHECK(child >= 0);
  if (child == 0) {
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    char seed[16];
    snprintf(seed, sizeof seed, "%d", turn + 1);
    setenv("FAKE_CUDA_SEED", seed, 0);
    setenv("FAKE_CUDA_SCHEDULE", schedule, 1);
    /* A real driver has this schedule too. */
    if (schedule == SCHEDULES[2]) setenv("CUDA_DEVICE_MAX_CONNECTIONS", "1", 1);
    supervise();
    exit(0);
  }
  int status;
  CHECK(waitpid(child, &status, 0) == child);
  if (status)
    FAIL("run %d, with %d ranks on the %s schedule, ended with wait status %#x", runs, size,
         schedule, status);
}

void run_teams(enum arrangement arrangement, const int sizes[], void (*body)(struct team *)) {
  do run_team(arrangement, *sizes, body);
  while (*++sizes && !getenv("TEST_BRIEF"));
}
