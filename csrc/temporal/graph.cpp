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

Graph::Entries Graph::events_before(std::int64_t node, double time) const {
  const Entries list = by_time_[node];
  return {list.begin(), std::ranges::lower_bound(list, time, {}, &Entry::time)};
}

Graph::Entries Graph::meetings_before(std::int64_t source, std::int64_t destination,
                                      double time) const {
  const Entries list = by_destination_[source];
  const auto first = std::ranges::lower_bound(list, destination, {}, &Entry::other);
  if (first == list.end() || first->other != destination) return {};
  return {first, std::partition_point(first, list.end(), [&](const Entry& entry) {
            return entry.other == destination && entry.time < time;
          })};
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
      const Entries list = events_before(nodes[root], when[root]);
      auto next = list.end();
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
    const Entries met = meetings_before(source, destination, time);
    out[0] = static_cast<double>(met.size());
    out[1] = met.empty() ? INFINITY : time - met.back().time;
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

at::Tensor Graph::partners(const at::Tensor& nodes, const at::Tensor& times,
                           std::int64_t count) const {
  const std::int64_t size = times.numel();
  const auto own = indices(nodes, "nodes", size, nodes_);
  const auto when = elements<const double>(times, "times", size);
  at::Tensor result = at::empty({size, count}, at::kLong);
  for (std::int64_t i = 0; i < size; ++i) {
    const Entries list = events_before(own[i], when[i]);
    std::int64_t* first = result.data_ptr<std::int64_t>() + i * count;
    std::int64_t* end = first;
    for (const Entry& entry : list.last(std::min<std::size_t>(count, list.size()))) {
      if (std::find(first, end, entry.other) == end) *end++ = entry.other;
    }
    std::fill(end, first + count, -1);
  }
  return result;
}

at::Tensor Graph::activity(const at::Tensor& sources, const at::Tensor& destinations,
                           const at::Tensor& times) const {
  const std::int64_t size = times.numel();
  const auto from = indices(sources, "sources", size, nodes_);
  const auto to = indices(destinations, "destinations", size, nodes_);
  const auto when = elements<const double>(times, "times", size);
  auto look_up = [&](std::int64_t source, std::int64_t destination, double time, float* out) {
    auto age_of = [&](Entries list, std::size_t back) {
      return list.size() < back ? kNever : static_cast<float>(time - list[list.size() - back].time);
    };
    const Entries met = meetings_before(source, destination, time);
    for (const std::int64_t node : {source, destination}) {
      const Entries list = events_before(node, time);
      const auto since = met.empty()
                             ? list.begin()
                             : std::ranges::upper_bound(list, met.back().time, {}, &Entry::time);
      *out++ = static_cast<float>(list.size());
      *out++ = static_cast<float>(list.end() - since);
      for (const std::size_t back : {1, 4, 16, 64}) *out++ = age_of(list, back);
    }
    for (const std::size_t back : {2, 4}) *out++ = age_of(met, back);
  };
  at::Tensor result = at::empty({size, kActivities}, at::kFloat);
  auto* out = result.data_ptr<float>();
  at::parallel_for(0, size, kLookupsPerThread, [&](std::int64_t begin, std::int64_t end) {
    for (std::int64_t i = begin; i < end; ++i)
      look_up(from[i], to[i], when[i], out + kActivities * i);
  });
  return result;
}

}  // namespace slimstep::temporal
