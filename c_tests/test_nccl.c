/* NCCL's names. */
#include "calls.h"

#include <dlfcn.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

extern __typeof__(collrsCommInitAll) ncclCommInitAll;
extern __typeof__(collrsAllReduce) pncclAllReduce;
extern __typeof__(collrsGroupEnd) ncclGroupEnd;
extern __typeof__(collrsCommAbort) ncclCommAbort;

TEST(nccl_names_share_handles_and_groups) {
  collrsComm_t comms[2];
  int values[2] = {3, 4};
  OK(ncclCommInitAll(comms, 2, NULL));
  OK(collrsGroupStart());
  OK(pncclAllReduce(&values[0], &values[0], 1, collrsInt, collrsProd, comms[0], NULL));
  OK(collrsAllReduce(&values[1], &values[1], 1, collrsInt, collrsProd, comms[1], NULL));
  OK(ncclGroupEnd());
  CHECK(values[0] == 12 && values[1] == 12);
  OK(collrsCommDestroy(comms[0]));
  OK(ncclCommAbort(comms[1]));
}

/* Runs preload/client.c, which is built beside this program, and returns its exit status. */
static int run_client(const char *preload) {
  char path[PATH_MAX] = "";
  int status;
  CHECK(readlink("/proc/self/exe", path, sizeof path - sizeof "client") > 0);
  strcpy(strrchr(path, '/') + 1, "client");
  pid_t child = fork();
  if (child == 0) {
    setenv("LD_PRELOAD", preload, 1);
    execl(path, path, NULL);
    FAIL("cannot run %s", path);
  }
  CHECK(waitpid(child, &status, 0) == child && WIFEXITED(status));
  return WEXITSTATUS(status);
}

PLAIN_TEST(nccl_is_replaced_by_preloading) {
  Dl_info library;
  CHECK(dladdr(collrsGetErrorString(collrsSuccess), &library));
  /* The client exits with the code of its first failure, and the stand-in always gives 3. */
  CHECK(run_client("") == 3);
  CHECK(run_client(library.dli_fname) == 0);
}
