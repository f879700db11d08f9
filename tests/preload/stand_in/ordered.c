/* Usage: ordered ENTRANCE SCENARIO. The stream-ordered calls, and overflow. */
#include <pthread.h>
#include <stdbool.h>
#include <string.h>

#include "gpu.h"

enum { INTERNAL_DEPENDENCIES = 3, THRESHOLD, RESERVED, MOST_RESERVED, USED, MOST_USED };
enum { OUT_OF_MEMORY = 2, RELAXED = 2 };

static void *new_stream(void) {
  void *stream;
  MUST(gpu.create_stream(&stream, 1));
  return stream;
}

static void *default_pool(int device) {
  void *pool;
  MUST(gpu.default_pool(&pool, device));
  return pool;
}

static void *new_pool(size_t most, int export_kinds) {
  struct { int kind, export_kinds, place, device; void *unused; size_t most; char rest[56]; } properties = {
      1, export_kinds, 1, 0, .most = most};
  void *pool;
  MUST(gpu.create_pool(&pool, &properties));
  return pool;
}

static uint64_t figure(void *pool, int which) {
  uint64_t value;
  MUST(gpu.read_pool(pool, which, &value));
  return value;
}

static void set(void *pool, int which, uint64_t value) { MUST(gpu.set_pool(pool, which, &value)); }

static char *take(size_t bytes, void *pool, void *stream) {
  char *block;
  MUST(pool ? gpu.allocate_from(&block, bytes, pool, stream) : gpu.allocate_on(&block, bytes, stream));
  return block;
}

static void counters(void) {
  void *stream = new_stream(), *pool = new_pool(0, 0);
  char *small = take(1000, pool, stream), *large = take(64 * MiB, pool, stream);
  take(MiB, NULL, stream);
  MUST(gpu.free_on(large, new_stream()) || gpu.synchronize() || gpu.trim_pool(pool, 0));
  SHOW(figure(pool, USED));
  SHOW(figure(pool, MOST_USED));
  SHOW(figure(pool, RESERVED) <= 2 * MiB);
  set(pool, MOST_USED, 0);
  SHOW(figure(pool, MOST_USED));
  SHOW(figure(pool, MOST_RESERVED) >= 64 * MiB);
  set(pool, MOST_RESERVED, 0);
  SHOW(figure(pool, MOST_RESERVED) <= 2 * MiB);
  SHOW(gpu.free(small));
  SHOW(figure(pool, USED));
  SHOW(figure(default_pool(0), USED));
}

static void pools(void) {
  void *stream = new_stream(), *small = new_pool(64 * MiB, 0), *current = new_pool(0, 0);
  char *block, *kept = take(48 * MiB, small, stream);
  SHOW(gpu.allocate_from(&block, 32 * MiB, small, stream));
  take(1, NULL, stream);
  MUST(gpu.choose_pool(0, current));
  block = take(2, NULL, stream);
  SHOW(figure(current, USED));
  MUST(gpu.destroy_pool(current) || gpu.destroy_pool(small));
  take(4, NULL, stream);
  SHOW(figure(default_pool(0), USED));
  MUST(gpu.fill(kept, 3, 512, stream) || gpu.finish_stream(stream));
  SHOW(kept[511]);
  SHOW(gpu.free_on(kept, stream) || gpu.free(block));
}

static void mistakes(void) {
  void *stream = new_stream(), *graph;
  char *first = take(4 * MiB, NULL, stream), *second = take(4 * MiB, NULL, stream), *base;
  size_t bytes;
  ipc_handle handle;
  MUST(gpu.range(&base, &bytes, second + 700));
  SHOW(base == second && bytes == 4 * MiB);
  SHOW(gpu.export(&handle, first));
  SHOW(gpu.allocate_on(&base, (size_t)1 << 40, stream));
  SHOW(gpu.free_on(first + 512, stream));
  MUST(gpu.begin_capture(stream, RELAXED));
  SHOW(gpu.allocate_on(&base, MiB, stream));
  SHOW(gpu.free_on(first, stream));
  SHOW(gpu.end_capture(stream, &graph));
  SHOW(gpu.free_on(first, stream));
  SHOW(gpu.free_on(first, stream));
  SHOW(gpu.free(first));
  SHOW(gpu.fill(second, 1, 512, stream) || gpu.synchronize());
}

