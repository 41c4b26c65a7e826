/* The part of the CUDA driver's ABI that the tests call and the test driver implements, as of
 * CUDA 12.0. Enums are plain integers here. */
#ifndef DRIVER_API_H
#define DRIVER_API_H

#include <stddef.h>
#include <stdint.h>

typedef int CUresult;
typedef int CUdevice;
typedef unsigned long long CUdeviceptr;
typedef unsigned long long CUmemGenericAllocationHandle;
typedef struct CUctx_st *CUcontext;
typedef struct CUstream_st *CUstream;
typedef struct CUevent_st *CUevent;
typedef struct CUmod_st *CUmodule;
typedef struct CUfunc_st *CUfunction;
typedef struct CUgraph_st *CUgraph;
typedef struct CUgraphNode_st *CUgraphNode;
typedef struct CUgraphExec_st *CUgraphExec;
typedef struct CUuserObject_st *CUuserObject;
typedef struct CUgreenCtx_st *CUgreenCtx;
typedef struct CUdevResourceDesc_st *CUdevResourceDesc;
typedef void (*CUhostFn)(void *);

#define CU_STREAM_LEGACY ((CUstream)1)
#define CU_STREAM_PER_THREAD ((CUstream)2)

#define CUDA_ERRORS(X)                                                                             \
  X(INVALID_VALUE, 1) X(OUT_OF_MEMORY, 2) X(NOT_INITIALIZED, 3) X(DEINITIALIZED, 4)                \
  X(STUB_LIBRARY, 34) X(NO_DEVICE, 100) X(INVALID_DEVICE, 101) X(INVALID_IMAGE, 200)               \
  X(INVALID_CONTEXT, 201) X(NO_BINARY_FOR_GPU, 209) X(ECC_UNCORRECTABLE, 214)                      \
  X(PEER_ACCESS_UNSUPPORTED, 217) X(INVALID_PTX, 218) X(UNSUPPORTED_PTX_VERSION, 222)              \
  X(OPERATING_SYSTEM, 304) X(INVALID_HANDLE, 400) X(ILLEGAL_STATE, 401) X(NOT_FOUND, 500)          \
  X(NOT_READY, 600) X(ILLEGAL_ADDRESS, 700) X(PEER_ACCESS_ALREADY_ENABLED, 704)                    \
  X(PEER_ACCESS_NOT_ENABLED, 705) X(CONTEXT_IS_DESTROYED, 709) X(ASSERT, 710)                      \
  X(HOST_MEMORY_ALREADY_REGISTERED, 712) X(HOST_MEMORY_NOT_REGISTERED, 713)                        \
  X(MISALIGNED_ADDRESS, 716) X(LAUNCH_FAILED, 719) X(NOT_PERMITTED, 800) X(NOT_SUPPORTED, 801)     \
  X(SYSTEM_DRIVER_MISMATCH, 803) X(STREAM_CAPTURE_UNSUPPORTED, 900)                                \
  X(STREAM_CAPTURE_INVALIDATED, 901) X(STREAM_CAPTURE_MERGE, 902) X(STREAM_CAPTURE_UNMATCHED, 903) \
  X(STREAM_CAPTURE_UNJOINED, 904) X(STREAM_CAPTURE_ISOLATION, 905) X(STREAM_CAPTURE_IMPLICIT, 906) \
  X(CAPTURED_EVENT, 907) X(STREAM_CAPTURE_WRONG_THREAD, 908) X(INVALID_CLUSTER_SIZE, 912)          \
  X(UNKNOWN, 999)

#define DEFINE_ERROR(name, value) CUDA_ERROR_##name = value,
enum { CUDA_SUCCESS = 0, CUDA_ERRORS(DEFINE_ERROR) };
#undef DEFINE_ERROR

