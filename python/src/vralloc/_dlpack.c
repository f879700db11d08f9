/* DLPack capsules over a block. A consumer may let go on any thread, even after Python has ended, so the
 * count of owners and the free are here, where they need no GIL. It uses only Python's stable ABI. */
#include <stdatomic.h>
#include <stdint.h>
#include <stdlib.h>
#include <vralloc.h>

typedef struct PyObject PyObject;
PyObject *PyCapsule_New(void *, const char *name, void (*destructor)(PyObject *));
int PyCapsule_IsValid(PyObject *, const char *name);
void *PyCapsule_GetPointer(PyObject *, const char *name);
PyObject *PyErr_NoMemory(void);

typedef struct {
  void *data;
  int32_t device_type, device_index, dimensions;
  uint8_t type_code, bits;
  uint16_t lanes;
  int64_t *shape, *strides;
  uint64_t byte_offset;
} Tensor;

typedef struct Unversioned {
  Tensor tensor;
  void *context;
  void (*deleter)(struct Unversioned *);
} Unversioned;

typedef struct Versioned {
  uint32_t major, minor;
  void *context;
  void (*deleter)(struct Versioned *);
  uint64_t flags;
  Tensor tensor;
} Versioned;

/* A block whose owners are the Python object and each capsule made of it. */
typedef struct {
  atomic_size_t owners;
  vralloc_status (*free_on)(void *ptr, void *stream);
  int64_t length, stride;
  Tensor tensor;
} Shared;

enum { UNSIGNED_INTEGER = 1 };
/* A consumer renames the capsule that it takes. */
static const char UNVERSIONED[] = "dltensor", VERSIONED[] = "dltensor_versioned";

Shared *vralloc_dlpack_share(void *ptr, int64_t bytes, int32_t device_type, int32_t device_index,
                             vralloc_status (*free_on)(void *, void *)) {
  Shared *shared = malloc(sizeof *shared);
  if (!shared) return (Shared *)PyErr_NoMemory();
  const Tensor tensor = {
      ptr, device_type, device_index, 1, UNSIGNED_INTEGER, 8, 1, &shared->length, &shared->stride, 0};
  *shared = (Shared){1, free_on, bytes, 1, tensor};
  return shared;
}

/* Nobody knows which streams the consumers have used. */
void vralloc_dlpack_let_go(Shared *shared) {
  if (atomic_fetch_sub(&shared->owners, 1) != 1) return;
  shared->free_on(shared->tensor.data, VRALLOC_NO_STREAM);
  free(shared);
}

static void delete_unversioned(Unversioned *managed) {
  vralloc_dlpack_let_go(managed->context);
  free(managed);
}

static void delete_versioned(Versioned *managed) {
  vralloc_dlpack_let_go(managed->context);
  free(managed);
}

static void delete_unless_taken(PyObject *capsule) {
  if (PyCapsule_IsValid(capsule, VERSIONED)) delete_versioned(PyCapsule_GetPointer(capsule, VERSIONED));
  if (PyCapsule_IsValid(capsule, UNVERSIONED)) delete_unversioned(PyCapsule_GetPointer(capsule, UNVERSIONED));
}

PyObject *vralloc_dlpack_capsule(Shared *shared, bool is_versioned) {
  void *managed = malloc(is_versioned ? sizeof(Versioned) : sizeof(Unversioned));
  if (!managed) return PyErr_NoMemory();
  if (is_versioned) {
    *(Versioned *)managed = (Versioned){1, 0, shared, delete_versioned, 0, shared->tensor};
  } else {
    *(Unversioned *)managed = (Unversioned){shared->tensor, shared, delete_unversioned};
  }
  PyObject *capsule = PyCapsule_New(managed, is_versioned ? VERSIONED : UNVERSIONED, delete_unless_taken);
  if (capsule) {
    atomic_fetch_add(&shared->owners, 1);
  } else {
    free(managed);
  }
  return capsule;
}
