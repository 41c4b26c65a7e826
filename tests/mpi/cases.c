/* MPI programs that check themselves. The argument names one. */
#include <mpi.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define CHECK(condition) \
  ((condition) ? (void)0 : (fprintf(stderr, "line %d: %s\n", __LINE__, #condition), exit(1)))

static int rank, size;

static int sum(int value, MPI_Comm comm) {
  MPI_Allreduce(MPI_IN_PLACE, &value, 1, MPI_INT, MPI_SUM, comm);
  return value;
}

static void plain(void) { CHECK(sum(1, MPI_COMM_WORLD) == size); }

/* On three ranks only (0+1)+2 gives 1: at every size, and in a communicator's first call. */
static void bits(void) {
  static float values[1 << 18];
  for (int count = 1; count <= 1 << 18; count *= 64) {
    MPI_Comm comm;
    MPI_Comm_dup(MPI_COMM_WORLD, &comm);
    for (int i = 0; i < count; i++) values[i] = (float[]){1e10f, -1e10f, 1}[rank];
    MPI_Allreduce(MPI_IN_PLACE, values, count, MPI_FLOAT, MPI_SUM, comm);
    for (int i = 0; i < count; i++) CHECK(values[i] == 1);
    MPI_Comm_free(&comm);
  }
  struct { double value; int index, in_padding; } best = {rank == 0, 9 - rank, rank};
  MPI_Allreduce(MPI_IN_PLACE, &best, 1, MPI_DOUBLE_INT, MPI_MINLOC, MPI_COMM_WORLD);
  CHECK(best.value == 0 && best.index == 7 && best.in_padding == rank);
}

/* Each completes only if rank 0's MPI keeps working, in a wait long enough to sleep in. */
static void progress(void) {
  enum { COUNT = 1 << 20 };
  int *data = calloc(2 * COUNT, sizeof *data);
  MPI_Datatype strided;
  MPI_Request request;
  MPI_Type_vector(COUNT, 1, 2, MPI_INT, &strided);
  MPI_Type_commit(&strided);
  for (int sender = 0; sender < 2; sender++) {
    data[2 * COUNT - 2] = rank + 1;
    if (rank == 0) {
      if (sender == 0) MPI_Isend(data, 1, strided, 1, 0, MPI_COMM_WORLD, &request);
      else MPI_Irecv(data, 1, strided, 1, 0, MPI_COMM_WORLD, &request);
      plain();
      MPI_Wait(&request, MPI_STATUS_IGNORE);
    } else {
      usleep(50000);
      if (sender == 0) MPI_Recv(data, 1, strided, 0, 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
      else MPI_Ssend(data, 1, strided, 0, 0, MPI_COMM_WORLD);
      plain();
    }
    CHECK(data[2 * COUNT - 2] == sender + 1);
  }
}

static void *churn(void *parent) {
  for (int i = 0; i < (parent ? 10 : 2000); i++) {
    MPI_Comm comm;
    MPI_Comm_dup(parent ? *(MPI_Comm *)parent : MPI_COMM_WORLD, &comm);
    for (int call = 0; call < 3; call++) CHECK(sum(i + call, comm) == size * (i + call));
    MPI_Comm_free(&comm);
  }
  return NULL;
}

static void communicators(void) { churn(NULL); }

static void threads(void) {
  MPI_Comm comms[3];
  pthread_t all[3];
  for (int i = 0; i < 3; i++) MPI_Comm_dup(MPI_COMM_WORLD, &comms[i]);
  for (int i = 0; i < 3; i++) pthread_create(&all[i], NULL, churn, &comms[i]);
  for (int i = 0; i < 3; i++) pthread_join(all[i], NULL);
}

static void subtract(void *in, void *inout, int *count, MPI_Datatype *type) {
  (void)count, (void)type;
  *(int *)inout = *(int *)in - *(int *)inout;
}

static void passed(void) {
  int value = rank + 5, class;
  long double wide = 1;
  MPI_Op op;
  MPI_Request request;
  MPI_Comm between;
  MPI_Op_create(subtract, 0, &op);
  MPI_Allreduce(MPI_IN_PLACE, &value, 1, MPI_INT, op, MPI_COMM_WORLD);
  MPI_Allreduce(MPI_IN_PLACE, &wide, 1, MPI_LONG_DOUBLE, MPI_SUM, MPI_COMM_WORLD);
  MPI_Scan(MPI_IN_PLACE, &value, 1, MPI_INT, MPI_SUM, MPI_COMM_WORLD);
  MPI_Iallreduce(MPI_IN_PLACE, &value, 1, MPI_INT, MPI_SUM, MPI_COMM_WORLD, &request);
  MPI_Wait(&request, MPI_STATUS_IGNORE);
  CHECK(value == -3 && wide == 2 && sum(4, MPI_COMM_SELF) == 4);
  MPI_Intercomm_create(MPI_COMM_SELF, 0, MPI_COMM_WORLD, 1 - rank, 0, &between);
  MPI_Allreduce(&rank, &value, 1, MPI_INT, MPI_SUM, between);
  CHECK(value == 1 - rank);
  MPI_Comm_set_errhandler(MPI_COMM_WORLD, MPI_ERRORS_RETURN);
  MPI_Error_class(MPI_Bcast(&value, 1, MPI_INT, 2, MPI_COMM_WORLD), &class);
  CHECK(class == MPI_ERR_ROOT);
  plain();
}

__attribute__((noinline)) void counted_calls(int calls) {
  for (int value = 0; calls--;) MPI_Allreduce(MPI_IN_PLACE, &value, 1, MPI_INT, MPI_SUM, MPI_COMM_WORLD);
}

/* For callgrind, on one rank. */
static void counted(void) { plain(), counted_calls(1000); }

static int handled;

static void handle(MPI_Comm *comm, int *code, ...) { handled = *comm == MPI_COMM_WORLD ? *code : -1; }

static int mismatched(void) {
  int values[2] = {0};
  return MPI_Allreduce(MPI_IN_PLACE, values, 1 + rank, MPI_INT, MPI_SUM, MPI_COMM_WORLD);
}

static void fatal(void) { mismatched(); }

static void handler(void) {
  MPI_Errhandler ours;
  MPI_Comm_create_errhandler(handle, &ours);
  MPI_Comm_set_errhandler(MPI_COMM_WORLD, ours);
  char text[MPI_MAX_ERROR_STRING];
  int code = mismatched(), class, length;
  MPI_Error_class(code, &class);
  MPI_Error_string(code, text, &length);
  CHECK(code == handled && class == MPI_ERR_OTHER);
  printf("handled: %s\n", text);
}

static void aborted(void) {
  plain();
  if (rank == 1) MPI_Abort(MPI_COMM_WORLD, 42);
  plain();
}

static void late(void) {
  if (rank == 1) sleep(2);
  plain();
}

int main(int argc, char **argv) {
#define CASE(name) {#name, name}
  const struct { const char *name; void (*run)(void); } cases[] = {
      CASE(plain),  CASE(bits),  CASE(progress), CASE(communicators), CASE(threads),
      CASE(passed), CASE(fatal), CASE(handler),  CASE(aborted),       CASE(late),
      CASE(counted)};
  int level = strcmp(argv[1], "threads") ? MPI_THREAD_SINGLE : MPI_THREAD_MULTIPLE, provided;
  MPI_Init_thread(&argc, &argv, level, &provided);
  CHECK(provided >= level);
  MPI_Comm_rank(MPI_COMM_WORLD, &rank);
  MPI_Comm_size(MPI_COMM_WORLD, &size);
  for (size_t i = 0; i < sizeof cases / sizeof *cases; i++)
    if (!strcmp(argv[1], cases[i].name)) return cases[i].run(), MPI_Finalize();
  return 2;
}
