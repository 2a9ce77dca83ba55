#pragma once

#include <slimstep/options.h>

#include <string>
#include <vector>

namespace torch::nn {
class Module;
}

namespace slimstep {

/// Sorts a model's parameters into groups that take `options`, the options of any optimizer here.
///
/// Hidden matrices, convolutions and stacks of experts are projected: at rank 128 if
/// `options` has none. Embeddings, the output head and vectors are not, and vectors do not decay.
/// `target_modules`, parts of parameters' names or regular expressions, picks what is projected.
std::vector<torch::optim::OptimizerParamGroup> param_groups(
    const torch::nn::Module& model, const detail::Options& options,
    const std::vector<std::string>& target_modules = {});

}  // namespace slimstep
