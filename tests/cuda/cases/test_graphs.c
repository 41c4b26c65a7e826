/* Capture and replay. */
#include "log.h"
#include "trial.h"

#include <glob.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static int threads_named(const char *wanted) {
  glob_t paths;
  int count = 0;
  CHECK(glob("/proc/self/task/*/comm", 0, NULL, &paths) == 0);
  for (size_t i = 0; i < paths.gl_pathc; i++) {
    char name[32];
    FILE *file = fopen(paths.gl_pathv[i], "r");
    if (!file) continue;
    count += fscanf(file, "%31s", name) == 1 && !strcmp(name, wanted);
    fclose(file);
  }
  globfree(&paths);
  return count;
}

static CUgraphExec capture_trials(struct member *own, struct trial trials[], int count, int mode) {
  CU(cuStreamBeginCapture_v2(own->stream, mode));
  for (int i = 0; i < count; i++) enqueue_trial(&trials[i], own->comm, own->stream);
  return end_capture(own->stream);
}

static void replay(struct member *own, CUgraphExec graph, struct trial trials[], int count) {
  CU(cuGraphLaunch(graph, own->stream));
  FINISH(own->stream);
  for (int i = 0; i < count; i++) verify_trial(&trials[i]);
}

/* Two graphs and eager calls take turns, on two streams, with fresh inputs each time. */
static void replays_among_eager_calls(struct team *team) {
  struct member *own = &team->own;
  struct trial trials[4];
  for (int i = 0; i < 3; i++) trials[i] = new_allreduce(team, own->rank, 1000 + 3001 * i, i);
  struct call scaled = {REDUCE_SCATTER, collrsFloat32, PRE_MUL_SUM, 77, 0, false};
  /* A scalar on the host would be frozen in the graph. */
  for (unsigned salt = 0;; free_trial(&trials[3])) {
    trials[3] = new_trial(team, own->rank, scaled, DEVICE, DEVICE, salt++);
    if (trials[3].parcels[2].memory == DEVICE) break;
  }
  CUstream streams[] = {own->stream, new_stream()};
  CUgraphExec graphs[] = {capture_trials(own, trials + 1, 1, CU_STREAM_CAPTURE_MODE_GLOBAL),
                          capture_trials(own, trials + 2, 2, CU_STREAM_CAPTURE_MODE_THREAD_LOCAL)};
  for (int round = 0; round < (is_test_driver() ? 12 : 50); round++) {
    for (int turn = round; turn < round + 3; turn++) {
      CUstream stream = streams[(turn + round / 3 + own->rank) % 2];
      if (turn % 3 == 0) enqueue_trial(&trials[0], own->comm, stream);
      else CU(cuGraphLaunch(graphs[turn % 3 - 1], stream));
    }
    for (int i = 0; i < 2; i++) FINISH(streams[i]);
    for (int i = 0; i < 4; i++) verify_trial(&trials[i]);
  }
  for (int i = 0; i < 2; i++) CU(cuGraphExecDestroy(graphs[i]));
  try_allreduce(team);
}

TEAM_TEST(bridge, replays_among_eager_calls, 2, 3, 1)
TEAM_TEST(tcp, replays_among_eager_calls, 2)
TEAM_TEST(direct, replays_among_eager_calls, 2, 3, 2)

TEST(bridge_replays_on_one_hardware_queue) {
  setenv("CUDA_DEVICE_MAX_CONNECTIONS", "1", 1);
  run_team(bridge, 2, replays_among_eager_calls);
}

/* Only one rank uses a graph. Its capture needs no peer, and moves no data. */
static void one_rank_replays(struct team *team) {
  struct member *own = &team->own;
  struct trial trials[KIND_COUNT];
  for (enum kind kind = 0; kind < KIND_COUNT; kind++) {
    struct call call = {kind,    collrsFloat32, collrsSum, kind ? 2001 : 700001, kind % team->size,
                        kind % 2};
    trials[kind] = new_trial(team, own->rank, call, DEVICE, kind % 3 ? DEVICE : PINNED, 0);
  }
  CUgraphExec graph = NULL;
  if (own->rank == 0)
    graph = capture_trials(own, trials, KIND_COUNT, CU_STREAM_CAPTURE_MODE_GLOBAL);
  assemble();
  for (int round = 0; round < 2; round++) {
    if (graph) CU(cuGraphLaunch(graph, own->stream));
    for (int i = 0; !graph && i < KIND_COUNT; i++)
      enqueue_trial(&trials[i], own->comm, own->stream);
    FINISH(own->stream);
    for (int i = 0; i < KIND_COUNT; i++) verify_trial(&trials[i]);
  }
}

