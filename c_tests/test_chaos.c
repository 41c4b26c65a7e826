/* The supervisor of the chaos soak. CHAOS_SEED and CHAOS_FAULTS choose the run, and a failure prints
 * its seed. The seed fixes the random choices, but not the timing.
 *
 * Up to 8 workers make random collectives, splits and messages, over shared memory, TCP and mixed
 * hosts in turn. The supervisor kills them (also in an init, a grow, a shrink or a recovery), stops
 * them, has them abort, revoke and exit, and adds new ones. It fails on a wrong result, on survivors
 * that disagree, on an unharmed rank that is left out, on 30 s without progress, and on a descriptor,
 * thread or shared mapping that outlasts a worker's communicators. */
#include "chaos.h"

#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

enum { HANG_SECONDS = 30, MOST_FAULTS_PER_JOB = 40 };
enum transport { SHM, TCP, MIXED, TRANSPORT_COUNT };
static const char *const TRANSPORTS[] = {"shared memory", "TCP", "mixed hosts"};

struct scene *scene;
static unsigned long seed;
static uint64_t luck;
static enum transport transport;

static long faults(void) {
  long all = 0;
  for (int fault = 0; fault < FAULT_COUNT; fault++) all += scene->faults[fault];
  return all;
}

__attribute__((noreturn)) static void give_up(const char *why) {
  for (struct slot *slot = scene->slots; slot < scene->slots + SLOTS; slot++)
    if (slot->pid)
      fprintf(stderr, "  pid %d: ticket %d, rank %d, in %s\n", slot->pid, slot->ticket, slot->rank,
              slot->activity);
  FAIL("%s, after %ld faults, over %s; CHAOS_SEED=%lu", why, faults(), TRANSPORTS[transport], seed);
}

static void spawn(int index) {
  struct slot *slot = &scene->slots[index];
  uint64_t own_seed = draw(&luck);
  slot->order = slot->ambushed = 0;
  slot->ticket = WAITING;
  pid_t child = fork();
  CHECK(child >= 0);
  if (child == 0) {
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    setenv("COLLRS_TRANSPORT", transport == TCP ? "tcp" : "auto", 1);
    if (transport == MIXED) setenv("COLLRS_HOSTID", (char[]){'a' + own_seed % 3, 0}, 1);
    work(index, own_seed);
  }
  slot->pid = child;
}

static void reap(void) {
  int status;
  for (struct slot *slot = scene->slots; slot < scene->slots + SLOTS; slot++) {
    if (!slot->pid || waitpid(slot->pid, &status, WNOHANG) == 0) continue;
    if (slot->ticket != DYING || (status != 0 && status != SIGKILL)) give_up("a worker failed");
    slot->pid = 0;
    slot->ticket = EMPTY;
  }
}

static int count_slots(bool (*wanted)(const struct slot *)) {
  int count = 0;
  for (int index = 0; index < SLOTS; index++) count += wanted(&scene->slots[index]);
  return count;
}

static bool is_member(const struct slot *slot) {
  return slot->ticket > 0 && slot->joined == slot->ticket;
}

static bool is_busy(const struct slot *slot) {
  return slot->ticket != WAITING && slot->ticket != EMPTY;
}

static void look(double since) {
  usleep(500);
  reap();
  if (seconds() - since > HANG_SECONDS) give_up("a hang");
}

/* Waits until the ranks work together again. False if there are none left. */
static bool await_calm(void) {
  long beats = scene->beats;
  for (double start = seconds(); scene->beats < beats + 2; look(start))
    if (!count_slots(is_busy)) return false;
  return true;
}

static void await_rest(void) {
  for (double start = seconds(); count_slots(is_busy);) look(start);
}

/* A member: the lowest, which coordinates, or any. NULL if there is none. */
static struct slot *pick(bool lowest) {
  struct slot *picked = NULL;
  for (int i = 0, first = draw(&luck) % SLOTS; i < SLOTS; i++) {
    struct slot *slot = &scene->slots[(first + i) % SLOTS];
    if (is_member(slot) && (!picked || (lowest && slot->rank < picked->rank))) picked = slot;
  }
  return picked;
}

static void kill_member(struct slot *slot) {
  int ticket = slot ? slot->joined : 0;
  if (!slot || !atomic_compare_exchange_strong(&slot->ticket, &ticket, DYING)) return;
  scene->faults[slot->rank == 0 ? KILL_RANK_0 : KILL]++;
  kill(slot->pid, SIGKILL);
}

