/* The payload statistics against each algorithm's closed form, and against the kernel's count. */
#include "stats.h"

#include <linux/tcp.h>
#include <netinet/in.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>

enum { MOST_RANKS = 8, BLOCK_COUNT = 480 };

static const char *const OPERATIONS[KIND_COUNT] = {"allreduce", "reduce",    "reducescatter",
                                                   "broadcast", NULL,        "allgather",
                                                   "alltoall",  "gather",    "scatter"};

/* The job: its algorithm, its hosts of equally many consecutive ranks, and its transport. */
static const char *algorithm;
static int hosts;
static bool tcp_only;
/* By sender and receiver, what each of the two counted. */
static struct pairs {
  collrsStatistic_t sent[MOST_RANKS][MOST_RANKS], received[MOST_RANKS][MOST_RANKS];
} *pairs;

static bool is(const char *name) { return !strcmp(algorithm, name); }

/* The blocks that all `n` ranks send in one call, where the larger buffer has `n` blocks. It is -1
 * if the collective lacks the algorithm, or if there is no simple form for `n`. */
static long closed_form(enum kind kind, long n) {
  long lg = 0, hops = 0, once = (n - 1) * n, h = hosts;
  while (1 << lg < n) lg++;
  for (int i = 0; i < n; i++) hops += __builtin_popcount(i);
  bool power = 1 << lg == n;
  switch (kind) {
  case ALL_REDUCE:
    if (is("one-shot")) return n * once;
    if (is("recursive-doubling")) return power ? n * lg * n : -1;
    if (is("halving-doubling")) return power ? 2 * once : -1;
    if (is("hierarchical")) return (2 * (n - h) + h * __builtin_ctz(h)) * n;
    if (is("two-shot") || is("flat") || is("binomial") || is("ring")) return 2 * once;
    return is("hierarchical-two-shot") ? 2 * once : -1;
  case BROADCAST:
    if (is("flat") || is("write-once") || is("binomial") || is("ring")) return once;
    return is("scatter-allgather") || is("hierarchical") || is("hierarchical-ring") ? once : -1;
  case REDUCE:
    if (is("two-shot") || is("hierarchical-two-shot")) return once + n - 1;
    return is("direct") || is("binomial") || is("ring") || is("hierarchical") ? once : -1;
  case ALL_GATHER:
    if (is("flat")) return once + n - 1;
    return is("direct") || is("bruck") || is("ring") || is("hierarchical") ? once : -1;
  case REDUCE_SCATTER:
    if (is("flat")) return once + n - 1;
    if (is("binomial")) return once + hops;
    /* Halving leaves a block with the rank of its bits reversed. */
    if (is("halving")) return power ? once + n - (1 << (lg + 1) / 2) : -1;
    return is("direct") || is("ring") || is("hierarchical") ? once : -1;
  case ALL_TO_ALL: return is("bruck") ? n * hops : is("direct") || is("pairwise") ? once : -1;
  case GATHER:
  case SCATTER: return is("binomial") ? hops : is("direct") ? n - 1 : -1;
  default: return -1;
  }
}

static collrsStatistic_t merged(collrsSnapshot_t snapshot, enum kind kind, const char *suffix) {
  char name[64];
  snprintf(name, sizeof name, "%s-%s", OPERATIONS[kind], suffix);
  collrsStatistic_t found = COLLRS_STATISTIC_INITIALIZER;
  OK(collrsSnapshotGetStatistic(snapshot, name, &found));
  return found;
}

