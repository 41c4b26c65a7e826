// c++ sum.cpp $(pkg-config --cflags --libs collrs) && collrs run -n 4 -- ./a.out
#include <collrs.hpp>
#include <cstdio>

int main() try {
  auto comm = collrs::Communicator::fromEnv();
  double value = comm.rank() + 1;
  comm.allReduce(&value, &value, 1);
  std::printf("rank %d: %g\n", comm.rank(), value);
} catch (const collrs::Error &error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}
