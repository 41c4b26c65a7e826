// C++'s complex types.
#include "harness.h"

#include <complex>

#define MAKE(real, imaginary) COMPLEX_TYPE(real, imaginary)

#define NAME singles
#define COMPLEX_TYPE std::complex<float>
#define DATATYPE collrsComplex64
#include "complex_cases.h"

#define NAME doubles
#define COMPLEX_TYPE std::complex<double>
#define DATATYPE collrsComplex128
#include "complex_cases.h"

TEST(complex_in_cxx) {
  for (int size = 1; size <= 4; size *= 2) {
    run_ranks(PROCESSES, size, singles);
    run_ranks(PROCESSES, size, doubles);
  }
}
