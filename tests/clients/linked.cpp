// An NCCL program that knows nothing of collrs. Its ranks share the id through the file argv[1].
// With a second argument, the last rank dies, and the others only report what they see.
#include <nccl.h>

#include <csignal>
#include <cstdio>
#include <cstdlib>
#include <fstream>
#include <string>
#include <unistd.h>
#include <vector>

static int failure = 1;

#define EXPECT(condition)                                                                          \
  if (!(condition)) {                                                                              \
    std::fprintf(stderr, "line %d: %s: %s\n", __LINE__, #condition, ncclGetLastError(nullptr));    \
    std::exit(failure);                                                                            \
  }
#define OK(call) EXPECT((call) == ncclSuccess)

static ncclUniqueId share_id(const std::string &path, int rank) {
  ncclUniqueId id;
  if (rank == 0) {
    OK(ncclGetUniqueId(&id));
    std::ofstream(path).write(id.internal, sizeof id);
  }
  while (!std::ifstream(path).read(id.internal, sizeof id)) usleep(1000);
  return id;
}

static void settle(ncclComm_t comm) {
  ncclResult_t state = ncclInProgress;
  while (state == ncclInProgress && usleep(1000) == 0) OK(ncclCommGetAsyncError(comm, &state));
  OK(state);
}

int main(int argc, char **argv) {
  const int rank = std::atoi(std::getenv("COLLRS_RANK"));
  const int size = std::atoi(std::getenv("COLLRS_WORLD_SIZE")), total = size * (size + 1) / 2;
  if (argc > 2) failure = 0;
  ncclUniqueId id = share_id(argv[1], rank);
  ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
  config.blocking = 0, config.maxCTAs = 8;
  ncclComm_t comm, reversed;
  OK(ncclGroupStart());
  OK(ncclCommInitRankScalable(&comm, size, rank, 1, &id, &config));
  EXPECT(ncclGroupEnd() == ncclInProgress);
  settle(comm);

  const size_t count = 100000;
  void *memory, *registration;
  OK(ncclMemAlloc(&memory, count * sizeof(float)));
  OK(ncclCommRegister(comm, memory, count * sizeof(float), &registration));
  float *data = static_cast<float *>(memory);
  for (size_t i = 0; i < count; i++) data[i] = (rank + 1) * i;
  OK(ncclAllReduce(data, data, count, ncclFloat, ncclSum, comm, nullptr));
  for (size_t i = 0; i < count; i++) EXPECT(data[i] == total * i);
  OK(ncclCommDeregister(comm, registration));
  OK(ncclMemFree(memory));

  int next = (rank + 1) % size, last = (rank + size - 1) % size, value;
  OK(ncclGroupStart());
  OK(ncclSend(&rank, 1, ncclInt, next, comm, nullptr));
  OK(ncclRecv(&value, 1, ncclInt, last, comm, nullptr));
  OK(ncclGroupEnd());
  EXPECT(value == last);

  ncclRedOp_t scaled;
  int one = 1, factor = rank + 1;
  OK(ncclRedOpCreatePreMulSum(&scaled, &factor, ncclInt, ncclScalarHostImmediate, comm));
  OK(ncclReduce(&one, &value, 1, ncclInt, scaled, 1, comm, nullptr));
  EXPECT(value == (rank == 1 ? total : last));
  OK(ncclRedOpDestroy(scaled, comm));

  EXPECT(ncclCommSplit(comm, 0, -rank, &reversed, nullptr) == ncclInProgress);
  settle(comm);
  std::vector<int> ranks(size);
  ncclCollConfig_t options = NCCL_COLLCONFIG_INITIALIZER;
  options.algSelection = "ring";
  OK(ncclAllGatherConfig(&rank, ranks.data(), 1, ncclInt, reversed, nullptr, &options));
  for (int i = 0; i < size; i++) EXPECT(ranks[i] == size - 1 - i);
  OK(ncclCommDestroy(reversed));

  if (argc > 2 && rank == size - 1) std::raise(SIGKILL);
  OK(ncclAlltoAll(std::vector<int>(size, rank).data(), ranks.data(), 1, ncclInt, comm, nullptr));
  for (int i = 0; i < size; i++) EXPECT(ranks[i] == i);
  OK(ncclCommFinalize(comm));
  OK(ncclCommDestroy(comm));
  std::puts("correct");
}
