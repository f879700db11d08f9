// The calls of the CUDA runtime that the harness makes, on top of the stand-in libcuda of c_tests/, which the
// real runtime refuses. Preloaded, it lets vralloc's measurements run without a GPU, all but `bandwidth`.
#include <cuda.h>
#include <cuda_runtime_api.h>
#include <pthread.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "../../c_tests/stand_ins/stand_in.h"

// The two interfaces number their errors alike.
#define RESULT(call) ((cudaError_t)(call))

cudaError_t cudaSetDevice(int device) {
  CUcontext context;
  CUresult result = cuInit(0);
  if (!result) result = cuDevicePrimaryCtxRetain(&context, device);
  return RESULT(result ? result : cuCtxSetCurrent(context));
}

cudaError_t cudaGetDeviceProperties(struct cudaDeviceProp* properties, int device) {
  memset(properties, 0, sizeof *properties);
  return RESULT(cuDeviceGetName(properties->name, sizeof properties->name, device));
}

cudaError_t cudaDeviceSynchronize(void) { return RESULT(cuCtxSynchronize()); }
cudaError_t cudaMemGetInfo(size_t* free, size_t* total) { return RESULT(cuMemGetInfo(free, total)); }
cudaError_t cudaMalloc(void** ptr, size_t bytes) { return RESULT(cuMemAlloc((CUdeviceptr*)ptr, bytes)); }
cudaError_t cudaFree(void* ptr) { return RESULT(cuMemFree((CUdeviceptr)ptr)); }
cudaError_t cudaStreamDestroy(cudaStream_t stream) { return RESULT(cuStreamDestroy(stream)); }

cudaError_t cudaStreamCreateWithFlags(cudaStream_t* stream, unsigned flags) {
  return RESULT(cuStreamCreate(stream, flags));
}

cudaError_t cudaStreamSynchronize(cudaStream_t stream) { return RESULT(cuStreamSynchronize(stream)); }

cudaError_t cudaMemsetAsync(void* ptr, int byte, size_t bytes, cudaStream_t stream) {
  return RESULT(cuMemsetD8Async((CUdeviceptr)ptr, byte, bytes, stream));
}

cudaError_t cudaLibraryLoadData(cudaLibrary_t*, const void*, enum cudaJitOption*, void**, unsigned,
                                enum cudaLibraryOption*, void**, unsigned) {
  return cudaSuccess;
}

cudaError_t cudaLibraryGetKernel(cudaKernel_t*, cudaLibrary_t, const char* name) {
  return strcmp(name, "spin") ? cudaErrorNotSupported : cudaSuccess;
}

struct spin {
  int gate;
  uint64_t nanoseconds;
};

static void* end_spin(void* argument) {
  struct spin* spin = argument;
  usleep(spin->nanoseconds / 1000);
  stand_in_release(spin->gate);
  free(spin);
  return NULL;
}

// The only kernel is `spin` of neighbours.cpp, and a gate that opens after its time stands for it.
cudaError_t cudaLaunchKernel(const void*, dim3, dim3, void** arguments, size_t, cudaStream_t stream) {
  struct spin* spin = malloc(sizeof *spin);
  *spin = (struct spin){stand_in_hold(stream), *(uint64_t*)arguments[0]};
  pthread_t timer;
  return pthread_create(&timer, NULL, end_spin, spin) || pthread_detach(timer) ? cudaErrorUnknown : cudaSuccess;
}
