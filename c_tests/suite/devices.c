/* Device queries, and several GPUs. */
#include "../harness/test.h"

static vralloc_device gpu(int index) { return (vralloc_device){VRALLOC_GPU, index}; }

TEST(device_names_are_vendor_neutral, UNSTARTED) {
  struct {
    const char *name;
    vralloc_device device;
  } good[] = {{"gpu", {VRALLOC_GPU, VRALLOC_CURRENT}},
              {"gpu:1", {VRALLOC_GPU, 1}},
              {" GPU:12 ", {VRALLOC_GPU, 12}},
              {"host", {VRALLOC_HOST, 0}},
              {"pinned", {VRALLOC_PINNED, 0}}};
  vralloc_device parsed;
  for (size_t i = 0; i < COUNT(good); i++) {
    OK(vralloc_device_parse(good[i].name, &parsed));
    CHECK(parsed.kind == good[i].device.kind && parsed.index == good[i].device.index);
  }
  for (int i = 0; i < 2; i++) {
    OK(vralloc_device_parse(i ? "cuda:1" : "hip:1", &parsed));
    CHECK(vralloc_kind_is_gpu(parsed.kind) && parsed.index == 1);
  }
  const char *bad[] = {"", "tpu:0", "gpu:", "gpu:-1", "gpu:1x", "gpu:99999999999", NULL};
  for (size_t i = 0; i < COUNT(bad); i++)
    REFUSED(VRALLOC_INVALID_ARGUMENT, vralloc_device_parse(bad[i], &parsed));
  CHECK(!vralloc_kind_is_gpu(VRALLOC_HOST) && !vralloc_kind_is_gpu(VRALLOC_PINNED) &&
        !vralloc_kind_is_gpu(99));
  if (stand_in.calls) EQUAL(stand_in.calls(NULL), 0);
}

TEST(a_gpu_describes_itself, ON_GPU) {
  vralloc_device_info info = SIZED(vralloc_device_info);
  size_t free_bytes, total;
  int32_t count, others;
  EQUAL(vralloc_gpu_kind(), device.kind);
  OK(vralloc_device_count(device.kind, &count));
  OK(vralloc_device_count(BY_VENDOR(VRALLOC_HIP, VRALLOC_CUDA), &others));
  CHECK(count >= 1 && others == 0);
  OK(vralloc_device_info_get(gpu(VRALLOC_CURRENT), &info));
  CHECK(info.device.kind == device.kind && info.device.index == 0 && info.name[0]);
  CHECK(info.capability_major && info.multiprocessors && info.driver_version);
  EQUAL(info.has_virtual_memory, target_has_pages());
  allocate(64 * MIB, NULL);
  OK(vralloc_device_memory_get(gpu(0), &free_bytes, &total));
  EQUAL(total, info.total_bytes);
  COMPARE(free_bytes, <=, total - 64 * MIB);
  REFUSED(VRALLOC_INVALID_ARGUMENT, vralloc_device_info_get(gpu(count), &info));
}

TEST(the_peer_matrix_says_who_can_reach_whom, ON_STAND_IN | UNSTARTED) {
  bool matrix[9], wanted[9] = {1, 1, 0, 1, 1, 0, 0, 0, 1};
  int32_t count;
  stand_in.set("DEVICES", 3);
  REFUSED(VRALLOC_INVALID_ARGUMENT, vralloc_peer_matrix_get(matrix, 8, &count));
  OK(vralloc_peer_matrix_get(matrix, 9, &count));
  CHECK(count == 3 && memcmp(matrix, wanted, sizeof wanted) == 0);
  REFUSED(VRALLOC_UNSUPPORTED, vralloc_peer_enable(gpu(2), gpu(0)));
  for (int i = 0; i < 3; i++) CHECK(!target_has_context(i));
}

TEST(each_gpu_has_its_own_statistics_and_limit, EACH_STRATEGY | ON_TWO_GPUS) {
  OK(vralloc_limit_set(gpu(0), 16 * MIB));
  vralloc_block first = allocate_on(gpu(0), MIB, NULL), second = allocate_on(gpu(1), 32 * MIB, NULL);
  EQUAL(target_current(), 0);
  EQUAL(range_of(second.ptr).device.index, 1);
  EQUAL(stats_of(gpu(0)).allocated_bytes.current, first.size);
  EQUAL(stats_of(gpu(1)).allocated_bytes.current, second.size);
  CHECK(!stats_of((vralloc_device){VRALLOC_HOST, 0}).initialized);
  OK(vralloc_free(second.ptr));
  OK(vralloc_trim(gpu(1), 0));
  EQUAL(target_current(), 0);
  OK(vralloc_stats_reset(gpu(0), VRALLOC_RESET_PEAKS));
  EQUAL(stats_of(gpu(1)).allocated_bytes.peak, second.size);

  target_use(1);
  EQUAL(allocate_on(gpu(VRALLOC_CURRENT), 0, NULL).device.index, 1);
  EQUAL(allocate_on(gpu(VRALLOC_CURRENT), 1, NULL).device.index, 1);
  REFUSED_SAYING(VRALLOC_INVALID_ARGUMENT, "gpu:1", vralloc_allocate(gpu(0), 1, stream_create(), &first));
}

