/* The life of the process: exit, fork, resets, and two copies of the library. */
#include "../harness/test.h"

#include <dlfcn.h>
#include <limits.h>
#include <stdatomic.h>
#include <sys/mman.h>
#include <sys/resource.h>

static void *leftovers[3];

static void free_first_leftover(void) { OK(vralloc_free(leftovers[0])); }
static void free_at_thread_exit(void *ptr) { OK(vralloc_free(ptr)); }

__attribute__((destructor)) static void free_last_leftovers(void) {
  if (leftovers[1]) OK(vralloc_free_on(leftovers[1], NULL));
  if (leftovers[2]) OK(vralloc_free(leftovers[2]));
}

static void *leave_a_block_to_the_thread(void *unused) {
  pthread_key_t key;
  target_use(0);
  void *ptr = allocate(MIB, NULL).ptr;
  pthread_key_create(&key, free_at_thread_exit);
  pthread_setspecific(key, ptr);
  return NULL;
}

TEST(frees_during_exit_are_safe, EACH_STRATEGY | UNSTARTED) {
  /* Registered before the driver starts, so it runs after the driver has shut down. */
  atexit(free_first_leftover);
  target_start();
  leftovers[0] = allocate(8 * MIB, stream_create()).ptr;
  leftovers[1] = allocate(KIB, stream_create_attached(0)).ptr;
  leftovers[2] = allocate(KIB, VRALLOC_NO_STREAM).ptr;
  thread_join(thread_start(leave_a_block_to_the_thread, NULL));
  EQUAL(stats().allocation.current, 3);
}

static void *leftover_stream;
static vralloc_pool leftover_pool;

static void release_leftovers(void) {
  OK(vralloc_pool_trim(leftover_pool, 0));
  OK(vralloc_trim(device, 0));
  OK(vralloc_pool_release(leftover_pool));
  OK(vralloc_stream_detach(device, leftover_stream));
  OK(vralloc_stream_detach((vralloc_device){device.kind, VRALLOC_CURRENT}, LEGACY_STREAM));
}

TEST(other_releases_during_exit_succeed_too, EACH_STRATEGY | UNSTARTED) {
  atexit(release_leftovers);
  target_start();
  leftover_stream = stream_create_attached(0);
  OK(vralloc_stream_attach(device, LEGACY_STREAM, 0));
  leftover_pool = pool_create(NULL, 0);
  OK(vralloc_free(allocate_in(leftover_pool, 8 * MIB, leftover_stream).ptr));
}

static atomic_bool should_stop;

static void *churn(void *unused) {
  target_use(0);
  void *stream = stream_create();
  for (size_t i = 0; !should_stop; i++) {
    OK(vralloc_free(allocate(KIB << i % 13, stream).ptr));
    if (i % 64 == 0) OK(vralloc_trim(device, 0));
  }
  return NULL;
}

TEST(a_forked_child_frees_harmlessly_and_cannot_allocate, SPLITTING | ALONE) {
  vralloc_block block = allocate(8 * MIB, NULL), out;
  fill(block, 1, NULL);
  target_finish();
  pthread_t busy = thread_start(churn, NULL);
  for (int i = 0; i < 10; i++) {
    pid_t child = child_start();
    if (!child) {
      OK(vralloc_free(block.ptr));
      REFUSED_SAYING(VRALLOC_INVALID_STATE, "fork", try_allocate(0, 8 * MIB, NULL, &out));
      vralloc_trim(device, 0);
      vralloc_stats_get(device, &SIZED(vralloc_stats));
      _exit(EXIT_SUCCESS);
    }
    child_join(child);
  }
  should_stop = true;
  thread_join(busy);
  verify(block, 1, NULL);
  OK(vralloc_free(block.ptr));
}

/* The host's pages lie in a file, and the kernel kills a process that grows one past its limit. */
static void limit_file_size(void) {
  EQUAL(setrlimit(RLIMIT_FSIZE, &(struct rlimit){16 * MIB, 16 * MIB}), 0);
}

TEST(the_host_falls_back_under_a_file_size_limit, ON_HOST | UNSTARTED) {
  limit_file_size();
  OK(vralloc_free(allocate(64 * MIB, NULL).ptr));
  CHECK(stats().strategy_fallback);
}

TEST(a_later_file_size_limit_is_an_error_that_names_it, PAGES | ON_HOST | ALONE) {
  vralloc_block block = allocate(KIB, NULL), out;
  limit_file_size();
  REFUSED_SAYING(VRALLOC_DRIVER_ERROR, "ulimit -f", try_allocate(0, 64 * MIB, NULL, &out));
  OK(vralloc_free(block.ptr));
}

