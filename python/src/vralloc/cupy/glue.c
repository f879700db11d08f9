/* The allocation and the free of a CuPy array, which would take several times as long in Python. What is rare,
 * such as the first use of a GPU or a failure, is passed back to Python. _glue.py loads this.
 *
 * The GIL is released around each call into vralloc. Such a call may wait for a stream, and the stream may be
 * waiting to run a Python callback. */
#include <stdatomic.h>
#include <vralloc.h>

#include "python_api.h"

/* _glue.py declares the same fields, and keeps the objects alive for good. */
struct links {
  __typeof__(vralloc_allocate) *allocate;
  __typeof__(vralloc_free) *free;
  __typeof__(vralloc_free_cached) *free_cached;
  PyObject *get_device, *get_current_stream, *null_stream, *external_stream_type, *ptr_name;
  PyObject *base_memory_type, *memory_pointer_type, *no_arguments;
  size_t header_bytes; /* of every Python object */
  void *null_handle;   /* Where CuPy launches for a null stream: with per-thread default streams, on those. */
  PyObject *on_first_use, *on_refusal, *raise_error;
};
static struct links links;

enum {
  MAX_DEVICES = 1024,
  COUNTING_UNIT = 512, /* CuPy's pool counts each array in multiples of this. */
  OVER_LIMIT = -1,     /* A status of our own, beside those of vralloc.h */
  LEGACY_STREAM = 1,   /* CuPy's spelling of the null stream */
};

/* CuPy's share of a device. It is counted here because vralloc's figures cover every framework. */
static struct account {
  atomic_bool is_ready;
  atomic_size_t used_bytes;
  atomic_size_t limit_bytes; /* 0 for none */
} accounts[MAX_DEVICES];

/* What follows the header in CuPy's BaseMemory and MemoryPointer. Their constructors would take a third of an
 * allocation's time, so the fields are written directly. _glue.py first checks that they lie here. */
struct base_memory {
  void *ptr;
  size_t size;
  int device_id;
};
struct memory_pointer {
  void *methods;
  void *ptr;
  int device_id;
  PyObject *mem;
};

/* An instance of block_type, our subclass of BaseMemory. The cycle collector cannot see into it, so an array and
 * its stream never form one piece of garbage, in which the stream could be destroyed first. */
struct block {
  struct base_memory base; /* Python can write to these, so they are never read back. */
  void *ptr;
  size_t counted_bytes;
  int device;
  PyObject *stream;
  void *handle;
};
static PyObject *block_type;
static PyObject *(*new_memory_pointer)(PyObject *type, PyObject *arguments, PyObject *keywords);

static void *fields_of(PyObject *object) { return (char *)object + links.header_bytes; }

/* Consumes `number`, which is NULL after a failed call. False means that an exception is set. */
static bool take_size(PyObject *number, size_t *out) {
  if (!number) return false;
  *out = PyLong_AsSize_t(number);
  Py_DecRef(number);
  return *out != SIZE_MAX || !PyErr_Occurred();
}

/* Consumes the result of a call, and says whether the call returned. */
static bool returned(PyObject *result) {
  Py_DecRef(result);
  return result != NULL;
}

static bool read_handle(PyObject *stream, void **handle) {
  size_t value = 0;
  if (stream != links.null_stream && !take_size(PyObject_GetAttr(stream, links.ptr_name), &value)) return false;
  *handle = value ? (void *)value : links.null_handle;
  return true;
}

static bool is_external(PyObject *stream) {
  if (stream == links.null_stream) return false;
  PyObject *type = PyObject_Type(stream);
  bool result = PyType_IsSubtype(type, links.external_stream_type);
  Py_DecRef(type);
  return result;
}

static void report_failed_free(vralloc_status status) {
  PyObject *type, *value, *traceback;
  PyErr_Fetch(&type, &value, &traceback);
  if (!returned(PyObject_CallFunction(links.raise_error, "i", status))) PyErr_WriteUnraisable(NULL);
  PyErr_Restore(type, value, traceback);
}

static void give_back(const struct block *block) {
  /* Holding an ExternalStream does not keep its handle alive, and CuPy's own free is no barrier on the null stream. */
  bool may_touch_stream = (uintptr_t)block->handle > LEGACY_STREAM && !is_external(block->stream);
  PyThreadState *thread = PyEval_SaveThread();
  vralloc_status status = (may_touch_stream ? links.free : links.free_cached)(block->ptr);
  PyEval_RestoreThread(thread);
  accounts[block->device].used_bytes -= block->counted_bytes;
  if (status != VRALLOC_OK) report_failed_free(status);
}

static void destroy_block(PyObject *memory) {
  struct block *block = fields_of(memory);
  if (block->ptr) give_back(block);
  Py_DecRef(block->stream);
  PyObject_Free(memory);
  Py_DecRef(block_type);
}

