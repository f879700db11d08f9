/* The model of a GPU behind both stand-ins. Every function runs under one lock, and returns a
 * code that CUDA and HIP share. Device memory is host memory, and queued work runs on whichever
 * thread lets it proceed. */
#ifndef STAND_IN_CORE_H
#define STAND_IN_CORE_H
#define _GNU_SOURCE
#include <pthread.h>
#include <stdbool.h>
#include <stdlib.h>
#include <string.h>

#include "stand_in.h"

#define EXPORT __attribute__((visibility("default")))
#define MIB ((size_t)1 << 20)
#define GRANULE (2 * MIB)
#define MAX_DEVICES 8
#define ROUND_UP(n, unit) (((n) + (unit)-1) / (unit) * (unit))
#define TRY(call) \
  do { \
    int code_ = (call); \
    if (code_) return code_; \
  } while (0)

#define CODES(X) \
  X(SUCCESS, 0) X(INVALID_VALUE, 1) X(OUT_OF_MEMORY, 2) X(NOT_INITIALIZED, 3) X(DEINITIALIZED, 4) \
  X(NO_DEVICE, 100) X(INVALID_DEVICE, 101) X(INVALID_CONTEXT, 201) X(PEER_ACCESS_UNSUPPORTED, 217) \
  X(INVALID_HANDLE, 400) X(ILLEGAL_STATE, 401) X(NOT_FOUND, 500) X(NOT_READY, 600) \
  X(PEER_ACCESS_ALREADY_ENABLED, 704) X(CONTEXT_IS_DESTROYED, 709) X(NOT_SUPPORTED, 801) \
  X(STREAM_CAPTURE_UNSUPPORTED, 900) X(STREAM_CAPTURE_INVALIDATED, 901) \
  X(STREAM_CAPTURE_ISOLATION, 905) X(STREAM_CAPTURE_IMPLICIT, 906) X(CAPTURED_EVENT, 907) \
  X(UNKNOWN, 999)
#define ENUMERATOR(name, code) name = code,
enum { CODES(ENUMERATOR) };

/* cuda.c or hip.c */
extern const int64_t default_version;
int vendor_prepare_thread(void); /* gives the thread a context, if the vendor does so unasked */

/* control.c */
extern struct settings {
  int64_t devices, memory_mib, version, lag, virtual_memory, reserve_mib, refuse_export, peers;
  int64_t host_pages, uuid, refuse_access, unreported_mib;
} settings;
extern struct stand_in_usage usage[MAX_DEVICES], process_usage;

/* Where a release of ROCm differs from CUDA. hip.c says which release has which. */
extern struct quirks {
  /* An event keeps a bare pointer to the stream that it was recorded on. */
  bool query_follows_stream;      /* so a query after that stream's end uses freed memory */
  bool query_ruins_later_capture; /* and a query while it captures ruins the capture, in any mode */
  bool wait_follows_stream;       /* a wait for the event is refused while it captures */
  bool wait_follows_dead_stream;  /* and uses freed memory after its end */
  /* What does not keep a graph's user objects alive. */
  bool executables_drop_objects, launches_drop_objects;
  /* Virtual memory. */
  bool maps_wait_for_legacy_stream, unmap_waits_for_devices;
  bool one_mapping_a_call, release_only_unmapped, release_leaks, freed_with_addresses;
  bool legacy_ipc_takes_pages; /* and then crashes the kernel's driver */
} quirks;

struct call {
  const char *name;
  void (*function)(void);
  bool needs_init;
  uint64_t count, fail_at;
  int fail_code;
  unsigned delay;
  struct call *next;
};
/* Declares `name##_call`, which counts and fails the calls of the function `name`. */
#define REGISTER_CALL(symbol, after_init) \
  static struct call symbol##_call = { \
      .name = #symbol, .function = (void (*)(void))symbol, .needs_init = after_init}; \
  __attribute__((constructor)) static void symbol##_register(void) { call_register(&symbol##_call); }
void call_register(struct call *call);
struct call *call_find(const char *name);
int call_begin(struct call *call); /* takes the lock, even when it fails */
void lock(void);
void unlock(void);
void await_progress(void);
void announce_progress(void);
int initialize(void);
__attribute__((noreturn, format(printf, 1, 2))) void violation(const char *format, ...);

/* contexts.c */
struct context {
  uint64_t id;
  int device, references;
  bool alive, is_green;
  int waiting_frees; /* They hold up all launches. */
  unsigned peers; /* a bit for each device whose plain allocations it may use */
  struct stream *legacy;
};
int device_check(int device);
int device_can_reach(int *can, int device, int peer);
struct context *context_current(void);
int context_check(const struct context *context);
int context_push(struct context *context);
int context_pop(struct context **popped);
int context_set(struct context *context);
int context_create(struct context **out, int device);
int context_destroy(struct context *context);
int context_enable_peer(int owner);
struct context *primary_of(int device);
int primary_retain(struct context **out, int device);
int primary_release(int device);

