// Writes the LibTorch archives into the folder that is its argument. write.py builds and runs it.
#include "libtorch_runs.h"

int main(int /*argc*/, char** argv) {  // NOLINT(bugprone-exception-escape)
  namespace released = slimstep::released;
  for (auto& [name, run] : released::all_runs()) {
    const std::string stem = std::string(argv[1]) + "/" + name;
    const auto sampler = released::sampler_for(name, run);
    run.take_steps(0, released::kSavedSteps, sampler.get());
    torch::save(run.model, stem + ".model.pt");
    torch::save(*run.optimizer, stem + ".optimizer.pt");
    if (sampler) torch::save(*sampler, stem + ".sampler.pt");
    run.take_steps(released::kSavedSteps, released::kAllSteps, sampler.get());
    torch::save(run.weights(), stem + ".later.pt");
  }
}
