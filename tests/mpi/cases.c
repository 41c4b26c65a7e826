/* MPI programs that check themselves. The argument names one. */
#include <mpi.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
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

/* The ranks are in step, so rank 0 never waits, and only its allreduces can move its message. */
static void polling(void) {
  enum { COUNT = 1 << 16 };
  static int data[2 * COUNT];
  MPI_Datatype strided;
  MPI_Request request;
  MPI_Type_vector(COUNT, 1, 2, MPI_INT, &strided);
  MPI_Type_commit(&strided);
  if (rank == 0) MPI_Isend(data, 1, strided, 1, 0, MPI_COMM_WORLD, &request);
  else MPI_Irecv(data, 1, strided, 0, 0, MPI_COMM_WORLD, &request);
  for (int is_done = 0, calls = 0; !sum(is_done, MPI_COMM_WORLD); calls++) {
    if (rank == 0) usleep(100);
    else MPI_Test(&request, &is_done, MPI_STATUS_IGNORE);
    CHECK(calls < 5000);
  }
  MPI_Wait(&request, MPI_STATUS_IGNORE);
}

static double processor_seconds(void) { return clock() / (double)CLOCKS_PER_SEC; }

/* Prints the share of a core that rank 0 uses in a long Wait, blocking call and Waitany. */
static void asleep(void) {
  for (int way = 0, index; way < 3; way++) {
    MPI_Request request = MPI_REQUEST_NULL;
    double began = MPI_Wtime(), used = processor_seconds();
    int values[4] = {1};
    if (rank == 1) usleep(1500000);
    if (way == 1) *values = sum(1, MPI_COMM_WORLD);
    else MPI_Iallreduce(MPI_IN_PLACE, values, 4, MPI_INT, MPI_SUM, MPI_COMM_WORLD, &request);
    if (way == 2) MPI_Waitany(1, &request, &index, MPI_STATUS_IGNORE);
    else MPI_Wait(&request, MPI_STATUS_IGNORE);
    CHECK(*values == 2);
    if (rank == 0) printf("share %f\n", (processor_seconds() - used) / (MPI_Wtime() - began));
  }
}

/* Rank 0 is asleep in a barrier when rank 1 begins to need it. Prints the seconds for each need. */
static void needed(void) {
  enum { COUNT = 1000 };
  static int values[COUNT];
  static MPI_Request requests[COUNT];
  static MPI_Status statuses[COUNT];
  MPI_Win window;
  for (int is_window = 0; is_window < 2; is_window++) {
    if (is_window) MPI_Win_create(values, sizeof values, sizeof(int), MPI_INFO_NULL, MPI_COMM_WORLD, &window);
    for (int i = 0; i < COUNT && rank == 0 && !is_window; i++)
      MPI_Irecv(values + i, 1, MPI_INT, 1, 0, MPI_COMM_WORLD, requests + i);
    if (rank == 1) {
      usleep(100000);
      double began = MPI_Wtime();
      for (int i = 0; i < COUNT; i++) {
        if (!is_window) {
          MPI_Ssend(&i, 1, MPI_INT, 0, 0, MPI_COMM_WORLD);
          continue;
        }
        MPI_Win_lock(MPI_LOCK_EXCLUSIVE, 0, 0, window);
        MPI_Accumulate(&rank, 1, MPI_INT, 0, i, 1, MPI_INT, MPI_SUM, window);
        MPI_Win_unlock(0, window);
      }
      printf("each %g\n", (MPI_Wtime() - began) / COUNT);
    }
    MPI_Barrier(MPI_COMM_WORLD);
    if (rank == 0 && !is_window) MPI_Waitall(COUNT, requests, statuses);
  }
  MPI_Win_free(&window);
  CHECK(rank || values[COUNT - 1] == COUNT);
}

/* Requests outlive their type and their communicator, end in any order, and go on while a rank is
 * blocked in its MPI. */
