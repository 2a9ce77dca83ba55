#include "csrc/engine/backward/graph.h"

#include <torch/csrc/autograd/engine.h>
#include <torch/csrc/autograd/functions/accumulate_grad.h>
#include <torch/csrc/autograd/graph_task.h>
#include <torch/csrc/autograd/utils/lambda_post_hook.h>

namespace slimstep::detail {

using torch::autograd::variable_list;

void run_after_outermost_backward(const Action& action) {
  torch::autograd::Engine::get_default_engine().queue_callback([action] {
    const auto enclosing = torch::autograd::get_current_node();
    if (!enclosing) return (*action)();
    enclosing->add_post_hook(std::make_unique<torch::autograd::utils::LambdaPostHook>(
        [once = action](const variable_list& outputs, const variable_list& /*inputs*/) mutable {
          if (once) run_after_outermost_backward(std::exchange(once, nullptr));
          return outputs;
        }));
  });
}

bool has_reducer(const at::Tensor& param) {
  const auto node = torch::autograd::impl::try_get_grad_accumulator(param);
  return node && !node->post_hooks().empty();
}

Delivery largest_delivery(Params all) {
  Delivery largest;
  const auto* nodes = torch::autograd::get_current_graph_task_nodes_in_graph();
  if (nodes == nullptr) return largest;
  ska::flat_hash_set<const void*> own;
  for (const Param& param : all) own.insert(param.id());
  for (const torch::autograd::Node* node : *nodes) {
    if (node->num_outputs() <= 3) continue;
    std::int64_t bytes = 0;
    for (const torch::autograd::Edge& edge : node->next_edges()) {
      const auto* sink = dynamic_cast<const torch::autograd::AccumulateGrad*>(edge.function.get());
      if (sink == nullptr || own.count(sink->variable.unsafeGetTensorImpl()) == 0) continue;
      bytes += sink->variable.numel() * sink->variable.element_size();
    }
    if (bytes > largest.bytes) largest = {bytes, node->name().starts_with("CompiledFunction")};
  }
  return largest;
}

bool is_captured(std::size_t input) {
  const auto* wanted = torch::autograd::get_current_graph_task_exec_info();
  if (wanted == nullptr) return false;
  const auto found =
      wanted->find(torch::autograd::get_current_node()->next_edge(input).function.get());
  return found != wanted->end() && found->second.captures_ != nullptr;
}

}  // namespace slimstep::detail
