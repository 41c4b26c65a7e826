/*
 * collrs for C++11: handles that free themselves, types deduced from pointers, and exceptions.
 *
 * Each method is the call of the same name in collrs.h, which documents it. For the calls that are
 * not here, write collrs::check(collrsX(..., comm.get())).
 */
#ifndef COLLRS_HPP
#define COLLRS_HPP

#include "collrs.h"

#include <complex>
#include <cstddef>
#include <memory>
#include <stdexcept>
#include <thread>
#include <type_traits>
#include <vector>

namespace collrs {

/** A failed call. `what()` names the cause. */
class Error : public std::runtime_error {
public:
  /** Takes its text from `collrsGetLastError`. */
  explicit Error(collrsResult_t code)
      : std::runtime_error(collrsGetLastError(nullptr)), code_(code) {}
  /** The call's result code. */
  collrsResult_t code() const noexcept { return code_; }

private:
  collrsResult_t code_;
};

/** Throws unless `result` is success (true), or work that is in progress (false). */
inline bool check(collrsResult_t result) {
  if (result != collrsSuccess && result != collrsInProgress) throw Error(result);
  return result == collrsSuccess;
}

/**
 * Derive a specialisation of `DataType` from this, for a type of your own:
 * `template <> struct collrs::DataType<half> : collrs::Is<collrsFloat16> {};`
 */
template <collrsDataType_t Code> using Is = std::integral_constant<collrsDataType_t, Code>;

/** The element type of `T`, as `DataType<T>::value`. Other types do not compile. */
template <class T, class = void> struct DataType {};
template <> struct DataType<bool> : Is<collrsBool> {};
template <> struct DataType<float> : Is<collrsFloat32> {};
template <> struct DataType<double> : Is<collrsFloat64> {};
template <> struct DataType<std::complex<float>> : Is<collrsComplex64> {};
template <> struct DataType<std::complex<double>> : Is<collrsComplex128> {};
#ifdef __cpp_lib_byte
template <> struct DataType<std::byte> : Is<collrsUint8> {};
#endif
template <class T>
struct DataType<T, typename std::enable_if<std::is_integral<T>::value && sizeof(T) <= 8>::type>
    : Is<sizeof(T) == 1   ? (std::is_signed<T>::value ? collrsInt8 : collrsUint8)
         : sizeof(T) == 2 ? (std::is_signed<T>::value ? collrsInt16 : collrsUint16)
         : sizeof(T) == 4 ? (std::is_signed<T>::value ? collrsInt32 : collrsUint32)
                          : (std::is_signed<T>::value ? collrsInt64 : collrsUint64)> {};

namespace detail {
/** A buffer that only the root needs takes no part in deduction, so that it can be `nullptr`. */
template <class T> using Optional = typename std::remove_cv<T>::type *;
template <class T> using OptionalInput = const typename std::remove_cv<T>::type *;

/** How many `group` and `start` calls this thread is in. */
inline int &depth() {
  static thread_local int depth = 0;
  return depth;
}

struct Destroy {
  void operator()(collrsComm_t comm) const noexcept {
    // Only an abort frees a communicator whose init is in progress.
    if (collrsCommDestroy(comm) != collrsSuccess) collrsCommAbort(comm);
  }
};
struct Free {
  void operator()(collrsRequest_t request) const noexcept {
    collrsRequestWait(request, -1);
    collrsRequestFree(request);
  }
};
} // namespace detail

/** Makes the id for one new communicator. */
inline collrsUniqueId uniqueId() {
  collrsUniqueId id;
  check(collrsGetUniqueId(&id));
  return id;
}

/** Owns an operator that was made for a communicator, and converts to it. */
class Operator {
public:
  /** Takes over `op`, which was made for `comm`. */
  Operator(collrsRedOp_t op, collrsComm_t comm) noexcept : op_(op), comm_(comm) {}
  Operator(Operator &&other) noexcept : op_(other.op_), comm_(other.comm_) {
    other.comm_ = nullptr;
  }
  Operator &operator=(Operator other) noexcept {
    std::swap(op_, other.op_);
    std::swap(comm_, other.comm_);
    return *this;
  }
  ~Operator() {
    if (comm_) collrsRedOpDestroy(op_, comm_);
  }
  operator collrsRedOp_t() const noexcept { return op_; }

private:
  collrsRedOp_t op_;
  collrsComm_t comm_;
};

/** Owns one rank's handle on a communicator. It can be moved, but not copied. */
class Communicator {
public:
  /** Takes over `comm`. With none, the communicator is empty. */
  explicit Communicator(collrsComm_t comm = nullptr) noexcept : comm_(comm) {}

