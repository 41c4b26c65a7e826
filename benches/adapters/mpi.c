/* The calls of collrs.h that `collrs timer` makes, over any MPI. Each becomes what an MPI program
 * would call in its place. MPI's default error handler ends the job when a call fails. */
#include <collrs.h>
#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#pragma GCC diagnostic ignored "-Wunused-parameter"

enum { MOST_IN_GROUP = 256 };

struct collrsComm {
  MPI_Comm mpi;
  int rank, size;
};

struct collrsRequest {
  int count;
  MPI_Request all[];
};

/* The open group. Its messages have started. Its allreduces wait for its end, which says whether
 * they block. */
static struct {
  int is_open, started, deferred;
  MPI_Request requests[MOST_IN_GROUP];
  struct allreduce {
    const void *in;
    void *out;
    int count;
    MPI_Datatype type;
    MPI_Op op;
    MPI_Comm comm;
  } allreduces[MOST_IN_GROUP];
} group;

static MPI_Status statuses[MOST_IN_GROUP];

static _Noreturn void refuse(const char *what) {
  fprintf(stderr, "the MPI adapter does not support %s\n", what);
  exit(1);
}

static MPI_Datatype type_of(collrsDataType_t type) {
  if (type != collrsFloat32 && type != collrsFloat64) refuse("this type");
  return type == collrsFloat32 ? MPI_FLOAT : MPI_DOUBLE;
}

static MPI_Op op_of(collrsRedOp_t op) {
  if (op != collrsSum && op != collrsMax && op != collrsMin) refuse("this operator");
  return op == collrsSum ? MPI_SUM : op == collrsMax ? MPI_MAX : MPI_MIN;
}

static collrsResult_t done(int code) { return code ? collrsSystemError : collrsSuccess; }

static void need_room(void) {
  if (group.started + group.deferred == MOST_IN_GROUP) refuse("a group of this size");
}

static MPI_Request *next_request(void) {
  need_room();
  return &group.requests[group.started++];
}

static collrsComm_t wrap(MPI_Comm mpi) {
  collrsComm_t comm = malloc(sizeof *comm);
  if (!comm) abort();
  comm->mpi = mpi;
  MPI_Comm_rank(mpi, &comm->rank);
  MPI_Comm_size(mpi, &comm->size);
  return comm;
}

const char *adapterDescription(void) {
  static char text[MPI_MAX_LIBRARY_VERSION_STRING];
  int length;
  MPI_Get_library_version(text, &length);
  text[strcspn(text, ",\n")] = 0;
  return text;
}

const char *collrsGetErrorString(collrsResult_t result) { return "an MPI call failed"; }

const char *collrsGetLastError(collrsComm_t comm) { return ""; }

collrsResult_t collrsGetVersion(int *version) { return done(*version = 0); }

collrsResult_t collrsCommInitFromEnv(collrsComm_t *comm) {
  int code = MPI_Init(NULL, NULL);
  *comm = wrap(MPI_COMM_WORLD);
  return done(code);
}

collrsResult_t collrsCommSplit(collrsComm_t comm, int color, int key, collrsComm_t *child,
                               const collrsConfig_t *config) {
  MPI_Comm mpi;
  int code = MPI_Comm_split(comm->mpi, color, key, &mpi);
  *child = wrap(mpi);
  return done(code);
}

collrsResult_t collrsCommDestroy(collrsComm_t comm) {
  int code = comm->mpi == MPI_COMM_WORLD ? MPI_Finalize() : MPI_Comm_free(&comm->mpi);
  free(comm);
  return done(code);
}

collrsResult_t collrsCommUserRank(collrsComm_t comm, int *rank) {
  return done(MPI_Comm_rank(comm->mpi, rank));
}

collrsResult_t collrsCommCount(collrsComm_t comm, int *count) {
  return done(MPI_Comm_size(comm->mpi, count));
}

collrsResult_t collrsMemAllocHost(void **memory, size_t size) {
  return done(MPI_Alloc_mem((MPI_Aint)size, MPI_INFO_NULL, memory));
}

collrsResult_t collrsGroupStart(void) {
  group.is_open = 1;
  return collrsSuccess;
}

collrsResult_t collrsGroupEnd(void) {
  for (struct allreduce *a = group.allreduces; a < group.allreduces + group.deferred; a++)
    MPI_Allreduce(a->in, a->out, a->count, a->type, a->op, a->comm);
  int code = group.started ? MPI_Waitall(group.started, group.requests, statuses) : 0;
  group.is_open = group.started = group.deferred = 0;
  return done(code);
}

collrsResult_t collrsGroupEndAsync(collrsRequest_t *request) {
  for (struct allreduce *a = group.allreduces; a < group.allreduces + group.deferred; a++)
    MPI_Iallreduce(a->in, a->out, a->count, a->type, a->op, a->comm,
                   &group.requests[group.started++]);
  size_t bytes = group.started * sizeof(MPI_Request);
  if (!(*request = malloc(sizeof **request + bytes))) abort();
  (*request)->count = group.started;
  memcpy((*request)->all, group.requests, bytes);
  group.is_open = group.started = group.deferred = 0;
  return collrsSuccess;
}

collrsResult_t collrsRequestWait(collrsRequest_t request, double seconds) {
  return done(MPI_Waitall(request->count, request->all, statuses));
}

