/* What may be asked before any memory is allocated, and on a machine with no GPU. */
#include "../harness/test.h"

static const vralloc_device any_gpu = {VRALLOC_GPU, VRALLOC_CURRENT};

static vralloc_device current(void) { return device.kind == VRALLOC_HOST ? device : any_gpu; }

static void expect_all_zero(vralloc_stats stats) {
  size_t i = 0;
  for (uint64_t value; vralloc_stat_name(i); i++) {
    OK(vralloc_stat_read(&stats, vralloc_stat_name(i), &value));
    if (value) FAIL("%s is not zero", vralloc_stat_name(i));
  }
  CHECK(i > 0 && !stats.initialized);
}

static void allocate_nothing(void) {
  vralloc_block block = {&block, 1, {-7, -7}};
  OK(vralloc_allocate(current(), 0, NULL, &block));
  CHECK(block.ptr == NULL && block.size == 0);
  EQUAL(block.device.kind, device.kind);
  EQUAL(block.device.index, 0);
  OK(vralloc_free(block.ptr));
  OK(vralloc_free_on(NULL, NULL));
  OK(vralloc_free_idle(NULL));
}

TEST(zero_bytes_names_the_device_and_does_nothing_else, EACH_STRATEGY | UNSTARTED) {
  allocate_nothing();
  expect_all_zero(stats());
  CHECK(!target_has_context(0));
  if (stand_in.usage) EQUAL(stand_in.usage(0).device_bytes + stand_in.usage(0).address_bytes, 0);
}

TEST(zero_bytes_moves_no_statistic_later_either, EACH_STRATEGY) {
  allocate(1000, NULL);
  vralloc_stats before = stats();
  allocate_nothing();
  EQUAL(stats().allocation.allocated, before.allocation.allocated);
  EQUAL(stats().allocation.freed, 0);
  EQUAL(stats().reserved_bytes.allocated, before.reserved_bytes.allocated);
}

TEST(loading_the_library_calls_no_driver, ON_STAND_IN | UNSTARTED) {
  CHECK(*vralloc_version());
  OK(vralloc_configure("strategy:segments"));
  EQUAL(stand_in.calls(NULL), 0);
}

static void ignore_range(const vralloc_range *range, void *user) { FAIL("there is a range"); }
static void ignore_event(const vralloc_event *event, void *user) {}

static bool make_first_call(int which) {
  vralloc_range range = SIZED(vralloc_range);
  vralloc_device_info info = SIZED(vralloc_device_info);
  int32_t count = 0;
  uint64_t token;
  switch (which) {
  case 0: expect_all_zero(stats_of(current())); break;
  case 1: OK(vralloc_stats_reset(current(), VRALLOC_RESET_PEAKS | VRALLOC_RESET_TOTALS)); break;
  case 2: OK(vralloc_trim(current(), 0)); break;
  case 3: OK(vralloc_free(NULL)); break;
  case 4: REFUSED(VRALLOC_INVALID_POINTER, vralloc_free(&count)); break;
  case 5: REFUSED(VRALLOC_INVALID_POINTER, vralloc_pointer_query(&count, &range)); break;
  case 6: OK(vralloc_ranges_visit(current(), ignore_range, NULL)); break;
  case 7: OK(vralloc_device_info_get(current(), &info)); break;
  case 8: OK(vralloc_peer_matrix_get(NULL, 0, &count)); break;
  case 9: OK(vralloc_reporter_add(ignore_event, NULL, &token)); break;
  case 10: REFUSED(VRALLOC_INVALID_POINTER, vralloc_share_close(&count)); break;
  case 11: CHECK(vralloc_last_error() != NULL); break;
  default: return false;
  }
  return true;
}

TEST(any_query_may_come_first_and_creates_no_context, UNSTARTED) {
  for (int which = 0; which < 12; which++) {
    pid_t child = child_start();
    if (!child) {
      CHECK(make_first_call(which));
      expect_all_zero(stats());
      CHECK(!target_has_context(0));
      exit(EXIT_SUCCESS);
    }
    child_join(child);
  }
}

TEST(an_allocation_may_come_before_any_context, EACH_STRATEGY | UNSTARTED) {
  vralloc_block block = allocate_on(current(), 3 * MIB, NULL);
  EQUAL(block.device.kind, device.kind);
  if (device.kind == VRALLOC_CUDA) EQUAL(target_current(), -1);
  target_start();
  fill(block, 1, NULL);
  verify(block, 1, NULL);
  EXPECT_INTACT();
}

static void hide_gpus(void) {
  if (stand_in.set) stand_in.set("DEVICES", 0);
  setenv("CUDA_VISIBLE_DEVICES", "", true);
  setenv("HIP_VISIBLE_DEVICES", "-1", true);
}

TEST(no_gpu_gives_a_count_of_zero_and_a_reason, WITHOUT_GPU | UNSTARTED) {
  hide_gpus();
  for (int32_t kind = VRALLOC_GPU, count = -1; kind <= VRALLOC_HIP; kind++, count = -1) {
    OK(vralloc_device_count(kind, &count));
    EQUAL(count, 0);
  }
  EQUAL(vralloc_gpu_kind(), VRALLOC_CUDA);
  vralloc_block block;
  REFUSED_SAYING(VRALLOC_NO_DEVICE, "CUDA", vralloc_allocate(any_gpu, 1, NULL, &block));
  CONTAINS(vralloc_last_error(), "HIP");
  if (target_symbol("hipInit")) CONTAINS(vralloc_last_error(), "(100)");
  REFUSED(VRALLOC_NO_DEVICE, vralloc_allocate((vralloc_device){VRALLOC_PINNED, 0}, 1, NULL, &block));
  int32_t count = -1;
  OK(vralloc_peer_matrix_get(NULL, 0, &count));
  EQUAL(count, 0);
}

TEST(no_gpu_leaves_statistics_and_the_host_usable, WITHOUT_GPU | UNSTARTED) {
  hide_gpus();
  expect_all_zero(stats_of(any_gpu));
  expect_all_zero(stats_of((vralloc_device){VRALLOC_GPU, 0}));
  vralloc_block block = allocate_on(((vralloc_device){VRALLOC_HOST, 0}), MIB, NULL);
  memset(block.ptr, 1, block.size);
  OK(vralloc_free(block.ptr));
  expect_all_zero(stats_of(any_gpu));
}

TEST(rocm_5_is_refused_by_name, ON_STAND_IN | ON_HIP | UNSTARTED) {
  vralloc_block block;
  stand_in.set("VERSION", 50721153);
  setenv("CUDA_VISIBLE_DEVICES", "", true);
  REFUSED_SAYING(VRALLOC_NO_DEVICE, "ROCm 5.7; ROCm 6.0", vralloc_allocate(any_gpu, 1, NULL, &block));
}
