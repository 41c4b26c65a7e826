#include "core.h"

static struct PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "collrs._core",
                                        .m_size = -1};

PyMODINIT_FUNC PyInit__core(void) {
  PyMethodDef *tables[] = {array_functions,  call_functions,    communicator_functions,
                           memory_functions, request_functions, tensor_functions,
                           timer_functions,  waiting_functions};
  PyObject *module = PyModule_Create(&definition);
  bool made = module && add_array_types(module) && add_memory_type(module);
  for (size_t i = 0; made && i < sizeof tables / sizeof *tables; i++)
    made = PyModule_AddFunctions(module, tables[i]) == 0;
  if (!made) Py_CLEAR(module);
  return module;
}
