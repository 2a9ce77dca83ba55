// Memory and checks for testing one kernel against a plain reference.
#pragma once

#include <functional>
#include <memory>
#include <random>

#include "tests/cpp/targets.h"

namespace slimstep::testing {

using namespace kernels;  // NOLINT(google-build-using-namespace)
using Values = std::vector<double>;

inline constexpr Dtype kDtypes[] = {Dtype::F32, Dtype::BF16, Dtype::F16};
inline constexpr Side kSides[] = {Side::Right, Side::Left};

#ifdef __SANITIZE_ADDRESS__
inline constexpr bool kAddressSanitizer = true;
#else
inline constexpr bool kAddressSanitizer = false;
#endif

/// SLIMSTEP_TEST_SEED, or 0.
unsigned test_seed();

/// Aligned and odd, tiny and several tasks long, one far inside a matrix of over 2^64 bits, and
/// the random ones.
std::vector<Shard> test_shards();

/// Shapes and offsets that follow from `test_seed()`.
std::vector<Shard> random_shards();

/// Floats of one type, in memory that the kernel under test can use.
struct Array {
  void* data;
  std::int64_t size;
  Dtype dtype;

  [[nodiscard]] float* floats() const { return static_cast<float*>(data); }
  [[nodiscard]] Input input() const { return {data, dtype}; }
  [[nodiscard]] Weights weights(std::uint32_t seed = 1) const { return {data, dtype, true, seed}; }
  [[nodiscard]] Values values() const;
  /// `value` must be exact in the type.
  void set(std::int64_t index, double value) const;
};

class Memory {
 public:
  explicit Memory(Target target) : target_(std::move(target)) {}

  /// Filled with NaN's bits. On the host it touches a guard page: at its end or, for the reversed
  /// emulator, at its start. Under AddressSanitizer, which needs none, it lies at any multiple of
  /// `alignment`.
  void* allocate(std::int64_t bytes, int alignment = 8);

  Array poisoned(std::int64_t size, Dtype dtype = Dtype::F32);
  Array array(const Values& values, Dtype dtype = Dtype::F32);
  Array filled(std::int64_t size, double value, Dtype dtype = Dtype::F32) {
    return array(Values(size, value), dtype);
  }
  /// Multiples of 1/128 in [least, 1], which every type holds exactly.
  Array random(std::int64_t size, Dtype dtype = Dtype::F32, double least = -1);

  template <class Job>
  void run(Kernel<Job> Backend::*kernel, const std::vector<Job>& jobs) {
    emulator::set_order(target_.order);
    (target_.backend->*kernel)(jobs, queue);
    finish();
  }

  Queue queue;
  std::mt19937 generator{7};

 private:
  void finish() const;

  Target target_;
  std::mt19937 placement_{test_seed()};
  std::vector<std::shared_ptr<void>> blocks_;
};

class KernelTest : public ::testing::TestWithParam<Target>, public Memory {
 protected:
  KernelTest() : Memory(GetParam()) {}
};

/// Each value is within `relative` of the expected one, plus `absolute`.
::testing::AssertionResult close(const Values& actual, const Values& expected,
                                 double relative = 1e-5, double absolute = 1e-6);

/// The relative error that one stochastic rounding to the type can make.
double last_place(Dtype dtype);

std::string describe(const Shard& shard);

}  // namespace slimstep::testing