static void ambush(struct slot *slot) {
  if (slot) slot->ambushed = true;
}

static void order(enum fault fault) {
  struct slot *slot = pick(false);
  if (slot) atomic_compare_exchange_strong(&slot->order, &(int){0}, fault);
}

/* Half the time, a rank dies while this one is stopped. */
static void stop_for_a_while(struct slot *slot) {
  if (!slot) return;
  kill(slot->pid, SIGSTOP);
  scene->faults[STOP]++;
  if (draw(&luck) % 2) kill_member(pick(false));
  usleep(draw_size(&luck, 17));
  kill(slot->pid, SIGCONT);
}

static void fill_slots(int wanted) {
  for (int index = 0; index < wanted; index++)
    if (!scene->slots[index].pid) spawn(index);
}

static void do_harm(void) {
  bool lowest = draw(&luck) % 2;
  if (count_slots(is_member) < 3 + (int)(draw(&luck) % 4)) {
    fill_slots(SLOTS - draw(&luck) % 3);
    scene->doom = draw(&luck) % 6 == 0;
    if (draw(&luck) % 4 == 0) ambush(pick(lowest));
    scene->grow = true;
    return;
  }
  switch (draw(&luck) % 12) {
  case 0: order(ABORT); break;
  case 1: order(draw(&luck) % 2 ? EXIT : ABORT); break;
  case 2: order(REVOKE); break;
  case 3:
    ambush(pick(lowest));
    order(REVOKE);
    break;
  case 4:
  case 5: stop_for_a_while(pick(lowest)); break;
  case 6:
  case 7:
    ambush(pick(lowest));
    if (draw(&luck) % 2) ambush(pick(false));
    kill_member(pick(false));
    break;
  default: kill_member(pick(lowest && draw(&luck) % 2));
  }
}

static void run_job(long until) {
  int size = 2 + draw(&luck) % (SLOTS - 1);
  scene->end = scene->grow = false;
  for (int doomed = 2; doomed >= 0; doomed--) {
    await_rest();
    fill_slots(size);
    scene->doom = doomed;
    scene->found = true;
    for (double start = seconds(); scene->found;) look(start);
  }
  for (bool lives = await_calm(); lives && faults() < until;) {
    usleep(draw(&luck) % 2000);
    do_harm();
    /* Some faults come while the last is still being dealt with. */
    if (draw(&luck) % 4) lives = await_calm();
  }
  /* Each worker checks for leaks before it waits again. */
  scene->end = true;
  await_rest();
  for (struct slot *slot = scene->slots; slot < scene->slots + SLOTS; slot++) {
    if (!slot->pid) continue;
    slot->ticket = DYING;
    kill(slot->pid, SIGKILL);
  }
  await_rest();
}

static unsigned long setting(const char *name, unsigned long otherwise) {
  const char *text = getenv(name);
  if (!text || !*text) return otherwise;
  char *end;
  unsigned long value = strtoul(text, &end, 10);
  if (*end) FAIL("%s is \"%s\"; expected a number", name, text);
  return value;
}

TEST(chaos) {
  long wanted = setting("CHAOS_FAULTS", 60);
  luck = seed = setting("CHAOS_SEED", 1);
  long per_job = wanted / TRANSPORT_COUNT + 1;
  if (per_job > MOST_FAULTS_PER_JOB) per_job = MOST_FAULTS_PER_JOB;
  /* Before a hang is declared, the ranks say what they wait for. */
  setenv("COLLRS_WARN_INTERVAL", "12", 0);
  scene = shared_memory(sizeof *scene);
  for (int index = 0; index < SLOTS; index++) scene->slots[index].ticket = EMPTY;
  for (int job = 0; job < TRANSPORT_COUNT || faults() < wanted; job++) {
    transport = job % TRANSPORT_COUNT;
    run_job(faults() + per_job);
  }
  _Atomic long *count = scene->faults;
  printf("  seed %lu, %ld faults: %ld kills, %ld more of rank 0, %ld in an init, %ld in a grow, "
         "%ld in a "
         "recovery or shrink,\n  %ld stops, %ld aborts, %ld revokes, %ld exits; %ld joins, %ld "
         "recoveries, %ld shrinks, %ld results checked\n",
         seed, faults(), count[KILL], count[KILL_RANK_0], count[KILL_IN_INIT], count[KILL_IN_GROW],
         count[KILL_IN_RECOVERY], count[STOP], count[ABORT], count[REVOKE], count[EXIT],
         scene->joins, scene->recoveries, scene->shrinks, scene->checked);
}
