/* The layout of DLPack 1's structs, and the few of its numbers that are needed here. */

#ifndef COLLRS_PYTHON_DLPACK_H
#define COLLRS_PYTHON_DLPACK_H

#include <stdint.h>

enum { DL_INT, DL_UINT, DL_FLOAT, DL_BFLOAT = 4, DL_COMPLEX, DL_BOOL, DL_E4M3 = 10, DL_E5M2 = 12 };
enum { DL_CPU = 1 };
enum { DL_READ_ONLY = 1, DL_COPIED = 2 };

/* What a capsule named "dltensor" begins with. */
typedef struct {
  void *data;
  int32_t device_type, device_id, ndim;
  uint8_t code, bits;
  uint16_t lanes;
  /* In elements. No strides means C order. */
  int64_t *shape, *strides;
  uint64_t byte_offset;
} Tensor;

/* What a capsule named "dltensor_versioned" holds. */
typedef struct {
  uint32_t major, minor;
  void *manager, *deleter;
  uint64_t flags;
  Tensor tensor;
} VersionedTensor;

/* What a capsule named "dlpack_exchange_api" holds. */
typedef struct {
  uint32_t major, minor;
  void *older, *allocate, *export, *import;
  /* Describes a Python object, and takes no reference. It gives 0, or sets an exception. */
  int (*describe)(void *object, Tensor *out);
} ExchangeApi;

#endif
