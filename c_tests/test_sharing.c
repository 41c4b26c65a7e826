/* Communicators between the same processes share memory, and still fail on their own. */
#include "calls.h"

#include <pthread.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/resource.h>
#include <unistd.h>

enum { MANY = 1000, MIB = 1 << 20, LARGEST_EAGER = 64 << 10 };

static long resident_bytes(void) {
  long pages;
  FILE *file = fopen("/proc/self/statm", "r");
  CHECK(file && fscanf(file, "%*s %ld", &pages) == 1 && fclose(file) == 0);
  return pages * sysconf(_SC_PAGESIZE);
}

static int shared_mappings(void) {
  char line[512];
  int count = 0;
  FILE *file = fopen("/proc/self/maps", "r");
  while (fgets(line, sizeof line, file)) count += strstr(line, "memfd:collrs") != NULL;
  fclose(file);
  return count;
}

static collrsComm_t by_split(struct ranks *ranks) {
  collrsComm_t comm;
  OK(collrsCommSplit(ranks->comm, 0, 0, &comm, NULL));
  return comm;
}

static collrsComm_t by_id(struct ranks *ranks) {
  collrsUniqueId id;
  collrsComm_t comm;
  if (ranks->rank == 0) OK(collrsGetUniqueId(&id));
  OK(collrsBroadcast(&id, &id, sizeof id, collrsUint8, 0, ranks->comm, NULL));
  OK(collrsCommInitRank(&comm, ranks->size, id, ranks->rank));
  return comm;
}

/* An allreduce whose data is unlike that of any call with another `seed`. */
static void sum(collrsComm_t comm, int bytes, int seed) {
  int rank, size, count = bytes / sizeof(int), *data = malloc(bytes);
  OK(collrsCommUserRank(comm, &rank));
  OK(collrsCommCount(comm, &size));
  for (int i = 0; i < count; i++) data[i] = seed * 31 + i + rank;
  OK(collrsAllReduce(data, data, count, collrsInt, collrsSum, comm, NULL));
  for (int i = 0; i < count; i++) CHECK(data[i] == size * (seed * 31 + i) + size * (size - 1) / 2);
  free(data);
}

static void hold_many(struct ranks *ranks, collrsComm_t (*make)(struct ranks *)) {
  static collrsComm_t comms[MANY];
  comms[0] = make(ranks);
  sum(comms[0], MIB, 0);
  int descriptors = count_entries("/proc/self/fd"), threads = count_entries("/proc/self/task");
  int mappings = shared_mappings();
  for (int i = 1; i < MANY; i++) sum(comms[i] = make(ranks), MIB, i);
  long resident = resident_bytes();
  if (resident >= 100 * 1000 * 1000) FAIL("%d communicators hold %ld bytes", MANY, resident);
  CHECK(count_entries("/proc/self/fd") <= descriptors + 8);
  CHECK(count_entries("/proc/self/task") <= threads && shared_mappings() == mappings);
  for (int i = 0; i < MANY; i++) {
    sum(comms[i], 4, i);
    OK(collrsCommDestroy(comms[i]));
  }
}

static void hold_splits(struct ranks *ranks) { hold_many(ranks, by_split); }
static void hold_inits(struct ranks *ranks) { hold_many(ranks, by_id); }

static void under_256_descriptors(void (*body)(struct ranks *)) {
  CHECK(setrlimit(RLIMIT_NOFILE, &(struct rlimit){256, 256}) == 0);
  run_ranks(PROCESSES, 2, body);
}

PLAIN_TEST(sharing_by_1000_splits) { under_256_descriptors(hold_splits); }
PLAIN_TEST(sharing_by_1000_inits) { under_256_descriptors(hold_inits); }

