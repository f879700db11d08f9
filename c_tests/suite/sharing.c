/* Blocks shared between processes. */
#include "../harness/test.h"

#include <dirent.h>
#include <linux/capability.h>
#include <linux/sched.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/syscall.h>

static int partner;

static void send_share(vralloc_block block) {
  vralloc_share share = SIZED(vralloc_share);
  target_finish();
  OK(vralloc_share_export(block.ptr, &share));
  EQUAL(write(partner, &share, sizeof share), sizeof share);
}

static vralloc_share receive_share(void) {
  vralloc_share share;
  EQUAL(recv(partner, &share, sizeof share, MSG_WAITALL), sizeof share);
  return share;
}

static vralloc_block open_share(vralloc_share share) {
  vralloc_block block;
  OK(vralloc_share_open(device, &share, &block));
  EQUAL(block.device.kind, device.kind);
  return block;
}

/* Returns once both processes have called it, and their work is done. */
static void meet(void) {
  char byte = 0;
  EXPECT_INTACT();
  CHECK(write(partner, &byte, 1) == 1 && read(partner, &byte, 1) == 1);
}

static void run_as_siblings(void (*exporter)(void), void (*importer)(void)) {
  int ends[2];
  pid_t children[2];
  EQUAL(socketpair(AF_UNIX, SOCK_STREAM, 0, ends), 0);
  for (int i = 0; i < 2; i++) {
    if ((children[i] = child_start())) continue;
    partner = ends[i];
    close(ends[!i]);
    target_start();
    (i ? importer : exporter)();
    EXPECT_INTACT();
    exit(EXIT_SUCCESS);
  }
  for (int i = 0; i < 2; i++) close(ends[i]);
  for (int i = 1; i >= 0; i--) child_join(children[i]);
}

static const size_t sizes[] = {1000, 1000, 3 * MIB + 512, 3 * MIB, 100 * MIB};

static void export_several(void) {
  vralloc_block blocks[COUNT(sizes)];
  for (size_t i = 0; i < COUNT(sizes); i++) fill(blocks[i] = allocate(sizes[i], NULL), i, NULL);
  for (size_t i = 0; i < COUNT(sizes); i++) send_share(blocks[i]);
  meet();
  for (size_t i = 0; i < COUNT(sizes); i++) {
    verify(blocks[i], 100 + i, NULL);
    OK(vralloc_free(blocks[i].ptr));
  }
  target_finish();
  EQUAL(reserved_after_trim(), 0);
}

static void import_several(void) {
  vralloc_block blocks[COUNT(sizes)];
  for (size_t i = 0; i < COUNT(sizes); i++) blocks[i] = open_share(receive_share());
  for (size_t i = 0; i < COUNT(sizes); i++) {
    COMPARE(blocks[i].size, >=, sizes[i]);
    verify(blocks[i], i, NULL);
    fill(blocks[i], 100 + i, NULL);
    REFUSED(VRALLOC_INVALID_POINTER, vralloc_free(blocks[i].ptr));
    OK(vralloc_share_close(blocks[i].ptr));
  }
  REFUSED(VRALLOC_INVALID_POINTER, vralloc_share_close(blocks[0].ptr));
  EQUAL(stats().allocation.allocated, 0);
  meet();
}

TEST(a_shared_block_is_the_same_bytes_in_another_process, EACH_STRATEGY | ON_GPU | UNSTARTED) {
  run_as_siblings(export_several, import_several);
}

TEST(a_guarded_block_can_be_shared, SPLITTING | ON_STAND_IN | UNSTARTED) {
  OK(vralloc_configure("guards:true"));
  run_as_siblings(export_several, import_several);
}

static void export_untraceably(void) {
  EQUAL(prctl(PR_SET_DUMPABLE, 0), 0);
  export_several();
}

static void import_without_capabilities(void) {
  struct __user_cap_header_struct header = {.version = _LINUX_CAPABILITY_VERSION_3};
  EQUAL(syscall(SYS_capset, &header, (struct __user_cap_data_struct[2]){0}), 0);
  import_several();
}

