// Measures one allocator. Creates a context and prints a line, then answers each request on standard input
// with a line of JSON. Between requests it keeps the context and no other memory, so the programs of all
// the allocators can start together, take turns and end together.
#include <iomanip>
#include <iostream>
#include <iterator>

#include "harness.hpp"

namespace {

template <class T>
T next(std::istream& request) {
  T value{};
  if (!(request >> value)) throw std::runtime_error("the request lacks an argument");
  return value;
}

Figures measure(const std::string& name, std::istream& request) {
  const auto kind = next<std::string>(request);
  if (kind == "churn") return measure_churn(name, next<size_t>(request));
  if (kind == "bandwidth") return measure_bandwidth(name, next<size_t>(request));
  if (kind == "pinned") return measure_pinned(name, next<size_t>(request));
  if (kind == "scaling") return measure_scaling(name, {std::istream_iterator<size_t>(request), {}});
  if (kind == "growth") return measure_growth(name, next<size_t>(request));
  if (kind == "bystander") {
    const auto bytes = next<size_t>(request);
    return measure_bystander(name, bytes, next<uint64_t>(request));
  }
  if (kind == "cached") {
    const auto idle_streams = next<size_t>(request);
    std::string other_build;
    std::getline(request >> std::ws, other_build);
    return measure_cached(name, idle_streams, other_build);
  }
  const auto trace_path = next<std::string>(request);
  if (kind == "memory") return measure_memory(name, trace_path);
  if (kind == "replay") return measure_replay(name, trace_path, next<int>(request));
  if (kind == "tight") return measure_tight(name, trace_path, next<size_t>(request));
  throw std::runtime_error("no measurement is named " + kind);
}

void describe_device() {
  cudaDeviceProp device;
  check(cudaGetDeviceProperties(&device, 0));
  std::cout << "{\"gpu\":" << std::quoted(device.name) << "}" << std::endl;
}

}  // namespace

int main(int argc, char** argv) try {
  if (argc != 2) throw std::runtime_error("expected an allocator's name; run.py starts this program");
  check(cudaSetDevice(0));
  describe_device();
  for (std::string line; std::getline(std::cin, line);) {
    std::istringstream request(line);
    std::cout << measure(argv[1], request).json() << std::endl;
  }
} catch (const std::exception& error) {
  std::cerr << error.what() << std::endl;
  return 1;
}