  /** Joins the communicator `id` as `rank` of `size`. */
  Communicator(int size, const collrsUniqueId &id, int rank, const collrsConfig_t *config = nullptr) {
    collrsComm_t comm;
    check(collrsCommInitRankConfig(&comm, size, id, rank, config));
    comm_.reset(comm);
  }

  /** Joins the job that launched this process. */
  static Communicator fromEnv() {
    collrsComm_t comm;
    check(collrsCommInitFromEnv(&comm));
    return Communicator(comm);
  }

  /** Makes all `size` ranks in this process. */
  static std::vector<Communicator> initAll(int size) {
    std::vector<collrsComm_t> handles(size > 0 ? size : 1);
    std::vector<Communicator> comms;
    comms.reserve(handles.size());
    check(collrsCommInitAll(handles.data(), size, nullptr));
    for (collrsComm_t handle : handles) comms.emplace_back(handle);
    return comms;
  }

  /** The C handle, which stays this object's. */
  collrsComm_t get() const noexcept { return comm_.get(); }
  /** Gives up the C handle. */
  collrsComm_t release() noexcept { return comm_.release(); }
  /** Whether there is a handle. */
  explicit operator bool() const noexcept { return get() != nullptr; }

  int rank() const { return ask(collrsCommUserRank); }
  int size() const { return ask(collrsCommCount); }

  /** False while a non-blocking init is in progress. Throws if the communicator has failed. */
  bool ready() const {
    collrsResult_t state;
    check(collrsCommGetAsyncError(get(), &state));
    return check(state);
  }

  /** Stops and frees the communicator. Another thread may be blocked in a call on it. */
  void abort() const noexcept { collrsCommAbort(get()); }

  /** Empty for `COLLRS_SPLIT_NOCOLOR`. It waits for the outcome, so it throws in a group. */
  Communicator split(int color, int key = 0, const collrsConfig_t *config = nullptr) const {
    if (detail::depth() > 0) throw std::logic_error("collrs: use collrsCommSplit in a group");
    collrsComm_t child;
    if (!check(collrsCommSplit(get(), color, key, &child, config)))
      while (!ready()) std::this_thread::yield();
    return Communicator(child);
  }

  /** The ranks along `axes` of a grid. Like `split`, it waits, and throws in a group. */
  Communicator splitMesh(const std::vector<int> &shape, const std::vector<int> &axes,
                         const collrsConfig_t *config = nullptr) const {
    if (detail::depth() > 0) throw std::logic_error("collrs: use collrsCommSplitMesh in a group");
    collrsComm_t child;
    if (!check(collrsCommSplitMesh(get(), static_cast<int>(shape.size()), shape.data(),
                                   static_cast<int>(axes.size()), axes.data(), &child, config)))
      while (!ready()) std::this_thread::yield();
    return Communicator(child);
  }

  /** The sum, with this rank's values first multiplied by `scalar`. */
  template <class T> Operator preMulSum(T scalar) const {
    collrsRedOp_t op;
    check(collrsRedOpCreatePreMulSum(&op, &scalar, DataType<T>::value, collrsScalarHostImmediate,
                                     get()));
    return Operator(op, get());
  }