TEST(sharing_needs_no_right_to_trace_the_exporter, PAGES | ON_GPU | UNSTARTED) {
  run_as_siblings(export_untraceably, import_without_capabilities);
}

/* The containers of a pod share a network, and cannot see each other's processes. */
TEST(a_share_can_be_opened_from_another_container, PAGES | ON_STAND_IN | UNSTARTED) {
  int ends[2];
  EQUAL(socketpair(AF_UNIX, SOCK_STREAM, 0, ends), 0);
  if (syscall(SYS_unshare, CLONE_NEWUSER)) skip("no namespace can be made here");
  const pid_t exporter = child_start();
  if (exporter) EQUAL(syscall(SYS_unshare, CLONE_NEWPID), 0);
  const pid_t importer = exporter ? child_start() : 0;
  if (!importer) {
    partner = ends[!exporter];
    target_start();
    (exporter ? import_several : export_several)();
    exit(EXIT_SUCCESS);
  }
  child_join(importer);
  child_join(exporter);
}

static void export_amid_page_moves(void) {
  vralloc_block blocks[8];
  vralloc_pool pool;
  for (size_t i = 0; i < COUNT(blocks); i++) blocks[i] = allocate(41 * MIB, NULL);
  send_share(blocks[3]);
  meet();
  for (size_t i = 0; i < COUNT(blocks); i++)
    if (i != 3) OK(vralloc_free(blocks[i].ptr));
  fill(allocate(300 * MIB, NULL), 2, NULL);
  COMPARE(stats().page_moves, >, 0);
  OK(vralloc_trim(device, 0));
  OK(vralloc_pool_default(device, &pool));
  REFUSED_SAYING(VRALLOC_INVALID_STATE, "exported", vralloc_pool_sleep(pool, 0));
  fill(blocks[3], 1, NULL);
  meet();
  meet();
}

static void import_amid_page_moves(void) {
  vralloc_block block = open_share(receive_share());
  meet();
  meet();
  verify(block, 1, NULL);
  meet();
}

TEST(exported_pages_never_move, PAGES | ON_GPU | UNSTARTED) {
  run_as_siblings(export_amid_page_moves, import_amid_page_moves);
}

static void export_between_sleeps(void) {
  vralloc_pool pool;
  vralloc_block block = allocate(6 * MIB, NULL);
  OK(vralloc_pool_default(device, &pool));
  fill(block, 1, NULL);
  send_share(block);
  meet();
  OK(vralloc_pool_sleep(pool, 0));
  meet();
  meet();
  OK(vralloc_pool_wake(pool));
  meet();
  meet();
  REFUSED_SAYING(VRALLOC_INVALID_STATE, "has open", vralloc_pool_sleep(pool, 0));
  meet();
  /* The importer ends with the block open. */
  while (vralloc_pool_sleep(pool, 0) != VRALLOC_OK) usleep(1000);
  OK(vralloc_pool_wake(pool));
  verify(block, 1, NULL);
}

static void import_between_sleeps(void) {
  vralloc_share share = receive_share();
  vralloc_block block = open_share(share);
  OK(vralloc_share_close(block.ptr));
  meet();
  meet();
  REFUSED_SAYING(VRALLOC_INVALID_STATE, "asleep", vralloc_share_open(device, &share, &block));
  meet();
  meet();
  verify(open_share(share), 1, NULL);
  meet();
  meet();
}

TEST(a_pool_sleeps_once_its_importers_have_closed_or_ended, PAGES | ON_GPU | UNSTARTED) {
  run_as_siblings(export_between_sleeps, import_between_sleeps);
}

static void export_then_free(void) {
  vralloc_block block = allocate(MIB, NULL);
  send_share(block);
  OK(vralloc_free(block.ptr));
  vralloc_block successor = allocate(MIB, NULL);
  CHECK(successor.ptr == block.ptr);
  send_share(successor);
  meet();
}

