/* Send and receive. */
#include "calls.h"

#include <stdlib.h>
#include <string.h>

static const size_t SIZES[] = {0, 1, 32, 33, 4096, 0, 65537, 8, 5000011, 100};

static unsigned char *message(int from, int to, size_t bytes) {
  unsigned char *data = malloc(bytes + 1);
  for (size_t i = 0; i < bytes; i++) data[i] = i % 251 + from * 16 + to + bytes;
  return data;
}

static void check_and_free(unsigned char *got, int from, int to, size_t bytes) {
  unsigned char *expected = message(from, to, bytes);
  if (memcmp(got, expected, bytes)) FAIL("%zu bytes from %d to %d are wrong", bytes, from, to);
  free(expected);
  free(got);
}

static void send_message(struct ranks *ranks, int to, size_t bytes) {
  unsigned char *data = message(ranks->rank, to, bytes);
  OK(collrsSend(data, bytes, collrsUint8, to, ranks->comm, NULL));
  free(data);
}

static void receive_message(struct ranks *ranks, int from, size_t bytes) {
  unsigned char *data = calloc(bytes + 1, 1);
  OK(collrsRecv(data, bytes, collrsUint8, from, ranks->comm, NULL));
  check_and_free(data, from, ranks->rank, bytes);
}

static void chain(struct ranks *ranks) {
  for (size_t i = 0; i < LENGTH(SIZES); i++) {
    if (ranks->rank > 0) receive_message(ranks, ranks->rank - 1, SIZES[i]);
    if (ranks->rank + 1 < ranks->size) send_message(ranks, ranks->rank + 1, SIZES[i]);
  }
}

TEST(p2p_chain_without_groups) { run_ranks(PROCESSES, 3, chain); }

/* Enough for the receiver to try both ways of getting a large message. */
static void rally(struct ranks *ranks) {
  for (size_t turn = 0; turn < 160; turn++) {
    size_t bytes = 100000 + 101 * turn;
    if (turn % 2 == (size_t)ranks->rank)
      send_message(ranks, 1 - ranks->rank, bytes);
    else
      receive_message(ranks, 1 - ranks->rank, bytes);
  }
}

TEST(p2p_large_messages_are_the_same_staged_or_read_in_place) { run_ranks(PROCESSES, 2, rally); }

/* In one group, each rank sends every size to every rank, itself too, before any receive. */
static void everyone_to_everyone(struct ranks *ranks) {
  size_t total = ranks->held * ranks->size * LENGTH(SIZES);
  struct transfer {
    int local, rank, peer;
    size_t bytes;
    unsigned char *out, *in;
  } transfers[total], *end = transfers + total;
  OK(collrsGroupStart());
  for (size_t i = 0; i < total; i++) {
    struct transfer *t = &transfers[i];
    t->local = i % ranks->held;
    t->rank = ranks->rank + t->local;
    t->peer = i / ranks->held % ranks->size;
    t->bytes = (SIZES[i / ranks->held / ranks->size] + ranks->size - 1) / ranks->size;
    t->out = message(t->rank, t->peer, t->bytes);
    t->in = calloc(t->bytes + 1, 1);
    OK(collrsSend(t->out, t->bytes, collrsUint8, t->peer, ranks->comms[t->local], NULL));
  }
  for (struct transfer *t = transfers; t < end; t++)
    OK(collrsRecv(t->in, t->bytes, collrsUint8, t->peer, ranks->comms[t->local], NULL));
  OK(collrsGroupEnd());
  for (struct transfer *t = transfers; t < end; t++) {
    check_and_free(t->in, t->peer, t->rank, t->bytes);
    free(t->out);
  }
}

TEST(p2p_everyone_to_everyone) {
  run_ranks(PROCESSES, 1, everyone_to_everyone);
  run_ranks(PROCESSES, 2, everyone_to_everyone);
  run_ranks(PROCESSES, 8, everyone_to_everyone);
  run_ranks(THREADS, 3, everyone_to_everyone);
  run_ranks(ONE_THREAD, 5, everyone_to_everyone);
}

