#include "gpu.h"

#include <dlfcn.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

enum { EXIT_SKIPPED = 77, SHORT_WHILE_MS = 20 };

struct driver cu;
static long long (*fake_counter)(const char *);
static void (*fake_fail)(const char *, int, int, int);
static CUresult (*fake_allocate_at)(void *, size_t);

void expect_result(const char *file, int line, const char *call, CUresult got, CUresult wanted) {
  if (got == wanted) return;
  const char *name = NULL;
  cu.cuGetErrorName(got, &name);
  fail_at(file, line, "%s gave %d (%s), not %d", call, got, name ? name : "?", wanted);
}

void skip_here(const char *reason) {
  fprintf(stderr, "cannot run: %s\n", reason);
  _exit(EXIT_SKIPPED);
}

static void check_for_complaints(void) {
  if (driver_counter("complaints")) FAIL("the test driver complained");
  if (driver_counter("library.foreign_calls")) FAIL("a thread of collrs called the driver");
}

static void load_once(void) {
  void *library = dlopen("libcuda.so.1", RTLD_NOW);
  const char *wanted = getenv("TEST_DRIVER");
  if (wanted && !strcmp(wanted, "fake") && !(library && dlsym(library, "fakeCudaMarker")))
    FAIL("libcuda.so.1 is not the test driver");
  if (!library) skip_here("there is no libcuda.so.1");
#define RESOLVE(name, ...)                                                                         \
  if (!(*(void **)&cu.name = dlsym(library, #name))) FAIL("the driver has no " #name);
  DRIVER_CALLS(RESOLVE)
#define RESOLVE_IF_THERE(name, ...) *(void **)&cu.name = dlsym(library, #name);
  GREEN_CALLS(RESOLVE_IF_THERE)
  *(void **)&fake_allocate_at = dlsym(library, "fakeCudaAllocateAt");
  *(void **)&fake_counter = dlsym(library, "fakeCudaCounter");
  *(void **)&fake_fail = dlsym(library, "fakeCudaFail");
  atexit(check_for_complaints);
}

void load_driver(void) {
  static pthread_once_t once = PTHREAD_ONCE_INIT;
  pthread_once(&once, load_once);
}

int device_count(void) {
  load_driver();
  CUresult result = cu.cuInit(0);
  if (result == CUDA_ERROR_NO_DEVICE || result == CUDA_ERROR_STUB_LIBRARY)
    skip_here("there is no GPU");
  expect_result(__FILE__, __LINE__, "cuInit", result, CUDA_SUCCESS);
  int count;
  CU(cuDeviceGetCount(&count));
  return count;
}

CUcontext use_device(int number) {
  CUdevice device;
  CUcontext context;
  number %= device_count();
  CU(cuDeviceGet(&device, number));
  CU(cuDevicePrimaryCtxRetain(&context, device));
  CU(cuCtxSetCurrent(context));
  return context;
}

int device_attribute(int attribute) {
  CUdevice device;
  int value;
  CU(cuCtxGetDevice(&device));
  CU(cuDeviceGetAttribute(&value, attribute, device));
  return value;
}

bool is_test_driver(void) {
  load_driver();
  return fake_counter;
}

static int ask_a_child(int (*question)(void)) {
  pid_t child = fork();
  CHECK(child >= 0);
  if (child == 0) _exit(2 + question());
  int status;
  CHECK(waitpid(child, &status, 0) == child && WIFEXITED(status) && WEXITSTATUS(status) >= 2);
  if (WEXITSTATUS(status) == EXIT_SKIPPED) _exit(EXIT_SKIPPED);
  return WEXITSTATUS(status) - 2;
}

static int count_test_drivers(void) { return is_test_driver(); }

void need_test_driver(void) {
  if (!ask_a_child(count_test_drivers)) skip_here("it needs the test driver");
}

void need_devices(int count) {
  const char *known = getenv("TEST_DEVICES");
  if ((known ? atoi(known) : ask_a_child(device_count)) < count) skip_here("it needs more GPUs");
}

long long driver_counter(const char *name) { return fake_counter ? fake_counter(name) : 0; }

void fail_driver_call(const char *entry_point, CUresult code, int skip, int count) {
  CHECK(is_test_driver());
  fake_fail(entry_point, code, skip, count);
}

void allocate_at(void *address, size_t bytes) {
  CHECK(is_test_driver() && fake_allocate_at(address, bytes) == CUDA_SUCCESS);
}

CUgreenCtx new_green_context(void) {
  CUdevice device;
  CUdevResource resource = {0};
  CUdevResourceDesc resources;
  CUgreenCtx green;
  if (!cu.cuGreenCtxStreamCreate) skip_here("the driver has no green contexts");
  CU(cuCtxGetDevice(&device));
  CU(cuDeviceGetDevResource(device, &resource, CU_DEV_RESOURCE_TYPE_SM));
  CU(cuDevResourceGenerateDesc(&resources, &resource, 1));
  CU(cuGreenCtxCreate(&green, resources, device, CU_GREEN_CTX_DEFAULT_STREAM));
  return green;
}

CUstream new_stream(void) {
  CUstream stream;
  CU(cuStreamCreate(&stream, CU_STREAM_NON_BLOCKING));
  return stream;
}

double patience(void) {
  const char *setting = getenv("TEST_PATIENCE");
  return setting ? atof(setting) : 20;
}

CUresult await_stream(CUstream stream) {
  double start = seconds();
  CUresult state;
  while ((state = cu.cuStreamQuery(stream)) == CUDA_ERROR_NOT_READY) {
    double waited = seconds() - start;
    if (waited > patience()) break;
    usleep(waited < 0.005 ? 50 : 500);
  }
  return state;
}

bool stays_busy(CUstream stream) {
  if (cu.cuStreamQuery(stream) != CUDA_ERROR_NOT_READY) return false;
  sleep_ms(SHORT_WHILE_MS);
  return cu.cuStreamQuery(stream) == CUDA_ERROR_NOT_READY;
}

struct gate new_gate(void) {
  void *word;
  CU(cuMemHostAlloc(&word, sizeof(uint32_t), CU_MEMHOSTALLOC_DEVICEMAP));
  struct gate gate = {word};
  *gate.word = 0;
  return gate;
}

void wait_at(struct gate gate, CUstream stream) {
  CU(cuStreamWaitValue32_v2(stream, ADDRESS(gate.word), 1, CU_STREAM_WAIT_VALUE_EQ));
}

void open_gate(struct gate gate) { *gate.word = 1; }

CUgraphExec end_capture(CUstream stream) {
  CUgraph graph;
  CUgraphExec executable;
  CU(cuStreamEndCapture(stream, &graph));
  CU(cuGraphInstantiateWithFlags(&executable, graph, 0));
  CU(cuGraphDestroy(graph));
  return executable;
}
