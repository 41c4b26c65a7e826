/* The chaos soak. A supervisor, which never calls collrs, forks workers and does them harm. The
 * workers make random calls, check every success, and recover from every failure. They share a
 * `scene`, through which they check what collrs tells them about each other. */
#ifndef CHAOS_H
#define CHAOS_H

#include "harness.h"

#include <stdatomic.h>
#include <stdint.h>

enum { SLOTS = 8, INVITATIONS = 64, RECORDS = 4 };

/* A worker's ticket is one of these, or the number of the invitation by which it joined. */
enum { WAITING = 0, EMPTY = -1, LEAVING = -2, DYING = -3 };

enum fault {
  KILL,
  KILL_RANK_0,
  KILL_IN_INIT,
  KILL_IN_GROW,
  KILL_IN_RECOVERY,
  STOP,
  ABORT,
  REVOKE,
  EXIT,
  FAULT_COUNT
};

/* A communicator, as its ranks keep track of it without collrs. */
struct world {
  /* Seeds its calls. No two communicators have the same. */
  uint64_t name;
  int size, slots[SLOTS], tickets[SLOTS];
};

/* For an init or a grow: the ranks from `veterans` on are new. */
struct invitation {
  collrsUniqueId id;
  struct world world;
  int veterans;
  /* The rank that dies on its way in, or -1. */
  int doomed;
};

/* What a worker knew before a recovery, and a hash of what it was told. */
struct record {
  _Atomic uint64_t world, completed, verdict;
};

struct slot {
  pid_t pid;
  _Atomic int ticket;
  /* The ticket, once the worker knows that the others have taken it in. */
  _Atomic int joined;
  _Atomic int rank;
  /* ABORT, REVOKE or EXIT, for the worker to do to itself; or zero. */
  _Atomic int order;
  /* Whether it dies in its next recovery, shrink or grow. */
  _Atomic bool ambushed;
  const char *_Atomic activity;
  struct record records[RECORDS];
};

struct scene {
  struct slot slots[SLOTS];
  struct invitation invitations[INVITATIONS];
  _Atomic int last_ticket;
  /* The supervisor's wishes: a new job, the waiting workers taken in, a death in either, the end.
   */
  _Atomic bool found, grow, doom, end;
  /* Counts the times that all ranks met, with none of them harmed. */
  _Atomic long beats;
  _Atomic long faults[FAULT_COUNT], checked, recoveries, shrinks, joins;
};

extern struct scene *scene;

/* Gives the next number of the sequence that `state` seeds. */
static inline uint64_t draw(uint64_t *state) {
  uint64_t bits = *state += 0x9e3779b97f4a7c15;
  bits = (bits ^ bits >> 30) * 0xbf58476d1ce4e5b9;
  bits = (bits ^ bits >> 27) * 0x94d049bb133111eb;
  return bits ^ bits >> 31;
}

static inline uint64_t mix(uint64_t first, uint64_t second) {
  uint64_t state = draw(&first) ^ second;
  return draw(&state);
}

/* From 1 to 2^`bits`, with each magnitude equally likely. */
static inline uint64_t draw_size(uint64_t *state, int bits) {
  uint64_t magnitude = (uint64_t)1 << draw(state) % (bits + 1);
  return 1 + draw(state) % magnitude;
}

/* Makes the call that `seed` picks, and checks its result if it succeeds. It adds to `*completed`
 * what that adds to the number of completed collectives; after a failure, to `*unsure` what it may.
 */
collrsResult_t random_call(collrsComm_t comm, int rank, int size, uint64_t seed,
                           uint64_t *completed, uint64_t *unsure);

__attribute__((noreturn)) void work(int slot, uint64_t seed);

#endif
