#include "csrc/engine/bucket.h"

namespace slimstep::detail {

void Bucket::make_room(std::int64_t elements, std::int64_t workspace_bytes) {
  constexpr std::int64_t kMostWorkspace = std::int64_t{256} << 20;
  const bool too_long = !is_sharded && elements_ + elements > device.backend->bucket_elements;
  if (too_long || workspace_bytes_ + workspace_bytes > kMostWorkspace) run();
  elements_ += elements;
  workspace_bytes_ += workspace_bytes;
}

void Bucket::run() {
  using kernels::Backend;
  auto drain = [&]<class Job>(kernels::Kernel<Job> Backend::*kernel, std::vector<Job>& jobs) {
    device.run<Job>(kernel, jobs);
    jobs.clear();
  };

  auto sum = [](std::vector<Partial>& partials) { sum_over_ranks(std::exchange(partials, {})); };
  // Runs the half of each job that sums its totals, and leaves the job to do the other half.
  auto sum_totals = [&]<class Job>(kernels::Kernel<Job> Backend::*kernel, std::vector<Job>& jobs,
                                   bool Job::*other_half) {
    if (!is_sharded) return;
    for (Job& job : jobs) job.*other_half = false;
    device.run<Job>(kernel, jobs);
    for (Job& job : jobs) std::swap(job.sum_totals, job.*other_half);
  };

  drain(&Backend::generate, generate);
  drain(&Backend::reduce, reduce);
  drain(&Backend::sketch, sketch);
  for (const auto& product : std::exchange(products, {})) product();
  sum_totals(&Backend::conjugate, conjugate, &kernels::ConjugateJob::write_lambda);
  sum(reduce_partials);
  drain(&Backend::conjugate, conjugate);

  drain(&Backend::moments, moments);
  sum_totals(&Backend::scales, scales, &kernels::ScalesJob::write_scales);
  drain(&Backend::reduce, factor_sums);
  drain(&Backend::dequantize, int8_norms);
  sum(moments_partials);
  drain(&Backend::scales, scales);
  drain(&Backend::adafactor, adafactor);
  sum(adafactor_partials);
  drain(&Backend::adafactor, adafactor_rest);

  drain(&Backend::update, update);
  drain(&Backend::adamw, adamw);
  for (const auto& product : std::exchange(back_products, {})) product();

  workspace.reset();
  elements_ = workspace_bytes_ = 0;
}

}  // namespace slimstep::detail