/* Both ends of each pair agree, and the peers add up to the transports and to the operations. */
static void check_pairs(const struct ranks *ranks) {
  int rank = ranks->rank, each = ranks->size / hosts;
  uint64_t sent[2] = {0}, received[2] = {0};
  for (int peer = 0; peer < ranks->size; peer++) {
    pairs->sent[rank][peer] = statistic(ranks->comm, "peer-%d-payload-send", peer);
    pairs->received[peer][rank] = statistic(ranks->comm, "peer-%d-payload-recv", peer);
    bool tcp = tcp_only || peer / each != rank / each;
    sent[tcp] += pairs->sent[rank][peer].value;
    received[tcp] += pairs->received[peer][rank].value;
  }
  EXPECT(pairs->sent[rank][rank], 0, 0, 0);
  collrsStats_t all = totals(ranks->comm);
  CHECK(all.shmBytesSent == sent[0] && all.tcpBytesSent == sent[1]);
  CHECK(all.shmBytesReceived == received[0] && all.tcpBytesReceived == received[1]);
  CHECK(all.bytesSent == sent[0] + sent[1] && all.bytesReceived == received[0] + received[1]);
  meet();
  CHECK(!memcmp(pairs->sent[rank], pairs->received[rank], ranks->size * sizeof **pairs->sent));
  meet();
}

static void against_closed_forms(int rank, int size) {
  enum { CALLS = 3, BLOCK = BLOCK_COUNT * sizeof(int32_t) };
  char host[16];
  snprintf(host, sizeof host, "host%d", rank / (size / hosts));
  setenv("COLLRS_HOSTID", host, 1);
  struct ranks ranks = {size, rank, 1, &ranks.comm, NULL};
  OK(collrsCommInitRank(&ranks.comm, size, share_id(rank), rank));

  for (enum kind kind = 0; kind < KIND_COUNT; kind++) {
    bool whole = kind == ALL_REDUCE || kind == REDUCE || kind == BROADCAST;
    size_t count = whole ? size * BLOCK_COUNT : BLOCK_COUNT;
    /* The last call is in place. */
    for (int i = 0; i < CALLS && kind != BCAST; i++)
      check_call(&ranks, (struct call){kind, collrsInt32, collrsSum, count, 0, i == 2});
    if (closed_form(kind, size) < 0) continue;
    size_t bytes = count * sizeof(int32_t);
    EXPECT(statistic(ranks.comm, "%s-calls", OPERATIONS[kind]), CALLS, CALLS * bytes, bytes);
    EXPECT(statistic(ranks.comm, "%s-calls-%s", OPERATIONS[kind], algorithm), CALLS, CALLS * bytes,
           bytes);
  }
  check_pairs(&ranks);

  collrsSnapshot_t job;
  OK(collrsCommMergeStats(ranks.comm, &job));
  for (enum kind kind = 0; kind < KIND_COUNT; kind++) {
    if (kind == BCAST) continue;
    collrsStatistic_t sent = merged(job, kind, "payload-send");
    EXPECT(merged(job, kind, "payload-recv"), sent.count, sent.value, sent.max);
    long blocks = closed_form(kind, size);
    if (blocks >= 0 && sent.value != (uint64_t)blocks * BLOCK * CALLS)
      FAIL("%s:%s on %d ranks and %d hosts sent %g blocks, not %ld", OPERATIONS[kind], algorithm,
           size, hosts, (double)sent.value / BLOCK / CALLS, blocks);
  }
  OK(collrsSnapshotDestroy(job));
  OK(collrsCommDestroy(ranks.comm));
}

static void with_every_algorithm(int size, int host_count, const char *transport) {
  char names[] = "direct one-shot two-shot flat write-once binomial ring scatter-allgather "
                 "recursive-doubling halving halving-doubling bruck pairwise hierarchical "
                 "hierarchical-two-shot hierarchical-ring";
  pairs = shared_memory(sizeof *pairs);
  hosts = host_count;
  tcp_only = !strcmp(transport, "tcp");
  setenv("COLLRS_TRANSPORT", transport, 1);
  for (algorithm = strtok(names, " "); algorithm; algorithm = strtok(NULL, " ")) {
    setenv("COLLRS_ALGO", algorithm, 1);
    run_processes(size, against_closed_forms);
  }
}

TEST(stats_closed_forms_alone) { with_every_algorithm(1, 1, "auto"); }
TEST(stats_closed_forms_shared_memory) { with_every_algorithm(5, 1, "shm"); }
TEST(stats_closed_forms_tcp) { with_every_algorithm(4, 1, "tcp"); }
TEST(stats_closed_forms_two_hosts) { with_every_algorithm(8, 2, "auto"); }

