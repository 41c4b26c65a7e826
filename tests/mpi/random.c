/* A random legal MPI program: collectives of every form, on changing communicators, with types that
 * differ between ranks, beside pending messages. Usage: random SEED STEPS FILE.
 *
 * Each rank writes FILE.RANK: a line for each step, with a hash of its whole output buffer, holes
 * included, or for a float reduction, the values. Rank 0 prints how many collectives it made. */
#include <mpi.h>
#include <stddef.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { MOST = 8, ROOM = 1 << 16, MESSAGE = 1 << 16 };

static uint64_t shared, own; /* The first is the same on all ranks. */
static int in[ROOM], out[ROOM], rank, size, step, calls;
static MPI_Comm comm;
static FILE *file;

static int draw(uint64_t *state, int below) {
  *state = *state * 6364136223846793005u + 1442695040888963407u;
  return (*state >> 33) % below;
}

static void note(const char *what, const void *data, size_t bytes) {
  uint64_t hash = 0;
  for (size_t i = 0; i < bytes / 4; i++) hash = (hash + ((const uint32_t *)data)[i]) * 1099511628211u;
  fprintf(file, "%d %s %llx\n", step, what, (unsigned long long)hash);
}

/* A type of which `*per_unit` elements hold four ints, within eight. The caller frees it. */
static MPI_Datatype random_type(int *per_unit) {
  MPI_Datatype type, inner;
  *per_unit = 1;
  switch (draw(&own, 7)) {
  case 0: MPI_Type_contiguous(4, MPI_INT, &type); break;
  case 1: MPI_Type_vector(2, 2, 3, MPI_INT, &type); break;
  case 2: MPI_Type_indexed(2, (int[]){1, 3}, (int[]){3, 0}, MPI_INT, &type); break;
  case 3: MPI_Type_indexed(2, (int[]){1, 3}, (int[]){0, 1}, MPI_INT, &type); break;
  case 4:
    MPI_Type_indexed(1, (int[]){4}, (int[]){2}, MPI_INT, &inner);
    MPI_Type_create_resized(inner, 0, 8 * sizeof(int), &type);
    MPI_Type_free(&inner);
    break;
  default: *per_unit = 4; return MPI_INT;
  }
  MPI_Type_commit(&type);
  return type;
}

/* Puts blocks in any order, with gaps, on both sides of the buffer's address. */
static void lay_out(const int *units, int per_unit, int *counts, int *places) {
  int at = -40, first = draw(&own, size);
  for (int i = 0; i < size; i++) {
    int block = (first + i) % size;
    counts[block] = units[block] * per_unit;
    places[block] = at * per_unit;
    at += units[block] + draw(&own, 3);
  }
}

/* Makes a call, or its non-blocking form, which a message on the same communicator overtakes. */
#define EITHER(blocking, started, ...) \
  (draw(dice, 3) ? blocking(__VA_ARGS__) : (started(__VA_ARGS__, requests), complete()))

static MPI_Request requests[2];

static int complete(void) {
  MPI_Status statuses[2];
  int which[2], flag, token;
  MPI_Irecv(&token, 1, MPI_INT, (rank + 1) % size, 1, comm, requests + 1);
  MPI_Send(&step, 1, MPI_INT, (rank + size - 1) % size, 1, comm);
  /* The dice are this rank's alone, and the number of turns must not change them. */
  for (int how = draw(&own, 9); requests[0] != MPI_REQUEST_NULL || requests[1] != MPI_REQUEST_NULL;) {
    MPI_Request *first = requests + (requests[0] == MPI_REQUEST_NULL);
    if (how == 0) MPI_Wait(first, statuses);
    if (how == 1) MPI_Waitall(2, requests, statuses);
    if (how == 2) MPI_Waitany(2, requests, which, statuses);
    if (how == 3) MPI_Waitsome(2, requests, &flag, which, statuses);
    if (how == 4) MPI_Test(first, &flag, statuses);
    if (how == 5) MPI_Testall(2, requests, &flag, statuses);
    if (how == 6) MPI_Testany(2, requests, which, &flag, statuses);
    if (how == 7) MPI_Testsome(2, requests, &flag, which, statuses);
    if (how == 8 && !MPI_Request_get_status(*first, &flag, statuses) && flag) MPI_Wait(first, statuses);
  }
  return 0;
}