/* Counts the bytes before they are allocated, so that threads cannot pass the limit together. */
static bool charge(struct account *account, size_t bytes) {
  size_t limit = account->limit_bytes, used = account->used_bytes;
  do {
    if (limit && (bytes > limit || used > limit - bytes)) return false;
  } while (!atomic_compare_exchange_weak(&account->used_bytes, &used, used + bytes));
  return true;
}

static vralloc_status try_fill(struct block *block, size_t size) {
  struct account *account = &accounts[block->device];
  size_t counted = size > SIZE_MAX - COUNTING_UNIT ? size : (size + COUNTING_UNIT - 1) / COUNTING_UNIT * COUNTING_UNIT;
  if (!charge(account, counted)) return OVER_LIMIT;
  vralloc_block given;
  PyThreadState *thread = PyEval_SaveThread();
  vralloc_status status = links.allocate((vralloc_device){VRALLOC_GPU, block->device}, size, block->handle, &given);
  PyEval_RestoreThread(thread);
  if (status == VRALLOC_OK) {
    block->ptr = given.ptr;
    block->counted_bytes = counted;
  } else {
    account->used_bytes -= counted;
  }
  return status;
}

/* After each failure on_refusal either makes room or raises. */
static bool fill(struct block *block, size_t size) {
  if (size == 0) return true;
  struct account *account = &accounts[block->device];
  if (!account->is_ready) {
    if (!returned(PyObject_CallFunction(links.on_first_use, "i", block->device))) return false;
    account->is_ready = true;
  }
  for (int failures = 1;; failures++) {
    vralloc_status status = try_fill(block, size);
    if (status == VRALLOC_OK) return true;
    if (!returned(PyObject_CallFunction(links.on_refusal, "kiii", size, block->device, status, failures))) return false;
  }
}

/* MemoryPointer(memory, 0) */
static PyObject *point_to(PyObject *memory) {
  PyObject *pointer = new_memory_pointer(links.memory_pointer_type, links.no_arguments, NULL);
  if (!pointer) return NULL;
  struct block *block = fields_of(memory);
  struct memory_pointer *fields = fields_of(pointer);
  fields->ptr = block->ptr;
  fields->device_id = block->device;
  Py_DecRef(fields->mem); /* None */
  Py_IncRef(fields->mem = memory);
  return pointer;
}

static PyObject *allocate_on(PyObject *device_number, size_t size) {
  size_t device = PyLong_AsSize_t(device_number);
  if (device >= MAX_DEVICES) return PyErr_Format(PyExc_ValueError, "vralloc cannot serve GPU %zu", device);
  PyObject *memory = PyType_GenericAlloc(block_type, 0), *pointer = NULL;
  if (!memory) return NULL;
  struct block *block = fields_of(memory);
  block->device = device;
  block->stream = PyObject_CallFunctionObjArgs(links.get_current_stream, device_number, NULL);
  if (block->stream && read_handle(block->stream, &block->handle) && fill(block, size)) {
    block->base = (struct base_memory){block->ptr, size, device};
    pointer = point_to(memory);
  }
  Py_DecRef(memory);
  return pointer;
}

static PyObject *allocate(PyObject *pool, PyObject *size_number) {
  (void)pool;
  size_t size;
  if (!take_size(PyNumber_Index(size_number), &size)) return NULL;
  PyObject *device_number = PyObject_CallFunctionObjArgs(links.get_device, NULL);
  PyObject *pointer = device_number ? allocate_on(device_number, size) : NULL;
  Py_DecRef(device_number);
  return pointer;
}

/* Returns `allocate` as a method of `pool`. Call it once. */
PyObject *vralloc_cupy_start(const struct links *given, PyObject *pool) {
  static PyMethodDef method = {"malloc", allocate, METH_O, "Allocates from vralloc, on the current stream."};
  links = *given;
  new_memory_pointer = PyType_GetSlot(links.memory_pointer_type, Py_tp_new);
  PyType_Slot slots[] = {{Py_tp_dealloc, destroy_block}, {0, NULL}};
  PyType_Spec spec = {.name = "vralloc.cupy._Memory",
                      .basicsize = links.header_bytes + sizeof(struct block),
                      .flags = Py_TPFLAGS_DISALLOW_INSTANTIATION,
                      .slots = slots};
  block_type = PyType_FromSpecWithBases(&spec, links.base_memory_type);
  return block_type ? PyCFunction_NewEx(&method, pool, NULL) : NULL;
}

size_t vralloc_cupy_used_bytes(size_t device) { return device < MAX_DEVICES ? accounts[device].used_bytes : 0; }

void vralloc_cupy_set_limit(size_t device, size_t bytes) {
  if (device < MAX_DEVICES) accounts[device].limit_bytes = bytes;
}
