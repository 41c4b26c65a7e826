/*
 * NCCL's host API, as collrs provides it. This header stands in for NVIDIA's in a source build, and
 * needs no CUDA.
 *
 * collrs.h documents each call under its collrs name, and docs/nccl.md lists the differences.
 */
#ifndef NCCL_H_
#define NCCL_H_

#include <limits.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

/* Programs may count on this header to bring in the CUDA runtime's. */
#if defined(__has_include)
#if __has_include(<cuda_runtime.h>)
#include <cuda_runtime.h>
#endif
#endif
#ifndef CUDART_VERSION
typedef struct CUstream_st *cudaStream_t;
typedef struct CUevent_st *cudaEvent_t;
#endif

/* Defined by this header, and not by NVIDIA's. */
#define NCCL_COLLRS 1

/* The release that ncclGetVersion reports. The declarations are those of NCCL_LAYOUT_CODE_. */
#define NCCL_MAJOR 2
#define NCCL_MINOR 30
#define NCCL_PATCH 7
#define NCCL_SUFFIX ""
#define NCCL_VERSION_CODE 23007
#define NCCL_LAYOUT_CODE_ 23207
#define NCCL_VERSION(major, minor, patch)                                                          \
  ((major) * ((major) > 2 || (minor) > 8 ? 10000 : 1000) + (minor) * 100 + (patch))

#define NCCL_COMM_NULL NULL
#define NCCL_UNIQUE_ID_BYTES 128
#define NCCL_API_MAGIC 0xcafebeef
#define NCCL_CONFIG_UNDEF_INT INT_MIN
#define NCCL_CONFIG_UNDEF_PTR NULL
#define NCCL_UNDEF_FLOAT (-1.0f)
#define NCCL_SPLIT_NOCOLOR (-1)
#define NCCL_SHRINK_DEFAULT 0
#define NCCL_SHRINK_ABORT 1
#define NCCL_REVOKE_DEFAULT 0
#define NCCL_SUSPEND_MEM 1
#define NCCL_WIN_DEFAULT 0
#define NCCL_WIN_COLL_SYMMETRIC 1
#define NCCL_WIN_STRICT_ORDERING 2
#define NCCL_WIN_GIN_ONLY 4
#define NCCL_WIN_CFT_COUNTED 8
#define NCCL_WIN_REQUIRED_ALIGNMENT 4096
#define NCCL_CTA_POLICY_DEFAULT 0
#define NCCL_CTA_POLICY_EFFICIENCY 1
#define NCCL_CTA_POLICY_ZERO 2

