/* What NCCL's clients expect of calls by NCCL's names. */
#include "harness.h"

#include <stdlib.h>
#include <string.h>

extern __typeof__(collrsCommInitRank) ncclCommInitRank;
extern __typeof__(collrsBroadcast) ncclBroadcast;
extern __typeof__(collrsBroadcastConfig) ncclBroadcastConfig;
extern __typeof__(collrsAllGather) ncclAllGather;
extern __typeof__(collrsAlltoAll) ncclAlltoAll;
extern __typeof__(collrsGather) ncclGather;
extern __typeof__(collrsScatter) ncclScatter;
extern __typeof__(collrsSend) ncclSend;
extern __typeof__(collrsRecv) ncclRecv;

enum { RANKS = 3, MOST = 800008 };
static unsigned char mine[RANKS * MOST], got[RANKS * MOST];

static unsigned char byte_of(int rank, size_t index) { return (index * 7 + rank * 31) % 251; }

/* Block `block` of `got` holds what `rank` had from `start` on. */
static void expect(int block, size_t bytes, int rank, size_t start) {
  for (size_t i = 0; i < bytes; i++) CHECK(got[block * bytes + i] == byte_of(rank, start + i));
  memset(got + block * bytes, 0xff, bytes);
}

/* Each rank has its own type. Rank 2 uses collrs's names where it can. */
static void move_as_different_types(struct ranks *ranks) {
  const int rank = ranks->rank, next = (rank + 1) % RANKS, before = (rank + RANKS - 1) % RANKS;
  const collrsDataType_t type = (collrsDataType_t[]){collrsUint8, collrsHalf, collrsDouble}[rank];
  const size_t sizes[] = {16, 16, 40008, MOST}, width = (size_t[]){1, 2, 8}[rank];
  collrsComm_t comm = ranks->comm;
  for (size_t i = 0; i < sizeof mine; i++) mine[i] = byte_of(rank, i);
  for (size_t size = 0; size < LENGTH(sizes); size++) {
    size_t bytes = sizes[size], count = bytes / width;
    OK((rank == 2 ? collrsBroadcast : ncclBroadcast)(mine, got, count, type, 1, comm, NULL));
    expect(0, bytes, 1, 0);
    OK(ncclBroadcastConfig(mine, got, count, type, 2, comm, NULL, NULL));
    expect(0, bytes, 2, 0);
    OK((rank == 2 ? collrsAllGather : ncclAllGather)(mine, got, count, type, comm, NULL));
    for (int peer = 0; peer < RANKS; peer++) expect(peer, bytes, peer, 0);
    OK(ncclAlltoAll(mine, got, count, type, comm, NULL));
    for (int peer = 0; peer < RANKS; peer++) expect(peer, bytes, peer, rank * bytes);
    OK(ncclGather(mine, got, count, type, 0, comm, NULL));
    for (int peer = 0; peer < RANKS && rank == 0; peer++) expect(peer, bytes, peer, 0);
    OK(ncclScatter(mine, got, count, type, 2, comm, NULL));
    expect(0, bytes, 2, rank * bytes);
    OK(collrsGroupStart());
    OK((rank == 2 ? collrsSend : ncclSend)(mine, count, type, next, comm, NULL));
    OK((rank == 2 ? collrsRecv : ncclRecv)(got, count, type, before, comm, NULL));
    OK(ncclSend(mine, count, type, rank, comm, NULL));
    OK(ncclRecv(got + bytes, bytes / 4, collrsInt, rank, comm, NULL));
    OK(collrsGroupEnd());
    expect(0, bytes, before, 0);
    expect(1, bytes, rank, 0);
  }
}

TEST(nccl_calls_that_only_move_data_match_on_bytes) {
  run_ranks(PROCESSES, RANKS, move_as_different_types);
  setenv("COLLRS_TRANSPORT", "tcp", 1);
  setenv("COLLRS_ALGO", "broadcast:scatter-allgather,allgather:ring,alltoall:bruck", 1);
  run_ranks(PROCESSES, RANKS, move_as_different_types);
}

static void gather_other_bytes(struct ranks *ranks) {
  FAILS(ncclAllGather(mine, got, 4, ranks->rank ? collrsInt : collrsUint8, ranks->comm, NULL),
        collrsInvalidUsage, "passed count");
}

static void gather_other_types(struct ranks *ranks) {
  FAILS(collrsAllGather(mine, got, 4, ranks->rank ? collrsInt : collrsFloat, ranks->comm, NULL),
        collrsInvalidUsage, "passed type");
}

TEST(nccl_bytes_must_match_and_types_too_under_our_names) {
  run_ranks(PROCESSES, 2, gather_other_bytes);
  run_ranks(PROCESSES, 2, gather_other_types);
}

static void outlive_a_peer(int rank, int size) {
  collrsComm_t comms[3];
  collrsResult_t state;
  int value = 1;
  OK(ncclCommInitRank(&comms[0], size, share_id(rank), rank));
  OK(collrsCommSplit(comms[0], 0, 0, &comms[1], NULL));
  OK(collrsCommSetExitPolicy(comms[1], collrsExitFailsAll));
  OK(collrsCommSplit(comms[1], 0, 0, &comms[2], NULL));
  OK(collrsCommSetExitPolicy(comms[1], collrsExitFailsDependents));
  REFUSED(collrsCommSetExitPolicy(comms[1], (collrsExitPolicy_t)2), "policy 2");
  meet();
  if (rank == 1) die();
  sleep_ms(1000);
  for (int i = 0; i < 2; i++) {
    OK(collrsCommGetAsyncError(comms[i], &state));
    CHECK(state == collrsSuccess);
  }
  FAILS(collrsAllReduce(&value, &value, 1, collrsInt, collrsSum, comms[0], NULL), collrsRemoteError,
        "rank 1 (host");
  CHECK(await_error(comms[0]) == collrsRemoteError);
  OK(collrsCommSetExitPolicy(comms[1], collrsExitFailsAll));
  CHECK(await_error(comms[1]) == collrsRemoteError);
  CHECK(await_error(comms[2]) == collrsRemoteError);
  for (int i = 0; i < 3; i++) OK(collrsCommDestroy(comms[i]));
}

TEST(nccl_reports_an_exit_only_once_a_call_needs_that_peer) {
  run_processes(2, outlive_a_peer);
  setenv("COLLRS_TRANSPORT", "tcp", 1);
  run_processes(2, outlive_a_peer);
}
