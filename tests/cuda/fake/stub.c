/* Like the libcuda.so in a toolkit's `stubs` directory: it has the driver's soname, and only fails. */
#include "../driver_api.h"

CUresult cuInit(unsigned flags) {
  (void)flags;
  return CUDA_ERROR_STUB_LIBRARY;
}
