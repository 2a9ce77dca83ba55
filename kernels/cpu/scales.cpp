// APOLLO's scales from the channel norms: a few floats per channel.
#include "kernels/cpu/common/access.h"
#include "kernels/cpu/common/tasks.h"
#include "kernels/math/apollo.h"

namespace slimstep::kernels::SLIMSTEP_TARGET {
namespace {

// Sums of finite fp32 squares can overflow fp32.
using Doubles = double __attribute__((vector_size(8 * kLanes)));

NormTotals sum_totals(const ScalesJob& job) {
  Doubles input{};
  Doubles direction{};
  Doubles gradient{};
  Doubles update{};
  for_each_vector(0, job.channels, [&](std::int64_t i, auto lanes) SLIMSTEP_LAMBDA {
    const Floats input_norm = load(job.input_norms + i, lanes);
    const Floats direction_norm = load(job.direction_norms + i, lanes);
    const auto norm = __builtin_convertvector(load(job.gradient_norms + i, lanes), Doubles);
    const auto scale =
        __builtin_convertvector(channel_scale(job, direction_norm, input_norm), Doubles);
    input += __builtin_convertvector(input_norm, Doubles);
    direction += __builtin_convertvector(direction_norm, Doubles);
    gradient += norm;
    update += scale * scale * norm;
  });
  NormTotals totals{};
  for (int lane = 0; lane < kLanes; ++lane) {
    totals.input += input[lane];
    totals.direction += direction[lane];
    totals.gradient += gradient[lane];
    totals.update += update[lane];
  }
  return totals;
}

void write_scales(const ScalesJob& job) {
  const float shared = shared_scale(job, *job.totals);
  for_each_vector(0, job.channels, [&](std::int64_t i, auto lanes) SLIMSTEP_LAMBDA {
    const Floats own = job.per_channel ? channel_scale(job, load(job.direction_norms + i, lanes),
                                                       load(job.input_norms + i, lanes))
                                       : splat(1.0F);
    store(job.scales + i, own * shared, lanes);
  });
}

}  // namespace

void scales(std::span<const ScalesJob> jobs, const Queue& queue) {
  for_each_task(
      jobs, queue, [](const ScalesJob& job) -> std::int64_t { return *job.skipped == 0 ? 1 : 0; },
      [](const ScalesJob& job, std::int64_t /*task*/) {
        if (job.sum_totals) *job.totals = sum_totals(job);
        if (job.write_scales) write_scales(job);
      });
}

}  // namespace slimstep::kernels::SLIMSTEP_TARGET