enum {
  CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT = 16,
  CU_DEVICE_ATTRIBUTE_UNIFIED_ADDRESSING = 41,
  CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR = 75,
  CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR = 76,
  CU_DEVICE_ATTRIBUTE_MANAGED_MEMORY = 83,
  CU_DEVICE_ATTRIBUTE_CONCURRENT_MANAGED_ACCESS = 89,
  CU_DEVICE_ATTRIBUTE_CAN_USE_HOST_POINTER_FOR_REGISTERED_MEM = 91,
  CU_DEVICE_ATTRIBUTE_HOST_REGISTER_SUPPORTED = 99,
  CU_DEVICE_ATTRIBUTE_VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED = 102,
  CU_DEVICE_ATTRIBUTE_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR_SUPPORTED = 103,
  CU_DEVICE_ATTRIBUTE_CLUSTER_LAUNCH = 120,
  CU_DEVICE_ATTRIBUTE_CAN_USE_64_BIT_STREAM_MEM_OPS = 122,

  CU_POINTER_ATTRIBUTE_CONTEXT = 1,
  CU_POINTER_ATTRIBUTE_MEMORY_TYPE = 2,
  CU_POINTER_ATTRIBUTE_DEVICE_POINTER = 3,
  CU_POINTER_ATTRIBUTE_HOST_POINTER = 4,
  CU_POINTER_ATTRIBUTE_BUFFER_ID = 7,
  CU_POINTER_ATTRIBUTE_IS_MANAGED = 8,
  CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL = 9,
  CU_POINTER_ATTRIBUTE_RANGE_START_ADDR = 11,
  CU_POINTER_ATTRIBUTE_RANGE_SIZE = 12,
  CU_MEMORYTYPE_HOST = 1,
  CU_MEMORYTYPE_DEVICE = 2,

  CU_MEMHOSTALLOC_PORTABLE = 1,
  CU_MEMHOSTALLOC_DEVICEMAP = 2,
  CU_MEMHOSTREGISTER_PORTABLE = 1,
  CU_MEMHOSTREGISTER_DEVICEMAP = 2,
  CU_MEM_ATTACH_GLOBAL = 1,
  CU_MEM_ATTACH_HOST = 2,
  CU_MEM_ALLOCATION_TYPE_PINNED = 1,
  CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR = 1,
  CU_MEM_LOCATION_TYPE_DEVICE = 1,
  CU_MEM_ACCESS_FLAGS_PROT_READ = 1,
  CU_MEM_ACCESS_FLAGS_PROT_READWRITE = 3,
  CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS = 1,

  CU_DEV_RESOURCE_TYPE_SM = 1,
  CU_GREEN_CTX_DEFAULT_STREAM = 1,

  CU_STREAM_NON_BLOCKING = 1,
  CU_EVENT_DISABLE_TIMING = 2,
  CU_EVENT_RECORD_EXTERNAL = 1,
  CU_EVENT_WAIT_EXTERNAL = 1,

  CU_STREAM_MEM_OP_WAIT_VALUE_32 = 1,
  CU_STREAM_MEM_OP_WRITE_VALUE_32 = 2,
  CU_STREAM_MEM_OP_FLUSH_REMOTE_WRITES = 3,
  CU_STREAM_MEM_OP_WAIT_VALUE_64 = 4,
  CU_STREAM_MEM_OP_WRITE_VALUE_64 = 5,
  CU_STREAM_MEM_OP_BARRIER = 6,
  CU_STREAM_WAIT_VALUE_GEQ = 0,
  CU_STREAM_WAIT_VALUE_EQ = 1,
  CU_STREAM_WAIT_VALUE_AND = 2,
  CU_STREAM_WAIT_VALUE_NOR = 3,
  CU_STREAM_WAIT_VALUE_FLUSH = 1 << 30,

  CU_STREAM_CAPTURE_MODE_GLOBAL = 0,
  CU_STREAM_CAPTURE_MODE_THREAD_LOCAL = 1,
  CU_STREAM_CAPTURE_MODE_RELAXED = 2,
  CU_STREAM_CAPTURE_STATUS_NONE = 0,
  CU_STREAM_CAPTURE_STATUS_ACTIVE = 1,
  CU_STREAM_CAPTURE_STATUS_INVALIDATED = 2,
  CU_STREAM_SET_CAPTURE_DEPENDENCIES = 1,
  CU_USER_OBJECT_NO_DESTRUCTOR_SYNC = 1,
  CU_GRAPH_USER_OBJECT_MOVE = 1,

  CU_LAUNCH_ATTRIBUTE_IGNORE = 0,
  CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION = 4,
  CU_LAUNCH_ATTRIBUTE_CLUSTER_SCHEDULING_POLICY_PREFERENCE = 5,
  CU_FUNC_ATTRIBUTE_NON_PORTABLE_CLUSTER_SIZE_ALLOWED = 14,
};