static void started(void) {
  enum { COUNT = 1 << 19, MANY = 300, LARGE = 1024 };
  static int data[2 * COUNT], values[MANY][LARGE];
  MPI_Request requests[MANY];
  MPI_Datatype strided;
  MPI_Comm comm;
  MPI_Comm_dup(MPI_COMM_WORLD, &comm);
  MPI_Barrier(comm);
  MPI_Type_vector(COUNT, 1, 2, MPI_INT, &strided);
  MPI_Type_commit(&strided);
  data[2 * COUNT - 3] = data[2 * COUNT - 2] = rank + 1;
  MPI_Ibcast(data, 1, strided, 1, comm, requests);
  MPI_Type_free(&strided);
  for (int i = 1; i < MANY; i++) {
    values[i][0] = i;
    MPI_Iallreduce(MPI_IN_PLACE, values[i], LARGE, MPI_INT, MPI_SUM, comm, requests + i);
  }
  MPI_Comm_free(&comm);
  MPI_Comm_dup(MPI_COMM_WORLD, &comm);
  if (rank == 0) MPI_Recv(values, 1, MPI_INT, 1, 0, comm, MPI_STATUS_IGNORE);
  for (int i = MANY - 1; i >= MANY / 2; i--) MPI_Wait(requests + i, MPI_STATUS_IGNORE);
  if (rank == 1) MPI_Ssend(values, 1, MPI_INT, 0, 0, comm);
  CHECK(sum(1, comm) == 2);
  for (int i = 0; i < MANY; i++) MPI_Wait(requests + i, MPI_STATUS_IGNORE), CHECK(values[i][0] == 2 * i);
  CHECK(data[2 * COUNT - 3] == rank + 1 && data[2 * COUNT - 2] == 2);
}

static int sum_at_the_end(MPI_Comm comm, int key, void *value, void *state) {
  (void)key, (void)value, (void)state;
  CHECK(sum(1, comm) == size);
  return MPI_SUCCESS;
}

/* A callback uses a communicator that is being freed. The next, of one rank, gets its handle. */
static void callbacks(void) {
  int key;
  MPI_Comm comm;
  MPI_Comm_create_keyval(MPI_COMM_NULL_COPY_FN, sum_at_the_end, &key, NULL);
  for (int early = 0; early < 4; early++) {
    MPI_Comm_dup(MPI_COMM_WORLD, &comm);
    if (early >> rank & 1) MPI_Comm_set_attr(comm, key, NULL);
    CHECK(sum(1, comm) == size);
    if (!(early >> rank & 1)) MPI_Comm_set_attr(comm, key, NULL);
    MPI_Comm_free(&comm);
    MPI_Comm_split(MPI_COMM_WORLD, rank, 0, &comm);
    CHECK(sum(1, comm) == 1);
    MPI_Comm_free(&comm);
  }
}

/* Numbers at any address, as in a packed record. */
static void unaligned(void) {
  _Alignas(16) char bytes[32] = {0};
  double real = rank + 1;
  memcpy(bytes + 1, &real, 8), memcpy(bytes + 9, &rank, 4);
  MPI_Allreduce(MPI_IN_PLACE, bytes + 1, 1, MPI_DOUBLE, MPI_SUM, MPI_COMM_WORLD);
  MPI_Allreduce(bytes + 9, bytes + 13, 1, MPI_INT, MPI_LOR, MPI_COMM_WORLD);
  memcpy(&real, bytes + 1, 8);
  CHECK(real == 3 && bytes[13] == 1);
}

#ifdef MPI_SESSION_NULL
static void in_a_session(void) {
  MPI_Session session;
  MPI_Group group;
  MPI_Comm comm;
  MPI_Session_init(MPI_INFO_NULL, MPI_ERRORS_ARE_FATAL, &session);
  MPI_Group_from_session_pset(session, "mpi://WORLD", &group);
  MPI_Comm_create_from_group(group, "cases", MPI_INFO_NULL, MPI_ERRORS_ARE_FATAL, &comm);
  CHECK(sum(1, comm) == 2 && sum(2, comm) == 4);
  MPI_Group_free(&group), MPI_Comm_free(&comm), MPI_Session_finalize(&session);
}
#else
static void in_a_session(void) { CHECK(!"this MPI has sessions"); }
#endif

/* Absolute addresses, and a type that runs backwards. */
static void addresses(void) {
  int value = rank + 7, one = 1, values[2] = {rank, 5}, all[4];
  MPI_Aint address;
  MPI_Datatype absolute, backwards;
  MPI_Get_address(&value, &address);
  MPI_Type_create_hindexed(1, &one, &address, MPI_INT, &absolute);
  MPI_Type_create_resized(MPI_INT, 0, -(MPI_Aint)sizeof(int), &backwards);
  MPI_Type_commit(&absolute), MPI_Type_commit(&backwards);
  MPI_Bcast(MPI_BOTTOM, 1, absolute, 1, MPI_COMM_WORLD);
  MPI_Allgather(values, 2, MPI_INT, all + 3, 2, backwards, MPI_COMM_WORLD);
  CHECK(value == 8 && all[3] == 0 && all[2] == 5 && all[1] == 1 && all[0] == 5);
}