TEST(stats_closed_forms_in_segments) {
  setenv("COLLRS_CHUNK_SIZE", "256", 1);
  with_every_algorithm(4, 2, "auto");
}

static void one_step_is_one_message(struct ranks *ranks) {
  enum { BYTES = 3000001, HALVES = 100000 };
  collrsComm_t comm = ranks->comm;
  bool root = ranks->rank == 1;
  check_call(ranks, (struct call){BROADCAST, collrsUint8, collrsSum, BYTES, 1, false});
  EXPECT(statistic(comm, "broadcast-payload-send"), root * 3, root * 3 * BYTES, root * BYTES);
  EXPECT(statistic(comm, "broadcast-payload-recv"), !root, !root * BYTES, !root * BYTES);

  /* A ring has six hops of one block each. */
  check_call(ranks, (struct call){ALL_REDUCE, collrsInt16, collrsSum, 4 * HALVES, 0, false});
  EXPECT(statistic(comm, "allreduce-payload-send"), 6, 6 * 2 * HALVES, 2 * HALVES);

  /* Ranks 1 and 3 send their own bf16 values, and rank 2 a partial sum in f32. */
  check_call(ranks, (struct call){REDUCE, collrsBfloat16, collrsSum, HALVES, 0, false});
  int width = (int[]){0, 2, 4, 2}[ranks->rank];
  EXPECT(statistic(comm, "reduce-payload-send"), width > 0, width * HALVES, width * HALVES);

  /* One element fills one of the four blocks, and the empty ones do not count. */
  OK(collrsCommResetStats(comm));
  check_call(ranks, (struct call){ALL_REDUCE, collrsInt32, collrsSum, 1, 0, false});
  check_call(ranks, (struct call){ALL_REDUCE, collrsInt32, collrsSum, 0, 0, false});
  OK(collrsBarrier(comm, NULL));
  collrsComm_t part;
  OK(collrsCommSplit(comm, 0, 0, &part, NULL));
  OK(collrsBarrier(part, NULL));
  CHECK(totals(part).calls == 1);
  OK(collrsCommDestroy(part));
  EXPECT(statistic(comm, "allreduce-calls"), 2, 4, 4);
  EXPECT(statistic(comm, "barrier-calls"), 1, 0, 0);
  EXPECT(statistic(comm, "split-calls"), 1, 0, 0);
  collrsSnapshot_t job;
  collrsStats_t all = COLLRS_STATS_INITIALIZER;
  OK(collrsCommMergeStats(comm, &job));
  OK(collrsSnapshotGetStats(job, &all));
  OK(collrsSnapshotDestroy(job));
  CHECK(all.calls == 16 && all.messagesSent == 6 && all.messagesReceived == 6);
  CHECK(all.bytesSent == 24 && all.bytesReceived == 24);
}

TEST(stats_count_messages) {
  setenv("COLLRS_ALGO", "broadcast:write-once,allreduce:ring,reduce:binomial", 1);
  run_ranks(PROCESSES, 4, one_step_is_one_message);
}

static void around_a_ring(struct ranks *ranks) {
  enum { SMALL = 100, LARGE = 1 << 20 };
  static const size_t SIZES[] = {SMALL, 0, LARGE, SMALL};
  collrsComm_t comm = ranks->comm;
  int n = ranks->size, next = (ranks->rank + 1) % n, previous = (ranks->rank + n - 1) % n;
  char *out = calloc(LARGE, 1), *in = malloc(LARGE);
  for (size_t i = 0; i < LENGTH(SIZES); i++) {
    OK(collrsGroupStart());
    OK(collrsSend(out, SIZES[i], collrsUint8, next, comm, NULL));
    OK(collrsRecv(in, SIZES[i], collrsUint8, previous, comm, NULL));
    OK(collrsGroupEnd());
  }
  int moves = n > 1, sum = 2 * SMALL + LARGE;
  EXPECT(statistic(comm, "sendrecv-calls"), 8, 2 * sum, LARGE);
  EXPECT(statistic(comm, "sendrecv-payload-send"), moves * 3, moves * sum, moves * LARGE);
  EXPECT(statistic(comm, "sendrecv-payload-recv"), moves * 3, moves * sum, moves * LARGE);
  EXPECT(statistic(comm, "peer-%d-payload-send", next), moves * 3, moves * sum, moves * LARGE);
  EXPECT(statistic(comm, "peer-%d-payload-recv", previous), moves * 3, moves * sum, moves * LARGE);
  free(out);
  free(in);
}

