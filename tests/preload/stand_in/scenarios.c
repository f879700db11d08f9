/* Usage: scenarios ENTRANCE SCENARIO. A program that knows nothing of vralloc. The stand-in has
 * 4096 MiB on each device, and its device memory can be read from the host. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <pthread.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

#include "gpu.h"

enum { GLOBAL, THREAD_LOCAL, RELAXED };
enum { OUT_OF_MEMORY = 2, NOT_SUPPORTED = 801 };
#define CARD (4096 * MiB)
#define CACHE_CAP (CARD / 75)

static char *device_block(size_t bytes) {
  char *block;
  MUST(gpu.allocate(&block, bytes));
  return block;
}

static char *pinned_block(size_t bytes) {
  char *block;
  MUST(gpu.pin(&block, bytes, 0));
  return block;
}

static void *new_stream(void) {
  void *stream;
  MUST(gpu.create_stream(&stream, 1));
  return stream;
}

static void cache(size_t bytes) { MUST(gpu.free(device_block(bytes))); }
static size_t held(void) { return stand_in_usage(0).device_bytes; }

static size_t free_memory(void) {
  size_t free, total;
  MUST(gpu.memory(&free, &total));
  return free;
}

/* Memory that the preload sees being taken, and leaves to the driver. */
static int take_page(void **page, size_t bytes) {
  const int on_device[8] = {1, 0, 1, 0};
  return gpu.create_page(page, bytes, on_device, 0);
}

static pthread_t spawn(void *(*function)(void *), void *argument) {
  pthread_t thread;
  MUST(pthread_create(&thread, NULL, function, argument));
  return thread;
}

static void *free_block(void *block) { return (void *)(intptr_t)gpu.free(block); }

static int free_elsewhere(void *block) {
  void *status;
  MUST(pthread_join(spawn(free_block, block), &status));
  return (intptr_t)status;
}

static _Atomic int writes;
static void write_and_count(void *data, size_t bytes, uint32_t value) {
  memset(data, value, bytes);
  writes++;
}

/* Queues a write of ones on a new stream of the current device. Returns the gate before it. */
static int held_write(char *block) {
  void *stream = new_stream();
  int gate = stand_in_hold(stream);
  writes = 0;
  MUST(stand_in_launch(stream, write_and_count, block, 512, 1));
  return gate;
}

static void *release_soon(void *gate) {
  usleep(30000);
  stand_in_release((intptr_t)gate);
  return NULL;
}

static void check_that_it_waits(int (*free)(void *), char *block, int gate) {
  pthread_t releaser = spawn(release_soon, (void *)(intptr_t)gate);
  MUST(free(block));
  CHECK(writes == 1);
  MUST(pthread_join(releaser, NULL));
}

static void churn(void) {
  for (int round = 0; round < 100; round++) {
    char *block = device_block(4 * MiB - round), *pinned = pinned_block(5000);
    MUST(gpu.fill(block, round, 1000, NULL) || gpu.synchronize());
    CHECK(block[999] == round);
    MUST(gpu.free(block) || gpu.unpin(pinned));
  }
  device_block(1000);
}

static void free_waits(void) {
  for (int round = 0; round < 2; round++) {
    char *block = device_block(4 * MiB), *pinned = pinned_block(MiB);
    check_that_it_waits(gpu.free, block, held_write(block));
    check_that_it_waits(gpu.unpin, pinned, held_write(pinned));
    block = device_block(512);
    check_that_it_waits(free_elsewhere, block, held_write(block));
  }
}

static void free_waits_during_a_capture(void) {
  void *stream = new_stream(), *graph;
  char *block = device_block(4 * MiB), *other = device_block(4 * MiB);
  MUST(gpu.begin_capture(stream, RELAXED));
  check_that_it_waits(gpu.free, block, held_write(block));
  void *page;
  MUST(take_page(&page, (CARD - held()) / (2 * MiB) * (2 * MiB)));
  check_that_it_waits(gpu.free, other, held_write(other));
  MUST(gpu.end_capture(stream, &graph));
}

