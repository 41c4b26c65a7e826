/* Messages with tags, and from any source. */
#include "calls.h"

#include <stdlib.h>

/* Sent at once, and only after a grant. */
static const size_t COUNTS[] = {1, 5000, 300000};

static int *filled(size_t count, int value) {
  int *data = malloc(count * sizeof *data);
  for (size_t i = 0; i < count; i++) data[i] = value + i;
  return data;
}

static void check_and_free(int *data, size_t count, int value) {
  for (size_t i = 0; i < count; i++) CHECK(data[i] == value + (int)i);
  free(data);
}

/* Each rank sends two messages with each tag, and its neighbour takes the last tag first. */
static void out_of_order(struct ranks *ranks) {
  static const int TAGS[] = {0, 7, INT_MAX};
  int right = (ranks->rank + 1) % ranks->size, left = (ranks->rank + ranks->size - 1) % ranks->size;
  int *out[6], *in[6], sources[6];
  OK(collrsGroupStart());
  for (int i = 0; i < 6; i++) {
    out[i] = filled(COUNTS[i % 3], ranks->rank * 100 + i);
    OK(collrsSendTagged(out[i], COUNTS[i % 3], collrsInt, right, TAGS[i / 2], ranks->comm, NULL));
  }
  for (int turn = 0; turn < 6; turn++) {
    int i = (5 - turn) ^ 1;
    in[i] = filled(COUNTS[i % 3], -1);
    OK(collrsRecvTagged(in[i], COUNTS[i % 3], collrsInt, turn / 2 == 1 ? COLLRS_ANY_SOURCE : left,
                        TAGS[i / 2], &sources[i], ranks->comm, NULL));
  }
  OK(collrsGroupEnd());
  for (int i = 0; i < 6; i++) {
    CHECK(sources[i] == left);
    check_and_free(in[i], COUNTS[i % 3], left * 100 + i);
    free(out[i]);
  }
}

TEST(tags_match_out_of_order) {
  for (int size = 1; size <= 3; size++) run_ranks(PROCESSES, size, out_of_order);
}

/* A blocking receive reads past messages of other tags, and the plain calls have tag 0. */
static void reads_past(struct ranks *ranks) {
  for (int turn = 0; turn < 200; turn++) {
    int tag = ranks->rank == 0 ? turn : 199 - turn, value = ranks->rank == 0 ? tag : -1;
    if (ranks->rank == 0) OK(collrsSendTagged(&value, 1, collrsInt, 1, tag, ranks->comm, NULL));
    else if (tag == 0) OK(collrsRecv(&value, 1, collrsInt, 0, ranks->comm, NULL));
    else OK(collrsRecvTagged(&value, 1, collrsInt, 0, tag, NULL, ranks->comm, NULL));
    CHECK(value == tag);
  }
}

TEST(tags_receive_reads_past_others) { run_ranks(PROCESSES, 2, reads_past); }

/* Workers that leave when they are done report to one server, each in its own order. */
static void server(struct ranks *ranks) {
  enum { EACH = 8 };
  for (size_t c = 0; c < LENGTH(COUNTS); c++) {
    size_t count = COUNTS[c];
    int seen[8] = {0};
    for (int i = 0; ranks->rank > 0 && i < EACH; i++) {
      int *data = filled(count, ranks->rank * 100 + i);
      OK(collrsSendTagged(data, count, collrsInt, 0, c, ranks->comm, NULL));
      free(data);
    }
    for (int i = 0; ranks->rank == 0 && i < EACH * (ranks->size - 1); i++) {
      int *data = filled(count, -1), source = -1;
      OK(collrsRecvTagged(data, count, collrsInt, COLLRS_ANY_SOURCE, c, &source, ranks->comm, NULL));
      CHECK(source > 0 && source < ranks->size && seen[source] < EACH);
      check_and_free(data, count, source * 100 + seen[source]++);
    }
  }
}

TEST(tags_any_source) { run_ranks(PROCESSES, 5, server); }

/* One rank's leaving does not end the wait while another may still send. */
static void senders_leave(struct ranks *ranks) {
  int value = 5, source;
  if (ranks->rank == 2) {
    sleep_ms(500);
    OK(collrsSendTagged(&value, 1, collrsInt, 0, 3, ranks->comm, NULL));
  }
  if (ranks->rank > 0) return;
  OK(collrsRecvTagged(&value, 1, collrsInt, COLLRS_ANY_SOURCE, 3, &source, ranks->comm, NULL));
  CHECK(source == 2);
  FAILS(collrsRecvTagged(&value, 1, collrsInt, COLLRS_ANY_SOURCE, 3, &source, ranks->comm, NULL),
        collrsRemoteError, "rank");
}

TEST(tags_any_source_with_no_sender_left) { run_ranks(PROCESSES, 3, senders_leave); }

static void wrong_count(struct ranks *ranks) {
  int data[2] = {0};
  if (ranks->rank == 1) OK(collrsSendTagged(data, 2, collrsInt, 0, 9, ranks->comm, NULL));
  else
    FAILS(collrsRecvTagged(data, 1, collrsInt, COLLRS_ANY_SOURCE, 9, NULL, ranks->comm, NULL),
          collrsInvalidUsage, "with tag 9");
  meet();
}

TEST(tags_wrong_count) { run_ranks(PROCESSES, 2, wrong_count); }

static void refusals(struct ranks *ranks) {
  collrsComm_t comm = ranks->comm;
  int value = 0;
  REFUSED(collrsSendTagged(&value, 1, collrsInt, 0, -1, comm, NULL), "tag is -1");
  REFUSED(collrsRecvTagged(&value, 1, collrsInt, 0, -2, NULL, comm, NULL), "tag is -2");
  REFUSED(collrsSendTagged(&value, 1, collrsInt, COLLRS_ANY_SOURCE, 0, comm, NULL), "peer is -1");
  REFUSED(collrsRecvTagged(&value, 1, collrsInt, -2, 0, NULL, comm, NULL), "peer is -2");
  /* Alone, nothing could ever come. */
  FAILS(collrsRecvTagged(&value, 1, collrsInt, COLLRS_ANY_SOURCE, 0, NULL, comm, NULL),
        collrsInvalidUsage, "matching send");
  check_usable(comm);
}

TEST(tags_refusals) { run_ranks(PROCESSES, 1, refusals); }
