/* One table of calls over the stand-in CUDA driver or, with -DHIP, the stand-in HIP runtime. */
#ifndef GPU_H
#define GPU_H
#include <stdio.h>
#include <stdlib.h>

#include "stand_in.h"

#define MiB ((size_t)1 << 20)

/* Ends the program unless `condition` holds, or `call` succeeds. */
#define CHECK(condition) ((condition) ? (void)0 : (printf("line %d: %s\n", __LINE__, #condition), exit(1)))
#define MUST(call) CHECK((call) == 0)
/* Prints a result, which must be the same with and without the preload. */
#define SHOW(value) printf("%s = %lld\n", #value, (long long)(value))

typedef struct { char bytes[64]; } ipc_handle;

#ifdef HIP
#define COPY_PARAMETERS (void *, const void *, size_t, int, void *)
#define gpu_copy(to, from, bytes, stream) gpu.copy(to, from, bytes, 4 /* either direction */, stream)
#else
#define COPY_PARAMETERS (void *, const void *, size_t, void *)
#define gpu_copy gpu.copy
#endif

/* The member, CUDA's name with the suffix and version of its form, HIP's name, the parameters. */
#define CALLS(X) \
  X(allocate, cuMemAlloc, _v2, 3020, hipMalloc, (char **, size_t)) \
  X(free, cuMemFree, _v2, 3020, hipFree, (void *)) \
  X(pin, cuMemHostAlloc, , 2020, hipHostMalloc, (char **, size_t, unsigned)) \
  X(unpin, cuMemFreeHost, , 2000, hipHostFree, (void *)) \
  X(memory, cuMemGetInfo, _v2, 3020, hipMemGetInfo, (size_t *, size_t *)) \
  X(range, cuMemGetAddressRange, _v2, 3020, hipMemGetAddressRange, (char **, size_t *, void *)) \
  X(create_page, cuMemCreate, , 10020, hipMemCreate, (void **, size_t, const int *, uint64_t)) \
  X(release_page, cuMemRelease, , 10020, hipMemRelease, (void *)) \
  X(export, cuIpcGetMemHandle, , 4010, hipIpcGetMemHandle, (ipc_handle *, void *)) \
  X(import, cuIpcOpenMemHandle, _v2, 11000, hipIpcOpenMemHandle, (char **, ipc_handle, unsigned)) \
  X(fill, cuMemsetD8Async, , 3020, hipMemsetAsync, (void *, int, size_t, void *)) \
  X(copy, cuMemcpyAsync, , 4000, hipMemcpyAsync, COPY_PARAMETERS) \
  X(synchronize, cuCtxSynchronize, , 2000, hipDeviceSynchronize, (void)) \
  X(create_stream, cuStreamCreate, , 2000, hipStreamCreateWithFlags, (void **, unsigned)) \
  X(destroy_stream, cuStreamDestroy, _v2, 4000, hipStreamDestroy, (void *)) \
  X(finish_stream, cuStreamSynchronize, , 2000, hipStreamSynchronize, (void *)) \
  X(allocate_on, cuMemAllocAsync, , 11020, hipMallocAsync, (char **, size_t, void *)) \
  X(allocate_from, cuMemAllocFromPoolAsync, , 11020, hipMallocFromPoolAsync, (char **, size_t, void *, void *)) \
  X(free_on, cuMemFreeAsync, , 11020, hipFreeAsync, (void *, void *)) \
  X(default_pool, cuDeviceGetDefaultMemPool, , 11020, hipDeviceGetDefaultMemPool, (void **, int)) \
  X(choose_pool, cuDeviceSetMemPool, , 11020, hipDeviceSetMemPool, (int, void *)) \
  X(create_pool, cuMemPoolCreate, , 11020, hipMemPoolCreate, (void **, const void *)) \
  X(destroy_pool, cuMemPoolDestroy, , 11020, hipMemPoolDestroy, (void *)) \
  X(read_pool, cuMemPoolGetAttribute, , 11020, hipMemPoolGetAttribute, (void *, int, void *)) \
  X(set_pool, cuMemPoolSetAttribute, , 11020, hipMemPoolSetAttribute, (void *, int, void *)) \
  X(trim_pool, cuMemPoolTrimTo, , 11020, hipMemPoolTrimTo, (void *, size_t)) \
  X(open_pool, cuMemPoolSetAccess, , 11020, hipMemPoolSetAccess, (void *, const int *, size_t)) \
  X(begin_capture, cuStreamBeginCapture, _v2, 10010, hipStreamBeginCapture, (void *, int)) \
  X(end_capture, cuStreamEndCapture, , 10000, hipStreamEndCapture, (void *, void **))

#define MEMBER(member, cuda, suffix, version, hip, parameters) int(*member) parameters;
extern struct gpu { CALLS(MEMBER) } gpu;

/* Fills `gpu` as a program would that is "linked", uses "dlsym", or is a CUDA "runtime". */
void gpu_open(const char *entrance);
void gpu_select(int device);
void gpu_reset(int device);
/* Lets the current device use the memory of `owner`. */
void gpu_enable_peer(int owner);

#endif