TEST(stats_of_send_and_receive) {
  run_ranks(PROCESSES, 1, around_a_ring);
  run_ranks(PROCESSES, 3, around_a_ring);
}

/* Rank r has 10 r bytes. The lengths that go ahead of them are no payload. */
static void unequal_sizes(struct ranks *ranks) {
  static const size_t COUNTS[] = {0, 10, 20}, OFFSETS[] = {0, 0, 10};
  collrsComm_t comm = ranks->comm;
  int rank = ranks->rank, next = (rank + 1) % 3, previous = (rank + 2) % 3;
  size_t own = COUNTS[rank], largest_other = rank == 2 ? 10 : 20;
  char data[20] = {0}, all[30];
  collrsBlobs_t blobs;
  OK(collrsAllGatherV(data, own, all, COUNTS, OFFSETS, collrsUint8, comm, NULL));
  OK(collrsAllGatherBytes(data, own, &blobs, comm, NULL));
  OK(collrsBlobsFree(blobs));
  for (int i = 0; i < 2; i++) {
    const char *name = i ? "allgatherbytes" : "allgatherv";
    EXPECT(statistic(comm, "%s-calls", name), 1, 30, 30);
    EXPECT(statistic(comm, "%s-payload-send", name), own ? 2 : 0, 2 * own, own);
    EXPECT(statistic(comm, "%s-payload-recv", name), own ? 1 : 2, 30 - own, largest_other);
  }

  OK(collrsBroadcastBytes(data, own, &blobs, 2, comm, NULL));
  OK(collrsBlobsFree(blobs));
  bool root = rank == 2;
  EXPECT(statistic(comm, "broadcastbytes-calls"), 1, 20, 20);
  EXPECT(statistic(comm, "broadcastbytes-payload-recv"), !root, !root * 20, !root * 20);

  size_t two = 2, lengths[] = {own, 0};
  const void *messages[] = {data, data};
  OK(collrsSparseAlltoAll(&next, 1, &two, messages, lengths, &previous, 1, &blobs, comm, NULL));
  OK(collrsBlobsFree(blobs));
  size_t theirs = COUNTS[previous];
  CHECK(statistic(comm, "sparsealltoall-calls").count == 1);
  EXPECT(statistic(comm, "sparsealltoall-payload-send"), own > 0, own, own);
  EXPECT(statistic(comm, "sparsealltoall-payload-recv"), theirs > 0, theirs, theirs);
}

TEST(stats_of_unequal_sizes) { run_ranks(PROCESSES, 3, unequal_sizes); }

static uint64_t bytes_from_tcp_sockets(void) {
  uint64_t bytes = 0;
  for (int socket = 0; socket < 256; socket++) {
    struct tcp_info info;
    socklen_t size = sizeof info;
    if (!getsockopt(socket, IPPROTO_TCP, TCP_INFO, &info, &size)) bytes += info.tcpi_bytes_received;
  }
  return bytes;
}

static void beside_the_kernel(struct ranks *ranks) {
  check_every_kind(ranks, 100003);
  check_call(ranks, (struct call){ALL_REDUCE, collrsFloat16, collrsSum, 500001, 0, false});
  uint64_t counted = totals(ranks->comm).tcpBytesReceived, seen = bytes_from_tcp_sockets();
  /* The kernel sees headers and the init too. */
  if (seen < counted || seen > counted + counted / 200)
    FAIL("collrs counted %" PRIu64 " bytes, and the kernel %" PRIu64, counted, seen);
  meet();
}

TEST(stats_agree_with_the_kernel) {
  setenv("COLLRS_TRANSPORT", "tcp", 1);
  run_ranks(PROCESSES, 5, beside_the_kernel);
}
