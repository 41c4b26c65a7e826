#include "reference.h"

#include <math.h>
#include <stdint.h>
#include <string.h>

const struct type TYPES[TYPE_COUNT] = {
    {"i8", collrsInt8, SIGNED, 1, 0, 0},
    {"u8", collrsUint8, UNSIGNED, 1, 0, 0},
    {"i16", collrsInt16, SIGNED, 2, 0, 0},
    {"u16", collrsUint16, UNSIGNED, 2, 0, 0},
    {"i32", collrsInt32, SIGNED, 4, 0, 0},
    {"u32", collrsUint32, UNSIGNED, 4, 0, 0},
    {"i64", collrsInt64, SIGNED, 8, 0, 0},
    {"u64", collrsUint64, UNSIGNED, 8, 0, 0},
    {"bool", collrsBool, TRUTH, 1, 0, 0},
    {"f8e4m3", collrsFloat8e4m3, REAL, 1, 4, 3},
    {"f8e5m2", collrsFloat8e5m2, REAL, 1, 5, 2},
    {"f16", collrsFloat16, REAL, 2, 5, 10},
    {"bf16", collrsBfloat16, REAL, 2, 8, 7},
    {"f32", collrsFloat32, REAL, 4, 8, 23},
    {"f64", collrsFloat64, REAL, 8, 11, 52},
    {"complex32", collrsComplex32, COMPLEX, 4, 5, 10},
    {"complex64", collrsComplex64, COMPLEX, 8, 8, 23},
    {"complex128", collrsComplex128, COMPLEX, 16, 11, 52},
};

const struct type *type_of(collrsDataType_t code) {
  for (int i = 0; i < TYPE_COUNT; i++)
    if (TYPES[i].code == code) return &TYPES[i];
  FAIL("no type %d", code);
}

bool is_defined(const struct type *type, collrsRedOp_t op) {
  if (op == collrsMin || op == collrsMax) return type->family != COMPLEX;
  if (op == collrsAvg || op == PRE_MUL_SUM) return type->family != TRUTH;
  return op >= 0 || type->family < REAL;
}

/* An integer, sign- or zero-extended, or a float that is exact in the accumulator's type. */
struct value {
  uint64_t bits;
  double re, im;
};

static int bias(const struct type *type) { return (1 << (type->exponent_bits - 1)) - 1; }

/* The exponent of the last mantissa bit of a number of this magnitude. */
static int quantum(const struct type *type, double x) {
  int least = 1 - bias(type);
  return (x == 0 || ilogb(x) < least ? least : ilogb(x)) - type->mantissa_bits;
}

/* Rounds to nearest even. The 8-bit floats saturate. */
static double to_element(const struct type *type, double x) {
  double rounded = ldexp(nearbyint(ldexp(x, -quantum(type, x))), quantum(type, x));
  if (type->size > 1) return rounded;
  double largest = type->code == collrsFloat8e4m3 ? 448 : 57344;
  return fmax(-largest, fmin(largest, rounded));
}

/* A double has enough bits that rounding twice is the same as one f32 operation. */
static double to_accumulator(const struct type *type, double x) {
  /* Volatile, because GCC 12 drops the conversion when it vectorises two of them. */
  volatile float rounded = x;
  return type->mantissa_bits == 52 ? x : rounded;
}

static uint64_t encode(const struct type *type, double unrounded) {
  double x = to_element(type, unrounded);
  int m = type->mantissa_bits, e = type->exponent_bits;
  uint64_t sign = (uint64_t)!!signbit(x) << (e + m);
  if (type->size > 1 && x != 0 && ilogb(x) > bias(type)) return sign | ((1ull << e) - 1) << m;
  /* A normal number's leading one carries into the exponent field. */
  uint64_t exponent = quantum(type, x) + m + bias(type) - 1;
  return sign | ((exponent << m) + (uint64_t)ldexp(fabs(x), -quantum(type, x)));
}

static void store(const struct type *type, struct value value, void *out) {
  size_t width = type->family == COMPLEX ? type->size / 2 : type->size;
  uint64_t bits = type->family < REAL ? value.bits : encode(type, value.re);
  memcpy(out, &bits, width);
  if (type->family == COMPLEX) {
    bits = encode(type, value.im);
    memcpy((char *)out + width, &bits, width);
  }
}

static uint64_t wrap(const struct type *type, uint64_t bits) {
  int unused = 64 - 8 * type->size;
  return type->family == SIGNED ? (uint64_t)((int64_t)(bits << unused) >> unused)
                                : bits << unused >> unused;
}

static uint64_t mix(uint64_t a, uint64_t b) {
  uint64_t x = (a + 0x9e3779b97f4a7c15) * 0xd6e8feb86659fd93 + b;
  for (int round = 0; round < 2; round++) x = (x ^ x >> 32) * 0xd6e8feb86659fd93;
  return x ^ x >> 32;
}

