// The two things that the engine is open to: update rules, and the formats of weights.
// docs/internals.md, "Adding a method", walks through a rule.
#pragma once

#include "csrc/engine/bucket.h"
#include "csrc/engine/options.h"
#include "csrc/engine/storage.h"

namespace slimstep::detail {

class Rule {
 public:
  /// Checkpoints store `id`, so it never changes.
  Rule(std::int64_t id, const char* name) : id(id), name(name) {}
  virtual ~Rule() = default;

  /// Adds `lr` and the rule's own options. The engine adds those that it reads itself.
  virtual void list_options(Options& options, OptionList& list) const = 0;
  virtual void list_slots(const Param& param, Slots& slots) const = 0;

  /// Puts one matrix's step into the bucket. `state->step` counts this step already.
  virtual void plan(const Matrix& matrix, Bucket& bucket) const = 0;

  /// Throws if options that are each allowed contradict one another.
  virtual void check_together(const Options& /*options*/) const {}
  /// Throws for options that a checkpoint may hold, but that a step cannot obey.
  virtual void check_for_step(const Options& /*options*/, bool /*is_first*/) const {}
  virtual void repair_loaded(Options& /*options*/) const {}
  /// Whether it can step a tensor of more than two dimensions that is sharded along a later one.
  [[nodiscard]] virtual bool follows_cut(const Param& /*param*/, std::int64_t /*dim*/) const {
    return true;
  }

  /// Work that may allocate, wait or fail, such as a renewal. It runs before any weight changes.
  virtual void prepare(const Param& /*param*/) const {}
  /// For a parameter on the meta device, calls the collectives of the costliest `prepare`, and
  /// returns the bytes that it would allocate.
  [[nodiscard]] virtual std::int64_t rehearse_prepare(const Param& /*param*/) const { return 0; }
  /// At least the workspace that one matrix takes, and the same on every shard. It cuts buckets.
  [[nodiscard]] virtual std::int64_t most_scratch(const Param& /*param*/) const { return 0; }

  /// Clipping needs ‖G‖ before any step. A rule whose step begins with a pass over G can give it
  /// from there: `plan_measuring` then fills the parameter's `measured`, for `plan` to go on from.
  [[nodiscard]] virtual bool measures_gradient(const Param& /*param*/) const { return false; }
  virtual void plan_measuring(const Matrix& /*matrix*/, Bucket& /*bucket*/) const {}

  /// Turns a copy of the options into those of a step on one of a window's micro-batches. This is
  /// the square-root rule for smaller batches, with the same decay over the window.
  virtual void split_step(const Param& /*param*/, std::int64_t passes, Options& options) const {
    options.common.lr /= std::sqrt(passes);
    options.common.weight_decay /= std::sqrt(passes);
  }

  /// Whether its steps need only `Accumulated`, apart from those that `needs_gradient`.
  [[nodiscard]] virtual bool is_linear(const Param& /*param*/) const { return false; }
  [[nodiscard]] virtual bool needs_gradient(const Param& /*param*/) const { return true; }
  virtual void accumulate(const Matrix& /*matrix*/, const Accumulated& /*sum*/,
                          Bucket& /*bucket*/) const {}

  const std::int64_t id;
  const char* const name;
  bool takes_torch_state = false;  ///< That of torch's optimizer of the same rule.
  bool reads_once =
      false;  ///< G and W pass through the cache once, so a bucket need not fit there.
  bool decays_on_device = false;  ///< If so, the rule calls the format's `plan_decay` itself.
};

class WeightFormat {
 public:
  virtual ~WeightFormat() = default;

  /// The tensor that the kernels write.
  [[nodiscard]] virtual const at::Tensor& memory(const at::Tensor& weights) const = 0;
  [[nodiscard]] virtual kernels::Weights operand(const Matrix& matrix,
                                                 std::int64_t first_row) const = 0;

  /// Writes a squared norm for each of the shard's rows, and `extra_norms` more after all rows.
  virtual void plan_norms(const Matrix& matrix, const kernels::Shard& shard, float* norms,
                          int stage, Bucket& bucket) const = 0;
  [[nodiscard]] virtual std::int64_t extra_norms(const Param& /*param*/) const { return 0; }

  /// Whether it has runs that start afresh in each row, which the state's must keep in step with.
  [[nodiscard]] virtual bool has_runs() const { return false; }
  virtual void prepare(const Param& /*param*/) const {}

  /// Decays what the kernels do not see: by `on_device` if given, and else by lr·weight_decay.
  virtual void plan_decay(const Matrix& /*matrix*/, kernels::StepScalars* /*on_device*/,
                          Bucket& /*bucket*/) const {}
};

}  // namespace slimstep::detail