/* The stand-in's own free waits only for the owner, so this one needs the preload. */
static void free_waits_for_peers(void) {
  char *early = device_block(4 * MiB), *pinned = pinned_block(MiB);
  gpu_select(1);
  gpu_enable_peer(0);
  gpu_select(0);
  char *late = device_block(40 * MiB);
  gpu_select(1);
  check_that_it_waits(gpu.free, early, held_write(early));
  check_that_it_waits(gpu.free, late, held_write(late + 39 * MiB));
  int gate = held_write(pinned);
  gpu_select(0);
  check_that_it_waits(gpu.unpin, pinned, gate);
}

/* The write cannot finish until the free and the next allocation have returned. */
static void free_returns(void) {
  char *block = device_block(4 * MiB);
  int gate = held_write(block);
  MUST(gpu.free(block));
  char *next = device_block(4 * MiB);
  MUST(gpu.fill(next, 2, 512, new_stream()));
  stand_in_release(gate);
  MUST(gpu.synchronize());
  CHECK(writes == 1 && next[0] == 2);
}

static void async_frees_keep_to_the_cap(void) {
  enum { COUNT = 40 };
  char *blocks[COUNT];
  for (int i = 0; i < COUNT; i++) blocks[i] = device_block(20 * MiB);
  for (int i = 0; i < COUNT; i++) MUST(gpu.free(blocks[i]));
  CHECK(held() <= CACHE_CAP);
}

/* The first device's work cannot finish until the second device's capture has. */
static void capture_begins_beside_a_free(void) {
  void *graph, *status;
  char *block = device_block(4 * MiB);
  int gate = held_write(block);
  pthread_t freer = spawn(free_block, block);
  gpu_select(1);
  void *stream = new_stream();
  usleep(50000);
  alarm(10);
  MUST(gpu.begin_capture(stream, THREAD_LOCAL) || gpu.end_capture(stream, &graph));
  stand_in_release(gate);
  MUST(pthread_join(freer, &status) || status);
}

static void captures(void) {
  for (int mode = GLOBAL; mode <= RELAXED; mode++) {
    for (int call = 0; call < 4; call++) {
      char *block = device_block(4 * MiB), *pinned = pinned_block(MiB), *new;
      void *stream = new_stream(), *graph;
      cache(8 * MiB);
      MUST(gpu.begin_capture(stream, mode));
      if (call == 0) SHOW(gpu.free(block));
      if (call == 1) SHOW(free_elsewhere(block));
      if (call == 2) SHOW(gpu.unpin(pinned));
      if (call == 3) SHOW(gpu.allocate(&new, 8 * MiB));
      SHOW(gpu.end_capture(stream, &graph));
      SHOW(gpu.free(block));
    }
  }
}

static void out_of_memory_during_a_capture(void) {
  void *stream = new_stream(), *graph;
  char *block;
  cache(40 * MiB);
  MUST(gpu.begin_capture(stream, RELAXED));
  SHOW(gpu.allocate(&block, CARD + 1));
  SHOW(gpu.allocate(&block, CARD));
  SHOW(gpu.end_capture(stream, &graph));
}

static void describe(char *address) {
  char *base = address;
  size_t bytes = 0;
  int status = gpu.range(&base, &bytes, address);
  printf("status %d, offset %td of %zu\n", status, address - base, bytes);
}

static void pointers(void) {
  for (size_t bytes = 1000; bytes < 30 * MiB; bytes *= 11) {
    cache(bytes + 8);
    char *block = device_block(bytes);
    describe(block);
    describe(block + bytes - 1);
    describe(block + bytes + 4);
    MUST(gpu.free(block));
    describe(block);
  }
}

