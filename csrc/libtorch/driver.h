// What stands between a `torch::optim::Optimizer`'s groups and state, and the engine.
#pragma once

#include <slimstep/optimizer.h>

#include <deque>
#include <mutex>

#include "csrc/engine/engine.h"
#include "csrc/roles/roles.h"

namespace slimstep::detail {

struct Driver {
  Engine engine;
  // For the hooks, which outlive a move of the optimizer.
  Optimizer* owner = nullptr;
  std::mutex hook_mutex;
};

struct StoredState : torch::optim::OptimizerCloneableParamState<StoredState> {
  State state;

  void serialize(torch::serialize::InputArchive& archive) override;
  void serialize(torch::serialize::OutputArchive& archive) const override;
};

/// An optimizer's parameters, with their groups' options checked. At its end, the optimizer gets
/// the state that the engine has made.
class Collected {
 public:
  /// With `only`, just that one, at a cost that hardly depends on how many there are.
  explicit Collected(const Optimizer& optimizer, const at::Tensor* only = nullptr);
  Collected(const Collected&) = delete;
  Collected& operator=(const Collected&) = delete;
  ~Collected();

  Params all() { return params_; }

 private:
  Optimizer& optimizer_;
  std::vector<Param> params_;
  std::deque<std::pair<void*, State>> missing_;
};

/// The group's own options or else the optimizer's, which must be for the optimizer's method.
const Options& options_in(const Optimizer& optimizer,
                          const torch::optim::OptimizerParamGroup& group);

}  // namespace slimstep::detail
