/* A stand-in libamdhip64. It is compiled against the real headers and reads every argument through
 * their types and names, so a caller with a wrong signature, layout or constant is caught.
 * -DROCM_MAJOR=6 or 7 chooses the functions that it has, and the setting VERSION how they behave. */
#include "core.h"

#include <stdio.h>

#pragma GCC visibility push(default)
#include <hip/hip_runtime_api.h>
#pragma GCC visibility pop

#define VERSION(major, minor, patch) ((major)*10000000 + (minor)*100000 + (patch))
const int64_t default_version = ROCM_MAJOR == 6 ? VERSION(6, 3, 42134) : VERSION(7, 14, 60850);

#define SAME(ours, theirs) _Static_assert((int)(ours) == (int)(theirs), #theirs)
SAME(OUT_OF_MEMORY, hipErrorOutOfMemory);
SAME(NO_DEVICE, hipErrorNoDevice);
SAME(NOT_READY, hipErrorNotReady);
SAME(PEER_ACCESS_ALREADY_ENABLED, hipErrorPeerAccessAlreadyEnabled);
SAME(NOT_SUPPORTED, hipErrorNotSupported);
SAME(STREAM_CAPTURE_INVALIDATED, hipErrorStreamCaptureInvalidated);
SAME(STREAM_CAPTURE_IMPLICIT, hipErrorStreamCaptureImplicit);
SAME(CAPTURE_ACTIVE, hipStreamCaptureStatusActive);
SAME(CAPTURE_INVALIDATED, hipStreamCaptureStatusInvalidated);
SAME(CAPTURE_RELAXED, hipStreamCaptureModeRelaxed);
SAME(64, sizeof(hipIpcMemHandle_t));

static __thread int current_device;
static __thread hipError_t last_error;

static bool is_before(int major, int minor) { return settings.version < VERSION(major, minor, 0); }
static bool is_release(int major, int minor) { return !is_before(major, minor) && is_before(major, minor + 1); }

/* HIP starts by itself. The files named are in hipamd/src of ROCm's clr. Where it is not known which
 * release ended a fault, the fault lasts until the first release that is known to be free of it. */
static int start_runtime(void) {
  quirks = (struct quirks){
      /* hip_event.cpp and hip_stream.cpp */
      .query_follows_stream = true,
      .query_ruins_later_capture = is_before(7, 14),
      .wait_follows_stream = true,
      .wait_follows_dead_stream = is_before(7, 1),
      /* hip_graph_internal.cpp */
      .executables_drop_objects = is_before(6, 2),
      .launches_drop_objects = is_before(6, 3),
      /* hip_vm.cpp */
      .maps_wait_for_legacy_stream = is_before(7, 14),
      .unmap_waits_for_devices = !is_before(7, 14),
      /* Bug reports */
      .one_mapping_a_call = true,
      .release_only_unmapped = true,
      .release_leaks = is_release(6, 4) && settings.version <= VERSION(6, 4, 43483),
      .freed_with_addresses = is_release(7, 2),
      .legacy_ipc_takes_pages = is_release(7, 0)};
  return initialize();
}

int vendor_prepare_thread(void) {
  TRY(start_runtime());
  struct context *context = primary_of(current_device);
  if (!context->alive) TRY(primary_retain(&context, current_device));
  return context_set(context);
}

/* From ROCm 7 an error stays until it is read; before, each call replaces it. */
static hipError_t remember(int code) {
  if (is_before(7, 0) || (code && code != NOT_READY)) last_error = code;
  return code;
}

