/* Overflow to the host, and sleep on host pages. */
#include "../harness/test.h"

#define WITH_HOST_PAGES (PAGES | ON_GPU | ON_CUDA)

/* What a library is told about the page at `address`. */
static bool is_on_host(void *address) {
  enum { MEMORY_TYPE = 2, HOST = 1 };
  int (*query)(void *, int, void *) = target_symbol("cuPointerGetAttribute");
  unsigned type = 0;
  EQUAL(query(&type, MEMORY_TYPE, address), 0);
  return type == HOST;
}

static char *last_byte(vralloc_block block) { return (char *)block.ptr + block.size - 1; }

TEST(a_block_that_overflows_keeps_its_data_and_comes_back_with_it, WITH_HOST_PAGES) {
  OK(vralloc_configure("limit:64MiB,overflow:128MiB"));
  void *stream = stream_create();
  vralloc_block spike = allocate(48 * MIB, stream), large = allocate(40 * MIB, stream), out;
  vralloc_block small = allocate(KIB, stream);
  fill(large, 1, stream);
  fill(small, 2, stream);
  CHECK(!is_on_host(large.ptr) && is_on_host(last_byte(large)) && is_on_host(small.ptr));
  EQUAL(reserved(), 64 * MIB);
  EQUAL(stats().overflow_bytes, 26 * MIB);
  REFUSED_SAYING(VRALLOC_OUT_OF_MEMORY, "its cap", try_allocate(0, 128 * MIB, stream, &out));
  vralloc_request request = {.struct_size = sizeof request, .flags = VRALLOC_REQUEST_NO_OVERFLOW};
  REFUSED(VRALLOC_OUT_OF_MEMORY, vralloc_allocate_with(device, KIB, stream, &request, &out));

  vralloc_pool pool;
  OK(vralloc_pool_default(device, &pool));
  REFUSED_SAYING(VRALLOC_OUT_OF_MEMORY, "stays on the host", vralloc_pool_wake(pool));
  OK(vralloc_free(spike.ptr));
  OK(vralloc_pool_wake(pool));
  CHECK(!is_on_host(last_byte(large)) && !is_on_host(small.ptr));
  verify(large, 1, stream);
  verify(small, 2, stream);
  EQUAL(stats().overflow_bytes, 0);
  EQUAL(stats().peak_overflow_bytes, 26 * MIB);
  OK(vralloc_trim(device, 0));
  EQUAL(stats().host_bytes, 0);
  if (stand_in.usage) EQUAL(stand_in.usage(0).host_page_bytes, 0);
}

TEST(memsets_and_pageable_copies_cross_from_the_device_to_the_host, WITH_HOST_PAGES) {
  int (*set)(void *, unsigned char, size_t) = target_symbol("cuMemsetD8_v2");
  vralloc_block block = allocate_in(pool_create("limit:2MiB,overflow:8MiB", 0), 6 * MIB, NULL);
  char *pageable = malloc(block.size);
  EQUAL(set(block.ptr, 7, block.size), 0);
  copy(pageable, block.ptr, block.size);
  target_finish();
  CHECK(pageable[0] == 7 && pageable[block.size - 1] == 7);
  memset(pageable, 8, block.size);
  copy(block.ptr, pageable, block.size);
  copy(pageable, last_byte(block), 1);
  target_finish();
  EQUAL(pageable[0], 8);
  free(pageable);
}

TEST(host_pages_are_reused_in_stream_order_and_by_no_other_stream, WITH_HOST_PAGES) {
  vralloc_pool pool = pool_create("limit:0,overflow:64MiB", 0);
  void *held = stream_create_attached(0), *other = stream_create_attached(0);
  int gate = stream_hold(held);
  for (int round = 0; round < 4; round++) {
    vralloc_block block = allocate_in(pool, 16 * MIB, held);
    fill(block, round, held);
    verify(block, round, held);
    OK(vralloc_free(block.ptr));
  }
  EQUAL(stats().host_bytes, 16 * MIB);
  vralloc_block bystander = allocate_in(pool, 16 * MIB, other);
  fill(bystander, 9, other);
  stream_finish(other);
  gate_open(gate);
  stream_finish(held);
  verify(bystander, 9, other);
}

TEST(a_capture_overflows_and_its_graph_survives_a_wake, WITH_HOST_PAGES) {
  OK(vralloc_configure("limit:8MiB,overflow:64MiB"));
  void *stream = stream_create();
  capture_begin(stream);
  vralloc_block temporary = allocate(24 * MIB, stream), output = allocate(KIB, stream);
  fill(temporary, 1, stream);
  fill(output, 2, stream);
  verify(temporary, 1, stream);
  OK(vralloc_free(temporary.ptr));
  void *graph = capture_end(stream);
  CHECK(graph);
  graph_launch(graph, stream);
  verify(output, 2, stream);

  vralloc_pool pool;
  OK(vralloc_configure("limit:none"));
  OK(vralloc_pool_default(device, &pool));
  OK(vralloc_pool_wake(pool));
  EQUAL(stats().overflow_bytes, 0);
  graph_launch(graph, stream);
  verify(output, 2, stream);
  graph_destroy(graph);
}

