#include "csrc/engine/clipping/norms.h"

#include <ATen/ops/empty.h>
#include <ATen/ops/zeros.h>
#include <c10/core/DeviceGuard.h>

#include "csrc/engine/rule.h"
#include "csrc/ops/norm.h"

namespace slimstep::detail {
namespace {

constexpr Ranks kOtherShards = kOtherMatrices | kOtherParts;

bool are_summed_alike(const Param& a, const Param& b) {
  const Axes axes = a.layout.axes_of(kOtherShards);
  if (a.device() != b.device() || axes != b.layout.axes_of(kOtherShards)) return false;
  for (std::size_t index = 0; axes.any() && index < a.layout.placement->axes.size(); ++index) {
    if (axes[index] &&
        a.layout.placement->axes[index].group != b.layout.placement->axes[index].group)
      return false;
  }
  return true;
}

/// Floats for all of the parameter's matrices, if its rule measures it.
std::optional<std::int64_t> measured_by_rule(const Param& param) {
  if (param.accumulated || !param.rule().measures_gradient(param)) return std::nullopt;
  return param.layout.matrices * param.layout.channels();
}

/// A sum of R has no gradient, and stands in for it inside the subspace.
const at::Tensor& measurand(const Param& param) {
  return param.accumulated ? param.accumulated->values : param.gradient;
}

}  // namespace

Norms::Norms(const std::vector<Param*>& params, bool apart) {
  for (Param* param : params) {
    const auto found = std::find_if(sets_.begin(), sets_.end(), [&](const Set& set) {
      return !apart && are_summed_alike(*set.params.front(), *param);
    });
    (found == sets_.end() ? sets_.emplace_back() : *found).params.push_back(param);
  }
  for (Set& set : sets_) measure(set);
}

void Norms::measure(Set& set) {
  const at::Device device = set.params.front()->device();
  const c10::DeviceGuard guard(device);
  std::int64_t own = 0;
  std::int64_t rules = 0;
  for (const Param* param : set.params) {
    const std::optional<std::int64_t> count = measured_by_rule(*param);
    (count ? rules : own) += count.value_or(ops::NormPass::floats_for(measurand(*param)));
  }
  const auto floats = at::dtype(at::kFloat).device(device);
  set.norms = at::empty({own + rules}, floats);
  set.kept = at::empty({rules}, floats);
  ops::NormPass pass(ops::element<float>(set.norms, rules), device);
  std::int64_t first = 0;
  for (Param* param : set.params) {
    if (const std::optional<std::int64_t> count = measured_by_rule(*param)) {
      param->measured = {ops::element<float>(set.norms, first),
                         ops::element<float>(set.kept, first)};
      first += *count;
    } else {
      pass.add(measurand(*param));
    }
  }
  pass.run();
}

std::vector<at::Tensor> Norms::terms() const {
  std::vector<at::Tensor> sums;
  std::vector<Partial> partials;
  for (const Set& set : sets_) {
    const auto is_plain = [](const Param* it) {
      return !it->accumulated && it->layout.placement == nullptr;
    };
    if (std::all_of(set.params.begin(), set.params.end(), is_plain)) {
      sums.push_back(set.norms);
      continue;
    }
    const at::Tensor& sum = sums.emplace_back(set.norms.sum(at::kDouble));
    for (const Param* param : set.params) {
      if (!param->accumulated) continue;
      const Accumulated& own = *param->accumulated;
      if (own.outside.defined()) sum.add_(own.outside);
      if (const double copies = param->layout.copies_of_projection(); copies > 1) {
        sum.sub_(ops::squared_norm(own.values), 1 - 1 / copies);
      }
    }
    partials.push_back(set.params.front()->layout.partial(sum, kOtherShards));
  }
  sum_over_ranks(partials);
  return sums;
}

std::optional<double> max_grad_norm_of(Params all) {
  if (all.empty()) return std::nullopt;
  const std::optional<double> first = all.front().options->common.max_grad_norm;
  for (const Param& param : all) {
    const std::optional<double> own = param.options->common.max_grad_norm;
    TORCH_CHECK_VALUE(own == first,
                      "max_grad_norm must be the same in all groups, since it limits "
                      "their common norm, but it is ",
                      c10::IValue(first), " for ", all.front().describe(), " and ",
                      c10::IValue(own), " for ", param.describe());
  }
  return first;
}

at::Tensor NormSum::add(const at::Tensor& term, double max_norm, bool is_exact,
                        const at::Tensor& least_norm) {
  if (!has_terms()) so_far_ = at::zeros({2}, term.options().dtype(at::kDouble));
  const at::Device device = so_far_.device();
  const c10::DeviceGuard guard(device);
  auto here = [&](const at::Tensor& it) {
    return it.defined() && it.device() != device ? it.to(device) : it;
  };
  const at::Tensor own = here(term);
  const at::Tensor least = here(least_norm);
  const bool is_summed = own.scalar_type() == at::kDouble;
  at::Tensor factor = at::empty({}, at::dtype(at::kFloat).device(device));
  ops::Device::open(device).run_one(
      &kernels::Backend::clip, {.squares = is_summed ? nullptr : own.data_ptr<float>(),
                                .count = is_summed ? 0 : own.numel(),
                                .summed = is_summed ? own.data_ptr<double>() : nullptr,
                                .so_far = ops::element<kernels::NormSoFar>(so_far_),
                                .is_exact = is_exact,
                                .least_norm = least.defined() ? least.data_ptr<double>() : nullptr,
                                .max_norm = max_norm,
                                .factor = factor.data_ptr<float>()});
  return factor;
}

}  // namespace slimstep::detail
