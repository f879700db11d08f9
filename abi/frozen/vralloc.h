/* The C interface of vralloc, for C99 and C++. Generated from src/ffi by abi/regenerate.sh.
 *
 * - Any call may come first, from any thread. Loading the library does nothing to the GPU.
 * - A failed call returns a status, and vralloc_last_error names the cause.
 * - A pointer argument must be valid, and may be NULL only where that is said.
 * - A struct that starts with struct_size may grow. Set that field to sizeof the struct before
 *   passing one. In a struct that you are given, read only the fields within it.
 * - A stream is a cudaStream_t, CUstream or hipStream_t. NULL is the default stream. Any stream
 *   may be destroyed once its blocks are freed, unless it is attached.
 * - In a process forked after its parent has used vralloc, frees and other releases do nothing,
 *   and other calls give VRALLOC_INVALID_STATE.
 */

#ifndef VRALLOC_H
#define VRALLOC_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

/**
 * As a stream: the contract of cudaMalloc. The block is usable on any stream at once, and is
 * reused only after all device work queued before its free.
 */
#define VRALLOC_NO_STREAM ((void *)(intptr_t)-1)

/**
 * CUDA or HIP, whichever is present.
 */
#define VRALLOC_GPU 0

#define VRALLOC_CUDA 1

#define VRALLOC_HIP 2

/**
 * CPU memory, index 0. Any stream handle is accepted, and its work is always complete.
 */
#define VRALLOC_HOST 3

/**
 * Page-locked CPU memory, index 0. A block is reused only after its streams are done with it.
 */
#define VRALLOC_PINNED 4

/**
 * As an index: the calling thread's device.
 */
#define VRALLOC_CURRENT -1

/**
 * Ignore the routes of the thread and the stream.
 */
#define VRALLOC_REQUEST_UNROUTED 1

/**
 * Fail rather than overflow to the host.
 */
#define VRALLOC_REQUEST_NO_OVERFLOW 2

/**
 * Every capture of the stream will lie between vralloc_capture_begin and vralloc_capture_end,
 * so that the cached path need not ask the driver.
 */
#define VRALLOC_STREAM_ANNOUNCES_CAPTURES 1

/**
 * Wait for all pending frees, however long that takes. Like cudaFree, that may hold up the
 * launches of other threads.
 */
#define VRALLOC_TRIM_WAIT 1

/**
 * Give back only what the device has finished with.
 */
#define VRALLOC_TRIM_NO_WAIT 2

/**
 * Keep idle host pages, which are slow to make.
 */
#define VRALLOC_TRIM_KEEP_HOST_PAGES 4

/**
 * Stop before fewer than `keep_bytes` are reserved, rather than after.
 */
#define VRALLOC_TRIM_AT_LEAST 8

/**
 * Peaks restart from the current values.
 */
#define VRALLOC_RESET_PEAKS 1

/**
 * Every `allocated`, `freed` and counter restarts from zero.
 */
#define VRALLOC_RESET_TOTALS 2

#define VRALLOC_RANGE_LIVE 1

/**
 * Freed, but another stream or a graph may still use it.
 */
#define VRALLOC_RANGE_PENDING 2

#define VRALLOC_RANGE_FREE 3

/**
 * The pool is shared by graphs that are never replayed at the same time. Its blocks are reused in
 * stream order, within and across captures, and its pages stay put until it is released and its
 * graphs are gone.
 */
#define VRALLOC_POOL_GRAPHS 1

/**
 * Drop the pool's contents instead of parking them in host memory.
 */
#define VRALLOC_SLEEP_DISCARD 1

/**
 * For vralloc_park: the block is needed after those parked before it, again and again, as a
 * model's layers are. Otherwise it is needed before them, as activations are.
 */
#define VRALLOC_PARK_IN_TURN 1

/**
 * For vralloc_parked_return: nothing has written to the block, so its copy on the host is valid.
 */
#define VRALLOC_PARKED_UNCHANGED 1

/**
 * The live blocks and the request are more than the device has, or nearly so.
 */
#define VRALLOC_OOM_LIVE_BLOCKS 1

/**
 * They would fit on the device, but reach the limit.
 */
#define VRALLOC_OOM_LIMIT 2

/**
 * The unused memory shares pages or segments with live blocks.
 */
#define VRALLOC_OOM_FRAGMENTATION 3

/**
 * Queued work may still use the memory that was freed.
 */
#define VRALLOC_OOM_PENDING_FREES 4

/**
 * The unused memory is in other pools.
 */
#define VRALLOC_OOM_POOLS 5

/**
 * The unused memory is kept in place for graphs.
 */
