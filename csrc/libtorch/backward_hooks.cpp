// LibTorch's hooks for stepping in backward. Python has its own, since its state is the truth
// there.
#include <torch/csrc/autograd/function_hook.h>
#include <torch/csrc/autograd/variable.h>

#include "csrc/libtorch/driver.h"

namespace slimstep {
namespace {

using detail::BackwardMode;
using detail::Collected;
using detail::Driver;

class Hook : public torch::autograd::PostAccumulateGradHook {
 public:
  explicit Hook(const std::shared_ptr<Driver>& driver) : driver_(driver) {}

  void operator()(const at::Tensor& tensor) override {
    with_driver(driver_, [&](Driver& driver) {
      BackwardMode& mode = driver.engine.backward;
      if (Collected(*driver.owner, &tensor).all().empty()) return;
      if (!mode.is_in_backward()) {
        mode.begin_backward(Collected(*driver.owner).all(), [weak = driver_] {
          with_driver(weak, [](Driver& same) {
            const auto marked = same.engine.backward.end_backward(Collected(*same.owner).all());
            if (marked) guard_marker(*marked);
          });
        });
      }
      mode.take(Collected(*driver.owner, &tensor).all().front());
    });
  }

 private:
  /// In a loop without step(), the next gradient would be added to the marker.
  static void guard_marker(const at::Tensor& marked) {
    auto* own = dynamic_cast<Hook*>(torch::autograd::impl::post_acc_grad_hooks(marked).get());
    if (own == nullptr) return marked.mutable_grad().reset();
    if (!own->marker_) {
      own->marker_ = std::make_shared<at::Tensor>();
      marked.register_hook([marker = own->marker_, weak = own->driver_](const at::Tensor&) {
        if (!marker->defined()) return;
        const at::Tensor memory = std::exchange(*marker, {});
        with_driver(weak, [](Driver& driver) {
          driver.engine.backward.check_marker(Collected(*driver.owner).all());
        });
        memory.zero_();  // The optimizer may be gone.
      });
    }
    *own->marker_ = marked.grad().variable_data();
  }

  static void with_driver(const std::weak_ptr<Driver>& weak,
                          const std::function<void(Driver&)>& use) {
    const std::shared_ptr<Driver> driver = weak.lock();
    if (!driver || driver->engine.backward.ticket() == 0) return;
    // Autograd has a thread for each device.
    const std::lock_guard lock(driver->hook_mutex);
    use(*driver);
  }

  std::weak_ptr<Driver> driver_;
  std::shared_ptr<at::Tensor> marker_;
};

}  // namespace

void Optimizer::hook_parameters(bool take_over) {
  namespace impl = torch::autograd::impl;
  Collected collected(*this);
  std::vector<detail::Param> params;
  for (const detail::Param& param : collected.all()) {
    if (param.is_trainable && (take_over || !impl::post_acc_grad_hooks(param.weights)))
      params.push_back(param);
  }
  for (const detail::Param& param : params) {
    auto* other = impl::post_acc_grad_hooks(param.weights).get();
    TORCH_CHECK(other == nullptr || dynamic_cast<Hook*>(other) != nullptr, param.describe(),
                " already has a post-accumulate-grad hook, and torch allows only one");
  }
  for (const detail::Param& param : params) {
    impl::set_post_acc_grad_hooks(param.weights, std::make_unique<Hook>(driver_));
  }
}

BackwardHandle Optimizer::step_in_backward(std::int64_t accumulation_steps,
                                           std::optional<double> approx_max_grad_norm,
                                           bool hold_gradients) {
  hook_parameters(/*take_over=*/true);
  driver_->engine.backward.start(Collected(*this).all(), accumulation_steps, approx_max_grad_norm,
                                 hold_gradients);
  return BackwardHandle(driver_);
}

BackwardHandle::BackwardHandle(const std::shared_ptr<Driver>& driver)
    : driver_(driver), ticket_(driver->engine.backward.ticket()) {}

std::shared_ptr<Driver> BackwardHandle::driver() const {
  std::shared_ptr<Driver> driver = driver_.lock();
  return driver && driver->engine.backward.ticket() == ticket_ ? driver : nullptr;
}

void BackwardHandle::remove() const {
  if (const auto current = driver())
    current->engine.backward.stop(Collected(*current->owner).all());
}

std::int64_t BackwardHandle::accumulation_steps() const {
  TORCH_CHECK(driver(), "this step_in_backward has been removed");
  return driver()->engine.backward.accumulation_steps();
}

void BackwardHandle::accumulation_steps(std::int64_t steps) const {
  TORCH_CHECK(driver(), "this step_in_backward has been removed");
  driver()->engine.backward.set_accumulation_steps(steps);
}

}  // namespace slimstep
