#include "csrc/engine/skips.h"

#include <ATen/ops/cat.h>
#include <ATen/ops/empty.h>
#include <c10/core/InferenceMode.h>
#include <c10/core/impl/VirtualGuardImpl.h>

namespace slimstep::detail {
namespace {

bool are_cpu_flags_late = false;

/// One bad gradient spoils the norm, and with it every parameter's step.
std::string suspects(const Param& param) {
  const bool is_clipped = param.options->common.max_grad_norm.has_value();
  return param.describe() + (is_clipped ? ", or another that counts in max_grad_norm," : "");
}

}  // namespace

void delay_cpu_flags(bool delay) { are_cpu_flags_late = delay; }

SkipLedger::~SkipLedger() {
  // Freeing pinned memory calls CUDA, which aborts a forked process such as a DataLoader's worker.
  if (getpid() != process_) std::ignore = mailboxes_.release();
}

void SkipLedger::record(const std::vector<Param*>& params, const at::Tensor& flags) {
  Recorded& recorded = recorded_[flags.device()];
  for (const Param* param : params) {
    recorded.entries.push_back({param->position, param->state->key, param->layout.global_matrices});
  }
  recorded.flags.push_back(flags);
}

void SkipLedger::Mailbox::receive(const at::Tensor& sent) {
  const at::Device device = sent.device();
  if (!flags.defined() || flags.numel() < sent.numel()) {
    const c10::InferenceMode later_steps_write_it(false);
    flags = at::empty(sent.sizes(), at::dtype(at::kFloat).pinned_memory(!device.is_cpu()));
  }
  flags.narrow(0, 0, sent.numel()).copy_(sent, /*non_blocking=*/true);
  if (device.is_cpu()) return;
  if (!arrival) arrival.emplace(device.type());
  arrival->record(c10::impl::VirtualGuardImpl(device.type()).getStream(device));
}

void SkipLedger::end_step(Params all) {
  for (auto& [device, mailbox] : *mailboxes_) {
    // This step's kernels are queued already, so the GPU does not idle while the host waits.
    if (mailbox.arrival) mailbox.arrival->synchronize();
    count(all, std::exchange(mailbox.entries, {}), mailbox.flags);
  }
  for (auto& [device, recorded] : std::exchange(recorded_, {})) {
    const at::Tensor flags =
        recorded.flags.size() == 1 ? recorded.flags[0] : at::cat(recorded.flags);
    if (device.is_cpu() && !are_cpu_flags_late) {
      count(all, recorded.entries, flags);
    } else {
      Mailbox& mailbox = (*mailboxes_)[device];
      mailbox.receive(flags);
      mailbox.entries = std::move(recorded.entries);
    }
  }
}

void SkipLedger::settle(Params all) {
  while (!is_settled()) end_step(all);
}

bool SkipLedger::is_settled() const {
  return recorded_.empty() &&
         std::all_of(mailboxes_->begin(), mailboxes_->end(),
                     [](const auto& mailbox) { return mailbox.second.entries.empty(); });
}

void SkipLedger::clear() {
  recorded_.clear();
  for (auto& [device, mailbox] : *mailboxes_) mailbox.entries.clear();
}

void SkipLedger::count(Params all, const std::vector<Entry>& entries, const at::Tensor& flags) {
  if (entries.empty()) return;
  const float* flag = flags.data_ptr<float>();
  for (const Entry& entry : entries) {
    const bool skipped = std::any_of(flag, flag + entry.matrices, [](float x) { return x != 0; });
    flag += entry.matrices;
    // It is where it was, unless parameters have been removed or regrouped since.
    for (std::size_t offset = 0; offset < all.size(); ++offset) {
      const Param& param = all[(entry.position + offset) % all.size()];
      State* state = param.state;
      if (state->key != entry.key) continue;
      state->skipped += skipped ? 1 : 0;
      state->consecutive_skips = skipped ? state->consecutive_skips + 1 : 0;
      if (skipped && !std::exchange(has_warned_, true)) {
        TORCH_WARN(suspects(param),
                   " had a non-finite gradient, so that part of the update was skipped. Later ones "
                   "are counted in skipped_updates, without a warning.");
      }
      break;
    }
  }
}

void check_skip_limit(const Param& param) {
  const std::optional<std::int64_t>& limit = param.options->common.max_consecutive_skips;
  TORCH_CHECK(!limit || param.state->consecutive_skips < *limit, suspects(param),
              " has had a non-finite gradient for ", param.state->consecutive_skips,
              " steps in a row, which is max_consecutive_skips. The weights and the optimizer's "
              "state are intact. Lower the learning rate, or check the data and the loss.");
}

}  // namespace slimstep::detail
