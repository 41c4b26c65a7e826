// Averages a vector across ranks. Run it as `collrs run -n 4 -- ./allreduce`, or alone as one rank.
#include <collrs.h>

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <vector>

static void check(collrsResult_t result) {
  if (result == collrsSuccess) return;
  std::fprintf(stderr, "%s: %s\n", collrsGetErrorString(result), collrsGetLastError(nullptr));
  std::exit(1);
}

int main() {
  collrsComm_t comm;
  int rank, size;
  check(collrsCommInitFromEnv(&comm));
  check(collrsCommUserRank(comm, &rank));
  check(collrsCommCount(comm, &size));

  std::vector<float> values(1 << 20, static_cast<float>(rank + 1));
  check(collrsAllReduce(values.data(), values.data(), values.size(), collrsFloat32, collrsAvg, comm,
                        nullptr));
  check(collrsCommDestroy(comm));

  const float expected = (size + 1) / 2.0f;
  const bool right =
      std::all_of(values.begin(), values.end(), [&](float x) { return x == expected; });
  std::printf("rank %d of %d: the average of 1..%d is %g%s\n", rank, size, size, values[0],
              right ? "" : ", which is wrong");
  return right ? 0 : 1;
}
