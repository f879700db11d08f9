/* A stand-in libcuda.so.1. It needs no CUDA header: a device pointer or a handle is a pointer. */
#include "core.h"

#include <stdio.h>

const int64_t default_version = 13000;
int vendor_prepare_thread(void) { return SUCCESS; }

#define DEFINE(name, after_init, parameters, body) \
  EXPORT int name parameters; \
  REGISTER_CALL(name, after_init) \
  int name parameters { \
    int result = call_begin(&name##_call); \
    if (!result) result = (body); \
    unlock(); \
    return result; \
  }
#define API(name, parameters, body) DEFINE(name, true, parameters, body)
#define EARLY_API(name, parameters, body) DEFINE(name, false, parameters, body)
/* Runs `then` if `first` succeeds. */
#define AND(first, then) ((first) ?: (then))
#define GIVE(out, value) (*(out) = (value), SUCCESS)

typedef struct { int type, id; } location;
typedef struct { int type, handle_types; location location; void *win32; char flags[8]; } page_kind;
typedef struct { int type, handle_types; location location; void *win32; size_t most; } pool_kind;
typedef struct { location location; int flags; } access_grant;
typedef struct { char bytes[64]; } ipc_handle;
enum { ON_DEVICE = 1, ON_HOST, ON_HOST_NODE };
enum { NON_BLOCKING = 1, DISABLE_TIMING = 2, HANDLE_DESCRIPTOR = 1, READ_WRITE = 3 };

static int error_name(int code, const char **name) {
#define NAME_CASE(name_, code_) case code_: return GIVE(name, "CUDA_ERROR_" #name_);
  switch (code) { CODES(NAME_CASE) }
  *name = NULL;
  return INVALID_VALUE;
}

static int attribute(int which) {
  enum { MULTIPROCESSORS = 16, UNIFIED_ADDRESSING = 41, MAJOR = 75, VMM = 102, POSIX = 103, RDMA = 110 };
  enum { TEXTURE_ALIGNMENT = 14, HOST_NODE = 134 };
  switch (which) {
  case TEXTURE_ALIGNMENT: return 512;
  case MULTIPROCESSORS: return 4;
  case UNIFIED_ADDRESSING: return 1;
  case MAJOR: return 9;
  case HOST_NODE: return -1;
  case VMM: case POSIX: case RDMA: return settings.virtual_memory;
  default: return 0;
  }
}

static struct context *or_current(struct context *context) { return context ?: context_current(); }

static int primary_state(int device, unsigned *flags, int *active) {
  TRY(device_check(device));
  *flags = 0;
  return GIVE(active, primary_of(device)->alive);
}

static int stream_context(void *handle, struct context **context) {
  struct stream *stream;
  TRY(stream_find(&stream, handle));
  if (stream->capture && stream->capture->status == CAPTURE_INVALIDATED) return STREAM_CAPTURE_INVALIDATED;
  return GIVE(context, stream->context);
}

/* The first form of the call refuses a green context's stream before CUDA 13. */
static int only_stream_context(void *handle, struct context **context) {
  TRY(stream_context(handle, context));
  return (*context)->is_green && settings.version < 13000 ? NOT_SUPPORTED : SUCCESS;
}

static int stream_contexts(void *handle, struct context **context, struct context **green) {
  TRY(stream_context(handle, context));
  *green = (*context)->is_green ? *context : NULL;
  return GIVE(context, *green ? primary_of((*green)->device) : *context);
}

/* A green context is its own handle as an ordinary one. */
static int green_create(struct context **out, int device) {
  TRY(primary_retain(out, device));
  TRY(context_create(out, device));
  (*out)->is_green = true;
  return context_pop(NULL);
}

static int green_stream_create(void **out, struct context *green) {
  TRY(context_push(green));
  int code = stream_create(out, false);
  return context_pop(NULL) ?: code;
}

static int allocate_pitched(void **out, size_t *pitch, size_t width, size_t height) {
  *pitch = ROUND_UP(width, 512);
  return memory_allocate(out, *pitch * height, false);
}

static int check_host(location where) {
  bool is_named = where.type == ON_HOST_NODE && where.id == 0 && settings.host_pages == 1;
  bool is_anywhere = where.type == ON_HOST && settings.host_pages && settings.version >= 13000;
  return (is_named || is_anywhere) && settings.version >= 12020 ? SUCCESS : INVALID_VALUE;
}

static int create_page(struct page **out, size_t bytes, const page_kind *kind) {
  if (kind->type != 1) return INVALID_VALUE;
  if (kind->location.type != ON_DEVICE) return check_host(kind->location) ?: host_page_create(out, bytes);
  TRY(page_create(out, bytes, kind->location.id, kind->handle_types == HANDLE_DESCRIPTOR));
  if (kind->flags[1]) page_make_rdma_capable(*out);
  return SUCCESS;
}

static int set_access(void *start, size_t bytes, const access_grant *grants, size_t count) {
  for (size_t i = 0; i < count; i++) {
    if (i > 0 && settings.peers == 2) return NOT_SUPPORTED;
    if (grants[i].location.type != ON_DEVICE)
      violation("the CPU is given access to a page, after which memsets fail and copies may crash");
    TRY(page_grant(start, bytes, grants[i].location.id, grants[i].flags == READ_WRITE));
  }
  return SUCCESS;
}

static int pointer_attribute(void *out, int which, void *address) {
  enum { CONTEXT = 1, MEMORY_TYPE, DEVICE_POINTER, BUFFER_ID = 7, ORDINAL = 9, LEGACY_IPC, RANGE_START, RANGE_SIZE };
  struct region *region = region_at(address);
  if (!region) return INVALID_VALUE;
  switch (which) {
  case CONTEXT: return GIVE((void **)out, region->context);
  case MEMORY_TYPE: return GIVE((int *)out, region->kind == PINNED || page_is_on_host(region->page) ? 1 : 2);
  case DEVICE_POINTER: return GIVE((void **)out, address);
  case BUFFER_ID: return GIVE((uint64_t *)out, region->offset + 1);
  case ORDINAL: return GIVE((int *)out, region->device);
  case LEGACY_IPC: return GIVE((int *)out, region->kind == PLAIN);
  case RANGE_START: return GIVE((void **)out, region->start);
  case RANGE_SIZE: return GIVE((size_t *)out, region->bytes);
  default: return NOT_SUPPORTED;
  }
}

static int pointer_attributes(unsigned count, const int *which, void **out, void *address) {
  for (unsigned i = 0; i < count && region_at(address); i++)
    TRY(pointer_attribute(out[i], which[i], address));
  return SUCCESS;
}

EXPORT int cuGetProcAddress(const char *name, void (**out)(void), int version, uint64_t flags);
EXPORT int cuStreamGetCtx(void *stream, struct context **out);

static int proc_address(const char *name, void (**out)(void), int version, int *found) {
  struct call *call = version <= settings.version ? call_find(name) : NULL;
  *out = call ? call->function : NULL;
  if (strcmp(name, "cuStreamGetCtx") == 0 && version < 12050) *out = (void (*)(void))cuStreamGetCtx;
  if (strcmp(name, "cuGetProcAddress") == 0 && version < 12000) *out = (void (*)(void))cuGetProcAddress;
  if (found) *found = *out ? 0 : 1;
  return version > settings.version ? INVALID_VALUE : *out || found ? SUCCESS : NOT_FOUND;
}

EARLY_API(cuInit, (unsigned flags), flags ? INVALID_VALUE : initialize())
EARLY_API(cuDriverGetVersion, (int *version), GIVE(version, settings.version))
EARLY_API(cuGetErrorName, (int code, const char **name), error_name(code, name))
EARLY_API(cuGetErrorString, (int code, const char **name), error_name(code, name))
EARLY_API(cuGetProcAddress, (const char *name, void (**out)(void), int version, uint64_t flags),
          proc_address(name, out, version, NULL))
EARLY_API(cuGetProcAddress_v2,
          (const char *name, void (**out)(void), int version, uint64_t flags, int *found),
          proc_address(name, out, version, found))

API(cuDeviceGetCount, (int *count), GIVE(count, settings.devices))
API(cuDeviceGet, (int *out, int device), AND(device_check(device), GIVE(out, device)))
API(cuDeviceGetName, (char *name, int length, int device),
    AND(device_check(device), (snprintf(name, length, "Stand-in CUDA %d", device), SUCCESS)))
API(cuDeviceGetUuid_v2, (int64_t uuid[2], int device),
    AND(device_check(device), (uuid[0] = settings.uuid, GIVE(&uuid[1], device))))
API(cuDeviceTotalMem_v2, (size_t *bytes, int device),
    AND(device_check(device), GIVE(bytes, settings.memory_mib * MIB)))
API(cuDeviceGetAttribute, (int *value, int which, int device),
    AND(device_check(device), GIVE(value, attribute(which))))
API(cuDeviceCanAccessPeer, (int *can, int device, int peer), device_can_reach(can, device, peer))

API(cuDevicePrimaryCtxRetain, (struct context **out, int device), primary_retain(out, device))
API(cuDevicePrimaryCtxRelease_v2, (int device), primary_release(device))
API(cuDevicePrimaryCtxReset_v2, (int device),
    AND(device_check(device), context_destroy(primary_of(device))))
API(cuDevicePrimaryCtxGetState, (int device, unsigned *flags, int *active),
    primary_state(device, flags, active))
API(cuCtxCreate_v2, (struct context **out, unsigned flags, int device), context_create(out, device))
API(cuCtxDestroy_v2, (struct context *context), context_destroy(context))
API(cuCtxGetCurrent, (struct context **out), GIVE(out, context_current()))
API(cuCtxSetCurrent, (struct context *context), context_set(context))
API(cuCtxPushCurrent_v2, (struct context *context), context_push(context))
API(cuCtxPopCurrent_v2, (struct context **out), context_pop(out))
API(cuCtxGetDevice, (int *device),
    AND(context_check(context_current()), GIVE(device, context_current()->device)))
API(cuCtxGetId, (struct context *context, uint64_t *id),
    AND(context_check(or_current(context)), GIVE(id, or_current(context)->id)))
API(cuCtxSynchronize, (void), context_synchronize())
API(cuCtxEnablePeerAccess, (struct context *owner, unsigned flags),
    AND(context_check(owner), context_enable_peer(owner->device)))
API(cuCtxRecordEvent, (struct context *context, struct event *event),
    event_record_context(event, or_current(context)))
API(cuGreenCtxCreate, (struct context **out, void *resources, int device, unsigned flags),
    green_create(out, device))
API(cuCtxFromGreenCtx, (struct context **out, struct context *green), GIVE(out, green))
API(cuGreenCtxStreamCreate, (void **out, struct context *green, unsigned flags, int priority),
    flags == NON_BLOCKING ? green_stream_create(out, green) : INVALID_VALUE)

API(cuStreamCreate, (void **out, unsigned flags), stream_create(out, !(flags & NON_BLOCKING)))
API(cuStreamDestroy_v2, (void *stream), stream_destroy(stream))
API(cuStreamGetId, (void *stream, uint64_t *id), stream_id(stream, id))
API(cuStreamGetCtx, (void *stream, struct context **out), only_stream_context(stream, out))
API(cuStreamGetCtx_v2, (void *stream, struct context **out, struct context **green),
    stream_contexts(stream, out, green))
API(cuStreamQuery, (void *stream), stream_finish(stream, false))
API(cuStreamSynchronize, (void *stream), stream_finish(stream, true))
API(cuStreamWaitEvent, (void *stream, struct event *event, unsigned flags), event_wait(event, stream))
API(cuLaunchHostFunc, (void *stream, void (*function)(void *), void *data),
    stream_submit(stream, (struct operation){.kind = CALLBACK, .callback = function, .data = data}))
API(cuEventCreate, (struct event **out, unsigned flags), event_create(out, !(flags & DISABLE_TIMING)))
API(cuEventDestroy_v2, (struct event *event), event_destroy(event))
API(cuEventRecord, (struct event *event, void *stream), event_record(event, stream))
API(cuEventQuery, (struct event *event), event_finish(event, false))
API(cuEventSynchronize, (struct event *event), event_finish(event, true))

API(cuThreadExchangeStreamCaptureMode, (int *mode), capture_mode_exchange(mode))
API(cuStreamBeginCapture_v2, (void *stream, int mode), capture_begin(stream, mode))
API(cuStreamBeginRecaptureToGraph, (void *stream, int mode, struct graph *graph, void *callback, void *data),
    capture_begin(stream, mode))
/* No driver has this. It stands for the next way to begin a capture. */
API(cuStreamBeginFutureCapture, (void *stream, int mode), capture_begin(stream, mode))
API(cuStreamEndCapture, (void *stream, struct graph **out), capture_end(stream, out))
API(cuStreamIsCapturing, (void *stream, int *status), capture_info(stream, status, NULL, NULL))
API(cuStreamGetCaptureInfo_v2,
    (void *stream, int *status, uint64_t *id, struct graph **graph, void *nodes, size_t *count),
    capture_info(stream, status, id, graph))
API(cuGraphInstantiateWithFlags, (struct graph **out, struct graph *graph, uint64_t flags),
    executable_create(out, graph))
API(cuGraphLaunch, (struct graph *graph, void *stream), graph_launch(graph, stream))
API(cuGraphDestroy, (struct graph *graph), graph_destroy(graph))
API(cuGraphExecDestroy, (struct graph *graph), executable_destroy(graph))
API(cuUserObjectCreate,
    (struct user_object **out, void *payload, void (*destroy)(void *), unsigned count, unsigned flags),
    count == 1 && flags == 1 ? user_object_create(out, payload, destroy) : INVALID_VALUE)
API(cuGraphRetainUserObject,
    (struct graph *graph, struct user_object *object, unsigned count, unsigned flags),
    count == 1 && flags == 1 ? user_object_move(graph, object) : NOT_SUPPORTED)

API(cuMemGetInfo_v2, (size_t *free_bytes, size_t *total), memory_info(free_bytes, total))
API(cuMemAlloc_v2, (void **out, size_t bytes), memory_allocate(out, bytes, false))
API(cuMemAllocPitch_v2, (void **out, size_t *pitch, size_t width, size_t height, unsigned element),
    allocate_pitched(out, pitch, width, height))
API(cuMemFree_v2, (void *start), memory_free(start, false))
API(cuMemAllocAsync, (void **out, size_t bytes, void *stream), pool_allocate(out, bytes, NULL, stream))
API(cuMemAllocFromPoolAsync, (void **out, size_t bytes, struct memory_pool *pool, void *stream),
    pool ? pool_allocate(out, bytes, pool, stream) : INVALID_VALUE)
API(cuMemFreeAsync, (void *start, void *stream), pool_free(start, stream))
API(cuDeviceGetDefaultMemPool, (struct memory_pool **out, int device), pool_default(out, device))
API(cuDeviceGetMemPool, (struct memory_pool **out, int device), pool_current(out, device))
API(cuDeviceSetMemPool, (int device, struct memory_pool *pool), pool_choose(device, pool))
API(cuMemPoolCreate, (struct memory_pool **out, const pool_kind *kind), pool_create(out, kind->location.id, kind->most))
API(cuMemPoolDestroy, (struct memory_pool *pool), pool_destroy(pool))
API(cuMemPoolGetAttribute, (struct memory_pool *pool, int which, void *out), pool_get(pool, which, out))
API(cuMemPoolSetAttribute, (struct memory_pool *pool, int which, void *value), pool_set(pool, which, value))
API(cuMemPoolTrimTo, (struct memory_pool *pool, size_t keep), pool ? SUCCESS : INVALID_VALUE)
API(cuMemPoolSetAccess, (struct memory_pool *pool, const access_grant *grants, size_t count),
    pool ? SUCCESS : INVALID_VALUE)
API(cuMemHostAlloc, (void **out, size_t bytes, unsigned flags), memory_allocate(out, bytes, true))
API(cuMemAllocHost_v2, (void **out, size_t bytes), memory_allocate(out, bytes, true))
API(cuMemFreeHost, (void *start), memory_free(start, true))
API(cuMemGetAddressRange_v2, (void **start, size_t *bytes, void *address),
    memory_range(start, bytes, address))
API(cuPointerGetAttribute, (void *out, int which, void *address), pointer_attribute(out, which, address))
API(cuPointerGetAttributes, (unsigned count, int *which, void **out, void *address),
    pointer_attributes(count, which, out, address))
API(cuMemsetD8_v2, (void *to, unsigned char byte, size_t bytes), memory_fill(to, byte, bytes, NULL))
API(cuMemsetD8Async, (void *to, unsigned char byte, size_t bytes, void *stream),
    memory_fill(to, byte, bytes, stream))
API(cuMemcpyAsync, (void *to, void *from, size_t bytes, void *stream),
    memory_copy(to, from, bytes, stream, false))
API(cuMemcpy, (void *to, void *from, size_t bytes), memory_copy(to, from, bytes, NULL, true))
API(cuMemcpyPeerAsync,
    (void *to, struct context *to_context, void *from, struct context *from_context, size_t bytes, void *stream),
    context_check(to_context) ?: context_check(from_context) ?: memory_copy_peer(to, from, bytes, stream, false))
API(cuMemcpyDtoDAsync_v2, (void *to, void *from, size_t bytes, void *stream),
    memory_copy(to, from, bytes, stream, false))
API(cuMemcpyDtoD_v2, (void *to, void *from, size_t bytes), memory_copy(to, from, bytes, NULL, false))
API(cuMemcpyHtoD_v2, (void *to, void *from, size_t bytes), memory_copy(to, from, bytes, NULL, true))
API(cuMemcpyDtoH_v2, (void *to, void *from, size_t bytes), memory_copy(to, from, bytes, NULL, true))
API(cuIpcGetMemHandle, (ipc_handle *out, void *address), ipc_export(out, address))
API(cuIpcOpenMemHandle_v2, (void **out, ipc_handle handle, unsigned flags), ipc_open(out, &handle))
API(cuIpcCloseMemHandle, (void *start), ipc_close(start))

API(cuMemGetAllocationGranularity, (size_t *bytes, const page_kind *kind, int which), GIVE(bytes, GRANULE))
API(cuMemAddressReserve, (void **out, size_t bytes, size_t alignment, void *hint, uint64_t flags),
    addresses_reserve(out, bytes, alignment))
API(cuMemAddressFree, (void *start, size_t bytes), addresses_free(start, bytes))
API(cuMemCreate, (struct page **out, size_t bytes, const page_kind *kind, uint64_t flags),
    create_page(out, bytes, kind))
API(cuMemRelease, (struct page *page), page_release(page))
API(cuMemMap, (void *start, size_t bytes, size_t offset, struct page *page, uint64_t flags),
    page_map(start, bytes, offset, page))
API(cuMemUnmap, (void *start, size_t bytes), page_unmap(start, bytes))
API(cuMemSetAccess, (void *start, size_t bytes, const access_grant *grants, size_t count),
    set_access(start, bytes, grants, count))
API(cuMemExportToShareableHandle, (int *fd, struct page *page, int type, uint64_t flags),
    type == HANDLE_DESCRIPTOR ? page_export(fd, page) : NOT_SUPPORTED)
API(cuMemImportFromShareableHandle, (struct page **out, intptr_t fd, int type),
    type == HANDLE_DESCRIPTOR ? page_import(out, fd) : NOT_SUPPORTED)
