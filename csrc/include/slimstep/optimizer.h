#pragma once

#include <slimstep/backward_handle.h>
#include <slimstep/memory_report.h>
#include <slimstep/options.h>

#include <memory>
#include <vector>

namespace slimstep {

/// The base of every slimstep optimizer.
class Optimizer : public torch::optim::Optimizer {
 public:
  Optimizer(const Optimizer&) = delete;
  Optimizer& operator=(const Optimizer&) = delete;
  Optimizer(Optimizer&&) noexcept;
  Optimizer& operator=(Optimizer&&) noexcept;
  ~Optimizer() override;

  /// Checks every option and tensor before it changes any parameter.
  torch::Tensor step(LossClosure closure = nullptr) override;

  /// From now on, updates each parameter as soon as its gradient is complete, and frees that.
  /// A step is `accumulation_steps` backward passes, or fewer if `step()` ends it. Clipping goes by
  /// the larger of the last finite global norm and this step's norm so far. Its limit is
  /// `approx_max_grad_norm`, or else the options' `max_grad_norm`.
  /// Without `hold_gradients`, no gradient outlasts its backward pass: GaLore sums R, and all else
  /// takes a smaller step in each pass.
  BackwardHandle step_in_backward(std::int64_t accumulation_steps = 1,
                                  std::optional<double> approx_max_grad_norm = std::nullopt,
                                  bool hold_gradients = true);

  /// The global norm, before clipping, of the last step with `max_grad_norm` or in backward.
  [[nodiscard]] std::optional<double> grad_norm() const;

  /// Also drops what `step_in_backward` has accumulated, which torch's own version does not.
  void zero_grad(bool set_to_none = true);

  /// Keeps the group's own options. torch's version is not virtual, and replaces them with the
  /// defaults, so do not call this through a reference to `torch::optim::Optimizer`.
  void add_param_group(const torch::optim::OptimizerParamGroup& group);

  /// State is keyed by the order of the parameters. A failed `load` changes nothing.
  void save(torch::serialize::OutputArchive& archive) const override;
  void load(torch::serialize::InputArchive& archive) override;

  /// The P of the parameter's last step, in fp32: reduced side × rank, after any stack dimension.
  [[nodiscard]] torch::Tensor projection(const torch::Tensor& param) const;

  /// P and Q with `ProjectionType::Full`, and otherwise P alone.
  [[nodiscard]] std::vector<torch::Tensor> projections(const torch::Tensor& param) const;

  [[nodiscard]] MemoryReport memory_report() const;

  /// How many (parameter, step) pairs met a gradient that was not finite.
  [[nodiscard]] std::int64_t skipped_updates() const;

 protected:
  Optimizer(const std::vector<torch::optim::OptimizerParamGroup>& groups,
            const detail::Options& defaults);
  Optimizer(std::vector<torch::Tensor> params, const detail::Options& defaults);

 private:
  friend struct detail::Driver;
  void hook_parameters(bool take_over);

  std::shared_ptr<detail::Driver> driver_;
};

namespace detail {

/// An optimizer whose groups take `Own`.
template <class Own>
class OptimizerWith : public Optimizer {
 public:
  explicit OptimizerWith(const std::vector<torch::optim::OptimizerParamGroup>& groups,
                         const Own& defaults = {})
      : Optimizer(groups, defaults) {}
  explicit OptimizerWith(std::vector<torch::Tensor> params, const Own& defaults = {})
      : Optimizer(std::move(params), defaults) {}
};

}  // namespace detail
}  // namespace slimstep