TEST(the_allocator_survives_a_device_reset, EACH_STRATEGY | ON_CUDA | ALONE) {
  for (int round = 0; round < 2; round++) {
    void *streams[] = {stream_create(), stream_create_attached(0), LEGACY_STREAM, VRALLOC_NO_STREAM};
    for (size_t i = 0; i < COUNT(streams); i++) {
      vralloc_block block = allocate(i % 2 ? KIB : 8 * MIB, streams[i]);
      fill(block, i, NULL);
      verify(block, i, NULL);
      EXPECT_INTACT();
      OK(vralloc_free(block.ptr));
    }
    vralloc_block staging = allocate_on(((vralloc_device){VRALLOC_PINNED, 0}), MIB, streams[0]);
    memset(staging.ptr, 1, staging.size);
    OK(vralloc_free(staging.ptr));
    target_reset();
  }
  EQUAL(reserved_after_trim(), 0);
  if (stand_in.usage) EQUAL(stand_in.usage(0).device_bytes, 0);
}

/* The trim gives up before the kernel ends, and leaves a thread waiting for the context. */
static void trim_beside_a_long_kernel(void) {
  void *stream = stream_create();
  for (int i = 0; i < 256; i++) OK(vralloc_free(allocate(KIB, stream).ptr));
  dawdle(600000, stream);
  OK(vralloc_free(allocate(KIB, stream).ptr));
  reserved_after_trim();
}

TEST(a_device_reset_may_follow_a_trim_that_gave_up, PAGES | ON_CUDA | ALONE) {
  for (int round = 0; round < 3; round++) {
    trim_beside_a_long_kernel();
    target_reset();
  }
  EQUAL(reserved_after_trim(), 0);
}

TEST(the_process_may_exit_after_a_trim_that_gave_up, PAGES | ON_GPU | ALONE) {
  trim_beside_a_long_kernel();
  exit(EXIT_SUCCESS);
}

TEST(a_block_on_pages_outlives_a_device_reset, PAGES | ON_CUDA | ALONE) {
  vralloc_block block = allocate(8 * MIB, stream_create());
  fill(block, 1, NULL);
  target_finish();
  target_reset();
  verify(block, 1, NULL);
  EXPECT_INTACT();
  OK(vralloc_free(block.ptr));
  EQUAL(reserved_after_trim(), 0);
}

TEST(the_callers_own_context_is_used_and_left_current, EACH_STRATEGY | ON_CUDA | UNSTARTED) {
  int (*init)(unsigned) = target_symbol("cuInit");
  int (*create)(void **, unsigned, int) = target_symbol("cuCtxCreate_v2");
  int (*get_current)(void **) = target_symbol("cuCtxGetCurrent");
  void *own, *current;
  EQUAL(init(0) || create(&own, 0, 0), 0);
  OK(vralloc_free(allocate(8 * MIB, stream_create()).ptr));
  OK(vralloc_free(allocate(KIB, NULL).ptr));
  EQUAL(reserved_after_trim(), 0);
  CHECK(get_current(&current) == 0 && current == own);
  if (stand_in.usage) EQUAL(stand_in.usage(0).contexts, 1);
  else CHECK(!target_has_context(0));
}

#define IN(handle, function) ((__typeof__(function) *)dlsym(handle, #function))

TEST(a_second_copy_of_the_library_says_that_it_cannot_share, ALONE) {
  char said[512] = "";
  int log = memfd_create("log", 0);
  vralloc_block first = allocate(8 * MIB, NULL), second;
  void *second_copy = library_load_copy();
  dup2(log, STDERR_FILENO);
  OK(IN(second_copy, vralloc_allocate)(device, 8 * MIB, NULL, &second));
  CHECK(pread(log, said, sizeof said - 1, 0) > 0);
  CONTAINS(said, "two copies");
  CHECK(!overlap(first, second));
  EQUAL(IN(second_copy, vralloc_free)(first.ptr), VRALLOC_INVALID_POINTER);
  OK(IN(second_copy, vralloc_free)(second.ptr));
  OK(vralloc_free(first.ptr));
}

TEST(libraries_that_link_vralloc_share_one_pool, ALONE) {
  char path[PATH_MAX + 16] = "";
  CHECK(readlink("/proc/self/exe", path, PATH_MAX) > 0);
  strcpy(strrchr(path, '/'), "/plugin.so");
  vralloc_block block = allocate(8 * MIB, NULL);
  void *plugin = dlopen(path, RTLD_NOW | RTLD_LOCAL);
  if (!plugin) FAIL("%s", dlerror());
  size_t (*allocated_bytes)(vralloc_device) = dlsym(plugin, "plugin_allocated_bytes");
  void *(*replace)(vralloc_block) = dlsym(plugin, "plugin_replace");
  EQUAL(allocated_bytes(device), block.size);
  CHECK(replace(block) == block.ptr);
  dlclose(plugin);
  OK(vralloc_free(block.ptr));
}
