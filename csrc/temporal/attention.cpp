#include "csrc/temporal/attention.h"

#include <ATen/ops/empty.h>
#include <ATen/ops/zeros.h>
#include <c10/core/DeviceGuard.h>

#include <numeric>

#include "csrc/ops/device.h"
#include "csrc/temporal/arrays.h"

namespace slimstep::temporal {
namespace {

template <class Job>
void run_on(at::Device device, kernels::Kernel<Job> kernels::Backend::*kernel, const Job& job) {
  const c10::DeviceGuard guard(device);
  ops::Device::open_capturable(device).run_one(kernel, job);
}

}  // namespace

at::Tensor time_code(const at::Tensor& ages, const at::Tensor& frequencies) {
  const at::Device device = ages.device();
  const std::int64_t count = ages.numel();
  const std::int64_t length = frequencies.numel();
  at::Tensor codes = at::empty({count, length}, ages.options().dtype(at::kFloat));
  run_on(device, &kernels::Backend::time_code,
         {.ages = elements<const double>(ages, "ages", count, device).data(),
          .count = count,
          .frequencies = elements<const double>(frequencies, "frequencies", length, device).data(),
          .length = length,
          .codes = codes.data_ptr<float>()});
  return codes;
}

template <class T>
T* Attention::held(const at::Tensor& tensor) {
  return held_
      .emplace_back(tensor.to(floats_.device(), tensor.scalar_type(), /*non_blocking=*/true))
      .data_ptr<T>();
}

Attention::Attention(const Sample& sample, const at::Tensor& queries, const at::Tensor& states,
                     const at::Tensor& features, const at::Tensor& frequencies,
                     const std::optional<at::Tensor>& keep)
    : sample_(sample),
      floats_(at::TensorOptions(at::kFloat).device(states.device())),
      job_{.heads = queries.size(0),
           .roots = sample.neighbours.size(0),
           .slots = sample.neighbours.size(1),
           .root_nodes = sample.root_nodes,
           .nodes = states.size(0),
           .width = states.size(1),
           .feature_count = features.size(1),
           .code_length = frequencies.numel()} {
  kernels::AttentionJob& job = job_;
  job.length = job.width + job.feature_count + job.code_length;
  auto input = [&](const at::Tensor& tensor, const char* name, at::IntArrayRef sizes) {
    elements<float>(tensor, name, sizes, states.device());
    return held<float>(tensor);
  };
  indices(sample.roots, "roots", job.roots, job.root_nodes);
  indices(sample.neighbours, "neighbours", {job.roots, job.slots}, job.nodes, -1);
  indices(sample.events, "events", {job.roots, job.slots}, features.size(0), -1);
  elements<double>(frequencies, "frequencies", job.code_length);
  job.root_places = held<std::int64_t>(sample.roots);
  job.neighbours = held<std::int64_t>(sample.neighbours);
  job.events = held<std::int64_t>(sample.events);
  job.ages = held<double>(sample.ages);
  job.frequencies = held<double>(frequencies);
  job.queries = input(queries, "queries", {job.heads, job.root_nodes, job.length});
  job.states = input(states, "states", {job.nodes, job.width});
  job.features = input(features, "features", {features.size(0), job.feature_count});
  if (keep) job.keep = input(*keep, "keep", {job.roots, job.heads, job.slots});
  job.scores = held<float>(at::empty({job.roots, job.heads, job.slots}, floats_));
  job.weights = held<float>(at::empty({job.roots, job.heads, job.slots}, floats_));
}

at::Tensor Attention::forward() const {
  kernels::AttentionJob job = job_;
  at::Tensor sums = at::empty({job.heads, job.roots, job.length}, floats_);
  job.sums = sums.data_ptr<float>();
  run_on(floats_.device(), &kernels::Backend::attention, job);
  return sums;
}

kernels::Groups Attention::grouped(const at::Tensor& keys, std::int64_t groups) {
  const auto all = elements<const std::int64_t>(keys, "keys", keys.sizes());
  const at::Tensor starts = at::zeros(groups + 1, at::kLong);
  const at::Tensor members = at::empty(keys.numel(), at::kLong);
  // These are the groups' ends at first, and move back to their starts.
  const auto next = elements<std::int64_t>(starts, "starts", groups + 1);
  for (const std::int64_t key : all) {
    if (key >= 0) ++next[key];
  }
  std::partial_sum(next.begin(), next.end(), next.begin());
  auto* places = members.data_ptr<std::int64_t>();
  for (std::int64_t i = std::ssize(all) - 1; i >= 0; --i) {
    if (all[i] >= 0) places[--next[all[i]]] = i;
  }
  return {held<std::int64_t>(starts), held<std::int64_t>(members)};
}

std::pair<at::Tensor, at::Tensor> Attention::backward(const at::Tensor& sums_gradient) {
  kernels::AttentionJob job = job_;
  const at::Tensor of_dots = at::empty({job.roots, job.heads, job.slots}, floats_);
  at::Tensor of_queries = at::empty({job.heads, job.root_nodes, job.length}, floats_);
  at::Tensor of_states = at::empty({job.nodes, job.width}, floats_);
  job.pass = kernels::AttentionJob::Pass::Backward;
  job.of_sums = elements<float>(sums_gradient, "the gradient", {job.heads, job.roots, job.length},
                                floats_.device())
                    .data();
  job.of_dots = of_dots.data_ptr<float>();
  job.of_queries = of_queries.data_ptr<float>();
  job.of_states = of_states.data_ptr<float>();
  job.roots_by_node = grouped(sample_.roots, job.root_nodes);
  job.slots_by_node = grouped(sample_.neighbours, job.nodes);
  run_on(floats_.device(), &kernels::Backend::attention, job);
  return {of_queries, of_states};
}

}  // namespace slimstep::temporal
