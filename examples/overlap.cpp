// Averages each layer's gradients in the background, while the next layer's are computed.
// Run it as `collrs run -n 2 -- ./overlap`. It gains most where cores are to spare, or the network
// is slow.
#include <collrs.h>

#include <chrono>
#include <cmath>
#include <cstdio>
#include <cstdlib>
#include <vector>

using Layers = std::vector<std::vector<float>>;

static void check(collrsResult_t result) {
  if (result == collrsSuccess) return;
  std::fprintf(stderr, "%s: %s\n", collrsGetErrorString(result), collrsGetLastError(nullptr));
  std::exit(1);
}

static void compute(std::vector<float> &gradients, int seed) {
  for (size_t i = 0; i < gradients.size(); i++) gradients[i] = std::sqrt(float(i + seed));
}

// Returns the milliseconds that the step took.
static double step(Layers &layers, collrsComm_t comm, int rank, bool overlap) {
  check(collrsBarrier(comm, nullptr));
  const auto start = std::chrono::steady_clock::now();
  std::vector<collrsRequest_t> requests;
  for (auto &layer : layers) {
    compute(layer, rank + 10 * int(&layer - layers.data()));
    check(collrsGroupStart());
    check(collrsAllReduce(layer.data(), layer.data(), layer.size(), collrsFloat32, collrsAvg, comm,
                          nullptr));
    check(overlap ? collrsGroupEndAsync(&requests.emplace_back()) : collrsGroupEnd());
  }
  for (collrsRequest_t request : requests) {
    check(collrsRequestWait(request, -1));
    check(collrsRequestFree(request));
  }
  const auto time = std::chrono::steady_clock::now() - start;
  return std::chrono::duration<double, std::milli>(time).count();
}

int main() {
  collrsComm_t comm;
  int rank;
  check(collrsCommInitFromEnv(&comm));
  check(collrsCommUserRank(comm, &rank));

  Layers in_turn(8, std::vector<float>(1 << 20)), overlapped = in_turn;
  step(in_turn, comm, rank, true); // Connects the ranks, and starts the progress thread.
  const double in_turn_ms = step(in_turn, comm, rank, false);
  const double overlapped_ms = step(overlapped, comm, rank, true);
  check(collrsCommDestroy(comm));

  const bool same = in_turn == overlapped;
  std::printf("rank %d: %.1f ms in turn, %.1f ms overlapped, with %s results\n", rank, in_turn_ms,
              overlapped_ms, same ? "the same" : "different");
  return same ? 0 : 1;
}
