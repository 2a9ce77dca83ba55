// One small gradient that a step in backward leaves in place until `step()`. It has the step's
// norm, so a loop that measures the gradients gets that, and it shows whether the loop goes on to
// clip. A sharded one is zero, since FSDP2 may add to it unannounced.
#pragma once

#include "csrc/engine/param.h"

namespace slimstep::detail {

class Marker {
 public:
  /// Returns the parameter that got it. The caller must take it back before autograd next adds to
  /// that parameter's gradient, or if that is sharded, give its own part to `watch_shard`.
  std::optional<at::Tensor> leave(const std::vector<Param*>& params, const at::Tensor& norm);
  void watch_shard(const at::Tensor& shard);

  [[nodiscard]] bool is_out() const { return alias_.defined(); }

  /// Whether the loop has clipped, scaled or replaced it. Zeroing it does not count.
  [[nodiscard]] bool was_changed(Params all);

  /// Removes it, or whatever the loop has made of it.
  void take_back(Params all);

  /// Leaves it in place as a gradient, at the start of a pass that may have added to it.
  void abandon_if_sharded();

 private:
  /// Null if the optimizer no longer has it.
  [[nodiscard]] const at::Tensor* holder(Params all) const;

  // Holding the parameter or the gradient itself would stop `Module.to`.
  std::int64_t position_ = 0;
  at::Tensor alias_;  ///< Shares the gradient's memory and version.
  at::Tensor value_;
  std::int64_t readings_ = 0;
  bool is_sharded_ = false;
  at::Tensor shard_;
};

/// Whether it is a marker that nothing has written to, which counts as no gradient.
bool is_marker(const at::Tensor& gradient);

}  // namespace slimstep::detail
