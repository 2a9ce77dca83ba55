// What the optimizers' options have in common. docs/reference.md describes each one.
#pragma once

#include <torch/optim/optimizer.h>

#include <cstdint>
#include <optional>
#include <string>
#include <tuple>

namespace slimstep {

// Checkpoints store these by number, so new values go at the end.
enum class Projection : std::uint8_t { Random, Sketch, Svd };
enum class ProjectionType : std::uint8_t { Std, ReverseStd, Left, Right, Full };
enum class ScaleType : std::uint8_t { Channel, Tensor };
enum class SvdMethod : std::uint8_t { Auto, Exact, Randomized };

/// Not public: anything in here may change between releases.
namespace detail {

class Rule;

/// What a parameter is to its model. A tied weight takes the last of its roles.
enum class Role : std::uint8_t { Matrices, Experts, Embeddings, Vectors };

// Options come in sets. A method's class holds the sets that it has, and one of its own.

struct CommonFields {
  double lr = 1e-3;
  double weight_decay = 0;
  std::optional<double> max_grad_norm;
  std::optional<std::int64_t> state_bits;
  std::int64_t min_8bit_size = 4096;
  bool stochastic_rounding = true;
  std::int64_t seed = 0;
  std::optional<std::int64_t> max_consecutive_skips = 100;
};

struct AdamFields {
  std::tuple<double, double> betas{0.9, 0.999};
  double eps = 1e-6;
  bool correct_bias = true;
};

struct ProjectionFields {
  std::optional<std::int64_t> rank;
  Projection proj = Projection::Svd;
  ProjectionType proj_type = ProjectionType::Std;
  std::int64_t update_proj_gap = 200;
  double scale = 1;
  bool stacked = false;
  SvdMethod svd_method = SvdMethod::Auto;
  std::optional<std::int64_t> basis_bits;
  bool lazy_renewal = false;
};

class Options : public torch::optim::OptimizerOptions {
 public:
  [[nodiscard]] virtual const Rule& rule() const = 0;
  /// Null if the method never projects.
  [[nodiscard]] virtual const ProjectionFields* projection() const { return nullptr; }
  /// Whether a 3-D weight is independent matrices.
  [[nodiscard]] virtual bool takes_stacks() const { return false; }
  /// From options of the same class.
  virtual void assign(const Options& other) = 0;

  [[nodiscard]] double get_lr() const override { return common.lr; }
  void set_lr(double lr) override { common.lr = lr; }
  void serialize(torch::serialize::InputArchive& archive) override;
  void serialize(torch::serialize::OutputArchive& archive) const override;

  CommonFields common;
  std::optional<Role> role;  ///< Of the group's parameters, if `param_groups` made it.
};

/// A chaining setter and two getters, as torch's own options have.
#define SLIMSTEP_OPTION(set, name)                                                           \
  Self& name(const decltype(decltype(set)::name)& value) {                                   \
    this->set.name = value;                                                                  \
    return static_cast<Self&>(*this);                                                        \
  }                                                                                          \
  [[nodiscard]] const decltype(decltype(set)::name)& name() const { return this->set.name; } \
  decltype(decltype(set)::name)& name() { return this->set.name; }

template <class Self>
class CommonOptions : public Options {
 public:
  [[nodiscard]] std::unique_ptr<torch::optim::OptimizerOptions> clone() const override {
    return std::make_unique<Self>(static_cast<const Self&>(*this));
  }
  void assign(const Options& other) override {
    static_cast<Self&>(*this) = dynamic_cast<const Self&>(other);
  }

  SLIMSTEP_OPTION(common, lr)
  SLIMSTEP_OPTION(common, weight_decay)
  SLIMSTEP_OPTION(common, max_grad_norm)
  SLIMSTEP_OPTION(common, state_bits)
  SLIMSTEP_OPTION(common, min_8bit_size)
  SLIMSTEP_OPTION(common, stochastic_rounding)
  SLIMSTEP_OPTION(common, seed)
  SLIMSTEP_OPTION(common, max_consecutive_skips)
};

template <class Self>
class ProjectedOptions : public CommonOptions<Self> {
 public:
  [[nodiscard]] const ProjectionFields* projection() const override { return &projected; }
  [[nodiscard]] bool takes_stacks() const override { return projected.rank && projected.stacked; }

  ProjectionFields projected;
  SLIMSTEP_OPTION(projected, rank)
  SLIMSTEP_OPTION(projected, proj_type)
  SLIMSTEP_OPTION(projected, update_proj_gap)
  SLIMSTEP_OPTION(projected, scale)
  SLIMSTEP_OPTION(projected, stacked)
  SLIMSTEP_OPTION(projected, svd_method)
  SLIMSTEP_OPTION(projected, basis_bits)
  SLIMSTEP_OPTION(projected, lazy_renewal)
};

}  // namespace detail
}  // namespace slimstep
