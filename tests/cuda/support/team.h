/* Starts the ranks of a communicator on GPUs, in each of the arrangements that collrs tells apart.
 */
#ifndef TEAM_H
#define TEAM_H

#include "gpu.h"

/* A test's name starts with its arrangement. Processes take the GPUs in pairs. */
enum arrangement {
  bridge,  /* processes on one host */
  tcp,     /* the same, over TCP */
  hosts,   /* processes on two hosts */
  direct,  /* processes with COLLRS_CUDA_DIRECT=1 */
  threads, /* threads in one context */
  per_gpu, /* a thread for each GPU */
  grouped, /* one thread drives all ranks, in one context */
  spread,  /* one thread drives all ranks, each on a GPU of its own */
};

enum { MOST_RANKS = 8 };

struct member {
  int rank;
  /* Set it to NULL after freeing it. */
  collrsComm_t comm;
  CUcontext context;
  CUstream stream;
};

/* The ranks that one thread drives. With only one, its context is current, and it is `own`. */
struct team {
  enum arrangement arrangement;
  int size, held;
  union {
    struct member own, members[MOST_RANKS];
  };
};

/* Runs the statement for each member that the thread holds, with that member's context current. */
#define EACH_MEMBER(each, team)                                                                    \
  for (struct member *each = (team)->members; enter_member(team, each); each++)
bool enter_member(const struct team *team, const struct member *member);

/* Makes a communicator in new processes, runs `body` on its ranks, and destroys it. Runs take turns
 * at the test driver's schedules, unless FAKE_CUDA_SCHEDULE is set; TEST_SEED moves the turns and
 * the seeds on. */
void run_team(enum arrangement arrangement, int size, void (*body)(struct team *));
/* A run for each size, up to a zero. Three meet every schedule. With TEST_BRIEF, only the first. */
void run_teams(enum arrangement arrangement, const int sizes[], void (*body)(struct team *));
/* Whether later runs make their communicators under NCCL's names. */
extern bool nccl_names;
/* A counter that all ranks of the run share. It starts at zero. */
_Atomic int *tally(void);
/* Waits for all threads and processes of the run, without collrs. */
void assemble(void);

/* Defines the test ARRANGEMENT_BODY, which runs `body` on teams of these sizes. */
#define TEAM_TEST(arrangement, body, ...)                                                          \
  TEST(arrangement##_##body) { run_teams(arrangement, (const int[]){__VA_ARGS__, 0}, body); }

#endif
