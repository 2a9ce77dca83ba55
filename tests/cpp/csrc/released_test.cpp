#include "tests/cpp/csrc/fixture.h"
#include "tests/released/libtorch_runs.h"

namespace slimstep::testing {
namespace {

/// How far a stored run ends from where the release took it, as a share of the way.
double error_after_resuming(const std::string& name, bool loads_state,
                            const char* release = "0.1.0") {
  const std::string stem = c10::str("tests/released/", release, "/libtorch/", name);
  released::Run run = std::move(released::all_runs().at(name));
  const auto sampler = released::sampler_for(name, run);
  torch::load(run.model, stem + ".model.pt");
  if (loads_state || sampler) torch::load(*run.optimizer, stem + ".optimizer.pt");
  if (loads_state && sampler) torch::load(*sampler, stem + ".sampler.pt");
  const at::Tensor start = run.weights();
  run.take_steps(released::kSavedSteps, released::kAllSteps, sampler.get());
  at::Tensor later;
  torch::load(later, stem + ".later.pt");
  return change_error(run.weights(), later, start);
}

TEST(Released, archives_load_and_go_on) {
  for (const auto& entry : released::all_runs()) {
    const std::string& name = entry.first;
    // Other kernels may round a few elements of a narrow format the other way.
    const double tolerance = name.find('-') == std::string::npos ? 1e-3 : 2e-2;
    EXPECT_LT(error_after_resuming(name, /*loads_state=*/true), tolerance) << name;
    EXPECT_GT(error_after_resuming(name, /*loads_state=*/false), 3 * tolerance) << name;
  }
}

TEST(Released, version_2_of_8bit_state_goes_on) {
  EXPECT_LT(error_after_resuming("adamw-8", /*loads_state=*/true, "0.2.0"), 2e-2);
}

}  // namespace
}  // namespace slimstep::testing
