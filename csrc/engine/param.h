// All that the engine knows of a parameter. Its callers collect one for each, at every call.
#pragma once

#include "csrc/engine/layout.h"
#include "csrc/engine/state.h"

namespace slimstep::detail {

class WeightFormat;

/// A sum over micro-batches that stands in for their gradients.
struct Accumulated {
  at::Tensor weights;  ///< Held so that its address stays its own.
  at::Tensor values;   ///< ΣR, for each matrix.
  at::Tensor skipped;  ///< A flag for each matrix.
  /// Σ(‖G‖² − ‖R‖²): the squared norm outside the subspace, if micro-batches are unrelated there.
  /// Undefined where R may come without G.
  at::Tensor outside;
};

/// What a rule's own pass for the norm leaves: in each, a float for each channel of each matrix.
struct Measured {
  float* squared_norms = nullptr;
  float* kept = nullptr;
};

struct Param {
  at::Tensor weights, gradient;  ///< This rank's part of each.
  at::Tensor leaf;               ///< What holds `.grad`: the weights, or the whole of a shard.
  std::string_view name;         ///< Empty if it is not known.
  std::int64_t position;         ///< Counted across the optimizer's groups.
  bool is_trainable;
  const Options* options;  ///< Its group's, which also have its role and its rule.
  const WeightFormat* format;
  Layout layout;  ///< With its placement.
  State* state;   ///< The caller keeps it. It is empty until the first step.
  std::shared_ptr<Accumulated> accumulated = nullptr;  ///< If set, it takes the gradient's place.
  std::optional<Measured> measured = std::nullopt;
  kernels::Clip clip =
      {};  ///< Every job that reads the gradient, or a projection of it, takes this.

  [[nodiscard]] const Rule& rule() const { return options->rule(); }
  [[nodiscard]] at::Device device() const { return weights.device(); }
  [[nodiscard]] const void* id() const { return leaf.unsafeGetTensorImpl(); }
  [[nodiscard]] std::string describe() const;

  /// The options, as the class that its rule knows them to have.
  template <class Own>
  [[nodiscard]] const Own& options_as() const {
    return static_cast<const Own&>(*options);
  }
};

/// All of an optimizer's parameters, in order.
using Params = std::span<Param>;

/// One matrix of a parameter, during a step.
struct Matrix {
  const Param& param;
  std::int64_t index;
  /// The whole parameter's, contiguous. There are no gradients if R has been accumulated.
  const at::Tensor &all_weights, &all_gradients;
  float* skipped;

  [[nodiscard]] kernels::Weights weights(std::int64_t first_row = 0) const;
  [[nodiscard]] kernels::Input gradient() const;

  /// This matrix of `all_weights` or `all_gradients`, as rows × cols.
  [[nodiscard]] at::Tensor view(const at::Tensor& all) const;

  /// Rounding noise never comes from torch's generator, so that replicas and resumed runs agree.
  enum class Noise : std::uint8_t { Weights, Moments };
  [[nodiscard]] std::uint32_t noise_seed(Noise use) const;
};

/// Throws, and names the parameter, unless a step can take it and its gradient.
void check_step_inputs(const Param& param);

/// "parameter 'name'", or "parameter 3" where the name is unknown.
std::string describe_parameter(std::string_view name, std::int64_t position);

/// From the seed and the name, or the position where the name is unknown.
std::int64_t parameter_key(std::int64_t seed, std::string_view name, std::int64_t position);

}  // namespace slimstep::detail
