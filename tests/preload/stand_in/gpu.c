#include "gpu.h"

#include <dlfcn.h>
#include <string.h>

struct gpu gpu;

#define TEXT(name) #name
#define LINK(member, name, parameters) { extern int name parameters; gpu.member = name; }
#define FIND(member, name) CHECK(gpu.member = dlsym(library, TEXT(name)));

#ifdef HIP
#define LINKED(member, cuda, suffix, version, hip, parameters) LINK(member, hip, parameters)
#define FOUND(member, cuda, suffix, version, hip, parameters) FIND(member, hip)
#define LIBRARY "libamdhip64.so"
int hipSetDevice(int), hipDeviceReset(void), hipDeviceEnablePeerAccess(int, unsigned);

static void open_as_runtime(void *library) { CHECK(!"HIP has no driver beneath it"); }
void gpu_select(int device) { MUST(hipSetDevice(device)); }
void gpu_reset(int device) { MUST(hipSetDevice(device) || hipDeviceReset()); }
void gpu_enable_peer(int owner) { MUST(hipDeviceEnablePeerAccess(owner, 0)); }

#else
#define LINKED(member, cuda, suffix, version, hip, parameters) LINK(member, cuda##suffix, parameters)
#define FOUND(member, cuda, suffix, version, hip, parameters) FIND(member, cuda##suffix)
#define ASKED(member, cuda, suffix, version, hip, parameters) \
  CHECK(!ask(#cuda, &gpu.member, version, 0, NULL) && gpu.member);
#define LIBRARY "libcuda.so.1"
int cuInit(unsigned), cuDevicePrimaryCtxRetain(void **, int), cuDevicePrimaryCtxReset_v2(int);
int cuCtxSetCurrent(void *), cuCtxEnablePeerAccess(void *, unsigned);

/* The runtime's way: one dlsym, then the look-up function is asked for itself. */
static void open_as_runtime(void *library) {
  int (*ask)(const char *, void *, int, uint64_t, int *) = dlsym(library, "cuGetProcAddress_v2");
  void *nothing = &nothing;
  ask("", &nothing, 0, 0, NULL);
  CHECK(!nothing);
  MUST(ask("cuGetProcAddress", &ask, 12000, 0, NULL));
  CALLS(ASKED)
}

static void *primary(int device) {
  void *context;
  MUST(cuInit(0) || cuDevicePrimaryCtxRetain(&context, device));
  return context;
}

void gpu_select(int device) { MUST(cuCtxSetCurrent(primary(device))); }
void gpu_reset(int device) { MUST(cuDevicePrimaryCtxReset_v2(device)); }
void gpu_enable_peer(int owner) { MUST(cuCtxEnablePeerAccess(primary(owner), 0)); }
#endif

void gpu_open(const char *entrance) {
  void *library = dlopen(LIBRARY, RTLD_NOW);
  CHECK(library);
  if (strcmp(entrance, "linked") == 0) {
    CALLS(LINKED)
  } else if (strcmp(entrance, "dlsym") == 0) {
    CALLS(FOUND)
  } else {
    open_as_runtime(library);
  }
}
