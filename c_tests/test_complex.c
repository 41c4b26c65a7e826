/* C's complex types, and the operators that no complex type has. */
#include "calls.h"

#include <complex.h>
#include <stdio.h>

#define MAKE(real, imaginary) CMPLXF(real, imaginary)

#define NAME singles
#define COMPLEX_TYPE float complex
#define DATATYPE collrsComplex64
#include "complex_cases.h"

#define NAME doubles
#define COMPLEX_TYPE double complex
#define DATATYPE collrsComplex128
#include "complex_cases.h"

TEST(complex_in_c) {
  for (int size = 1; size <= 4; size *= 2) {
    run_ranks(PROCESSES, size, singles);
    run_ranks(PROCESSES, size, doubles);
  }
}

/* Only rank 0 makes these calls, so any that was sent would spoil the check at the end. */
static void refusals(struct ranks *ranks) {
  static const collrsRedOp_t OPS[] = {collrsMin, collrsMax, collrsBitAnd, collrsBitOr, collrsBitXor};
  static const char *NAMES[] = {"min", "max", "band", "bor", "bxor"};
  double complex in[2] = {0}, out[2];
  size_t ones[] = {1, 1};
  collrsComm_t comm = ranks->comm;
  for (collrsDataType_t type = collrsComplex32; type <= collrsComplex128; type++)
    for (size_t i = 0; i < LENGTH(OPS) && ranks->rank == 0; i++) {
      char text[80];
      snprintf(text, sizeof text, "operator %s is not defined for type complex%d", NAMES[i],
               32 << (type - collrsComplex32));
      REFUSED(collrsAllReduce(in, out, 1, type, OPS[i], comm, NULL), text);
      REFUSED(collrsReduce(in, out, 1, type, OPS[i], 1, comm, NULL), text);
      REFUSED(collrsReduceScatter(in, out, 1, type, OPS[i], comm, NULL), text);
      REFUSED(collrsReduceScatterV(in, ones, NULL, out, 1, type, OPS[i], comm, NULL), text);
    }
  check_usable(comm);
}

TEST(complex_refusals) { run_ranks(PROCESSES, 2, refusals); }
