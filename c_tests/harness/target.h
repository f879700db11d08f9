/* What a program does with a device besides allocating: streams, kernels and graphs. One interface
 * covers CUDA, HIP, their stand-ins, and the host, where all work is done at once. */
#ifndef TARGET_H
#define TARGET_H
#include "check.h"

#include "../stand_ins/stand_in.h"

#define LEGACY_STREAM NULL
#define PER_THREAD_STREAM ((void *)2)
#define ROCM(major, minor) ((major)*10000000 + (minor)*100000)

/* Takes "host", "cuda" or "hip", and loads that vendor's library without initialising it. */
bool target_choose(const char *name);
int target_gpu_count(void);
/* False on a release of ROCm that is refused pages. */
bool target_has_pages(void);
/* Gives the process a context on GPU 0, or skips if there is none. */
void target_start(void);
/* Makes that GPU the calling thread's current one. */
void target_use(int index);
/* Gives the current GPU peer access to that one, through the driver. */
void target_enable_peer(int owner);
int target_current(void); /* -1 if the thread has no context */
bool target_has_context(int index);
void target_reset(void); /* cudaDeviceReset, then a new start */
void target_finish(void);
/* Destroys the streams that are left. */
void target_tidy(void);
/* A function of the vendor's library, or NULL. */
void *target_symbol(const char *name);
#define BY_VENDOR(cuda, hip) (device.kind == VRALLOC_HIP ? (hip) : (cuda))

/* All are NULL unless the library is a stand-in. */
extern struct stand_in_controls {
  __typeof__(stand_in_set) *set;
  __typeof__(stand_in_calls) *calls;
  __typeof__(stand_in_fail) *fail;
  __typeof__(stand_in_delay) *delay;
  __typeof__(stand_in_usage) *usage;
  __typeof__(stand_in_hold) *hold;
  __typeof__(stand_in_release) *release;
  __typeof__(stand_in_launch) *launch;
} stand_in;

void *stream_create(void); /* does not synchronise with the legacy stream */
void *stream_create_blocking(void);
void *stream_create_attached(uint32_t flags);
void stream_destroy(void *stream);
void stream_finish(void *stream);
bool stream_is_done(void *stream);
/* Gives a stream that waits for nothing the time to finish. */
void stream_let_run(void *stream);
/* Later work on `stream` waits for the work that `earlier` has now. */
void stream_follow(void *stream, void *earlier);
void *event_record(void *stream);
void event_await_and_destroy(void *stream, void *event);

/* Later work on the stream waits until the gate is opened. */
int stream_hold(void *stream);
void gate_open(int gate);
/* For calls that may wait for the device. Join the thread afterwards. */
pthread_t gate_open_soon(int gate);

/* Queue kernels that write a pattern, compare a block with it, and do nothing. */
void fill(vralloc_block block, uint32_t seed, void *stream);
void verify(vralloc_block block, uint32_t seed, void *stream);
void dawdle(unsigned microseconds, void *stream);
/* Whether any word has differed since the last call. */
bool take_mismatch(void);
/* Finishes all work, and fails if any word differed. */
#define EXPECT_INTACT() (target_finish(), take_mismatch() ? FAIL("a block was overwritten") : (void)0)

void copy(void *to, const void *from, size_t bytes);
bool try_copy(void *to, const void *from, size_t bytes);
/* A copy that names both GPUs. */
void copy_peer(vralloc_block to, vralloc_block from);
/* The size of the driver's allocation from `address` on. */
size_t driver_bytes_from(void *address);

/* Captures in global mode, the strictest. The end gives an executable graph, or NULL if the
 * capture was ruined. */
void capture_begin(void *stream);
void *capture_end(void *stream);
void capture_ruin(void *stream);
void graph_launch(void *graph, void *stream);
void graph_destroy(void *graph);
/* Trims until at most `bytes` are reserved or seconds have passed, since a driver announces a
 * graph's end in its own time. Returns what is reserved. */
size_t reserved_once_graphs_are_gone(size_t bytes);

#endif
