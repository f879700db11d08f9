/* Blocks, misuse, limits and pressure. */
#include "../harness/test.h"

TEST(blocks_are_aligned_apart_and_usable, EACH_STRATEGY) {
  size_t sizes[] = {1, 511, 512, 513, 70 * KIB, MIB, MIB + 1, 2 * MIB, 21 * MIB + 7, 130 * MIB};
  vralloc_block blocks[2 * COUNT(sizes)];
  for (size_t i = 0; i < COUNT(blocks); i++) {
    vralloc_request request = {.struct_size = sizeof request, .alignment = i % 2 ? 4 * KIB << i / 2 : 0};
    OK(vralloc_allocate_with(device, sizes[i / 2], NULL, &request, &blocks[i]));
    COMPARE(blocks[i].size, >=, sizes[i / 2]);
    EQUAL((uintptr_t)blocks[i].ptr % (request.alignment ?: 256), 0);
    for (size_t j = 0; j < i; j++) CHECK(!overlap(blocks[i], blocks[j]));
    fill(blocks[i], i, NULL);
  }
  for (size_t i = 0; i < COUNT(blocks); i++) {
    verify(blocks[i], i, NULL);
    OK(vralloc_free(blocks[i].ptr));
  }
  EXPECT_INTACT();
  EQUAL(reserved_after_trim(), 0);
  if (stand_in.usage) EQUAL(stand_in.usage(0).device_bytes, 0);
}

static void add_up_live(const vralloc_range *range, void *total) {
  if (range->state == VRALLOC_RANGE_LIVE) *(size_t *)total += range->size;
}

TEST(any_address_in_a_block_leads_to_it, EACH_STRATEGY) {
  void *stream = stream_create();
  vralloc_block first = allocate(1000, stream), block = allocate(5 * MIB + 3, stream);
  vralloc_range range = range_of((char *)block.ptr + 5 * MIB);
  CHECK(range.ptr == block.ptr && range.size == block.size && range.requested_size == 5 * MIB + 3);
  CHECK(range.device.kind == device.kind && range.state == VRALLOC_RANGE_LIVE && range.pool == 0);
  EQUAL(range.on_pages, strategy == PAGES);
  if (device.kind != VRALLOC_HOST) CHECK(range.stream == stream);
  size_t live = 0;
  OK(vralloc_ranges_visit(device, add_up_live, &live));
  EQUAL(live, first.size + block.size);
  OK(vralloc_free(block.ptr));
  REFUSED(VRALLOC_INVALID_POINTER, vralloc_pointer_query(block.ptr, &range));
}

TEST(misuse_is_reported_and_changes_nothing, EACH_STRATEGY) {
  vralloc_block kept = allocate(4 * KIB, NULL), freed = allocate(4 * KIB, NULL), out;
  fill(kept, 1, NULL);
  OK(vralloc_free(freed.ptr));
  vralloc_stats before = stats();

  REFUSED(VRALLOC_INVALID_POINTER, vralloc_free(freed.ptr));
  REFUSED(VRALLOC_INVALID_POINTER, vralloc_free_on(freed.ptr, NULL));
  REFUSED(VRALLOC_INVALID_POINTER, vralloc_block_use(freed.ptr, NULL));
  REFUSED(VRALLOC_INVALID_POINTER, vralloc_free(&out));
  REFUSED(VRALLOC_INVALID_POINTER, vralloc_free((void *)UINTPTR_MAX));
  REFUSED_SAYING(VRALLOC_INVALID_POINTER, "inside", vralloc_free((char *)kept.ptr + 512));
  REFUSED_SAYING(VRALLOC_INVALID_POINTER, "inside", vralloc_free_idle((char *)kept.ptr + 1));
  REFUSED(VRALLOC_INVALID_ARGUMENT, vralloc_allocate(device, 1, NULL, NULL));
  REFUSED(VRALLOC_INVALID_ARGUMENT, vralloc_stats_get(device, NULL));
  REFUSED(VRALLOC_INVALID_ARGUMENT, vralloc_reporter_add(NULL, NULL, &(uint64_t){0}));
  vralloc_device bad_devices[] = {{99, 0}, {-1, 0}, {device.kind, 99}, {device.kind, -2}};
  for (size_t i = 0; i < COUNT(bad_devices); i++) {
    REFUSED(VRALLOC_INVALID_ARGUMENT, vralloc_allocate(bad_devices[i], 1, NULL, &out));
    REFUSED(VRALLOC_INVALID_ARGUMENT, vralloc_allocate(bad_devices[i], 0, NULL, &out));
  }
  size_t size = sizeof(vralloc_request);
  vralloc_request bad_requests[] = {{.struct_size = 0},
                                    {.struct_size = size, .alignment = 768},
                                    {.struct_size = size, .alignment = 4 * MIB},
                                    {.struct_size = size, .flags = 1u << 30},
                                    {.struct_size = size, .pool = 123456789}};
  for (size_t i = 0; i < COUNT(bad_requests); i++)
    REFUSED(VRALLOC_INVALID_ARGUMENT, vralloc_allocate_with(device, 1, NULL, &bad_requests[i], &out));
  size_t huge[] = {SIZE_MAX, SIZE_MAX - 511, SIZE_MAX - 2 * MIB, SIZE_MAX / 2 + 1, (size_t)1 << 46};
  for (size_t i = 0; i < COUNT(huge); i++)
    REFUSED(VRALLOC_OUT_OF_MEMORY, try_allocate(0, huge[i], NULL, &out));

  vralloc_stats after = stats();
  CHECK(memcmp(&after.allocated_bytes, &before.allocated_bytes, sizeof(vralloc_stat)) == 0);
  EQUAL(after.reserved_bytes.current, before.reserved_bytes.current);
  verify(kept, 1, NULL);
  OK(vralloc_free(kept.ptr));
}