static void left_to_the_driver(void) {
  void *stream = new_stream(), *exportable = new_pool(0, 1), *independent = new_pool(0, 0);
  set(independent, INTERNAL_DEPENDENCIES, 0);
  MUST(gpu.free_on(take(MiB, exportable, stream), stream) || gpu.free(take(MiB, independent, stream)));
  SHOW(figure(exportable, MOST_USED) + figure(independent, MOST_USED));
  take(1, NULL, stream);
}

/* The stand-in aborts if a stream is used after its end. */
static void streams_end(void) {
  for (int round = 0; round < 20; round++) {
    void *stream = new_stream();
    char *block = take(12 * MiB, NULL, stream), *outliving = take(MiB, NULL, stream);
    MUST(gpu.fill(block, 1, 512, stream) || gpu.free_on(block, stream) || gpu.destroy_stream(stream));
    MUST(gpu.free_on(outliving, NULL));
    if (round % 7 != 6) continue;
    stream = new_stream();
    MUST(gpu.free_on(take(MiB, NULL, stream), stream));
    gpu_reset(0);
    gpu_select(0);
  }
  SHOW(gpu.synchronize() || gpu.trim_pool(default_pool(0), 0));
}

static void *churn(void *seed) {
  gpu_select(0);
  void *stream = new_stream();
  for (size_t round = 0; round < 300; round++) {
    char *block = take(512 << round % 14, NULL, stream), *plain, mark = (size_t)seed;
    MUST(gpu.allocate(&plain, 512) || gpu.fill(block, mark, 512, stream) || gpu_copy(plain, block, 512, stream));
    MUST(gpu.free_on(block, stream) || gpu.finish_stream(stream));
    CHECK(plain[511] == mark);
    MUST(gpu.free_on(plain, stream));
  }
  return NULL;
}

static void threads(void) {
  pthread_t all[4];
  for (size_t i = 0; i < 4; i++) MUST(pthread_create(&all[i], NULL, churn, (void *)i));
  for (size_t i = 0; i < 4; i++) MUST(pthread_join(all[i], NULL));
  SHOW(figure(default_pool(0), USED));
}

/* The stand-in's own pools cache nothing, so the scenarios from here on need the preload. */

/* Memory that is not on pages goes back only after a wait for the device, since freeing it is one. */
static int wait_that_releases(void *stream) {
#ifdef HIP
  return gpu.finish_stream(stream) || gpu.synchronize();
#else
  return gpu.finish_stream(stream);
#endif
}

static void order(void) {
  void *slow = new_stream(), *other = new_stream(), *pool = default_pool(0);
  set(pool, THRESHOLD, 0);
  char *block = take(64 * MiB, NULL, slow);
  int gate = stand_in_hold(slow);
  MUST(gpu.fill(block, 1, 512, slow) || gpu.free_on(block, slow));
  MUST(gpu.finish_stream(other) || gpu.trim_pool(pool, 0));
  CHECK(figure(pool, RESERVED) >= 64 * MiB);
  char *next = take(64 * MiB, NULL, other);
  MUST(gpu.fill(next, 2, 512, other));
  stand_in_release(gate);
  MUST(gpu.synchronize());
  CHECK(next[0] == 2);
  MUST(gpu.free_on(next, other) || wait_that_releases(other));
  CHECK(figure(pool, RESERVED) == 0);
}

static void what_is_kept(void) {
  void *stream = new_stream(), *pool = default_pool(0);
  size_t before, after, total;
  MUST(gpu.memory(&before, &total) || gpu.free_on(take(16 * MiB, NULL, stream), stream));
  MUST(gpu.finish_stream(stream) || gpu.memory(&after, &total));
  CHECK(figure(pool, RESERVED) >= 16 * MiB && after == before);
  MUST(gpu.free_on(take(1024 * MiB, NULL, stream), stream) || wait_that_releases(stream));
  CHECK(figure(pool, RESERVED) <= total / 75);
  set(pool, THRESHOLD, UINT64_MAX);
  MUST(gpu.free_on(take(3000 * MiB, NULL, stream), stream) || gpu.synchronize());
  CHECK(figure(pool, RESERVED) >= 3000 * MiB);
  void *page;
  MUST(gpu.create_page(&page, 3000 * MiB, (int[8]){1, 0, 1, 0}, 0));
}

