// A parameter's state, and the names under which Python and archives hold it.
#pragma once

#include <slimstep/options.h>

#include <array>

namespace slimstep::detail {

inline constexpr std::int64_t kFormatVersion = 1;

/// A number that the state does not have.
inline constexpr std::int64_t kAbsent = -1;

struct ParamState : torch::optim::OptimizerCloneableParamState<ParamState> {
  std::int64_t version = kAbsent, method = kAbsent;
  std::int64_t key = kAbsent, step = kAbsent;
  std::int64_t skipped = kAbsent, consecutive_skips = kAbsent;

  // Only when projected: what the state was made for, and when P changes.
  std::int64_t rows = kAbsent, cols = kAbsent;
  std::int64_t rank = kAbsent, proj = kAbsent, proj_type = kAbsent, stacked = kAbsent;
  std::int64_t renewals = kAbsent, renewed_at = kAbsent;

  // Only with an SVD basis.
  std::int64_t gap_doublings = kAbsent, stale_count = kAbsent;

  at::Tensor exp_avg, exp_avg_sq, moment_scales;
  at::Tensor exp_avg_sq_row, exp_avg_sq_col;
  at::Tensor update_norm;
  at::Tensor basis, basis_ranges, left_basis, left_basis_ranges, basis_stale, basis_cosines;

  void serialize(torch::serialize::InputArchive& archive) override;
  void serialize(torch::serialize::OutputArchive& archive) const override;
};

template <class T>
struct Field {
  const char* name;
  T ParamState::*member;
};

#define SLIMSTEP_FIELD(name) \
  { #name, &ParamState::name }

inline constexpr auto kNumberFields = std::to_array<Field<std::int64_t>>({
    SLIMSTEP_FIELD(version),
    SLIMSTEP_FIELD(method),
    SLIMSTEP_FIELD(key),
    SLIMSTEP_FIELD(step),
    SLIMSTEP_FIELD(skipped),
    SLIMSTEP_FIELD(consecutive_skips),
    SLIMSTEP_FIELD(rows),
    SLIMSTEP_FIELD(cols),
    SLIMSTEP_FIELD(rank),
    SLIMSTEP_FIELD(proj),
    SLIMSTEP_FIELD(proj_type),
    SLIMSTEP_FIELD(stacked),
    SLIMSTEP_FIELD(renewals),
    SLIMSTEP_FIELD(renewed_at),
    SLIMSTEP_FIELD(gap_doublings),
    SLIMSTEP_FIELD(stale_count),
});

inline constexpr auto kTensorFields = std::to_array<Field<at::Tensor>>({
    SLIMSTEP_FIELD(exp_avg),
    SLIMSTEP_FIELD(exp_avg_sq),
    SLIMSTEP_FIELD(moment_scales),
    SLIMSTEP_FIELD(exp_avg_sq_row),
    SLIMSTEP_FIELD(exp_avg_sq_col),
    SLIMSTEP_FIELD(update_norm),

    SLIMSTEP_FIELD(basis),
    SLIMSTEP_FIELD(basis_ranges),
    SLIMSTEP_FIELD(left_basis),
    SLIMSTEP_FIELD(left_basis_ranges),
    SLIMSTEP_FIELD(basis_stale),
    SLIMSTEP_FIELD(basis_cosines),
});

#undef SLIMSTEP_FIELD

/// One tensor that a parameter's state must have.
struct Slot {
  /// What a sharded parameter's ranks hold different parts of.
  enum class Cut : std::uint8_t { Never, Stack, Moments, Batches };
  at::Tensor ParamState::*member;
  at::DimVector sizes;
  at::ScalarType type;
  double initial = 0;
  Cut cut = Cut::Stack;

  [[nodiscard]] const char* name() const;
  [[nodiscard]] std::int64_t bytes() const;
};

using Slots = c10::SmallVector<Slot, 8>;

using StateMap = ska::flat_hash_map<void*, std::unique_ptr<torch::optim::OptimizerParamState>>;

/// Null if the parameter has had no step.
ParamState* find_state(const StateMap& states, const at::Tensor& param);

}  // namespace slimstep::detail
