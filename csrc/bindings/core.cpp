#include "csrc/bindings/core.h"

#include <slimstep/slimstep.h>
#include <torch/csrc/autograd/python_variable.h>

#include "csrc/engine/engine.h"
#include "csrc/engine/options.h"
#include "csrc/engine/storage.h"

namespace slimstep::bindings {
namespace {

std::unique_ptr<Optimizer> make_optimizer(const std::string& preset) {
  const std::vector<torch::optim::OptimizerParamGroup> none;
  if (preset == "adamw") return std::make_unique<AdamW>(none);
  if (preset == "apollo") return std::make_unique<Apollo>(none);
  if (preset == "apollo-mini") return std::make_unique<Apollo>(none, ApolloOptions::mini());
  if (preset == "galore") return std::make_unique<GaLore>(none);
  if (preset == "galore-adafactor") return std::make_unique<GaLoreAdafactor>(none);
  if (preset == "scs-adamw") return std::make_unique<SCSAdamW>(none);
  TORCH_CHECK_VALUE(false, "there is no preset '", preset, "'");
}

}  // namespace

Core::Core(const std::string& preset) : optimizer_(make_optimizer(preset)) {}

py::dict Core::defaults() const {
  return write_settings(detail::settings_of(optimizer_->defaults()));
}

void Core::check_options(const py::dict& group) const {
  detail::Settings settings = detail::settings_of(optimizer_->defaults());
  read_settings(group, settings);
  detail::check_settings(settings);
  detail::check_rate_is_used(settings);
}

void Core::borrow(const py::list& groups, const py::dict& state) {
  for (const py::handle entry : groups) {
    const auto group = entry.cast<py::dict>();
    auto options = optimizer_->defaults().clone();
    read_settings(group, dynamic_cast<detail::Options&>(*options).settings);
    std::vector<at::Tensor> tensors;
    for (const py::handle param : group["params"]) {
      TORCH_CHECK_TYPE(THPVariable_Check(param.ptr()), "parameter ", loans_.size(),
                       " is not a tensor");
      const at::Tensor& tensor = tensors.emplace_back(THPVariable_Unpack(param.ptr()));
      Loan& loan = loans_.emplace_back();
      loan.param = py::reinterpret_borrow<py::object>(param);
      loan.entries =
          py::reinterpret_borrow<py::object>(PyDict_GetItemWithError(state.ptr(), param.ptr()));
      // Hashing a tensor runs Python code, so Ctrl-C can arrive here.
      if (PyErr_Occurred() != nullptr) throw py::error_already_set();
      if (!loan.entries || py::len(loan.entries) == 0) continue;
      loan.before = read_state(loan.entries);
      optimizer_->state()[tensor.unsafeGetTensorImpl()] =
          std::make_unique<detail::ParamState>(loan.before);
    }
    optimizer_->param_groups().emplace_back(std::move(tensors), std::move(options));
  }
}

void Core::give_back(const py::dict& state) {
  const std::vector<Loan> loans = std::exchange(loans_, {});
  const detail::StateMap states = std::exchange(optimizer_->state(), {});
  optimizer_->param_groups().clear();
  std::exception_ptr interruption;
  for (const Loan& loan : loans) {
    const detail::ParamState* now =
        detail::find_state(states, THPVariable_Unpack(loan.param.ptr()));
    if (now == nullptr) continue;
    const py::dict entries = loan.entries ? py::dict(loan.entries) : py::dict();
    write_state(*now, loan.before, entries);
    if (loan.entries) continue;
    try {
      state[loan.param] = entries;
    } catch (const py::error_already_set&) {
      // A Ctrl-C during the step surfaces in the tensor's hash, and must not cost the state.
      interruption = std::current_exception();
      state[loan.param] = entries;
    }
  }
  if (interruption) std::rethrow_exception(interruption);
}

py::dict Core::converted(const py::list& groups, const py::dict& saved, double last_grad_norm) {
  py::dict result;
  // First, since another method's options would fail with a message that hides the cause.
  for (const auto& entry : saved) {
    const std::int64_t method = read_state(entry.second.cast<py::dict>()).method;
    if (method == detail::kAbsent) continue;
    detail::check_method(method, detail::settings_of(optimizer_->defaults()).method);
  }
  with(groups, saved, [&](Optimizer& optimizer) {
    detail::Engine& engine = detail::Engine::of(optimizer);
    for (const detail::Parameter& param : engine.parameters(optimizer)) {
      if (param.state == nullptr) continue;
      const py::dict entries;
      write_state(detail::converted_state(param, *param.state), {}, entries);
      result[loans_[param.position].param] = entries;
    }
    engine.note_load(last_grad_norm);
  });
  return result;
}

}  // namespace slimstep::bindings
