// A C++ optimizer that borrows a Python optimizer's groups and state for the length of each call.
#pragma once

#include <slimstep/optimizer.h>

#include "csrc/bindings/convert.h"
#include "csrc/bindings/translated.h"

namespace slimstep::bindings {

class Core {
 public:
  /// `preset` names a class and its default options.
  explicit Core(const std::string& preset);

  [[nodiscard]] py::dict defaults() const;
  void check_options(const py::dict& group) const;

  /// Calls `use` with the optimizer, and then writes its state back, even if it throws.
  template <class Use>
  void with(const py::list& groups, const py::dict& state, Use use) {
    try {
      borrow(groups, state);
      use(*optimizer_);
    } catch (...) {
      const py::error_scope keeps_a_python_error_aside;
      give_back(state);
      throw;
    }
    give_back(state);
  }

  /// Checked copies of saved state, in the formats that `groups` ask for.
  py::dict converted(const py::list& groups, const py::dict& saved, double last_grad_norm);

  /// For the calls that need neither groups nor state.
  [[nodiscard]] Optimizer& optimizer() const { return *optimizer_; }

 private:
  struct Loan {
    py::object param;
    py::object entries;  ///< Null if the parameter has no state yet.
    detail::ParamState before;
  };

  void borrow(const py::list& groups, const py::dict& state);
  void give_back(const py::dict& state);

  std::unique_ptr<Optimizer> optimizer_;
  std::vector<Loan> loans_;
};

/// A method of Core that takes the groups, the state and `Args`, and returns what `use` does.
template <class... Args, class Use>
auto borrowing(Use use) {
  return translated<Core&, const py::list&, const py::dict&, Args...>(
      [use](Core& core, const py::list& groups, const py::dict& state, Args... args) {
        py::object result = py::none();
        core.with(groups, state, [&](Optimizer& optimizer) {
          if constexpr (std::is_void_v<decltype(use(optimizer, args...))>) {
            use(optimizer, args...);
          } else {
            result = py::cast(use(optimizer, args...));
          }
        });
        return result;
      });
}

}  // namespace slimstep::bindings
