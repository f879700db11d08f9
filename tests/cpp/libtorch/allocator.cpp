// libtorch on vralloc, with no Python. Each check needs a process of its own.
#include <ATen/Context.h>
#include <ATen/DLConvertor.h>
#include <ATen/TensorOperators.h>
#include <ATen/core/Tensor.h>
#include <ATen/cuda/CUDAGraph.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/randn.h>
#include <c10/core/GradMode.h>
#include <c10/cuda/CUDACachingAllocator.h>
#include <c10/cuda/CUDAGuard.h>
#include <c10/util/ThreadLocalDebugInfo.h>

#include <filesystem>
#include <map>
#include <thread>
#include <vralloc/dlpack.hpp>

#include "../expect.hpp"

namespace {

namespace caching = c10::cuda::CUDACachingAllocator;

at::Tensor bytes(std::int64_t count, at::Device device = at::kCUDA) {
  return at::empty({count}, at::device(device).dtype(at::kByte));
}

at::Device last_gpu() { return {at::kCUDA, static_cast<at::DeviceIndex>(c10::cuda::device_count() - 1)}; }

void before_first_use() {
  EXPECT(caching::name() == "vralloc");
  EXPECT(caching::getDeviceStats(0).allocated_bytes[0].peak == 0);
  EXPECT(caching::getDeviceStats(last_gpu().index()).reserved_bytes[0].current == 0);
  caching::resetPeakStats(0);
  caching::emptyCache();
  EXPECT(!vralloc::stats(vralloc::gpu(0)).initialized);
  EXPECT(throws<c10::Error>([] { caching::getDeviceStats(c10::cuda::device_count()); }, "Invalid device"));

  const at::Tensor tensor = bytes(4 * MiB);
  EXPECT(caching::getDeviceStats(0).allocated_bytes[0].current == 4 * MiB);
  EXPECT(range_of(tensor.data_ptr()).size == 4 * MiB);
}

struct Reporter : c10::MemoryReportingInfoBase {
  struct Report {
    void* ptr;
    std::int64_t change;
    std::size_t allocated, reserved;
    c10::Device device;
  };
  std::vector<Report> reports;