static void import_too_late(void) {
  vralloc_block out;
  vralloc_share stale = receive_share(), fresh = receive_share();
  REFUSED_SAYING(VRALLOC_INVALID_ARGUMENT, "freed", vralloc_share_open(device, &stale, &out));
  meet();
  while (read(partner, &out, 1) > 0) {
  }
  /* A dying process closes its sockets one by one. */
  while (vralloc_share_open(device, &fresh, &out) != VRALLOC_INVALID_STATE) usleep(1000);
  REFUSED_SAYING(VRALLOC_INVALID_STATE, "exporting process", vralloc_share_open(device, &fresh, &out));
}

TEST(a_share_ends_with_its_block_or_its_process, SPLITTING | ON_GPU | UNSTARTED) {
  run_as_siblings(export_then_free, import_too_late);
}

static void export_twice(void) {
  vralloc_block block = allocate(4 * MIB, NULL);
  fill(block, 1, NULL);
  send_share(block);
  send_share(block);
  meet();
}

static void close_under_queued_work(void) {
  vralloc_block first = open_share(receive_share()), second = open_share(receive_share());
  CHECK(first.ptr == second.ptr);
  OK(vralloc_share_close(first.ptr));
  void *stream = stream_create();
  int gate = stream_hold(stream);
  verify(second, 1, stream);
  pthread_t opener = gate_open_soon(gate);
  OK(vralloc_share_close(second.ptr));
  thread_join(opener);
  meet();
}

TEST(opens_are_counted_and_the_last_close_waits_for_queued_work, SPLITTING | ON_GPU | UNSTARTED) {
  run_as_siblings(export_twice, close_under_queued_work);
}

static void *open_check_and_close(void *share) {
  target_use(0);
  void *stream = stream_create();
  for (int i = 0; i < 25; i++) {
    vralloc_block block = open_share(*(vralloc_share *)share);
    verify(block, 1, stream);
    OK(vralloc_share_close(block.ptr));
  }
  return NULL;
}

static void import_from_threads(void) {
  vralloc_share shares[] = {receive_share(), receive_share()};
  pthread_t threads[4];
  if (stand_in.set) stand_in.set("LAG", 8);
  for (size_t i = 0; i < COUNT(threads); i++) threads[i] = thread_start(open_check_and_close, &shares[i % 2]);
  for (size_t i = 0; i < COUNT(threads); i++) thread_join(threads[i]);
  if (stand_in.usage) EQUAL(stand_in.usage(0).address_bytes, 0);
  meet();
}

TEST(threads_open_and_close_one_share, SPLITTING | ON_GPU | UNSTARTED) {
  run_as_siblings(export_twice, import_from_threads);
}

enum { IMPORTS = 2000 };

static int open_descriptors(void) {
  int count = 0;
  DIR *folder = opendir("/proc/self/fd");
  while (readdir(folder)) count++;
  closedir(folder);
  return count;
}

static void export_thousands(void) {
  static vralloc_block blocks[IMPORTS];
  int before = open_descriptors();
  for (int i = 0; i < IMPORTS; i++) {
    blocks[i] = allocate(MIB, NULL);
    fill((vralloc_block){.ptr = blocks[i].ptr, .size = 512}, i, NULL);
  }
  target_finish();
  for (int i = 0; i < IMPORTS; i++) send_share(blocks[i]);
  meet();
  COMPARE(open_descriptors(), <, before + 64);
}

static void import_thousands(void) {
  static vralloc_block blocks[IMPORTS];
  int before = open_descriptors();
  for (int i = 0; i < IMPORTS; i++) blocks[i] = open_share(receive_share());
  for (int i = 0; i < IMPORTS; i++) verify((vralloc_block){.ptr = blocks[i].ptr, .size = 512}, i, NULL);
  if (stand_in.usage) COMPARE(stand_in.usage(0).address_bytes, <=, IMPORTS * 2 * MIB);
  for (int i = 0; i < IMPORTS; i++) OK(vralloc_share_close(blocks[i].ptr));
  if (stand_in.usage) EQUAL(stand_in.usage(0).address_bytes + stand_in.usage(0).pages, 0);
  COMPARE(open_descriptors(), <, before + 64);
  meet();
}

