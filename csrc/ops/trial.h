// For `slimstep check`: what this build holds, and a way to try each of its instruction sets.
#pragma once

#include <map>
#include <string>
#include <vector>

namespace slimstep::ops {

/// The compiler and, with CUDA, its version and the architectures.
std::map<std::string, std::string> build_details();

/// The instruction sets that this processor runs, slowest first.
std::vector<std::string> cpu_kernel_sets();

/// Serves every CPU tensor of the process with that set, until `end_trial`.
void begin_trial(const std::string& kernel_set);

/// Returns the names of the kernels that did not run.
std::vector<std::string> end_trial();

}  // namespace slimstep::ops