static void errors(void) {
  char *block = device_block(4 * MiB), *pinned = pinned_block(MiB), *other;
  ipc_handle handle;
  SHOW(gpu.allocate(&other, 0));
  SHOW(gpu.allocate(&other, CARD));
  SHOW(gpu.allocate(&other, SIZE_MAX));
  SHOW(gpu.allocate(NULL, 1));
  SHOW(gpu.free(NULL));
  SHOW(gpu.free(block + 512));
  SHOW(gpu.free(&other));
  SHOW(gpu.free(block));
  SHOW(gpu.free(block));
  SHOW(gpu.export(&handle, block));
  SHOW(gpu.unpin(pinned));
  SHOW(gpu.unpin(pinned));
  SHOW(device_block(4 * MiB) != device_block(4 * MiB));
}

static void memory_info(void) {
  for (size_t bytes = 3 * MiB; bytes < 100 * MiB; bytes *= 2) {
    char *kept = device_block(bytes);
    cache(bytes + 2 * MiB);
    SHOW(free_memory());
    MUST(gpu.free(kept));
    SHOW(free_memory());
  }
}

static void whole_card(void) {
  void *page;
  cache(40 * MiB);
  cache(CARD);
  cache(40 * MiB);
  MUST(take_page(&page, CARD));
}

static void holds_little_more(void) {
  char *blocks[64] = {0};
  size_t costs[64] = {0}, live = 0;
  srand(1);
  for (int step = 0; step < 2000; step++) {
    int slot = rand() % 64;
    size_t bytes = 1 + rand() % ((size_t)1 << (10 + rand() % 19));
    MUST(gpu.free(blocks[slot]));
    blocks[slot] = device_block(bytes);
    size_t grain = bytes > MiB ? 2 * MiB : 512;
    live -= costs[slot];
    live += costs[slot] = (bytes + grain - 1) / grain * grain;
    CHECK(held() <= live + live / 100 + CACHE_CAP);
  }
  pinned_block(1024 * MiB + 1);
  CHECK(stand_in_usage(0).pinned_bytes <= 1026 * MiB);
}

/* The driver cannot give back a granule of 2 MiB while one small block is in it. */
static void scattered_blocks_are_not_kept(void) {
  enum { COUNT = 1024 };
  char *small[COUNT], *between[COUNT];
  for (int i = 0; i < COUNT; i++) small[i] = device_block(512), between[i] = device_block(MiB);
  for (int i = 0; i < COUNT; i++) MUST(gpu.free(small[i]) || gpu.free(between[i]));
  size_t pinned = 0, last = 0; /* Some lie side by side, in gaps between other mappings. */
  for (int i = 0; i < COUNT; i++)
    if (msync(small[i], 1, MS_ASYNC) == 0 && (size_t)small[i] >> 21 != last) pinned++, last = (size_t)small[i] >> 21;
  CHECK(pinned <= 50);
}

static void nearly_full(void) {
  void *page;
  MUST(take_page(&page, 3800 * MiB));
  usleep(50000);
  cache(4 * MiB);
  CHECK(held() == 3800 * MiB);
  MUST(gpu.release_page(page));
  usleep(50000);
  cache(4 * MiB);
  CHECK(held() == 4 * MiB);
}

static void filling_up_empties_the_cache(void) {
  cache(40 * MiB);
  device_block(3800 * MiB);
  CHECK(held() == 3800 * MiB);
}

static void limit_of_100_mib(void) {
  char *block;
  cache(40 * MiB);
  device_block(90 * MiB);
  CHECK(gpu.allocate(&block, 20 * MiB) == OUT_OF_MEMORY);
}

static void reset(void) {
  for (int round = 0; round < 3; round++) {
    char *kept = device_block(4 * MiB);
    cache(8 * MiB);
    MUST(gpu.unpin(pinned_block(MiB)));
    gpu_reset(0);
    SHOW(held() + stand_in_usage(0).pinned_bytes + stand_in_usage(0).contexts);
    gpu_select(0);
    SHOW(gpu.free(kept));
    MUST(gpu.fill(device_block(8 * MiB), 1, 512, NULL) || gpu.fill(pinned_block(MiB), 1, 512, NULL));
  }
}

enum { LEFT_AT_RESET = 2000 };
static int *neighbours[LEFT_AT_RESET];

