/* Calls without the GIL, the signal handlers that run while one waits, and their errors. */

#include "core.h"

#include <math.h>
#include <time.h>

/* Python runs signal handlers on its main thread alone, and only that thread uses the rest. */
static unsigned long main_thread;
static bool has_check;
static Wait *innermost;

static bool on_main_thread(void) { return PyThread_get_thread_ident() == main_thread; }

static int run_signal_handlers(void *context) {
  (void)context;
  Wait *wait = innermost;
  /* Other code of this process may call the library too. */
  if (!wait || !wait->thread) return 0;
  if (!wait->stop) {
    PyEval_RestoreThread(wait->thread);
    wait->thread = NULL;
    wait->stop = PyErr_CheckSignals() != 0 || wait->deferred;
    wait->thread = PyEval_SaveThread();
  }
  return wait->stop;
}

static double now(void) {
  struct timespec time;
  clock_gettime(CLOCK_MONOTONIC, &time);
  return time.tv_sec + time.tv_nsec * 1e-9;
}

static int is_over(void *deadline) {
  return (on_main_thread() && run_signal_handlers(NULL)) || now() >= *(double *)deadline;
}

/* Interrupts this thread's waits after `seconds`, which may be infinite. It follows `begin_wait`. */
void limit_waits(double seconds) {
  static _Thread_local double deadline;
  deadline = now() + seconds;
  if (isfinite(seconds)) collrsSetInterruptCheck(is_over, &deadline);
  else collrsSetInterruptCheck(on_main_thread() ? run_signal_handlers : NULL, NULL);
}

/* The call on `comm` in which this thread is running a signal handler. It holds the engine. */
static Wait *interrupted_on(collrsComm_t comm) {
  Wait *wait = comm && on_main_thread() ? innermost : NULL;
  while (wait && wait->comm != comm) wait = wait->outer;
  return wait;
}

bool defer(collrsComm_t comm, Ending ending) {
  Wait *wait = interrupted_on(comm);
  if (wait) wait->deferred = ending;
  return wait != NULL;
}

bool begin_wait(Wait *wait, collrsComm_t comm) {
  *wait = (Wait){.comm = comm};
  if (on_main_thread()) {
    if (innermost && interrupted_on(comm)) {
      refuse(collrsInvalidUsage,
             "a signal handler cannot communicate on the communicator that its thread is waiting "
             "on; set a flag, or raise");
      return false;
    }
    if (!has_check) has_check = collrsSetInterruptCheck(run_signal_handlers, NULL) == collrsSuccess;
    wait->outer = innermost;
    innermost = wait;
  }
  wait->thread = PyEval_SaveThread();
  return true;
}

bool end_wait(Wait *wait, collrsResult_t result) {
  PyEval_RestoreThread(wait->thread);
  if (innermost == wait) innermost = wait->outer;
  /* A signal handler's exception goes before the error that it caused. */
  bool good = !(wait->stop && PyErr_Occurred()) && succeeded(result, wait->comm);
  if (wait->deferred) {
    Py_BEGIN_ALLOW_THREADS;
    wait->deferred(wait->comm);
    Py_END_ALLOW_THREADS;
  }
  return good;
}

PyObject *rank_list(const int *ranks, int count) {
  PyObject *list = PyList_New(count);
  for (int i = 0; list && i < count; i++) {
    PyObject *rank = PyLong_FromLong(ranks[i]);
    if (!rank || PyList_SetItem(list, i, rank) != 0) Py_CLEAR(list);
  }
  return list;
}

/* Takes over `text` and `ranks`. */
static PyObject *raise_error(int code, PyObject *text, int fault, PyObject *ranks, void *comm) {
  PyObject *errors = text && ranks ? PyImport_ImportModule("collrs._errors") : NULL;
  PyObject *error = errors ? PyObject_CallMethod(errors, "from_library", "iOiOK", code, text, fault,
                                                 ranks, (unsigned long long)(uintptr_t)comm)
                           : NULL;
  if (error) PyErr_SetObject((PyObject *)Py_TYPE(error), error);
  Py_XDECREF(error);
  Py_XDECREF(errors);
  Py_XDECREF(text);
  Py_XDECREF(ranks);
  return NULL;
}

bool succeeded(collrsResult_t result, collrsComm_t comm) {
  if (result == collrsSuccess) return true;
  const char *text;
  collrsFault_t fault;
  const int *ranks;
  int count;
  collrsGetErrorDetails(&text, &fault, &ranks, &count);
  raise_error(result, PyUnicode_FromString(text), fault, rank_list(ranks, count), comm);
  return false;
}

PyObject *refuse(int code, const char *format, ...) {
  va_list arguments;
  va_start(arguments, format);
  PyObject *text = PyUnicode_FromFormatV(format, arguments);
  va_end(arguments);
  return raise_error(code, text, collrsFaultNone, PyList_New(0), NULL);
}

/* A converter for "O&". */
int as_pointer(PyObject *number, void *pointer) {
  void *value = PyLong_AsVoidPtr(number);
  memcpy(pointer, &value, sizeof value);
  return value || !PyErr_Occurred();
}

static PyObject *set_main_thread(PyObject *Py_UNUSED(module), PyObject *identity) {
  main_thread = PyLong_AsUnsignedLong(identity);
  has_check = false;
  innermost = NULL;
  return PyErr_Occurred() ? NULL : Py_NewRef(Py_None);
}

PyMethodDef waiting_functions[] = {
    {"set_main_thread", set_main_thread, METH_O, NULL},
    {NULL, NULL, 0, NULL},
};