#ifdef __cplusplus
extern "C" {
#endif

typedef struct ncclComm *ncclComm_t;
typedef struct ncclWindow_vidmem *ncclWindow_t;
typedef struct ncclParamHandle *ncclParamHandle_t;

typedef struct {
  char internal[NCCL_UNIQUE_ID_BYTES];
} ncclUniqueId;

typedef enum {
  ncclSuccess,
  ncclUnhandledCudaError,
  ncclSystemError,
  ncclInternalError,
  ncclInvalidArgument,
  ncclInvalidUsage,
  ncclRemoteError,
  ncclInProgress,
  ncclTimeout,
  ncclNumResults
} ncclResult_t;

typedef enum {
  ncclInt8,
  ncclUint8,
  ncclInt32,
  ncclUint32,
  ncclInt64,
  ncclUint64,
  ncclFloat16,
  ncclFloat32,
  ncclFloat64,
  ncclBfloat16,
  ncclFloat8e4m3,
  ncclFloat8e5m2,
  ncclNumTypes,
  ncclChar = ncclInt8,
  ncclInt = ncclInt32,
  ncclHalf = ncclFloat16,
  ncclFloat = ncclFloat32,
  ncclDouble = ncclFloat64
} ncclDataType_t;

typedef enum {
  ncclSum,
  ncclProd,
  ncclMax,
  ncclMin,
  ncclAvg,
  ncclNumOps,
  ncclMaxRedOp = INT_MAX
} ncclRedOp_t;

typedef enum { ncclScalarDevice, ncclScalarHostImmediate } ncclScalarResidence_t;

typedef enum {
  ncclStatGpuMemSuspend,
  ncclStatGpuMemSuspended,
  ncclStatGpuMemPersist,
  ncclStatGpuMemTotal
} ncclCommMemStat_t;

typedef enum {
  ncclHostCftDefault = INT_MIN,
  ncclHostCftEnable = 1,
  ncclHostCftDisable,
  ncclHostCftFallback
} ncclHostCftMode_t;

typedef enum {
  ncclNvlsHostModeDefault = INT_MIN,
  ncclNvlsHostModeEnable = 0,
  ncclNvlsHostModeDisableTransport,
  ncclNvlsHostModeDisableSymmetricMultimem,
  ncclNvlsHostModeDisable = INT_MAX
} ncclNvlsHostMode_t;

typedef enum { NCCL_ENCRYPTION_MODE_NONE, NCCL_ENCRYPTION_MODE_PSK } ncclEncryptionMode_t;

/* Only blocking and commName have an effect. */
typedef struct ncclConfig_v23100 {
  size_t size;
  unsigned int magic, version;
  int blocking, cgaClusterSize, minCTAs, maxCTAs;
  const char *netName;
  int splitShare, trafficClass;
  const char *commName;
  int collnetEnable, CTAPolicy, shrinkShare, nvlsCTAs, nChannelsPerNetPeer, nvlinkCentricSched;
  int graphUsageMode, numRmaCtx, maxP2pPeers, graphStreamOrdering, launchOrderImplicit;
  int numRmaSig, rmaEagerInit, hostCftMode, nvlsHostMode;
} ncclConfig_t;

#define NCCL_CONFIG_INITIALIZER \
  { sizeof(ncclConfig_t), NCCL_API_MAGIC, NCCL_LAYOUT_CODE_, \
    INT_MIN, INT_MIN, INT_MIN, INT_MIN, NULL, INT_MIN, INT_MIN, NULL, \
    INT_MIN, INT_MIN, INT_MIN, INT_MIN, INT_MIN, INT_MIN, INT_MIN, INT_MIN, \
    INT_MIN, INT_MIN, INT_MIN, INT_MIN, INT_MIN, INT_MIN, INT_MIN }

/* collrs defines no such option, and passes over those of others. */
typedef struct ncclConfigExt {
  struct ncclConfigExt *next;
  struct {
    int vendorId, optionId;
  } key;
  union {
    int i;
    const char *s;
    void *raw;
  } val;
} ncclConfigExt_t;

/* A launchCompletionEvent is refused. */
typedef struct ncclCollConfig_v23200 {
  size_t size;
  unsigned int magic, version;
  ncclConfigExt_t *ext;
  int minCTAs, maxCTAs, nvlsCTAs, cgaClusterSize;
  const char *algSelection;
  int forceAlgSelection, CTAPolicy;
  uint64_t userProfilerTag;
  cudaEvent_t launchCompletionEvent;
} ncclCollConfig_t;

#define NCCL_COLLCONFIG_INITIALIZER \
  { sizeof(ncclCollConfig_t), NCCL_API_MAGIC, NCCL_LAYOUT_CODE_, NULL, \
    INT_MIN, INT_MIN, INT_MIN, INT_MIN, NULL, 1, INT_MIN, 0, NULL }

typedef struct ncclSimInfo_v22200 {
  size_t size;
  unsigned int magic, version;
  float estimatedTime;
} ncclSimInfo_t;

#define NCCL_SIM_INFO_INITIALIZER \
  { sizeof(ncclSimInfo_t), 0x74685283, NCCL_LAYOUT_CODE_, NCCL_UNDEF_FLOAT }

typedef struct ncclEncryptionConfig_v23200 {
  size_t size;
  unsigned int magic, version;
  int mode;
  const char *psk;
} ncclEncryptionConfig_t;

#define NCCL_ENCRYPTION_CONFIG_INITIALIZER \
  { sizeof(ncclEncryptionConfig_t), NCCL_API_MAGIC, NCCL_LAYOUT_CODE_, 0, NULL }

typedef struct {
  int opCnt, peer, sigIdx, ctx;
} ncclWaitSignalDesc_t;

/* Declares a call under its name and its profiling name. */
#define NCCL_DECLARE_(result, name, parameters) result name parameters; result p##name parameters

/* Versions and errors. */
NCCL_DECLARE_(ncclResult_t, ncclGetVersion, (int *version));
NCCL_DECLARE_(const char *, ncclGetErrorString, (ncclResult_t result));
NCCL_DECLARE_(const char *, ncclGetLastError, (ncclComm_t comm));
NCCL_DECLARE_(ncclResult_t, ncclCommGetAsyncError, (ncclComm_t comm, ncclResult_t *asyncError));

/* Making communicators. */
NCCL_DECLARE_(ncclResult_t, ncclGetUniqueId, (ncclUniqueId *uniqueId));
NCCL_DECLARE_(ncclResult_t, ncclCommInitRank, (ncclComm_t *comm, int nranks, ncclUniqueId commId,
    int rank));
NCCL_DECLARE_(ncclResult_t, ncclCommInitRankConfig, (ncclComm_t *comm, int nranks,
    ncclUniqueId commId, int rank, ncclConfig_t *config));
NCCL_DECLARE_(ncclResult_t, ncclCommInitRankScalable, (ncclComm_t *newcomm, int nranks, int myrank,
    int nId, ncclUniqueId *commIds, ncclConfig_t *config));
NCCL_DECLARE_(ncclResult_t, ncclCommInitAll, (ncclComm_t *comms, int ndev, const int *devlist));
NCCL_DECLARE_(ncclResult_t, ncclCommSplit, (ncclComm_t comm, int color, int key,
    ncclComm_t *newcomm, ncclConfig_t *config));
NCCL_DECLARE_(ncclResult_t, ncclCommShrink, (ncclComm_t comm, int *excluded, int count,
    ncclComm_t *newcomm, ncclConfig_t *config, int flags));
NCCL_DECLARE_(ncclResult_t, ncclCommGetUniqueId, (ncclComm_t comm, ncclUniqueId *uniqueId));
NCCL_DECLARE_(ncclResult_t, ncclCommGrow, (ncclComm_t comm, int nranks,
    const ncclUniqueId *uniqueId, int rank, ncclComm_t *newcomm, ncclConfig_t *config));

/* Asking about them, and ending them. */
NCCL_DECLARE_(ncclResult_t, ncclCommCount, (ncclComm_t comm, int *count));
NCCL_DECLARE_(ncclResult_t, ncclCommUserRank, (ncclComm_t comm, int *rank));
NCCL_DECLARE_(ncclResult_t, ncclCommCuDevice, (ncclComm_t comm, int *device));
NCCL_DECLARE_(ncclResult_t, ncclCommMemStats, (ncclComm_t comm, ncclCommMemStat_t stat,
    uint64_t *value));
NCCL_DECLARE_(ncclResult_t, ncclCommRevoke, (ncclComm_t comm, int flags));
NCCL_DECLARE_(ncclResult_t, ncclCommFinalize, (ncclComm_t comm));
NCCL_DECLARE_(ncclResult_t, ncclCommDestroy, (ncclComm_t comm));
NCCL_DECLARE_(ncclResult_t, ncclCommAbort, (ncclComm_t comm));

/* Memory of the current device, or of the host where there is no GPU. */
NCCL_DECLARE_(ncclResult_t, ncclMemAlloc, (void **ptr, size_t size));
NCCL_DECLARE_(ncclResult_t, ncclMemFree, (void *ptr));

/* Operators and groups. */
NCCL_DECLARE_(ncclResult_t, ncclRedOpCreatePreMulSum, (ncclRedOp_t *op, void *scalar,
    ncclDataType_t datatype, ncclScalarResidence_t residence, ncclComm_t comm));
NCCL_DECLARE_(ncclResult_t, ncclRedOpDestroy, (ncclRedOp_t op, ncclComm_t comm));
NCCL_DECLARE_(ncclResult_t, ncclGroupStart, (void));
NCCL_DECLARE_(ncclResult_t, ncclGroupEnd, (void));

/* Communication. Calls that only move data match on bytes, whatever their types. */
NCCL_DECLARE_(ncclResult_t, ncclAllReduce, (const void *sendbuff, void *recvbuff, size_t count,
    ncclDataType_t datatype, ncclRedOp_t op, ncclComm_t comm, cudaStream_t stream));
NCCL_DECLARE_(ncclResult_t, ncclBroadcast, (const void *sendbuff, void *recvbuff, size_t count,
    ncclDataType_t datatype, int root, ncclComm_t comm, cudaStream_t stream));
NCCL_DECLARE_(ncclResult_t, ncclReduce, (const void *sendbuff, void *recvbuff, size_t count,
    ncclDataType_t datatype, ncclRedOp_t op, int root, ncclComm_t comm, cudaStream_t stream));
NCCL_DECLARE_(ncclResult_t, ncclAllGather, (const void *sendbuff, void *recvbuff, size_t sendcount,
    ncclDataType_t datatype, ncclComm_t comm, cudaStream_t stream));
NCCL_DECLARE_(ncclResult_t, ncclReduceScatter, (const void *sendbuff, void *recvbuff,
    size_t recvcount, ncclDataType_t datatype, ncclRedOp_t op, ncclComm_t comm,
    cudaStream_t stream));
NCCL_DECLARE_(ncclResult_t, ncclAlltoAll, (const void *sendbuff, void *recvbuff, size_t count,
    ncclDataType_t datatype, ncclComm_t comm, cudaStream_t stream));
NCCL_DECLARE_(ncclResult_t, ncclGather, (const void *sendbuff, void *recvbuff, size_t count,
    ncclDataType_t datatype, int root, ncclComm_t comm, cudaStream_t stream));
NCCL_DECLARE_(ncclResult_t, ncclScatter, (const void *sendbuff, void *recvbuff, size_t count,
    ncclDataType_t datatype, int root, ncclComm_t comm, cudaStream_t stream));
NCCL_DECLARE_(ncclResult_t, ncclBcast, (void *buff, size_t count, ncclDataType_t datatype, int root,
    ncclComm_t comm, cudaStream_t stream));
NCCL_DECLARE_(ncclResult_t, ncclSend, (const void *sendbuff, size_t count, ncclDataType_t datatype,
    int peer, ncclComm_t comm, cudaStream_t stream));
NCCL_DECLARE_(ncclResult_t, ncclRecv, (void *recvbuff, size_t count, ncclDataType_t datatype,
    int peer, ncclComm_t comm, cudaStream_t stream));

/* The collectives with options. */
NCCL_DECLARE_(ncclResult_t, ncclAllReduceConfig, (const void *sendbuff, void *recvbuff,
    size_t count, ncclDataType_t datatype, ncclRedOp_t op, ncclComm_t comm, cudaStream_t stream,
    const ncclCollConfig_t *config));
NCCL_DECLARE_(ncclResult_t, ncclBroadcastConfig, (const void *sendbuff, void *recvbuff,
    size_t count, ncclDataType_t datatype, int root, ncclComm_t comm, cudaStream_t stream,
    const ncclCollConfig_t *config));
NCCL_DECLARE_(ncclResult_t, ncclReduceConfig, (const void *sendbuff, void *recvbuff, size_t count,
    ncclDataType_t datatype, ncclRedOp_t op, int root, ncclComm_t comm, cudaStream_t stream,
    const ncclCollConfig_t *config));
NCCL_DECLARE_(ncclResult_t, ncclAllGatherConfig, (const void *sendbuff, void *recvbuff,
    size_t sendcount, ncclDataType_t datatype, ncclComm_t comm, cudaStream_t stream,
    const ncclCollConfig_t *config));
NCCL_DECLARE_(ncclResult_t, ncclReduceScatterConfig, (const void *sendbuff, void *recvbuff,
    size_t recvcount, ncclDataType_t datatype, ncclRedOp_t op, ncclComm_t comm, cudaStream_t stream,
    const ncclCollConfig_t *config));
NCCL_DECLARE_(ncclResult_t, ncclAlltoAllConfig, (const void *sendbuff, void *recvbuff, size_t count,
    ncclDataType_t datatype, ncclComm_t comm, cudaStream_t stream, const ncclCollConfig_t *config));
NCCL_DECLARE_(ncclResult_t, ncclGatherConfig, (const void *sendbuff, void *recvbuff, size_t count,
    ncclDataType_t datatype, int root, ncclComm_t comm, cudaStream_t stream,
    const ncclCollConfig_t *config));
NCCL_DECLARE_(ncclResult_t, ncclScatterConfig, (const void *sendbuff, void *recvbuff, size_t count,
    ncclDataType_t datatype, int root, ncclComm_t comm, cudaStream_t stream,
    const ncclCollConfig_t *config));

/*
 * The keys are the NCCL_ variables that collrs reads. A value is text, empty if unset, which the
 * integer calls parse. ncclResetDebugInit reads the log's variables again.
 */
NCCL_DECLARE_(ncclResult_t, ncclParamBind, (ncclParamHandle_t *out, const char *key));
NCCL_DECLARE_(ncclResult_t, ncclParamGetI8, (ncclParamHandle_t h, int8_t *out));
NCCL_DECLARE_(ncclResult_t, ncclParamGetI16, (ncclParamHandle_t h, int16_t *out));
NCCL_DECLARE_(ncclResult_t, ncclParamGetI32, (ncclParamHandle_t h, int32_t *out));
NCCL_DECLARE_(ncclResult_t, ncclParamGetI64, (ncclParamHandle_t h, int64_t *out));
NCCL_DECLARE_(ncclResult_t, ncclParamGetU8, (ncclParamHandle_t h, uint8_t *out));
NCCL_DECLARE_(ncclResult_t, ncclParamGetU16, (ncclParamHandle_t h, uint16_t *out));
NCCL_DECLARE_(ncclResult_t, ncclParamGetU32, (ncclParamHandle_t h, uint32_t *out));
NCCL_DECLARE_(ncclResult_t, ncclParamGetU64, (ncclParamHandle_t h, uint64_t *out));
NCCL_DECLARE_(ncclResult_t, ncclParamGetStr, (ncclParamHandle_t h, const char **out));
NCCL_DECLARE_(ncclResult_t, ncclParamGet, (ncclParamHandle_t h, void *out, int maxLen, int *len));
NCCL_DECLARE_(ncclResult_t, ncclParamGetParameter, (const char *key, const char **value,
    int *valueLen));
NCCL_DECLARE_(ncclResult_t, ncclParamGetAllParameterKeys, (const char ***table, int *tableLen));
NCCL_DECLARE_(void, ncclParamDumpAll, (void));
NCCL_DECLARE_(void, ncclResetDebugInit, (void));

/* Accepted with no effect, beyond a check of their arguments. Handles and windows are NULL. */
NCCL_DECLARE_(ncclResult_t, ncclCommRegister, (ncclComm_t comm, void *buff, size_t size,
    void **handle));
NCCL_DECLARE_(ncclResult_t, ncclCommDeregister, (ncclComm_t comm, void *handle));
NCCL_DECLARE_(ncclResult_t, ncclCommWindowRegister, (ncclComm_t comm, void *buff, size_t size,
    ncclWindow_t *win, int winFlags));
NCCL_DECLARE_(ncclResult_t, ncclCommWindowDeregister, (ncclComm_t comm, ncclWindow_t win));
NCCL_DECLARE_(ncclResult_t, ncclWinGetUserPtr, (ncclComm_t comm, ncclWindow_t win,
    void **outUserPtr));
NCCL_DECLARE_(ncclResult_t, ncclCommSuspend, (ncclComm_t comm, int flags));
NCCL_DECLARE_(ncclResult_t, ncclCommResume, (ncclComm_t comm));

/*
 * The pre-shared key, of 32 bytes or more, becomes the secret of later ids and inits. NULL or the
 * mode NONE clears it. Traffic between hosts is encrypted either way.
 */
NCCL_DECLARE_(ncclResult_t, ncclSetEncryption, (const ncclEncryptionConfig_t *config));

/* Gives ncclInvalidUsage. It closes the group, and runs none of its communication. */
NCCL_DECLARE_(ncclResult_t, ncclGroupSimulateEnd, (ncclSimInfo_t *simInfo));

/* These give ncclInvalidArgument, as NCCL does without one-sided support. */
NCCL_DECLARE_(ncclResult_t, ncclPutSignal, (const void *buff, size_t count, ncclDataType_t datatype,
    int peer, ncclWindow_t win, size_t offset, int sigIdx, int ctx, unsigned int flags,
    ncclComm_t comm, cudaStream_t stream));
NCCL_DECLARE_(ncclResult_t, ncclSignal, (int peer, int sigIdx, int ctx, unsigned int flags,
    ncclComm_t comm, cudaStream_t stream));
NCCL_DECLARE_(ncclResult_t, ncclWaitSignal, (int count, ncclWaitSignalDesc_t *signals,
    ncclComm_t comm, cudaStream_t stream));

#undef NCCL_DECLARE_

#ifdef __cplusplus
}
#endif
#endif
