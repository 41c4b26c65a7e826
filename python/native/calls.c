/* Makes the calls that Python describes as tuples: alone, together, or in the background. */

#include "core.h"

/* As in python/collrs/_calls.py. */
typedef enum {
  ALL_REDUCE, BROADCAST, REDUCE, ALL_GATHER, REDUCE_SCATTER, ALL_TO_ALL, GATHER, SCATTER, BARRIER,
  SEND, RECV, ALL_GATHER_V, REDUCE_SCATTER_V, GATHER_V, SCATTER_V, ALL_TO_ALL_V,
  BROADCAST_BYTES, ALL_GATHER_BYTES, SPARSE_ALL_TO_ALL, SEND_BYTES, RECV_BYTES,
} Routine;

#define FIELDS 8
#define MOST_TABLES 6

typedef struct {
  Routine routine;
  void *send, *recv, *stream;
  size_t count;
  int type, op, peer;
  /* Of a pre-multiplied sum. */
  const char *scalar;
  /* The arrays and the result variables that the routine takes, in its order. */
  void *tables[MOST_TABLES];
  size_t lengths[MOST_TABLES];
} Call;

static bool as_int(PyObject *number, int *out) {
  int overflow;
  long value = PyLong_AsLongAndOverflow(number, &overflow);
  if (value == -1 && PyErr_Occurred()) return false;
  *out = (int)value;
  if (!overflow && *out == value) return true;
  refuse(collrsInvalidArgument, "%S is out of range for a rank or a tag", number);
  return false;
}

static bool parse(PyObject *tuple, Call *call) {
  Py_ssize_t size = PyTuple_Size(tuple);
  if (size < FIELDS - 1 || size > FIELDS + MOST_TABLES) return PyErr_BadArgument();
  PyObject *field[FIELDS];
  for (int i = 0; i < FIELDS; i++) field[i] = i < size ? PyTuple_GetItem(tuple, i) : Py_None;
  *call = (Call){.routine = PyLong_AsLong(field[0]), .count = PyLong_AsSize_t(field[3])};
  if (PyBytes_Check(field[5])) call->scalar = PyBytes_AsString(field[5]);
  if (!as_pointer(field[1], &call->send) || !as_pointer(field[2], &call->recv) ||
      !as_int(field[4], &call->type) || !(call->scalar || as_int(field[5], &call->op)) ||
      !as_int(field[6], &call->peer) ||
      !(field[7] == Py_None || as_pointer(field[7], &call->stream)))
    return false;
  for (int i = 0; i < size - FIELDS; i++) {
    PyObject *table = PyTuple_GetItem(tuple, FIELDS + i);
    Py_buffer view;
    if (table == Py_None) continue;
    if (PyObject_GetBuffer(table, &view, PyBUF_WRITABLE) != 0) return false;
    call->tables[i] = view.buf;
    call->lengths[i] = view.len / view.itemsize;
    PyBuffer_Release(&view);
  }
  return true;
}

