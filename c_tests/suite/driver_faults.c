/* Drivers that refuse, fail or have known faults. */
#include "../harness/test.h"

enum { DRIVER_OUT_OF_MEMORY = 2, DRIVER_UNKNOWN = 999 };

static void expect_fallback(void) {
  vralloc_pool pool;
  vralloc_block block = allocate(8 * MIB, NULL);
  fill(block, 1, NULL);
  verify(block, 1, NULL);
  CHECK(!range_of(block.ptr).on_pages);
  EQUAL(stats().strategy_fallback, device.kind == VRALLOC_CUDA);
  REFUSED_SAYING(VRALLOC_UNSUPPORTED, "pages", vralloc_pool_create(device, "strategy:pages", 0, &pool));
}

TEST(the_default_falls_back_without_virtual_memory, ON_STAND_IN) {
  stand_in.set("VIRTUAL_MEMORY", 0);
  expect_fallback();
}

TEST(the_default_falls_back_when_a_large_reservation_is_refused, ON_STAND_IN) {
  stand_in.set("RESERVE_MIB", 1024);
  expect_fallback();
}

TEST(pages_work_where_exportable_ones_are_refused, PAGES | ON_STAND_IN) {
  stand_in.set("REFUSE_EXPORT", 1);
  fill(allocate(8 * MIB, NULL), 1, NULL);
}

TEST(pages_work_where_access_to_rdma_capable_ones_is_refused, ON_STAND_IN | ON_CUDA) {
  stand_in.set("REFUSE_ACCESS", 1);
  vralloc_block block = allocate(8 * MIB, NULL);
  fill(block, 1, NULL);
  CHECK(range_of(block.ptr).on_pages);
}

TEST(the_default_falls_back_when_no_page_can_be_used, ON_STAND_IN) {
  stand_in.set("REFUSE_ACCESS", 2);
  expect_fallback();
}

TEST(free_memory_that_is_reported_as_used_is_no_shortage, ON_STAND_IN) {
  stand_in.set("UNREPORTED_MIB", 4000);
  void *held = stream_create();
  vralloc_block pending = allocate(64 * MIB, held);
  int gate = stream_hold(held);
  fill(pending, 1, held);
  OK(vralloc_free(pending.ptr));
  for (int i = 0; i < 10; i++) allocate(300 * MIB, NULL);
  CHECK(stats().num_alloc_retries == 0 && stats().stream_waits == 0 && stats().host_waits == 0);
  gate_open(gate);
}

TEST(a_full_device_is_out_of_memory_and_recovers, EACH_STRATEGY | ON_STAND_IN) {
  vralloc_block out;
  stand_in.set("MEMORY_MIB", 256);
  void *first = allocate(100 * MIB, stream_create()).ptr;
  REFUSED(VRALLOC_OUT_OF_MEMORY, try_allocate(0, 200 * MIB, NULL, &out));
  OK(vralloc_free(first));
  allocate(250 * MIB, NULL);
}

/* Any of the library's calls may fail here. A free may not, and no block may suffer. */
static void work_through_a_failure(void *first, void *second) {
  vralloc_block blocks[6] = {0}, joined = {0};
  for (int i = 0; i < 6; i++)
    if (!try_allocate(0, i < 5 ? 16 * MIB : KIB, first, &blocks[i])) fill(blocks[i], i, first);
  for (int i = 0; i < 6; i += 2) OK(vralloc_free(blocks[i].ptr));
  if (!try_allocate(0, 80 * MIB, second, &joined)) fill(joined, 9, second);
  vralloc_trim(device, 0);
  for (int i = 1; i < 6; i += 2) {
    verify(blocks[i], i, first);
    OK(vralloc_free(blocks[i].ptr));
  }
  verify(joined, 9, second);
  OK(vralloc_free(joined.ptr));
  vralloc_trim(device, 0);
}

static void sleep_through_a_failure(void *first, void *second) {
  vralloc_block small = {0}, large = {0};
  vralloc_pool pool = pool_create(NULL, 0);
  if (!try_allocate(pool, KIB, first, &small)) fill(small, 1, first);
  if (!try_allocate(pool, 2 * MIB, second, &large)) fill(large, 2, second);
  vralloc_pool_sleep(pool, 0);
  if (vralloc_pool_wake(pool)) OK(vralloc_pool_wake(pool));
  verify(small, 1, first);
  verify(large, 2, second);
  OK(vralloc_free(small.ptr));
  OK(vralloc_free(large.ptr));
  OK(vralloc_pool_release(pool));
}

