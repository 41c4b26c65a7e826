/* Test data, and a scalar reference for reductions that shares no code with the library. */
#ifndef REFERENCE_H
#define REFERENCE_H

#include "harness.h"

enum family { SIGNED, UNSIGNED, TRUTH, REAL, COMPLEX };

struct type {
  const char *name;
  collrsDataType_t code;
  enum family family;
  size_t size;
  /* Of a float, or of each part of a complex number. */
  int exponent_bits, mantissa_bits;
};

enum { TYPE_COUNT = 18 };
extern const struct type TYPES[TYPE_COUNT];
const struct type *type_of(collrsDataType_t code);

/* Stands for a sum that each rank pre-multiplies by its `reference_scalar`. */
#define PRE_MUL_SUM collrsNumOps

bool is_defined(const struct type *type, collrsRedOp_t op);

/* One reduction's data, which is a function of these fields, the rank and the element's index. */
struct data {
  const struct type *type;
  collrsRedOp_t op;
  int ranks;
  unsigned seed;
};

void reference_input(const struct data *data, int rank, size_t index, void *out);
void reference_scalar(const struct data *data, int rank, void *out);
/* The result by the fixed tree. */
void reference_result(const struct data *data, size_t index, void *out);
/* The result from left to right, which order-sensitive data tells apart from the tree's. */
void sequential_result(const struct data *data, size_t index, void *out);

#endif
