// An engine that borrows a Python optimizer's groups and state for the length of each call.
#pragma once

#include "csrc/bindings/convert.h"
#include "csrc/bindings/translated.h"
#include "csrc/engine/report.h"

namespace slimstep::bindings {

struct Core {
  const detail::Options& defaults;
  /// For groups that have none. As a key of theirs, it would be missed in older checkpoints.
  std::optional<double> max_grad_norm = std::nullopt;
  /// By their ids, the roles of parameters whose groups say nothing of that.
  py::dict found_roles = {};
  detail::Engine engine = {};
};

/// This rank's part of a `DTensor`.
struct LocalPart {
  detail::Placement placement;
  at::Tensor weights = {};
  std::optional<at::Tensor> gradient = std::nullopt;
};

/// The groups, the state, and a `LocalPart` by the id of each sharded parameter.
using Lent = std::tuple<py::list, py::dict, py::dict>;

class Loan {
 public:
  /// Calls `use(loan)`, and then writes the state back, even if it throws.
  template <class Use>
  static void with(const Core& core, const Lent& lent, bool checks_options, Use use) {
    Loan loan;
    try {
      loan.borrow(core, lent, checks_options);
      use(loan);
    } catch (...) {
      const py::error_scope keeps_a_python_error_aside;
      loan.give_back(std::get<1>(lent));
      throw;
    }
    loan.give_back(std::get<1>(lent));
  }

  struct Item {
    py::object param;
    py::object entries;  ///< Null if the parameter has no state yet.
    detail::State state;
    c10::SmallVector<std::int64_t, 20> numbers;  ///< As they were.
  };

  std::vector<detail::Param> params;
  std::vector<Item> items;  ///< One for each.
  std::vector<detail::GroupOutline> groups;

 private:
  void borrow(const Core& core, const Lent& lent, bool checks_options);
  const detail::Options& with_role(const detail::Options& of_group, detail::Role role);
  void give_back(const py::dict& state);

  std::vector<std::unique_ptr<detail::Options>> options_;
};

/// A method of Core that takes what is lent and `Args`, and returns `use(core, loan, args...)`.
template <class... Args, class Use>
auto borrowing(Use use, bool checks_options = true) {
  return translated<Core&, const Lent&, Args...>([=](Core& core, const Lent& lent, Args... args) {
    py::object result = py::none();
    Loan::with(core, lent, checks_options, [&](Loan& loan) {
      if constexpr (std::is_void_v<decltype(use(core, loan, args...))>) {
        use(core, loan, args...);
      } else if constexpr (std::is_base_of_v<py::object, decltype(use(core, loan, args...))>) {
        result = use(core, loan, args...);
      } else {
        result = py::cast(use(core, loan, args...));
      }
    });
    return result;
  });
}

void bind_checkpoints(py::module_& module, py::class_<Core>& core);
void bind_distributed(py::module_& module, py::class_<Core>& core);

}  // namespace slimstep::bindings
