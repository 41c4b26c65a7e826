/* Revoke, the two shrinks, grow, and faults as data. */
#include "calls.h"

#include <pthread.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

extern __typeof__(collrsCommRevoke) ncclCommRevoke;
extern __typeof__(collrsCommShrink) ncclCommShrink;
extern __typeof__(collrsCommGetUniqueId) ncclCommGetUniqueId;
extern __typeof__(collrsCommGrow) ncclCommGrow;

enum { MOST = 8 };

static int victim;
static struct {
  _Atomic pid_t stopped, doomed[2];
  _Atomic int done;
  collrsUniqueId id;
} *shared;

static void run(int size, void (*body)(struct ranks *)) {
  shared = shared_memory(sizeof *shared);
  run_ranks(PROCESSES, size, body);
}

/* `ranks` spells a list, as in "013". */
static bool lists(const int *list, int count, const char *ranks) {
  for (int i = 0; i < count; i++)
    if (ranks[i] != '0' + list[i]) return false;
  return !ranks[count];
}

static bool has_fault(collrsComm_t comm, collrsFault_t kind, const char *failed,
                      const char *absent) {
  collrsFault_t fault;
  int first[MOST], second[MOST], first_count, second_count;
  OK(collrsCommGetFault(comm, &fault, first, &first_count, second, &second_count));
  return fault == kind && lists(first, first_count, failed) && lists(second, second_count, absent);
}

/* Frees the old communicator, and shows through the new one which old ranks it has. */
static void move_to(struct ranks *ranks, collrsComm_t next, const char *old_ranks) {
  int old[MOST], size;
  OK(collrsCommDestroy(ranks->comm));
  ranks->comm = next;
  OK(collrsCommCount(next, &size));
  OK(collrsAllGather(&ranks->rank, old, 1, collrsInt, next, NULL));
  CHECK(lists(old, size, old_ranks));
  check_usable(next);
}

static unsigned long long recover_to(struct ranks *ranks, const char *old_ranks) {
  collrsComm_t next;
  int members[MOST];
  unsigned long long completed;
  OK(collrsCommRecover(ranks->comm, &next, NULL, members, &completed));
  CHECK(lists(members, strlen(old_ranks), old_ranks));
  move_to(ranks, next, old_ranks);
  return completed;
}

static char state_of(pid_t process) {
  char path[32], state;
  snprintf(path, sizeof path, "/proc/%d/stat", process);
  FILE *file = fopen(path, "r");
  CHECK(file && fscanf(file, "%*d %*s %c", &state) == 1);
  fclose(file);
  return state;
}

/* The victim stops, and the others return once it has. */
static void stop_victim(int rank) {
  if (rank == victim) shared->stopped = getpid();
  meet();
  if (rank == victim) raise(SIGSTOP);
  else
    while (state_of(shared->stopped) != 'T') sleep_ms(1);
}

/* The last of `others` to come here lets the victim go on. */
static void continue_victim(int others) {
  if (++shared->done == others) kill(shared->stopped, SIGCONT);
}

static void blocked_and_idle(struct ranks *ranks) {
  static const char *const LEFT[] = {"1234", "0234", "0134"};
  int value;
  check_usable(ranks->comm);
  meet();
  if (ranks->rank == victim) die();
  if (ranks->rank == 3) await_error(ranks->comm);
  else if (ranks->rank == 4) CHECK(collrsRecv(&value, 1, collrsInt, 3, ranks->comm, NULL));
  else CHECK(collrsBarrier(ranks->comm, NULL));
  CHECK(recover_to(ranks, LEFT[victim]) == 1);
}

TEST(recovery_wakes_blocked_and_idle_survivors) {
  for (victim = 0; victim < 3; victim++) run(5, blocked_and_idle);
}

static void uneven_progress(struct ranks *ranks) {
  unsigned long long own;
  /* An empty collective needs no peer, so rank r gets r + 2 calls ahead. */
  for (int i = 0; i < ranks->rank + 2; i++)
    OK(collrsBcast(NULL, 0, collrsInt, 0, ranks->comm, NULL));
  meet();
  if (ranks->rank == 0) die();
  RETURNS(await_error(ranks->comm), collrsRemoteError);
  OK(collrsCommGetCompleted(ranks->comm, &own));
  CHECK(own == ranks->rank + 2u);
  CHECK(recover_to(ranks, "123") == 3);
}

TEST(recovery_finds_the_last_common_call) { run(4, uneven_progress); }

static void *die_in_a_while(void *milliseconds) {
  sleep_ms((long)milliseconds);
  die();
}