static void *fail_otherwise(void *unused) {
  REFUSED(VRALLOC_INVALID_ARGUMENT, vralloc_configure("other:1"));
  return NULL;
}

TEST(each_thread_has_its_own_message, UNSTARTED) {
  REFUSED(VRALLOC_INVALID_ARGUMENT, vralloc_configure("mine:1"));
  thread_join(thread_start(fail_otherwise, NULL));
  CONTAINS(vralloc_last_error(), "mine");
}

TEST(a_limit_holds_and_running_out_leaves_the_allocator_usable, EACH_STRATEGY) {
  vralloc_block out;
  OK(vralloc_limit_set(device, 64 * MIB));
  vralloc_block kept = allocate(40 * MIB, NULL);
  fill(kept, 1, NULL);
  REFUSED_SAYING(VRALLOC_OUT_OF_MEMORY, "limit", try_allocate(0, 40 * MIB, NULL, &out));
  EQUAL(stats().num_ooms, 1);
  allocate(8 * MIB, NULL);
  verify(kept, 1, NULL);
  OK(vralloc_free(kept.ptr));
  allocate(42 * MIB, NULL);
  COMPARE(stats().reserved_bytes.peak, <=, 64 * MIB);
  OK(vralloc_limit_set(device, SIZE_MAX));
  allocate(100 * MIB, NULL);
}

TEST(a_limit_can_be_a_fraction, DEFAULT_STRATEGY) {
  vralloc_device_info info = SIZED(vralloc_device_info);
  OK(vralloc_device_info_get(device, &info));
  allocate(1, NULL);
  OK(vralloc_limit_set_fraction(device, 0.25));
  double bad[] = {-0.1, 1.5, __builtin_nan("")};
  for (size_t i = 0; i < COUNT(bad); i++)
    REFUSED(VRALLOC_INVALID_ARGUMENT, vralloc_limit_set_fraction(device, bad[i]));
  EQUAL(stats().limit_bytes, info.total_bytes / 4);
}

TEST(a_trim_keeps_what_it_is_told_to, CACHING) {
  void *blocks[8];
  for (size_t i = 0; i < COUNT(blocks); i++) blocks[i] = allocate(32 * MIB, NULL).ptr;
  for (size_t i = 0; i < COUNT(blocks); i++) OK(vralloc_free(blocks[i]));
  OK(vralloc_trim(device, 100 * MIB));
  CHECK(50 * MIB < reserved() && reserved() <= 100 * MIB);
}

TEST(a_small_survivor_strands_no_large_hole, PAGES) {
  OK(vralloc_limit_set(device, GIB));
  OK(vralloc_free(allocate(700 * MIB, NULL).ptr));
  vralloc_block survivor = allocate(16 * MIB, NULL);
  fill(survivor, 1, NULL);
  vralloc_block large = allocate(800 * MIB, NULL);
  fill(large, 2, NULL);
  OK(vralloc_free(large.ptr));
  COMPARE(reserved_after_trim(), <=, 36 * MIB);
  verify(survivor, 1, NULL);
}