  template <class T>
  void allReduce(const T *send, T *recv, size_t count, collrsRedOp_t op = collrsSum) const {
    check(collrsAllReduce(send, recv, count, DataType<T>::value, op, get(), nullptr));
  }
  template <class T>
  void broadcast(detail::OptionalInput<T> send, T *recv, size_t count, int root) const {
    check(collrsBroadcast(send, recv, count, DataType<T>::value, root, get(), nullptr));
  }
  template <class T> void broadcast(T *buffer, size_t count, int root) const {
    broadcast(buffer, buffer, count, root);
  }
  template <class T>
  void reduce(const T *send, detail::Optional<T> recv, size_t count, collrsRedOp_t op,
              int root) const {
    check(collrsReduce(send, recv, count, DataType<T>::value, op, root, get(), nullptr));
  }
  template <class T> void allGather(const T *send, T *recv, size_t count) const {
    check(collrsAllGather(send, recv, count, DataType<T>::value, get(), nullptr));
  }
  template <class T>
  void reduceScatter(const T *send, T *recv, size_t count, collrsRedOp_t op = collrsSum) const {
    check(collrsReduceScatter(send, recv, count, DataType<T>::value, op, get(), nullptr));
  }
  template <class T> void allToAll(const T *send, T *recv, size_t count) const {
    check(collrsAlltoAll(send, recv, count, DataType<T>::value, get(), nullptr));
  }
  template <class T>
  void gather(const T *send, detail::Optional<T> recv, size_t count, int root) const {
    check(collrsGather(send, recv, count, DataType<T>::value, root, get(), nullptr));
  }
  template <class T>
  void scatter(detail::OptionalInput<T> send, T *recv, size_t count, int root) const {
    check(collrsScatter(send, recv, count, DataType<T>::value, root, get(), nullptr));
  }
  void barrier() const { check(collrsBarrier(get(), nullptr)); }

  template <class T> void send(const T *data, size_t count, int peer, int tag = 0) const {
    check(collrsSendTagged(data, count, DataType<T>::value, peer, tag, get(), nullptr));
  }
  /** `peer` may be `COLLRS_ANY_SOURCE`. Unless it is null, `source` gets the sender. */
  template <class T>
  void recv(T *data, size_t count, int peer, int tag = 0, int *source = nullptr) const {
    check(collrsRecvTagged(data, count, DataType<T>::value, peer, tag, source, get(), nullptr));
  }

private:
  int ask(collrsResult_t (*query)(collrsComm_t, int *)) const {
    int answer;
    check(query(get(), &answer));
    return answer;
  }

  std::unique_ptr<collrsComm, detail::Destroy> comm_;
};

/** Owns calls that run in the background. Its destructor waits for them. */
class Request {
public:
  /** Takes over `request`. */
  explicit Request(collrsRequest_t request) noexcept : request_(request) {}
  /** The C handle, which stays this object's. */
  collrsRequest_t get() const noexcept { return request_.get(); }
  /** Whether the calls are complete. Throws if they failed. */
  bool test() const { return check(collrsRequestTest(get())); }
  /** Waits until they are. */
  void wait() const { check(collrsRequestWait(get(), -1)); }

private:
  std::unique_ptr<std::remove_pointer<collrsRequest_t>::type, detail::Free> request_;
};

namespace detail {
/** Opens a group and runs `calls`. After an exception the group is closed, and none has run. */
template <class Calls> void queue(Calls &calls) {
  check(collrsGroupStart());
  depth()++;
  try {
    calls();
    depth()--;
  } catch (...) {
    depth()--;
    // A refused call cancels its group.
    collrsBarrier(nullptr, nullptr);
    collrsGroupEnd();
    throw;
  }
}
} // namespace detail

/** Makes the calls of `calls()` together. If it throws, none of them runs. */
template <class Calls> void group(Calls &&calls) {
  detail::queue(calls);
  check(collrsGroupEnd());
}

/** Starts the calls of `calls()` together. Their buffers must last until the request is complete. */
template <class Calls> Request start(Calls &&calls) {
  collrsRequest_t request;
  detail::queue(calls);
  check(collrsGroupEndAsync(&request));
  return Request(request);
}

} // namespace collrs
#endif