/* Each of ranks 0 and 1 dies as the coordinator, with votes in hand, while rank 4 is late. */
static void coordinators_die(struct ranks *ranks) {
  pthread_t thread;
  if (ranks->rank < 2) shared->doomed[ranks->rank] = getpid();
  meet();
  if (ranks->rank < 2)
    pthread_create(&thread, NULL, die_in_a_while, (void *)(50L + 50 * ranks->rank));
  for (int i = 0; i < 2 && ranks->rank == 4; i++)
    while (kill(shared->doomed[i], 0) == 0) sleep_ms(1);
  recover_to(ranks, "234");
}

TEST(recovery_outlives_its_coordinators) { run(5, coordinators_die); }

static void leavers(struct ranks *ranks) {
  meet();
  if (ranks->rank % 2) {
    recover_to(ranks, "13");
  } else {
    sleep_ms(30);
    OK(ranks->rank ? collrsCommAbort(ranks->comm) : collrsCommDestroy(ranks->comm));
    ranks->comm = NULL;
  }
  meet();
}

TEST(recovery_leaves_out_live_ranks_that_left) { run(4, leavers); }

static void stopped_is_late(struct ranks *ranks) {
  collrsComm_t next;
  stop_victim(ranks->rank);
  if (ranks->rank != victim) {
    int absent[MOST], count;
    OK(collrsCommSetTimeout(ranks->comm, 0.5));
    FAILS(collrsCommRecover(ranks->comm, &next, NULL, NULL, NULL), collrsTimeout, "recovery");
    OK(collrsCommGetFault(ranks->comm, NULL, NULL, NULL, absent, &count));
    CHECK(!next && count == 1 && absent[0] == victim);
    OK(collrsCommSetTimeout(ranks->comm, 0));
    continue_victim(3);
  }
  recover_to(ranks, "0123");
}

TEST(recovery_waits_for_a_stopped_rank) {
  for (victim = 0; victim < 4; victim += 2) run(4, stopped_is_late);
}

static void *abort_in_a_while(void *comm) {
  sleep_ms(100);
  OK(collrsCommAbort(comm));
  return NULL;
}

static void aborted_while_agreeing(struct ranks *ranks) {
  if (ranks->rank == victim) {
    pthread_t thread;
    collrsComm_t next;
    pthread_create(&thread, NULL, abort_in_a_while, ranks->comm);
    CHECK(collrsCommRecover(ranks->comm, &next, NULL, NULL, NULL) != collrsSuccess && !next);
    pthread_join(thread, NULL);
    ranks->comm = NULL;
    shared->done = 1;
  } else {
    while (ranks->rank == 2 && !shared->done) sleep_ms(1);
    recover_to(ranks, victim ? "02" : "12");
  }
  meet();
}

TEST(recovery_can_be_aborted) {
  for (victim = 0; victim < 2; victim++) run(3, aborted_while_agreeing);
}

static void revoked(struct ranks *ranks) {
  collrsComm_t comm = ranks->comm, half;
  REFUSED(ncclCommRevoke(comm, 1), "revokeFlags");
  meet();
  if (ranks->rank == 2) sleep_ms(20);
  else FAILS(collrsBarrier(comm, NULL), collrsInvalidUsage, "revoked");
  if (ranks->rank != 2) CHECK(has_fault(comm, collrsFaultRevoked, "2", ""));
  OK(ncclCommRevoke(comm, COLLRS_REVOKE_DEFAULT));
  OK(settle(comm));
  FAILS(collrsBarrier(comm, NULL), collrsInvalidUsage, "revoked");
  REFUSED(ncclCommRevoke(comm, 0), "revoked");
  REFUSED(collrsCommFinalize(comm), "revoked");
  OK(collrsCommSplit(comm, ranks->rank % 2, -ranks->rank, &half, NULL));
  move_to(ranks, half, ranks->rank % 2 ? "31" : "20");
}

TEST(recovery_revoke_stops_every_rank) {
  OK(ncclCommRevoke(NULL, 0));
  run(4, revoked);
}

/* As when a watchdog's revoke comes just before a split. */
static void split_meets_recovery(struct ranks *ranks) {
  collrsComm_t half;
  if (ranks->rank == victim) {
    OK(collrsCommRevoke(ranks->comm, 0));
    FAILS(collrsCommSplit(ranks->comm, 0, 0, &half, NULL), collrsInvalidUsage, "are recovering");
  }
  CHECK(recover_to(ranks, "012") == 0);
}

TEST(recovery_fails_a_split_after_a_revoke) {
  for (victim = 0; victim < 2; victim++) run(3, split_meets_recovery);
}

