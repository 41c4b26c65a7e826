/* Turns buffers and DLPack capsules into spans: runs of elements in C order. An array that is not
 * laid out so is copied, and its span has a function that copies it back. */

#include "core.h"
#include "dlpack.h"

#define MOST_DIMENSIONS 64

/* Strides are in bytes. */
typedef struct {
  char *start;
  int dimensions;
  Py_ssize_t item, count, shape[MOST_DIMENSIONS], strides[MOST_DIMENSIONS];
} Layout;

typedef struct {
  Layout layout;
  PyObject *owner;
  _Alignas(16) char packed[];
} Copy;

static PyTypeObject *span_type;

/* The library's type for a DLPack code and a size in bytes, or -1. */
int element_type(int code, Py_ssize_t size) {
  static const int types[][3] = {
      {DL_FLOAT, 4, collrsFloat32},       {DL_FLOAT, 8, collrsFloat64},
      {DL_FLOAT, 2, collrsFloat16},       {DL_BFLOAT, 2, collrsBfloat16},
      {DL_INT, 1, collrsInt8},            {DL_INT, 2, collrsInt16},
      {DL_INT, 4, collrsInt32},           {DL_INT, 8, collrsInt64},
      {DL_UINT, 1, collrsUint8},          {DL_UINT, 2, collrsUint16},
      {DL_UINT, 4, collrsUint32},         {DL_UINT, 8, collrsUint64},
      {DL_COMPLEX, 4, collrsComplex32},   {DL_COMPLEX, 8, collrsComplex64},
      {DL_COMPLEX, 16, collrsComplex128}, {DL_BOOL, 1, collrsBool},
      {DL_E4M3, 1, collrsFloat8e4m3},     {DL_E5M2, 1, collrsFloat8e5m2},
  };
  for (size_t i = 0; i < sizeof types / sizeof *types; i++)
    if (types[i][0] == code && types[i][1] == size) return types[i][2];
  return -1;
}

/* The DLPack code for a buffer's format, or -1. */
static int code_of_format(const char *format) {
  if (*format && strchr(PY_LITTLE_ENDIAN ? "@^=<" : "@^=>!", *format)) format++;
  bool is_complex = *format == 'Z';
  format += is_complex;
  if (!format[0] || format[1]) return -1;
  if (strchr("efd", *format)) return is_complex ? DL_COMPLEX : DL_FLOAT;
  if (strchr("FD", *format)) return DL_COMPLEX;
  if (strchr("bhilqn", *format)) return DL_INT;
  if (strchr("BHILQNc", *format)) return DL_UINT;
  return *format == '?' ? DL_BOOL : -1;
}

/* Merges the dimensions that follow each other in memory, and drops those of one element. */
static void simplify(Layout *layout) {
  int kept = 0;
  layout->count = 1;
  for (int i = 0; i < layout->dimensions; i++) {
    Py_ssize_t length = layout->shape[i], stride = layout->strides[i];
    layout->count *= length;
    if (length == 1) continue;
    if (kept && layout->strides[kept - 1] == length * stride) length *= layout->shape[--kept];
    layout->shape[kept] = length;
    layout->strides[kept++] = stride;
  }
  layout->dimensions = layout->count ? kept : 0;
}

static inline void copy_row(char *to, Py_ssize_t to_step, const char *from, Py_ssize_t from_step,
                            Py_ssize_t length, size_t item) {
  for (Py_ssize_t i = 0; i < length; i++) memcpy(to + i * to_step, from + i * from_step, item);
}

/* Copies from dimension `level` inwards, and gives the end of what it used of `packed`. */
static char *transfer(const Layout *layout, int level, char *array, char *packed, bool back) {
  Py_ssize_t length = layout->shape[level], stride = layout->strides[level], item = layout->item;
  if (level + 1 < layout->dimensions) {
    for (Py_ssize_t i = 0; i < length; i++)
      packed = transfer(layout, level + 1, array + i * stride, packed, back);
    return packed;
  }
  char *to = back ? array : packed, *from = back ? packed : array;
  Py_ssize_t to_step = back ? stride : item, from_step = back ? item : stride;
  /* A constant size makes each copy one instruction. */
  if (stride == item) memcpy(to, from, length * item);
  else if (item == 4) copy_row(to, to_step, from, from_step, length, 4);
  else if (item == 8) copy_row(to, to_step, from, from_step, length, 8);
  else copy_row(to, to_step, from, from_step, length, item);
  return packed + length * item;
}

