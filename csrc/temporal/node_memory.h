// Each node's memory and latest mail, which a group's trainers read and write in one fixed order.
#pragma once

#include <ATen/core/Tensor.h>

#include "csrc/temporal/shared_block.h"

namespace slimstep::temporal {

/// A copy of some nodes' entries.
struct Snapshot {
  at::Tensor memories;
  at::Tensor mails;  ///< The other end's half. A mail's own half is always the node's memory.
  at::Tensor memory_times, mail_times;  ///< fp64
  at::Tensor mail_events;               ///< -1 for no mail.
};

/// Batches are numbered from 0, and each is cut into `parts`. All of a batch's parts read, then
/// they write in order, and only then does the next batch read. A call waits for its turn.
class NodeMemory {
 public:
  /// Member `member` of the group has part `member % parts`. `path` is as for SharedBlock.
  NodeMemory(std::int64_t nodes, std::int64_t width, int parts, int members, int member,
             const std::string& path);

  static std::int64_t bytes_per_node(std::int64_t width);

  [[nodiscard]] Snapshot read(std::int64_t batch, const at::Tensor& nodes) const;

  /// Leaves each node what its last event gives it. `states` and `mail_times` have a row for each
  /// of `nodes`, and `ends` (2 × events) gives the sources and destinations by their place there.
  void write(std::int64_t batch, const at::Tensor& nodes, const at::Tensor& states,
             const at::Tensor& mail_times, const at::Tensor& ends, const at::Tensor& times,
             std::int64_t first_event) const;

  /// In place of `write`, for the last batch of a pass.
  void clear(std::int64_t batch) const;

  [[nodiscard]] const SharedBlock& block() const { return block_; }

 private:
  struct Entry;

  [[nodiscard]] Entry& entry(std::int64_t node) const;
  void wait_to_write(std::int64_t batch) const;

  std::int64_t nodes_, width_;
  std::int64_t parts_, part_;
  SharedBlock block_;
};

}  // namespace slimstep::temporal