static void shrink_around_all_kinds(struct ranks *ranks) {
  collrsComm_t next;
  stop_victim(ranks->rank);
  if (ranks->rank == 2) die();
  while (ranks->rank == 4 && shared->done < 3) sleep_ms(1);
  if (ranks->rank % 2 == 0) return;
  int excluded[] = {ranks->rank == 1 ? 4 : 0, 2, ranks->rank == 1 ? 0 : 4};
  OK(ncclCommShrink(ranks->comm, excluded, 3, &next, NULL, COLLRS_SHRINK_ABORT));
  move_to(ranks, next, "135");
  continue_victim(3);
}

TEST(recovery_shrink_needs_no_excluded_rank) {
  victim = 0;
  run(6, shrink_around_all_kinds);
}

static void shrink_again(struct ranks *ranks) {
  collrsComm_t comm = ranks->comm, next;
  int gone[] = {0, 3}, far = 4, negative = -1;
  if (ranks->rank == 1) {
    REFUSED(collrsCommShrink(comm, gone, 0, &next, NULL, 0), "excludeRanksCount");
    REFUSED(collrsCommShrink(comm, NULL, 1, &next, NULL, 0), "excludeRanksList");
    REFUSED(collrsCommShrink(comm, &negative, 1, &next, NULL, 0), "-1");
    REFUSED(collrsCommShrink(comm, &far, 1, &next, NULL, 0), "only 4 ranks");
    REFUSED(collrsCommShrink(comm, &ranks->rank, 1, &next, NULL, 0), "the caller");
    REFUSED(collrsCommShrink(comm, gone, 1, &next, NULL, 2), "shrinkFlags");
    REFUSED(collrsCommShrink(comm, gone, 1, NULL, NULL, 0), "newcomm");
  }
  for (int i = 0; i < 2 && ranks->rank != 0; i++) {
    OK(collrsCommShrink(comm, gone, 1, &next, NULL, COLLRS_SHRINK_DEFAULT));
    check_usable(next);
    OK(collrsCommDestroy(next));
  }
  check_usable(comm);
  meet();
  if (ranks->rank == 3) die();
  if (ranks->rank == 0) return;
  /* Only one of the two tries the list that cannot work. */
  if (ranks->rank == 2)
    FAILS(collrsCommShrink(comm, gone, 1, &next, NULL, 0), collrsRemoteError,
          "rank 3 of the parent");
  OK(collrsCommShrink(comm, gone, 2, &next, NULL, 0));
  move_to(ranks, next, "12");
}

TEST(recovery_shrink_after_refusals_and_failures) { run(4, shrink_again); }

static void one_thread(struct ranks *ranks) {
  collrsComm_t next[3];
  int members[3][4], values[] = {1, 2, 4};
  OK(collrsCommAbort(ranks->comms[3]));
  ranks->comms[3] = NULL;
  OK(collrsGroupStart());
  for (int i = 0; i < 3; i++)
    OK(collrsCommRecover(ranks->comms[i], &next[i], NULL, members[i], NULL));
  OK(collrsGroupEnd());
  OK(collrsGroupStart());
  for (int i = 0; i < 3; i++) {
    CHECK(lists(members[i], 3, "012"));
    OK(collrsAllReduce(&values[i], &values[i], 1, collrsInt, collrsSum, next[i], NULL));
    OK(collrsCommDestroy(next[i]));
  }
  OK(collrsGroupEnd());
  CHECK(values[0] == 7 && values[2] == 7);
}

TEST(recovery_in_a_group) { run_ranks(ONE_THREAD, 4, one_thread); }

static void non_blocking(struct ranks *ranks) {
  collrsComm_t next;
  int first = 0;
  if (ranks->rank == 0) return;
  RETURNS(collrsCommShrink(ranks->comm, &first, 1, &next, NULL, COLLRS_SHRINK_ABORT),
          collrsInProgress);
  OK(settle(ranks->comm));
  move_to(ranks, next, "12");
}

static void non_blocking_rank(int rank, int size) {
  collrsConfig_t config = COLLRS_CONFIG_INITIALIZER;
  config.blocking = 0;
  struct ranks ranks = {.size = size, .rank = rank};
  RETURNS(collrsCommInitRankConfig(&ranks.comm, size, share_id(rank), rank, &config),
          collrsInProgress);
  OK(settle(ranks.comm));
  meet();
  non_blocking(&ranks);
  OK(collrsCommDestroy(ranks.comm));
}

TEST(recovery_shrink_without_blocking) { run_processes(3, non_blocking_rank); }

