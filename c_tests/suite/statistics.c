/* Statistics and reporters. */
#include "../harness/test.h"

#include <stdatomic.h>

static uint64_t stat_named(const char *name) {
  vralloc_stats now = stats();
  uint64_t value;
  OK(vralloc_stat_read(&now, name, &value));
  return value;
}

TEST(statistics_follow_blocks_and_can_be_reset, EACH_STRATEGY) {
  vralloc_block small = allocate(1000, NULL), large = allocate(5 * MIB + 1, NULL);
  size_t both = small.size + large.size;
  CHECK(stats().initialized && !stats().strategy_fallback);
  EQUAL(stats().requested_bytes.current, 5 * MIB + 1001);
  EQUAL(stat_named("allocated_bytes.small_pool.current"), small.size);
  EQUAL(stat_named("allocated_bytes.large_pool.current"), large.size);
  COMPARE(reserved(), >=, both);
  OK(vralloc_free(large.ptr));
  vralloc_stat bytes = stats().allocated_bytes;
  CHECK(bytes.current == small.size && bytes.peak == both);
  CHECK(bytes.allocated == both && bytes.freed == large.size);
  EQUAL(stat_named("allocation.all.peak"), 2);

  OK(vralloc_stats_reset(device, VRALLOC_RESET_PEAKS));
  EQUAL(stats().allocated_bytes.peak, small.size);
  EQUAL(stats().allocated_bytes.allocated, both);
  OK(vralloc_stats_reset(device, VRALLOC_RESET_TOTALS));
  bytes = stats().allocated_bytes;
  CHECK(bytes.current == small.size && bytes.allocated == 0 && bytes.freed == 0);
}

TEST(statistics_have_the_names_of_pytorch, DEFAULT_STRATEGY) {
  const char *gauges[] = {"allocation",     "allocated_bytes", "requested_bytes",
                          "reserved_bytes", "active",          "active_bytes",
                          "segment",        "inactive_split",  "inactive_split_bytes"};
  const char *classes[] = {"all", "small_pool", "large_pool"};
  const char *values[] = {"current", "peak", "allocated", "freed"};
  const char *counters[] = {"num_alloc_retries", "num_ooms", "num_sync_all_streams", "num_device_alloc",
                            "num_device_free"};
  char name[64];
  for (size_t i = 0; i < COUNT(gauges) * 12; i++) {
    snprintf(name, sizeof name, "%s.%s.%s", gauges[i / 12], classes[i / 4 % 3], values[i % 4]);
    EQUAL(stat_named(name), 0);
  }
  for (size_t i = 0; i < COUNT(counters); i++) EQUAL(stat_named(counters[i]), 0);
  vralloc_stats now = stats();
  REFUSED_SAYING(VRALLOC_INVALID_ARGUMENT, "alocated", vralloc_stat_read(&now, "alocated", &(uint64_t){0}));
}

TEST(statistics_fill_only_the_size_that_the_caller_gives, DEFAULT_STRATEGY) {
  struct {
    vralloc_stats known;
    char later[64];
  } newer = {.known.struct_size = sizeof newer};
  allocate(1, NULL);
  OK(vralloc_stats_get(device, &newer.known));
  EQUAL(newer.known.allocation.current, 1);
  REFUSED(VRALLOC_INVALID_ARGUMENT, vralloc_stats_get(device, &(vralloc_stats){0}));

  vralloc_stats older;
  memset(&older, 0xab, sizeof older);
  older.struct_size = offsetof(vralloc_stats, active);
  OK(vralloc_stats_get(device, &older));
  EQUAL(older.allocation.current, 1);
  CHECK(older.active.current == 0xabababababababab);
}

enum { THREADS = 4, BLOCKS = 50, ROUNDS = 10 };
static pthread_barrier_t barrier;

static void *rise_and_fall(void *unused) {
  target_use(0);
  void *stream = stream_create_attached(0), *blocks[BLOCKS];
  for (int round = 0; round < ROUNDS; round++) {
    for (int i = 0; i < BLOCKS; i++) blocks[i] = allocate(4 * KIB, stream).ptr;
    pthread_barrier_wait(&barrier);
    for (int i = 0; i < BLOCKS; i++) OK(vralloc_free(blocks[i]));
  }
  return NULL;
}

TEST(statistics_are_exact_under_threads, CACHING) {
  pthread_t threads[THREADS];
  pthread_barrier_init(&barrier, NULL, THREADS);
  for (int i = 0; i < THREADS; i++) threads[i] = thread_start(rise_and_fall, NULL);
  for (int i = 0; i < THREADS; i++) thread_join(threads[i]);
  vralloc_stats end = stats();
  EQUAL(end.allocation.peak, THREADS * BLOCKS);
  EQUAL(end.requested_bytes.peak, THREADS * BLOCKS * 4 * KIB);
  EQUAL(end.allocation.allocated, THREADS * BLOCKS * ROUNDS);
  EQUAL(end.allocation.current + end.allocated_bytes.current, 0);
}

TEST(a_peak_is_not_the_sum_of_the_peaks_of_streams, DEFAULT_STRATEGY) {
  for (int i = 0; i < 4; i++) OK(vralloc_free(allocate(MIB, stream_create()).ptr));
  EQUAL(stats().requested_bytes.peak, MIB);
}

