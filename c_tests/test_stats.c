/* Querying, resetting, switching and merging statistics, and the files that hold them. */
#include "stats.h"

#include <pthread.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

static void sum_one(collrsComm_t comm) {
  int one = 1;
  OK(collrsAllReduce(&one, &one, 1, collrsInt, collrsSum, comm, NULL));
}

static void reset_and_switch(struct ranks *ranks) {
  collrsComm_t comm = ranks->comm;
  check_call(ranks, (struct call){ALL_REDUCE, collrsInt, collrsSum, 1000, 0, false});
  for (int i = 0; i < 5; i++) sum_one(comm);
  OK(collrsCommAddStatistic(comm, "rows", 7));
  EXPECT(statistic(comm, "allreduce-calls"), 6, 4020, 4000);
  sum_one(comm);
  OK(collrsCommResetStats(comm));
  collrsStats_t zero = COLLRS_STATS_INITIALIZER, all = totals(comm);
  CHECK(!memcmp(&all, &zero, sizeof all));
  EXPECT(statistic(comm, "rows"), 0, 0, 0);

  sum_one(comm);
  sum_one(comm);
  OK(collrsCommEnableStats(comm, 0));
  sum_one(comm);
  check_usable(comm);
  OK(collrsCommAddStatistic(comm, "rows", 9));
  EXPECT(statistic(comm, "allreduce-calls"), 2, 8, 4);
  sum_one(comm);
  OK(collrsCommEnableStats(comm, 1));
  sum_one(comm);
  OK(collrsCommAddStatistic(comm, "rows", 2));
  EXPECT(statistic(comm, "allreduce-calls"), 3, 12, 4);
  EXPECT(statistic(comm, "rows"), 1, 2, 2);
  CHECK(totals(comm).bytesSent == 12u * (ranks->size - 1));
}

TEST(stats_reset_and_switch) {
  run_ranks(PROCESSES, 1, reset_and_switch);
  run_ranks(PROCESSES, 2, reset_and_switch);
}

static void merge_unlike_names(struct ranks *ranks) {
  collrsComm_t comm = ranks->comm;
  char name[64];
  snprintf(name, sizeof name, "only \"%d\"\n\\%.*s", ranks->rank, ranks->rank * 4, "éééééééééé");
  OK(collrsCommAddStatistic(comm, name, ranks->rank));
  OK(collrsCommAddStatistic(comm, "shared", (UINT64_C(1) << 60) + ranks->rank));
  sum_one(comm);

  collrsSnapshot_t job;
  OK(collrsGroupStart());
  FAILS(collrsCommMergeStats(comm, &job), collrsInvalidUsage, "in a group");
  CHECK(job == NULL);
  OK(collrsGroupEnd());
  for (int again = 0; again < 2; again++) {
    OK(collrsSnapshotDestroy(job));
    OK(collrsCommMergeStats(comm, &job));
  }
  CHECK(totals(comm).calls == 1 && statistic(comm, "shared").count == 1);
  OK(collrsCommDestroy(comm));
  ranks->comm = NULL;

  const char *json, *report, *const *names;
  size_t count, own = 0;
  OK(collrsSnapshotGetJson(job, &json));
  OK(collrsSnapshotGetReport(job, &report));
  OK(collrsSnapshotGetNames(job, &names, &count));
  CHECK(strstr(json, "{\"version\": 1,") == json);
  CHECK(strstr(json, "\"shared\": {\"count\":3,\"value\":3458764513820540931,"
                     "\"max\":1152921504606846978}"));
  CHECK(strstr(json, "\"only \\\"1\\\"\\n\\\\éé\": {\"count\":1,\"value\":1,\"max\":1}"));
  CHECK(strstr(report, "calls:    3\n") && strstr(report, " 12 B "));
  for (size_t i = 0; i < count; i++) {
    collrsStatistic_t found = COLLRS_STATISTIC_INITIALIZER;
    OK(collrsSnapshotGetStatistic(job, names[i], &found));
    CHECK(i == 0 || strcmp(names[i - 1], names[i]) < 0);
    own += !strncmp(names[i], "only", 4);
  }
  CHECK(own == 3);
  OK(collrsSnapshotDestroy(job));
}

TEST(stats_merge_across_ranks) { run_ranks(PROCESSES, 3, merge_unlike_names); }

static void merge_on_one_thread(struct ranks *ranks) {
  check_call(ranks, (struct call){GATHER, collrsInt, collrsSum, 10, 0, false});
  collrsSnapshot_t parts[3], job;
  for (int i = 0; i < 3; i++) OK(collrsCommSnapshotStats(ranks->comms[i], &parts[i]));
  check_call(ranks, (struct call){GATHER, collrsInt, collrsSum, 10, 0, false});
  OK(collrsSnapshotMerge(parts, 3, &job));
  collrsStats_t all = COLLRS_STATS_INITIALIZER;
  OK(collrsSnapshotGetStats(job, &all));
  CHECK(all.calls == 3 && all.bytesSent == 80 && all.bytesReceived == 80);
  for (int i = 0; i < 3; i++) OK(collrsSnapshotDestroy(parts[i]));
  OK(collrsSnapshotDestroy(job));
}

