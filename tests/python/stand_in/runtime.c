/* The part of the CUDA runtime that PyTorch's memory handling calls, over the stand-in driver.
 * It is preloaded, since the real runtime talks to the driver through private tables.
 * It is built for CUDA 13 and for CUDA 12, whose names for the calls that changed are different.
 * Copies, streams, events and captures work. Kernels do nothing. */
#include <cuda.h>
#include <cuda_runtime_api.h>
#include <stddef.h>
#include <string.h>

/* The stand-in driver has this version of the call, which cuda.h no longer declares. */
#if CUDA_VERSION >= 13000
CUresult cuStreamGetCaptureInfo_v2(CUstream, void *status, void *id, CUgraph *, void *, size_t *);
#endif

static __thread int current_device;

static CUresult enter(void) {
  CUcontext context = NULL;
  CUresult result = cuInit(0) ?: cuCtxGetCurrent(&context);
  if (result || context) return result;
  return cuDevicePrimaryCtxRetain(&context, current_device) ?: cuCtxSetCurrent(context);
}

/* The two interfaces number their errors alike. */
#define QUERY(name, parameters, body) cudaError_t name parameters { return (cudaError_t)(body); }
#define CALL(name, parameters, body) QUERY(name, parameters, enter() ?: (CUresult)(body))
#define GIVE(out, value) (*(out) = (value), CUDA_SUCCESS)
#define ADDRESS(pointer) ((CUdeviceptr)(pointer))

static CUresult describe(struct cudaDeviceProp *out, int device) {
  *out = (struct cudaDeviceProp){.major = 9, .multiProcessorCount = 4, .warpSize = 32,
                                 .maxThreadsPerBlock = 1024, .maxThreadsPerMultiProcessor = 2048,
                                 .maxThreadsDim = {1024, 1024, 64}, .maxGridSize = {1 << 30, 65535, 65535}};
  return cuDeviceGetName(out->name, sizeof out->name, device) ?: cuDeviceTotalMem(&out->totalGlobalMem, device);
}

static CUresult locate(struct cudaPointerAttributes *out, const void *pointer) {
  /* The struct grew in CUDA 13, but the call kept its name. */
  memset(out, 0, offsetof(struct cudaPointerAttributes, hostPointer) + sizeof out->hostPointer);
  out->devicePointer = (void *)pointer;
  cuPointerGetAttribute(&out->type, CU_POINTER_ATTRIBUTE_MEMORY_TYPE, ADDRESS(pointer));
  cuPointerGetAttribute(&out->device, CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL, ADDRESS(pointer));
  return CUDA_SUCCESS;
}

static CUcontext context_of(int device) {
  CUcontext context = NULL;
  cuDevicePrimaryCtxRetain(&context, device);
  return context;
}

QUERY(cudaGetLastError, (void), 0)
QUERY(cudaPeekAtLastError, (void), 0)
QUERY(cudaDriverGetVersion, (int *out), cuDriverGetVersion(out))
QUERY(cudaGetDeviceCount, (int *out), cuInit(0) ?: cuDeviceGetCount(out))
QUERY(cudaGetDevice, (int *out), GIVE(out, current_device))
QUERY(cudaSetDevice, (int device), (current_device = device, cuInit(0) ?: cuCtxSetCurrent(NULL) ?: enter()))
QUERY(cudaGetDeviceProperties, (struct cudaDeviceProp *out, int device), describe(out, device))
QUERY(cudaDeviceGetAttribute, (int *out, enum cudaDeviceAttr which, int device),
      cuDeviceGetAttribute(out, (CUdevice_attribute)which, device))
QUERY(cudaDeviceGetStreamPriorityRange, (int *least, int *greatest), (*least = 0, GIVE(greatest, -1)))
QUERY(cudaDeviceCanAccessPeer, (int *out, int device, int owner), cuDeviceCanAccessPeer(out, device, owner))
QUERY(cudaPointerGetAttributes, (struct cudaPointerAttributes *out, const void *pointer), locate(out, pointer))
CALL(cudaDeviceEnablePeerAccess, (int owner, unsigned flags), cuCtxEnablePeerAccess(context_of(owner), 0))
CALL(cudaDeviceSynchronize, (void), cuCtxSynchronize())

CALL(cudaMemGetInfo, (size_t *free, size_t *total), cuMemGetInfo(free, total))
CALL(cudaMalloc, (void **out, size_t bytes), cuMemAlloc((CUdeviceptr *)out, bytes))
CALL(cudaFree, (void *pointer), pointer ? cuMemFree(ADDRESS(pointer)) : 0)
CALL(cudaIpcGetMemHandle, (cudaIpcMemHandle_t *out, void *pointer),
     cuIpcGetMemHandle((CUipcMemHandle *)out, ADDRESS(pointer)))
CALL(cudaIpcOpenMemHandle, (void **out, cudaIpcMemHandle_t handle, unsigned flags),
     cuIpcOpenMemHandle((CUdeviceptr *)out, *(CUipcMemHandle *)&handle, flags))
