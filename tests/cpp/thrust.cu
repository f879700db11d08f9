// Thrust's containers and temporaries.
#include <thrust/reduce.h>
#include <thrust/sequence.h>
#include <thrust/sort.h>

#include <vralloc/thrust.hpp>

#include "expect.hpp"

constexpr int count = 1'000'000;

void vectors_grow_copy_and_move() {
  vralloc::device_vector<int> first(count, 1);
  EXPECT(range_of(first.data().get()).requested_size == count * sizeof(int));
  first.resize(2 * count, 2);
  vralloc::device_vector<int> second = first;
  first = std::move(second);
  EXPECT(live_blocks(vralloc::gpu()) == 1);
  EXPECT(thrust::reduce(vralloc::thrust_policy(), first.begin(), first.end()) == 3 * count);
  EXPECT(throws<std::bad_alloc>([] { vralloc::device_vector<int>(std::size_t{1} << 46); }));
}

template <class MakePolicy>
void temporaries_are_on_the_stream(MakePolicy policy) {
  cudaStream_t stream = nullptr;
  cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking);
  vralloc::device_vector<int> keys(count);
  thrust::sequence(keys.rbegin(), keys.rend());
  int temporaries = 0;
  {
    vralloc::scoped_reporter reporter(
        [&](const auto& event) { temporaries += event.alloc_size > 0 && event.stream == stream; });
    thrust::sort(policy(stream), keys.begin(), keys.end());
  }
  EXPECT(temporaries > 0 && live_blocks(vralloc::gpu()) == 1);
  cudaStreamSynchronize(stream);
  cudaStreamDestroy(stream);
  EXPECT(keys[0] == 0 && keys[count / 2] == count / 2 && keys[count - 1] == count - 1);
}

int main() {
  std::printf("Thrust %d\n", THRUST_VERSION);
  skip_without_gpu();
  vectors_grow_copy_and_move();
  temporaries_are_on_the_stream([](auto stream) { return vralloc::thrust_policy(stream); });
  temporaries_are_on_the_stream([](auto stream) { return vralloc::thrust_policy_nosync(stream); });
  EXPECT(live_blocks(vralloc::gpu()) == 0 && cudaGetLastError() == cudaSuccess);
  return failures != 0;
}
