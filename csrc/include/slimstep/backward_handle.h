#pragma once

#include <cstdint>
#include <memory>

namespace slimstep {

namespace detail {
struct Driver;
}

/// Controls what `Optimizer::step_in_backward` started. Dropping it changes nothing.
class BackwardHandle {
 public:
  /// Goes back to stepping in `step()`.
  void remove() const;

  /// Backward passes in each step. Both throw after `remove()`.
  [[nodiscard]] std::int64_t accumulation_steps() const;
  void accumulation_steps(std::int64_t steps) const;

 private:
  friend class Optimizer;
  explicit BackwardHandle(const std::shared_ptr<detail::Driver>& driver);

  /// Null once the mode has been removed or replaced.
  [[nodiscard]] std::shared_ptr<detail::Driver> driver() const;

  std::weak_ptr<detail::Driver> driver_;
  std::int64_t ticket_;
};

}  // namespace slimstep
