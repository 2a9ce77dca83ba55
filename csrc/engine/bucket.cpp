#include "csrc/engine/bucket.h"

namespace slimstep::detail {

void Bucket::sum(int stage, const Layout& layout, Ranks over, float* values, std::int64_t count) {
  if (!is_sharded) return;
  stages_.at(stage).sums.push_back(layout.partial(workspace.view(values, {count}), over));
}

void Bucket::make_room(std::int64_t elements, std::int64_t workspace_bytes) {
  const bool too_long = !is_sharded && elements_ + elements > device.backend->bucket_elements;
  if (too_long || workspace_bytes_ + workspace_bytes > kMostWorkspace) run();
  elements_ += elements;
  workspace_bytes_ += workspace_bytes;
}

void Bucket::run() {
  for (Stage& stage : stages_) {
    for (const auto& batch : stage.batches) batch->drain(device);
    for (const auto& work : std::exchange(stage.calls, {})) work();
    sum_over_ranks(std::exchange(stage.sums, {}));
  }
  workspace.reset();
  elements_ = workspace_bytes_ = 0;
}

}  // namespace slimstep::detail
