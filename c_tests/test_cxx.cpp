// The header and the library from C++.
#include "harness.h"

#include <complex>
#include <memory>
#include <numeric>
#include <thread>
#include <vector>

namespace {

struct Destroy {
  void operator()(collrsComm_t comm) const { OK(collrsCommDestroy(comm)); }
};
using Communicator = std::unique_ptr<collrsComm, Destroy>;

Communicator join(const collrsUniqueId &id, int rank, int size) {
  collrsConfig_t config = COLLRS_CONFIG_INITIALIZER;
  config.commName = "c++";
  collrsComm_t comm = COLLRS_COMM_NULL;
  OK(collrsCommInitRankConfig(&comm, size, id, rank, &config));
  return Communicator(comm);
}

template <typename Real> void multiply(collrsComm_t comm, int rank, collrsDataType_t type) {
  std::vector<std::complex<Real>> values(1000, {Real(rank + 1), 1});
  OK(collrsAllReduce(values.data(), values.data(), values.size(), type, collrsProd, comm, nullptr));
  // (1 + i)(2 + i)(3 + i)
  for (auto value : values) CHECK(value == std::complex<Real>(0, 10));
}

} // namespace

TEST(cxx_complex_numbers_across_processes) {
  run_processes(3, [](int rank, int size) {
    Communicator comm = join(share_id(rank), rank, size);
    multiply<float>(comm.get(), rank, collrsComplex64);
    multiply<double>(comm.get(), rank, collrsComplex128);
  });
}

TEST(cxx_threads_gather_vectors) {
  constexpr int SIZE = 4, COUNT = 50000;
  collrsUniqueId id;
  OK(collrsGetUniqueId(&id));
  std::vector<std::thread> threads;
  for (int rank = 0; rank < SIZE; rank++)
    threads.emplace_back([&id, rank] {
      Communicator comm = join(id, rank, SIZE);
      std::vector<double> own(COUNT), all(SIZE * COUNT), expected(SIZE * COUNT);
      std::iota(own.begin(), own.end(), rank * COUNT);
      std::iota(expected.begin(), expected.end(), 0);
      OK(collrsAllGather(own.data(), all.data(), COUNT, collrsDouble, comm.get(), nullptr));
      CHECK(all == expected);
    });
  for (auto &thread : threads) thread.join();
}
