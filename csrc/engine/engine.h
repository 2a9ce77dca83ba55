// Carries out an optimizer's steps: checks everything, and then feeds the rule's jobs to buckets.
#pragma once

#include <unordered_map>

#include "csrc/engine/backward/mode.h"
#include "csrc/engine/rule.h"
#include "csrc/engine/skips.h"

namespace slimstep::detail {

/// Says how much a step's gradients are scaled.
struct Clipper {
  /// From the terms of `Norms`, an fp32 scalar, or nothing for 1. Null measures nothing.
  std::function<at::Tensor(const std::vector<at::Tensor>&)> factor;
  /// If not, each parameter has a term of its own, and the factor is never NaN.
  bool is_exact = true;
};

class Engine {
 public:
  void step(Params all);

  // A step's three parts. The first checks the parameters that have a gradient, readies their
  // state and returns them.
  std::vector<Param*> prepare(Params params);
  void update(const std::vector<Param*>& params, const Clipper& clipper);
  void count_skips(Params all, const std::vector<Param*>& stepped);

  /// Whether the parameter's next step needs no more of its gradients than the sum of R.
  [[nodiscard]] bool takes_projection(const Param& param) const;

  /// Adds the gradient to the parameter's sum of R, if its next step needs no more than that.
  /// With `holds_nothing`, a due renewal uses this gradient alone, and the norm is that of R.
  bool accumulate_if_linear(Param& param, bool holds_nothing);

  /// Adds an R that was formed without G.
  void add_projection(const Param& param, const at::Tensor& projected);

  /// Drops the sums of R, and returns whether there were any.
  bool discard_sums() { return !std::exchange(accumulated_, {}).empty(); }

  /// Forgets what belongs to the state that a checkpoint has replaced.
  void note_load(double last_grad_norm);

  /// It waits for a GPU's counts.
  std::int64_t skipped_updates(Params all);

  [[nodiscard]] std::int64_t workspace_bytes() const;

  /// It waits for a GPU.
  [[nodiscard]] std::optional<double> last_grad_norm() const {
    return grad_norm.defined() ? std::optional(grad_norm.item<double>()) : std::nullopt;
  }

  SkipLedger skips;
  BackwardMode backward{*this};
  at::Tensor grad_norm;  ///< Of the last step that measured it: an fp64 scalar, or undefined.
  /// Sums a squared norm, in place, with those of other ranks' optimizers. It may be null.
  std::function<void(const at::Tensor&)> sum_with_others;

 private:
  /// Parameters of one device that are all sharded, or none, with a flag for each matrix.
  struct Batch {
    std::vector<Param*> params;
    at::Tensor flags, factor;
  };
  enum class Phase : std::uint8_t { Measuring, Stepping };

  at::Tensor zero_flags(std::int64_t count, at::Device device);
  std::vector<Batch> batches_of(const std::vector<Param*>& params);
  Clipper exact_clipper(double max_norm, at::Device device);
  void run(const Batch& batch, Phase phase);
  void record_skips(const Batch& batch);

  ops::Workspace& fresh_workspace(at::Device device);
  const Accumulated& sum_of(const Param& param, bool with_outside);
  void add_gradient(const Param& param, const Accumulated& sum);

  std::unordered_map<at::Device, ops::Workspace> workspaces_;
  /// In backward, one launch clears the flags of many parameters.
  struct SpareFlags {
    at::Tensor all;
    std::int64_t used = 0;
  };
  std::unordered_map<at::Device, SpareFlags> spare_flags_;
  std::unordered_map<const void*, std::shared_ptr<Accumulated>> accumulated_;
};

/// Warns if the optimizer saves no memory, or projects more than it should.
void review(Params all, bool has_bare_tensors);

}  // namespace slimstep::detail