static void *allocate_after_reset(void *unused) {
  gpu_select(1);
  while (stand_in_usage(0).contexts) continue;
  for (int i = 0; i < LEFT_AT_RESET; i++) *(neighbours[i] = (int *)device_block(512)) = i;
  return NULL;
}

/* The driver gives the addresses of the first device's blocks to the second. */
static void reset_beside_allocations(void) {
  gpu_select(1);
  cache(MiB);
  gpu_select(0);
  for (int i = 0; i < LEFT_AT_RESET; i++) device_block(512);
  pthread_t neighbour = spawn(allocate_after_reset, NULL);
  gpu_reset(0);
  MUST(pthread_join(neighbour, NULL));
  for (int i = 0; i < LEFT_AT_RESET; i++) CHECK(*neighbours[i] == i);
}

static void second_device_only(void) {
  gpu_select(1);
  MUST(free_elsewhere(device_block(4 * MiB)) || free_elsewhere(device_block(1000 * MiB)));
  MUST(gpu.unpin(pinned_block(MiB)));
  cache(CARD);
  CHECK(stand_in_usage(0).contexts == 0);
}

static void *churn_with_captures(void *id) {
  gpu_select(0);
  void *stream = new_stream(), *graph;
  for (int round = 0; round < 500; round++) {
    char *block = device_block(512 << round % 14), *base;
    memset(block, (intptr_t)id, 512);
    if (!id) MUST(gpu.begin_capture(stream, THREAD_LOCAL) || gpu.end_capture(stream, &graph));
    if (round % 50 == 0) free_memory();
    MUST(gpu.range(&base, NULL, block + 1));
    CHECK(base <= block && block[511] == (intptr_t)id);
    MUST(gpu.free(block));
  }
  return NULL;
}

static void threads(void) {
  pthread_t all[4];
  for (intptr_t id = 0; id < 4; id++) all[id] = spawn(churn_with_captures, (void *)id);
  for (int id = 0; id < 4; id++) MUST(pthread_join(all[id], NULL));
}

static void forks(void) {
  char *block = device_block(4 * MiB), *other;
  pthread_t busy = spawn(churn_with_captures, (void *)1);
  for (int round = 0; round < 20; round++) {
    if (fork() == 0) {
      alarm(20);
      exit(gpu.free(block) && gpu.allocate(&other, 4 * MiB) ? 0 : 1);
    }
    int status;
    CHECK(wait(&status) > 0 && status == 0);
  }
  MUST(pthread_join(busy, NULL) || gpu.free(block));
}

static void fork_before_use(void) {
  int status;
  if (fork() != 0) _exit(wait(&status) > 0 && status == 0 ? 0 : 1);
  gpu_select(0);
  churn();
}

static char *freed_at_exit;
static void use_at_exit(void) {
  char *block;
  SHOW(gpu.free(freed_at_exit));
  SHOW(gpu.allocate(&block, 4 * MiB));
}

static void exits(void) {
  atexit(use_at_exit);
  gpu_select(0);
  freed_at_exit = device_block(4 * MiB);
  cache(4 * MiB);
}

/* Hands the second of two small blocks to the shell command in IMPORTER. */
static void exports(void) {
  for (int round = 1; round <= 2; round++) {
    cache(1000);
    char *first = device_block(1000), *second = device_block(1000);
    memset(first, 0, 1000);
    memset(second, round, 1000);
    ipc_handle handle;
    MUST(gpu.export(&handle, second));
    FILE *importer = popen(getenv("IMPORTER"), "w");
    fwrite(&handle, sizeof handle, 1, importer);
    MUST(pclose(importer));
    SHOW(second[999]);
    MUST(gpu.free(second));
  }
}

static void imports(void) {
  ipc_handle handle;
  char *block;
  CHECK(fread(&handle, sizeof handle, 1, stdin) == 1);
  MUST(gpu.import(&block, handle, 1));
  SHOW(block[0]);
  block[999] += 10;
}