struct hearing {
  vralloc_event last;
  int count;
};

static void hear(const vralloc_event *event, void *user) {
  struct hearing *hearing = user;
  hearing->last = *event;
  hearing->count++;
}

static void expect_heard(const vralloc_event *event, vralloc_block block, int sign, size_t total) {
  CHECK(event->ptr == block.ptr && event->device.kind == device.kind && event->device.index == 0);
  EQUAL(event->alloc_size, sign * (int64_t)block.size);
  EQUAL(event->total_allocated, total);
  COMPARE(event->total_reserved, >=, total);
}

TEST(a_reporter_hears_each_allocation_and_free, EACH_STRATEGY) {
  struct hearing heard = {0};
  uint64_t token;
  OK(vralloc_reporter_add(hear, &heard, &token));
  vralloc_block small = allocate(200 * KIB, NULL);
  expect_heard(&heard.last, small, 1, small.size);
  CHECK(heard.last.total_allocated < 400 * KIB && heard.last.total_reserved < 500 * MIB);
  vralloc_block large = allocate(500 * MIB, NULL);
  expect_heard(&heard.last, large, 1, small.size + large.size);
  size_t most_reserved = heard.last.total_reserved;

  OK(vralloc_free(small.ptr));
  expect_heard(&heard.last, small, -1, large.size);
  COMPARE(heard.last.total_reserved, <=, most_reserved);
  OK(vralloc_free(large.ptr));
  expect_heard(&heard.last, large, -1, 0);
  COMPARE(heard.last.total_reserved, <=, most_reserved);

  OK(vralloc_reporter_remove(token));
  allocate(1, NULL);
  EQUAL(heard.count, 4);
  REFUSED(VRALLOC_INVALID_ARGUMENT, vralloc_reporter_remove(token));
}

static void *allocate_once(void *unused) {
  target_use(0);
  return allocate(1, NULL).ptr;
}

TEST(a_reporter_can_be_scoped_to_a_thread, DEFAULT_STRATEGY) {
  struct hearing process = {0}, thread = {0};
  uint64_t tokens[2];
  OK(vralloc_reporter_add(hear, &process, &tokens[0]));
  OK(vralloc_reporter_add_for_thread(hear, &thread, &tokens[1]));
  allocate(1, NULL);
  thread_join(thread_start(allocate_once, NULL));
  EQUAL(process.count, 2);
  EQUAL(thread.count, 1);
  for (int i = 0; i < 2; i++) OK(vralloc_reporter_remove(tokens[i]));
}

static void call_back(const vralloc_event *event, void *token) {
  if (event->requested_size != 1000) return;
  EQUAL(range_of(event->ptr).requested_size, 1000);
  OK(vralloc_free(allocate(3 * MIB, NULL).ptr));
  OK(vralloc_trim(device, 0));
  OK(vralloc_reporter_remove(*(uint64_t *)token));
}

TEST(a_reporter_may_call_the_library_and_remove_itself, EACH_STRATEGY) {
  uint64_t token;
  OK(vralloc_reporter_add(call_back, &token, &token));
  allocate(1000, NULL);
  allocate(1000, NULL);
  EQUAL(stats().allocation.allocated, 3);
}

static vralloc_status hold_elsewhere(uint64_t allocated, uint64_t reserved) {
  vralloc_stats held = {.struct_size = sizeof held};
  held.large_pool.allocated_bytes.current = allocated;
  held.large_pool.reserved_bytes.current = reserved;
  return vralloc_stats_set_foreign(device, &held);
}

TEST(another_allocators_memory_counts_in_peaks_and_towards_the_limit, DEFAULT_STRATEGY) {
  OK(vralloc_limit_set(device, 100 * MIB));
  OK(vralloc_free_idle(allocate(64 * MIB, NULL).ptr));
  OK(vralloc_trim(device, 0));
  OK(hold_elsewhere(40 * MIB, 48 * MIB));
  EQUAL(stats().allocated_bytes.peak, 64 * MIB);
  vralloc_block block;
  EQUAL(vralloc_allocate(device, 64 * MIB, NULL, &block), VRALLOC_OUT_OF_MEMORY);
  allocate(32 * MIB, NULL);
  EQUAL(hold_elsewhere(0, UINT64_MAX), VRALLOC_INVALID_ARGUMENT);
  OK(hold_elsewhere(0, 0));
  EQUAL(stats().allocated_bytes.current, 32 * MIB);
  EQUAL(stats().allocated_bytes.peak, 72 * MIB);
  EQUAL(stats().allocated_bytes.freed, 104 * MIB);
  allocate(64 * MIB, NULL);
}

static atomic_int reporter_stage;

static void linger(const vralloc_event *event, void *user) {
  reporter_stage = 1;
  usleep(100000);
  reporter_stage = 2;
}

TEST(removing_a_reporter_waits_for_its_running_call, DEFAULT_STRATEGY) {
  uint64_t token;
  OK(vralloc_reporter_add(linger, NULL, &token));
  pthread_t thread = thread_start(allocate_once, NULL);
  while (!reporter_stage) usleep(100);
  OK(vralloc_reporter_remove(token));
  EQUAL(reporter_stage, 2);
  thread_join(thread);
}
