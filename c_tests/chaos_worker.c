/* A worker of the chaos soak: it joins, calls, recovers and leaves, over and over. */
#include "chaos.h"

#include <pthread.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/time.h>
#include <unistd.h>

enum { CALLS_PER_BEAT = 3, FUSE_BITS = 13 };
/* Nothing but a limit can show that a newcomer died before it was heard of. */
static const char DOOMED_INIT_TIMEOUT[] = "0.2";

static struct slot *self;
static uint64_t luck;
static int ticket, rank;
static collrsComm_t comm;
static struct world world;
static uint64_t steps, completed, unsure, recoveries;
static pthread_t intruder;
static bool has_intruder;
static _Atomic bool intruder_is_done;
static volatile sig_atomic_t cause_of_death;

/* What rank 0 tells the others at each beat. */
struct agenda {
  bool end;
  /* For a grow, if its size is not zero. */
  struct world next;
  int doomed;
};

static bool is_harmed(const struct world *of, int member) {
  return scene->slots[of->slots[member]].ticket != of->tickets[member];
}

static bool is_leaving(void) { return self->ticket != ticket; }

static void give_up_ticket(void) {
  atomic_compare_exchange_strong(&self->ticket, &(int){ticket}, LEAVING);
}

static void explode(int signal) {
  (void)signal;
  self->ticket = DYING;
  scene->faults[cause_of_death]++;
  raise(SIGKILL);
}

static void set_fuse(long microseconds) {
  CHECK(setitimer(ITIMER_REAL, &(struct itimerval){.it_value.tv_usec = microseconds}, NULL) == 0);
}

static void die_soon(enum fault cause) {
  cause_of_death = cause;
  set_fuse(20 + draw_size(&luck, FUSE_BITS));
}

static void begin(const char *activity, enum fault cause_if_ambushed) {
  self->activity = activity;
  if (atomic_exchange(&self->ambushed, false)) die_soon(cause_if_ambushed);
}

/* Faults give these codes, and an abort from another thread makes the handle stale. */
static bool went_well(collrsResult_t result) {
  if (result != collrsSuccess && result != collrsRemoteError && result != collrsTimeout &&
      !is_leaving() && !strstr(collrsGetLastError(NULL), "revoked"))
    FAIL("%s gave %d: %s", self->activity, result, collrsGetLastError(NULL));
  return result == collrsSuccess;
}

static void move_to(collrsComm_t next, const struct world *next_world) {
  collrsCommDestroy(comm);
  comm = next;
  world = *next_world;
  steps = completed = unsure = 0;
  int size;
  OK(collrsCommCount(comm, &size));
  OK(collrsCommUserRank(comm, &rank));
  CHECK(size == world.size && &scene->slots[world.slots[rank]] == self);
  self->rank = rank;
}

static struct world part_of_world(const int *members, int size) {
  struct world part = {.name = mix(world.name, 1), .size = size};
  for (int i = 0; i < size; i++) {
    CHECK(members[i] < world.size && members[i] > (i ? members[i - 1] : -1));
    part.slots[i] = world.slots[members[i]];
    part.tickets[i] = world.tickets[members[i]];
  }
  return part;
}

/* False if the member's slot has been used for something else since. */
static bool read_record(int member, uint64_t *their_completed, uint64_t *verdict) {
  struct record *records = scene->slots[world.slots[member]].records;
  for (struct record *record = records; record < records + RECORDS; record++) {
    if (record->world != world.name) continue;
    *their_completed = record->completed;
    *verdict = record->verdict;
    if (record->world == world.name) return true;
  }
  return false;
}

/* All survivors must hear the same: only harmed ranks are out, and the least count is the last. */
static void check_verdict(struct record *own, const int *members, int size, uint64_t last) {
  uint64_t verdict = mix(last, size), least = UINT64_MAX, theirs = 0, their_verdict = 0;
  for (int i = 0; i < size; i++) verdict = mix(verdict, members[i]);
  own->verdict = verdict;
  bool all_known = true;
  for (int old = 0, next = 0; old < world.size; old++) {
    bool stays = next < size && members[next] == old;
    next += stays;
    bool known = read_record(old, &theirs, &their_verdict);
    if (known && their_verdict && their_verdict != verdict && stays)
      FAIL("ranks %d and %d recovered differently", rank, old);
    bool is_sound = scene->slots[world.slots[old]].joined == world.tickets[old];
    if (!stays && is_sound && !is_harmed(&world, old)) FAIL("rank %d was left out unharmed", old);
    if (stays && known && theirs < least) least = theirs;
    all_known &= known || !stays;
  }
  if (all_known ? last != least : last > least)
    FAIL("the last common call is %lu, not %lu", (unsigned long)least, (unsigned long)last);
}

