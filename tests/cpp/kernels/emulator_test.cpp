#include "kernels/cuda/common/lanes.cuh"
#include "tests/cpp/targets.h"

namespace slimstep::kernels::emulated {
namespace {

void launch_block(void (*kernel)(int), int argument = 0) {
  launch(kernel, 1, 64, nullptr, argument);
}

TEST(Emulator, catches_a_barrier_that_some_threads_miss) {
  EXPECT_THROW(launch_block([](int /*unused*/) {
                 if (threadIdx.x < 32) __syncthreads();
               }),
               std::logic_error);
}

TEST(Emulator, catches_a_shuffle_that_some_lanes_miss) {
  EXPECT_THROW(launch_block([](int value) {
                 if (threadIdx.x != 5) exchange(value, 1);
               }),
               std::logic_error);
}

TEST(EmulatorDeathTest, catches_an_overrun_of_shared_memory) {
  EXPECT_DEATH(launch_block(
                   [](int offset) {
                     __shared__ volatile int values[64];
                     values[threadIdx.x + offset] = values[0];
                   },
                   1),
               "");
}

TEST(EmulatorDeathTest, catches_a_misaligned_wide_access) {
  EXPECT_DEATH(launch_block(
                   [](int offset) {
                     alignas(16) __shared__ std::uint32_t words[8];
                     reinterpret_cast<volatile uint4*>(words + offset)->x = 1;
                   },
                   1),
               "");
}

}  // namespace
}  // namespace slimstep::kernels::emulated
