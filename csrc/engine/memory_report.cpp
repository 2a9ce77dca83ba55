#include <c10/util/accumulate.h>

#include <iomanip>
#include <sstream>

#include "csrc/engine/report.h"

namespace slimstep {
namespace {

void count_gradients(detail::Params params, const detail::BackwardMode& mode,
                     MemoryReport& report) {
  std::int64_t all = 0;
  std::int64_t held = 0;
  const bool in_backward = mode.ticket() != 0;
  const bool accumulates = mode.accumulation_steps() > 1 && mode.holds_gradients();
  std::int64_t largest_passing = in_backward && !accumulates ? mode.delivered_bytes() : 0;
  for (const detail::Param& param : params) {
    if (!param.is_trainable) continue;
    const std::int64_t bytes = param.weights.numel() * param.weights.element_size();
    all += bytes;
    if (!in_backward || (accumulates && !param.rule().is_linear(param))) {
      held += bytes;
      continue;
    }
    largest_passing = std::max(largest_passing, bytes);
    const bool is_summed =
        (accumulates || !mode.holds_gradients()) && param.rule().is_linear(param);
    if (is_summed) held += 4 * param.layout.matrices * param.layout.moments_shard().size();
  }
  report.gradient_bytes = held + largest_passing;
  report.renewal_gradient_bytes =
      accumulates ? std::max(all, report.gradient_bytes) : report.gradient_bytes;
}

std::string readable(std::int64_t bytes) {
  auto size = static_cast<double>(bytes);
  std::ostringstream text;
  for (const std::string_view unit : {"B", "kB", "MB", "GB", "TB"}) {
    if (size < 1000 || unit == "TB") {
      text << std::fixed << std::setprecision(unit == "B" ? 0 : 1) << size << ' ' << unit;
      break;
    }
    size /= 1000;
  }
  return text.str();
}

}  // namespace

std::int64_t detail::state_bytes(const Param& param) {
  std::int64_t bytes = 0;
  for (const auto& [name, tensor] : param.state->tensors)
    bytes += tensor.numel() * tensor.element_size();
  if (param.state->exists()) return bytes;
  for (const Slot& slot : slots_of(param).tensors) {
    bytes +=
        c10::multiply_integers(slot.sizes) * static_cast<std::int64_t>(c10::elementSize(slot.type));
  }
  return bytes;
}

MemoryReport detail::memory_report(const Engine& engine, Params all,
                                   std::span<const GroupOutline> groups) {
  MemoryReport report;
  report.workspace_bytes = engine.workspace_bytes();
  count_gradients(all, engine.backward, report);
  auto next = all.begin();
  for (const auto& [name, size] : groups) {
    MemoryReport::Group row;
    row.name = name.empty() ? c10::str("group ", report.groups.size()) : name;
    for (std::size_t i = 0; i < size; ++i) {
      const Param& param = *next++;
      if (!param.state->exists() && !param.is_trainable) continue;
      ++row.tensors;
      if (param.layout.projected()) {
        ++row.projected;
        row.rank = param.options->projection()->rank;
      }
      row.parameters += param.weights.numel();
      row.state_bytes += state_bytes(param);
      row.adamw_bytes += 2 * param.weights.numel() * param.weights.element_size();
    }
    report.state_bytes += row.state_bytes;
    report.adamw_bytes += row.adamw_bytes;
    report.groups.push_back(row);
  }
  return report;
}

std::ostream& operator<<(std::ostream& out, const MemoryReport& report) {
  MemoryReport::Group total;
  total.name = "total";
  total.state_bytes = report.state_bytes;
  total.adamw_bytes = report.adamw_bytes;
  std::size_t name_width = std::string_view("workspace").size();
  for (const auto& group : report.groups) {
    total.tensors += group.tensors;
    total.projected += group.projected;
    total.parameters += group.parameters;
    name_width = std::max(name_width, group.name.size());
  }
  std::ostringstream table;
  auto line = [&](const std::string& name, const auto&... cells) {
    table << std::left << std::setw(static_cast<int>(name_width)) << name << std::right;
    ((table << std::setw(12) << cells), ...);
  };
  auto row = [&](const MemoryReport::Group& group) {
    line(group.name, group.tensors, group.projected, group.rank ? std::to_string(*group.rank) : "-",
         group.parameters, readable(group.state_bytes), readable(group.adamw_bytes));
    table << '\n';
  };
  line("group", "tensors", "projected", "rank", "parameters", "state", "AdamW");
  table << '\n';
  for (const auto& group : report.groups) row(group);
  row(total);
  line("gradients", "", "", "", "", readable(report.gradient_bytes));
  if (report.renewal_gradient_bytes > report.gradient_bytes) {
    table << " (" << readable(report.renewal_gradient_bytes) << " in a step that renews)";
  }
  table << '\n';
  line("workspace", "", "", "", "", readable(report.workspace_bytes));
  return out << table.str();
}

}  // namespace slimstep
