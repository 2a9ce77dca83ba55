// W −= shrink·W + size·s·G. Bytes per element: 12 in fp32, 6 in bf16, and 6 or 4 with int8 weights.
#include "kernels/cpu/common/tasks.h"
#include "kernels/cpu/common/weights.h"
#include "kernels/math/adam.h"

namespace slimstep::kernels::SLIMSTEP_TARGET {
namespace {

template <class Format, class Direction>
void update_task(const UpdateJob job, const Format weights, const Direction* direction,
                 Range rows) {
  const std::int64_t cols = job.shard.cols;
  const StepScalars step = job.scalars();
  const std::int64_t per_row = ceil_div(cols, Format::kLongestRun);
  for (std::int64_t row = rows.begin; row < rows.end; ++row) {
    const std::int64_t start = row * cols;
    auto update_row = [&](auto scale) SLIMSTEP_LAMBDA {
      auto next = [&](std::int64_t i, auto lanes, Floats w) SLIMSTEP_LAMBDA {
        return stepped(w, scale(i - start, lanes) * stream(direction + i, lanes), step);
      };
      for (std::int64_t k = 0; k < per_row; ++k) {
        const Range part(k, Format::kLongestRun, cols);
        weights.rewrite(job.shard, {row * per_row + k, start + part.begin, start + part.end}, next);
      }
    };
    if (job.scales != nullptr && job.side == Side::Left) {
      update_row([&](std::int64_t col, int lanes)
                     SLIMSTEP_LAMBDA { return load(job.scales + col, lanes); });
    } else {
      const Floats scale = splat(job.scales != nullptr ? job.scales[row] : 1.0F);
      update_row([&](std::int64_t /*col*/, int /*lanes*/) SLIMSTEP_LAMBDA { return scale; });
    }
  }
}

}  // namespace

void update(std::span<const UpdateJob> jobs, const Queue& queue) {
  for_each_task(
      jobs, queue,
      [](const UpdateJob& job) -> std::int64_t {
        return *job.skipped == 0 ? ceil_div(job.shard.rows, task_rows(job.shard)) : 0;
      },
      [](const UpdateJob& job, std::int64_t task) {
        visit(job.weights, [&](auto weights) {
          visit(job.direction, [&](const auto* direction) {
            update_task(job, weights, direction, Range(task, task_rows(job.shard), job.shard.rows));
          });
        });
      });
}

}  // namespace slimstep::kernels::SLIMSTEP_TARGET