/* The first `members` of the processes make a communicator, and rank 1 an id for growing it. */
static collrsComm_t prepare_growth(int rank, int members) {
  collrsComm_t comm = NULL;
  collrsUniqueId id = share_id(rank);
  if (rank < members) OK(collrsCommInitRank(&comm, members, id, rank));
  if (rank == 1) OK(ncclCommGetUniqueId(comm, &shared->id));
  meet();
  return comm;
}

static collrsResult_t grow(collrsComm_t comm, int rank, int size, collrsComm_t *next) {
  return ncclCommGrow(comm, size, comm && rank != 1 ? NULL : &shared->id, comm ? -1 : rank, next,
                      NULL);
}

static void grown(int rank, int size) {
  struct ranks ranks = {.rank = rank, .comm = prepare_growth(rank, 3)};
  collrsComm_t next;
  if (ranks.comm) {
    REFUSED(ncclCommGrow(ranks.comm, 3, &shared->id, -1, &next, NULL), "more than 3");
    REFUSED(ncclCommGrow(ranks.comm, size, &shared->id, rank, &next, NULL), "passes -1");
    REFUSED(ncclCommGrow(ranks.comm, size, NULL, -1, &next, NULL), "no member passed");
  }
  REFUSED(ncclCommGrow(NULL, size, NULL, rank, &next, NULL), "uniqueId");
  OK(grow(ranks.comm, rank, size, &next));
  if (ranks.comm) check_usable(ranks.comm);
  move_to(&ranks, next, "01234");
  if (rank == 4) CHECK(grow(NULL, rank, size, &next) != collrsSuccess && !next);
  meet();
  OK(collrsCommDestroy(ranks.comm));
}

static void member_dies_before_growth(int rank, int size) {
  collrsComm_t comm = prepare_growth(rank, 3), next;
  if (rank == 0) die();
  RETURNS(grow(comm, rank, size, &next), collrsRemoteError);
  OK(collrsCommDestroy(comm));
}

static void newcomer_never_comes(int rank, int size) {
  collrsComm_t comm = prepare_growth(rank, size), next;
  OK(collrsCommSetTimeout(comm, 0.5));
  CHECK(grow(comm, rank, size + 1, &next) != collrsSuccess && !next);
  CHECK(strstr(collrsGetLastError(NULL), "rank 3"));
  OK(collrsCommSetTimeout(comm, 0));
  check_usable(comm);
  OK(collrsCommDestroy(comm));
}

static void grow_reads_the_environment_again(int rank, int size) {
  collrsComm_t comm = prepare_growth(rank, size), next;
  setenv("COLLRS_INIT_TIMEOUT", "0.5", 1);
  CHECK(grow(comm, rank, size + 1, &next) != collrsSuccess && !next);
  CHECK(strstr(collrsGetLastError(NULL), "COLLRS_INIT_TIMEOUT"));
  OK(collrsCommDestroy(comm));
}

TEST(recovery_grow) {
  shared = shared_memory(sizeof *shared);
  run_processes(5, grown);
  run_processes(5, member_dies_before_growth);
  run_processes(3, newcomer_never_comes);
  run_processes(2, grow_reads_the_environment_again);
}

static void *watch_then_time_out(void *comm) {
  for (double start = seconds(); !has_fault(comm, collrsFaultNone, "", "13"); sleep_ms(10))
    CHECK(seconds() - start < 20);
  OK(collrsCommSetTimeout(comm, 1));
  return NULL;
}

static void absent_ranks(struct ranks *ranks) {
  CHECK(has_fault(ranks->comm, collrsFaultNone, "", ""));
  REFUSED(collrsCommSetTimeout(ranks->comm, -1), "seconds");
  meet();
  if (ranks->rank == 0) {
    pthread_t thread;
    pthread_create(&thread, NULL, watch_then_time_out, ranks->comm);
    RETURNS(collrsBarrier(ranks->comm, NULL), collrsTimeout);
    pthread_join(thread, NULL);
  }
  if (ranks->rank == 2) RETURNS(collrsBarrier(ranks->comm, NULL), collrsRemoteError);
  await_error(ranks->comm);
  CHECK(has_fault(ranks->comm, collrsFaultTimeout, "", "13"));
  meet();
}

TEST(recovery_absent_ranks_are_data) { run(4, absent_ranks); }

static void dead_ranks(struct ranks *ranks) {
  meet();
  if (ranks->rank % 2) die();
  for (double start = seconds(); !has_fault(ranks->comm, collrsFaultDied, "13", ""); sleep_ms(1))
    CHECK(seconds() - start < 20);
  for (shared->done++; shared->done < 2;) sleep_ms(1);
}

TEST(recovery_dead_ranks_are_data) { run(4, dead_ranks); }