TEST(thousands_of_imports_need_bounded_addresses, SPLITTING | ON_GPU | UNSTARTED) {
  run_as_siblings(export_thousands, import_thousands);
}

static void export_one(void) {
  vralloc_block block = allocate(40 * MIB, NULL);
  fill(block, 1, NULL);
  send_share(block);
  meet();
}

static void import_through_failures(void) {
  const char *calls[][2] = {{"cuMemAddressReserve", "hipMemAddressReserve"},
                            {"cuMemImportFromShareableHandle", "hipMemImportFromShareableHandle"},
                            {"cuMemMap", "hipMemMap"},
                            {"cuMemSetAccess", "hipMemSetAccess"}};
  vralloc_share share = receive_share();
  vralloc_block block;
  for (size_t i = 0; i < COUNT(calls); i++) {
    const char *call = calls[i][device.kind == VRALLOC_HIP];
    for (int nth = 1;; nth++) {
      stand_in.fail(call, nth, 999);
      if (vralloc_share_open(device, &share, &block) == VRALLOC_OK) break;
      CONTAINS(vralloc_last_error(), call);
      EQUAL(stand_in.usage(0).address_bytes + stand_in.usage(0).pages, 0);
    }
    stand_in.fail(call, 0, 0);
    verify(block, 1, NULL);
    OK(vralloc_share_close(block.ptr));
  }
  meet();
}

TEST(a_failed_import_leaves_nothing_behind, PAGES | ON_STAND_IN | UNSTARTED) {
  run_as_siblings(export_one, import_through_failures);
}

static void close_under_a_held_stream(vralloc_block block) {
  void *stream = stream_create();
  int gate = stream_hold(stream);
  verify(block, 1, stream);
  pthread_t opener = gate_open_soon(gate);
  OK(vralloc_share_close(block.ptr));
  CHECK(stream_is_done(stream));
  thread_join(opener);
  meet();
}

static void close_after_a_reset(void) {
  vralloc_block block = open_share(receive_share());
  target_reset();
  close_under_a_held_stream(block);
}

TEST(a_close_waits_for_work_queued_since_a_device_reset, PAGES | ON_CUDA | ON_STAND_IN | UNSTARTED) {
  run_as_siblings(export_one, close_after_a_reset);
}

static void close_in_another_context(void) {
  int (*create)(void **, unsigned, int) = target_symbol("cuCtxCreate_v2");
  vralloc_block block = open_share(receive_share());
  EQUAL(create(&(void *){0}, 0, 0), 0);
  close_under_a_held_stream(block);
}

TEST(a_close_waits_for_the_callers_own_context, PAGES | ON_CUDA | ON_STAND_IN | UNSTARTED) {
  run_as_siblings(export_one, close_in_another_context);
}

static void *left_open;

__attribute__((destructor)) static void close_what_is_left(void) {
  if (!left_open) return;
  OK(vralloc_share_close(left_open));
  REFUSED(VRALLOC_INVALID_POINTER, vralloc_share_close(&left_open));
}

static void import_until_exit(void) {
  left_open = open_share(receive_share()).ptr;
  meet();
}

TEST(a_share_can_be_closed_during_exit, SPLITTING | ON_GPU | UNSTARTED) {
  run_as_siblings(export_one, import_until_exit);
}

static void import_on_gpu_1(void) {
  vralloc_share share = receive_share();
  vralloc_block block;
  target_use(1);
  OK(vralloc_share_open((vralloc_device){VRALLOC_GPU, VRALLOC_CURRENT}, &share, &block));
  EQUAL(block.device.index, 1);
  verify(block, 1, NULL);
  meet();
}

