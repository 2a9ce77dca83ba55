// What the kernels are asked to do: pointers, 64-bit sizes and scalars, the same on every backend.
#pragma once

#include <cstdint>

#ifdef __CUDACC__
#define SLIMSTEP_HOST_DEVICE __host__ __device__ __forceinline__
#else
#define SLIMSTEP_HOST_DEVICE inline __attribute__((always_inline))
#endif

namespace slimstep::kernels {

enum class Dtype : std::uint8_t { F32, BF16, F16 };
enum class StateFormat : std::uint8_t { F32, BF16, Int8 };

/// Right: R = G·P and a channel is a row. Left: R = Gᵀ·P and a channel is a column.
/// Either way R is stored as channels × rank.
enum class Side : std::uint8_t { Right, Left };

/// Elementwise kernels work in runs of this many elements: one warp's share on a GPU.
inline constexpr int kRunLength = 256;
inline constexpr int kHalfRun = kRunLength / 2;

/// A gradient whose square, or a channel whose squared norm, is above this counts as not finite.
/// The margin below fp32's largest value absorbs rounding and sums over shards.
inline constexpr float kLargestSquare = 1e36F;

/// A dense row-major matrix of `rows` × `cols`, and its place in the whole one.
struct Shard {
  std::int64_t rows = 0, cols = 0;
  std::int64_t global_rows = 0, global_cols = 0;
  std::int64_t row_offset = 0, col_offset = 0;

  static constexpr Shard whole(std::int64_t rows, std::int64_t cols) {
    return {rows, cols, rows, cols, 0, 0};
  }
  [[nodiscard]] SLIMSTEP_HOST_DEVICE std::int64_t size() const { return rows * cols; }
  [[nodiscard]] SLIMSTEP_HOST_DEVICE std::int64_t channels(Side side) const {
    return side == Side::Right ? rows : cols;
  }
  [[nodiscard]] SLIMSTEP_HOST_DEVICE std::int64_t reduced(Side side) const {
    return side == Side::Right ? cols : rows;
  }
  [[nodiscard]] SLIMSTEP_HOST_DEVICE std::int64_t reduced_offset(Side side) const {
    return side == Side::Right ? col_offset : row_offset;
  }
  [[nodiscard]] SLIMSTEP_HOST_DEVICE std::int64_t global_index(std::int64_t row,
                                                               std::int64_t col) const {
    return (row_offset + row) * global_cols + col_offset + col;
  }
  [[nodiscard]] SLIMSTEP_HOST_DEVICE std::int64_t global_index(std::int64_t local) const {
    return cols == global_cols ? row_offset * cols + local
                               : global_index(local / cols, local % cols);
  }
};

struct Input {
  const void* data = nullptr;
  Dtype dtype = Dtype::F32;
};

/// What the gradient counts as multiplied by. The kernels fold it into their scalars.
struct Clip {
  const float* factor = nullptr;  ///< In the device's memory, or null for 1. NaN cancels the step.

  [[nodiscard]] SLIMSTEP_HOST_DEVICE float value() const { return factor != nullptr ? *factor : 1; }
};

/// A value is code·scale + offset.
struct AffineRange {
  float scale, offset;
};

struct Weights {
  void* data = nullptr;
  Dtype dtype = Dtype::F32;
  bool stochastic = true;
  std::uint32_t noise_seed = 0;
  AffineRange* ranges = nullptr;  ///< With one for each run of each row, `data` is int8 codes.

  [[nodiscard]] SLIMSTEP_HOST_DEVICE bool is_int8() const { return ranges != nullptr; }
};

/// What the 8-bit codes of one run are relative to.
struct MomentScales {
  float first_most, second_most, second_least;
};

struct Moments {
  void* first = nullptr;
  void* second = nullptr;  ///< Adafactor has none.
  MomentScales* scales = nullptr;
  StateFormat format = StateFormat::F32;
  bool stochastic = true;
  std::uint32_t noise_seed = 0;
};

/// 1 − β is given apart, because fp32 would lose most of its digits in the subtraction.
struct AdamScalars {
  float beta1 = 0, one_minus_beta1 = 1;
  float beta2 = 0, one_minus_beta2 = 1;
  float eps = 0;

  [[nodiscard]] SLIMSTEP_HOST_DEVICE AdamScalars clipped(Clip clip) const {
    const float factor = clip.value();
    return {beta1, one_minus_beta1 * factor, beta2, one_minus_beta2 * factor * factor, eps};
  }

