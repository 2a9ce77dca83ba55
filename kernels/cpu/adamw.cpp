// AdamW in one pass. Bytes per element: 28 in fp32, 14 in bf16, and 16 or 10 with 8-bit state.
#include "kernels/cpu/common/advance.h"
#include "kernels/cpu/common/tasks.h"
#include "kernels/cpu/common/weights.h"

namespace slimstep::kernels::SLIMSTEP_TARGET {
namespace {

/// With nothing to round, one loop does it all. Returns whether every gradient was usable.
bool step_floats(const AdamWJob job, Range range) {
  const AdamScalars adam = job.scalars();
  const auto* gradient = static_cast<const float*>(job.gradient.data);
  auto* weights = static_cast<float*>(job.weights.data);
  auto* first = static_cast<float*>(job.moments.first);
  auto* second = static_cast<float*>(job.moments.second);
  bool all_usable = true;
  for_each_vector(range.begin, range.end, [&](std::int64_t i, auto lanes) SLIMSTEP_LAMBDA {
    const Floats g = stream(gradient + i, lanes);
    Floats w = stream(weights + i, lanes);
    MomentPair pair{stream(first + i, lanes), stream(second + i, lanes)};
    const Mask usable = is_usable(g);
    // A branch that is always taken costs less than choosing between lanes.
    if (all_lanes(usable)) [[likely]] {
      w = stepped(w, adam_direction(pair, g, ~Mask{}, adam), job.step);
    } else {
      w = usable ? stepped(w, adam_direction(pair, g, usable, adam), job.step) : w;
      all_usable = false;
    }
    store(weights + i, w, lanes);
    store(first + i, pair.first, lanes);
    store(second + i, pair.second, lanes);
  });
  return all_usable;
}

template <class Next>
__attribute__((noinline)) void step_run(const AdamWJob& job, Run run, const Next next) {
  visit(job.weights, [&](auto weights) SLIMSTEP_LAMBDA { weights.rewrite(job.shard, run, next); });
}

/// A run goes through short loops, since one long one would run out of registers.
bool step_runs(const AdamWJob& job, const Runs& runs, Range indices) {
  const AdamScalars adam = job.scalars();
  const StepScalars step = job.step;
  bool all_usable = true;
  for_each_run(runs, indices, [&](Run run) SLIMSTEP_LAMBDA {
    alignas(64) float buffer[kRunLength];
    float* directions = buffer;
    RunMoments next;
    if (advance_run(job.moments, job.gradient, adam, run, next, directions)) [[likely]] {
      step_run(job, run, [=](std::int64_t i, int lanes, Floats w) SLIMSTEP_LAMBDA {
        return stepped(w, load(directions + (i - run.begin), lanes), step);
      });
    } else {
      all_usable = false;
      step_run(job, run, [&](std::int64_t i, int lanes, Floats w) {
        const Floats x = stepped(w, load(directions + (i - run.begin), lanes), step);
        return is_usable(load(job.gradient, i, lanes)) ? x : w;
      });
    }
    write_run(job.moments, job.shard, run, next);
  });
  return all_usable;
}

void adamw_task(const AdamWJob& job, std::int64_t task) {
  const bool is_all_fp32 = job.weights.dtype == Dtype::F32 && !job.weights.is_int8() &&
                           job.gradient.dtype == Dtype::F32 &&
                           job.moments.format == StateFormat::F32;
  const Runs runs = Runs::of(job.shard, job.weights.is_int8());
  const bool all_usable = is_all_fp32
                              ? step_floats(job, Range(task, kTaskElements, job.shard.size()))
                              : step_runs(job, runs, Range(task, kTaskRuns, runs.count()));
  if (!all_usable) raise_flag(job.skipped);
}

}  // namespace

void adamw(std::span<const AdamWJob> jobs, const Queue& queue) {
  for_each_task(
      jobs, queue,
      [](const AdamWJob& job) -> std::int64_t {
        if (job.is_cancelled()) return 0;
        return ceil_div(Runs::of(job.shard, job.weights.is_int8()).count(), kTaskRuns);
      },
      adamw_task);
}

}  // namespace slimstep::kernels::SLIMSTEP_TARGET
