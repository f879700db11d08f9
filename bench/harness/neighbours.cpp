// Whether one thread or stream is held up by another that it has nothing to do with.
#include <algorithm>
#include <atomic>
#include <future>
#include <thread>

#include "harness.hpp"

namespace {

constexpr size_t kSmallBytes = 4096;
constexpr int kRepeats = 3;

// One thread waits for that many nanoseconds. It is PTX so that the benchmark builds without nvcc.
constexpr char kSpinKernel[] = R"(
.version 7.0
.target sm_75
.address_size 64
.visible .entry spin(.param .u64 nanoseconds) {
  .reg .u64 duration, now, end;
  .reg .pred early;
  ld.param.u64 duration, [nanoseconds];
  mov.u64 now, %globaltimer;
  add.u64 end, now, duration;
again:
  mov.u64 now, %globaltimer;
  setp.lt.u64 early, now, end;
  @early bra again;
  ret;
})";

void spin(cudaStream_t stream, uint64_t nanoseconds) {
  static const cudaKernel_t kernel = load_kernel(kSpinKernel, "spin");
  void* arguments[] = {&nanoseconds};
  check(cudaLaunchKernel(kernel, 1, 1, arguments, 0, stream));
}

double short_job_seconds(Allocator& allocator, cudaStream_t stream, size_t bytes) {
  const Stopwatch watch;
  void* ptr = allocator.allocate(bytes, stream);
  check(cudaMemsetAsync(ptr, 0, bytes, stream));
  check(cudaStreamSynchronize(stream));
  const double seconds = watch.seconds();
  allocator.free(ptr, bytes, stream);
  return seconds;
}

// The slowest of this thread's small calls while another thread does `work`.
template <class Work>
double worst_call_during(Allocator& allocator, cudaStream_t stream, Work work) {
  std::atomic<bool> done = false;
  auto other = std::async(std::launch::async, [&] {
    const std::shared_ptr<void> finish(nullptr, [&](void*) { done = true; });  // also if `work` throws
    check(cudaSetDevice(0));
    std::this_thread::sleep_for(std::chrono::milliseconds(2));  // lets the calls begin first
    work();
  });
  double worst = 0;
  while (!done) {
    const Stopwatch watch;
    void* ptr = allocator.allocate(kSmallBytes, stream);
    const double allocated = watch.seconds();
    allocator.free(ptr, kSmallBytes, stream);
    worst = std::max({worst, allocated, watch.seconds() - allocated});
  }
  other.get();
  return worst;
}

}  // namespace

Figures measure_growth(const std::string& name, size_t bytes) {
  std::vector<double> worst_seconds, quiet_worst_seconds, growth_seconds;
  for (int i = 0; i < kRepeats; ++i) {
    const Streams streams(2);
    const Trial trial(name, streams);
    // A live block keeps the small calls' memory from being taken for the large one.
    void* resident = trial->allocate(kSmallBytes, streams[0]);
    trial->free(trial->allocate(kSmallBytes, streams[0]), kSmallBytes, streams[0]);
    void* large = nullptr;
    worst_seconds.push_back(worst_call_during(*trial, streams[0], [&] {
      const Stopwatch watch;
      large = trial->allocate(bytes, streams[1]);
      growth_seconds.push_back(watch.seconds());
    }));
    quiet_worst_seconds.push_back(worst_call_during(*trial, streams[0], [&] {
      std::this_thread::sleep_for(std::chrono::duration<double>(growth_seconds.back()));
    }));
    trial->free(large, bytes, streams[1]);
    trial->free(resident, kSmallBytes, streams[0]);
  }
  Figures figures;
  figures.add("worst_call_seconds", quantile(worst_seconds, 0.5))
      .add("quiet_worst_call_seconds", quantile(quiet_worst_seconds, 0.5))
      .add("growth_seconds", quantile(growth_seconds, 0.5));
  return figures;
}

Figures measure_bystander(const std::string& name, size_t bytes, uint64_t kernel_milliseconds) {
  std::vector<double> job_seconds;
  for (int i = 0; i < kRepeats; ++i) {
    const Streams streams(2);
    const cudaStream_t busy = streams[0], idle = streams[1];
    const Trial trial(name, streams);
    // Loading a kernel may wait for the whole device, so both are loaded first.
    spin(busy, 0);
    void* scratch;
    check(cudaMalloc(&scratch, bytes));
    check(cudaMemsetAsync(scratch, 0, bytes, idle));
    check(cudaDeviceSynchronize());
    check(cudaFree(scratch));

    void* ptr = trial->allocate(bytes, busy);
    spin(busy, kernel_milliseconds * 1'000'000);
    trial->free(ptr, bytes, busy);
    job_seconds.push_back(short_job_seconds(*trial, idle, bytes));
  }
  Figures figures;
  figures.add("median_seconds", quantile(job_seconds, 0.5)).add("worst_seconds", quantile(job_seconds, 1));
  return figures;
}
