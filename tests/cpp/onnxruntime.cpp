// The adapter's options and allocator, and sessions where ONNX Runtime has the CUDA provider.
#include <algorithm>
#include <future>
#include <vralloc/onnxruntime.hpp>

#include "expect.hpp"

namespace {

// A field of a protocol buffer, of under 128 bytes.
std::string field(int number, const std::string& bytes) {
  return std::string{static_cast<char>(number << 3 | 2), static_cast<char>(bytes.size())} + bytes;
}

// y = x + x, for a vector of floats of any length.
std::string doubling_model() {
  const std::string type = field(2, field(1, "\x08\x01" + field(2, field(1, field(2, "n")))));
  const std::string node = field(1, "x") + field(1, "x") + field(2, "y") + field(4, "Add");
  const std::string graph =
      field(1, node) + field(2, "g") + field(11, field(1, "x") + type) + field(12, field(1, "y") + type);
  return "\x08\x08" + field(7, graph) + field(8, "\x10\x11");
}

bool doubles(const Ort::Env& env, const Ort::SessionOptions& options) {
  const std::string model = doubling_model();
  Ort::Session session(env, model.data(), model.size(), options);
  std::vector<float> x(4 * MiB, 21);
  const std::int64_t length = 4 * MiB;
  const auto on_host = Ort::MemoryInfo::CreateCpu(OrtDeviceAllocator, OrtMemTypeDefault);
  const Ort::Value input = Ort::Value::CreateTensor(on_host, x.data(), x.size(), &length, 1);
  const char *const in = "x", *const out = "y";
  const std::vector<Ort::Value> outputs = session.Run({}, &in, &input, 1, &out, 1);
  const float* const y = outputs[0].GetTensorData<float>();
  return std::count(y, y + length, 42.0f) == length;
}

void refusals(Ort::Env& env) {
  const auto is_refused = [&](const char* name, const char* value) {
    Ort::SessionOptions options;
    const auto append = [&] { vralloc::onnxruntime::append_cuda_provider(env, options, {{name, value}}); };
    return throws<vralloc::error>(append, name);
  };
  EXPECT(is_refused("enable_cuda_graph", "1") && is_refused("gpu_mem_limit", "1000"));
  EXPECT(is_refused("device_id", "first") && is_refused("device_id", ""));
}

void sessions(Ort::Env& env, ExecutionMode mode) {
  const vralloc_device gpu = vralloc::gpu(0);
  Ort::SessionOptions options;
  options.SetExecutionMode(mode);
  vralloc::onnxruntime::append_cuda_provider(env, options, {{"enable_cuda_graph", "0"}, {"use_tf32", "0"}});
  std::atomic<int> in_stream_order{0};
  const vralloc::scoped_reporter reporter([&](const vralloc_event& event) {
    in_stream_order += event.alloc_size > 0 && event.stream != VRALLOC_NO_STREAM;
  });
  std::vector<std::future<bool>> threads(4);
  for (auto& thread : threads) thread = std::async(std::launch::async, [&] { return doubles(env, options); });
  for (auto& thread : threads) EXPECT(thread.get());
  EXPECT(vralloc::stats(gpu).allocated_bytes.peak >= 16 * MiB);
  EXPECT(in_stream_order >= 4);
  EXPECT(live_blocks(gpu) == 0);

  vralloc::check(vralloc_limit_set(gpu, 8 * MiB));
  EXPECT(throws<Ort::Exception>([&] { doubles(env, options); }, "limit"));
  vralloc::check(vralloc_limit_set(gpu, SIZE_MAX));
}

}  // namespace

int main() {
  Ort::Env env;
  EXPECT(doubles(env, Ort::SessionOptions()));
  refusals(env);

  skip_without_gpu();
  const std::vector<std::string> providers = Ort::GetAvailableProviders();
  if (std::count(providers.begin(), providers.end(), "CUDAExecutionProvider") == 0) {
    std::puts("skipped: this ONNX Runtime has no CUDA provider");
    return failures ? 1 : 77;
  }
  sessions(env, ORT_SEQUENTIAL);
  sessions(env, ORT_PARALLEL);
  return failures != 0;
}