/* Drops the rank that the communicator's name picks. False if that failed. */
static bool shrink(void) {
  int excluded = world.name / 8 % world.size, members[SLOTS];
  if (rank == excluded) {
    give_up_ticket();
    return true;
  }
  for (int i = 0; i < world.size - 1; i++) members[i] = i + (i >= excluded);
  begin("shrink", KILL_IN_RECOVERY);
  collrsComm_t next;
  if (!went_well(collrsCommShrink(comm, &excluded, 1, &next, NULL, world.name >> 63))) return false;
  struct world part = part_of_world(members, world.size - 1);
  part.name = mix(part.name, 2);
  move_to(next, &part);
  scene->shrinks += rank == 0;
  return true;
}

/* `veterans` is for a newcomer that has yet to learn whether the members took it in. */
static void recover(int veterans) {
  do {
    unsigned long long counted, last;
    if (collrsCommGetCompleted(comm, &counted) != collrsSuccess || is_leaving()) return;
    CHECK(completed <= counted && counted <= completed + unsure);
    struct record *record = &self->records[recoveries++ % RECORDS];
    record->world = record->verdict = 0;
    record->completed = counted;
    record->world = world.name;

    begin("recover", KILL_IN_RECOVERY);
    collrsComm_t next;
    int members[SLOTS], size;
    collrsResult_t result = collrsCommRecover(comm, &next, NULL, members, &last);
    if (result != collrsSuccess && is_leaving()) return;
    OK(result);
    OK(collrsCommCount(next, &size));
    if (self->joined != ticket && members[0] >= veterans) give_up_ticket();
    if (!is_leaving()) {
      self->joined = ticket;
      check_verdict(record, members, size, last);
    }
    struct world part = part_of_world(members, size);
    move_to(next, &part);
    scene->recoveries += rank == 0;
  } while (!is_leaving() && world.size > 3 && world.name % 8 == 0 && !shrink());
}

/* The present ranks, and every waiting worker. */
static struct agenda plan_growth(void) {
  struct agenda agenda = {.next = world, .doomed = -1};
  int number = ++scene->last_ticket;
  agenda.next.name = mix(world.name, number);
  for (int slot = 0; slot < SLOTS; slot++) {
    bool is_listed = false;
    for (int i = 0; i < world.size; i++) is_listed |= world.slots[i] == slot;
    if (is_listed || scene->slots[slot].ticket != WAITING) continue;
    agenda.next.slots[agenda.next.size] = slot;
    agenda.next.tickets[agenda.next.size++] = number;
  }
  int newcomers = agenda.next.size - world.size;
  if (newcomers && atomic_exchange(&scene->doom, false))
    agenda.doomed = world.size + draw(&luck) % newcomers;
  return newcomers ? agenda : (struct agenda){0};
}

static void invite(collrsUniqueId id, const struct agenda *agenda) {
  const struct world *next = &agenda->next;
  int number = next->tickets[next->size - 1];
  scene->invitations[number % INVITATIONS] =
      (struct invitation){id, *next, world.size, agenda->doomed};
  /* A rank 0 that was aborted may have invited the same worker, in vain. */
  for (int i = world.size; i < next->size; i++)
    while (!atomic_compare_exchange_strong(&scene->slots[next->slots[i]].ticket, &(int){WAITING},
                                           number)) {
      if (world.size && is_leaving()) return;
      sleep_ms(1);
    }
}

static void limit_init(int doomed) {
  setenv("COLLRS_INIT_TIMEOUT", doomed < 0 ? "0" : DOOMED_INIT_TIMEOUT, 1);
}

static bool grow(const struct agenda *agenda) {
  collrsUniqueId id;
  collrsComm_t next;
  if (rank == 0) {
    if (!went_well(collrsCommGetUniqueId(comm, &id))) return false;
    invite(id, agenda);
  }
  limit_init(agenda->doomed);
  begin("grow", KILL_IN_GROW);
  unsure++;
  if (!went_well(collrsCommGrow(comm, agenda->next.size, rank ? NULL : &id, -1, &next, NULL)))
    return false;
  if (rank == 0) scene->joins += agenda->next.size - world.size;
  move_to(next, &agenda->next);
  return true;
}

static void *intrude(void *handle) {
  usleep(mix(ticket, self->pid) % 2000);
  if (self->order == ABORT) {
    give_up_ticket();
    scene->faults[ABORT] += collrsCommAbort(handle) == collrsSuccess;
  } else {
    scene->faults[REVOKE] += collrsCommRevoke(handle, 0) == collrsSuccess;
  }
  self->order = 0;
  intruder_is_done = true;
  return NULL;
}

static void dismiss_intruder(void) {
  if (has_intruder) pthread_join(intruder, NULL);
  has_intruder = intruder_is_done = false;
}

