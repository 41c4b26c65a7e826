// Fits a line by data-parallel gradient descent, and keeps going when a rank is killed and another
// takes its place. Run it as `./elastic`: it starts its own four processes, and kills rank 0.
#include <collrs.h>

#include <cmath>
#include <csignal>
#include <cstdio>
#include <cstdlib>
#include <sys/wait.h>
#include <unistd.h>

constexpr int kRanks = 4, kSamples = 64, kSteps = 300, kFatalStep = 100, kRejoinStep = 200;

struct Model {
  int step = 0;
  double slope = 0, offset = 0;
};

static void check(collrsResult_t result) {
  if (result == collrsSuccess) return;
  std::fprintf(stderr, "%s: %s\n", collrsGetErrorString(result), collrsGetLastError(nullptr));
  std::exit(1);
}

// Stands in for whatever a real job hands its ids out by.
struct Mailbox {
  int ends[2];
  Mailbox() {
    if (pipe(ends) != 0) std::exit(1);
  }
  void post(const collrsUniqueId &id) const {
    if (write(ends[1], &id, sizeof id) != sizeof id) std::exit(1);
  }
  collrsUniqueId take() const {
    collrsUniqueId id;
    if (read(ends[0], &id, sizeof id) != sizeof id) std::exit(1);
    return id;
  }
};

class Trainer {
public:
  explicit Trainer(collrsComm_t first) { move_to(first); }
  ~Trainer() { collrsCommDestroy(comm); }

  // True if the model has found the line.
  bool train(const Mailbox &spares, bool is_doomed) {
    while (model.step < kSteps) {
      if (is_doomed && model.step == kFatalStep) raise(SIGKILL);
      const bool wants_spare = in_step && size < kRanks && model.step == kRejoinStep;
      if ((!in_step ? share_model() : wants_spare ? grow(spares) : descend()) != collrsSuccess)
        recover();
    }
    std::printf("rank %d of %d: y = %.3f x + %.3f\n", rank, size, model.slope, model.offset);
    return size == kRanks && std::abs(model.slope - 3) + std::abs(model.offset - 1) < 1e-6;
  }

private:
  collrsComm_t comm = nullptr;
  int rank = 0, size = 0;
  Model model;
  // Whether all ranks are known to hold the same model.
  bool in_step = false;

  void move_to(collrsComm_t next) {
    check(collrsCommDestroy(comm));
    comm = next;
    in_step = false;
    check(collrsCommUserRank(comm, &rank));
    check(collrsCommCount(comm, &size));
  }

  // A step may have succeeded on some ranks only, and a newcomer has no model. Rank 0 is always the
  // oldest, so all take its model.
  collrsResult_t share_model() {
    Model shared = model;
    const collrsResult_t result =
        collrsBcast(&shared, sizeof shared, collrsUint8, 0, comm, nullptr);
    in_step = result == collrsSuccess;
    if (in_step) model = shared;
    return result;
  }

  // The samples lie on y = 3x + 1, and are dealt out among the ranks that there are now.
  collrsResult_t descend() {
    double gradient[2] = {0, 0};
    for (int sample = rank; sample < kSamples; sample += size) {
      const double x = 2.0 * sample / kSamples - 1;
      const double error = model.slope * x + model.offset - (3 * x + 1);
      gradient[0] += error * x / kSamples;
      gradient[1] += error / kSamples;
    }
    const collrsResult_t result =
        collrsAllReduce(gradient, gradient, 2, collrsFloat64, collrsSum, comm, nullptr);
    if (result == collrsSuccess)
      model = {model.step + 1, model.slope - gradient[0] / 2, model.offset - gradient[1] / 2};
    return result;
  }

  void recover() {
    collrsComm_t next;
    unsigned long long completed;
    check(collrsCommRecover(comm, &next, nullptr, nullptr, &completed));
    move_to(next);
    if (rank == 0)
      std::printf("step %d: %d ranks go on; all had completed call %llu\n", model.step, size,
                  completed);
  }

  collrsResult_t grow(const Mailbox &spares) {
    collrsUniqueId id;
    collrsComm_t next;
    if (rank == 0) {
      check(collrsCommGetUniqueId(comm, &id));
      spares.post(id);
    }
    const collrsResult_t result =
        collrsCommGrow(comm, kRanks, rank == 0 ? &id : nullptr, -1, &next, nullptr);
    if (result != collrsSuccess) return result;
    move_to(next);
    if (rank == 0) std::printf("step %d: a spare makes it %d ranks again\n", model.step, size);
    return result;
  }
};

// The process after the last rank is the spare.
static bool run(int process, const Mailbox &founders, const Mailbox &spares) {
  collrsComm_t comm;
  collrsUniqueId id;
  if (process == 0) {
    check(collrsGetUniqueId(&id));
    for (int rank = 0; rank < kRanks; rank++) founders.post(id);
  }
  id = (process < kRanks ? founders : spares).take();
  check(process < kRanks ? collrsCommInitRank(&comm, kRanks, id, process)
                         : collrsCommGrow(nullptr, kRanks, &id, kRanks - 1, &comm, nullptr));
  return Trainer(comm).train(spares, process == 0);
}

int main() {
  std::setvbuf(stdout, nullptr, _IOLBF, 0);
  const Mailbox founders, spares;
  for (int process = 0; process <= kRanks; process++) {
    if (fork() != 0) continue;
    alarm(60);
    return run(process, founders, spares) ? 0 : 1;
  }
  int finished = 0;
  for (int status; wait(&status) > 0;) finished += status == 0;
  return finished == kRanks ? 0 : 1;
}
