/* The CUDA driver, real or the test one, for tests that run on either. CUDA does not survive a
 * fork, so a test that starts processes must not touch the driver before it does. */
#ifndef GPU_H
#define GPU_H

#include "../driver_api.h"
#include "harness.h"

#define DRIVER_FIELD(name, ...) CUresult (*name)(__VA_ARGS__);
extern struct driver {
  DRIVER_CALLS(DRIVER_FIELD)
  GREEN_CALLS(DRIVER_FIELD)
} cu;
#undef DRIVER_FIELD

/* CU(cuInit(0)) calls the driver, and fails the test unless the call succeeds. */
#define CU_GIVES(call, code) expect_result(__FILE__, __LINE__, #call, cu.call, code)
#define CU(call) CU_GIVES(call, CUDA_SUCCESS)
void expect_result(const char *file, int line, const char *call, CUresult got, CUresult wanted);

#define ADDRESS(pointer) ((CUdeviceptr)(uintptr_t)(pointer))

/* Fills `cu`, or skips the test. With TEST_DRIVER=fake, only the test driver will do. */
void load_driver(void);
/* Initialises CUDA, and makes a device's primary context current on this thread. The number wraps
 * around the device count. */
CUcontext use_device(int number);
int device_count(void);
int device_attribute(int attribute);

/* Ends the test as skipped, in CI too, where a GPU's tests cannot run. */
__attribute__((noreturn)) void skip_here(const char *reason);
/* These two ask another process, so they can come before a fork. That starts CUDA once more, unless
 * TEST_DEVICES has the number of GPUs. */
void need_test_driver(void);
void need_devices(int count);

bool is_test_driver(void);
/* See fake/control.h. On a real driver, counters are zero. */
long long driver_counter(const char *name);
void fail_driver_call(const char *entry_point, CUresult code, int skip, int count);
/* Device memory at an address that is free. It needs the test driver. */
void allocate_at(void *address, size_t bytes);

/* A green context on the current device, with all its multiprocessors; or skips the test. */
CUgreenCtx new_green_context(void);

/* A non-blocking stream. */
CUstream new_stream(void);
/* How long a test waits for anything: TEST_PATIENCE seconds, or 20. */
double patience(void);
/* Polls until the stream is idle or has failed, and returns which. */
CUresult await_stream(CUstream stream);
#define FINISH(stream)                                                                             \
  expect_result(__FILE__, __LINE__, #stream, await_stream(stream), CUDA_SUCCESS)
/* Whether the stream is still busy a little later. */
bool stays_busy(CUstream stream);
/* Polls until a condition holds. */
#define AWAIT(condition)                                                                           \
  for (double since = seconds(); !(condition); sleep_ms(1))                                        \
    if (seconds() - since > patience()) FAIL("%s stayed false", #condition)

/* Holds a stream's later work back until it is opened. */
struct gate {
  _Atomic uint32_t *word;
};
struct gate new_gate(void);
void wait_at(struct gate gate, CUstream stream);
void open_gate(struct gate gate);

/* Ends the capture on `stream`. The graph itself is destroyed at once, as PyTorch does. */
CUgraphExec end_capture(CUstream stream);

#endif