/* The stand-in would wait for ever if the idle stream were tied to the held one. */
static void streams_stay_apart(void) {
  void *idle = new_stream(), *held = new_stream();
  char *handed_over = take(16 * MiB, NULL, idle);
  int gate = stand_in_hold(held);
  MUST(gpu.fill(handed_over, 1, 512, held) || gpu.free_on(handed_over, held));
  for (int round = 0; round < 20; round++) {
    char *block = take(16 * MiB, NULL, idle);
    MUST(gpu.fill(block, 2, 512, idle) || gpu.finish_stream(idle) || gpu.free(block));
  }
  CHECK(figure(default_pool(0), MOST_RESERVED) <= 64 * MiB);
  stand_in_release(gate);
}

static void nothing_is_left(void) {
  void *per_thread = (void *)2, *pool = default_pool(0);
  set(pool, THRESHOLD, UINT64_MAX);
  char *kept = take(1024 * MiB, NULL, per_thread);
  for (int round = 0; round < 300; round++) MUST(gpu.free_on(take(4 * MiB, NULL, per_thread), per_thread));
  MUST(gpu.synchronize() || gpu.trim_pool(pool, 0));
  CHECK(figure(pool, RESERVED) == 1024 * MiB);
  MUST(gpu.free_on(kept, per_thread));
  gpu_reset(0);
  CHECK(stand_in_usage(0).device_bytes == 0);
}

/* A server's loop. The stand-in would wait for ever if any of it waited for the held stream. */
static void a_stream_for_each_request(void) {
  int gate = stand_in_hold(new_stream());
  for (int round = 0; round < 30; round++) {
    void *stream = new_stream();
    char *block = take(64 * MiB, NULL, stream);
    MUST(gpu.fill(block, 1, 512, stream) || gpu.finish_stream(stream) || gpu.destroy_stream(stream) || gpu.free(block));
  }
  CHECK(figure(default_pool(0), MOST_RESERVED) <= 128 * MiB);
  stand_in_release(gate);
}

static void a_trim_keeps_what_it_is_told_to(void) {
  void *pool = default_pool(0);
  set(pool, THRESHOLD, UINT64_MAX);
  MUST(gpu.free_on(take(2000 * MiB, NULL, NULL), NULL) || gpu.synchronize() || gpu.trim_pool(pool, 1001 * MiB));
  CHECK(figure(pool, RESERVED) >= 1001 * MiB && figure(pool, RESERVED) <= 1100 * MiB);
}

static void peers(void) {
  char *block = take(4 * MiB, NULL, NULL);
  MUST(gpu.synchronize() || gpu.open_pool(default_pool(0), (int[]){1, 1, 3}, 1));
  CHECK(stand_in_usage(1).contexts == 0);
  gpu_select(1);
  MUST(gpu.fill(block, 5, 512, NULL) || gpu.free_on(block, NULL));
  take(MiB, NULL, NULL);
  CHECK(figure(default_pool(0), USED) == 0 && figure(default_pool(1), USED) == MiB);
}

/* Takes 5 GiB of a card of 4, and leaves room for kernels' code. */
static void overfill(bool is_ordered) {
  char *blocks[20], *refused;
  size_t free_bytes, total;
  for (int i = 0; i < 20; i++) {
    MUST(is_ordered ? gpu.allocate_on(&blocks[i], 256 * MiB, NULL) : gpu.allocate(&blocks[i], 256 * MiB));
    MUST(gpu.fill(blocks[i] + 255 * MiB, i, 512, NULL) || gpu.synchronize());
  }
  MUST(gpu.memory(&free_bytes, &total));
  CHECK(free_bytes >= 200 * MiB && figure(default_pool(0), RESERVED) >= figure(default_pool(0), USED));
  CHECK((is_ordered ? gpu.allocate_on(&refused, 2048 * MiB, NULL) : gpu.allocate(&refused, 2048 * MiB)) == OUT_OF_MEMORY);
  for (int i = 0; i < 20; i++) CHECK(blocks[i][255 * MiB] == i && gpu.free(blocks[i]) == 0);
}

static void overflow_plain(void) { overfill(false); }
static void overflow_ordered(void) { overfill(true); }

#ifndef HIP
int cuMemAddressReserve(char **, size_t, size_t, void *, uint64_t), cuMemUnmap(char *, size_t);
int cuMemMap(char *, size_t, size_t, void *, uint64_t);

int cuPointerGetAttribute(void *, int, void *), cuGetProcAddress_v2(const char *, void *, int, uint64_t, int *);

