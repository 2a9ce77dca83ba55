// The arithmetic of temporal attention: the time code, and one head's softmax and its gradient.
#pragma once

#include <cmath>

#include "kernels/attention_jobs.h"
#include "kernels/math/lanes.h"

namespace slimstep::kernels::SLIMSTEP_TARGET {

inline constexpr double kTurn = 6.283185307179586;
inline constexpr float kLeak = 0.2F;

/// cos(age·frequency). Whole turns are dropped in fp64, and the rest is fp32.
SLIMSTEP_INLINE Floats time_code_of(double age, Doubles frequencies) {
  // Beside this number a double's last place is 1, so the addition rounds.
  constexpr double kRounder = 0x1.8p52;
  const Doubles turns = age * (1 / kTurn) * frequencies;
  const Floats part = rounded_to_floats(turns - ((turns + kRounder) - kRounder));
  // The cosine as a sine on [−π/2, π/2], where its series to x¹¹ is exact in fp32.
  const Floats x = static_cast<float>(kTurn) * (0.25F - magnitude(part));
  const Floats s = x * x;
  const Floats tail = -1.0F / 5040 + s * (1.0F / 362880 + s * (-1.0F / 39916800.0F));
  return x + x * s * (-1.0F / 6 + s * (1.0F / 120 + s * tail));
}

SLIMSTEP_INLINE std::int64_t neighbour_count(const AttentionJob& job, std::int64_t root) {
  std::int64_t count = 0;
  while (count < job.slots && job.neighbours[root * job.slots + count] >= 0) ++count;
  return count;
}

/// Where one head of one root has its values in the job's arrays.
struct Head {
  std::int64_t query, sum, slots;

  SLIMSTEP_INLINE Head(const AttentionJob& job, std::int64_t root, std::int64_t head)
      : query((head * job.root_nodes + job.root_places[root]) * job.length),
        sum((head * job.roots + root) * job.length),
        slots((root * job.heads + head) * job.slots) {}
};

SLIMSTEP_INLINE float kept(const AttentionJob& job, std::int64_t at) {
  return job.keep == nullptr ? 1 : job.keep[at];
}

/// Turns the dot products with the query, which `scores` holds, into scores and weights.
SLIMSTEP_INLINE void softmax(const AttentionJob& job, Head head, std::int64_t count) {
  float* scores = job.scores + head.slots;
  float* weights = job.weights + head.slots;
  float most = -INFINITY;
  for (std::int64_t n = 0; n < count; ++n) {
    scores[n] = greater(scores[n], kLeak * scores[n]);
    most = greater(most, scores[n]);
  }
  float total = 0;
  for (std::int64_t n = 0; n < count; ++n) total += weights[n] = expf(scores[n] - most);
  for (std::int64_t n = 0; n < count; ++n) weights[n] /= total;
}

/// Turns the dot products with the sum's gradient, which `of_dots` holds, into the gradients of
/// the dot products with the query.
SLIMSTEP_INLINE void softmax_gradient(const AttentionJob& job, Head head, std::int64_t count) {
  float mean = 0;
  for (std::int64_t at = head.slots; at < head.slots + count; ++at) {
    job.of_dots[at] *= kept(job, at);
    mean += job.weights[at] * job.of_dots[at];
  }
  for (std::int64_t at = head.slots; at < head.slots + count; ++at) {
    job.of_dots[at] = job.weights[at] * (job.of_dots[at] - mean) * (job.scores[at] > 0 ? 1 : kLeak);
  }
}

/// Calls `add(factor, row)` for each term of the gradient of the node's state, in one fixed order.
template <class Add>
SLIMSTEP_INLINE void for_each_state_term(const AttentionJob& job, std::int64_t node, Add add) {
  const Groups& by_node = job.slots_by_node;
  for (std::int64_t i = by_node.starts[node]; i < by_node.starts[node + 1]; ++i) {
    const std::int64_t root = by_node.members[i] / job.slots;
    for (std::int64_t index = 0; index < job.heads; ++index) {
      const Head head(job, root, index);
      const std::int64_t at = head.slots + by_node.members[i] - root * job.slots;
      add(job.weights[at] * kept(job, at), job.of_sums + head.sum);
      add(job.of_dots[at], job.queries + head.query);
    }
  }
}

}  // namespace slimstep::kernels::SLIMSTEP_TARGET
