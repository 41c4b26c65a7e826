/* The calls whose lengths only the sender knows. */
#include "calls.h"

#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/resource.h>

static const int RANK_COUNTS[] = {1, 2, 3, 5};
static const size_t LENGTHS[] = {0, 1, 33, 0, 4096, 70001, 8, 3000017};

static void on_every_rank_count(void (*body)(struct ranks *)) {
  for (size_t i = 0; i < LENGTH(RANK_COUNTS); i++) run_ranks(PROCESSES, RANK_COUNTS[i], body);
}

static unsigned char *fill(unsigned char *data, size_t bytes, unsigned seed) {
  for (size_t i = 0; i < bytes; i++) data[i] = i % 251 + seed * 7 + bytes;
  return data;
}

static unsigned char *pattern(size_t bytes, unsigned seed) {
  return fill(malloc(bytes + 1), bytes, seed);
}

static void check_blob(collrsBlobs_t blobs, size_t index, int from, size_t length, unsigned seed) {
  const void *data;
  size_t bytes;
  int source;
  OK(collrsBlobsGet(blobs, index, &data, &bytes, &source));
  unsigned char *expected = pattern(length, seed);
  if (source != from || bytes != length || !data || memcmp(data, expected, length))
    FAIL("blob %zu has %zu bytes from %d, and is not the %zu from %d", index, bytes, source, length,
         from);
  free(expected);
}

static void check_count_and_free(collrsBlobs_t blobs, size_t expected) {
  size_t count;
  OK(collrsBlobsCount(blobs, &count));
  CHECK(count == expected);
  REFUSED(collrsBlobsGet(blobs, count, NULL, NULL, NULL), "index");
  OK(collrsBlobsFree(blobs));
  REFUSED(collrsBlobsCount(blobs, &count), "freed");
  REFUSED(collrsBlobsFree(blobs), "freed");
}

static void broadcasts(struct ranks *ranks) {
  for (size_t i = 0; i < 2 * LENGTH(LENGTHS); i++) {
    size_t bytes = LENGTHS[i / 2];
    int root = i % ranks->size;
    bool is_root = ranks->rank == root, wanted = !is_root || i % 2;
    /* A write to the root's bytes would be fatal. */
    void *data = fill(shared_memory(bytes + 1), bytes, i);
    CHECK(mprotect(data, bytes + 1, PROT_READ) == 0);
    collrsBlobs_t blobs;
    OK(collrsBroadcastBytes(is_root ? data : NULL, is_root ? bytes : SIZE_MAX,
                            wanted ? &blobs : NULL, root, ranks->comm, NULL));
    munmap(data, bytes + 1);
    if (!wanted) continue;
    check_blob(blobs, 0, root, bytes, i);
    check_count_and_free(blobs, 1);
  }
}

TEST(blobs_broadcast) { on_every_rank_count(broadcasts); }

TEST(blobs_broadcast_by_every_algorithm) {
  static const char *NAMES[] = {"flat",         "write-once",        "binomial",         "ring",
                                "hierarchical", "hierarchical-ring", "scatter-allgather"};
  for (size_t i = 0; i < LENGTH(NAMES); i++) {
    char setting[64];
    snprintf(setting, sizeof setting, "broadcast:%s,allreduce:ring", NAMES[i]);
    setenv("COLLRS_ALGO", setting, 1);
    run_ranks(PROCESSES, 3, broadcasts);
  }
}

/* With a stride of 0, all ranks' lengths are equal. */
static void allgathers(struct ranks *ranks) {
  for (size_t stride = 0; stride < 2; stride++)
    for (size_t i = 0; i < LENGTH(LENGTHS); i++) {
      size_t bytes = LENGTHS[(i + stride * ranks->rank) % LENGTH(LENGTHS)];
      void *data = bytes ? pattern(bytes, ranks->rank) : NULL;
      collrsBlobs_t blobs;
      OK(collrsAllGatherBytes(data, bytes, &blobs, ranks->comm, NULL));
      for (int rank = 0; rank < ranks->size; rank++)
        check_blob(blobs, rank, rank, LENGTHS[(i + stride * rank) % LENGTH(LENGTHS)], rank);
      check_count_and_free(blobs, ranks->size);
      free(data);
    }
}

