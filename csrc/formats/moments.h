// Moments as a part of any rule's state. The rule never sees which codec they are in.
#pragma once

#include "csrc/engine/rule.h"

namespace slimstep::detail {

void list_moment_options(Options& options, OptionList& list);

/// `exp_avg` and `exp_avg_sq`: of the parameter's shape, or of R's if it is projected.
void list_moment_slots(const Param& param, Slots& slots, bool has_second = true);

kernels::Moments moments_of(const Matrix& matrix);

/// Whether a kernel must walk the matrix's moments row by row.
bool has_runs_by_row(const Param& param);

/// The width of state that no option sets: that of the weights' float type.
std::int64_t natural_bits(const Param& param);

}  // namespace slimstep::detail
