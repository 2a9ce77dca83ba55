// Sharded steps on every backend, with a thread for each rank.
#include <barrier>
#include <mutex>
#include <thread>

#include "csrc/sharding/placement.h"
#include "tests/cpp/csrc/fixture.h"

namespace slimstep::testing {
namespace {

/// Hides the warning that each optimizer here gives about its NaN, in this thread.
struct Quiet : c10::WarningHandler {
  void process(const c10::Warning& /*warning*/) override {}
  c10::WarningUtils::WarningHandlerGuard guard{this};
};

/// The weights after some steps, with the tensor cut in two at `cut` along `dim`.
at::Tensor sharded_weights(const Recipe& recipe, const at::Tensor& start, const Tensors& gradients,
                           std::int64_t dim, std::int64_t cut) {
  at::Tensor result = start.clone();
  std::array<at::Tensor, 2> posted;
  std::barrier meeting(2, [&]() noexcept { posted[1].copy_(posted[0].add_(posted[1])); });
  // The emulator runs one grid at a time, so the ranks take turns between their collectives.
  std::mutex turn;
  auto run_rank = [&](int rank) {
    std::unique_lock lock(turn);
    const Quiet quiet;
    auto part = [&](const at::Tensor& whole) {
      return rank == 0 ? whole.slice(dim, 0, cut) : whole.slice(dim, cut);
    };
    auto sum = [&](const at::Tensor& values) {
      posted.at(rank) = values;
      lock.unlock();
      meeting.arrive_and_wait();
      lock.lock();
    };
    const at::Tensor param = part(start).clone(at::MemoryFormat::Contiguous).requires_grad_();
    at::DimVector offsets(start.dim(), 0);
    offsets[dim] = rank * cut;
    detail::attach_placement(
        param, {at::DimVector(start.sizes()), offsets, {{"pair", dim, 2, rank, sum}}});
    const auto optimizer = recipe.build({param});
    for (const at::Tensor& gradient : gradients) {
      param.mutable_grad() = part(gradient);
      optimizer->step();
    }
    EXPECT_EQ(optimizer->skipped_updates(), 1);
    part(result).copy_(param.detach());
  };
  std::thread other(run_rank, 1);
  run_rank(0);
  other.join();
  return result;
}

TEST_P(OptimizerTest, shards_take_the_steps_of_the_whole_and_skip_together) {
  const Quiet quiet;
  for (const Recipe& recipe : all_recipes()) {
    if (recipe.name.ends_with("8bit")) continue;
    for (const at::DimVector& sizes : {at::DimVector{30, 18}, {18, 30}}) {
      const at::Tensor start = noise(sizes, 0).mul(0.02).to(on_target());
      Tensors gradients;
      for (int step = 1; step <= 5; ++step) {
        gradients.push_back(noise(sizes, step).mul(step).to(on_target()));
      }
      gradients[2][0][0].fill_(NAN);
      const at::Tensor whole = start.clone().requires_grad_();
      const auto optimizer = recipe.build({whole});
      for (const at::Tensor& gradient : gradients) {
        whole.mutable_grad() = gradient;
        optimizer->step();
      }
      for (const auto& [dim, cut] : {std::pair{0, 7}, {1, 7}, {0, 0}, {1, sizes[1]}}) {
        const at::Tensor sharded = sharded_weights(recipe, start, gradients, dim, cut);
        EXPECT_LT(change_error(sharded, whole, start), 1e-4)
            << recipe.name << " cut at " << cut << " along " << dim;
      }
    }
  }
}

}  // namespace
}  // namespace slimstep::testing