static void move(uint64_t *dice) {
  int kind = draw(dice, 10), root = draw(dice, size), in_place = !draw(dice, 3);
  int most = draw(dice, 4) ? 4 : 800, units = draw(dice, most), table[MOST][MOST], a, b;
  for (int i = 0; i < size; i++)
    for (int j = 0; j < size; j++) table[i][j] = in_place && j < i ? table[j][i] : draw(dice, most);
  for (int i = 0, is_even = kind != 8 && !draw(dice, 3); i < size && is_even; i++) table[0][i] = units;
  MPI_Datatype from = random_type(&a), to = random_type(&b);
  int column[MOST], sent[MOST], sent_at[MOST], got[MOST], got_at[MOST];
  for (int i = 0; i < size; i++) column[i] = kind == 8 ? table[i][rank] : table[0][i];
  lay_out(table[kind == 8 ? rank : 0], a, sent, sent_at);
  lay_out(column, b, got, got_at);
  int *x = in + 400, *y = out + 400, n = units * a, m = units * b, here = in_place && rank == root;
  void *all_x = in_place ? MPI_IN_PLACE : x, *root_x = here ? MPI_IN_PLACE : x;
  void *root_y = here ? MPI_IN_PLACE : y;
  switch (kind) {
  case 0: EITHER(MPI_Bcast, MPI_Ibcast, y, m, to, root, comm); break;
  case 1: EITHER(MPI_Gather, MPI_Igather, root_x, n, from, y, m, to, root, comm); break;
  case 2: MPI_Gatherv(root_x, sent[rank], from, y, got, got_at, to, root, comm); break;
  case 3: EITHER(MPI_Scatter, MPI_Iscatter, x, n, from, root_y, m, to, root, comm); break;
  case 4: MPI_Scatterv(x, sent, sent_at, from, root_y, got[rank], to, root, comm); break;
  case 5: EITHER(MPI_Allgather, MPI_Iallgather, all_x, n, from, y, m, to, comm); break;
  case 6: MPI_Allgatherv(all_x, sent[rank], from, y, got, got_at, to, comm); break;
  case 7: EITHER(MPI_Alltoall, MPI_Ialltoall, all_x, n, from, y, m, to, comm); break;
  case 8: MPI_Alltoallv(all_x, sent, sent_at, from, y, got, got_at, to, comm); break;
  default: MPI_Barrier(comm);
  }
  char what[16];
  sprintf(what, "move-%d", kind);
  note(what, out, sizeof out);
  if (from != MPI_INT) MPI_Type_free(&from);
  if (to != MPI_INT) MPI_Type_free(&to);
}

/* Sets `bytes` bytes to a number of the kind `i`, `u`, `f` or `c`, small enough for any product. */
static void set(char *to, char kind, int bytes, int is_bool) {
  long value = draw(&own, is_bool ? 2 : 4) - (kind == 'i');
  double real = 0.5 + draw(&own, 1000) / 999.0;
  if (kind == 'c') set(to, 'f', bytes / 2, 0), set(to + bytes / 2, 'f', bytes / 2, 0);
  else if (kind == 'f' && bytes == 4) memcpy(to, &(float){real}, 4);
  else if (kind == 'f') memcpy(to, &real, 8);
  else memcpy(to, &value, bytes);
}

static void reduce(uint64_t *dice) {
  const MPI_Op ops[] = {MPI_SUM,  MPI_PROD, MPI_MIN, MPI_MAX,  MPI_BAND,   MPI_BOR,
                        MPI_BXOR, MPI_LAND, MPI_LOR, MPI_LXOR, MPI_MINLOC, MPI_MAXLOC};
  /* The type, its kind, the bytes of its value and its extent, and its range of `ops`. */
  const struct { MPI_Datatype type; char kind; int bytes, extent, first, end; } types[] = {
      {MPI_SIGNED_CHAR, 'i', 1, 1, 0, 10}, {MPI_UINT8_T, 'u', 1, 1, 0, 10},
      {MPI_SHORT, 'i', 2, 2, 0, 10},       {MPI_UNSIGNED_SHORT, 'u', 2, 2, 0, 10},
      {MPI_INT, 'i', 4, 4, 0, 10},         {MPI_UNSIGNED, 'u', 4, 4, 0, 10},
      {MPI_LONG, 'i', 8, 8, 0, 10},        {MPI_UINT64_T, 'u', 8, 8, 0, 10},
      {MPI_LONG_LONG, 'i', 8, 8, 0, 10},   {MPI_AINT, 'i', 8, 8, 0, 7},
      {MPI_FLOAT, 'f', 4, 4, 0, 4},        {MPI_DOUBLE, 'f', 8, 8, 0, 4},
      {MPI_C_FLOAT_COMPLEX, 'c', 8, 8, 0, 2}, {MPI_C_DOUBLE_COMPLEX, 'c', 16, 16, 0, 2},
      {MPI_C_BOOL, 'u', 1, 1, 7, 10},      {MPI_BYTE, 'u', 1, 1, 4, 7},
      {MPI_FLOAT_INT, 'f', 4, 8, 10, 12},  {MPI_DOUBLE_INT, 'f', 8, 16, 10, 12},
      {MPI_LONG_INT, 'i', 8, 16, 10, 12},  {MPI_SHORT_INT, 'i', 2, 8, 10, 12},
      {MPI_2INT, 'i', 4, 8, 10, 12}};
  int which = draw(dice, sizeof types / sizeof *types), form = draw(dice, 4);
  __typeof__(types[0]) t = types[which];
  int op = t.first + draw(dice, t.end - t.first), root = draw(dice, size), counts[MOST];
  int most = draw(dice, 4) ? 5 : 300, count = 1 + draw(dice, most), is_pair = op >= 10;
  int in_place = !draw(dice, 3) && (form != 1 || rank == root), index_at = t.bytes < 4 ? 4 : t.bytes;
  for (int i = 0, is_even = !draw(dice, 3); i < size; i++) counts[i] = is_even ? count : draw(dice, most);
  char *input = (char *)(in_place ? out : in), *y = (char *)out, what[32];
  for (int i = 0; i < most * size; i++) {
    set(input + i * t.extent, t.kind, t.bytes, t.type == MPI_C_BOOL);
    if (is_pair) memcpy(input + i * t.extent + index_at, &(int){draw(&own, 9)}, 4);
  }
  void *x = in_place ? MPI_IN_PLACE : input;
  if (form == 0) EITHER(MPI_Allreduce, MPI_Iallreduce, x, y, count, t.type, ops[op], comm);
  if (form == 1) EITHER(MPI_Reduce, MPI_Ireduce, x, y, count, t.type, ops[op], root, comm);
  if (form == 2) EITHER(MPI_Reduce_scatter_block, MPI_Ireduce_scatter_block, x, y, count, t.type, ops[op], comm);
  if (form == 3) MPI_Reduce_scatter(x, y, counts, t.type, ops[op], comm);
  int results = form == 3 ? counts[rank] : form == 1 && rank != root ? 0 : count;
  sprintf(what, "reduce-%d-%d-%d", form, which, op);
  if (op < 2 && (t.kind == 'f' || t.kind == 'c')) {
    int width = t.kind == 'c' ? t.bytes / 2 : t.bytes;
    fprintf(file, "%d %s %s", step, what, width == 4 ? "f32" : "f64");
    for (int at = 0; at < results * t.bytes; at += width) {
      union { float narrow; double wide; } value;
      memcpy(&value, y + at, width);
      fprintf(file, " %.17g", width == 4 ? value.narrow : value.wide);
    }
    fputc('\n', file);
    return;
  }
  /* An MPI may change a pair's padding, and what an in-place call leaves beyond its result. */
  for (int i = 0; is_pair && i < results; i++) {
    memset(y + i * t.extent + t.bytes, 0, index_at - t.bytes);
    memset(y + i * t.extent + index_at + 4, 0, t.extent - index_at - 4);
  }
  if (in_place) memset(y + results * t.extent, 0, (most * size - results) * t.extent);
  note(what, out, sizeof out);
}