static void overflow_through_a_failure(void *first, void *second) {
  vralloc_block blocks[3] = {0};
  const size_t sizes[] = {2 * MIB, 8 * MIB, KIB};
  vralloc_pool pool;
  if (vralloc_pool_create(device, "limit:6MiB,overflow:16MiB", 0, &pool)) return;
  for (int i = 0; i < 3; i++)
    if (!try_allocate(pool, sizes[i], first, &blocks[i])) fill(blocks[i], i, first);
  OK(vralloc_free(blocks[0].ptr));
  vralloc_pool_wake(pool);
  for (int i = 1; i < 3; i++) {
    verify(blocks[i], i, first);
    OK(vralloc_free(blocks[i].ptr));
  }
  OK(vralloc_pool_release(pool));
}

static void fail_each_call_in_turn(void (*scenario)(void *first, void *second)) {
  const char *calls[][2] = {{"cuMemCreate", "hipMemCreate"},
                            {"cuMemMap", "hipMemMap"},
                            {"cuMemSetAccess", "hipMemSetAccess"},
                            {"cuMemUnmap", "hipMemUnmap"},
                            {"cuMemRelease", "hipMemRelease"},
                            {"cuMemAlloc", "hipMalloc"},
                            {"cuMemFree", "hipFree"},
                            {"cuEventRecord", "hipEventRecord"},
                            {"cuEventQuery", "hipEventElapsedTime"},
                            {"cuStreamWaitEvent", "hipStreamWaitEvent"},
                            {"cuMemcpyAsync", "hipMemcpyAsync"}};
  void *first = stream_create(), *second = stream_create();
  int failures = 0;
  stand_in.set("LAG", 4);
  for (size_t i = 0; i < COUNT(calls); i++) {
    const char *call = calls[i][device.kind == VRALLOC_HIP];
    for (uint64_t nth = 1, made = 1; nth <= made; nth++, failures++) {
      uint64_t before = stand_in.calls(call);
      stand_in.fail(call, nth, nth % 2 ? DRIVER_UNKNOWN : DRIVER_OUT_OF_MEMORY);
      scenario(first, second);
      made = stand_in.calls(call) - before;
      stand_in.fail(call, 0, 0);
      target_finish();
      if (take_mismatch() || stats().allocation.current || reserved_after_trim() ||
          stand_in.usage(0).device_bytes || stats().host_bytes)
        FAIL("damage or a leak after failing call %d of %s", (int)nth, call);
    }
  }
  COMPARE(failures, >, COUNT(calls));
}

TEST(each_driver_call_may_fail_in_turn, EACH_STRATEGY | ON_STAND_IN) {
  fail_each_call_in_turn(work_through_a_failure);
}

TEST(each_driver_call_of_sleep_and_wake_may_fail_in_turn, PAGES | ON_STAND_IN) {
  fail_each_call_in_turn(sleep_through_a_failure);
}

TEST(each_driver_call_of_overflow_may_fail_in_turn, PAGES | ON_STAND_IN | ON_CUDA) {
  fail_each_call_in_turn(overflow_through_a_failure);
}

/* On CUDA only the driver API is used, which has no last error. */
TEST(a_retry_leaves_no_last_error_and_hides_none, ON_STAND_IN | ON_HIP) {
  int (*take_last_error)(void) = target_symbol("hipGetLastError");
  int (*set_device)(int) = target_symbol("hipSetDevice");
  stand_in.fail("hipMalloc", 1, DRIVER_OUT_OF_MEMORY);
  allocate(32 * MIB, NULL);
  EQUAL(stats().num_alloc_retries, 1);
  EQUAL(take_last_error(), 0);

  /* Before ROCm 7, any call at all replaces the last error. */
  if (!target_symbol("hipStreamGetId")) return;
  int earlier = set_device(99);
  allocate(32 * MIB, NULL);
  CHECK(earlier && take_last_error() == earlier);
  CHECK(set_device(99));
  stand_in.fail("hipMalloc", 1, DRIVER_OUT_OF_MEMORY);
  allocate(32 * MIB, NULL);
  CHECK(take_last_error());

  /* Asking about the null stream fails while a blocking stream captures. */
  void *blocking = stream_create_blocking();
  capture_begin(blocking);
  CHECK(set_device(99));
  allocate(32 * MIB, NULL);
  CHECK(take_last_error());
  graph_destroy(capture_end(blocking));
}