static void transfer_all(Copy *copy, bool back) {
  Py_BEGIN_ALLOW_THREADS;
  transfer(&copy->layout, 0, copy->layout.start, copy->packed, back);
  Py_END_ALLOW_THREADS;
}

static PyObject *copy_back(PyObject *capsule, PyObject *Py_UNUSED(arguments)) {
  transfer_all(PyCapsule_GetPointer(capsule, NULL), true);
  return Py_NewRef(Py_None);
}

static void free_copy(PyObject *capsule) {
  Copy *copy = PyCapsule_GetPointer(capsule, NULL);
  Py_DECREF(copy->owner);
  free(copy);
}

static PyObject *new_span(void *start, Py_ssize_t count, int type, PyObject *owner, PyObject *flush,
                          PyObject *stream) {
  PyObject *fields[] = {PyLong_FromVoidPtr(start), PyLong_FromSsize_t(count), PyLong_FromLong(type),
                        Py_NewRef(owner),          Py_NewRef(flush),          Py_NewRef(stream)};
  PyObject *span = fields[0] && fields[1] && fields[2] ? PyStructSequence_New(span_type) : NULL;
  for (int i = 0; i < 6; i++) {
    if (span) PyStructSequence_SetItem(span, i, fields[i]);
    else Py_XDECREF(fields[i]);
  }
  return span;
}

static PyObject *span_of_copy(const Layout *layout, int type, PyObject *owner, bool written) {
  static PyMethodDef method = {"flush", copy_back, METH_NOARGS, NULL};
  for (int i = 0; written && i < layout->dimensions; i++)
    if (layout->strides[i] == 0)
      return refuse(collrsInvalidArgument,
                    "the output is a broadcast view, whose elements overlap");
  Copy *copy = malloc(sizeof *copy + layout->count * layout->item);
  PyObject *capsule = copy ? PyCapsule_New(copy, NULL, free_copy) : PyErr_NoMemory();
  if (!capsule) {
    free(copy);
    return NULL;
  }
  copy->layout = *layout;
  copy->owner = Py_NewRef(owner);
  /* An output is read too: a call may leave parts of it as they are. */
  transfer_all(copy, false);
  PyObject *flush = written ? PyCFunction_NewEx(&method, capsule, NULL) : Py_NewRef(Py_None);
  PyObject *span =
      flush ? new_span(copy->packed, layout->count, type, capsule, flush, Py_None) : NULL;
  Py_XDECREF(flush);
  Py_DECREF(capsule);
  return span;
}

/* `stream` is None for host memory. */
static PyObject *span_of(Layout *layout, int type, PyObject *owner, bool written,
                         PyObject *stream) {
  simplify(layout);
  if (layout->dimensions == 0 || (layout->dimensions == 1 && layout->strides[0] == layout->item))
    return new_span(layout->start, layout->count, type, owner, Py_None, stream);
  if (stream != Py_None)
    return refuse(collrsInvalidArgument, "an array in device memory must be C-contiguous");
  return span_of_copy(layout, type, owner, written);
}

static PyObject *refuse_read_only(void) {
  return refuse(collrsInvalidArgument, "the output is read-only");
}

static PyObject *from_buffer(PyObject *Py_UNUSED(module), PyObject *const *arguments,
                             Py_ssize_t count) {
  if (count < 2) return PyErr_Format(PyExc_TypeError, "from_buffer takes an array and a flag");
  bool written = arguments[1] == Py_True;
  /* While this lives, the exporter cannot move or free its memory. */
  PyObject *owner = PyMemoryView_FromObject(arguments[0]), *span = NULL;
  Py_buffer view;
  if (owner && PyObject_GetBuffer(owner, &view, PyBUF_RECORDS_RO) == 0) {
    int type = element_type(code_of_format(view.format), view.itemsize);
    if (type < 0) {
      refuse(WRONG_TYPE, "unsupported element type: buffer format '%s'", view.format);
    } else if (written && view.readonly) {
      refuse_read_only();
    } else {
      Layout layout;
      layout.start = view.buf, layout.item = view.itemsize, layout.dimensions = view.ndim;
      for (int i = 0; i < view.ndim; i++)
        layout.shape[i] = view.shape[i], layout.strides[i] = view.strides[i];
      span = span_of(&layout, type, owner, written, Py_None);
    }
    PyBuffer_Release(&view);
  }
  Py_XDECREF(owner);
  return span;
}