TEST(blobs_allgather) { on_every_rank_count(allgathers); }

/* A random graph, which every rank can compute. */
struct graph {
  unsigned seed;
  size_t most_messages, most_bytes;
};

static uint64_t draw(const struct graph *graph, int from, int to, size_t what) {
  uint64_t x = ((graph->seed * 64 + from) * 64 + to + (what << 32) + 1) * 0x9e3779b97f4a7c15u;
  return (x ^ x >> 29) * 0xbf58476d1ce4e5b9u >> 24;
}

static bool has_edge(const struct graph *graph, int from, int to) {
  return draw(graph, from, to, 0) % 5 < 3;
}

static size_t messages_on(const struct graph *graph, int from, int to) {
  return draw(graph, from, to, 1) % (graph->most_messages + 1);
}

static size_t length_of(const struct graph *graph, int from, int to, size_t number) {
  uint64_t x = draw(graph, from, to, 2 + number);
  return x % 5 ? x / 5 % (graph->most_bytes + 1) : 0;
}

static void check_sparse(struct ranks *ranks, struct graph graph) {
  int rank = ranks->rank, size = ranks->size, destinations[8] = {0}, sources[8] = {0};
  size_t counts[8] = {0}, ndestinations = 0, nsources = 0, total = 0;
  void **messages = calloc(size * graph.most_messages + 1, sizeof *messages);
  size_t *lengths = calloc(size * graph.most_messages + 1, sizeof *lengths);
  for (int i = 0; i < size; i++) {
    int to = (rank + i) % size, from = size - 1 - i;
    if (has_edge(&graph, from, rank)) sources[nsources++] = from;
    if (!has_edge(&graph, rank, to)) continue;
    counts[ndestinations] = messages_on(&graph, rank, to);
    destinations[ndestinations++] = to;
    for (size_t m = 0; m < messages_on(&graph, rank, to); m++, total++) {
      lengths[total] = length_of(&graph, rank, to, m);
      if (lengths[total]) messages[total] = pattern(lengths[total], rank * 8 + to + m);
    }
  }
  collrsBlobs_t blobs;
  OK(collrsSparseAlltoAll(destinations, ndestinations, counts, (const void **)messages, lengths,
                          sources, nsources, &blobs, ranks->comm, NULL));
  size_t index = 0;
  for (int *from = sources; from < sources + nsources; from++)
    for (size_t m = 0; m < messages_on(&graph, *from, rank); m++)
      check_blob(blobs, index++, *from, length_of(&graph, *from, rank, m), *from * 8 + rank + m);
  check_count_and_free(blobs, index);
  while (total--) free(messages[total]);
  free(messages);
  free(lengths);
}

static void graphs(struct ranks *ranks) {
  for (unsigned seed = 0; seed < 20; seed++) check_sparse(ranks, (struct graph){seed, 3, 100});
  for (unsigned seed = 20; seed < 24; seed++) check_sparse(ranks, (struct graph){seed, 100, 3000});
  check_sparse(ranks, (struct graph){24, 3, 2000000});
  check_sparse(ranks, (struct graph){25, 20000, 12});
  collrsBlobs_t blobs;
  OK(collrsSparseAlltoAll(NULL, 0, NULL, NULL, NULL, NULL, 0, &blobs, ranks->comm, NULL));
  check_count_and_free(blobs, 0);
}

TEST(blobs_sparse) { on_every_rank_count(graphs); }

/* Sends one message to `to` and lists `from`. Either may be -1, for none. */
static collrsResult_t pass(collrsComm_t comm, int to, int from, const void *data, size_t bytes,
                           collrsBlobs_t *blobs) {
  size_t one = 1;
  return collrsSparseAlltoAll(&to, to >= 0, &one, &data, &bytes, &from, from >= 0, blobs, comm,
                              NULL);
}

