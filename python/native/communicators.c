/* Making, querying and ending communicators. */

#include "core.h"

#include <math.h>
#include <time.h>

#define FUNCTION(name) static PyObject *name(PyObject *Py_UNUSED(module), PyObject *arguments)
#define PARSE(...) PyArg_ParseTuple(arguments, __VA_ARGS__)

/* The name is for the messages of the new communicator, and may be NULL. */
static collrsConfig_t named(const char *name) {
  collrsConfig_t config = COLLRS_CONFIG_INITIALIZER;
  config.commName = name;
  return config;
}

static int as_id(PyObject *bytes, void *id) {
  if (!PyBytes_Check(bytes) || PyBytes_Size(bytes) != COLLRS_UNIQUE_ID_BYTES) {
    refuse(collrsInvalidArgument, "a unique id is the %d bytes that collrs.unique_id() gives",
           COLLRS_UNIQUE_ID_BYTES);
    return 0;
  }
  memcpy(id, PyBytes_AsString(bytes), COLLRS_UNIQUE_ID_BYTES);
  return 1;
}

/* Under COLLRS_COMM_BLOCKING=0 the library forms a communicator in the background. */
static collrsResult_t settled(collrsResult_t result, collrsComm_t *polled) {
  while (result == collrsInProgress) {
    nanosleep(&(struct timespec){.tv_nsec = 200000}, NULL);
    collrsResult_t asked = collrsCommGetAsyncError(*polled, &result);
    if (asked != collrsSuccess) return asked;
  }
  return result;
}

/* A call can succeed after a signal handler has raised. */
static PyObject *adopt(bool good, collrsComm_t made) {
  if (good) return PyLong_FromVoidPtr(made);
  Py_BEGIN_ALLOW_THREADS;
  collrsCommAbort(made);
  Py_END_ALLOW_THREADS;
  return NULL;
}

/* Returns the handle that `call` stores in `made`. */
#define RETURN_MADE(parent, polled, call)                         \
  do {                                                            \
    collrsComm_t made = NULL;                                     \
    Wait wait;                                                    \
    bool good = WAIT(&wait, parent, settled(call, &polled));      \
    return adopt(good, made);                                     \
  } while (0)

FUNCTION(unique_id) {
  collrsComm_t comm;
  collrsUniqueId id;
  Wait wait;
  if (!PARSE("O&", as_pointer, &comm) ||
      !WAIT(&wait, comm, comm ? collrsCommGetUniqueId(comm, &id) : collrsGetUniqueId(&id)))
    return NULL;
  return PyBytes_FromStringAndSize(id.internal, sizeof id.internal);
}

FUNCTION(public_key) {
  collrsPublicKey key;
  if (!PARSE("") || !succeeded(collrsGetPublicKey(&key), NULL)) return NULL;
  return PyBytes_FromStringAndSize(key.internal, sizeof key.internal);
}

FUNCTION(unique_id_for) {
  const collrsPublicKey *keys;
  Py_ssize_t bytes;
  collrsUniqueId id;
  Wait wait;
  if (!PARSE("y#", &keys, &bytes) ||
      !WAIT(&wait, NULL, collrsGetUniqueIdForKeys(&id, bytes / sizeof *keys, keys)))
    return NULL;
  return PyBytes_FromStringAndSize(id.internal, sizeof id.internal);
}

FUNCTION(init_from_env) {
  if (!PARSE("")) return NULL;
  RETURN_MADE(NULL, made, collrsCommInitFromEnv(&made));
}

FUNCTION(init_alone) {
  if (!PARSE("")) return NULL;
  RETURN_MADE(NULL, made, collrsCommInitAll(&made, 1, NULL));
}

static collrsResult_t init_within(double seconds, collrsComm_t *made, int size, collrsUniqueId id,
                                  int rank, collrsConfig_t *config) {
  limit_waits(seconds);
  collrsResult_t result = collrsCommInitRankConfig(made, size, id, rank, config);
  limit_waits(INFINITY);
  return result;
}

FUNCTION(init_rank) {
  collrsUniqueId id;
  int rank, size;
  const char *name;
  double seconds = INFINITY;
  if (!PARSE("O&iiz|d", as_id, &id, &rank, &size, &name, &seconds)) return NULL;
  collrsConfig_t config = named(name);
  RETURN_MADE(NULL, made, init_within(seconds, &made, size, id, rank, &config));
}

