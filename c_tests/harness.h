/* Registers tests, checks results, and starts ranks. Each test runs in a process of its own, under
 * a deadline, and whatever it leaves running is killed. */
#ifndef HARNESS_H
#define HARNESS_H

#include <collrs.h>
#include <stdbool.h>
#include <sys/types.h>

#ifdef __cplusplus
extern "C" {
#endif

#define LENGTH(array) (sizeof(array) / sizeof *(array))

void register_test(const char *name, void (*body)(void), bool plain_only);

#define DEFINE_TEST(name, plain_only)                                                              \
  static void name(void);                                                                          \
  __attribute__((constructor)) static void register_##name(void) {                                 \
    register_test(#name, name, plain_only);                                                        \
  }                                                                                                \
  static void name(void)

#define TEST(name) DEFINE_TEST(name, false)
/* A test that the sanitized build leaves out: it is too large, or runs another program. */
#define PLAIN_TEST(name) DEFINE_TEST(name, true)

__attribute__((noreturn, format(printf, 3, 4))) void fail_at(const char *file, int line,
                                                             const char *format, ...);
/* Ends the test as skipped, or as failed if CI=true. */
__attribute__((noreturn)) void skip(const char *reason);
void expect_at(const char *file, int line, const char *call, int got, int wanted, const char *text);

#define FAIL(...) fail_at(__FILE__, __LINE__, __VA_ARGS__)
#define CHECK(condition) ((condition) ? (void)0 : FAIL("%s is false", #condition))
/* The call returns `code`, and the last error then contains `text`. */
#define FAILS(call, code, text) expect_at(__FILE__, __LINE__, #call, call, code, text)
#define RETURNS(call, code) FAILS(call, code, "")
#define OK(call) RETURNS(call, collrsSuccess)
#define REFUSED(call, text) FAILS(call, collrsInvalidArgument, text)

double seconds(void);
void sleep_ms(int milliseconds);
/* Zeroed memory that processes forked later share. */
void *shared_memory(size_t bytes);
/* The number of entries in a folder such as /proc/self/fd. */
int count_entries(const char *folder);
/* Polls until `comm` is no longer in progress, and returns its state. */
collrsResult_t settle(collrsComm_t comm);
/* Polls until `comm` has failed, and returns the error. */
collrsResult_t await_error(collrsComm_t comm);

/* The ranks that one thread drives: `held` of them, from `rank` on. */
struct ranks {
  int size, rank, held;
  collrsComm_t *comms;
  /* comms[0]. Set it to NULL after freeing it. */
  collrsComm_t comm;
};

enum layout { PROCESSES, THREADS, ONE_THREAD };

/* Makes a communicator, runs `body` on its ranks, and destroys it. With TEST_HOSTS=N in the
 * environment, processes get N different COLLRS_HOSTID values, in uneven runs. */
void run_ranks(enum layout layout, int size, void (*body)(struct ranks *));
/* Runs `body` in `size` new processes, and fails as soon as one does. */
void run_processes(int size, void (*body)(int rank, int size));
/* Among those processes: a new id, made by rank 0. */
collrsUniqueId share_id(int rank);
/* Waits for all ranks of the run, without collrs. */
void meet(void);
/* Kills this process, which the run then does not count as a failure. */
__attribute__((noreturn)) void die(void);

#ifdef __cplusplus
}
#endif
#endif
