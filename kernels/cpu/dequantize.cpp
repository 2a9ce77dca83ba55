// Int8 weights as floats: a byte read and 2 or 4 written per element.
#include "kernels/cpu/common/tasks.h"
#include "kernels/cpu/common/weights.h"

namespace slimstep::kernels::SLIMSTEP_TARGET {
namespace {

/// Calls `body(run, values)` for each run of the row, where `values(index, lanes)` decodes.
template <class Body>
SLIMSTEP_INLINE void decode_row(const DequantizeJob& job, std::int64_t row, Body body) {
  const auto* codes = static_cast<const std::uint8_t*>(job.from.data);
  const Runs runs(job.rows, job.cols);
  for (std::int64_t k = 0; k < runs.per_row; ++k) {
    const Run run = runs.in_row(row, k);
    prefetch_codes(codes, run);
    const AffineRange range = job.from.ranges[run.index];
    body(run, [&](std::int64_t i, int lanes)
                  SLIMSTEP_LAMBDA { return level_value(load_bytes(codes + i, lanes), range); });
  }
}

template <class Format>
void write_row(const DequantizeJob job, const Format out, std::int64_t row) {
  decode_row(job, row, [&](Run run, auto values) SLIMSTEP_LAMBDA {
    out.replace(run, [&](std::int64_t i, auto lanes, Floats /*old*/)
                         SLIMSTEP_LAMBDA { return values(i, lanes); });
  });
}

float squared_norm(const DequantizeJob job, std::int64_t row) {
  Floats sum{};
  Floats other{};
  decode_row(job, row, [&](Run run, auto values) SLIMSTEP_LAMBDA {
    for_each_vector(run.begin, run.end, [&](std::int64_t i, auto lanes) SLIMSTEP_LAMBDA {
      add_square(sum, other, is_present(lanes) ? values(i, lanes) : Floats{});
    });
  });
  return sum_lanes(sum + other);
}

}  // namespace

void dequantize(std::span<const DequantizeJob> jobs, const Queue& queue) {
  auto rows_of = [](const DequantizeJob& job) {
    return task_rows(Shard::whole(job.rows, job.cols));
  };
  for_each_task(
      jobs, queue, [&](const DequantizeJob& job) { return ceil_div(job.rows, rows_of(job)); },
      [&](const DequantizeJob& job, std::int64_t task) {
        const Range rows(task, rows_of(job), job.rows);
        for (std::int64_t row = rows.begin; row < rows.end; ++row) {
          if (job.squared_norms != nullptr) job.squared_norms[row] = squared_norm(job, row);
          if (job.out == nullptr) continue;
          visit_floats({job.out, job.dtype, /*stochastic=*/false},
                       [&](auto out) { write_row(job, out, row); });
        }
      });
}

}  // namespace slimstep::kernels::SLIMSTEP_TARGET
