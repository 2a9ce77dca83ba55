// LibTorch's hooks for stepping in backward. Python has its own, since its state is the truth
// there.
#include <torch/csrc/autograd/function_hook.h>
#include <torch/csrc/autograd/variable.h>

#include "csrc/engine/engine.h"

namespace slimstep {
namespace {

using detail::Engine;

class Hook : public torch::autograd::PostAccumulateGradHook {
 public:
  explicit Hook(const std::shared_ptr<Engine>& engine) : engine_(engine) {}

  void operator()(const at::Tensor& tensor) override {
    with_engine(engine_, [&](Engine& engine) {
      const std::optional<detail::Parameter> param = engine.find(*engine.owner, tensor);
      if (!param) return;
      if (!engine.backward.is_in_backward()) {
        engine.backward.begin_backward(*engine.owner, [weak = engine_] {
          with_engine(weak, [](Engine& same) {
            if (const auto marked = same.backward.end_backward(*same.owner)) guard_marker(*marked);
          });
        });
      }
      engine.backward.take(*engine.owner, *param);
    });
  }

 private:
  /// In a loop without step(), the next gradient would be added to the marker.
  static void guard_marker(const at::Tensor& marked) {
    auto* own = dynamic_cast<Hook*>(torch::autograd::impl::post_acc_grad_hooks(marked).get());
    if (own == nullptr) return marked.mutable_grad().reset();
    if (!own->marker_) {
      own->marker_ = std::make_shared<at::Tensor>();
      marked.register_hook([marker = own->marker_, weak = own->engine_](const at::Tensor&) {
        if (!marker->defined()) return;
        const at::Tensor memory = std::exchange(*marker, {});
        with_engine(weak, [](Engine& engine) { engine.backward.check_marker(*engine.owner); });
        memory.zero_();  // The optimizer may be gone.
      });
    }
    *own->marker_ = marked.grad().variable_data();
  }

  static void with_engine(const std::weak_ptr<Engine>& weak,
                          const std::function<void(Engine&)>& use) {
    const std::shared_ptr<Engine> engine = weak.lock();
    if (!engine || engine->backward.ticket() == 0) return;
    // Autograd has a thread for each device.
    const std::lock_guard lock(engine->hook_mutex);
    use(*engine);
  }

  std::weak_ptr<Engine> engine_;
  std::shared_ptr<at::Tensor> marker_;
};

}  // namespace

void Optimizer::hook_parameters(bool take_over) {
  namespace impl = torch::autograd::impl;
  std::vector<detail::Parameter> params = engine_->parameters(*this);
  std::erase_if(params, [&](const auto& param) {
    return !param.tensor.requires_grad() || (!take_over && impl::post_acc_grad_hooks(param.tensor));
  });
  for (const detail::Parameter& param : params) {
    auto* other = impl::post_acc_grad_hooks(param.tensor).get();
    TORCH_CHECK(other == nullptr || dynamic_cast<Hook*>(other) != nullptr, param.describe(),
                " already has a post-accumulate-grad hook, and torch allows only one");
  }
  for (const detail::Parameter& param : params) {
    impl::set_post_acc_grad_hooks(param.tensor, std::make_unique<Hook>(engine_));
  }
}

BackwardHandle Optimizer::step_in_backward(std::int64_t accumulation_steps,
                                           std::optional<double> approx_max_grad_norm) {
  hook_parameters(/*take_over=*/true);
  engine_->backward.start(*this, accumulation_steps, approx_max_grad_norm);
  return BackwardHandle(engine_);
}

BackwardHandle::BackwardHandle(const std::shared_ptr<Engine>& engine)
    : engine_(engine), ticket_(engine->backward.ticket()) {}

std::shared_ptr<Engine> BackwardHandle::engine() const {
  std::shared_ptr<Engine> engine = engine_.lock();
  return engine && engine->backward.ticket() == ticket_ ? engine : nullptr;
}

void BackwardHandle::remove() const {
  if (const auto current = engine()) current->backward.stop(*current->owner);
}

std::int64_t BackwardHandle::accumulation_steps() const {
  TORCH_CHECK(engine(), "this step_in_backward has been removed");
  return engine()->backward.accumulation_steps();
}

void BackwardHandle::accumulation_steps(std::int64_t steps) const {
  TORCH_CHECK(engine(), "this step_in_backward has been removed");
  engine()->backward.set_accumulation_steps(steps);
}

}  // namespace slimstep
