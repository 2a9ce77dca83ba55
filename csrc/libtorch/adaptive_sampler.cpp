// LibTorch's hooks and archives for the norm test. Python has its own, since torch keeps a tensor's
// hooks of only one language.
#include <slimstep/adaptive_sampler.h>

#include "csrc/sampler/batch_estimator.h"

namespace slimstep {

AdaptiveSampler::AdaptiveSampler(std::vector<at::Tensor> params, double theta,
                                 std::int64_t min_micro_batches, std::int64_t max_micro_batches) {
  std::erase_if(params,
                [seen = std::unordered_set<const void*>()](const at::Tensor& param) mutable {
                  return !param.requires_grad() || !seen.insert(param.unsafeGetTensorImpl()).second;
                });
  test_ = std::make_shared<detail::BatchEstimator>(std::move(params), theta, min_micro_batches,
                                                   max_micro_batches);
  for (const at::Tensor& param : test_->params) {
    param.register_hook([weak = std::weak_ptr(test_)](const at::Tensor& gradient) {
      if (const auto test = weak.lock()) test->add(gradient);
    });
  }
}

void AdaptiveSampler::observe() { test_->observe(); }

std::int64_t AdaptiveSampler::next_count() { return test_->next_count(); }

std::optional<double> AdaptiveSampler::critical_count() const { return test_->critical_count(); }

void AdaptiveSampler::save(torch::serialize::OutputArchive& archive) const {
  const detail::BatchEstimator::State state = test_->state();
  archive.write("version", c10::IValue(state.version));
  archive.write("count", c10::IValue(state.count));
  archive.write("signal", c10::IValue(state.signal));
  archive.write("noise", c10::IValue(state.noise));
}

void AdaptiveSampler::load(torch::serialize::InputArchive& archive) {
  auto read = [&](const char* key) {
    c10::IValue value;
    TORCH_CHECK_VALUE(archive.try_read(key, value) && value.isScalar(),
                      "this is not a checkpoint of AdaptiveSampler: it lacks '", key, "'");
    return value.toScalar();
  };
  test_->load({read("version").toLong(), read("count").toLong(), read("signal").toDouble(),
               read("noise").toDouble()});
}

}  // namespace slimstep