/* One thread drives every rank through one of each call, in one group. */
static void grouped(struct ranks *ranks) {
  int size = ranks->size;
  for (int background = 0; background < 2; background++) {
    collrsBlobs_t blobs[size][3];
    void *data[size];
    OK(collrsGroupStart());
    for (int rank = 0; rank < size; rank++) {
      collrsComm_t comm = ranks->comms[rank];
      size_t bytes = 100000 * rank + 5;
      data[rank] = pattern(bytes, rank);
      OK(collrsBroadcastBytes(data[rank], bytes, &blobs[rank][0], size - 1, comm, NULL));
      OK(collrsAllGatherBytes(data[rank], bytes, &blobs[rank][1], comm, NULL));
      OK(collrsBarrier(comm, NULL));
      OK(pass(comm, (rank + 1) % size, (rank + size - 1) % size, data[rank], bytes,
              &blobs[rank][2]));
      CHECK(!blobs[rank][0] && !blobs[rank][1] && !blobs[rank][2]);
    }
    collrsRequest_t request = NULL;
    OK(background ? collrsGroupEndAsync(&request) : collrsGroupEnd());
    if (background) OK(collrsRequestWait(request, -1));
    OK(collrsRequestFree(request));
    for (int rank = 0; rank < size; rank++) {
      int left = (rank + size - 1) % size;
      check_blob(blobs[rank][0], 0, size - 1, 100000 * (size - 1) + 5, size - 1);
      check_blob(blobs[rank][1], left, left, 100000 * left + 5, left);
      check_blob(blobs[rank][2], 0, left, 100000 * left + 5, left);
      for (int i = 0; i < 3; i++) check_count_and_free(blobs[rank][i], i == 1 ? size : 1);
      free(data[rank]);
    }
  }
}

TEST(blobs_in_groups) {
  run_ranks(ONE_THREAD, 1, grouped);
  run_ranks(ONE_THREAD, 3, grouped);
}

static void lists_disagree(struct ranks *ranks) {
  int rank = ranks->rank, right = (rank + 1) % 4, left = (rank + 3) % 4;
  collrsBlobs_t blobs;
  FAILS(pass(ranks->comm, right, rank == 2 ? -1 : left, "x", 1, &blobs), collrsInvalidUsage,
        "rank 1 lists rank 2 as a destination, but rank 2 does not list rank 1 as a source");
  FAILS(pass(ranks->comm, rank == 3 ? -1 : right, left, "x", 1, &blobs), collrsInvalidUsage,
        "rank 0 lists rank 3 as a source, but rank 3 does not list rank 0 as a destination");
  /* Every rank has one edge out and one in, but they point the same way. */
  FAILS(pass(ranks->comm, right, right, "x", 1, &blobs), collrsInvalidUsage,
        "rank 0 lists rank 1 as a destination");
  FAILS(pass(ranks->comm, rank == 2 ? 2 : -1, -1, "x", 1, &blobs), collrsInvalidUsage,
        "rank 2 lists rank 2");
  CHECK(!blobs);
  check_sparse(ranks, (struct graph){1, 3, 100});
}

TEST(blobs_sparse_lists_disagree) { run_ranks(PROCESSES, 4, lists_disagree); }