/* streams.c */
struct mark { /* the moment at which a stream has done `count` operations */
  struct stream *stream;
  uint64_t count;
};
struct operation {
  enum { KERNEL, COPY, WAIT, GATE, CALLBACK } kind;
  stand_in_kernel *kernel;
  void (*callback)(void *);
  char *data;
  const char *source;
  size_t bytes;
  uint32_t value;
  struct mark awaited;
  struct operation *next;
};
struct stream {
  uint64_t id, context_id, queued, done;
  struct context *context;
  bool blocking;
  struct operation *first, *last;
  struct capture *capture;
  struct stream *next;
};
extern struct stream *all_streams;
int stream_create(void **handle, bool blocking);
int stream_destroy(void *handle);
int stream_find(struct stream **out, void *handle);
int stream_id(void *handle, uint64_t *id);
int stream_submit(void *handle, struct operation operation);
int stream_finish(void *handle, bool block);
void stream_push(struct stream *stream, struct operation operation);
void stream_order_after_legacy(struct stream *stream);
bool mark_reach(struct mark mark, bool block);
void context_finish(struct context *context);
int context_synchronize(void);
bool queued_work_touches(const char *start, size_t bytes);
int memory_fill(void *data, int byte, size_t bytes, void *stream);
int memory_copy(void *to, const void *from, size_t bytes, void *stream, bool wait);
int memory_copy_peer(void *to, const void *from, size_t bytes, void *stream, bool wait);

/* events.c */
struct event;
int event_create(struct event **out, bool is_timed);
int event_destroy(struct event *event);
int event_record(struct event *event, void *stream);
int event_record_context(struct event *event, struct context *context);
int event_finish(struct event *event, bool block);
int event_time_between(float *milliseconds, struct event *start, struct event *end);
int event_wait(struct event *event, void *stream);

/* graphs.c */
enum { CAPTURE_GLOBAL, CAPTURE_THREAD_LOCAL, CAPTURE_RELAXED };
enum { CAPTURE_NONE, CAPTURE_ACTIVE, CAPTURE_INVALIDATED };
struct capture {
  uint64_t id;
  int mode, status;
  pthread_t thread;
  struct stream *origin;
  struct graph *graph;
  struct capture *next;
};
struct user_object;
int capture_mode_exchange(int *mode);
int capture_begin(void *stream, int mode);
int capture_end(void *stream, struct graph **out);
int capture_info(void *stream, int *status, uint64_t *id, struct graph **graph);
int capture_add(struct capture *capture, struct operation operation);
int capture_ruin(struct capture *capture, int code);
/* Each of these ruins the captures that forbid the call, and then returns an error. */
int capture_check_unsafe_call(void);
int capture_check_context(const struct context *context);
int capture_check_legacy(const struct stream *stream);
int graph_destroy(struct graph *graph);
int executable_create(struct graph **out, struct graph *graph);
int executable_destroy(struct graph *graph);
int graph_launch(struct graph *graph, void *stream);
int user_object_create(struct user_object **out, void *payload, void (*destroy)(void *));
int user_object_move(struct graph *graph, struct user_object *object);

/* memory.c */
struct region {
  char *start;
  size_t bytes;
  enum { PLAIN, PINNED, OPENED, MAPPING } kind;
  int device, opens, owner;
  unsigned access; /* of a mapping: a bit for each device */
  struct context *context;
  struct page *page;
  struct memory_pool *pool; /* of a stream-ordered allocation */
  bool is_freed;            /* in stream order, and its stream has not come that far */
  uint64_t offset;
};
struct region *region_at(const void *address); /* valid until a region is added or removed */
bool region_overlaps(const char *start, size_t bytes);
void region_add(struct region region);
void region_remove(struct region *region);
void memory_check_access(const char *start, size_t bytes, const struct context *context);
int store_fd(void);
uint64_t store_take(size_t bytes);
void store_discard(uint64_t offset, size_t bytes);
char *addresses_take(size_t bytes, size_t alignment);
int device_charge(int device, size_t bytes);
int memory_info(size_t *free_bytes, size_t *total_bytes);
int memory_allocate(void **out, size_t bytes, bool pinned);
int memory_free(void *start, bool pinned);
void memory_drop_freed(void *start);
void memory_free_all(const struct context *context);
int memory_range(void **start, size_t *bytes, const void *address);
int ipc_export(void *handle, const void *address);
int ipc_open(void **out, const void *handle);
int ipc_close(void *start);

/* memory_pools.c */
int pool_default(struct memory_pool **out, int device);
int pool_current(struct memory_pool **out, int device);
int pool_choose(int device, struct memory_pool *pool);
int pool_create(struct memory_pool **out, int device, size_t most);
int pool_destroy(struct memory_pool *pool);
int pool_get(struct memory_pool *pool, int which, void *out);
int pool_set(struct memory_pool *pool, int which, const void *value);
void pool_count(struct memory_pool *pool, int64_t change);
int pool_allocate(void **out, size_t bytes, struct memory_pool *pool /* or NULL */, void *stream);
int pool_free(void *start, void *stream);

/* pages.c */
int addresses_reserve(void **out, size_t bytes, size_t alignment);
int addresses_free(void *start, size_t bytes);
bool addresses_are_reserved(const void *start, size_t bytes);
int page_create(struct page **out, size_t bytes, int device, bool exportable);
void page_make_rdma_capable(struct page *page);
int host_page_create(struct page **out, size_t bytes);
bool page_is_on_host(const struct page *page);
int page_release(struct page *page);
int page_map(void *start, size_t bytes, size_t offset, struct page *page);
int page_unmap(void *start, size_t bytes);
int page_grant(void *start, size_t bytes, int device, bool granted);
int page_export(int *fd, struct page *page);
int page_import(struct page **out, int fd);

#endif
