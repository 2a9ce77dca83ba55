// Carries out an optimizer's steps: checks everything, and then feeds the rule's jobs to buckets.
#pragma once

#include <slimstep/optimizer.h>

#include <mutex>
#include <unordered_map>

#include "csrc/engine/accumulation.h"
#include "csrc/engine/backward.h"
#include "csrc/engine/skips.h"

namespace slimstep::detail {

class Engine {
 public:
  static Engine& of(const Optimizer& optimizer) { return *optimizer.engine_; }

  void step(Optimizer& optimizer);

  // A step's three parts. The first keeps the parameters that have a gradient, checks them and
  // readies their state.
  void prepare(Optimizer& optimizer, std::vector<Parameter>& params);
  void update(const std::vector<Parameter>& params);
  void count_skips(const Optimizer& optimizer, const std::vector<Parameter>& params);

  /// Adds the gradient to the parameter's sum of R, if its next step needs no more than that.
  bool accumulate_if_linear(const Parameter& param);

  /// Drops what `accumulate_if_linear` has summed.
  void discard_sums() { accumulated_.clear(); }

  /// Forgets what belongs to the state that a checkpoint has replaced.
  void note_load(double last_grad_norm);

  /// One parameter, at a cost that hardly depends on how many there are.
  [[nodiscard]] std::optional<Parameter> find(const Optimizer& optimizer,
                                              const at::Tensor& tensor) const;

  /// Every parameter in order, with its group's options checked.
  [[nodiscard]] std::vector<Parameter> parameters(const Optimizer& optimizer) const;

  /// The parameter, with state that the kernels can use. Throws unless it has been projected.
  [[nodiscard]] Parameter projected_parameter(const Optimizer& optimizer,
                                              const at::Tensor& tensor) const;

  [[nodiscard]] std::int64_t workspace_bytes() const;

  /// Warns if the optimizer saves no memory, or projects more than it should.
  void review(const Optimizer& optimizer, bool has_bare_tensors) const;

  SkipLedger skips;
  BackwardMode backward;

  // For LibTorch's hooks, which outlive a move of the optimizer.
  Optimizer* owner = nullptr;
  std::mutex hook_mutex;

 private:
  void run(const ops::Device& device, const std::vector<const Parameter*>& params);

  ops::Workspace& fresh_workspace(at::Device device);
  void add_gradient(const Parameter& param, const Accumulated& sum);

  std::unordered_map<at::Device, ops::Workspace> workspaces_;
  std::unordered_map<const void*, std::shared_ptr<Accumulated>> accumulated_;
};

/// The group's checked options, which must be for `method`.
const Settings& checked_settings(const torch::optim::OptimizerOptions& options, Method method);

}  // namespace slimstep::detail