static void each_block_has_its_own_buffer_id(void) {
  enum { BUFFER_ID = 7 };
  uint64_t first, again, second;
  char *block = take(3000 * MiB, NULL, NULL);
  MUST(cuPointerGetAttribute(&first, BUFFER_ID, block) || cuPointerGetAttribute(&again, BUFFER_ID, block + 99 * MiB));
  MUST(gpu.free_on(block, NULL));
  CHECK(take(3000 * MiB, NULL, NULL) == block && cuPointerGetAttribute(&second, BUFFER_ID, block) == 0);
  CHECK(first == again && first != second);
  MUST(gpu.free_on(block, NULL) || gpu.synchronize() || gpu.trim_pool(default_pool(0), 0));
  CHECK(stand_in_usage(0).device_bytes == 0);
}

/* The stand-in's own pool refuses to allocate in a capture, and a wait for the device would ruin one. */
static void other_ways_to_capture(void) {
  const char *names[] = {"cuStreamBeginRecaptureToGraph", "cuStreamBeginFutureCapture"};
  void *stream = new_stream(), *graph;
  char *plain, *block;
  stand_in_set("VERSION", 13050);
  for (int way = 0; way < 2; way++) {
    int (*begin)(void *, int, void *, void *, void *);
    MUST(gpu.allocate(&plain, MiB) || gpu.free_on(take(MiB, NULL, stream), stream));
    MUST(cuGetProcAddress_v2(names[way], &begin, 13050, 0, NULL) || begin(stream, RELAXED, NULL, NULL, NULL));
    SHOW(gpu.allocate_on(&block, MiB, stream));
    SHOW(gpu.free(plain));
    SHOW(gpu.end_capture(stream, &graph));
  }
}

static void a_capture_ends_with_its_stream(void) {
  void *stream = new_stream();
  char *block;
  MUST(gpu.begin_capture(stream, RELAXED) || gpu.destroy_stream(stream));
  MUST(gpu.allocate(&block, MiB) || gpu.free(block));
  uint64_t calls = stand_in_calls("cuMemAlloc");
  MUST(gpu.allocate(&block, MiB) || gpu.free(block));
  CHECK(stand_in_calls("cuMemAlloc") == calls);
}

static void overflow_pitched(void) {
  int cuMemAllocPitch_v2(char **, size_t *, size_t, size_t, unsigned);
  char *block;
  size_t pitch;
  for (int i = 0; i < 20; i++) CHECK(cuMemAllocPitch_v2(&block, &pitch, MiB - 1, 256, 4) == 0 && pitch == MiB);
}

/* A page counts towards the cap of 2 GiB for as long as it has a handle or a mapping. */
static void overflow_own_pages(void) {
  const int on_gpu[8] = {1, 0, 1, 0};
  void *filler, *page, *other;
  char *start;
  MUST(gpu.create_page(&filler, 3500 * MiB, on_gpu, 0) || gpu.create_page(&page, 1500 * MiB, on_gpu, 0));
  CHECK(stand_in_usage(0).host_page_bytes == 1500 * MiB);
  MUST(cuMemAddressReserve(&start, 1500 * MiB, 0, NULL, 0) || cuMemMap(start, 1500 * MiB, 0, page, 0));
  MUST(gpu.release_page(page));
  CHECK(gpu.create_page(&other, 1500 * MiB, on_gpu, 0) == OUT_OF_MEMORY);
  MUST(cuMemUnmap(start, 1500 * MiB) || gpu.create_page(&other, 1500 * MiB, on_gpu, 0));
}
#endif

#define SCENARIO(name) if (strcmp(argv[2], #name) == 0) return name(), 0;

int main(int argc, char **argv) {
  CHECK(argc == 3);
  gpu_open(argv[1]);
  gpu_select(0);
  SCENARIO(counters) SCENARIO(pools) SCENARIO(mistakes) SCENARIO(left_to_the_driver) SCENARIO(streams_end)
  SCENARIO(threads) SCENARIO(order) SCENARIO(what_is_kept) SCENARIO(peers) SCENARIO(streams_stay_apart)
  SCENARIO(nothing_is_left) SCENARIO(a_stream_for_each_request) SCENARIO(a_trim_keeps_what_it_is_told_to)
  SCENARIO(overflow_plain) SCENARIO(overflow_ordered)
#ifndef HIP
  SCENARIO(overflow_own_pages) SCENARIO(each_block_has_its_own_buffer_id) SCENARIO(other_ways_to_capture)
  SCENARIO(a_capture_ends_with_its_stream) SCENARIO(overflow_pitched)
#endif
  CHECK(!"a scenario has that name");
}
