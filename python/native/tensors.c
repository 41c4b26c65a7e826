/* The torch backend's short way for a synchronous all_reduce of one dense tensor. The call takes
 * under a microsecond, and each line of Python around it would add as much.
 * python/collrs/torch/_shortcut.py sets it up. */

#include "core.h"
#include "dlpack.h"

/* Where the fields of torch's AllreduceOptions are. */
static Py_ssize_t op_offset, timeout_offset, async_offset;
static PyObject *options_type, *profiler_globals, *profiler_flag, *comm_name, *handle_name;
/* The library's operator for each of torch's, or -1. */
static signed char operators[256];
static const ExchangeApi *exchange;

/* The items of the tuple that describes a group. */
enum {
  MEMBER, QUEUED, PROMISED, MESSAGES, BATCH, COUNTER, ACQUIRE, RELEASE, END, GENERAL, FINISHED, ITEMS
};

static PyObject *prepare_shortcut(PyObject *Py_UNUSED(module), PyObject *arguments) {
  PyObject *capsule, *type, *globals;
  const char *table;
  Py_ssize_t length;
  if (!PyArg_ParseTuple(arguments, "OO(nnn)y#O!", &capsule, &type, &op_offset, &timeout_offset,
                        &async_offset, &table, &length, &PyDict_Type, &globals))
    return NULL;
  if (length != sizeof operators) return PyErr_Format(PyExc_ValueError, "the table is too short");
  const ExchangeApi *api = PyCapsule_GetPointer(capsule, "dlpack_exchange_api");
  if (!api || !(profiler_flag = PyUnicode_InternFromString("_is_profiler_enabled")) ||
      !(comm_name = PyUnicode_InternFromString("comm")) ||
      !(handle_name = PyUnicode_InternFromString("_handle")))
    return NULL;
  memcpy(operators, table, sizeof operators);
  options_type = Py_NewRef(type), profiler_globals = Py_NewRef(globals);
  if (api->major == 1 && api->describe) exchange = api;
  return PyBool_FromLong(exchange != NULL);
}

/* The operator of a synchronous call with no timeout of its own, or else -1. */
static int plain_operator(PyObject *options) {
  if ((PyObject *)Py_TYPE(options) != options_type) return -1;
  /* An object of pybind11 begins with the address of its C++ value. */
  const unsigned char *fields = *(const unsigned char **)(options + 1);
  int64_t timeout;
  memcpy(&timeout, fields + timeout_offset, sizeof timeout);
  return fields[async_offset] || timeout != -1 ? -1 : operators[fields[op_offset]];
}

/* The number of elements of a tensor in host memory and C order, or else 0. */
static size_t dense_count(const Tensor *tensor) {
  int64_t count = 1;
  for (int i = tensor->ndim - 1; i >= 0; count *= tensor->shape[i--])
    if (tensor->shape[i] != 1 && tensor->strides && tensor->strides[i] != count) return 0;
  return tensor->device_type == DL_CPU && tensor->lanes == 1 && tensor->bits % 8 == 0 ? count : 0;
}

static bool is_idle(PyObject *group) {
  for (int i = QUEUED; i <= BATCH; i++)
    if (PyObject_Size(PyTuple_GetItem(group, i)) != 0) return false;
  return PyDict_GetItem(profiler_globals, profiler_flag) == Py_False;
}

static collrsComm_t handle_of(PyObject *member) {
  PyObject *comm = PyObject_GetAttr(member, comm_name);
  PyObject *handle = comm ? PyObject_GetAttr(comm, handle_name) : NULL;
  collrsComm_t found = handle ? PyLong_AsVoidPtr(handle) : NULL;
  Py_XDECREF(comm);
  Py_XDECREF(handle);
  return found;
}

/* Gives up the turn, and has Python see to an error or to calls that were queued meanwhile. */
static PyObject *conclude(PyObject *group, bool good) {
  PyObject *kind = NULL, *error = NULL, *traceback = NULL, *ended;
  if (!good) {
    PyErr_Fetch(&kind, &error, &traceback);
    PyErr_NormalizeException(&kind, &error, &traceback);
  }
  if (good && PyObject_Size(PyTuple_GetItem(group, QUEUED)) == 0)
    ended = PyObject_CallNoArgs(PyTuple_GetItem(group, RELEASE));
  else
    ended = PyObject_CallFunctionObjArgs(PyTuple_GetItem(group, END), error, NULL);
  Py_XDECREF(kind);
  Py_XDECREF(error);
  Py_XDECREF(traceback);
  if (!ended) return NULL;
  Py_DECREF(ended);
  return Py_NewRef(PyTuple_GetItem(group, FINISHED));
}

/* Takes the group, the list of tensors and the options. */
static PyObject *all_reduce_tensor(PyObject *Py_UNUSED(module), PyObject *const *arguments,
                                   Py_ssize_t given) {
  if (given != 3 || !exchange || PyTuple_Size(arguments[0]) != ITEMS)
    return PyErr_Format(PyExc_TypeError, "allreduce takes a list of tensors and options");
  PyObject *group = arguments[0], *tensors = arguments[1];
  int op = plain_operator(arguments[2]), type;
  Tensor tensor;
  size_t count;
  collrsComm_t comm;
  if (op >= 0 && PyList_CheckExact(tensors) && PyList_Size(tensors) == 1 && is_idle(group) &&
      exchange->describe(PyList_GetItem(tensors, 0), &tensor) == 0 &&
      (count = dense_count(&tensor)) && tensor.data &&
      (op == collrsSum || (tensor.code != DL_COMPLEX && tensor.code != DL_BOOL)) &&
      (type = element_type(tensor.code, tensor.bits / 8)) >= 0 &&
      (comm = handle_of(PyTuple_GetItem(group, MEMBER)))) {
    PyObject *acquire = PyTuple_GetItem(group, ACQUIRE);
    PyObject *has_turn = PyObject_CallFunctionObjArgs(acquire, Py_False, NULL);
    Py_XDECREF(has_turn);
    if (has_turn == Py_True) {
      void *data = (char *)tensor.data + tensor.byte_offset;
      Wait wait;
      ++*(uint64_t *)PyLong_AsVoidPtr(PyTuple_GetItem(group, COUNTER));
      bool good = WAIT(&wait, comm, collrsAllReduce(data, data, count, type, op, comm, NULL));
      return conclude(group, good);
    }
  }
  /* The general way says what is wrong with a tensor that DLPack cannot describe. */
  PyErr_Clear();
  return PyObject_CallFunctionObjArgs(PyTuple_GetItem(group, GENERAL), tensors, arguments[2], NULL);
}

PyMethodDef tensor_functions[] = {
    {"prepare_shortcut", prepare_shortcut, METH_VARARGS, NULL},
    {"all_reduce_tensor", (PyCFunction)(void (*)(void))all_reduce_tensor, METH_FASTCALL, NULL},
    {NULL, NULL, 0, NULL},
};