TEST(a_share_can_be_opened_on_a_peer_gpu, SPLITTING | ON_STAND_IN | UNSTARTED) {
  run_as_siblings(export_one, import_on_gpu_1);
}

static void export_two(void) {
  for (int i = 0; i < 2; i++) {
    vralloc_block block = allocate(30 * MIB, NULL);
    fill(block, i, NULL);
    send_share(block);
  }
  meet();
}

/* One block is opened before the peer gets access, and one after. */
static void import_around(void (*give_access)(void)) {
  vralloc_block blocks[2] = {open_share(receive_share())};
  give_access();
  blocks[1] = open_share(receive_share());
  target_use(1);
  void *stream = stream_create();
  int gate = stream_hold(stream);
  for (int i = 0; i < 2; i++) verify(blocks[i], i, stream);
  target_use(0);
  pthread_t opener = gate_open_soon(gate);
  /* The stand-in aborts if this takes the memory from under the peer's work. */
  for (int i = 0; i < 2; i++) OK(vralloc_share_close(blocks[i].ptr));
  thread_join(opener);
  meet();
}

static const vralloc_device peer = {VRALLOC_GPU, 1};
static void enable_peer(void) { OK(vralloc_peer_enable(peer, device)); }
static void allocate_on_peer(void) { allocate_on(peer, KIB, NULL); }
static void import_for_an_enabled_peer(void) { import_around(enable_peer); }
static void import_for_a_peer_in_use(void) { import_around(allocate_on_peer); }

TEST(an_opened_share_is_open_to_peers_and_its_close_waits_for_them, SPLITTING | ON_STAND_IN | UNSTARTED) {
  run_as_siblings(export_two, import_for_an_enabled_peer);
  if (strategy == PAGES) run_as_siblings(export_two, import_for_a_peer_in_use);
}

TEST(a_process_can_open_its_own_share_and_no_damaged_one, PAGES | ON_GPU) {
  vralloc_share share = SIZED(vralloc_share);
  vralloc_block block = allocate(MIB, NULL), out;
  REFUSED(VRALLOC_INVALID_ARGUMENT, vralloc_share_open(device, &share, &out));
  REFUSED(VRALLOC_INVALID_ARGUMENT, vralloc_share_open(device, NULL, &out));
  REFUSED(VRALLOC_INVALID_ARGUMENT, vralloc_share_export(block.ptr, &(vralloc_share){0}));
  REFUSED(VRALLOC_INVALID_POINTER, vralloc_share_export(&out, &share));
  REFUSED(VRALLOC_INVALID_POINTER, vralloc_share_export((char *)block.ptr + 512, &share));
  OK(vralloc_share_export(block.ptr, &share));
  CHECK(open_share(share).ptr == block.ptr);
  OK(vralloc_share_close(block.ptr));
  for (size_t i = 0; i < sizeof share.opaque; i++) {
    if (!share.opaque[i]) continue;
    vralloc_share damaged = share;
    damaged.opaque[i] ^= 0x10;
    CHECK(vralloc_share_open(device, &damaged, &out) != VRALLOC_OK);
  }
  OK(vralloc_free(block.ptr));
}

TEST(host_and_pinned_memory_cannot_be_shared, DEFAULT_STRATEGY) {
  vralloc_device owner = {device.kind == VRALLOC_HOST ? VRALLOC_HOST : VRALLOC_PINNED, 0};
  void *ptr = allocate_on(owner, KIB, NULL).ptr;
  REFUSED_SAYING(VRALLOC_UNSUPPORTED, "only a GPU", vralloc_share_export(ptr, &SIZED(vralloc_share)));
}

TEST(legacy_ipc_takes_every_strategy_but_pages, EACH_STRATEGY | ON_CUDA) {
  int (*get_handle)(char[64], void *) = target_symbol("cuIpcGetMemHandle");
  EQUAL(get_handle((char[64]){0}, allocate(4 * MIB, NULL).ptr) == 0, strategy != PAGES);
}