/* The type of a Fortran kind is predefined, though it has no name. */
static void kinds(void) {
  double values[2] = {rank, rank + 2};
  MPI_Datatype real, two;
  MPI_Type_create_f90_real(15, MPI_UNDEFINED, &real);
  MPI_Type_contiguous(2, real, &two);
  MPI_Type_commit(&two);
  MPI_Bcast(values, 1, two, 1, MPI_COMM_WORLD);
  CHECK(values[0] == 1 && values[1] == 3);
}

/* The blocks that are sent lie between those that are received, or on each other. */
static void interleaved(void) {
  int ones[2] = {1, 1}, even[2] = {0, 2}, same[2] = {0, 0}, data[4] = {rank, -1, rank + 2, -1};
  MPI_Alltoallv(data, ones, even, MPI_INT, data + 1, ones, even, MPI_INT, MPI_COMM_WORLD);
  CHECK(data[1] == 2 * rank && data[3] == 2 * rank + 1);
  MPI_Allgatherv(data + 2, 1, MPI_INT, data + 1, ones, even, MPI_INT, MPI_COMM_WORLD);
  CHECK(data[1] == 2 && data[3] == 3);
  MPI_Alltoallv(data, ones, same, MPI_INT, data + 1, ones, even, MPI_INT, MPI_COMM_WORLD);
  CHECK(data[1] == 0 && data[3] == 1);
  MPI_Gatherv(data + 2, 1, MPI_INT, data + 1, ones, even, MPI_INT, 0, MPI_COMM_WORLD);
  CHECK(rank || (data[1] == 2 && data[3] == 3));
  MPI_Scatterv(data, ones, even, MPI_INT, data + 1, 1, MPI_INT, 1, MPI_COMM_WORLD);
  CHECK(data[1] == 1 + 2 * rank);
}

/* Nothing to move, arguments that only the root reads, and the least alignment that C allows. */
static void sparse(void) {
  int none[2] = {0}, last[2] = {0, 1}, value = rank + 1, all[2] = {0};
  MPI_Allreduce(MPI_IN_PLACE, NULL, 0, MPI_INT, MPI_SUM, MPI_COMM_WORLD);
  MPI_Bcast(NULL, 0, MPI_INT, 0, MPI_COMM_WORLD);
  MPI_Alltoallv(NULL, none, none, MPI_INT, NULL, none, none, MPI_INT, MPI_COMM_WORLD);
  MPI_Gatherv(rank ? &value : NULL, rank, MPI_INT, rank ? NULL : all, rank ? NULL : last,
              rank ? NULL : none, rank ? MPI_DATATYPE_NULL : MPI_INT, 0, MPI_COMM_WORLD);
  MPI_Reduce_scatter(&value, rank ? all : NULL, last, MPI_INT, MPI_SUM, MPI_COMM_WORLD);
  CHECK(all[0] == 2 + rank);
  _Alignas(16) float parts[3] = {0, 1, rank};
  _Alignas(16) int pair[3] = {0, 4, 3 - rank};
  MPI_Allreduce(MPI_IN_PLACE, parts + 1, 1, MPI_C_FLOAT_COMPLEX, MPI_SUM, MPI_COMM_WORLD);
  MPI_Allreduce(MPI_IN_PLACE, pair + 1, 1, MPI_2INT, MPI_MAXLOC, MPI_COMM_WORLD);
  CHECK(parts[1] == 2 && parts[2] == 1 && pair[2] == 2);
}