static void *tidy_gpu_1(void *blocks) {
  OK(vralloc_free(((void **)blocks)[0]));
  OK(vralloc_free(((void **)blocks)[1]));
  OK(vralloc_trim(gpu(1), 0));
  OK(vralloc_trim(gpu(0), 0));
  OK(vralloc_trim(gpu(VRALLOC_CURRENT), 0));
  EQUAL(stats_of(gpu(1)).reserved_bytes.current + stats_of(gpu(0)).reserved_bytes.current, 0);
  return NULL;
}

TEST(using_one_gpu_creates_no_context_on_another, EACH_STRATEGY | ON_TWO_GPUS | UNSTARTED) {
  CHECK(target_gpu_count() > 1);
  target_use(1);
  void *blocks[] = {allocate_on(gpu(1), 8 * MIB, NULL).ptr, allocate_on(gpu(1), KIB, stream_create()).ptr};
  thread_join(thread_start(tidy_gpu_1, blocks));
  CHECK(target_has_context(1) && !target_has_context(0));
}

TEST(peer_access_covers_old_and_future_blocks, EACH_STRATEGY | ON_STAND_IN) {
  vralloc_block old = allocate(8 * MIB, NULL), hole = allocate(64 * MIB, NULL);
  allocate(8 * MIB, NULL);
  OK(vralloc_free(hole.ptr));
  OK(vralloc_peer_enable(gpu(1), gpu(0)));
  OK(vralloc_peer_enable(gpu(1), gpu(0)));
  EQUAL(target_current(), 0);
  vralloc_block blocks[] = {old, allocate(100 * MIB, NULL), allocate_in(pool_create(NULL, 0), KIB, NULL)};
  for (size_t i = 0; i < COUNT(blocks); i++) fill(blocks[i], i, NULL);
  target_finish();
  target_use(1);
  for (size_t i = 0; i < COUNT(blocks); i++) verify(blocks[i], i, NULL);
}

TEST(a_peer_that_the_driver_refuses_stops_no_allocation, PAGES | ON_STAND_IN) {
  stand_in.set("PEERS", 2);
  for (int round = 0; round < 4; round++) allocate_on(gpu(round % 2), 50 * MIB, NULL);
  EQUAL(stats_of(gpu(0)).allocation.current + stats_of(gpu(1)).allocation.current, 4);
}

TEST(peer_access_outlasts_sleep, PAGES | ON_STAND_IN) {
  vralloc_pool pool = pool_create(NULL, 0);
  vralloc_block block = allocate_in(pool, 2 * MIB, NULL);
  fill(block, 1, NULL);
  OK(vralloc_pool_sleep(pool, 0));
  OK(vralloc_peer_enable(gpu(1), gpu(0)));
  OK(vralloc_pool_wake(pool));
  target_use(1);
  verify(block, 1, NULL);
}

TEST(a_copy_that_names_both_gpus_needs_no_peer_access, SPLITTING | ON_STAND_IN) {
  stand_in.set("PEERS", 0);
  vralloc_block from = allocate(KIB, NULL), to = allocate_on(gpu(1), KIB, NULL);
  fill(from, 1, NULL);
  EQUAL(try_copy(to.ptr, from.ptr, KIB), strategy != PAGES);
  copy_peer(to, from);
  target_use(1);
  verify(to, 1, NULL);
}

TEST(a_plain_copy_works_between_gpus_that_both_have_blocks, SPLITTING | ON_STAND_IN) {
  vralloc_block blocks[] = {allocate(KIB, NULL), allocate_on(gpu(1), KIB, NULL)};
  for (int from = 0; from < 2; from++) {
    target_use(from);
    fill(blocks[from], from, NULL);
    copy(blocks[!from].ptr, blocks[from].ptr, KIB);
    target_use(!from);
    verify(blocks[!from], from, NULL);
    EXPECT_INTACT();
  }
}

TEST(the_drivers_own_peer_access_is_enough_between_gpus_that_both_have_blocks, SPLITTING | ON_STAND_IN) {
  vralloc_block old = allocate(8 * MIB, NULL), hole = allocate(64 * MIB, NULL);
  allocate(8 * MIB, NULL);
  OK(vralloc_free(hole.ptr));
  target_use(1);
  allocate_on(gpu(1), KIB, NULL);
  /* It would fail if vralloc had enabled the access first. */
  target_enable_peer(0);
  vralloc_block blocks[] = {old, allocate(100 * MIB, NULL), allocate_in(pool_create(NULL, 0), KIB, NULL)};
  for (size_t i = 0; i < COUNT(blocks); i++) fill(blocks[i], i, NULL);
  for (size_t i = 0; i < COUNT(blocks); i++) verify(blocks[i], i, NULL);
}

