#include "csrc/ops/self_check.h"

#include <deque>

#include "tests/cpp/csrc/fixture.h"

namespace slimstep::testing {
namespace {

using kernels::Backend;

/// Kernels that count as a GPU's, at an address that has not been checked yet.
Backend& unchecked_backend(const Backend& like = emulator::backend()) {
  static std::deque<Backend> all;
  Backend& copy = all.emplace_back(like);
  copy.name = emulator::backend().name;
  return copy;
}

std::string error_of_a_step(const Backend& backend, const Tensors& params) {
  ops::replace_cpu_backend(&backend);
  AdamW optimizer(params);
  std::string error = error_of([&] { take_steps(optimizer, 0, 1); });
  ops::replace_cpu_backend(nullptr);
  return error;
}

template <auto kKernel>
void expect_to_be_caught(const std::string& name) {
  for (const char* outside_steps : {"select", "pack", "unpack", "time_code", "attention"}) {
    if (name == outside_steps) return;
  }
  Backend& broken = unchecked_backend(kernels::cpu_backend());  // Far faster than the emulator's.
  broken.*kKernel = [](auto /*jobs*/, const kernels::Queue& /*queue*/) {};
  const Tensors params = make_params();
  for (int attempt = 0; attempt < 2; ++attempt) {
    const std::string error = error_of_a_step(broken, params);
    EXPECT_MENTIONS(error, "Kernel '" + name + "'");
    EXPECT_MENTIONS(error, "slimstep check");
  }
  EXPECT_TRUE(flattened(params).equal(flattened(make_params())));
}

TEST(SelfCheck, any_kernel_that_does_nothing_stops_every_step_before_it_changes_weights) {
#define SLIMSTEP_BREAK(kernel) expect_to_be_caught<&Backend::kernel>(#kernel);
  SLIMSTEP_FOR_EACH_KERNEL(SLIMSTEP_BREAK)
#undef SLIMSTEP_BREAK
}

TEST(SelfCheck, a_step_that_is_one_percent_too_long_is_caught) {
  Backend& broken = unchecked_backend();
  broken.adamw = [](std::span<const kernels::AdamWJob> jobs, const kernels::Queue& queue) {
    kernels::AdamWJob job = jobs.front();
    job.step.size *= 1.01F;
    emulator::backend().adamw({&job, 1}, queue);
  };
  EXPECT_MENTIONS(error_of_a_step(broken, make_params()), "Kernel 'adamw'");
}

TEST(SelfCheck, runs_once_and_leaves_torchs_generator_alone) {
  const ops::Device device{at::kCPU, &unchecked_backend(), {}};
  const at::Tensor expected = noise({4}, 1);
  at::manual_seed(1);
  const std::int64_t before = emulator::launch_count();
  ops::self_check(device);
  const std::int64_t after = emulator::launch_count();
  ops::self_check(device);
  EXPECT_GT(after, before);
  EXPECT_EQ(emulator::launch_count(), after);
  EXPECT_TRUE(at::randn({4}).equal(expected));
}

}  // namespace
}  // namespace slimstep::testing
