#include "check.h"
#include <nccl.h>

int main(void) {
  ncclUniqueId id;
  ncclComm_t comms[RANKS];
  ncclRedOp_t twice[RANKS];
  ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
  OK(ncclGetUniqueId(&id));
  OK(ncclGroupStart());
  for (int rank = 0; rank < RANKS; rank++)
    OK(ncclCommInitRankConfig(&comms[rank], RANKS, id, rank, &config));
  OK(ncclGroupEnd());

  /* 1, 2 and 3 in bfloat16. */
  uint16_t largest[RANKS] = {0x3f80, 0x4000, 0x4040};
  double sums[RANKS] = {1, 2, 3}, two = 2;
  ncclCollConfig_t options = NCCL_COLLCONFIG_INITIALIZER;
  OK(ncclGroupStart());
  for (int rank = 0; rank < RANKS; rank++) {
    ncclComm_t comm = comms[rank];
    OK(ncclRedOpCreatePreMulSum(&twice[rank], &two, ncclFloat64, ncclScalarHostImmediate, comm));
    OK(ncclAllReduce(&sums[rank], &sums[rank], 1, ncclFloat64, twice[rank], comm, NULL));
    OK(ncclAllReduceConfig(&largest[rank], &largest[rank], 1, ncclBfloat16, ncclMax, comm, NULL,
                           &options));
  }
  OK(ncclGroupEnd());
  for (int rank = 0; rank < RANKS; rank++) {
    CHECK(sums[rank] == 12 && largest[rank] == 0x4040);
    OK(ncclRedOpDestroy(twice[rank], comms[rank]));
    OK(ncclCommDestroy(comms[rank]));
  }
  puts("done");
}
