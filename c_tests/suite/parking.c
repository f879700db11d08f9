/* Parked blocks, whose contents kernels check. */
#include "../harness/test.h"

enum { BLOCKS = 12 };

static void park_filled(vralloc_parked *parked, uint32_t flags, void *stream) {
  for (int index = 0; index < BLOCKS; index++) {
    vralloc_block block = allocate(8 * MIB, stream);
    dawdle(200, stream);
    fill(block, index, stream);
    OK(vralloc_park(block.ptr, stream, flags, &parked[index]));
  }
}

TEST(stacked_blocks_leave_when_memory_is_short_and_come_back_whole, EACH_STRATEGY | ON_GPU) {
  OK(vralloc_configure("limit:64MiB"));
  void *stream = stream_create(), *other = stream_create();
  for (int round = 0; round < 3; round++) {
    vralloc_parked parked[BLOCKS];
    park_filled(parked, 0, stream);
    EQUAL(stats().parked_bytes, BLOCKS * 8 * MIB);
    CHECK(stats().parked_host_bytes >= 32 * MIB && reserved() <= 64 * MIB);
    OK(vralloc_parked_free(parked[0]));
    for (int index = BLOCKS - 1; index > 0; index--) {
      vralloc_block block;
      void *user = round == 2 ? other : stream;
      OK(vralloc_unpark(parked[index], user, &block));
      verify(block, index, user);
      OK(vralloc_free(block.ptr));
    }
    REFUSED_SAYING(VRALLOC_INVALID_ARGUMENT, "no parked block", vralloc_parked_free(parked[1]));
  }
  EXPECT_INTACT();
  OK(vralloc_trim(device, 0));
  EQUAL(stats().host_bytes + stats().parked_bytes, 0);
}

TEST(blocks_in_turn_keep_their_changes, SPLITTING | ON_GPU) {
  OK(vralloc_configure("limit:64MiB"));
  void *stream = stream_create();
  vralloc_parked parked[BLOCKS];
  park_filled(parked, VRALLOC_PARK_IN_TURN, stream);
  for (int pass = 0; pass < 6; pass++) {
    for (int index = 0; index < BLOCKS; index++) {
      vralloc_block block;
      const bool changes = pass % 2;
      OK(vralloc_parked_borrow(parked[index], stream, &block));
      verify(block, pass / 2 * 100 + index, stream);
      if (changes) fill(block, (pass / 2 + 1) * 100 + index, stream);
      OK(vralloc_parked_return(parked[index], stream, changes ? 0 : VRALLOC_PARKED_UNCHANGED));
    }
  }
  OK(vralloc_parked_prefetch(parked[5], stream));
  for (int index = 0; index < BLOCKS; index++) OK(vralloc_parked_free(parked[index]));
}

TEST(a_capture_can_take_a_block_from_the_host_but_not_park_one, DEFAULT_STRATEGY | ON_GPU) {
  OK(vralloc_configure("limit:64MiB"));
  void *stream = stream_create();
  vralloc_parked parked[BLOCKS];
  park_filled(parked, 0, stream);
  vralloc_block block;
  capture_begin(stream);
  OK(vralloc_unpark(parked[0], stream, &block));
  verify(block, 0, stream);
  REFUSED_SAYING(VRALLOC_INVALID_STATE, "capturing", vralloc_park(block.ptr, stream, 0, &parked[0]));
  void *graph = capture_end(stream);
  CHECK(graph != NULL);
  graph_launch(graph, stream);
  graph_destroy(graph);
  for (int index = 1; index < BLOCKS; index++) OK(vralloc_parked_free(parked[index]));
}