TEST(stats_merge_on_one_thread) { run_ranks(ONE_THREAD, 3, merge_on_one_thread); }

static void bad_queries(struct ranks *ranks) {
  collrsComm_t comm = ranks->comm;
  collrsStatistic_t one = COLLRS_STATISTIC_INITIALIZER;
  collrsStats_t all = COLLRS_STATS_INITIALIZER;
  char long_name[257] = {0};
  REFUSED(collrsCommGetStats(NULL, &all), "comm is null");
  REFUSED(collrsCommGetStats(comm, NULL), "stats is null");
  REFUSED(collrsCommGetStatistic(comm, NULL, &one), "name is null");
  REFUSED(collrsCommGetStatistic(comm, "allreduce-payload", &one), "\"allreduce-payload\"");
  REFUSED(collrsCommAddStatistic(comm, "", 1), "0 bytes");
  REFUSED(collrsCommAddStatistic(comm, memset(long_name, 'x', 256), 1), "256 bytes");
  REFUSED(collrsCommAddStatistic(comm, "\xff", 1), "UTF-8");
  REFUSED(collrsCommAddStatistic(comm, "gather-payload-send", 1), "kept for");
  REFUSED(collrsCommAddStatistic(comm, "peer-9-wait-time", 1), "kept for");
  REFUSED(collrsCommSnapshotStats(comm, NULL), "snapshot is null");

  /* An older caller's struct is shorter, and a newer one's longer. */
  sum_one(comm);
  all = (collrsStats_t){.size = 0};
  REFUSED(collrsCommGetStats(comm, &all), "COLLRS_STATS_INITIALIZER");
  all = (collrsStats_t){.size = offsetof(collrsStats_t, messagesSent), .messagesSent = 77};
  OK(collrsCommGetStats(comm, &all));
  CHECK(all.calls == 1 && all.messagesSent == 77);
  struct {
    collrsStats_t known;
    uint64_t newer;
  } longer = {{.size = sizeof longer, .waits = 77}, 77};
  OK(collrsCommGetStats(comm, &longer.known));
  CHECK(longer.known.size == sizeof longer && longer.known.waits == 0 && longer.newer == 77);

  collrsSnapshot_t stale, merged;
  const char *text;
  OK(collrsCommSnapshotStats(comm, &stale));
  REFUSED(collrsSnapshotGetJson(stale, NULL), "json is null");
  OK(collrsSnapshotDestroy(stale));
  REFUSED(collrsSnapshotGetReport(stale, &text), "was destroyed");
  REFUSED(collrsSnapshotMerge(&stale, 1, &merged), "was destroyed");
  REFUSED(collrsSnapshotMerge(NULL, 1, &merged), "parts is null");
  REFUSED(collrsSnapshotDestroy(stale), "was destroyed");

  setenv("COLLRS_TRACE", "trace.%d.json", 1);
  REFUSED(collrsCommInitAll(&comm, 1, NULL), "COLLRS_TRACE is \"trace.%d.json\"");
}

TEST(stats_refuse_bad_input) { run_ranks(PROCESSES, 1, bad_queries); }

static atomic_bool stop;

/* Whatever is reset when, a query never sees part of a call. */
static void *query_and_reset(void *comm) {
  for (int i = 0; !stop; i++) {
    collrsStats_t all = totals(comm);
    CHECK(all.bytesSent == 4 * all.calls && all.messagesReceived == all.calls);
    if (i % 3 == 0) OK(collrsCommResetStats(comm));
    usleep(20);
  }
  return NULL;
}

static void *query_and_add(void *comm) {
  uint64_t added = 0;
  for (uint64_t last = 0; !stop; added++) {
    OK(collrsCommAddStatistic(comm, "queries", 2));
    uint64_t calls = totals(comm).calls;
    CHECK(calls >= last);
    last = calls;
    usleep(20);
  }
  if (added) EXPECT(statistic(comm, "queries"), added, 2 * added, 2);
  return NULL;
}

static void beside_other_threads(struct ranks *ranks) {
  enum { CALLS = 400 };
  collrsComm_t comm = ranks->comm;
  pthread_t thread;
  CHECK(!pthread_create(&thread, NULL, ranks->rank ? query_and_reset : query_and_add, comm));
  for (int i = 0; i < CALLS; i++) {
    /* Every other call runs on the progress thread. */
    int one = 1;
    collrsRequest_t request;
    sum_one(comm);
    OK(collrsGroupStart());
    OK(collrsAllReduce(&one, &one, 1, collrsInt, collrsSum, comm, NULL));
    OK(collrsGroupEndAsync(&request));
    OK(collrsRequestWait(request, 60));
    OK(collrsRequestFree(request));
  }
  stop = true;
  pthread_join(thread, NULL);
  if (ranks->rank == 0) EXPECT(statistic(comm, "allreduce-payload-send"), 2 * CALLS, 8 * CALLS, 4);
}

