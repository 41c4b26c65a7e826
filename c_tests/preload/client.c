/* An NCCL program that knows nothing of collrs. It forks its ranks after making the id. */
#include "stand_in.h"

#include <stdlib.h>
#include <sys/wait.h>
#include <unistd.h>

enum { SIZE = 3, WRONG = 100 };

static void check(int result) {
  if (result) exit(result);
}

static void run_rank(ncclUniqueId id, int rank) {
  ncclComm_t comm;
  float value = rank + 0.5f, sum, greatest;
  int next = (rank + 1) % SIZE, last = (rank + SIZE - 1) % SIZE, received;
  check(ncclCommInitRank(&comm, SIZE, id, rank));
  check(ncclAllReduce(&value, &sum, 1, ncclFloat32, ncclSum, comm, NULL));
  check(ncclAllReduce(&value, &greatest, 1, ncclFloat32, ncclMax, comm, NULL));
  check(ncclGroupStart());
  check(ncclSend(&rank, 1, ncclInt32, next, comm, NULL));
  check(ncclRecv(&received, 1, ncclInt32, last, comm, NULL));
  check(ncclGroupEnd());
  check(ncclCommDestroy(comm));
  check(sum == 4.5f && greatest == 2.5f && received == last ? 0 : WRONG);
}

int main(void) {
  int version, status;
  ncclUniqueId id;
  check(ncclGetVersion(&version));
  check(version / 10000 == 2 ? 0 : WRONG);
  check(ncclGetUniqueId(&id));
  for (int rank = 1; rank < SIZE; rank++)
    if (fork() == 0) {
      run_rank(id, rank);
      return 0;
    }
  run_rank(id, 0);
  while (wait(&status) > 0) check(status ? WRONG : 0);
  return 0;
}
