/* The part of NCCL's ABI that client.c uses, written without collrs.h. */
#include <stddef.h>

typedef struct ncclComm *ncclComm_t;
typedef struct {
  char internal[128];
} ncclUniqueId;
enum { ncclInternalError = 3, ncclSum = 0, ncclMax = 2, ncclInt32 = 2, ncclFloat32 = 7 };

#define NCCL_CALLS(X)                                                                              \
  X(ncclGetVersion, int *version)                                                                  \
  X(ncclGetUniqueId, ncclUniqueId *id)                                                             \
  X(ncclCommInitRank, ncclComm_t *comm, int size, ncclUniqueId id, int rank)                       \
  X(ncclAllReduce, const void *in, void *out, size_t count, int type, int op, ncclComm_t comm,     \
    void *stream)                                                                                  \
  X(ncclSend, const void *in, size_t count, int type, int peer, ncclComm_t comm, void *stream)     \
  X(ncclRecv, void *out, size_t count, int type, int peer, ncclComm_t comm, void *stream)          \
  X(ncclGroupStart, void)                                                                          \
  X(ncclGroupEnd, void)                                                                            \
  X(ncclCommDestroy, ncclComm_t comm)

#define DECLARE(name, ...) int name(__VA_ARGS__);
NCCL_CALLS(DECLARE)