#define VRALLOC_OOM_GRAPHS 6

/**
 * Other processes have the memory, or libraries of this one that do not use vralloc.
 */
#define VRALLOC_OOM_OTHER_USERS 7

/**
 * The driver refused although it reports enough free memory.
 */
#define VRALLOC_OOM_DRIVER 8

/**
 * The outcome of a call. A call that fails writes no output and leaves live blocks intact.
 */
typedef int32_t vralloc_status;

typedef struct {
  int32_t kind;
  int32_t index;
} vralloc_device;

typedef struct {
  size_t struct_size;
  vralloc_device device;
  char name[256];
  uint64_t total_bytes;
  uint32_t capability_major;
  uint32_t capability_minor;
  uint32_t multiprocessors;
  /**
   * As the vendor encodes it.
   */
  uint32_t driver_version;
  bool has_virtual_memory;
} vralloc_device_info;

typedef struct {
  /**
   * Aligned to at least 256 bytes.
   */
  void *ptr;
  /**
   * The usable bytes: at least those asked for.
   */
  size_t size;
  /**
   * Never VRALLOC_GPU or VRALLOC_CURRENT, for zero bytes too.
   */
  vralloc_device device;
} vralloc_block;

/**
 * A pool of one device, or 0 for no private pool. Ids are never reused.
 */
typedef uint64_t vralloc_pool;

/**
 * Zero is the default of every field.
 */
typedef struct {
  size_t struct_size;
  vralloc_pool pool;
  /**
   * A power of two, up to 2 MiB.
   */
  size_t alignment;
  uint32_t flags;
} vralloc_request;

/**
 * A quantity now, at its highest, and its rises and falls in all. It never changes.
 */
typedef struct {
  uint64_t current;
  uint64_t peak;
  uint64_t allocated;
  uint64_t freed;
} vralloc_stat;

/**
 * The quantities of vralloc_stats for one size class. It never changes.
 */
typedef struct {
  vralloc_stat allocation;
  vralloc_stat requested_bytes;
  vralloc_stat allocated_bytes;
  vralloc_stat reserved_bytes;
  vralloc_stat active;
  vralloc_stat active_bytes;
  vralloc_stat segment;
  vralloc_stat inactive_split;
  vralloc_stat inactive_split_bytes;
} vralloc_class_stats;

typedef struct {
  size_t struct_size;
  /**
   * False, with all else zero, until the device is first allocated from.
   */
  bool initialized;
  /**
   * The default strategy, pages, could not be had, and segments is used.
   */
  bool strategy_fallback;
  /**
   * Live blocks.
   */
  vralloc_stat allocation;
  /**
   * The bytes that they were asked with.
   */
  vralloc_stat requested_bytes;
  /**
   * Their usable bytes.
   */
  vralloc_stat allocated_bytes;
  /**
   * The device's memory that is held from the driver.
   */
  vralloc_stat reserved_bytes;
  /**
   * Live blocks, and freed ones that another stream or a graph may still use.
   */
  vralloc_stat active;
  vralloc_stat active_bytes;
  /**
   * Pages and plain driver allocations.
   */
  vralloc_stat segment;
  /**
   * Holes that share a page or segment with a block. They are measured when statistics are
   * read, so their peaks and totals cover only those instants.
   */
  vralloc_stat inactive_split;
  vralloc_stat inactive_split_bytes;
  /**
   * Blocks of up to 1 MiB.
   */
  vralloc_class_stats small_pool;
  vralloc_class_stats large_pool;
  /**
   * Allocations that had to give back the cache and try again.
   */
  uint64_t num_alloc_retries;
  uint64_t num_ooms;
  /**
   * Waits for a whole context.
   */
  uint64_t num_sync_all_streams;
  /**
   * Pages and plain allocations taken from the driver.
   */
  uint64_t num_device_alloc;
  uint64_t num_device_free;
  /**
   * Mappings of new and moved pages.
   */
  uint64_t page_maps;
  uint64_t page_unmaps;
  uint64_t page_moves;
  /**
   * Times that a stream was made to wait, on the device, for freed memory.
   */
  uint64_t stream_waits;
  /**
   * Times that a calling thread waited for the device.
   */
  uint64_t host_waits;
  /**
   * UINT64_MAX for none.
   */
  uint64_t limit_bytes;
  /**
   * Host pages under blocks that did not fit on the device. They count as allocated, but not as
   * reserved.
   */
  uint64_t overflow_bytes;
  uint64_t peak_overflow_bytes;
  /**
   * What sleeping pools need in order to wake. Their blocks still count as allocated.
   */
  uint64_t asleep_bytes;
  /**
   * All host memory that is held for overflow, sleep and parking, idle or not.
   */
  uint64_t host_bytes;
  /**
   * The pool is asleep, or for a device its default pool.
   */
  bool asleep;
  /**
   * A device's parked blocks, wherever they are.
   */
  uint64_t parked_bytes;
  /**
   * Those of them that have left for the host. They count as neither allocated nor reserved.
   */
  uint64_t parked_host_bytes;
  uint64_t peak_parked_host_bytes;
} vralloc_stats;

