#include "csrc/engine/backward/mode.h"

#include <c10/util/ScopeExit.h>

#include "csrc/engine/engine.h"

namespace slimstep::detail {
namespace {

constexpr std::int64_t kMostDroppedWindows = 20;
constexpr std::int64_t kMostUnsyncedWindows = 3;

/// They run after a tensor's own hooks.
void refuse_reducers(Params all) {
  for (const Param& param : all) {
    TORCH_CHECK(!has_reducer(param.leaf),
                "step_in_backward cannot run under DistributedDataParallel (DDP) or a wrapper like "
                "it: the gradient of ",
                param.describe(),
                " would be used before it is averaged. "
                "Leave step_in_backward out, and call step() after backward.");
  }
}

std::vector<c10::weak_intrusive_ptr<c10::StorageImpl>> gradient_memory(Params all) {
  std::vector<c10::weak_intrusive_ptr<c10::StorageImpl>> memory;
  for (const Param& param : all) {
    const at::Tensor& gradient = param.leaf.grad();
    if (!gradient.defined() || !gradient.has_storage()) continue;
    memory.push_back(gradient.storage().getWeakStorageImpl());
  }
  return memory;
}

void refuse_whole_model_graph(Params all, const Delivery& delivery) {
  if (!delivery.is_compiled) return;
  std::int64_t total = 0;
  std::int64_t largest = 0;
  for (const Param& param : all) {
    const std::int64_t bytes = param.leaf.numel() * param.leaf.element_size();
    total += bytes;
    largest = std::max(largest, bytes);
  }
  TORCH_CHECK(
      4 * delivery.bytes <= 3 * total || delivery.bytes <= 2 * largest,
      "step_in_backward saves no memory where one compiled graph returns the gradients of ",
      100 * delivery.bytes / total,
      "% of the weights at once, as under torch.compile(model). Compile smaller parts, as in "
      "`for layer in model.layers: layer.compile()`, or leave step_in_backward out.");
}

}  // namespace

void BackwardMode::start(Params all, std::int64_t accumulation_steps,
                         std::optional<double> max_norm, bool holds_gradients) {
  TORCH_CHECK_VALUE(max_norm.value_or(1) > 0,
                    "approx_max_grad_norm must be None or a number above 0, but it is ",
                    max_norm.value_or(1));
  refuse_reducers(all);
  set_accumulation_steps(accumulation_steps);
  marker_.take_back(all);
  max_norm_ = max_norm;
  holds_gradients_ = holds_gradients;
  is_on_ = true;
  loop_calls_step_ = false;
  steps_since_call_ = dropped_windows_ = unsynced_windows_ = delivered_bytes_ = 0;
  ++starts_;
}

void BackwardMode::stop(Params all) {
  is_on_ = false;
  marker_.take_back(all);
  restart();
}

void BackwardMode::set_accumulation_steps(std::int64_t steps) {
  TORCH_CHECK_VALUE(steps >= 1, "accumulation_steps must be an integer, at least 1, but it is ",
                    steps);
  accumulation_steps_ = steps;
}

void BackwardMode::restart() {
  micro_batches_ = 0;
  held_.clear();
  stepped_.clear();
  norm_sum_ = {};
  pass_.reset();
}

void BackwardMode::drop_window(Params all) {
  const bool loses_gradients = engine_.discard_sums() || holds_gradients_;
  held_.clear();
  pass_.reset();
  const std::int64_t dropped = std::exchange(micro_batches_, 0);
  if (stepped_.empty()) restart();
  check_marker(all);
  if (dropped == 0 || !loses_gradients || ++dropped_windows_ < kMostDroppedWindows) return;
  dropped_windows_ = 0;
  TORCH_CHECK(false, "nothing is training: ", kMostDroppedWindows,
              " times in a row, zero_grad() has dropped the gradients after ", dropped,
              " of the accumulation_steps=", accumulation_steps_,
              " backward passes of a step. Call zero_grad() only between steps, or lower "
              "accumulation_steps.");
}

/// The model's `zero_grad()` tells the optimizer nothing, and does not reach GaLore's sums.
void BackwardMode::notice_cleared_gradients(Params all, std::int64_t new_gradients) {
  const auto is_freed = [](const auto& memory) { return memory.expired(); };
  if (held_.empty() || !std::all_of(held_.begin(), held_.end(), is_freed)) return;
  // `Module.to` frees them too, but leaves copies.
  if (std::ssize(gradient_memory(all)) <= new_gradients) drop_window(all);
}

void BackwardMode::check_marker(Params all) {
  const bool was_clipped = !has_clipped_ && marker_.was_changed(all);
  marker_.take_back(all);
  TORCH_CHECK(!was_clipped,
              "the loop clips or changes gradients after backward, as clip_grad_norm_ does, but "
              "step_in_backward has used them by then. Pass approx_max_grad_norm to "
              "step_in_backward, or inf if the loop only measures the norm. Weights have already "
              "changed by one step that was not clipped.");
}

void BackwardMode::begin_backward(Params all, std::function<void()> at_end,
                                  std::optional<bool> ends_window) {
  refuse_reducers(all);
  max_grad_norm_of(all);
  const Delivery delivery = largest_delivery(all);
  refuse_whole_model_graph(all, delivery);
  delivered_bytes_ = std::max(delivered_bytes_, delivery.bytes);
  marker_.abandon_if_sharded();
  check_marker(all);
  notice_cleared_gradients(all, /*new_gradients=*/1);
  const auto action = std::make_shared<std::function<void()>>(std::move(at_end));
  run_after_outermost_backward(action);
  pass_ = action;
  is_last_pass_ = ends_window.value_or(micro_batches_ + 1 >= accumulation_steps_);
  seen_.clear();
}

void BackwardMode::take(Param& param) {
  TORCH_CHECK(seen_.insert(param.id()).second, param.describe(),
              " got a gradient twice in one backward pass, which reentrant checkpointing does to a "
              "weight that is shared between segments. step_in_backward cannot tell when such a "
              "gradient is complete",
              is_last_pass_ ? ", and weights have already changed by a part of it" : "",
              ". Pass use_reentrant=False to checkpoint, or leave step_in_backward out.");
  if (!param.gradient.defined()) return;
  if (param.layout.placement != nullptr) {
    // FSDP2 gives a whole layer's in one block.
    const auto bytes = static_cast<std::int64_t>(param.gradient.storage().nbytes());
    delivered_bytes_ = std::max(delivered_bytes_, bytes);
  }
  // A pass that failed has stepped this one already, and this pass completes that step.
  if (stepped_.count(param.id()) != 0) return param.leaf.mutable_grad().reset();
  const bool may_sum = !holds_gradients_ || !is_last_pass_;
  if (may_sum && engine_.accumulate_if_linear(param, !holds_gradients_)) {
    param.leaf.mutable_grad().reset();
  } else if (is_last_pass_ || !holds_gradients_) {
    apply({&param, 1});
  }
}

bool BackwardMode::wants_projection(const Param& param) const {
  return is_on_ && !holds_gradients_ && param.layout.placement == nullptr &&
         engine_.takes_projection(param);
}

void BackwardMode::take_projection(const Param& param, const at::Tensor& projected,
                                   std::int64_t formed_at) {
  TORCH_CHECK(wants_projection(param) && param.state->step == formed_at,
              "the optimizer has stepped ", param.describe(),
              " or loaded its state since the forward pass, so this backward pass is out of date");
  engine_.add_projection(param, projected);
}

std::optional<at::Tensor> BackwardMode::end_backward(Params all) {
  if (!is_in_backward()) return std::nullopt;
  pass_.reset();
  ++micro_batches_;
  if (!is_last_pass_) {
    held_ = gradient_memory(all);
    if (!holds_gradients_) engine_.count_skips(all, take_stepped(all));
    return std::nullopt;
  }
  const std::vector<Param*> params = finish(all);
  // A loop that leaves step() out gets one marker only.
  if (params.empty() || ++steps_since_call_ > 1) return std::nullopt;
  return marker_.leave(params, engine_.grad_norm);
}

void BackwardMode::step(Params all) {
  // The first call proves nothing: a loop without step() may end its last window with one.
  const bool is_between_calls = std::exchange(loop_calls_step_, true);
  const std::int64_t steps = std::exchange(steps_since_call_, 0);
  check_marker(all);
  TORCH_CHECK(!is_between_calls || steps < 2, "step_in_backward took ", steps,
              " steps since the last step(), one for each accumulation_steps=", accumulation_steps_,
              " backward passes. If the loop accumulates, set accumulation_steps to its number of "
              "passes. If another loss passes through these parameters, as in a GAN, turn their "
              "requires_grad off for it. Weights have already changed by those steps.");
  notice_cleared_gradients(all, /*new_gradients=*/0);
  refuse_unsynced_windows(all);
  finish(all);
}

/// FSDP2 keeps the gradients of passes that do not sync, so each window looks like one micro-batch.
void BackwardMode::refuse_unsynced_windows(Params all) {
  const bool is_sharded = !all.empty() && all.front().layout.placement != nullptr;
  const bool is_suspect = is_sharded && !holds_gradients_ && micro_batches_ == 1;
  unsynced_windows_ = is_suspect ? unsynced_windows_ + 1 : 0;
  TORCH_CHECK(unsynced_windows_ < kMostUnsyncedWindows,
              "step_in_backward got gradients from only one of the accumulation_steps=",
              accumulation_steps_,
              " backward passes of each step, so its steps are too small. With "
              "hold_gradients=False, FSDP2 must sync every pass: leave no_sync, "
              "set_requires_gradient_sync and set_requires_all_reduce out.");
}

std::vector<Param*> BackwardMode::take_stepped(Params all) {
  std::vector<Param*> params;
  for (Param& param : all) {
    if (param.state->exists() && stepped_.count(param.id()) != 0) params.push_back(&param);
  }
  stepped_.clear();
  return params;
}

std::vector<Param*> BackwardMode::finish(Params all) {
  apply(all);
  if (!norm_sum_.has_terms()) {
    restart();
    return {};
  }
  const at::Tensor& norm = engine_.grad_norm = norm_sum_.norm();
  const at::Tensor fallback =
      finite_norm.defined() ? finite_norm.to(norm.device()) : at::zeros_like(norm);
  finite_norm = at::where(norm.isfinite(), norm, fallback);
  std::vector<Param*> params = take_stepped(all);
  restart();
  dropped_windows_ = 0;
  engine_.count_skips(all, params);
  return params;
}

void BackwardMode::apply(Params params) {
  const at::NoGradGuard no_grad;
  const std::vector<Param*> due = engine_.prepare(params);
  if (due.empty()) return;
  const std::optional<double> max_norm = max_norm_ ? max_norm_ : max_grad_norm_of(params);
  has_clipped_ = max_norm.has_value();
  std::vector<std::unique_ptr<Options>> split;
  std::vector<std::pair<Param*, const Options*>> originals;
  const auto restore = c10::make_scope_exit([&] {
    for (const auto& [param, options] : originals) param->options = options;
  });
  for (Param* param : due) {
    if (holds_gradients_ || accumulation_steps_ == 1 || param->rule().is_linear(*param)) continue;
    Options& options = *split.emplace_back(copy_of(*param->options));
    param->rule().split_step(*param, accumulation_steps_, options);
    originals.emplace_back(param, std::exchange(param->options, &options));
  }
  engine_.update(due, {[&](const auto& terms) { return clip(terms, max_norm); },
                       /*is_exact=*/false});
  for (Param* param : due) {
    param->leaf.mutable_grad().reset();
    stepped_.insert(param->id());
  }
}

at::Tensor BackwardMode::clip(const std::vector<at::Tensor>& terms,
                              std::optional<double> max_norm) {
  at::Tensor factor;
  for (const at::Tensor& term : terms) {
    factor = norm_sum_.add(term, max_norm.value_or(1), /*is_exact=*/false, finite_norm);
  }
  return !max_norm || std::isinf(*max_norm) ? at::Tensor() : factor;
}

}  // namespace slimstep::detail
