#include "vendor.h"

#include <dlfcn.h>
#include <stdatomic.h>

enum { NON_BLOCKING = 1, DISABLE_TIMING = 2, NOT_READY = 600, GLOBAL = 0, RELAXED = 2, HIP_INFER = 4 };

struct vendor vendor;
struct stand_in_controls stand_in;
static void *vendor_library;
static void *_Atomic open_streams[256];

void *target_symbol(const char *name) { return vendor_library ? dlsym(vendor_library, name) : NULL; }

bool target_choose(const char *name) {
  if (strcmp(name, "host") == 0) {
    device.kind = VRALLOC_HOST;
  } else if (strcmp(name, "cuda") == 0) {
    device.kind = VRALLOC_CUDA;
    vendor_library = dlopen("libcuda.so.1", RTLD_LAZY);
  } else if (strcmp(name, "hip") == 0) {
    device.kind = VRALLOC_HIP;
    vendor_library = dlopen("libamdhip64.so.7", RTLD_LAZY) ?: dlopen("libamdhip64.so.6", RTLD_LAZY);
  } else {
    return false;
  }
#define FIND(field, cuda, hip, parameters) vendor.field = target_symbol(BY_VENDOR(#cuda, #hip));
  VENDOR_CALLS(FIND)
#define CONTROL(field) .field = target_symbol("stand_in_" #field)
  stand_in = (struct stand_in_controls){CONTROL(set),   CONTROL(calls), CONTROL(fail),    CONTROL(delay),
                                        CONTROL(usage), CONTROL(hold),  CONTROL(release), CONTROL(launch)};
  return true;
}

int target_gpu_count(void) {
  int count;
  return !vendor_library || vendor.init(0) || vendor.device_count(&count) ? 0 : count;
}

bool target_has_pages(void) {
  int version;
  return !vendor.rocm_version || vendor.rocm_version(&version) || version >= ROCM(7, 14);
}

void target_start(void) {
  if (IS_HOST) return;
  if (!target_gpu_count()) skip("there is no GPU");
  target_use(0);
  kernels_load();
}

void target_use(int index) {
  void *context;
  if (device.kind == VRALLOC_HIP) VENDOR(set_device(index));
  if (device.kind != VRALLOC_CUDA) return;
  VENDOR(retain_primary(&context, index));
  VENDOR(set_context(context));
}

void target_enable_peer(int owner) {
  void *context;
  if (device.kind == VRALLOC_HIP) VENDOR(hip_enable_peer(owner, 0));
  if (device.kind != VRALLOC_CUDA) return;
  VENDOR(retain_primary(&context, owner));
  VENDOR(cuda_enable_peer(context, 0));
}

int target_current(void) {
  int index;
  return vendor.get_device(&index) ? -1 : index;
}

bool target_has_context(int index) {
  unsigned flags;
  int is_active = 0;
  if (stand_in.usage) return stand_in.usage(index).contexts;
  /* It fails if the driver was never initialised. */
  return vendor.primary_state && !vendor.primary_state(index, &flags, &is_active) && is_active;
}

void target_reset(void) {
  VENDOR(reset_primary(0));
  target_start();
}

void target_finish(void) {
  if (!IS_HOST && target_current() >= 0) VENDOR(synchronize());
}

/* The harness must not ruin other threads' captures itself. */
static int relaxed(int (*call)(void *), void *argument) {
  int mode = RELAXED;
  VENDOR(exchange_mode(&mode));
  int code = call(argument);
  VENDOR(exchange_mode(&mode));
  return code;
}

/* Puts `stream` in the slot that has `old`. */
static void note_stream(void *old, void *stream) {
  for (size_t i = 0; i < COUNT(open_streams); i++)
    if (atomic_compare_exchange_strong(&open_streams[i], &(void *){old}, stream)) return;
  FAIL("too many streams");
}

void target_tidy(void) {
  for (size_t i = 0; i < COUNT(open_streams); i++)
    if (open_streams[i]) stream_destroy(open_streams[i]);
}

