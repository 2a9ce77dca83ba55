// Every kernel, in the variants that steps use.
#pragma once

#include <string>

#include "kernels/bench/workload.h"

namespace slimstep::kernels::bench {

struct Size {
  const char* name;
  std::vector<Shard> matrices;  ///< None is wider than tall. A left projection turns them.
  std::int64_t rank;
};

struct Case {
  std::string name;
  std::function<void(Workload&, const Size&)> plan;
};

std::vector<Case> all_cases();

}  // namespace slimstep::kernels::bench
