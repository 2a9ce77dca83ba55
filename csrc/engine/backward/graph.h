// What stepping in backward asks of autograd's graph.
#pragma once

#include "csrc/engine/param.h"

namespace slimstep::detail {

using Action = std::shared_ptr<std::function<void()>>;

/// Reentrant checkpointing runs backward passes inside a node of the real one. The end of such a
/// pass hands the action outwards, through a hook on that node.
void run_after_outermost_backward(const Action& action);

/// Whether DDP or its like has hooked the node that accumulates the parameter's gradient.
bool has_reducer(const at::Tensor& param);

/// Gradients that one node returns together, so that none can be freed before all exist.
struct Delivery {
  std::int64_t bytes = 0;
  bool is_compiled = false;
};

/// Of the running pass. Nodes with no more inputs than a linear layer's are left out.
Delivery largest_delivery(Params all);

/// Whether the running node's gradient of this input goes to `torch.autograd.grad`'s caller.
bool is_captured(std::size_t input);

}  // namespace slimstep::detail
