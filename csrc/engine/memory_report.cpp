#include <iomanip>
#include <sstream>

#include "csrc/engine/engine.h"
#include "csrc/engine/storage.h"

namespace slimstep {
namespace {

std::int64_t state_bytes(const detail::Parameter& param) {
  std::int64_t bytes = 0;
  if (param.state == nullptr) {
    for (const detail::Slot& slot : detail::slots_of(param)) bytes += slot.bytes();
    return bytes;
  }
  for (const auto& field : detail::kTensorFields) {
    const at::Tensor& tensor = param.state->*field.member;
    if (tensor.defined()) bytes += tensor.numel() * tensor.element_size();
  }
  return bytes;
}

void count_gradients(const std::vector<detail::Parameter>& params, const detail::BackwardMode& mode,
                     MemoryReport& report) {
  std::int64_t all = 0;
  std::int64_t held = 0;
  std::int64_t largest_passing = 0;
  const bool in_backward = mode.ticket() != 0;
  const bool accumulates = mode.accumulation_steps() > 1;
  for (const detail::Parameter& param : params) {
    if (!param.tensor.requires_grad()) continue;
    const std::int64_t bytes = param.tensor.numel() * param.tensor.element_size();
    all += bytes;
    if (!in_backward || (accumulates && !is_linear(param))) {
      held += bytes;
      continue;
    }
    largest_passing = std::max(largest_passing, bytes);
    if (accumulates) held += 4 * param.layout.matrices * param.layout.moments_shard().size();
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

MemoryReport Optimizer::memory_report() const {
  MemoryReport report;
  report.workspace_bytes = engine_->workspace_bytes();
  const std::vector<detail::Parameter> params = engine_->parameters(*this);
  count_gradients(params, engine_->backward, report);
  auto next = params.begin();
  for (const auto& group : param_groups_) {
    MemoryReport::Group row;
    row.name = c10::str("group ", report.groups.size());
    for (std::size_t i = 0; i < group.params().size(); ++i) {
      const detail::Parameter& param = *next++;
      if (!param.settings->group_name.empty()) row.name = param.settings->group_name;
      if (param.state == nullptr && !param.tensor.requires_grad()) continue;
      ++row.tensors;
      if (param.layout.projected()) {
        ++row.projected;
        row.rank = param.settings->rank;
      }
      row.parameters += param.tensor.numel();
      row.state_bytes += state_bytes(param);
      row.adamw_bytes += 2 * param.tensor.numel() * param.tensor.element_size();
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
