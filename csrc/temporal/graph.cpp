#include "csrc/temporal/graph.h"

#include <ATen/Parallel.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/tensor.h>
#include <c10/util/flat_hash_map.h>

#include <algorithm>
#include <numeric>

#include "csrc/temporal/arrays.h"

namespace slimstep::temporal {
namespace {

/// A training batch stays on one thread, beside those that compute on the batch before it.
constexpr std::int64_t kLookupsPerThread = 4096;

class DistinctNodes {
 public:
  explicit DistinctNodes(std::size_t expected) : places_(2 * expected) {}

  std::int64_t place_of(std::int64_t node) {
    const auto [found, is_new] = places_.emplace(node, size());
    if (is_new) nodes_.push_back(node);
    return found->second;
  }
  [[nodiscard]] std::int64_t size() const { return std::ssize(nodes_); }
  [[nodiscard]] at::Tensor tensor() const { return at::tensor(nodes_); }

 private:
  ska::flat_hash_map<std::int64_t, std::int64_t> places_;
  std::vector<std::int64_t> nodes_;
};

}  // namespace

template <class Each>
void Graph::Lists::fill(std::int64_t nodes, Each each) {
  starts.assign(nodes + 1, 0);
  each([&](std::int64_t node, const Entry& /*entry*/) { ++starts[node + 1]; });
  std::partial_sum(starts.begin(), starts.end(), starts.begin());
  entries.resize(starts.back());
  std::vector<std::int64_t> next = starts;
  each([&](std::int64_t node, const Entry& entry) { entries[next[node]++] = entry; });
}

Graph::Graph(const at::Tensor& sources, const at::Tensor& destinations, const at::Tensor& times,
             std::int64_t nodes)
    : nodes_(nodes) {
  TORCH_CHECK_VALUE(nodes >= 0, "a graph cannot have ", nodes, " nodes");
  const std::int64_t events = times.numel();
  const auto from = indices(sources, "sources", events, nodes);
  const auto to = indices(destinations, "destinations", events, nodes);
  const auto when = elements<const double>(times, "times", events);
  TORCH_CHECK_VALUE(std::ranges::is_sorted(when), "times must not decrease");
  by_time_.fill(nodes, [&](auto add) {
    for (std::int64_t event = 0; event < events; ++event) {
      add(from[event], {when[event], to[event], event});
      if (from[event] != to[event]) add(to[event], {when[event], from[event], event});
    }
  });
  by_destination_.fill(nodes, [&](auto add) {
    for (std::int64_t event = 0; event < events; ++event) {
      add(from[event], {when[event], to[event], event});
    }
  });
  at::parallel_for(0, nodes, kLookupsPerThread, [&](std::int64_t begin, std::int64_t end) {
    const auto first = by_destination_.entries.begin();
    for (std::int64_t node = begin; node < end; ++node) {
      std::ranges::sort(first + by_destination_.starts[node],
                        first + by_destination_.starts[node + 1], {},
                        [](const Entry& entry) { return std::pair(entry.other, entry.event); });
    }
  });
}

Sample Graph::sample(const at::Tensor& roots, const at::Tensor& times, std::int64_t count) const {
  const std::int64_t size = roots.numel();
  const auto nodes = indices(roots, "roots", size, nodes_);
  const auto when = elements<const double>(times, "times", size);
  Sample result{.nodes = {},
                .root_nodes = 0,
                .roots = at::empty(size, at::kLong),
                .neighbours = at::empty({size, count}, at::kLong),
                .events = at::empty({size, count}, at::kLong),
                .ages = at::empty({size, count}, at::kDouble)};
  auto* neighbours = result.neighbours.data_ptr<std::int64_t>();
  auto* events = result.events.data_ptr<std::int64_t>();
  auto* ages = result.ages.data_ptr<double>();
  at::parallel_for(0, size, kLookupsPerThread, [&](std::int64_t begin, std::int64_t end) {
    for (std::int64_t root = begin; root < end; ++root) {
      const auto list = by_time_[nodes[root]];
      auto next = std::ranges::lower_bound(list, when[root], {}, &Entry::time);
      for (std::int64_t i = root * count; i < (root + 1) * count; ++i) {
        const Entry entry = next == list.begin() ? Entry{when[root], -1, -1} : *--next;
        neighbours[i] = entry.other;
        events[i] = entry.event;
        ages[i] = when[root] - entry.time;
      }
    }
  });

  DistinctNodes distinct(std::min(nodes_, size * (1 + count)));
  std::ranges::transform(nodes, result.roots.data_ptr<std::int64_t>(),
                         [&](std::int64_t node) { return distinct.place_of(node); });
  result.root_nodes = distinct.size();
  for (std::int64_t& node : std::span(neighbours, size * count)) {
    if (node >= 0) node = distinct.place_of(node);
  }
  result.nodes = distinct.tensor();
  return result;
}

at::Tensor Graph::pair_history(const at::Tensor& sources, const at::Tensor& destinations,
                               const at::Tensor& times) const {
  const std::int64_t size = times.numel();
  const auto from = indices(sources, "sources", size, nodes_);
  const auto to = indices(destinations, "destinations", size, nodes_);
  const auto when = elements<const double>(times, "times", size);
  auto look_up = [&](std::int64_t source, std::int64_t destination, double time, double* out) {
    const auto list = by_destination_[source];
    const auto first = std::ranges::lower_bound(list, destination, {}, &Entry::other);
    const auto end = std::partition_point(first, list.end(), [&](const Entry& entry) {
      return entry.other == destination && entry.time < time;
    });
    out[0] = static_cast<double>(end - first);
    out[1] = end == first ? INFINITY : time - (end - 1)->time;
  };
  at::Tensor history = at::empty({size, 2, 2}, at::kDouble);
  auto* out = history.data_ptr<double>();
  at::parallel_for(0, size, kLookupsPerThread, [&](std::int64_t begin, std::int64_t end) {
    for (std::int64_t pair = begin; pair < end; ++pair) {
      look_up(from[pair], to[pair], when[pair], out + 4 * pair);
      look_up(to[pair], from[pair], when[pair], out + 4 * pair + 2);
    }
  });
  return history;
}

}  // namespace slimstep::temporal