TEST(scattered_holes_become_one_block, PAGES) {
  vralloc_block blocks[16];
  OK(vralloc_limit_set(device, 512 * MIB));
  for (size_t i = 0; i < COUNT(blocks); i++) fill(blocks[i] = allocate(32 * MIB, NULL), i, NULL);
  for (size_t i = 0; i < COUNT(blocks); i += 2) OK(vralloc_free(blocks[i].ptr));
  vralloc_block joined = allocate(256 * MIB, NULL);
  fill(joined, 99, NULL);
  COMPARE(stats().page_moves, >, 0);
  for (size_t i = 1; i < COUNT(blocks); i += 2) verify(blocks[i], i, NULL);
  verify(joined, 99, NULL);
}

TEST(churn_at_two_thirds_of_the_limit_never_fails, PAGES | BINS | DIRECT) {
  vralloc_block slots[64] = {0};
  uint64_t random = 2;
  OK(vralloc_limit_set(device, GIB));
  while (stats().allocated_bytes.allocated < 8 * GIB) {
    size_t bytes = 1 + random_below(&random, 128 * MIB >> random_below(&random, 8)), i;
    do {
      i = random_below(&random, COUNT(slots));
      verify(slots[i], i, NULL);
      OK(vralloc_free(slots[i].ptr));
      slots[i] = (vralloc_block){0};
    } while (stats().requested_bytes.current + bytes > GIB * 65 / 100);
    fill(slots[i] = allocate(bytes, NULL), i, NULL);
  }
}

struct cache {
  void *block;
  int calls;
};

static void give_up_cache(vralloc_device short_device, size_t bytes, void *user) {
  struct cache *cache = user;
  CHECK(short_device.kind == device.kind && bytes > 0);
  OK(vralloc_free(cache->block));
  cache->block = NULL;
  cache->calls++;
}

TEST(a_pressure_callback_is_asked_before_failing, EACH_STRATEGY) {
  vralloc_block out;
  uint64_t token;
  OK(vralloc_limit_set(device, 64 * MIB));
  struct cache cache = {.block = allocate(40 * MIB, NULL).ptr};
  OK(vralloc_pressure_add(give_up_cache, &cache, &token));
  OK(vralloc_free(allocate(MIB, NULL).ptr));
  EQUAL(cache.calls, 0);
  allocate(40 * MIB, NULL);
  CHECK(cache.calls == 1 && stats().num_ooms == 0);

  REFUSED(VRALLOC_OUT_OF_MEMORY, try_allocate(0, 40 * MIB, NULL, &out));
  int calls = cache.calls;
  COMPARE(calls, >, 1);
  OK(vralloc_pressure_remove(token));
  REFUSED(VRALLOC_OUT_OF_MEMORY, try_allocate(0, 40 * MIB, NULL, &out));
  EQUAL(cache.calls, calls);
}

static void ask_for_more(vralloc_device short_device, size_t bytes, void *calls) {
  vralloc_block out;
  ++*(int *)calls;
  REFUSED(VRALLOC_OUT_OF_MEMORY, try_allocate(0, 40 * MIB, NULL, &out));
}

TEST(a_pressure_callback_that_allocates_does_not_recurse, DEFAULT_STRATEGY) {
  vralloc_block out;
  int calls = 0;
  OK(vralloc_limit_set(device, 64 * MIB));
  allocate(40 * MIB, NULL);
  OK(vralloc_pressure_add(ask_for_more, &calls, &(uint64_t){0}));
  REFUSED(VRALLOC_OUT_OF_MEMORY, try_allocate(0, 40 * MIB, NULL, &out));
  CHECK(1 <= calls && calls <= 4);
}

/* A field added in that padding would leave struct_size as it is, and be read from old programs. */
TEST(the_padding_of_a_request_is_ignored, DEFAULT_STRATEGY) {
  struct {
    size_t struct_size;
    vralloc_pool pool;
    size_t alignment;
    uint32_t flags, padding;
  } first_release = {.struct_size = sizeof first_release, .padding = UINT32_MAX};
  vralloc_block block;
  OK(vralloc_allocate_with(device, 1, NULL, (vralloc_request *)&first_release, &block));
  OK(vralloc_free(block.ptr));
}