/* Rank 0 lists rank 1 first, but rank 1 sends only after rank 2 has been served. */
static void independent_peers(struct ranks *ranks) {
  const size_t bytes = 6000000;
  if (ranks->rank == 0) {
    unsigned char *first = calloc(bytes, 1), *second = calloc(bytes, 1);
    OK(collrsGroupStart());
    OK(collrsRecv(first, bytes, collrsUint8, 1, ranks->comm, NULL));
    OK(collrsRecv(second, bytes, collrsUint8, 2, ranks->comm, NULL));
    OK(collrsGroupEnd());
    check_and_free(first, 1, 0, bytes);
    check_and_free(second, 2, 0, bytes);
  } else if (ranks->rank == 1) {
    receive_message(ranks, 2, 1);
    send_message(ranks, 0, bytes);
  } else {
    send_message(ranks, 0, bytes);
    send_message(ranks, 1, 1);
  }
}

TEST(p2p_peers_progress_independently) { run_ranks(PROCESSES, 3, independent_peers); }

static void many_messages(struct ranks *ranks) {
  enum { COUNT = 2000 };
  int out[COUNT], in[COUNT], peer = 1 - ranks->rank;
  OK(collrsGroupStart());
  for (int i = 0; i < COUNT; i++) {
    out[i] = 2 * i + ranks->rank;
    OK(collrsSend(&out[i], 1, collrsInt32, peer, ranks->comm, NULL));
  }
  for (int i = 0; i < COUNT; i++) OK(collrsRecv(&in[i], 1, collrsInt32, peer, ranks->comm, NULL));
  OK(collrsGroupEnd());
  for (int i = 0; i < COUNT; i++) CHECK(in[i] == 2 * i + peer);
}

TEST(p2p_many_messages_keep_their_order) { run_ranks(PROCESSES, 2, many_messages); }

/* Neighbours list the ring's transfers and the allreduce in different orders. */
static void with_a_collective(struct ranks *ranks) {
  const size_t bytes = 300000;
  int next = (ranks->rank + 1) % ranks->size, last = (ranks->rank + ranks->size - 1) % ranks->size;
  unsigned char *out = message(ranks->rank, next, bytes), *in = calloc(bytes, 1);
  int sum = 1;
  OK(collrsGroupStart());
  if (ranks->rank % 2) OK(collrsAllReduce(&sum, &sum, 1, collrsInt, collrsSum, ranks->comm, NULL));
  OK(collrsRecv(in, bytes, collrsUint8, last, ranks->comm, NULL));
  OK(collrsSend(out, bytes, collrsUint8, next, ranks->comm, NULL));
  if (!(ranks->rank % 2))
    OK(collrsAllReduce(&sum, &sum, 1, collrsInt, collrsSum, ranks->comm, NULL));
  OK(collrsGroupEnd());
  CHECK(sum == ranks->size);
  check_and_free(in, last, ranks->rank, bytes);
  free(out);
}

TEST(p2p_shares_a_group_with_a_collective) { run_ranks(PROCESSES, 5, with_a_collective); }

static void to_self(struct ranks *ranks) {
  int value = 7;
  OK(collrsGroupStart());
  OK(collrsRecv(&value, 1, collrsInt32, ranks->rank, ranks->comm, NULL));
  OK(collrsSend(&value, 1, collrsInt32, ranks->rank, ranks->comm, NULL));
  OK(collrsGroupEnd());
  CHECK(value == 7);
  RETURNS(collrsSend(&value, 1, collrsInt32, ranks->rank, ranks->comm, NULL), collrsInvalidUsage);
  RETURNS(collrsRecv(&value, 1, collrsInt32, ranks->rank, ranks->comm, NULL), collrsInvalidUsage);
  check_usable(ranks->comm);
}

TEST(p2p_to_self_needs_a_pair) {
  run_ranks(PROCESSES, 1, to_self);
  run_ranks(PROCESSES, 2, to_self);
}
