// Says why a launch failed. The emulator has no use for it.
#include "kernels/cuda/common/runtime.cuh"

#ifndef SLIMSTEP_EMULATED

#include <stdexcept>
#include <string>

namespace slimstep::kernels::SLIMSTEP_TARGET {
namespace {

/// Kernel arguments of over 4 kB need it, which is driver 530.
constexpr int kOldestDriver = 12010;

std::string version_name(int version) {
  return std::to_string(version / 1000) + "." + std::to_string(version % 1000 / 10);
}

/// As CUDAARCHS has it, or nothing if the runtime cannot tell.
std::string architecture() {
  int device = 0;
  cudaDeviceProp gpu{};
  const bool is_known =
      cudaGetDevice(&device) == cudaSuccess && cudaGetDeviceProperties(&gpu, device) == cudaSuccess;
  return is_known ? std::to_string(10 * gpu.major + gpu.minor) : "";
}

std::string remedy(cudaError_t status, int driver, const std::string& gpu) {
  if (status == cudaErrorInsufficientDriver || driver < kOldestDriver) {
    return std::string("Install NVIDIA's driver ") +
           (CUDART_VERSION < 13000 ? "530 or later." : "580 or later.");
  }
  if (status == cudaErrorNoKernelImageForDevice || status == cudaErrorInvalidDeviceFunction ||
      status == cudaErrorUnsupportedPtxVersion) {
    return "Build slimstep again on this machine, or with CUDAARCHS=" + gpu + ".";
  }
  return "An earlier kernel may be the cause. Run again with CUDA_LAUNCH_BLOCKING=1, and report "
         "that with the output of `slimstep check`.";
}

}  // namespace

void fail_to_launch(cudaError_t status) {
  int driver = 0;
  cudaDriverGetVersion(&driver);
  const std::string gpu = architecture();
  cudaGetLastError();
  throw std::runtime_error(
      std::string("a slimstep CUDA kernel failed to launch: ") + cudaGetErrorString(status) + ". " +
      (gpu.empty() ? "" : "The GPU is sm_" + gpu + ". ") +
      (driver == 0 ? "There is no driver" : "The driver has CUDA " + version_name(driver)) +
      ", and slimstep was built for " SLIMSTEP_CUDA_ARCHITECTURES " with CUDA " +
      version_name(CUDART_VERSION) + ". " + remedy(status, driver, gpu));
}

}  // namespace slimstep::kernels::SLIMSTEP_TARGET

#endif
