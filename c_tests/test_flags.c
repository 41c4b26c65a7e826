/* Sends and receives with flags. */
#include "calls.h"

#include <stdlib.h>
#include <string.h>

#define START(request, call) (OK(collrsGroupStart()), OK(call), OK(collrsGroupEndAsync(&(request))))

enum {
  UP_TO = COLLRS_MESSAGE_UP_TO,
  ALONE = COLLRS_MESSAGE_INDEPENDENT,
  UNTIMED = COLLRS_MESSAGE_NO_TIMEOUT,
  /* A message of this size waits for its receive. */
  LARGE = 1 << 20,
};

static char buffer[LARGE + 8];

static void shorter_messages(struct ranks *ranks) {
  collrsComm_t comm = ranks->comm;
  const size_t lengths[] = {0, 4, 20000, LARGE};
  for (size_t i = 0; i < LENGTH(lengths); i++) {
    size_t length = 1;
    int source = -1;
    memset(buffer, ranks->rank + 1, sizeof buffer);
    if (ranks->rank == 0) {
      OK(collrsSendTagged(buffer, lengths[i] / 4, collrsFloat32, 1, 7, comm, NULL));
      continue;
    }
    OK(collrsRecvFlags(buffer, sizeof buffer, COLLRS_ANY_SOURCE, 7, UP_TO, &source, &length, comm));
    CHECK(source == 0 && length == lengths[i]);
    for (size_t at = 0; at < sizeof buffer; at++) CHECK(buffer[at] == (at < length ? 1 : 2));
  }
  REFUSED(collrsSendFlags(buffer, 1, !ranks->rank, 0, UP_TO, comm), "flags is 1");
  REFUSED(collrsSendFlags(buffer, 1, ranks->rank, 0, 0, comm), "another rank");
  REFUSED(collrsSendFlags(NULL, 1, !ranks->rank, 0, 0, comm), "NULL");
  REFUSED(collrsRecvFlags(buffer, 1, 2, 0, 0, NULL, NULL, comm), "peer is 2");
  if (ranks->rank == 0) OK(collrsSendFlags(buffer, 9, 1, 0, 0, comm));
  else FAILS(collrsRecvFlags(buffer, 8, 0, 0, UP_TO, NULL, NULL, comm), collrsInvalidUsage, "9 bytes");
  meet();
}

TEST(flags_a_receive_takes_a_shorter_message) { run_ranks(PROCESSES, 2, shorter_messages); }

static bool dies;

static void lose_a_peer(struct ranks *ranks) {
  collrsComm_t comm = ranks->comm;
  collrsRequest_t lost[2], kept;
  char byte = 0;
  OK(collrsCommSetExitPolicy(comm, collrsExitFailsDependents));
  if (ranks->rank != 1) START(lost[0], collrsRecvFlags(&byte, 1, 2 - ranks->rank, 1, ALONE, NULL, NULL, comm));
  if (ranks->rank == 0) {
    START(lost[1], collrsSendFlags(buffer, LARGE, 2, 2, ALONE, comm));
    START(kept, collrsRecvFlags(&byte, 1, 1, 3, ALONE, NULL, NULL, comm));
  }
  if (ranks->rank == 2) OK(collrsSendFlags("x", 1, 0, 4, 0, comm));
  OK(collrsBarrier(comm, NULL));
  meet();
  if (ranks->rank == 2) {
    if (dies) die();
    OK(collrsCommAbort(comm));
    ranks->comm = NULL;
    OK(collrsRequestFree(lost[0]));
  } else if (ranks->rank == 1) {
    OK(collrsRecvFlags(buffer, LARGE, 0, 5, 0, NULL, NULL, comm));
    OK(collrsSendFlags("y", 1, 0, 3, 0, comm));
  } else {
    for (int i = 0; i < 2; i++) {
      FAILS(collrsRequestWait(lost[i], -1), collrsRemoteError, "rank 2");
      OK(collrsRequestFree(lost[i]));
    }
    OK(collrsRecvFlags(&byte, 1, 2, 4, ALONE, NULL, NULL, comm));
    CHECK(byte == 'x');
    FAILS(collrsRecvFlags(&byte, 1, 2, 4, ALONE, NULL, NULL, comm), collrsRemoteError, "rank 2");
    OK(collrsSendFlags(buffer, LARGE, 1, 5, 0, comm));
    OK(collrsRequestWait(kept, -1));
    OK(collrsRequestFree(kept));
    CHECK(byte == 'y');
    RETURNS(collrsRecvFlags(&byte, 1, COLLRS_ANY_SOURCE, 0, ALONE, NULL, NULL, comm), collrsRemoteError);
  }
}

TEST(flags_messages_fail_alone_after_an_abort) { run_ranks(PROCESSES, 3, lose_a_peer); }

TEST(flags_messages_fail_alone_after_a_death) {
  dies = true;
  run_ranks(PROCESSES, 3, lose_a_peer);
}

static void outlast_the_timeout(struct ranks *ranks) {
  collrsComm_t comm = ranks->comm;
  collrsRequest_t request;
  if (ranks->rank == 0) {
    OK(collrsCommSetTimeout(comm, 0.1));
    OK(collrsRecvFlags(buffer, 1, 1, 0, UNTIMED, NULL, NULL, comm));
    START(request, collrsRecvFlags(buffer, 1, 1, 0, UNTIMED, NULL, NULL, comm));
    RETURNS(collrsRecvFlags(buffer + 1, 1, 1, 1, 0, NULL, NULL, comm), collrsTimeout);
    OK(collrsRequestFree(request));
  } else {
    sleep_ms(500);
    OK(collrsSendFlags(buffer, 1, 0, 0, 0, comm));
  }
  meet();
}

TEST(flags_a_message_can_have_no_timeout) { run_ranks(PROCESSES, 2, outlast_the_timeout); }
