"""What servers such as vLLM expect of the GPU's free memory. These tests need the GPU to themselves."""

import ctypes

import libraries
import pytest
import torch
from tensors import filled, holds, mebibytes

from processes import MIB

pytestmark = pytest.mark.device

# Takes the pages from under its blocks and gives them new ones, behind the allocator's back.
SLEEPER = """
#include <stddef.h>
#include <stdint.h>
typedef struct { int type, id; } place;
struct kind { int type, handles; place place; char rest[16]; } on_gpu = {1, 0, {1, 0}};
struct access { place place; int flags; } to_gpu = {{1, 0}, 3};
int cuMemAddressReserve(), cuMemAddressFree(), cuMemCreate(), cuMemMap(), cuMemSetAccess(), cuMemUnmap(), cuMemRelease();
struct block { void *start; size_t bytes; uint64_t page; } blocks[64];
int count;

static void back(struct block *block) {
  cuMemCreate(&block->page, block->bytes, &on_gpu, 0L);
  cuMemMap(block->start, block->bytes, 0L, block->page, 0L);
  cuMemSetAccess(block->start, block->bytes, &to_gpu, 1L);
}
static void strip(struct block *block) { cuMemUnmap(block->start, block->bytes), cuMemRelease(block->page); }
void fall_asleep(void) { for (int i = 0; i < count; i++) if (blocks[i].start) strip(&blocks[i]); }
void wake_up(void) { for (int i = 0; i < count; i++) if (blocks[i].start) back(&blocks[i]); }

void *take(size_t bytes) {
  struct block *block = &blocks[count++];
  cuMemAddressReserve(&block->start, block->bytes = bytes, 0L, 0L, 0L);
  return back(block), block->start;
}
int give(void *start) {
  for (struct block *block = blocks; block < blocks + count; block++)
    if (block->start == start) return strip(block), cuMemAddressFree(start, block->bytes), block->start = 0, 1;
  return 0;
}
"""


def free_bytes():
    return torch.cuda.mem_get_info()[0]


def test_memory_profiling_finds_the_room_for_a_cache():
    """The peak of a trial step and the memory that is not PyTorch's are taken from the statistics."""

    def outside():
        torch.cuda.empty_cache()
        return torch.cuda.mem_get_info()[1] - free_bytes() - torch.cuda.memory_reserved()

    weights = filled(1, 200 * MIB)
    before, base = outside(), torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    for _ in range(3):
        activations = [mebibytes(size) for size in (150, 30, 70)]
        del activations
    assert torch.cuda.memory_stats()["allocated_bytes.all.peak"] - base == 250 * MIB
    assert abs(outside() - before) <= 4 * MIB and torch.cuda.memory_reserved() - base <= 8 * MIB
    assert holds(weights, 1)


def test_a_sleep_pool_of_the_servers_own(tmp_path):
    library = libraries.build(SLEEPER, tmp_path, "sleeper")
    sleeper, pool = ctypes.CDLL(library), torch.cuda.MemPool(libraries.plug_in(library))
    with torch.cuda.use_mem_pool(pool):
        weights = filled(1, 256 * MIB)
        mebibytes(64)
    # It finds what loading left unused in the pool's snapshot.
    assert sorted(segment["allocated_size"] for segment in pool.snapshot()) == [0, 256 * MIB]
    torch.cuda.synchronize()
    torch.cuda.empty_cache()
    awake = free_bytes()
    sleeper.fall_asleep()
    torch.cuda.empty_cache()
    assert free_bytes() - awake >= 320 * MIB and holds(filled(5, 300 * MIB), 5)
    torch.cuda.empty_cache()
    sleeper.wake_up()
    assert holds(weights.copy_(filled(2, 256 * MIB)), 2)
