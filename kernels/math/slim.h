// Slim's arithmetic. The numbered steps are those of docs/slim.md.
#pragma once

#include <cmath>

#include "kernels/math/adam.h"
#include "kernels/slim_job.h"

namespace slimstep::kernels::SLIMSTEP_TARGET {

/// 1. What a column's gradient is divided by, from the averages of earlier steps.
class ColumnScaling {
 public:
  ColumnScaling() = default;
  explicit SLIMSTEP_INLINE ColumnScaling(float level)
      : per_level_(level > 0 ? 1 / level : 0), floor_(level > 0 ? 1e-4F : 1) {}

  [[nodiscard]] SLIMSTEP_INLINE Floats squared_divisor(Floats average) const {
    return average * per_level_ + floor_;
  }
  [[nodiscard]] SLIMSTEP_INLINE Floats factor(Floats average) const {
    return inverse_root(squared_divisor(average));
  }

 private:
  float per_level_, floor_;
};

/// What a row does, given the sum of its X² before clipping.
class RowScaling {
 public:
  RowScaling() = default;
  explicit SLIMSTEP_INLINE RowScaling(const SlimJob& job)
      : size_(job.step.size * job.clip.value()),
        per_sum_(job.clip.value() * job.clip.value()),
        per_col_(1 / static_cast<float>(job.shard.global_cols)),
        per_weight_(1 / (job.beta2 * job.history->weight + job.one_minus_beta2)) {}

  /// A clipping factor that is NaN makes no row usable.
  template <class Sums>
  [[nodiscard]] SLIMSTEP_INLINE auto is_usable(Sums sum) const {
    return sum + 0 * per_sum_ <= kLargestSquare;
  }

  /// 2. x
  template <class Sums>
  [[nodiscard]] SLIMSTEP_INLINE Sums mean_square(Sums sum) const {
    return sum * per_sum_ * per_col_;
  }

  /// 2 to 4. What X is multiplied by.
  [[nodiscard]] SLIMSTEP_INLINE float step_size(const SlimJob& job, float average,
                                                float sum) const {
    const float x = mean_square(sum);
    const float v = (job.beta2 * average + job.one_minus_beta2 * x) * per_weight_;
    return size_ / (sqrtf(greater(v, x * job.per_squared_cap)) + 1e-12F);
  }

 private:
  float size_, per_sum_, per_col_, per_weight_;
};

/// A whole matrix's sums of G² and of X², before clipping.
struct SlimSums {
  double gradient = 0, scaled = 0;
};

/// 5 and 6. How a step enters the averages.
class Averaging {
 public:
  SLIMSTEP_INLINE Averaging(const SlimJob& job, SlimSums sums) : rows_(job), next(*job.history) {
    constexpr float kLeastLevel = 1e-36F, kMostGrowth = 100, kSurprise = 1e4F, kMostSurprises = 10;
    const double clip = job.clip.value();
    const double per_sum = clip * clip / static_cast<double>(job.shard.global_rows);
    const double per_total = per_sum / static_cast<double>(job.shard.global_cols);
    const double level = sums.gradient * per_total;
    is_usable = level >= kLeastLevel && level <= kLargestSquare;
    const bool is_surprise =
        level > next.level * double{kSurprise} || level * kSurprise < next.level;
    next.surprises = is_surprise ? next.surprises + 1 : 0;
    if (next.level == 0 || next.surprises >= kMostSurprises) {
      next = {0, static_cast<float>(level), 0};
      per_col_sum_ = static_cast<float>(per_sum);
      return;
    }
    const double share = lesser(1.0, double{kMostGrowth} * next.level / level);
    // A spike in a quiet column is far larger in X than in G.
    const double row_share =
        lesser(1.0, double{kMostGrowth} * next.level / (sums.scaled * per_total));
    next.weight = job.beta2 * next.weight + job.one_minus_beta2;
    const float entering = lesser(job.one_minus_beta2 / next.weight, 1.0F);
    kept_of_col_ = 1 - entering;
    per_col_sum_ = static_cast<float>(entering * share * per_sum);
    kept_of_row_ = job.beta2;
    per_mean_square_ = static_cast<float>(job.one_minus_beta2 * row_share);
    next.level = static_cast<float>(double{kept_of_col_} * next.level + entering * share * level);
  }

  [[nodiscard]] SLIMSTEP_INLINE Floats of_row(Floats last, Floats sum) const {
    const Floats stays = next.weight > 0 ? last : Floats{};
    return rows_.is_usable(sum) ? kept_of_row_ * last + per_mean_square_ * rows_.mean_square(sum)
                                : stays;
  }

  [[nodiscard]] SLIMSTEP_INLINE Floats of_col(Floats last, Floats sum) const {
    return kept_of_col_ * last + per_col_sum_ * sum;
  }

 private:
  RowScaling rows_;
  float kept_of_row_ = 0, per_mean_square_ = 0;
  float kept_of_col_ = 0, per_col_sum_ = 0;

 public:
  bool is_usable;  ///< If not, nothing may change.
  SlimHistory next;
};

}  // namespace slimstep::kernels::SLIMSTEP_TARGET
