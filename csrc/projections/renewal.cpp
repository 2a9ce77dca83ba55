#include "csrc/projections/renewal.h"

#include <ATen/ops/aminmax.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/tensor.h>
#include <ATen/ops/where.h>
#include <ATen/ops/zeros.h>
#include <c10/core/DeviceGuard.h>

#include "csrc/formats/basis.h"
#include "csrc/ops/subspace.h"

namespace slimstep::detail {
namespace {

constexpr std::int64_t kExtraColumns = 16;
constexpr double kSettledCosine = 0.4;
constexpr std::int64_t kCosineWindow = 5;  ///< How many renewals `lazy_renewal` looks back on.

bool has_basis(const Param& param) { return param.options->projection()->proj == Projection::Svd; }

/// Normal columns from the parameter's own generator, so that a resumed run draws the same ones.
at::Tensor random_columns(const Param& param, std::int64_t matrix, std::int64_t rows,
                          std::int64_t cols, const ops::Device& device) {
  at::Tensor out = at::empty({rows, cols}, at::dtype(at::kFloat).device(device.id));
  device.run_one(&kernels::Backend::generate,
                 {.key = static_cast<std::uint64_t>(param.state->key),
                  .renewal = static_cast<std::uint32_t>(param.state->number("renewals")),
                  .matrix = static_cast<std::uint32_t>(param.layout.first_matrix + matrix),
                  .count = out.numel(),
                  .rank = rows,
                  .out = out.data_ptr()});
  return out;
}

/// Whether subspace iteration is asked for or, under "auto", is the faster at this shape.
bool iterates(const Param& param) {
  const SvdMethod method = param.options->projection()->svd_method;
  if (method != SvdMethod::Auto) return method == SvdMethod::Randomized;
  const kernels::Shard whole = param.layout.whole();
  const std::int64_t smaller = std::min(whole.rows, whole.cols);
  return smaller > 256 && 2 * (param.layout.rank + kExtraColumns) <= smaller;
}

/// The gradient's leading right singular vectors and, if two-sided, its left ones before them.
/// Empty if it has none, or the solver fails.
std::vector<at::Tensor> leading_vectors(const Param& param, std::int64_t matrix,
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

/// `solve`'s vectors, or none. One rank of a sharded matrix works them out for all, since solvers
/// do not give the same bits everywhere.
template <class Solve>
std::vector<at::Tensor> agreed_vectors(const Layout& layout, const at::Tensor& gradient,
                                       Solve solve) {
  if (layout.placement == nullptr) return solve(gradient);
  const Placement& placement = *layout.placement;
  const kernels::Shard whole = layout.whole();
  std::vector<at::Tensor> vectors;
  if (is_first_on(placement, layout.axes_of(kReplicas))) {
    const Cuts cuts =
        placement.cuts(layout.is_stack ? at::DimVector{-1, 0, 1} : at::DimVector{0, 1});
    std::optional<at::Tensor> all = gathered(placement, cuts, {whole.rows, whole.cols}, gradient);
    if (all) vectors = solve(*all = all->contiguous());
  }
  const auto sides = basis_sides(layout);
  vectors.resize(sides.size());
  for (std::size_t i = 0; i < sides.size(); ++i) {
    const at::Tensor sent = gradient.new_zeros({whole.reduced(sides[i]), layout.rank}, at::kFloat);
    vectors[i] = vectors[i].defined() ? sent.copy_(vectors[i]) : sent;
    broadcast(placement, layout.axes_of(kOtherParts | kReplicas), sent);
  }
  if (gradient.is_meta() || !vectors.back().any().item<bool>()) vectors.clear();
  return vectors;
}

/// A singular vector's sign is arbitrary, and agreeing with the one it replaces keeps M meaningful.
/// Returns the mean cosine between the old vectors and the new, which stays on the device.
at::Tensor replace_aligned(const Basis& basis, const at::Tensor& vectors,
                           const ops::Device& device) {
  ops::Workspace workspace(device.id);
  const at::Tensor cosines = basis.read_whole(at::kFloat, device, workspace).mul(vectors).sum(0);
  basis.write(at::where(cosines.lt(0), vectors.neg(), vectors));
  return cosines.abs().mean().to(at::kDouble);
}

/// Returns the mean cosine between the matrix's old and new vectors. On failure, returns nothing
/// and leaves a usable basis.
std::optional<at::Tensor> renew_matrix(const Param& param, std::int64_t matrix,
                                       const at::Tensor& gradient, bool is_first,
                                       const ops::Device& device) {
  const Layout& layout = param.layout;
  const std::vector<at::Tensor> vectors =
      agreed_vectors(layout, gradient, [&](const at::Tensor& whole) {
        return leading_vectors(param, matrix,
                               layout.side == kernels::Side::Left ? whole.t() : whole, device);
      });
  const auto sides = basis_sides(layout);
  at::Tensor cosine_sum = gradient.new_zeros({}, at::kDouble);
  for (std::size_t i = 0; i < sides.size(); ++i) {
    const Basis basis{layout, *param.state, matrix, sides[i]};
    if (!vectors.empty()) {
      cosine_sum.add_(replace_aligned(basis, vectors[i], device));
    } else if (is_first) {
      basis.write(ops::orthonormalized(
          random_columns(param, matrix, layout.whole().reduced(sides[i]), layout.rank, device)));
    }
  }
  if (vectors.empty()) return std::nullopt;
  return cosine_sum.div(static_cast<double>(sides.size()));
}

/// Doubles the gap between renewals once they have stopped moving the basis much.
void note_cosine(const Param& param, const at::Tensor& cosine) {
  const at::Tensor& recent = param.state->tensor("basis_cosines");
  recent.copy_(recent.roll(1));
  recent[0].copy_(cosine);
  if (param.options->projection()->lazy_renewal &&
      recent.min()
          .ge(0)
          .logical_and(recent.mean().to(at::kDouble).ge(kSettledCosine))
          .item<bool>()) {
    ++param.state->numbers.at("gap_doublings");
  }
}

struct Tally {
  at::Tensor cosine_sum;
  double renewed = 0, failed = 0;
};

/// Ranks that hold other matrices of a stack must agree on when the next renewal is.
Tally over_stack(const Tally& own, const Param& param) {
  const at::Tensor sums = at::tensor({0.0, own.renewed, own.failed}, own.cosine_sum.options());
  sums[0].copy_(own.cosine_sum);
  sum_over_ranks(std::array{param.layout.partial(sums, kOtherMatrices)});
  const at::Tensor counts = sums.cpu();
  return {sums[0], counts[1].item<double>(), counts[2].item<double>()};
}

enum class Need : std::uint8_t { None, Renewal, Gradient };

/// What each matrix needs between two renewals. A stack's idle experts share their waits.
at::Tensor needs_of(const Param& param, const at::Tensor& matrices) {
  const at::Tensor needs = param.state->tensor("basis_stale").to(at::kByte);
  at::Tensor on_host = needs.cpu();
  // A shard's zeros say nothing of the whole.
  if (param.layout.placement != nullptr || matrices.numel() == 0) return on_host;
  for (std::int64_t matrix = 0; matrix < matrices.size(0); ++matrix) {
    if (*ops::element<Need>(on_host, matrix) == Need::None) continue;
    const auto [least, most] = at::aminmax(matrices[matrix]);
    needs[matrix].add_(least.eq(0).logical_and(most.eq(0)));
  }
  return needs.cpu();
}

/// Renews every matrix's basis if `all`, and otherwise those whose last renewal failed.
void renew_basis(const Param& param, bool all) {
  const c10::DeviceGuard guard(param.device());
  const ops::Device device = ops::Device::open(param.device());
  const at::Tensor gradients = param.gradient.resolve_neg().contiguous();
  const Layout& layout = param.layout;
  State& state = *param.state;
  const bool is_first = all && state.number("renewals") == 1;
  const at::Tensor matrices =
      gradients.view({layout.matrices, layout.shard.rows, layout.shard.cols});
  const at::Tensor needs = all ? at::Tensor() : needs_of(param, matrices);
  const at::Tensor& stale = state.tensor("basis_stale");
  Tally tally{gradients.new_zeros({}, at::kDouble)};
  for (std::int64_t matrix = 0; matrix < layout.matrices; ++matrix) {
    const Need need = all ? Need::Renewal : *ops::element<Need>(needs, matrix);
    if (need == Need::Gradient) ++tally.failed;
    if (need != Need::Renewal) continue;
    const auto cosine = renew_matrix(param, matrix, matrices[matrix], is_first, device);
    stale[matrix].fill_(!cosine);
    ++(cosine ? tally.renewed : tally.failed);
    if (cosine) tally.cosine_sum.add_(*cosine);
  }
  if (layout.placement != nullptr && layout.is_stack) tally = over_stack(tally, param);
  state.numbers.at("stale_count") = static_cast<std::int64_t>(tally.failed);
  if (all && !is_first && tally.renewed > 0)
    note_cosine(param, tally.cosine_sum.div(tally.renewed));
}

bool is_due(const Param& param) {
  const State& state = *param.state;
  const std::int64_t doublings = std::clamp<std::int64_t>(state.number("gap_doublings"), 0, 62);
  return state.number("renewals") == 0 || (state.step + 1 - state.number("renewed_at")) >>
                                              doublings >=
                                              param.options->projection()->update_proj_gap;
}

}  // namespace

void list_renewal_slots(const Param& param, Slots& slots) {
  const Layout& layout = param.layout;
  slots.numbers.append({{"renewals"}, {"renewed_at"}});
  if (!has_basis(param)) return;
  slots.numbers.append({{"gap_doublings"}, {"stale_count"}});
  list_basis_slots(param, slots);
  slots.tensors.append({{"basis_stale", {layout.matrices}, at::kBool, layout.matrix_dims()},
                        {"basis_cosines", {kCosineWindow}, at::kFloat, {}, /*initial=*/-1}});
}

bool next_step_renews(const Param& param) {
  return is_due(param) || param.state->number("stale_count") > 0;
}

void renew_if_due(const Param& param) {
  State& state = *param.state;
  if (!next_step_renews(param)) return;
  const bool due = is_due(param);
  if (due) ++state.numbers.at("renewals");
  try {
    if (has_basis(param)) renew_basis(param, due);
  } catch (...) {
    // Running out of memory is likeliest here, and the next step must then try again.
    if (due) --state.numbers.at("renewals");
    throw;
  }
  if (due) state.numbers.at("renewed_at") = state.step + 1;
}

std::int64_t rehearse_renewal(const Param& param) {
  if (!has_basis(param)) return 0;
  const Layout& layout = param.layout;
  agreed_vectors(layout, param.weights.new_empty({layout.shard.rows, layout.shard.cols}),
                 [](const at::Tensor&) { return std::vector<at::Tensor>(); });
  const kernels::Shard whole = layout.whole();
  const std::int64_t gradient = whole.size() * param.weights.element_size();
  const std::int64_t in_fp32 = param.weights.scalar_type() == at::kFloat ? 0 : 4 * whole.size();
  const std::int64_t width = iterates(param) ? layout.rank + kExtraColumns : 0;
  return (whole.size() > layout.shard.size() ? gradient : 0) + in_fp32 +
         ops::subspace_bytes(whole.channels(layout.side), whole.reduced(layout.side), width);
}

}  // namespace slimstep::detail
