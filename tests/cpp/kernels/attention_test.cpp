#include <algorithm>
#include <cmath>
#include <numeric>

#include "tests/cpp/kernels/fixture.h"

namespace slimstep::testing {
namespace {

using Index = std::int64_t;

template <class T>
T* placed(Memory& memory, const std::vector<T>& values) {
  auto* data = static_cast<T*>(memory.allocate(values.size() * sizeof(T)));
  std::copy(values.begin(), values.end(), data);
  return data;
}

Values frequencies(Index length) {
  Values all(length);
  for (Index i = 0; i < length; ++i) all[i] = std::pow(1e-9, 1.0 * i / length);
  return all;
}

Groups grouped(Memory& memory, const Index* keys, Index count, Index groups) {
  std::vector<Index> starts{0};
  std::vector<Index> members;
  for (Index group = 0; group < groups; ++group) {
    for (Index i = 0; i < count; ++i) {
      if (keys[i] == group) members.push_back(i);
    }
    starts.push_back(std::ssize(members));
  }
  return {placed(memory, starts), placed(memory, members)};
}

/// Fills a job that has its sizes. Its roots have from no neighbours to all.
AttentionJob with_inputs(Memory& memory, AttentionJob job, bool has_dropout) {
  constexpr Index kEvents = 9;
  job.length = job.width + job.feature_count + job.code_length;
  const Index slots = job.roots * job.slots;
  std::vector<Index> places(job.roots);
  std::vector<Index> neighbours(slots, -1);
  std::vector<Index> events(slots, -1);
  Values ages(slots, NAN);
  auto below = [&](Index end) { return static_cast<Index>(memory.generator() % end); };
  for (Index root = 0; root < job.roots; ++root) {
    places[root] = below(job.root_nodes);
    for (Index i = root * job.slots; i < root * job.slots + root % (job.slots + 1); ++i) {
      neighbours[i] = below(job.nodes);
      events[i] = below(kEvents);
      ages[i] = static_cast<double>(below(1'000'000'000)) + 0.25;
    }
  }
  job.root_places = placed(memory, places);
  job.neighbours = placed(memory, neighbours);
  job.events = placed(memory, events);
  job.ages = placed(memory, ages);
  job.frequencies = placed(memory, frequencies(job.code_length));
  job.queries = memory.random(job.heads * job.root_nodes * job.length).floats();
  job.states = memory.random(job.nodes * job.width).floats();
  job.features = memory.random(kEvents * job.feature_count).floats();
  if (has_dropout) job.keep = memory.random(slots * job.heads, Dtype::F32, 0).floats();
  for (float** array : {&job.scores, &job.weights, &job.of_dots}) {
    *array = memory.poisoned(slots * job.heads).floats();
  }
  job.of_sums = memory.random(job.heads * job.roots * job.length).floats();
  job.roots_by_node = grouped(memory, job.root_places, job.roots, job.root_nodes);
  job.slots_by_node = grouped(memory, job.neighbours, slots, job.nodes);
  return job;
}

struct PlainAttention {
  Values sums, of_queries, of_states;

  explicit PlainAttention(const AttentionJob& job)
      : sums(job.heads * job.roots * job.length),
        of_queries(job.heads * job.root_nodes * job.length),
        of_states(job.nodes * job.width) {
    for (Index root = 0; root < job.roots; ++root) {
      std::vector<Values> vectors;
      for (Index i = root * job.slots; i < (root + 1) * job.slots && job.neighbours[i] >= 0; ++i) {
        const float* state = job.states + job.neighbours[i] * job.width;
        const float* features = job.features + job.events[i] * job.feature_count;
        Values& vector = vectors.emplace_back(state, state + job.width);
        vector.insert(vector.end(), features, features + job.feature_count);
        for (Index j = 0; j < job.code_length; ++j) {
          vector.push_back(std::cos(job.ages[i] * job.frequencies[j]));
        }
      }
      for (Index head = 0; head < job.heads; ++head) add(job, root, head, vectors);
    }
  }

  void add(const AttentionJob& job, Index root, Index head, const std::vector<Values>& vectors) {
    const Index query = (head * job.root_nodes + job.root_places[root]) * job.length;
    const Index sum = (head * job.roots + root) * job.length;
    auto dot = [&](Index n, const float* other) {
      return std::inner_product(vectors[n].begin(), vectors[n].end(), other, 0.0);
    };
    auto slope = [&](Index n) { return dot(n, job.queries + query) > 0 ? 1 : 0.2; };
    auto share = [&](Index n) { return std::exp(slope(n) * dot(n, job.queries + query)); };
    auto keep = [&](Index n) {
      return job.keep == nullptr ? 1 : job.keep[(root * job.heads + head) * job.slots + n];
    };
    double total = 0;
    double mean = 0;
    for (Index n = 0; n < std::ssize(vectors); ++n) {
      total += share(n);
      mean += share(n) * keep(n) * dot(n, job.of_sums + sum);
    }
    for (Index n = 0; n < std::ssize(vectors); ++n) {
      const double weight = share(n) / total;
      const double of_dot =
          weight * (keep(n) * dot(n, job.of_sums + sum) - mean / total) * slope(n);
      const Index state = job.neighbours[root * job.slots + n] * job.width;
      for (Index j = 0; j < job.length; ++j) {
        sums[sum + j] += weight * keep(n) * vectors[n][j];
        of_queries[query + j] += of_dot * vectors[n][j];
        if (j >= job.width) continue;
        of_states[state + j] +=
            weight * keep(n) * job.of_sums[sum + j] + of_dot * job.queries[query + j];
      }
    }
  }
};

TEST_P(KernelTest, attention_and_its_gradients_equal_the_plain_ones) {
  // Heads, roots, slots, root nodes, nodes, width, features and the time code's length.
  constexpr auto kForward = AttentionJob::Pass::Forward;
  const AttentionJob sizes[] = {{kForward, 2, 23, 10, 9, 30, 100, 0, 100},
                                {kForward, 1, 530, 2, 40, 45, 3, 2, 1},
                                {kForward, 3, 5, 4, 2, 3, 260, 7, 33},
                                {kForward, 2, 3, 0, 1, 1, 4, 0, 4}};
  bool has_dropout = false;
  for (const AttentionJob& size : sizes) {
    has_dropout = !has_dropout;
    AttentionJob job = with_inputs(*this, size, has_dropout);
    const PlainAttention plain(job);
    const Array sums = poisoned(std::ssize(plain.sums));
    const Array of_queries = poisoned(std::ssize(plain.of_queries));
    const Array of_states = poisoned(std::ssize(plain.of_states));
    job.sums = sums.floats();
    job.of_queries = of_queries.floats();
    job.of_states = of_states.floats();
    run(&Backend::attention, {job});
    job.pass = AttentionJob::Pass::Backward;
    run(&Backend::attention, {job});
    ASSERT_TRUE(close(sums.values(), plain.sums, 1e-4, 1e-5)) << job.width;
    ASSERT_TRUE(close(of_queries.values(), plain.of_queries, 1e-4, 1e-4)) << job.width;
    ASSERT_TRUE(close(of_states.values(), plain.of_states, 1e-4, 1e-4)) << job.width;
  }
}

TEST_P(KernelTest, the_time_code_resolves_a_second_in_decades) {
  const Values ages{0, 0.25, 1e9, 1e9 + 1, 7, 60, 3600, 86400, 31e6};
  const Values all = frequencies(37);
  Values expected;
  for (const double age : ages) {
    for (const double frequency : all) expected.push_back(std::cos(age * frequency));
  }
  const Array codes = poisoned(std::ssize(expected));
  run(&Backend::time_code, {{placed(*this, ages), std::ssize(ages), placed(*this, all),
                             std::ssize(all), codes.floats()}});
  EXPECT_TRUE(close(codes.values(), expected, 0, 1e-6));
}

}  // namespace
}  // namespace slimstep::testing
