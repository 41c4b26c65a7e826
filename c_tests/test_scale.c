/* Many ranks, and buffers beyond 32 bits. */
#include "calls.h"

#include <stdint.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <unistd.h>

static void many_ranks(struct ranks *ranks) {
  check_every_kind(ranks, 3);
  check_call(ranks, (struct call){ALL_REDUCE, collrsInt32, collrsBitXor, 70001, 0, true});
}

static void run_under_1024_descriptors(enum layout layout, int size) {
  CHECK(setrlimit(RLIMIT_NOFILE, &(struct rlimit){1024, 1024}) == 0);
  run_ranks(layout, size, many_ranks);
}

TEST(scale_64_processes) { run_under_1024_descriptors(PROCESSES, 64); }
PLAIN_TEST(scale_256_processes) { run_under_1024_descriptors(PROCESSES, 256); }
PLAIN_TEST(scale_256_threads) { run_under_1024_descriptors(THREADS, 256); }
PLAIN_TEST(scale_256_on_one_thread) { run_under_1024_descriptors(ONE_THREAD, 256); }

/* A tile's size does not divide 2^32, so an offset that wraps lands on other data. */
enum { TILE = 61 << 15, TILES = 1075 };
static const size_t HUGE_COUNT = (size_t)TILE * TILES, TILE_BYTES = TILE * sizeof(uint16_t);

static uint16_t element(int rank, size_t index) { return index % 65521 * (rank + 2) + rank; }

/* An input that maps one tile over and over, and so takes little memory. */
static uint16_t *tiled_input(int rank) {
  char *base = mmap(NULL, TILE_BYTES * TILES, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  int file = memfd_create("tile", 0);
  CHECK(base != MAP_FAILED && ftruncate(file, TILE_BYTES) == 0);
  for (char *at = base; at < base + TILE_BYTES * TILES; at += TILE_BYTES)
    CHECK(mmap(at, TILE_BYTES, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_FIXED, file, 0) == at);
  uint16_t *input = (uint16_t *)base;
  for (size_t i = 0; i < TILE; i++) input[i] = element(rank, i);
  return input;
}

static void check_tiles(const uint16_t *output) {
  for (size_t tile = 1; tile < TILES; tile++)
    if (memcmp(output, output + tile * TILE, TILE_BYTES)) FAIL("tile %zu is wrong", tile);
}

static void huge_buffers(struct ranks *ranks) {
  CHECK(HUGE_COUNT > 1ull << 31);
  uint16_t *input = tiled_input(ranks->rank);
  if (ranks->rank == 1) {
    OK(collrsReduce(input, NULL, HUGE_COUNT, collrsUint16, collrsSum, 0, ranks->comm, NULL));
    OK(collrsSend(input, 2 * HUGE_COUNT, collrsUint8, 0, ranks->comm, NULL));
    return;
  }
  uint16_t *output =
      mmap(NULL, 2 * HUGE_COUNT, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  CHECK(output != MAP_FAILED);
  madvise(output, 2 * HUGE_COUNT, MADV_HUGEPAGE);
  OK(collrsReduce(input, output, HUGE_COUNT, collrsUint16, collrsSum, 0, ranks->comm, NULL));
  for (size_t i = 0; i < TILE; i++) CHECK(output[i] == (uint16_t)(element(0, i) + element(1, i)));
  check_tiles(output);
  OK(collrsRecv(output, 2 * HUGE_COUNT, collrsUint8, 1, ranks->comm, NULL));
  for (size_t i = 0; i < TILE; i++) CHECK(output[i] == element(1, i));
  check_tiles(output);
}

PLAIN_TEST(scale_over_4_gib) {
  if (sysconf(_SC_PHYS_PAGES) * sysconf(_SC_PAGESIZE) < 7ll << 30) skip("needs 7 GiB of memory");
  run_ranks(PROCESSES, 2, huge_buffers);
}