static PyObject *is_versioned(PyObject *Py_UNUSED(module), PyObject *capsule) {
  return PyBool_FromLong(PyCapsule_IsValid(capsule, "dltensor_versioned"));
}

/* The capsule is left unconsumed, so that it releases the tensor when the span goes. */
static PyObject *from_dlpack(PyObject *Py_UNUSED(module), PyObject *arguments) {
  PyObject *capsule, *stream;
  int written;
  if (!PyArg_ParseTuple(arguments, "OpO", &capsule, &written, &stream)) return NULL;
  const Tensor *tensor;
  if (PyCapsule_IsValid(capsule, "dltensor_versioned")) {
    const VersionedTensor *versioned = PyCapsule_GetPointer(capsule, "dltensor_versioned");
    if (versioned->major != 1)
      return refuse(collrsInvalidArgument, "unsupported DLPack version %u", versioned->major);
    if (written && versioned->flags & (DL_READ_ONLY | DL_COPIED)) return refuse_read_only();
    tensor = &versioned->tensor;
  } else if (!(tensor = PyCapsule_GetPointer(capsule, "dltensor"))) {
    return NULL;
  }
  Layout layout;
  layout.start = (char *)tensor->data + tensor->byte_offset;
  layout.item = tensor->bits / 8, layout.dimensions = tensor->ndim;
  bool is_plain = tensor->lanes == 1 && tensor->bits % 8 == 0;
  int type = is_plain ? element_type(tensor->code, layout.item) : -1;
  if (type < 0)
    return refuse(WRONG_TYPE, "unsupported element type: DLPack code %d, with %d lanes of %d bits",
                  tensor->code, tensor->lanes, tensor->bits);
  if (tensor->ndim > MOST_DIMENSIONS)
    return refuse(collrsInvalidArgument, "the array has over %d dimensions", MOST_DIMENSIONS);
  Py_ssize_t dense = 1;
  for (int i = tensor->ndim - 1; i >= 0; dense *= tensor->shape[i--]) {
    layout.shape[i] = tensor->shape[i];
    layout.strides[i] = (tensor->strides ? tensor->strides[i] : dense) * layout.item;
  }
  return span_of(&layout, type, capsule, written, stream);
}

/* Several times faster than calling the type. */
static PyObject *make_span(PyObject *Py_UNUSED(module), PyObject *const *fields, Py_ssize_t count) {
  if (count != 6) return PyErr_Format(PyExc_TypeError, "a span has 6 fields");
  PyObject *span = PyStructSequence_New(span_type);
  for (int i = 0; span && i < count; i++) PyStructSequence_SetItem(span, i, Py_NewRef(fields[i]));
  return span;
}

bool add_array_types(PyObject *module) {
  static PyStructSequence_Field fields[] = {
      {"address", NULL}, {"length", NULL}, {"type", NULL}, {"owner", NULL},
      {"flush", NULL},   {"stream", NULL}, {NULL, NULL},
  };
  static PyStructSequence_Desc description = {"collrs._core.Span", NULL, fields, 6};
  span_type = PyStructSequence_NewType(&description);
  return span_type && PyModule_AddType(module, span_type) == 0;
}

PyMethodDef array_functions[] = {
    {"from_buffer", (PyCFunction)(void (*)(void))from_buffer, METH_FASTCALL, NULL},
    {"make_span", (PyCFunction)(void (*)(void))make_span, METH_FASTCALL, NULL},
    {"from_dlpack", from_dlpack, METH_VARARGS, NULL},
    {"is_versioned", is_versioned, METH_O, NULL},
    {NULL, NULL, 0, NULL},
};
