#include "tests/cpp/targets.h"

#ifdef SLIMSTEP_CUDA
#include <cuda_runtime_api.h>

namespace slimstep::testing {
namespace {

TEST(LaunchFailure, without_a_driver_names_the_build_and_the_remedy) {
  int driver = 0;
  cudaDriverGetVersion(&driver);
  if (driver != 0) GTEST_SKIP() << "this machine has a driver";
  const kernels::GenerateJob job{.count = 1};
  try {
    kernels::cuda_backend().generate({&job, 1}, {});
    FAIL() << "it did not throw";
  } catch (const std::runtime_error& error) {
    const std::string version = "with CUDA " + std::to_string(CUDART_VERSION / 1000) + ".";
    for (const char* part : {"There is no driver", version.c_str(), "Install NVIDIA's driver 5"}) {
      EXPECT_PRED_FORMAT2(::testing::IsSubstring, part, error.what());
    }
  }
}

}  // namespace
}  // namespace slimstep::testing
#endif
