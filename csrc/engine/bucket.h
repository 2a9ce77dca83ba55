// The work that several matrices need, gathered so that each kernel runs once for all of them.
#pragma once

#include <functional>

#include "csrc/ops/device.h"
#include "csrc/ops/workspace.h"
#include "csrc/sharding/collectives.h"

namespace slimstep::detail {

class Bucket {
 public:
  /// A bucket holds sharded parameters only, or none. All ranks must fill and run the former alike.
  Bucket(ops::Device device, ops::Workspace& workspace, bool is_sharded = false)
      : device(device), workspace(workspace), is_sharded(is_sharded) {}

  /// Runs what has been gathered if a matrix of this global size would not fit beside it.
  void make_room(std::int64_t elements, std::int64_t workspace_bytes);

  /// Runs the three phases, and empties the bucket.
  void run();

  /// Adds a partial result to one of the lists below, if the bucket is sharded.
  void share(std::vector<Partial>& list, const Layout& layout, float* values, std::int64_t count,
             Ranks over) const {
    if (is_sharded) list.push_back({&layout, workspace.view(values, {count}), over});
  }

  /// The same for a double, or a struct of them.
  template <class Totals>
  void share(std::vector<Partial>& list, const Layout& layout, Totals* totals, Ranks over) const {
    if (!is_sharded) return;
    const at::Tensor words = workspace.view(static_cast<float*>(static_cast<void*>(totals)),
                                            {sizeof(Totals) / sizeof(float)});
    list.push_back({&layout, words.view(at::kDouble), over});
  }

  const ops::Device device;
  ops::Workspace& workspace;
  const bool is_sharded;

  // Reduce: read G.
  std::vector<kernels::GenerateJob> generate;
  std::vector<kernels::ReduceJob> reduce, sketch;
  std::vector<std::function<void()>> products;
  std::vector<kernels::ConjugateJob> conjugate;
  std::vector<Partial> reduce_partials;

  // Moments: small.
  std::vector<kernels::MomentsJob> moments;
  std::vector<kernels::ScalesJob> scales;
  std::vector<kernels::ReduceJob> factor_sums;
  std::vector<kernels::DequantizeJob> int8_norms;
  std::vector<Partial> moments_partials;
  std::vector<kernels::AdafactorJob> adafactor;
  std::vector<Partial> adafactor_partials;
  std::vector<kernels::AdafactorJob> adafactor_rest;  ///< The stages that wait for those sums.

  // Apply: write W.
  std::vector<kernels::UpdateJob> update;
  std::vector<kernels::AdamWJob> adamw;
  std::vector<std::function<void()>> back_products;

 private:
  std::int64_t elements_ = 0;
  std::int64_t workspace_bytes_ = 0;
};

}  // namespace slimstep::detail
