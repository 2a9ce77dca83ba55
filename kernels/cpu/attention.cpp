// Attention over sampled neighbours. A root's vectors are made once, in cache, for all its heads.
// Bytes per neighbour: 4 for each element of its state and features.
#include "kernels/math/attention.h"

#include "kernels/cpu/common/access.h"
#include "kernels/cpu/common/tasks.h"

namespace slimstep::kernels::SLIMSTEP_TARGET {
namespace {

using Index = std::int64_t;

/// Busy roots and nodes come first, so tasks are dealt blocks of them in turn.
constexpr Index kTasks = 64;
constexpr Index kBlock = 8;

template <class Body>
SLIMSTEP_INLINE void for_each_dealt(Index task, Index count, Body body) {
  for (Index block = task; block * kBlock < count; block += kTasks) {
    const Range range(block, kBlock, count);
    for (Index i = range.begin; i < range.end; ++i) body(i);
  }
}

SLIMSTEP_INLINE void copy(float* to, const float* from, Index count) {
  if (count > 0) __builtin_memcpy(to, from, count * sizeof(float));
}

/// Rows of floats that start as zeros. Each has room for a vector past its end, so that no loop
/// needs a partial one.
class Rows {
 public:
  Rows(Index count, Index length)
      : stride_((ceil_div(length, kLanes) + 1) * kLanes), floats_(count * stride_) {
    __builtin_memset(floats_.data(), 0, count * stride_ * sizeof(float));
  }
  float* operator[](Index row) const { return floats_.data() + row * stride_; }

 private:
  Index stride_;
  Scratch floats_;
};

class TimeCoder {
 public:
  TimeCoder(const double* frequencies, Index length)
      : length_(length), frequencies_(1, 2 * (length + kLanes)) {
    __builtin_memcpy(frequencies_[0], frequencies, length * sizeof(double));
  }

  /// Fills the last vector with finite numbers.
  SLIMSTEP_INLINE void write(double age, float* to) const {
    for (Index j = 0; j < length_; j += kLanes) {
      const auto frequencies = load_raw<Doubles>(frequencies_[0] + 2 * j, 2 * kLanes);
      store(to + j, time_code_of(age, frequencies), kLanes);
    }
  }

 private:
  Index length_;
  Rows frequencies_;
};

/// The vectors of one root's neighbours.
class Neighbours {
 public:
  explicit Neighbours(const AttentionJob& job)
      : job_(job), coder_(job.frequencies, job.code_length), rows_(job.slots + 1, job.length) {}

  /// Returns how many the root has.
  Index gather(Index root) {
    count_ = neighbour_count(job_, root);
    for (Index n = 0; n < count_; ++n) {
      const Index slot = root * job_.slots + n;
      const Index features = job_.feature_count;
      copy(rows_[n], job_.states + job_.neighbours[slot] * job_.width, job_.width);
      copy(rows_[n] + job_.width, job_.features + job_.events[slot] * features, features);
      coder_.write(job_.ages[slot], rows_[n] + job_.width + features);
    }
    return count_;
  }

  void write_dots(const float* vector, float* dots) const {
    float* padded = rows_[job_.slots];
    copy(padded, vector, job_.length);
    for (Index n = 0; n < count_; ++n) {
      Floats sum{};
      for (Index j = 0; j < job_.length; j += kLanes) {
        sum += load(padded + j, kLanes) * load(rows_[n] + j, kLanes);
      }
      dots[n] = sum_lanes(sum);
    }
  }

  /// `total` is one of some Rows.
  void add_weighted(const float* factors, float* total) const {
    for (Index j = 0; j < job_.length; j += kLanes) {
      Floats sum = load(total + j, kLanes);
      for (Index n = 0; n < count_; ++n) sum += factors[n] * load(rows_[n] + j, kLanes);
      store(total + j, sum, kLanes);
    }
  }

