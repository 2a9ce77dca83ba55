// AdamW in one pass. Bytes per element: 28 in fp32, 14 in bf16, and 16 or 10 with 8-bit state.
#include "kernels/cuda/common/state.cuh"
#include "kernels/cuda/common/weights.cuh"

namespace slimstep::kernels::SLIMSTEP_TARGET {
namespace {

template <class Format>
struct AdamWTasks {
  static std::int64_t count(const AdamWJob& job) {
    return ceil_div(Runs::of(job.shard, Format::kHasRanges).count(), kTaskRuns);
  }

  static SLIMSTEP_INLINE void run(const AdamWJob& job, std::int64_t task) {
    if (job.is_cancelled()) return;
    const AdamScalars adam = job.scalars();
    const Runs runs = Runs::of(job.shard, Format::kHasRanges);
    const Range indices(task, kTaskRuns, runs.count());
    const int stride = Format::kHasRanges ? stride_for(job.shard.cols) : 1;
    for_each_run(runs, indices, stride, [&](Slice slice, std::int64_t run) {
      const Pack<Bits> raw_gradient = fetch(job.gradient, slice);
      const Format weights(job.weights, slice, run);
      Pack<MomentPair> pairs = read(job.moments, slice, run);
      const Pack<float> g = widen(raw_gradient, job.gradient.dtype);
      Pack<float> w = weights.values();
      bool all_usable = true;
      SLIMSTEP_UNROLL
      for (int i = 0; i < kPack; ++i) {
        const bool usable = is_usable(g[i]);
        const float direction = adam_direction(pairs[i], g[i], usable, adam);
        w[i] = usable ? stepped(w[i], direction, job.step) : w[i];
        all_usable = all_usable && usable;
      }
      if (!all_usable) *job.skipped = 1;
      const Positions positions(job.shard, slice);
      weights.write(w, positions.all());
      write(job.moments, positions, slice, run, pairs);
    });
  }
};

}  // namespace

void adamw(std::span<const AdamWJob> jobs, const Queue& queue) {
  for_each_format<AdamWTasks>(jobs, queue);
}

}  // namespace slimstep::kernels::SLIMSTEP_TARGET
