/* One rank of a job that has both x86 and Arm ranks. run.py starts it. */
#include "calls.h"

#include <fenv.h>
#include <stdarg.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

static const collrsRedOp_t OPERATORS[] = {collrsSum,    collrsProd,  collrsMax,
                                          collrsMin,    collrsAvg,   PRE_MUL_SUM,
                                          collrsBitAnd, collrsBitOr, collrsBitXor};

void fail_at(const char *file, int line, const char *format, ...) {
  va_list arguments;
  va_start(arguments, format);
  fprintf(stderr, "%s:%d: ", file, line);
  vfprintf(stderr, format, arguments);
  fputc('\n', stderr);
  exit(1);
}

void expect_at(const char *file, int line, const char *call, int got, int wanted,
               const char *text) {
  (void)text;
  if (got != wanted) fail_at(file, line, "%s: %s", call, collrsGetLastError(NULL));
}

/* Rounds upwards and flushes subnormals. On Arm it also sets FZ16, DN and AHP. */
static void enter_odd_mode(void) {
  CHECK(fesetround(FE_UPWARD) == 0);
#ifdef __aarch64__
  __builtin_aarch64_set_fpcr(__builtin_aarch64_get_fpcr() | 1 << 19 | 7 << 24);
#else
  __builtin_ia32_ldmxcsr(__builtin_ia32_stmxcsr() | 0x8040);
#endif
}

/* Half are zeros, subnormals, infinities or NaNs, and the others are any bits. */
static void fill_with_odd_floats(const struct type *type, unsigned char *out, size_t bytes) {
  size_t width = type->family == COMPLEX ? type->size / 2 : type->size;
  uint64_t mantissa = (1ull << type->mantissa_bits) - 1;
  uint64_t exponent = ((1ull << type->exponent_bits) - 1) << type->mantissa_bits;
  for (size_t at = 0; at < bytes; at += width) {
    uint64_t bits = (uint64_t)mrand48() << 32 ^ mrand48();
    long kind = lrand48() % 8;
    if (kind < 4) bits = kind & 1 ? bits | exponent : bits & ~exponent;
    if (kind < 2) bits &= ~mantissa;
    memcpy(out + at, &bits, width);
  }
}

/* Ranks that fold for themselves do so on their own processors, and in their own modes. */
static void check_odd_floats(const struct ranks *ranks, const struct type *type, collrsRedOp_t op) {
  enum { BYTES = 400 };
  unsigned char input[BYTES], results[ranks->size][BYTES], *own = results[ranks->rank];
  for (int round = 0; round < 4; round++) {
    fill_with_odd_floats(type, input, BYTES);
    if ((ranks->rank + round) % 3 == 0) enter_odd_mode();
    OK(collrsAllReduce(input, own, BYTES / type->size, type->code, op, ranks->comm, NULL));
    CHECK(fesetenv(FE_DFL_ENV) == 0);
    OK(collrsAllGather(own, results, BYTES, collrsUint8, ranks->comm, NULL));
    for (int peer = 0; peer < ranks->size; peer++)
      if (memcmp(results[peer], own, BYTES))
        FAIL("ranks %d and %d differ in op %d of %s", ranks->rank, peer, op, type->name);
  }
}

static void check_reductions(const struct ranks *ranks) {
  int turn = 0;
  for (const struct type *type = TYPES; type < TYPES + TYPE_COUNT; type++)
    for (const collrsRedOp_t *op = OPERATORS; op < OPERATORS + LENGTH(OPERATORS); op++) {
      if (!is_defined(type, *op)) continue;
      size_t count = turn++ % 8 ? 67 : 150001 / type->size;
      check_call(ranks, (struct call){turn % 3, type->code, *op, count, turn % ranks->size, false});
      if (type->family >= REAL && *op != PRE_MUL_SUM) check_odd_floats(ranks, type, *op);
    }
}

int main(void) {
  collrsComm_t comm, pair;
  struct ranks ranks = {.held = 1, .comms = &comm};
  OK(collrsCommInitFromEnv(&comm));
  ranks.comm = comm;
  OK(collrsCommCount(comm, &ranks.size));
  OK(collrsCommUserRank(comm, &ranks.rank));
  srand48(ranks.rank);
  check_reductions(&ranks);
  /* Peers map this memory, whatever the size of their pages. */
  call_memory = MIXED;
  check_every_kind(&ranks, 70001);

  OK(collrsCommSplit(comm, ranks.rank / 2, 0, &pair, NULL));
  check_reductions(&(struct ranks){2, ranks.rank % 2, 1, &pair, pair});
  OK(collrsCommDestroy(pair));
  OK(collrsCommDestroy(comm));
  printf("rank %d, with pages of %ld KiB: the same bits\n", ranks.rank, sysconf(_SC_PAGESIZE) >> 10);
}
