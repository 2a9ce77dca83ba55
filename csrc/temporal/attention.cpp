#include "csrc/temporal/attention.h"

#include <ATen/Parallel.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/zeros.h>

#include <algorithm>
#include <cmath>
#include <numbers>

#include "csrc/temporal/arrays.h"

// The loops below are plain, and the compiler vectorises a copy for processors with FMA.
#if defined(__x86_64__) && !defined(__clang__)
#define SLIMSTEP_VECTORISED __attribute__((target_clones("fma", "default"), flatten))
#else
#define SLIMSTEP_VECTORISED
#endif

namespace slimstep::temporal {
namespace {

using Index = std::int64_t;

constexpr float kLeak = 0.2F;
constexpr Index kRootsPerThread = 64;

/// Whole turns are dropped in fp64, since fp32 cannot tell one second from the next in a year.
void write_time_code(double age, std::span<const double> frequencies, float* out) {
  constexpr double kRounder = 0x1.8p52;
  constexpr auto kTurn = static_cast<float>(2 * std::numbers::pi);
  const double scaled = age / (2 * std::numbers::pi);
  const double* frequency = frequencies.data();
  const Index size = std::ssize(frequencies);
#pragma omp simd
  for (Index i = 0; i < size; ++i) {
    const double turns = scaled * frequency[i];
    const auto part = static_cast<float>(turns - ((turns + kRounder) - kRounder));
    // The cosine as a sine on [−π/2, π/2], where its series to x¹¹ is exact in fp32.
    const float x = kTurn * (0.25F - std::abs(part));
    const float s = x * x;
    const float tail = -1.0F / 5040 + s * (1.0F / 362880 + s * (-1.0F / 39916800.0F));
    out[i] = x + x * s * (-1.0F / 6 + s * (1.0F / 120 + s * tail));
  }
}

float dot(const float* a, const float* b, Index size) {
  float sum = 0;
#pragma omp simd reduction(+ : sum)
  for (Index i = 0; i < size; ++i) sum += a[i] * b[i];
  return sum;
}

void add_scaled(float* to, float factor, const float* x, Index size) {
#pragma omp simd
  for (Index i = 0; i < size; ++i) to[i] += factor * x[i];
}

void softmax(const float* scores, Index size, float* weights) {
  if (size == 0) return;
  const float most = *std::max_element(scores, scores + size);
  float total = 0;
  for (Index i = 0; i < size; ++i) total += weights[i] = std::exp(scores[i] - most);
  for (Index i = 0; i < size; ++i) weights[i] /= total;
}

/// The checked inputs.
struct Problem {
  Index heads, root_nodes, roots, slots, nodes, width, feature_count, length;
  std::span<const Index> root_places, neighbours, events;
  std::span<const double> ages, frequencies;
  std::span<const float> queries, states, features, keep;

  explicit Problem(const Attention& of)
      : heads(of.queries.size(0)),
        root_nodes(of.sample.root_nodes),
        roots(of.sample.neighbours.size(0)),
        slots(of.sample.neighbours.size(1)),
        nodes(of.states.size(0)),
        width(of.states.size(1)),
        feature_count(of.features.size(1)),
        length(width + feature_count + of.frequencies.numel()),
        root_places(indices(of.sample.roots, "roots", roots, root_nodes)),
        neighbours(indices(of.sample.neighbours, "neighbours", {roots, slots}, nodes, -1)),
        events(indices(of.sample.events, "events", {roots, slots}, of.features.size(0), -1)),
        ages(elements<const double>(of.sample.ages, "ages", {roots, slots})),
        frequencies(elements<const double>(of.frequencies, "frequencies", of.frequencies.numel())),
        queries(elements<const float>(of.queries, "queries", {heads, root_nodes, length})),
        states(elements<const float>(of.states, "states", {nodes, width})),
        features(elements<const float>(of.features, "features", of.features.sizes())) {
    if (of.keep.defined()) keep = elements<const float>(of.keep, "keep", {roots, heads, slots});
  }

  /// Writes the vectors of the root's neighbours, and returns how many it has.
  Index gather(Index root, float* vectors) const {
    Index count = 0;
    for (Index i = root * slots; count < slots && neighbours[i] >= 0; ++i, ++count) {
      float* to =
          std::copy_n(states.data() + neighbours[i] * width, width, vectors + count * length);
      to = std::copy_n(features.data() + events[i] * feature_count, feature_count, to);
      write_time_code(ages[i], frequencies, to);
    }
    return count;
  }

