// The clipping factor, from a float for each row or each few thousand elements, in one block.
#include "kernels/cuda/common/tasks.cuh"
#include "kernels/math/clip.h"

namespace slimstep::kernels::SLIMSTEP_TARGET {
namespace {

struct ClipTasks {
  static std::int64_t count(const ClipJob& /*job*/) { return 1; }

  static SLIMSTEP_INLINE void run(const ClipJob& job, std::int64_t /*task*/) {
    double sum = 0;
    for (std::int64_t i = thread_index(); i < job.count; i += kThreads) sum += job.squares[i];
    sum = sum_block(sum);
    if (thread_index() == 0) add_term_and_clip(job, sum);
  }
};

}  // namespace

void clip(std::span<const ClipJob> jobs, const Queue& queue) {
  for_each_task<ClipTasks>(jobs, queue);
}

}  // namespace slimstep::kernels::SLIMSTEP_TARGET