#define DEFINE(name, prepare, parameters, body) \
  REGISTER_CALL(name, false) \
  hipError_t name parameters { \
    hipError_t result = remember(call_begin(&name##_call) ?: (prepare) ?: (body)); \
    unlock(); \
    return result; \
  }
/* Only the first sort uses the current device. */
#define API(name, parameters, body) DEFINE(name, vendor_prepare_thread(), parameters, body)
#define DEVICELESS_API(name, parameters, body) DEFINE(name, start_runtime(), parameters, body)
#define STREAM_API(name, parameters, body) \
  DEFINE(name, (uintptr_t)stream <= 2 ? vendor_prepare_thread() : start_runtime(), parameters, body)
#define AND(first, then) ((first) ?: (then))
#define IF(condition, then) ((condition) ? (then) : INVALID_VALUE)
#define GIVE(out, value) (*(out) = (value), SUCCESS)

hipError_t hipPeekAtLastError(void) { return last_error; }

hipError_t hipGetLastError(void) {
  hipError_t error = last_error;
  last_error = hipSuccess;
  return error;
}

const char *hipGetErrorName(hipError_t code) {
#define NAME_CASE(name, number) case number: return "hipError " #name;
  switch ((int)code) { CODES(NAME_CASE) }
  return "hipErrorUnknown";
}

static int attribute(int *value, hipDeviceAttribute_t which) {
  if (which == hipDeviceAttributeMultiprocessorCount) return GIVE(value, 4);
  return IF(which == hipDeviceAttributeVirtualMemoryManagementSupported,
            GIVE(value, settings.virtual_memory));
}

static int stream_device(void *handle, int *device) {
  struct stream *stream;
  return AND(stream_find(&stream, handle), GIVE(device, stream->context->device));
}

static bool is_device_page(const hipMemAllocationProp *kind) {
  return kind->type == hipMemAllocationTypePinned && kind->location.type == hipMemLocationTypeDevice &&
         !kind->win32HandleMetaData && !kind->allocFlags.compressionType;
}

static int set_access(void *start, size_t bytes, const hipMemAccessDesc *grants, size_t count) {
  for (const hipMemAccessDesc *grant = grants; grant < grants + count; grant++)
    TRY(IF(grant->location.type == hipMemLocationTypeDevice,
           page_grant(start, bytes, grant->location.id, grant->flags == hipMemAccessFlagsProtReadWrite)));
  return SUCCESS;
}

static int descriptor(void *handle) {
  return is_before(7, 1) ? *(int *)handle : (int)(intptr_t)handle;
}

DEVICELESS_API(hipInit, (unsigned flags), IF(!flags, SUCCESS))
DEFINE(hipRuntimeGetVersion, SUCCESS, (int *version), GIVE(version, settings.version))
DEVICELESS_API(hipGetDeviceCount, (int *count), GIVE(count, settings.devices))
DEVICELESS_API(hipGetDevice, (int *device), GIVE(device, current_device))
DEVICELESS_API(hipSetDevice, (int device), AND(device_check(device), GIVE(&current_device, device)))
DEVICELESS_API(hipDeviceGetName, (char *name, int length, hipDevice_t device),
               AND(device_check(device), (snprintf(name, length, "Stand-in HIP %d", device), SUCCESS)))
DEVICELESS_API(hipDeviceGetUuid, (hipUUID *uuid, hipDevice_t device),
               AND(device_check(device), (memcpy(uuid, (int64_t[2]){settings.uuid, device}, 16), SUCCESS)))
DEVICELESS_API(hipDeviceTotalMem, (size_t *bytes, hipDevice_t device),
               AND(device_check(device), GIVE(bytes, settings.memory_mib * MIB)))
DEVICELESS_API(hipDeviceGetAttribute, (int *value, hipDeviceAttribute_t which, int device),
               AND(device_check(device), attribute(value, which)))
DEVICELESS_API(hipDeviceComputeCapability, (int *major, int *minor, hipDevice_t device),
               AND(device_check(device), (*major = 9, GIVE(minor, 0))))
DEVICELESS_API(hipDeviceCanAccessPeer, (int *can, int device, int peer), device_can_reach(can, device, peer))
API(hipDeviceEnablePeerAccess, (int owner, unsigned flags), IF(!flags, context_enable_peer(owner)))
API(hipDeviceSynchronize, (void), context_synchronize())
API(hipDeviceReset, (void), context_destroy(context_current()))

API(hipStreamCreateWithFlags, (hipStream_t *out, unsigned flags),
    stream_create((void **)out, flags != hipStreamNonBlocking))
STREAM_API(hipStreamDestroy, (hipStream_t stream), stream_destroy(stream))
#if ROCM_MAJOR >= 7
STREAM_API(hipStreamGetId, (hipStream_t stream, unsigned long long *id), stream_id(stream, (uint64_t *)id))
#endif
STREAM_API(hipStreamGetDevice, (hipStream_t stream, hipDevice_t *device), stream_device(stream, device))
STREAM_API(hipStreamQuery, (hipStream_t stream), stream_finish(stream, false))
STREAM_API(hipStreamSynchronize, (hipStream_t stream), stream_finish(stream, true))
STREAM_API(hipStreamWaitEvent, (hipStream_t stream, hipEvent_t event, unsigned flags),
           IF(!flags, event_wait((void *)event, stream)))
API(hipEventCreateWithFlags, (hipEvent_t *out, unsigned flags),
    IF(flags == hipEventDisableTiming || flags == hipEventDefault,
       event_create((void *)out, flags == hipEventDefault)))
DEVICELESS_API(hipEventDestroy, (hipEvent_t event), event_destroy((void *)event))
STREAM_API(hipEventRecord, (hipEvent_t event, hipStream_t stream), event_record((void *)event, stream))
DEVICELESS_API(hipEventQuery, (hipEvent_t event), event_finish((void *)event, false))
DEVICELESS_API(hipEventSynchronize, (hipEvent_t event), event_finish((void *)event, true))
DEVICELESS_API(hipEventElapsedTime, (float *milliseconds, hipEvent_t start, hipEvent_t end),
               event_time_between(milliseconds, (void *)start, (void *)end))

DEVICELESS_API(hipThreadExchangeStreamCaptureMode, (hipStreamCaptureMode *mode),
               capture_mode_exchange((int *)mode))
STREAM_API(hipStreamBeginCapture, (hipStream_t stream, hipStreamCaptureMode mode), capture_begin(stream, mode))
STREAM_API(hipStreamEndCapture, (hipStream_t stream, hipGraph_t *out), capture_end(stream, (void *)out))
STREAM_API(hipStreamIsCapturing, (hipStream_t stream, hipStreamCaptureStatus *status),
           capture_info(stream, (int *)status, NULL, NULL))
STREAM_API(hipStreamGetCaptureInfo_v2,
           (hipStream_t stream, hipStreamCaptureStatus *status, unsigned long long *id,
            hipGraph_t *graph, const hipGraphNode_t **nodes, size_t *count),
           capture_info(stream, (int *)status, (uint64_t *)id, (void *)graph))
DEVICELESS_API(hipGraphInstantiateWithFlags, (hipGraphExec_t *out, hipGraph_t graph, unsigned long long flags),
               executable_create((void *)out, (void *)graph))
STREAM_API(hipGraphLaunch, (hipGraphExec_t graph, hipStream_t stream), graph_launch((void *)graph, stream))
DEVICELESS_API(hipGraphDestroy, (hipGraph_t graph), graph_destroy((void *)graph))
DEVICELESS_API(hipGraphExecDestroy, (hipGraphExec_t graph), executable_destroy((void *)graph))
DEVICELESS_API(hipUserObjectCreate,
               (hipUserObject_t *out, void *payload, hipHostFn_t destroy, unsigned count, unsigned flags),
               IF(count == 1 && flags == hipUserObjectNoDestructorSync,
                  user_object_create((void *)out, payload, destroy)))
DEVICELESS_API(hipGraphRetainUserObject,
               (hipGraph_t graph, hipUserObject_t object, unsigned count, unsigned flags),
               IF(count == 1 && flags == hipGraphUserObjectMove,
                  user_object_move((void *)graph, (void *)object)))

API(hipMemGetInfo, (size_t *free_bytes, size_t *total), memory_info(free_bytes, total))
API(hipMalloc, (void **out, size_t bytes), bytes ? memory_allocate(out, bytes, false) : GIVE(out, NULL))
DEVICELESS_API(hipFree, (void *start), memory_free(start, false))
STREAM_API(hipMallocAsync, (void **out, size_t bytes, hipStream_t stream), pool_allocate(out, bytes, NULL, stream))
STREAM_API(hipMallocFromPoolAsync, (void **out, size_t bytes, hipMemPool_t pool, hipStream_t stream),
           IF(pool, pool_allocate(out, bytes, (void *)pool, stream)))
STREAM_API(hipFreeAsync, (void *start, hipStream_t stream), pool_free(start, stream))
DEVICELESS_API(hipDeviceGetDefaultMemPool, (hipMemPool_t *out, int device), pool_default((void *)out, device))
DEVICELESS_API(hipDeviceGetMemPool, (hipMemPool_t *out, int device), pool_current((void *)out, device))
DEVICELESS_API(hipDeviceSetMemPool, (int device, hipMemPool_t pool), pool_choose(device, (void *)pool))
DEVICELESS_API(hipMemPoolCreate, (hipMemPool_t *out, const hipMemPoolProps *kind),
               pool_create((void *)out, kind->location.id, kind->maxSize))
DEVICELESS_API(hipMemPoolDestroy, (hipMemPool_t pool), pool_destroy((void *)pool))
DEVICELESS_API(hipMemPoolGetAttribute, (hipMemPool_t pool, hipMemPoolAttr which, void *out),
               pool_get((void *)pool, which, out))
DEVICELESS_API(hipMemPoolSetAttribute, (hipMemPool_t pool, hipMemPoolAttr which, void *value),
               pool_set((void *)pool, which, value))
DEVICELESS_API(hipMemPoolTrimTo, (hipMemPool_t pool, size_t keep), IF(pool, SUCCESS))
DEVICELESS_API(hipMemPoolSetAccess, (hipMemPool_t pool, const hipMemAccessDesc *grants, size_t count), IF(pool, SUCCESS))
API(hipHostMalloc, (void **out, size_t bytes, unsigned flags),
    IF(!(flags & ~(hipHostMallocPortable | hipHostMallocMapped)), memory_allocate(out, bytes, true)))
DEVICELESS_API(hipHostFree, (void *start), memory_free(start, true))
DEVICELESS_API(hipMemGetAddressRange, (hipDeviceptr_t *start, size_t *bytes, hipDeviceptr_t address),
               memory_range(start, bytes, address))
API(hipMemset, (void *to, int byte, size_t bytes), memory_fill(to, byte, bytes, NULL))
STREAM_API(hipMemsetAsync, (void *to, int byte, size_t bytes, hipStream_t stream),
           memory_fill(to, byte, bytes, stream))
API(hipMemcpy, (void *to, const void *from, size_t bytes, hipMemcpyKind kind),
    memory_copy(to, from, bytes, NULL, true))
STREAM_API(hipMemcpyAsync, (void *to, const void *from, size_t bytes, hipMemcpyKind kind, hipStream_t stream),
           IF(kind == hipMemcpyDefault, memory_copy(to, from, bytes, stream, false)))
STREAM_API(hipMemcpyPeerAsync,
           (void *to, int to_device, const void *from, int from_device, size_t bytes, hipStream_t stream),
           device_check(to_device) ?: device_check(from_device) ?: memory_copy_peer(to, from, bytes, stream, false))
DEVICELESS_API(hipIpcGetMemHandle, (hipIpcMemHandle_t *out, void *address), ipc_export(out, address))
API(hipIpcOpenMemHandle, (void **out, hipIpcMemHandle_t handle, unsigned flags),
    IF(flags == hipIpcMemLazyEnablePeerAccess, ipc_open(out, &handle)))
DEVICELESS_API(hipIpcCloseMemHandle, (void *start), ipc_close(start))

DEVICELESS_API(hipMemGetAllocationGranularity,
               (size_t *bytes, const hipMemAllocationProp *kind, hipMemAllocationGranularity_flags which),
               IF(is_device_page(kind) && which == hipMemAllocationGranularityMinimum, GIVE(bytes, 4096)))
DEVICELESS_API(hipMemAddressReserve,
               (void **out, size_t bytes, size_t alignment, void *hint, unsigned long long flags),
               IF(!flags, addresses_reserve(out, bytes, alignment)))
DEVICELESS_API(hipMemAddressFree, (void *start, size_t bytes), addresses_free(start, bytes))
DEVICELESS_API(hipMemCreate,
               (hipMemGenericAllocationHandle_t *out, size_t bytes, const hipMemAllocationProp *kind,
                unsigned long long flags),
               IF(is_device_page(kind) && !flags,
                  page_create((void *)out, bytes, kind->location.id,
                              kind->requestedHandleType == hipMemHandleTypePosixFileDescriptor)))
DEVICELESS_API(hipMemRelease, (hipMemGenericAllocationHandle_t page), page_release((void *)page))
DEVICELESS_API(hipMemMap,
               (void *start, size_t bytes, size_t offset, hipMemGenericAllocationHandle_t page,
                unsigned long long flags),
               IF(!flags, page_map(start, bytes, offset, (void *)page)))
DEVICELESS_API(hipMemUnmap, (void *start, size_t bytes), page_unmap(start, bytes))
DEVICELESS_API(hipMemSetAccess, (void *start, size_t bytes, const hipMemAccessDesc *grants, size_t count),
               set_access(start, bytes, grants, count))
DEVICELESS_API(hipMemExportToShareableHandle,
               (void *fd, hipMemGenericAllocationHandle_t page, hipMemAllocationHandleType type,
                unsigned long long flags),
               IF(type == hipMemHandleTypePosixFileDescriptor, page_export(fd, (void *)page)))
DEVICELESS_API(hipMemImportFromShareableHandle,
               (hipMemGenericAllocationHandle_t *out, void *handle, hipMemAllocationHandleType type),
               IF(type == hipMemHandleTypePosixFileDescriptor, page_import((void *)out, descriptor(handle))))