  [[nodiscard]] Index query_at(Index head, Index root) const {
    return (head * root_nodes + root_places[root]) * length;
  }
  [[nodiscard]] Index sum_at(Index head, Index root) const {
    return (head * roots + root) * length;
  }
  [[nodiscard]] Index scores_at(Index head, Index root) const {
    return (root * heads + head) * slots;
  }
  [[nodiscard]] float kept(Index at) const { return keep.empty() ? 1 : keep[at]; }
};

SLIMSTEP_VECTORISED void write_time_codes(std::span<const double> ages,
                                          std::span<const double> frequencies, float* out) {
  for (const double age : ages) {
    write_time_code(age, frequencies, out);
    out += frequencies.size();
  }
}

SLIMSTEP_VECTORISED void attend(const Problem& p, Index begin, Index end, float* sums,
                                float* scores) {
  std::vector<float> vectors(p.slots * p.length);
  std::vector<float> weights(p.slots);
  for (Index root = begin; root < end; ++root) {
    const Index count = p.gather(root, vectors.data());
    for (Index head = 0; head < p.heads; ++head) {
      const Index first = p.scores_at(head, root);
      for (Index n = 0; n < count; ++n) {
        const float x = dot(&p.queries[p.query_at(head, root)], &vectors[n * p.length], p.length);
        scores[first + n] = x > 0 ? x : kLeak * x;
      }
      softmax(scores + first, count, weights.data());
      float* sum = sums + p.sum_at(head, root);
      std::fill_n(sum, p.length, 0.0F);
      for (Index n = 0; n < count; ++n) {
        add_scaled(sum, weights[n] * p.kept(first + n), &vectors[n * p.length], p.length);
      }
    }
  }
}

struct Gradients {
  const float* scores;
  const float* of_sums;
  float* of_queries;
  float* of_states;
  /// For each score: the weight after dropout, and the gradient of the dot product.
  std::vector<float> weights, of_dots;
};

/// The nodes whose gradients one thread adds to. Each sum then has one order, that of the roots.
struct Share {
  Index part, parts;
  [[nodiscard]] bool has(Index node) const { return node >= 0 && node % parts == part; }
};

SLIMSTEP_VECTORISED void add_to_queries(const Problem& p, Gradients& g, Share share) {
  std::vector<float> vectors(p.slots * p.length);
  for (Index root = 0; root < p.roots; ++root) {
    if (!share.has(p.root_places[root])) continue;
    const Index count = p.gather(root, vectors.data());
    for (Index head = 0; head < p.heads; ++head) {
      const Index first = p.scores_at(head, root);
      float* weights = g.weights.data() + first;
      float* of_dots = g.of_dots.data() + first;
      softmax(g.scores + first, count, weights);
      float mean = 0;
      for (Index n = 0; n < count; ++n) {
        of_dots[n] = p.kept(first + n) *
                     dot(g.of_sums + p.sum_at(head, root), &vectors[n * p.length], p.length);
        mean += weights[n] * of_dots[n];
      }
      for (Index n = 0; n < count; ++n) {
        of_dots[n] = weights[n] * (of_dots[n] - mean) * (g.scores[first + n] > 0 ? 1 : kLeak);
        weights[n] *= p.kept(first + n);
        add_scaled(g.of_queries + p.query_at(head, root), of_dots[n], &vectors[n * p.length],
                   p.length);
      }
    }
  }
}

SLIMSTEP_VECTORISED void add_to_states(const Problem& p, Gradients& g, Share share) {
  for (Index root = 0; root < p.roots; ++root) {
    for (Index n = 0; n < p.slots; ++n) {
      const Index node = p.neighbours[root * p.slots + n];
      for (Index head = 0; head < p.heads && share.has(node); ++head) {
        const Index at = p.scores_at(head, root) + n;
        float* to = g.of_states + node * p.width;
        add_scaled(to, g.weights[at], g.of_sums + p.sum_at(head, root), p.width);
        add_scaled(to, g.of_dots[at], &p.queries[p.query_at(head, root)], p.width);
      }
    }
  }
}

}  // namespace

at::Tensor time_code(const at::Tensor& ages, const at::Tensor& frequencies) {
  at::Tensor codes = at::empty({ages.numel(), frequencies.numel()}, at::kFloat);
  write_time_codes(elements<const double>(ages, "ages", ages.numel()),
                   elements<const double>(frequencies, "frequencies", frequencies.numel()),
                   codes.data_ptr<float>());
  return codes;
}

std::pair<at::Tensor, at::Tensor> Attention::forward() const {
  const Problem p(*this);
  at::Tensor sums = at::empty({p.heads, p.roots, p.length}, at::kFloat);
  at::Tensor scores = at::zeros({p.roots, p.heads, p.slots}, at::kFloat);
  // Roots that have neighbours come first, so blocks of them are dealt to the threads in turn.
  const Index parts = at::get_num_threads();
  at::parallel_for(0, parts, 1, [&](Index first_part, Index end_part) {
    for (Index part = first_part; part < end_part; ++part) {
      for (Index root = part * kRootsPerThread; root < p.roots; root += parts * kRootsPerThread) {
        attend(p, root, std::min(root + kRootsPerThread, p.roots), sums.data_ptr<float>(),
               scores.data_ptr<float>());
      }
    }
  });
  return {sums, scores};
}

std::pair<at::Tensor, at::Tensor> Attention::backward(const at::Tensor& scores,
                                                      const at::Tensor& sums_gradient) const {
  const Problem p(*this);
  at::Tensor of_queries = at::zeros(queries.sizes(), at::kFloat);
  at::Tensor of_states = at::zeros(states.sizes(), at::kFloat);
  Gradients gradients{
      elements<const float>(scores, "scores", {p.roots, p.heads, p.slots}).data(),
      elements<const float>(sums_gradient, "the gradient", {p.heads, p.roots, p.length}).data(),
      of_queries.data_ptr<float>(),
      of_states.data_ptr<float>(),
      std::vector<float>(scores.numel()),
      std::vector<float>(scores.numel())};
  const Index parts = at::get_num_threads();
  for (const auto add : {add_to_queries, add_to_states}) {
    at::parallel_for(0, parts, 1, [&](Index begin, Index end) {
      for (Index part = begin; part < end; ++part) add(p, gradients, {part, parts});
    });
  }
  return {of_queries, of_states};
}

}  // namespace slimstep::temporal