static void collective(void) {
  uint64_t dice = draw(&shared, 1 << 30);
  for (int i = 0; i < ROOM; i++) in[i] = i * 31 + rank + step, out[i] = ~in[i];
  draw(&dice, 2) ? move(&dice) : reduce(&dice);
  calls++;
}

/* Rank 0 starts a strided message before a collective. Rank 1 completes it before it joins. */
static void collective_beside_message(void) {
  static int data[2 * MESSAGE];
  int sends = draw(&shared, 2);
  MPI_Datatype strided;
  MPI_Request request = MPI_REQUEST_NULL;
  MPI_Type_vector(MESSAGE, 1, 2, MPI_INT, &strided);
  MPI_Type_commit(&strided);
  for (int i = 0; i < 2 * MESSAGE; i++) data[i] = i + rank;
  if (rank == 0 && size > 1 && sends) MPI_Isend(data, 1, strided, 1, 0, comm, &request);
  if (rank == 0 && size > 1 && !sends) MPI_Irecv(data, 1, strided, 1, 0, comm, &request);
  if (rank == 1 && sends) MPI_Recv(data, 1, strided, 0, 0, comm, MPI_STATUS_IGNORE);
  if (rank == 1 && !sends) MPI_Ssend(data, 1, strided, 0, 0, comm);
  collective();
  MPI_Wait(&request, MPI_STATUS_IGNORE);
  MPI_Type_free(&strided);
  note("message", data, sizeof data);
}

int main(int argc, char **argv) {
  MPI_Init(&argc, &argv);
  int world_rank;
  char path[4096];
  MPI_Comm_rank(comm = MPI_COMM_WORLD, &world_rank);
  shared = atoi(argv[1]), own = shared * 1000 + world_rank + 1;
  snprintf(path, sizeof path, "%s.%d", argv[3], world_rank);
  file = fopen(path, "w");
  for (step = 0; step < atoi(argv[2]); step++) {
    if (!draw(&shared, 12)) {
      if (comm != MPI_COMM_WORLD) MPI_Comm_free(&comm);
      int how = draw(&shared, 4);
      comm = MPI_COMM_WORLD;
      if (how == 1) MPI_Comm_dup(MPI_COMM_WORLD, &comm);
      if (how > 1) MPI_Comm_split(MPI_COMM_WORLD, how == 2 && world_rank > 1, draw(&own, 9), &comm);
    }
    MPI_Comm_rank(comm, &rank);
    MPI_Comm_size(comm, &size);
    draw(&shared, 16) ? collective() : collective_beside_message();
  }
  fclose(file);
  if (world_rank == 0) printf("calls %d\n", calls);
  return MPI_Finalize();
}