TEAM_TEST(bridge, one_rank_replays, 2)
TEAM_TEST(direct, one_rank_replays, 2)

/* Many replays are queued at once. Each passes a series one rank on, by a group on two streams. */
static void replayed_messages(struct team *team) {
  enum { COUNT = 20001, REPLAYS = 7 };
  struct member *own = &team->own;
  int size = team->size;
  int32_t *held = new_series(COUNT, own->rank), *arrived = new_series(COUNT, -1);
  CUstream side = new_stream();
  CUevent fork;
  CU(cuEventCreate(&fork, CU_EVENT_DISABLE_TIMING));
  CU(cuStreamBeginCapture_v2(own->stream, CU_STREAM_CAPTURE_MODE_GLOBAL));
  CU(cuEventRecord(fork, own->stream));
  CU(cuStreamWaitEvent(side, fork, 0));
  OK(collrsGroupStart());
  OK(collrsSend(held, COUNT, collrsInt32, (own->rank + 1) % size, own->comm, own->stream));
  OK(collrsRecv(arrived, COUNT, collrsInt32, (own->rank + size - 1) % size, own->comm, side));
  OK(collrsGroupEnd());
  CU(cuMemcpyAsync(ADDRESS(held), ADDRESS(arrived), COUNT * 4, side));
  CU(cuEventRecord(fork, side));
  CU(cuStreamWaitEvent(own->stream, fork, 0));
  CUgraphExec graph = end_capture(own->stream);
  for (int i = 0; i < REPLAYS; i++) CU(cuGraphLaunch(graph, own->stream));
  CU(cuGraphExecDestroy(graph));
  FINISH(own->stream);
  expect_series(held, COUNT, (own->rank + REPLAYS * (size - 1)) % size);
}

TEAM_TEST(bridge, replayed_messages, 3, 2, 3)
TEAM_TEST(direct, replayed_messages, 3)

/* The communicator works for as long as a graph uses it, and then its threads end. */
static void graph_outlives_communicator(struct team *team) {
  struct member *own = &team->own;
  struct trial trial = new_allreduce(team, own->rank, 3000, 0);
  CUgraphExec graph = capture_trials(own, &trial, 1, CU_STREAM_CAPTURE_MODE_RELAXED);
  replay(own, graph, &trial, 1);
  if (own->rank) OK(collrsCommFinalize(own->comm));
  replay(own, graph, &trial, 1);
  OK(collrsCommDestroy(own->comm));
  own->comm = NULL;
  assemble();
  for (int i = 0; i < 2; i++) replay(own, graph, &trial, 1);
  CHECK(team->size == 1 || threads_named("collrs-cuda") == 1);
  CU(cuGraphExecDestroy(graph));
  AWAIT(threads_named("collrs-cuda") == 0);
}

TEAM_TEST(bridge, graph_outlives_communicator, 2, 3, 1)
TEAM_TEST(tcp, graph_outlives_communicator, 2)
TEAM_TEST(direct, graph_outlives_communicator, 2, 3, 2)

/* Such a replay computes nothing. It neither hangs nor faults, and is logged before it ends. */
static void replay_after_the_end(struct team *team) {
  struct member *own = &team->own;
  struct trial trial = new_allreduce(team, own->rank, 3000, 0);
  CUgraphExec graph = capture_trials(own, &trial, 1, CU_STREAM_CAPTURE_MODE_RELAXED);
  replay(own, graph, &trial, 1);
  assemble();
  if (own->rank == 0) OK(collrsCommAbort(own->comm));
  if (own->rank == 1) OK(collrsCommDestroy(own->comm));
  if (own->rank == 2) OK(collrsCommRevoke(own->comm, COLLRS_REVOKE_DEFAULT));
  else own->comm = NULL;
  assemble();
  CHECK(!logged(""));
  for (int i = 0; i < 2; i++) {
    CU(cuGraphLaunch(graph, own->stream));
    FINISH(own->stream);
    CHECK(logged("graph was replayed") == 1);
  }
  CU(cuGraphExecDestroy(graph));
  expect_series(new_series(10, 1), 10, 1);
}