static void come_and_go(struct ranks *ranks) {
  long resident = 0;
  int mappings = shared_mappings();
  for (int turn = 0; turn < 6000; turn++) {
    collrsComm_t comm;
    OK(collrsCommSplit(ranks->comm, (ranks->rank + turn) % 3 == 0, -ranks->rank, &comm, NULL));
    sum(comm, turn % 5 ? 4 : 4000, turn);
    OK(turn % 7 ? collrsCommDestroy(comm) : collrsCommAbort(comm));
    if (turn == 1000) resident = resident_bytes();
  }
  CHECK(shared_mappings() == mappings && resident_bytes() < resident + 8 * MIB);
}

PLAIN_TEST(sharing_slots_are_used_again) { run_ranks(PROCESSES, 3, come_and_go); }

/* Rank 0 sends on each of many communicators, and rank 1 receives only at the end. */
static void leave_unreceived(struct ranks *ranks, int count, int bytes) {
  collrsComm_t *comms = calloc(count, sizeof *comms);
  unsigned char *message = malloc(bytes);
  for (int i = 0; i < count; i++) {
    comms[i] = by_split(ranks);
    memset(message, i, bytes);
    if (ranks->rank == 0) OK(collrsSend(message, bytes, collrsUint8, 1, comms[i], NULL));
    if (i % 50 == 0) check_every_kind(ranks, 30000);
  }
  for (int i = count; i--;) {
    if (ranks->rank == 1) OK(collrsRecv(message, bytes, collrsUint8, 0, comms[i], NULL));
    for (int at = 0; ranks->rank == 1 && at < bytes; at++) CHECK(message[at] == (unsigned char)i);
    OK(collrsCommDestroy(comms[i]));
  }
  free(message);
  free(comms);
}

static void unreceived(struct ranks *ranks) {
  leave_unreceived(ranks, 300, LARGEST_EAGER);
  leave_unreceived(ranks, 300, 100);
}

TEST(sharing_unreceived_messages_stall_nothing) { run_ranks(PROCESSES, 2, unreceived); }

/* Each communicator is aborted with its staging full, in the middle of a message. */
static void abort_many(struct ranks *ranks) {
  enum { COUNT = 40, BYTES = 8 * MIB };
  collrsComm_t comms[COUNT];
  char *data = calloc(BYTES, 1);
  for (int i = 0; i < COUNT; i++) {
    collrsRequest_t request;
    comms[i] = by_split(ranks);
    if (ranks->rank == 0) {
      OK(collrsGroupStart());
      OK(collrsBroadcast(data, data, BYTES, collrsUint8, 0, comms[i], NULL));
      OK(collrsGroupEndAsync(&request));
      sleep_ms(3);
      OK(collrsCommAbort(comms[i]));
      CHECK(collrsRequestWait(request, 30) != collrsSuccess);
      OK(collrsRequestFree(request));
    }
    sum(ranks->comm, i % 10 ? 4000 : 100000, i);
  }
  for (int i = 0; i < COUNT && ranks->rank == 1; i++) {
    FAILS(collrsBroadcast(data, data, BYTES, collrsUint8, 0, comms[i], NULL), collrsRemoteError,
          "rank 0");
    OK(collrsCommDestroy(comms[i]));
  }
  check_every_kind(ranks, 3000);
  free(data);
}

TEST(sharing_aborts_stall_nothing) { run_ranks(PROCESSES, 2, abort_many); }

/* Under a limit the memory is small, and a few such communicators take all its staging and slots. */
static void limit_address_space(void) {
  CHECK(setrlimit(RLIMIT_AS, &(struct rlimit){4ll << 30, 4ll << 30}) == 0);
}

static void outgrow(struct ranks *ranks) { leave_unreceived(ranks, 200, 1000); }

PLAIN_TEST(sharing_outgrows_its_memory) {
  limit_address_space();
  run_ranks(PROCESSES, 2, abort_many);
  run_ranks(PROCESSES, 2, outgrow);
}

