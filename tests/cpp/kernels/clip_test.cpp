#include <cmath>

#include "tests/cpp/kernels/fixture.h"

namespace slimstep::testing {
namespace {

/// A step's norm, which takes one term after another.
struct GrowingNorm {
  Memory& memory;
  bool is_exact;
  NormSoFar* so_far = static_cast<NormSoFar*>(static_cast<void*>(doubles({0, 0})));

  [[nodiscard]] double* doubles(const Values& values) const {
    auto* data = static_cast<double*>(memory.allocate(8 * std::ssize(values)));
    std::ranges::copy(values, data);
    return data;
  }

  /// The factor for a limit of 2.
  [[nodiscard]] double add(const Values& squares, double summed = 0, double least = 0) const {
    const Array factor = memory.poisoned(1);
    memory.run(&Backend::clip,
               {{memory.array(squares).floats(), std::ssize(squares), doubles({summed}), so_far,
                 is_exact, doubles({least}), 2, factor.floats()}});
    return factor.values()[0];
  }
};

TEST_P(KernelTest, the_clipping_factor_follows_the_norm_so_far) {
  const GrowingNorm norm{*this, /*is_exact=*/false};
  EXPECT_EQ(norm.add({1}), 1);
  EXPECT_NEAR(norm.add(Values(1003, 1), /*summed=*/596), 2.0 / 40, 1e-7);
  EXPECT_NEAR(norm.add({}, 0, /*least=*/100), 2.0 / 100, 1e-7);
  EXPECT_EQ(norm.so_far->whole, 1600);
  EXPECT_FLOAT_EQ(norm.add(Values(9, 3e38)), 1e-18) << "the sum is beyond fp32";
}

TEST_P(KernelTest, a_term_that_is_not_finite_spoils_an_exact_factor_and_no_estimate) {
  for (const double bad : {NAN, INFINITY}) {
    const GrowingNorm estimate{*this, /*is_exact=*/false};
    EXPECT_EQ(estimate.add({1, bad}), 1);
    EXPECT_NEAR(estimate.add({16}), 0.5, 1e-6);
    EXPECT_FALSE(std::isfinite(estimate.so_far->whole));
    EXPECT_TRUE(std::isnan(GrowingNorm{*this, /*is_exact=*/true}.add({1, bad})));
  }
}

}  // namespace
}  // namespace slimstep::testing