typedef struct {
  size_t struct_size;
  const char *name;
  const char *help;
  /**
   * The value in force, as vralloc_configure would take it.
   */
  char value[256];
  /**
   * Who set it: "default", "VRALLOC_CONF", "vralloc_configure" or "command line".
   */
  const char *origin;
} vralloc_option;

typedef struct {
  size_t struct_size;
  void *ptr;
  /**
   * The block's usable size; negative on a free.
   */
  int64_t alloc_size;
  /**
   * The device's, after this event.
   */
  size_t total_allocated;
  size_t total_reserved;
  vralloc_device device;
  size_t requested_size;
  /**
   * The allocating stream.
   */
  void *stream;
  vralloc_pool pool;
  /**
   * NULL, or valid for good.
   */
  const char *tag;
} vralloc_event;

/**
 * One live block of a saved pool. It never changes.
 */
typedef struct {
  void *ptr;
  size_t requested_size;
} vralloc_saved_block;

/**
 * A block or a hole.
 */
typedef struct {
  size_t struct_size;
  void *ptr;
  size_t size;
  size_t requested_size;
  /**
   * One of the VRALLOC_RANGE_ values.
   */
  int32_t state;
  vralloc_device device;
  vralloc_pool pool;
  void *stream;
  /**
   * NULL, or valid for good.
   */
  const char *tag;
  /**
   * The contiguous mapped addresses, or the plain driver allocation, around it.
   */
  void *segment;
  size_t segment_size;
  /**
   * It lies among the blocks of up to 1 MiB.
   */
  bool small_pool;
  /**
   * It lies on mapped pages, not in a plain driver allocation.
   */
  bool on_pages;
} vralloc_range;

typedef void *(*vralloc_malloc_hook)(size_t bytes);

typedef void (*vralloc_free_hook)(void *ptr);

/**
 * A parked block. Handles are never zero, and never reused.
 */
typedef uint64_t vralloc_parked;

/**
 * Plain bytes that name an exported block. Copy them to the other process in any way.
 */
typedef struct {
  size_t struct_size;
  uint8_t opaque[184];
} vralloc_share;

/**
 * The live blocks that have one tag. It never changes.
 */
typedef struct {
  /**
   * NULL for the blocks with no tag, or valid for good.
   */
  const char *tag;
  size_t blocks;
  size_t bytes;
  /**
   * The size of its largest block.
   */
  size_t largest_bytes;
} vralloc_holder;

/**
 * The figures of an out-of-memory message.
 */
typedef struct {
  size_t struct_size;
  /**
   * One of the VRALLOC_OOM_ values. Later releases may add more.
   */
  int32_t cause;
  vralloc_device device;
  /**
   * 0, or the pool whose own limit was in the way. Then the limit, the reserved bytes, their
   * five parts and the holders are that pool's.
   */
  vralloc_pool pool;
  size_t requested_bytes;
  /**
   * SIZE_MAX if there is none.
   */
  size_t limit_bytes;
  /**
   * The sum of the next five.
   */
  size_t reserved_bytes;
  size_t live_bytes;
  size_t fragmented_bytes;
  size_t pending_bytes;
  size_t other_pools_bytes;
  size_t graph_bytes;
  /**
   * The device's memory, and what the driver calls free.
   */
  size_t total_bytes;
  size_t free_bytes;
  /**
   * What is neither free nor vralloc's, this process's own context included.
   */
  size_t outside_bytes;
  /**
   * The largest holders first. One with no blocks is unused.
   */
  vralloc_holder holders[3];
} vralloc_oom;

#define VRALLOC_OK 0

#define VRALLOC_OUT_OF_MEMORY 1

/**
 * A null output, a bad device kind or index, a mistyped option, and the like.
 */
#define VRALLOC_INVALID_ARGUMENT 2

/**
 * The pointer is not the start of a live block.
 */
#define VRALLOC_INVALID_POINTER 3

/**
 * The machine has no usable GPU of that kind.
 */
#define VRALLOC_NO_DEVICE 4

/**
 * The call is fine, but not now: too late for an option, a sleeping pool, a forked child.
 */
#define VRALLOC_INVALID_STATE 5

#define VRALLOC_UNSUPPORTED 6