TEST(stats_from_other_threads) {
  setenv("COLLRS_ALGO", "one-shot", 1);
  run_ranks(PROCESSES, 2, beside_other_threads);
}

enum { DELAY_MS = 200 };

/* Lets rank 2 come only once the wait for it shows, which is during the call. */
static void *watch_the_wait(void *comm) {
  while (statistic(comm, "peer-2-wait-time").value < DELAY_MS * 1e6) sleep_ms(5);
  CHECK(totals(comm).calls == 0);
  meet();
  return NULL;
}

static void with_a_straggler(struct ranks *ranks) {
  collrsComm_t comm = ranks->comm;
  pthread_t thread;
  sum_one(comm);
  meet();
  OK(collrsCommResetStats(comm));
  if (ranks->rank == 2) meet();
  else CHECK(!pthread_create(&thread, NULL, watch_the_wait, comm));
  double start = seconds();
  sum_one(comm);
  double took = seconds() - start;
  if (ranks->rank == 2) return;
  pthread_join(thread, NULL);
  collrsStatistic_t late = statistic(comm, "peer-2-wait-time");
  CHECK(late.value <= totals(comm).waitNanoseconds && late.max <= late.value && late.count > 0);
  CHECK(totals(comm).waitNanoseconds <= (took + 0.02) * 1e9);
  CHECK(statistic(comm, "peer-%d-wait-time", 1 - ranks->rank).value < late.value);
}

TEST(stats_show_a_straggler) {
  setenv("COLLRS_ALGO", "one-shot", 1);
  run_ranks(PROCESSES, 3, with_a_straggler);
}

static char folder[] = "/tmp/collrs-stats-XXXXXX";

/* Checks that the file holds `text`, and removes it. */
static void take_file(const char *name, const char *text) {
  static char content[1 << 16];
  FILE *file = fopen(name, "r");
  if (!file) FAIL("there is no file %s", name);
  content[fread(content, 1, sizeof content - 1, file)] = 0;
  fclose(file);
  if (!strstr(content, text)) FAIL("%s lacks %s:\n%s", name, text, content);
  CHECK(unlink(name) == 0);
}

static void end_each_way(int rank, int size) {
  collrsComm_t comm;
  OK(collrsCommInitRank(&comm, size, share_id(rank), rank));
  CHECK(chdir("/") == 0);
  sum_one(comm);
  pid_t child = fork();
  if (child == 0) {
    if (rank == 0) collrsCommDestroy(comm);
    if (rank == 1) collrsCommAbort(comm);
    exit(0);
  }
  CHECK(waitpid(child, NULL, 0) == child);
  meet();
  CHECK(count_entries(folder) == 2 * size); /* The child has added none. */
  sum_one(comm);
  meet();
  if (rank == 2) return;
  OK(rank == 0 ? collrsCommDestroy(comm) : collrsCommAbort(comm));
  /* With no exit handlers for one of the two, to show that the files are there already. */
  if (rank == 1) _exit(0);
}

PLAIN_TEST(stats_files_at_destroy_abort_and_exit) {
  CHECK(mkdtemp(folder) && chdir(folder) == 0);
  setenv("COLLRS_STATS", "stats.json", 1);
  setenv("COLLRS_TRACE", "%r.trace", 1);
  run_processes(3, end_each_way);
  for (int rank = 0; rank < 3; rank++) {
    char name[32];
    snprintf(name, sizeof name, "stats.%d.json", rank);
    take_file(name, "\"allreduce-calls\": {\"count\":2,");
    snprintf(name, sizeof name, "%d.trace", rank);
    take_file(name, "\"sequence\":2");
  }
  CHECK(rmdir(folder) == 0);
}

TEST(stats_files_are_never_overwritten) {
  CHECK(mkdtemp(folder) && chdir(folder) == 0);
  setenv("COLLRS_STATS", "%h/100%%-%p-%r.json", 1);
  setenv("COLLRS_HOSTID", "left", 1);
  for (int calls = 1; calls <= 2; calls++) {
    collrsComm_t comm;
    OK(collrsCommInitFromEnv(&comm));
    for (int i = 0; i < calls; i++) sum_one(comm);
    OK(collrsCommDestroy(comm));
  }
  char name[64];
  snprintf(name, sizeof name, "left/100%%-%d-0.json", getpid());
  take_file(name, "\"allreduce-calls\": {\"count\":1,");
  snprintf(name, sizeof name, "left/100%%-%d-0-2.json", getpid());
  take_file(name, "\"allreduce-calls\": {\"count\":2,");
  CHECK(rmdir("left") == 0 && rmdir(folder) == 0);
}