static void export_is_refused(void) {
  ipc_handle handle;
  for (int round = 0; round < 2; round++) CHECK(gpu.export(&handle, device_block(1000)) == NOT_SUPPORTED);
}

#ifdef HIP
int hipGetLastError(void);

static void vendor_specific(void) {
  void *page;
  cache(40 * MiB);
  cache(CARD);
  SHOW(hipGetLastError());
  cache(40 * MiB);
  MUST(take_page(&page, CARD) || gpu.release_page(page));
  SHOW(hipGetLastError());
  cache(40 * MiB);
  SHOW(gpu.free(&page));
  MUST(take_page(&page, CARD));
  SHOW(hipGetLastError() != 0);
}

/* Needs narrow_size.c. */
static void narrow_range_size(void) {
  enum { RANGE_SIZE = 12 };
  int (*attribute)(void *, int, void *) = dlsym(RTLD_DEFAULT, "hipPointerGetAttribute");
  uint32_t size[2] = {0, 7};
  MUST(attribute(size, RANGE_SIZE, device_block(1000)));
  CHECK(size[0] == 1000 && size[1] == 7);
}
#else
int cuPointerGetAttribute(void *, int, void *), cuMemFreeAsync(void *, void *);
int cuMemcpyAsync(void *, void *, size_t, void *);
int cuMemAllocPitch_v2(char **, size_t *, size_t, size_t, unsigned);
int cuCtxCreate_v2(void **, unsigned, int), cuCtxDestroy_v2(void *);
enum { CONTEXT = 1, BUFFER_ID = 7 };

static void vendor_specific(void) {
  uint64_t ids[2];
  char *block;
  for (int round = 0; round < 2; round++) {
    MUST(cuPointerGetAttribute(&ids[round], BUFFER_ID, block = device_block(4 * MiB)));
    MUST(gpu.free(block));
  }
  SHOW(ids[0] != ids[1]);

  SHOW(gpu.free(device_block(4 * MiB)) + gpu.unpin(device_block(MiB)));

  void *context, *owner;
  MUST(cuCtxCreate_v2(&context, 0, 0));
  MUST(cuPointerGetAttribute(&owner, CONTEXT, device_block(4 * MiB)));
  SHOW(owner == context);
  cache(8 * MiB);
  MUST(cuCtxDestroy_v2(context));
  MUST(gpu.fill(device_block(8 * MiB), 1, 512, NULL));
}

static void pitched(void) {
  for (int round = 0; round < 10; round++) {
    char *block;
    size_t pitch;
    MUST(cuMemAllocPitch_v2(&block, &pitch, 1 + 256 * (round / 2), 1000, 4));
    SHOW(pitch);
    describe(block);
    MUST(gpu.free(block));
    SHOW(cuMemAllocPitch_v2(&block, &pitch, MiB, 1 << 20, 4));
  }
}

static void carved_blocks_have_their_own_ids(void) {
  uint64_t id, next;
  void *page;
  char *block = device_block(4 * MiB);
  MUST(cuPointerGetAttribute(&id, BUFFER_ID, block) || gpu.free(block));
  CHECK(device_block(4 * MiB) == block && cuPointerGetAttribute(&next, BUFFER_ID, block) == 0 && next != id);
  MUST(gpu.free(block) || take_page(&page, CARD) || gpu.release_page(page));
  gpu_reset(0);
  CHECK(held() == 0);
}

static void ordered_free_returns(void) {
  char *block = device_block(4 * MiB);
  void *stream = new_stream();
  int gate = stand_in_hold(stream);
  MUST(gpu.fill(block, 1, 512, stream) || cuMemFreeAsync(block, stream));
  CHECK(device_block(4 * MiB) != block);
  stand_in_release(gate);
  MUST(gpu.synchronize());
  CHECK(device_block(4 * MiB) == block);
}

static void *freeing_stream;
static int free_in_order(void *block) { return cuMemFreeAsync(block, freeing_stream); }

