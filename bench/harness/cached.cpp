// The cost of calls that the cache can serve, as streams and pools multiply.
#include <deque>

#include "harness.hpp"

namespace {

constexpr size_t kBytes = 4096, kInTurn = 64, kRounds = 21;

// Where a block is allocated.
struct Place {
  Allocator* allocator;
  cudaStream_t stream;
};

void allocate_and_free(Place place) {
  place.allocator->free(place.allocator->allocate(kBytes, place.stream), kBytes, place.stream);
}

// One allocator, or one build of it. Each `time_` method is one round, and gives seconds.
class Contestant {
 public:
  Contestant(const std::string& name, const Streams& streams) : trial_(name, streams), home_{&*trial_, streams[0]} {}

  ~Contestant() {
    for (void* ptr : kept_) trial_->free(ptr, kKeptBytes, home_.stream);
    cudaDeviceSynchronize();  // so that the pools can give their memory back
  }

  void stay_home() { places_.assign(kInTurn, home_); }

  void use_streams(const Streams& streams) {
    for (size_t i = 0; i < kInTurn; ++i) places_[i] = {&*trial_, streams[i]};
  }

  // False if the allocator has no pools.
  bool use_pools() {
    for (Place& place : places_) {
      if (!pools_.emplace_back(trial_->make_pool())) return false;
      place = {pools_.back().get(), home_.stream};
    }
    return true;
  }

  void use_once(const Streams& lasting) {
    for (cudaStream_t stream : lasting.handles()) trial_->add_lasting_stream(stream);
    for (cudaStream_t stream : lasting.handles()) allocate_and_free({&*trial_, stream});
  }

  double time_pair() {
    constexpr double kRoundSeconds = 2e-3;
    constexpr size_t kTurnsPerClockRead = 4;
    for (Place place : places_) allocate_and_free(place);
    double pairs = 0;
    const Stopwatch watch;
    for (; watch.seconds() < kRoundSeconds; pairs += kTurnsPerClockRead * kInTurn)
      for (size_t turn = 0; turn < kTurnsPerClockRead; ++turn)
        for (Place place : places_) allocate_and_free(place);
    return watch.seconds() / pairs;
  }

  // The blocks stay live, so each sets a new peak. They are so small that few rounds need the driver.
  double time_new_peak() {
    constexpr size_t kBlocks = 32;
    kept_.reserve(kept_.size() + 2 * kBlocks);
    const auto rise = [this] {
      for (size_t i = 0; i < kBlocks; ++i) kept_.push_back(trial_->allocate(kKeptBytes, home_.stream));
    };
    rise();  // A slow contestant's turn leaves the CPU's caches cold.
    const Stopwatch watch;
    rise();
    return watch.seconds() / kBlocks;
  }

 private:
  static constexpr size_t kKeptBytes = 512;
  const Trial trial_;
  const Place home_;
  std::vector<std::unique_ptr<Allocator>> pools_;
  std::vector<Place> places_;
  std::vector<void*> kept_;
};

// The contestants take turns, so that a change in the host's speed reaches them alike.
std::vector<double> medians(std::deque<Contestant>& contestants, double (Contestant::*round)()) {
  std::vector<std::vector<double>> samples(contestants.size());
  for (size_t i = 0; i < kRounds; ++i)
    for (size_t turn = 0; turn < contestants.size(); ++turn) {
      const size_t who = (i + turn) % contestants.size();
      samples[who].push_back((contestants[who].*round)());
    }
  std::vector<double> result;
  for (const auto& seconds : samples) result.push_back(quantile(seconds, 0.5));
  return result;
}

}  // namespace

Figures measure_cached(const std::string& name, size_t idle_streams, const std::string& other_build) {
  const Streams streams(kInTurn);
  std::deque<Contestant> contestants;
  contestants.emplace_back(name, streams);
  if (!other_build.empty()) contestants.emplace_back(name + kBuildSeparator + other_build, streams);
  Figures figures;

  for (Contestant& each : contestants) each.stay_home();
  figures.add("simplest", medians(contestants, &Contestant::time_pair));
  figures.add("new_peak", medians(contestants, &Contestant::time_new_peak));

  for (Contestant& each : contestants) each.use_streams(streams);
  figures.add("streams", medians(contestants, &Contestant::time_pair));

  bool have_pools = true;
  for (Contestant& each : contestants) have_pools &= each.use_pools();
  if (have_pools) figures.add("pools", medians(contestants, &Contestant::time_pair));

  if (idle_streams == 0) return figures;
  // These end with the process: an older build needs about a minute to detach 5,000 streams.
  const Streams& idle = *new Streams(idle_streams);
  for (Contestant& each : contestants) {
    each.use_once(idle);
    each.stay_home();
  }
  check(cudaDeviceSynchronize());
  figures.add("idle", medians(contestants, &Contestant::time_pair));
  figures.add("idle_new_peak", medians(contestants, &Contestant::time_new_peak));
  return figures;
}
