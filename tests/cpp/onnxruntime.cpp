// The adapter's options, and a session where ONNX Runtime has the CUDA provider.
#include <algorithm>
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

bool is_refused(const char* name, const char* value) {
  return throws<vralloc::error>([&] { vralloc::onnxruntime::cuda_options({{name, value}}); }, name);
}

}  // namespace

int main() {
  const Ort::Env env;
  Ort::SessionOptions options;
  EXPECT(doubles(env, options));
  EXPECT(is_refused("enable_cuda_graph", "1") && is_refused("user_compute_stream", "94823"));
  EXPECT(is_refused("gpu_mem_limit", "1000") && is_refused("device_id", "first") && is_refused("device_id", ""));

  skip_without_gpu();
  const std::vector<std::string> providers = Ort::GetAvailableProviders();
  if (std::count(providers.begin(), providers.end(), "CUDAExecutionProvider") == 0) {
    std::puts("skipped: this ONNX Runtime has no CUDA provider");
    return failures ? 1 : 77;
  }
  vralloc::onnxruntime::append_cuda_provider(options, {{"enable_cuda_graph", "0"}, {"use_tf32", "0"}});
  EXPECT(doubles(env, options));
  EXPECT(vralloc::stats(vralloc::gpu(0)).allocated_bytes.peak >= 16 * MiB && live_blocks(vralloc::gpu(0)) == 0);
  return failures != 0;
}
