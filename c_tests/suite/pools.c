/* Private pools, routes, saved states, anchors, and sleep. */
#include "../harness/test.h"

TEST(a_pool_has_its_own_memory_limit_and_statistics, EACH_STRATEGY) {
  vralloc_pool pool = pool_create("limit:64MiB", 0);
  vralloc_block inside = allocate_in(pool, 40 * MIB, NULL), out;
  EQUAL(range_of(inside.ptr).pool, pool);
  REFUSED(VRALLOC_OUT_OF_MEMORY, try_allocate(pool, 40 * MIB, NULL, &out));
  vralloc_block outside = allocate(40 * MIB, NULL);
  EQUAL(pool_stats(pool).allocated_bytes.current, inside.size);
  EQUAL(pool_stats(pool).limit_bytes, 64 * MIB);
  EQUAL(stats().allocated_bytes.current, inside.size + outside.size);

  OK(vralloc_free(inside.ptr));
  OK(vralloc_free(outside.ptr));
  size_t others = reserved() - pool_stats(pool).reserved_bytes.current;
  OK(vralloc_pool_trim(pool, 0));
  EQUAL(pool_stats(pool).reserved_bytes.current, 0);
  EQUAL(pool_stats(pool).allocated_bytes.peak, inside.size);
  EQUAL(reserved(), others);
}

TEST(a_pool_lives_while_it_is_referenced_and_its_blocks_longer, EACH_STRATEGY) {
  vralloc_pool pool = pool_create(NULL, 0);
  vralloc_block out;
  OK(vralloc_pool_retain(pool));
  OK(vralloc_pool_release(pool));
  vralloc_block block = allocate_in(pool, 8 * MIB, NULL);
  fill(block, 1, NULL);
  OK(vralloc_pool_release(pool));
  REFUSED(VRALLOC_INVALID_ARGUMENT, try_allocate(pool, 1, NULL, &out));
  REFUSED(VRALLOC_INVALID_ARGUMENT, vralloc_pool_release(pool));
  CHECK(pool_create(NULL, 0) != pool);
  OK(vralloc_trim(device, 0));
  verify(block, 1, NULL);
  OK(vralloc_free(block.ptr));
  EXPECT_INTACT();
  EQUAL(reserved_after_trim(), 0);
  REFUSED_SAYING(VRALLOC_INVALID_ARGUMENT, "limti", vralloc_pool_create(device, "limti:1", 0, &pool));
}

static vralloc_pool pool_chosen_for(void *stream) { return range_of(allocate(1, stream).ptr).pool; }

static void *expect_no_route(void *unused) {
  target_use(0);
  EQUAL(pool_chosen_for(NULL), 0);
  return NULL;
}

TEST(requests_are_routed_by_stream_or_by_thread, DEFAULT_STRATEGY) {
  vralloc_pool by_stream = pool_create(NULL, 0), by_thread = pool_create("strategy:segments", 0), previous;
  void *routed = stream_create();
  EQUAL(pool_chosen_for(routed), 0);
  OK(vralloc_pool_route_stream(device, routed, by_stream));
  EQUAL(pool_chosen_for(routed), by_stream);
  EQUAL(pool_chosen_for(NULL), 0);

  OK(vralloc_pool_route_thread(by_thread, &previous));
  EQUAL(previous, 0);
  EQUAL(pool_chosen_for(NULL), by_thread);
  thread_join(thread_start(expect_no_route, NULL));
  EQUAL(range_of(allocate_in(by_stream, 1, NULL).ptr).pool, by_stream);
  vralloc_block block;
  vralloc_request unrouted = {.struct_size = sizeof unrouted, .flags = VRALLOC_REQUEST_UNROUTED};
  OK(vralloc_allocate_with(device, 1, routed, &unrouted, &block));
  EQUAL(range_of(block.ptr).pool, 0);

  OK(vralloc_pool_route_thread(0, &previous));
  EQUAL(previous, by_thread);
  OK(vralloc_pool_route_stream(device, routed, 0));
  EQUAL(pool_chosen_for(routed), 0);
}

TEST(an_idle_pool_gives_way_when_the_device_is_full, CACHING) {
  OK(vralloc_limit_set(device, 128 * MIB));
  OK(vralloc_free(allocate_in(pool_create(NULL, 0), 100 * MIB, NULL).ptr));
  allocate(100 * MIB, NULL);
}