  bool memoryProfilingEnabled() const override { return true; }
  void reportMemoryUsage(void* ptr, std::int64_t change, std::size_t allocated, std::size_t reserved,
                         c10::Device device) override {
    reports.push_back({ptr, change, allocated, reserved, device});
  }
};

void reporter() {
  const auto heard = std::make_shared<Reporter>();
  const c10::DebugInfoGuard guard(c10::DebugInfoKind::PROFILER_STATE, heard);
  for (const at::Device device : {at::Device(at::kCUDA, 0), last_gpu()}) {
    std::size_t total = 0;
    const auto expect_one_report = [&](void* ptr, std::int64_t change) {
      EXPECT(heard->reports.size() == 1);
      const Reporter::Report report = std::exchange(heard->reports, {}).at(0);
      EXPECT(report.ptr == ptr && report.change == change && report.device == device);
      EXPECT(report.allocated == (total += change));
      EXPECT(report.reserved == vralloc::stats(vralloc::gpu(device.index())).reserved_bytes.current);
    };
    std::vector<at::Tensor> tensors;
    for (const std::size_t size : {std::size_t{1}, std::size_t{42 * 1024}, MiB + 1, 40 * MiB}) {
      tensors.push_back(bytes(size, device));
      const vralloc_range block = range_of(tensors.back().data_ptr());
      EXPECT(block.size >= size);
      expect_one_report(block.ptr, block.size);
    }
    for (at::Tensor& tensor : tensors) {
      const vralloc_range block = range_of(tensor.data_ptr());
      tensor.reset();
      expect_one_report(block.ptr, -static_cast<std::int64_t>(block.size));
    }
  }
}

void zero_bytes() {
  const c10::cuda::CUDAGuard guard(last_gpu());
  const c10::DataPtr data = caching::get()->allocate(0);
  EXPECT(data.get() == nullptr && data.device() == last_gpu());
  EXPECT(bytes(0).storage().device() == last_gpu());
  EXPECT(caching::getDeviceStats(last_gpu().index()).allocation[0].allocated == 0);
}

// PyTorch compares that setting with the allocator's name.
void backend_setting() {
  EXPECT(range_of(bytes(1).data_ptr()).requested_size == 1);
  caching::snapshot();
  EXPECT(caching::name() == "vralloc");
}

void out_of_memory() {
  caching::setMemoryFraction(0.01, 0);
  EXPECT(throws<c10::OutOfMemoryError>([] { bytes(std::int64_t{16} << 30); }, "CUDA out of memory"));
  EXPECT(caching::getDeviceStats(0).num_ooms == 1 && bytes(MiB).data_ptr());
}

void scoped_pool() {
  const vralloc::pool pool(vralloc::gpu(0));
  vralloc_pool routed = 1;
  {
    const vralloc::scoped_pool route(pool);
    EXPECT(range_of(bytes(MiB).data_ptr()).pool == pool.get());
    EXPECT(vralloc_pool_of_thread(&routed) == VRALLOC_OK && routed == pool.get());
  }
  EXPECT(vralloc_pool_of_thread(&routed) == VRALLOC_OK && routed == 0);
}

// What a capture has freed stays the graph's.
void graph() {
  const at::Tensor host = bytes(MiB, at::kCPU).fill_(7);
  const c10::cuda::CUDAStreamGuard guard(c10::cuda::getStreamFromPool());
  const at::Tensor input = host.cuda();
  at::cuda::CUDAGraph captured;
  captured.capture_begin();
  const at::Tensor output = input.clone().clone();
  captured.capture_end();
  const at::Tensor bystander = bytes(MiB, at::kCPU).fill_(1).cuda();
  input.copy_(host.fill_(9));
  captured.replay();
  EXPECT(output.cpu().equal(host) && bystander.cpu().eq(1).all().item<bool>());
  EXPECT(range_of(output.data_ptr()).pool != range_of(input.data_ptr()).pool);
}

void dlpack() {
  const at::Tensor values = at::randn({3, 5});
  vralloc::buffer memory(vralloc::gpu(0), 60);
  void* const address = memory.data();
  at::Tensor tensor = at::fromDLPack(vralloc::to_dlpack<DLManagedTensor>(std::move(memory), {kDLFloat, 32, 1}, {3, 5}));
  EXPECT(tensor.data_ptr() == address && tensor.is_cuda() && tensor.copy_(values).cpu().equal(values));
  EXPECT(live_blocks(vralloc::gpu(0)) == 1);
  std::thread([&] { tensor.reset(); }).join();
  EXPECT(live_blocks(vralloc::gpu(0)) == 0);
}

// The losses of a training loop with changing shapes, and then of a graph's replays.
std::string results() {
  at::manual_seed(1);
  const c10::cuda::CUDAStreamGuard guard(c10::cuda::getStreamFromPool());
  const auto random = [](std::int64_t rows, std::int64_t columns) { return at::randn({rows, columns}, at::kCUDA); };
  const at::Tensor first = (random(256, 4096) / 16).set_requires_grad(true);
  const at::Tensor second = (random(4096, 256) / 64).set_requires_grad(true);
  const auto loss_of = [&](const at::Tensor& batch) {
    return (batch.mm(first).relu().mm(second) - batch).square().mean();
  };
  std::ostringstream losses;
  losses << std::hexfloat;
  for (int step = 0; step < 20; ++step) {
    const at::Tensor loss = loss_of(random(512 + step * 7919 % 8192, 256));
    loss.backward();
    const c10::NoGradGuard no_grad;
    for (const at::Tensor& weights : {first, second}) {
      weights.sub_(weights.grad(), 0.1);
      weights.mutable_grad().reset();
    }
    losses << loss.item<float>() << ' ';
  }
  const c10::NoGradGuard no_grad;
  const at::Tensor batch = random(2048, 256);
  at::cuda::CUDAGraph captured;
  captured.capture_begin();
  const at::Tensor loss = loss_of(batch);
  captured.capture_end();
  for (int step = 0; step < 5; ++step) {
    batch.copy_(random(2048, 256));
    captured.replay();
    losses << loss.item<float>() << ' ' << loss_of(random(4096, 256)).item<float>() << ' ';
  }
  return caching::name() + ' ' + losses.str();
}

void same_results() {
  vralloc_device_info info{sizeof info};
  vralloc::check(vralloc_device_info_get(vralloc::gpu(0), &info));
  if (std::string_view(info.name).starts_with("Stand-in")) {
    std::puts("skipped: kernels need a real GPU");
    std::exit(77);
  }
  setenv("SELF", std::filesystem::read_symlink("/proc/self/exe").c_str(), true);
  std::FILE* const other = popen("VRALLOC_TORCH=0 \"$SELF\" results", "r");
  const std::string ours = results();
  char theirs[4096] = "";
  EXPECT(std::fgets(theirs, sizeof theirs, other) && pclose(other) == 0);
  std::printf("%s\n%s\n", ours.c_str(), theirs);
  EXPECT(ours.starts_with("vralloc ") && theirs == "native" + ours.substr(std::strlen("vralloc")));
  EXPECT(ours.find("nan") == std::string::npos);
}

}  // namespace

int run_check(const char* name) {
  if (name == std::string_view("name")) return std::puts(caching::name().c_str()) < 0;
  skip_without_gpu();
  const std::map<std::string, void (*)()> checks = {
      {"before_first_use", before_first_use},
      {"reporter", reporter},
      {"zero_bytes", zero_bytes},
      {"backend_setting", backend_setting},
      {"out_of_memory", out_of_memory},
      {"scoped_pool", scoped_pool},
      {"graph", graph},
      {"dlpack", dlpack},
      {"same_results", same_results},
      {"results", [] { std::fputs(results().c_str(), stdout); }},
  };
  checks.at(name)();
  return failures != 0;
}
