// A stream of events as time-sorted adjacency lists, and what it knew before a given time.
#pragma once

#include <ATen/core/Tensor.h>

#include <span>
#include <vector>

namespace slimstep::temporal {

/// Roots with their latest events. Each node stands once in `nodes`, and elsewhere by its place
/// there. A root's events are the latest first, and -1 fills its row.
struct Sample {
  at::Tensor nodes;
  std::int64_t root_nodes;  ///< The first this many of `nodes` are the roots'.
  at::Tensor roots;
  at::Tensor neighbours, events;
  at::Tensor ages;  ///< The root's time less the event's, in fp64.
};

class Graph {
 public:
  /// `times` must not decrease.
  Graph(const at::Tensor& sources, const at::Tensor& destinations, const at::Tensor& times,
        std::int64_t nodes);

  /// Each root's `count` latest events, in either direction, from strictly before its time.
  [[nodiscard]] Sample sample(const at::Tensor& roots, const at::Tensor& times,
                              std::int64_t count) const;

  /// Pairs × 2 × 2, in fp64. For the pair's direction and then the reverse: how often the two met
  /// strictly before the time, and how long before it they last did, which is infinite if never.
  [[nodiscard]] at::Tensor pair_history(const at::Tensor& sources, const at::Tensor& destinations,
                                        const at::Tensor& times) const;

  /// Nodes × count: the distinct other ends of each node's `count` latest events before its time,
  /// and then -1.
  [[nodiscard]] at::Tensor partners(const at::Tensor& nodes, const at::Tensor& times,
                                    std::int64_t count) const;

  /// Pairs × kActivities, in fp32: how busy and how popular the two were, strictly before the time.
  /// Each end has its number of events, its number since the two last met, and the ages of its
  /// 1st, 4th, 16th and 64th latest. Then come the ages of the pair's 2nd and 4th latest events.
  /// The age of an event that there never was is kNever.
  [[nodiscard]] at::Tensor activity(const at::Tensor& sources, const at::Tensor& destinations,
                                    const at::Tensor& times) const;
  static constexpr std::int64_t kActivities = 14;
  static constexpr float kNever = 1e9F;

 private:
  struct Entry {
    double time;
    std::int64_t other, event;
  };

  /// A list of entries for each node.
  struct Lists {
    std::vector<std::int64_t> starts;
    std::vector<Entry> entries;

    /// `each(add)` calls `add(node, entry)` for every entry, and is called twice.
    template <class Each>
    void fill(std::int64_t nodes, Each each);

    std::span<const Entry> operator[](std::int64_t node) const {
      return {entries.data() + starts[node], entries.data() + starts[node + 1]};
    }
  };

  using Entries = std::span<const Entry>;

  /// The node's events, and the pair's in its direction, from strictly before the time.
  [[nodiscard]] Entries events_before(std::int64_t node, double time) const;
  [[nodiscard]] Entries meetings_before(std::int64_t source, std::int64_t destination,
                                        double time) const;

  std::int64_t nodes_;
  Lists by_time_;         ///< Both directions. A self-loop stands once.
  Lists by_destination_;  ///< Outgoing events, and by time within a destination.
};

}  // namespace slimstep::temporal
