#include "check.h"
#include <collrs.hpp>

int main() {
  auto comm = collrs::Communicator::fromEnv();
  const int rank = comm.rank();
  std::complex<double> value(rank, 1);
  comm.allReduce(&value, &value, 1);
  CHECK(value == std::complex<double>(3, 3));

  float scaled = 2;
  comm.allReduce(&scaled, &scaled, 1, comm.preMulSum(float(rank)));
  CHECK(scaled == 6);

  std::vector<int> ranks(RANKS);
  collrs::start([&] { comm.allGather(&rank, ranks.data(), 1); }).wait();
  CHECK((ranks == std::vector<int>{0, 1, 2}));
  CHECK(comm.split(rank % 2).size() == 2 - rank % 2);
  try {
    comm.broadcast(&scaled, 1, RANKS);
  } catch (const collrs::Error &) {
    puts("done");
  }
}