#define VRALLOC_DRIVER_ERROR 7

/**
 * A fault in vralloc. Live blocks stay usable, but every later call fails.
 */
#define VRALLOC_INTERNAL_ERROR 8

/**
 * The program wrote past the end of a block. Only vralloc_guards_check returns this.
 */
#define VRALLOC_OVERRUN 9

#ifdef __cplusplus
extern "C" {
#endif // __cplusplus

/**
 * The library's version, such as "0.1.0".
 */
const char *vralloc_version(void);

/**
 * The cause of this thread's latest failed call, or "". It is valid until the thread's next.
 */
const char *vralloc_last_error(void);

/**
 * VRALLOC_CUDA or VRALLOC_HIP; VRALLOC_CUDA when there is no GPU.
 */
int32_t vralloc_gpu_kind(void);

bool vralloc_kind_is_gpu(int32_t kind);

/**
 * The number of devices of a kind: 0, and no error, when there are none.
 */
vralloc_status vralloc_device_count(int32_t kind, int32_t *count);

/**
 * Reads "gpu", "gpu:1", "host" or "pinned". "cuda:1" and "hip:1" both mean "gpu:1". It touches
 * no driver, so the device need not exist.
 */
vralloc_status vralloc_device_parse(const char *name, vralloc_device *out);

/**
 * A device's properties. It creates no context.
 */
vralloc_status vralloc_device_info_get(vralloc_device device, vralloc_device_info *out);

/**
 * Free and total memory as the driver sees them, so vralloc's cache counts as used. It creates
 * the device's context if there is none.
 */
vralloc_status vralloc_device_memory_get(vralloc_device device,
                                         size_t *free_bytes,
                                         size_t *total_bytes);

/**
 * Writes the number of GPUs, N, and unless `matrix` is NULL the N*N matrix in which
 * `matrix[i * N + j]` says whether GPU i can access the memory of GPU j. The diagonal is true.
 */
vralloc_status vralloc_peer_matrix_get(bool *matrix, size_t capacity, int32_t *count);

/**
 * Lets `device` use the blocks of `owner`, old and future. The driver's own call for peer access
 * does not cover blocks on pages.
 */
vralloc_status vralloc_peer_enable(vralloc_device device, vralloc_device owner);

/**
 * Allocates a block for work queued on `stream` from now on. Its contents are not cleared.
 *
 * Zero bytes give a null pointer and the concrete device, with no context created and no
 * statistic moved.
 */
vralloc_status vralloc_allocate(vralloc_device device,
                                size_t bytes,
                                void *stream,
                                vralloc_block *out);

/**
 * Like vralloc_allocate, with a pool, an alignment or flags. `request` may be NULL.
 */
vralloc_status vralloc_allocate_with(vralloc_device device,
                                     size_t bytes,
                                     void *stream,
                                     const vralloc_request *request,
                                     vralloc_block *out);

/**
 * Frees a block once the work queued so far on its allocating stream is done. That stream must
 * still exist, or have been detached. Freeing NULL does nothing.
 *
 * Like cudaFreeAsync, a free on the legacy stream is a barrier for all streams with default flags.
 */
vralloc_status vralloc_free(void *ptr);

/**
 * Like vralloc_free, with the contract of PyTorch's and CuPy's caches. It makes no barrier, and an
 * ordinary stream is not touched, so it may be gone. A later stream that has its handle may then
 * get the memory at once, and others get it in a shortage or from VRALLOC_TRIM_WAIT.
 */
vralloc_status vralloc_free_cached(void *ptr);

/**
 * Frees a block once the work queued so far on `stream` is done. Order the allocating stream's
 * uses before that yourself: its handle is not touched, and it may be gone.
 *
 * With VRALLOC_NO_STREAM the streams given to vralloc_block_use may be gone too: the free waits
 * for all work in their contexts, in the allocating stream's, and in the caller's.
 */
vralloc_status vralloc_free_on(void *ptr, void *stream);

/**
 * Frees a block that no queued work on its allocating stream uses any more. That stream is not
 * touched.
 */
vralloc_status vralloc_free_idle(void *ptr);

/**
 * Says that `stream` uses the block too, so that its free waits for that stream as well. Until
 * the free, `stream` must exist or have been detached. NULL is the default stream of the block's
 * own GPU.
 */
vralloc_status vralloc_block_use(void *ptr, void *stream);

/**
 * Gives idle memory of all pools back to the driver, until at most `keep_bytes` are reserved.
 * It may wait for pending frees.
 */
vralloc_status vralloc_trim(vralloc_device device, size_t keep_bytes);

/**
 * Like vralloc_trim, with the VRALLOC_TRIM_ flags. Unless `pool` is 0 it trims only that pool, and
 * `device` is not read.
 */
vralloc_status vralloc_trim_with(vralloc_device device,
                                 vralloc_pool pool,
                                 size_t keep_bytes,
                                 uint32_t flags);

/**
 * Promises to detach `stream` before destroying it. Its frees then seldom record an event, which is
 * several times faster. Attachments are counted. The legacy stream is always attached.
 */
vralloc_status vralloc_stream_attach(vralloc_device device, void *stream, uint32_t flags);

/**
 * Undoes one attachment. After the last the stream may be destroyed, and its blocks can still be
 * freed. Naming it in a later call makes it an ordinary stream again, which must outlive its blocks.
 */
vralloc_status vralloc_stream_detach(vralloc_device device,
                                     void *stream);

/**
 * Announces that a capture is about to begin on the device. Announcements nest.
 */
vralloc_status vralloc_capture_begin(vralloc_device device);

/**
 * Announces that a capture has ended, well or not.
 */
vralloc_status vralloc_capture_end(vralloc_device device);

/**
 * A device's statistics, all pools together, at one instant. It initialises nothing, and succeeds
 * with no GPU.
 */
vralloc_status vralloc_stats_get(vralloc_device device, vralloc_stats *out);

/**
 * Resets the statistics of a device and of its pools. `what` is one or both VRALLOC_RESET_ flags.
 */
vralloc_status vralloc_stats_reset(vralloc_device device, uint32_t what);

/**
 * Says what another allocator of this process holds on the device now, in place of the last such
 * call. That counts in the device's statistics, peaks included, and towards its limit. Only
 * `current` is read, in `small_pool` and `large_pool`, and `inactive_split` is left out.
 */
vralloc_status vralloc_stats_set_foreign(vralloc_device device, const vralloc_stats *held);

/**
 * Counts host memory that the caller is about to use in place of the device's, or with a negative
 * change has given back, as overflow. Past the cap, or what the host can spare, it is refused with
 * VRALLOC_OUT_OF_MEMORY.
 */
vralloc_status vralloc_overflow_count(vralloc_device device, int64_t change);

/**
 * The name of a statistic in PyTorch's spelling, such as "allocated_bytes.all.peak"; NULL past
 * the last.
 */
const char *vralloc_stat_name(size_t index);

/**
 * Reads one figure of `stats` by its name.
 */
vralloc_status vralloc_stat_read(const vralloc_stats *stats, const char *name, uint64_t *value);

/**
 * Applies options such as "strategy:segments,limit:20GiB" over those of the environment variable
 * VRALLOC_CONF: all of them, or none if one is refused. Like vralloc_limit_set, a new limit stays
 * in force even if the driver then fails to take memory back.
 */
vralloc_status vralloc_configure(const char *options);

/**
 * Applies the flags --caffe2_cuda_memory_pool=, --caffe2_hip_memory_pool= and
 * --caffe2_gpu_memory_tracking among a program's arguments, and ignores the rest.
 */
vralloc_status vralloc_configure_args(int argc, const char *const *argv);

size_t vralloc_option_count(void);

/**
 * Describes one option. Its pointers stay valid for good.
 */
vralloc_status vralloc_option_get(size_t index, vralloc_option *out);

/**
 * Sets the most memory to hold on one device, or none with SIZE_MAX, and gives back idle memory
 * above it. Live blocks above it stay.
 */
vralloc_status vralloc_limit_set(vralloc_device device, size_t bytes);

/**
 * Like vralloc_limit_set, with a share of the device's memory from 0 to 1.
 */
vralloc_status vralloc_limit_set_fraction(vralloc_device device, double fraction);

/**
 * Calls `report` for each allocation and free, on the calling thread and before that call
 * returns. It may call the library, and does not hear what it causes itself. It must not throw.
 */
vralloc_status vralloc_reporter_add(void (*report)(const vralloc_event *event, void *user),
                                    void *user,
                                    uint64_t *token);

/**
 * Like vralloc_reporter_add, for the calls of this thread only.
 */
vralloc_status vralloc_reporter_add_for_thread(void (*report)(const vralloc_event *event, void *user),
                                               void *user,
                                               uint64_t *token);

/**
 * Removes a reporter, and waits until no other thread is inside it. So two must not remove each other.
 */
vralloc_status vralloc_reporter_remove(uint64_t token);

/**
 * Calls `relieve` before an allocation of `bytes` fails for lack of memory, on the allocating
 * thread and under no lock. It should free what it can; the allocation is then tried again.
 * It must not throw.
 */
vralloc_status vralloc_pressure_add(void (*relieve)(vralloc_device device, size_t bytes, void *user),
                                    void *user,
                                    uint64_t *token);

/**
 * Like vralloc_reporter_remove, for a pressure callback.
 */
vralloc_status vralloc_pressure_remove(uint64_t token);

/**
 * Labels this thread's later allocations, or with NULL stops. Unless `previous` is NULL it gets
 * the former tag, which stays valid for good. A process can have 65,536 tags of 1,024 bytes.
 */
vralloc_status vralloc_tag_set(const char *tag, const char **previous);

/**
 * Makes a pool with one reference. It has the process's options, less the limit, with `options`
 * (which may be NULL) applied. Its memory also counts towards the device's limit. It shares the
 * device's cap on overflow unless `options` gives it one.
 */
vralloc_status vralloc_pool_create(vralloc_device device,
                                   const char *options,
                                   uint32_t flags,
                                   vralloc_pool *out);

/**
 * The pool that serves a device's unrouted requests. Its statistics are the whole device's.
 */
vralloc_status vralloc_pool_default(vralloc_device device, vralloc_pool *out);

vralloc_status vralloc_pool_retain(vralloc_pool pool);

/**
 * Drops one reference. With the last go the pool's routes and its idle memory; its live blocks
 * stay valid until they are freed.
 */
vralloc_status vralloc_pool_release(vralloc_pool pool);

/**
 * Like vralloc_trim, for one pool.
 */
vralloc_status vralloc_pool_trim(vralloc_pool pool, size_t keep_bytes);

/**
 * Like vralloc_pool_trim, but it does not wait for queued work, and keeps idle host pages.
 */
vralloc_status vralloc_pool_trim_finished(vralloc_pool pool, size_t keep_bytes);

/**
 * About how much the driver's free memory would rise if the pool were trimmed to zero.
 */
vralloc_status vralloc_pool_reclaimable_get(vralloc_pool pool, size_t *bytes);

/**
 * Like vralloc_stats_reset, for one pool.
 */
vralloc_status vralloc_pool_stats_reset(vralloc_pool pool, uint32_t what);

vralloc_status vralloc_pool_stats_get(vralloc_pool pool, vralloc_stats *out);

/**
 * Sends the allocations on a stream handle to `pool`, or with 0 stops. The route belongs to the
 * handle, so end it before destroying the stream.
 */
vralloc_status vralloc_pool_route_stream(vralloc_device device, void *stream, vralloc_pool pool);

/**
 * Sends this thread's allocations on the pool's device to `pool`, ahead of any stream's route,
 * or with 0 stops. Unless `previous` is NULL it gets the former pool.
 */
vralloc_status vralloc_pool_route_thread(vralloc_pool pool, vralloc_pool *previous);

/**
 * The pool that vralloc_pool_route_thread has given this thread: 0 if none, or if it is released.
 */
vralloc_status vralloc_pool_of_thread(vralloc_pool *out);

/**
 * Writes the number of the pool's live blocks, and unless `blocks` is NULL the blocks.
 */
vralloc_status vralloc_pool_save(vralloc_pool pool,
                                 vralloc_saved_block *blocks,
                                 size_t capacity,
                                 size_t *count);

/**
 * Makes exactly these blocks of a VRALLOC_POOL_GRAPHS pool live, at these addresses, and frees
 * its others.
 */
vralloc_status vralloc_pool_restore(vralloc_pool pool,
                                    const vralloc_saved_block *blocks,
                                    size_t count);

/**
 * Waits for the device, then gives the pool's memory back while its blocks keep their addresses.
 * Nothing may use them during the call. Afterwards they may be freed, and kernels and copies can
 * still use them, slowly, if host pages could be had and the contents were not discarded. The
 * pool's strategy must be pages.
 */
vralloc_status vralloc_pool_sleep(vralloc_pool pool, uint32_t flags);

/**
 * Brings the pool's sleeping and overflowed blocks back to the device, at the same addresses. If
 * any is on host pages it first waits for the device. No other thread may use the pool or
 * its blocks during the call. If memory runs out nothing is lost, and it can be called again.
 */
vralloc_status vralloc_pool_wake(vralloc_pool pool);

/**
 * Makes `pool` sleep and wake whenever `leader`, a pool of the same device, is told to; with 0, no
 * longer. It then always keeps its contents, stays awake if it cannot sleep, and is woken if
 * `leader` is released.
 */
vralloc_status vralloc_pool_sleep_with(vralloc_pool pool, vralloc_pool leader);

/**
 * Describes the live block around any address. For a block's start that takes constant time;
 * for an address inside it, a scan of the blocks of one stream.
 */
vralloc_status vralloc_pointer_query(const void *ptr, vralloc_range *out);

/**
 * Calls `visit` with a copy of every range of the device, in address order and under no lock.
 */
vralloc_status vralloc_ranges_visit(vralloc_device device, void (*visit)(const vralloc_range *range,
                                                                         void *user), void *user);

/**
 * Keeps the memory under a part of a live block from being moved or given back, even after the
 * block is freed. Anchor what you register for RDMA or NCCL.
 */
vralloc_status vralloc_anchor_add(void *ptr, size_t bytes);

/**
 * Undoes one vralloc_anchor_add with the same arguments.
 */
vralloc_status vralloc_anchor_remove(void *ptr, size_t bytes);

/**
 * Gives a pair of functions like malloc and free, for a framework that takes no more than those.
 * They serve `device`, one of the first 32 GPUs, on VRALLOC_NO_STREAM and from any thread. Like
 * cudaMalloc, `allocate` gives a context to a thread that has none, even for zero bytes. If either
 * fails, it prints the cause to standard error, and `allocate` returns NULL.
 */
vralloc_status vralloc_hooks_get(vralloc_device device,
                                 vralloc_malloc_hook *allocate,
                                 vralloc_free_hook *deallocate);

/**
 * Promises not to touch or free a GPU block until it is asked for. All its uses so far are queued
 * on `stream`, or ordered before it; that stream must not be capturing. A block that
 * vralloc_block_use has given to another stream is refused with VRALLOC_UNSUPPORTED.
 *
 * If memory is short, the bytes that were requested go to pinned host memory, within the cap of the
 * option `overflow` if that is set. They may come back at another address, with the usual
 * alignment. With room, nothing is copied. The calls on a parked block lose nothing if they fail,
 * and can be repeated.
 */
vralloc_status vralloc_park(void *ptr, void *stream, uint32_t flags, vralloc_parked *out);

/**
 * Ends the handle, and gives an ordinary block, as if it had just been allocated on `stream`. The host
 * waits for a copy only if `stream` is capturing. Blocks that are needed next start to come back.
 */
vralloc_status vralloc_unpark(vralloc_parked parked,
                              void *stream,
                              vralloc_block *out);

/**
 * Like vralloc_unpark, but the handle keeps the block, which stays in place until it is returned.
 * Do not return one that a graph will use.
 */
vralloc_status vralloc_parked_borrow(vralloc_parked parked, void *stream, vralloc_block *out);

/**
 * Parks a borrowed block again, on the stream that borrowed it or one that is ordered after that.
 */
vralloc_status vralloc_parked_return(vralloc_parked parked, void *stream, uint32_t flags);

/**
 * Says that `stream` will soon need a block out of its order. It is fetched if there is room.
 */
vralloc_status vralloc_parked_prefetch(vralloc_parked parked, void *stream);

/**
 * Frees a block that is parked and not borrowed, wherever it is. Freeing 0 does nothing.
 */
vralloc_status vralloc_parked_free(vralloc_parked parked);

/**
 * Lets processes of the same user, in the same network namespace, open a GPU block until it is
 * freed or this process exits. Its memory stays in place meanwhile. Free it only when they have
 * finished with it. `ptr` is its start. The first export starts a thread. Host and pinned memory give
 * VRALLOC_UNSUPPORTED.
 */
vralloc_status vralloc_share_export(void *ptr,
                                    vralloc_share *out);

/**
 * Maps an exported block for `device`, which is its GPU or a peer of that. It orders no work and
 * moves no statistic. Opens are counted: undo each with vralloc_share_close, not vralloc_free.
 *
 * `device` is as this process numbers it, and its other GPUs can then use the block too. Reopening
 * in one context gives the same address, and a process's own share gives the block's own.
 * vralloc_pointer_query does not know the block.
 *
 * A freed block or a damaged share gives VRALLOC_INVALID_ARGUMENT. An exporter that has ended,
 * cannot be reached, is silent for 30 s or has the block asleep gives VRALLOC_INVALID_STATE. Where
 * the driver cannot export pages it is VRALLOC_DRIVER_ERROR: share from a segments pool there.
 */
vralloc_status vralloc_share_open(vralloc_device device,
                                  const vralloc_share *share,
                                  vralloc_block *out);

/**
 * Undoes one vralloc_share_open. Only a mapping's last close waits for the work that this process
 * has queued on the device and its peers, and the blocks of one plain allocation share a mapping.
 * Closing NULL does nothing.
 */
vralloc_status vralloc_share_close(void *ptr);

/**
 * Describes the latest of this thread's allocations to fail with VRALLOC_OUT_OF_MEMORY, as things
 * stood then. If there was none, the status is VRALLOC_INVALID_STATE.
 */
vralloc_status vralloc_oom_get(vralloc_oom *out);

/**
 * Calls `visit` once for each tag that has live blocks on the device, the largest first and under
 * no lock. Once everything should have been freed, these are the leaks.
 */
vralloc_status vralloc_holders_visit(vralloc_device device,
                                     void (*visit)(const vralloc_holder *holder, void *user),
                                     void *user);

/**
 * Writes every heap, block and page of every device to the file at `path`, as JSON. It calls no
 * driver, so it is safe during a capture.
 */
vralloc_status vralloc_snapshot_write(const char *path);

/**
 * With the option guards: waits for every device, then checks the guard zone of every live block.
 * The status is VRALLOC_OVERRUN if that finds an overrun, or if a free has since the last call.
 */
vralloc_status vralloc_guards_check(void);

#ifdef __cplusplus
}  // extern "C"
#endif  // __cplusplus

