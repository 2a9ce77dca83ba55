// Steps a sharded tensor through the engine, with a thread for each of two ranks.
#pragma once

#include <barrier>
#include <mutex>
#include <thread>

#include "csrc/engine/engine.h"
#include "csrc/formats/weights.h"
#include "tests/cpp/csrc/fixture.h"

namespace slimstep::testing {

/// Hides the warning that an optimizer gives about a NaN, in this thread.
struct Quiet : c10::WarningHandler {
  void process(const c10::Warning& /*warning*/) override {}
  c10::WarningUtils::WarningHandlerGuard guard{this};
};

struct ShardedRun {
  at::Tensor weights;
  std::array<std::int64_t, 2> skipped_updates;
};

inline ShardedRun run_sharded(const detail::Options& options, const at::Tensor& start,
                              const Tensors& gradients, std::int64_t dim) {
  ShardedRun result{start.clone(), {}};
  std::array<at::Tensor, 2> posted;
  at::Tensor stacked;
  std::barrier meeting(2, [&]() noexcept { stacked = at::stack(posted); });
  // The emulator runs one grid at a time, so the ranks take turns between their collectives.
  std::mutex turn;
  auto run_rank = [&](int rank) {
    std::unique_lock lock(turn);
    const Quiet quiet;
    auto exchange = [&](const at::Tensor& values) {
      posted.at(rank) = values;
      lock.unlock();
      meeting.arrive_and_wait();
      lock.lock();
      return stacked;
    };
    detail::Axis axis{
        .group = "pair",
        .dim = dim,
        .size = 2,
        .coordinate = rank,
        .sum = [&](const at::Tensor& values) { values.copy_(exchange(values).sum(0)); },
        .broadcast = [&](const at::Tensor& values) { values.copy_(exchange(values)[0]); },
        .gather =
            [&](const at::Tensor& values) {
              const at::Tensor all = exchange(values);
              return rank == 0 ? std::optional(all) : std::nullopt;
            }};
    const detail::Placement placement(start.sizes(), {axis});
    auto part = [&](const at::Tensor& whole) {
      return detail::block_of(whole.sizes(), {}).part(whole, placement.own);
    };
    const at::Tensor weights = part(start).clone(at::MemoryFormat::Contiguous);
    detail::Engine engine;
    detail::State state;
    detail::Param param = detail::param_of(weights, 0, options, state, &placement);
    for (const at::Tensor& gradient : gradients) {
      param.gradient = part(gradient);
      engine.step({&param, 1});
    }
    result.skipped_updates.at(rank) = engine.skipped_updates({&param, 1});
    part(result.weights).copy_(weights);
  };
  std::thread other(run_rank, 1);
  run_rank(0);
  other.join();
  return result;
}

}  // namespace slimstep::testing