static void with_either_names(enum arrangement arrangement) {
  keep_logs();
  run_team(arrangement, 3, replay_after_the_end);
  nccl_names = true;
  run_team(arrangement, 3, replay_after_the_end);
}

TEST(bridge_replay_after_the_end) { with_either_names(bridge); }
TEST(direct_replay_after_the_end) { with_either_names(direct); }

/* Staging that a destroyed graph held serves the next one. */
static void graphs_come_and_go(struct team *team) {
  struct member *own = &team->own;
  struct trial trial = new_allreduce(team, own->rank, 100000, 0);
  for (int round = 0; round < 12; round++) {
    CUgraphExec graph = capture_trials(own, &trial, 1, CU_STREAM_CAPTURE_MODE_GLOBAL);
    replay(own, graph, &trial, 1);
    CU(cuGraphExecDestroy(graph));
    sleep_ms(2);
  }
}

TEST(bridge_graphs_come_and_go) {
  setenv("COLLRS_CUDA_PINNED_LIMIT", "4M", 1);
  run_team(bridge, 2, graphs_come_and_go);
}

/* One thread captures all ranks' streams into one graph. */
static void one_capture(struct team *team) {
  struct trial trials[MOST_RANKS];
  CUstream first = team->own.stream;
  CUevent event;
  CU(cuEventCreate(&event, CU_EVENT_DISABLE_TIMING));
  for (int i = 0; i < team->size; i++) trials[i] = new_allreduce(team, i, 5001, 0);
  CU(cuStreamBeginCapture_v2(first, CU_STREAM_CAPTURE_MODE_GLOBAL));
  CU(cuEventRecord(event, first));
  EACH_MEMBER(member, team) CU(cuStreamWaitEvent(member->stream, event, 0));
  enqueue_trials(team, trials);
  EACH_MEMBER(member, team) {
    CU(cuEventRecord(event, member->stream));
    CU(cuStreamWaitEvent(first, event, 0));
  }
  CUgraphExec graph = end_capture(first);
  for (int round = 0; round < 3; round++) {
    replay(&team->own, graph, trials, team->size);
    try_allreduce(team);
  }
  EACH_MEMBER(member, team) {
    OK(member->rank ? collrsCommAbort(member->comm) : collrsCommDestroy(member->comm));
    member->comm = NULL;
  }
  replay(&team->own, graph, trials, team->size);
}

TEAM_TEST(grouped, one_capture, 2, 3, 4)

static void separate_captures(struct team *team) {
  struct member *own = &team->own;
  struct trial trial = new_allreduce(team, own->rank, 100, 0);
  assemble();
  CU(cuStreamBeginCapture_v2(own->stream, CU_STREAM_CAPTURE_MODE_THREAD_LOCAL));
  FAILS(issue_trial(&trial, own->comm, own->stream), collrsInvalidUsage, "captur");
  /* The refusal has not spoiled the capture. */
  end_capture(own->stream);
}

TEAM_TEST(threads, separate_captures, 2)

/* Each rank's stream has a graph of its own, as in nccl-tests with several GPUs to a thread. */
static void a_graph_each(struct team *team) {
  struct trial trials[MOST_RANKS];
  CUgraphExec graphs[MOST_RANKS];
  EACH_MEMBER(member, team) trials[member->rank] = new_allreduce(team, member->rank, 5001, 0);
  EACH_MEMBER(member, team)
    CU(cuStreamBeginCapture_v2(member->stream, CU_STREAM_CAPTURE_MODE_THREAD_LOCAL));
  enqueue_trials(team, trials);
  EACH_MEMBER(member, team) graphs[member->rank] = end_capture(member->stream);
  for (int round = 0; round < 3; round++) {
    EACH_MEMBER(member, team) CU(cuGraphLaunch(graphs[member->rank], member->stream));
    finish_trials(team, trials);
  }
}

TEAM_TEST(spread, a_graph_each, 2, 3, 2)