/* Rank 0 may reach MPI_Finalize with a message that rank 1 needs before it joins the broadcast. */
static void buffered(void) {
  enum { COUNT = 1 << 20 };
  static int data[COUNT], room[2 * COUNT];
  MPI_Buffer_attach(room, sizeof room);
  if (rank == 0) MPI_Bsend(data, COUNT, MPI_INT, 1, 0, MPI_COMM_WORLD);
  else usleep(50000), MPI_Recv(data, COUNT, MPI_INT, 0, 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
  data[0] = rank + 1;
  MPI_Bcast(data, 1, MPI_INT, 0, MPI_COMM_WORLD);
  CHECK(data[0] == 1);
}

static void unusual(void) { addresses(), kinds(), interleaved(), sparse(), unaligned(), buffered(); }

#if MPI_VERSION < 4
/* This MPI lacks the large forms, so a program that looks for them finds the layer's. */
__attribute__((weak)) int MPI_Allreduce_c(), MPI_Alltoallv_c(), MPI_Gatherv_c(), MPI_Scatterv_c(),
    MPI_Reduce_scatter_c(), MPI_Allgather_c();
#endif

static void large(void) {
  MPI_Count one = 1, ones[2] = {1, 1};
  MPI_Aint swapped[2] = {1, 0};
  MPI_Comm world = MPI_COMM_WORLD;
  int value = rank + 1, all[2];
  void *volatile ignored = (void *)8;
  MPI_Allgather_c(&value, one, MPI_INT, all, one, MPI_INT, world);
  MPI_Alltoallv_c(MPI_IN_PLACE, ignored, ignored, MPI_INT, all, ones, swapped, MPI_INT, world);
  CHECK(all[0] == 2 - rank && all[1] == 2 - rank);
  MPI_Gatherv_c(&value, one, MPI_INT, all, rank ? ignored : ones, swapped, MPI_INT, 0, world);
  MPI_Scatterv_c(all, rank ? ignored : ones, swapped, MPI_INT, &value, one, MPI_INT, 0, world);
  CHECK(value == rank + 1);
  MPI_Reduce_scatter_c(all, &value, ones, MPI_INT, MPI_SUM, world);
  MPI_Allreduce_c(MPI_IN_PLACE, &value, one, MPI_INT, MPI_PROD, world);
  CHECK(value == 6);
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

/* None is freed, so each needs one of ours. */
static void many(void) {
  MPI_Comm comm;
  for (int i = 0; i < 1030; i++) MPI_Comm_dup(MPI_COMM_WORLD, &comm), CHECK(sum(i, comm) == size * i);
  for (int i = 1; i < 2048; i++) CHECK(sum(i, comm) == size * i);
}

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
  MPI_Ibarrier(MPI_COMM_WORLD, &request);
  MPI_Wait(&request, MPI_STATUS_IGNORE);
  CHECK(value == -1 - rank && wide == 2 && sum(4, MPI_COMM_SELF) == 4);
  MPI_Intercomm_create(MPI_COMM_SELF, 0, MPI_COMM_WORLD, 1 - rank, 0, &between);
  MPI_Allreduce(&rank, &value, 1, MPI_INT, MPI_SUM, between);
  CHECK(value == 1 - rank);
  MPI_Comm_set_errhandler(MPI_COMM_WORLD, MPI_ERRORS_RETURN);
  MPI_Error_class(MPI_Bcast(&value, 1, MPI_INT, 2, MPI_COMM_WORLD), &class);
  CHECK(class == MPI_ERR_ROOT);
  plain();
}

/* A call that is passed on as `routine`, `operator` or `small`. */
static void pass_on(int reason, MPI_Op op) {
  int value = 0;
  MPI_Request request;
  if (reason == 0) MPI_Scan(MPI_IN_PLACE, &value, 1, MPI_INT, MPI_SUM, MPI_COMM_WORLD);
  if (reason == 1) MPI_Allreduce(MPI_IN_PLACE, &value, 1, MPI_INT, op, MPI_COMM_WORLD);
  if (reason != 2) return;
  MPI_Iallreduce(MPI_IN_PLACE, &value, 1, MPI_INT, MPI_SUM, MPI_COMM_WORLD, &request);
  MPI_Wait(&request, MPI_STATUS_IGNORE);
}

__attribute__((noinline)) void counted_calls(int reason, MPI_Op op) {
  for (int i = 0; i < 100; i++) pass_on(reason, op);
}

/* For callgrind. */
static void counted(void) {
  MPI_Op op;
  MPI_Op_create(subtract, 0, &op);
  for (int reason = 0; reason < 3; reason++) pass_on(reason, op), counted_calls(reason, op);
}

static int handled;

static void handle(MPI_Comm *comm, int *code, ...) { handled = *comm == MPI_COMM_WORLD ? *code : -1; }

static int mismatched(void) {
  int values[1025] = {0};
  MPI_Request request;
  if (getenv("STARTED")) {
    int code = MPI_Iallreduce(MPI_IN_PLACE, values, 1024 + rank, MPI_INT, MPI_SUM, MPI_COMM_WORLD, &request);
    return code ? code : MPI_Wait(&request, MPI_STATUS_IGNORE);
  }
  return MPI_Allreduce(MPI_IN_PLACE, values, 1 + rank, MPI_INT, MPI_SUM, MPI_COMM_WORLD);
}

static void fatal(void) { mismatched(); }

static void first(void) {
  MPI_Comm comm;
  MPI_Comm_dup(MPI_COMM_WORLD, &comm);
  rank ? MPI_Barrier(comm) : sum(1, comm);
}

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

static void count_error(MPI_Comm *comm, int *code, ...) { (void)comm, (void)code, handled++; }

static int class_of(int code) { return MPI_Error_class(code, &code), code; }

/* A good receive and a failed allreduce, in each call that completes requests. The communicator is
 * freed first, and the next has its handle and a fatal handler. */
static void failed(void) {
  enum { WAIT, TEST, WAITANY, TESTANY, WAITALL, TESTALL, WAITSOME, TESTSOME, WAYS };
  static int values[1025];
  MPI_Errhandler counter;
  MPI_Comm_create_errhandler(count_error, &counter);
  for (int way = 0; way < WAYS; way++) {
    MPI_Comm comm;
    MPI_Request requests[2];
    MPI_Status statuses[2];
    int got, flag = 0, codes[2] = {-1, -1};
    MPI_Comm_dup(MPI_COMM_WORLD, &comm);
    MPI_Comm_set_errhandler(comm, counter);
    MPI_Barrier(comm);
    MPI_Irecv(&got, 1, MPI_INT, 0, 0, MPI_COMM_SELF, requests);
    MPI_Iallreduce(MPI_IN_PLACE, values, 1024 + rank, MPI_INT, MPI_SUM, comm, requests + 1);
    if (way % 2) MPI_Comm_free(&comm), MPI_Comm_dup(MPI_COMM_WORLD, &comm), MPI_Barrier(comm);
    handled = 0;
    /* These calls see the failure, and must leave it for the one that frees the request. */
    while (way != WAIT && way != WAITSOME && !flag) {
      int code = MPI_Request_get_status(requests[1], &flag, statuses);
      CHECK(class_of(code) == (flag ? MPI_ERR_OTHER : MPI_SUCCESS) && handled == flag);
    }
    handled = 0;
    if (way == TESTALL) CHECK(MPI_Testall(2, requests, &flag, statuses) == MPI_SUCCESS && !flag);
    MPI_Send(&rank, 1, MPI_INT, 0, 0, MPI_COMM_SELF);
    while (codes[0] < 0 || codes[1] < 0) {
      int code = 0, done = 1, which[2] = {codes[0] >= 0, 1};
      statuses[0].MPI_ERROR = statuses[1].MPI_ERROR = -1;
      if (way == WAIT) code = MPI_Wait(requests + *which, statuses);
      if (way == TEST) code = MPI_Test(requests + *which, &done, statuses);
      if (way == WAITANY) code = MPI_Waitany(2, requests, which, statuses);
      if (way == TESTANY) code = MPI_Testany(2, requests, which, &done, statuses);
      if (way == WAITALL) code = MPI_Waitall(2, requests, statuses), done = 2;
      if (way == TESTALL) code = MPI_Testall(2, requests, &done, statuses), done *= 2;
      if (way == WAITSOME) code = MPI_Waitsome(2, requests, &done, which, statuses);
      if (way == TESTSOME) code = MPI_Testsome(2, requests, &done, which, statuses);
      int is_in_status = way >= WAITALL && code != MPI_SUCCESS;
      CHECK((done || code == MPI_SUCCESS) && (!is_in_status || code == MPI_ERR_IN_STATUS));
      for (int i = 0; i < done; i++) CHECK((codes[which[i]] = is_in_status ? statuses[i].MPI_ERROR : code) >= 0);
    }
    CHECK(codes[0] == MPI_SUCCESS && class_of(codes[1]) == MPI_ERR_OTHER && handled == 1);
    CHECK(requests[0] == MPI_REQUEST_NULL && requests[1] == MPI_REQUEST_NULL);
    MPI_Comm_free(&comm);
  }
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

/* Rank 1 is late for the first collective of a grandchild of the world. */
static void late_at_first(void) {
  MPI_Comm copy, row;
  MPI_Comm_dup(MPI_COMM_WORLD, &copy);
  MPI_Comm_split(copy, 0, rank, &row);
  if (rank == 1) sleep(2);
  CHECK(sum(1, row) == size);
}

/* The standard promises neither of these, but programs rely on both. */
static void habits(void) {
  for (int i = 0, is_there, value; i < 100; i++) {
    if (rank == 1) MPI_Send(&i, 1, MPI_INT, 0, 0, MPI_COMM_WORLD);
    MPI_Barrier(MPI_COMM_WORLD);
    if (rank == 0) {
      MPI_Iprobe(1, 0, MPI_COMM_WORLD, &is_there, MPI_STATUS_IGNORE);
      CHECK(is_there);
      MPI_Recv(&value, 1, MPI_INT, 1, 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
    }
    MPI_Barrier(MPI_COMM_WORLD);
  }
  int cells[10] = {0}, counts[2] = {6, 6}, starts[2] = {0, 4};
  for (int i = 0; i < 10 && rank == 0; i++) cells[i] = i;
  MPI_Scatterv(cells, counts, starts, MPI_INT, rank ? cells : MPI_IN_PLACE, 6, MPI_INT, 0, MPI_COMM_WORLD);
  for (int i = 0; i < 6; i++) CHECK(cells[i] == starts[rank] + i);
}

/* Rank 1 starts the allreduce only once rank 0, in its wait for both, has done its part of the writing. */
static void files(void) {
  static int values[1024], sums[1024] = {1};
  char path[4096];
  MPI_File file;
  MPI_Datatype alternate;
  MPI_Request requests[2];
  MPI_Status statuses[2];
  snprintf(path, sizeof path, "%s/file", getenv("HOME"));
  MPI_File_open(MPI_COMM_WORLD, path, MPI_MODE_CREATE | MPI_MODE_WRONLY, MPI_INFO_NULL, &file);
  MPI_Type_vector(1024, 1, 2, MPI_INT, &alternate);
  MPI_Type_commit(&alternate);
  MPI_File_set_view(file, rank * sizeof(int), MPI_INT, alternate, "native", MPI_INFO_NULL);
  CHECK(MPI_File_iwrite_all(file, values, 1024, MPI_INT, requests) == MPI_SUCCESS);
  if (rank == 1) MPI_Wait(requests, statuses);
  MPI_Iallreduce(MPI_IN_PLACE, sums, 1024, MPI_INT, MPI_SUM, MPI_COMM_WORLD, requests + 1);
  MPI_Waitall(2, requests, statuses);
  CHECK(*sums == 2 && MPI_File_close(&file) == MPI_SUCCESS);
  MPI_Type_free(&alternate);
}

int main(int argc, char **argv) {
#define CASE(name) {#name, name}
  const struct { const char *name; void (*run)(void); } cases[] = {
      CASE(plain),  CASE(bits),  CASE(progress), CASE(communicators), CASE(threads),
      CASE(passed), CASE(fatal), CASE(handler),  CASE(aborted),       CASE(late),
      CASE(counted), CASE(unusual), CASE(first), CASE(large), CASE(many), CASE(failed),
      CASE(polling), CASE(asleep), CASE(needed), CASE(started), CASE(callbacks), CASE(in_a_session),
      CASE(late_at_first), CASE(habits), CASE(files)};
  if (!strcmp(argv[1], "only_a_session")) return in_a_session(), 0;
  int level = strcmp(argv[1], "threads") ? MPI_THREAD_SINGLE : MPI_THREAD_MULTIPLE, provided;
  MPI_Init_thread(&argc, &argv, level, &provided);
  CHECK(provided >= level);
  MPI_Comm_rank(MPI_COMM_WORLD, &rank);
  MPI_Comm_size(MPI_COMM_WORLD, &size);
  for (size_t i = 0; i < sizeof cases / sizeof *cases; i++)
    if (!strcmp(argv[1], cases[i].name)) return cases[i].run(), MPI_Finalize();
  return 2;
}