/* A float of either sign, with a full mantissa and an exponent in [least, least + span). */
static double random_float(const struct type *type, uint64_t random, int least, int span) {
  double x = ldexp(1 + ldexp(random >> 12, -52), least + (int)(random >> 1 & 0x7ff) % span);
  return to_element(type, random & 1 ? -x : x);
}

static double input_part(const struct data *data, int rank, uint64_t position) {
  const struct type *type = data->type;
  uint64_t random = mix(position, rank);
  if (data->op == collrsProd) return random_float(type, random, -1, 2);
  /* At every other position two ranks hold huge values that cancel. What is left then depends on
   * which of the others were added in between, even after rounding to a narrow type. */
  int plus = (position >> 8) % data->ranks, minus = (position >> 32) % data->ranks;
  int huge = bias(type) > 15 ? 20 : bias(type) - 1;
  if (position & 1 && plus != minus && (rank == plus || rank == minus))
    return ldexp(rank == plus ? 1 : -1, huge);
  return random_float(type, random, type->exponent_bits == 5 ? -14 : -6, 9);
}

static struct value input(const struct data *data, int rank, size_t index) {
  uint64_t position = mix(data->seed, index), random = mix(position, rank);
  struct value value = {0};
  if (data->type->family >= REAL) {
    value.re = input_part(data, rank, position);
    if (data->type->family == COMPLEX) value.im = input_part(data, rank, mix(position, -1));
  } else if (data->type->family == TRUTH) {
    /* Mostly true or mostly false, so that neither "and" nor "or" is constant. */
    value.bits = (random % 8 == 0) ^ (position & 1);
  } else {
    /* Odd factors keep a product from collapsing to zero. */
    value.bits = wrap(data->type, random | (data->op == collrsProd));
  }
  return value;
}

static struct value scalar(const struct data *data, int rank) {
  struct data factors = {data->type, collrsProd, data->ranks, ~data->seed};
  return input(&factors, rank, 0);
}

static struct value combine(const struct type *type, collrsRedOp_t op, struct value a,
                            struct value b) {
#define ROUND(x) to_accumulator(type, x)
  if (type->family == TRUTH && op == collrsSum) op = collrsBitOr;
  bool less = type->family == REAL     ? a.re < b.re
              : type->family == SIGNED ? (int64_t)a.bits < (int64_t)b.bits
                                       : a.bits < b.bits;
  switch (op) {
  case collrsMin: return less ? a : b;
  case collrsMax: return less ? b : a;
  case collrsBitAnd: return (struct value){a.bits & b.bits, 0, 0};
  case collrsBitOr: return (struct value){a.bits | b.bits, 0, 0};
  case collrsBitXor: return (struct value){a.bits ^ b.bits, 0, 0};
  case collrsProd:
    if (type->family != COMPLEX) return (struct value){a.bits * b.bits, ROUND(a.re * b.re), 0};
    return (struct value){0, ROUND(ROUND(a.re * b.re) - ROUND(a.im * b.im)),
                          ROUND(ROUND(a.re * b.im) + ROUND(a.im * b.re))};
  default: return (struct value){a.bits + b.bits, ROUND(a.re + b.re), ROUND(a.im + b.im)};
  }
#undef ROUND
}

static struct value leaf(const struct data *data, int rank, size_t index) {
  struct value value = input(data, rank, index);
  if (data->op != PRE_MUL_SUM) return value;
  return combine(data->type, collrsProd, value, scalar(data, rank));
}

static struct value tree(const struct data *data, int first, int count, size_t index) {
  if (count == 1) return leaf(data, first, index);
  int left = 1;
  while (left * 2 < count) left *= 2;
  return combine(data->type, data->op, tree(data, first, left, index),
                 tree(data, first + left, count - left, index));
}

static void finish(const struct data *data, struct value value, void *out) {
  const struct type *type = data->type;
  if (data->op == collrsAvg && type->family < REAL) {
    uint64_t sum = wrap(type, value.bits);
    value.bits =
        type->family == SIGNED ? (uint64_t)((int64_t)sum / data->ranks) : sum / data->ranks;
  } else if (data->op == collrsAvg) {
    value.re = to_accumulator(type, value.re / data->ranks);
    value.im = to_accumulator(type, value.im / data->ranks);
  }
  store(type, value, out);
}

void reference_input(const struct data *data, int rank, size_t index, void *out) {
  store(data->type, input(data, rank, index), out);
}

void reference_scalar(const struct data *data, int rank, void *out) {
  store(data->type, scalar(data, rank), out);
}

void reference_result(const struct data *data, size_t index, void *out) {
  finish(data, tree(data, 0, data->ranks, index), out);
}

void sequential_result(const struct data *data, size_t index, void *out) {
  struct value value = leaf(data, 0, index);
  for (int rank = 1; rank < data->ranks; rank++)
    value = combine(data->type, data->op, value, leaf(data, rank, index));
  finish(data, value, out);
}