  /// For an M that is given in multiples of `unit`.
  [[nodiscard]] SLIMSTEP_HOST_DEVICE AdamScalars in_units(float unit) const {
    return {beta1 * unit, one_minus_beta1, beta2, one_minus_beta2, eps};
  }
};

/// W −= shrink·W + size·direction, which covers decay both before and after the update.
struct StepScalars {
  float size = 0;
  float shrink = 0;
};

enum class Distribution : std::uint8_t { Normal, Sign, Shift };

/// Entries [first, first + count) of a parameter's random sequence for one renewal.
struct GenerateJob {
  Distribution distribution = Distribution::Normal;
  std::uint64_t key = 0;
  std::uint32_t renewal = 0;
  std::uint32_t matrix = 0;  ///< Position in a stack.
  std::int64_t first = 0, count = 0;
  std::int64_t rank = 1;  ///< Normals have variance 1/rank, and shifts lie below it.
  void* out = nullptr;    ///< float, or int32 for shifts.
};

/// One pass over G for its channels' squared norms and, where asked, a cheap projection.
struct ReduceJob {
  Input gradient;
  Shard shard;
  Side side = Side::Right;
  std::int64_t rank = 1;
  /// Per reduced position: P at rank 1, or the sketch's signs. Null for the norms alone.
  const float* factors = nullptr;
  /// The sketch's shifts, starting at the run of `rank` positions in which the shard begins.
  const std::int32_t* shifts = nullptr;
  float* projected = nullptr;
  float* squared_norms = nullptr;
  float* partials = nullptr;  ///< Scratch of `partial_floats(job)`.
  float* skipped = nullptr;   ///< Set to 1 if G is not finite, and otherwise left alone.
};

/// Adam's moments on R. It gives the channel norms of R and of the direction N if asked, and
/// otherwise N itself in R's place. Does nothing if `*skipped`.
struct MomentsJob {
  float* values = nullptr;
  Clip clip = {};  ///< The norms of R are those before it.
  Shard shard;     ///< channels × rank
  Moments moments;
  AdamScalars adam;
  float* input_norms = nullptr;  ///< Squared, per channel. Both or neither.
  float* direction_norms = nullptr;
  const float* skipped = nullptr;
};

/// Sums over channels of ‖R_c‖², ‖N_c‖², ‖G_c‖² and s_c²·‖G_c‖².
struct NormTotals {
  double input, direction, gradient, update;
};

/// APOLLO's scale for each channel, limiter included. Does nothing if `*skipped`.
struct ScalesJob {
  std::int64_t channels = 0;
  const float* input_norms = nullptr;
  const float* direction_norms = nullptr;
  const float* gradient_norms = nullptr;
  Clip clip = {};
  NormTotals* totals = nullptr;
  float* scales = nullptr;
  float* update_norm = nullptr;  ///< The limiter's memory; negative until it is set.
  bool per_channel = true;
  bool limit = true;
  /// A sharded step runs the two halves apart, and sums `totals` over the ranks in between.
  bool sum_totals = true, write_scales = true;
  float before_limiter = 1, after_limiter = 1;
  /// The limiter goes by at least `floor`, times ‖G‖/‖R‖ up to `most_floor_gain`.
  float floor = 0, most_floor_gain = 1;
  const float* skipped = nullptr;
};

/// Steps W along `direction`, times its channel's scale. Does nothing if `*skipped`.
struct UpdateJob {
  Weights weights;
  Input direction;
  Shard shard;
  Side side = Side::Right;
  const float* scales = nullptr;  ///< Null for none.
  StepScalars step;
  const float* skipped = nullptr;
  const StepScalars* shrink_from = nullptr;  ///< In the device's memory; it overrides `step`'s.

  [[nodiscard]] SLIMSTEP_HOST_DEVICE StepScalars scalars() const {
    return {step.size, shrink_from != nullptr ? shrink_from->shrink : step.shrink};
  }
};

/// A whole AdamW step. Elements whose gradient is not finite stay as they are, and set `*skipped`.
struct AdamWJob {
  Weights weights;
  Input gradient;
  Clip clip = {};
  Shard shard;
  Moments moments;
  AdamScalars adam;
  StepScalars step;
  float* skipped = nullptr;
  /// In the device's memory. It overrides `adam`'s, and the job then does nothing if `*skipped`.
  const float* beta1_from = nullptr;