static void *create(unsigned flags) {
  static _Atomic uintptr_t host_streams = 16;
  void *stream = (void *)(host_streams += 16);
  if (!IS_HOST) VENDOR(stream_create(&stream, flags));
  note_stream(NULL, stream);
  return stream;
}

void *stream_create(void) { return create(NON_BLOCKING); }
void *stream_create_blocking(void) { return create(0); }

void *stream_create_attached(uint32_t flags) {
  void *stream = stream_create();
  OK(vralloc_stream_attach(device, stream, flags));
  return stream;
}

void stream_destroy(void *stream) {
  note_stream(stream, NULL);
  if (!IS_HOST) VENDOR(stream_destroy(stream));
}

void stream_finish(void *stream) {
  if (!IS_HOST) EQUAL(relaxed(vendor.stream_synchronize, stream), 0);
}

bool stream_is_done(void *stream) {
  int code = IS_HOST ? 0 : relaxed(vendor.stream_query, stream);
  if (code != NOT_READY) EQUAL(code, 0);
  return !code;
}

void stream_let_run(void *stream) {
  for (int i = 0; i < 100 && !stream_is_done(stream) && IS_REAL_GPU; i++) usleep(1000);
}

void *event_record(void *stream) {
  void *event = NULL;
  if (IS_HOST) return event;
  VENDOR(event_create(&event, DISABLE_TIMING));
  VENDOR(event_record(event, stream));
  return event;
}

void event_await_and_destroy(void *stream, void *event) {
  if (IS_HOST) return;
  VENDOR(stream_wait_event(stream, event, 0));
  VENDOR(event_destroy(event));
}

void stream_follow(void *stream, void *earlier) { event_await_and_destroy(stream, event_record(earlier)); }

bool try_copy(void *to, const void *from, size_t bytes) {
  if (IS_HOST) return memcpy(to, from, bytes);
  return !BY_VENDOR(vendor.cuda_copy(to, from, bytes), vendor.hip_copy(to, from, bytes, HIP_INFER));
}

void copy(void *to, const void *from, size_t bytes) { CHECK(try_copy(to, from, bytes)); }

void copy_peer(vralloc_block to, vralloc_block from) {
  void *to_context, *from_context;
  if (device.kind == VRALLOC_HIP) {
    VENDOR(hip_copy_peer(to.ptr, to.device.index, from.ptr, from.device.index, from.size, NULL));
  } else {
    VENDOR(retain_primary(&to_context, to.device.index));
    VENDOR(retain_primary(&from_context, from.device.index));
    VENDOR(cuda_copy_peer(to.ptr, to_context, from.ptr, from_context, from.size, NULL));
  }
  stream_finish(NULL);
}

size_t driver_bytes_from(void *address) {
  void *start;
  size_t bytes;
  VENDOR(address_range(&start, &bytes, address));
  return (char *)start + bytes - (char *)address;
}

void capture_begin(void *stream) { VENDOR(capture_begin(stream, GLOBAL)); }

void *capture_end(void *stream) {
  void *graph, *executable;
  if (vendor.capture_end(stream, &graph)) return NULL;
  int mode = RELAXED;
  VENDOR(exchange_mode(&mode));
  VENDOR(instantiate(&executable, graph, 0));
  VENDOR(graph_destroy(graph));
  VENDOR(exchange_mode(&mode));
  return executable;
}

void capture_ruin(void *stream) { CHECK(vendor.stream_synchronize(stream) != 0); }

void graph_launch(void *graph, void *stream) {
  if (!graph) FAIL("the capture was ruined");
  VENDOR(graph_launch(graph, stream));
}

void graph_destroy(void *graph) {
  if (!graph) FAIL("the capture was ruined");
  EQUAL(relaxed(vendor.executable_destroy, graph), 0);
}

size_t reserved_once_graphs_are_gone(size_t bytes) {
  for (int i = 0; i < 300 && reserved_after_trim() > bytes; i++) usleep(10000);
  return reserved();
}