TEST(a_pools_blocks_are_restored_at_the_same_addresses, SPLITTING) {
  vralloc_pool pool = pool_create(NULL, VRALLOC_POOL_GRAPHS);
  void *stream = stream_create_attached(0);
  vralloc_block first = allocate_in(pool, 1000, stream), gap = allocate_in(pool, 8 * MIB, stream);
  vralloc_block last = allocate_in(pool, 3 * MIB, stream);
  OK(vralloc_free(gap.ptr));
  vralloc_saved_block saved[2];
  size_t count;
  OK(vralloc_pool_save(pool, NULL, 0, &count));
  EQUAL(count, 2);
  OK(vralloc_pool_save(pool, saved, 2, &count));

  OK(vralloc_free(first.ptr));
  OK(vralloc_free(last.ptr));
  allocate_in(pool, 10 * MIB, stream);
  OK(vralloc_trim(device, 0));
  vralloc_saved_block foreign = {&count, 8};
  REFUSED(VRALLOC_INVALID_ARGUMENT, vralloc_pool_restore(pool, &foreign, 1));
  OK(vralloc_pool_restore(pool, saved, count));
  EQUAL(range_of(first.ptr).requested_size, 1000);
  EQUAL(range_of(last.ptr).requested_size, 3 * MIB);
  EQUAL(pool_stats(pool).allocation.current, 2);
  EQUAL(stats().allocated_bytes.current, first.size + last.size);
  CHECK(!overlap(allocate_in(pool, 3 * MIB, stream), last));
  OK(vralloc_free(last.ptr));
}

TEST(a_pool_of_segments_keeps_each_block_in_one_driver_allocation, PAGES | ON_GPU) {
  vralloc_pool pool = pool_create("strategy:segments", 0);
  for (size_t bytes = 6 * MIB; bytes < 200 * MIB; bytes *= 3) {
    vralloc_block block = allocate_in(pool, bytes, NULL);
    COMPARE(driver_bytes_from(block.ptr), >=, block.size);
    OK(vralloc_free(block.ptr));
  }
}

/* As a library does that registers memory with a network card, and remembers it by address. */
TEST(the_pages_under_an_anchor_stay_after_the_free, PAGES) {
  vralloc_block registered = allocate(32 * MIB, NULL), out;
  allocate(32 * MIB, NULL);
  fill(registered, 1, NULL);
  OK(vralloc_anchor_add(registered.ptr, registered.size));
  OK(vralloc_free(registered.ptr));
  EQUAL(reserved_after_trim(), 64 * MIB);
  OK(vralloc_limit_set(device, 96 * MIB));
  fill(allocate(16 * MIB, stream_create()), 2, NULL);
  REFUSED(VRALLOC_OUT_OF_MEMORY, try_allocate(0, 48 * MIB, stream_create(), &out));
  verify(registered, 1, NULL);
  EXPECT_INTACT();

  vralloc_pool pool;
  OK(vralloc_pool_default(device, &pool));
  REFUSED_SAYING(VRALLOC_INVALID_STATE, "anchor", vralloc_pool_sleep(pool, 0));
  OK(vralloc_anchor_remove(registered.ptr, registered.size));
  REFUSED(VRALLOC_INVALID_ARGUMENT, vralloc_anchor_remove(registered.ptr, registered.size));
  allocate(48 * MIB, NULL);
}

TEST(a_sleeping_pool_holds_no_memory_and_wakes_with_its_contents, PAGES) {
  vralloc_pool pool = pool_create(NULL, 0);
  void *stream = stream_create();
  vralloc_block small = allocate_in(pool, KIB, stream), large = allocate_in(pool, 9 * MIB, stream), out;
  vralloc_block freed_asleep = allocate_in(pool, 4 * MIB, stream);
  fill(small, 1, stream);
  fill(large, 2, stream);
  OK(vralloc_pool_sleep(pool, 0));
  EQUAL(reserved(), 0);
  if (stand_in.usage) EQUAL(stand_in.usage(0).device_bytes, 0);
  REFUSED_SAYING(VRALLOC_INVALID_STATE, "asleep", try_allocate(pool, 1, stream, &out));
  OK(vralloc_free(freed_asleep.ptr));
  vralloc_block meanwhile = allocate(64 * MIB, stream);
  CHECK(!overlap(meanwhile, large));
  fill(meanwhile, 3, stream);

  OK(vralloc_pool_wake(pool));
  verify(small, 1, stream);
  verify(large, 2, stream);
  verify(meanwhile, 3, stream);
  allocate_in(pool, 1, stream);
}

