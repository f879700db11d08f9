/* The vendor's functions that the harness calls. CUDA and HIP agree on these signatures. */
#ifndef VENDOR_H
#define VENDOR_H
#include "target.h"

#define VENDOR_CALLS(X) \
  X(init, cuInit, hipInit, (unsigned)) \
  X(rocm_version, none, hipRuntimeGetVersion, (int *)) \
  X(device_count, cuDeviceGetCount, hipGetDeviceCount, (int *)) \
  X(get_device, cuCtxGetDevice, hipGetDevice, (int *)) \
  X(set_device, none, hipSetDevice, (int)) \
  X(retain_primary, cuDevicePrimaryCtxRetain, none, (void **, int)) \
  X(reset_primary, cuDevicePrimaryCtxReset_v2, none, (int)) \
  X(primary_state, cuDevicePrimaryCtxGetState, none, (int, unsigned *, int *)) \
  X(set_context, cuCtxSetCurrent, none, (void *)) \
  X(cuda_enable_peer, cuCtxEnablePeerAccess, none, (void *, unsigned)) \
  X(hip_enable_peer, none, hipDeviceEnablePeerAccess, (int, unsigned)) \
  X(synchronize, cuCtxSynchronize, hipDeviceSynchronize, (void)) \
  X(stream_create, cuStreamCreate, hipStreamCreateWithFlags, (void **, unsigned)) \
  X(stream_destroy, cuStreamDestroy_v2, hipStreamDestroy, (void *)) \
  X(stream_query, cuStreamQuery, hipStreamQuery, (void *)) \
  X(stream_synchronize, cuStreamSynchronize, hipStreamSynchronize, (void *)) \
  X(stream_wait_event, cuStreamWaitEvent, hipStreamWaitEvent, (void *, void *, unsigned)) \
  X(stream_wait_value, cuStreamWaitValue32_v2, none, (void *, void *, uint32_t, unsigned)) \
  X(event_create, cuEventCreate, hipEventCreateWithFlags, (void **, unsigned)) \
  X(event_record, cuEventRecord, hipEventRecord, (void *, void *)) \
  X(event_destroy, cuEventDestroy_v2, hipEventDestroy, (void *)) \
  X(exchange_mode, cuThreadExchangeStreamCaptureMode, hipThreadExchangeStreamCaptureMode, (int *)) \
  X(capture_begin, cuStreamBeginCapture_v2, hipStreamBeginCapture, (void *, int)) \
  X(capture_end, cuStreamEndCapture, hipStreamEndCapture, (void *, void **)) \
  X(instantiate, cuGraphInstantiateWithFlags, hipGraphInstantiateWithFlags, (void **, void *, uint64_t)) \
  X(graph_launch, cuGraphLaunch, hipGraphLaunch, (void *, void *)) \
  X(graph_destroy, cuGraphDestroy, hipGraphDestroy, (void *)) \
  X(executable_destroy, cuGraphExecDestroy, hipGraphExecDestroy, (void *)) \
  X(address_range, cuMemGetAddressRange_v2, hipMemGetAddressRange, (void **, size_t *, void *)) \
  X(cuda_copy, cuMemcpy, none, (void *, const void *, size_t)) \
  X(hip_copy, none, hipMemcpy, (void *, const void *, size_t, int)) \
  X(cuda_copy_peer, cuMemcpyPeerAsync, none, (void *, void *, const void *, void *, size_t, void *)) \
  X(hip_copy_peer, none, hipMemcpyPeerAsync, (void *, int, const void *, int, size_t, void *)) \
  X(pin, cuMemHostAlloc, none, (void **, size_t, unsigned)) \
  X(module_load, cuModuleLoadData, none, (void **, const void *)) \
  X(module_function, cuModuleGetFunction, none, (void **, void *, const char *)) \
  X(launch, cuLaunchKernel, none, \
    (void *, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, void *, void **, \
     void **))

#define VENDOR_FIELD(field, cuda, hip, parameters) int(*field) parameters;
extern struct vendor {
  VENDOR_CALLS(VENDOR_FIELD)
} vendor;

#define VENDOR(call) EQUAL(vendor.call, 0)
#define IS_HOST (device.kind == VRALLOC_HOST)
#define IS_REAL_GPU (!IS_HOST && !stand_in.launch)

/* Loads the kernels into the current context. */
void kernels_load(void);

#endif
