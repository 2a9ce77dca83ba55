// Each hot kernel is compiled once for every usual case, with its types and alignment as constants,
// and once for all others. The host sends each job to the first case that fits it.
//
// A lane has the same elements in every case, so that sums have one order.
#pragma once

#include <algorithm>
#include <utility>
#include <vector>

#include "kernels/cuda/common/weights.cuh"

namespace slimstep::kernels::SLIMSTEP_TARGET {

/// Gradients of `kType`, and weights that round with noise and are of that type too, or int8.
/// Rows are whole, aligned packs if `kIsWide`, and otherwise of any other length.
template <class WeightFormat, Dtype kType, bool kIsWide>
struct KnownCase {
  using Format = WeightFormat;
  static constexpr bool kIsKnown = true;
  /// Packs that a thread may ask for before it uses the first.
  static constexpr int kInFlight = kIsWide && kType != Dtype::F32 ? 4 : 2;

  static bool fits(const void* array) {
    return !kIsWide || reinterpret_cast<std::uintptr_t>(array) % 16 == 0;
  }
  static bool fits(std::int64_t length) { return (length % kPack == 0) == kIsWide; }
  static bool fits(const Input& input) { return input.dtype == kType && fits(input.data); }
  static bool fits(const Weights& weights) {
    const bool is_same = Format::kHasRanges || weights.dtype == kType;
    const bool rounds_alike = weights.stochastic || (kType == Dtype::F32 && !Format::kHasRanges);
    return weights.is_int8() == Format::kHasRanges && is_same && rounds_alike && fits(weights.data);
  }

  static SLIMSTEP_INLINE Input known(const Input& input) { return {input.data, kType}; }
  static SLIMSTEP_INLINE Weights known(const Weights& weights) {
    return {weights.data, kType, /*stochastic=*/true, weights.noise_seed, weights.ranges};
  }

  /// This lane's share of the run at `begin`, in a row of `cols` that has `left` more elements.
  static SLIMSTEP_INLINE Slice slice(std::int64_t begin, int left, std::int64_t /*cols*/) {
    return kIsWide ? Slice::wide(begin, left) : Slice::of_run(begin, left, kWarpSize);
  }
};

template <class WeightFormat>
struct UnknownCase {
  using Format = WeightFormat;
  static constexpr bool kIsKnown = false;
  static constexpr int kInFlight = 2;

  static bool fits(const Weights& weights) { return weights.is_int8() == Format::kHasRanges; }
  template <class Other>
  static bool fits(const Other& /*other*/) {
    return true;
  }

  template <class Operand>
  static SLIMSTEP_INLINE const Operand& known(const Operand& operand) {
    return operand;
  }

  static SLIMSTEP_INLINE Slice slice(std::int64_t begin, int left, std::int64_t cols) {
    return Slice::of_run(begin, left, stride_for(cols));
  }
};

struct Fp32Case : KnownCase<FloatWeights, Dtype::F32, true> {};
struct Bf16Case : KnownCase<FloatWeights, Dtype::BF16, true> {};
struct OddBf16Case : KnownCase<FloatWeights, Dtype::BF16, false> {};
struct Int8Case : KnownCase<ByteWeights, Dtype::BF16, true> {};
/// Int8 weights never share a kernel, so that the others do not pay for their registers.
struct AnyFloatCase : UnknownCase<FloatWeights> {};
struct AnyInt8Case : UnknownCase<ByteWeights> {};

template <class Case, class... Operands>
bool fit(const Operands&... operands) {
  return (Case::fits(operands) && ...);
}

/// Whether 32 bits can count them, with room to spare.
inline bool has_few_runs(const Shard& shard) { return shard.size() / kRunLength < (1 << 30); }

/// Runs each job with the `Tasks` of the first of `Cases` that `serves` it.
template <template <class> class Tasks, class... Cases, class Job>
void for_each_case(std::span<const Job> jobs, const Queue& queue) {
  std::vector<Job> left(jobs.begin(), jobs.end());
  auto take = [&]<class Own>(Own /*tasks*/) {
    const auto first =
        std::partition(left.begin(), left.end(), [](const Job& job) { return !Own::serves(job); });
    if (first != left.end()) for_each_task<Own>(std::span<const Job>(first, left.end()), queue);
    left.erase(first, left.end());
  };
  (take(Tasks<Cases>{}), ...);
}

/// Calls `use(k, fetch(k))` for each k below `kCount`, with all fetches before the first use.
template <int kCount, class Fetch, class Use, int... kIndex>
SLIMSTEP_INLINE void in_flight(Fetch fetch, Use use) {
  if constexpr (sizeof...(kIndex) < kCount) {
    in_flight<kCount, Fetch, Use, kIndex..., sizeof...(kIndex)>(fetch, use);
  } else {
    const decltype(fetch(0)) fetched[] = {fetch(kIndex)...};
    (use(kIndex, fetched[kIndex]), ...);
  }
}

}  // namespace slimstep::kernels::SLIMSTEP_TARGET
