// The manual's C++ fragments. A call that fails throws.
#include <cassert>
#include <collrs.hpp>
#include <complex>
#include <vector>

int main() {
  // EXAMPLE c-api.md#c
  assert(data.back() == std::complex<float>(comm.size(), 0));
}
