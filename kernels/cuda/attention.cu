// Attention over sampled neighbours. A warp takes a root, and makes each element of a neighbour's
// vector where it is used. Empty slots cost nothing, in either direction.
// Bytes per neighbour and head: 8 for each element of its state and features, mostly from cache.
#include "kernels/cuda/common/tasks.cuh"
#include "kernels/math/attention.h"

namespace slimstep::kernels::SLIMSTEP_TARGET {
namespace {

using Index = std::int64_t;
using Pass = AttentionJob::Pass;

SLIMSTEP_INLINE float element(const AttentionJob& job, Index slot, Index j) {
  if (j < job.width) return job.states[job.neighbours[slot] * job.width + j];
  j -= job.width;
  if (j < job.feature_count) return job.features[job.events[slot] * job.feature_count + j];
  return time_code_of(job.ages[slot], job.frequencies[j - job.feature_count]);
}

/// The whole warp must call it.
SLIMSTEP_INLINE void write_dots(const AttentionJob& job, Index root, Index count,
                                const float* vector, float* dots) {
  for (Index n = 0; n < count; ++n) {
    float sum = 0;
    SLIMSTEP_ROLLED
    for (Index j = lane_index(); j < job.length; j += kWarpSize) {
      sum += vector[j] * element(job, root * job.slots + n, j);
    }
    sum = sum_lanes(sum);
    if (lane_index() == 0) dots[n] = sum;
  }
}

/// Writes the scores and weights or, going backward, the dot products' gradients.
template <Pass kPass>
struct Softmax {
  static Index count(const AttentionJob& job) {
    return job.pass == kPass ? ceil_div(job.roots, kWarps) : 0;
  }

  static SLIMSTEP_INLINE void run(const AttentionJob& job, Index task) {
    const Index root = task * kWarps + warp_index();
    if (root >= job.roots) return;
    const Index count = neighbour_count(job, root);
    for (Index index = 0; index < job.heads; ++index) {
      const Head head(job, root, index);
      // The first lane reads only what it wrote itself.
      if constexpr (kPass == Pass::Forward) {
        write_dots(job, root, count, job.queries + head.query, job.scores + head.slots);
        if (lane_index() == 0) softmax(job, head, count);
      } else {
        write_dots(job, root, count, job.of_sums + head.sum, job.of_dots + head.slots);
        if (lane_index() == 0) softmax_gradient(job, head, count);
      }
    }
  }
};

struct WeightTasks : Softmax<Pass::Forward> {};
struct DotGradientTasks : Softmax<Pass::Backward> {};

/// In these, a block takes one row of the result, and a thread its elements.
struct SumTasks {
  static Index count(const AttentionJob& job) {
    return job.pass == Pass::Forward ? job.heads * job.roots : 0;
  }

  static SLIMSTEP_INLINE void run(const AttentionJob& job, Index task) {
    const Tile tile(task, job.roots);
    const Head head(job, tile.across, tile.down);
    const Index count = neighbour_count(job, tile.across);
    for (Index j = thread_index(); j < job.length; j += kThreads) {
      float sum = 0;
      SLIMSTEP_ROLLED
      for (Index n = 0; n < count; ++n) {
        sum += job.weights[head.slots + n] * kept(job, head.slots + n) *
               element(job, tile.across * job.slots + n, j);
      }
      job.sums[head.sum + j] = sum;
    }
  }
};

struct QueryGradientTasks {
  static Index count(const AttentionJob& job) {
    return job.pass == Pass::Backward ? job.heads * job.root_nodes : 0;
  }

  static SLIMSTEP_INLINE void run(const AttentionJob& job, Index task) {
    const Tile tile(task, job.root_nodes);
    const Groups& by_node = job.roots_by_node;
    for (Index j = thread_index(); j < job.length; j += kThreads) {
      float sum = 0;
      for (Index i = by_node.starts[tile.across]; i < by_node.starts[tile.across + 1]; ++i) {
        const Index root = by_node.members[i];
        const float* of_dots = job.of_dots + Head(job, root, tile.down).slots;
        const Index count = neighbour_count(job, root);
        SLIMSTEP_ROLLED
        for (Index n = 0; n < count; ++n) sum += of_dots[n] * element(job, root * job.slots + n, j);
      }
      job.of_queries[task * job.length + j] = sum;
    }
  }
};

struct StateGradientTasks {
  static Index count(const AttentionJob& job) { return job.pass == Pass::Backward ? job.nodes : 0; }

  static SLIMSTEP_INLINE void run(const AttentionJob& job, Index node) {
    for (Index j = thread_index(); j < job.width; j += kThreads) {
      float sum = 0;
      for_each_state_term(job, node,
                          [&](float factor, const float* row) { sum += factor * row[j]; });
      job.of_states[node * job.width + j] = sum;
    }
  }
};

struct TimeCodeTasks {
  static Index count(const TimeCodeJob& job) { return ceil_div(job.count, kWarps); }

  static SLIMSTEP_INLINE void run(const TimeCodeJob& job, Index task) {
    const Index i = task * kWarps + warp_index();
    if (i >= job.count) return;
    for (Index j = lane_index(); j < job.length; j += kWarpSize) {
      job.codes[i * job.length + j] = time_code_of(job.ages[i], job.frequencies[j]);
    }
  }
};

}  // namespace

void time_code(std::span<const TimeCodeJob> jobs, const Queue& queue) {
  for_each_task<TimeCodeTasks>(jobs, queue);
}

void attention(std::span<const AttentionJob> jobs, const Queue& queue) {
  for_each_task<WeightTasks>(jobs, queue);
  for_each_task<SumTasks>(jobs, queue);
  for_each_task<DotGradientTasks>(jobs, queue);
  for_each_task<QueryGradientTasks>(jobs, queue);
  for_each_task<StateGradientTasks>(jobs, queue);
}

}  // namespace slimstep::kernels::SLIMSTEP_TARGET
