// A 4-bit basis as fp32: half a byte read and 4 written per element.
#include "kernels/cpu/common/access.h"
#include "kernels/cpu/common/tasks.h"

namespace slimstep::kernels::SLIMSTEP_TARGET {

void decode(std::span<const DecodeJob> jobs, const Queue& queue) {
  for_each_task(
      jobs, queue, [](const DecodeJob& job) { return ceil_div(job.count, kTaskElements); },
      [](const DecodeJob job, std::int64_t task) {
        const Range range(task, kTaskElements, job.count);
        for_each_run(range.begin, range.end, [&](Run run) {
          const AffineRange grid = job.ranges[run.index];
          for_each_vector(0, run.size(), [&](std::int64_t i, auto lanes) SLIMSTEP_LAMBDA {
            const Bits pairs = load_bytes(job.codes + run.begin / 2 + i % kHalfRun, kLanes);
            const Bits codes = i < kHalfRun ? pairs & 15U : pairs >> 4;
            store(job.out + run.begin + i, to_floats(codes) * grid.scale + grid.offset, lanes);
          });
        });
      });
}

}  // namespace slimstep::kernels::SLIMSTEP_TARGET
