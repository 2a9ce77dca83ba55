#include "csrc/ops/trial.h"

#include <mutex>
#include <set>

#include "csrc/ops/device.h"

#ifdef SLIMSTEP_CUDA
#include <cuda_runtime_api.h>
#endif

namespace slimstep::ops {
namespace {

using kernels::Backend;

struct Trial {
  const Backend* tried = nullptr;
  Backend watched{};
  std::mutex mutex;
  std::set<std::string> unused;
} trial;

template <auto kKernel>
void watch(const char* kernel_name) {
  static const char* const name = kernel_name;
  trial.unused.insert(name);
  trial.watched.*kKernel = [](auto jobs, const kernels::Queue& queue) {
    (trial.tried->*kKernel)(jobs, queue);
    const std::lock_guard lock(trial.mutex);
    trial.unused.erase(name);
  };
}

}  // namespace

std::map<std::string, std::string> build_details() {
  std::map<std::string, std::string> details{{"compiler", SLIMSTEP_COMPILER}};
#ifdef SLIMSTEP_CUDA
  details["cuda"] = c10::str(CUDART_VERSION / 1000, ".", CUDART_VERSION % 1000 / 10);
  details["cuda_architectures"] = SLIMSTEP_CUDA_ARCHITECTURES;
#endif
  return details;
}

std::vector<std::string> cpu_kernel_sets() {
  std::vector<std::string> names;
  for (const Backend* backend : kernels::cpu_backends()) names.emplace_back(backend->name);
  return names;
}

void begin_trial(const std::string& kernel_set) {
  const std::vector<const Backend*> backends = kernels::cpu_backends();
  const auto found = std::find_if(backends.begin(), backends.end(), [&](const Backend* backend) {
    return kernel_set == backend->name;
  });
  TORCH_CHECK_VALUE(found != backends.end(), "this processor runs no '", kernel_set, "' kernels");
  trial.tried = *found;
  trial.watched = **found;
#define SLIMSTEP_WATCH(kernel) watch<&Backend::kernel>(#kernel);
  SLIMSTEP_FOR_EACH_KERNEL(SLIMSTEP_WATCH)
#undef SLIMSTEP_WATCH
  replace_cpu_backend(&trial.watched);
}

std::vector<std::string> end_trial() {
  replace_cpu_backend(nullptr);
  return {trial.unused.begin(), trial.unused.end()};
}

}  // namespace slimstep::ops