FUNCTION(split) {
  collrsComm_t comm;
  int color, key;
  if (!PARSE("O&ii", as_pointer, &comm, &color, &key)) return NULL;
  RETURN_MADE(comm, comm, collrsCommSplit(comm, color, key, &made, NULL));
}

FUNCTION(split_mesh) {
  collrsComm_t comm;
  const int *shape, *axes;
  Py_ssize_t shape_bytes, axes_bytes;
  if (!PARSE("O&y#y#", as_pointer, &comm, &shape, &shape_bytes, &axes, &axes_bytes)) return NULL;
  int dimensions = shape_bytes / sizeof(int), count = axes_bytes / sizeof(int);
  RETURN_MADE(comm, comm, collrsCommSplitMesh(comm, dimensions, shape, count, axes, &made, NULL));
}

FUNCTION(shrink) {
  collrsComm_t comm;
  const int *excluded;
  Py_ssize_t bytes;
  int revoke;
  if (!PARSE("O&y#p", as_pointer, &comm, &excluded, &bytes, &revoke)) return NULL;
  int flags = revoke ? COLLRS_SHRINK_ABORT : COLLRS_SHRINK_DEFAULT;
  int count = bytes / sizeof(int);
  RETURN_MADE(comm, comm, collrsCommShrink(comm, excluded, count, &made, NULL, flags));
}

FUNCTION(recover) {
  collrsComm_t comm;
  int *members;
  unsigned long long *completed;
  if (!PARSE("O&O&O&", as_pointer, &comm, as_pointer, &members, as_pointer, &completed))
    return NULL;
  RETURN_MADE(comm, comm, collrsCommRecover(comm, &made, NULL, members, completed));
}

FUNCTION(grow) {
  collrsComm_t comm;
  PyObject *bytes;
  collrsUniqueId id;
  int rank, size;
  if (!PARSE("O&Oii", as_pointer, &comm, &bytes, &rank, &size)) return NULL;
  if (bytes != Py_None && !as_id(bytes, &id)) return NULL;
  const collrsUniqueId *given = bytes == Py_None ? NULL : &id;
  RETURN_MADE(comm, made, collrsCommGrow(comm, size, given, rank, &made, NULL));
}

static collrsResult_t revoke_comm(collrsComm_t comm) {
  return collrsCommRevoke(comm, COLLRS_REVOKE_DEFAULT);
}

/* From a signal handler, this ends the call that was interrupted, and `later` follows that. */
static PyObject *end(PyObject *arguments, Ending now, Ending later) {
  collrsComm_t comm;
  Wait wait;
  if (!PARSE("O&", as_pointer, &comm)) return NULL;
  return defer(comm, later) || WAIT(&wait, comm, now(comm)) ? Py_NewRef(Py_None) : NULL;
}

FUNCTION(destroy) { return end(arguments, collrsCommDestroy, collrsCommAbort); }

FUNCTION(abort_now) { return end(arguments, collrsCommAbort, collrsCommAbort); }

FUNCTION(revoke_now) { return end(arguments, revoke_comm, revoke_comm); }

FUNCTION(place) {
  collrsComm_t comm;
  int rank, size, cuda;
  if (!PARSE("O&", as_pointer, &comm) || !succeeded(collrsCommUserRank(comm, &rank), NULL) ||
      !succeeded(collrsCommCount(comm, &size), NULL) ||
      !succeeded(collrsCommUsesCuda(comm, &cuda), NULL))
    return NULL;
  return Py_BuildValue("iiN", rank, size, PyBool_FromLong(cuda));
}

FUNCTION(check) {
  collrsComm_t comm;
  collrsResult_t state;
  return PARSE("O&", as_pointer, &comm) && succeeded(collrsCommGetAsyncError(comm, &state), NULL) &&
                 succeeded(state, comm)
             ? Py_NewRef(Py_None)
             : NULL;
}