  [[nodiscard]] SLIMSTEP_HOST_DEVICE bool is_cancelled() const {
    return (beta1_from != nullptr && *skipped != 0) || !(clip.value() >= 0);
  }
  [[nodiscard]] SLIMSTEP_HOST_DEVICE AdamScalars scalars() const {
    if (beta1_from == nullptr) return adam.clipped(clip);
    return AdamScalars{*beta1_from, 1 - *beta1_from, adam.beta2, adam.one_minus_beta2, adam.eps}
        .clipped(clip);
  }
};

/// ⟨G, G − D⟩ and ‖G − D‖².
struct ConjugateTotals {
  double overlap, distance;
};

/// The λ for which λ·D + (1 − λ)·G is shortest, with D the first moment.
struct ConjugateJob {
  Input gradient;
  Clip clip = {};
  Shard shard;
  Moments moments;            ///< Without a second.
  bool runs_by_row = false;   ///< As they are for int8 weights.
  float* partials = nullptr;  ///< Scratch: two for each of `conjugate_parts(job)`.
  ConjugateTotals* totals = nullptr;
  float* lambda = nullptr;
  float max_lambda = 0;
  /// A sharded step runs the two halves apart, and sums `totals` over the ranks in between.
  bool sum_totals = true, write_lambda = true;
  float* skipped = nullptr;  ///< Set to 1 if G is not finite.
};

/// A sharded step runs Adafactor's stages apart, with sums over the ranks in between.
enum class AdafactorStage : std::uint8_t { All, Factors, Norm, StepSize, Apply };

/// An Adafactor step on X, a batch of matrices one above the other. Does nothing if `*skipped`.
struct AdafactorJob {
  Input input;
  Clip clip = {};
  Shard shard;
  std::int64_t batch_rows = 1;
  float* row_moments = nullptr;
  float* col_moments = nullptr;
  /// Each holds squared norms of X at first (the columns only if there is one matrix).
  float* row_factors = nullptr;
  float* col_factors = nullptr;
  float beta2 = 0, one_minus_beta2 = 1, eps = 0;

  float lr = 0, clip_threshold = 1, weight_decay = 0, least_weight_rms = 0;
  const float* weight_norms = nullptr;  ///< Squared, per row. Null if lr does not scale with W.
  std::int64_t weight_rows = 0, weight_count = 0;

  Moments momentum;  ///< Null `first` for none.
  float beta1 = 0, one_minus_beta1 = 1;

  float* partials = nullptr;    ///< Scratch of `adafactor_parts(job)`.
  StepScalars* step = nullptr;  ///< Written.
  float* out = nullptr;         ///< Takes the update, and may be X. If null, `weights` are stepped.
  Weights weights;
  const float* skipped = nullptr;
  AdafactorStage stage = AdafactorStage::All;

  [[nodiscard]] bool has(AdafactorStage one) const {
    return stage == AdafactorStage::All || stage == one;
  }
  [[nodiscard]] SLIMSTEP_HOST_DEVICE std::int64_t batches() const {
    return shard.rows / batch_rows;
  }
};

/// A step's squared norm so far, with and without the terms that were not finite.
struct NormSoFar {
  double whole, finite;
};

/// Adds a term to the step's squared norm, and makes the clipping factor for that.
struct ClipJob {
  const float* squares = nullptr;  ///< The term is their sum, plus `*summed` unless that is null.
  std::int64_t count = 0;
  const double* summed = nullptr;
  NormSoFar* so_far = nullptr;
  /// An exact factor is NaN if the norm is not finite. An estimate goes by the finite terms, or by
  /// `*least_norm` if that is given and larger.
  bool is_exact = true;
  const double* least_norm = nullptr;
  double max_norm = 1;
  float* factor = nullptr;
};

/// Decodes 4-bit codes. Byte j of a run's 128 holds its elements j, low, and j + 128, high.
struct DecodeJob {
  const std::uint8_t* codes = nullptr;
  const AffineRange* ranges = nullptr;
  std::int64_t count = 0;
  float* out = nullptr;
};

/// Reads int8 weights, and gives them as floats or gives their rows' squared norms.
struct DequantizeJob {
  Weights from;
  std::int64_t rows = 0, cols = 0;
  void* out = nullptr;
  Dtype dtype = Dtype::F32;
  float* squared_norms = nullptr;
};

/// Copies moments into another format.
struct RecodeJob {
  Moments from, to;
  std::int64_t count = 0;
  std::int64_t rows = 1;  ///< Runs start afresh in each.
};

}  // namespace slimstep::kernels
