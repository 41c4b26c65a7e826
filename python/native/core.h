/* collrs._core: the part of the Python package that touches memory, the GIL and the C ABI.
 *
 * Handles and addresses cross into Python as integers, and the package keeps what they refer to
 * alive. python/collrs/_core.pyi describes each function.
 *
 * It keeps to the limited API of Python 3.11, and needs the GIL: a free-threaded Python turns that on
 * at the import. */

#ifndef COLLRS_PYTHON_CORE_H
#define COLLRS_PYTHON_CORE_H

#define PY_SSIZE_T_CLEAN
#include <Python.h>

#include <collrs.h>
#include <stdlib.h>
#include <string.h>

/* The code of an error about an element type, beside the library's result codes. */
#define WRONG_TYPE (-1)

typedef collrsResult_t (*Ending)(collrsComm_t);

/* A call into the library with the GIL released. */
typedef struct Wait {
  collrsComm_t comm;
  PyThreadState *thread;
  /* What a signal handler asked to be done to `comm` once the call has returned. */
  Ending deferred;
  bool stop;
  /* The call whose signal handler made this one. */
  struct Wait *outer;
} Wait;

/* waiting.c */
bool begin_wait(Wait *wait, collrsComm_t comm);
bool end_wait(Wait *wait, collrsResult_t result);
void limit_waits(double seconds);
bool defer(collrsComm_t comm, Ending ending);
bool succeeded(collrsResult_t result, collrsComm_t comm);
PyObject *refuse(int code, const char *format, ...);
PyObject *rank_list(const int *ranks, int count);
int as_pointer(PyObject *number, void *pointer);

/* Makes `call` on `comm` without the GIL. False, with an exception set, if it failed. */
#define WAIT(wait, comm, call) (begin_wait(wait, comm) && end_wait(wait, call))

/* arrays.c */
int element_type(int code, Py_ssize_t size);

bool add_array_types(PyObject *module);
bool add_memory_type(PyObject *module);

extern PyMethodDef array_functions[], call_functions[], communicator_functions[];
extern PyMethodDef memory_functions[], request_functions[], tensor_functions[], timer_functions[];
extern PyMethodDef waiting_functions[];

#endif