static collrsResult_t dispatch(const Call *call, collrsRedOp_t op, collrsComm_t comm) {
  void *send = call->send, *recv = call->recv, *stream = call->stream, *const *table = call->tables;
  size_t count = call->count;
  collrsDataType_t type = call->type;
  int peer = call->peer, tag = call->op;
  switch (call->routine) {
    case ALL_REDUCE: return collrsAllReduce(send, recv, count, type, op, comm, stream);
    case BROADCAST: return collrsBroadcast(send, recv, count, type, peer, comm, stream);
    case REDUCE: return collrsReduce(send, recv, count, type, op, peer, comm, stream);
    case ALL_GATHER: return collrsAllGather(send, recv, count, type, comm, stream);
    case REDUCE_SCATTER: return collrsReduceScatter(send, recv, count, type, op, comm, stream);
    case ALL_TO_ALL: return collrsAlltoAll(send, recv, count, type, comm, stream);
    case GATHER: return collrsGather(send, recv, count, type, peer, comm, stream);
    case SCATTER: return collrsScatter(send, recv, count, type, peer, comm, stream);
    case BARRIER: return collrsBarrier(comm, stream);
    case SEND: return collrsSendTagged(send, count, type, peer, tag, comm, stream);
    case RECV: return collrsRecvTagged(recv, count, type, peer, tag, table[0], comm, stream);
    case ALL_GATHER_V:
      return collrsAllGatherV(send, count, recv, table[0], table[1], type, comm, stream);
    case REDUCE_SCATTER_V:
      return collrsReduceScatterV(send, table[0], table[1], recv, count, type, op, comm, stream);
    case GATHER_V:
      return collrsGatherV(send, count, recv, table[0], table[1], type, peer, comm, stream);
    case SCATTER_V:
      return collrsScatterV(send, table[0], table[1], recv, count, type, peer, comm, stream);
    case ALL_TO_ALL_V:
      return collrsAlltoAllV(send, table[0], table[1], recv, table[2], table[3], type, comm,
                             stream);
    case BROADCAST_BYTES: return collrsBroadcastBytes(send, count, table[0], peer, comm, stream);
    case ALL_GATHER_BYTES: return collrsAllGatherBytes(send, count, table[0], comm, stream);
    case SPARSE_ALL_TO_ALL:
      return collrsSparseAlltoAll(table[0], call->lengths[0], table[1], table[2], table[3],
                                  table[4], call->lengths[4], table[5], comm, stream);
    /* These have flags in the type's place. */
    case SEND_BYTES: return collrsSendFlags(send, count, peer, tag, call->type, comm);
    case RECV_BYTES:
      return collrsRecvFlags(recv, count, peer, tag, call->type, table[0], NULL, comm);
  }
  return collrsInternalError;
}

static collrsResult_t make(const Call *call, collrsComm_t comm) {
  collrsRedOp_t op = call->op;
  if (!call->scalar) return dispatch(call, op, comm);
  collrsResult_t result =
      collrsRedOpCreatePreMulSum(&op, call->scalar, call->type, collrsScalarHostImmediate, comm);
  if (result != collrsSuccess) return result;
  result = dispatch(call, op, comm);
  collrsRedOpDestroy(op, comm);
  return result;
}

/* A call that fails cancels the group, whose end repeats the error. */
static collrsResult_t make_all(const Call *calls, Py_ssize_t count, collrsComm_t comm,
                               collrsRequest_t *request) {
  collrsResult_t result = collrsGroupStart();
  for (Py_ssize_t i = 0; i < count && result == collrsSuccess; i++) result = make(&calls[i], comm);
  collrsResult_t end = request ? collrsGroupEndAsync(request) : collrsGroupEnd();
  return result == collrsSuccess ? end : result;
}

static PyObject *run(PyObject *Py_UNUSED(module), PyObject *const *arguments, Py_ssize_t count) {
  collrsComm_t comm;
  Call call;
  Wait wait;
  if (count != 2) return PyErr_Format(PyExc_TypeError, "run takes a handle and a call");
  if (!as_pointer(arguments[0], &comm) || !parse(arguments[1], &call)) return NULL;
  return WAIT(&wait, comm, make(&call, comm)) ? Py_NewRef(Py_None) : NULL;
}

static bool launch(PyObject *arguments, collrsRequest_t *request) {
  collrsComm_t comm;
  PyObject *tuples;
  Wait wait;
  if (!PyArg_ParseTuple(arguments, "O&O!", as_pointer, &comm, &PyList_Type, &tuples)) return false;
  Py_ssize_t count = PyList_Size(tuples);
  Call *calls = PyMem_Calloc(count, sizeof *calls);
  bool good = calls || PyErr_NoMemory();
  for (Py_ssize_t i = 0; good && i < count; i++) good = parse(PyList_GetItem(tuples, i), &calls[i]);
  good = good && WAIT(&wait, comm, make_all(calls, count, comm, request));
  PyMem_Free(calls);
  return good;
}

static PyObject *run_group(PyObject *Py_UNUSED(module), PyObject *arguments) {
  return launch(arguments, NULL) ? Py_NewRef(Py_None) : NULL;
}

static PyObject *start_group(PyObject *Py_UNUSED(module), PyObject *arguments) {
  collrsRequest_t request;
  return launch(arguments, &request) ? PyLong_FromVoidPtr(request) : NULL;
}

PyMethodDef call_functions[] = {
    {"run", (PyCFunction)(void (*)(void))run, METH_FASTCALL, NULL},
    {"run_group", run_group, METH_VARARGS, NULL},
    {"start_group", start_group, METH_VARARGS, NULL},
    {NULL, NULL, 0, NULL},
};