typedef struct {
  char bytes[16];
} CUuuid;

typedef struct {
  char reserved[64];
} CUipcMemHandle;

typedef struct {
  int type, id;
} CUmemLocation;

typedef struct {
  int type, requestedHandleTypes;
  CUmemLocation location;
  void *win32HandleMetaData;
  unsigned char allocFlags[8];
} CUmemAllocationProp;

typedef struct {
  CUmemLocation location;
  int flags;
} CUmemAccessDesc;

/* A union in the driver's header; its waits and writes both have this layout. A 32-bit operation
 * uses the low half of `value`. */
typedef struct {
  int operation;
  CUdeviceptr address;
  uint64_t value;
  unsigned flags;
  CUdeviceptr alias, pad;
} CUstreamBatchMemOpParams;

typedef struct {
  int id, pad;
  unsigned value[16];
} CUlaunchAttribute;

typedef struct {
  unsigned grid[3], block[3], sharedMemBytes;
  CUstream hStream;
  CUlaunchAttribute *attrs;
  unsigned numAttrs;
} CUlaunchConfig;

/* Opaque here, with room to spare. */
typedef struct {
  uint64_t words[64];
} CUdevResource;

/* X(name, parameters...). Each returns a CUresult. */
#define DRIVER_CALLS(X)                                                                            \
  X(cuInit, unsigned)                                                                              \
  X(cuDriverGetVersion, int *)                                                                     \
  X(cuGetErrorName, CUresult, const char **)                                                       \
  X(cuGetErrorString, CUresult, const char **)                                                     \
  X(cuGetProcAddress_v2, const char *, void **, int, uint64_t, int *)                              \
  X(cuDeviceGetCount, int *)                                                                       \
  X(cuDeviceGet, CUdevice *, int)                                                                  \
  X(cuDeviceGetName, char *, int, CUdevice)                                                        \
  X(cuDeviceGetUuid, CUuuid *, CUdevice)                                                           \
  X(cuDeviceGetUuid_v2, CUuuid *, CUdevice)                                                        \
  X(cuDeviceGetPCIBusId, char *, int, CUdevice)                                                    \
  X(cuDeviceGetAttribute, int *, int, CUdevice)                                                    \
  X(cuDeviceTotalMem_v2, size_t *, CUdevice)                                                       \
  X(cuDeviceCanAccessPeer, int *, CUdevice, CUdevice)                                              \
  X(cuDevicePrimaryCtxRetain, CUcontext *, CUdevice)                                               \
  X(cuDevicePrimaryCtxRelease_v2, CUdevice)                                                        \
  X(cuDevicePrimaryCtxGetState, CUdevice, unsigned *, int *)                                       \
  X(cuCtxCreate_v2, CUcontext *, unsigned, CUdevice)                                               \
  X(cuCtxDestroy_v2, CUcontext)                                                                    \
  X(cuCtxGetCurrent, CUcontext *)                                                                  \
  X(cuCtxSetCurrent, CUcontext)                                                                    \
  X(cuCtxPushCurrent_v2, CUcontext)                                                                \
  X(cuCtxPopCurrent_v2, CUcontext *)                                                               \
  X(cuCtxGetDevice, CUdevice *)                                                                    \
  X(cuCtxGetId, CUcontext, unsigned long long *)                                                   \
  X(cuCtxSynchronize, void)                                                                        \
  X(cuCtxEnablePeerAccess, CUcontext, unsigned)                                                    \
  X(cuCtxDisablePeerAccess, CUcontext)                                                             \
  X(cuCtxGetStreamPriorityRange, int *, int *)                                                     \
  X(cuMemGetInfo_v2, size_t *, size_t *)                                                           \
  X(cuMemAlloc_v2, CUdeviceptr *, size_t)                                                          \
  X(cuMemAllocManaged, CUdeviceptr *, size_t, unsigned)                                            \
  X(cuMemFree_v2, CUdeviceptr)                                                                     \
  X(cuMemAllocHost_v2, void **, size_t)                                                            \
  X(cuMemHostAlloc, void **, size_t, unsigned)                                                     \
  X(cuMemFreeHost, void *)                                                                         \
  X(cuMemHostRegister_v2, void *, size_t, unsigned)                                                \
  X(cuMemHostUnregister, void *)                                                                   \
  X(cuMemHostGetDevicePointer_v2, CUdeviceptr *, void *, unsigned)                                 \
  X(cuMemGetAddressRange_v2, CUdeviceptr *, size_t *, CUdeviceptr)                                 \
  X(cuPointerGetAttribute, void *, int, CUdeviceptr)                                               \
  X(cuPointerGetAttributes, unsigned, int *, void **, CUdeviceptr)                                 \
  X(cuIpcGetMemHandle, CUipcMemHandle *, CUdeviceptr)                                              \
  X(cuIpcOpenMemHandle_v2, CUdeviceptr *, CUipcMemHandle, unsigned)                                \
  X(cuIpcCloseMemHandle, CUdeviceptr)                                                              \
  X(cuMemGetAllocationGranularity, size_t *, const CUmemAllocationProp *, int)                     \
  X(cuMemCreate, CUmemGenericAllocationHandle *, size_t, const CUmemAllocationProp *,              \
    unsigned long long)                                                                            \
  X(cuMemRelease, CUmemGenericAllocationHandle)                                                    \
  X(cuMemExportToShareableHandle, void *, CUmemGenericAllocationHandle, int, unsigned long long)   \
  X(cuMemImportFromShareableHandle, CUmemGenericAllocationHandle *, void *, int)                   \
  X(cuMemAddressReserve, CUdeviceptr *, size_t, size_t, CUdeviceptr, unsigned long long)           \
  X(cuMemAddressFree, CUdeviceptr, size_t)                                                         \
  X(cuMemMap, CUdeviceptr, size_t, size_t, CUmemGenericAllocationHandle, unsigned long long)       \
  X(cuMemUnmap, CUdeviceptr, size_t)                                                               \
  X(cuMemSetAccess, CUdeviceptr, size_t, const CUmemAccessDesc *, size_t)                          \
  X(cuMemcpy, CUdeviceptr, CUdeviceptr, size_t)                                                    \
  X(cuMemcpyHtoD_v2, CUdeviceptr, const void *, size_t)                                            \
  X(cuMemcpyDtoH_v2, void *, CUdeviceptr, size_t)                                                  \
  X(cuMemcpyDtoD_v2, CUdeviceptr, CUdeviceptr, size_t)                                             \
  X(cuMemcpyAsync, CUdeviceptr, CUdeviceptr, size_t, CUstream)                                     \
  X(cuMemcpyHtoDAsync_v2, CUdeviceptr, const void *, size_t, CUstream)                             \
  X(cuMemcpyDtoHAsync_v2, void *, CUdeviceptr, size_t, CUstream)                                   \
  X(cuMemcpyDtoDAsync_v2, CUdeviceptr, CUdeviceptr, size_t, CUstream)                              \
  X(cuMemsetD8_v2, CUdeviceptr, unsigned char, size_t)                                             \
  X(cuMemsetD32_v2, CUdeviceptr, unsigned, size_t)                                                 \
  X(cuMemsetD8Async, CUdeviceptr, unsigned char, size_t, CUstream)                                 \
  X(cuMemsetD32Async, CUdeviceptr, unsigned, size_t, CUstream)                                     \
  X(cuStreamCreate, CUstream *, unsigned)                                                          \
  X(cuStreamCreateWithPriority, CUstream *, unsigned, int)                                         \
  X(cuStreamDestroy_v2, CUstream)                                                                  \
  X(cuStreamQuery, CUstream)                                                                       \
  X(cuStreamSynchronize, CUstream)                                                                 \
  X(cuStreamGetCtx, CUstream, CUcontext *)                                                         \
  X(cuStreamGetFlags, CUstream, unsigned *)                                                        \
  X(cuStreamGetId, CUstream, unsigned long long *)                                                 \
  X(cuLaunchHostFunc, CUstream, CUhostFn, void *)                                                  \
  X(cuStreamWaitValue32_v2, CUstream, CUdeviceptr, uint32_t, unsigned)                             \
  X(cuStreamWaitValue64_v2, CUstream, CUdeviceptr, uint64_t, unsigned)                             \
  X(cuStreamWriteValue32_v2, CUstream, CUdeviceptr, uint32_t, unsigned)                            \
  X(cuStreamWriteValue64_v2, CUstream, CUdeviceptr, uint64_t, unsigned)                            \
  X(cuStreamBatchMemOp_v2, CUstream, unsigned, CUstreamBatchMemOpParams *, unsigned)               \
  X(cuEventCreate, CUevent *, unsigned)                                                            \
  X(cuEventDestroy_v2, CUevent)                                                                    \
  X(cuEventRecord, CUevent, CUstream)                                                              \
  X(cuEventRecordWithFlags, CUevent, CUstream, unsigned)                                           \
  X(cuEventQuery, CUevent)                                                                         \
  X(cuEventSynchronize, CUevent)                                                                   \
  X(cuEventElapsedTime, float *, CUevent, CUevent)                                                 \
  X(cuStreamWaitEvent, CUstream, CUevent, unsigned)                                                \
  X(cuStreamBeginCapture_v2, CUstream, int)                                                        \
  X(cuStreamEndCapture, CUstream, CUgraph *)                                                       \
  X(cuStreamIsCapturing, CUstream, int *)                                                          \
  X(cuStreamGetCaptureInfo_v2, CUstream, int *, uint64_t *, CUgraph *, const CUgraphNode **,       \
    size_t *)                                                                                      \
  X(cuStreamUpdateCaptureDependencies, CUstream, CUgraphNode *, size_t, unsigned)                  \
  X(cuThreadExchangeStreamCaptureMode, int *)                                                      \
  X(cuGraphAddEventRecordNode, CUgraphNode *, CUgraph, const CUgraphNode *, size_t, CUevent)       \
  X(cuGraphAddEventWaitNode, CUgraphNode *, CUgraph, const CUgraphNode *, size_t, CUevent)         \
  X(cuGraphGetNodes, CUgraph, CUgraphNode *, size_t *)                                             \
  X(cuGraphDestroy, CUgraph)                                                                       \
  X(cuGraphInstantiateWithFlags, CUgraphExec *, CUgraph, unsigned long long)                       \
  X(cuGraphLaunch, CUgraphExec, CUstream)                                                          \
  X(cuGraphExecDestroy, CUgraphExec)                                                               \
  X(cuUserObjectCreate, CUuserObject *, void *, CUhostFn, unsigned, unsigned)                      \
  X(cuUserObjectRetain, CUuserObject, unsigned)                                                    \
  X(cuUserObjectRelease, CUuserObject, unsigned)                                                   \
  X(cuGraphRetainUserObject, CUgraph, CUuserObject, unsigned, unsigned)                            \
  X(cuModuleLoadData, CUmodule *, const void *)                                                    \
  X(cuModuleLoadDataEx, CUmodule *, const void *, unsigned, int *, void **)                        \
  X(cuModuleUnload, CUmodule)                                                                      \
  X(cuModuleGetFunction, CUfunction *, CUmodule, const char *)                                     \
  X(cuFuncGetAttribute, int *, int, CUfunction)                                                    \
  X(cuFuncSetAttribute, CUfunction, int, int)                                                      \
  X(cuLaunchKernel, CUfunction, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned,        \
    unsigned, CUstream, void **, void **)                                                          \
  X(cuLaunchKernelEx, const CUlaunchConfig *, CUfunction, void **, void **)

/* Green contexts, from CUDA 12.4 and 12.5. An older driver lacks these. */
#define GREEN_CALLS(X)                                                                             \
  X(cuDeviceGetDevResource, CUdevice, CUdevResource *, int)                                        \
  X(cuDevResourceGenerateDesc, CUdevResourceDesc *, CUdevResource *, unsigned)                     \
  X(cuGreenCtxCreate, CUgreenCtx *, CUdevResourceDesc, CUdevice, unsigned)                         \
  X(cuGreenCtxDestroy, CUgreenCtx)                                                                 \
  X(cuCtxFromGreenCtx, CUcontext *, CUgreenCtx)                                                    \
  X(cuGreenCtxStreamCreate, CUstream *, CUgreenCtx, unsigned, int)                                 \
  X(cuStreamGetGreenCtx, CUstream, CUgreenCtx *)

#endif
