// The calls of collrs.h that the grid makes, over oneCCL on host buffers. MPI starts the job. When a call
// fails, oneCCL's exception ends the process.
#include <collrs.h>
#include <mpi.h>

#include <oneapi/ccl.hpp>
#include <stdexcept>
#include <string>

struct collrsComm {
  ccl::communicator ccl;
};

static ccl::datatype type_of(collrsDataType_t type) {
  if (type != collrsFloat32 && type != collrsFloat64) throw std::invalid_argument("this type");
  return type == collrsFloat32 ? ccl::datatype::float32 : ccl::datatype::float64;
}

static ccl::reduction op_of(collrsRedOp_t op) {
  if (op == collrsSum) return ccl::reduction::sum;
  if (op != collrsMax && op != collrsMin) throw std::invalid_argument("this operator");
  return op == collrsMax ? ccl::reduction::max : ccl::reduction::min;
}

static collrsResult_t finish(ccl::event event) {
  event.wait();
  return collrsSuccess;
}

extern "C" {

const char *adapterDescription() {
  static const auto version = ccl::get_library_version();
  static const auto text = "oneCCL " + std::to_string(version.major) + "." + std::to_string(version.minor);
  return text.c_str();
}

const char *collrsGetErrorString(collrsResult_t) { return "the adapter lacks this call"; }

const char *collrsGetLastError(collrsComm_t) { return ""; }

collrsResult_t collrsGetVersion(int *version) { return *version = 0, collrsSuccess; }

collrsResult_t collrsCommInitFromEnv(collrsComm_t *comm) {
  int rank, size, level;
  ccl::init();
  MPI_Init_thread(nullptr, nullptr, MPI_THREAD_MULTIPLE, &level);
  MPI_Comm_rank(MPI_COMM_WORLD, &rank);
  MPI_Comm_size(MPI_COMM_WORLD, &size);
  ccl::shared_ptr_class<ccl::kvs> store;
  ccl::kvs::address_type address;
  if (rank == 0) address = (store = ccl::create_main_kvs())->get_address();
  MPI_Bcast(address.data(), address.size(), MPI_BYTE, 0, MPI_COMM_WORLD);
  if (rank != 0) store = ccl::create_kvs(address);
  *comm = new collrsComm{ccl::create_communicator(size, rank, store)};
  return collrsSuccess;
}

collrsResult_t collrsCommDestroy(collrsComm_t comm) {
  delete comm;
  MPI_Finalize();
  return collrsSuccess;
}

collrsResult_t collrsCommUserRank(collrsComm_t comm, int *rank) {
  return *rank = comm->ccl.rank(), collrsSuccess;
}

collrsResult_t collrsCommCount(collrsComm_t comm, int *count) {
  return *count = comm->ccl.size(), collrsSuccess;
}

collrsResult_t collrsGroupStart() { return collrsInvalidUsage; }

collrsResult_t collrsGroupEnd() { return collrsInvalidUsage; }

collrsResult_t collrsSend(const void *, size_t, collrsDataType_t, int, collrsComm_t, collrsStream_t) {
  return collrsInvalidUsage;
}

collrsResult_t collrsRecv(void *, size_t, collrsDataType_t, int, collrsComm_t, collrsStream_t) {
  return collrsInvalidUsage;
}

collrsResult_t collrsAllReduce(const void *in, void *out, size_t count, collrsDataType_t type,
                               collrsRedOp_t op, collrsComm_t comm, collrsStream_t) {
  return finish(ccl::allreduce(in, out, count, type_of(type), op_of(op), comm->ccl));
}

collrsResult_t collrsBroadcast(const void *in, void *out, size_t count, collrsDataType_t type,
                               int root, collrsComm_t comm, collrsStream_t) {
  if (in != out) return collrsInvalidUsage;
  return finish(ccl::broadcast(out, count, type_of(type), root, comm->ccl));
}

collrsResult_t collrsReduce(const void *in, void *out, size_t count, collrsDataType_t type,
                            collrsRedOp_t op, int root, collrsComm_t comm, collrsStream_t) {
  return finish(ccl::reduce(in, out, count, type_of(type), op_of(op), root, comm->ccl));
}

collrsResult_t collrsAllGather(const void *in, void *out, size_t count, collrsDataType_t type,
                               collrsComm_t comm, collrsStream_t) {
  return finish(ccl::allgather(in, out, count, type_of(type), comm->ccl));
}

collrsResult_t collrsReduceScatter(const void *in, void *out, size_t count, collrsDataType_t type,
                                   collrsRedOp_t op, collrsComm_t comm, collrsStream_t) {
  return finish(ccl::reduce_scatter(in, out, count, type_of(type), op_of(op), comm->ccl));
}

collrsResult_t collrsAlltoAll(const void *in, void *out, size_t count, collrsDataType_t type,
                              collrsComm_t comm, collrsStream_t) {
  return finish(ccl::alltoall(in, out, count, type_of(type), comm->ccl));
}

collrsResult_t collrsBarrier(collrsComm_t comm, collrsStream_t) {
  return finish(ccl::barrier(comm->ccl));
}
}
