// With G = AᵀB, where A and B are the two activations, G·P = Aᵀ(B·P) and Gᵀ·P = Bᵀ(A·P).
#include "csrc/projections/activations.h"

#include <c10/core/DeviceGuard.h>
#include <torch/csrc/autograd/custom_function.h>

#include "csrc/engine/backward/graph.h"
#include "csrc/formats/basis.h"
#include "csrc/formats/linear.h"
#include "csrc/ops/products.h"

namespace slimstep::detail {
namespace {

at::Tensor as_rows(const at::Tensor& activations) {
  return activations.unsqueeze(0).flatten(0, -2);
}

/// The bases of one call, and where its R goes.
struct Subspace : torch::CustomClassHolder {
  Subspace(const Param& param, const LinearCall& call, Deliver deliver)
      : layout(param.layout),
        state(*param.state),
        name(param.describe()),
        // fp16 has too little range for sums over a whole side.
        type(call.output.scalar_type() == at::kHalf ? at::kFloat : ops::operand_type(call.output)),
        is_transposed(call.is_transposed),
        deliver(std::move(deliver)) {}

  /// The side of W that the input's features lie along, or the output's.
  [[nodiscard]] kernels::Side side_of(bool input) const {
    return input != is_transposed ? kernels::Side::Right : kernels::Side::Left;
  }

  [[nodiscard]] at::Tensor product(const at::Tensor& a, const at::Tensor& b) const {
    at::Tensor out = at::empty({a.size(0), b.size(1)}, a.options().dtype(at::kFloat));
    ops::multiply(out, a.to(type), b.to(type));
    return out;
  }

  /// Activations times their side's basis, or themselves if that side has none.
  [[nodiscard]] at::Tensor reduced(const at::Tensor& rows, kernels::Side side) const {
    if (!layout.two_sided && side != layout.side) return rows;
    ops::Workspace workspace(rows.device());
    const ops::Device device = ops::Device::open(rows.device());
    return product(rows, Basis{layout, state, 0, side}.read_whole(type, device, workspace));
  }

  Layout layout;
  State state;
  std::string name;
  at::ScalarType type;
  bool is_transposed;
  Deliver deliver;
};

struct ProjectedLinear : torch::autograd::Function<ProjectedLinear> {
  using Context = torch::autograd::AutogradContext;
  using Tensors = torch::autograd::variable_list;

  static at::Tensor forward(Context* context, const at::Tensor& input, const at::Tensor& weight,
                            const std::optional<at::Tensor>& bias, const LinearCall& call,
                            const c10::intrusive_ptr<Subspace>& subspace) {
    const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
    const c10::DeviceGuard guard(input.device());
    Tensors saved = ops::stored_parts(weight);
    saved.push_back(subspace->reduced(as_rows(input.detach()), subspace->side_of(/*input=*/true)));
    context->save_for_backward(saved);
    context->saved_data["subspace"] = c10::IValue::make_capsule(subspace);
    context->saved_data["has_bias"] = bias.has_value();
    return call.output.tensor_data();
  }

  static Tensors backward(Context* context, const Tensors& gradients) {
    const auto& subspace = static_cast<Subspace&>(*context->saved_data["subspace"].toCapsule());
    TORCH_CHECK(!at::GradMode::is_enabled() && !is_captured(1), "with hold_gradients=False, ",
                subspace.name,
                " never has a whole gradient, so torch.autograd.grad cannot return one, and "
                "create_graph=True cannot work");
    const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
    const c10::DeviceGuard guard(gradients[0].device());
    Tensors saved = context->get_saved_variables();
    const at::Tensor x = saved.back();
    saved.pop_back();
    const at::Tensor dy = as_rows(gradients[0]);
    Tensors result(5);
    if (context->needs_input_grad(0)) {
      at::DimVector sizes(gradients[0].sizes());
      const at::Tensor dx = ops::times_weight(dy, saved, subspace.is_transposed);
      sizes.back() = dx.size(1);
      result[0] = dx.view(sizes);
    }
    if (context->saved_data["has_bias"].toBool() && context->needs_input_grad(2)) {
      result[2] = dy.sum(0);
    }
    if (!context->needs_input_grad(1)) return result;
    const kernels::Side side = subspace.side_of(/*input=*/false);
    const at::Tensor y = subspace.reduced(dy, side);
    subspace.deliver(
        side == subspace.layout.side ? subspace.product(x.t(), y) : subspace.product(y.t(), x),
        subspace.state.step);
    return result;
  }
};

}  // namespace

at::Tensor with_projected_gradient(const Param& param, const LinearCall& call, Deliver deliver) {
  return ProjectedLinear::apply(call.input, param.leaf, call.bias, call,
                                c10::make_intrusive<Subspace>(param, call, std::move(deliver)));
}

}  // namespace slimstep::detail