TEST(an_overflowed_block_is_shared_and_anchored_only_after_a_wake, WITH_HOST_PAGES | ALONE) {
  OK(vralloc_configure("limit:2MiB,overflow:8MiB"));
  vralloc_block block = allocate(4 * MIB, NULL);
  vralloc_share share = SIZED(vralloc_share);
  REFUSED_SAYING(VRALLOC_INVALID_STATE, "overflowed", vralloc_share_export(block.ptr, &share));
  REFUSED_SAYING(VRALLOC_INVALID_STATE, "overflowed", vralloc_anchor_add(block.ptr, 1));
  vralloc_pool pool;
  OK(vralloc_configure("limit:none"));
  OK(vralloc_pool_default(device, &pool));
  OK(vralloc_pool_wake(pool));
  OK(vralloc_share_export(block.ptr, &share));
  OK(vralloc_anchor_add(block.ptr, 1));
}

TEST(peers_reach_host_pages_old_and_new, WITH_HOST_PAGES | ON_TWO_GPUS) {
  OK(vralloc_configure("limit:2MiB,overflow:64MiB"));
  vralloc_block before = allocate(6 * MIB, NULL);
  OK(vralloc_peer_enable((vralloc_device){device.kind, 1}, device));
  vralloc_block after = allocate(6 * MIB, NULL);
  target_use(1);
  fill(before, 1, NULL);
  fill(after, 2, NULL);
  target_finish();
  target_use(0);
  verify(before, 1, NULL);
  verify(after, 2, NULL);
}

TEST(sleeping_blocks_can_be_read_and_written, WITH_HOST_PAGES) {
  vralloc_pool pool = pool_create(NULL, 0);
  void *stream = stream_create();
  vralloc_block kept = allocate_in(pool, 30 * MIB, stream), changed = allocate_in(pool, KIB, stream);
  fill(kept, 1, stream);
  OK(vralloc_pool_sleep(pool, 0));
  CHECK(pool_stats(pool).asleep);
  EQUAL(stats().asleep_bytes, 32 * MIB);
  EQUAL(reserved(), 0);
  verify(kept, 1, stream);
  int gate = stream_hold(stream);
  fill(changed, 2, stream);
  pthread_t opener = gate_open_soon(gate);
  OK(vralloc_pool_wake(pool));
  thread_join(opener);
  CHECK(!pool_stats(pool).asleep && !is_on_host(kept.ptr));
  verify(kept, 1, stream);
  verify(changed, 2, stream);
}

TEST(blocks_wake_with_their_contents_between_others_that_were_freed_asleep, PAGES) {
  vralloc_pool pool = pool_create(NULL, 0);
  vralloc_block blocks[7];
  for (int i = 0; i < 7; i++) fill(blocks[i] = allocate_in(pool, 5 * MIB, NULL), i, NULL);
  OK(vralloc_pool_sleep(pool, 0));
  for (int i = 0; i < 7; i++)
    if (i % 3 != 1) OK(vralloc_free(blocks[i].ptr));
  OK(vralloc_pool_wake(pool));
  COMPARE(reserved(), <, 30 * MIB);
  for (int i = 1; i < 7; i += 3) verify(blocks[i], i, NULL);
}

TEST(without_host_pages_overflow_is_refused_and_sleep_copies, PAGES | ON_STAND_IN) {
  stand_in.set("HOST_PAGES", 0);
  vralloc_pool pool = pool_create(NULL, 0), refused;
  REFUSED_SAYING(VRALLOC_UNSUPPORTED, "host pages", vralloc_configure("overflow:1GiB"));
  REFUSED_SAYING(VRALLOC_UNSUPPORTED, "host pages", vralloc_pool_create(device, "overflow:1GiB", 0, &refused));
  vralloc_block block = allocate_in(pool, 4 * MIB, NULL);
  fill(block, 1, NULL);
  OK(vralloc_pool_sleep(pool, 0));
  OK(vralloc_pool_wake(pool));
  verify(block, 1, NULL);
}

TEST(a_container_that_refuses_numa_nodes_still_overflows, WITH_HOST_PAGES | ON_STAND_IN) {
  stand_in.set("HOST_PAGES", 2);
  stand_in.set("MEMORY_MIB", 64);
  OK(vralloc_configure("overflow:64MiB"));
  fill(allocate(80 * MIB, NULL), 1, NULL);
  EQUAL(stand_in.usage(0).host_page_bytes, 20 * MIB);
}

TEST(the_programs_own_host_pages_share_the_cap, WITH_HOST_PAGES) {
  OK(vralloc_configure("limit:2MiB,overflow:64MiB"));
  vralloc_block out;
  OK(vralloc_overflow_count(device, 48 * MIB));
  EQUAL(stats().overflow_bytes, 48 * MIB);
  REFUSED(VRALLOC_OUT_OF_MEMORY, try_allocate(0, 32 * MIB, NULL, &out));
  REFUSED_SAYING(VRALLOC_OUT_OF_MEMORY, "its cap", vralloc_overflow_count(device, 32 * MIB));
  REFUSED(VRALLOC_INVALID_ARGUMENT, vralloc_overflow_count(device, INT64_MIN));
  OK(vralloc_overflow_count(device, -48 * (int64_t)MIB));
  OK(try_allocate(0, 32 * MIB, NULL, &out));
  EQUAL(stats().peak_overflow_bytes, 48 * MIB);
}