#endif  /* VRALLOC_H */

/* To the library NULL is the legacy stream. In code built with per-thread default streams, these
 * macros pass the per-thread stream's handle in its place. */
#if !defined(VRALLOC_DEFAULT_STREAM_) && (defined(CUDA_API_PER_THREAD_DEFAULT_STREAM) || \
                                          defined(HIP_API_PER_THREAD_DEFAULT_STREAM))
#define VRALLOC_DEFAULT_STREAM_ ((void *)(intptr_t)2)
static inline void *vralloc_stream_(void *stream) { return stream ? stream : VRALLOC_DEFAULT_STREAM_; }
static inline vralloc_status vralloc_allocate_(vralloc_device device, size_t bytes, void *stream,
                                               vralloc_block *out) {
  return vralloc_allocate(device, bytes, vralloc_stream_(stream), out);
}
static inline vralloc_status vralloc_allocate_with_(vralloc_device device, size_t bytes, void *stream,
                                                    const vralloc_request *request, vralloc_block *out) {
  return vralloc_allocate_with(device, bytes, vralloc_stream_(stream), request, out);
}
static inline vralloc_status vralloc_free_on_(void *ptr, void *stream) {
  return vralloc_free_on(ptr, vralloc_stream_(stream));
}
static inline vralloc_status vralloc_block_use_(void *ptr, void *stream) {
  return vralloc_block_use(ptr, vralloc_stream_(stream));
}
static inline vralloc_status vralloc_stream_attach_(vralloc_device device, void *stream, uint32_t flags) {
  return vralloc_stream_attach(device, vralloc_stream_(stream), flags);
}
static inline vralloc_status vralloc_stream_detach_(vralloc_device device, void *stream) {
  return vralloc_stream_detach(device, vralloc_stream_(stream));
}
static inline vralloc_status vralloc_pool_route_stream_(vralloc_device device, void *stream, vralloc_pool pool) {
  return vralloc_pool_route_stream(device, vralloc_stream_(stream), pool);
}
static inline vralloc_status vralloc_park_(void *ptr, void *stream, uint32_t flags, vralloc_parked *out) {
  return vralloc_park(ptr, vralloc_stream_(stream), flags, out);
}
static inline vralloc_status vralloc_unpark_(vralloc_parked parked, void *stream, vralloc_block *out) {
  return vralloc_unpark(parked, vralloc_stream_(stream), out);
}
static inline vralloc_status vralloc_parked_borrow_(vralloc_parked parked, void *stream, vralloc_block *out) {
  return vralloc_parked_borrow(parked, vralloc_stream_(stream), out);
}
static inline vralloc_status vralloc_parked_return_(vralloc_parked parked, void *stream, uint32_t flags) {
  return vralloc_parked_return(parked, vralloc_stream_(stream), flags);
}
static inline vralloc_status vralloc_parked_prefetch_(vralloc_parked parked, void *stream) {
  return vralloc_parked_prefetch(parked, vralloc_stream_(stream));
}
#define vralloc_allocate vralloc_allocate_
#define vralloc_allocate_with vralloc_allocate_with_
#define vralloc_free_on vralloc_free_on_
#define vralloc_block_use vralloc_block_use_
#define vralloc_stream_attach vralloc_stream_attach_
#define vralloc_stream_detach vralloc_stream_detach_
#define vralloc_pool_route_stream vralloc_pool_route_stream_
#define vralloc_park vralloc_park_
#define vralloc_unpark vralloc_unpark_
#define vralloc_parked_borrow vralloc_parked_borrow_
#define vralloc_parked_return vralloc_parked_return_
#define vralloc_parked_prefetch vralloc_parked_prefetch_
#endif