static void refusals(struct ranks *ranks) {
  collrsComm_t comm = ranks->comm;
  collrsBlobs_t blobs;
  int twice[] = {1, 1}, negative = -1;
  size_t none[] = {0, 0}, endless[] = {SIZE_MAX, 2};
  const void *message = "x";
  if (ranks->rank == 0) {
    REFUSED(collrsBroadcastBytes("x", 1, &blobs, 2, comm, NULL), "root is 2");
    REFUSED(collrsBroadcastBytes(NULL, 1, &blobs, 0, comm, NULL), "sendbuff is NULL");
    REFUSED(collrsBroadcastBytes(NULL, 0, NULL, 1, comm, NULL), "result is NULL");
    REFUSED(collrsAllGatherBytes("x", SIZE_MAX, &blobs, comm, NULL), "overflows");
    REFUSED(collrsAllGatherBytes("x", 1, NULL, comm, NULL), "result is null");
    REFUSED(pass(comm, 2, -1, "x", 1, &blobs), "a destination is 2");
    REFUSED(pass(comm, 1, 7, "x", 1, &blobs), "a source is 7");
    REFUSED(pass(comm, 1, -1, NULL, 1, &blobs), "message 0 is NULL");
    REFUSED(collrsSparseAlltoAll(twice, 2, none, NULL, NULL, NULL, 0, &blobs, comm, NULL),
            "rank 1 is listed twice as a destination");
    REFUSED(collrsSparseAlltoAll(NULL, 0, NULL, NULL, NULL, twice, 2, &blobs, comm, NULL),
            "rank 1 is listed twice as a source");
    REFUSED(collrsSparseAlltoAll(NULL, 0, NULL, NULL, NULL, &negative, 1, &blobs, comm, NULL),
            "a source is -1");
    REFUSED(collrsSparseAlltoAll(twice, 1, NULL, NULL, NULL, NULL, 0, &blobs, comm, NULL),
            "counts is null");
    REFUSED(collrsSparseAlltoAll(twice, 2, endless, &message, none, NULL, 0, &blobs, comm, NULL),
            "overflows");
    CHECK(!blobs);
    REFUSED(collrsBlobsCount(NULL, none), "null");
    OK(collrsBlobsFree(NULL));
  }
  check_usable(comm);
}

TEST(blobs_refusals) { run_ranks(PROCESSES, 2, refusals); }

/* The last rank sends, the first has the least limit, and all refuse in the same words. */
static void limits(struct ranks *ranks) {
  int rank = ranks->rank, last = ranks->size - 1;
  size_t limit;
  OK(collrsCommGetLengthLimit(ranks->comm, &limit));
  CHECK(limit == 1 << 30);
  OK(collrsCommSetLengthLimit(ranks->comm, 1000 + 5000 * rank));
  collrsComm_t child;
  OK(collrsCommSplit(ranks->comm, 0, 0, &child, NULL));
  char text[100], data[1001] = {0};
  snprintf(text, sizeof text, "rank %d sends 1001 bytes, above the length limit of 1000 on rank 0",
           last);
  for (size_t length = 1001; length >= 1000; length--)
    for (int call = 0; call < 6; call++) {
      collrsComm_t comm = call < 3 ? ranks->comm : child;
      size_t bytes = rank == last ? length : 1;
      collrsBlobs_t blobs;
      collrsResult_t result =
          call % 3 == 0   ? collrsBroadcastBytes(data, bytes, &blobs, last, comm, NULL)
          : call % 3 == 1 ? collrsAllGatherBytes(data, bytes, &blobs, comm, NULL)
                          : pass(comm, rank, rank, data, bytes, &blobs);
      if (length > 1000) REFUSED(result, text);
      else OK(result);
      CHECK((blobs == NULL) == (length > 1000));
      OK(collrsBlobsFree(blobs));
    }
  OK(collrsCommDestroy(child));
}

TEST(blobs_length_limit) { on_every_rank_count(limits); }

