// The optimizers under test, and repeatable data for them.
#pragma once

#include <ATen/ATen.h>
#include <slimstep/slimstep.h>

#include "csrc/ops/device.h"
#include "tests/cpp/targets.h"

namespace slimstep::testing {

using torch::optim::OptimizerParamGroup;
using Tensors = std::vector<at::Tensor>;

struct Recipe {
  std::string name;
  std::function<std::unique_ptr<Optimizer>(const Tensors&)> build;
};

template <class Class, class Options>
Recipe recipe(const std::string& name, const Options& options) {
  return {name, [options](const Tensors& params) {
            return std::make_unique<Class>(std::vector{OptimizerParamGroup(params)}, options);
          }};
}

inline std::vector<Recipe> all_recipes() {
  auto apollo = [] { return ApolloOptions(1e-2).rank(4).update_proj_gap(3).weight_decay(0.1); };
  auto galore = [] { return GaLoreOptions(1e-2).rank(4).update_proj_gap(3).weight_decay(0.1); };
  auto adafactor = [] { return GaLoreAdafactorOptions(0.1).rank(4).update_proj_gap(3).beta1(0.5); };
  return {recipe<AdamW>("adamw", AdamWOptions(1e-2)),
          recipe<Slim>("slim", SlimOptions(1e-2).weight_decay(0.1)),
          recipe<Apollo>("mini", ApolloOptions::mini(1e-2).update_proj_gap(3)),
          recipe<Apollo>("random", apollo()),
          recipe<Apollo>("sketch", apollo().proj(Projection::Sketch)),
          recipe<Apollo>("svd", apollo().proj(Projection::Svd)),
          recipe<GaLore>("galore", galore()),
          recipe<GaLore>("galore_full", galore().proj_type(ProjectionType::Full).eps(1e-1)),
          recipe<GaLoreAdafactor>("adafactor", adafactor().weight_decay(0.1)),
          recipe<SCSAdamW>("scs", SCSAdamWOptions(1e-2)),
          recipe<SCSAdamW>("scs_8bit", SCSAdamWOptions(1e-2).state_bits(8).min_8bit_size(0)),
          recipe<AdamW>("adamw_8bit", AdamWOptions(1e-2).state_bits(8).min_8bit_size(0)),
          recipe<GaLore>("galore_8bit", galore().state_bits(8).min_8bit_size(0).basis_bits(4)),
          recipe<GaLoreAdafactor>("adafactor_8bit", adafactor().state_bits(8).min_8bit_size(0))};
}

inline at::Tensor noise(at::IntArrayRef sizes, std::int64_t seed) {
  at::manual_seed(seed);
  return at::randn(sizes);
}

/// Tall, wide, a convolution and a vector.
inline Tensors make_params(const at::TensorOptions& options = at::kFloat) {
  Tensors params;
  for (const at::DimVector& sizes : {at::DimVector{40, 24}, {17, 53}, {6, 3, 3, 3}, {19}}) {
    params.push_back(noise(sizes, std::ssize(params)).mul(0.02).to(options).requires_grad_());
  }
  return params;
}

/// Takes steps [first, last), with gradients that depend on the step alone.
inline void take_steps(Optimizer& optimizer, std::int64_t first, std::int64_t last) {
  for (std::int64_t step = first; step < last; ++step) {
    std::int64_t seed = 100 * (step + 1);
    for (auto& group : optimizer.param_groups()) {
      for (at::Tensor& param : group.params()) {
        param.mutable_grad() = noise(param.sizes(), seed++).mul(1 + step % 3).to(param.options());
      }
    }
    optimizer.step();
  }
}

inline at::Tensor flattened(const Tensors& params) {
  Tensors parts;
  for (const at::Tensor& param : params) parts.push_back(param.detach().flatten().cpu());
  return at::cat(parts).to(at::kDouble);
}

/// The relative error of the change since `start`.
inline double change_error(const at::Tensor& actual, const at::Tensor& expected,
                           const at::Tensor& start) {
  return ((actual - expected).norm() / (expected - start).norm()).item<double>();
}

/// The message of the error that `action` throws, or nothing.
inline std::string error_of(const std::function<void()>& action) {
  try {
    action();
  } catch (const c10::Error& error) {
    return error.what_without_backtrace();
  }
  return "";
}

#define EXPECT_MENTIONS(text, part) EXPECT_PRED_FORMAT2(::testing::IsSubstring, part, text)

class OptimizerTest : public ::testing::TestWithParam<Target> {
 protected:
  void SetUp() override {
    emulator::set_order(GetParam().order);
    ops::replace_cpu_backend(GetParam().is_gpu ? nullptr : GetParam().backend);
  }
  void TearDown() override { ops::replace_cpu_backend(nullptr); }

  static at::TensorOptions on_target(at::ScalarType type = at::kFloat) {
    return at::dtype(type).device(GetParam().is_gpu ? at::kCUDA : at::kCPU);
  }
};

}  // namespace slimstep::testing
