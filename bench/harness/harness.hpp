// The measurements, and what they share.
#pragma once

#include <chrono>
#include <sstream>
#include <vector>

#include "allocator.hpp"

constexpr size_t kMiB = 1 << 20;

// One JSON object of numbers and lists of numbers.
class Figures {
 public:
  Figures() { members_.precision(15); }
  Figures& add(const char* key, double value);
  Figures& add(const char* key, const std::vector<double>& values);
  std::string json() const { return "{" + members_.str() + "}"; }

 private:
  std::ostream& begin_member(const char* key);
  std::ostringstream members_;
};

class Stopwatch {
 public:
  double seconds() const { return std::chrono::duration<double>(Clock::now() - start_).count(); }

 private:
  using Clock = std::chrono::steady_clock;
  Clock::time_point start_ = Clock::now();
};

// Non-blocking streams.
class Streams {
 public:
  explicit Streams(size_t count);
  Streams(const Streams&) = delete;
  ~Streams();
  cudaStream_t operator[](size_t index) const { return handles_[index]; }
  const std::vector<cudaStream_t>& handles() const { return handles_; }

 private:
  std::vector<cudaStream_t> handles_;
};

// An allocator from cold to empty again. Its blocks must be freed before it ends.
class Trial {
 public:
  Trial(const std::string& name, const Streams& streams);
  ~Trial();
  Allocator* operator->() const { return allocator_.get(); }
  Allocator& operator*() const { return *allocator_; }

 private:
  std::unique_ptr<Allocator> allocator_;
};

cudaKernel_t load_kernel(const char* ptx, const char* name);
double quantile(std::vector<double> values, double fraction);
double resident_host_bytes();

// Each takes the allocator's name first.
Figures measure_memory(const std::string& name, const std::string& trace_path);
Figures measure_replay(const std::string& name, const std::string& trace_path, int passes);
Figures measure_tight(const std::string& name, const std::string& trace_path, size_t available_bytes);
Figures measure_churn(const std::string& name, size_t threads);
// Each figure is a list: the allocator's, then that of `other_build` unless it is empty.
Figures measure_cached(const std::string& name, size_t idle_streams, const std::string& other_build);
Figures measure_growth(const std::string& name, size_t bytes);
Figures measure_bystander(const std::string& name, size_t bytes, uint64_t kernel_milliseconds);
Figures measure_scaling(const std::string& name, const std::vector<size_t>& live_counts);
Figures measure_bandwidth(const std::string& name, size_t earlier_block_bytes);
Figures measure_pinned(const std::string& name, size_t bytes);