static void obey(void) {
  if (intruder_is_done) dismiss_intruder();
  if (has_intruder || !self->order) return;
  if (self->order == EXIT) {
    self->ticket = DYING;
    scene->faults[EXIT]++;
    exit(0);
  }
  CHECK(pthread_create(&intruder, NULL, intrude, comm) == 0);
  has_intruder = true;
}

/* A barrier, rank 0's agenda, and a few random calls. False if the communicator has failed. */
static bool beat(void) {
  self->activity = "barrier";
  if (!went_well(collrsBarrier(comm, NULL))) return false;
  completed++;
  self->joined = ticket;
  struct agenda agenda = {0};
  if (rank == 0) {
    bool is_calm = true;
    for (int i = 0; i < world.size; i++)
      is_calm &= !is_harmed(&world, i) && !scene->slots[world.slots[i]].order;
    if (is_calm && atomic_exchange(&scene->grow, false)) agenda = plan_growth();
    scene->beats += is_calm && !agenda.next.size;
    agenda.end = scene->end;
  }
  self->activity = "agenda";
  if (!went_well(collrsBcast(&agenda, sizeof agenda, collrsUint8, 0, comm, NULL))) return false;
  completed++;
  if (agenda.end) give_up_ticket();
  if (agenda.next.size && !agenda.end) {
    /* The environment is about to change. */
    dismiss_intruder();
    return grow(&agenda);
  }
  obey();
  self->activity = "call";
  for (int i = 0; i < CALLS_PER_BEAT && !is_leaving(); i++) {
    uint64_t seed = mix(world.name, ++steps);
    if (!went_well(random_call(comm, rank, world.size, seed, &completed, &unsure))) return false;
  }
  return true;
}

static void take_part(struct invitation invitation) {
  int own = invitation.veterans;
  while (&scene->slots[invitation.world.slots[own]] != self) own++;
  limit_init(invitation.doomed);
  self->activity = "join";
  if (own == invitation.doomed) die_soon(invitation.veterans ? KILL_IN_GROW : KILL_IN_INIT);
  collrsComm_t first;
  collrsResult_t result =
      invitation.veterans
          ? collrsCommGrow(NULL, invitation.world.size, &invitation.id, own, &first, NULL)
          : collrsCommInitRank(&first, invitation.world.size, invitation.id, own);
  if (!invitation.veterans && invitation.doomed < 0) OK(result);
  if (result != collrsSuccess) return;
  move_to(first, &invitation.world);
  /* An init is not all or nothing, so one with a death in it starts no job. */
  if (!invitation.veterans && invitation.doomed >= 0) return;
  while (!is_leaving())
    if (!beat()) recover(invitation.veterans);
}

struct holdings {
  int descriptors, threads, mappings;
};

static struct holdings holdings(void) {
  struct holdings held = {count_entries("/proc/self/fd"), count_entries("/proc/self/task"), 0};
  FILE *maps = fopen("/proc/self/maps", "r");
  CHECK(maps);
  /* Private mappings are the allocator's and the stack cache's, which keep what they have used. */
  for (char line[512], mode[8]; fgets(line, sizeof line, maps);)
    held.mappings += sscanf(line, "%*s %7s", mode) == 1 && mode[3] == 's';
  fclose(maps);
  return held;
}

static void leave(struct holdings baseline) {
  self->activity = "leave";
  give_up_ticket();
  set_fuse(0);
  dismiss_intruder();
  collrsCommDestroy(comm);
  comm = NULL;
  world.size = 0;
  for (double start = seconds();; sleep_ms(1)) {
    struct holdings held = holdings();
    if (!memcmp(&held, &baseline, sizeof held)) break;
    if (seconds() - start > 10)
      FAIL("leaked %d descriptors, %d threads and %d mappings",
           held.descriptors - baseline.descriptors, held.threads - baseline.threads,
           held.mappings - baseline.mappings);
  }
  self->order = self->ambushed = 0;
  while (!atomic_compare_exchange_strong(&self->ticket, &(int){LEAVING}, WAITING)) pause();
}

void work(int slot, uint64_t seed) {
  self = &scene->slots[slot];
  luck = world.name = seed;
  signal(SIGALRM, explode);
  struct holdings baseline = holdings();
  for (;; usleep(500)) {
    self->activity = "wait";
    if (slot == 0 && scene->found) {
      collrsUniqueId id;
      OK(collrsGetUniqueId(&id));
      struct agenda agenda = plan_growth();
      invite(id, &agenda);
      scene->found = false;
    }
    if ((ticket = self->ticket) > 0) {
      take_part(scene->invitations[ticket % INVITATIONS]);
      leave(baseline);
    }
  }
}