/* A default stream is that of the caller's device, whichever device has the block. */
static void ordered_free_from_a_peer(void) {
  gpu_select(1);
  gpu_enable_peer(0);
  for (intptr_t stream = 0; stream <= 2; stream++) {
    gpu_select(0);
    char *block = device_block(4 * MiB);
    gpu_select(1);
    int gate = stand_in_hold(freeing_stream = (void *)stream);
    writes = 0;
    MUST(stand_in_launch(freeing_stream, write_and_count, block, 512, 1));
    pthread_t releaser = spawn(release_soon, (void *)(intptr_t)gate);
    MUST(free_in_order(block));
    gpu_select(0);
    CHECK(device_block(4 * MiB) != block || writes == 1);
    MUST(pthread_join(releaser, NULL));
  }
}

/* It does not wait, and the next block is still a new allocation. */
static void ordered_free_of_a_registered_block(void) {
  uint64_t id, next;
  char *block = device_block(4 * MiB);
  void *stream = new_stream();
  int gate = stand_in_hold(stream);
  MUST(cuPointerGetAttribute(&id, BUFFER_ID, block) || gpu.fill(block, 1, 512, stream));
  MUST(cuMemFreeAsync(block, stream));
  stand_in_release(gate);
  MUST(gpu.synchronize());
  block = device_block(4 * MiB);
  CHECK(cuPointerGetAttribute(&next, BUFFER_ID, block) == 0 && next != id);
  MUST(gpu.free(block));
  CHECK(held() == 0);
}

static void ordered_frees_keep_to_the_cap(void) {
  gpu.free = free_in_order;
  async_frees_keep_to_the_cap();
}
#endif

#define ON_DEVICE_0(name) {#name, name, 1}
#define BY_ITSELF(name) {#name, name, 0}
static const struct { const char *name; void (*run)(void); int selects; } scenarios[] = {
    ON_DEVICE_0(churn), ON_DEVICE_0(free_waits), ON_DEVICE_0(free_waits_during_a_capture),
    ON_DEVICE_0(free_waits_for_peers), ON_DEVICE_0(free_returns), ON_DEVICE_0(captures),
    ON_DEVICE_0(out_of_memory_during_a_capture), ON_DEVICE_0(pointers), ON_DEVICE_0(errors),
    ON_DEVICE_0(memory_info), ON_DEVICE_0(whole_card), ON_DEVICE_0(holds_little_more),
    ON_DEVICE_0(scattered_blocks_are_not_kept),
    ON_DEVICE_0(nearly_full), ON_DEVICE_0(filling_up_empties_the_cache), ON_DEVICE_0(limit_of_100_mib),
    ON_DEVICE_0(reset), ON_DEVICE_0(threads), ON_DEVICE_0(forks), ON_DEVICE_0(exports),
    ON_DEVICE_0(imports), ON_DEVICE_0(export_is_refused), ON_DEVICE_0(vendor_specific),
    ON_DEVICE_0(async_frees_keep_to_the_cap), ON_DEVICE_0(capture_begins_beside_a_free),
    ON_DEVICE_0(reset_beside_allocations),
    BY_ITSELF(second_device_only), BY_ITSELF(fork_before_use), BY_ITSELF(exits),
#ifdef HIP
    ON_DEVICE_0(narrow_range_size),
#else
    ON_DEVICE_0(ordered_free_returns), ON_DEVICE_0(carved_blocks_have_their_own_ids),
    ON_DEVICE_0(ordered_free_from_a_peer), ON_DEVICE_0(ordered_free_of_a_registered_block),
    ON_DEVICE_0(ordered_frees_keep_to_the_cap), ON_DEVICE_0(pitched),
#endif
};

int main(int argc, char **argv) {
  CHECK(argc == 3);
  setvbuf(stdout, NULL, _IOLBF, 0);
  gpu_open(argv[1]);
  for (size_t i = 0; i < sizeof scenarios / sizeof *scenarios; i++) {
    if (strcmp(scenarios[i].name, argv[2]) != 0) continue;
    if (scenarios[i].selects) gpu_select(0);
    scenarios[i].run();
    return 0;
  }
  CHECK(!"there is such a scenario");
}
