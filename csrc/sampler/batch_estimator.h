// The norm test (Byrd et al. 2012) behind AdaptiveSampler. docs/scs.md has the estimates.
#pragma once

#include <ATen/core/Tensor.h>

#include <mutex>

namespace slimstep::detail {

class BatchEstimator {
 public:
  struct State {
    std::int64_t version = 1;
    std::int64_t count = 0;
    double signal = 0, noise = 0;  ///< Moving averages. Both start at zero, so their ratio is true.
  };

  BatchEstimator(std::vector<at::Tensor> params, double theta, std::int64_t least,
                 std::int64_t most);

  /// Takes one parameter's gradient of one micro-batch, before it is accumulated.
  void add(const at::Tensor& gradient);

  /// Ends a micro-batch. `sum_over_ranks` is an all-reduce in place, and null in a single process.
  void observe(const std::function<void(const at::Tensor&)>& sum_over_ranks = nullptr);

  std::int64_t next_count();

  [[nodiscard]] std::optional<double> critical_count() const;
  /// With the micro-batches observed so far taken as a whole step.
  [[nodiscard]] State state() const;
  void load(const State& state);

  const std::vector<at::Tensor> params;

 private:
  void restart_step();

  const double theta_;
  const std::int64_t least_, most_;
  State state_;

  std::mutex mutex_;  ///< Autograd has a thread for each device.
  at::Tensor squared_norms_;
  at::Tensor sums_;  ///< Over the ranks: of `squared_norms_`, of ‖.grad‖², and of 1.
  bool is_averaged_ = false;
  std::int64_t observed_ = 0;
};

}  // namespace slimstep::detail
