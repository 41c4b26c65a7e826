/* Times the CUDA paths, beside plain copies from the same run. The test driver's times mean
 * nothing, so there the sizes stay small, and no time is shown or judged. */
#include "team.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { ROUNDS = 5 };

struct bench {
  struct team *team;
  size_t largest, bytes;
  CUdeviceptr inputs[MOST_RANKS], outputs[MOST_RANKS];
  void *pinned;
};

typedef void action(const struct bench *);

static struct bench new_bench(struct team *team) {
  struct bench bench = {.team = team, .largest = is_test_driver() ? 1 << 18 : 256 << 20};
  for (int i = 0; i < team->held; i++) {
    CU(cuMemAlloc_v2(&bench.inputs[i], bench.largest));
    CU(cuMemAlloc_v2(&bench.outputs[i], bench.largest));
    CU(cuMemsetD32_v2(bench.inputs[i], 0x3f800000, bench.largest / 4));
  }
  CU(cuMemHostAlloc(&bench.pinned, bench.largest, 0));
  FINISH(NULL);
  return bench;
}

static void on_each_rank(const struct bench *bench, bool reduces) {
  OK(collrsGroupStart());
  for (int i = 0; i < bench->team->held; i++) {
    const struct member *m = &bench->team->members[i];
    void *input = (void *)bench->inputs[i], *output = (void *)bench->outputs[i];
    size_t count = bench->bytes / 4;
    if (reduces)
      OK(collrsAllReduce(input, output, count, collrsFloat, collrsSum, m->comm, m->stream));
    else OK(collrsBcast(input, count, collrsFloat, 0, m->comm, m->stream));
  }
  OK(collrsGroupEnd());
}

static void allreduce(const struct bench *bench) { on_each_rank(bench, true); }
static void broadcast(const struct bench *bench) { on_each_rank(bench, false); }

/* Rank 0's thread copies alone, once for each rank that it holds. */
static void copy(const struct bench *bench, const CUdeviceptr to[], const CUdeviceptr from[]) {
  const struct member *first = &bench->team->own;
  for (int i = 0; first->rank == 0 && i < bench->team->held; i++)
    CU(cuMemcpyAsync(to[i], from[i], bench->bytes, first->stream));
}

static void device_copies(const struct bench *b) { copy(b, b->outputs, b->inputs); }
static void upload(const struct bench *b) {
  copy(b, b->outputs, &(CUdeviceptr){ADDRESS(b->pinned)});
}
static void download(const struct bench *b) {
  copy(b, &(CUdeviceptr){ADDRESS(b->pinned)}, b->inputs);
}

/* One core does a rank's work on the bridge, so this bounds it too. */
static void host_copy(const struct bench *bench) {
  char *half = (char *)bench->pinned + bench->bytes;
  if (bench->team->own.rank == 0) memcpy(half, bench->pinned, bench->bytes);
}

static int ascending(const void *a, const void *b) {
  return (*(const double *)a > *(const double *)b) - (*(const double *)a < *(const double *)b);
}

/* The median seconds of one action, until the last rank's stream is idle, after a round to warm up.
 */
static double time_action(struct bench *bench, action *act, size_t bytes) {
  int repeats = is_test_driver() ? 1 : bytes < 4 << 20 ? 20 : 4;
  double times[1 + ROUNDS];
  bench->bytes = bytes;
  for (int round = 0; round <= ROUNDS; round++) {
    assemble();
    double start = seconds();
    for (int i = 0; i < repeats; i++) act(bench);
    for (int i = 0; i < bench->team->held; i++)
      CU(cuStreamSynchronize(bench->team->members[i].stream));
    assemble();
    times[round] = (seconds() - start) / repeats;
  }
  qsort(times + 1, ROUNDS, sizeof *times, ascending);
  return times[1 + ROUNDS / 2];
}

static bool reports(const struct bench *bench) {
  return bench->team->own.rank == 0 && !is_test_driver();
}

/* Returns the time at the largest size. */
static double sweep(struct bench *bench, const char *path) {
  double time = 0;
  for (size_t bytes = 8; bytes <= bench->largest; bytes *= 32) {
    CU(cuMemsetD8Async(bench->outputs[0], 0, bytes, bench->team->own.stream));
    time = time_action(bench, allreduce, bytes);
    float last;
    CU(cuMemcpyDtoH_v2(&last, bench->outputs[0] + bytes - 4, 4));
    CHECK(last == bench->team->size);
    if (reports(bench))
      printf("figure: allreduce, %d ranks, %s, %zu bytes: %.1f us\n", bench->team->size, path,
             bytes, time * 1e6);
  }
  return time;
}

/* Both times are for moving `bytes`. A miss is no wrong result, so the case still passes. */
static void judge(const struct bench *bench, const char *what, double bytes, double time,
                  double ceiling, int percent) {
  if (!reports(bench)) return;
  double reached = 100 * ceiling / time;
  printf("figure: %s: %.1f GB/s, %.0f%% of the copies' %.1f GB/s; the target is %d%%\n", what,
         bytes / time / 1e9, reached, bytes / ceiling / 1e9, percent);
  if (reached < percent) printf("missed: %s: %.0f%% of %d%%\n", what, reached, percent);
}

/* An allreduce reads each input and writes each output once, as a copy for each rank does. */
static void one_context(struct team *team) {
  struct bench bench = new_bench(team);
  double time = sweep(&bench, "one context");
  double ceiling = time_action(&bench, device_copies, bench.largest);
  judge(&bench, "allreduce in one context", (double)bench.largest * team->size, time, ceiling, 80);
}

/* Both ranks share one link to the host. In each direction a broadcast crosses it once, and an
 * allreduce twice. The ceiling is a pinned copy in the slower direction. */
static void through_the_host(struct team *team) {
  struct bench bench = new_bench(team);
  double bytes = bench.largest, reducing = sweep(&bench, "bridge");
  double spreading = time_action(&bench, broadcast, bytes);
  double up = time_action(&bench, upload, bytes), down = time_action(&bench, download, bytes);
  double ceiling = up > down ? up : down;
  double core = 2 * time_action(&bench, host_copy, bytes / 2);
  if (reports(&bench)) printf("figure: memcpy on one core: %.1f GB/s\n", bytes / core / 1e9);
  judge(&bench, "broadcast over the bridge", bytes, spreading, ceiling, 70);
  judge(&bench, "allreduce over the bridge", 2 * bytes, reducing, 2 * ceiling, 70);
}

static void device_to_device(struct team *team) {
  struct bench bench = new_bench(team);
  sweep(&bench, "device to device");
}

static void run_bench(enum arrangement arrangement, int size, void (*body)(struct team *)) {
  /* Any fixed schedule keeps a real driver's settings as they are. */
  setenv("FAKE_CUDA_SCHEDULE", "eager", 0);
  run_team(arrangement, size, body);
}

TEST(speed_two_ranks_in_one_context) { run_bench(grouped, 2, one_context); }
TEST(speed_eight_ranks_in_one_context) { run_bench(grouped, 8, one_context); }
TEST(speed_bridge) { run_bench(bridge, 2, through_the_host); }
TEST(speed_device_to_device) { run_bench(direct, 2, device_to_device); }
