#include "csrc/radius/sparse_mask.h"

#include "tests/cpp/csrc/fixture.h"

namespace slimstep::testing {
namespace {

TEST_P(OptimizerTest, a_mask_keeps_the_largest_updates_and_of_equal_ones_the_first) {
  constexpr std::int64_t kCount = 5003;
  const at::Tensor positions = at::arange(kCount, on_target());
  // Distinct sizes over many binades, few sizes, and one size.
  for (const at::Tensor& first :
       {noise({kCount}, 0).pow(5), noise({kCount}, 1).mul(2).round(), at::zeros({kCount})}) {
    for (const std::int64_t kept : {1, 2001, 5002}) {
      const ops::SparseMask mask(kCount, kept, positions.device());
      const at::Tensor ones = at::ones_like(positions);
      mask.select({ones, {detail::codec_with(32), first.to(on_target()), ones}, 1, 0, 0, 0, 0});
      const at::Tensor order = first.abs().argsort(/*stable=*/true, 0, /*descending=*/true);
      const at::Tensor expected = std::get<0>(order.slice(0, 0, kept).sort()).to(on_target());
      const ops::MaskedGradients masked{{positions}, {&mask}};
      const at::Tensor packed = masked.packed_buffer();
      masked.pack(packed, 1);
      EXPECT_TRUE(packed.equal(expected)) << kept;
    }
  }
}

}  // namespace
}  // namespace slimstep::testing