CALL(cudaIpcCloseMemHandle, (void *pointer), cuIpcCloseMemHandle(ADDRESS(pointer)))
CALL(cudaHostAlloc, (void **out, size_t bytes, unsigned flags), cuMemHostAlloc(out, bytes, flags))
CALL(cudaFreeHost, (void *pointer), cuMemFreeHost(pointer))
CALL(cudaMemsetAsync, (void *to, int byte, size_t bytes, cudaStream_t stream),
     cuMemsetD8Async(ADDRESS(to), byte, bytes, stream))
CALL(cudaMemcpyAsync, (void *to, const void *from, size_t bytes, enum cudaMemcpyKind kind, cudaStream_t stream),
     cuMemcpyAsync(ADDRESS(to), ADDRESS(from), bytes, stream))

CALL(cudaMemcpyPeerAsync,
     (void *to, int to_device, const void *from, int from_device, size_t bytes, cudaStream_t stream),
     cuMemcpyPeerAsync(ADDRESS(to), context_of(to_device), ADDRESS(from), context_of(from_device), bytes, stream))

CALL(cudaStreamCreateWithPriority, (cudaStream_t *out, unsigned flags, int priority), cuStreamCreate(out, flags))
CALL(cudaStreamCreate, (cudaStream_t *out), cuStreamCreate(out, 0))
CALL(cudaStreamDestroy, (cudaStream_t stream), cuStreamDestroy(stream))
CALL(cudaStreamQuery, (cudaStream_t stream), cuStreamQuery(stream))
CALL(cudaStreamSynchronize, (cudaStream_t stream), cuStreamSynchronize(stream))
CALL(cudaStreamWaitEvent, (cudaStream_t stream, cudaEvent_t event, unsigned flags),
     cuStreamWaitEvent(stream, event, flags))
CALL(cudaEventCreateWithFlags, (cudaEvent_t *out, unsigned flags), cuEventCreate(out, flags))
CALL(cudaEventDestroy, (cudaEvent_t event), cuEventDestroy(event))
CALL(cudaEventRecord, (cudaEvent_t event, cudaStream_t stream), cuEventRecord(event, stream))
CALL(cudaEventRecordWithFlags, (cudaEvent_t event, cudaStream_t stream, unsigned flags), cuEventRecord(event, stream))
CALL(cudaEventQuery, (cudaEvent_t event), cuEventQuery(event))
CALL(cudaEventSynchronize, (cudaEvent_t event), cuEventSynchronize(event))
CALL(cudaEventElapsedTime, (float *out, cudaEvent_t start, cudaEvent_t end), GIVE(out, 0))
/* An event is complete before another process hears of it. */
CALL(cudaIpcGetEventHandle, (cudaIpcEventHandle_t *out, cudaEvent_t event),
     (memset(out, 0, sizeof *out), cuEventSynchronize(event)))
CALL(cudaIpcOpenEventHandle, (cudaEvent_t *out, cudaIpcEventHandle_t handle), cuEventCreate(out, 0))

CALL(cudaThreadExchangeStreamCaptureMode, (enum cudaStreamCaptureMode *mode),
     cuThreadExchangeStreamCaptureMode((CUstreamCaptureMode *)mode))
CALL(cudaStreamBeginCapture, (cudaStream_t stream, enum cudaStreamCaptureMode mode),
     cuStreamBeginCapture(stream, (CUstreamCaptureMode)mode))
CALL(cudaStreamEndCapture, (cudaStream_t stream, cudaGraph_t *out), cuStreamEndCapture(stream, out))
CALL(cudaStreamIsCapturing, (cudaStream_t stream, enum cudaStreamCaptureStatus *out),
     cuStreamIsCapturing(stream, (CUstreamCaptureStatus *)out))
#if CUDART_VERSION >= 13000
#define EDGES const cudaGraphEdgeData **edges,
#else
#define EDGES
#endif
CALL(cudaStreamGetCaptureInfo,
     (cudaStream_t stream, enum cudaStreamCaptureStatus *status, unsigned long long *id, cudaGraph_t *graph,
      const cudaGraphNode_t **nodes, EDGES size_t *count),
     cuStreamGetCaptureInfo_v2(stream, (void *)status, (void *)id, graph, nodes, count))
CALL(cudaGraphGetNodes, (cudaGraph_t graph, cudaGraphNode_t *nodes, size_t *count), GIVE(count, 1))
CALL(cudaGraphInstantiateWithFlags, (cudaGraphExec_t *out, cudaGraph_t graph, unsigned long long flags),
     cuGraphInstantiateWithFlags(out, graph, flags))
CALL(cudaGraphLaunch, (cudaGraphExec_t graph, cudaStream_t stream), cuGraphLaunch(graph, stream))
CALL(cudaGraphDestroy, (cudaGraph_t graph), cuGraphDestroy(graph))
CALL(cudaGraphExecDestroy, (cudaGraphExec_t graph), cuGraphExecDestroy(graph))

/* A launch stops here when this reports a failure, and PyTorch asks only cudaGetLastError. */
unsigned __cudaPushCallConfiguration(void) { return 1; }
