// The runs behind the stored LibTorch archives. They use documented names only, and must not
// change.
#pragma once

#include <slimstep/slimstep.h>
#include <torch/nn/modules/container/sequential.h>
#include <torch/serialize.h>

#include <map>

namespace slimstep::released {

inline constexpr int kSavedSteps = 3, kAllSteps = 6;

/// Uniform, since normal values differ in their last bits between processors.
inline at::Tensor uniform(at::IntArrayRef sizes, std::int64_t seed) {
  at::manual_seed(seed);
  return at::rand(sizes) * 2 - 1;
}

struct Run {
  torch::nn::Sequential model;
  std::unique_ptr<Optimizer> optimizer;

  template <class Class, class Options>
  static Run of(Options options, bool has_int8 = false) {
    at::manual_seed(0);
    Run run;
    run.model->push_back(torch::nn::Linear(12, 27));
    if (has_int8) {
      run.model->push_back(Int8Linear(27, 12));
    } else {
      run.model->push_back(torch::nn::Linear(27, 12));
    }
    options.min_8bit_size(0).weight_decay(0.1);
    run.optimizer = std::make_unique<Class>(param_groups(*run.model, options), options);
    return run;
  }

  at::Tensor loss(std::int64_t seed) {
    const at::Tensor inputs = uniform({32, 12}, seed);
    return (model->forward(inputs) - inputs.flip(1)).square().mean();
  }

  void take_steps(int first, int last, AdaptiveSampler* sampler = nullptr) {
    for (std::int64_t step = first; step < last; ++step) {
      const std::int64_t count = sampler != nullptr ? sampler->next_count() : 1;
      for (std::int64_t index = 0; index < count; ++index) {
        (loss(100 * step + index) / count).backward();
        if (sampler != nullptr) sampler->observe();
      }
      optimizer->step();
      optimizer->zero_grad();
    }
  }

  [[nodiscard]] at::Tensor weights() const {
    std::vector<at::Tensor> parts;
    for (const auto& layer : model->children()) {
      const auto* int8 = layer->as<Int8Linear>();
      const auto own = layer->named_parameters();
      parts.push_back((int8 != nullptr ? int8->dequantized_weight() : own["weight"]).flatten());
      parts.push_back(own["bias"]);
    }
    return at::cat(parts).detach();
  }
};

inline std::map<std::string, Run> all_runs() {
  const auto apollo = ApolloOptions(1e-2).rank(4).update_proj_gap(2);
  const auto galore = GaLoreOptions(1e-2).rank(4).update_proj_gap(2).scale(1);
  std::map<std::string, Run> runs;
  runs["adamw-8"] = Run::of<AdamW>(AdamWOptions(1e-2).state_bits(8));
  runs["scs-16"] = Run::of<SCSAdamW>(SCSAdamWOptions(1e-2).state_bits(16));
  runs["mini"] = Run::of<Apollo>(ApolloOptions::mini(1e-2).update_proj_gap(2));
  runs["sketch-int8"] = Run::of<Apollo>(ApolloOptions(apollo).proj(Projection::Sketch), true);
  runs["galore"] = Run::of<GaLore>(galore);
  runs["adafactor"] = Run::of<GaLoreAdafactor>(GaLoreAdafactorOptions(0.1).rank(4).beta1(0.5));
  runs["sampled"] = Run::of<AdamW>(AdamWOptions(1e-2));
  return runs;
}

/// Null unless the run of this name has a sampler.
inline std::unique_ptr<AdaptiveSampler> sampler_for(const std::string& name, const Run& run) {
  if (name != "sampled") return nullptr;
  return std::make_unique<AdaptiveSampler>(run.model->parameters(), 0.2);
}

}  // namespace slimstep::released
