#include "harness.hpp"

#include <unistd.h>

#include <algorithm>
#include <fstream>

std::ostream& Figures::begin_member(const char* key) {
  return members_ << (members_.tellp() > 0 ? ",\"" : "\"") << key << "\":";
}

Figures& Figures::add(const char* key, double value) {
  begin_member(key) << value;
  return *this;
}

Figures& Figures::add(const char* key, const std::vector<double>& values) {
  begin_member(key) << '[';
  for (size_t i = 0; i < values.size(); ++i) members_ << (i ? "," : "") << values[i];
  members_ << ']';
  return *this;
}

Streams::Streams(size_t count) : handles_(count) {
  for (cudaStream_t& handle : handles_) check(cudaStreamCreateWithFlags(&handle, cudaStreamNonBlocking));
}

Streams::~Streams() {
  for (cudaStream_t handle : handles_) cudaStreamDestroy(handle);
}

Trial::Trial(const std::string& name, const Streams& streams) : allocator_(make_allocator(name)) {
  if (!allocator_) throw std::runtime_error("this program has no allocator named " + name);
  for (cudaStream_t stream : streams.handles()) allocator_->add_stream(stream);
}

// A stream-ordered allocator can give back only the frees that it has seen complete.
Trial::~Trial() { cudaDeviceSynchronize(); }

cudaKernel_t load_kernel(const char* ptx, const char* name) {
  cudaLibrary_t library;
  cudaKernel_t kernel;
  check(cudaLibraryLoadData(&library, ptx, nullptr, nullptr, 0, nullptr, nullptr, 0));
  check(cudaLibraryGetKernel(&kernel, library, name));
  return kernel;
}

double quantile(std::vector<double> values, double fraction) {
  auto nth = values.begin() + static_cast<ptrdiff_t>(fraction * static_cast<double>(values.size() - 1));
  std::nth_element(values.begin(), nth, values.end());
  return *nth;
}

double resident_host_bytes() {
  double mapped_pages = 0, resident_pages = 0;
  if (!(std::ifstream("/proc/self/statm") >> mapped_pages >> resident_pages))
    throw std::runtime_error("cannot read /proc/self/statm");
  return resident_pages * static_cast<double>(sysconf(_SC_PAGESIZE));
}
