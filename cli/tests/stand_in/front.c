/* A library in front of a stand-in driver, for the tests of `vralloc check`. With HIP defined it is
 * for libamdhip64, else for libcuda. Calls that it does not define go straight to the stand-in.
 *
 * It runs host functions on a thread of their own, as real drivers do, and has the fault that the
 * variable SABOTAGE names. A stand-in's device memory is host memory, so a fault can change it. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <pthread.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "stand_in.h"

#ifdef HIP
#define NAMED(cuda, hip) hip
#define HIP_ONLY(argument) argument,
#else
#define NAMED(cuda, hip) cuda
#define HIP_ONLY(argument)
#endif
/* The stand-in's own version of the function in which this appears. */
#define REAL ((int (*)())dlsym(RTLD_NEXT, __func__))
#define TEXT(name) #name
#define OTHER(name) ((int (*)())dlsym(RTLD_NEXT, TEXT(name)))
#define ADDRESS_RANGE OTHER(NAMED(cuMemGetAddressRange_v2, hipMemGetAddressRange))

static bool fault_is(const char *name) { return strcmp(getenv("SABOTAGE") ?: "", name) == 0; }

struct host_call {
  void (*function)(void *);
  void *data;
  int gate;
};

static void *run_host_call(void *argument) {
  struct host_call *call = argument;
  call->function(call->data);
  stand_in_release(call->gate);
  free(call);
  return NULL;
}

/* The function starts at once, so the stream must be idle. */
int NAMED(cuLaunchHostFunc, hipLaunchHostFunc)(void *stream, void (*function)(void *), void *data) {
  struct host_call *call = malloc(sizeof *call);
  pthread_t thread;
  *call = (struct host_call){function, data, stand_in_hold(stream)};
  if (fault_is("host functions block the caller")) run_host_call(call);
  else if (pthread_create(&thread, NULL, run_host_call, call) || pthread_detach(thread)) abort();
  return 0;
}

int NAMED(cuInit, hipInit)(unsigned flags) {
  if (fault_is("the start crashes")) abort();
  return REAL(flags);
}

/* Pages and sharing. */

static void make_blank(void *start, size_t bytes) {
  mmap(start, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED, -1, 0);
}

/* Reads still give the right bytes, but nobody else sees a write. */
static void make_private(void *start, size_t bytes) {
  void *contents = memcpy(malloc(bytes), start, bytes);
  make_blank(start, bytes);
  memcpy(start, contents, bytes);
  free(contents);
}

static bool was_mapped_before(void *page) {
  static void *mapped[4096];
  size_t i = 0;
  while (mapped[i] && mapped[i] != page) i++;
  bool is_known = mapped[i];
  mapped[i] = page;
  return is_known;
}

static bool has_imported;

int NAMED(cuMemImportFromShareableHandle, hipMemImportFromShareableHandle)(void **page, void *fd, int type) {
  has_imported = true;
  return REAL(page, fd, type);
}

int NAMED(cuMemMap, hipMemMap)(void *start, size_t bytes, size_t offset, void *page, uint64_t flags) {
  int code = REAL(start, bytes, offset, page, flags);
  if (!code && fault_is("a second mapping is blank") && was_mapped_before(page)) make_blank(start, bytes);
  if (!code && fault_is("imports are copies") && has_imported) make_private(start, bytes);
  return code;
}

typedef struct { char bytes[64]; } ipc_handle;

int NAMED(cuIpcOpenMemHandle_v2, hipIpcOpenMemHandle)(void **start, ipc_handle handle, unsigned flags) {
  size_t bytes;
  int code = REAL(start, handle, flags);
  if (!code && fault_is("imports are copies") && !ADDRESS_RANGE(NULL, &bytes, *start)) make_private(*start, bytes);
  return code;
}

/* Streams and graphs. */

int NAMED(cuStreamWaitEvent, hipStreamWaitEvent)(void *stream, void *event, unsigned flags) {
  return fault_is("streams do not wait") ? 0 : REAL(stream, event, flags);
}

int NAMED(cuEventQuery, hipEventQuery)(void *event) { return fault_is("events are always done") ? 0 : REAL(event); }

#ifdef HIP
int hipEventElapsedTime(void *milliseconds, void *first, void *last) {
  return fault_is("events are always done") ? 0 : REAL(milliseconds, first, last);
}
#endif

int NAMED(cuUserObjectCreate, hipUserObjectCreate)(void **object, void *payload, void (*destroy)(void *),
                                                   unsigned count, unsigned flags) {
  bool is_early = fault_is("graphs seem gone at once");
  if (is_early) destroy(payload);
  if (is_early || fault_is("graphs never seem gone")) return REAL(object, NULL, free, count, flags);
  return REAL(object, payload, destroy, count, flags);
}

int NAMED(cuGraphLaunch, hipGraphLaunch)(void *graph, void *stream) {
  if (fault_is("a launch crashes")) {
    fputs("the launch has crashed\n", stderr);
    abort();
  }
  return fault_is("a launch does nothing") ? 0 : REAL(graph, stream);
}

int NAMED(cuStreamCreate, hipStreamCreateWithFlags)(void **stream, unsigned flags) {
  while (fault_is("making a stream hangs")) pause();
  return REAL(stream, flags);
}

/* Peers. */

static bool has_peers;

int NAMED(cuCtxEnablePeerAccess, hipDeviceEnablePeerAccess)(NAMED(void *, int) owner, unsigned flags) {
  has_peers = true;
  return REAL(owner, flags);
}

int NAMED(cuMemcpyAsync, hipMemcpyAsync)(void *to, void *from, size_t bytes, HIP_ONLY(int direction) void *stream) {
  size_t size;
  bool is_lost = has_peers && fault_is("copies between peers are lost") && !ADDRESS_RANGE(NULL, &size, to) &&
                 !ADDRESS_RANGE(NULL, &size, from);
  return is_lost ? 0 : REAL(to, from, bytes, HIP_ONLY(direction) stream);
}

/* A copy through the host, between GPUs that are not peers. */
int NAMED(cuMemcpyPeerAsync, hipMemcpyPeerAsync)(void *to, NAMED(void *, int) target, void *from,
                                                 NAMED(void *, int) source, size_t bytes, void *stream) {
  if (target == source) abort();
  int code = OTHER(NAMED(cuStreamSynchronize, hipStreamSynchronize))(stream);
  if (!code && !fault_is("copies between peers are lost")) memcpy(to, from, bytes);
  return code;
}