TEST(pages_are_opened_to_a_gpu_only_once_it_is_seen_to_have_a_context, PAGES | ON_CUDA | ON_STAND_IN) {
  char *old = allocate(8 * MIB, NULL).ptr;
  target_use(1);
  CHECK(!try_copy(old, old + KIB, KIB));
  char *new = allocate(64 * MIB, NULL).ptr;
  copy(old, new, KIB);
}

TEST(a_gpu_that_is_refused_anothers_pages_still_allocates, PAGES | ON_STAND_IN) {
  vralloc_block block = allocate(8 * MIB, NULL);
  stand_in.fail(BY_VENDOR("cuMemSetAccess", "hipMemSetAccess"), 1, 999);
  allocate_on(gpu(1), KIB, NULL);
  OK(vralloc_peer_enable(gpu(1), gpu(0)));
  target_use(1);
  fill(block, 1, NULL);
  verify(block, 1, NULL);
}

TEST(a_block_used_by_another_gpu_waits_for_it, CACHING | ON_STAND_IN) {
  OK(vralloc_peer_enable(gpu(1), gpu(0)));
  vralloc_block block = allocate(64 * MIB, NULL);
  target_use(1);
  void *remote = stream_create();
  int gate = stream_hold(remote);
  fill(block, 1, remote);
  OK(vralloc_block_use(block.ptr, remote));
  OK(vralloc_free(block.ptr));
  target_use(0);
  fill(block = allocate(64 * MIB, NULL), 2, NULL);
  gate_open(gate);
  verify(block, 2, NULL);
}

TEST(the_default_streams_are_other_streams_on_each_gpu, CACHING | ON_STAND_IN | UNMAPS_UNDER_WORK) {
  void *other = stream_create();
  for (int i = 0; i < 2; i++) {
    void *stream = i ? PER_THREAD_STREAM : LEGACY_STREAM;
    vralloc_block block = allocate(64 * MIB, stream);
    int gate = stream_hold(stream);
    fill(block, 1, stream);
    target_use(1);
    allocate_on(gpu(1), KIB, stream);
    OK(vralloc_free(block.ptr));
    target_use(0);
    fill(block = allocate(64 * MIB, other), 2, other);
    gate_open(gate);
    verify(block, 2, other);
  }
}

static void *drain_gpu_0(void *unused) {
  target_use(0);
  OK(vralloc_trim(gpu(0), 0));
  return NULL;
}

TEST(a_gpu_that_is_stuck_holds_up_no_other, SPLITTING | ON_STAND_IN | UNMAPS_UNDER_WORK) {
  int gate = stream_hold(stream_create());
  OK(vralloc_free(allocate(8 * MIB, VRALLOC_NO_STREAM).ptr));
  pthread_t stuck = thread_start(drain_gpu_0, NULL);
  usleep(50000);
  OK(vralloc_free(allocate_on(gpu(1), 8 * MIB, VRALLOC_NO_STREAM).ptr));
  OK(vralloc_trim(gpu(1), 0));
  EQUAL(stats_of(gpu(1)).reserved_bytes.current, 0);
  gate_open(gate);
  thread_join(stuck);
}

static void free_with_no_stream_under_work(vralloc_block block, void *stream) {
  int gate = stream_hold(stream);
  fill(block, 1, stream);
  stream_destroy(stream);
  target_use(0);
  pthread_t opener = gate_open_soon(gate);
  OK(vralloc_free_on(block.ptr, VRALLOC_NO_STREAM));
  /* The stand-in aborts if this takes the memory from under the work. */
  OK(vralloc_trim(block.device, 0));
  thread_join(opener);
  EQUAL(stats_of(block.device).reserved_bytes.current, 0);
}

TEST(a_free_with_no_stream_waits_for_the_allocating_context, EACH_STRATEGY | ON_CUDA | ON_STAND_IN | ALONE) {
  int (*create)(void **, unsigned, int) = target_symbol("cuCtxCreate_v2");
  EQUAL(create(&(void *){0}, 0, 0), 0);
  void *stream = stream_create();
  free_with_no_stream_under_work(allocate(16 * MIB, stream), stream);
}

TEST(a_free_with_no_stream_waits_for_a_peer_whose_stream_is_gone, EACH_STRATEGY | ON_STAND_IN) {
  vralloc_block block = allocate(16 * MIB, NULL);
  OK(vralloc_peer_enable(gpu(1), gpu(0)));
  target_use(1);
  void *stream = stream_create();
  OK(vralloc_block_use(block.ptr, stream));
  free_with_no_stream_under_work(block, stream);
}
