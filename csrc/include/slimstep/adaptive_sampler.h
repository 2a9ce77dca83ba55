#pragma once

#include <ATen/core/Tensor.h>
#include <torch/serialize/archive.h>

#include <memory>
#include <optional>
#include <vector>

namespace slimstep {
namespace detail {
class BatchEstimator;
}

/// Chooses how many micro-batches each step averages, for any optimizer: enough that the noise in
/// their average is at most `theta` times the true gradient's norm.
///
///     const auto count = sampler.next_count();
///     for (int i = 0; i < count; ++i) {
///       (loss() / count).backward();
///       sampler.observe();
///     }
class AdaptiveSampler {
 public:
  AdaptiveSampler(std::vector<at::Tensor> params, double theta, std::int64_t min_micro_batches = 2,
                  std::int64_t max_micro_batches = 64);

  /// Call it after each micro-batch's backward.
  void observe();

  /// Call it once a step.
  std::int64_t next_count();

  /// The batch size, in micro-batches, past which a larger one is wasted. Nothing until it is
  /// known.
  [[nodiscard]] std::optional<double> critical_count() const;

  /// Between steps. A failed `load` changes nothing.
  void save(torch::serialize::OutputArchive& archive) const;
  void load(torch::serialize::InputArchive& archive);

 private:
  std::shared_ptr<detail::BatchEstimator> test_;
};

// For `torch::save` and `torch::load`.
inline torch::serialize::OutputArchive& operator<<(torch::serialize::OutputArchive& archive,
                                                   const AdaptiveSampler& sampler) {
  sampler.save(archive);
  return archive;
}

inline torch::serialize::InputArchive& operator>>(torch::serialize::InputArchive& archive,
                                                  AdaptiveSampler& sampler) {
  sampler.load(archive);
  return archive;
}

}  // namespace slimstep
