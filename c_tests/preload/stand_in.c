/* A libnccl.so.2 in which every call fails. */
#include "stand_in.h"

#pragma GCC diagnostic ignored "-Wunused-parameter"

#define DEFINE(name, ...)                                                                          \
  int name(__VA_ARGS__) { return ncclInternalError; }
NCCL_CALLS(DEFINE)