 private:
  const AttentionJob& job_;
  TimeCoder coder_;
  Rows rows_;
  Index count_ = 0;
};

void write_sums(const AttentionJob& job, Index task) {
  Neighbours neighbours(job);
  const Rows own(2, greater(job.length, job.slots));
  float* sum = own[0];
  float* factors = own[1];
  for_each_dealt(task, job.roots, [&](Index root) {
    const Index count = neighbours.gather(root);
    for (Index index = 0; index < job.heads; ++index) {
      const Head head(job, root, index);
      neighbours.write_dots(job.queries + head.query, job.scores + head.slots);
      softmax(job, head, count);
      for (Index n = 0; n < count; ++n) {
        factors[n] = job.weights[head.slots + n] * kept(job, head.slots + n);
      }
      __builtin_memset(sum, 0, job.length * sizeof(float));
      neighbours.add_weighted(factors, sum);
      copy(job.sums + head.sum, sum, job.length);
    }
  });
}

void write_query_gradients(const AttentionJob& job, Index task) {
  Neighbours neighbours(job);
  const Rows totals(job.heads, job.length);
  const Groups& by_node = job.roots_by_node;
  for_each_dealt(task, job.root_nodes, [&](Index node) {
    for (Index i = by_node.starts[node]; i < by_node.starts[node + 1]; ++i) {
      const Index count = neighbours.gather(by_node.members[i]);
      for (Index index = 0; index < job.heads; ++index) {
        const Head head(job, by_node.members[i], index);
        neighbours.write_dots(job.of_sums + head.sum, job.of_dots + head.slots);
        softmax_gradient(job, head, count);
        neighbours.add_weighted(job.of_dots + head.slots, totals[index]);
      }
    }
    for (Index index = 0; index < job.heads; ++index) {
      copy(job.of_queries + (index * job.root_nodes + node) * job.length, totals[index],
           job.length);
      __builtin_memset(totals[index], 0, job.length * sizeof(float));
    }
  });
}

/// Rows from all over memory, to be summed. They are gathered first, so that their loads overlap.
struct Terms {
  static constexpr int kMost = 32;
  float factors[kMost];
  const float* rows[kMost];
  int count = 0;

  SLIMSTEP_INLINE void add_to(float* total, Index end) {
    for_each_vector(0, end, [&](Index j, auto lanes) SLIMSTEP_LAMBDA {
      // Terms come in pairs.
      Floats even = load(total + j, kLanes);
      Floats odd{};
      for (int i = 0; i < count; i += 2) {
        even += factors[i] * load(rows[i] + j, lanes);
        odd += factors[i + 1] * load(rows[i + 1] + j, lanes);
      }
      store(total + j, even + odd, kLanes);
    });
    count = 0;
  }
};

void write_state_gradients(const AttentionJob& job, Index task) {
  const Rows own(1, job.width);
  float* total = own[0];
  // A row is longer than a state, so a whole last vector usually lies inside it.
  const Index end = lesser(ceil_div(job.width, kLanes) * kLanes, job.length);
  Terms terms{};
  for_each_dealt(task, job.nodes, [&](Index node) {
    for_each_state_term(job, node, [&](float factor, const float* row) SLIMSTEP_LAMBDA {
      terms.factors[terms.count] = factor;
      terms.rows[terms.count] = row;
      if (++terms.count == Terms::kMost) terms.add_to(total, end);
    });
    terms.add_to(total, end);
    copy(job.of_states + node * job.width, total, job.width);
    __builtin_memset(total, 0, job.width * sizeof(float));
  });
}

}  // namespace

void time_code(std::span<const TimeCodeJob> jobs, const Queue& queue) {
  for_each_task(
      jobs, queue, [](const TimeCodeJob& /*job*/) { return kTasks; },
      [](const TimeCodeJob& job, Index task) {
        const TimeCoder coder(job.frequencies, job.length);
        const Rows code(1, job.length);
        for_each_dealt(task, job.count, [&](Index i) {
          coder.write(job.ages[i], code[0]);
          copy(job.codes + i * job.length, code[0], job.length);
        });
      });
}

void attention(std::span<const AttentionJob> jobs, const Queue& queue) {
  auto in = [](AttentionJob::Pass pass) {
    return [pass](const AttentionJob& job) { return job.pass == pass ? kTasks : 0; };
  };
  for_each_task(jobs, queue, in(AttentionJob::Pass::Forward), write_sums);
  for_each_task(jobs, queue, in(AttentionJob::Pass::Backward), write_query_gradients);
  for_each_task(jobs, queue, in(AttentionJob::Pass::Backward), write_state_gradients);
}

}  // namespace slimstep::kernels::SLIMSTEP_TARGET