FUNCTION(diagnose) {
  collrsComm_t comm;
  collrsFault_t fault;
  int asks, size, failed = 0, absent = 0;
  Wait wait;
  if (!PARSE("O&p", as_pointer, &comm, &asks) || !succeeded(collrsCommCount(comm, &size), NULL))
    return NULL;
  int *ranks = PyMem_Calloc(2 * (size_t)size, sizeof *ranks);
  if (!ranks) return PyErr_NoMemory();
  PyObject *found = NULL;
  if (WAIT(&wait, NULL,
           collrsCommGetFault(comm, &fault, ranks, &failed, asks ? ranks + size : NULL,
                              asks ? &absent : NULL)))
    found = Py_BuildValue("iNN", fault, rank_list(ranks, failed), rank_list(ranks + size, absent));
  PyMem_Free(ranks);
  return found;
}

FUNCTION(set_timeout) {
  collrsComm_t comm;
  double seconds;
  if (!PARSE("O&d", as_pointer, &comm, &seconds)) return NULL;
  return succeeded(collrsCommSetTimeout(comm, seconds), NULL) ? Py_NewRef(Py_None) : NULL;
}

FUNCTION(fail_only_dependents) {
  collrsComm_t comm;
  return PARSE("O&", as_pointer, &comm) &&
                 succeeded(collrsCommSetExitPolicy(comm, collrsExitFailsDependents), NULL)
             ? Py_NewRef(Py_None)
             : NULL;
}

FUNCTION(end_collectives) {
  collrsComm_t comm;
  return PARSE("O&", as_pointer, &comm) && succeeded(collrsCommEndCollectives(comm), NULL)
             ? Py_NewRef(Py_None)
             : NULL;
}

FUNCTION(swap_length_limit) {
  collrsComm_t comm;
  Py_ssize_t bytes;
  size_t before;
  if (!PARSE("O&n", as_pointer, &comm, &bytes) ||
      !succeeded(collrsCommGetLengthLimit(comm, &before), NULL) ||
      !succeeded(collrsCommSetLengthLimit(comm, bytes), NULL))
    return NULL;
  return PyLong_FromSize_t(before);
}

FUNCTION(statistics) {
  collrsComm_t comm;
  int merged;
  collrsSnapshot_t snapshot = NULL;
  const char *json;
  Wait wait;
  if (!PARSE("O&p", as_pointer, &comm, &merged)) return NULL;
  bool good = merged ? WAIT(&wait, comm, collrsCommMergeStats(comm, &snapshot))
                     : WAIT(&wait, NULL, collrsCommSnapshotStats(comm, &snapshot));
  good = good && succeeded(collrsSnapshotGetJson(snapshot, &json), NULL);
  PyObject *text = good ? PyUnicode_FromString(json) : NULL;
  collrsSnapshotDestroy(snapshot);
  return text;
}

FUNCTION(add_statistic) {
  collrsComm_t comm;
  const char *name;
  unsigned long long value;
  if (!PARSE("O&sK", as_pointer, &comm, &name, &value)) return NULL;
  return succeeded(collrsCommAddStatistic(comm, name, value), NULL) ? Py_NewRef(Py_None) : NULL;
}

FUNCTION(reset_statistics) {
  collrsComm_t comm;
  if (!PARSE("O&", as_pointer, &comm)) return NULL;
  return succeeded(collrsCommResetStats(comm), NULL) ? Py_NewRef(Py_None) : NULL;
}

FUNCTION(version) {
  int code;
  return PARSE("") && succeeded(collrsGetVersion(&code), NULL) ? PyLong_FromLong(code) : NULL;
}

#define ENTRY(name) {#name, name, METH_VARARGS, NULL}

PyMethodDef communicator_functions[] = {
    ENTRY(unique_id), ENTRY(public_key), ENTRY(unique_id_for),
    ENTRY(init_from_env), ENTRY(init_alone), ENTRY(init_rank),
    ENTRY(split), ENTRY(split_mesh), ENTRY(shrink), ENTRY(recover), ENTRY(grow),
    ENTRY(destroy), ENTRY(abort_now), ENTRY(revoke_now),
    ENTRY(place), ENTRY(check), ENTRY(diagnose), ENTRY(set_timeout), ENTRY(swap_length_limit),
    ENTRY(fail_only_dependents), ENTRY(end_collectives),
    ENTRY(statistics), ENTRY(add_statistic), ENTRY(reset_statistics), ENTRY(version),
    {NULL, NULL, 0, NULL},
};
