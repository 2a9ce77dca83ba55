// The work that several matrices need, gathered so that each kernel runs once for all of them.
#pragma once

#include <functional>

#include "csrc/engine/layout.h"
#include "csrc/ops/device.h"
#include "csrc/ops/workspace.h"

namespace slimstep::detail {

/// Stages run in order. Each runs its kernels in any order, then its calls, and then its sums.
class Bucket {
 public:
  static constexpr int kLastStage = 7;

  /// A bucket holds sharded parameters only, or none. All ranks must fill and run the former alike.
  Bucket(ops::Device device, ops::Workspace& workspace, bool is_sharded = false)
      : device(device), workspace(workspace), is_sharded(is_sharded) {}

  template <class Job>
  void add(int stage, kernels::Kernel<Job> kernels::Backend::*kernel,
           const std::type_identity_t<Job>& job) {
    auto& batches = stages_.at(stage).batches;
    for (const auto& batch : batches) {
      if (batch->kind != &BatchOf<Job>::tag) continue;
      auto& same_kind = static_cast<BatchOf<Job>&>(*batch);
      if (same_kind.kernel == kernel) return same_kind.jobs.push_back(job);
    }
    batches.push_back(std::make_unique<BatchOf<Job>>(kernel));
    add(stage, kernel, job);
  }

  /// For work that is no kernel of ours, such as a dense product.
  void call(int stage, std::function<void()> work) {
    stages_.at(stage).calls.push_back(std::move(work));
  }

  /// Sums floats over some of a sharded parameter's ranks. It does nothing for any other.
  void sum(int stage, const Layout& layout, Ranks over, float* values, std::int64_t count);

  /// The same for a double, or a struct of them.
  template <class Totals>
  void sum(int stage, const Layout& layout, Ranks over, Totals* totals) {
    if (!is_sharded) return;
    constexpr std::int64_t kBytes = sizeof(Totals);
    const at::Tensor values = workspace.view(totals, {kBytes / 8}, at::kDouble);
    stages_.at(stage).sums.push_back(layout.partial(values, over));
  }

  /// Runs what has been gathered if a matrix of this global size would not fit beside it.
  void make_room(std::int64_t elements, std::int64_t workspace_bytes);

  /// Runs the stages, and empties the bucket.
  void run();

  /// What a bucket's matrices may take together.
  static constexpr std::int64_t kMostWorkspace = std::int64_t{256} << 20;

  const ops::Device device;
  ops::Workspace& workspace;
  const bool is_sharded;

 private:
  struct Batch {
    explicit Batch(const void* kind) : kind(kind) {}
    virtual ~Batch() = default;
    virtual void drain(const ops::Device& on) = 0;
    const void* kind;
  };

  template <class Job>
  struct BatchOf : Batch {
    explicit BatchOf(kernels::Kernel<Job> kernels::Backend::*kernel)
        : Batch(&tag), kernel(kernel) {}
    void drain(const ops::Device& on) override {
      on.run<Job>(kernel, jobs);
      jobs.clear();
    }
    static inline char tag = 0;  ///< Its address tells the kinds apart, faster than a dynamic cast.
    kernels::Kernel<Job> kernels::Backend::*kernel;
    std::vector<Job> jobs;
  };

  struct Stage {
    std::vector<std::unique_ptr<Batch>> batches;
    std::vector<std::function<void()>> calls;
    std::vector<Partial> sums;
  };

  std::array<Stage, kLastStage + 1> stages_;
  std::int64_t elements_ = 0;
  std::int64_t workspace_bytes_ = 0;
};

}  // namespace slimstep::detail
