// A 4-bit basis as fp32: half a byte read and 4 written per element.
#include "kernels/cuda/common/access.cuh"

namespace slimstep::kernels::SLIMSTEP_TARGET {
namespace {

struct DecodeTasks {
  static std::int64_t count(const DecodeJob& job) { return ceil_div(job.count, kTaskElements); }

  static SLIMSTEP_INLINE void run(const DecodeJob& job, std::int64_t task) {
    const Range range(task, kTaskElements, job.count);
    for_each_run(range.begin, range.end, [&](Slice slice) {
      const std::int64_t run = slice.index / kRunLength;
      const AffineRange grid = job.ranges[run];
      const std::int64_t first = run * kHalfRun + lane_offset() % kHalfRun;
      const uint2 pairs = fetch_bytes(job.codes, Slice(first, first + kPack));
      const int shift = lane_offset() < kHalfRun ? 0 : 4;
      store(job.out, slice, pack_of([&](int i) {
              return to_floats(byte_of(pairs, i) >> shift & 15U) * grid.scale + grid.offset;
            }));
    });
  }
};

}  // namespace

void decode(std::span<const DecodeJob> jobs, const Queue& queue) {
  for_each_task<DecodeTasks>(jobs, queue);
}

}  // namespace slimstep::kernels::SLIMSTEP_TARGET