TEST(sleep_waits_for_queued_work, PAGES | ON_GPU) {
  vralloc_pool pool;
  OK(vralloc_pool_default(device, &pool));
  void *stream = stream_create();
  vralloc_block block = allocate(8 * MIB, stream);
  int gate = stream_hold(stream);
  fill(block, 1, stream);
  pthread_t opener = gate_open_soon(gate);
  OK(vralloc_pool_sleep(pool, 0));
  thread_join(opener);
  OK(vralloc_pool_wake(pool));
  verify(block, 1, stream);
}

TEST(a_wake_that_runs_out_of_memory_can_be_retried, PAGES) {
  vralloc_pool pool = pool_create(NULL, 0);
  OK(vralloc_limit_set(device, 12 * MIB));
  vralloc_block block = allocate_in(pool, 8 * MIB, NULL);
  fill(block, 1, NULL);
  OK(vralloc_pool_sleep(pool, 0));
  void *squatter = allocate(6 * MIB, NULL).ptr;
  REFUSED(VRALLOC_OUT_OF_MEMORY, vralloc_pool_wake(pool));
  OK(vralloc_free(squatter));
  OK(vralloc_pool_wake(pool));
  verify(block, 1, NULL);
}

TEST(only_pages_can_sleep, SEGMENTS) {
  REFUSED_SAYING(VRALLOC_UNSUPPORTED, "pages", vralloc_pool_sleep(pool_create(NULL, 0), 0));
}

TEST(one_pools_peaks_are_reset_alone, DEFAULT_STRATEGY) {
  vralloc_pool pool = pool_create(NULL, 0);
  OK(vralloc_free(allocate_in(pool, 4 * MIB, NULL).ptr));
  OK(vralloc_pool_stats_reset(pool, VRALLOC_RESET_PEAKS));
  EQUAL(pool_stats(pool).allocated_bytes.peak, 0);
  EQUAL(stats().allocated_bytes.peak, 4 * MIB);
  REFUSED(VRALLOC_INVALID_ARGUMENT, vralloc_pool_stats_reset(pool, 8));
}

// On HIP the unmap itself waits for the GPU.
TEST(a_trim_of_what_is_finished_leaves_the_rest, PAGES | ON_CUDA) {
  vralloc_pool pool = pool_create(NULL, 0);
  void *busy = stream_create_attached(0), *idle = stream_create_attached(0);
  vralloc_block used = allocate_in(pool, 64 * MIB, busy), unused = allocate_in(pool, 64 * MIB, idle);
  int gate = stream_hold(busy);
  OK(vralloc_free(used.ptr));
  OK(vralloc_free_idle(unused.ptr));
  size_t reclaimable;
  OK(vralloc_pool_reclaimable_get(pool, &reclaimable));
  EQUAL(reclaimable, 128 * MIB);
  OK(vralloc_pool_trim_finished(pool, 0));
  EQUAL(pool_stats(pool).reserved_bytes.current, 64 * MIB);
  gate_open(gate);
}

TEST(the_cache_cap_holds_under_any_strategy, EACH_STRATEGY) {
  vralloc_pool pool = pool_create("cache:40MiB", 0);
  vralloc_block blocks[8];
  for (int i = 0; i < 8; i++) blocks[i] = allocate_in(pool, 32 * MIB, NULL);
  for (int i = 0; i < 8; i++) OK(vralloc_free(blocks[i].ptr));
  CHECK(pool_stats(pool).reserved_bytes.current <= 40 * MIB);
}

TEST(a_released_pool_may_keep_its_memory_until_a_trim, SPLITTING) {
  vralloc_pool pool = pool_create("free_on_release:false", 0);
  void *last = allocate_in(pool, 32 * MIB, NULL).ptr;
  OK(vralloc_pool_release(pool));
  OK(vralloc_free(last));
  OK(vralloc_free(allocate(KIB, NULL).ptr));
  CHECK(reserved() >= 32 * MIB);
  OK(vralloc_trim(device, 0));
  EQUAL(reserved(), 0);
}