collrsResult_t collrsRequestFree(collrsRequest_t request) {
  free(request);
  return collrsSuccess;
}

collrsResult_t collrsSend(const void *in, size_t count, collrsDataType_t type, int peer,
                          collrsComm_t comm, collrsStream_t stream) {
  return done(group.is_open ? MPI_Isend(in, count, type_of(type), peer, 0, comm->mpi, next_request())
                            : MPI_Send(in, count, type_of(type), peer, 0, comm->mpi));
}

collrsResult_t collrsRecv(void *out, size_t count, collrsDataType_t type, int peer,
                          collrsComm_t comm, collrsStream_t stream) {
  return done(group.is_open
                  ? MPI_Irecv(out, count, type_of(type), peer, 0, comm->mpi, next_request())
                  : MPI_Recv(out, count, type_of(type), peer, 0, comm->mpi, MPI_STATUS_IGNORE));
}

collrsResult_t collrsAllReduce(const void *in, void *out, size_t count, collrsDataType_t type,
                               collrsRedOp_t op, collrsComm_t comm, collrsStream_t stream) {
  struct allreduce a = {in == out ? MPI_IN_PLACE : in, out, count, type_of(type), op_of(op), comm->mpi};
  if (!group.is_open) return done(MPI_Allreduce(a.in, out, a.count, a.type, a.op, a.comm));
  need_room();
  group.allreduces[group.deferred++] = a;
  return collrsSuccess;
}

collrsResult_t collrsBroadcast(const void *in, void *out, size_t count, collrsDataType_t type,
                               int root, collrsComm_t comm, collrsStream_t stream) {
  if (in != out) refuse("a broadcast with two buffers");
  return done(MPI_Bcast(out, count, type_of(type), root, comm->mpi));
}

collrsResult_t collrsReduce(const void *in, void *out, size_t count, collrsDataType_t type,
                            collrsRedOp_t op, int root, collrsComm_t comm, collrsStream_t stream) {
  return done(MPI_Reduce(in, out, count, type_of(type), op_of(op), root, comm->mpi));
}

collrsResult_t collrsAllGather(const void *in, void *out, size_t count, collrsDataType_t type,
                               collrsComm_t comm, collrsStream_t stream) {
  return done(MPI_Allgather(in, count, type_of(type), out, count, type_of(type), comm->mpi));
}

collrsResult_t collrsReduceScatter(const void *in, void *out, size_t count, collrsDataType_t type,
                                   collrsRedOp_t op, collrsComm_t comm, collrsStream_t stream) {
  return done(MPI_Reduce_scatter_block(in, out, count, type_of(type), op_of(op), comm->mpi));
}

collrsResult_t collrsAlltoAll(const void *in, void *out, size_t count, collrsDataType_t type,
                              collrsComm_t comm, collrsStream_t stream) {
  return done(MPI_Alltoall(in, count, type_of(type), out, count, type_of(type), comm->mpi));
}

collrsResult_t collrsGather(const void *in, void *out, size_t count, collrsDataType_t type, int root,
                            collrsComm_t comm, collrsStream_t stream) {
  return done(MPI_Gather(in, count, type_of(type), out, count, type_of(type), root, comm->mpi));
}

collrsResult_t collrsScatter(const void *in, void *out, size_t count, collrsDataType_t type,
                             int root, collrsComm_t comm, collrsStream_t stream) {
  return done(MPI_Scatter(in, count, type_of(type), out, count, type_of(type), root, comm->mpi));
}

collrsResult_t collrsBarrier(collrsComm_t comm, collrsStream_t stream) {
  return done(MPI_Barrier(comm->mpi));
}

/* Declares `name`, with a size for each rank as MPI takes it. */
#define AS_INTS(name, sizes) \
  int name[comm->size];      \
  for (int rank = 0; rank < comm->size; rank++) name[rank] = sizes[rank]

collrsResult_t collrsAllGatherV(const void *in, size_t count, void *out, const size_t *counts,
                                const size_t *offsets, collrsDataType_t type, collrsComm_t comm,
                                collrsStream_t stream) {
  AS_INTS(sizes, counts);
  AS_INTS(starts, offsets);
  return done(MPI_Allgatherv(in, count, type_of(type), out, sizes, starts, type_of(type), comm->mpi));
}

/* The blocks must lie end to end. */
collrsResult_t collrsReduceScatterV(const void *in, const size_t *counts, const size_t *offsets,
                                    void *out, size_t count, collrsDataType_t type, collrsRedOp_t op,
                                    collrsComm_t comm, collrsStream_t stream) {
  AS_INTS(sizes, counts);
  return done(MPI_Reduce_scatter(in, out, sizes, type_of(type), op_of(op), comm->mpi));
}

collrsResult_t collrsAlltoAllV(const void *in, const size_t *in_counts, const size_t *in_offsets,
                               void *out, const size_t *out_counts, const size_t *out_offsets,
                               collrsDataType_t type, collrsComm_t comm, collrsStream_t stream) {
  AS_INTS(sent, in_counts);
  AS_INTS(from, in_offsets);
  AS_INTS(received, out_counts);
  AS_INTS(to, out_offsets);
  return done(MPI_Alltoallv(in, sent, from, type_of(type), out, received, to, type_of(type), comm->mpi));
}
