/* A timer that threads sleep on. Setting it and stopping it again wakes no one. */

#include "core.h"

#include <errno.h>
#include <fcntl.h>
#include <poll.h>
#include <sys/timerfd.h>
#include <unistd.h>

static PyObject *open_timer(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(arguments)) {
  int timer = timerfd_create(CLOCK_MONOTONIC, TFD_CLOEXEC | TFD_NONBLOCK);
  /* A program that has closed a standard descriptor may replace it later. */
  if (timer >= 0 && timer <= STDERR_FILENO) {
    int low = timer;
    timer = fcntl(low, F_DUPFD_CLOEXEC, STDERR_FILENO + 1);
    close(low);
  }
  return timer < 0 ? PyErr_SetFromErrno(PyExc_OSError) : PyLong_FromLong(timer);
}

static PyObject *set_timer(PyObject *Py_UNUSED(module), PyObject *arguments) {
  int timer;
  long nanoseconds;
  if (!PyArg_ParseTuple(arguments, "il", &timer, &nanoseconds)) return NULL;
  struct itimerspec when = {.it_value.tv_nsec = nanoseconds};
  if (timerfd_settime(timer, 0, &when, NULL) != 0) return PyErr_SetFromErrno(PyExc_OSError);
  return Py_NewRef(Py_None);
}

static PyObject *wait_timer(PyObject *Py_UNUSED(module), PyObject *arguments) {
  struct pollfd timer = {.events = POLLIN};
  int milliseconds, ready;
  unsigned long long rings = 0;
  if (!PyArg_ParseTuple(arguments, "ii", &timer.fd, &milliseconds)) return NULL;
  Py_BEGIN_ALLOW_THREADS;
  /* Of several threads that wake, only one can read. */
  do ready = poll(&timer, 1, milliseconds);
  while (ready < 0 ? errno == EINTR
                   : ready && read(timer.fd, &rings, sizeof rings) < 0 && errno == EAGAIN);
  Py_END_ALLOW_THREADS;
  return PyBool_FromLong(rings > 0);
}

PyMethodDef timer_functions[] = {
    {"open_timer", open_timer, METH_NOARGS, NULL},
    {"set_timer", set_timer, METH_VARARGS, NULL},
    {"wait_timer", wait_timer, METH_VARARGS, NULL},
    {NULL, NULL, 0, NULL},
};
