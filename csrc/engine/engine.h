// Carries out an optimizer's steps: checks everything, and then feeds the rule's jobs to buckets.
#pragma once

#include <unordered_map>

#include "csrc/engine/backward/mode.h"
#include "csrc/engine/rule.h"
#include "csrc/engine/skips.h"

namespace slimstep::detail {

class Engine {
 public:
  void step(Params all);

  // A step's three parts. The first checks the parameters that have a gradient, readies their
  // state and returns them.
  std::vector<Param*> prepare(Params params);
  void update(const std::vector<Param*>& params);
  void count_skips(Params all, const std::vector<Param*>& stepped);

  /// Adds the gradient to the parameter's sum of R, if its next step needs no more than that.
  bool accumulate_if_linear(const Param& param);

  /// Drops what `accumulate_if_linear` has summed.
  void discard_sums() { accumulated_.clear(); }

  /// Forgets what belongs to the state that a checkpoint has replaced.
  void note_load(double last_grad_norm);

  /// It waits for a GPU's counts.
  std::int64_t skipped_updates(Params all);

  [[nodiscard]] std::int64_t workspace_bytes() const;

  SkipLedger skips;
  BackwardMode backward{*this};

 private:
  void run(const ops::Device& device, const std::vector<Param*>& params);

  ops::Workspace& fresh_workspace(at::Device device);
  void add_gradient(const Param& param, const Accumulated& sum);

  std::unordered_map<at::Device, ops::Workspace> workspaces_;
  std::unordered_map<const void*, std::shared_ptr<Accumulated>> accumulated_;
};

/// Warns if the optimizer saves no memory, or projects more than it should.
void review(Params all, bool has_bare_tensors);

}  // namespace slimstep::detail
