#include "csrc/temporal/node_memory.h"

#include <ATen/ops/empty.h>

#include <algorithm>

#include "csrc/temporal/arrays.h"

namespace slimstep::temporal {
namespace {

std::int64_t checked_bytes(std::int64_t nodes, std::int64_t width, int parts, int members,
                           int member) {
  TORCH_CHECK_VALUE(nodes >= 0 && width > 0, "a node memory cannot be ", nodes, " by ", width);
  TORCH_CHECK_VALUE(parts > 0 && members % parts == 0 && member >= 0 && member < members, "member ",
                    member, " of ", members, " has no place among ", parts, " parts");
  return nodes * NodeMemory::bytes_per_node(width);
}

}  // namespace

/// All zeros at first. The memory and the mail follow it.
struct NodeMemory::Entry {
  double memory_time, mail_time;
  std::int64_t mail_event_plus_one;

  float* floats() { return reinterpret_cast<float*>(this + 1); }
};

NodeMemory::NodeMemory(std::int64_t nodes, std::int64_t width, int parts, int members, int member,
                       const std::string& path)
    : nodes_(nodes),
      width_(width),
      parts_(parts),
      part_(parts > 0 ? member % parts : 0),
      block_(checked_bytes(nodes, width, parts, members, member), members, member, path) {}

std::int64_t NodeMemory::bytes_per_node(std::int64_t width) {
  return static_cast<std::int64_t>(sizeof(Entry) + 2 * width * sizeof(float));
}

NodeMemory::Entry& NodeMemory::entry(std::int64_t node) const {
  return *reinterpret_cast<Entry*>(block_.data() + node * bytes_per_node(width_));
}

Snapshot NodeMemory::read(std::int64_t batch, const at::Tensor& nodes) const {
  const std::int64_t size = nodes.numel();
  const auto wanted = indices(nodes, "nodes", size, nodes_);
  Snapshot copy{at::empty({size, width_}, at::kFloat), at::empty({size, width_}, at::kFloat),
                at::empty(size, at::kDouble), at::empty(size, at::kDouble),
                at::empty(size, at::kLong)};
  auto* memories = copy.memories.data_ptr<float>();
  auto* mails = copy.mails.data_ptr<float>();
  auto* memory_times = copy.memory_times.data_ptr<double>();
  auto* mail_times = copy.mail_times.data_ptr<double>();
  auto* mail_events = copy.mail_events.data_ptr<std::int64_t>();
  block_.wait_for(2 * parts_ * batch);
  for (std::int64_t i = 0; i < size; ++i) {
    Entry& from = entry(wanted[i]);
    std::copy_n(from.floats(), width_, memories + i * width_);
    std::copy_n(from.floats() + width_, width_, mails + i * width_);
    memory_times[i] = from.memory_time;
    mail_times[i] = from.mail_time;
    mail_events[i] = from.mail_event_plus_one - 1;
  }
  block_.end_turn();
  return copy;
}

void NodeMemory::wait_to_write(std::int64_t batch) const {
  block_.wait_for(2 * parts_ * batch + parts_ + part_);
}

void NodeMemory::write(std::int64_t batch, const at::Tensor& nodes, const at::Tensor& states,
                       const at::Tensor& mail_times, const at::Tensor& ends,
                       const at::Tensor& times, std::int64_t first_event) const {
  const std::int64_t size = nodes.numel();
  const std::int64_t events = times.numel();
  const auto ids = indices(nodes, "nodes", size, nodes_);
  const float* state = elements<const float>(states, "states", {size, width_}).data();
  const auto last_mail_times = elements<const double>(mail_times, "mail_times", size);
  const auto places = indices(ends, "ends", {2, events}, size);
  const auto when = elements<const double>(times, "times", events);
  std::vector<bool> is_written(size);
  auto deliver = [&](std::int64_t own, std::int64_t other, std::int64_t event) {
    if (is_written[own]) return;
    is_written[own] = true;
    Entry& to = entry(ids[own]);
    to = {last_mail_times[own], when[event], first_event + event + 1};
    std::copy_n(state + own * width_, width_, to.floats());
    std::copy_n(state + other * width_, width_, to.floats() + width_);
  };
  wait_to_write(batch);
  for (std::int64_t event = events - 1; event >= 0; --event) {
    deliver(places[event], places[events + event], event);
    deliver(places[events + event], places[event], event);
  }
  block_.end_turn();
}

void NodeMemory::clear(std::int64_t batch) const {
  wait_to_write(batch);
  if (part_ == 0) std::fill_n(block_.data(), nodes_ * bytes_per_node(width_), std::byte{});
  block_.end_turn();
}

}  // namespace slimstep::temporal
