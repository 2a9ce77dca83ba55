#include "csrc/projections/renewal.h"

#include <ATen/ops/aminmax.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/tensor.h>
#include <ATen/ops/where.h>
#include <ATen/ops/zeros.h>
#include <c10/core/DeviceGuard.h>

#include "csrc/ops/subspace.h"
#include "csrc/projections/basis.h"
#include "csrc/sharding/collectives.h"

namespace slimstep::detail {
namespace {

constexpr std::int64_t kExtraColumns = 16;
constexpr double kSettledCosine = 0.4;

/// Normal columns from the parameter's own generator, so that a resumed run draws the same ones.
at::Tensor random_columns(const Parameter& param, std::int64_t matrix, std::int64_t rows,
                          std::int64_t cols, const ops::Device& device) {
  at::Tensor out = at::empty({rows, cols}, at::dtype(at::kFloat).device(device.id));
  device.run_one(&kernels::Backend::generate,
                 {.key = static_cast<std::uint64_t>(param.state->key),
                  .renewal = static_cast<std::uint32_t>(param.state->renewals),
                  .matrix = static_cast<std::uint32_t>(param.layout.first_matrix + matrix),
                  .count = out.numel(),
                  .rank = rows,
                  .out = out.data_ptr()});
  return out;
}

/// Whether subspace iteration is asked for or, under "auto", is the faster at this shape.
bool iterates(const Parameter& param) {
  const SvdMethod method = param.settings->svd_method;
  if (method != SvdMethod::Auto) return method == SvdMethod::Randomized;
  const kernels::Shard whole = param.layout.whole();
  const std::int64_t smaller = std::min(whole.rows, whole.cols);
  return smaller > 256 && 2 * (param.layout.rank + kExtraColumns) <= smaller;
}

/// The gradient's leading right singular vectors and, if two-sided, its left ones before them.
/// Empty if it has none, or the solver fails.
std::vector<at::Tensor> leading_vectors(const Parameter& param, std::int64_t matrix,
                                        const at::Tensor& gradient, const ops::Device& device) {
  const auto [least, most] = at::aminmax(gradient.is_contiguous() ? gradient : gradient.t());
  const auto largest = least.abs().maximum(most.abs()).item<float>();
  if (!std::isnormal(largest) || !(largest * largest <= kernels::kLargestSquare)) return {};
  // The solvers' products hold the gradient's square, so they need it in a safe range.
  at::Tensor safe = gradient.to(at::kFloat);
  if (largest < 1e-6 || largest > 1e6) safe = safe.div(largest);
  const std::int64_t rank = param.layout.rank;
  const std::int64_t width = std::min({rank + kExtraColumns, safe.size(0), safe.size(1)});
  try {
    const at::Tensor right =
        iterates(param)
            ? ops::randomized_subspace(safe, rank,
                                       random_columns(param, matrix, safe.size(1), width, device))
            : ops::exact_subspace(safe, rank);
    if (!right.isfinite().all().item<bool>()) return {};
    if (param.layout.two_sided) return {ops::orthonormalized(safe.mm(right)), right};
    return {right};
  } catch (const c10::LinAlgError&) {
    return {};
  }
}

/// Adding zeros is exact, so a sum can stand in for a gather here and for a broadcast below.
at::Tensor gathered(const Layout& layout, const at::Tensor& part) {
  const kernels::Shard& shard = layout.shard;
  at::Tensor whole = at::zeros({shard.global_rows, shard.global_cols}, part.options());
  whole.narrow(0, shard.row_offset, shard.rows).narrow(1, shard.col_offset, shard.cols).copy_(part);
  sum_over_ranks(std::array{Partial{&layout, whole, kOtherParts}});
  return whole;
}

/// `leading_vectors` on the side that is reduced. One rank of a sharded matrix works them out for
/// all, since solvers do not give the same bits everywhere.
std::vector<at::Tensor> agreed_vectors(const Parameter& param, std::int64_t matrix,
                                       const at::Tensor& gradient, const ops::Device& device) {
  const Layout& layout = param.layout;
  auto solve = [&](const at::Tensor& whole) {
    return leading_vectors(param, matrix, layout.side == kernels::Side::Left ? whole.t() : whole,
                           device);
  };
  if (layout.placement == nullptr) return solve(gradient);
  const std::vector<Axis>& axes = layout.placement->axes;
  const bool solves = std::all_of(axes.begin(), axes.end(), [&](const Axis& axis) {
    return axis.coordinate == 0 || layout.ranks_along(axis) == kOtherMatrices;
  });
  const at::Tensor whole = gathered(layout, gradient);
  const std::vector<at::Tensor> found = solves ? solve(whole) : std::vector<at::Tensor>{};
  std::vector<at::Tensor> vectors;
  for (const kernels::Side side : basis_sides(layout)) {
    const at::Tensor sent =
        at::zeros({layout.whole().reduced(side), layout.rank}, whole.options().dtype(at::kFloat));
    if (!found.empty()) sent.copy_(found[vectors.size()]);
    sum_over_ranks(std::array{Partial{&layout, sent, kOtherParts | kReplicas}});
    vectors.push_back(sent);
  }
  if (!vectors.back().any().item<bool>()) vectors.clear();
  return vectors;
}

/// A singular vector's sign is arbitrary, and agreeing with the one it replaces keeps M meaningful.
/// Returns the mean cosine between the old vectors and the new.
double replace_aligned(const Basis& basis, const at::Tensor& vectors, const ops::Device& device) {
  ops::Workspace workspace(device.id);
  const at::Tensor cosines =
      read_whole_basis(basis, at::kFloat, device, workspace).mul(vectors).sum(0);
  write_basis(basis, at::where(cosines.lt(0), vectors.neg(), vectors));
  return cosines.abs().mean().item<double>();
}

/// Returns the mean cosine between the matrix's old and new vectors. On failure, returns nothing
/// and leaves a usable basis.
std::optional<double> renew_matrix(const Parameter& param, std::int64_t matrix,
                                   const at::Tensor& gradient, bool is_first,
                                   const ops::Device& device) {
  const Layout& layout = param.layout;
  const std::vector<at::Tensor> vectors = agreed_vectors(param, matrix, gradient, device);
  const auto sides = basis_sides(layout);
  double cosine_sum = 0;
  for (std::size_t i = 0; i < sides.size(); ++i) {
    const Basis basis{param, matrix, sides[i]};
    if (!vectors.empty()) {
      cosine_sum += replace_aligned(basis, vectors[i], device);
    } else if (is_first) {
      write_basis(basis,
                  ops::orthonormalized(random_columns(
                      param, matrix, layout.whole().reduced(sides[i]), layout.rank, device)));
    }
  }
  if (vectors.empty()) return std::nullopt;
  return cosine_sum / static_cast<double>(sides.size());
}

/// Doubles the gap between renewals once they have stopped moving the basis much.
void note_cosine(const Parameter& param, double cosine) {
  const at::Tensor& recent = param.state->basis_cosines;
  recent.copy_(recent.roll(1));
  recent[0].fill_(cosine);
  if (param.settings->lazy_renewal && recent.min().item<double>() >= 0 &&
      recent.mean().item<double>() >= kSettledCosine) {
    ++param.state->gap_doublings;
  }
}

struct Tally {
  double renewed = 0, failed = 0, cosine_sum = 0;
};

/// Ranks that hold other matrices of a stack must agree on when the next renewal is.
Tally over_stack(const Tally& own, const Parameter& param) {
  const at::Tensor sums = at::tensor({own.renewed, own.failed, own.cosine_sum},
                                     param.tensor.options().dtype(at::kDouble));
  sum_over_ranks(std::array{Partial{&param.layout, sums, kOtherMatrices}});
  return {sums[0].item<double>(), sums[1].item<double>(), sums[2].item<double>()};
}

/// Renews every matrix's basis if `all`, and otherwise those whose last renewal failed.
void renew_basis(const Parameter& param, bool all) {
  const c10::DeviceGuard guard(param.tensor.device());
  const ops::Device device = ops::Device::open(param.tensor.device());
  const at::Tensor gradients = param.tensor.grad().resolve_neg().contiguous();
  const Layout& layout = param.layout;
  ParamState& state = *param.state;
  const bool is_first = all && state.renewals == 1;
  const at::Tensor stale = state.basis_stale.to(at::kCPU, at::kBool, false, /*copy=*/true);
  const at::Tensor matrices =
      gradients.view({layout.matrices, layout.shard.rows, layout.shard.cols});
  Tally tally;
  for (std::int64_t matrix = 0; matrix < layout.matrices; ++matrix) {
    bool& is_stale = stale.data_ptr<bool>()[matrix];
    if (!all && !is_stale) continue;
    const auto cosine = renew_matrix(param, matrix, matrices[matrix], is_first, device);
    is_stale = !cosine;
    ++(is_stale ? tally.failed : tally.renewed);
    tally.cosine_sum += cosine.value_or(0);
  }
  if (layout.placement != nullptr && layout.is_stack) tally = over_stack(tally, param);
  state.basis_stale.copy_(stale);
  state.stale_count = static_cast<std::int64_t>(tally.failed);
  if (all && !is_first && tally.renewed > 0) note_cosine(param, tally.cosine_sum / tally.renewed);
}

bool is_due(const Parameter& param, std::int64_t step) {
  const ParamState& state = *param.state;
  const std::int64_t doublings = std::clamp<std::int64_t>(state.gap_doublings, 0, 62);
  return state.renewals == 0 ||
         (step - state.renewed_at) >> doublings >= param.settings->update_proj_gap;
}

}  // namespace

bool next_step_renews(const Parameter& param) {
  return is_due(param, param.state->step + 1) || param.state->stale_count > 0;
}

void renew_if_due(const Parameter& param) {
  ParamState& state = *param.state;
  if (!next_step_renews(param)) return;
  const bool due = is_due(param, state.step + 1);
  if (due) ++state.renewals;
  try {
    if (param.layout.basis_bits != 0) renew_basis(param, due);
  } catch (...) {
    // Running out of memory is likeliest here, and the next step must then try again.
    if (due) --state.renewals;
    throw;
  }
  if (due) state.renewed_at = state.step + 1;
}

}  // namespace slimstep::detail
