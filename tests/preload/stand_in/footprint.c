/* Usage: footprint ENTRANCE SCENARIO, on a card of 140 GiB. Each scenario checks that the process
 * never holds more than 10% or 128 MiB above the program's own peak. */
#include <string.h>

#include "gpu.h"

static size_t live, peak;

static void check_footprint(void) {
  if (live > peak) peak = live;
  CHECK(stand_in_usage(0).device_bytes <= peak + (peak > 1280 * MiB ? peak / 10 : 128 * MiB));
}

/* A plain block, or with a pool a stream-ordered one. */
static char *take(size_t mib, void *pool) {
  char *block;
  MUST(pool ? gpu.allocate_from(&block, mib * MiB, pool, NULL) : gpu.allocate(&block, mib * MiB));
  live += mib * MiB;
  check_footprint();
  return block;
}

static void give(char *block, size_t mib, void *pool) {
  MUST(pool ? gpu.free_on(block, NULL) || gpu.synchronize() : gpu.free(block));
  live -= mib * MiB;
}

static void repeat(int rounds, size_t mib, void *pool) {
  while (rounds--) give(take(mib, pool), mib, pool);
}

static void *new_pool(void) {
  void *pool;
  MUST(gpu.create_pool(&pool, (int[22]){1, 0, 1, 0}));
  return pool;
}

static int hold_the_device(void) {
  void *stream;
  MUST(gpu.create_stream(&stream, 1));
  return stand_in_hold(stream);
}

static void large_loop(void) { repeat(100, 1024, NULL); }
static void ordered_loop(void) { repeat(100, 1024, new_pool()); }

static void changing_sizes(void) {
  char *blocks[12] = {0};
  size_t sizes[12] = {0};
  srand(1);
  for (int step = 0; step < 3000; step++) {
    int slot = rand() % 12;
    give(blocks[slot], sizes[slot], NULL);
    sizes[slot] = 2 + rand() % (2 << rand() % 8) * 2;
    blocks[slot] = take(sizes[slot], NULL);
  }
}

static void large_loop_among_changing_sizes(void) {
  for (int step = 0; step < 100; step++) repeat(1, 1024, NULL), repeat(1, 2 + 2 * (step % 20), NULL);
}

static void used_once_before_a_long_kernel(void) {
  repeat(1, 1024, NULL);
  int gate = hold_the_device();
  take(1200, NULL);
  stand_in_release(gate);
}

/* The stand-in would wait for ever if the allocation gave the cache back. The next free does. */
static void loop_before_a_long_kernel(void) {
  char *block, *small = take(2, NULL);
  repeat(3, 1024, NULL);
  int gate = hold_the_device();
  MUST(gpu.allocate(&block, 1200 * MiB));
  live += 1200 * MiB;
  stand_in_release(gate);
  give(small, 2, NULL);
  check_footprint();
}

static void one_kind_after_another(void) {
  void *kinds[] = {NULL, new_pool(), new_pool(), NULL, new_pool()}, *page;
  for (int kind = 0; kind < 5; kind++) repeat(3, 1000 + 50 * kind, kinds[kind]);
  for (int step = 0; step < 600; step++) take(2, kinds[1]);
  repeat(3, 1024, NULL);
  MUST(gpu.create_page(&page, 1024 * MiB, (int[8]){1, 0, 1, 0}, 0));
  live += 1024 * MiB;
  check_footprint();
}

#define SCENARIO(name) if (strcmp(argv[2], #name) == 0) return name(), 0;

int main(int argc, char **argv) {
  CHECK(argc == 3);
  gpu_open(argv[1]);
  gpu_select(0);
  SCENARIO(large_loop) SCENARIO(ordered_loop) SCENARIO(changing_sizes) SCENARIO(large_loop_among_changing_sizes)
  SCENARIO(used_once_before_a_long_kernel) SCENARIO(loop_before_a_long_kernel) SCENARIO(one_kind_after_another)
  CHECK(!"a scenario has that name");
}