static void no_memory(struct ranks *ranks) {
  size_t bytes = (size_t)64 << 30;
  void *data = NULL;
  if (ranks->rank == 0) {
    data = mmap(NULL, bytes, PROT_READ, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    CHECK(data != MAP_FAILED);
  } else {
    CHECK(setrlimit(RLIMIT_AS, &(struct rlimit){bytes / 2, bytes / 2}) == 0);
  }
  collrsBlobs_t blobs = NULL, *result = ranks->rank == 0 ? NULL : &blobs;
  /* The limit comes before the allocation. */
  REFUSED(collrsBroadcastBytes(data, bytes, result, 0, ranks->comm, NULL), "length limit");
  OK(collrsCommSetLengthLimit(ranks->comm, SIZE_MAX));
  FAILS(collrsBroadcastBytes(data, bytes, result, 0, ranks->comm, NULL),
        ranks->rank == 0 ? collrsRemoteError : collrsSystemError,
        "cannot allocate 68719476736 bytes");
  CHECK(!blobs && strstr(collrsGetLastError(NULL), "rank 1"));
  meet();
}

PLAIN_TEST(blobs_allocation_failure_is_an_error) { run_ranks(PROCESSES, 2, no_memory); }

static int mistake;

static void calls_differ(struct ranks *ranks) {
  static const char *TEXTS[] = {"passed root", "called barrier", "called allgatherbytes"};
  collrsBlobs_t blobs;
  collrsComm_t comm = ranks->comm;
  FAILS(ranks->rank == 0 ? collrsBroadcastBytes("x", 1, &blobs, 0, comm, NULL)
        : mistake == 0   ? collrsBroadcastBytes("x", 1, &blobs, 1, comm, NULL)
        : mistake == 1   ? collrsBarrier(comm, NULL)
                         : collrsAllGatherBytes("x", 1, &blobs, comm, NULL),
        collrsInvalidUsage, TEXTS[mistake]);
  meet();
}

TEST(blobs_mismatched_calls) {
  for (mistake = 0; mistake < 3; mistake++) run_ranks(PROCESSES, 2, calls_differ);
}

/* The dead rank is no neighbour of the others, but they need its word that the lists agree. */
static void stranger_dies(struct ranks *ranks) {
  collrsBlobs_t blobs;
  if (ranks->rank == 2) die();
  FAILS(pass(ranks->comm, 1 - ranks->rank, 1 - ranks->rank, "x", 1, &blobs), collrsRemoteError,
        "rank 2");
}

TEST(blobs_sparse_with_a_dead_rank) { run_ranks(PROCESSES, 3, stranger_dies); }

static void check_payload(collrsComm_t comm, const char *name, size_t count, size_t value,
                          size_t max) {
  collrsStatistic_t got = COLLRS_STATISTIC_INITIALIZER;
  OK(collrsCommGetStatistic(comm, name, &got));
  if (got.count != count || got.value != value || got.max != max)
    FAIL("%s is %zu, %zu, %zu; expected %zu, %zu, %zu", name, (size_t)got.count, (size_t)got.value,
         (size_t)got.max, count, value, max);
}

/* Lengths, lists, empty messages and a rank's messages to itself are not payload. */
static void payload(struct ranks *ranks) {
  static const char data[300];
  collrsComm_t comm = ranks->comm;
  int rank = ranks->rank, peers[] = {rank, 1 - rank};
  const void *messages[] = {data, data, data, data};
  size_t counts[] = {1, 3}, lengths[] = {50, 7, 0, 100 + rank};
  collrsBlobs_t blobs[3];
  OK(collrsSparseAlltoAll(peers, 2, counts, messages, lengths, peers, 2, &blobs[0], comm, NULL));
  check_payload(comm, "sparsealltoall-payload-send", 2, 107 + rank, 100 + rank);
  check_payload(comm, "sparsealltoall-payload-recv", 2, 108 - rank, 101 - rank);
  OK(collrsBroadcastBytes(data, 300, &blobs[1], 0, comm, NULL));
  check_payload(comm, "broadcastbytes-payload-send", !rank, 300 * !rank, 300 * !rank);
  check_payload(comm, "broadcastbytes-payload-recv", rank, 300 * rank, 300 * rank);
  OK(collrsAllGatherBytes(data, 9 * rank, &blobs[2], comm, NULL));
  check_payload(comm, "allgatherbytes-payload-send", rank, 9 * rank, 9 * rank);
  check_payload(comm, "allgatherbytes-payload-recv", !rank, 9 * !rank, 9 * !rank);
  check_payload(comm, "allreduce-payload-send", 0, 0, 0);
  for (size_t i = 0; i < LENGTH(blobs); i++) OK(collrsBlobsFree(blobs[i]));
}

TEST(blobs_count_only_their_payload) { run_ranks(PROCESSES, 2, payload); }
