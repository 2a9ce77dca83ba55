// Times each case on each backend, beside a streaming kernel. Names are
// backend/size/kernel/variant.
#include <benchmark/benchmark.h>

#include <algorithm>
#include <map>

#include "kernels/bench/cases.h"

namespace slimstep::kernels::bench {
namespace {

constexpr int kWarmUps = 2;
constexpr int kTimedRuns = 9;

bool any_failed = false;

std::vector<Shard> llama_layers(int layers, std::int64_t hidden, std::int64_t feed_forward) {
  std::vector<Shard> matrices;
  for (int layer = 0; layer < layers; ++layer) {
    matrices.insert(matrices.end(), 4, Shard::whole(hidden, hidden));
    matrices.insert(matrices.end(), 3, Shard::whole(feed_forward, hidden));
  }
  return matrices;
}

double median(std::vector<double> values) {
  std::sort(values.begin(), values.end());
  return values[values.size() / 2];
}

/// The streaming kernel, on arrays that are far larger than any cache.
Workload& streaming(const Rig& rig) {
  static std::map<bool, Workload> by_device;
  const auto [found, is_new] = by_device.try_emplace(rig.is_gpu, rig);
  Workload& work = found->second;
  if (is_new) {
    const std::int64_t count = std::int64_t{1} << (rig.is_gpu ? 28 : 26);
    float* y = work.floats(count, Use::Rewrite);
    const float* x = work.floats(count, Use::Read);
    work.run = [&rig, y, x, count] { rig.stream(y, x, count); };
  }
  return work;
}

/// The two take turns, so that drift slows both alike and each run finds the cache cold. A warm
/// run is repeated at once.
void measure(benchmark::State& state, const Rig& rig, const Size& size, const Case& which,
             bool is_warm) {
  Workload& stream = streaming(rig);
  Workload work(rig);
  which.plan(work, size);
  for (int run = 0; run < kWarmUps; ++run) rig.seconds(work.run);
  std::vector<double> own;
  std::vector<double> streamed;
  for (auto iteration : state) {  // NOLINT(clang-analyzer-deadcode.DeadStores)
    for (int run = 0; run < kTimedRuns; ++run) {
      streamed.push_back(rig.seconds(stream.run));
      if (is_warm) rig.seconds(work.run);
      own.push_back(rig.seconds(work.run));
    }
    state.SetIterationTime(median(own));
  }
  double elements = 0;
  for (const Shard& shard : size.matrices) elements += static_cast<double>(shard.size());
  const auto bytes = static_cast<double>(work.bytes_moved);
  const double rate = bytes / median(own);
  state.counters = {
      {"bytes", bytes},
      {"GB/s", rate / 1e9},
      {"%stream", 100 * rate * median(streamed) / static_cast<double>(stream.bytes_moved)},
      {"ps/element", median(own) / elements * 1e12}};
}

void add(const Rig& rig, const Size& size, const Case& which, bool is_warm = false) {
  const std::string name = std::string(rig.backend->name) + "/" + size.name + "/" + which.name;
  auto run = [&rig, size, which, is_warm](benchmark::State& state) {
    try {
      measure(state, rig, size, which, is_warm);
    } catch (const std::exception& error) {
      state.SkipWithError(error.what());
      any_failed = true;
    }
  };
  // NOLINTNEXTLINE(clang-analyzer-cplusplus.NewDeleteLeaks)
  benchmark::RegisterBenchmark(name.c_str(), run)
      ->UseManualTime()
      ->Iterations(1)
      ->Unit(benchmark::kMicrosecond);
}

void add_all(const Rig& rig) {
  const std::vector<Case> cases = all_cases();
  for (const Case& which : cases) add(rig, {"cached", {Shard::whole(512, 512)}, 128}, which, true);
  for (const Case& which : cases) add(rig, {"1b-layer", llama_layers(1, 2048, 5461), 512}, which);
  for (const Case& which : cases) {
    if (rig.is_gpu) add(rig, {"7b-layer", llama_layers(1, 4096, 11008), 256}, which);
    if (which.name.ends_with("/fp32/right") || which.name.starts_with("adamw/fp32")) {
      add(rig, {"ten-1b-layers", llama_layers(10, 2048, 5461), 512}, which);
    }
  }
}

std::vector<Rig> all_rigs() {
  std::vector<Rig> rigs = cpu_rigs();
#ifdef SLIMSTEP_CUDA
  for (const Rig& rig : cuda_rigs()) rigs.push_back(rig);
#endif
  return rigs;
}

}  // namespace
}  // namespace slimstep::kernels::bench

int main(int argc, char** argv) {
  benchmark::Initialize(&argc, argv);
  if (benchmark::ReportUnrecognizedArguments(argc, argv)) return 2;
  static const auto rigs = slimstep::kernels::bench::all_rigs();
  for (const auto& rig : rigs) slimstep::kernels::bench::add_all(rig);
  const bool any_ran = benchmark::RunSpecifiedBenchmarks() > 0;
  benchmark::Shutdown();
  return any_ran && !slimstep::kernels::bench::any_failed ? 0 : 1;
}