/* Rank 2 reads a communicator's data long after the others have left it, and made many more. */
static void read_late(struct ranks *ranks) {
  int data[2000];
  collrsComm_t old = by_split(ranks), pair;
  OK(collrsCommSplit(ranks->comm, ranks->rank == 2, 0, &pair, NULL));
  for (size_t i = 0; i < LENGTH(data); i++) data[i] = ranks->rank == 0 ? (int)i : -1;
  if (ranks->rank != 2) {
    OK(collrsBroadcast(data, data, LENGTH(data), collrsInt, 0, old, NULL));
    OK(collrsCommDestroy(old));
  }
  for (int turn = 0; turn < 200; turn++) {
    collrsComm_t comm;
    OK(collrsCommSplit(turn % 2 ? pair : ranks->comm, 0, 0, &comm, NULL));
    sum(comm, 40000, turn);
    OK(collrsBroadcast(&turn, &turn, 1, collrsInt, 0, comm, NULL));
    OK(collrsCommDestroy(comm));
  }
  if (ranks->rank == 2) {
    OK(collrsBroadcast(data, data, LENGTH(data), collrsInt, 0, old, NULL));
    OK(collrsCommDestroy(old));
  }
  for (size_t i = 0; i < LENGTH(data); i++) CHECK(data[i] == (int)i);
  OK(collrsCommDestroy(pair));
}

TEST(sharing_a_late_rank_reads_its_own_data) {
  CHECK(setenv("COLLRS_ALGO", "broadcast:flat", 1) == 0);
  run_ranks(PROCESSES, 3, read_late);
}

static void *work_alone(void *comm) {
  int seed = gettid();
  OK(collrsBroadcast(&seed, &seed, 1, collrsInt, 0, comm, NULL));
  seed %= 100000;
  for (int turn = 0; turn < 60; turn++) {
    collrsComm_t child;
    OK(collrsCommSplit(comm, 0, 0, &child, NULL));
    sum(child, 4 << turn % 19, turn + seed);
    OK(collrsCommDestroy(child));
  }
  return NULL;
}

static void on_threads(struct ranks *ranks) {
  collrsComm_t comms[4];
  pthread_t threads[LENGTH(comms)];
  for (size_t i = 0; i < LENGTH(comms); i++) comms[i] = i % 2 ? by_id(ranks) : by_split(ranks);
  for (size_t i = 0; i < LENGTH(comms); i++) {
    sum(comms[i], 400 << i, i);
    CHECK(pthread_create(&threads[i], NULL, work_alone, comms[i]) == 0);
  }
  for (size_t i = 0; i < LENGTH(comms); i++) {
    CHECK(pthread_join(threads[i], NULL) == 0);
    OK(collrsCommDestroy(comms[i]));
  }
}

TEST(sharing_between_threads) { run_ranks(PROCESSES, 3, on_threads); }

static void end_now(int signal) {
  (void)signal;
  die();
}

/* Rank 2 dies at some moment of a series of splits. */
static void split_until_a_death(struct ranks *ranks) {
  collrsResult_t result = collrsSuccess;
  if (ranks->rank == 2) {
    signal(SIGALRM, end_now);
    ualarm(1000 + getpid() * 37 % 3000, 0);
  }
  while (result == collrsSuccess) {
    collrsComm_t comm;
    int value = 1;
    if ((result = collrsCommSplit(ranks->comm, 0, 0, &comm, NULL)) != collrsSuccess) {
      CHECK(comm == NULL);
      break;
    }
    result = collrsAllReduce(&value, &value, 1, collrsInt, collrsSum, comm, NULL);
    CHECK(result != collrsSuccess || value == 3);
    if (result == collrsSuccess) OK(collrsCommDestroy(comm));
  }
  FAILS(result, collrsRemoteError, "rank 2");
}

PLAIN_TEST(sharing_a_death_ends_the_splits) {
  for (int turn = 0; turn < 5; turn++) run_ranks(PROCESSES, 3, split_until_a_death);
}
