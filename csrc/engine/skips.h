// Counts the steps that met a gradient that was not finite.
//
// A CPU's flags count when their step ends. A GPU's count when the next step ends, and never sooner
// because they happen to have arrived: replicas must reach the limit at the same step.
#pragma once

#include <c10/core/Event.h>
#include <unistd.h>

#include <unordered_map>

#include "csrc/engine/param.h"

namespace slimstep::detail {

class SkipLedger {
 public:
  SkipLedger() = default;
  SkipLedger(const SkipLedger&) = delete;
  SkipLedger& operator=(const SkipLedger&) = delete;
  ~SkipLedger();

  /// Takes flags of the current step: one float for each matrix of each parameter, in order.
  void record(const std::vector<Param*>& params, const at::Tensor& flags);

  /// Counts the flags that are due, and starts to copy a GPU's to the host.
  void end_step(Params all);

  /// Counts all flags, and waits for those that have not arrived.
  void settle(Params all);

  [[nodiscard]] bool is_settled() const;

  /// Forgets flags that belong to state which has been replaced.
  void clear();

 private:
  /// Not the tensor: `Module.to` and `swap_tensors` refuse one that anything else holds.
  struct Entry {
    std::int64_t position, key, matrices;
  };
  struct Recorded {
    std::vector<Entry> entries;
    std::vector<at::Tensor> flags;
  };
  /// Where a device's flags arrive. It serves every step.
  struct Mailbox {
    std::vector<Entry> entries;
    at::Tensor flags;
    std::optional<c10::Event> arrival;

    void receive(const at::Tensor& sent);
  };
  using Mailboxes = std::unordered_map<at::Device, Mailbox>;

  void count(Params all, const std::vector<Entry>& entries, const at::Tensor& flags);

  std::unordered_map<at::Device, Recorded> recorded_;
  std::unique_ptr<Mailboxes> mailboxes_ = std::make_unique<Mailboxes>();
  pid_t process_ = getpid();
  bool has_warned_ = false;
};

/// For tests: a CPU's flags take a GPU's way, and count one step late.
void delay_cpu_flags(bool delay);

/// Throws if the parameter has been skipped `max_consecutive_skips` times in a row.
void check_skip_limit(const Param& param);

}  // namespace slimstep::detail
