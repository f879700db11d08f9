/* The part of Python's stable ABI that glue.c calls. Objects are opaque here, so one build serves every
 * version of Python from 3.10 on, and building needs none of Python's headers. */
#pragma once

#include <stddef.h>

typedef struct PyObject PyObject;
typedef struct PyThreadState PyThreadState;

enum { METH_O = 8, Py_tp_dealloc = 52, Py_tp_new = 65, Py_TPFLAGS_DISALLOW_INSTANTIATION = 1 << 7 };

typedef struct {
  const char *name;
  PyObject *(*function)(PyObject *self, PyObject *argument);
  int flags;
  const char *doc;
} PyMethodDef;

typedef struct {
  int slot;
  void *function;
} PyType_Slot;

typedef struct {
  const char *name;
  int basicsize, itemsize;
  unsigned flags;
  PyType_Slot *slots;
} PyType_Spec;

void Py_IncRef(PyObject *);
void Py_DecRef(PyObject *); /* NULL is allowed. */

PyObject *PyCFunction_NewEx(PyMethodDef *, PyObject *self, PyObject *module);
PyObject *PyType_FromSpecWithBases(PyType_Spec *, PyObject *base);
void *PyType_GetSlot(PyObject *type, int slot);
PyObject *PyType_GenericAlloc(PyObject *type, ptrdiff_t items); /* It zeroes the fields. */
void PyObject_Free(void *);

PyObject *PyObject_CallFunction(PyObject *, const char *format, ...);
PyObject *PyObject_CallFunctionObjArgs(PyObject *, ...);
PyObject *PyObject_GetAttr(PyObject *, PyObject *name);
PyObject *PyObject_Type(PyObject *);
int PyType_IsSubtype(PyObject *, PyObject *base);

PyObject *PyNumber_Index(PyObject *);
size_t PyLong_AsSize_t(PyObject *);

extern PyObject *PyExc_ValueError;
PyObject *PyErr_Occurred(void);
PyObject *PyErr_Format(PyObject *type, const char *format, ...);
void PyErr_Fetch(PyObject **type, PyObject **value, PyObject **traceback);
void PyErr_Restore(PyObject *type, PyObject *value, PyObject *traceback);
void PyErr_WriteUnraisable(PyObject *context);

PyThreadState *PyEval_SaveThread(void);
void PyEval_RestoreThread(PyThreadState *);
