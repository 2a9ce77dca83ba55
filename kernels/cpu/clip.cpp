// The clipping factor, from a float for each row or each few thousand elements.
#include "kernels/math/clip.h"

#include "kernels/cpu/common/access.h"
#include "kernels/operations.h"

namespace slimstep::kernels::SLIMSTEP_TARGET {

void clip(std::span<const ClipJob> jobs, const Queue& /*queue*/) {
  using Doubles = double __attribute__((vector_size(8 * kLanes)));
  for (const ClipJob& job : jobs) {
    Doubles sums{};
    for_each_vector(0, job.count, [&](std::int64_t i, auto lanes) SLIMSTEP_LAMBDA {
      sums += __builtin_convertvector(load(job.squares + i, lanes), Doubles);
    });
    double sum = 0;
    for (int lane = 0; lane < kLanes; ++lane) sum += sums[lane];
    add_term_and_clip(job, sum);
  }
}

}  // namespace slimstep::kernels::SLIMSTEP_TARGET
