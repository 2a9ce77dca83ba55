// Stepping during backward: counts micro-batches, clips, and frees each gradient once it is used.
// Whoever owns the hooks calls `begin_backward` at a pass's first gradient, and `take` at each.
#pragma once

#include "csrc/engine/backward/graph.h"
#include "csrc/engine/backward/marker.h"
#include "csrc/engine/clipping/norms.h"

namespace slimstep::detail {

class Engine;

class BackwardMode {
 public:
  explicit BackwardMode(Engine& engine) : engine_(engine) {}

  void start(Params all, std::int64_t accumulation_steps, std::optional<double> max_norm,
             bool holds_gradients);

  /// What has been accumulated stays for the next `step()`.
  void stop(Params all);

  /// Identifies the current `start`, so that a handle to an earlier one does nothing. 0 if off.
  [[nodiscard]] std::int64_t ticket() const { return is_on_ ? starts_ : 0; }

  [[nodiscard]] std::int64_t accumulation_steps() const { return accumulation_steps_; }
  void set_accumulation_steps(std::int64_t steps);
  [[nodiscard]] bool holds_gradients() const { return holds_gradients_; }

  /// The most gradient bytes that a compiled graph or FSDP2 has delivered at once.
  [[nodiscard]] std::int64_t delivered_bytes() const { return delivered_bytes_; }

  [[nodiscard]] bool is_in_backward() const { return !pass_.expired(); }

  /// Arranges for `at_end`, which must call `end_backward`, to run when this pass is over. A
  /// trainer that knows where its windows end says so, in place of the count.
  void begin_backward(Params all, std::function<void()> at_end,
                      std::optional<bool> ends_window = {});
  void take(Param& param);

  /// Whether a layer may form the parameter's R without G, and give it to `take_projection`.
  [[nodiscard]] bool wants_projection(const Param& param) const;
  /// `formed_at` is the parameter's step at the forward pass, whose basis R is in.
  void take_projection(const Param& param, const at::Tensor& projected, std::int64_t formed_at);

  /// Returns the parameter that it has left a marker on, if any. The caller must then call
  /// `check_marker` before autograd adds to that parameter's gradient.
  std::optional<at::Tensor> end_backward(Params all);

  /// Takes the marker back, and throws if the loop has clipped it in vain.
  void check_marker(Params all);
  /// For a sharded marker, in place of that call.
  void watch_marker(const at::Tensor& shard) { marker_.watch_shard(shard); }
  [[nodiscard]] bool has_marker() const { return marker_.is_out(); }

  /// The optimizer's `step()`: checks what the loop has done, and ends an unfinished window.
  void step(Params all);

  /// The optimizer's `zero_grad()`. Throws if windows are only ever dropped.
  void drop_window(Params all);

  /// Forgets everything of the steps so far.
  void restart();

  at::Tensor finite_norm;  ///< The last step's that had one: an fp64 scalar, or undefined.

 private:
  /// Ends the step, with whatever gradients are still held. Returns the parameters that it reached.
  std::vector<Param*> finish(Params all);
  std::vector<Param*> take_stepped(Params all);
  void refuse_unsynced_windows(Params all);
  void notice_cleared_gradients(Params all, std::int64_t new_gradients);
  void apply(Params params);
  /// Adds squared norms to the step's, and returns the factor for their gradients, if any.
  at::Tensor clip(const std::vector<at::Tensor>& terms, std::optional<double> max_norm);

  Engine& engine_;
  bool is_on_ = false;
  std::int64_t starts_ = 0;
  std::int64_t accumulation_steps_ = 1;
  std::optional<double> max_norm_;  ///< If set, it takes the place of `max_grad_norm`.
  bool holds_gradients_ = true;
  bool has_clipped_ = false;
  std::int64_t delivered_bytes_ = 0;

  std::int64_t micro_batches_ = 0;
  std::vector<c10::weak_intrusive_ptr<c10::StorageImpl>> held_;  ///< The window's gradients.
  /// These two are of this step so far, and outlast a backward pass that fails. Where each pass
  /// steps, the first is of this pass.
  ska::flat_hash_set<const void*> stepped_;
  NormSum norm_sum_;

  std::int64_t dropped_windows_ = 0, unsynced_windows_ = 0;
  bool loop_calls_step_ = false;
  std::int64_t steps_since_call_ = 0;
  Marker marker_;

  /// Lives in autograd's callback, and so expires even if the pass ends in an exception.
  std::weak_ptr<std::function<void()>> pass_;
  bool is_last_pass_ = false;
  ska::flat_hash_set<const void*> seen_;
};

}  // namespace slimstep::detail
